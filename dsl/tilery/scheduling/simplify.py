"""Rewrites that make a store cheaper however it is tiled."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from tilery.declared.affine import affine
from tilery.declared.graph import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Axis,
    Const,
    Loop,
    Node,
    Range,
    Reduce,
    Scan,
    Store,
    all_of,
    apply,
    cast,
    conjuncts,
    const,
    identity,
    replace_part,
    rewritten,
    substituted,
    walk,
)
from tilery.scheduling.domain import Domain, minus, plus
from tilery.scheduling.monoids import COMBINING, masked
from tilery.scheduling.patterns import product_axes
from tilery.scheduling.slicing import sliced_final, with_sliced_loops
from tilery_compiler.ir.types import BOOL, I32, I64

_FOLDED: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "minimum": min,
    "maximum": max,
}
BORDERS = ("clamped", "wrapped", "mirrored")
#: The longest axis that is unrolled, and the most nodes that a reduction may grow to.
_LONGEST_UNROLLED, _MOST_UNROLLED = 16, 260


def frozen_axes(parts: Iterable[object]) -> set[Axis]:
    """Those that loops and scans run along, which must stay as they are."""
    found = set[Axis]()
    for node in walk(parts):
        if isinstance(node, Loop):
            found.update(each.axis for each in node.ranges)
        elif isinstance(node, Scan):
            found |= {node.range.axis, *node.index.axes}
    return found


class Simplifier:
    def __init__(self, domain: Domain) -> None:
        self._domain = domain

    def __call__(self, store: Store, *, unrolls: bool = False) -> Store:
        """Folding needs each axis's range, and changing ranges needs them settled again."""
        settled = self._domain.settled
        store = with_sliced_loops(rewritten(store, sliced_final))
        store = rewritten(settled(store), self.folded)
        reshaped = rewritten(store, partial(self._reshaped, frozen_axes([store]), unrolls))
        if reshaped != store:
            store = rewritten(settled(reshaped), self.folded)
        store = settled(store)
        self._domain.guess_loaded_extents(store)
        return store

    # Elementwise values

    def folded(self, node: Node) -> Node:
        if isinstance(node, Reduce):
            return self._narrowed(node)
        if not isinstance(node, Apply):
            return node
        function, arguments, proves = node.function, node.arguments, self._domain.proves
        if node.dtype is I64 and function in ("+", "-", "*", "neg"):
            return affine(node).node
        numbers = [x.value for x in arguments if isinstance(x, Const) and not x.dtype.is_float]
        if function in _FOLDED and len(numbers) == len(arguments):
            return const(_FOLDED[function](*numbers), node.dtype)
        is_index = isinstance(arguments[0], Node) and arguments[0].dtype is I64
        match function, arguments:
            case "cast", (Const(_, value),) if numbers and node.dtype.bits >= 32:
                if abs(value) < 2**24 and (value >= 0 or node.dtype.kind != "unsigned"):
                    return const(value, node.dtype)
            case "cast", (x,) if node.dtype.is_integer and node.dtype.bits <= 32 and x.dtype is I64:
                return cast(_low_bits(x, {}), node.dtype)
            case "sqrt", (Const(dtype, value),) if value > 0:
                return const(float(np.sqrt(dtype.numpy.type(value))), dtype)
            case "/", (x, Const(dtype, value)) if _has_exact_reciprocal(value):
                return apply("*", x, const(1 / value, dtype))
            case "where", (Const(_, holds), yes, no):
                return yes if holds else no  # type: ignore[no-any-return]
            case "&", (x, y) if node.dtype is BOOL:
                return FALSE if FALSE in arguments else all_of([x, y])
            case "//" | "%", (Const(), Const()) if node.dtype is I64 and numbers[1] > 0:
                return const(divmod(numbers[0], numbers[1])[function == "%"])
            case "<" | "<=", (x, y) if is_index:
                gap = int(function == "<")
                return TRUE if proves(x, y, gap) else FALSE if proves(y, x, 1 - gap) else node
            case "minimum" | "maximum", (x, y) if is_index and (proves(x, y) or proves(y, x)):
                return x if proves(x, y) == (function == "minimum") else y  # type: ignore[no-any-return]
            case "%" | "clamped" | "wrapped" | "mirrored", (x, y) if is_index:
                if proves(ZERO, x) and proves(x, y, 1):
                    return x  # type: ignore[no-any-return]
            case "cast", (Apply(_, "normalized", (power, scale)),) if node.dtype.is_float:
                # A softmax's weights may be rounded before they are normalised.
                if node.dtype.bits > power.dtype.bits:
                    return apply("normalized", cast(power, node.dtype), cast(scale, node.dtype))
        return node

    def _narrowed(self, node: Reduce) -> Node:
        """A sum of integers that cannot leave i32 takes half the lanes' width."""
        match node.kind, node.operands:
            case "sum", (Apply(dtype, "cast", (terms,)),) if (
                dtype is I64 and terms.dtype.bits <= 32
            ):
                most = I32.limits[1] // max(_magnitude(terms), 1)
                share = int(most ** (1 / len(node.ranges))) if node.ranges[1:] else most
                lengths = [affine(minus(x.stop, x.start)).number for x in node.ranges]
                if None not in lengths:
                    fits = math.prod(max(n or 0, 1) for n in lengths) <= most
                else:
                    fits = share > 1 and all(self._domain.is_at_most(a, share) for a in node.binds)
                if fits and not terms.dtype.is_float:
                    return cast(replace_part(node, operands=(cast(terms, I32),)), I64)
        return node

    # Reductions

    def _reshaped(self, frozen: set[Axis], unrolls: bool, node: Node) -> Node:
        if not isinstance(node, Reduce):
            return node
        if node.kind == "sum" and (parts := _normalization(node)):
            weights, scale = parts
            return apply(
                "*", self._reshaped(frozen, unrolls, replace_part(node, operands=(weights,))), scale
            )
        if not frozen.isdisjoint(node.binds):
            return node
        node = self._shifted(_tightened(_merged(node)))
        return self._unrolled(node) if unrolls else node

    def _shifted(self, node: Reduce) -> Reduce:
        """A window that slides counts from its own start, so that neighbours go in step."""
        has_product = any(isinstance(x, Reduce) and product_axes(x) for x in walk([node]))
        if node.kind in ("argmax", "argmin") or has_product:
            return node
        for place, (axis, start, stop) in enumerate(node.ranges):
            pairs = itertools.product(_choices(start, "maximum"), _choices(stop, "minimum"))
            for low, high in pairs:
                if low.axes and not low.is_loaded and not minus(high, low).axes:
                    own = self._domain.derived(axis, axis.name, ZERO, minus(high, low))
                    tests = [apply("<=", start, axis)] * (low is not start)
                    tests += [apply("<", axis, stop)] * (high is not stop)
                    later = node.operands, node.ranges[place + 1 :], all_of([node.guard, *tests])
                    operands, rest, guard = substituted(later, {axis: plus(low, own.axis)})
                    ranges = (*node.ranges[:place], own, *rest)
                    return self._shifted(
                        replace_part(node, operands=operands, ranges=ranges, guard=guard)
                    )
        return node

    def _unrolled(self, node: Reduce) -> Node:
        """Short axes become terms, the innermost first. A product keeps them as its depth."""
        if node.kind not in COMBINING:
            return node
        inside = list(walk(node.children))
        groups, volume = product_axes(node), self._domain.volume
        is_deep = math.prod(map(self._length, node.ranges)) >= 8
        if groups and is_deep and min(volume(x & self._domain.ranges.keys()) for x in groups) >= 8:
            return node
        for place in reversed(range(len(node.ranges))):
            axis, start, stop = node.ranges[place]
            count, size = affine(minus(stop, start)).number, sum(axis in x.axes for x in inside)
            others = (*node.ranges[:place], *node.ranges[place + 1 :])
            if count is None or count > _LONGEST_UNROLLED or count * size > _MOST_UNROLLED:
                continue
            if (
                any(axis in x.axes and (x.binds or isinstance(x, Loop)) for x in inside)
                and count > 4
            ):
                continue
            if any(axis in bound.axes for each in others for bound in each[1:]):
                continue
            nothing = identity(node.kind, node.dtype)
            own = [x for x in conjuncts(node.guard) if axis in x.axes or not others]
            term = masked(node.operands[0], all_of(own), nothing)
            terms = [substituted(term, {axis: plus(start, step)}) for step in range(count)]
            skips_nan = node.kind in ("max", "min") and node.dtype.is_float and not others
            terms += [nothing] * (skips_nan or not terms)
            total = reduce(partial(apply, COMBINING[node.kind]), terms)
            if not others:
                return total
            guard = all_of(x for x in conjuncts(node.guard) if x not in own)
            rest = replace_part(node, operands=(total,), ranges=others, guard=guard)
            return self._unrolled(rest)
        return node

    def _length(self, each: Range) -> int:
        return self._domain.facts.about(minus(each.stop, each.start)) or 32


def _choices(bound: Node, function: str) -> list[Node]:
    form = affine(bound)
    for term, factor in form.terms.items():
        if isinstance(term, Apply) and term.function == function and factor == 1:
            return [plus(form.without(term).node, x) for x in term.arguments]
    return [bound]


def _normalization(node: Reduce) -> tuple[Node, Node] | None:
    """A sum's terms with a softmax's powers in place of its weights, and the factor left over."""

    def split(factor: Node) -> tuple[Node, Node] | None:
        match factor:
            case Apply(_, "normalized", (power, scale)) if scale.axes.isdisjoint(node.binds):
                return power, scale
            case Apply(dtype, "cast", (x,)) if dtype.is_float and (parts := split(x)):
                return cast(parts[0], dtype), parts[1]
            case Apply(_, "*", (x, y)):
                if parts := split(x):
                    return apply("*", parts[0], y), parts[1]
                if parts := split(y):
                    return apply("*", x, parts[0]), parts[1]
        return None

    found = split(node.operands[0])
    return found and (found[0], cast(found[1], node.dtype))


def _merged(node: Reduce) -> Reduce:
    """A reduction of a reduction of the same kind is one."""
    inner = node.operands[0]
    if not (isinstance(inner, Reduce) and inner.kind == node.kind and node.kind in COMBINING):
        return node
    if not {*inner.binds}.isdisjoint([*node.binds, *node.axes]):
        return node
    guard = all_of([node.guard, inner.guard])
    return replace_part(inner, ranges=(*node.ranges, *inner.ranges), guard=guard)  # type: ignore[no-any-return]


def _tightened(node: Reduce) -> Reduce:
    """A condition such as `j < i + 1` becomes a bound of the last of its axes."""
    ranges, rest = list(node.ranges), []
    for test in conjuncts(node.guard):
        places = [place for place, each in enumerate(ranges) if each.axis in test.axes]
        match test:
            case Apply(_, "<" | "<=" as function, (x, y)) if places and x.dtype is I64:
                axis, start, stop = ranges[places[-1]]
                slack = affine(y) - affine(x) - int(function == "<")
                if (slope := slack.slope(axis)) in (1, -1) and not test.is_loaded:
                    other = slack.without(axis)
                    if slope == 1:
                        start = apply("maximum", start, (other * -1).node)
                    else:
                        stop = apply("minimum", stop, (other + 1).node)
                    ranges[places[-1]] = Range(axis, start, stop)
                    continue
        rest.append(test)
    return replace_part(node, ranges=tuple(ranges), guard=all_of(rest))  # type: ignore[no-any-return]


def _has_exact_reciprocal(number: float) -> bool:
    fraction, exponent = math.frexp(number)
    return abs(fraction) == 0.5 and abs(exponent) < 100


def _low_bits(node: Node, done: dict[Node, Node]) -> Node:
    """An i64 as an i32. Sums and products have the same low bits if they are computed in i32."""
    if node in done:
        return done[node]
    result = cast(node, I32)
    match node:
        case Const(_, value):
            result = const(I32.wrap(int(value)), I32)
        case Apply(_, "cast", (x,)) if not x.dtype.is_float:
            result = cast(x, I32)
        case Apply(_, "+" | "-" | "*" as function, operands) if node.is_loaded:
            result = apply(function, *(_low_bits(x, done) for x in operands))
        case Reduce("sum", (x,)) | Scan("sum", (x,)):
            result = replace_part(node, operands=(_low_bits(x, done),))
    done[node] = result
    return result


def _magnitude(node: Node) -> int:
    """No less than that of any value of an integer node."""
    if node.dtype.is_float:
        return 2**64
    own = max(map(abs, node.dtype.limits))
    match node:
        case Const(_, value):
            return abs(int(value))
        case Apply(_, "cast" | "abs" | "neg", (x,)) if node.dtype.kind == "signed":
            return min(own, _magnitude(x))
        case Apply(_, "+" | "-" | "*" as function, (x, y)) if node.dtype.kind == "signed":
            if len(list(itertools.islice(walk([node]), 65))) <= 64:
                pair = _magnitude(x), _magnitude(y)
                return min(own, math.prod(pair) if function == "*" else sum(pair))
        case Apply(_, "where", (_, Const() as x, Const() as y)):
            return max(_magnitude(x), _magnitude(y))
    return own
