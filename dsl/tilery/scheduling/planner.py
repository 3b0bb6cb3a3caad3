"""Makes the stages of a graph for one call, and their kernels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from tilery.declared.graph import (
    ZERO,
    Array,
    Axis,
    Graph,
    Loop,
    Read,
    Reduce,
    Scalar,
    Store,
    nodes_in,
    replaced,
    walk,
)
from tilery.scheduling.choosing.bands import Bander
from tilery.scheduling.choosing.moments import one_pass_moments
from tilery.scheduling.choosing.prefetching import upcoming_rows
from tilery.scheduling.choosing.scans import without_stray_scans
from tilery.scheduling.choosing.scratch import Keeper
from tilery.scheduling.choosing.splitting import Splitter
from tilery.scheduling.choosing.tables import Tables
from tilery.scheduling.choosing.threads import GpuTiler
from tilery.scheduling.choosing.tiles import Tiler
from tilery.scheduling.choosing.windows import channels_last
from tilery.scheduling.costs import Costs
from tilery.scheduling.domain import Domain
from tilery.scheduling.emitting.kernel import write_kernel
from tilery.scheduling.facts import Facts
from tilery.scheduling.hazards import are_apart, is_read_too_late
from tilery.scheduling.memory import Memory
from tilery.scheduling.names import Names
from tilery.scheduling.rewriting.layout import LayoutChooser
from tilery.scheduling.rewriting.offsets import FlatOffsets
from tilery.scheduling.rewriting.simplify import GraphSimplifier
from tilery.scheduling.rewriting.specializing import arrays_of, specialized
from tilery.scheduling.rewriting.stores import StoreLowering
from tilery.scheduling.rewriting.strips import Strips
from tilery.scheduling.schedule import Schedule
from tilery.scheduling.stage import (
    Stage,
    Write,
    common_ranges,
    exposed,
    owned_axes,
    scan_alike,
    stores_of,
)
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir.types import BOOL

#: More stores than this in one kernel only take longer to compile.
_MOST_WRITES = 24


def _outer_loop(write: Write) -> Axis | None:
    return write.store.loops[0].index if write.store.loops else None


def _fills_first(writes: Sequence[Write]) -> list[Write]:
    """Then no clearing stands between scatters that could share a launch."""
    firsts = {write.array: write for write in reversed(writes)}
    added = {write.array for write in writes if write.store.adds}

    def is_fill(write: Write) -> bool:
        is_plain = not (write.store.adds or any(x.is_loaded for x in nodes_in(write.store)))
        return is_plain and write.array in added and firsts[write.array] is write

    return sorted(writes, key=lambda write: not is_fill(write))


class StagePlanner:
    def __init__(self, graph: Graph, facts: Facts) -> None:
        self._facts, self._domain = facts, (domain := Domain(facts))
        arrays = arrays_of(graph)
        parts = [*graph.outputs.values(), graph.assertions, *((x.stores, x.shape) for x in arrays)]
        scalars = (node.name for node in walk(parts) if isinstance(node, Scalar))
        self._names = Names([*(array.name for array in arrays), *scalars])
        self._memory = memory = Memory(domain, self._names, graph.name)
        self._costs = costs = Costs(domain, memory)
        largest = max((costs.elements(x) for x in arrays if x.role != "local"), default=0)
        self._graph = specialized(graph, domain, largest)
        self._keeper = Keeper(domain, memory, costs, largest)
        self._splitter, self._tables = Splitter(self._keeper, costs), Tables(self._keeper, costs)
        self._writer = StoreLowering(domain, memory, costs, self._keeper.room, self._plan)
        self._layouts, self._simplify = (
            LayoutChooser(domain, memory, costs),
            GraphSimplifier(domain),
        )
        self._strips = Strips(costs)
        self._stages: list[Stage] = []

    def schedule(self) -> Schedule:
        graph, domain, writes = self._graph, self._domain, list[Write]()
        filled = set[str]()
        for holds, message, span in graph.assertions:
            store = self._writer.without_locals(Store.plain((), holds, (), span))
            self._plan([Write(Array("", BOOL, (), "local"), store, message=message)])
        for array, stores in graph.outputs.items():
            # What is stored is told from the array as it was, which is what the kernel reads.
            target = Array(array.name, array.dtype, array.shape, "out")
            whole = self._writer.whole(target, stores, array.name in self._facts.zeros)
            writes += self._writer.writes(target, whole or stores, is_fresh=bool(whole))
            filled |= {array.name} if array.role == "out" and not whole else set()
        self._plan(_fills_first(writes))
        self._add_snapshots()
        flat = FlatOffsets(self._costs, self._memory)
        stages = [
            flat(x) if isinstance(x, Stage) else x._replace(stages=[*map(flat, x.stages)])
            for x in Bander(self._costs, self._memory)(self._stages)
        ]
        names = [f"{graph.name}_{n + 1}" for n in range(len(stages))]
        names = [graph.name] if len(stages) == 1 else names
        launches = tuple(
            write_kernel(name, stage, domain, self._memory, self._names)
            for name, stage in zip(names, stages, strict=True)
        )
        sizes = (each for stage in self._stages for each in stage.tiling.sizes.items())
        tiles = {
            axis.name: size for axis, size in reversed([*sizes]) if axis.name in graph.axis_names
        }
        return Schedule(launches, frozenset(filled), tuple(self._facts.require), tiles)

    def _plan(self, writes: Sequence[Write]) -> None:
        """Adds the stages of some writes, after those of the scratch that they need."""
        pending, unready = list[Write](), {write.array for write in writes}
        stores = tuple(self._simplify(write.store) for write in writes)
        if moments := one_pass_moments(stores, self._keeper, self._costs, unready):
            stores = tuple(map(self._simplify, replaced(stores, moments)))
        for write, store in zip(writes, stores, strict=True):
            whole = write._replace(store=store)
            for part in self._strips(whole._replace(origin=whole)):
                own = store if part.store == store else self._simplify(part.store)
                own = self._tables(write.array, own, unready)
                self._plan_kept()
                pending += self._layouts(part._replace(store=own))
        while pending:
            group, rest = self._first_group(pending)
            tiler = GpuTiler if self._facts.is_gpu else Tiler
            tiling, sharing = tiler(group, self._costs).choose()
            stage, pieces = Stage(group, tiling), sharing.pieces
            kept = (
                without_stray_scans(stage, self._keeper)
                or channels_last(stage, self._keeper, self._costs)
                or self._keeper.repeated(stage, sharing.work, rest)
                or self._splitter.reductions(stage, pieces)
            )
            if kept:
                # An operand is packed to suit this stage, and may lie badly for the next.
                shared = {node: read for node, read in kept.items() if not isinstance(node, Read)}
                pending = [
                    x._replace(store=replaced(x.store, kept if x in group else shared))
                    for x in pending
                ]
            elif split := self._splitter.scans(stage, pieces):
                pending = [*split, *rest]
            else:
                tiling.upcoming = upcoming_rows(stage, self._costs, self._memory)
                self._stages.append(stage)
                self._keeper.unwritten -= {x.array for x in group} - {x.array for x in rest}
                pending = rest
                continue
            self._plan_kept()
            pending = [write._replace(store=self._simplify(write.store)) for write in pending]

    def _plan_kept(self) -> None:
        earlier, self._keeper.writes = self._keeper.writes, []
        self._keeper.unwritten |= (arrays := {write.array for write in earlier})
        self._plan(earlier)
        self._keeper.unwritten -= arrays

    def _first_group(self, pending: Sequence[Write]) -> tuple[list[Write], list[Write]]:
        """The first write, with those that can join it without passing one that they follow."""
        group, rest = [pending[0]], list[Write]()
        for write in pending[1:]:
            is_free = all(self._is_independent(other, write) for other in rest)
            (group if is_free and self._can_join(group, write) else rest).append(write)
        for one, other in product(group, rest):
            if _outer_loop(one) and _outer_loop(other) is _outer_loop(one):
                self._require_any_order(one, other)
        return group, rest

    def _require_any_order(self, one: Write, other: Write) -> None:
        """Two stores of one loop that go to different launches cannot take turns."""
        both_add = one.store.adds and other.store.adds
        if not (are_apart(one, other, self._memory, self._domain) or both_add):
            message = f"two stores in this loop may reach the same elements of `{one.array.name}`"
            hint = "give both one index, or choose between their values with `where`"
            raise CompileError("unschedulable", message, other.store.span, help=hint)

    def _is_independent(self, earlier: Write, later: Write) -> bool:
        base = self._memory.base

        def reads(write: Write) -> set[Array]:
            return {base(node.array) for node in walk([write.store]) if isinstance(node, Read)}

        if earlier.origin is later.origin:
            return True
        is_used = base(earlier.array) in reads(later) or base(later.array) in reads(earlier)
        commute = all(x.store.adds and not x.store.loops for x in (earlier, later))
        return not is_used and (commute or are_apart(earlier, later, self._memory, self._domain))

    def _can_join(self, group: Sequence[Write], write: Write) -> bool:
        def follows_in_step(other: Write) -> bool:
            """In one loop, the same lane stores to the same element."""
            one, two = other.store, write.store
            if (other.array, one.indices, one.ranges) != (write.array, two.indices, two.ranges):
                return False
            is_loaded = any(index.is_loaded for index in one.indices)
            is_plain = one.adds != two.adds or not (one.adds or is_loaded)
            return is_plain and bool(one.loops) and one.loops[:1] == two.loops[:1]

        if not all(self._is_independent(x, write) or follows_in_step(x) for x in group):
            return False
        if any(map(follows_in_step, group)):
            return True
        if len(group) >= _MOST_WRITES or not scan_alike(stores_of(group), [write.store]):
            return False
        if any(x.store.adds for x in (*group, write)):
            return all(self._scatter_alike(other, write) for other in group)
        if any(x.store.ranges == write.store.ranges for x in group):
            return True
        shared = (x for x in exposed(stores_of(group)) if isinstance(x, Reduce | Loop))
        if {*shared}.isdisjoint(exposed([write.store])):
            return False
        axes = [each.axis for each in common_ranges([*group, write])]
        device = self._facts.device
        return self._domain.volume(axes) >= 8 * (device.multiprocessors or device.cores)

    def _scatter_alike(self, one: Write, other: Write) -> bool:
        """Whether the programs that own elements for one scatter do so for the other too."""

        def kind(write: Write) -> object:
            return write.store.ranges, write.is_shared, write.apart, owned_axes(write)

        def owning(write: Write) -> object:
            indices, owned = write.store.indices, owned_axes(write)
            return write.array, [x if x.axes and x.axes <= owned else None for x in indices]

        if not all(x.store.adds and not x.store.loops for x in (one, other)):
            return False
        # Threads of one program would add in any order.
        if kind(one) != kind(other) or (self._facts.is_gpu and not one.is_shared):
            return False
        base = self._memory.base
        return base(one.array) is not base(other.array) or owning(one) == owning(other)

    def _add_snapshots(self) -> None:
        """Every read sees an `inout` array as it was, so some need a copy."""
        memory, stages = self._memory, self._stages
        late = [
            x
            for x in self._graph.outputs
            if x.role == "inout" and is_read_too_late(x, stages, memory)
        ]
        self._stages = []
        for array in late:
            ranges = tuple(self._domain.new("at", ZERO, size) for size in array.shape)
            element = tuple(each.axis for each in ranges)
            source = Array(array.name, array.dtype, array.shape, "in")
            store = Store.plain(element, Read(source, element), ranges, self._graph.span)
            copy = memory.snapshots[array] = memory.scratch(
                f"{array.name}_before", array.dtype, array.shape
            )
            self._plan([Write(copy, store)])
        self._stages += stages
