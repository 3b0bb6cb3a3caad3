"""Instructions in which the lanes of a warp work together, and so wait for one another."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import Fault
from tilery_compiler.targets.nvidia.simulator.instructions.forms import (
    Gate,
    Gated,
    Meaning,
    Run,
    form,
)
from tilery_compiler.targets.nvidia.simulator.instructions.integers import COMBINERS
from tilery_compiler.targets.nvidia.simulator.machine import Machine
from tilery_compiler.targets.nvidia.simulator.memory import poison
from tilery_compiler.targets.nvidia.simulator.operands import Operands, Reader
from tilery_compiler.targets.nvidia.simulator.syntax import Operand

_DIVERGENT = "divergent-warp", "waits for lanes of its warp that do not come"
_ALL = 0xFFFF_FFFF
_LANES = np.arange(WARP, dtype=np.uint32)


def _ballot(mask: Array) -> Array:
    """For each thread, a bit for every lane of its warp that is in `mask`."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(WARP)


def _collective(opens: Callable[[Machine, Array], Array], run: Run) -> Gated:
    def checked(machine: Machine) -> None:
        # A guard may have switched off lanes that the gate let through.
        active = machine.active
        if active is not None and (stuck := active & ~opens(machine, active)).any():
            raise Fault(*_DIVERGENT, int(stuck.argmax()))
        run(machine)

    return Gated(Gate(opens, _DIVERGENT), checked)


def aligned(run: Run, threads: int = WARP) -> Gated:
    """An instruction that every thread of a warp, or of a group of warps, must run together."""
    return _collective(lambda _, mask: mask.reshape(-1, threads).all(axis=1).repeat(threads), run)


def _among(operands: Operands, members: Operand, run: Callable[[Machine, Reader], None]) -> Gated:
    """An instruction that names its lanes. Those that have exited are not waited for."""
    named = operands.reader(members, "b32")

    def opens(machine: Machine, mask: Array) -> Array:
        return np.asarray(named(machine) & _ballot(machine.alive & ~mask) == 0)

    return _collective(opens, lambda machine: run(machine, named))


@form("bar warp sync")
def _synchronise_warp() -> Meaning:
    def run(machine: Machine, named: Reader) -> None:
        is_whole = machine.mask & (named(machine) == _ALL)
        machine.clocks.join_warps(np.flatnonzero(is_whole[::WARP]))

    return lambda operands: _among(operands, operands.take(1)[0], run)


def _source_lanes(mode: str, lane: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The lane that each reads, and whether that lies within its segment of the warp."""
    b, segment = b & 31, c >> 8 & 31
    limit = lane & segment | c & 31 & ~segment
    if mode == "up":
        return lane - b, lane - b >= limit
    source = {"down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
    return source, source <= limit


@form("shfl sync up|down|bfly|idx b32")
def _shuffle(mode: str) -> Meaning:
    def bind(operands: Operands) -> Gated:
        results, value, *controls, members = operands.take(5)
        names, read = operands.parts(results), operands.reader(value, "b32")
        write = operands.writer(names[0], "b32")
        write_valid = operands.writer(names[1] if len(names) > 1 else "_", "pred")
        b, c = (operands.reader(control, "s32") for control in controls)

        def run(machine: Machine, _named: Reader) -> None:
            threads = machine.all_threads
            lane = threads & 31
            source, valid = _source_lanes(mode, lane, b(machine), c(machine))
            source = threads + (source - lane) * valid
            values = read(machine)
            if machine.active is not None:
                values = np.where(machine.active, values, poison(1, values.dtype))
            write(machine, values.take(source))
            write_valid(machine, valid)

        return _among(operands, members, run)

    return bind


def _across(result: str, source: str, combine: Callable[[Array, Array], Array]) -> Meaning:
    """`combine` gets each thread's value, and the bits of the lanes that take part with it."""

    def bind(operands: Operands) -> Gated:
        destination, value, members = operands.take(3)
        write, read = operands.writer(destination, result), operands.reader(value, source)

        def run(machine: Machine, named: Reader) -> None:
            write(machine, combine(read(machine), named(machine) & _ballot(machine.mask)))

        return _among(operands, members, run)

    return bind


_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda ayes, lanes: ayes,
    "all": np.equal,
    "any": lambda ayes, lanes: ayes != 0,
    "uni": lambda ayes, lanes: (ayes == 0) | (ayes == lanes),
}


@form("vote sync all|any|uni|ballot pred|b32")
def _vote(mode: str, type: str) -> Meaning:
    return _across(type, "pred", lambda votes, lanes: _VOTES[mode](_ballot(votes) & lanes, lanes))


@form("redux sync add|min|max u32|s32")
def _reduce(name: str, type: str) -> Meaning:
    def combine(values: Array, lanes: Array) -> Array:
        limits, rows = np.iinfo(values.dtype), values.reshape(-1, WARP)
        neutral = {"min": limits.max, "and": limits.max, "max": limits.min}.get(name, 0)
        if (lanes == _ALL).all():
            return np.asarray(COMBINERS[name].reduce(rows, 1, values.dtype).repeat(WARP))
        terms = np.where(lanes[:, None] >> _LANES & 1, rows.repeat(WARP, axis=0), neutral)
        return np.asarray(COMBINERS[name].reduce(terms, 1, values.dtype))

    return _across(type, type, combine)


@form("redux sync and|or|xor b32")
def _reduce_bits(name: str) -> Meaning:
    return _reduce(name, "b32")


@form("activemask b32")
def _active_mask() -> Meaning:
    def bind(operands: Operands) -> Run:
        write = operands.writer(operands.take(1)[0], "b32")
        return lambda machine: write(machine, _ballot(machine.mask))

    return bind


@form("elect sync", since="sm_90")
def _elect() -> Meaning:
    def bind(operands: Operands) -> Gated:
        results, members = operands.take(2)
        lane, is_chosen = operands.parts(results, 2)
        write_lane, write_chosen = operands.writer(lane, "b32"), operands.writer(is_chosen, "pred")

        def run(machine: Machine, named: Reader) -> None:
            lanes: Array = named(machine) & _ballot(machine.mask)
            leader = np.bitwise_count((lanes & -lanes) - 1).astype(np.uint32)
            write_lane(machine, leader)
            write_chosen(machine, leader == machine.all_threads % WARP)

        return _among(operands, members, run)

    return bind
