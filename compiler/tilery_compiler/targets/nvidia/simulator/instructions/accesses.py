"""Loads and stores. Threads run in step, so caches and orderings change nothing."""

from __future__ import annotations

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx
from tilery_compiler.targets.nvidia.simulator.instructions.forms import (
    BITS,
    INTEGER,
    SCOPE,
    SHARED,
    Meaning,
    Run,
    form,
    lanewise,
)
from tilery_compiler.targets.nvidia.simulator.machine import Machine
from tilery_compiler.targets.nvidia.simulator.memory import ITEMS, Space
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
    machine: Machine, space: Space, verb: str, threads: Array, addresses: Array, size: int
) -> None:
    """Enters an access in the profile, if one is being taken."""
    if (profile := machine.launch.profile) and (instruction := machine.clocks.instruction):
        profile.count((instruction, space.name, verb, size), threads, addresses)


def access_size(elements: int, type: str) -> int:
    """The bytes of one thread's access."""
    if (size := elements * TYPES[type].size) not in ITEMS:
        raise BadPtx("an access has at most 16 bytes")
    return size


def _note(machine: Machine, space: Space, verb: str, addresses: Array, size: int) -> None:
    """Enters an access by the active threads in the profile and in the program's order."""
    threads = machine.threads
    count(machine, space, verb, threads, addresses, size)
    if machine.launch.keeps_order and space is machine.launch.memory:
        machine.unit(ProgramOrder).note(threads, addresses, size, is_store=verb == "store")


@form(
    f"ld {_WRITABLE}|const|param? v2|v4? {_TYPE} weak|volatile|relaxed|acquire? "
    f"L2::cache_hint? {SCOPE}? ca|cg|cs|lu|cv? nc? {_EVICTION}? {PREFETCH}?"
)
def _load(space_name: str, vector: str, type: str, order: str, hint: str, *_: str) -> Meaning:
    size = access_size(elements := int(vector[1:] or 1), type)

    def bind(operands: Operands) -> Run:
        results, source, *_ = operands.take(3 if hint else 2)
        writers = operands.writers(results, elements, type, wider=True)
        address = operands.address(source)

        def run(machine: Machine) -> None:
            space, addresses = machine.resolve(space_name, address(machine))
            scatter(machine, writers, machine.spread(space.load(machine.threads, addresses, size)))
            _note(machine, space, "load", addresses, size)
            if order not in ("", "weak"):
                machine.poll(space)

        return run

    return bind


@form(
    f"st {_WRITABLE}? v2|v4? {_TYPE} L2::cache_hint? weak|volatile|relaxed|release? "
    f"{SCOPE}? wb|cg|cs|wt? {_EVICTION}?"
)
def _store(space_name: str, vector: str, type: str, hint: str, *_: str) -> Meaning:
    size = access_size(elements := int(vector[1:] or 1), type)

    def bind(operands: Operands) -> Run:
        target, values, *_ = operands.take(3 if hint else 2)
        reads = operands.readers(values, elements, type, wider=True)
        address = operands.address(target)

        def run(machine: Machine) -> None:
            space, addresses = machine.resolve(space_name, address(machine))
            data = interleave([machine.pick(read(machine)) for read in reads])
            space.store(machine.threads, addresses, data.view(ITEMS[size]))
            _note(machine, space, "store", addresses, size)
            # A block that spins on a lock passes what it saw through shared memory each time.
            machine.changes += space is not machine.shared

        return run

    return bind


@form("createpolicy fractional L2::evict_first|L2::evict_last|L2::evict_normal b64")
def _cache_policy(_priority: str) -> Meaning:
    return lanewise(lambda fraction: fraction.astype(ITEMS[8]), "b64", "f32")
