"""The derivatives of reductions, scans and softmax."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from tilery.declared.derivative.algebra import (
    both,
    either,
    masked,
    negative,
    number,
    over,
    times,
    unwidened,
)
from tilery.declared.derivative.refusals import no_rule
from tilery.declared.derivative.space import Space
from tilery.declared.derivative.terms import AdjointTerm, merged, summed
from tilery.declared.graph import (
    TRUE,
    Apply,
    Node,
    Read,
    Reduce,
    Scan,
    all_of,
    apply,
    cast,
    conjuncts,
    const,
    replace_part,
    walk,
)
from tilery.declared.softmax import peak_of_softmax, weights
from tilery_compiler.ir.types import I64

Adjoints = Iterator[tuple[Node, AdjointTerm]]


def _spread(node: Reduce, term: AdjointTerm) -> AdjointTerm:
    """The same for each index that the reduction takes in."""
    return AdjointTerm(term.value, both(term.guard, node.guard), term.axes.union(node.binds))


def of_reduction(space: Space, node: Reduce, term: AdjointTerm) -> Adjoints:
    if not isinstance(node.kind, str):
        raise no_rule("`reduce` with a helper", node.span, "use the built-in reductions")
    (x,), inner = node.operands, _spread(node, term)
    if node.kind == "sum":
        yield from _of_weighted_sum(space, node, term) if is_weighted_sum(node) else [(x, inner)]
    elif node.kind == "prod":
        yield x, inner.of(_of_product(node, term.value))
    else:
        is_best = _is_extreme(node)
        ties = Reduce("sum", (cast(is_best, x.dtype),), node.ranges, node.guard)
        yield x, inner.of(over(term.value, ties), is_best)


def _is_extreme(node: Reduce) -> Node:
    (x,) = node.operands
    is_equal = apply("==", x, node)
    if not _may_vary(x):
        return is_equal
    # Computed again, the winner may round otherwise. So it is also known by its index.
    guard, is_first, kind = node.guard, [], "argmax" if node.kind == "max" else "argmin"
    for place, each in enumerate(node.ranges):
        later = node.ranges[place + 1 :]
        best = Reduce(node.kind, (x,), later, guard) if later else x
        winner = Reduce(kind, (best,), (each,), TRUE if later else guard)  # type: ignore[arg-type]
        is_first.append(apply("==", each.axis, winner))
    return either([is_equal, all_of(is_first)])


def _may_vary(value: Node) -> bool:
    """Whether its rounding depends on the schedule, which orders sums and fuses products."""
    for node in (x for x in walk([value]) if x.dtype.is_float):
        match node:
            case Reduce("sum" | "prod") | Scan():
                return True
            case Apply(_, "+" | "-", operands) if any(_is_product(x) for x in operands):
                return True
            case Read(array) if any(x.adds or _may_vary(x.value) for x in array.stores):
                return True
    return False


def _is_product(node: Node) -> bool:
    return isinstance(node, Apply) and node.function in ("*", "neg", "normalized")


def _of_product(node: Reduce, g: Node) -> Node:
    """One axis at a time, since a scan ranks the zeros."""
    (x,), (first, *rest) = node.operands, node.ranges
    if rest:
        inner = Reduce("prod", (x,), (*rest,), node.guard)
        return _of_product(inner, _of_product(Reduce("prod", (inner,), (first,), TRUE), g))
    slope = over(node, _nonzero(x))
    for is_this, others in _without_zeros(x, Scan("sum", (x,), first, node.guard, first.axis)):
        slope = apply("where", is_this, replace_part(node, operands=(others,)), slope)
    return times(g, slope)


def _nonzero(x: Node) -> Node:
    return apply("where", apply("==", x, number(0, x)), number(1, x), x)


def _without_zeros(x: Node, along: Scan) -> Iterator[tuple[Node, Node]]:
    """For the first and the second zero, where it is, and the factors with 1 in its place.

    The slope at the second is 0, but the second derivative there is not.
    """
    is_zero = apply("==", x, number(0, x))
    rank = replace_part(along, kind="sum", operands=(cast(is_zero, I64),))
    for place in (1, 2):
        is_this = both(is_zero, apply("==", rank, const(place)))
        yield is_this, apply("where", is_this, number(1, x), x)


def of_scan(node: Scan, term: AdjointTerm) -> Adjoints:
    if not isinstance(node.kind, str):
        raise no_rule("`associative_scan`", node.span, "carry the state through a `for` loop")
    (x,), axis, tests = node.operands, node.range.axis, conjuncts(term.guard)
    along = all_of(test for test in tests if axis in test.axes)

    def backward(kind: str, value: Node) -> Node:
        return Scan(kind, (value,), node.range, TRUE, axis, not node.is_reversed)  # type: ignore[arg-type]

    def gathered(slope: Node) -> Node:
        return backward("sum", masked(times(term.value, slope), along))

    if node.kind == "sum":
        value = gathered(number(1, x))
    else:
        value = over(gathered(node), _nonzero(x))
        for is_this, others in _without_zeros(x, node):
            value = apply("where", is_this, gathered(replace_part(node, operands=(others,))), value)
    guard = both(node.guard, *(test for test in tests if axis not in test.axes))
    if along is not TRUE:
        guard = both(guard, apply("<", const(0), backward("sum", cast(along, I64))))
    yield x, AdjointTerm(value, guard, term.axes)


def of_logsumexp(peak: Reduce, term: AdjointTerm) -> Adjoints:
    yield peak.operands[0], _spread(peak, term).of(times(term.value, weights(peak)))


def of_softmax(space: Space, peak: Reduce, term: AdjointTerm) -> Adjoints:
    p, rows = weights(peak), term.axes.difference(peak.binds)
    yield from _of_scores(space, peak, term, summed(space, term.of(times(term.value, p)), rows))


def _of_scores(space: Space, peak: Reduce, term: AdjointTerm, mean: AdjointTerm) -> Adjoints:
    """`p * (g - mean)`, where `mean` is that of the softmax's adjoint g under its weights p."""
    p = weights(peak)
    # Where the weights are used, they are within their own guard.
    mean = AdjointTerm(negative(mean.value), both(mean.guard, peak.guard), term.axes)
    found = merged(space, [term.of(term.value, peak.guard), mean], term.axes)
    yield peak.operands[0], found.of(times(p, found.value))


def _factors(node: Node) -> list[Node]:
    match node:
        case Apply(_, "*", (x, y)) if x is not y:
            return [*_factors(x), *_factors(y)]
    return [node]


def _weights_among(node: Reduce) -> tuple[int, Reduce] | None:
    for place, factor in enumerate(_factors(node.operands[0])):
        peak = peak_of_softmax(unwidened(factor))
        if peak and (peak.ranges, peak.guard, peak.dtype) == (node.ranges, node.guard, node.dtype):
            return place, peak
    return None


def is_weighted_sum(node: Node) -> bool:
    """Whether it sums a product with a softmax along the same axes, as attention does."""
    return isinstance(node, Reduce) and node.kind == "sum" and bool(_weights_among(node))


def _of_weighted_sum(space: Space, node: Reduce, term: AdjointTerm) -> Adjoints:
    """The mean of the weights' adjoint follows from the result, with no pass over the scores."""
    parts, inner, found = _factors(node.operands[0]), _spread(node, term), _weights_among(node)
    assert found
    for place, factor in enumerate(parts):
        own = inner.of(reduce(times, [*parts[:place], *parts[place + 1 :]], term.value))
        if place != found[0]:
            yield factor, own
            continue
        axes = space.closure(factor.axes)
        mean = summed(space, term.of(times(term.value, node)), axes.difference(node.binds))
        yield from _of_scores(space, found[1], summed(space, own, axes), mean)
