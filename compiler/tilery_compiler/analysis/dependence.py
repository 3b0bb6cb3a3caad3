"""Dependence analysis of one launch: may a load see what a store of the same launch wrote?

With the grid and the integer arguments known, most addresses are linear in the program's id, the
trips of loops and the lanes of a tile, and masks are linear constraints. A load and a store
that are not understood so are taken to depend on each other.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple, TypeAlias

import numpy as np

from tilery_compiler.analysis.linear import Index, Linear, LinearAnalysis, Part
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rules import INTEGERS

#: Bounds try constraints in every order, so the time grows quickly with their number.
_MOST_CONSTRAINTS = 6


def reads_before_writing(
    function: Function,
    grid: Sequence[int],
    arguments: Mapping[int, int],
    sources: Collection[int],
    targets: Collection[int],
) -> bool:
    """Whether no load through one of `sources` can follow a write to its bytes through `targets`.

    Those are places among the parameters. `arguments` has, by place, their addresses and the
    integers that are known.
    """
    params, origins = function.params, MemoryAnalysis(function).origins
    known = {params[place]: number for place, number in arguments.items()}
    accesses = list(_LaunchForms(grid, known).accesses(function.body, (), ()))

    def through(places: Collection[int], *, writing: bool) -> list[tuple[int, _Touched]]:
        pointers = {None, *(params[place] for place in places)}
        return [
            (order, access)
            for order, access in enumerate(accesses)
            if (access.op.kind in ops.WRITERS) == writing
            and pointers & origins(access.op["pointers"])
        ]

    programs = {Index(("program", axis), extent) for axis, extent in enumerate(grid)}
    return all(
        first < second and _meet_only_within(load, store, programs | {*load.trips} & {*store.trips})
        for (first, load), (second, store) in product(
            through(sources, writing=False), through(targets, writing=True)
        )
    )


#: Forms in variables alone, each of which is at most 0.
_Constraints: TypeAlias = tuple[Linear, ...]


class _Touched(NamedTuple):
    """What an access touches, in all programs at once."""

    op: Operation
    #: Of each byte.
    address: Linear | None
    constraints: _Constraints
    #: Those of the loops around it.
    trips: tuple[Index, ...]


def _highest(form: Linear, constraints: _Constraints = ()) -> int:
    """An upper bound, which subtracts the constraints that cancel whole terms."""
    _, bound = form.bounds()
    for constraint in (each for each in constraints if each.terms):
        term, coefficient = next(iter(constraint.terms.items()))
        factor = form.terms.get(term, 0) // coefficient
        rest = form.plus(constraint, -factor)
        if factor > 0 and rest.terms.keys().isdisjoint(constraint.terms):
            bound = min(bound, _highest(rest, constraints))
    return bound


def _meet_only_within(one: _Touched, other: _Touched, variables: set[Index]) -> bool:
    """Whether they touch one byte only where these variables are the same for both.

    Addresses are compared as numbers are, from the leading digit: if all smaller terms together
    cannot make up for one step of the largest, it is equal in both, and is dropped.
    """
    a, b = one.address, other.address
    if a is None or b is None:
        return False
    pending = {term for variable in variables for term in Linear.of(variable).terms}
    while pending and (a.terms or b.terms):
        step = max([*a.terms.values(), *b.terms.values()], key=abs)
        digits = [{term for term, n in side.terms.items() if n == step} for side in (a, b)]
        a, b = (
            Linear({term: n for term, n in side.terms.items() if n != step}, side.constant)
            for side in (a, b)
        )
        above = _highest(a, one.constraints) + _highest(b.times(-1), other.constraints)
        below = _highest(b, other.constraints) + _highest(a.times(-1), one.constraints)
        if max(above, below) >= abs(step):
            return False
        if digits[0] == digits[1] and len(digits[0]) == 1:
            pending -= digits[0]
    return not pending


class _LaunchForms(LinearAnalysis):
    """Puts numbers for what the launch decides, and variables for its programs and trips."""

    def __init__(self, grid: Sequence[int], known: Mapping[Value, int]) -> None:
        super().__init__(splits_scalars=True)
        self._grid = grid
        self._forms.update({(value, None): Linear(constant=n) for value, n in known.items()})

    def accesses(
        self, block: Block, holding: _Constraints, trips: tuple[Index, ...]
    ) -> Iterator[_Touched]:
        """In program order, without the branches that no program takes."""
        for op in block.ops:
            if op.kind in ops.ACCESSES:
                byte = Linear.of(Index("byte", op["pointers"].pointee.size))
                address = self._exact(op["pointers"])
                yield _Touched(
                    op, address and address.plus(byte), self._and(op["mask"], holding), trips
                )
            elif op.kind in ops.LOOPS:
                trip, bounds = self._enter(op)
                yield from self.accesses(op.regions[0], _useful(*bounds, *holding), (*trips, trip))
            elif op.kind is ops.IF and self._number(op["condition"]) is None:
                yield from self.accesses(op.regions[0], self._and(op["condition"], holding), trips)
                yield from self.accesses(op.regions[1], holding, trips)
            elif op.kind in (ops.IF, ops.CALL):
                taken = op.regions[op.kind is ops.IF and not self._number(op["condition"])]
                yield from self.accesses(taken, holding, trips)
                for result, value in zip(op.results, taken.results, strict=True):
                    self._forms[result, None] = self(value)
            else:
                for result in op.results:
                    self(result)  # Asked in program order, so the recursion stays shallow.

    def _enter(self, loop: Operation) -> tuple[Index, _Constraints]:
        """The loop's trip, and what holds in its body. What it carries stays unknown."""
        if loop.kind is ops.FOR and (step := self._number(loop["step"]) or 0) > 0:
            start, stop = self._exact(loop["start"]), self._exact(loop["stop"])
            if start and stop:
                trip = Index(loop, -(-_highest(stop.plus(start, -1)) // step))
                index = start.plus(Linear.of(trip), step)
                self._forms[loop.regions[0].params[0], None] = index
                return trip, (index.plus(stop, -1).shifted(1),)
        return Index(loop, 2**64), ()

    def _exact(self, value: Value) -> Linear | None:
        """Its form, if that holds only variables and never wraps."""
        form = self(value)
        if any(isinstance(factor, Part) for term in form.terms for factor in term):
            return None
        least, most = (-(2**62), 2**62) if value.element.kind == "pointer" else value.dtype.limits
        low, high = form.bounds()
        return form if least <= low and high <= most else None

    def _number(self, value: Value) -> int | None:
        return None if self(value).terms else self(value).constant

    def _widened(self, value: Value, axis: int | None) -> Linear:
        return self._exact(value) or Linear.of(Part.of(value))

    def _derive(self, op: Operation, value: Value, axis: int | None) -> Linear | None:
        if op.kind in (ops.PROGRAM_ID, ops.NUM_PROGRAMS):
            program = Index(("program", op.attrs["axis"]), self._grid[op.attrs["axis"]])
            return Linear.of(program) if op.kind is ops.PROGRAM_ID else Linear({}, program.extent)
        kinds = {each.element.kind for each in (value, *op.args)}
        if op.kind is ops.HINT or (op.kind is ops.BITCAST and kinds == {"pointer"}):
            return self(op["x"])
        if op.kind is ops.SELECT and (condition := self._number(op["condition"])) is not None:
            return self(op["yes" if condition else "no"])
        # Of addresses, only the distances between them are true.
        is_foldable = op.kind.elementwise or op.kind is ops.CONST
        if is_foldable and op.kind.evaluate and kinds.isdisjoint(("pointer", "float")):
            numbers = list(map(self._number, op.args))
            if None not in numbers:
                arrays = [np.array(n, v.dtype.numpy) for n, v in zip(numbers, op.args, strict=True)]
                with np.errstate(all="ignore"):
                    return Linear(constant=int(op.kind.evaluate(op, arrays).item()))
        return super()._derive(op, value, axis)

    def _and(self, mask: Value, holding: _Constraints) -> _Constraints:
        """What also holds in the lanes where a bool is true."""
        found, parts = [], [part for (part,) in self(mask).terms]
        for part in islice(parts, 4 * _MOST_CONSTRAINTS):
            if not isinstance(part, Part) or (op := part.value.op) is None:
                continue
            if op.kind is ops.AND:
                parts += (p for arg in op.args for (p,) in self(arg).rearranged(part.axes).terms)
            if op.kind not in (ops.LT, ops.LE) or op["x"].element.kind not in INTEGERS:
                continue
            if (x := self._exact(op["x"])) and (y := self._exact(op["y"])):
                excess = x.plus(y, -1).shifted(op.kind is ops.LT)
                found.append(excess.rearranged(part.axes))
        return _useful(*found, *holding)


def _useful(*constraints: Linear) -> _Constraints:
    return tuple(each for each in constraints if _highest(each) > 0)[:_MOST_CONSTRAINTS]
