"""One lane of an atomic op. LLVM's own atomics would lose their order and scope."""

from __future__ import annotations

from functools import partial

from tilery_compiler.cuda.thread import Thread
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Op
from tilery_compiler.ir.types import F16
from tilery_compiler.llvm.atomics import retry, updated
from tilery_compiler.llvm.emitter import Reg, Variable
from tilery_compiler.llvm.floats import to_bits
from tilery_compiler.llvm.types import from_memory, to_memory


def hears_from_others(op: Op) -> bool:
    """Whether it may learn that another kernel or device has written memory during the launch."""
    return op.attrs.get("order") in ("acquire", "acq_rel") or bool(op.attrs.get("volatile"))


def atomic(thread: Thread, op: Op, pointer: Reg, mask: Reg, *values: Reg) -> Reg:
    e, dtype = thread.e, op.result.dtype
    update = "cas" if op.kind is ops.ATOMIC_CAS else op.attrs["update"]
    values = tuple(map(to_memory, values))
    bits = [to_bits(value) for value in values]
    run = partial(_instruction, thread, op, pointer)
    if dtype.bits >= 32 and dtype.is_float and update in ("min", "max"):
        # As integers, positive floats are ordered by sign and negative ones backward.
        opposite = "min" if update == "max" else "max"
        old = run(f"{update}.s{dtype.bits}", mask & (bits[0] >= 0), *bits)
        old |= run(f"{opposite}.u{dtype.bits}", mask & (bits[0] < 0), *bits)
    elif dtype.bits >= 32 or (dtype.bits == 16 and update == "cas"):
        kind = {"float": "f", "signed": "u" if update == "add" else "s"}.get(dtype.kind, "u")
        kind = kind if update in ("add", "min", "max") else "b"
        old = run(f"{update.removesuffix('ange')}.{kind}{dtype.bits}", mask, *bits)
    elif dtype is F16 and update == "add":
        old = run("add.noftz.f16", mask, *bits)
    else:
        result = Variable(e, e.const(0, bits[0].element))
        with e.when(mask):
            result.set(_within_16_bits(thread, op, pointer, values))
        old = result.get()
    return from_memory(old.to("bitcast", values[0].element), dtype)


def _instruction(thread: Thread, op: Op, pointer: Reg, name: str, mask: Reg, *values: Reg) -> Reg:
    operands = ", ".join(f"${2 + place}" for place in range(len(values)))
    scope = "cluster" if op.attrs.get("is_clustered") else op.attrs["scope"]
    text = f"atom.{op.attrs['order']}.{scope}.global.{name} $0, [$1], {operands}"
    blank = thread.e.const(0, values[0].element)
    return thread.instruction(text, [pointer, *values], [blank], when=mask)[0]


def _within_16_bits(thread: Thread, op: Op, pointer: Reg, values: tuple[Reg, ...]) -> Reg:
    """The narrowest compare-and-swap has 16 bits, so a byte's neighbour is written back too."""
    e, element, address = thread.e, values[0].element, pointer.to("ptrtoint", "i64")
    shift = (address & 1).to("trunc", "i16") << 3 if element == "i8" else e.const(0, "i16")

    def field(word: Reg) -> Reg:
        return word.lshr(shift).to("trunc", element)

    def update(word: Reg) -> Reg:
        change = updated(op, field(word), *values) ^ field(word)
        return word ^ (change.to("zext", "i16") << shift)

    swap = partial(_instruction, thread, op, address & -2, "cas.b16", e.const(1, "i1"))
    return field(retry(e.const(0, "i16"), update, swap))
