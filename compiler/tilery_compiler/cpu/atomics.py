"""One lane of an atomic op. Every scope is the whole machine."""

from __future__ import annotations

from functools import partial

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Op
from tilery_compiler.llvm.atomics import retry, updated
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.floats import to_bits


def atomic(op: Op, pointer: Reg, *values: Reg) -> Reg:
    """Takes and gives values as they are in memory."""
    e, dtype, value = pointer.emitter, op.result.dtype, values[-1]
    order = "monotonic" if op.attrs["order"] == "relaxed" else op.attrs["order"]
    if op.kind is ops.ATOMIC_CAS:
        old = _compare_and_swap(pointer, to_bits(values[0]), to_bits(value), order)
        return old.to("bitcast", value.element)
    update = op.attrs["update"]
    if dtype.is_float and update != "exchange":
        integer = f"i{value.bits}"
        first = f"load atomic {integer}, {pointer} monotonic, align {value.bits // 8}"
        old = retry(
            e.effect(first, integer),
            lambda seen: to_bits(updated(op, seen.to("bitcast", value.element), value)),
            partial(_compare_and_swap, pointer, order=order),
        )
        return old.to("bitcast", value.element)
    if update in ("min", "max") and dtype.kind != "signed":
        update = f"u{update}"
    name = "xchg" if update == "exchange" else update
    return e.effect(f"atomicrmw {name} {pointer}, {value} {order}", value.element)


def _compare_and_swap(pointer: Reg, expected: Reg, new: Reg, order: str) -> Reg:
    e, on_failure = pointer.emitter, "acquire" if order.startswith("acq") else "monotonic"
    pair = f"{{{new.element}, i1}}"
    outcome = e.effect(f"cmpxchg {pointer}, {expected}, {new} {order} {on_failure}", pair)
    return e.effect(f"extractvalue {outcome}, 0", new.element)
