"""The sinks that combine lanes: reductions and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import reduce
from typing import TypeAlias

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Operation
from tilery_compiler.ir.rewrite import inputs
from tilery_compiler.ir.types import I64, Type, long_axes
from tilery_compiler.llvm.convert import cast
from tilery_compiler.llvm.elementwise import elementwise
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.types import literal, register_type
from tilery_compiler.targets.cpu.codegen.context import CpuContext, count_steps
from tilery_compiler.targets.cpu.codegen.lanes import Lanes, Position
from tilery_compiler.targets.cpu.codegen.nest import Sink, loops_over
from tilery_compiler.targets.cpu.layout import ScratchBuffer, round_up, vector_axis, vector_width
from tilery_compiler.targets.cpu.ops import FUSED

_IDEMPOTENT = (ops.MIN, ops.MAX, ops.AND, ops.OR)
#: Fewer rows are folded one by one.
_FEWEST_FOLDED = 8

#: One lane or vector for each operand.
Group: TypeAlias = list[Reg]
#: Emits a region for scalar arguments, and gives its results.
RunRegion: TypeAlias = Callable[[Block, Sequence[Reg]], Group]


def combining_sink(ctx: CpuContext, op: Operation, run_region: RunRegion) -> Sink:
    along_rows = op.attrs["axis"] == vector_axis(op.args[0].shape)
    if not along_rows:
        return _AcrossRows(ctx, op, run_region)
    return (_ReduceRows if op.kind is ops.REDUCE else _ScanRows)(ctx, op, run_region)


def combines_vectors(op: Operation) -> bool:
    """Whether the region is straight-line arithmetic, which works on vectors as it stands."""
    return all(inner.kind.elementwise or inner.kind is ops.CONST for inner in op.regions[0].ops)


class _Combining(Sink):
    def __init__(self, ctx: CpuContext, op: Operation, run_region: RunRegion) -> None:
        self.ctx, self.e, self.op, self._run_region = ctx, ctx.e, op, run_region
        self.shape, self.counts, self.roots = op.args[0].shape, ctx.counts(op), [op]
        self.reads = ctx.storage.reads(inputs(op))
        self.reads.cost += sum(inner.kind.cost for inner in op.regions[0].walk())
        self.yields = [ctx.storage.buffers.get(result, result) for result in op.results]
        self._identity = self._find_identity()
        self.takes_rows_in_any_order = op.kind is ops.REDUCE and combines_vectors(op)

    def _find_identity(self) -> Reg | None:
        kind = ops.combining_op(self.op)
        if kind is None or kind.identity is None:
            return None
        dtype = self.op.args[0].dtype
        return literal(self.e, kind.identity(dtype), dtype)

    def operands(self, lanes: Lanes, place: Position) -> Group:
        return [lanes.whole(arg, place) for arg in self.op.args]

    def zeros(self, width: int) -> Group:
        return [self.e.const(0, register_type(arg.element), width) for arg in self.op.args]

    def split(self, group: Group, width: int) -> list[Group]:
        return [list(part) for part in zip(*(self.e.split(v, width) for v in group), strict=True)]

    def choose(self, condition: Reg, yes: Group, no: Group) -> Group:
        return [self.e.select(condition, *pair) for pair in zip(yes, no, strict=True)]

    def combine(self, earlier: Group, later: Group, needed: Reg | None = None) -> Group:
        """Lanes where `needed` is false hold anything, and give anything."""
        e, (region,), args = self.e, self.op.regions, [*earlier, *later]
        width = max(arg.lanes for arg in args)
        if not combines_vectors(self.op):
            # A loop in the region might not end on lanes that hold anything.
            return e.lane_by_lane(
                lambda lane: self._run_region(region, [e.lane(arg, lane) for arg in args]),
                self.zeros(width),
                needed,
            )
        known = self.ctx.scalars | dict(zip(region.params, args, strict=True))
        for op in region.ops:
            if op.kind is ops.CONST:
                known[op.result] = literal(e, op.attrs["value"], op.result.dtype)
            else:
                known[op.result] = elementwise(e, op, [known[arg] for arg in op.args])
        return [e.splat(known[result], width) for result in region.results]


class _AcrossRows(_Combining):
    """Along an outer axis, each row is combined with the running result in the buffer."""

    def __init__(self, ctx: CpuContext, op: Operation, run_region: RunRegion) -> None:
        super().__init__(ctx, op, run_region)
        self.joins_rows = self.takes_rows_in_any_order and (
            op.attrs["axis"] == long_axes(self.shape)[-2]
        )
        #: Rows that are taken side by side are added in registers, but still one by one: which
        #: lanes lie in an edge depends on how programs were merged, and their sums must not.
        self._jammed, self._waiting = 1, list[tuple[Group, Position]]()

    def joining(self, count: int) -> Sink:
        joining = copy(self)
        joining._jammed = count
        return joining

    def step(self, lanes: Lanes, place: Position) -> None:
        self._waiting = [*self._waiting, (self.operands(lanes, place), place)]
        if len(self._waiting) == self._jammed:
            rows, places = zip(*self._waiting, strict=True)
            self._waiting = []
            self._accumulate(lanes, rows, places[0])

    def _accumulate(self, lanes: Lanes, rows: Sequence[Group], place: Position) -> None:
        ctx, axis, index = self.ctx, self.op.attrs["axis"], place.index
        before, after, position = index[:axis], index[axis + 1 :], index[axis]
        if self.op.kind is ops.REDUCE:
            source = target = (*before, *after)
        else:
            source, target = (*before, self.e.max(position - 1, 0), *after), index
        buffers = [ctx.storage.buffers[result] for result in self.op.results]
        (row, *later), continues = rows, position.ne(0)
        earlier = [ctx.read(buffer, source, lanes.width, movable=False) for buffer in buffers]
        totals = self.choose(continues, self.combine(earlier, row, continues & lanes.live), row)
        for buffer, total in zip(buffers, reduce(self.combine, later, totals), strict=True):
            ctx.write(buffer, target, total)


class _ReduceRows(_Combining):
    """Keeps a vector of partial results for each width of step, and folds them at the row's end.

    The last member of a partial result says which of its lanes hold anything yet. Where the region
    has a known identity, they all do from the start.
    """

    def __init__(self, ctx: CpuContext, op: Operation, run_region: RunRegion) -> None:
        super().__init__(ctx, op, run_region)
        self.carries, self.takes_scalars = len(op.args), self._identity is not None
        #: Each row's last vector of partial results, if many rows are folded together.
        self._unfolded: ScratchBuffer | None = None
        shape, lanes = op.results[0].shape, ctx.machine.lanes
        if self._identity is not None and vector_width(shape, lanes) >= _FEWEST_FOLDED:
            rows, down = [*shape], long_axes(shape)[-1]
            rows[down] = round_up(rows[down], vector_width(shape, lanes))
            tile = Type(op.result.element, (*rows, vector_width(self.shape, lanes)))
            self._unfolded = ctx.storage.scratch.fresh(tile)

    def begin_row(self, width: int, stride: int) -> None:
        self._stride, self._took_scalars = stride, False
        self._partials = {
            lanes: [StackVariable(self.e, part) for part in self._nothing(lanes)]
            for lanes in dict.fromkeys((width, stride, 0))
        }

    def _nothing(self, lanes: int) -> Group:
        if self._identity is None:
            return [*self.zeros(lanes), self.e.const(0, "i1", lanes)]
        return [self.e.splat(self._identity, lanes)]

    def _merge(self, first: Group, second: Group) -> Group:
        if self._identity is not None:
            return self.combine(first, second)
        (*x, has_x), (*y, has_y) = first, second
        both = self.combine(x, y, has_x & has_y)
        return [*self.choose(has_x, self.choose(has_y, both, x), y), has_x | has_y]

    def step(self, lanes: Lanes, place: Position) -> None:
        self._took_scalars |= not lanes.width
        if factors := self._factors(lanes, place):
            (total,) = self._partials[lanes.width]
            total.set(self.e.multiply_add(factors[0], factors[1], total.get()))
            return
        new = self.operands(lanes, place)
        if self._identity is None:
            new.append(self.e.splat(lanes.live, lanes.width))
        else:
            new = self.choose(lanes.live, new, [self._identity])
        partial = self._partials[lanes.width]
        merged = self._merge([variable.get() for variable in partial], new)
        for variable, value in zip(partial, merged, strict=True):
            variable.set(value)

    def _factors(self, lanes: Lanes, place: Position) -> Group:
        """If all of this step's terms are products that may be fused with the sum."""
        term, is_lazy = self.op.args[0], self.ctx.storage.is_lazy
        if not self.op.attrs.get(FUSED) or lanes.live.number != 1:
            return []
        select = made_by(term, ops.SELECT) if is_lazy(term) else None
        if select and lanes.get(select.args[0], place).number == 1:
            term = select.args[1]
        product = made_by(term, ops.MUL) if is_lazy(term) else None
        return [lanes.get(factor, place) for factor in product.args] if product else []

    def take_at_once(self, lanes: Lanes, place: Position, count: Reg) -> bool:
        e, kind, dtype = self.e, ops.combining_op(self.op), self.op.args[0].dtype
        if kind not in (ops.ADD, *_IDEMPOTENT) or dtype.is_narrow_float:
            return False
        if (lane := lanes.get(self.op.args[0], place)).lanes:
            return False
        if kind is ops.ADD:
            lane *= cast(count, I64, dtype)
        (partial,) = self._partials[lanes.width]
        (merged,) = self.combine([partial.get()], [lane])
        partial.set(e.with_lane(partial.get(), e.const(0, "i64"), e.lane(merged, 0)))
        return True

    def end_row(self, row: Position) -> None:
        e, width, axis = self.e, self._stride, self.op.attrs["axis"]
        total = [variable.get() for variable in self._partials[width]]
        index = row.index[:axis] + row.index[axis + 1 :]
        last = self._unfolded.type.shape[-1] if self._unfolded else 1
        while (width := width // 2) >= last:
            total = self._merge(*self.split(total, width))
            if width in self._partials:
                total = self._merge(total, [variable.get() for variable in self._partials[width]])
        if self._took_scalars:
            merged = self._merge(total, [variable.get() for variable in self._partials[0]])
            is_first = e.vector([lane == 0 for lane in range(last)], "i1")
            total = self.choose(is_first, merged, total)
        if self._unfolded:
            self.ctx.write(self._unfolded, (*index, e.const(0, "i64")), total[0])
            return
        for result, vector in zip(self.op.results, total, strict=False):
            if result.shape:
                self.ctx.write(self.ctx.storage.buffers[result], index, e.lane(vector, 0))
            else:
                self.ctx.scalars[result] = e.lane(vector, 0)

    def finish(self) -> None:
        """Each pair of shuffles halves two rows at once, until each row has one lane."""
        if (unfolded := self._unfolded) is None:
            return
        e, ctx, shape = self.e, self.ctx, self.op.result.shape
        down, width = long_axes(shape)[-1], unfolded.type.shape[-1]
        count, counts = vector_width(shape, ctx.machine.lanes), ctx.counts(self.op.result)
        counts[down] = count_steps(counts[down], count)
        with loops_over(e, counts) as block:
            first, zero = Position(block).moved(down, block[down] * count), e.const(0, "i64")
            rows = (first.moved(down, first.index[down] + n).index for n in range(count))
            vectors = [ctx.read(unfolded, (*row, zero), width, movable=False) for row in rows]
            while width := width // 2:
                pairs = (e.join(vectors[n : n + 2]) for n in range(0, len(vectors), 2))
                vectors = [self._halved(pair, width) for pair in pairs]
            ctx.write(ctx.storage.buffers[self.op.result], first.index, e.join(vectors))

    def _halved(self, rows: Reg, half: int) -> Reg:
        low = [lane for lane in range(rows.lanes) if not lane & half]
        one, other = ([self.e.shuffle(rows, [lane + n for lane in low])] for n in (0, half))
        return self.combine(one, other)[0]


class _ScanRows(_Combining):
    """Scans each vector in log(width) steps, then adds what came before it."""

    def __init__(self, ctx: CpuContext, op: Operation, run_region: RunRegion) -> None:
        super().__init__(ctx, op, run_region)
        limits = {ctx.storage.flows.limit(result) for result in op.results}
        self.limit = limits.pop() if len(limits) == 1 else None

    def begin_row(self, width: int, stride: int) -> None:
        self._width = width
        first = self.zeros(width) if self._identity is None else [self._identity]
        self._carried = [StackVariable(self.e, self.e.splat(part, width)) for part in first]

    def step(self, lanes: Lanes, place: Position) -> None:
        axis = self.op.attrs["axis"]
        for number, vector in enumerate(self.split(self.operands(lanes, place), self._width)):
            position = place.index[axis] + number * self._width
            self._scan(vector, place.moved(axis, position), lanes.live)

    def _scan(self, totals: Group, place: Position, live: Reg) -> None:
        e, width = self.e, self._width
        for distance in (1 << power for power in range(width.bit_length() - 1)):
            # The upper half of each group takes the lower half's total: few lanes move far.
            picks = [i & -2 * distance | distance - 1 for i in range(width)]
            shifted = [e.shuffle(v, picks) for v in totals]
            reaches = e.vector([i & distance != 0 for i in range(width)], "i1")
            totals = self.choose(reaches, self.combine(shifted, totals, reaches & live), totals)
        continues = place.index[self.op.attrs["axis"]].ne(0) | int(self._identity is not None)
        earlier = [variable.get() for variable in self._carried]

        def continued(group: Group, needed: Reg) -> Group:
            return self.choose(continues, self.combine(earlier, group, continues & needed), group)

        def last(vector: Reg) -> Reg:
            return e.shuffle(vector, [width - 1] * width) if vector.lanes else vector

        for result, total in zip(self.op.results, continued(totals, live), strict=True):
            self.ctx.write(self.ctx.storage.buffers[result], place.index, total)
        # Combining again keeps the slow shuffle out of the chain from vector to vector.
        carried = continued([*map(last, totals)], last(live))
        for variable, total in zip(self._carried, carried, strict=True):
            variable.set(total)
