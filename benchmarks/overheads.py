"""What surrounds the arithmetic: launching, compiling, sharing cores, and growing."""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numba
import numpy as np
import torch

import tilery
from benchmarks import numba_kernels, triton_style
from benchmarks.timing import median_seconds
from tilery_compiler.ir.types import Array

#: What is measured, the figure, and what it stands beside.
Row = tuple[str, str, str]


def measure(rounds: int) -> Iterator[Row]:
    yield from _launches(rounds)
    yield from _compiles()
    yield _alternating(rounds)
    yield from _growth(rounds)


@numba.njit
def _numba_add(x: Array, y: Array, z: Array, count: int) -> None:
    for i in range(count):
        z[i] = x[i] + y[i]


def _launches(rounds: int) -> Iterator[Row]:
    x, y, z = np.ones((3, 16), np.float32)
    x, y, z, kernel, op = x.copy(), y.copy(), z.copy(), triton_style.add_kernel, tilery.ops.add
    a, b = torch.ones(16), torch.ones(16)
    seconds = median_seconds(
        {
            "np.add": lambda: np.add(x, y),
            "Numba": lambda: _numba_add(x, y, z, 16),
            "torch.add": lambda: torch.add(a, b),
            "kernel[grid](...)": lambda: kernel[(1,)](x, y, z, 16, BLOCK=16),
            "an Op": lambda: op(x, y),
            "an Op on tensors": lambda: op(a, b),
        },
        rounds,
    )
    for ours, peers in (
        ("kernel[grid](...)", ("np.add", "Numba")),
        ("an Op", ("np.add", "Numba")),
        ("an Op on tensors", ("torch.add",)),
    ):
        beside = ", ".join(f"{seconds[ours] / seconds[peer]:.1f}x {peer}" for peer in peers)
        yield f"launch of 16 elements, {ours}", f"{seconds[ours] * 1e6:.2f} us", beside


def _compiles() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_in_new_process("first_calls", TILERY_CACHE_DIR=cache) for _ in range(2))
    for name, run in (("cold", cold), ("warm", warm)):
        for block in ("1024", "65536"):
            beside = f"{run[block] / run['Numba']:.2f}x Numba's compile"
            yield f"{name} first softmax, tile of {block}", f"{run[block] * 1e3:.0f} ms", beside


def first_calls() -> dict[str, float]:
    """After one other kernel of each compiler, so that neither pays for its imports."""
    x, times = np.ones((8, 1000), np.float32), {}
    tilery.ops.add(x, x)
    numba_kernels.add(x[0], x[0])
    for name in ("1024", "65536", "Numba"):
        start = time.perf_counter()
        numba_kernels.softmax(x) if name == "Numba" else tilery.ops.softmax(x, BLOCK=int(name))
        times[name] = time.perf_counter() - start
    return times


def _alternating(rounds: int) -> Row:
    x = torch.randn(1024, 1000)
    seconds = median_seconds(
        {
            "theirs": lambda: x.softmax(1),
            "ours": lambda: tilery.ops.softmax(x),
            "both": lambda: (x.softmax(1), tilery.ops.softmax(x)),
        },
        rounds,
    )
    beside = f"{seconds['both'] / (seconds['theirs'] + seconds['ours']):.2f}x the two alone"
    return "softmax 1024x1000 by PyTorch, then by us", f"{seconds['both'] * 1e3:.2f} ms", beside


def _growth(rounds: int) -> Iterator[Row]:
    small, large = torch.randn(16384, 1000), torch.randn(163840, 1000)
    seconds = median_seconds(
        {"small": lambda: tilery.ops.softmax(small), "large": lambda: tilery.ops.softmax(large)},
        rounds,
    )
    beside = f"{seconds['large'] / seconds['small']:.1f}x that of a tenth the rows"
    yield "softmax 163840x1000", f"{seconds['large'] * 1e3:.0f} ms", beside
    grown = _in_new_process("memory_growth")["bytes"]
    yield "its peak memory beyond the arrays", f"+{grown / 1024:.0f} KB", "over a tenth the rows"


def memory_growth() -> dict[str, float]:
    x, y = np.ones((2, 163840, 1000), np.float32)
    peaks = []
    for rows in (len(x) // 10, len(x)):
        tilery.ops.softmax(x[:rows], y=y[:rows])
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return {"bytes": (peaks[1] - peaks[0]) * (1 if sys.platform == "darwin" else 1024)}


def _in_new_process(function: str, **settings: str) -> dict[str, float]:
    script = f"import json, {__name__} as m; print(json.dumps(m.{function}()))"
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=os.environ | settings
    )
    return dict(json.loads(output))
