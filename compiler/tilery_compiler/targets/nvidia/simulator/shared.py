"""Shared memory, which remembers who last wrote and read each part of it.

Right numbers prove nothing about synchronisation, since the simulator's threads run in step. So
two accesses to the same bytes, one of them a write, must be by one thread or ordered by `Clocks`.
Writes of equal values are let through, as replicated layouts make them.

Bytes that an asynchronous instruction writes or reads are locked from its start until its wait.
"""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP, Clocks
from tilery_compiler.targets.nvidia.simulator.faults import ThreadFault
from tilery_compiler.targets.nvidia.simulator.memory import ITEMS, FixedSpace

_SEVERAL = -1
_BARRIER_HINT = "a barrier must stand between the two accesses"
_WAIT_HINT = "wait for the asynchronous instruction first"
#: `mapa` puts a block's rank, plus 1, above an address. Only `shared::cluster` accesses move it on
#: to where `SharedMemory` looks for it, so others fall outside.
_MAPPED_BIT, _RANK_BIT = 24, 40


def in_block(addresses: Array, ranks: Array | int) -> Array:
    return np.asarray(addresses % (1 << _MAPPED_BIT) | ranks + 1 << _MAPPED_BIT)


def across_cluster(addresses: Array) -> Array:
    return np.asarray(addresses % (1 << _MAPPED_BIT) | addresses >> _MAPPED_BIT << _RANK_BIT)


def swizzled(addresses: Array, row_bytes: int) -> Array:
    """Where TMA and `wgmma` put pieces of 16 bytes, in rows of this width."""
    return np.asarray(addresses ^ addresses >> 3 & row_bytes - 16)


class SharedMemory(FixedSpace):
    """History is kept by cell. Cells start at 16 bytes, and split when a smaller access comes."""

    def __init__(self, size: int, threads: int, blocks: int, clocks: Clocks) -> None:
        super().__init__("shared", size, threads, blocks)
        self._clocks, self._threads, self._cell = clocks, clocks.everyone, 16
        #: Each thread's number in its cluster.
        self._numbers = (np.arange(threads * blocks) % self._threads).astype(np.int16)
        self._cluster = clocks.everyone // threads
        cells, warps = self.bytes.size // self._cell, clocks.everyone // WARP
        #: The time of the last write, 0 if there was none, and the writer's number in its cluster.
        self._written = np.zeros(cells, np.int32)
        self._writer = np.zeros(cells, np.int16)
        #: The same for each warp's last read.
        self._read = np.zeros((cells, warps), np.int32)
        self._reader = np.zeros((cells, warps), np.int16)
        #: Whether the write is still on its way, and how many asynchronous reads are.
        self._arriving = np.zeros(cells, np.bool_)
        self._pending_reads = np.zeros(cells, np.int32)
        self._last_write = self._last_read = 0

    def offsets(self, threads: Array, addresses: Array, size: int) -> Array:
        if self._cluster == 1 and addresses[0] >> _RANK_BIT == 0:
            return super().offsets(threads, addresses, size)
        marks, own = addresses >> _RANK_BIT, threads // self._sharers % self._cluster
        is_mapped = (marks > 0) & (marks <= self._cluster)
        offsets = super().offsets(threads, addresses - (marks * is_mapped << _RANK_BIT), size)
        return np.asarray(offsets + (marks - 1 - own) * is_mapped * self.pitch)

    def check_remote_reads(self) -> None:
        """At the end: a block must have outlived the reads of its memory by the others."""
        if self._cluster == 1 or not self.size:
            return
        blocks, warps = self.bytes.size // self.pitch, np.arange(self._read.shape[1])
        last = self._read.reshape(blocks, -1, warps.size).max(axis=1)
        known = self._clocks.seen_by_warp(np.arange(0, blocks * self._sharers, WARP))
        is_late = last > known.reshape(blocks, -1, warps.size).max(axis=1)
        is_late &= warps * WARP // self._sharers != np.arange(blocks)[:, None] % self._cluster
        for block, warp in np.argwhere(is_late):
            self._clocks.instruction = self._clocks.instruction_at(last[block, warp])
            thread = block // self._cluster * self._threads + warp * WARP
            message = "uses the shared memory of a block that may have exited"
            raise ThreadFault("shared-race", message, thread, help="end with the cluster's barrier")

    def load(self, threads: Array, addresses: Array, size: int) -> Array:
        offsets = self.offsets(threads, addresses, size)
        cells, owners = self._cells(offsets, size, threads)
        self._check_readable(cells, owners)
        self._note_read(cells, owners)
        return self.bytes.view(ITEMS[size]).take(offsets // size)

    def peek(self, threads: Array, addresses: Array, size: int) -> Array:
        """A load that nothing has to wait for."""
        offsets = self.offsets(threads, addresses, size)
        self._check_readable(*self._cells(offsets, size, threads))
        return self.bytes.view(ITEMS[size]).take(offsets // size)

    def store(self, threads: Array, addresses: Array, data: Array) -> None:
        self._write(threads, self.offsets(threads, addresses, data.itemsize), data)

    def locate_atomic(self, threads: Array, addresses: Array, size: int) -> tuple[Array, Array]:
        offsets = self.offsets(threads, addresses, size)
        cells, owners = self._cells(offsets, size, threads)
        is_plain = self._writer[cells] != self._clocks.everyone
        self._check_readable(cells[is_plain], owners[is_plain])
        self._check_unread(cells, owners)
        self._note_write(cells, self._clocks.everyone)
        return self.bytes.view(ITEMS[size]), offsets // size

    def begin_write(self, threads: Array, addresses: Array, data: Array) -> Array:
        """Starts an asynchronous write. Returns the offsets, which `end_write` takes."""
        offsets = self.offsets(threads, addresses, data.itemsize)
        cells = self._write(threads, offsets, data)
        self._arriving[cells] = True
        return offsets

    def check_fenced(self, threads: Array, addresses: Array, size: int) -> None:
        """Before a write through the asynchronous proxy, which might overtake ordinary reads."""
        cells, owners = self._cells(self.offsets(threads, addresses, size), size, threads)
        times, readers = self._read[cells], np.arange(self._read.shape[1]) * WARP
        unfenced = self._clocks.lacks_proxy_fence(owners[:, None], readers, times)
        if unfenced.any():
            raise self._fault(
                ("missing-fence", "writes {} through the asynchronous proxy, with no fence"),
                (np.asarray(unfenced.any(axis=1)), cells, owners, (times * unfenced).max(axis=1)),
                "`fence.proxy.async` must stand between an ordinary read and this write",
            )

    def end_write(self, offsets: Array, size: int, writer: int | None = None) -> None:
        cells, _ = self._cells(offsets, size, offsets)
        self._arriving[cells] = False
        self._written[cells] = self._last_write = self._clocks.tick(self._written[cells[0]])
        if writer is not None:
            self._writer[cells] = writer

    def begin_read(self, threads: Array, addresses: Array, size: int) -> tuple[Array, Array]:
        """Starts a read through the asynchronous proxy. Returns its data and its offsets."""
        offsets = self.offsets(threads, addresses, size)
        cells, owners = self._cells(offsets, size, threads)
        self._check_readable(cells, owners)
        written, writers = self._written[cells], self._writer[cells]
        if (unfenced := self._clocks.lacks_proxy_fence(owners, writers, written)).any():
            raise self._fault(
                ("missing-fence", "reads {} through the asynchronous proxy, with no fence"),
                (unfenced, cells, owners, written),
                "`fence.proxy.async` must stand between an ordinary write and this read",
            )
        self._note_read(cells, owners)
        np.add.at(self._pending_reads, cells, np.int32(1))
        return self.bytes.view(ITEMS[size]).take(offsets // size), offsets

    def end_read(self, threads: Array, offsets: Array, size: int) -> None:
        cells, owners = self._cells(offsets, size, threads)
        np.subtract.at(self._pending_reads, cells, np.int32(1))
        self._note_read(cells, owners)

    def _cells(self, offsets: Array, size: int, threads: Array) -> tuple[Array, Array]:
        """The cells of some accesses, and the thread of each."""
        if size < self._cell:
            for name in ("_written", "_writer", "_read", "_reader", "_arriving", "_pending_reads"):
                setattr(self, name, getattr(self, name).repeat(self._cell // size, axis=0))
            self._cell = size
        first, count = offsets // self._cell, size // self._cell
        if count == 1:
            return first, threads
        return (first[:, None] + np.arange(count)).ravel(), threads.repeat(count)

    def _write(self, threads: Array, offsets: Array, data: Array) -> Array:
        cells, owners = self._cells(offsets, data.itemsize, threads)
        self._check_unread(cells, owners)
        items, new = self.bytes.view(ITEMS[self._cell]), data.view(ITEMS[self._cell])
        if (racing := self._unseen_writes(cells, owners)).any():
            racing &= items[cells] != new
            self._refuse_write_hazard("overwrites", racing, cells, owners)
        items[cells] = new
        writers = self._numbers.take(owners)
        self._note_write(cells, writers)
        if (beaten := self._writer[cells] != writers).any():
            beaten &= items[cells] != new
            self._refuse_write_hazard("overwrites", beaten, cells, owners)
        return cells

    def _note_write(self, cells: Array, writers: Array | int) -> None:
        self._written[cells] = self._last_write = self._clocks.tick()
        self._writer[cells] = writers

    def _note_read(self, cells: Array, threads: Array) -> None:
        readers = self._numbers.take(threads)
        places = cells * self._read.shape[1] + readers // WARP
        times, last_readers = self._read.ravel(), self._reader.ravel()
        is_recent = times.take(places) > self._clocks.seen_in_own_warp(threads)
        joins = is_recent & (last_readers.take(places) != readers)
        last_readers[places] = readers
        last_readers[places[joins | (last_readers.take(places) != readers)]] = _SEVERAL
        times[places] = self._last_read = self._clocks.tick()

    def _unseen_writes(self, cells: Array, threads: Array) -> Array:
        """Where the last write is not known to be over."""
        unseen: Array = self._arriving[cells]
        if self._last_write > self._clocks.settled:
            writers = self._writer.take(cells)
            is_later = self._written.take(cells) > self._clocks.seen(threads, writers)
            unseen |= is_later & (writers != self._numbers.take(threads))
        return unseen

    def _check_readable(self, cells: Array, threads: Array) -> None:
        if not (written := self._written[cells]).all():
            raise self._fault(
                ("unwritten-shared", "reads {}, which nothing has written"),
                (written == 0, cells, threads, written),
            )
        self._refuse_write_hazard("reads", self._unseen_writes(cells, threads), cells, threads)

    def _refuse_write_hazard(self, verb: str, bad: Array, cells: Array, threads: Array) -> None:
        if not bad.any():
            return
        cell, where = cells[bad.argmax()], (bad, cells, threads, self._written[cells])
        if self._arriving[cell]:
            message = f"{verb} {{}} while an asynchronous copy to it is on its way"
            raise self._fault(("missing-wait", message), where, _WAIT_HINT)
        writer = self._writer[cell]
        other = f"thread {writer}" if writer < self._threads else "another thread"
        message = f"{verb} {{}}, which {other} may still be writing"
        raise self._fault(("shared-race", message), where, _BARRIER_HINT)

    def _check_unread(self, cells: Array, threads: Array) -> None:
        if (held := self._pending_reads[cells]).any():
            raise self._fault(
                ("missing-wait", "writes {} while an asynchronous instruction reads it"),
                (held > 0, cells, threads, self._read[cells].max(axis=1)),
                _WAIT_HINT,
            )
        if self._last_read <= self._clocks.settled:
            return
        times = self._read.take(cells, axis=0)
        racing = times > self._clocks.seen_by_warp(threads)
        if racing.any():
            racing &= self._reader[cells] != self._numbers.take(threads)[:, None]
        if racing.any():
            raise self._fault(
                ("shared-race", "writes {}, which another thread may still be reading"),
                (np.asarray(racing.any(axis=1)), cells, threads, (times * racing).max(axis=1)),
                _BARRIER_HINT,
            )

    def _fault(
        self,
        what: tuple[str, str],
        where: tuple[Array, Array, Array, Array],
        hint: str | None = None,
    ) -> ThreadFault:
        """`what` is a code and a message. `where` marks the bad among cells, threads and times."""
        (code, message), (bad, *columns) = what, where
        cell, thread, time = (int(column[bad.argmax()]) for column in columns)
        place = f"byte {cell * self._cell % self.pitch} of shared memory"
        earlier = self._clocks.instruction_at(time)
        return ThreadFault(code, message.format(place), thread, earlier=earlier, help=hint)
