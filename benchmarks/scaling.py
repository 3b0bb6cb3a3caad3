"""Compile time at a usual size and at ten times that: `python -m benchmarks.scaling`.

It is processor time with the disk cache off, from source text to what a target loads.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tilery.checking.checker import check_paths

TARGETS = ("cpu", "cuda:sm_80")
USUAL = 20

_KERNEL = """
fn mix(a, b) {{ return a * b + 1 }}
kernel k(x: f32[M, N], out y: f32[M, N], const B = 256) {{
    row, i = program_id(0), arange(B)
    v = x[row, i]
    {}
    y[row, i] = v
}}
"""
_SPEC = "version: 1\nname: k\nsource: k.tile\nlaunch: {grid: M}\n"
#: A line that a kernel has many of, with its number in place of `{0}`.
LINES = {
    "Arithmetic through a helper": "v = mix(v, v - {0})",
    "Masked loads": "v += x[row, i + {0}]",
    "Masked stores": "y[row + {0}, i] = v + {0}",
    "Reductions": "v -= max(v) * {0}",
    "Loops": "for j in range(N) {{ v = v * x[j, {0}] + 1 }}",
    "Branches": "if N > {0} {{ v = v * x[{0}, i] }}",
}


def seconds(body: str, specs: int, target: str) -> float:
    with tempfile.TemporaryDirectory() as top:
        for number in range(specs):
            (folder := Path(top, str(number))).mkdir()
            (folder / "k.tile").write_text(_KERNEL.format(body))
            (folder / "k.yaml").write_text(_SPEC)
        start = time.process_time()
        if findings := check_paths([Path(top)], [target]).findings:
            sys.exit(str(findings[0]))
        return time.process_time() - start


def kernel_of(line: str, count: int, target: str) -> float:
    return seconds("\n".join(map(line.format, range(1, count + 1))), 1, target)


def main() -> None:
    os.environ["TILERY_CACHE_MB"] = "0"
    cases: dict[str, Callable[[int, str], float]] = {
        name: partial(kernel_of, line) for name, line in LINES.items()
    }
    cases["Specs in a folder"] = partial(seconds, "")
    for target in TARGETS:
        seconds("", 1, target)
    print(f"| {USUAL} and {10 * USUAL} of | {' | '.join(TARGETS)} |\n|---|--:|--:|")
    for name, case in cases.items():
        pairs = [(case(USUAL, target), case(10 * USUAL, target)) for target in TARGETS]
        cells = (f"{small:.2f} s, {large:.1f} s ({large / small:.0f}x)" for small, large in pairs)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
