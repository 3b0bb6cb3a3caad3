"""What a plan may depend on. Python's key and the native fingerprint are both made from this.

Of an array: its device, its `Layout`, whether it needs a gradient, and the `DIVISORS` of its
address. Of a scalar that no expression reads: its class, and for an integer its `DIVISORS`,
where it lies among `INTEGER_BOUNDS`, and whether it is `UNIT_STRIDE`. Of anything else: its value.
Native code may tell more calls apart than Python does, but never fewer.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import Any

from tilery.arrays.kinds import kind_of
from tilery.arrays.values import divisor_of, identity, is_scalar, natural_type
from tilery.plan.plan import CallFrame

#: Where an integer's type changes, and where it stops or starts being an index.
INTEGER_BOUNDS = (-(2**31), 0, 2**31, 2**63)
#: The one value that code may be specialised on, since it may be a stride.
UNIT_STRIDE = 1
#: The divisor that code may be specialised on, by the last four bits of a number.
DIVISORS = tuple(map(divisor_of, range(16)))
#: For code that is not.
NO_DIVISORS = (1,) * 16


def open_call(
    names: tuple[str, ...], values: Sequence[Any], unread: frozenset[str], divisors: Sequence[int]
) -> tuple[CallFrame, Hashable]:
    """Opens the arrays. Calls for one target that have the same key have the same plan."""
    kinds, handles, addresses = [], [], []
    key: list[Hashable] = [names]
    part: Hashable
    for name, value in zip(names, values, strict=True):
        address, cls = 0, value.__class__
        if kind := kind_of(cls):
            value, address, part = kind.open(name, value)
            part = divisors[address & 15], part
        elif name in unread:
            part = unread_key(value, divisors)
        else:
            # In a tuple, a value cannot equal the `unread_key` under which an older plan is kept.
            part = (value,) if cls is int else identity(value)
        kinds.append(kind)
        handles.append(value)
        addresses.append(address)
        key.append(part)
    return CallFrame(kinds, handles, addresses), tuple(key)


def unread_key(value: Any, divisors: Sequence[int] = DIVISORS) -> Hashable:
    cls = value.__class__
    if cls is int:
        return bisect_right(INTEGER_BOUNDS, value), divisors[value & 15], value == UNIT_STRIDE
    if cls is float:
        return 0
    return natural_type(value).name if is_scalar(value) else identity(value)
