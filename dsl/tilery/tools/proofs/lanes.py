"""What one lane of an IR value holds, as a formula over the sizes, the program and its trips.

Integers are unbounded here, so each result comes with the conditions under which none wraps. What
is not modelled, such as a float or a reduction, is an uninterpreted function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilery.tools.proofs.arithmetic import Arithmetic
from tilery.tools.proofs.formulas import Formula, add, below, data, every, make, multiply, variable
from tilery.tools.proofs.generic import Generic
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Operation, Value
from tilery_compiler.ir.types import BOOL, I64, Pointer
from tilery_compiler.terms import Term, parts_of, where

Lane: TypeAlias = tuple[Formula, ...]


class Exact(NamedTuple):
    formula: Formula
    #: It is the kernel's value if these hold.
    fits: tuple[Formula, ...]


class LaneFormulas:
    """A pointer's formula counts elements from its parameter."""

    def __init__(
        self,
        generic: Generic,
        arguments: Mapping[Value, Formula],
        grid: Sequence[Formula],
        program: Sequence[Formula],
        arithmetic: Arithmetic,
        constant_arrays: Callable[[Value], bool],
    ) -> None:
        self._generic, self._arguments, self._grid = generic, arguments, grid
        self._program, self._arithmetic = program, arithmetic
        self._is_constant = constant_arrays
        self.origins = MemoryAnalysis(generic.function).origins
        #: The variable that counts each loop's trips.
        self.trips: dict[Operation, Term] = {}
        self._around: dict[Operation, tuple[Term, ...]] = {}
        #: For each value a number, the trips around it, and the loop whose parameter it is.
        self._places: dict[Value, tuple[int, tuple[Term, ...], Operation | None]] = {}
        self._known: dict[tuple[Value, Lane], Exact] = {}
        self._pending: set[Value] = set()
        self._index(generic.function.body, ())

    def _index(self, block: Block, trips: tuple[Term, ...]) -> None:
        for op in block.ops:
            inner = trips
            if op.kind in ops.LOOPS:
                self.trips[op] = variable(f"trip {len(self.trips)}", 0, 2**64)
                inner = self._around[op] = (*trips, self.trips[op])
            for region in op.regions if op.kind in ops.CONTROL_FLOW else ():
                for param in region.params:
                    self._places[param] = len(self._places), inner, op
                self._index(region, inner)
            for result in op.results:
                self._places[result] = len(self._places), trips, None

    def exactly(self, compute: Callable[[], Formula]) -> Exact:
        """Gathers the conditions of all the values that `compute` asks for."""
        arithmetic = self._arithmetic
        outer, arithmetic.fits = arithmetic.fits, {}
        found = Exact(compute(), tuple(arithmetic.fits))
        arithmetic.fits = outer
        return found

    def __call__(self, value: Value, lane: Lane = ()) -> Formula:
        """`lane` is of a tile to which the value broadcasts."""
        shape = self._generic.shape(value)
        own = zip(lane[len(lane) - len(shape) :], shape, strict=True)
        lane = tuple(0 if size == 1 else place for place, size in own)
        if (value, lane) not in self._known:
            self._known[value, lane] = self.exactly(lambda: self._compute(value, lane))
        formula, fits = self._known[value, lane]
        self._arithmetic.fits |= dict.fromkeys(fits)
        return formula

    def is_inside(self, access: Operation, lane: Lane) -> Formula:
        """Whether an indexed access has this lane on."""
        sizes, _ = ops.sizes_and_strides(ops.declaration_of(access))
        tests = [self(access["mask"], lane)]
        for axis, (index, size) in enumerate(zip(access.rest, sizes, strict=True)):
            if axis not in access.attrs.get("unchecked", ()):
                tests.append(below(self(index, lane), self(size)))
        return every(tests)

    def offset(self, access: Operation, lane: Lane) -> Formula:
        if access.kind not in ops.INDEXED:
            return self(access["pointers"], lane)
        array = ops.declaration_of(access)
        pairs = zip(access.rest, ops.sizes_and_strides(array)[1], strict=True)
        return add(self(array["base"]), *(multiply(self(i, lane), self(s)) for i, s in pairs))

    def unknown_test(self, loop: Operation) -> Formula:
        """A condition that may be anything in each trip."""
        trips = self._around[loop]
        return make("!=", data(f"test of {trips[-1]}", 0, 1, *self._program, *trips), 0)

    def _compute(self, value: Value, lane: Lane) -> Formula:
        if value in self._arguments:
            return self._arguments[value]
        op, loop = value.op, self._places[value][2]
        found = self._carried(loop, value, lane) if loop else op and self._result(op, value, lane)
        if found is None:
            number, trips, _ = self._places[value]
            return _unknown(value, f"value {number}", *self._program, *trips, *lane)
        return found

    def _result(self, op: Operation, value: Value, lane: Lane) -> Formula | None:
        kind, place = op.kind, op.results.index(value)
        if kind is ops.CONST:
            return self._constant(op)
        if kind is ops.IOTA:
            return lane[0]
        if kind in (ops.PROGRAM_ID, ops.NUM_PROGRAMS):
            return (self._program if kind is ops.PROGRAM_ID else self._grid)[op.attrs["axis"]]
        if kind in (ops.BROADCAST, ops.HINT):
            return self(op.args[0], lane)
        if kind in (ops.RESHAPE, ops.PERMUTE, ops.SLICE):
            source = self._source(op, lane)
            return None if source is None else self(op.args[0], source)
        if kind is ops.CALL:
            return self(op.regions[0].results[place], lane)
        if kind in (ops.IF, ops.SELECT):
            sides = [region.results[place] for region in op.regions] or op.args[1:]
            test = self._arithmetic.intervals.folded(self(op.args[0], lane))
            if not isinstance(test, Term):
                return self(sides[0 if test else 1], lane)
            return where(test, *(self(side, lane) for side in sides))
        if kind is ops.ADDRESS:
            return self.is_inside(op, lane) if place else self.offset(op, lane)
        if kind in ops.READERS:
            return self._loaded(op, lane)
        if kind is ops.OFFSET:
            return self._arithmetic.fitted(add(*(self(arg, lane) for arg in op.args)), I64)
        return self._elementwise(op, lane) if kind.elementwise else None

    def _constant(self, op: Operation) -> Formula | None:
        number, dtype = op.attrs["value"], op.result.dtype
        if dtype.is_float:
            return _unknown(op.result, f"{number!r} as {dtype}")
        formula = self._generic.varying.get(op, number)
        return self._arithmetic.fitted(formula, dtype) if isinstance(formula, Term) else formula

    def _source(self, op: Operation, lane: Lane) -> Lane | None:
        """The lane of the operand that an op moves here."""
        if op.kind is ops.PERMUTE:
            return tuple(lane[op.attrs["order"].index(axis)] for axis in range(len(lane)))
        old, new = self._generic.shape(op.args[0]), self._generic.shape(op.result)
        if op.kind is ops.SLICE:
            axis, start, step = (op.attrs[name] for name in ("axis", "start", "step"))
            moved = (*lane[:axis], add(start, multiply(lane[axis], step)), *lane[axis + 1 :])
            return None if op in self._generic.varying else moved
        if [size for size in old if size != 1] == [size for size in new if size != 1]:
            places = (place for place, size in zip(lane, new, strict=True) if size != 1)
            return tuple(0 if size == 1 else next(places) for size in old)
        flat = add(*(multiply(place, *new[axis + 1 :]) for axis, place in enumerate(lane)))
        rows = [make("//", flat, multiply(*old[axis + 1 :])) for axis in range(len(old))]
        return (*rows[:1], *(make("%", *pair) for pair in zip(rows[1:], old[1:], strict=True)))

    def _loaded(self, op: Operation, lane: Lane) -> Formula | None:
        """Memory that the launch does not write gives the same at each read of one place."""
        (param, *others) = self.origins(op.args[0])
        if others or param is None or not self._is_constant(param):
            return None
        if param.pointee is not op.result.element:
            return None
        is_on = self.is_inside(op, lane) if op.kind is ops.READ else self(op["mask"], lane)
        name = f"array {self._generic.function.params.index(param)}"
        place = [self(index, lane) for index in op.rest]
        if op.kind is ops.LOAD or "role" not in ops.declaration_of(op).attrs:
            name, place = f"flat {name}", [self.offset(op, lane)]
        return where(is_on, _unknown(op.result, name, *place), self(op.args[2], lane))

    def _elementwise(self, op: Operation, lane: Lane) -> Formula | None:
        kinds = {value.element.kind for value in (*op.args, op.result)}
        if "pointer" in kinds:
            return None
        operands = [self(arg, lane) for arg in op.args]
        if "float" not in kinds and (found := self._arithmetic(op, *operands)) is not None:
            return found
        name = f"{op.kind} {op.attrs} of {[arg.element for arg in op.args]}"
        return _unknown(op.result, name, *operands)

    def _carried(self, loop: Operation, param: Value, lane: Lane) -> Formula | None:
        """A loop's index, or a value that it moves by the same step in each trip."""
        trip = self.trips[loop]
        if loop.kind is ops.FOR and param is loop.regions[0].params[0]:
            start, stop, step = map(self, loop.args[:3])
            index, intervals = add(start, multiply(trip, step)), self._arithmetic.intervals
            ends = [*intervals(start), *intervals(stop)]
            intervals.narrow(index, ends[0] if intervals(step)[0] >= 0 else min(ends), max(ends))
            return index
        first, following = next((a, c) for a, b, c, _ in ops.carried(loop) if b is param)
        if param in self._pending or param.element.kind == "float":
            return None
        self._pending.add(param)
        step = self._step(param, following, lane)
        self._pending.remove(param)
        if step is None or trip in parts_of([step]):
            return None
        if step == 0:
            return self(first, lane)
        dtype = I64 if isinstance(param.element, Pointer) else param.element
        return self._arithmetic.fitted(add(self(first, lane), multiply(trip, step)), dtype)

    def _step(self, param: Value, value: Value, lane: Lane) -> Formula | None:
        """How much more than `param` it is."""
        if value is param or (op := value.op) is None:
            return 0 if value is param else None
        if op.kind is ops.CALL:
            return self._step(param, op.regions[0].results[op.results.index(value)], lane)
        if op.kind in (ops.ADD, ops.SUB, ops.OFFSET):
            for moved, by in (op.args, op.args[::-1]) if op.kind is ops.ADD else (op.args,):
                if (step := self._step(param, moved, lane)) is not None:
                    return make("-" if op.kind is ops.SUB else "+", step, self(by, lane))
        return None


def _unknown(value: Value, name: str, *arguments: Formula) -> Formula:
    """A float stands for its bits."""
    element = value.element
    if element is BOOL:
        return make("!=", data(name, 0, 1, *arguments), 0)
    is_integer = not isinstance(element, Pointer) and element.is_integer
    low, high = element.limits if is_integer else I64.limits  # type: ignore[union-attr]
    return data(name, low, high, *arguments)
