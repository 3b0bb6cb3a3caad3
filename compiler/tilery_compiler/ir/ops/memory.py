"""Ops that touch memory or the outside world. A lane whose mask is false touches nothing."""

from __future__ import annotations

import json
from functools import partial

from tilery_compiler.ir.core import Attributes, Effect, OpDef, Operation
from tilery_compiler.ir.ops.arrays import READ, WRITE
from tilery_compiler.ir.rules import in_step, require, types
from tilery_compiler.ir.types import BOOL, Pointer, Type

ATOMIC_UPDATES = ("add", "min", "max", "and", "or", "xor", "exchange")
ATOMIC_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
#: With `program`, no other program reaches the elements, so a CPU needs no lock.
ATOMIC_SCOPES = ("program", "cta", "gpu", "sys")


def _access(op: Operation) -> list[Type]:
    """Every access takes pointers, a mask, and then values of the type pointed at."""
    pointers, mask, *data = types(op.args)
    element = pointers.element
    require(isinstance(element, Pointer), "needs pointers")
    assert isinstance(element, Pointer)
    require(mask == Type(BOOL, pointers.shape), "needs one bool for each pointer")
    expected = Type(element.pointee, pointers.shape)
    require(all(value == expected for value in data), f"needs values of type {expected}")
    return [expected]


def _store(op: Operation) -> list[Type]:
    _access(op)
    return []


def _atomic(op: Operation) -> list[Type]:
    (result,), update = _access(op), op.attrs["update"]
    barred = {"float": ("and", "or", "xor"), "bool": ("add",)}.get(result.element.kind, ())
    require(update not in barred, "is not defined for this element type")
    return [result]


def _prefetch(op: Operation) -> list[Type]:
    require(op["pointers"].element.kind == "pointer", "needs pointers")
    return []


def _assert(op: Operation) -> list[Type]:
    require(op["condition"].type == Type(BOOL), "needs a scalar bool")
    return []


def _breakpoint(op: Operation) -> list[Type]:
    require(len(op.attrs["names"].split()) == len(op.args), "needs a name for each")
    try:
        constants = json.loads(op.attrs["constants"])
    except ValueError:
        constants = None
    require(isinstance(constants, dict), "needs `constants` as a JSON object")
    return []


_ORDERING: Attributes = {"order": ATOMIC_ORDERS, "scope": ATOMIC_SCOPES}
_HINTED: Attributes = {"widths": tuple, "descriptor": bool}
_ordered = partial(OpDef, effect=Effect.ORDERED)

LOAD = OpDef(
    "load",
    "Takes pointers, a mask, and the values of masked-off lanes. "
    "With `volatile=true` it reads memory exactly where it stands.",
    "pointers mask other", _access,
    optional={**_HINTED, "volatile": bool}, axes=in_step, effect=Effect.READ,
)  # fmt: skip
STORE = OpDef(
    "store", "Takes pointers, a mask and values. Of lanes with one address, one wins.",
    "pointers mask values", _store, optional=_HINTED, axes=in_step, effect=Effect.WRITE,
)  # fmt: skip
ATOMIC = _ordered(
    "atomic",
    "Takes pointers, a mask and values; applies `update` for every lane, in any order, and gives "
    "the old values (0 where masked off). Float `min` and `max` order bit patterns by sign and "
    "magnitude, so -0.0 is below 0.0 and NaN lies beyond the infinity of its sign.",
    "pointers mask values", _atomic,
    attributes={**_ORDERING, "update": ATOMIC_UPDATES}, axes=in_step,
)  # fmt: skip
ATOMIC_CAS = _ordered(
    "atomic_cas",
    "Takes pointers, a mask, expected values and new ones; stores where memory has the expected "
    "bits, and gives the old values as `atomic` does.",
    "pointers mask expected values", _access, attributes=_ORDERING, axes=in_step,
)  # fmt: skip
PREFETCH = OpDef(
    "prefetch", "Hints that memory will soon be needed. Any pointers will do.",
    "pointers", _prefetch, effect=Effect.READ,
)  # fmt: skip
BARRIER = _ordered(
    "barrier", "This program's earlier accesses finish before its later ones begin.",
    "", lambda _: [],
)  # fmt: skip
ASSERT = _ordered(
    "assert", "Unless its operand is true, ends this program and fails the launch with `message`.",
    "condition", _assert, attributes={"message": str},
)  # fmt: skip
PRINT = _ordered(
    "print", "Shows `prefix` and any operands, in hexadecimal if `hex`.",
    "*values", lambda _: [], attributes={"prefix": str, "hex": bool},
)  # fmt: skip
BREAKPOINT = _ordered(
    "breakpoint",
    "Stops in Python's debugger, with its operands under `names`, and `constants` from JSON. "
    "Only the interpreter runs it.",
    "*values", _breakpoint, attributes={"names": str, "constants": str},
)  # fmt: skip

READERS = (LOAD, READ)
#: They write through their first operand.
WRITERS = (STORE, ATOMIC, ATOMIC_CAS, WRITE)
#: All that have `pointers`.
ACCESSES = (LOAD, STORE, ATOMIC, ATOMIC_CAS)
