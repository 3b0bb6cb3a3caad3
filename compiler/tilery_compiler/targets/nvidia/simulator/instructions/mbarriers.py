"""`mbarrier`: a barrier in shared memory, whose phase ends once its arrivals and bytes have come.

Copies land as late as they may: when the phase that counts them is polled for the second time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch, Unit
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import SHARED, Run, form
from tilery_compiler.targets.nvidia.simulator.operands import Operands
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction

#: Stands in the barrier's eight bytes, so that races on them and stray writes are found.
_MARK = np.uint64(0x6D62_6172_7269_6572)


@dataclass
class _PendingCopy:
    size: int
    land: Callable[[], None]
    thread: int
    instruction: Instruction | None
    was_polled: bool = False


@dataclass
class Mbarrier:
    count: int
    #: What the phase at hand still lacks.
    arrivals: int
    bytes: int = 0
    phase: int = 0
    copies: deque[_PendingCopy] = field(default_factory=deque)
    #: What the arrivals so far pass on, and what the last whole phase does.
    gathered: Array | int = 0
    known: Array | int = 0

    def settle(self) -> None:
        if self.arrivals == self.bytes == 0:
            self.phase, self.arrivals, self.known = self.phase + 1, self.count, self.gathered


class Mbarriers(Unit):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._by_offset: dict[int, Mbarrier] = {}

    def set_up(self, addresses: Array, counts: Array | None) -> None:
        """Without `counts`, the barriers end."""
        batch = self._batch
        threads, shared = batch.threads, batch.shared
        for place, offset in enumerate(shared.offsets(threads, addresses, 8).tolist()):
            if (old := self._by_offset.pop(offset, None)) and old.copies:
                message = "ends an mbarrier on which a copy still counts"
                earlier = old.copies[0].instruction
                raise ThreadFault("missing-wait", message, threads[place], earlier=earlier)
            if counts is not None:
                self._by_offset[offset] = Mbarrier(int(counts[place]), int(counts[place]))
        shared.store(threads, addresses, np.full(threads.size, _MARK * (counts is not None)))

    def find(
        self, threads: Array, addresses: Array, *, for_copy: bool = False
    ) -> Iterator[tuple[Mbarrier, Array]]:
        """Each barrier that is named, with a mask of the threads that name it."""
        shared = self._batch.shared
        # The barrier itself keeps track of a copy's use of it.
        read = shared.peek if for_copy else shared.load
        if (unset := read(threads, addresses, 8) != _MARK).any():
            raise ThreadFault(
                "mbarrier", "uses an mbarrier that is not set up", threads[unset.argmax()]
            )
        offsets = shared.offsets(threads, addresses, 8)
        for offset in np.unique(offsets).tolist():
            yield self._by_offset[offset], offsets == offset

    def expect_copy(self, thread: int, address: int, size: int, land: Callable[[], None]) -> None:
        ((barrier, _),) = self.find(np.array([thread]), np.array([address]), for_copy=True)
        barrier.copies.append(_PendingCopy(size, land, thread, self._batch.clocks.instruction))
        self._batch.changes += 1

    def arrive(self, addresses: Array, counts: Array, sizes: Array) -> None:
        batch, threads = self._batch, self._batch.threads
        for barrier, own in self.find(threads, addresses):
            barrier.arrivals -= int(counts[own].sum())
            barrier.bytes += int(sizes[own].sum())
            if barrier.arrivals < 0:
                message = "arrives at an mbarrier whose phase already has all its arrivals"
                hint = "wait for that phase first"
                raise ThreadFault("mbarrier", message, threads[own.argmax()], help=hint)
            released = batch.clocks.release(threads[own] // WARP)
            barrier.gathered = np.maximum(barrier.gathered, released)
            barrier.settle()
        batch.changes += 1

    def test(self, addresses: Array, parities: Array) -> Array:
        """For each active thread, whether the phase of that parity is over."""
        batch, threads = self._batch, self._batch.threads
        is_over = np.zeros(threads.size, np.bool_)
        for barrier, own in self.find(threads, addresses):
            if (parities[own] == barrier.phase % 2).any():
                self._land(barrier)
            passing = own & (parities != barrier.phase % 2)
            batch.clocks.acquire(np.unique(threads[passing] // WARP), barrier.known)
            is_over |= passing
        batch.polled |= not is_over.all()
        return is_over

    def _land(self, barrier: Mbarrier) -> None:
        clocks = self._batch.clocks
        if barrier.copies and not barrier.copies[0].was_polled:
            barrier.copies[0].was_polled = True
            self._batch.changes += 1
            return
        while barrier.copies and barrier.arrivals == 0:
            copy = barrier.copies.popleft()
            if copy.size > barrier.bytes:
                message = f"waits for {barrier.bytes} more bytes, but a copy brings {copy.size}"
                raise ThreadFault("mbarrier", message, earlier=copy.instruction)
            copy.land()
            barrier.bytes -= copy.size
            barrier.gathered = np.maximum(barrier.gathered, clocks.release_copies())
            barrier.settle()
            self._batch.changes += 1

    def finish(self) -> None:
        for copy in (copy for barrier in self._by_offset.values() for copy in barrier.copies):
            self._batch.clocks.instruction = copy.instruction
            raise ThreadFault(
                "missing-wait", "starts a copy, and exits before it ends", copy.thread
            )


@form(f"mbarrier init|inval {SHARED} b64")
def _set_up(operands: Operands, name: str, _space: str) -> Run:
    target, *count = operands.take(2 if name == "init" else 1)
    address, read = operands.address(target), count and operands.reader(count[0], "u32")
    return lambda b: b.unit(Mbarriers).set_up(address(b), b.pick(read(b)) if read else None)


@form(
    f"mbarrier arrive expect_tx? {SHARED}|shared::cluster release? cta|cluster? b64", since="sm_90"
)
def _arrive(operands: Operands, expects: str, space: str, *_: str) -> Run:
    state, target, *rest = operands.take(3) if expects else operands.take(2, optional=1)
    if state != "_":
        raise BadPtx("the state that `mbarrier.arrive` gives is not simulated")
    terms = ["1", *rest] if expects else [*(rest or ["1"]), "0"]
    count, size = (operands.reader(term, "u32") for term in terms)
    address = operands.address(target)

    def run(batch: Batch) -> None:
        _, addresses = batch.resolve(space, address(batch))
        batch.unit(Mbarriers).arrive(addresses, batch.pick(count(batch)), batch.pick(size(batch)))

    return run


@form(f"mbarrier try_wait|test_wait parity acquire? cta? {SHARED} b64", since="sm_90")
def _test(operands: Operands, *_: str) -> Run:
    result, target, parity = operands.take(3, optional=1)[:3]
    write, address = operands.writer(result, "pred"), operands.address(target)
    read = operands.reader(parity, "u32")

    def run(batch: Batch) -> None:
        is_over = batch.unit(Mbarriers).test(address(batch), batch.pick(read(batch)) & 1)
        write(batch, batch.spread(is_over))

    return run
