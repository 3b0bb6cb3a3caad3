"""The pieces from which ops' typing rules are made. Each raises `InvalidIR`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from tilery_compiler.ir.core import InvalidIR, Operation, Origins, Value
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


def check_form(op: Operation) -> None:
    """That it has the operands, regions and attributes that its record declares."""
    kind, named = op.kind, len(op.kind.places)
    if len(op.args) < named or (len(op.args) > named and "*" not in kind.operands):
        raise InvalidIR(f"takes {'at least ' * ('*' in kind.operands)}{named} operands")
    if len(op.regions) != kind.regions:
        raise InvalidIR(f"takes {kind.regions} regions" if kind.regions else "takes no region")
    for name, declared in kind.attributes.items():
        if not may_hold(declared, op.attrs.get(name)):
            raise InvalidIR(f"lacks a valid `{name}`")


def may_hold(declared: Any, value: object) -> bool:
    if isinstance(declared, tuple):
        return value in declared
    if declared is tuple:
        return isinstance(value, tuple) and all(type(item) is int for item in value)
    return type(value) is int if declared is int else isinstance(value, declared)


def in_step(op: Operation) -> list[Origins]:
    """The axes of an op that takes the same lanes of all its tiles."""
    rank = max(len(value.shape) for value in (*op.args, *op.results))
    return [[axis if arg.shape else None for arg in op.args] for axis in range(rank)]


def alike(operands: Sequence[Type], kinds: Collection[str]) -> Type:
    """The one type of `operands`, whose element is of one of `kinds`."""
    first = operands[0]
    require(all(other == first for other in operands), "operands differ in type")
    require(first.element.kind in kinds, "is not defined for this element type")
    return first


def shape_attribute(op: Operation) -> Shape:
    shape: Shape = op.attrs["shape"]
    require(all(size > 0 for size in shape), "a tile has at least one lane on each axis")
    return shape


def axis_attribute(op: Operation, rank: int) -> int:
    axis: int = op.attrs["axis"]
    require(0 <= axis < rank, "has no such axis")
    return axis


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
