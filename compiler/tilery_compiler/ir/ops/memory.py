"""Ops that touch memory or the outside world. A lane whose mask is false touches nothing."""

from __future__ import annotations

import json

from tilery_compiler.ir.core import Effect, Op, OpDef
from tilery_compiler.ir.rules import attribute, choice, operands, regions, require
from tilery_compiler.ir.types import BOOL, Pointer, Type

ATOMIC_UPDATES = ("add", "min", "max", "and", "or", "xor", "exchange")
ATOMIC_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
ATOMIC_SCOPES = ("cta", "gpu", "sys")


def _access(op: Op, values: int = 1) -> list[Type]:
    """Every access takes pointers, a mask, and then values of the type pointed at."""
    pointers, mask, *data = operands(op, 2 + values)
    element = pointers.element
    require(isinstance(element, Pointer), "needs pointers")
    assert isinstance(element, Pointer)
    require(mask == Type(BOOL, pointers.shape), "needs one bool for each pointer")
    expected = Type(element.pointee, pointers.shape)
    require(all(value == expected for value in data), f"needs values of type {expected}")
    return [expected]


def _store(op: Op) -> list[Type]:
    _access(op)
    return []


def _ordered_access(op: Op, values: int) -> list[Type]:
    choice(op, "order", ATOMIC_ORDERS)
    choice(op, "scope", ATOMIC_SCOPES)
    return _access(op, values)


def _atomic(op: Op) -> list[Type]:
    (result,), update = _ordered_access(op, 1), choice(op, "update", ATOMIC_UPDATES)
    barred = {"float": ("and", "or", "xor"), "bool": ("add",)}.get(result.element.kind, ())
    require(update not in barred, "is not defined for this element type")
    return [result]


def _barrier(op: Op) -> list[Type]:
    return operands(op, 0)


def _assert(op: Op) -> list[Type]:
    require(operands(op, 1) == [Type(BOOL)], "needs a scalar bool")
    attribute(op, "message", str)
    return []


def _print(op: Op) -> list[Type]:
    regions(op, 0)
    attribute(op, "prefix", str)
    attribute(op, "hex", bool)
    return []


def _breakpoint(op: Op) -> list[Type]:
    regions(op, 0)
    require(len(attribute(op, "names", str).split()) == len(op.args), "needs a name for each")
    try:
        constants = json.loads(attribute(op, "constants", str))
    except ValueError:
        constants = None
    require(isinstance(constants, dict), "needs `constants` as a JSON object")
    return []


LOAD = OpDef(
    "load",
    "Takes pointers, a mask, and the values of masked-off lanes. "
    "With `volatile=true` it reads memory exactly where it stands.",
    _access,
    effect=Effect.READ,
)
STORE = OpDef(
    "store",
    "Takes pointers, a mask and values. Of lanes with one address, one wins.",
    _store,
    effect=Effect.WRITE,
)
ATOMIC = OpDef(
    "atomic",
    "Takes pointers, a mask and values; applies `update` for every lane, in any order, and gives "
    "the old values (0 where masked off). Float `min` and `max` order bit patterns by sign and "
    "magnitude, so -0.0 is below 0.0 and NaN lies beyond the infinity of its sign.",
    _atomic,
    effect=Effect.ORDERED,
)
ATOMIC_CAS = OpDef(
    "atomic_cas",
    "Takes pointers, a mask, expected values and new ones; stores where memory has the expected "
    "bits, and gives the old values as `atomic` does.",
    lambda op: _ordered_access(op, 2),
    effect=Effect.ORDERED,
)
BARRIER = OpDef(
    "barrier",
    "This program's earlier accesses finish before its later ones begin.",
    _barrier,
    effect=Effect.ORDERED,
)
ASSERT = OpDef(
    "assert",
    "Unless its operand is true, ends this program and fails the launch with `message`.",
    _assert,
    effect=Effect.ORDERED,
)
PRINT = OpDef(
    "print",
    "Shows `prefix` and any operands, in hexadecimal if `hex`.",
    _print,
    effect=Effect.ORDERED,
)
BREAKPOINT = OpDef(
    "breakpoint",
    "Stops in Python's debugger, with its operands under `names`, and `constants` from JSON. "
    "Only the interpreter runs it.",
    _breakpoint,
    effect=Effect.ORDERED,
)

#: The ops that write through their first operand.
WRITERS = (STORE, ATOMIC, ATOMIC_CAS)
