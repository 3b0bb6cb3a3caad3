"""The registers that a `wgmma` in flight holds, which nothing else may use until its wait."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import Run
from tilery_compiler.targets.nvidia.simulator.instructions.copies import AsyncGroups
from tilery_compiler.targets.nvidia.simulator.operands import Operands
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction


class _InFlight(NamedTuple):
    """The registers of a product that some threads have yet to wait for."""

    sums: set[int]
    factors: frozenset[int]
    threads: Array
    instruction: Instruction | None


class WgmmaGroups(AsyncGroups):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._in_flight: list[_InFlight] = []
        self._has_fenced = np.zeros(batch.size, np.bool_)
        #: The registers that were computed since the last fence: by which threads, and where.
        self._unfenced: dict[int, tuple[Array, Instruction | None]] = {}

    def fence(self) -> None:
        mask = self._batch.mask
        self._has_fenced |= mask
        if self._batch.writing is None:
            self._unfenced.clear()
        self._unfenced = {slot: (t & ~mask, by) for slot, (t, by) in self._unfenced.items()}

    def hold(self, sums: frozenset[int], factors: frozenset[int]) -> None:
        batch, mask = self._batch, self._batch.mask
        computed = [self._unfenced[slot] for slot in self._unfenced.keys() & (sums | factors)]
        for threads, by in [(~self._has_fenced, None), *computed]:
            if (bad := threads & mask).any():
                message = "starts a product on registers that no `wgmma.fence` has ordered"
                raise ThreadFault("missing-fence", message, int(bad.argmax()), earlier=by)
        # Products on the same accumulators queue up, but a factor must be there from the start.
        self._refuse_held(factors, ())
        product = _InFlight(set(sums), factors, mask.copy(), batch.clocks.instruction)
        threads = batch.threads
        self._in_flight = [*(each for each in self._in_flight if each.threads.any()), product]
        self.start(threads, lambda done: product.threads.put(threads[done], False))

    def compute(self, read: Collection[int], written: Collection[int]) -> None:
        self._refuse_held(read, written)
        made = self._batch.mask, self._batch.clocks.instruction
        self._unfenced.update(dict.fromkeys(written, made))

    def move(self, read: Collection[int], written: Collection[int]) -> None:
        """The assembler gives both sides one register, so a `mov` only extends what is held."""
        held = [product.sums for product in self._in_flight if not product.sums.isdisjoint(read)]
        for sums in held:
            sums.update(written)
        if not held:
            self._refuse_held((), written)

    def _refuse_held(self, read: Collection[int], written: Collection[int]) -> None:
        for sums, factors, threads, instruction in self._in_flight:
            if sums.isdisjoint(read) and sums.isdisjoint(written) and factors.isdisjoint(written):
                continue
            if (bad := threads & self._batch.mask).any():
                message = "uses a register that belongs to a product until its wait"
                hint = "`wgmma.wait_group` must stand between the two"
                thread = int(bad.argmax())
                raise ThreadFault("missing-wait", message, thread, earlier=instruction, help=hint)

    def wait(self, newest: int) -> None:
        super().wait(newest)
        self._in_flight = [product for product in self._in_flight if product.threads.any()]
        self._batch.clocks.join_warps(self._batch.threads[::WARP] // WARP)


def add_aliases(instructions: Sequence[Operands]) -> None:
    """Counts as held the registers into which held ones may be moved."""
    moves = [operands for operands in instructions if operands.instruction.name == "mov"]
    while spreading := [m for m in moves if m.read & m.held and m.written - m.held]:
        for move in spreading:
            move.held |= move.written


def checking_products(operands: Operands, run: Run) -> Run:
    """`run`, checked first if its instruction uses a register that some product holds."""
    read, written = operands.read & operands.held, operands.written & operands.held
    if not (read or written) or operands.instruction.name == "wgmma":
        return run
    check = WgmmaGroups.move if operands.instruction.name == "mov" else WgmmaGroups.compute

    def checked(batch: Batch) -> None:
        check(batch.unit(WgmmaGroups), read, written)
        run(batch)

    return checked
