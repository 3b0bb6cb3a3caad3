"""The pieces from which ops' typing rules are made. Each raises `InvalidIR`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from tilery_compiler.ir.core import Block, InvalidIR, Op, Value
from tilery_compiler.ir.types import Shape, Type

INTEGERS = ("signed", "unsigned")
BITS = ("bool", *INTEGERS)
FLOATS = ("float",)
NUMBERS = (*INTEGERS, *FLOATS)
DATA = ("bool", *NUMBERS)
ANY = (*DATA, "pointer")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidIR(problem)


def types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def operands(op: Op, count: int) -> list[Type]:
    """The operand types of an op that takes `count` of them and no region."""
    require(len(op.args) == count, f"takes {count} operands")
    require(not op.regions, "takes no region")
    return types(op.args)


def regions(op: Op, count: int) -> list[Block]:
    require(len(op.regions) == count, f"takes {count} regions")
    return op.regions


def alike(operands: Sequence[Type], kinds: Collection[str]) -> Type:
    """The one type of `operands`, whose element is of one of `kinds`."""
    first = operands[0]
    require(all(other == first for other in operands), "operands differ in type")
    require(first.element.kind in kinds, "is not defined for this element type")
    return first


def attribute(op: Op, name: str, kind: Any) -> Any:
    value = op.attrs.get(name)
    valid = type(value) is int if kind is int else isinstance(value, kind)
    require(valid, f"lacks a valid `{name}`")
    return value


def choice(op: Op, name: str, allowed: Collection[object]) -> Any:
    require(op.attrs.get(name) in allowed, f"lacks a valid `{name}`")
    return op.attrs[name]


def shape_attribute(op: Op) -> Shape:
    shape: Shape = attribute(op, "shape", tuple)
    require(all(size > 0 for size in shape), "a tile has at least one lane on each axis")
    return shape


def axis_attribute(op: Op, rank: int) -> int:
    axis: int = attribute(op, "axis", int)
    require(0 <= axis < rank, "has no such axis")
    return axis


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
