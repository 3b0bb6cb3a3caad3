"""The CPU benchmark's declared kernels and their gradients, untuned, beside `torch.compile`.

They have the CPU's sizes. Six products also run in f16.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import declared
from benchmarks.declared.gradients import Passes, is_differentiable
from benchmarks.declared.row import Function, Row, tensors
from benchmarks.gpu.contest import DEVICE, Calls

#: These also run in f16, and so on tensor cores.
PRODUCTS = (
    "matmul",
    "linear_gelu",
    "batched_matmul",
    "conv2d",
    "causal_attention",
    "local_attention",
)
HALF_TOLERANCE = 1e-2


@dataclass(frozen=True)
class _Forward:
    field: str
    row: Row
    small: bool
    dtype: torch.dtype = torch.float32

    @property
    def title(self) -> str:
        sizes = "x".join(map(str, self.row.small if self.small else self.row.sizes))
        return f"{self.field} {self.row.name} {sizes}" + " f16" * (self.dtype == torch.float16)

    def checked(self) -> Calls:
        row, arguments = self.row, self.row.arguments(small=self.small)
        expected = row.expected(arguments)

        def attempt(function: Function) -> Callable[[], Any] | str:
            given = [self._placed(x) for x in tensors(row.private(arguments))]
            returned = function(*given)
            outputs = tuple(given[: row.updated]) or returned
            listed = outputs if isinstance(outputs, tuple) else (outputs,)
            fault = row.fault([y.cpu().numpy().copy() for y in listed], expected)
            # The next contender may get this memory, and must not find the answer in it.
            for y in listed[row.updated :]:
                y.zero_()
            return fault or partial(function, *given)

        return self._attempts(row.pytorch, attempt)

    def _placed(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x.to(DEVICE, self.dtype if x.dtype == torch.float32 else x.dtype)

    def _attempts(
        self, eager: Function, attempt: Callable[[Function], Callable[[], Any] | str]
    ) -> Calls:
        """`attempt` gives a contender's call, or says what is wrong with it."""
        calls: Calls = {}
        for name, function in {"Tilery": declared.op(self.row.name), **self._peers(eager)}.items():
            try:
                outcome = attempt(function)
            except Exception as error:  # One kernel must not cost the other rows their figures.
                outcome = f"raises {type(error).__name__}: {error}"
            if isinstance(outcome, str):
                print(f"{self.title}: {name} {outcome}", file=sys.stderr)
            calls[name] = None if isinstance(outcome, str) else outcome
        return calls

    def _peers(self, eager: Function) -> dict[str, Function]:
        if DEVICE != "cuda":
            return {}
        torch.compiler.reset()
        warnings.filterwarnings("ignore", module="torch")
        # As in a `.tile` kernel, f32 means f32. PyTorch's convolutions would otherwise use tf32.
        torch.backends.cudnn.allow_tf32 = False
        peers, form = {"PyTorch": eager}, self.row.compiled
        if form:
            peers["torch.compile"] = torch.compile(form if callable(form) else eager, dynamic=False)
        return {name: partial(on_device, DEVICE, function) for name, function in peers.items()}


class _BothPasses(_Forward):
    def checked(self) -> Calls:
        passes = Passes(self.row, small=self.small, device=DEVICE)
        eager = passes.eager
        passes.eager = partial(on_device, DEVICE, eager)
        return self._attempts(eager, lambda each: passes.fault(each) or partial(passes, each))


def on_device(device: str, function: Function, *arguments: Any) -> Any:
    """The rows' PyTorch forms make some tensors of their own."""
    with torch.device(device):
        return function(*arguments)


def contests(small: bool) -> Iterator[_Forward]:
    for field, rows in declared.FIELDS.items():
        for row in rows:
            yield _Forward(field, row, small)
            if row.name in PRODUCTS:
                yield _Forward(field, replace(row, tolerance=HALF_TOLERANCE), small, torch.float16)


def gradients(small: bool) -> Iterator[_Forward]:
    for field, rows in declared.FIELDS.items():
        yield from (_BothPasses(field, row, small) for row in filter(is_differentiable, rows))
