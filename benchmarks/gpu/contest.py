"""One row of a table: several ways to compute the same thing, checked and then timed in turns."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from tilery_compiler.backend.target import gpus

Function = Callable[..., Any]
#: By contender: its call, or None if its result is wrong.
Calls = dict[str, Callable[[], Any] | None]
#: Of the norm of the error, relative to the result's. It allows for bf16 between two products.
_TOLERANCE = 1e-2
#: Cycles for which the device is held, so that the host has queued a whole call before it starts.
_HEAD_START = 4_000_000
#: Without CUDA in PyTorch, launches copy its tensors over. That only shows that the command works.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TableRow(Protocol):
    @property
    def title(self) -> str: ...

    def checked(self) -> Calls: ...


@dataclass(frozen=True)
class Contest:
    title: str
    shapes: Sequence[tuple[int, ...]]
    dtype: torch.dtype
    #: It is given the inputs in f32.
    reference: Function
    contenders: Mapping[str, Function]
    #: The inputs that are indices, and what they are below.
    indices: Mapping[int, int] = field(default_factory=dict)

    def _input(self, place: int) -> torch.Tensor:
        shape = self.shapes[place]
        if place in self.indices:
            return torch.randint(self.indices[place], shape, device=DEVICE)
        spread = 1 if self.dtype.is_floating_point else 20
        return (spread * torch.randn(shape, device=DEVICE)).to(self.dtype)

    def checked(self) -> Calls:
        torch.manual_seed(0)
        inputs = [self._input(place) for place in range(len(self.shapes))]
        expected = self.reference(*(x.float() if x.dtype == self.dtype else x for x in inputs))
        calls = {name: partial(each, *inputs) for name, each in self.contenders.items()}
        return {name: call if _agree(call(), expected) else None for name, call in calls.items()}


def _agree(actual: Any, expected: Any) -> bool:
    if isinstance(expected, tuple):
        return all(_agree(*pair) for pair in zip(actual, expected, strict=True))
    wanted = expected.float()
    is_close = bool((actual.float() - wanted).norm() <= _TOLERANCE * wanted.norm())
    # The next contender may get this memory, and must not find the answer in it.
    actual.detach().zero_()
    return is_close


def seconds(calls: Calls, rounds: int) -> dict[str, float | None]:
    """The median time that the device takes over each call, from a cold cache."""
    stream = gpus().numbered(0).stream()

    def once(call: Callable[[], Any]) -> float:
        if DEVICE == "cuda":
            torch.cuda._sleep(_HEAD_START)  # type: ignore[no-untyped-call]
        return stream.seconds(call)

    turns = [{n: once(call) for n, call in calls.items() if call} for _ in range(rounds)]
    return {n: call and statistics.median(turn[n] for turn in turns) for n, call in calls.items()}
