"""The linear form of an integer or a pointer, from which every analysis of indices starts.

With `rows = r + iota(8)`, the pointers `p + i64(rows[:, None]) * pitch + iota(32)[None, :]` are

    p + 4 * r * pitch + 4 * lane0 * pitch + 4 * lane1,  provided that `rows` does not wrap

A form equals its value modulo the size of the value's type, so sums and products may wrap freely.
Only widening needs a condition. Pointers count bytes. What is not linear stays whole, as a `Part`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins, trace_back
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Operation, Origins, Value
from tilery_compiler.ir.rules import INTEGERS
from tilery_compiler.ir.types import I64, U64, DType, Pointer, Shape, long_axes

#: How far a question follows definitions, and how long a sum gets, before a value stays whole.
DEPTH, _MOST_TERMS = 48, 24


class Index(NamedTuple):
    """Counts from 0 up to `extent`. For a lane's place in its tile, `name` is the axis."""

    name: Hashable
    extent: int


class Part(NamedTuple):
    """A value that is not taken apart. For each axis of the whole, `axes` has its own, if any."""

    value: Value
    axes: tuple[int | None, ...] = ()

    @classmethod
    def of(cls, value: Value) -> Part:
        long = long_axes(value.shape)
        return cls(value, tuple(axis if axis in long else None for axis in range(len(value.shape))))

    def along(self, axis: int | None) -> int | None:
        return self.axes[axis] if self.axes and axis is not None else None

    def before_rearranging(self) -> Part | None:
        """None unless its op only moves or adds axes."""
        if (op := self.value.op) is None or (origins := axis_origins(op)) is None:
            return None
        return Part(op["x"], tuple(a if a is None else origins[a] for a in self.axes))


Factor: TypeAlias = Index | Part
#: A product. Only its first factor may differ between lanes.
Monomial: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True)
class Linear:
    #: No coefficient is 0.
    terms: Mapping[Monomial, int] = field(default_factory=dict)
    constant: int = 0
    #: Each integer among these must equal its own form without wrapping, and each bool be true.
    conditions: tuple[Part, ...] = ()

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    @classmethod
    def of(cls, factor: Factor) -> Linear:
        return cls({} if isinstance(factor, Index) and factor.extent == 1 else {(factor,): 1})

    @property
    def is_uniform(self) -> bool:
        return all(map(is_uniform, self.terms))

    def plus(self, other: Linear, times: int = 1) -> Linear:
        terms, conditions = dict(self.terms), self.conditions
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + times * coefficient
            if not terms[term]:
                del terms[term]
        if other.conditions:
            conditions = tuple(dict.fromkeys(conditions + other.conditions))
        return Linear(terms, self.constant + times * other.constant, conditions)

    def shifted(self, number: int) -> Linear:
        return Linear(self.terms, self.constant + number, self.conditions)

    def times(self, number: int, scalars: Monomial = ()) -> Linear:
        terms, constant = {term + scalars: n for term, n in self.terms.items()}, self.constant
        if scalars:
            terms[scalars], constant = terms.get(scalars, 0) + constant, 0
        return Linear().plus(Linear(terms, constant, self.conditions), number)

    def provided(self, *conditions: Part) -> Linear:
        return self.plus(Linear(conditions=conditions))

    def only(self, test: Callable[[Monomial], bool]) -> Linear:
        """The terms that pass. The constant is the empty one."""
        terms = {term: n for term, n in self.terms.items() if test(term)}
        return Linear(terms, self.constant if test(()) else 0)

    def bounds(self, facts: RangeAnalysis | None = None) -> tuple[int, int]:
        """Of the sum as it stands, without wrapping. Those of parts come from `facts`."""
        low = high = self.constant
        for term, coefficient in self.terms.items():
            ends = [coefficient]
            for factor in term:
                if isinstance(factor, Index):
                    limits = 0, factor.extent - 1
                else:
                    assert facts is not None
                    limits = facts(factor.value)[:2]
                ends = [end * limit for end in (min(ends), max(ends)) for limit in limits]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def multiple(self, facts: RangeAnalysis) -> int:
        """What divides the sum, as it stands."""

        def of(factor: Factor) -> int:
            return facts(factor.value).multiple if isinstance(factor, Part) else 1

        products = (n * math.prod(map(of, term)) for term, n in self.terms.items())
        return math.gcd(self.constant, *products)

    def rearranged(self, origins: Origins) -> Linear:
        """For a tile whose axes are these of the present one."""

        def part(each: Part) -> Part:
            return Part(each.value, tuple(map(each.along, origins))) if each.axes else each

        def moved(factor: Factor) -> Factor:
            if isinstance(factor, Part):
                return part(factor)
            return factor._replace(name=origins.index(factor.name)) if is_lane(factor) else factor

        terms = {(moved(first), *rest): n for (first, *rest), n in self.terms.items()}
        return Linear(terms, self.constant, tuple(map(part, self.conditions)))


def is_lane(factor: Factor) -> bool:
    return isinstance(factor, Index) and isinstance(factor.name, int)


def is_uniform(term: Monomial) -> bool:
    return not any(is_lane(f) or (isinstance(f, Part) and f.value.shape) for f in term[:1])


def conjuncts(mask: Value) -> list[Part]:
    """The bools that all hold just where `mask` does, seen through rearrangements."""
    found, pending = [], [Part.of(mask)]
    seen = set(pending)
    for part in pending:
        if (op := part.value.op) is not None and op.kind is ops.AND:
            inner = [Part(arg, part.axes) for arg in op.args]
        elif earlier := part.before_rearranging():
            inner = [earlier]
        else:
            found.append(part)
            continue
        pending += (each for each in dict.fromkeys(inner) if each not in seen)
        seen.update(inner)
    return found


class LinearAnalysis:
    """Conditions that `facts` prove are left out. Scalars stay whole, unless it `splits_scalars`.

    A subclass that knows more gives the forms of parts and of widened values. It may take that
    trouble only for one `axis`, which is followed through rearrangements.
    """

    def __init__(self, facts: RangeAnalysis | None = None, *, splits_scalars: bool = False) -> None:
        self._facts, self._splits_scalars = facts, splits_scalars
        self._forms: dict[tuple[Value, int | None], Linear] = {}
        self._depth = 0

    def __call__(self, value: Value, axis: int | None = None) -> Linear:
        if (value, axis) not in self._forms:
            form = None
            if value.op is not None and self._depth < DEPTH:
                self._depth += 1
                form = self._derive(value.op, value, axis)
                self._depth -= 1
            if form is None or len(form.terms) + len(form.conditions) > _MOST_TERMS:
                form = Linear.of(Part.of(value))
            self._forms[value, axis] = _wrapped(form, value)
        return self._forms[value, axis]

    def extended(self, value: Value) -> Linear:
        """Of an integer's very value, as an offset or a comparison sees it."""
        return self._resized(value, I64, None)

    def excess(self, test: Part) -> Linear | None:
        """For a comparison of integers, what is at most 0 just where it holds."""
        if (op := test.value.op) is None or op.kind not in (ops.LT, ops.LE):
            return None
        if op["x"].element.kind not in INTEGERS or op["x"].element is U64:
            return None
        gap = self.extended(op["x"]).plus(self.extended(op["y"]), -1)
        return gap.shifted(op.kind is ops.LT).rearranged(test.axes)

    def _nonlinear(self, op: Operation, axis: int | None) -> Linear | None:
        return None

    def _widened(self, value: Value, axis: int | None) -> Linear:
        form, part, (least, most) = self(value, axis), Part.of(value), value.dtype.limits
        if self._facts is None:
            return form if form == Linear.of(part) else form.provided(part)
        low, high = form.bounds(self._facts)
        return form if least <= low and high <= most else form.provided(part)

    def _derive(self, op: Operation, value: Value, axis: int | None) -> Linear | None:
        if (origins := axis_origins(op)) is not None:
            return self(op["x"], None if axis is None else origins[axis]).rearranged(origins)
        if value.element.kind not in (*INTEGERS, "pointer"):
            return None
        if op.kind is ops.CONST:
            return Linear(constant=op.attrs["value"])
        if not (value.shape or self._splits_scalars):
            return None
        match op.kind:
            case ops.IOTA:
                return Linear.of(Index(0, op.attrs["size"]))
            case ops.RESHAPE if len(op["x"].shape) == 1:
                return _unflattened(self(op["x"], None if axis is None else 0), value.shape)
            case ops.ADD | ops.SUB:
                return self(op["x"], axis).plus(self(op["y"], axis), 1 - 2 * (op.kind is ops.SUB))
            case ops.NEG:
                return self(op["x"], axis).times(-1)
            case ops.OFFSET:
                count = self._resized(op["count"], I64, axis)
                return self(op["pointer"], axis).plus(count, value.pointee.size)
            case ops.CAST if op["x"].dtype.is_integer:
                return self._resized(op["x"], value.dtype, axis)
            case ops.SHL if (shift := constant(op["y"])) in range(value.dtype.bits):
                return self(op["x"], axis).times(1 << int(shift or 0))
            case ops.MUL:
                x, y = op.args
                return self._product(x, y, axis) or self._product(y, x, axis)
        return self._nonlinear(op, axis)

    def _resized(self, value: Value, dtype: DType, axis: int | None) -> Linear:
        return self._widened(value, axis) if dtype.bits > value.dtype.bits else self(value, axis)

    def _product(self, value: Value, by: Value, axis: int | None) -> Linear | None:
        form, factor = self(value, axis), self(by, axis)
        if not factor.terms:
            return form.times(factor.constant).provided(*factor.conditions)
        if not factor.is_uniform or not form.terms:
            return None
        if len(factor.terms) == 1 and not factor.constant:
            ((scalars, number),) = factor.terms.items()
            return form.times(number, scalars).provided(*factor.conditions)
        by, _ = trace_back(by, ops.BROADCAST)
        return None if by.shape else form.times(1, (Part(by),))


def _wrapped(form: Linear, value: Value) -> Linear:
    """With its coefficients reduced to the signed range of the type, where they wrap least."""
    half = 1 << (value.element.bits - 1)
    if not isinstance(value.element, DType) or not value.dtype.is_integer:
        return form
    terms = {term: m for term, n in form.terms.items() if (m := (n + half) % (2 * half) - half)}
    return Linear(terms, value.dtype.wrap(form.constant), form.conditions)


def _unflattened(line: Linear, shape: Shape) -> Linear | None:
    if any(condition.axes for condition in line.conditions):
        return None
    whole = line.only(is_uniform).provided(*line.conditions)
    for (first, *scalars), number in line.only(lambda term: not is_uniform(term)).terms.items():
        if isinstance(first, Part):
            return None
        for axis, size in enumerate(shape):
            lane = Linear.of(Index(axis, size)).times(number, tuple(scalars))
            whole = whole.plus(lane, math.prod(shape[axis + 1 :]))
    return whole


def build(b: Builder, form: Linear, dtype: DType, shape: Shape) -> Value:
    """A value that broadcasts to `shape`. Of a pointer's form, `dtype` is that of its offsets."""

    def factor(each: Factor) -> Value:
        if isinstance(each, Part):
            return b.cast(build_part(b, each, shape), dtype)
        assert isinstance(each.name, int)
        return b.cast(b.lane_index(shape, each.name), dtype)

    terms, total, unit, addends = dict(form.terms), None, 1, list[Value]()
    for first, *_ in form.terms:
        if isinstance(first, Part) and isinstance(first.value.element, Pointer):
            total, unit = build_part(b, first, shape), first.value.pointee.size
            del terms[first,]
    # Scalars come first, so that they are summed before they meet a tile.
    for term, number in sorted(terms.items(), key=lambda item: not is_uniform(item[0])):
        product = reduce(partial(b.apply, ops.MUL), map(factor, term))
        addends.append(product if number == unit else b.apply(ops.MUL, product, number // unit))
    if form.constant or not (addends or total):
        addends.append(b.const(form.constant // unit, dtype))
    if total is None:
        return reduce(partial(b.apply, ops.ADD), addends)
    return reduce(partial(b.apply, ops.OFFSET), addends, total)


def build_part(b: Builder, part: Part, shape: Shape) -> Value:
    value, own = part.value, [axis for axis in part.axes if axis is not None]
    if own != sorted(own):
        value = b.permute(value, [*(a for a in range(len(value.shape)) if a not in own), *own])
    sizes = (1 if axis is None else size for axis, size in zip(part.axes, shape, strict=False))
    return b.reshape(value, tuple(sizes) if own else ())
