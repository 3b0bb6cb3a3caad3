"""Takes a mean and the squares about it in one pass, where a second would miss the cache.

Each piece sums its terms about m, the mean of its first sixteenth, and a later launch moves those
sums to the true centre. With `d = v - m` in a piece of n terms, and `s = m - c`:

    sum((v - c) ** 2) = sum(d * d) + 2 * s * sum(d) + n * s * s

Since m is a mean of so many of the terms, at most four bits can cancel.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial, reduce

from tilery.declared.graph import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Array,
    Axis,
    Node,
    Range,
    Read,
    Reduce,
    Store,
    apply,
    cast,
    replaced,
    substituted,
    walk,
)
from tilery.scheduling.choosing.scratch import Keeper
from tilery.scheduling.costs import Costs
from tilery.scheduling.nodes import ceiling, frozen_axes, minus, plus, times
from tilery.scheduling.stage import exposed
from tilery.tiling.problem import MOST_SPLITS, power_within
from tilery_compiler.diagnostics import Span

#: A pass takes about so many elements side by side, where they are neighbours in memory.
_ROW = 1024
#: An array of more second-level caches than this is worth reading only once.
_CACHES = 2
_SAMPLE = 16


def one_pass_moments(
    stores: Sequence[Store], keeper: Keeper, costs: Costs, unready: Collection[Array]
) -> dict[Node, Node]:
    """What is to replace such sums. No earlier launch may read the `unready` arrays."""
    domain, found, frozen = costs.domain, dict[Node, Node](), frozen_axes(stores)
    for node in exposed(stores) if not domain.facts.is_gpu else ():
        if not (isinstance(node, Reduce) and (parts := _deviation(node))):
            continue
        (total, centre), steps = parts, costs.least_steps(parts[0])
        beside = [axis for axis in total.axes if steps.get(axis) == 1]
        size = domain.volume(node.binds) * min(domain.volume(beside), _ROW) * node.dtype.size
        cache = domain.facts.device.l2_bytes
        is_ready = all(x.array not in unready for x in walk([total]) if isinstance(x, Read))
        is_box = all(map(domain.is_rectangular, node.binds)) and frozen.isdisjoint(node.binds)
        if size > _CACHES * cache and is_ready and is_box and keeper.can_keep(total):
            room = keeper.room // domain.volume(total.axes)
            most = min(size // cache, max(map(domain.extent, node.binds)), room, MOST_SPLITS)
            span = node.span or stores[0].span
            sums = _in_pieces(total, centre, power_within(most), beside, keeper, span)
            found |= zip((total, node), sums, strict=True)
    return found


def _deviation(node: Reduce) -> tuple[Reduce, Node] | None:
    """For `sum((v - c) ** 2)`, where c needs `sum(v)`: that sum, and c."""
    match node.kind, node.operands[0]:
        case "sum", Apply(dtype, "*", (Apply(_, "-", (value, centre)) as one, other)):
            total = Reduce("sum", (value,), node.ranges, TRUE)
            is_square = one is other and dtype.is_float and node.guard is TRUE
            if is_square and centre.axes.isdisjoint(node.binds) and total in walk([centre]):
                return total, centre
    return None


def _in_pieces(
    total: Reduce, centre: Node, count: int, last: Sequence[Axis], keeper: Keeper, span: Span
) -> tuple[Node, Node]:
    """The sum, and that of the squares about the centre."""
    domain, dtype, multiply = keeper.domain, total.dtype, partial(apply, "*")
    axis = max(total.binds, key=lambda axis: min(domain.extent(axis), count))
    piece, part = domain.pieces(axis, count)
    length = apply("maximum", minus(part.stop, part.start), ZERO)
    head = domain.derived(axis, axis.name, part.start, plus(part.start, ceiling(length, _SAMPLE)))

    def over(own: Range, term: Node) -> tuple[Node, Node]:
        """A sum with that range for the axis, and its number of terms."""
        ranges = tuple(own if each.axis is axis else each for each in total.ranges)
        number = reduce(times, (apply("maximum", minus(x.stop, x.start), ZERO) for x in ranges))
        return Reduce("sum", (substituted(term, {axis: own.axis}),), ranges, TRUE), number

    (value,), (sample, sampled) = total.operands, over(head, total.operands[0])
    guess = apply("/", sample, cast(apply("maximum", sampled, ONE), dtype))
    own, terms = apply("-", value, guess), over(part, value)[1]
    order = [piece.axis, *domain.ordered(total.axes - {*last}), *last]
    partials = [guess, *(over(part, term)[0] for term in (value, own, multiply(own, own)))]
    guesses, sums, rest, squares = (keeper.keep(each, order, span) for each in partials)
    whole = Reduce("sum", (sums,), (piece,), TRUE)
    shift = apply("-", guesses, replaced(centre, {total: whole}))
    moved = apply("+", apply("+", rest, rest), multiply(cast(terms, dtype), shift))
    return whole, Reduce("sum", (apply("+", squares, multiply(shift, moved)),), (piece,), TRUE)
