"""Dependence analysis of one launch: may a load see what a store of the same launch wrote?

With the grid and the integer arguments known, most addresses are linear in the program's id, the
trips of loops and the lanes of a tile, and masks are linear constraints. A load and a store
that are not understood so are taken to depend on each other.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.core import Block, Function, Op, Value
from tilery_compiler.ir.types import BOOL, Pointer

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
    known: dict[Value, _Known] = {params[place]: _Linear(n) for place, n in arguments.items()}
    accesses = list(_Evaluator(grid, known).accesses(function.body, (), ()))

    def through(places: Collection[int], *, writing: bool) -> list[tuple[int, _Access]]:
        pointers = {None, *(params[place] for place in places)}
        return [
            (order, access)
            for order, access in enumerate(accesses)
            if (access.op.kind in ops.WRITERS) == writing and pointers & origins(access.op.args[0])
        ]

    programs = {_Variable("program", axis, extent) for axis, extent in enumerate(grid)}
    return all(
        first < second and _meet_only_within(load, store, programs | {*load.trips} & {*store.trips})
        for (first, load), (second, store) in product(
            through(sources, writing=False), through(targets, writing=True)
        )
    )


class _Variable(NamedTuple):
    """An integer from 0 up to `extent`."""

    kind: str
    #: An axis, or a loop.
    which: object
    extent: int


@dataclass(frozen=True)
class _Linear:
    constant: int
    #: No coefficient is 0.
    terms: Mapping[_Variable, int] = field(default_factory=dict)

    @staticmethod
    def of(variable: _Variable) -> _Linear:
        return _Linear(0, {variable: 1} if variable.extent > 1 else {})

    def plus(self, other: _Linear, times: int = 1) -> _Linear:
        terms = dict(self.terms)
        for variable, coefficient in other.terms.items():
            terms[variable] = terms.get(variable, 0) + times * coefficient
        constant = self.constant + times * other.constant
        return _Linear(constant, {variable: n for variable, n in terms.items() if n})

    def times(self, factor: int) -> _Linear:
        return _Linear(0).plus(self, factor)

    def highest(self, constraints: _Constraints = ()) -> int:
        """An upper bound, which subtracts the constraints that cancel whole terms."""
        bound = self.constant + sum(max(n, 0) * (v.extent - 1) for v, n in self.terms.items())
        for constraint in (each for each in constraints if each.terms):
            variable, coefficient = next(iter(constraint.terms.items()))
            factor = self.terms.get(variable, 0) // coefficient
            rest = self.plus(constraint, -factor)
            if factor > 0 and rest.terms.keys().isdisjoint(constraint.terms):
                bound = min(bound, rest.highest(constraints))
        return bound

    def lowest(self, constraints: _Constraints = ()) -> int:
        return -self.times(-1).highest(constraints)


#: Each is at most 0.
_Constraints: TypeAlias = tuple[_Linear, ...]
#: An integer, an address or a constant bool; or what holds in the lanes where a bool is true.
_Known: TypeAlias = _Linear | _Constraints | None


class _Access(NamedTuple):
    op: Op
    #: Of each byte that it touches.
    address: _Linear | None
    constraints: _Constraints
    #: Those of the loops around it.
    trips: tuple[_Variable, ...]


def _meet_only_within(one: _Access, other: _Access, variables: set[_Variable]) -> bool:
    """Whether they touch one byte only where these variables are the same for both.

    Addresses are compared as numbers are, from the leading digit: if all smaller terms together
    cannot make up for one step of the largest, it is equal in both, and is dropped.
    """
    a, b = one.address, other.address
    if a is None or b is None:
        return False
    pending = {variable for variable in variables if variable.extent > 1}
    while pending and (a.terms or b.terms):
        step = max([*a.terms.values(), *b.terms.values()], key=abs)
        digits = [{v for v, n in side.terms.items() if n == step} for side in (a, b)]
        a, b = (
            _Linear(side.constant, {v: n for v, n in side.terms.items() if n != step})
            for side in (a, b)
        )
        above = a.highest(one.constraints) - b.lowest(other.constraints)
        below = b.highest(other.constraints) - a.lowest(one.constraints)
        if max(above, below) >= abs(step):
            return False
        if digits[0] == digits[1] and len(digits[0]) == 1:
            pending -= digits[0]
    return not pending


class _Evaluator:
    """Runs all programs at once, on what is known. It skips the branches that none takes."""

    def __init__(self, grid: Sequence[int], known: dict[Value, _Known]) -> None:
        self._grid, self._known = grid, known

    def accesses(
        self, block: Block, holding: _Constraints, trips: tuple[_Variable, ...]
    ) -> Iterator[_Access]:
        """In program order."""
        for op in block.ops:
            args = [self._known.get(arg) for arg in op.args]
            if op.kind is ops.LOAD or op.kind in ops.WRITERS:
                byte = _Linear.of(_Variable("byte", None, op.args[0].pointee.size))
                address = args[0].plus(byte) if isinstance(args[0], _Linear) else None
                yield _Access(op, address, _both(args[1], holding), trips)
            elif op.kind in ops.LOOPS:
                trip, bounds = self._enter(op, args)
                yield from self.accesses(op.regions[0], _both(bounds, holding), (*trips, trip))
            elif op.kind is ops.IF and _number(args[0]) is None:
                yield from self.accesses(op.regions[0], _both(args[0], holding), trips)
                yield from self.accesses(op.regions[1], holding, trips)
            elif op.kind in (ops.IF, ops.CALL):
                taken = op.regions[op.kind is ops.IF and not _number(args[0])]
                yield from self.accesses(taken, holding, trips)
                self._known.update(
                    zip(op.results, map(self._known.get, taken.results), strict=True)
                )
            elif len(op.results) == 1 and not op.regions:
                self._known[op.result] = _unless_it_wraps(self._result(op, args), op.result)

    def _enter(self, loop: Op, args: Sequence[_Known]) -> tuple[_Variable, _Constraints]:
        """The loop's trip, and what holds in its body. What it carries stays unknown."""
        if loop.kind is ops.FOR:
            start, stop, step = args[0], args[1], _number(args[2])
            if isinstance(start, _Linear) and isinstance(stop, _Linear) and step and step > 0:
                trip = _Variable("trip", loop, -(-stop.plus(start, -1).highest() // step))
                index = self._known[loop.regions[0].params[0]] = start.plus(_Linear.of(trip), step)
                return trip, (_less(index, stop),)
        return _Variable("trip", loop, 2**64), ()

    def _result(self, op: Op, args: Sequence[_Known]) -> _Known:
        kind, numbers = op.kind, list(map(_number, args))
        if op.result.element.kind == "float":
            return None
        if kind is ops.CONST:
            return _Linear(int(op.attrs["value"]))
        if kind is ops.IOTA:
            return _Linear.of(_Variable("lane", 0, op.attrs["size"]))
        if kind in (ops.PROGRAM_ID, ops.NUM_PROGRAMS):
            program = _Variable("program", op.attrs["axis"], self._grid[op.attrs["axis"]])
            return _Linear.of(program) if kind is ops.PROGRAM_ID else _Linear(program.extent)
        if (axes := axis_origins(op)) is not None:
            return _rearranged(args[0], axes)
        are_pointers = [isinstance(value.element, Pointer) for value in (op.result, *op.args)]
        if kind is ops.HINT or (kind is ops.BITCAST and all(are_pointers)):
            return args[0]
        if kind is ops.SELECT and numbers[0] is not None:
            return args[1] if numbers[0] else args[2]
        if any(are_pointers) and kind is not ops.OFFSET:
            return None  # Only the distances between addresses are true.
        if kind.elementwise and kind.evaluate and None not in numbers and not any(are_pointers):
            arrays = [np.array(n, v.dtype.numpy) for n, v in zip(numbers, op.args, strict=True)]
            with np.errstate(all="ignore"):
                return _Linear(int(kind.evaluate(op, arrays).item()))
        if kind is ops.AND and op.result.element is BOOL:
            return _both(*args)
        return _arithmetic(op, args)


def _arithmetic(op: Op, args: Sequence[_Known]) -> _Known:
    match op.kind, args:
        case ops.CAST, [_Linear() as x] if op.result.element is not BOOL:
            return x
        case ops.NEG, [_Linear() as x]:
            return x.times(-1)
        case ops.ADD | ops.SUB, [_Linear() as x, _Linear() as y]:
            return x.plus(y, 1 if op.kind is ops.ADD else -1)
        case ops.OFFSET, [_Linear() as x, _Linear() as y]:
            return x.plus(y, op.result.pointee.size)
        case ops.MUL, [_Linear() as x, _Linear() as y] if not (x.terms and y.terms):
            return x.times(y.constant) if x.terms else y.times(x.constant)
        case ops.LT, [_Linear() as x, _Linear() as y]:
            return (_less(x, y),)
        case ops.LE, [_Linear() as x, _Linear() as y]:
            return (x.plus(y, -1),)
    return None


def _less(x: _Linear, y: _Linear) -> _Linear:
    return x.plus(y, -1).plus(_Linear(1))


def _number(known: _Known) -> int | None:
    return known.constant if isinstance(known, _Linear) and not known.terms else None


def _both(*conditions: _Known) -> _Constraints:
    """Without the constraints that always hold."""
    found = (each for known in conditions if isinstance(known, tuple) for each in known)
    return tuple(each for each in found if each.highest() > 0)[:_MOST_CONSTRAINTS]


def _unless_it_wraps(known: _Known, value: Value) -> _Known:
    if not isinstance(known, _Linear):
        return known
    low, high = (-(2**62), 2**62) if isinstance(value.element, Pointer) else value.dtype.limits
    return known if low <= known.lowest() and known.highest() <= high else None


def _rearranged(known: _Known, axes: list[int | None]) -> _Known:
    """`axes` gives, for each new axis, the old one that runs along it."""

    def moved(form: _Linear) -> _Linear:
        terms = {
            v._replace(which=axes.index(v.which)) if v.kind == "lane" else v: n  # type: ignore[arg-type]
            for v, n in form.terms.items()
        }
        return _Linear(form.constant, terms)

    return tuple(map(moved, known)) if isinstance(known, tuple) else known and moved(known)
