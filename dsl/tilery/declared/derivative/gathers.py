"""Turns a store inside out: from where each value goes, to what each element gets."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.declared.affine import affine
from tilery.declared.building.integers import length
from tilery.declared.derivative.algebra import both
from tilery.declared.derivative.rebinding import Rebinder
from tilery.declared.derivative.space import Space
from tilery.declared.derivative.terms import AdjointTerm, summed
from tilery.declared.graph import (
    FALSE,
    Apply,
    Axes,
    Axis,
    Node,
    Range,
    Reduce,
    Scalar,
    Store,
    apply,
    axes_of,
    const,
    is_within,
    replaced,
    substituted,
    walk,
)
from tilery.declared.solving import in_phase, solution

_HOLE = Axis("")


def gathered(
    rebind: Rebinder, store: Store, element: Sequence[Node], *, searches: bool = False
) -> AdjointTerm | None:
    """The sum of the values that go to an element, if the indices can be solved for axes.

    If it `searches`, an index that cannot be solved is compared with the element's instead.
    """
    # The element's indices may use the same axes.
    apart = {x.axis: Axis(x.axis.name, -1 - place) for place, x in enumerate(store.ranges)}
    indices, value, guard, ranges = substituted(
        (store.indices, store.value, store.guard, store.ranges), apart
    )
    order = sorted(range(len(indices)), key=lambda n: (indices[n].is_loaded, len(indices[n].axes)))
    for place in order:
        index, target = indices[place], element[place]
        if each := _unknown(index, ranges, _long_sizes(rebind.space, target)):
            if index is not each.axis:
                # By way of an axis, since only `substituted` keeps reductions from capturing.
                value, guard = substituted(
                    replaced((value, guard), {index: _HOLE}), {_HOLE: target}
                )
            ranges, steps = in_phase(index, each.axis, target, ranges)
            indices, value, guard = substituted((indices, value, guard), steps)
            found, is_whole = solution(indices[place], each.axis, target)
            guard = both(guard, is_whole, is_within(*each))
            ranges = tuple(other for other in ranges if other.axis is not each.axis)
            indices, value, guard, ranges = substituted(
                (indices, value, guard, ranges), {each.axis: found}
            )
        elif searches or index.axes.isdisjoint(x.axis for x in ranges):
            guard = both(guard, apply("==", index, target))
        else:
            return None
    axes = rebind.space.closure(axes_of(element))
    if guard is FALSE:
        return AdjointTerm(const(0, value.dtype), FALSE, axes)
    if not ranges:
        return AdjointTerm(rebind(value), rebind(guard), axes)
    whole = rebind(Reduce("sum", (value,), ranges, guard))
    assert isinstance(whole, Reduce)
    terms = AdjointTerm(whole.operands[0], whole.guard, frozenset(whole.binds))
    return summed(rebind.space, terms, frozenset())._replace(axes=axes)


def _long_sizes(space: Space, target: Node) -> list[set[Node]]:
    """Likeliest first, the names that the long axis of a window's index has in its bounds."""
    bounds = (space.ranges[axis][1:] for axis in target.axes if axis in space.ranges)
    return [
        {x for x in walk(each) if isinstance(x, Scalar)} for each in (bounds, space.output_sizes)
    ]


def _unknown(
    index: Node, ranges: Sequence[Range], long_sizes: Sequence[set[Node]] = ()
) -> Range | None:
    """The axis to solve for: the others are summed over, so it should be the longest."""
    form, bound = affine(index), {each.axis for each in ranges}
    if any(not isinstance(term, Axis) and term.axes & bound for term in form.terms):
        return None
    own = [each for each in ranges if each.axis in form.terms]
    if any(axes_of(each[1:]) & bound for each in own):
        return None

    def promise(each: Range) -> tuple[float, ...]:
        width = length(each.start, each.stop).number
        hints = (not sizes.isdisjoint(walk(each[1:])) for sizes in long_sizes)
        return float("inf") if width is None else width, abs(form.terms[each.axis]), *hints

    return max(own, key=promise, default=None)


def stride_of(store: Store, place: int) -> int:
    """The step of the axis that one of a store's indices would be solved for."""
    each = _unknown(store.indices[place], store.ranges)
    return abs(affine(store.indices[place]).terms[each.axis]) if each else 1


def told_axes(space: Space, indices: Sequence[Node]) -> Axes:
    """Those whose values the indices give away."""
    known = set[Axis]()
    for index in [*indices] * len(indices):
        terms = {x: n for x, n in affine(index).terms.items() if not x.axes <= known}
        if len(terms) == 1 and isinstance(axis := next(iter(terms)), Axis):
            known.add(axis)
        elif len(terms) == 2:
            for (major, step), (minor, unit) in ((*terms.items(),), (*terms.items(),)[::-1]):
                if isinstance(minor, Axis) and unit == 1 and space.is_box([minor]):
                    known |= _digits(space, major, step, minor)
    return frozenset(known)


def _digits(space: Space, major: Node, step: int, minor: Axis) -> set[Axis]:
    """Both axes of `group * size + k`, if k has no more than `size` values."""
    match major:
        case Axis():
            axis, stride = major, affine(const(step))
        case Apply(_, "*", (Axis() as axis, size)) | Apply(_, "*", (size, Axis() as axis)):
            if size.axes:
                return set()
            stride = affine(size) * step
        case _:
            return set()
    return {axis, minor} if space.proves(stride - length(*space.ranges[minor][1:])) else set()


def are_apart(one: Store, other: Store) -> bool:
    """Whether some index is a different number in each."""
    pairs = zip(one.indices, other.indices, strict=True)
    return any(not (x.axes or y.axes) and length(x, y).number for x, y in pairs)
