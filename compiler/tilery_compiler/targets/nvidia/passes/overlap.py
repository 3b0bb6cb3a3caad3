"""Which `wgmma` of a pipelined loop need not be waited for until the next trip.

That is so if the loop only accumulates or, with three stages or more, if one follows another.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Operation, Value
from tilery_compiler.ir.rewrite import inputs, substitute
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia.passes.builder import LayoutBuilder


class InFlightDot(NamedTuple):
    dot: Operation
    #: The next trip's name for its result.
    param: Value


class Overlaps:
    def __init__(self, loop: Operation, layouts: gpu.Layouts, uses: Mapping[Value, int]) -> None:
        self._loop, self._body, self._layouts, self._uses = loop, loop.regions[0], layouts, uses
        self._inside = set(self._body.walk())
        self.dots = [op for op in self._body.walk() if op.attrs.get("unit") == "wgmma"]

    def accumulations(self) -> list[InFlightDot]:
        """All of them, if each only adds to its own result of the last trip. Otherwise none."""
        found = [
            each
            for each in self._handed_on()
            if each.dot["accumulator"] is each.param and self._uses[each.param] == 1
            if all(map(self._stays, each.dot.args[:2]))
        ]
        return found if len(found) == len(self.dots) else []

    def after_first(self) -> list[InFlightDot]:
        """Those whose results the next trip needs only once it has waited for its first dot.

        An operand in registers must come from that dot, or the next trip might overwrite it early.
        """
        work = self._body.ops
        if not self.dots or self.dots[0] not in work:
            return []
        cut, derived = work.index(self.dots[0]) + 1, {self.dots[0].result}
        needed_early = {value for op in work[:cut] for value in inputs(op)}
        for op in work[cut:]:
            derived.update(() if derived.isdisjoint(inputs(op)) else op.results)

        def is_kept(operand: Value) -> bool:
            return self._stays(operand) if self._layouts[operand].is_shared else operand in derived

        return [
            each
            for each in self._handed_on()
            if each.dot in work[cut:] and each.param not in needed_early
            if all(map(is_kept, each.dot.args[:2])) and _owns_its_registers(each)
        ]

    def second_of_two(self) -> InFlightDot | None:
        """The later of just two, if only the next trip needs it and its operands can wait."""
        if len(self.dots) != 2 or self.dots[0] not in self._body.ops:
            return None
        shared = (arg for arg in self.dots[1].args[:2] if self._layouts[arg].is_shared)
        found = (each for each in self._handed_on() if each.dot is self.dots[1])
        return next(found, None) if all(map(self._stays, shared)) else None

    def _handed_on(self) -> Iterator[InFlightDot]:
        for _, param, following, _ in ops.carried(self._loop):
            dot = made_by(following, ops.DOT)
            if dot and dot in self.dots and self._uses[following] == 1:
                yield InFlightDot(dot, param)

    def _stays(self, operand: Value) -> bool:
        """Whether it lies in shared memory that a trip does not write."""
        return self._layouts[operand].is_shared and gpu.owner(operand) not in self._inside


def claim_after(
    b: LayoutBuilder, body: Block, first: Operation, running: Sequence[InFlightDot]
) -> None:
    """Takes up the results of the last trip where the wait for a dot has finished them."""
    cut = body.ops.index(first) + 1
    later, claimed = Block(ops=body.ops[cut:], results=body.results), {}
    del body.ops[cut:]
    with b.inside(body):
        for _, param in running:
            claimed[param] = b.tile(gpu.FINISH, [param], b.layouts[param], pending=0)
    substitute(later, claimed)
    body.ops, body.results = body.ops + later.ops, later.results


def _owns_its_registers(running: InFlightDot) -> bool:
    """In those of another carried value, its result would have to move before it is finished."""
    total = running.dot.result
    while op := made_by(total, ops.DOT, ops.PERMUTE, ops.RESHAPE, gpu.CONVERT):
        total = op.args[-1]  # these may work in place
    return total is running.param or bool(total.op and not total.op.regions)
