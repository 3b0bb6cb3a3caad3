"""Axes that each have one range, and what those ranges prove about indices."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import count

from tilery.declared.affine import Affine, affine, slack
from tilery.declared.building.integers import Signs, length
from tilery.declared.derivative.algebra import both, either, negation
from tilery.declared.graph import (
    BORDERS,
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Axes,
    Axis,
    Const,
    Node,
    Range,
    apply,
    axes_of,
    const,
)
from tilery_compiler.ir.types import BOOL, I64

#: A proof gives up after taking apart this many terms, one within another.
_DEEPEST_PROOF = 10


class Space:
    def __init__(self, sizes: Iterable[Node], output_sizes: Collection[Node]) -> None:
        """`sizes` are never negative. No input has one of the `output_sizes`."""
        self.output_sizes = output_sizes
        #: Parents come first.
        self.ranges: dict[Axis, Range] = {}
        self._signs = Signs(sizes)

    def axis(self, name: str, start: Node, stop: Node, avoid: Collection[Axis] = ()) -> Axis:
        """The same for one name and range, so that equal values stay one node."""
        for axis in (Axis(name, version) for version in count()):
            if axis not in avoid:
                own = self.ranges.setdefault(axis, Range(axis, start, stop))
                if (own.start, own.stop) == (start, stop):
                    break
        return axis

    def ordered(self, axes: Collection[Axis]) -> tuple[Range, ...]:
        return tuple(each for axis, each in self.ranges.items() if axis in axes)

    def parents(self, axis: Axis) -> Axes:
        return axes_of(self.ranges[axis][1:])

    def closure(self, axes: Iterable[Axis]) -> Axes:
        """With their ancestors."""
        found = set(axes)
        for axis in tuple(found):
            found |= self.closure(self.parents(axis))
        return frozenset(found)

    def is_box(self, axes: Iterable[Axis]) -> bool:
        """Whether sizes and scalars alone give their ranges."""
        return not any(x.axes or x.is_loaded for axis in axes for x in self.ranges[axis][1:])

    def extent(self, axis: Axis) -> Node:
        return self.natural(length(*self.ranges[axis][1:]).node)

    def natural(self, value: Node) -> Node:
        return self.folded(apply("maximum", value, ZERO))

    def spans(self, index: Node, size: Node) -> bool:
        """Whether it is an axis that runs over just this size."""
        if not isinstance(index, Axis):
            return False
        _, start, stop = self.ranges[index]
        return start is ZERO and length(stop, size).number == 0

    def within(self, index: Node, start: Node, stop: Node) -> Node:
        return both(self.folded(apply("<=", start, index)), self.folded(apply("<", index, stop)))

    def extreme(self, index: Node, sign: int) -> Node | None:
        """The greatest value of an affine index over a box, or with a `sign` of -1 the least."""
        form = affine(index)
        for term, factor in affine(index).terms.items():
            if isinstance(term, Axis) and self.is_box([term]):
                form = form.without(term) + self._end(term, factor * sign) * factor
            elif term.axes or term.is_loaded:
                return None
        return form.node

    def _end(self, axis: Axis, sign: int) -> Affine:
        _, start, stop = self.ranges[axis]
        return affine(stop) - 1 if sign > 0 else affine(start)

    def proves(self, form: Affine, depth: int = _DEEPEST_PROOF) -> bool:
        """That it is at least 0, for all indices in range."""
        if self._signs.is_natural(form):
            return True
        for term, factor in form.terms.items() if depth > 0 else ():
            rest = form.without(term)
            match term:
                case Apply(_, "minimum" | "maximum" as function, choices):
                    needs = any if (function == "maximum") == (factor > 0) else all
                    return needs(self.proves(rest + affine(x) * factor, depth - 2) for x in choices)
                case Apply(_, "//", (x, Const(_, divisor))) if divisor > 0:
                    least = affine(x) - (int(divisor) - 1 if factor > 0 else 0)
                    return self.proves(rest * int(divisor) + least * factor, depth - 1)
        # A child goes before its parent, whose term its bound may cancel.
        for axis in (x for x in reversed(self.ranges) if depth > 0 and x in form.terms):
            factor = form.terms[axis]
            return self.proves(form.without(axis) + self._end(axis, -factor) * factor, depth - 1)
        return False

    def folded(self, node: Node) -> Node:
        """The same value, more simply if its operands are indices or conditions."""
        if not isinstance(node, Apply):
            return node
        if (form := slack(node)) is not None:
            return TRUE if self.proves(form) else FALSE if self.proves(form * -1 - 1) else node
        match node.function, node.arguments:
            case "where", (Const(_, holds), yes, no):
                return yes if holds else no  # type: ignore[no-any-return]
            case "&", tests if node.dtype is BOOL:
                return both(*tests)
            case "|", tests if node.dtype is BOOL:
                return either(tests)
            case "~", (Const() as test,) if node.dtype is BOOL:
                return negation(test)
            case "==", (x, y) if x.dtype is I64 and (gap := length(x, y).number) is not None:
                return const(gap == 0, BOOL)
        return self._folded_index(node) if node.dtype is I64 else node

    def _folded_index(self, node: Apply) -> Node:
        match node.function, node.arguments:
            case "+" | "-" | "*" | "neg", _:
                return affine(node).node
            case "//", (Const(_, x), Const(_, y)) if y:
                return const(x // y)
            case "minimum" | "maximum" as function, (x, y):
                for low, high in ((x, y), (y, x)):
                    if self.proves(length(low, high)):
                        return low if function == "minimum" else high  # type: ignore[no-any-return]
            case function, (x, size) if function in BORDERS and self.within(x, ZERO, size) is TRUE:
                return x  # type: ignore[no-any-return]
        return node
