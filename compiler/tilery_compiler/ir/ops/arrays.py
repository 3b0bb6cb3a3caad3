"""Arrays, and accesses to them by index. `lower_arrays` makes pointers and masks of them.

An access takes one integer index for each axis of its array. The indices broadcast to the shape of
its mask. A lane is off if its mask is false or if an index is outside its axis, unless that axis is
among the `unchecked`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.ir.core import Attributes, Effect, OpDef, Operation, Value
from tilery_compiler.ir.rules import BITS, INTEGERS, require
from tilery_compiler.ir.types import BOOL, Pointer, StridedArray, Type

ROLES = ("in", "out", "inout")


def _array(op: Operation) -> list[Type]:
    require(type(op["base"].element) is Pointer and not op["base"].shape, "needs one pointer")
    require(len(op.rest) % 2 == 0, "needs a stride for each size")
    require(_are_integer_scalars(op.rest), "needs integer scalars as sizes and strides")
    return [Type(StridedArray(op["base"].pointee, len(op.rest) // 2))]


def _are_integer_scalars(values: Sequence[Value]) -> bool:
    return all(value.element.kind in INTEGERS and not value.shape for value in values)


def _lanes(op: Operation, *, writes: bool) -> Type:
    """The type of the elements that an access reaches."""
    declaration, shape = op["array"].op, op["mask"].shape
    require(declaration and declaration.kind is ARRAY, "needs the result of an `array`")
    assert declaration is not None
    rank = len(declaration.rest) // 2
    require(not writes or declaration.attrs.get("role") != "in", "cannot write to an input")
    require(op["mask"].element is BOOL, "needs bools as its mask")
    require(len(op.rest) == rank, f"needs {rank} indices")
    require(all(0 <= axis < rank for axis in op.attrs.get("unchecked", ())), "has no such axis")
    for index in op.rest:
        pairs = zip(index.shape[::-1], shape[::-1], strict=False)
        fits = len(index.shape) <= len(shape) and all(own in (1, size) for own, size in pairs)
        require(index.element.kind in BITS and fits, "needs integers that broadcast to its mask")
    return Type(op["array"].pointee, shape)


def _read(op: Operation) -> list[Type]:
    require(op["padding"].type == _lanes(op, writes=False), "needs padding for each lane")
    return [op["padding"].type]


def _write(op: Operation) -> list[Type]:
    require(op["values"].type == _lanes(op, writes=True), "needs a value for each lane")
    return []


def _address(op: Operation) -> list[Type]:
    shape = _lanes(op, writes=not op.attrs.get("is_hint")).shape
    return [Type(Pointer(op["array"].pointee), shape), op["mask"].type]


def _grid(op: Operation) -> list[Type]:
    require(_are_integer_scalars(op.args), "needs integer scalars")
    return []


_BOUNDS: Attributes = {"unchecked": tuple}

ARRAY = OpDef(
    "array",
    "Memory as an array: takes its first element, its sizes, and then its strides in elements. "
    "One with a `role` is a kernel's array parameter.",
    "base *layout", _array, optional={"role": ROLES},
)  # fmt: skip
READ = OpDef(
    "read", "Takes an array, a mask, the values of lanes that are off, and indices.",
    "array mask padding *indices", _read,
    optional={**_BOUNDS, "descriptor": bool, "volatile": bool}, effect=Effect.READ,
)  # fmt: skip
WRITE = OpDef(
    "write", "Takes an array, a mask, values and indices. Of lanes with one element, one wins.",
    "array mask values *indices", _write,
    optional={**_BOUNDS, "descriptor": bool}, effect=Effect.WRITE,
)  # fmt: skip
ADDRESS = OpDef(
    "address",
    "Takes an array, a mask and indices, and gives the pointers and mask of an atomic or, if it "
    "`is_hint`, of a prefetch.",
    "array mask *indices", _address, optional={**_BOUNDS, "is_hint": bool},
)  # fmt: skip
GRID = OpDef(
    "grid",
    "Declares the grid's three sizes, computed from the parameters, for a launch that gives none.",
    "x y z", _grid,
)  # fmt: skip

INDEXED = (READ, WRITE, ADDRESS)


def declaration_of(access: Operation) -> Operation:
    """The `array` op of an indexed access."""
    declaration = access["array"].op
    assert declaration is not None
    return declaration


def sizes_and_strides(array: Operation) -> tuple[list[Value], list[Value]]:
    rank = len(array.rest) // 2
    return array.rest[:rank], array.rest[rank:]
