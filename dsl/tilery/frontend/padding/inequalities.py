"""The integers of one lane as linear forms, and proofs of inequalities among them.

A lane is a form for each axis. An atom is a place along an axis, or a new scalar that stands for
one lane of a value. Signed arithmetic is taken not to wrap, as that of indices does not.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilery.frontend.padding.graph import DataFlow, axis_groups, memoized, yielded
from tilery_compiler.analysis.linear import Factor, Index, Linear, Monomial, Part
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Promise, Value
from tilery_compiler.ir.types import Shape, Type

#: The substitutions that one proof may try.
_EFFORT = 200


Lane: TypeAlias = tuple[Linear, ...]


@dataclass
class _Atom:
    """An unknown. Its bounds, and the `choices` that it equals one of, name only earlier ones."""

    lows: list[Linear]
    highs: list[Linear]
    choices: list[Linear] = field(default_factory=list)
    #: How many came before it.
    order: int = 0


class Forms:
    def __init__(self, graph: DataFlow) -> None:
        self._graph, self._ranges = graph, RangeAnalysis(_as_declared(graph.function))
        self._atoms: dict[Monomial, _Atom] = {}
        self._scalars: dict[Hashable, Part] = {}
        self._effort = 0

    def _atom(self, factor: Factor, atom: _Atom) -> Linear:
        atom.order = len(self._atoms)
        self._atoms.setdefault((factor,), atom)
        return Linear.of(factor)

    def _unknown(self, key: Hashable, value: Value, args: list[Linear]) -> Linear:
        """A lane of `value`. Equal keys give the same one."""
        scalar = self._scalars.setdefault(key, Part(Value(Type(value.element))))
        return self._atom(scalar, self._bounds(value, args))

    def atoms(self, form: Linear) -> list[Monomial]:
        """Its terms, the earliest first."""
        return sorted(form.terms, key=lambda term: self._atoms[term].order)

    def place(self, key: Hashable, size: int) -> Linear:
        """Any place along an axis. Equal keys give the same one."""
        return self._atom(Index(key, size), _Atom([Linear()], [Linear(constant=size - 1)]))

    @memoized
    def lane(self, shape: Shape) -> Lane:
        return tuple(self.place(axis, size) for axis, size in enumerate(shape))

    def origin(self, value: Value, lane: Lane) -> tuple[Value, Lane]:
        """Where a lane was computed, before it was rearranged or returned."""
        while True:
            if len(lane) != len(shape := value.shape) or 1 in shape:
                lane = tuple(p if n > 1 else Linear() for p, n in zip(lane, shape, strict=False))
            match op := value.op:
                case Operation(ops.CALL):
                    (value,) = yielded(value)
                    continue
                case Operation(ops.PERMUTE):
                    lane = tuple(lane[op.attrs["order"].index(a)] for a in range(len(lane)))
                case Operation(ops.SLICE):
                    steps = lane[axis := op.attrs["axis"]].times(op.attrs["step"])
                    lane = replaced(lane, axis, steps.shifted(op.attrs["start"]))
                case Operation(ops.RESHAPE):
                    lane = self._before_reshape(lane, op.args[0].shape, value.shape)
                case Operation(ops.GATHER, [_, index]) if op not in self._graph.ops:
                    # It picks the bounds of a tile, and those go on past its ends.
                    lane = replaced(lane, op.attrs["axis"], self.of(index, lane))
                case Operation(ops.BROADCAST | ops.HINT):
                    pass
                case _:
                    return value, lane
            value = op.args[0]

    def _before_reshape(self, lane: Lane, old: Shape, new: Shape) -> Lane:
        places = [Linear()] * len(old)
        for sources, targets in axis_groups(old, new):
            flat = Linear()
            for axis in targets:
                flat = lane[axis].plus(flat, new[axis])
            for axis in sources:
                key = flat, math.prod(old[other] for other in sources if other > axis)
                places[axis] = self.place(key, old[axis]) if len(sources) > 1 else flat
        return tuple(places)

    @memoized
    def of(self, value: Value, lane: Lane) -> Linear:
        """For what is not an integer, an atom that only tells whether two lanes are the same."""
        value, lane = self.origin(value, lane)
        op, is_signed = value.op, value.element.kind == "signed"
        if op is None or not (op.kind.elementwise or not (op.args or op.regions)):
            return self._unknown((value, lane), value, [])
        if op.kind is ops.IOTA:
            return lane[0]
        if op.kind is ops.CONST and is_signed:
            return Linear(constant=op.attrs["value"])
        args = [self.of(arg, lane) for arg in op.args]
        if is_signed and (form := _linear(op, args)) is not None:
            return form
        if op.kind is ops.SELECT and (slack := self.slack(op.args[0], lane)) is not None:
            for form, holds in zip(args[1:], (slack, opposite(slack)), strict=True):
                if self.proves(holds):
                    return form
        key = op.kind, value.element, repr(op.attrs), *args
        return self._unknown(key, value, args)

    def _bounds(self, value: Value, args: list[Linear]) -> _Atom:
        if value.element.kind not in ("signed", "unsigned"):
            return _Atom([], [])
        low, high, _ = self._ranges(value)
        atom, op = _Atom([Linear(constant=low)], [Linear(constant=high)]), self._graph.maker(value)
        match op if value.element.kind == "signed" else None:
            case Operation(ops.MIN | ops.MAX as kind):
                (atom.highs if kind is ops.MIN else atom.lows).extend(args)
                atom.choices = args
            case Operation(ops.SELECT):
                atom.choices = args[1:]
            case Operation(ops.MUL | ops.QUOT | ops.REM) if all(map(self.proves, args)):
                atom.lows.append(Linear())
            case Operation(ops.FOR, bounds, regions=[body]) if value is body.params[0]:
                start, stop, step = (self.of(bound, ()) for bound in bounds[:3])
                if self.proves(step):
                    atom.lows.append(start)
                    atom.highs.append(stop.shifted(-1))
                elif self.proves(opposite(step)):
                    atom.lows.append(stop.shifted(1))
                    atom.highs.append(start)
        return atom

    @memoized
    def slack(self, value: Value, lane: Lane) -> Linear | None:
        """For a comparison of signed integers, what is at least 0 just where it holds."""
        value, lane = self.origin(value, lane)
        match op := value.op:
            case Operation(ops.LT | ops.LE, [less, more]) if less.element.kind == "signed":
                gap = self.of(more, lane).plus(self.of(less, lane), -1)
                return gap.shifted(-(op.kind is ops.LT))
        return None

    def proves(self, form: Linear, given: Sequence[Linear] = ()) -> bool:
        """Whether `form` is surely at least 0, where all that are `given` are."""
        return self._proves(form, *(x for x in given if not form.terms.keys().isdisjoint(x.terms)))

    @memoized
    def _proves(self, form: Linear, *usable: Linear) -> bool:
        self._effort = _EFFORT
        return any(self._is_natural(form.plus(each, -1)) for each in (*usable, Linear()))

    def _is_natural(self, form: Linear) -> bool:
        self._effort -= 1
        if not form.terms or self._effort < 0:
            return not form.terms and form.constant >= 0
        last = self.atoms(form)[-1]
        atom, factor, rest = self._atoms[last], form.terms[last], form.only(last.__ne__)

        def holds(bound: Linear) -> bool:
            return self._is_natural(rest.plus(bound, factor))

        bounds = reversed(atom.lows if factor > 0 else atom.highs)
        return any(map(holds, bounds)) or (bool(atom.choices) and all(map(holds, atom.choices)))


def _as_declared(function: Function) -> Function:
    """With only the promises that every call keeps: what the signature says of sizes."""
    promises = {}
    for array in (op for op in function.body.ops if op.kind is ops.ARRAY and "role" in op.attrs):
        for size in ops.sizes_and_strides(array)[0]:
            promise = function.promises.get(size, Promise())
            promises[size] = promise if promise.is_fixed else Promise(low=0)
    return Function(function.name, function.body, promises)


def _linear(op: Operation, args: list[Linear]) -> Linear | None:
    match op.kind:
        case ops.ADD | ops.SUB:
            return args[0].plus(args[1], 1 if op.kind is ops.ADD else -1)
        case ops.NEG:
            return args[0].times(-1)
        case ops.MUL if not (args[0].terms and args[1].terms):
            factor, form = args[::-1] if args[0].terms else args
            return form.times(factor.constant)
        case ops.CAST if (source := op.args[0].element).kind == "signed":
            return args[0] if source.bits <= op.result.element.bits else None
    return None


def opposite(form: Linear) -> Linear:
    """What is at least 0 just where `form` is not."""
    return form.times(-1).shifted(-1)


def replaced(lane: Lane, axis: int, *places: Linear) -> Lane:
    return (*lane[:axis], *places, *lane[axis + 1 :])
