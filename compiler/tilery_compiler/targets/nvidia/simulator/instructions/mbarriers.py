"""`mbarrier`: a barrier in shared memory, whose phase ends once its arrivals and bytes have come.

Copies land as late as they may: when the phase that counts them is polled for the second time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, Fault
from tilery_compiler.targets.nvidia.simulator.instructions.forms import SHARED, Meaning, Run, form
from tilery_compiler.targets.nvidia.simulator.machine import Machine, Unit
from tilery_compiler.targets.nvidia.simulator.operands import Operands
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction

#: Stands in the barrier's eight bytes, so that races on them and stray writes are found.
_MARK = np.uint64(0x6D62_6172_7269_6572)


@dataclass
class _Copy:
    size: int
    land: Callable[[], None]
    thread: int
    instruction: Instruction | None
    was_polled: bool = False


@dataclass
class Barrier:
    count: int
    #: What the phase at hand still lacks.
    arrivals: int
    bytes: int = 0
    phase: int = 0
    copies: deque[_Copy] = field(default_factory=deque)
    #: What the arrivals so far pass on, and what the last whole phase does.
    gathered: Array | int = 0
    known: Array | int = 0

    def settle(self) -> None:
        if self.arrivals == self.bytes == 0:
            self.phase, self.arrivals, self.known = self.phase + 1, self.count, self.gathered


class Barriers(Unit):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._by_offset: dict[int, Barrier] = {}

    def set_up(self, addresses: Array, counts: Array | None) -> None:
        """Without `counts`, the barriers end."""
        machine = self._machine
        threads, shared = machine.threads, machine.shared
        for place, offset in enumerate(shared.offsets(threads, addresses, 8).tolist()):
            if (old := self._by_offset.pop(offset, None)) and old.copies:
                message = "ends an mbarrier on which a copy still counts"
                earlier = old.copies[0].instruction
                raise Fault("missing-wait", message, threads[place], earlier=earlier)
            if counts is not None:
                self._by_offset[offset] = Barrier(int(counts[place]), int(counts[place]))
        shared.store(threads, addresses, np.full(threads.size, _MARK * (counts is not None)))

    def find(self, threads: Array, addresses: Array) -> Iterator[tuple[Barrier, Array]]:
        """Each barrier that is named, with a mask of the threads that name it."""
        shared = self._machine.shared
        if (unset := shared.load(threads, addresses, 8) != _MARK).any():
            raise Fault("mbarrier", "uses an mbarrier that is not set up", threads[unset.argmax()])
        offsets = shared.offsets(threads, addresses, 8)
        for offset in np.unique(offsets).tolist():
            yield self._by_offset[offset], offsets == offset

    def expect_copy(self, thread: int, address: int, size: int, land: Callable[[], None]) -> None:
        ((barrier, _),) = self.find(np.array([thread]), np.array([address]))
        barrier.copies.append(_Copy(size, land, thread, self._machine.clocks.instruction))
        self._machine.changes += 1

    def arrive(self, addresses: Array, counts: Array, sizes: Array) -> None:
        machine, threads = self._machine, self._machine.threads
        for barrier, own in self.find(threads, addresses):
            barrier.arrivals -= int(counts[own].sum())
            barrier.bytes += int(sizes[own].sum())
            if barrier.arrivals < 0:
                message = "arrives at an mbarrier whose phase already has all its arrivals"
                hint = "wait for that phase first"
                raise Fault("mbarrier", message, threads[own.argmax()], help=hint)
            released = machine.clocks.release(threads[own] // WARP)
            barrier.gathered = np.maximum(barrier.gathered, released)
            barrier.settle()
        machine.changes += 1

    def test(self, addresses: Array, parities: Array) -> Array:
        """For each active thread, whether the phase of that parity is over."""
        machine, threads = self._machine, self._machine.threads
        is_over = np.zeros(threads.size, np.bool_)
        for barrier, own in self.find(threads, addresses):
            if (parities[own] == barrier.phase % 2).any():
                self._land(barrier)
            passing = own & (parities != barrier.phase % 2)
            machine.clocks.acquire(np.unique(threads[passing] // WARP), barrier.known)
            is_over |= passing
        machine.polled |= not is_over.all()
        return is_over

    def _land(self, barrier: Barrier) -> None:
        clocks = self._machine.clocks
        if barrier.copies and not barrier.copies[0].was_polled:
            barrier.copies[0].was_polled = True
            self._machine.changes += 1
            return
        while barrier.copies and barrier.arrivals == 0:
            copy = barrier.copies.popleft()
            if copy.size > barrier.bytes:
                message = f"waits for {barrier.bytes} more bytes, but a copy brings {copy.size}"
                raise Fault("mbarrier", message, earlier=copy.instruction)
            copy.land()
            barrier.bytes -= copy.size
            barrier.gathered = np.maximum(barrier.gathered, clocks.release_copies())
            barrier.settle()
            self._machine.changes += 1

    def finish(self) -> None:
        for copy in (copy for barrier in self._by_offset.values() for copy in barrier.copies):
            self._machine.clocks.instruction = copy.instruction
            raise Fault("missing-wait", "starts a copy, and exits before it ends", copy.thread)


@form(f"mbarrier init|inval {SHARED} b64")
def _set_up(name: str, _space: str) -> Meaning:
    def bind(operands: Operands) -> Run:
        target, *count = operands.take(2 if name == "init" else 1)
        address, read = operands.address(target), count and operands.reader(count[0], "u32")
        return lambda m: m.unit(Barriers).set_up(address(m), m.pick(read(m)) if read else None)

    return bind


@form(f"mbarrier arrive expect_tx? release? cta? {SHARED} b64", since="sm_90")
def _arrive(expects: str, *_: str) -> Meaning:
    def bind(operands: Operands) -> Run:
        state, target, *rest = operands.take(3) if expects else operands.take(2, optional=1)
        if state != "_":
            raise BadPtx("the state that `mbarrier.arrive` gives is not simulated")
        terms = ["1", *rest] if expects else [*(rest or ["1"]), "0"]
        count, size = (operands.reader(term, "u32") for term in terms)
        address = operands.address(target)
        return lambda m: m.unit(Barriers).arrive(address(m), m.pick(count(m)), m.pick(size(m)))

    return bind


@form(f"mbarrier try_wait|test_wait parity acquire? cta? {SHARED} b64", since="sm_90")
def _test(*_: str) -> Meaning:
    def bind(operands: Operands) -> Run:
        result, target, parity, *_ = operands.take(3, optional=1)
        write, address = operands.writer(result, "pred"), operands.address(target)
        read = operands.reader(parity, "u32")

        def run(machine: Machine) -> None:
            is_over = machine.unit(Barriers).test(address(machine), machine.pick(read(machine)) & 1)
            write(machine, machine.spread(is_over))

        return run

    return bind
