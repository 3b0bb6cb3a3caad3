"""`cp.async`: copies from global to shared memory that may be used only after their wait."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch, Unit
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import SHARED, Action, Run, form
from tilery_compiler.targets.nvidia.simulator.instructions.accesses import PREFETCH, count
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


class AsyncGroups(Unit):
    """Asynchronous work, which each thread commits in groups and waits for, oldest first."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._committed = np.zeros(batch.size, np.int64)
        self._open: list[_Work] = []

    def start(self, threads: Array, end: Callable[[Array], None]) -> None:
        """`end` gets a mask over `threads`: those for which the work has just ended."""
        groups, instruction = self._committed[threads], self._batch.clocks.instruction
        self._open.append(_Work(threads, groups, np.ones(threads.size, bool), end, instruction))

    def commit(self) -> None:
        self._committed += self._batch.mask

    def wait(self, newest: int) -> None:
        """Ends the active threads' work, but for their `newest` groups."""
        self._end_before(np.where(self._batch.mask, self._committed - newest, 0))

    def end_all(self) -> None:
        self._end_before(self._committed + 1)

    def refuse_open(self, message: str) -> None:
        for work in self._open:
            self._batch.clocks.instruction = work.instruction
            raise ThreadFault("missing-wait", message, work.threads[work.is_open.argmax()])

    def _end_before(self, groups: Array) -> None:
        for work in self._open:
            if (ending := work.is_open & (work.groups < groups[work.threads])).any():
                work.end(ending)
                work.is_open &= ~ending
        self._open = [work for work in self._open if work.is_open.any()]


class _Copies(AsyncGroups):
    pass


def _fetch(batch: Batch, threads: Array, sources: Array, lengths: Array, size: int) -> Array:
    """The first `lengths` bytes at each source, and zeros after them."""
    memory, data = batch.launch.memory, np.zeros(threads.size, ITEMS[size])
    if (lengths > size).any():
        raise ThreadFault("copy-size", f"copies more than {size} bytes", threads[lengths.argmax()])
    if (is_whole := lengths == size).any():
        data[is_whole] = memory.load(threads[is_whole], sources[is_whole], size)
        count(batch, memory, "load", threads[is_whole], sources[is_whole], size)
    if (is_part := (lengths > 0) & ~is_whole).any():
        memory.check_alignment(threads[is_part], sources[is_part], size)
        rows, columns = np.nonzero(is_part[:, None] & (np.arange(size) < lengths[:, None]))
        found = memory.load(threads[rows], sources[rows] + columns, 1)
        data.view(np.uint8).reshape(-1, size)[rows, columns] = found
    return data


@form(f"cp async ca|cg {SHARED} global {PREFETCH}?")
def _copy(operands: Operands, cache: str, *_: str) -> Run:
    target, source, *sizes = operands.take(3, optional=1)
    size, length = operands.number(sizes[0]), operands.reader(sizes[-1], "u32")
    if size not in ((16,) if cache == "cg" else (4, 8, 16)):
        raise BadPtx(f"`cp.async.{cache}` cannot copy {size} bytes")
    to, start = operands.address(target), operands.address(source)

    def run(batch: Batch) -> None:
        threads, addresses, shared = batch.threads, to(batch), batch.shared
        data = _fetch(batch, threads, start(batch), batch.pick(length(batch)), size)
        offsets = shared.begin_write(threads, addresses, data)
        count(batch, shared, "store", threads, addresses, size)
        batch.unit(_Copies).start(threads, lambda done: shared.end_write(offsets[done], size))

    return run


@form("cp async commit_group")
def _commit(operands: Operands) -> Action:
    return lambda batch: batch.unit(_Copies).commit()


@form("cp async wait_group")
def _wait(operands: Operands) -> Run:
    newest = operands.number(operands.take(1)[0])
    return lambda batch: batch.unit(_Copies).wait(newest)


@form("cp async wait_all")
def _wait_all(operands: Operands) -> Action:
    def run(batch: Batch) -> None:
        batch.unit(_Copies).commit()
        batch.unit(_Copies).wait(0)

    return run
