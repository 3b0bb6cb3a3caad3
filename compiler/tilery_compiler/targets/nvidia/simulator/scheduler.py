"""Runs a batch. Threads at one place in the code run together, and the earliest place goes first.

That lets threads meet again after a branch. Threads wait at a gate until it opens, and those that
loop while polling memory step back until all others have had their turn. Rounds
that bring memory, and the registers that decide anything, back to where they were would never end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.progress import DEADLOCK_HINT
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.faults import ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import Gate, Run
from tilery_compiler.targets.nvidia.simulator.operands import Reader
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction

#: A loop that polls with plain loads steps back after so many trips.
_TRIPS_PER_ROUND = 1024
_LONGEST_TURN = 128


@dataclass
class Segment:
    """Instructions that are entered only at the top, and left only at the bottom."""

    first: Instruction
    gate: Gate | None = None
    instructions: list[Instruction] = field(default_factory=list)
    steps: list[tuple[Instruction, Reader | None, Run]] = field(default_factory=list)
    #: The segment that is jumped to, where `condition` holds. One past the last is the exit.
    target: int | None = None
    condition: Reader | None = None
    #: For each instruction, the registers that it reads, and those that it writes if that is all.
    flows: list[tuple[set[int], set[int]]] = field(default_factory=list)


def _deciding(segments: Sequence[Segment]) -> set[int]:
    """The registers on which their jumps and accesses depend, unlike a count of trips."""
    flows = [flow for segment in segments for flow in segment.flows]
    found: set[int] = set()
    while (
        more := {r for read, written in flows if not written or written & found for r in read}
        - found
    ):
        found |= more
    return found


def _add(groups: dict[int, Array], place: int, threads: Array) -> None:
    groups[place] = groups[place] | threads if place in groups else threads


class ThreadScheduler:
    def __init__(self, segments: Sequence[Segment], batch: Batch) -> None:
        self._segments, self._batch = segments, batch
        #: Masks of threads, by the segment that they run next.
        self._ready: dict[int, Array] = {0: batch.alive}
        self._waiting: dict[int, Array] = {}
        self._polling: dict[int, Array] = {}
        self._alive = batch.size
        self._has_run, self._trips = False, 0
        #: The segments that have run in this turn.
        self._visited: set[int] = set()
        self._start: tuple[object, list[Array]] = (None, [])
        self._rounds, self._turn_length = 0, 1
        #: Whether other batches ran just before this turn, so that it has seen all that they did.
        self._has_paused = False

    def run(self) -> Iterator[ThreadFault | None]:
        """Pauses while it may be waiting for another batch: with a fault, after an idle turn."""
        while self._alive:
            if not self._ready:
                if not self._has_run:
                    raise self._deadlock()
                if self._polling:
                    yield from self._end_round()
                self._wake()
            place = min(self._ready)
            threads = self._ready.pop(place)
            if place == len(self._segments):
                self._batch.alive = self._batch.alive & ~threads
                self._alive -= int(np.count_nonzero(threads))
            else:
                self._enter(place, threads)
        self._batch.finish()

    def _enter(self, place: int, threads: Array) -> None:
        segment, batch = self._segments[place], self._batch
        if place in self._waiting:
            threads = threads | self._waiting.pop(place)
        count = np.count_nonzero(threads)
        if segment.gate and (count < batch.size or not segment.gate.opens_for_all):
            batch.clocks.instruction, batch.active = segment.first, threads
            passing = threads & segment.gate.opens(batch, threads)
            if np.count_nonzero(passing) < count:
                self._waiting[place] = threads & ~passing
                threads, count = passing, np.count_nonzero(passing)
        if count:
            self._has_run = True
            self._visited.add(place)
            if profile := batch.launch.profile:
                profile.issue(segment.instructions, threads)
            active = None if count == batch.size else threads
            self._execute(segment, active, None if count == self._alive else threads)
            self._leave(place, threads, int(count))

    def _execute(self, segment: Segment, active: Array | None, writing: Array | None) -> None:
        batch, clocks = self._batch, self._batch.clocks
        batch.active, batch.writing = active, writing
        for clocks.instruction, guard, run in segment.steps:
            if guard is None:
                run(batch)
                continue
            chosen = guard(batch) if active is None else guard(batch) & active
            if count := np.count_nonzero(chosen):
                batch.active = batch.writing = None if count == batch.size else chosen
                run(batch)
                batch.active, batch.writing = active, writing

    def _leave(self, place: int, threads: Array, count: int) -> None:
        segment, batch = self._segments[place], self._batch
        if segment.target is None:
            _add(self._ready, place + 1, threads)
            return
        jumping = threads & segment.condition(batch) if segment.condition else threads
        jumps = np.count_nonzero(jumping)
        if jumps < count:
            _add(self._ready, place + 1, threads & ~jumping)
        repeats = bool(jumps and segment.target <= place)
        self._trips += repeats
        if repeats and (batch.polled or self._trips >= _TRIPS_PER_ROUND):
            batch.polled = False
            _add(self._polling, segment.target, jumping)
        elif jumps:
            _add(self._ready, segment.target, jumping)

    def _wake(self) -> None:
        """Starts another round."""
        self._trips = 0
        self._ready, self._waiting, self._has_run = self._waiting, {}, False
        while self._polling:
            _add(self._ready, *self._polling.popitem())

    def _end_round(self) -> Iterator[ThreadFault | None]:
        """Brent's cycle detection: a turn ends where it began, or the next is twice as long."""
        batch, (start, registers) = self._batch, self._start
        state = batch.changes, {place: mask.tobytes() for place, mask in self._polling.items()}
        is_cycle = state == start and all(
            np.array_equal(registers[slot], batch.registers[slot])
            for slot in _deciding([self._segments[place] for place in self._visited])
        )
        self._rounds += 1
        if is_cycle or self._rounds == self._turn_length:
            self._turn_length = self._rounds if is_cycle else min(2 * self._rounds, _LONGEST_TURN)
            self._start, self._visited, self._rounds = (state, list(batch.registers)), set(), 0
            if is_cycle or batch.polled_others:
                yield self._deadlock() if is_cycle and self._has_paused else None
                batch.polled_others, self._has_paused = False, True
            else:
                self._has_paused = False

    def _deadlock(self) -> ThreadFault:
        place, threads = min((self._polling or self._waiting).items(), key=lambda item: item[0])
        segment, thread = self._segments[place], int(threads.argmax())
        self._batch.clocks.instruction = segment.first
        if segment.gate and not self._polling:
            return ThreadFault(*segment.gate.failure, thread)
        if any(step[0].name == "mbarrier" for step in segment.steps):
            hint = "check the count of its arrivals, the bytes that it expects, and the parity"
            return ThreadFault("deadlock", "waits for ever at an mbarrier", thread, help=hint)
        message = "is in a deadlock: it loops for ever, waiting for memory to change"
        return ThreadFault("deadlock", message, thread, help=DEADLOCK_HINT)
