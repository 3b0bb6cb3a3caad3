"""What surrounds the arithmetic: launching, compiling, sharing cores, and growing."""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch.nn import functional

import tilery
from benchmarks import numba_kernels, triton_style
from benchmarks.timing import Call, median_seconds
from tilery_compiler.backend.target import CHECKED
from tilery_compiler.ir.types import Array

#: What is measured, the figure, and what it stands beside.
Row = tuple[str, str, str]


def measure(rounds: int) -> Iterator[Row]:
    yield from _launches(rounds)
    yield from _gradients(rounds)
    yield from _compiles()
    yield from _checks(rounds)
    yield _alternating(rounds)
    yield from _growth(rounds)


def _add(x: Array, y: Array, z: Array, count: int) -> None:
    for i in range(count):
        z[i] = x[i] + y[i]


def _launches(rounds: int) -> Iterator[Row]:
    x, y, z = (np.ones(16, np.float32) for _ in range(3))
    a, b, c = (torch.ones(16) for _ in range(3))
    kernel, op, numba_add = triton_style.add_kernel, tilery.ops.add, numba.njit(_add)
    tuned = tilery.autotune([tilery.Config({"BLOCK": size}) for size in (16, 32)], ["n"])(kernel)

    def grid(named: dict[str, int]) -> tuple[int]:
        return (tilery.cdiv(16, named["BLOCK"]),)

    peers: dict[str, Call] = {
        "np.add": lambda: np.add(x, y),
        "Numba": lambda: numba_add(x, y, z, 16),
        "torch.add": lambda: torch.add(a, b),
    }
    ours: dict[str, Call] = {
        "kernel[grid](...)": lambda: kernel[(1,)](x, y, z, 16, BLOCK=16),
        "with a grid function": lambda: kernel[grid](x, y, z, 16, BLOCK=16),
        "under autotune": lambda: tuned[(1,)](x, y, z, 16),
        "an Op": lambda: op(x, y),
        "kernel[grid](...) on tensors": lambda: kernel[(1,)](a, b, c, 16, BLOCK=16),
        "an Op on tensors": lambda: op(a, b),
    }
    seconds = median_seconds(peers | ours, rounds)
    for name in ours:
        others = ("np.add", "torch.add" if name.endswith("tensors") else "Numba")
        beside = ", ".join(f"{seconds[name] / seconds[peer]:.1f}x {peer}" for peer in others)
        yield f"launch of 16 elements, {name}", f"{seconds[name] * 1e6:.2f} us", beside


class _Idle(torch.autograd.Function):
    """The floor for a function in Python: it saves and allocates, but computes nothing."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _gradients(rounds: int) -> Iterator[Row]:
    cases: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
        "softmax": (lambda x: x.softmax(-1), [(4, 16)]),
        "layer_norm": (
            lambda x, w, b: functional.layer_norm(x, (16,), w, b),
            [(4, 16), (16,), (16,)],
        ),
        "linear": (functional.linear, [(4, 16), (16, 16), (16,)]),
        "attention": (functional.scaled_dot_product_attention, [(1, 1, 4, 16)] * 3),
    }
    for name, (peer, shapes) in cases.items():
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        both = partial(_there_and_back, inputs, torch.randn(shapes[0]))
        functions = {"ours": getattr(tilery.ops, name), "theirs": peer, "floor": _Idle.apply}
        calls = {key: partial(both, function) for key, function in functions.items()}
        with _one_torch_thread():
            seconds = median_seconds(calls, rounds)
        theirs, floor = (seconds["ours"] / seconds[key] for key in ("theirs", "floor"))
        beside = f"{theirs:.1f}x PyTorch's, {floor:.1f}x an empty autograd.Function"
        yield f"{name} of 4x16, forward and backward", f"{seconds['ours'] * 1e6:.0f} us", beside


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """PyTorch wakes its threads even for four rows, which can take milliseconds."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _there_and_back(
    inputs: list[torch.Tensor], incoming: torch.Tensor, function: Callable[..., torch.Tensor]
) -> object:
    return torch.autograd.grad(function(*inputs), inputs, incoming)


def _compiles() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_in_new_process("first_calls", TILERY_CACHE_DIR=cache) for _ in range(2))
    for name, run in (("cold", cold), ("warm", warm)):
        for block in ("1024", "65536"):
            beside = f"{run[block] / run['Numba']:.2f}x Numba's compile"
            yield f"{name} first softmax, tile of {block}", f"{run[block] * 1e3:.0f} ms", beside
    ours, theirs = (min(_import_seconds(name) for _ in range(3)) for name in ("tilery", "numpy"))
    yield "import tilery", f"{ours * 1e3:.0f} ms", f"{ours / theirs:.2f}x import numpy"


def _import_seconds(module: str) -> float:
    script = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def _checks(rounds: int) -> Iterator[Row]:
    rows, square = torch.randn(1024, 1000), torch.randn(512, 512)
    calls: dict[str, Call] = {
        "add": partial(triton_style.add, rows, rows),
        "softmax": partial(triton_style.softmax, rows),
        "transpose": partial(triton_style.transpose, rows),
        "matmul": partial(triton_style.matmul, square, square),
    }

    def checked(call: Call) -> None:
        with tilery.target(f"cpu{CHECKED}"):
            call()

    for name, call in calls.items():
        seconds = median_seconds({"plain": call, "checked": partial(checked, call)}, rounds)
        beside = f"{seconds['checked'] / seconds['plain']:.1f}x unchecked"
        yield f"{name} with TILERY_CHECK=1", f"{seconds['checked'] * 1e3:.2f} ms", beside


def first_calls() -> dict[str, float]:
    """After one other kernel of each compiler, so that neither pays for its imports."""
    x, times = np.ones((8, 1000), np.float32), {}
    tilery.ops.add(x, x)
    softmax = tilery.ops.softmax
    numba_kernels.add(x[0], x[0])
    for name in ("1024", "65536", "Numba"):
        start = time.perf_counter()
        numba_kernels.softmax(x) if name == "Numba" else softmax(x, BLOCK=int(name))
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
    small, large = torch.randn(8192, 1000), torch.randn(81920, 1000)
    seconds = median_seconds(
        {"small": lambda: tilery.ops.softmax(small), "large": lambda: tilery.ops.softmax(large)},
        rounds,
    )
    beside = f"{seconds['large'] / seconds['small']:.1f}x that of a tenth the rows"
    yield "softmax 81920x1000", f"{seconds['large'] * 1e3:.0f} ms", beside
    grown = _in_new_process("memory_growth")["bytes"]
    yield "its peak memory beyond the arrays", f"+{grown / 1024:.0f} KB", "over a tenth the rows"


def memory_growth() -> dict[str, float]:
    x, y = np.ones((2, 81920, 1000), np.float32)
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
