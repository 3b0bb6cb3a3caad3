"""Loads and stores. Threads run in step, so caches and orderings change nothing."""

from __future__ import annotations

from tilery_compiler.ir.types import Array
from tilery_compiler.simulator.faults import BadPtx
from tilery_compiler.simulator.instructions.forms import (
    BITS,
    INTEGER,
    SCOPE,
    SHARED,
    Meaning,
    Run,
    form,
    lanewise,
)
from tilery_compiler.simulator.machine import Machine
from tilery_compiler.simulator.memory import ITEMS, Space
from tilery_compiler.simulator.operands import Operands, interleave, scatter
from tilery_compiler.simulator.ordering import ProgramOrder
from tilery_compiler.simulator.syntax import TYPES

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


def _shape(vector: str, type: str) -> tuple[int, int]:
    """The elements and the bytes of one thread's access."""
    elements = int(vector[1:] or 1)
    if elements * TYPES[type].size not in ITEMS:
        raise BadPtx("an access has at most 16 bytes")
    return elements, elements * TYPES[type].size


@form(
    f"ld {_WRITABLE}|const|param? v2|v4? {_TYPE} weak|volatile|relaxed|acquire? "
    f"L2::cache_hint? {SCOPE}? ca|cg|cs|lu|cv? nc? {_EVICTION}? {PREFETCH}?"
)
def _load(space_name: str, vector: str, type: str, order: str, hint: str, *_: str) -> Meaning:
    elements, size = _shape(vector, type)

    def bind(operands: Operands) -> Run:
        results, source, *_ = operands.take(3 if hint else 2)
        writers = [operands.writer(r, type, wider=True) for r in operands.parts(results, elements)]
        address = operands.address(source)

        def run(machine: Machine) -> None:
            threads, (space, addresses) = (
                machine.threads,
                machine.resolve(space_name, address(machine)),
            )
            scatter(machine, writers, machine.spread(space.load(threads, addresses, size)))
            count(machine, space, "load", threads, addresses, size)
            if machine.launch.keeps_order and space is machine.launch.memory:
                machine.unit(ProgramOrder).note(threads, addresses, size, is_store=False)
            machine.polled |= order not in ("", "weak")

        return run

    return bind


@form(
    f"st {_WRITABLE}? v2|v4? {_TYPE} L2::cache_hint? weak|volatile|relaxed|release? "
    f"{SCOPE}? wb|cg|cs|wt? {_EVICTION}?"
)
def _store(space_name: str, vector: str, type: str, hint: str, *_: str) -> Meaning:
    elements, size = _shape(vector, type)

    def bind(operands: Operands) -> Run:
        target, values, *_ = operands.take(3 if hint else 2)
        reads = [operands.reader(v, type, wider=True) for v in operands.parts(values, elements)]
        address = operands.address(target)

        def run(machine: Machine) -> None:
            threads, (space, addresses) = (
                machine.threads,
                machine.resolve(space_name, address(machine)),
            )
            data = interleave([machine.pick(read(machine)) for read in reads])
            space.store(threads, addresses, data.view(ITEMS[size]))
            count(machine, space, "store", threads, addresses, size)
            if machine.launch.keeps_order and space is machine.launch.memory:
                machine.unit(ProgramOrder).note(threads, addresses, size, is_store=True)
            # A block that spins on a lock passes what it saw through shared memory each time.
            machine.changes += space is not machine.shared

        return run

    return bind


@form("createpolicy fractional L2::evict_first|L2::evict_last|L2::evict_normal b64")
def _cache_policy(_priority: str) -> Meaning:
    return lanewise(lambda fraction: fraction.astype(ITEMS[8]), "b64", "f32")
