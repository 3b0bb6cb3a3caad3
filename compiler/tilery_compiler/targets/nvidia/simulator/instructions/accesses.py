"""Loads and stores. Threads run in step, so caches and orderings change nothing."""

from __future__ import annotations

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx
from tilery_compiler.targets.nvidia.simulator.forms import (
    BITS,
    INTEGER,
    SCOPE,
    SHARED,
    Run,
    form,
    lanewise,
)
from tilery_compiler.targets.nvidia.simulator.memory import ITEMS, StateSpace
from tilery_compiler.targets.nvidia.simulator.operands import Operands, interleave, scatter
from tilery_compiler.targets.nvidia.simulator.ordering import ProgramOrder
from tilery_compiler.targets.nvidia.simulator.syntax import TYPES

_TYPE = f"{BITS}|{INTEGER}|b8|u8|s8|f32|f64"
_WRITABLE = f"global|{SHARED}|shared::cluster|local"
_EVICTION = "|".join(
    f"L1::{policy}" for policy in ("evict_normal", "evict_first", "evict_last", "no_allocate")
)
PREFETCH = "L2::64B|L2::128B|L2::256B"


def count(
    batch: Batch, space: StateSpace, verb: str, threads: Array, addresses: Array, size: int
) -> None:
    """Enters an access in the profile, if one is being taken."""
    if (profile := batch.launch.profile) and (instruction := batch.clocks.instruction):
        profile.count((instruction, space.name, verb, size), threads, addresses)


def access_size(elements: int, type: str) -> int:
    """The bytes of one thread's access."""
    if (size := elements * TYPES[type].size) not in ITEMS:
        raise BadPtx("an access has at most 16 bytes")
    return size


def _note(batch: Batch, space: StateSpace, verb: str, addresses: Array, size: int) -> None:
    """Enters an access by the active threads in the profile and in the program's order."""
    threads = batch.threads
    count(batch, space, verb, threads, addresses, size)
    if batch.launch.keeps_order and space is batch.launch.memory:
        batch.unit(ProgramOrder).note(threads, addresses, size, is_store=verb == "store")


@form(
    f"ld {_WRITABLE}|const|param? v2|v4? {_TYPE} weak|volatile|relaxed|acquire? "
    f"L2::cache_hint? {SCOPE}? ca|cg|cs|lu|cv? nc? {_EVICTION}? {PREFETCH}?"
)
def _load(
    operands: Operands, space_name: str, vector: str, type: str, order: str, hint: str, *_: str
) -> Run:
    size = access_size(elements := int(vector[1:] or 1), type)
    results, source = operands.take(3 if hint else 2)[:2]
    writers = operands.writers(results, elements, type, wider=True)
    address = operands.address(source)

    def run(batch: Batch) -> None:
        space, addresses = batch.resolve(space_name, address(batch))
        scatter(batch, writers, batch.spread(space.load(batch.threads, addresses, size)))
        _note(batch, space, "load", addresses, size)
        if order not in ("", "weak"):
            batch.poll(space)

    return run


@form(
    f"st {_WRITABLE}? v2|v4? {_TYPE} L2::cache_hint? weak|volatile|relaxed|release? "
    f"{SCOPE}? wb|cg|cs|wt? {_EVICTION}?"
)
def _store(operands: Operands, space_name: str, vector: str, type: str, hint: str, *_: str) -> Run:
    size = access_size(elements := int(vector[1:] or 1), type)
    target, values = operands.take(3 if hint else 2)[:2]
    reads = operands.readers(values, elements, type, wider=True)
    address = operands.address(target)

    def run(batch: Batch) -> None:
        space, addresses = batch.resolve(space_name, address(batch))
        data = interleave([batch.pick(read(batch)) for read in reads])
        space.store(batch.threads, addresses, data.view(ITEMS[size]))
        _note(batch, space, "store", addresses, size)
        # A block that spins on a lock passes what it saw through shared memory each time.
        batch.changes += space is not batch.shared

    return run


@form("createpolicy fractional L2::evict_first|L2::evict_last|L2::evict_normal b64")
def _cache_policy(operands: Operands, _priority: str) -> Run:
    return lanewise(operands, lambda fraction: fraction.astype(ITEMS[8]), "b64", "f32")
