"""Runs a batch. Threads at one place in the code run together, and the earliest place goes first.

That lets threads meet again after a branch. Threads wait at a gate until it opens, and those that
loop while polling memory step back until all others have had their turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.simulator.faults import Fault
from tilery_compiler.simulator.instructions.forms import Gate, Run
from tilery_compiler.simulator.machine import Machine
from tilery_compiler.simulator.operands import Reader
from tilery_compiler.simulator.syntax import Instruction


@dataclass
class Segment:
    """Instructions that are entered only at the top, and left only at the bottom."""

    first: Instruction
    gate: Gate | None = None
    steps: list[tuple[Instruction, Reader | None, Run]] = field(default_factory=list)
    #: The segment that is jumped to, where `condition` holds. One past the last is the exit.
    target: int | None = None
    condition: Reader | None = None


def _add(groups: dict[int, Array], place: int, threads: Array) -> None:
    groups[place] = groups[place] | threads if place in groups else threads


class Scheduler:
    def __init__(self, segments: Sequence[Segment], machine: Machine) -> None:
        self._segments, self._machine = segments, machine
        #: Masks of threads, by the segment that they run next.
        self._ready: dict[int, Array] = {0: machine.alive}
        self._waiting: dict[int, Array] = {}
        self._polling: dict[int, Array] = {}
        self._alive = machine.size
        self._has_run = False
        self._last_round: tuple[int, list[int], list[Array]] = (-1, [], [])

    def run(self) -> None:
        while self._alive:
            if not self._ready:
                self._wake()
            place = min(self._ready)
            threads = self._ready.pop(place)
            if place == len(self._segments):
                self._machine.alive = self._machine.alive & ~threads
                self._alive -= int(np.count_nonzero(threads))
            else:
                self._enter(place, threads)
        self._machine.finish()

    def _enter(self, place: int, threads: Array) -> None:
        segment, machine = self._segments[place], self._machine
        if place in self._waiting:
            threads = threads | self._waiting.pop(place)
        count = np.count_nonzero(threads)
        if segment.gate and (count < machine.size or not segment.gate.opens_for_all):
            machine.clocks.instruction, machine.active = segment.first, threads
            passing = threads & segment.gate.opens(machine, threads)
            if np.count_nonzero(passing) < count:
                self._waiting[place] = threads & ~passing
                threads, count = passing, np.count_nonzero(passing)
        if count:
            self._has_run = True
            active = None if count == machine.size else threads
            self._execute(segment, active, None if count == self._alive else threads)
            self._leave(place, threads, int(count))

    def _execute(self, segment: Segment, active: Array | None, writing: Array | None) -> None:
        machine, clocks = self._machine, self._machine.clocks
        machine.active, machine.writing = active, writing
        for clocks.instruction, guard, run in segment.steps:
            if guard is None:
                run(machine)
                continue
            chosen = guard(machine) if active is None else guard(machine) & active
            if count := np.count_nonzero(chosen):
                machine.active = machine.writing = None if count == machine.size else chosen
                run(machine)
                machine.active, machine.writing = active, writing

    def _leave(self, place: int, threads: Array, count: int) -> None:
        segment, machine = self._segments[place], self._machine
        if segment.target is None:
            _add(self._ready, place + 1, threads)
            return
        jumping = threads & segment.condition(machine) if segment.condition else threads
        jumps = np.count_nonzero(jumping)
        if jumps < count:
            _add(self._ready, place + 1, threads & ~jumping)
        if jumps and segment.target <= place and machine.polled:
            machine.polled = False
            _add(self._polling, segment.target, jumping)
        elif jumps:
            _add(self._ready, segment.target, jumping)

    def _wake(self) -> None:
        """Gives every thread another turn, unless the last one changed nothing."""
        if not self._has_run or (self._polling and self._is_repeating()):
            raise self._deadlock()
        self._ready, self._waiting, self._has_run = self._waiting, {}, False
        while self._polling:
            _add(self._ready, *self._polling.popitem())

    def _is_repeating(self) -> bool:
        machine = self._machine
        changes, places, registers = self._last_round
        self._last_round = machine.changes, sorted(self._polling), list(machine.registers)
        return (changes, places) == self._last_round[:2] and all(
            old is new or np.array_equal(old, new)
            for old, new in zip(registers, machine.registers, strict=True)
        )

    def _deadlock(self) -> Fault:
        place, threads = min((self._polling or self._waiting).items(), key=lambda item: item[0])
        segment, thread = self._segments[place], int(threads.argmax())
        self._machine.clocks.instruction = segment.first
        if segment.gate and not self._polling:
            return Fault(*segment.gate.failure, thread)
        if any(step[0].name == "mbarrier" for step in segment.steps):
            hint = "check the count of its arrivals, the bytes that it expects, and the parity"
            return Fault("deadlock", "waits for ever at an mbarrier", thread, help=hint)
        hint = "a program may wait for earlier ones, but later ones need not have started"
        return Fault("deadlock", "loops for ever, waiting for memory to change", thread, help=hint)
