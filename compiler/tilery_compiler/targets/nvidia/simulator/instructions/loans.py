"""The registers that `wgmma` borrows, which nothing else may use until its wait."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import Fault
from tilery_compiler.targets.nvidia.simulator.instructions.copies import Groups
from tilery_compiler.targets.nvidia.simulator.instructions.forms import Run
from tilery_compiler.targets.nvidia.simulator.machine import Machine
from tilery_compiler.targets.nvidia.simulator.operands import Operands
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction


class _Loan(NamedTuple):
    """The registers of a product that some threads have yet to wait for."""

    sums: set[int]
    factors: frozenset[int]
    threads: Array
    instruction: Instruction | None


class Products(Groups):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._loans: list[_Loan] = []
        self._has_fenced = np.zeros(machine.size, np.bool_)
        #: The registers that were computed since the last fence: by which threads, and where.
        self._unfenced: dict[int, tuple[Array, Instruction | None]] = {}

    def fence(self) -> None:
        mask = self._machine.mask
        self._has_fenced |= mask
        if self._machine.writing is None:
            self._unfenced.clear()
        self._unfenced = {slot: (t & ~mask, by) for slot, (t, by) in self._unfenced.items()}

    def borrow(self, sums: frozenset[int], factors: frozenset[int]) -> None:
        machine, mask = self._machine, self._machine.mask
        computed = [self._unfenced[slot] for slot in self._unfenced.keys() & (sums | factors)]
        for threads, by in [(~self._has_fenced, None), *computed]:
            if (bad := threads & mask).any():
                message = "starts a product on registers that no `wgmma.fence` has ordered"
                raise Fault("missing-fence", message, int(bad.argmax()), earlier=by)
        # Products on the same accumulators queue up, but a factor must be there from the start.
        self._refuse_lent(factors, ())
        loan = _Loan(set(sums), factors, mask.copy(), machine.clocks.instruction)
        threads = machine.threads
        self._loans = [*(loan for loan in self._loans if loan.threads.any()), loan]
        self.start(threads, lambda done: loan.threads.put(threads[done], False))

    def compute(self, read: Collection[int], written: Collection[int]) -> None:
        self._refuse_lent(read, written)
        made = self._machine.mask, self._machine.clocks.instruction
        self._unfenced.update(dict.fromkeys(written, made))

    def move(self, read: Collection[int], written: Collection[int]) -> None:
        """The assembler gives both sides one register, so a `mov` only passes a loan on."""
        lent = [loan.sums for loan in self._loans if not loan.sums.isdisjoint(read)]
        for sums in lent:
            sums.update(written)
        if not lent:
            self._refuse_lent((), written)

    def _refuse_lent(self, read: Collection[int], written: Collection[int]) -> None:
        for sums, factors, threads, instruction in self._loans:
            if sums.isdisjoint(read) and sums.isdisjoint(written) and factors.isdisjoint(written):
                continue
            if (bad := threads & self._machine.mask).any():
                message = "uses a register that belongs to a product until its wait"
                hint = "`wgmma.wait_group` must stand between the two"
                thread = int(bad.argmax())
                raise Fault("missing-wait", message, thread, earlier=instruction, help=hint)

    def wait(self, newest: int) -> None:
        super().wait(newest)
        self._loans = [loan for loan in self._loans if loan.threads.any()]
        self._machine.clocks.join_warps(self._machine.threads[::WARP] // WARP)


def add_aliases(instructions: Sequence[Operands]) -> None:
    """Counts as borrowed the registers into which borrowed ones may be moved."""
    moves = [operands for operands in instructions if operands.instruction.name == "mov"]
    while spreading := [m for m in moves if m.read & m.borrowed and m.written - m.borrowed]:
        for move in spreading:
            move.borrowed |= move.written


def minding_products(operands: Operands, run: Run) -> Run:
    """`run`, checked first if its instruction uses a register that some product borrows."""
    read, written = operands.read & operands.borrowed, operands.written & operands.borrowed
    if not (read or written) or operands.instruction.name == "wgmma":
        return run
    check = Products.move if operands.instruction.name == "mov" else Products.compute

    def checked(machine: Machine) -> None:
        check(machine.unit(Products), read, written)
        run(machine)

    return checked
