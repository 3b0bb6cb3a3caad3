"""One lane of an atomic op. Every scope is the whole machine."""

from __future__ import annotations

from collections.abc import Callable

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Op
from tilery_compiler.llvm.elementwise import arithmetic
from tilery_compiler.llvm.emitter import Reg, Variable


def atomic(op: Op, pointer: Reg, *values: Reg) -> Reg:
    """Takes and gives values as they are in memory."""
    e, dtype, value = pointer.emitter, op.result.dtype, values[-1]
    order = "monotonic" if op.attrs["order"] == "relaxed" else op.attrs["order"]
    if op.kind is ops.ATOMIC_CAS:
        old = _compare_and_swap(pointer, _bits(values[0]), _bits(value), order)
        return old.to("bitcast", value.element)
    update = op.attrs["update"]
    if dtype.is_float and update == "add":
        return _retry(
            pointer, value, order, lambda old: arithmetic(e, ops.ADD, dtype, [old, value])
        )
    if dtype.is_float and update in ("min", "max"):

        def extreme(old: Reg) -> Reg:
            is_less = _rank(value) < _rank(old)
            return (
                e.select(is_less, value, old) if update == "min" else e.select(is_less, old, value)
            )

        return _retry(pointer, value, order, extreme)
    if update in ("min", "max") and dtype.kind != "signed":
        update = f"u{update}"
    name = "xchg" if update == "exchange" else update
    return e.effect(f"atomicrmw {name} {pointer}, {value} {order}", value.element)


def _bits(value: Reg) -> Reg:
    return value.to("bitcast", f"i{value.bits}")


def _rank(value: Reg) -> Reg:
    """A signed integer that orders floats by sign and magnitude."""
    bits = _bits(value)
    return bits ^ (bits >> (bits.bits - 1)).lshr(1)


def _compare_and_swap(pointer: Reg, expected: Reg, new: Reg, order: str) -> Reg:
    e, on_failure = pointer.emitter, "acquire" if order.startswith("acq") else "monotonic"
    pair = f"{{{new.element}, i1}}"
    outcome = e.effect(f"cmpxchg {pointer}, {expected}, {new} {order} {on_failure}", pair)
    return e.effect(f"extractvalue {outcome}, 0", new.element)


def _retry(pointer: Reg, like: Reg, order: str, update: Callable[[Reg], Reg]) -> Reg:
    e, integer = pointer.emitter, f"i{like.bits}"
    first = f"load atomic {integer}, {pointer} monotonic, align {like.bits // 8}"
    seen = Variable(e, e.effect(first, integer))
    with e.repeat() as go_on_if:
        expected = seen.get()
        new = _bits(update(expected.to("bitcast", like.element)))
        seen.set(_compare_and_swap(pointer, expected, new, order))
        go_on_if(seen.get().ne(expected))
    return seen.get().to("bitcast", like.element)
