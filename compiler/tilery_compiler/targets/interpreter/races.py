"""Finds two programs that touch one element, at least one writing it, with nothing to order them.

Each access is an event, numbered in the order in which it ran. For each element, shadow memory
holds the last event that stored to it, one that read it, and one that changed it atomically.
Programs take turns. An event from before the present turn is a race unless the program has acquired
it: through an atomic whose result it uses, or by having done it.

Programs that store the same bits to one element do not race.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.spin_loops import is_synchronizing
from tilery_compiler.backend import BoundedPointer, Grid
from tilery_compiler.host_memory import merged_spans
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.ir.rewrite import use_counts
from tilery_compiler.ir.types import Array

_READ, _STORE, _ATOMIC = range(3)
_CONFLICTS = {_READ: (_STORE, _ATOMIC), _STORE: (_STORE, _READ, _ATOMIC), _ATOMIC: (_STORE, _READ)}
_PAGE_BITS = 12


class Event(NamedTuple):
    op: Operation
    program: Grid


class Race(NamedTuple):
    #: Among the addresses of the later access.
    place: int
    earlier: Event


class _Shadow:
    """Three event numbers, 0 for none, for each cell. Pages are made when first touched."""

    def __init__(self, start: int, stop: int, grain: int) -> None:
        self.start, self.stop, self.grain = start, stop, grain
        self._pages = np.zeros(((stop - start) // grain >> _PAGE_BITS) + 1, np.intp)
        self._used = 1
        self.events = np.zeros((3, 0), np.int32)

    def cells(self, addresses: Array, size: int) -> Array:
        """The columns of `events` that each address covers, as a row."""
        first = (addresses - np.uint64(self.start)).astype(np.intp) // self.grain
        cells = first[:, None] + np.arange(size // self.grain)
        numbers = cells >> _PAGE_BITS
        pages = self._pages[numbers]
        if not pages.all():
            new = np.unique(numbers[pages == 0])
            self._pages[new] = self._used + np.arange(new.size)
            self._used += new.size
            if (needed := self._used << _PAGE_BITS) > (size := self.events.shape[1]):
                self.events = np.pad(self.events, [(0, 0), (0, 2 * needed - size)])
            pages = self._pages[numbers]
        return np.asarray(pages << _PAGE_BITS | cells & (1 << _PAGE_BITS) - 1)


@dataclass(frozen=True)
class Sharing:
    """What a kernel's code says about how its programs may meet."""

    written: frozenset[Value]
    #: By parameter, the bytes of the smallest access through it.
    grains: Mapping[Value | None, int]
    acquiring: frozenset[Operation]

    @classmethod
    def of(cls, function: Function, memory: MemoryAnalysis) -> Sharing:
        uses, everything = use_counts(function), list(function.body.walk())
        grains: dict[Value | None, int] = {}
        for op in (op for op in everything if op.kind in (ops.LOAD, *ops.WRITERS)):
            for origin in memory.origins(op.args[0]):
                grains[origin] = min(grains.get(origin, 8), op.args[0].pointee.size)
        acquiring = frozenset(
            op
            for op in everything
            if op.attrs.get("order") in ("acquire", "acq_rel") or op.attrs.get("volatile")
            if uses[op.result]
        )
        return cls(memory.written(), grains, acquiring)


class RaceDetector:
    """For one launch. Sets of events are the bits of integers."""

    def __init__(self, sharing: Sharing, memories: Mapping[Value, BoundedPointer]) -> None:
        self._acquiring = sharing.acquiring
        self._shadows = list(_shadows(sharing, memories))
        self._events: list[Event | None] = [None]
        #: By address, what the programs that released it had done or acquired.
        self._released: dict[int, int] = {}
        self.begin((0, 0, 0))

    def begin(self, program: Grid, known: int = 0) -> None:
        """Starts a turn. `known` is as the program's last one left it."""
        self._program, self._first, self._acquired = program, len(self._events), known

    @property
    def known(self) -> int:
        """What the present program has done or acquired."""
        return self._acquired | (1 << len(self._events)) - (1 << self._first)

    def access(
        self, op: Operation, addresses: Array, unchanged: Callable[[], Array]
    ) -> Race | None:
        """Call it before `op` runs. For a store, `unchanged` tells the lanes that change no bit."""
        if not addresses.size:
            return None
        self._events.append(Event(op, self._program))
        size = op.args[0].pointee.size
        for shadow in () if op.attrs.get("volatile") else self._shadows:
            (places,) = np.nonzero((addresses >= shadow.start) & (addresses <= shadow.stop - size))
            if places.size and (
                race := self._record(op, shadow, addresses[places], places, unchanged)
            ):
                return race
        if self._acquiring and is_synchronizing(op):
            self._synchronize(op, np.unique(addresses).tolist())
        return None

    def _record(
        self,
        op: Operation,
        shadow: _Shadow,
        addresses: Array,
        places: Array,
        unchanged: Callable[[], Array],
    ) -> Race | None:
        cells = shadow.cells(addresses, op.args[0].pointee.size)
        kind = _ATOMIC if is_synchronizing(op) else _STORE if op.kind is ops.STORE else _READ
        for other in _CONFLICTS[kind]:
            earlier = shadow.events[other][cells]
            racing = self._unordered(earlier)
            if kind == other == _STORE and racing.any():
                racing &= ~unchanged()[places, None]
            if racing.any():
                row, column = np.argwhere(racing)[0]
                event = self._events[earlier[row, column]]
                assert event
                return Race(int(places[row]), event)
        if kind != _STORE:
            # An event that may yet race stays. Reading one's own store adds nothing to that store.
            keep = self._unordered(shadow.events[kind][cells])
            if kind == _READ and not self._acquiring:
                keep |= shadow.events[_STORE][cells] >= self._first
            cells = cells[~keep]
        shadow.events[kind][cells] = len(self._events) - 1
        return None

    def _unordered(self, events: Array) -> Array:
        foreign: Array = (events > 0) & (events < self._first)
        if self._acquired and foreign.any():
            known = [n for n in np.unique(events[foreign]).tolist() if self._acquired >> n & 1]
            foreign &= ~np.isin(events, known)
        return foreign

    def _synchronize(self, op: Operation, addresses: list[int]) -> None:
        if op in self._acquiring:
            for address in addresses:
                self._acquired |= self._released.get(address, 0)
        if op.attrs.get("order") in ("release", "acq_rel"):
            done = self.known
            for address in addresses:
                self._released[address] = self._released.get(address, 0) | done


def _shadows(sharing: Sharing, memories: Mapping[Value, BoundedPointer]) -> Iterator[_Shadow]:
    """One for each stretch of memory that may be written, whichever arguments lead to it."""
    for start, stop in merged_spans((memories[p].start, memories[p].stop) for p in sharing.written):
        meeting = [p for p, m in memories.items() if m.start < stop and start < m.stop]
        yield _Shadow(start, stop, min(sharing.grains.get(p, 8) for p in (*meeting, None)))
