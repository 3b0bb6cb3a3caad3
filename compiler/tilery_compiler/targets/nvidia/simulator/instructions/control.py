"""Jumps, fences and the barriers of a block."""

from __future__ import annotations

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import Fault
from tilery_compiler.targets.nvidia.simulator.instructions.forms import (
    SCOPE,
    Gate,
    Gated,
    Jump,
    Meaning,
    Run,
    form,
    without_operands,
)
from tilery_compiler.targets.nvidia.simulator.machine import Machine
from tilery_compiler.targets.nvidia.simulator.operands import Operands

_DIVERGENT = "divergent-barrier", "waits at a barrier that not all threads of its block reach"


@form("bra uni?")
def _branch(_uni: str) -> Meaning:
    return lambda operands: Jump(operands.label(operands.take(1)[0]))


@form("ret|exit")
def _exit(_name: str) -> Meaning:
    return without_operands(Jump(None))


@form("trap")
def _trap() -> Meaning:
    def run(machine: Machine) -> None:
        raise Fault("trap", "traps")

    return without_operands(run)


@form("membar cta|gl|sys")
@form("fence mbarrier_init release cluster", since="sm_90")
@form(f"fence sc|acq_rel|acquire|release? {SCOPE}")
def _fence(*_: str) -> Meaning:
    return without_operands(lambda machine: None)


@form("nanosleep u32")
def _sleep() -> Meaning:
    def bind(operands: Operands) -> Run:
        operands.reader(operands.take(1)[0], "u32")
        return lambda machine: setattr(machine, "polled", True)

    return bind


def _count_by_block(machine: Machine, threads: Array) -> Array:
    """For each thread, how many of `threads` its block has."""
    size = machine.launch.threads
    return np.asarray(threads.reshape(-1, size).sum(axis=1).repeat(size))


def _barrier(expected: int | None, after: Run | None = None) -> Gated:
    """All its threads must reach this very instruction, and none may have exited instead."""

    def opens(machine: Machine, threads: Array) -> Array:
        return np.asarray(_count_by_block(machine, threads) == (expected or machine.launch.threads))

    def run(machine: Machine) -> None:
        mask = machine.mask
        if machine.active is not None and (stuck := mask & ~opens(machine, mask)).any():
            raise Fault(*_DIVERGENT, int(stuck.argmax()))
        machine.clocks.join_blocks(mask[::WARP])
        if after:
            after(machine)

    return Gated(Gate(opens, _DIVERGENT, opens_for_all=expected is None), run)


@form("bar|barrier cta? sync aligned?")
def _synchronise(*_: str) -> Meaning:
    def bind(operands: Operands) -> Gated:
        number, *count = operands.take(1, optional=1)
        operands.number(number)
        return _barrier(operands.number(count[0]) if count else None)

    return bind


@form("bar|barrier red and|or|popc pred|u32 cta? aligned?")
def _reduce_block(_name: str, operation: str, type: str, *_: str) -> Meaning:
    def bind(operands: Operands) -> Gated:
        result, _, condition = operands.take(3)
        write, read = operands.writer(result, type), operands.reader(condition, "pred")

        def reduce(machine: Machine) -> None:
            count = _count_by_block(machine, read(machine)).astype(np.uint32)
            results = {"and": count == machine.launch.threads, "or": count > 0, "popc": count}
            write(machine, results[operation])

        return _barrier(None, reduce)

    return bind
