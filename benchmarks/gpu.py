"""The command for a real GPU: runs the tests of GPU code on it, then times six kernels.

    python -m benchmarks.gpu [NAME ...] [--no-tests] [--small]

The library's op, one Triton-style source under both compilers, and PyTorch take turns. Triton and
PyTorch are left out unless PyTorch was built with CUDA.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import triton
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from torch.nn import functional

import tilery
from benchmarks import ptx_kernels
from benchmarks.ptx import CASES, Case
from tilery.runtime.devices.views import DeviceArray
from tilery_compiler.gpu.device import device_numbered
from tilery_compiler.gpu.stream import Stream

_CONTENDERS = ("Library", "Tilery", "Triton", "PyTorch")
#: Relative to the largest result. It allows for tf32, and for f16 between two products.
_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Problem:
    shapes: Sequence[tuple[int, ...]]
    pytorch: Callable[..., torch.Tensor]
    #: Of the Triton-style kernel. Its arrays are the inputs and then the output.
    grid: tuple[int, ...]
    scalars: tuple[float, ...]


def problem_of(case: Case, *, small: bool) -> Problem:
    n, heads, tile = (128, 1, case.constants) if small else (4096, 32, case.constants)
    rows, block = heads * n // 4, tile.get("BLOCK", 0)
    match case.name:
        case "add":
            return Problem([(rows * block,)] * 2, torch.add, (rows,), (rows * block,))
        case "softmax":
            return Problem([(rows, block)], partial(torch.softmax, dim=1), (rows,), (block,))
        case "layer_norm":
            shapes = [(rows, block), (block,), (block,)]
            return Problem(shapes, _layer_norm, (rows,), (block, 1e-5))
        case "transpose":
            return Problem([(n, n)], lambda x: x.T.contiguous(), (n // block,) * 2, (n, n))
        case "matmul":
            return Problem([(n, n)] * 2, torch.matmul, (n // tile["BM"], n // tile["BN"]), (n,) * 3)
    attention, depth = functional.scaled_dot_product_attention, tile["D"]
    shapes = [(1, heads, n, depth)] * 3
    return Problem(shapes, attention, (n // tile["BM"], heads), (n, depth**-0.5))


def _layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[1:], weight, bias)


def _to_device(tensor: torch.Tensor) -> Any:
    return tensor.cuda(0) if torch.cuda.is_available() else DeviceArray.from_numpy(tensor.numpy())


def _to_host(array: Any) -> torch.Tensor:
    return torch.as_tensor(array.numpy() if isinstance(array, DeviceArray) else array.cpu()).float()


def _launcher(compiler: Any, case: Case, problem: Problem, arrays: list[Any]) -> Callable[[], Any]:
    plain = getattr(ptx_kernels, case.name)
    function = types.FunctionType(plain.__code__, {**vars(ptx_kernels), "tl": compiler.language})
    function.__annotations__ = dict.fromkeys(case.constants, compiler.language.constexpr)
    kernel = compiler.jit(function)

    def launch() -> Any:
        kernel[problem.grid](*arrays, *problem.scalars, **case.constants, **case.options)
        return arrays[-1]

    return launch


def measure(case: Case, problem: Problem, rounds: int) -> dict[str, float | None]:
    """Each contender's median seconds, or None if its result is wrong."""
    torch.manual_seed(0)
    dtype = torch.float16 if case.types.startswith("*fp16") else torch.float32
    drawn = [torch.randn(shape).to(dtype) for shape in problem.shapes]
    expected = problem.pytorch(*(tensor.float() for tensor in drawn))
    inputs = [_to_device(tensor) for tensor in drawn]

    def launcher(compiler: Any) -> Callable[[], Any]:
        output = _to_device(torch.full_like(expected, torch.nan, dtype=dtype).contiguous())
        return _launcher(compiler, case, problem, [*inputs, output])

    calls: dict[str, Callable[[], Any]] = {
        "Library": partial(getattr(tilery.ops, case.name), *inputs),
        "Tilery": launcher(tilery),
    }
    if torch.cuda.is_available():
        calls |= {"Triton": launcher(triton), "PyTorch": partial(problem.pytorch, *inputs)}
    limit = _TOLERANCE * expected.abs().max()
    right = [name for name in calls if (_to_host(calls[name]()) - expected).abs().max() <= limit]
    stream = Stream(device_numbered(0))
    turns = [{name: stream.seconds(calls[name]) for name in right} for _ in range(rounds)]
    return {n: statistics.median(turn[n] for turn in turns) if n in right else None for n in calls}


def _cells(seconds: dict[str, float | None]) -> list[str]:
    def time(name: str) -> str:
        taken = seconds.get(name)
        return "-" if name not in seconds else "WRONG" if taken is None else f"{1e6 * taken:,.1f}"

    def speed(ours: str, theirs: str) -> str:
        own, other = seconds.get(ours), seconds.get(theirs)
        return f"{other / own:.2f}" if own and other else "-"

    ratios = speed("Tilery", "Triton"), speed("Library", "Triton"), speed("Library", "PyTorch")
    return [*map(time, _CONTENDERS), *ratios]


def _tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda"]
    environment = os.environ | {"TILERY_TEST_GPUS": "cuda"}
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=environment).returncode == 0


def main(
    only: Annotated[list[str] | None, typer.Argument(help="The names of kernels.")] = None,
    tests: Annotated[bool, typer.Option(help="Run the tests first.")] = True,
    small: Annotated[bool, typer.Option(help="Use sizes that only show that it works.")] = False,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 25,
) -> None:
    if unknown := set(only or ()) - {case.name for case in CASES}:
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}")
    try:
        device = device_numbered(0)
    except tilery.TileryError as error:
        sys.exit(str(error))
    is_right = not tests or _tests_pass()
    ratios = "Tilery / Triton", "Library / Triton", "Library / PyTorch"
    table = Table("Kernel", *(f"{name}, us" for name in _CONTENDERS), *ratios, box=box.MARKDOWN)
    for case in (case for case in CASES if not only or case.name in only):
        problem = problem_of(case, small=small)
        seconds = measure(case, problem, rounds)
        is_right &= None not in seconds.values()
        table.add_row(f"{case.name} {'x'.join(map(str, problem.shapes[0]))}", *_cells(seconds))
    console = Console(width=200)
    console.print(f"{device.name} ({device.model}); ratios are of speeds, so above 1 is faster")
    console.print(f"Triton {triton.__version__}, PyTorch {torch.__version__}", table)
    if not torch.cuda.is_available():
        console.print("This PyTorch has no CUDA, so neither it nor Triton was timed.")
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    typer.run(main)
