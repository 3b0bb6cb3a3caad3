"""Shaped views of memory, and the pointers and masks that indexing them gives.

`x[rows, cols]` becomes what one would write by hand:

    pointers = x + rows[:, None] * stride0 + cols[None, :] * stride1
    mask = (0 <= rows[:, None]) & (rows[:, None] < M) & (0 <= cols[None, :]) & (cols[None, :] < N)
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from tilery.language import dtypes
from tilery.language.context import builder, error
from tilery.language.semantic import convert, joint_shape, lanewise, of_kind, stretch, to_tensor
from tilery.language.shapes import reshaped
from tilery.language.values import Aggregate, Operand, describe, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.types import BOOL, I64, DType


@dataclass(frozen=True, eq=False)
class Place:
    """Elements of memory that have not been read yet. Without a mask, every lane is on."""

    pointers: tensor
    mask: tensor | None = None
    #: The array that was indexed, if any.
    array: Array | None = None
    #: Whether a tensor descriptor gave it, which asks for a GPU's copy engine.
    is_described: bool = False

    @property
    def pointee(self) -> DType:
        return self.pointers.handle.pointee

    def fit(self, value: tensor, what: str) -> tensor:
        """`value` with one lane for each pointer."""
        shape = self.pointers.shape
        if math.prod(joint_shape(self.pointers, value)) != self.pointers.numel:
            places = f"places of shape {list(shape)}" if shape else "one place"
            hint = "reduce it first, or give a tile of places"
            message = f"{what} has the shape {list(value.shape)}, too many lanes for {places}"
            raise error("shape-mismatch", message, hint)
        return stretch(reshaped(value, value.shape[max(0, len(value.shape) - len(shape)) :]), shape)

    def widened(self, *values: Operand) -> Place:
        """With the pointers repeated to meet every tile among `values`."""
        shape = joint_shape(self.pointers, *(v for v in values if isinstance(v, tensor)))
        return replace(self, pointers=stretch(self.pointers, shape))

    def masked(self, mask: Operand) -> Place:
        if mask is None:
            return self
        lanes = of_kind(mask, ("bool",), "a mask", "compare it, as in `x != 0`")
        lanes = self.fit(lanes, "the mask")
        return replace(self, mask=lanes if self.mask is None else self.mask & lanes)

    def operands(self, *values: Operand) -> list[Any]:
        """The pointers, the mask and the values, as every access of the IR takes them."""
        mask = convert(True, BOOL) if self.mask is None else self.mask
        data = (self.fit(convert(v, self.pointee), "the value") for v in values)
        return [x.handle for x in (self.pointers, self.fit(mask, "the mask"), *data)]

    @property
    def _hints(self) -> dict[str, bool]:
        return {"descriptor": True} if self.is_described else {}

    def read(self, padding: Operand = 0, *, volatile: bool = False) -> tensor:
        attrs = self._hints | ({"volatile": True} if volatile else {})
        return tensor(builder().emit(ops.LOAD, *self.operands(padding), **attrs))

    def write(self, value: Operand) -> None:
        self.require_writable()
        builder().op(ops.STORE, self.operands(value), (), **self._hints)

    def require_writable(self) -> None:
        if self.array is not None and self.array.access == "in":
            name = self.array.name
            hint = f"declare it `out {name}` or `inout {name}`"
            raise error("read-only", f"`{name}` is an input, so it cannot be written", hint)


@dataclass(frozen=True, eq=False)
class Strided(Aggregate):
    """Memory seen as an array. Sizes and strides count elements, and are numbers or i64."""

    base: tensor
    shape: tuple[Operand, ...]
    strides: tuple[Operand, ...]

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype_of(self.base.handle.pointee)

    def _place(self, indices: Sequence[tensor], checked: Container[int]) -> Place:
        """The elements at indices that broadcast together, with the `checked` axes masked."""
        pointers, bounds = self.base, []
        for axis, index in enumerate(convert(index, I64) for index in indices):
            pointers += index * self.strides[axis]
            if axis in checked:
                bounds.append((index >= 0) & (index < self.shape[axis]))
        return Place(pointers, reduce(tensor.__and__, bounds) if bounds else None)


def outer_product(indices: Sequence[tensor]) -> list[tensor]:
    """Scalars as they are, and each 1-D tile along an axis of its own."""
    tiles = [place for place, index in enumerate(indices) if index.shape]
    return [
        reshaped(index, [index.numel if other == place else 1 for other in tiles])
        if index.shape
        else index
        for place, index in enumerate(indices)
    ]


@dataclass(frozen=True, eq=False)
class Array(Strided):
    """An array parameter of a `.tile` kernel."""

    _varying = ("base", "shape", "strides")
    #: "in", "out" or "inout".
    access: str
    name: str = field(compare=False)

    def __repr__(self) -> str:
        sizes = (s.handle.name or "?" if isinstance(s, tensor) else str(s) for s in self.shape)
        return f"an array {self.dtype._element}[{', '.join(sizes)}]"

    def at(self, indices: Sequence[Operand], mask: Operand = None) -> Place:
        if len(indices) != len(self.shape):
            message = f"`{self.name}` needs one index for each of its {len(self.shape)} axes"
            hint = None if self.shape else f"write `{self.name}[]`"
            raise error("bad-index", f"{message}, but has {len(indices)}", hint)
        given = [self._index(index) for index in indices]
        ranks = {len(index.shape) for index in given}
        if 1 in ranks and max(ranks) > 1:
            hint = "give the 1-D tile its axes with `[:, None]` or `[None, :]`"
            raise error("bad-index", "1-D indices cannot be mixed with those of higher rank", hint)
        given = outer_product(given) if 1 in ranks else given
        joint_shape(*given)
        given = [lanewise(ops.CAST, index, to=I64, index=True) for index in given]
        return replace(self._place(given, range(len(given))), array=self).masked(mask)

    def _index(self, index: Operand) -> tensor:
        hint: str | None
        if not isinstance(index, tensor | int | float):
            shown = "a slice" if isinstance(index, slice) else describe(index)
            hint = "index with integers and tiles of them, such as `start + arange(BLOCK)`"
            raise error("bad-index", f"{shown} cannot index the array `{self.name}`", hint)
        if type(index) is int and index != I64.wrap(index):
            raise error("out-of-range", f"the index {describe(index)} does not fit in i64")
        value = convert(index, I64) if type(index) is int else to_tensor(index)
        hint = "`/` gives a float, and `//` an integer" if value._element.kind == "float" else None
        return of_kind(value, rules.INTEGERS, "an index", hint)


def place_of(pointer: Operand, what: str) -> Place:
    """The `pointer` argument of an access, which may already be an array's elements."""
    if isinstance(pointer, Place):
        return pointer
    if isinstance(pointer, Array):
        hint = f"say which elements, as in `{pointer.name}[i]`"
        raise error("bad-type", f"{what} cannot take the whole array `{pointer.name}`", hint)
    return Place(of_kind(pointer, ("pointer",), what))
