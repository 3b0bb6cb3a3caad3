"""Finds `softmax` and `logsumexp` in the forms that `building/reductions.py` gives them."""

from __future__ import annotations

import math

from tilery.declared.graph import Apply, Node, Reduce, apply, const


def _parts(peak: Reduce) -> tuple[Node, Node, Node]:
    """The shift, the powers and their sum."""
    (x,) = peak.operands
    shift = apply("where", apply("==", peak, const(-math.inf, x.dtype)), const(0, x.dtype), peak)
    power = apply("exp", apply("-", x, shift))
    return shift, power, Reduce("sum", (power,), peak.ranges, peak.guard)


def weights(peak: Reduce) -> Node:
    """The softmax of the scores whose `max` this is."""
    _, power, total = _parts(peak)
    zero, one = const(0, total.dtype), const(1, total.dtype)
    divisor = apply("where", apply("==", total, zero), one, total)
    return apply("normalized", power, apply("/", one, divisor))


def peak_of_softmax(node: Node) -> Reduce | None:
    match node:
        case Apply(_, "normalized", (Apply(_, "exp", (Apply(_, "-", (_, shift)),)), _)):
            peak = shift.children[-1] if shift.children else None
            if isinstance(peak, Reduce) and peak.kind == "max" and weights(peak) is node:
                return peak
    return None


def peak_of_logsumexp(node: Node) -> Reduce | None:
    match node:
        case Apply(dtype, "where", (test, Reduce("max") as peak, rest)) if dtype.is_float:
            shift, _, total = _parts(peak)
            is_guarded = test is apply("==", peak, const(math.inf, dtype))
            return peak if is_guarded and rest is apply("+", apply("log", total), shift) else None
    return None
