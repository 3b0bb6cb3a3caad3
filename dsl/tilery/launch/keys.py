"""What a plan may depend on: the description from which Python and native code make a call's key.

Of an array: its kind, its `ArrayKey`, and its address's divisor. Of a scalar that no expression
reads: its class, and for an integer its `integer_facts`. Of anything else: its value.
Native code may tell more calls apart than Python does, but never fewer.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from tilery.arrays.kinds import kind_of
from tilery.arrays.values import divisor_of, identity, is_scalar, natural_type
from tilery.plan.plan import CallFrame

#: The divisor that code may be specialised on, by the last four bits of a number.
DIVISORS = tuple(map(divisor_of, range(16)))
#: For code that is not.
NO_DIVISORS = (1,) * 16


def integer_facts(number: Any, divisor: Any) -> tuple[Any, ...]:
    """Its divisor, whether it may be a stride of 1, and the bounds of its type and of an index.

    Native code passes registers, so this may use only operators that those have.
    """
    is_one = (number >= 1) & (number <= 1)
    return divisor, is_one, number >= -(2**31), number >= 0, number >= 2**31, number > 2**63 - 1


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
            part = kind, part, divisors[address & 15]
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
        return integer_facts(value, divisors[value & 15])
    if cls is float:
        return 0
    return natural_type(value).name if is_scalar(value) else identity(value)
