"""Puts a barrier wherever one thread could otherwise overtake another's access.

That concerns shared memory, and global memory too: a program's accesses happen in program order,
though different threads make them. The analysis follows the accesses since the last barrier.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.cuda.allocate import extent
from tilery_compiler.cuda.coalescing import ACCESSES
from tilery_compiler.cuda.ops import Layouts
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Op
from tilery_compiler.ir.rewrite import builder_position, rewrite, use_counts


class _Shared(NamedTuple):
    addresses: range
    writes: bool


#: An op stands for its access to global memory.
_Access: TypeAlias = _Shared | Op


def place_barriers(function: Function, warps: int) -> None:
    hazards = _Hazards(function, Layouts(function, warps))
    hazards.follow(function.body, frozenset())
    b = Builder(*builder_position(function))

    def visit(op: Op) -> None:
        if op in hazards.waiting:
            b.op(ops.BARRIER)

    rewrite(function, b, visit)


class _Hazards:
    def __init__(self, function: Function, layouts: Layouts) -> None:
        #: The ops that need a barrier before them.
        self.waiting: set[Op] = set()
        self._layouts, self._memory = layouts, MemoryAnalysis(function)
        self._uses = use_counts(function)

    def follow(self, block: Block, pending: frozenset[_Access]) -> frozenset[_Access]:
        """Takes and gives the accesses that some thread may not have made yet."""
        for op in block.ops:
            if op.kind is ops.IF:
                then, otherwise = (self.follow(region, pending) for region in op.regions)
                pending = then | otherwise
            elif op.kind in ops.LOOPS:
                while not (after := self.follow(op.regions[0], pending)) <= pending:
                    pending |= after
            else:
                pending = self._step(op, pending)
        return pending

    def _step(self, op: Op, pending: frozenset[_Access]) -> frozenset[_Access]:
        accesses = frozenset(self._accesses(op))
        if any(self._conflict(earlier, later) for later in accesses for earlier in pending):
            self.waiting.add(op)
        if op in self.waiting or op.kind is ops.BARRIER:
            pending = frozenset()
        if "shared" in op.attrs and not (op.results and self._layouts[op.results[0]].is_shared):
            # An exchange has a barrier between its writes and its reads.
            return frozenset([_Shared(extent(op, self._layouts), writes=False)])
        return pending | accesses

    def _accesses(self, op: Op) -> Iterator[_Access]:
        if op.kind in ACCESSES:
            yield op
        if "shared" in op.attrs:
            yield _Shared(extent(op, self._layouts), writes=True)
        for arg in op.args:
            if arg.op and self._layouts[arg].is_shared:
                yield _Shared(extent(arg.op, self._layouts), writes=False)

    def _conflict(self, first: _Access, second: _Access) -> bool:
        if isinstance(first, Op) and isinstance(second, Op):
            return self._must_follow(first, second)
        if isinstance(first, Op) or isinstance(second, Op):
            return False
        one, other = first.addresses, second.addresses
        return (first.writes or second.writes) and one.start < other.stop and other.start < one.stop

    def _must_follow(self, first: Op, second: Op) -> bool:
        # One thread acquires or releases on behalf of them all.
        if first.attrs.get("order") in ("acquire", "acq_rel"):
            return True
        if second.attrs.get("order") in ("release", "acq_rel"):
            return True
        if first.kind is second.kind is ops.LOAD or self._commute(first, second):
            return False
        return self._memory.may_alias(first.args[0], second.args[0])

    def _commute(self, first: Op, second: Op) -> bool:
        """Whether two atomics leave the same in either order, and nobody looks in between."""
        if not (first.kind is second.kind is ops.ATOMIC):
            return False
        alike = first.attrs["update"] == second.attrs["update"] != "exchange"
        alike = alike and first.result.element is second.result.element
        return alike and not self._uses[first.result] and not self._uses[second.result]
