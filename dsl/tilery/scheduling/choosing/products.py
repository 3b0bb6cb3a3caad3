"""Chooses the sums that become `dot`s, and their tiles by the rules that serve explicit kernels."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from tilery.declared.graph import Axis, Node, Reduce, walk
from tilery.frontend.expressions import evaluate
from tilery.language.constant_arithmetic import next_power_of_2
from tilery.scheduling.choosing.constraints import Constraints
from tilery.scheduling.costs import Costs
from tilery.scheduling.patterns import narrowed, product_axes, sides
from tilery.scheduling.stage import Product, Tiling, stores_of
from tilery.tiling import problem
from tilery.tiling.cpu import CpuRules
from tilery.tiling.gpu import GpuRules

#: Below these, a product of matrices gains nothing on plain loops.
_FEWEST_ROWS, _FEWEST_COLUMNS, _LEAST_DEPTH = 4, 8, 6
#: A side that is shorter takes in a further axis.
_ENOUGH = {"rows": 96, "columns": 128, "depth": 24}
_LONGEST_WHOLE, _SHALLOWEST = 256, 16
#: Of a GPU's thread, for the tiles of several products. Addresses and temporaries take the others.
_PRODUCT_REGISTERS = 112


class ProductFinder:
    def __init__(self, rules: Constraints, costs: Costs) -> None:
        self._writes, self._domain, self._costs = (writes := rules.writes), costs.domain, costs
        self._untiled, self._pinned = {*rules.untiled, *rules.pinned}, rules.pinned
        self._stored: dict[Axis, int | None] = {}
        for array, store, *_ in writes:
            self._stored |= costs.steps(array, store.indices)
        self.tiling = Tiling()

    def find(self) -> Tiling:
        """The outermost come first, so that the products within them fit their tiles."""
        nodes = reversed([*walk(stores_of(self._writes))])
        for node in (node for node in nodes if isinstance(node, Reduce)):
            if (product := self._product(node)) and self._agrees(node, product):
                self._add(node, product)
        if self._domain.facts.is_gpu and len(self.tiling.products) > 1:
            self._fit_registers()
            self._fit_shared_memory()
        return self.tiling

    def _operands(self) -> list[tuple[Node, Node]]:
        products = self.tiling.products.items()
        pairs = (sides(x.operands[0], x.guard, *each[:2]) for x, each in products)
        return [found for pair in pairs if pair and (found := narrowed(*pair))]

    def _fit_registers(self) -> None:
        """Results stay in registers, and so does an operand that is computed from one."""
        tiling, words = self.tiling, [(x.axes, x.dtype.size / 4) for x in self.tiling.products]
        for left, _ in self._operands():
            if not tiling.products.keys().isdisjoint(walk([left])):
                # Only a narrow one is taken as it lies. Others are rearranged, or cut in two.
                words.append((left.axes, left.dtype.size / (4 if left.dtype.bits <= 16 else 2)))
        depths = {axis for product in tiling.products.values() for axis in product.depth}
        if all(x.dtype.bits > 16 for pair in self._operands() for x in pair):
            # Multiply-adds also need rows and columns of both operands in each thread.
            tiling.options["num_warps"] = max(tiling.options["num_warps"], 8)
        threads = tiling.options["num_warps"] * self._costs.lanes
        while sum(tiling.lanes(axes) * n for axes, n in words) > _PRODUCT_REGISTERS * threads:
            held = tiling.dims(axis for axes, _ in words for axis in axes)
            if not (loose := [a for a in held if tiling.sizes[a] > _SHALLOWEST]):
                return
            # A shorter step of the loop costs least.
            tiling.sizes[max(loose, key=lambda a: (a in depths, tiling.sizes[a]))] //= 2

    def _fit_shared_memory(self) -> None:
        """The rules size the tiles and stages for one product, but all must fit together."""
        tiling, options = self.tiling, self.tiling.options
        operands = {x for pair in self._operands() for x in pair}
        staged = [x for x in operands if tiling.products.keys().isdisjoint(walk([x]))]
        depths = [axis for product in tiling.products.values() for axis in product.depth]
        while (
            sum(tiling.lanes(x.axes) * x.dtype.size for x in staged) * options["num_stages"]
            > self._domain.facts.device.shared_bytes
        ):
            deepest = max(depths, key=tiling.sizes.__getitem__)
            if options["num_stages"] <= 2 and tiling.sizes[deepest] > _SHALLOWEST:
                tiling.sizes[deepest] //= 2
            elif options["num_stages"] > 1:
                options["num_stages"] -= 1
            else:
                return

    def _product(self, node: Reduce) -> Product | None:
        domain, tiled = self._domain, self.tiling.sizes
        if not (groups := product_axes(node)):
            return None
        steps = self._costs.least_steps(node.operands[0])

        def rank(axis: Axis) -> tuple[object, ...]:
            is_stored_along = self._stored.get(axis) == 1 and domain.extent(axis) > 1
            return (
                axis not in tiled,
                domain.extent(axis) < 4,
                not is_stored_along,
                steps.get(axis, math.inf),
            )

        def ranked(axes: Collection[Axis]) -> list[Axis]:
            usable = (
                a
                for a in domain.ordered(axes)[::-1]
                if a in domain.ranges and a not in self._untiled
            )
            return sorted((a for a in usable if domain.extent(a) > 1), key=rank)

        one, other, inner = ranked(groups[0]), ranked(groups[1]), ranked(node.binds)
        if not (one and other and inner):
            return None
        if one[0] in tiled and other[0] in tiled:
            is_swapped = list(tiled).index(one[0]) > list(tiled).index(other[0])
        else:
            is_swapped = rank(one[0])[1:3] < rank(other[0])[1:3]
        rows, columns = (other, one) if is_swapped else (one, other)
        if domain.volume(columns) < _FEWEST_COLUMNS and not tiled:
            rows, columns = columns, rows
        inner.sort(key=lambda axis: domain.extent(axis) < 16)
        product = Product(
            *(
                self._side(a, _ENOUGH[n])
                for n, a in zip(_ENOUGH, (rows, columns, inner), strict=True)
            )
        )
        least = _FEWEST_ROWS, _FEWEST_COLUMNS, _LEAST_DEPTH
        if any(domain.volume(side) < n for side, n in zip(product, least, strict=True)):
            return None
        found = sides(node.operands[0], node.guard, product.rows, product.columns)
        if not (found and narrowed(*found) and all(x.axes >= {*product.depth[-1:]} for x in found)):
            return None
        return product

    def _side(self, axes: Sequence[Axis], enough: int) -> tuple[Axis, ...]:
        """The best axis last, as the one along which lanes are neighbours."""
        if known := self.tiling.dims(axes):
            return known
        side = [axes[0]]
        for axis in axes[1:]:
            if self._domain.volume(side) < enough and all(
                map(self._domain.is_rectangular, [*side, axis])
            ):
                side.insert(0, axis)
        return tuple(side)

    def _agrees(self, node: Reduce, product: Product) -> bool:
        """Whether each product's tiles would have no axes but those of its three sides."""
        products = {**self.tiling.products, node: product}
        tiled = {a for each in products.values() for side in each for a in side} | {*self._pinned}
        return all(
            tiled & x.axes.union(x.binds) == {axis for side in each for axis in side}
            for x, each in products.items()
        )

    def _add(self, node: Reduce, product: Product) -> None:
        tiling, (rows, columns, depth) = self.tiling, product
        lengths = self._lengths(node, product)
        for side, length in zip(product, lengths, strict=True):
            for axis in reversed(side):
                size = min(length, self._covering(axis, is_last=axis is side[-1]))
                if size >= self._domain.extent(axis) and side[1:] and axis is side[-1]:
                    # Lanes of padding would lie between the rows, where no loop can skip them.
                    size = self._snug(axis) or size
                size = tiling.sizes.setdefault(axis, max(size, 1))
                length = max(length // size, 1)
        order = self._nested(product) if tiling.products else [*rows, *depth, *columns]
        tiling.sizes = {axis: tiling.sizes[axis] for axis in order}
        tiling.products[node] = product

    def _nested(self, product: Product) -> list[Axis]:
        """The order of all axes, with a further product's new ones before its columns."""
        placed = {a for each in self.tiling.products.values() for side in each for a in side}
        result = [axis for axis in self.tiling.sizes if axis in placed]
        for axis in (a for side in product for a in side if a not in placed):
            following = [result.index(a) for a in product.columns if a in result]
            result.insert(
                min(following) if following and axis not in product.columns else len(result), axis
            )
        return result

    def _snug(self, axis: Axis) -> int | None:
        """The size of a tile that holds all of a short axis, with little to spare."""
        domain = self._domain
        if domain.facts.is_gpu:
            return None
        sizes = *range(2, 16, 2), *range(16, _LONGEST_WHOLE + 1, 4)
        return domain.exact_length(axis) or next(
            (n for n in sizes if domain.is_at_most(axis, n)), None
        )

    def _covering(self, axis: Axis, *, is_last: bool) -> int:
        size = next_power_of_2(self._domain.extent(axis))
        exact = self._domain.exact_length(axis)
        if self._domain.facts.is_gpu:
            return max(size, 16) if is_last else size
        return exact if exact and exact < 16 else max(size, 16 if is_last else 1)

    def _lengths(self, node: Reduce, product: Product) -> Sequence[int]:
        domain, (rows, columns, depth) = self._domain, product
        if self.tiling.products:
            return [_LONGEST_WHOLE // 2, _LONGEST_WHOLE // 2, _LONGEST_WHOLE]
        found = sides(node.operands[0], node.guard, rows, columns)
        pair = found and narrowed(*found)
        assert pair
        sizes = {
            n: next_power_of_2(domain.volume(s)) for n, s in zip(_ENOUGH, product, strict=True)
        }
        down, across, inner = (problem.BlockAxis(name, size, size) for name, size in sizes.items())  # type: ignore[arg-type]
        batch = next_power_of_2(domain.volume(node.axes - {*rows, *columns}))
        is_turned = self._costs.least_steps(pair[1]).get(depth[-1]) == 1
        nested = [
            x
            for x in walk(pair)
            if isinstance(x, Reduce) and {*depth} <= x.axes and product_axes(x)
        ]
        is_streamed = bool(nested) and sizes["columns"] <= _LONGEST_WHOLE
        width = (
            sizes["columns"] + next_power_of_2(domain.volume(nested[0].binds)) if is_streamed else 1
        )
        task = problem.Problem(
            "transposed" if is_turned else "default",
            (down,) if is_streamed else (down, across),
            (inner,),
            batch,
            width,
            False,
            pair[0].dtype.size,
        )
        rules = GpuRules if domain.facts.is_gpu else CpuRules
        choice = _settled(rules(domain.facts.device, task).template())
        self.tiling.options = {name: n for name, n in choice.items() if name not in sizes}
        return [choice.get(name, _LONGEST_WHOLE) for name in sizes]


def _settled(choice: Mapping[str, object]) -> dict[str, int]:
    """The rules' formulas use the choices before them."""
    values: dict[str, int] = {}
    for name, term in choice.items():
        values[name] = int(evaluate(term, values, {}))
    return values
