"""The accesses of one program of a launch, each for any one trip and lane."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tilery.language.limits import TILE_ELEMENTS
from tilery.plan.scope import View
from tilery.tools.proofs.arithmetic import Arithmetic
from tilery.tools.proofs.calls import SymbolicCall, SymbolicLaunch
from tilery.tools.proofs.formulas import (
    Formula,
    below,
    conjuncts,
    data,
    every,
    make,
    some,
    substitution,
    variable,
)
from tilery.tools.proofs.generic import Generic
from tilery.tools.proofs.lanes import Exact, Lane, LaneFormulas
from tilery.tools.proofs.polynomials import Expansion, delinearized
from tilery.tools.proofs.tactics import follows
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.backend import MAX_GRID
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Operation, Value
from tilery_compiler.ir.types import Pointer
from tilery_compiler.terms import Term, negated, parts_of, where


@dataclass(eq=False)
class Access:
    op: Operation
    #: None if the array cannot be told.
    view: View | None
    #: The program, the trips and the lane, outermost first, each with its count if that is known.
    variables: dict[Term, Formula | None]
    #: It happens just where they all hold.
    guards: list[Formula]
    offset: Formula
    #: One for each axis of the view. They are inside it wherever the access happens.
    indices: Sequence[Formula] | None
    #: Whether the kernel itself must keep it inside the array.
    is_raw: bool
    #: Where this holds, an integer has wrapped and the formulas above may be wrong.
    overflow: Formula
    lane: Lane

    @property
    def writes(self) -> bool:
        return self.op.kind in ops.WRITERS


class SymbolicProgram:
    """Any one program of a launch that runs `generic`, as it does where `condition` holds."""

    def __init__(
        self, call: SymbolicCall, launch: SymbolicLaunch, condition: Formula, generic: Generic
    ) -> None:
        self.launch, self.generic, grid = launch, generic, launch.planned.grid
        self._call = call
        self.place = [
            0 if size == 1 else variable(f"program {axis}", 0, MAX_GRID - 1)
            for axis, size in enumerate(grid)
        ]
        function, arguments = generic.function, launch.planned.arguments
        self._views = {function.params[place]: view for place, view in launch.views.items()}
        written = MemoryAnalysis(function).written()
        self._written = {view.slot for param, view in self._views.items() if param in written}

        # A launch whose tiles are empty or too large does not compile.
        sizes = dict.fromkeys(x for shape in generic.shapes.values() for x in shape)
        is_launched = every(make("<", 0, size) for size in grid)
        compiles = every(below(x - 1, TILE_ELEMENTS) for x in sizes if isinstance(x, Term))
        #: What holds beside the call's facts, also if the grid is empty.
        self.facts = [condition, where(is_launched, compiles, True)]
        self._known = [*self.facts, *map(below, self.place, grid)]
        self._arithmetic = Arithmetic(partial(follows, call, self._known))
        for size in sizes:
            self._arithmetic.intervals.narrow(size, 1, TILE_ELEMENTS)
        for size in grid:
            self._arithmetic.intervals.narrow(size, 1, MAX_GRID)

        values = {}
        for place, (param, argument) in enumerate(zip(function.params, arguments, strict=True)):
            if isinstance(param.element, Pointer) or param.dtype.is_float:
                argument = data(f"scalar {place}", 0, 2**64) if place not in launch.views else 0
            else:
                self._arithmetic.intervals.narrow(argument, *param.dtype.limits)
            values[param] = argument
        self._lanes = LaneFormulas(
            generic, values, grid, self.place, self._arithmetic, self._is_constant
        )
        self._lane_variables: dict[tuple[int, Formula], Term] = {}
        variables = {x: n for x, n in zip(self.place, grid, strict=True) if isinstance(x, Term)}
        guards = [Exact(below(x, size), ()) for x, size in variables.items()]
        #: All but the reads that cannot leave an array that nothing writes.
        self.accesses = list(self._walk(function.body, dict(reversed(variables.items())), guards))

    def stored(self, access: Access) -> Exact:
        return self._lanes.exactly(partial(self._lanes, access.op["values"], access.lane))

    def _is_constant(self, param: Value) -> bool:
        return self._views[param].slot not in self._written

    def _walk(
        self, block: Block, variables: dict[Term, Formula | None], guards: list[Exact]
    ) -> Iterator[Access]:
        lanes = self._lanes
        for op in block.ops:
            if not any(map(self._matters, op.walk())):
                continue
            if op.kind is ops.CALL:
                yield from self._walk(op.regions[0], variables, guards)
            elif op.kind is ops.IF:
                test, fits = lanes.exactly(partial(lanes, op["condition"]))
                for region, holds in zip(op.regions, (test, negated(test)), strict=True):
                    yield from self._walk(region, variables, [*guards, Exact(holds, fits)])
            elif op.kind in ops.LOOPS:
                runs = [lanes.exactly(partial(self._runs, op))]
                if op.kind is ops.WHILE:  # By induction, no trip's test wraps unless a first does.
                    runs.append(Exact(True, self._again(op).fits))
                inner = variables | {lanes.trips[op]: None}
                yield from self._walk(op.regions[0], inner, [*guards, *runs])
            else:
                yield self._access(op, variables, guards)

    def _matters(self, op: Operation) -> bool:
        if op.kind is ops.READ and not _is_raw(op):
            return not self._is_constant(ops.declaration_of(op)["base"])
        return op.kind in (*ops.READERS, *ops.WRITERS)

    def _runs(self, loop: Operation) -> Formula:
        """Whether the loop makes the trip that its variable counts."""
        lanes, (body,), trip = self._lanes, loop.regions, self._lanes.trips[loop]
        if loop.kind is ops.FOR:
            index, stop, step = map(lanes, (body.params[0], loop["stop"], loop["step"]))
            rises, falls = (self._arithmetic.intervals.folded(make(s, step, 0)) for s in "><")
            ends = where(rises, make("<", index, stop), where(falls, make(">", index, stop), False))
            return every([make("<=", 0, trip), ends])
        again = self._again(loop).formula
        first, last = substitution({trip: 0}), substitution({trip: trip - 1})
        earlier = [first(again), last(again)]
        # What is linear in the trips holds for all of them if it does for the first and the last.
        if not all(_is_linear(test, trip) for test in conjuncts(again)):
            earlier.append(lanes.unknown_test(loop))
        return every([trip >= 0, lanes(loop["condition"]), some([trip <= 0, every(earlier)])])

    def _again(self, loop: Operation) -> Exact:
        return self._lanes.exactly(partial(self._lanes, loop.regions[0].results[0]))

    def _access(
        self, op: Operation, variables: dict[Term, Formula | None], guards: list[Exact]
    ) -> Access:
        lanes, shape = self._lanes, self.generic.shape(op["mask"])
        lane = tuple(self._lane_variable(axis, size) for axis, size in enumerate(shape))
        own = {x: size for x, size in zip(lane, shape, strict=True) if isinstance(x, Term)}
        guards = [*guards, *(Exact(below(x, size), ()) for x, size in own.items())]
        source = op.args[0].op if op.kind not in ops.INDEXED else None
        indexed = source if source and source.kind is ops.ADDRESS else op
        is_indexed = op.kind in ops.INDEXED
        is_on = partial(lanes.is_inside, op) if is_indexed else partial(lanes, op["mask"])
        guards.append(lanes.exactly(partial(is_on, lane)))

        view, is_raw, indices = self._view(op), _is_raw(indexed), None
        offset, fits = lanes.exactly(partial(lanes.offset, indexed, lane))
        if not is_raw:
            indices = [lanes(index, lane) for index in indexed.rest]
            guards.append(lanes.exactly(partial(lanes.is_inside, indexed, lane)))
        # An integer that wraps does harm only if all that is tested before it holds.
        overflow = negated(every(fits))
        for test, needs in reversed(guards):
            overflow = some([negated(every(needs)), every([test, overflow])])
        tests = list(dict.fromkeys(part for test, _ in guards for part in conjuncts(test)))
        if is_raw and view and view.layout.shape:
            indices = delinearized(offset, view.layout.shape, view.layout.strides)
            inside = every(map(below, indices, view.layout.shape))
            indices = indices if follows(self._call, [*self._known, *tests], inside) else None
        return Access(op, view, variables | own, tests, offset, indices, is_raw, overflow, lane)

    def _lane_variable(self, axis: int, size: Formula) -> Formula:
        if size == 1:
            return 0
        if (axis, size) not in self._lane_variables:
            high = TILE_ELEMENTS if isinstance(size, Term) else size
            lane = variable(f"lane {len(self._lane_variables)}", 0, high - 1)
            self._lane_variables[axis, size] = lane
            self._known.append(below(lane, size))
        return self._lane_variables[axis, size]

    def _view(self, op: Operation) -> View | None:
        (param, *others) = self._lanes.origins(op.args[0])
        is_plain = param is not None and not others and param.pointee is op.args[0].pointee
        return self._views[param] if param and is_plain else None


def _is_raw(access: Operation) -> bool:
    if access.kind not in ops.INDEXED:
        return True
    return "role" not in ops.declaration_of(access).attrs or bool(access.attrs.get("unchecked"))


def _is_linear(test: Formula, trip: Term) -> bool:
    if trip not in parts_of([test]):
        return True
    if test.operator not in ("<", "<="):
        return False
    for monomial in Expansion()(make("-", *test.operands)):
        if [atom for atom in monomial if trip in parts_of([atom])] not in ([], [trip]):
            return False
    return True
