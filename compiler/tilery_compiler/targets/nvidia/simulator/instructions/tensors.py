"""`cp.async.bulk.tensor`: one thread has TMA move a box of an array.

In shared memory the box is dense, innermost axis first, and then swizzled. Elements outside the
array are read as padding, and are not written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.ptx.tensor_maps import MAP_ALIGNMENT, MAP_BYTES, TensorMap
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import SHARED, Action, Run, form
from tilery_compiler.targets.nvidia.simulator.instructions.accesses import count
from tilery_compiler.targets.nvidia.simulator.instructions.atomics import update_for
from tilery_compiler.targets.nvidia.simulator.instructions.copies import AsyncGroups
from tilery_compiler.targets.nvidia.simulator.instructions.mbarriers import Mbarriers
from tilery_compiler.targets.nvidia.simulator.memory import ITEMS
from tilery_compiler.targets.nvidia.simulator.operands import Operands
from tilery_compiler.targets.nvidia.simulator.shared import across_cluster, in_block, swizzled
from tilery_compiler.targets.nvidia.simulator.syntax import AddressOperand, Operand
from tilery_compiler.targets.nvidia.simulator.tensor_maps import unpack_map

_TENSOR = "async bulk tensor 1d|2d|3d|4d|5d global"
_BOX_ALIGNMENT = 128


class _Box(NamedTuple):
    thread: int
    map: TensorMap
    corner: list[int]
    #: The addresses in shared memory of its pieces of 16 bytes.
    pieces: Array
    #: Which elements lie within the array, and their addresses there.
    inside: Array
    addresses: Array

    def owners(self, accesses: Array) -> Array:
        return np.full(accesses.size, self.thread)


def _map_at(batch: Batch, thread: int, address: int) -> TensorMap:
    space, (start,) = batch.resolve("", np.array([address]))
    threads, pieces = np.full(MAP_BYTES // 16, thread), start + np.arange(0, MAP_BYTES, 16)
    space.check_alignment(threads, pieces[:1], MAP_ALIGNMENT)
    found = unpack_map(space.load(threads, pieces, 16).tobytes())
    if found is None or space.name not in ("parameter", "constant", "global"):
        message = f"finds no tensor map at {start:#x} of {space.name} memory"
        raise ThreadFault("tensor-map", message, thread)
    return found


def _box(thread: int, map: TensorMap, corner: list[int], start: int) -> _Box:
    size = map.element.size
    if len(corner) != len(map.sizes):
        message = f"gives {len(corner)} coordinates for a tensor map of {len(map.sizes)} axes"
        raise ThreadFault("tensor-map", message, thread)
    if map.swizzle not in (0, map.box[0] * size):
        raise ThreadFault("unconfirmed", "copies rows that are narrower than their swizzle", thread)
    if corner[0] * size % 16:
        message = f"copies a box that starts {corner[0] * size} bytes into its rows"
        hint = "along the last axis, a descriptor's offsets must be multiples of 16 bytes"
        raise ThreadFault("misaligned", message, thread, help=hint)
    inside, addresses = np.ones(1, np.bool_), np.array([map.address])
    axes = zip(corner, map.box, map.sizes, (size, *map.strides), strict=True)
    for first, length, extent, stride in axes:
        places = np.arange(first, first + length)[:, None]
        inside = (inside & (places >= 0) & (places < extent)).ravel()
        addresses = (addresses + places * stride).ravel()
    pieces = swizzled(start + np.arange(0, inside.size * size, 16), map.swizzle or 16)
    return _Box(thread, map, corner, pieces, inside, addresses[inside])


def _boxes(
    operands: Operands, rank: str, tensor: Operand, local: Operand
) -> Callable[[Batch], Iterator[_Box]]:
    """Reads the box of each active thread."""
    if not isinstance(tensor, AddressOperand) or len(tensor.coordinates) != int(rank[0]):
        raise BadPtx(f"expected a tensor map with {rank[0]} coordinates")
    map_address, box_address = operands.address(tensor), operands.address(local)
    coordinates = [operands.reader(name, "s32") for name in tensor.coordinates]

    def read(batch: Batch) -> Iterator[_Box]:
        threads, starts = batch.threads, box_address(batch)
        batch.shared.check_alignment(threads, starts, _BOX_ALIGNMENT)
        corners = np.array([batch.pick(coordinate(batch)) for coordinate in coordinates]).T
        columns = (column.tolist() for column in (threads, map_address(batch), corners, starts))
        for thread, address, corner, start in zip(*columns, strict=True):
            yield _box(thread, _map_at(batch, thread, address), corner, start)

    return read


def _fetch(batch: Batch, box: _Box) -> Array:
    element = box.map.element
    values = np.full(box.inside.size, np.nan if box.map.pads_with_nan else 0, element.numpy)
    if box.addresses.size:
        memory, owners = batch.launch.memory, box.owners(box.addresses)
        found = memory.load(owners, box.addresses, element.size)
        values.view(found.dtype)[box.inside] = found
        count(batch, memory, "load", owners, box.addresses, element.size)
    return values.view(ITEMS[16])


def _start_load(batch: Batch, box: _Box, data: Array, barrier: int, rank: int | None) -> None:
    """Into the thread's own block, or the same place in that of this `rank`."""
    shared, owners, pieces = batch.shared, box.owners(box.pieces), box.pieces
    if rank is not None:
        pieces, barriers = (
            across_cluster(in_block(np.asarray(x), rank)) for x in (pieces, barrier)
        )
        barrier = int(barriers)
    shared.check_fenced(owners, pieces, 16)
    land = partial(shared.end_write, shared.begin_write(owners, pieces, data), 16, batch.clocks.tma)
    batch.unit(Mbarriers).expect_copy(box.thread, barrier, data.nbytes, land)


_LOAD = f"cp {_TENSOR} mbarrier::complete_tx::bytes tile? L2::cache_hint?"


@form(f"{_LOAD} {SHARED}|shared::cluster", since="sm_90")
def _load(operands: Operands, rank: str, _tile: str, hint: str, _space: str) -> Run:
    local, tensor, barrier, *_ = operands.take(4 if hint else 3)
    boxes, barriers = _boxes(operands, rank, tensor, local), operands.address(barrier)

    def run(batch: Batch) -> None:
        for box, address in zip(boxes(batch), barriers(batch).tolist(), strict=True):
            _start_load(batch, box, _fetch(batch, box), address, None)

    return run


@form(f"{_LOAD} shared::cluster multicast::cluster", since="sm_90")
def _multicast(operands: Operands, rank: str, _tile: str, hint: str) -> Run:
    """A mask has a bit for each block that gets the box, and counts it at its own mbarrier."""
    local, tensor, barrier, targets, *_ = operands.take(5 if hint else 4)
    boxes, barriers = _boxes(operands, rank, tensor, local), operands.address(barrier)
    masks = operands.reader(targets, "u16")

    def run(batch: Batch) -> None:
        columns = barriers(batch).tolist(), batch.pick(masks(batch)).tolist()
        for box, address, mask in zip(boxes(batch), *columns, strict=True):
            data = _fetch(batch, box)
            for block in (bit for bit in range(mask.bit_length()) if mask >> bit & 1):
                _start_load(batch, box, data, address, block)

    return run


class _Reads(AsyncGroups):
    """The first half of a store, after which its shared memory is free."""

    def finish(self) -> None:
        self.refuse_open("starts a copy from shared memory, and exits before it ends")


class _Writes(AsyncGroups):
    def finish(self) -> None:
        self.end_all()


def _start_store(batch: Batch, box: _Box, update: str) -> None:
    if min(box.corner) < 0:
        message = f"stores a box at the negative offsets {box.corner[::-1]}"
        raise ThreadFault("out-of-bounds", message, box.thread)
    element, owners, thread = box.map.element, box.owners(box.pieces), np.array([box.thread])
    data, offsets = batch.shared.begin_read(owners, box.pieces, 16)
    batch.unit(_Reads).start(thread, lambda _: batch.shared.end_read(owners, offsets, 16))
    if not box.addresses.size:
        return
    values, memory = data.view(element.numpy)[box.inside], batch.launch.memory
    items, places = memory.locate(box.owners(box.addresses), box.addresses, element.size)
    count(batch, memory, "store", box.owners(box.addresses), box.addresses, element.size)

    def write(_: Array) -> None:
        held = items.view(element.numpy)
        combine = update_for(update or "exch", is_float=element.is_float and bool(update))
        held[places] = combine(held[places], values)
        batch.changes += 1

    batch.unit(_Writes).start(thread, write)


@form(f"cp reduce {_TENSOR} shared::cta bulk_group add|min|max|and|or|xor tile?", since="sm_90")
def _update(operands: Operands, rank: str, update: str, _tile: str) -> Run:
    boxes = _boxes(operands, rank, *operands.take(2))

    def run(batch: Batch) -> None:
        for box in boxes(batch):
            _start_store(batch, box, update)

    return run


@form(f"cp {_TENSOR} shared::cta bulk_group tile?", since="sm_90")
def _store(operands: Operands, rank: str, tile: str) -> Action:
    return _update(operands, rank, "", tile)


@form("cp async bulk commit_group", since="sm_90")
def _commit(operands: Operands) -> Action:
    def run(batch: Batch) -> None:
        batch.unit(_Reads).commit()
        batch.unit(_Writes).commit()

    return run


@form("cp async bulk wait_group read?", since="sm_90")
def _wait(operands: Operands, only_reads: str) -> Run:
    newest = operands.number(operands.take(1)[0])

    def run(batch: Batch) -> None:
        batch.unit(_Reads).wait(newest)
        if not only_reads:
            batch.unit(_Writes).wait(newest)

    return run


@form("prefetch tensormap param|const?", since="sm_90")
def _prefetch(operands: Operands, space: str) -> Run:
    operands.address(operands.take(1)[0])
    return lambda batch: None


@form("fence proxy async global|shared::cta|shared::cluster?", since="sm_90")
def _fence_proxy(operands: Operands, space: str) -> Action:
    def run(batch: Batch) -> None:
        if space != "global":
            batch.clocks.fence_proxy(batch.threads)

    return run
