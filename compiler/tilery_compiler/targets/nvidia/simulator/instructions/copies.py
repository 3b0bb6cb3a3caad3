"""`cp.async`: copies from global to shared memory that may be used only after their wait."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, Fault
from tilery_compiler.targets.nvidia.simulator.instructions.accesses import PREFETCH, count
from tilery_compiler.targets.nvidia.simulator.instructions.forms import (
    SHARED,
    Meaning,
    Run,
    form,
    without_operands,
)
from tilery_compiler.targets.nvidia.simulator.machine import Machine, Unit
from tilery_compiler.targets.nvidia.simulator.memory import ITEMS
from tilery_compiler.targets.nvidia.simulator.operands import Operands
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction


@dataclass
class _Work:
    threads: Array
    #: For each of the threads: the number of its group, and whether it has yet to wait for it.
    groups: Array
    is_open: Array
    end: Callable[[Array], None]
    instruction: Instruction | None


class Groups(Unit):
    """Asynchronous work, which each thread commits in groups and waits for, oldest first."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._committed = np.zeros(machine.size, np.int64)
        self._open: list[_Work] = []

    def start(self, threads: Array, end: Callable[[Array], None]) -> None:
        """`end` gets a mask over `threads`: those for which the work has just ended."""
        groups, instruction = self._committed[threads], self._machine.clocks.instruction
        self._open.append(_Work(threads, groups, np.ones(threads.size, bool), end, instruction))

    def commit(self) -> None:
        self._committed += self._machine.mask

    def wait(self, newest: int) -> None:
        """Ends the active threads' work, but for their `newest` groups."""
        self._end_before(np.where(self._machine.mask, self._committed - newest, 0))

    def end_all(self) -> None:
        self._end_before(self._committed + 1)

    def refuse_open(self, message: str) -> None:
        for work in self._open:
            self._machine.clocks.instruction = work.instruction
            raise Fault("missing-wait", message, work.threads[work.is_open.argmax()])

    def _end_before(self, groups: Array) -> None:
        for work in self._open:
            if (ending := work.is_open & (work.groups < groups[work.threads])).any():
                work.end(ending)
                work.is_open &= ~ending
        self._open = [work for work in self._open if work.is_open.any()]


class _Copies(Groups):
    pass


def _fetch(machine: Machine, threads: Array, sources: Array, lengths: Array, size: int) -> Array:
    """The first `lengths` bytes at each source, and zeros after them."""
    memory, data = machine.launch.memory, np.zeros(threads.size, ITEMS[size])
    if (lengths > size).any():
        raise Fault("copy-size", f"copies more than {size} bytes", threads[lengths.argmax()])
    if (is_whole := lengths == size).any():
        data[is_whole] = memory.load(threads[is_whole], sources[is_whole], size)
        count(machine, memory, "load", threads[is_whole], sources[is_whole], size)
    if (is_part := (lengths > 0) & ~is_whole).any():
        memory.check_alignment(threads[is_part], sources[is_part], size)
        rows, columns = np.nonzero(is_part[:, None] & (np.arange(size) < lengths[:, None]))
        found = memory.load(threads[rows], sources[rows] + columns, 1)
        data.view(np.uint8).reshape(-1, size)[rows, columns] = found
    return data


@form(f"cp async ca|cg {SHARED} global {PREFETCH}?")
def _copy(cache: str, *_: str) -> Meaning:
    def bind(operands: Operands) -> Run:
        target, source, *sizes = operands.take(3, optional=1)
        size, length = operands.number(sizes[0]), operands.reader(sizes[-1], "u32")
        if size not in ((16,) if cache == "cg" else (4, 8, 16)):
            raise BadPtx(f"`cp.async.{cache}` cannot copy {size} bytes")
        to, start = operands.address(target), operands.address(source)

        def run(machine: Machine) -> None:
            threads, addresses, shared = machine.threads, to(machine), machine.shared
            data = _fetch(machine, threads, start(machine), machine.pick(length(machine)), size)
            offsets = shared.begin_write(threads, addresses, data)
            count(machine, shared, "store", threads, addresses, size)
            machine.unit(_Copies).start(threads, lambda done: shared.end_write(offsets[done], size))

        return run

    return bind


@form("cp async commit_group")
def _commit() -> Meaning:
    return without_operands(lambda machine: machine.unit(_Copies).commit())


@form("cp async wait_group")
def _wait() -> Meaning:
    def bind(operands: Operands) -> Run:
        newest = operands.number(operands.take(1)[0])
        return lambda machine: machine.unit(_Copies).wait(newest)

    return bind


@form("cp async wait_all")
def _wait_all() -> Meaning:
    def run(machine: Machine) -> None:
        machine.unit(_Copies).commit()
        machine.unit(_Copies).wait(0)

    return without_operands(run)
