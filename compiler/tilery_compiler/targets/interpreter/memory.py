"""Loads, stores and atomics on real addresses, each checked before it is touched.

A pointer may reach only the arguments from which it derives. One made from an integer may reach
whatever the process has mapped, since a table of pointers can name arrays that are not arguments.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tilery_compiler.backend import BoundedPointer, Grid
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.host_memory import items_at, turns
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, OpDef, Operation, Value
from tilery_compiler.ir.numerics import bits_of
from tilery_compiler.ir.types import BOOL, Array, DType
from tilery_compiler.targets.interpreter import faults
from tilery_compiler.targets.interpreter.overflow import Wrapped
from tilery_compiler.targets.interpreter.races import RaceDetector

_UPDATES = {kind.name: kind for kind in (ops.ADD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR)}


class Cells:
    """The elements at `addresses`, which are known to be valid."""

    def __init__(self, addresses: Array, dtype: DType) -> None:
        self.dtype = dtype
        first, last = (int(addresses.min()), int(addresses.max())) if addresses.size else (1, 1)
        self.offsets = (addresses - first).astype(np.intp)
        # An element starts at every byte, because a cast pointer need not be aligned.
        self._bits = items_at(first, last - first + 1, np.dtype(f"u{dtype.size}"), 1)

    def read(self, lanes: Array | slice = slice(None)) -> Array:
        bits = self._bits[self.offsets[lanes]]
        return bits != 0 if self.dtype is BOOL else bits.view(self.dtype.numpy)

    def write(self, values: Array, lanes: Array | slice = slice(None)) -> None:
        self._bits[self.offsets[lanes]] = bits_of(values)

    def hold(self, values: Array) -> Array:
        """Whether each already has the bits of its value."""
        return np.asarray(self._bits[self.offsets] == bits_of(values))


class AddressSpace:
    """The memory of one launch. `origins` gives the parameters from which a pointer derives.

    With `races`, it looks for every fault that it knows. Without, it only keeps the process safe.
    """

    def __init__(
        self,
        memories: Mapping[Value, BoundedPointer],
        origins: Callable[[Value], Collection[Value | None]],
        races: RaceDetector | None,
    ) -> None:
        self.memories = memories
        self._origins = origins
        self._races = races

    def reach(
        self, op: Operation, args: Sequence[Array], place: Grid, wrapped: Wrapped | None
    ) -> Cells:
        """The cells of the active lanes of the access `op`. Raises `KernelError` for a bad one."""
        (pointers, mask, *data), origins = args, self._origins(op.args[0])
        reachable = {
            param.name or f"pointer {number}": memory
            for number, (param, memory) in enumerate(self.memories.items())
            if param in origins
        }
        access = faults.AccessRun(op, place, pointers, mask, reachable)
        if wrapped:
            faults.check_overflow(access, wrapped)
        if self._races and None not in origins:
            faults.check_views(access)
        else:
            _check_safe(access, may_be_anywhere=None in origins)
        cells = Cells(access.addresses, op.args[0].pointee)
        if self._races:
            if race := self._races.access(op, access.addresses, lambda: cells.hold(data[0][mask])):
                raise faults.race_error(access, race)
            faults.check_written(access)
        return cells


def _check_safe(access: faults.AccessRun, *, may_be_anywhere: bool) -> None:
    op, addresses = access.op, access.addresses
    valid = np.zeros(addresses.shape, bool)
    for memory in access.memories.values():
        valid |= (addresses >= memory.start) & (addresses <= memory.stop - access.size)
    if may_be_anywhere:
        valid[~valid] = _mapped(addresses[~valid], access.size, write=op.kind in ops.WRITERS)
    if valid.all():
        return
    bad = int(np.argmin(valid))
    if not may_be_anywhere:
        raise access.outside(bad)
    target = f"the address {int(addresses[bad]):#x}, which this process may not access in that way"
    raise KernelError("out-of-bounds", f"{access.name(bad)} reaches {target}", op.span)


def _mapped(addresses: Array, size: int, *, write: bool) -> Array:
    """Whether the process may access `size` bytes at each address."""
    ends = np.concatenate([addresses, addresses + (size - 1)])
    _, firsts, pages = np.unique(ends // mmap.PAGESIZE, return_index=True, return_inverse=True)
    allowed = np.array([_probe(int(address), write) for address in ends[firsts]], bool)
    return np.asarray(allowed[pages].reshape(2, -1).all(axis=0))


def _probe(address: int, write: bool) -> bool:
    """Passes one byte through a pipe: the system refuses a bad address, where we would crash."""
    byte = memoryview((ctypes.c_char * 1).from_address(address))
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as source, open(writer, "wb", buffering=0) as sink:
        try:
            return bool(address and sink.write(byte) and (not write or source.readinto(byte)))
        except OSError:
            return False


def _load(op: Operation, cells: Cells, mask: Array, other: Array) -> list[Array]:
    result = other.copy()
    result[mask] = cells.read()
    return [result]


def _store(op: Operation, cells: Cells, mask: Array, values: Array) -> list[Array]:
    cells.write(values[mask])
    return []


def _atomic(op: Operation, cells: Cells, mask: Array, *data: Array) -> list[Array]:
    operands = [values[mask] for values in data]
    seen = np.empty_like(operands[0])
    for lanes in turns(cells.offsets):
        seen[lanes] = old = cells.read(lanes)
        cells.write(_updated(op, old, *(values[lanes] for values in operands)), lanes)
    result = np.zeros(mask.shape, seen.dtype)
    result[mask] = seen
    return [result]


def _updated(op: Operation, old: Array, *operands: Array) -> Array:
    if op.kind is ops.ATOMIC_CAS:
        expected, new = operands
        return np.where(bits_of(old) == bits_of(expected), new, old)
    (value,), update, dtype = operands, op.attrs["update"], op.result.dtype
    if update == "exchange":
        return value
    if dtype.is_float and update in ("min", "max"):
        return np.where((_rank(value) < _rank(old)) == (update == "min"), value, old)
    (step,) = Builder(Block(), op.span).combiner(_UPDATES[update], dtype).ops
    assert step.kind.evaluate
    return step.kind.evaluate(step, [old, value])


def _rank(floats: Array) -> Array:
    """Integers that order `floats` by sign and magnitude."""
    signed = floats.view(f"i{floats.itemsize}")
    return np.where(signed < 0, signed ^ np.iinfo(signed.dtype).max, signed)


#: Each takes the op, its active cells, its mask and its other operands.
ACCESSES: dict[OpDef, Callable[..., list[Array]]] = {
    ops.LOAD: _load,
    ops.STORE: _store,
    ops.ATOMIC: _atomic,
    ops.ATOMIC_CAS: _atomic,
}
