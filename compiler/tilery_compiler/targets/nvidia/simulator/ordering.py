"""Checks the language's promise that a program's accesses to global memory happen in order.

Between two barriers of a block, no bytes may be both loaded and stored unless one thread does it
all; and between two of a cluster, unless one block does. Accesses are only listed as they come,
and compared if their addresses might meet.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch, Unit
from tilery_compiler.targets.nvidia.simulator.faults import ThreadFault
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction

#: A longer list is compared and dropped, which bounds the memory that it takes.
_MOST_ENTRIES = 512


class _Logged(NamedTuple):
    threads: Array
    addresses: Array
    #: As `Clocks.last_barriers` gives them.
    barriers: Array
    size: int
    is_store: bool
    instruction: Instruction | None


class ProgramOrder(Unit):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._entries: list[_Logged] = []

    def note(self, threads: Array, addresses: Array, size: int, *, is_store: bool) -> None:
        clocks = self._batch.clocks
        barriers = clocks.last_barriers(threads)
        self._entries.append(
            _Logged(threads, addresses, barriers, size, is_store, clocks.instruction)
        )
        if len(self._entries) >= _MOST_ENTRIES:
            self.finish()

    def finish(self) -> None:
        entries, self._entries = self._entries, []
        is_store = np.array([entry.is_store for entry in entries], np.bool_)
        starts = np.array([entry.addresses.min() for entry in entries])
        stops = np.array([entry.addresses.max() + entry.size for entry in entries])
        meets = (starts[:, None] < stops) & (starts < stops[:, None])
        if (suspects := np.flatnonzero((meets & (is_store[:, None] != is_store)).any(axis=1))).size:
            for level in range(1 + (self._batch.launch.cluster > 1)):
                self._compare([entries[number] for number in suspects], level)

    def _compare(self, entries: list[_Logged], level: int) -> None:
        """At level 0 threads of a block may race, and at level 1 blocks of a cluster."""
        actor, team = (1, self._batch.launch.threads, self._batch.clocks.everyone)[level:][:2]
        batch, cell = self._batch, min(entry.size for entry in entries)
        columns = [
            np.broadcast_arrays(
                entry.addresses[:, None] + np.arange(0, entry.size, cell),
                *(entry.threads[:, None], entry.barriers[level, :, None], number, entry.is_store),
            )
            for number, entry in enumerate(entries)
        ]
        table = np.concatenate([np.reshape(column, (5, -1)) for column in columns], axis=1)
        keys = np.array([table[0], table[1] // team, table[2]])
        order = np.lexsort(keys)
        keys, (addresses, threads, _, numbers, stores) = keys[:, order], table[:, order]
        firsts = np.flatnonzero(np.append(True, (keys[:, 1:] != keys[:, :-1]).any(axis=0)))

        def varies(values: Array) -> Array:
            least, most = np.minimum.reduceat(values, firsts), np.maximum.reduceat(values, firsts)
            return np.asarray(least != most)

        for group in np.flatnonzero(varies(threads // actor) & varies(stores))[:1]:
            members = range(firsts[group], [*firsts, len(order)][group + 1])
            early, late = next(
                (one, other)
                for other in members
                for one in range(members.start, other)
                if stores[one] != stores[other] and threads[one] // actor != threads[other] // actor
            )
            batch.clocks.instruction = entries[numbers[late]].instruction
            place = batch.launch.memory.describe(int(addresses[late]))
            verb, other = ("writes", "reading") if stores[late] else ("reads", "writing")
            message = f"{verb} where another of its threads may still be {other}: {place}"
            raise ThreadFault(
                "global-race", message, threads[late], earlier=entries[numbers[early]][-1]
            )
