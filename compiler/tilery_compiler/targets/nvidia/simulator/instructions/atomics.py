"""`atom` and `red`. Threads that share an address take their turns in order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery_compiler.host_memory import turns
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.forms import SCOPE, SHARED, Run, form
from tilery_compiler.targets.nvidia.simulator.instructions.accesses import access_size, count
from tilery_compiler.targets.nvidia.simulator.instructions.floats import extreme
from tilery_compiler.targets.nvidia.simulator.instructions.integers import COMBINERS
from tilery_compiler.targets.nvidia.simulator.instructions.rounding import canonical, flushed
from tilery_compiler.targets.nvidia.simulator.operands import Operands, interleave, scatter
from tilery_compiler.targets.nvidia.simulator.syntax import TYPES

_Update = Callable[..., Array]
_INTEGER_UPDATES: dict[str, _Update] = {
    **COMBINERS,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.asarray(np.where(old == expected, new, old)),
}
_REST = f"global|{SHARED}|shared::cluster? relaxed|acquire|release|acq_rel? {SCOPE}?"


def update_for(name: str, *, is_float: bool, flushes: bool = False) -> _Update:
    if not is_float:
        return _INTEGER_UPDATES[name]
    if name != "add":
        return lambda old, value: canonical(extreme(name, False, old, value))
    if flushes:
        return lambda old, value: canonical(flushed(flushed(old) + flushed(value)))
    return lambda old, value: canonical(old + value)


@form(f"atom|red add|min|max|inc|dec u32|s32|u64|s64 {_REST}")
@form(f"atom|red and|or|xor|exch|cas b16|b32|b64 {_REST}")
def _scalar(operands: Operands, name: str, update: str, type: str, space: str, *_: str) -> Run:
    return _atomic(operands, name, update, type, 1, space)


@form(f"atom|red add f32|f64 {_REST}")
@form(f"atom|red add noftz f16|f16x2 {_REST}")
@form(f"atom|red add noftz bf16|bf16x2 {_REST}", since="sm_90")
def _float(operands: Operands, name: str, type: str, space: str, *_: str) -> Run:
    return _atomic(operands, name, "add", type, 1, space)


@form(f"atom|red add|min|max v2|v4|v8 f32|f16|f16x2|bf16|bf16x2 {_REST} noftz?", since="sm_90")
def _vector(
    operands: Operands, name: str, update: str, vector: str, type: str, space: str, *_: str
) -> Run:
    return _atomic(operands, name, update, type, int(vector[1:]), space)


def _atomic(
    operands: Operands, name: str, update_name: str, type: str, elements: int, space_name: str
) -> Run:
    size, element = access_size(elements, type), TYPES[type].element

    given = operands.take(2 + (name == "atom") + (update_name == "cas"))
    writers = operands.writers(given[0], elements, type) if name == "atom" else []
    target, *sources = given[name == "atom" :]
    address = operands.address(target)
    reads = [operands.readers(s, elements, f"b{8 * TYPES[type].size}") for s in sources]

    def run(batch: Batch) -> None:
        threads = batch.threads
        space, addresses = batch.resolve(space_name, address(batch))
        items, positions = space.locate_atomic(threads, addresses, size)
        values = [interleave([batch.pick(r(batch)) for r in parts]) for parts in reads]
        flushes = type == "f32" and space.name == "global"
        update = update_for(update_name, is_float=element.kind not in "iu", flushes=flushes)
        seen = items[positions]
        before = seen.copy()
        for turn in turns(positions):
            seen[turn] = old = items[positions[turn]]
            new = (value.view(items.dtype)[turn].view(element) for value in values)
            items[positions[turn]] = update(old.view(element), *new).view(items.dtype)
        if writers:
            scatter(batch, writers, batch.spread(seen))
        count(batch, space, "atomic", threads, addresses, size)
        # Blocks have the same shared addresses, but not the same positions.
        places = addresses if space.name == "global" else positions * size
        batch.changes += _difference(places, before, items[positions])
        if writers:
            batch.poll(space)

    return run


def _difference(addresses: Array, old: Array, new: Array) -> int:
    """What a checksum of memory gains. Taking a lock and releasing it add up to nothing."""
    if old.tobytes() == new.tobytes():
        return 0
    starts, firsts = np.unique(addresses, return_index=True)
    weights = (starts[:, None] + np.arange(old.itemsize)).ravel() * 0x2545F4914F6CDD1D
    steps = new[firsts].view(np.uint8).astype(np.int64) - old[firsts].view(np.uint8)
    return int(((weights ^ weights >> 32) & 2**32 - 1) @ steps)
