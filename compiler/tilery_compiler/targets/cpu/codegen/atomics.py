"""Atomic ops. Every scope but `program` is the whole machine."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation
from tilery_compiler.llvm.atomics import retry, updated
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.floats import to_bits
from tilery_compiler.targets.cpu.codegen import vectors
from tilery_compiler.targets.cpu.codegen.context import CpuContext
from tilery_compiler.targets.cpu.codegen.vectors import Addresses


def atomics(ctx: CpuContext, op: Operation, at: Addresses, mask: Reg, values: Sequence[Reg]) -> Reg:
    """Takes and gives values as they are in memory."""
    e, width = ctx.e, ctx.machine.swapped_bytes

    def one_lane(lane: Reg) -> list[Reg]:
        return [_one_lane(op, at.of_lane(lane), *(e.lane(value, lane) for value in values))]

    def lane_by_lane() -> Reg:
        return e.lane_by_lane(one_lane, [e.const(0, values[0].element, at.lanes)], mask)[0]

    def in_groups() -> Reg:
        count = width // at.size
        groups = enumerate(zip(*(e.split(value, count) for value in values), strict=True))
        return e.join([_group(op, at.of_lane(n * count), *group) for n, group in groups])

    if op.attrs["scope"] == "program":
        return _unlocked(ctx, op, at, mask, values)
    if not (at.is_contiguous and 1 < at.size < width <= at.lanes * at.size):
        return lane_by_lane()
    is_misaligned = (at.pointer.to("ptrtoint", "i64") & (width - 1)).ne(0)
    return e.choose(is_misaligned | e.any(~mask), lane_by_lane, in_groups)


def _unlocked(
    ctx: CpuContext, op: Operation, at: Addresses, mask: Reg, values: Sequence[Reg]
) -> Reg:
    """Plain reads and writes, one after another where lanes may reach the same element."""
    e, zeros = ctx.e, ctx.e.const(0, values[0].element, at.lanes)

    def update(pointer: Reg, operands: Sequence[Reg]) -> Reg:
        old = e.load(pointer, zeros.element, operands[0].lanes)
        e.store(pointer, updated(op, old, *operands))
        return old

    if mask.number == 0:
        return zeros
    if at.is_contiguous or not at.lanes:
        # A load that no mask holds in place could be moved out of a loop.
        if mask.number == 1:
            return update(at.pointer, values)
        if not at.lanes:
            return e.choose(mask, lambda: update(at.pointer, values), lambda: zeros, usually=True)
        old = vectors.load(ctx, at, mask, zeros)
        vectors.store(ctx, at, mask, updated(op, old, *values))
        return old
    if not ctx.storage.is_used(op.result):
        vectors.for_each_lane(ctx, at, mask, values, lambda pointer, *xs: update(pointer, xs))
        return zeros

    def one_lane(lane: Reg) -> list[Reg]:
        return [update(at.of_lane(lane), [e.lane(value, lane) for value in values])]

    return e.lane_by_lane(one_lane, [zeros], mask)[0]


def _group(op: Operation, pointer: Reg, *values: Reg) -> Reg:
    """A few neighbouring lanes in one compare-and-swap, which takes as long as for one."""
    e, like = pointer.emitter, values[0]
    integer = f"i{like.lanes * like.bits}"

    def unpacked(bits: Reg) -> Reg:
        return bits.reinterpreted(like.element, like.lanes)

    def update(seen: Reg) -> Reg:
        return updated(op, unpacked(seen), *values).reinterpreted(integer)

    # A torn guess only costs another try.
    guess = e.effect(f"load volatile {integer}, {pointer}", integer)
    return unpacked(retry(guess, update, partial(_compare_and_swap, pointer, order=_order(op))))


def _order(op: Operation) -> str:
    return "monotonic" if op.attrs["order"] == "relaxed" else str(op.attrs["order"])


def _one_lane(op: Operation, pointer: Reg, *values: Reg) -> Reg:
    e, dtype, value, order = pointer.emitter, op.result.dtype, values[-1], _order(op)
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
