"""Holds a lowering to the limits on the size of its tiles and of its unrolled code."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from operator import length_hint
from typing import Any

from tilery.language import limits
from tilery_compiler.diagnostics import Span, TileryError
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Operation, Value

#: A loop takes this many steps before the rest of it is judged by them.
_STEPS_BEFORE_FORECAST = 10_000


class LimitedBuilder(Builder):
    steps = 0
    #: How many conditions have been settled at compile time.
    decisions = 0

    def __init__(self, block: Block, span: Span) -> None:
        super().__init__(block, span)
        #: Every op so far, wherever it went.
        self.made: list[Operation] = []

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > limits.LOWERING_STEPS:
            raise self._too_long()

    def append(self, op: Operation) -> list[Value]:
        self.step()
        for result in op.results:
            if len(result.shape) > limits.TILE_RANK:
                raise limits.exceeded("the rank of this tile", limits.TILE_RANK, op.span)
            if result.type.count > limits.TILE_ELEMENTS:
                what, hint = f"the number of lanes of {result.type}", "loop over smaller tiles"
                raise limits.exceeded(what, limits.TILE_ELEMENTS, op.span, hint)
        self.made.append(op)
        return super().append(op)

    def trips(self, items: Iterator[Any]) -> Iterator[Any]:
        """The items of an unrolled loop, which is refused as soon as it is bound for the limit.

        Each trip that is left counts as the cheapest so far, unless trips are still getting
        cheaper, as those over a triangle do. Nothing is foretold of a loop that has settled a
        condition, which may go the other way in every later trip.
        """
        start, decisions, cheapest = self.steps, self.decisions, sys.maxsize
        for item in items:
            before = self.steps
            self.step()
            yield item
            if (cost := self.steps - before) < cheapest:
                cheapest = cost
            elif (
                self.decisions == decisions
                and self.steps - start > _STEPS_BEFORE_FORECAST
                and self.steps + cheapest * _count_left(items) > limits.LOWERING_STEPS
            ):
                raise self._too_long()

    def _too_long(self) -> TileryError:
        hint = "a loop over `range` is not unrolled, as one over `static_range` is"
        return limits.exceeded("the unrolled code", limits.LOWERING_STEPS, self.span, hint)


def _count_left(items: Iterator[Any]) -> int:
    try:
        return length_hint(items)
    except OverflowError:
        return sys.maxsize
