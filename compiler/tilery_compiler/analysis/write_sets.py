"""Where one launch stores, found without running its tiles or reading memory.

A kernel's scalars are evaluated for all programs and trips at once, as NumPy arrays with an axis
for each of those. The linear forms of a store's pointers and mask then give a `Box` for each
time that it runs. What depends on memory, or is not linear in the lanes, is unknown.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilery_compiler.analysis.coverage import Box
from tilery_compiler.analysis.linear import Index, Linear, LinearAnalysis, Part, conjuncts
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Function, Number, Operation, Value
from tilery_compiler.ir.types import Array, Pointer, Shape

#: Of programs times trips. It bounds the time and the memory that a launch's analysis takes.
MOST_RUNS = 2**22
#: Sums of numbers below this do not overflow, nor does such a step times a tile's length.
_LARGE, _LARGEST_STEP = 2**60, 2**36


@dataclass
class WriteSet:
    """Of a launch, through one pointer parameter."""

    #: The elements that it surely stores.
    boxes: list[Box] = field(default_factory=list)
    #: Whether it stores no others.
    is_exact: bool = True
    #: If it may read, those of the boxes that it stores before any read.
    before_reads: list[Box] | None = None

    @property
    def may_store(self) -> bool:
        return bool(self.boxes) or not self.is_exact


class _Store(NamedTuple):
    address: Linear
    #: What its mask requires: scalars that are true, and forms that are at most 0.
    tests: list[Value]
    excesses: list[Linear]


class _Stored(NamedTuple):
    param: Value
    #: Which programs and trips store the boxes.
    live: Array
    box: Box

    def equals(self, other: _Stored) -> bool:
        pairs: Iterable[Any] = zip([self.live, *self.box], [other.live, *other.box], strict=True)
        return self.param is other.param and all(np.array_equal(*pair) for pair in pairs)


class _Unknown(Exception):
    pass


class WriteSetAnalysis:
    """For a function that `passes.slicing.write_slice` has made."""

    def __init__(self, function: Function) -> None:
        self.function, self.origins = function, MemoryAnalysis(function).origins
        self.linear = LinearAnalysis(RangeAnalysis(function))
        stores = (op for op in function.body.walk() if op.kind is ops.STORE)
        self.stores = {op: self._store(op) for op in stores}
        self.exact = set(filter(_is_exact, function.body.walk()))

    def _store(self, op: Operation) -> _Store | None:
        store = _Store(self.linear(op["pointers"]), [], [])
        for part in conjuncts(op["mask"]):
            if not part.value.shape:
                store.tests.append(part.value)
            elif (excess := self.linear.excess(part)) is not None:
                store.excesses.append(excess)
            else:
                return None
        return store

    def __call__(self, grid: Sequence[int], known: Mapping[int, Number]) -> dict[int, WriteSet]:
        """By the place of each pointer among the parameters. `known` has scalars by theirs."""
        launch, params = _Launch(self, grid), self.function.params
        for place, param in enumerate(params):
            if isinstance(param.element, Pointer):
                launch.values[param], launch.write_sets[param] = np.zeros((), "u8"), WriteSet()
            elif place in known and not param.dtype.is_float:
                launch.values[param] = np.array(known[place], param.dtype.numpy)
        shape = tuple(grid)[::-1]
        with np.errstate(all="ignore"):
            launch.run(self.function.body, _TRUE if math.prod(shape) <= MOST_RUNS else None, shape)
        for stored in launch.stored:
            launch.write_sets[stored.param].boxes.append(stored.box)
        return {params.index(param): found for param, found in launch.write_sets.items()}


_TRUE: Array = np.array(True)


class _Launch:
    def __init__(self, analysis: WriteSetAnalysis, grid: Sequence[int]) -> None:
        self._analysis, self._grid = analysis, grid
        #: The scalars that are known. Pointers count from their parameter.
        self.values: dict[Value, Array] = {}
        self.write_sets: dict[Value, WriteSet] = {}
        self.stored: list[_Stored] = []

    def run(self, block: Block, live: Array | None, shape: Shape) -> None:
        """`live` tells which of the programs and trips, of that `shape`, come here, if known."""
        if live is not None and not live.any():
            return
        values = self.values
        for op in block.ops:
            if op.kind in ops.WRITERS:
                self._store(op, live)
            elif op.kind is ops.LOAD and op.attrs.get("volatile"):
                self._read(op["pointers"])
            elif op.kind is ops.IF:
                self._branch(op, live, shape)
            elif op.kind in ops.LOOPS:
                self._loop(op, live, shape)
            elif live is None or not op.results or op.results[0].shape:
                continue
            elif op.kind in (ops.PROGRAM_ID, ops.NUM_PROGRAMS):
                axis = op.attrs["axis"]
                ids = _counting(self._grid[axis], axis).astype(np.int32)
                values[op.result] = ids if op.kind is ops.PROGRAM_ID else ids.max() + np.int32(1)
            elif op.kind.evaluate and op in self._analysis.exact and values.keys() >= {*op.args}:
                values[op.result] = op.kind.evaluate(op, [values[arg] for arg in op.args])

    def _branch(self, op: Operation, live: Array | None, shape: Shape) -> None:
        condition = self.values.get(op["condition"])
        if condition is None or live is None:
            return self._either_branch(op, live, shape)
        if condition.ndim:
            for region, holds in zip(op.regions, (condition, ~condition), strict=True):
                self.run(region, live & holds, shape)
        else:
            self.run(op.regions[not condition], live, shape)
        for result, *pair in zip(op.results, *(each.results for each in op.regions), strict=True):
            yes, no = map(self.values.get, pair)
            yes, no = (yes, yes) if condition.all() else (yes, no) if condition.any() else (no, no)
            if yes is not None and no is not None:
                self.values[result] = np.where(condition, yes, no)
        return None

    def _either_branch(self, op: Operation, live: Array | None, shape: Shape) -> None:
        """What both branches store is stored for sure."""
        outer, sides = self.stored, []
        for region in op.regions:
            self.stored = []
            self.run(region, live, shape)
            sides.append(self.stored)
        self.stored = outer
        for side, other in (sides, sides[::-1]):
            for stored in side:
                if not any(map(stored.equals, other)):
                    self.write_sets[stored.param].is_exact = False
                elif side is sides[0]:
                    outer.append(stored)

    def _loop(self, op: Operation, live: Array | None, shape: Shape) -> None:
        (body,), values = op.regions, self.values
        if live is None or op.kind is ops.WHILE or not all(x in values for x in op.args[:3]):
            return self.run(body, None, shape)
        start, stop, step = (values[x].astype(np.int64) for x in op.args[:3])
        trips = np.where(live, np.maximum(0, -((start - stop) // step)), 0)
        if not _are_small(start, stop, step) or int(trips.max()) * math.prod(shape) > MOST_RUNS:
            return self.run(body, None, shape)
        trip = _counting(int(trips.max()), len(shape))
        moving = {body.params[0]: (start + trip * step).astype(body.params[0].dtype.numpy)}
        for first, param, following, _ in ops.carried(op):
            match following.op:  # An induction variable, whose step is from before the loop.
                case Operation(kind, [x, by]) as update if (
                    x is param and first in values and by in values
                ):
                    if kind in (ops.ADD, ops.SUB, ops.OFFSET) and kind.evaluate:
                        moved = values[by].astype(np.int64) * trip
                        moving[param] = kind.evaluate(update, [values[first], moved])
        values.update(moving)
        return self.run(body, trip < trips, (len(trip), *shape))

    def _read(self, param: Value) -> None:
        write_set = self.write_sets[param]
        boxes = [stored.box for stored in self.stored if stored.param is param]
        if write_set.before_reads is not None:
            earlier = set(map(id, write_set.before_reads))
            boxes = [box for box in boxes if id(box) in earlier]
        write_set.before_reads = boxes

    def _store(self, op: Operation, live: Array | None) -> None:
        origins, store = self._analysis.origins(op["pointers"]), self._analysis.stores.get(op)
        reached = [param for param in self.write_sets if {param, None} & origins]
        try:
            if live is None or store is None or len(origins) > 1 or None in origins:
                raise _Unknown
            self.stored.append(_Stored(reached[0], *self._boxes(store, live, op["pointers"])))
        except _Unknown:
            for param in reached:
                self.write_sets[param].is_exact = False

    def _boxes(self, store: _Store, live: Array, pointers: Value) -> tuple[Array, Box]:
        for test in store.tests:
            live = live & self._known(test)
        # For each axis, the first lane that is on, and the one after the last.
        firsts: list[Array | int] = [0] * len(pointers.shape)
        stops: list[Array | int] = list(pointers.shape)
        for excess in store.excesses:
            match self._evaluate(excess):
                case base, steps if not steps:
                    live = live & (base <= 0)
                case base, steps if len(steps) == 1:
                    ((axis, step),) = steps.items()
                    if step > 0:
                        stops[axis] = np.minimum(stops[axis], -base // step + 1)
                    else:
                        firsts[axis] = np.maximum(firsts[axis], -(-base // -step))
                case _:
                    raise _Unknown
        (start, steps), size = self._evaluate(store.address), pointers.pointee.size
        strides, counts = [], []
        for axis, (first, stop) in enumerate(zip(firsts, stops, strict=True)):
            count, step = np.subtract(stop, first), steps.get(axis, 0)
            live, start = live & (count > 0), start + step * (first if step > 0 else stop - 1)
            if step:
                strides.append(abs(step))
                counts.append(count)
        start, live, *counts = np.broadcast_arrays(start, live, *counts)
        return live, Box(start[live], size, strides, [count[live] for count in counts])

    def _evaluate(self, form: Linear) -> tuple[Array, dict[int, int]]:
        """Its value in the first lane, and its step along each axis."""
        for condition in form.conditions:
            self._require_no_wrap(condition.value)
        if any(abs(number) >= _LARGE for number in (form.constant, *form.terms.values())):
            raise _Unknown
        base, steps = np.array(form.constant), dict[int, int]()
        for term, coefficient in form.terms.items():
            parts = (self._known(x.value).astype(np.int64) for x in term if isinstance(x, Part))
            product = math.prod(parts, start=np.array(coefficient))
            if not isinstance(lane := term[0], Index):
                base = base + product
            elif isinstance(lane.name, int) and (not product.ndim or not np.ptp(product)):
                steps[lane.name] = steps.get(lane.name, 0) + product.item(0)
            else:
                raise _Unknown
        if not _are_small(base) or any(abs(step) >= _LARGEST_STEP for step in steps.values()):
            raise _Unknown
        return base, {axis: step for axis, step in steps.items() if step}

    def _require_no_wrap(self, value: Value) -> None:
        base, steps = self._evaluate(self._analysis.linear(value))
        reaches = [step * (value.shape[axis] - 1) for axis, step in steps.items()]
        low = int(base.min()) + sum(reach for reach in reaches if reach < 0)
        high = int(base.max()) + sum(reach for reach in reaches if reach > 0)
        if low < value.dtype.limits[0] or high > value.dtype.limits[1]:
            raise _Unknown

    def _known(self, scalar: Value) -> Array:
        if scalar not in self.values:
            raise _Unknown
        return self.values[scalar]


def _counting(count: int, axis: int) -> Array:
    """0, 1, 2... along an axis, which is counted from the last."""
    return np.arange(count).reshape(count, *[1] * axis)


def _are_small(*arrays: Array) -> bool:
    return all(each.min() > -_LARGE and each.max() < _LARGE for each in arrays)


def _is_exact(op: Operation) -> bool:
    """Targets may round floats differently, and the addresses of arguments are not known."""
    if not (op.kind.elementwise or op.kind is ops.CONST):
        return False
    kinds = {value.element.kind for value in (*op.args, op.result)}
    reads_address = "pointer" in kinds and op.result.element.kind != "pointer"
    return "float" not in kinds and not reads_address
