"""The loop over the programs that a thread has been given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Effect, Function, Value
from tilery_compiler.ir.rewrite import inputs
from tilery_compiler.llvm.emitter import Emitter, Reg, StackVariable
from tilery_compiler.targets.cpu.ops import EXTENT, MERGED, merged_op
from tilery_compiler.targets.cpu.runtime.interrupts import InterruptChecks


def invariants(function: Function) -> set[Value]:
    """The values that are the same in every trip of every program, and take no loop to compute."""
    found, varying = {*function.params}, (ops.PROGRAM_ID, MERGED, EXTENT, *ops.LOOPS)
    for op in function.body.ops:
        is_plain = op.effect is Effect.PURE and all(x.kind not in varying for x in op.walk())
        if is_plain and found.issuperset(inputs(op)):
            found.update(op.results)
    return found


def _axis_order(function: Function) -> list[int]:
    """The grid's axes, from the one that moves fastest."""
    first = op.attrs["axis"] if (op := merged_op(function)) else 0
    return sorted(range(3), key=lambda axis: axis != first)


class GridWalk:
    def __init__(self, e: Emitter, function: Function, sizes: Sequence[Reg]) -> None:
        self._e, self.sizes = e, sizes
        self._order, self._merges = _axis_order(function), merged_op(function) is not None
        self._end, self._count = e.named("%end", "i64"), e.const(1, "i64")
        #: Of the present program: its number, and its place along each axis.
        self.number, self.place = e.named("%begin", "i64"), dict[int, Reg]()

    def merge(self, most: Reg) -> Reg:
        """Takes the present program and up to `most - 1` of its neighbours. Gives their count."""
        e, axis = self._e, self._order[0]
        left = e.min(self._end - self.number, self.sizes[axis] - self.place[axis])
        self._count = e.min(most, left)
        return self._count

    @contextmanager
    def programs(self, checks: InterruptChecks, work: int) -> Iterator[None]:
        e, rest, places = self._e, self.number, {}
        for axis in self._order:
            places[axis] = StackVariable(e, e.binary("urem", rest, self.sizes[axis]))
            rest = e.binary("udiv", rest, self.sizes[axis])
        with self._numbers(checks, work) as self.number:
            self.place = {axis: variable.get() for axis, variable in places.items()}
            yield
            step = self._count
            for axis, variable in places.items():
                following = self.place[axis] + step
                carries = following.eq(self.sizes[axis])
                variable.set(e.select(carries, 0, following))
                step = carries.to("zext", "i64")

    @contextmanager
    def _numbers(self, checks: InterruptChecks, work: int) -> Iterator[Reg]:
        if not self._merges:
            with checks.loop(self.number, self._end, work) as number:
                yield number
            return
        following = StackVariable(self._e, self.number)
        with self._e.repeat() as go_on_if:
            number = following.get()
            go_on_if(number < self._end)
            yield number
            checks.spend(self._count * work)
            following.set(number + self._count)
