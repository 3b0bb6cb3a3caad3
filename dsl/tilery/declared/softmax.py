"""`softmax` and `logsumexp` in a graph. The derivative and the scheduler know them by this form."""

from __future__ import annotations

import math

from tilery.declared.graph import Apply, Node, Reduce, apply, const


def shift_of(peak: Node) -> Node:
    """While all scores are -inf, subtracting their peak would give NaN."""
    is_blank = apply("==", peak, const(-math.inf, peak.dtype))
    return apply("where", is_blank, const(0, peak.dtype), peak)


def _powers(peak: Reduce) -> tuple[Node, Node]:
    """With their sum."""
    (x,) = peak.operands
    power = apply("exp", apply("-", x, shift_of(peak)))
    return power, Reduce("sum", (power,), peak.ranges, peak.guard).at(peak.span)


def weights(peak: Reduce) -> Node:
    """The softmax of the scores whose `max` this is."""
    power, total = _powers(peak)
    zero, one = const(0, total.dtype), const(1, total.dtype)
    divisor = apply("where", apply("==", total, zero), one, total)
    return apply("normalized", power, apply("/", one, divisor))


def logsumexp(peak: Reduce) -> Node:
    _, total = _powers(peak)
    is_infinite = apply("==", peak, const(math.inf, peak.dtype))
    return apply("where", is_infinite, peak, apply("+", apply("log", total), shift_of(peak)))


def peak_of_softmax(node: Node) -> Reduce | None:
    match node:
        case Apply(_, "normalized", (Apply(_, "exp", (Apply(_, "-", (_, shift)),)), _)):
            peak = shift.children[-1] if shift.children else None
            if isinstance(peak, Reduce) and peak.kind == "max" and weights(peak) is node:
                return peak
    return None


def peak_of_logsumexp(node: Node) -> Reduce | None:
    match node:
        case Apply(dtype, "where", (_, Reduce("max") as peak, _)) if dtype.is_float:
            return peak if logsumexp(peak) is node else None
    return None
