"""Atomic updates for which a machine has no instruction, as a loop of compare-and-swap."""

from __future__ import annotations

from collections.abc import Callable

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import OP_DEFS, Operation
from tilery_compiler.llvm.elementwise import arithmetic
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.floats import to_bits


def updated(op: Operation, old: Reg, *values: Reg) -> Reg:
    """What the atomic `op` leaves in memory that held `old`."""
    e, dtype, value = old.emitter, op.result.dtype, values[-1]
    if op.kind is ops.ATOMIC_CAS:
        return e.select(to_bits(old).eq(to_bits(values[0])), value, old)
    update = op.attrs["update"]
    if dtype.is_float and update in ("min", "max"):
        is_less = _rank(value) < _rank(old)
        return e.select(is_less, value, old) if update == "min" else e.select(is_less, old, value)
    return value if update == "exchange" else arithmetic(e, OP_DEFS[update], dtype, [old, value])


def retry(guess: Reg, update: Callable[[Reg], Reg], swap: Callable[[Reg, Reg], Reg]) -> Reg:
    """The bits that were replaced. `swap` takes the expected and the new, and gives the old."""
    seen = StackVariable(guess.emitter, guess)
    with guess.emitter.repeat() as go_on_if:
        expected = seen.get()
        seen.set(swap(expected, update(expected)))
        go_on_if(seen.get().ne(expected))
    return seen.get()


def _rank(value: Reg) -> Reg:
    """A signed integer that orders floats by sign and magnitude."""
    bits = to_bits(value)
    return bits ^ (bits >> (bits.bits - 1)).lshr(1)
