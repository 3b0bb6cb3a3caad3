"""Atomic accesses. Those that update memory give the old value of each lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilery.language import arguments
from tilery.language.context import builder, error
from tilery.language.places import Place, place_of
from tilery.language.repeating import any_lane, repeat
from tilery.language.semantic import convert, of_kind, stretch, to_tensor
from tilery.language.values import Operand, access, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.core import OpDef
from tilery_compiler.ir.types import BOOL, I64

#: What one poll counts for, since kernels have no clock.
_POLL_NANOSECONDS = 16


def _ordered(
    kind: OpDef,
    place: Place,
    values: list[Operand],
    mask: Operand,
    sem: Any,
    scope: Any,
    **attrs: str,
) -> tensor:
    order = arguments.choice("acq_rel" if sem is None else sem, ops.ATOMIC_ORDERS, "`sem`")
    among = arguments.choice("gpu" if scope is None else scope, ops.ATOMIC_SCOPES, "`scope`")
    operands = place.for_atomics().widened(mask, *values).masked(mask).operands(*values)
    return tensor(builder().emit(kind, *operands, order=order, scope=among, **attrs))


def update(name: str, place: Place, value: Operand, mask: Operand, sem: Any, scope: Any) -> tensor:
    if name in ("and", "or", "xor") and place.pointee.is_float:
        raise error("bad-type", f"`atomic_{name}` needs integers or bools, not {place.pointee}")
    name = "xor" if name == "add" and place.pointee is BOOL else name
    return _ordered(ops.ATOMIC, place, [value], mask, sem, scope, update=name)


def _updater(spelling: str, name: str, doc: str) -> Callable[..., tensor]:
    def function(
        pointer: Operand, val: Operand, mask: Operand = None, sem: Any = None, scope: Any = None
    ) -> tensor:
        return update(name, place_of(pointer, f"`{spelling}`"), val, mask, sem, scope)

    function.__name__ = function.__qualname__ = spelling
    function.__doc__ = doc
    return access(function)


atomic_add = _updater("atomic_add", "add", "Adds `val` to memory.")
atomic_min = _updater("atomic_min", "min", "Keeps the lesser of memory and `val`.")
atomic_max = _updater("atomic_max", "max", "Keeps the greater of memory and `val`.")
atomic_and = _updater("atomic_and", "and", "Applies `& val` to memory.")
atomic_or = _updater("atomic_or", "or", "Applies `| val` to memory.")
atomic_xor = _updater("atomic_xor", "xor", "Applies `^ val` to memory.")
atomic_xchg = _updater("atomic_xchg", "exchange", "Replaces memory with `val`.")


@access
def atomic_cas(
    pointer: Operand, cmp: Operand, val: Operand, sem: Any = None, scope: Any = None
) -> tensor:
    """Replaces memory with `val` where it has the bits of `cmp`."""
    return _ordered(ops.ATOMIC_CAS, place_of(pointer, "`atomic_cas`"), [cmp, val], None, sem, scope)


@access
def atomic_store(
    pointer: Operand, val: Operand, mask: Operand = None, sem: Any = None, scope: Any = None
) -> None:
    """Writes `val`, by default with release ordering."""
    atomic_xchg(pointer, val, mask, "release" if sem is None else sem, scope)


@access
def atomic_load(
    pointer: Operand, mask: Operand = None, sem: Any = None, scope: Any = None
) -> tensor:
    """Reads memory, by default with acquire ordering. The memory must be writable."""
    place, order = place_of(pointer, "`atomic_load`"), "acquire" if sem is None else sem
    # Swapping zero for zero changes nothing.
    return _ordered(ops.ATOMIC_CAS, place, [0, 0], mask, order, scope)


@access
def atomic_poll(
    pointer: Operand,
    expected_value: Operand,
    sem: Any = None,
    scope: Any = None,
    timeout_ns: Operand = None,
) -> tensor:
    """Waits until memory holds `expected_value`. Gives false for lanes that ran out of time."""
    place = place_of(pointer, "`atomic_poll`").for_atomics()
    order = arguments.choice(sem, (None, "acquire", "relaxed"), "`sem`")
    wanted = place.fit(convert(expected_value, place.pointee), "the value")
    if isinstance(timeout_ns, int) and timeout_ns < 0:
        raise error("bad-argument", "`timeout_ns` cannot be negative")
    budget, cost = (1, 0) if timeout_ns is None else (timeout_ns, _POLL_NANOSECONDS)
    time = convert(of_kind(budget, rules.INTEGERS, "`timeout_ns`"), I64)

    def poll(waiting: tensor, left: tensor) -> list[tensor]:
        waiting &= atomic_load(place, waiting, order, scope) != wanted
        return [any_lane(waiting) & (left > 0), waiting, left - cost]

    lanes = stretch(to_tensor(True) if place.mask is None else place.mask, wanted.shape)
    return lanes & ~repeat(to_tensor(True), [lanes, time], poll)[0]
