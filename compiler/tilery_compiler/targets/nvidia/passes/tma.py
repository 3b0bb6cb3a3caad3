"""Hands the tensor memory accelerator (TMA) the accesses that move a window of a strided array.

Arrays lower to what the authors of Python kernels write by hand, so both are read alike:

    pointers = base + (i + iota) * stride + (j + iota)
    mask = (0 <= i + iota) & (i + iota < rows) & (0 <= j + iota) & (j + iota < columns)

If the base, the sizes and the strides are parameters or constants, a launch can put them in a
tensor map, and the kernel needs only `i` and `j`. That is done for the operands of warpgroups and
for descriptors, wherever the promises about the arguments prove the TMA's rules.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple, cast

from tilery_compiler.analysis.linear import (
    Index,
    Linear,
    LinearAnalysis,
    Part,
    build,
    conjuncts,
    is_uniform,
)
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.simplify import Simplifier, made_by, unbroadcast
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import trace_back
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Origins, Value
from tilery_compiler.ir.rewrite import rewrite
from tilery_compiler.ir.types import BOOL, I32, I64, long_axes
from tilery_compiler.targets.nvidia import swizzle
from tilery_compiler.targets.nvidia.ops import FENCE, TMA_LOAD, TMA_STORE, observes_other_writers
from tilery_compiler.targets.nvidia.passes.lookahead import reads_zeros_outside
from tilery_compiler.targets.nvidia.ptx.tensor_maps import MapAttribute, Recipe

_MOST_AXES, _LONGEST_SIDE, _LONGEST_STRIDE, _LARGEST_SIZE = 5, 256, 2**40, 2**31
#: A coordinate that is far outside every array.
_NOWHERE = -(2**30)


class _Index(NamedTuple):
    """A scalar, plus a lane's place along `axis`."""

    start: Linear
    axis: int | None


@dataclass
class _Side:
    """One axis of the array."""

    index: _Index
    stride: Value | None
    #: Whether the mask or the ranges rule out negative indices, and the size that they allow.
    has_floor: bool
    size: Value | int


def use_tma(function: Function) -> None:
    b, everything = Simplifier(function), list(function.body.walk())
    memory = MemoryAnalysis(function)
    operands = {
        trace_back(arg, ops.PERMUTE, ops.RESHAPE)[0]
        for op in everything
        if op.attrs.get("unit") == "wgmma"
        for arg in op.args[:2]
    }
    repeated = {inner for op in everything if op.kind in ops.LOOPS for inner in op.walk()}
    accesses = {op: op.args[0] for op in everything if op.kind in (ops.LOAD, *ops.WRITERS)}
    synchronises = any(
        observes_other_writers(op) or op.attrs.get("order") == "release" for op in everything
    )

    def is_alone(op: Operation) -> bool:
        """The TMA's accesses are not ordered with those of threads."""
        return not synchronises and not any(
            memory.may_alias(accesses[op], pointers)
            for other, pointers in accesses.items()
            if other is not op and max(op.effect, other.effect) >= Effect.WRITE
        )

    def visit(op: Operation) -> list[Value] | None:
        is_load = op.kind is ops.LOAD and reads_zeros_outside(op)
        is_wanted = op.attrs.get("descriptor") or (is_load and op.result in operands)
        if not (is_wanted and (is_load or op.kind is ops.STORE) and is_alone(op)):
            return None
        window = _Window(function, b, op)
        if not window.is_box():
            return None
        return window.load() if is_load else window.store(is_repeated=op in repeated)

    rewrite(function, b, visit)


def _addends(part: Part) -> Iterator[Part]:
    """The base of some pointers and then their offsets, seen through rearrangements."""
    op = part.value.op
    if op is not None and op.kind is ops.OFFSET:
        for arg in op.args:
            yield from _addends(Part(arg, part.axes))
    elif earlier := part.before_rearranging():
        yield from _addends(earlier)
    else:
        yield part


class _Window:
    def __init__(self, function: Function, b: Simplifier, op: Operation) -> None:
        self._params, self._b, self._op = function.params, b, op
        self._linear = LinearAnalysis(b.facts)
        self._shape, self._dtype = op.args[0].shape, op.args[0].pointee
        (self._base, _), *self._offsets = _addends(Part.of(op["pointers"]))
        self._tests = conjuncts(op["mask"])
        #: Innermost first, once `is_box` has found them.
        self._sides: list[_Side] = []
        #: What else the mask requires, of the whole window.
        self._conditions: list[Value] = []

    # Recognising

    def is_box(self) -> bool:
        sides = [side for offset in self._offsets if (side := self._side(*offset))]
        if len(sides) < len(self._offsets) or not 0 < len(sides) <= _MOST_AXES:
            return False
        # Bands store the last axis first, and an index that is a scalar anywhere.
        sides.sort(key=lambda s: (s.stride is None, s.index.axis is not None, s.index.axis or 0))
        self._sides = sides[::-1]
        return all(self._accounts_for(*test) for test in self._tests) and self._keeps_the_rules()

    def _side(self, offset: Value, axes: Origins) -> _Side | None:
        product, stride = made_by(offset, ops.MUL), None
        if product and offset.dtype is I64:
            offset, stride = product.args[0], unbroadcast(product.args[1])
        facts, index = self._b.facts(offset), self._index(offset, axes)
        return _Side(index, stride, facts.low >= 0, facts.high + 1) if index else None

    def _index(self, value: Value, axes: Origins) -> _Index | None:
        if not value.dtype.is_integer or (form := self._linear.extended(value)).conditions:
            return None
        match [*form.only(lambda term: not is_uniform(term)).terms.items()]:
            case []:
                return _Index(form, None)
            case [((Index(int(axis)),), 1)]:
                return _Index(form.only(is_uniform), axes.index(axis))
        return None

    def _accounts_for(self, test: Value, axes: Origins) -> bool:
        if op := made_by(test, ops.LT, ops.LE):
            is_floor = op.kind is ops.LE and constant(op.args[0]) == 0
            index, limit = self._index(op.args[is_floor], axes), unbroadcast(op.args[1])
            for side in (side for side in self._sides if side.index == index):
                if is_floor:
                    side.has_floor = True
                    return True
                is_size = op.kind is ops.LT and self._term(limit) is not None
                if is_size and isinstance(side.size, int):
                    side.size = limit
                    return True
        self._conditions.append(test)
        return not test.shape

    def _term(self, value: Value | int | None) -> int | str | None:
        """How a recipe spells a size or a stride, if it can."""
        if not isinstance(value, Value):
            return value
        if (op := made_by(value, ops.CAST)) and value.dtype is I64:
            value = op.args[0] if op.args[0].dtype.kind == "signed" else value
        number = constant(value)
        if value in self._params and value.dtype.is_integer:
            return str(self._params.index(value))
        return None if number is None else int(number)

    def _keeps_the_rules(self) -> bool:
        facts, size, (inner, *outer) = self._b.facts, self._dtype.size, self._sides

        def is_aligned(value: Value) -> bool:
            return facts(value).multiple * size % swizzle.VECTOR_BYTES == 0

        def is_stride(value: Value | None) -> bool:
            if value is None or self._term(value) is None or not is_aligned(value):
                return False
            return facts(value).low >= 0 and facts(value).high * size < _LONGEST_STRIDE

        axes = sorted(side.index.axis for side in self._sides if side.index.axis is not None)
        sizes = (s.size if isinstance(s.size, int) else facts(s.size).high for s in self._sides)
        return (
            self._base in self._params
            and facts(self._base).multiple % swizzle.VECTOR_BYTES == 0
            and self._dtype is not BOOL
            and axes == long_axes(self._shape)
            and inner.stride is None
            and inner.index.axis is not None
            and inner.index.start.multiple(facts) * size % swizzle.VECTOR_BYTES == 0
            and (self._op.kind is ops.LOAD or isinstance(inner.size, int) or is_aligned(inner.size))
            and swizzle.banded(self._shape, inner.index.axis, size) is not None
            and all(
                is_stride(side.stride) and self._length(side) <= _LONGEST_SIDE for side in outer
            )
            and all(side.has_floor for side in self._sides)
            and max(sizes) <= _LARGEST_SIZE
        )

    def _length(self, side: _Side) -> int:
        return 1 if side.index.axis is None else self._shape[side.index.axis]

    # Rewriting

    def _attributes(self) -> dict[str, object]:
        (inner, *outer), size = self._sides, self._dtype.size
        assert inner.index.axis is not None
        band = swizzle.band_bytes(self._shape, inner.index.axis, size)
        recipe = {
            "base": self._params.index(self._base),
            "sizes": [self._term(side.size) for side in self._sides],
            "strides": [self._term(side.stride) for side in outer],
            "box": [band // size, *map(self._length, outer)],
            "swizzle": band,
        }
        return {"map": MapAttribute(cast(Recipe, recipe)), "axis": inner.index.axis}

    def _starts(self) -> tuple[list[Value], Value]:
        """The coordinates, and whether the window may meet the array at all."""
        b, starts, tests = self._b, [], list(self._conditions)
        for side in self._sides:
            start = build(b, side.index.start, I64, ())
            tests += b.apply(ops.LE, _NOWHERE, start), b.apply(ops.LT, start, _LARGEST_SIZE)
            # A map cannot have a size of 0, so it has 1 in its place.
            if isinstance(side.size, Value):
                tests.append(b.apply(ops.LT, 0, side.size))
            starts.append(b.cast(start, I32))
        return starts, reduce(partial(b.apply, ops.AND), tests)

    def load(self) -> list[Value]:
        b, ((*inner, last), meets) = self._b, self._starts()
        attrs = self._attributes() | {"type": self._dtype, "shape": self._shape}
        attrs |= {"ahead": True} if self._op.attrs.get("ahead") else {}
        return b.op(TMA_LOAD, [*inner, b.apply(ops.SELECT, meets, last, _NOWHERE)], (), **attrs)

    def store(self, *, is_repeated: bool) -> list[Value]:
        """The TMA does not store a box that starts below 0. That is left to the threads."""
        b, (starts, meets) = self._b, self._starts()
        tests = (b.apply(ops.LE, 0, start) for start in starts)
        is_plain = reduce(partial(b.apply, ops.AND), tests, meets)
        with b.inside(Block()) as tma:
            attrs = self._attributes() | {"is_repeated": is_repeated}
            b.op(TMA_STORE, [self._op.args[2], *starts], (), **attrs)
        with b.inside(Block(ops=[self._op])) as threads:
            if is_repeated:
                b.op(FENCE, space="global")
        return b.op(ops.IF, [is_plain], [tma, threads])
