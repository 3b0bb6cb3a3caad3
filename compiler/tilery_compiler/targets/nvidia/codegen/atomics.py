"""A thread's share of an atomic op. LLVM's own atomics would lose their order and scope."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import F32
from tilery_compiler.llvm.atomics import retry, updated
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.floats import to_bits
from tilery_compiler.llvm.types import from_memory, to_memory
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.codegen.thread import Thread, listed, pack, unpack


class Neighbours(NamedTuple):
    """Neighbours in memory, for one instruction."""

    pointer: Reg
    mask: Reg
    #: The lanes of each operand.
    operands: list[list[Reg]]


def atomic(
    thread: Thread, chip: Chip, op: Operation, runs: Sequence[Neighbours], *, is_used: bool
) -> list[Reg]:
    """The old value of each lane of the runs, if it `is_used`.

    An order costs a fence in each instruction. The lanes have no order among themselves, so
    several instructions share one fence before them and one after.
    """
    order = op.attrs["order"]
    scope = "cluster" if op.attrs.get("is_clustered") else op.attrs["scope"]
    scope = "cta" if scope == "program" else scope
    reads = is_used or order in gpu.ACQUIRING  # `red` cannot acquire, even with a fence after it
    if len(runs) == 1:
        return _AtomicWriter(thread, chip, op, order, scope, reads).update(*runs)
    lanes = _AtomicWriter(thread, chip, op, "relaxed", scope, reads)
    if order in gpu.RELEASING:
        thread.instruction(f"fence.acq_rel.{scope}", [])
    old = [value for run in runs for value in lanes.update(run)]
    if order in gpu.ACQUIRING:
        thread.instruction(f"fence.acq_rel.{scope}", [])
    return old


@dataclass(frozen=True)
class _AtomicWriter:
    thread: Thread
    chip: Chip
    op: Operation
    order: str
    scope: str
    #: Whether the old values are wanted.
    reads: bool

    def update(self, run: Neighbours) -> list[Reg]:
        if gpu.adds_floats(self.op, self.chip):
            return self._add_floats(run)
        values = [to_memory(value) for (value,) in run.operands]
        old = self._update_one(run.pointer, run.mask, values)
        return [from_memory(old.to("bitcast", values[0].element), self.op.result.dtype)]

    def _add_floats(self, run: Neighbours) -> list[Reg]:
        (values,), dtype = run.operands, self.op.result.dtype
        words = pack(values)
        name = "add" if dtype is F32 else "add.noftz"
        name += f".v{len(words)}" * (len(words) > 1)
        name += f".{dtype}{'x2' * (len(values) > len(words))}"
        return unpack(self._instruction(name, run.pointer, run.mask, words), values[0], len(values))

    def _update_one(self, pointer: Reg, mask: Reg, values: list[Reg]) -> Reg:
        e, dtype, bits = self.thread.e, self.op.result.dtype, list(map(to_bits, values))
        update = "cas" if self.op.kind is ops.ATOMIC_CAS else self.op.attrs["update"]
        run = partial(self._scalar, pointer)
        if dtype.bits >= 32 and dtype.is_float and update in ("min", "max"):
            # As integers, positive floats are ordered by sign and negative ones backward.
            opposite = "min" if update == "max" else "max"
            old = run(f"{update}.s{dtype.bits}", mask & (bits[0] >= 0), *bits)
            return old | run(f"{opposite}.u{dtype.bits}", mask & (bits[0] < 0), *bits)
        if dtype.bits >= 32 or (dtype.bits == 16 and update == "cas"):
            kind = {"float": "f", "signed": "u" if update == "add" else "s"}.get(dtype.kind, "u")
            kind = kind if update in ("add", "min", "max") else "b"
            return run(f"{update.removesuffix('ange')}.{kind}{dtype.bits}", mask, *bits)
        result = StackVariable(e, e.const(0, bits[0].element))
        with e.when(mask):
            result.set(self._within_16_bits(pointer, values))
        return result.get()

    def _within_16_bits(self, pointer: Reg, values: list[Reg]) -> Reg:
        """The narrowest compare-and-swap has 16 bits, so a byte's neighbour is written back too."""
        e, element, address = self.thread.e, values[0].element, pointer.to("ptrtoint", "i64")
        shift = (address & 1).to("trunc", "i16") << 3 if element == "i8" else e.const(0, "i16")

        def field(word: Reg) -> Reg:
            return word.lshr(shift).to("trunc", element)

        def update(word: Reg) -> Reg:
            change = updated(self.op, field(word), *values) ^ field(word)
            return word ^ (change.to("zext", "i16") << shift)

        swap = partial(self._scalar, address & -2, "cas.b16", e.const(1, "i1"))
        return field(retry(e.const(0, "i16"), update, swap))

    def _scalar(self, pointer: Reg, name: str, mask: Reg, *values: Reg) -> Reg:
        return self._instruction(name, pointer, mask, *([value] for value in values))[0]

    def _instruction(self, name: str, pointer: Reg, mask: Reg, *vectors: list[Reg]) -> list[Reg]:
        count, inputs = len(vectors[0]), [pointer, *(word for each in vectors for word in each)]
        blanks = [self.thread.e.const(0, word.element) for word in vectors[0]]
        outputs = blanks if self.reads or name.startswith(("cas", "exch")) else []
        operands = [listed(0, count)] if outputs else []
        operands += [f"[${len(outputs)}]"]
        operands += (listed(len(outputs) + at, count) for at in range(1, len(inputs), count))
        text = f"{'atom' if outputs else 'red'}.{self.order}.{self.scope}.global.{name}"
        old = self.thread.instruction(f"{text} {', '.join(operands)}", inputs, outputs, when=mask)
        return old or blanks
