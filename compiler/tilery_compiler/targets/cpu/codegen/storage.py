"""Decides which tiles exist in memory, and where.

Most tiles never do. They are *lazy*: each loop that needs one computes it a vector at a time, which
fuses chains of ops for free. A tile is *kept* in scratch if an op needs it whole, if it is costly
and would be computed more than once, or if it is loaded from memory that may change before its use.
A loaded tile that is needed whole but hardly reused is *borrowed*: it is read where it lies, and
only partial rows are copied.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.rewrite import inputs, use_counts
from tilery_compiler.ir.types import F64, I64, Pointer, Type
from tilery_compiler.targets.cpu import ops as cpu
from tilery_compiler.targets.cpu.codegen.grid import invariants
from tilery_compiler.targets.cpu.codegen.neighbours import followers, interleaved, windows
from tilery_compiler.targets.cpu.extents import ExtentAnalysis
from tilery_compiler.targets.cpu.flows import Flows
from tilery_compiler.targets.cpu.layout import (
    Scratch,
    ScratchBuffer,
    row_shape,
    vector_axis,
    vector_width,
)
from tilery_compiler.targets.cpu.machine import Machine

#: Up to this many instructions a vector, computing again is about as quick as storing and loading.
_CHEAP = 6
#: Of a division that many lanes share the divisor of.
_RECIPROCAL_COST = 7
#: What rounding to a float narrower than f32 adds to a cast.
_ROUNDING_COST = 4
#: Lazy tiles are evaluated by recursion, so a longer chain is cut.
_LONGEST_CHAIN = 48
_MOST_STACKED = 64
#: So many lanes are loaded one by one, where they are used.
_FEW_LANES = 4
#: Their users read their operands, whose buffers live that long only if these stay lazy.
_ALWAYS_LAZY = (*cpu.HINTS, cpu.INTERIOR, cpu.UPCOMING)
_IN_STEP = (ops.LOAD, *cpu.IN_STEP)
_LANEWISE = (*_IN_STEP, ops.IOTA, ops.SLICE, ops.GATHER)


def is_lanewise(op: Operation) -> bool:
    """Whether any vector of the result can be computed by itself."""
    if op.kind in (ops.BROADCAST, ops.RESHAPE, ops.PERMUTE):
        origins, axis = axis_origins(op), vector_axis(op.result.shape)
        if origins is None or op.kind is not ops.PERMUTE or axis is None:
            return origins is not None
        return origins[axis] == vector_axis(op.args[0].shape)
    return op.kind.elementwise or op.kind in _LANEWISE


@dataclass
class Reads:
    """What computing some values a vector at a time would touch."""

    #: Kept tiles that are read at the very lanes that are being computed.
    in_step: set[Value] = field(default_factory=set)
    #: Other kept tiles, and scalars.
    elsewhere: set[Value] = field(default_factory=set)
    pointers: set[Value] = field(default_factory=set)
    #: For each vector: of all the ops, and of the costliest one.
    cost: int = 0
    costliest: int = 0
    #: Whether one of the ops gives f64, whose vectors take two registers.
    has_doubles: bool = False
    #: Whether one of the ops divides integers.
    divides: bool = False
    #: Whether an access has an interior, and whether a load has no hint at all.
    is_clamped: bool = False
    gathers: bool = False
    #: The loads that run through memory, other than those just behind another.
    streams: set[Operation] = field(default_factory=set)
    #: Whether a row of floats is computed that all rows have in common.
    shares_a_row: bool = False


@dataclass
class _Demand:
    """Who evaluates a tile if it stays lazy."""

    users: set[Operation] = field(default_factory=set)
    #: Whether a user does so more than once, under a broadcast or in a loop.
    repeated: bool = False
    #: The last position at which it happens.
    until: int = 0
    #: Whether each of its lanes serves a whole row of a user.
    by_rows: bool = False

    @property
    def is_by_products(self) -> bool:
        return bool(self.users) and all(user.kind is cpu.PRODUCT for user in self.users)


class Storage:
    def __init__(self, function: Function, machine: Machine) -> None:
        self.memory = MemoryAnalysis(function)
        self.cuts = ExtentAnalysis(function)
        self.flows, self.invariants = Flows(function), invariants(function)
        #: The loads whose lines are in the cache anyway, and so need no prefetching.
        self.cached = followers(function.body)
        if any(op.kind is ops.PROGRAM_ID for op in function.body.walk()):
            loads = (op for op in function.body.walk() if op.kind is ops.LOAD)
            self.cached |= {op for op in loads if op["pointers"] in self.invariants}
        self.windows = windows(function.body) if machine.has_mask_registers else {}
        self.interleaved = interleaved(function.body)
        # The host reads what is printed from scratch.
        prints = any(op.kind is ops.PRINT for op in function.body.walk())
        self.scratch = Scratch(machine.lanes, 0 if prints else _MOST_STACKED)
        self._machine = machine
        self.buffers: dict[Value, ScratchBuffer] = {}
        self._kept: set[Value] = set()
        self._uses = use_counts(function)
        self._start: dict[Operation, int] = {}
        self._end: dict[Operation, int] = {}
        self._loops: dict[Operation | Value, tuple[Operation, ...]] = {}
        self._clock = 0
        self._number(function.body, ())
        self._writers = [op for op in self._start if op.kind.effect > Effect.READ]
        self._demands: defaultdict[Value, _Demand] = defaultdict(_Demand)
        self._choose_kept()
        self._assign_buffers()
        most = merged.attrs["most"] if (merged := cpu.merged_op(function)) else 1
        #: How many programs may run as one, and still keep their tiles in the cache.
        self.merges: int = min(most, max(most * machine.tuning.l2_bytes // self.scratch.size, 1))

    def is_lazy(self, value: Value) -> bool:
        return bool(value.shape) and value not in self._kept

    def is_used(self, value: Value) -> bool:
        return self._uses[value] > 0

    def is_written_in_a_loop(self, pointers: Value) -> bool:
        """Whether they stand in a `for`, and the kernel may write what they point to."""
        is_looped = any(loop.kind is ops.FOR for loop in self._loops[pointers])
        return is_looped and any(self.memory.disturbs(op, pointers) for op in self._writers)

    def is_looked_up(self, value: Value) -> bool:
        """Whether it is made from something that was loaded."""
        sources = reachable([value], lambda each: each.op.args if each.op else ())
        return any(made_by(each, ops.LOAD) for each in sources)

    def is_computed(self, tile: Value) -> bool:
        """Whether its lanes come from scalars and their own places alone."""
        found = self.reads([tile])
        return not (found.pointers or found.in_step or any(v.shape for v in found.elsewhere))

    def reads(self, values: Iterable[Value], *, defining: Value | None = None) -> Reads:
        """For `values`, of which `defining` is computed even though it is kept."""
        found, work = Reads(), [(value, True) for value in values]
        seen = set(work)
        while work:
            value, in_step = work.pop()
            if value.op is None or not (self.is_lazy(value) or value is defining):
                (found.in_step if in_step and value.shape else found.elsewhere).add(value)
                continue
            op = value.op
            if in_step:
                self._note_work(op, found)
            if op.kind is ops.LOAD:
                found.pointers.add(op.args[0])
            found.is_clamped |= op.kind is cpu.INTERIOR
            keeps_lanes = op.kind.elementwise or op.kind in _IN_STEP
            for place, arg in enumerate(op.args):
                at_edges = op.kind is cpu.INTERIOR and place == 0
                item = arg, in_step and keeps_lanes and arg.shape == value.shape and not at_edges
                if item not in seen:
                    seen.add(item)
                    work.append(item)
        return found

    def _note_work(self, op: Operation, found: Reads) -> None:
        found.cost += (cost := self._own_cost(op))
        found.costliest = max(found.costliest, cost)
        found.has_doubles |= op.result.element is F64
        found.divides |= op.kind in (ops.QUOT, ops.REM)
        if op.kind is ops.LOAD and not made_by(cpu.usual(op["pointers"]), *cpu.HINTS):
            found.gathers = True
        elif op.kind is ops.LOAD and op not in self.cached:
            found.streams.add(op)
        elif op.kind is ops.BROADCAST and self.is_lazy(row := op["x"]):
            is_row = vector_axis(row.shape) == vector_axis(op.result.shape)
            found.shares_a_row |= is_row and row.element.kind == "float"

    def _own_cost(self, op: Operation) -> int:
        if op.kind is ops.LOAD:
            hint = made_by(cpu.usual(op.args[0]), cpu.CONTIGUOUS, cpu.STRIDED)
            if hint is None or hint.attrs.get("is_guess"):
                if op.result.type.count <= _FEW_LANES and constant(op["mask"]) is True:
                    return op.kind.cost
                # However short, it has branches, which keep it from leaving a loop.
                return min(self._machine.tuning.gather_cost, op.result.type.count + _CHEAP)
            return op.kind.cost * abs(hint.attrs.get("step", 0)) * 2 or op.kind.cost
        if op.kind is ops.DIV and made_by(op.args[1], ops.BROADCAST):
            return _RECIPROCAL_COST
        return op.kind.cost

    def _number(self, block: Block, loops: tuple[Operation, ...]) -> None:
        self._loops.update(dict.fromkeys(block.params, loops))
        for op in block.ops:
            self._clock = self._start[op] = self._clock + 1
            self._loops.update(dict.fromkeys((op, *op.results), loops))
            for region in op.regions:
                self._number(region, (*loops, op) if op.kind in ops.LOOPS else loops)
            self._clock = self._end[op] = self._clock + bool(op.regions)

    # Which tiles are kept

    def _choose_kept(self) -> None:
        costs = self._estimate_costs()
        for op in reversed(self._start):
            demand = _Demand({op}, False, self._start[op])
            if op.results and self.is_lazy(op.results[0]):
                wanted = self._demands[op.result]
                again = (len(wanted.users) > 1 or wanted.repeated) and not _widens_index(op)
                is_costly = again and costs[op.result] > _CHEAP
                if is_costly or _branches_in_rows(op, wanted) or self._may_go_stale(op, wanted):
                    self._kept.add(op.result)
                else:
                    stretches = op.kind is ops.BROADCAST and bool(wanted.users)
                    demand = replace(wanted, repeated=wanted.repeated or stretches)
            for place, arg in enumerate(op.args):
                # The operand of a hint is needed only where the hint fails.
                rarely = op.kind in (*cpu.HINTS, cpu.INTERIOR) and place == 0
                asked = _Demand(until=demand.until) if rarely else demand
                if op.kind in cpu.HINTS and arg.shape != op.result.shape:
                    asked = replace(asked, by_rows=bool(asked.users))
                self._ask(arg, asked, self._loops[op])

    def _estimate_costs(self) -> dict[Value, int]:
        """Also keeps what must be kept whatever it costs, and asks for what regions hand on."""
        costs: dict[Value, int] = {}
        chains: dict[Value, int] = {}
        for op in self._start:
            self._kept.update(value for value in _needed_whole(op, self._machine) if value.shape)
            for region in op.regions:
                inside = (*self._loops[op], op) if op.kind in ops.LOOPS else self._loops[op]
                for value in inputs(op) if op.kind in (ops.REDUCE, ops.SCAN) else region.results:
                    self._ask(value, _Demand({op}, False, self._end[op]), inside)
            if op.results and op.results[0].shape and is_lanewise(op):
                lazy = [arg for arg in set(op.args) if self.is_lazy(arg)]
                chains[op.result] = 1 + max((chains[arg] for arg in lazy), default=0)
                if chains[op.result] > _LONGEST_CHAIN and op.kind not in _ALWAYS_LAZY:
                    self._kept.add(op.result)
                # An operand that is costly, and shared or outside the loop, will be kept itself.
                own = (a for a in lazy if self._uses[a] == 1 and self._loops[a] == self._loops[op])
                counted = {*own, *(a for a in lazy if costs[a] <= _CHEAP)}
                below = 0 if op.kind in _ALWAYS_LAZY else sum(costs[arg] for arg in counted)
                if op.kind is ops.CAST and op.result.dtype.is_narrow_float:
                    below += _ROUNDING_COST
                costs[op.result] = self._own_cost(op) + (0 if op.kind is ops.BROADCAST else below)
        return costs

    def _ask(self, value: Value, demand: _Demand, loops: tuple[Operation, ...]) -> None:
        total, entered = self._demands[value], loops[len(self._loops[value]) :]
        if len(total.users) < 2:
            total.users |= demand.users
        total.repeated |= demand.repeated or bool(entered and demand.users)
        total.by_rows |= demand.by_rows
        total.until = max(total.until, demand.until, self._end[entered[0]] if entered else 0)

    def _may_go_stale(self, op: Operation, wanted: _Demand) -> bool:
        if op.kind is not ops.LOAD:
            return False
        first, last = (
            bisect_right(self._writers, position, key=self._start.__getitem__)
            for position in (self._start[op], wanted.until)
        )
        between = self._writers[first:last]
        return any(self.memory.disturbs(writer, op.args[0]) for writer in between)

    # Where they are kept

    def _assign_buffers(self) -> None:
        expiring: defaultdict[int, list[ScratchBuffer]] = defaultdict(list)
        now, wanting_copies = 0, {arg for op in self._start for arg in self._wants_copies(op)}
        for op, start in self._start.items():
            for position in range(now, start):
                for buffer in expiring.pop(position, ()):
                    self.scratch.give_back(buffer)
            now = start
            for result in op.results:
                if result in self._kept and result not in self.buffers:
                    padded = op.kind is not ops.RESHAPE or is_lanewise(op)
                    buffer = self.buffers[result] = self.scratch.take(result.type, padded=padded)
                    expired = expiring[max(self._end[op], self._demands[result].until)]
                    expired.append(buffer)
                    if result not in wanting_copies and self._can_borrow(op):
                        rows = Type(Pointer(result.dtype), row_shape(result.shape))
                        expired.append(self.scratch.take(rows))
                        self.buffers[result] = replace(buffer, table=expired[-1])
            if op.kind in ops.LOOPS:
                for _, param, following, result in ops.carried(op):
                    if param.shape:
                        self.buffers[param] = self.buffers[result]
                        if self._can_overwrite(param, following, op.regions[0]):
                            self.buffers[following] = self.buffers[param]

    def _wants_copies(self, op: Operation) -> list[Value]:
        """The operands that `op` cannot take from borrowed rows, or not as quickly."""
        if op.kind is cpu.PRODUCT and cpu.is_packed(op):
            return op.args[2:]
        if op.kind is cpu.PRODUCT:
            # Rows in memory may crowd into a few sets of the cache, which hurts if they are reread.
            (rows, columns), (down, across) = op.result.shape[-2:], self._machine.dot_block
            rereads = [columns > 2 * across * self._machine.lanes, rows > down]
            return [*compress(op.args, rereads), *op.args[2:]]
        if op.kind is ops.PERMUTE and not is_lanewise(op):
            return []
        if op.kind.elementwise and self._demands[op.result].is_by_products:
            return []
        return [*op.args, *(result for region in op.regions for result in region.results)]

    def _can_borrow(self, op: Operation) -> bool:
        if op.kind is not ops.LOAD or not made_by(op.args[0], cpu.CONTIGUOUS):
            return False
        shape, interval = op.result.shape, made_by(op["mask"], cpu.INTERVAL)
        # A vector must not reach past the end of a borrowed row.
        is_even = shape[-1] > 1 and shape[-1] % vector_width(shape, self._machine.lanes) == 0
        is_whole = constant(interval["within"] if interval else op["mask"]) is True
        is_plain = is_whole and not op.attrs.get("volatile")
        return is_even and is_plain and not self._may_go_stale(op, self._demands[op.result])

    def _can_overwrite(self, param: Value, following: Value, body: Block) -> bool:
        """Whether the next value of a carried tile can be made in the place of the present one."""
        op = following.op
        if op is None or op not in body.ops or following in self.buffers:
            return False
        if self._demands[param].until > self._start[op]:
            return False
        if op.kind in ops.LOOPS:
            return any(first is param and r is following for first, _, _, r in ops.carried(op))
        if op.kind is cpu.PRODUCT:
            reads = self.reads(op.args[:2])
            return param not in reads.in_step | reads.elsewhere
        return (
            is_lanewise(op) and param not in self.reads([following], defining=following).elsewhere
        )


def _branches_in_rows(op: Operation, wanted: _Demand) -> bool:
    """A masked load of one lane is a branch, which would stay inside the loop along its row."""
    is_masked = op.kind is ops.LOAD and constant(op["mask"]) is None
    return is_masked and wanted.by_rows and op.result.type.count > _FEW_LANES


def _widens_index(op: Operation) -> bool:
    """If so, its operand is the one to keep: comparisons and gathers take that as it is."""
    return op.kind is ops.CAST and op.result.element is I64 and op.args[0].dtype.is_integer


def _reads_once(product: Operation, machine: Machine) -> bool:
    """Whether one block takes all its rows, and so may compute the right operand as it goes."""
    *_, rows, columns = product.result.shape
    return rows <= machine.dot_block[0] and columns > 1 and not cpu.is_packed(product)


def _sources(tile: Value) -> Iterator[Value]:
    """The tiles from which elementwise ops and broadcasts make it."""
    found = [tile]
    for value in found:
        if value.op and (value.op.kind.elementwise or value.op.kind is ops.BROADCAST):
            found += (arg for arg in dict.fromkeys(value.op.args) if arg not in found)
        else:
            yield value


def _needed_whole(op: Operation, machine: Machine) -> Iterator[Value]:
    if not is_lanewise(op) or op.attrs.get("volatile"):
        yield from op.results
    for region in op.regions:
        yield from region.params
        if op.kind in ops.LOOPS:
            yield from region.results
    if op.kind is cpu.PRODUCT:
        yield op["a"]
        yield from _sources(op["b"]) if _reads_once(op, machine) else [op["b"]]
        if constant(op["accumulator"]) is None:
            yield op["accumulator"]
    elif op.kind in (ops.SLICE, ops.GATHER) or (op.kind is ops.PERMUTE and not is_lanewise(op)):
        yield op.args[0]
    elif op.kind is ops.PRINT:
        yield from op.args
