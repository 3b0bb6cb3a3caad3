"""`python -m benchmarks gradients`: forward and backward passes together, beside PyTorch's."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from torch import Tensor

from benchmarks import declared
from benchmarks.declared.command import chosen
from benchmarks.declared.row import Function, Row, tensors
from benchmarks.timing import Call, keep_freed_memory, median_seconds, peak_megabytes
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.runtime.pool import thread_count

_OURS, _EAGER = "Tilery", "PyTorch"
#: The largest error of a gradient, as a share of its largest element in PyTorch.
_TOLERANCE = 2e-3


def _scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    state, ys = torch.zeros(()), []
    for x_t, dt_t, b_t, c_t in zip(*(each.unbind(1) for each in (x, dt, b, c)), strict=True):
        state = (dt_t[..., None] * a).exp() * state + (dt_t * x_t)[..., None] * b_t[:, None]
        ys.append((state * c_t[:, None]).sum(-1))
    return torch.stack(ys, 1)


def _spmv(starts: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    return torch.segment_reduce(values * x.index_select(0, columns), "sum", offsets=starts)


#: The forward benchmark's scan works in place, and its sparse product has a dense gradient.
_FORMS: dict[str, Function] = {"selective_scan": _scan, "spmv": _spmv}


def _listed(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def is_differentiable(row: Row) -> bool:
    arguments = tensors(row.arguments(small=True))
    reads_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in arguments)
    is_pure = row.is_derivable and not row.updated
    return reads_floats and is_pure and _listed(row.pytorch(*arguments))[0].is_floating_point()


class Passes:
    """Both passes of each form of a row, with gradients for all its float arrays."""

    def __init__(self, row: Row, *, small: bool = False, device: str = "cpu") -> None:
        self._row, self._arguments = row, tensors(row.arguments(small=small))
        self.eager = _FORMS.get(row.name, row.pytorch)
        results = _listed(self.eager(*self._arguments))
        generator = torch.Generator().manual_seed(1)
        self._weights = [torch.randn(y.shape, generator=generator).to(device) for y in results]
        self._arguments = [x.to(device) if isinstance(x, Tensor) else x for x in self._arguments]
        floats = (x for x in self._arguments if isinstance(x, Tensor) and x.is_floating_point())
        self._leaves = [x.requires_grad_() for x in floats]

    def __call__(self, function: Function) -> Sequence[Tensor]:
        return torch.autograd.grad(_listed(function(*self._arguments)), self._leaves, self._weights)

    def fault(self, function: Function) -> str | None:
        for place, (found, right) in enumerate(zip(self(function), self(self.eager), strict=True)):
            wrong = ~((found - right).abs() <= _TOLERANCE * right.abs().max())
            # Ties and kinks are rare, but each form may treat one in its own way.
            if wrong.sum() > 1e-5 * wrong.numel():
                return f"is wrong in {wrong.sum()} elements of gradient {place + 1}"
        return None

    def compiled(self) -> Function:
        torch.compiler.reset()
        warnings.filterwarnings("ignore", module="torch")
        form = self._row.compiled
        return torch.compile(form if callable(form) else self.eager, dynamic=False)


@dataclass(frozen=True)
class Result:
    row: Row
    milliseconds: Mapping[str, float]
    megabytes: Mapping[str, float | None]
    fault: str | None

    @property
    def speedup(self) -> float:
        peers = (ms for name, ms in self.milliseconds.items() if name != _OURS)
        return min(peers) / self.milliseconds[_OURS]


def measure(row: Row, rounds: int, *, compiles: bool) -> Result:
    passes, op = Passes(row), declared.op(row.name)
    calls: dict[str, Call] = {_EAGER: partial(passes, passes.eager)}
    try:
        fault = passes.fault(op)
    except Exception as error:  # One kernel must not cost the other rows their figures.
        fault = f"raises {type(error).__name__}: {error}"
    if not fault:
        calls[_OURS] = partial(passes, op)
    megabytes = {name: peak_megabytes(call) for name, call in calls.items()}
    if compiles and row.compiled:
        if wrong := passes.fault(form := passes.compiled()):
            raise SystemExit(f"{row.name}: torch.compile {wrong}")
        calls["torch.compile"] = partial(passes, form)
    times = {name: seconds * 1e3 for name, seconds in median_seconds(calls, rounds).items()}
    return Result(row, times, megabytes, fault)


def table(results: Sequence[Result]) -> Table:
    filled, timed = Table("Kernel", "Sizes", box=box.MARKDOWN), (_OURS, _EAGER, "torch.compile")
    for heading in (*(f"{name} ms" for name in timed), "Ratio", f"{_OURS} MB", f"{_EAGER} MB"):
        filled.add_column(heading, justify="right")

    def shown(value: float | None, digits: int) -> str:
        return "" if value is None else f"{value:.{digits}f}"

    for r in results:
        filled.add_row(
            r.row.name,
            ", ".join(map(str, r.row.sizes)),
            *(shown(r.milliseconds.get(name), 2) for name in timed),
            "failed" if r.fault else f"{r.speedup:.2f}x",
            *(shown(r.megabytes.get(name), 0) for name in (_OURS, _EAGER)),
        )
    if right := [r for r in results if not r.fault]:
        mean = statistics.geometric_mean(r.speedup for r in right)
        worst = min(right, key=lambda r: r.speedup)
        filled.add_row(
            "geometric mean", f"{len(right)} of {len(results)}", *[""] * 3, f"{mean:.2f}x"
        )
        filled.add_row("worst", worst.row.name, *[""] * 3, f"{worst.speedup:.2f}x")
    return filled


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Fields or kernels.")] = None,
    rounds: Annotated[int, typer.Option(help="Turns that each contender gets.", min=1)] = 7,
    compiles: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Whether `torch.compile` takes part.")
    ] = True,
) -> None:
    """Times declared kernels with their derived gradients, beside the faster form of PyTorch."""
    keep_freed_memory()
    console, progress = Console(width=200), Console(stderr=True, soft_wrap=True, highlight=False)
    console.print(f"{jit.host().cpu}, {thread_count()} threads")
    results = []
    for row in filter(is_differentiable, chosen(names or [])):
        results.append(result := measure(row, rounds, compiles=compiles))
        times = ", ".join(f"{name} {ms:.2f}" for name, ms in result.milliseconds.items())
        progress.print(f"{row.name}, in ms: {times}", escape(result.fault or ""))
    console.print(table(results))
    if any(result.fault for result in results):
        raise typer.Exit(1)
