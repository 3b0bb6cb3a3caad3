"""Writes reductions. Those over the same ranges share a loop, unless one needs another's result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tilery.declared.graph import (
    Axis,
    Node,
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
from tilery.scheduling.emitting.monoids import Monoid, State, monoid_of
from tilery.scheduling.emitting.nests import (
    inner_tiles_first,
    is_looped,
    loops_over,
    unrolled_steps,
)
from tilery.scheduling.emitting.softmax import Peak, ThreadSums
from tilery.scheduling.emitting.values import Carried, Dims, Values
from tilery.scheduling.nodes import masked
from tilery.scheduling.patterns import is_widened_half, narrowed, sides, softmax_peak
from tilery.scheduling.stage import Product, exposed, scan_alike

#: On shorter rows, a CPU gains by folding a sum's lanes only after its loop.
_LONG_ROW = 128


class Reductions:
    def __init__(self, code: Values) -> None:
        self._code = code

    def prepare(self, roots: Sequence[object]) -> None:
        """Writes those that `roots` need and that the axes at hand allow, siblings together."""
        code = self._code
        found = (replace_part(x, item=0) for x in exposed(roots) if isinstance(x, Reduce))
        waiting = [x for x in dict.fromkeys(found) if self._is_due(x)]
        while waiting:
            group = self._siblings(waiting[0], waiting)
            with code.within(code.home(axis for node in group for axis in node.axes)):
                self.write(group)
            waiting = [node for node in waiting if self._is_due(node)]

    def _is_due(self, node: Reduce) -> bool:
        code = self._code
        return code.can_compute(node) and not code.block.find(code.key(node))

    def _siblings(self, first: Reduce, waiting: Sequence[Reduce]) -> list[Reduce]:
        code, group = self._code, [first]
        if not any(is_looped(code, axis) for axis in first.binds):
            return group
        for node in waiting[1:]:
            if (node.ranges, node.guard) != (first.ranges, first.guard):
                continue
            needed = {replace_part(x, item=0) for x in walk(node.children) if isinstance(x, Reduce)}
            is_online = softmax_peak(node) in group
            needed -= {softmax_peak(node)} if is_online else set()
            is_beside = is_online or code.home(node.axes) is code.home(first.axes)
            is_alike = scan_alike([x.children for x in group], node.children)
            if is_beside and is_alike and needed.isdisjoint(waiting):
                group.append(node)
        return group

    def write(self, group: Sequence[Reduce]) -> None:
        code, axes = self._code, group[0].binds
        monoids = {node: monoid_of(code, node) for node in group}
        outer, code.span = code.span, group[0].span or code.span
        if any(is_looped(code, axis) for axis in axes):
            states = self._looped(monoids)
        else:
            ((node, monoid),) = monoids.items()
            self.prepare([node.operands, node.guard])
            states = {node: self._step(monoid, node.operands, None, code.dims(node))}
        for node, state in states.items():
            for item in range(len(node.operands)):
                code.remember(replace_part(node, item=item), monoids[node].result(state, item))
        code.span = outer

    def _looped(self, monoids: dict[Reduce, Monoid]) -> dict[Reduce, State]:
        code, (first, *_) = self._code, monoids
        axes = first.binds
        peaks = {node: peak for node in monoids if (peak := softmax_peak(node)) in monoids}
        is_late = not peaks and self._folds_late(monoids)
        carried: dict[Reduce, list[Carried]] = {}
        parted = {node: ThreadSums(code, node) for node in peaks if ThreadSums.suit(code, node)}
        for node, monoid in monoids.items():
            dims: Dims = code.dims(node, axes if is_late else ())
            hint = node.kind if isinstance(node.kind, str) else "combined"
            if (product := code.tiling.products.get(node)) and len(dims) > 2 and len(monoids) == 1:
                return {node: [self._summed_as_matrix(node, product)]}
            firsts = [Peak(code, node).first] if node in peaks.values() else monoid.nothing()
            if node in parted:
                carried[node] = [parted[node].carried]
            else:
                carried[node] = [code.carry(f"{hint}_so_far", x, dims) for x in firsts]
        for steps in self._loops([*monoids]):
            states = {node: [*map(code.now, each)] for node, each in carried.items()}
            for _ in steps:
                states = self._trip(monoids, peaks, parted, states, carried)
            code.assign(
                [each for node in monoids for each in carried[node]],
                [each for node in monoids for each in states[node]],
            )
        with code.as_lanes(axes):
            states = {
                node: monoids[node].fold([*map(code.now, each)], each[0].dims, axes)
                for node, each in carried.items()
            }
        states |= {node: [sums.result()] for node, sums in parted.items()}
        return states | {x: [Peak(code, x).result(*states[x])] for x in peaks.values()}

    def _loops(self, nodes: Sequence[Reduce]) -> Iterator[Iterable[None]]:
        """Opens one innermost loop after another, and gives the steps of each one's trip."""
        code, roots = self._code, [(node.operands, node.guard) for node in nodes]
        *outer, last = [axis for axis in nodes[0].binds if is_looped(code, axis)]
        if self._has_costly_masks(nodes, last):
            with loops_over(code, outer, roots):
                yield from ([None] for _ in inner_tiles_first(code, last))
        elif count := code.tiling.unrolls.get(last):
            with loops_over(code, outer, roots):
                yield from unrolled_steps(code, last, count)
        else:
            with loops_over(code, nodes[0].binds, roots):
                yield [None]

    def _has_costly_masks(self, nodes: Iterable[Reduce], axis: Axis) -> bool:
        """Whether a GPU would mask the results of a product, as it does attention's scores."""
        code, size = self._code, self._code.tiling.sizes.get(axis, 0)
        if not code.domain.facts.is_gpu or size.bit_count() != 1:
            return False
        inside = [*walk([node.children for node in nodes])]
        has_product = any(x in code.tiling.products and axis in x.axes for x in inside)
        return has_product and not any(isinstance(x, Scan) for x in inside)

    def _trip(
        self,
        monoids: Mapping[Reduce, Monoid],
        peaks: Mapping[Reduce, Reduce],
        parted: Mapping[Reduce, ThreadSums],
        old: Mapping[Reduce, State],
        carried: Mapping[Reduce, Sequence[Carried]],
    ) -> dict[Reduce, State]:
        """The states after the present lanes. A sum of powers shrinks as its peak rises."""
        code, new = self._code, dict[Reduce, State]()
        self.prepare([(node.operands, node.guard) for node in monoids if node not in peaks])
        falls = any(isinstance(x, Scan) and x.is_reversed for x in walk(monoids))
        for node, monoid in monoids.items():
            operands, state, dims = node.operands, old[node], carried[node][0].dims
            if node in peaks.values():
                operands = (Peak(code, node).scores,)
            if peak := peaks.get(node):
                (risen,), online = new[peak], Peak(code, peak)
                operands = (online.terms(operands[0], risen),)
                decay = cast(online.power(old[peak][0], risen), node.dtype)
                if node in parted:
                    (terms,) = monoid.lift(operands, self._mask(node))
                    new[node] = [parted[node].step(state[0], decay, terms)]
                    continue
                state = [apply("*", state[0], decay)]
            state = self._step(monoid, operands, state, dims, falls=falls)
            if node in peaks.values() or not code.tiling.unrolls.keys().isdisjoint(node.binds):
                state = [code.computed(x, dims) for x in state]
            new[node] = state
        return new

    def _mask(self, node: Reduce) -> Node:
        return all_of([node.guard, *self._code.conditions(node.binds)])

    def _folds_late(self, monoids: dict[Reduce, Monoid]) -> bool:
        """Whether lanes are combined trip with trip, and with each other only at the end."""
        code, tiling = self._code, self._code.tiling
        for node in monoids:
            dims = code.dims(node, node.binds)
            if node in tiling.products or {*dims}.isdisjoint(node.binds):
                return False
            is_short_row = dims[-1] in node.binds and tiling.sizes[dims[-1]] < _LONG_ROW
            if not (code.domain.facts.is_gpu or is_short_row):
                return False
        return True

    def _step(
        self,
        monoid: Monoid,
        operands: Sequence[Node],
        state: State | None,
        dims: Dims,
        *,
        falls: bool = False,
    ) -> State:
        """`state`, which is a tile over `dims`, with the present lanes taken in."""
        code, node = self._code, monoid.node
        assert isinstance(node, Reduce)
        mask = self._mask(node)
        if product := code.tiling.products.get(node):
            term = self._unfolded(self._dot(product, operands[0], mask), product, node)
            return [apply("+", state[0], term) if state else term]
        folded = [axis for axis in node.binds if axis not in dims]
        terms = monoid.lift(operands, mask)
        terms = monoid.fold(terms, code.dims(node, node.binds), folded) if folded else terms
        if state is None and node.kind in ("max", "min") and node.dtype.is_float:
            state = monoid.nothing()  # It is never NaN.
        return (monoid.combine if falls else monoid.advance)(state, terms) if state else terms

    def _summed_as_matrix(self, node: Reduce, product: Product) -> Node:
        """A `dot` adds in place only to a tile of its own shape."""
        code, roots = self._code, [node.operands, node.guard]
        shape = [math.prod(code.shape(side)) for side in product[:2]]
        total = code.define("sum_so_far", f"zeros({shape}, {node.dtype})")
        with loops_over(code, node.binds, roots):
            self.prepare(roots)
            code.line(f"{total} += {self._dot(product, node.operands[0], self._mask(node))}")
        return self._unfolded(total, product, node)

    def _unfolded(self, matrix: str, product: Product, node: Reduce) -> Node:
        code, order = self._code, [*product.rows, *product.columns]
        text = matrix if len(order) == 2 else f"reshape({matrix}, {code.shape(order)})"
        return code.opaque(
            "product", _permuted(text, order, code.dims(node)), node.dtype, code.dims(node)
        )

    def _dot(self, product: Product, operand: Node, mask: Node) -> str:
        code, (rows, columns, depth) = self._code, product
        found = sides(operand, mask, rows, columns)
        pair = found and narrowed(*found)
        assert pair
        # Both sides are masked where they can be, since 0 times an infinity is not 0.
        texts = []
        for side, other, first, second in zip(
            pair, (columns, rows), (rows, depth), (depth, columns), strict=True
        ):
            tests = (each for each in conjuncts(mask) if each.axes.isdisjoint(other))
            value = masked(side, all_of(tests), const(0, side.dtype))
            own = code.tiling.dims([*first, *second])
            texts.append(self._as_matrix(code.filled(value, own), own, first, second))
        if code.domain.facts.is_gpu and any(map(is_widened_half, pair)):
            # The other side needs all its bits, and tensor cores take them in two parts.
            texts.append('input_precision="tf32x3"')
        return f"dot({', '.join(texts)})"

    def _as_matrix(self, text: str, dims: Dims, down: Dims, across: Dims) -> str:
        text = _permuted(text, dims, [*down, *across])
        shape = [math.prod(self._code.shape(side)) for side in (down, across)]
        return text if len(dims) == 2 else f"reshape({text}, {shape})"


def _permuted(text: str, dims: Dims, wanted: Dims) -> str:
    order = [dims.index(axis) for axis in wanted]
    if order == sorted(order):
        return text
    return f"trans({text})" if len(order) == 2 else f"permute({text}, {order})"
