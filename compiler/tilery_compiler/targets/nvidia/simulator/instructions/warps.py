"""Instructions in which the lanes of a warp work together, and so wait for one another."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.forms import (
    Action,
    Gate,
    Gated,
    Run,
    collective,
    form,
)
from tilery_compiler.targets.nvidia.simulator.instructions.integers import COMBINERS
from tilery_compiler.targets.nvidia.simulator.memory import poison
from tilery_compiler.targets.nvidia.simulator.operands import Operands, Reader
from tilery_compiler.targets.nvidia.simulator.syntax import Operand

_DIVERGENT = "divergent-warp", "waits for lanes of its warp that do not come"
_ALL = 0xFFFF_FFFF
_LANES = np.arange(WARP, dtype=np.uint32)


def _ballot(mask: Array) -> Array:
    """For each thread, a bit for every lane of its warp that is in `mask`."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(WARP)


def aligned(run: Run, threads: int = WARP) -> Gated:
    """An instruction that every thread of a warp, or of a group of warps, must run together."""
    gate = Gate(lambda _, mask: mask.reshape(-1, threads).all(axis=1).repeat(threads), _DIVERGENT)
    return collective(gate, run)


def _among(operands: Operands, members: Operand, run: Callable[[Batch, Reader], None]) -> Gated:
    """An instruction that names its lanes. Those that have exited are not waited for."""
    named = operands.reader(members, "b32")

    def opens(batch: Batch, mask: Array) -> Array:
        return np.asarray(named(batch) & _ballot(batch.alive & ~mask) == 0)

    return collective(Gate(opens, _DIVERGENT), lambda batch: run(batch, named))


@form("bar warp sync")
def _synchronise_warp(operands: Operands) -> Action:
    def run(batch: Batch, named: Reader) -> None:
        is_whole = batch.mask & (named(batch) == _ALL)
        batch.clocks.join_warps(np.flatnonzero(is_whole[::WARP]))

    return _among(operands, operands.take(1)[0], run)


def _source_lanes(mode: str, lane: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The lane that each reads, and whether that lies within its segment of the warp."""
    b, segment = b & 31, c >> 8 & 31
    limit = lane & segment | c & 31 & ~segment
    if mode == "up":
        return lane - b, lane - b >= limit
    source = {"down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
    return source, source <= limit


@form("shfl sync up|down|bfly|idx b32")
def _shuffle(operands: Operands, mode: str) -> Gated:
    results, value, *controls, members = operands.take(5)
    names, read = operands.parts(results), operands.reader(value, "b32")
    write = operands.writer(names[0], "b32")
    write_valid = operands.writer(names[1] if len(names) > 1 else "_", "pred")
    b, c = (operands.reader(control, "s32") for control in controls)

    def run(batch: Batch, _named: Reader) -> None:
        threads = batch.all_threads
        lane = threads & 31
        source, valid = _source_lanes(mode, lane, b(batch), c(batch))
        source = threads + (source - lane) * valid
        values = read(batch)
        if batch.active is not None:
            values = np.where(batch.active, values, poison(1, values.dtype))
        write(batch, values.take(source))
        write_valid(batch, valid)

    return _among(operands, members, run)


def _across(
    operands: Operands, result: str, source: str, combine: Callable[[Array, Array], Array]
) -> Gated:
    """`combine` gets each thread's value, and the bits of the lanes that take part with it."""

    destination, value, members = operands.take(3)
    write, read = operands.writer(destination, result), operands.reader(value, source)

    def run(batch: Batch, named: Reader) -> None:
        write(batch, combine(read(batch), named(batch) & _ballot(batch.mask)))

    return _among(operands, members, run)


_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda ayes, lanes: ayes,
    "all": np.equal,
    "any": lambda ayes, lanes: ayes != 0,
    "uni": lambda ayes, lanes: (ayes == 0) | (ayes == lanes),
}


@form("vote sync all|any|uni|ballot pred|b32")
def _vote(operands: Operands, mode: str, type: str) -> Action:
    return _across(
        operands, type, "pred", lambda votes, lanes: _VOTES[mode](_ballot(votes) & lanes, lanes)
    )


@form("redux sync add|min|max u32|s32")
def _reduce(operands: Operands, name: str, type: str) -> Action:
    def combine(values: Array, lanes: Array) -> Array:
        limits, rows = np.iinfo(values.dtype), values.reshape(-1, WARP)
        neutral = {"min": limits.max, "and": limits.max, "max": limits.min}.get(name, 0)
        if (lanes == _ALL).all():
            return np.asarray(COMBINERS[name].reduce(rows, 1, values.dtype).repeat(WARP))
        terms = np.where(lanes[:, None] >> _LANES & 1, rows.repeat(WARP, axis=0), neutral)
        return np.asarray(COMBINERS[name].reduce(terms, 1, values.dtype))

    return _across(operands, type, type, combine)


@form("redux sync and|or|xor b32")
def _reduce_bits(operands: Operands, name: str) -> Action:
    return _reduce(operands, name, "b32")


@form("activemask b32")
def _active_mask(operands: Operands) -> Run:
    write = operands.writer(operands.take(1)[0], "b32")
    return lambda batch: write(batch, _ballot(batch.mask))


@form("elect sync", since="sm_90")
def _elect(operands: Operands) -> Gated:
    results, members = operands.take(2)
    lane, is_chosen = operands.parts(results, 2)
    write_lane, write_chosen = operands.writer(lane, "b32"), operands.writer(is_chosen, "pred")

    def run(batch: Batch, named: Reader) -> None:
        lanes: Array = named(batch) & _ballot(batch.mask)
        leader = np.bitwise_count((lanes & -lanes) - 1).astype(np.uint32)
        write_lane(batch, leader)
        write_chosen(batch, leader == batch.all_threads % WARP)

    return _among(operands, members, run)
