"""Compile time at a usual size and at ten times that, and the time that a refusal takes.

`python -m benchmarks.scaling` gives the processor time of `tilery check` once Python has started,
with the disk cache off. Each refusal has a process of its own, under caps on memory and time.
"""

from __future__ import annotations

import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tilery.tools.checking.checker import check_paths

TARGETS = ("cpu", "cuda:sm_80")
USUAL = 20
CAPS = {resource.RLIMIT_AS: 2 << 30, resource.RLIMIT_CPU: 60}

_KERNEL = """
fn mix(a, b) {{ return a * b + 1 }}
fn twice(a, n) {{ if n == 0 {{ return a + 1 }} else {{ return twice(twice(a, n - 1), n - 1) }} }}
kernel k(x: f32[M, N], out y: f32[M, N], {parameters} const B = {lanes}) {{
    row, i = program_id(0), arange(B)
    v = x[row, i]
    {body}
    y[row, i] = v
}}
"""
_SPEC = "version: 1\nname: k\nsource: k.tile\nlaunch: {grid: M}\ntest: {cases: [{M: 3, N: 1001}]}\n"
#: A line that a kernel has many of, with its number in place of `{0}`.
LINES = {
    "Arithmetic through a helper": "v = mix(v, v - {0})",
    "Masked loads": "v += x[row, i + {0}]",
    "Masked stores": "y[row + {0}, i] = v + {0}",
    "Reductions": "v -= max(v) * {0}",
    "Loops": "for j in range(N) {{ v = v * x[j, {0}] + 1 }}",
    "Branches": "if N > {0} {{ v = v * x[{0}, i] }}",
    "Variables, with a branch each": "a{0} = v + {0}\nif N > {0} {{ v += a{0} }}",
}
#: Bodies that are past a limit.
EXCESSES = {
    "A file of 2,000,000 tokens": "v = v * 2 + 1\n" * 250_000,
    "`9**9**9`": "v += 9**9**9",
    "A tile of 2^40 lanes": "v += sum(arange(2**20)[:, None] + arange(2**20)[None, :])",
    "An unrolled loop of 50,000 loads": "for j in static_range(50000) { v += x[j, i] }",
    "Three unrolled loops of 64 within one another": "for j in static_range(64) {" * 3
    + "v = v * 2 + j }}}",
    "The loop of loads with a compile-time condition": "for j in static_range(50000) {"
    + "if j >= 0 { v += x[j, i] } }",
    "A helper that calls itself twice, 40 deep": "v = twice(v, 40)",
    "20,000 loads with no loop": "v += x[0, i]\n" * 20_000,
}


def seconds(
    target: str,
    body: str = "",
    *,
    parameters: str = "",
    lanes: int = 256,
    specs: int = 1,
    is_refused: bool = False,
) -> float:
    with tempfile.TemporaryDirectory() as top:
        for number in range(specs):
            (folder := Path(top, str(number))).mkdir()
            kernel = _KERNEL.format(body=body, parameters=parameters, lanes=lanes)
            (folder / "k.tile").write_text(kernel)
            (folder / "k.yaml").write_text(_SPEC)
        start = time.process_time()
        findings = "\n".join(map(str, check_paths([Path(top)], [target]).findings))
        if "over the limit" not in findings if is_refused else findings:
            sys.exit(findings or "nothing was refused")
        return time.process_time() - start


def refusal(body: str) -> tuple[float, int]:
    """Its seconds, and the most MiB that this process has held."""
    for kind, cap in CAPS.items():
        resource.setrlimit(kind, (cap, cap))
    seconds("cpu")
    taken = seconds("cpu", body, is_refused=True)
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def numbered(line: str, count: int) -> str:
    return "\n".join(map(line.format, range(1, count + 1)))


def with_lines(line: str, target: str, count: int) -> float:
    return seconds(target, numbered(line, count))


def with_inputs(target: str, count: int) -> float:
    body, parameters = numbered("v += a{0}[i]", count), numbered("a{0}: f32[N],", count)
    return seconds(target, body, parameters=parameters)


def main() -> None:
    os.environ["TILERY_CACHE_MB"] = "0"
    # First, since a process inherits its parent's peak.
    print("| Refusing | takes | Peak memory |\n|---|--:|--:|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, (taken, peak) in zip(EXCESSES, pool.map(refusal, EXCESSES.values()), strict=True):
            print(f"| {name} | {taken:.2f} s | {peak} MiB |", flush=True)
    cases: dict[str, Callable[[str, int], float]] = {
        name: partial(with_lines, line) for name, line in LINES.items()
    }
    cases["Input arrays"] = with_inputs
    cases["Lanes in a tile, times 640"] = lambda target, n: seconds(target, lanes=640 * n)
    cases["Specs in a folder"] = lambda target, count: seconds(target, specs=count)
    for target in TARGETS:
        seconds(target)
    print(f"\n| {USUAL} and {10 * USUAL} of | {' | '.join(TARGETS)} |\n|---|--:|--:|")
    for name, case in cases.items():
        pairs = [(case(target, USUAL), case(target, 10 * USUAL)) for target in TARGETS]
        cells = (f"{small:.2f} s, {large:.2f} s ({large / small:.0f}x)" for small, large in pairs)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
