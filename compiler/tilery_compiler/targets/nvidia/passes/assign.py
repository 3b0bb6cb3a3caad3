"""Gives every tile a layout, and converts where two disagree.

Tiles that meet lane by lane, or follow each other round a loop, form a *family* with one layout.
The choosiest ops pick first: dots, scans, then the largest and widest accesses. Each choice spreads
through broadcasts, reductions and rearrangements, wherever it can do so with no lane moving. Among
the largest accesses, the layout that most of them accept wins. Where two layouts meet, the tile
passes through shared memory, in a swizzle that is solved for that pair.

A tile made only from `iota` and broadcasts, as most addresses and masks are, is in no family. It is
computed again in each layout in which it is used.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite
from tilery_compiler.ir.types import Shape
from tilery_compiler.targets.nvidia.layout import TileLayout, axis_bits, blocked, log2, row_major
from tilery_compiler.targets.nvidia.ops import CONVERT, STRIDED, TMA_STORE
from tilery_compiler.targets.nvidia.passes.coalescing import TileAccess
from tilery_compiler.targets.nvidia.products import MatrixProduct
from tilery_compiler.targets.nvidia.swizzle import banded

_REARRANGING = (ops.RESHAPE, ops.PERMUTE)


def assign_layouts(function: Function, warps: int) -> None:
    b = Builder(*builder_position(function))
    rewrite(function, b, _Rewriter(b, _LayoutChoices(function, warps)).visit)


class _LayoutChoices:
    def __init__(self, function: Function, warps: int) -> None:
        self.warps, self._ops = warps, list(function.body.walk())
        self.accesses = {op: access for op in self._ops if (access := TileAccess.of(op))}
        #: The tiles that are computed again, each with the layouts in which it is wanted.
        self.wanted: dict[Value, dict[TileLayout, None]] = {}
        #: The layout in which an op works: that of its result, or for `reduce` of its operands.
        self.working: dict[Operation, TileLayout] = {}
        self._families: dict[Operation | Value, list[Operation | Value]] = {}
        self._homes: dict[Operation | Value, TileLayout] = {}
        self._rearranged: defaultdict[Operation | Value, list[Operation]] = defaultdict(list)
        for op in self._ops:
            self._relate(op)
        seeds = list(self._seeds())
        # A dot's choice must not be overtaken by what spreads from another.
        dots = [
            seed for seed in seeds if isinstance(seed[0], Operation) and seed[0].kind is ops.DOT
        ]
        for offers in (dots, *([seed] for seed in seeds)):
            self._spread(offers)
        self._spread(
            [
                (value, self.home(value) if layout.is_shared else layout)
                for op in self._ops
                for _, values, layouts in self.uses(op)
                for value, layout in zip(values[::-1], layouts[::-1], strict=False)
                if layout and value in self.wanted
            ]
        )

    def home(self, value: Value) -> TileLayout:
        """The layout in which a tile is made. If it is computed again, any will do."""
        if (op := value.op) is not None and op in self.working:
            layout = self.working[op]
            return layout.without_axis(op.attrs["axis"]) if op.kind is ops.REDUCE else layout
        return self._homes.get(value) or blocked(value.shape, self.warps)

    def uses(
        self, op: Operation
    ) -> Iterator[tuple[Block | None, list[Value], Sequence[TileLayout | None]]]:
        """An op's operands and its regions' results, with the layouts of the last of each."""
        if op.kind in ops.CONTROL_FLOW:
            homes = list(map(self.home, op.results))
            yield from ((region, region.results, homes) for region in op.regions)
            yield None, op.args, homes if op.kind in ops.LOOPS else []
        elif op in self.working:
            yield None, op.args, self.needs(op, self.working[op])
        elif op.kind is ops.PRINT:
            yield None, op.args, list(map(self.home, op.args))
        elif op.kind is TMA_STORE:
            tile, *coordinates = op.args
            shared = banded(tile.shape, op.attrs["axis"], tile.element.size)
            yield None, op.args, [shared, *[None] * len(coordinates)]

    def needs(self, op: Operation, layout: TileLayout) -> list[TileLayout | None]:
        """The layout of each operand of an op that works in `layout`. A scalar has none."""
        match op.kind:
            case ops.BROADCAST | ops.RESHAPE | ops.PERMUTE:
                return [layout.before(op) if op["x"].shape else None]
            case ops.GATHER:
                return [row_major(op["x"].shape), layout]
            case ops.DOT:
                homes = enumerate(map(self.home, op.args[:2]))
                return [
                    *(MatrixProduct(op).operand(side, layout, at) for side, at in homes),
                    layout,
                ]
        return [layout] * len(op.args)

    # Families

    def _relate(self, op: Operation) -> None:
        if op.kind in ops.CONTROL_FLOW:
            for sources, defined in ops.joins(op):
                self._join([*sources, *defined])
        elif op.kind in (ops.PRINT, TMA_STORE) or not any(v.shape for v in (*op.args, *op.results)):
            return
        elif self._is_recomputed(op):
            self.wanted[op.result] = {}
        elif op.kind is ops.REDUCE:
            self._join([op, *op.args])
            self._join(op.results)
        elif op.kind in _REARRANGING:
            self._join([op, op.result])
            self._rearranged[op.args[0]].append(op)
        else:
            alike = op.args[-1:] if op.kind in (ops.DOT, ops.GATHER) else op.args
            self._join([op, *alike, *op.results])

    def _is_recomputed(self, op: Operation) -> bool:
        if op.kind in (ops.IOTA, ops.BROADCAST, STRIDED):
            return True
        is_lanewise = op.kind.elementwise or (op.kind in _REARRANGING and op.result.shape)
        return bool(is_lanewise) and all(arg in self.wanted or not arg.shape for arg in op.args)

    def _join(self, members: Sequence[Operation | Value]) -> None:
        found = [
            self._families.setdefault(member, [member])
            for member in members
            if isinstance(member, Operation) or (member.shape and member not in self.wanted)
        ]
        largest = max(found, key=len, default=[])
        for family in found:
            if self._families[family[0]] is not largest:
                largest += family
                self._families.update(dict.fromkeys(family, largest))

    # Choosing

    def _seeds(self) -> Iterator[tuple[Operation | Value, TileLayout]]:
        dots = [op for op in self._ops if op.kind is ops.DOT]
        # Two dots are chained if one gives the other's left operand.
        chained = {
            each
            for first in dots
            for second in dots
            if self._families.get(second.args[0]) is self._families[first]
            for each in (first, second)
        }
        for op in dots:
            self.working[op] = MatrixProduct(op).accumulator(self.warps, whole_rows=op in chained)
            yield op, self.working[op]
        for op in self._ops:
            if op.kind is ops.SCAN:
                self.working[op] = _for_scan(op, self.warps, self._widest(op.args[0].shape))
                yield op, self.working[op]
        options = [
            (math.prod(a.shape), a.width, a.axis is not None, a) for a in self.accesses.values()
        ]
        others = [(math.prod(_shape(member)), 0, False, member) for member in self._families]
        offered = set()
        for *_, each in sorted([*options, *others], key=lambda option: option[:3], reverse=True):
            if isinstance(each, Operation | Value):
                yield each, blocked(_shape(each), self.warps)
            elif (first := self._families[each.op][0]) not in offered:
                offered.add(first)
                yield each.op, self._most_accepted(each)

    def _widest(self, shape: Shape) -> int:
        widths = (access.width for access in self.accesses.values() if access.shape == shape)
        return max(widths, default=math.prod(shape))

    def _most_accepted(self, access: TileAccess) -> TileLayout:
        """Of the best layouts of a family's accesses, the one that leaves fewest conversions."""
        members = [self.accesses[m] for m in self._families[access.op] if m in self.accesses]
        scattered = [each for each in members if each.axis is None]
        if 2 * len(scattered) > len(members):
            # Their neighbouring lanes are most likely near each other, as in `x[2 * i]`.
            return scattered[0].best(self.warps)
        offers = dict.fromkeys(each.best(self.warps) for each in (access, *members))
        return max(offers, key=lambda layout: sum(each.accepts(layout) for each in members))

    def _spread(self, offers: Sequence[tuple[Operation | Value, TileLayout]]) -> None:
        queue = deque(offers)
        while queue:
            member, layout = queue.popleft()
            if member in self._families and member not in self._homes:
                for each in self._families[member]:
                    self._homes[each] = layout
                    queue += self._consequences(each, layout)
            elif isinstance(member, Value) and layout not in self.wanted.get(member, [layout]):
                assert member.op is not None
                self.wanted[member][layout] = None
                queue += self._of_operands(member.op, layout)

    def _consequences(
        self, member: Operation | Value, layout: TileLayout
    ) -> list[tuple[Operation | Value, TileLayout]]:
        offers: list[tuple[Operation | Value, TileLayout]] = [
            (op, layout.after(op)) for op in self._rearranged.get(member, ())
        ]
        if isinstance(member, Value):
            return offers + _through_short_reduction(member, layout)
        if (access := self.accesses.get(member)) and not access.accepts(layout):
            layout = access.best_after(layout)
        layout = self.working.setdefault(member, layout)
        if member.kind is ops.REDUCE:
            offers.append((member.results[0], self.home(member.results[0])))
        if member.kind is ops.DOT:
            return [(member["accumulator"], layout)]
        return offers + self._of_operands(member, layout)

    def _of_operands(
        self, op: Operation, layout: TileLayout
    ) -> list[tuple[Operation | Value, TileLayout]]:
        pairs = zip(op.args, self.needs(op, layout), strict=True)
        return [(arg, needed) for arg, needed in pairs if needed and not needed.is_shared]


def _through_short_reduction(
    result: Value, layout: TileLayout
) -> list[tuple[Operation | Value, TileLayout]]:
    """A few lanes, such as the pair that `split` takes apart, are best in one thread."""
    op = result.op
    if op is None or op.kind is not ops.REDUCE or layout.has_copies:
        return []
    shape, axis = op.args[0].shape, op.attrs["axis"]
    origins = [None if each == axis else each - (each > axis) for each in range(len(shape))]
    threads = layout.following(shape, origins).threads
    return [(op, TileLayout.over_threads(shape, threads, layout.warps))] if shape[axis] <= 4 else []


def _shape(member: Operation | Value) -> Shape:
    if isinstance(member, Value):
        return member.shape
    return (member.args[0] if member.kind in (ops.REDUCE, ops.STORE) else member.results[0]).shape


def _for_scan(op: Operation, warps: int, run: int) -> TileLayout:
    """Along the axis come registers, then lanes, then warps; and warps only if they must.

    Along a row a thread has at most `run` neighbours, as its accesses want, and so several runs.
    """
    shape, axis = op.args[0].shape, op.attrs["axis"]
    along = axis_bits(shape, axis)
    faster = [bit for a in reversed(range(axis + 1, len(shape))) for bit in axis_bits(shape, a)]
    slower = [bit for a in reversed(range(axis)) for bit in axis_bits(shape, a)]
    count = len(blocked((), warps).threads)
    # Eight lanes along a row keep its accesses coalesced.
    taken = min(len(along), max(count - len(faster) - len(slower), 0 if faster else 3))
    first = min(len(along) - taken, len(along) if faster else log2(run))
    return TileLayout.over_threads(shape, [*faster, *along[first : first + taken], *slower], warps)


class _Rewriter:
    def __init__(self, b: Builder, choices: _LayoutChoices) -> None:
        self._b, self._choices = b, choices
        self._copies: dict[tuple[Value, TileLayout], Value] = {}

    def visit(self, op: Operation) -> list[Value] | None:
        choices, b = self._choices, self._b
        if op.results and op.results[0] in choices.wanted:
            for layout in choices.wanted[op.result]:
                args = map(self._in, op.args, choices.needs(op, layout))
                copy = self._copies[op.result, layout] = b.emit(
                    op.kind, *args, **op.attrs, layout=layout
                )
                copy.name = op.result.name
            return op.results
        for region, values, layouts in choices.uses(op):
            with b.inside(region or b.block):
                start = len(values) - len(layouts)
                values[start:] = map(self._in, values[start:], layouts)
        if op in choices.working and op.results and op.results[0].shape:
            op.attrs["layout"] = choices.home(op.results[0])
        if "width" in op.attrs:
            op.attrs["width"] = choices.accesses[op].width_in(choices.working[op])
        return None

    def _in(self, value: Value, layout: TileLayout | None) -> Value:
        """Converts where the tile is used. Hoisting and merging tidy up afterwards."""
        if layout is None or not value.shape:
            return value
        if (value, layout) in self._copies:
            return self._copies[value, layout]
        home = self._choices.home(value)
        source = self._copies.get((value, home), value)
        return source if home == layout else self._b.emit(CONVERT, source, layout=layout)
