"""Solves `index == target` for one axis of an affine index."""

from __future__ import annotations

from tilery.declared.affine import Affine, affine
from tilery.declared.graph import FALSE, TRUE, ZERO, Axis, Node, Range, apply, axes_of, const


def in_phase(
    index: Node, solved: Axis, target: Node, ranges: tuple[Range, ...]
) -> tuple[tuple[Range, ...], dict[Axis, Node]]:
    """In `2 * i + d == 2 * t`, only even d count. So d becomes `2 * d`, over half its range."""
    step, gap = abs(affine(index).terms[solved]), affine(target) - affine(index)
    odd = [term for term, factor in gap.terms.items() if factor % step]
    window = next((each for each in ranges if [each.axis] == odd), None)
    if window is None or abs(sign := gap.terms[window.axis]) != 1:
        return ranges, {}
    if window.axis in axes_of(each[1:] for each in ranges):
        return ranges, {}
    first = -sign * gap.constant % step
    start, stop = (
        apply("//", (affine(x) + (step - 1 - first)).node, const(step)) for x in window[1:]
    )
    new = (Range(window.axis, start, stop) if each is window else each for each in ranges)
    return (*new,), {window.axis: (affine(window.axis) * step + first).node}


def solution(index: Node, axis: Axis, target: Node) -> tuple[Node, Node]:
    """The axis's value, and the condition that it is a whole number."""
    slope = affine(index).terms[axis]
    gap = (affine(target) - affine(index).without(axis)) * (1 if slope > 0 else -1)
    step = abs(slope)
    if not any(factor % step for factor in gap.terms.values()):
        whole = Affine({x: factor // step for x, factor in gap.terms.items()}, gap.constant // step)
        return whole.node, FALSE if gap.constant % step else TRUE
    return apply("//", gap.node, const(step)), apply("==", apply("%", gap.node, const(step)), ZERO)
