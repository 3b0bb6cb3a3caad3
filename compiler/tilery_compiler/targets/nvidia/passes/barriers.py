"""Puts a barrier wherever one thread could otherwise overtake another's access.

That concerns shared memory, and global memory too: a program's accesses happen in program order,
though different threads make them. The analysis follows the accesses since the last barrier.
"""

from __future__ import annotations

from itertools import chain, product, starmap
from typing import NamedTuple, TypeAlias

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, rewrite, use_counts
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia.exchange import extent


class _SharedAccess(NamedTuple):
    addresses: range
    writes: bool


#: An op stands for its access to global memory.
_Pending: TypeAlias = _SharedAccess | Operation

_GLOBAL = (*ops.ACCESSES, gpu.COPY, gpu.TMA_STORE)


def place_barriers(function: Function, warps: int) -> None:
    layouts = gpu.Layouts(function, warps)
    hazards = _Hazards(function, layouts)
    hazards.follow(function.body, frozenset())
    b = Builder(*builder_position(function))
    asynchronous = list(filter(gpu.is_asynchronous, function.body.walk()))
    reached = [each for op in asynchronous for each in hazards.operands(op)]
    filled = [hazards.operands(op)[-1] for op in asynchronous if op.kind is gpu.TMA_COPY]

    def needs_fence(op: Operation) -> bool:
        """A barrier alone does not order a thread's accesses before those of such a unit."""
        reads = op.kind in (gpu.CONVERT, ops.DOT, ops.GATHER) and not gpu.is_asynchronous(op)
        pairs = chain(
            product(hazards.written(op), reached), product(hazards.operands(op) * reads, filled)
        )
        return any(starmap(_overlap, pairs))

    def visit(op: Operation) -> list[Value]:
        if op in hazards.waiting:
            b.op(ops.BARRIER, cluster=hazards.waiting[op])
            if op.kind is ops.BARRIER:
                return []
        results = b.append(op)
        if needs_fence(op):
            b.op(gpu.FENCE, space="shared::cta")
        return results

    rewrite(function, b, visit)


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


class _Hazards:
    def __init__(self, function: Function, layouts: gpu.Layouts) -> None:
        #: The ops that need a barrier before them, and whether it must span the cluster.
        self.waiting: dict[Operation, bool] = {}
        self._is_split = any(op.attrs.get("shares") for op in function.body.walk())
        self._layouts, self._memory = layouts, MemoryAnalysis(function)
        self._uses = use_counts(function)

    def follow(self, block: Block, pending: frozenset[_Pending]) -> frozenset[_Pending]:
        """Takes and gives the accesses that some thread may not have made yet."""
        for op in block.ops:
            if op.kind is ops.IF:
                then, otherwise = (self.follow(region, pending) for region in op.regions)
                pending = then | otherwise
            elif op.kind is gpu.ROLES:
                # Mbarriers order all that the producer does.
                pending = self.follow(op.regions[1], frozenset())
            elif op.kind in ops.LOOPS:
                while not (after := self._after_trip(op, pending)) <= pending:
                    pending |= after
            else:
                pending = self._step(op, pending)
        return pending

    def _after_trip(self, loop: Operation, pending: frozenset[_Pending]) -> frozenset[_Pending]:
        """Nothing orders the accesses of two programs to global memory."""
        after, is_over = self.follow(loop.regions[0], pending), loop.attrs.get("persistent")
        return frozenset(a for a in after if not (is_over and isinstance(a, Operation)))

    def written(self, op: Operation) -> list[range]:
        """The shared memory that threads have written when `op` ends."""
        if op.kind in (gpu.WAIT, gpu.DISCARD):
            return self.operands(op)
        owns = "shared" in op.attrs and op.kind is not gpu.STAGES
        return [extent(op, self._layouts)] if owns else []

    def operands(self, op: Operation) -> list[range]:
        tiles = (arg for arg in op.args if self._layouts[arg].is_shared)
        return [extent(gpu.owner(tile), self._layouts) for tile in tiles]

    def _step(self, op: Operation, pending: frozenset[_Pending]) -> frozenset[_Pending]:
        begun, left = self._accesses(op)
        met = [a for a in pending if any(self._conflict(a, later) for later in begun)]
        if met or op.kind is ops.BARRIER:
            is_global = op.kind is ops.BARRIER or any(
                isinstance(access, Operation) for access in met
            )
            self.waiting[op] = self.waiting.get(op) or (is_global and self._is_split)
        if op in self.waiting:
            pending = frozenset() if self.waiting[op] else self._after_barrier(pending)
        if "shared" in op.attrs and not (op.results and self._layouts[op.results[0]].is_shared):
            # An exchange has a barrier between its writes and its reads.
            scratch = _SharedAccess(extent(op, self._layouts), writes=False)
            return self._after_barrier(pending.union(left)) | {scratch}
        return pending.union(left)

    def _after_barrier(self, pending: frozenset[_Pending]) -> frozenset[_Pending]:
        """A block's barrier does not hold up the other blocks of a cluster."""
        return frozenset(a for a in pending if isinstance(a, Operation) and self._is_split)

    def _accesses(self, op: Operation) -> tuple[list[_Pending], list[_Pending]]:
        """Those that must follow earlier ones, and those that later ones must follow.

        A copy to a slot is among the first when it starts, and among the second at its wait. After
        the wait for TMA, every thread knows that all of its tile has arrived.
        """
        own: list[_Pending] = [op] if op.kind in _GLOBAL else []
        own += (_SharedAccess(each, writes=True) for each in self.written(op))
        operands = self.operands(op)
        if op.kind is gpu.WAIT:
            return [], own
        if op.kind is gpu.SLOT:
            return [], []
        filled = [operands.pop()] if op.kind in (gpu.COPY, gpu.TMA_COPY) else []
        own += (_SharedAccess(each, writes=False) for each in operands)
        return [*own, *(_SharedAccess(each, writes=True) for each in filled)], own

    def _conflict(self, first: _Pending, second: _Pending) -> bool:
        if isinstance(first, Operation) and isinstance(second, Operation):
            return self._must_follow(first, second)
        if isinstance(first, Operation) or isinstance(second, Operation):
            return False
        return (first.writes or second.writes) and _overlap(first.addresses, second.addresses)

    def _must_follow(self, first: Operation, second: Operation) -> bool:
        if gpu.TMA_STORE in (first.kind, second.kind):
            # Only the same store in another trip can reach its array, in either of its forms.
            is_repeated = first.attrs.get("is_repeated") or second.attrs.get("is_repeated")
            return bool(is_repeated) and {first.kind, second.kind} <= {gpu.TMA_STORE, ops.STORE}
        # One thread acquires or releases on behalf of them all.
        if first.attrs.get("order") in gpu.ACQUIRING:
            return True
        if second.attrs.get("order") in gpu.RELEASING:
            return True
        only_read = first.kind not in ops.WRITERS and second.kind not in ops.WRITERS
        if only_read or self._commute(first, second):
            return False
        return self._memory.may_alias(first.args[0], second.args[0])

    def _commute(self, first: Operation, second: Operation) -> bool:
        """Whether two atomics leave the same in either order, and nobody looks in between."""
        if not (first.kind is second.kind is ops.ATOMIC):
            return False
        alike = first.attrs["update"] == second.attrs["update"] != "exchange"
        alike = alike and first.result.element is second.result.element
        return alike and not self._uses[first.result] and not self._uses[second.result]
