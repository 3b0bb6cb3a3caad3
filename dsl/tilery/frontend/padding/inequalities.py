"""The integers of one lane as linear forms, and proofs of inequalities among them.

A lane is a form for each axis. Signed arithmetic is taken not to wrap, as that of indices does not.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tilery.frontend.padding.graph import Graph, axis_groups, memoized, yielded
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Op, Value
from tilery_compiler.ir.types import Shape

#: The substitutions that one proof may try.
_EFFORT = 200


class Affine(NamedTuple):
    constant: int = 0
    #: The number of each atom, in order, with its factor.
    terms: tuple[tuple[int, int], ...] = ()

    def plus(self, other: Affine, factor: int = 1) -> Affine:
        terms = dict(self.terms)
        for atom, own in other.terms:
            terms[atom] = terms.get(atom, 0) + own * factor
        kept = sorted(term for term in terms.items() if term[1])
        return Affine(self.constant + other.constant * factor, tuple(kept))

    def opposite(self) -> Affine:
        """What is at least 0 just where this is not."""
        return Affine(-1).plus(self, -1)


Lane: TypeAlias = tuple[Affine, ...]


@dataclass
class _Atom:
    """An unknown. Its bounds, and the `choices` that it equals one of, name only earlier ones."""

    lows: list[Affine]
    highs: list[Affine]
    choices: list[Affine] = field(default_factory=list)


class Forms:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._ranges = graph, RangeAnalysis(graph.function)
        self._atoms: list[_Atom] = []
        self._numbers: dict[Hashable, int] = {}
        self._effort = 0

    def _atom(self, key: Hashable, atom: _Atom) -> Affine:
        if self._numbers.setdefault(key, len(self._atoms)) == len(self._atoms):
            self._atoms.append(atom)
        return Affine(0, ((self._numbers[key], 1),))

    def place(self, key: Hashable, size: int) -> Affine:
        """Any place along an axis. Equal keys give the same one."""
        return self._atom((key, size), _Atom([Affine()], [Affine(size - 1)]))

    def lane(self, shape: Shape) -> Lane:
        return tuple(self.place(axis, size) for axis, size in enumerate(shape))

    def origin(self, value: Value, lane: Lane) -> tuple[Value, Lane]:
        """Where a lane was computed, before it was rearranged or returned."""
        while True:
            lane = tuple(p if n > 1 else Affine() for p, n in zip(lane, value.shape, strict=False))
            match op := value.op:
                case Op(ops.CALL):
                    (value,) = yielded(value)
                    continue
                case Op(ops.PERMUTE):
                    lane = tuple(lane[op.attrs["order"].index(a)] for a in range(len(lane)))
                case Op(ops.SLICE):
                    axis, start = op.attrs["axis"], Affine(op.attrs["start"])
                    lane = replaced(lane, axis, start.plus(lane[axis], op.attrs["step"]))
                case Op(ops.RESHAPE):
                    lane = self._before_reshape(lane, op.args[0].shape, value.shape)
                case Op(ops.BROADCAST | ops.HINT):
                    pass
                case _:
                    return value, lane
            value = op.args[0]

    def _before_reshape(self, lane: Lane, old: Shape, new: Shape) -> Lane:
        places = [Affine()] * len(old)
        for sources, targets in axis_groups(old, new):
            flat = Affine()
            for axis in targets:
                flat = lane[axis].plus(flat, new[axis])
            for axis in sources:
                key = flat, math.prod(old[other] for other in sources if other > axis)
                places[axis] = self.place(key, old[axis]) if len(sources) > 1 else flat
        return tuple(places)

    @memoized
    def of(self, value: Value, lane: Lane) -> Affine:
        """For what is not an integer, an atom that only tells whether two lanes are the same."""
        value, lane = self.origin(value, lane)
        op, is_signed = value.op, value.element.kind == "signed"
        if op is None or not (op.kind.elementwise or not (op.args or op.regions)):
            return self._atom((value, lane), self._bounds(value, []))
        if op.kind is ops.IOTA:
            return lane[0]
        if op.kind is ops.CONST and is_signed:
            return Affine(op.attrs["value"])
        args = [self.of(arg, lane) for arg in op.args]
        if is_signed and (form := _linear(op, args)) is not None:
            return form
        key = op.kind, value.element, repr(op.attrs), *args
        return self._atom(key, self._bounds(value, args))

    def _bounds(self, value: Value, args: list[Affine]) -> _Atom:
        if value.element.kind not in ("signed", "unsigned"):
            return _Atom([], [])
        low, high, _ = self._ranges(value)
        atom, op = _Atom([Affine(low)], [Affine(high)]), self._graph.maker(value)
        match op if value.element.kind == "signed" else None:
            case Op(ops.MIN | ops.MAX as kind):
                (atom.highs if kind is ops.MIN else atom.lows).extend(args)
                atom.choices = args
            case Op(ops.SELECT):
                atom.choices = args[1:]
            case Op(ops.MUL | ops.QUOT | ops.REM) if all(map(self.proves, args)):
                atom.lows.append(Affine())
            case Op(ops.FOR, bounds, regions=[body]) if value is body.params[0]:
                start, stop, step = (self.of(bound, ()) for bound in bounds[:3])
                if self.proves(step):
                    atom.lows.append(start)
                    atom.highs.append(stop.plus(Affine(-1)))
                elif self.proves(step.opposite()):
                    atom.lows.append(stop.plus(Affine(1)))
                    atom.highs.append(start)
        return atom

    def slack(self, value: Value, lane: Lane) -> Affine | None:
        """For a comparison of signed integers, what is at least 0 just where it holds."""
        value, lane = self.origin(value, lane)
        match op := value.op:
            case Op(ops.LT | ops.LE, [less, more]) if less.element.kind == "signed":
                gap = self.of(more, lane).plus(self.of(less, lane), -1)
                return gap.plus(Affine(-(op.kind is ops.LT)))
        return None

    def proves(self, form: Affine, given: Sequence[Affine] = ()) -> bool:
        """Whether `form` is surely at least 0, where all that are `given` are."""
        atoms = {atom for atom, _ in form.terms}
        usable = [each for each in given if any(atom in atoms for atom, _ in each.terms)]
        self._effort = _EFFORT
        return any(self._is_natural(form.plus(each, -1)) for each in (*usable, Affine()))

    def _is_natural(self, form: Affine) -> bool:
        self._effort -= 1
        if not form.terms or self._effort < 0:
            return not form.terms and form.constant >= 0
        rest, (number, factor) = Affine(form.constant, form.terms[:-1]), form.terms[-1]
        atom = self._atoms[number]

        def holds(bound: Affine) -> bool:
            return self._is_natural(rest.plus(bound, factor))

        bounds = reversed(atom.lows if factor > 0 else atom.highs)
        return any(map(holds, bounds)) or (bool(atom.choices) and all(map(holds, atom.choices)))


def _linear(op: Op, args: list[Affine]) -> Affine | None:
    match op.kind:
        case ops.ADD | ops.SUB:
            return args[0].plus(args[1], 1 if op.kind is ops.ADD else -1)
        case ops.NEG:
            return Affine().plus(args[0], -1)
        case ops.MUL if not (args[0].terms and args[1].terms):
            factor, form = args[::-1] if args[0].terms else args
            return Affine().plus(form, factor.constant)
        case ops.CAST if (source := op.args[0].element).kind == "signed":
            return args[0] if source.bits <= op.result.element.bits else None
    return None


def replaced(lane: Lane, axis: int, *places: Affine) -> Lane:
    return (*lane[:axis], *places, *lane[axis + 1 :])
