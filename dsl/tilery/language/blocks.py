"""Block pointers and tensor descriptors: windows of a fixed shape onto strided memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilery.language import arguments, dtypes
from tilery.language.atomics import update
from tilery.language.context import builder, builtin, current, error
from tilery.language.places import Place, Strided, outer_product
from tilery.language.semantic import convert, of_kind
from tilery.language.shapes import item
from tilery.language.values import Operand, describe, is_number, tensor
from tilery_compiler.ir import rules
from tilery_compiler.ir.types import I32, I64, Shape

_View: TypeAlias = tuple[tensor, tuple[tensor, ...], tuple[tensor, ...]]
_PADDINGS = {"": 0, "zero": 0, "nan": math.nan, None: 0}


def _scalars(values: object, rank: int, what: str) -> tuple[tensor, ...]:
    items = values if isinstance(values, tuple) else (values,)
    if len(items) != rank:
        raise error("bad-argument", f"{what} needs {rank} entries, one an axis, not {len(items)}")
    checked = (x if type(x) is int else item(of_kind(x, rules.BITS, what)) for x in items)
    return tuple(convert(x, I64) for x in checked)


def _view(base: Operand, shape: object, strides: object, rank: int) -> _View:
    pointer = of_kind(base, ("pointer",), "`base`")
    if pointer.shape:
        raise error("bad-shape", f"`base` must be one pointer, not {describe(pointer)}")
    return pointer, _scalars(shape, rank, "`shape`"), _scalars(strides, rank, "`strides`")


@dataclass(frozen=True, eq=False)
class _Windowed(Strided):
    block_shape: Shape

    def _window(self, offsets: tuple[tensor, ...], **attrs: object) -> Place:
        pairs = zip(offsets, self.block_shape, strict=True)
        indices = [offset + tensor(builder().iota(size)) for offset, size in pairs]
        return self._place(outer_product(indices), **attrs)

    def _padding(self, option: object) -> float:
        value = _PADDINGS[arguments.choice(option, _PADDINGS, "`padding_option`")]
        if math.isnan(value) and not self.base.handle.pointee.is_float:
            raise error("bad-argument", "only floats can be padded with NaN")
        return value


@dataclass(frozen=True, eq=False)
class BlockPointer(_Windowed):
    """memory.py adds its methods `load` and `store`."""

    _varying = ("base", "shape", "strides", "offsets")
    offsets: tuple[tensor, ...]

    def __repr__(self) -> str:
        return f"a block pointer to {self.base.handle.pointee}{list(self.block_shape)}"

    @property
    def dtype(self) -> dtypes.dtype:
        return self.base.dtype

    type = dtype

    def _elements(self, boundary_check: object) -> Place:
        axes = arguments.integers(() if boundary_check is None else boundary_check, "an axis")
        checked = {arguments.axis(axis, len(self.offsets)) for axis in axes}
        unchecked = tuple(axis for axis in range(len(self.offsets)) if axis not in checked)
        return self._window(self.offsets, unchecked=unchecked)

    @builtin
    def advance(self, offsets: Any) -> BlockPointer:
        steps = offsets if isinstance(offsets, tuple) else (offsets,)
        moves = zip(
            self.offsets, steps, _scalars(steps, len(self.offsets), "`offsets`"), strict=True
        )
        # An axis that stands still keeps its value, so that loops need not carry it.
        moved = (old if is_number(step) and step == 0 else old + by for old, step, by in moves)
        return replace(self, offsets=tuple(moved))


@builtin
def make_block_ptr(
    base: Operand, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any = None
) -> BlockPointer:
    """A pointer to a block of a strided array, for `load`, `store` and `advance`."""
    block = arguments.shape(block_shape)
    view = _view(base, shape, strides, len(block))
    return BlockPointer(*view, block, _scalars(offsets, len(block), "`offsets`"))


@builtin
def advance(base: Any, offsets: Any) -> BlockPointer:
    """A block pointer moved by a number of elements along each axis."""
    if not isinstance(base, BlockPointer):
        raise error("bad-type", f"`advance` needs a block pointer, not {describe(base)}")
    return base.advance(offsets)


def _descriptor_update(name: str) -> Any:
    def apply(self: tensor_descriptor, offsets: Any, value: Operand) -> None:
        update(name, self._elements(offsets), value, None, "relaxed", None)

    apply.__name__ = f"atomic_{name}"
    return builtin(apply)


@dataclass(frozen=True, eq=False)
class tensor_descriptor(_Windowed):
    """A strided array that is read and written in blocks, with every axis bounds-checked."""

    _varying = ("base", "shape", "strides")
    padding_option: str

    def __repr__(self) -> str:
        return f"a descriptor of blocks {self.dtype._element}{list(self.block_shape)}"

    def _attribute(self, name: str) -> Any:
        if name == "shape" and not current().in_tile_source:
            return tuple(convert(size, I32) for size in self.shape)  # as in Triton
        return super()._attribute(name)

    @property
    def block_type(self) -> dtypes.block_type:
        return dtypes.block_type(self.dtype, self.block_shape)

    def _elements(self, offsets: object) -> Place:
        return self._window(_scalars(offsets, len(self.block_shape), "`offsets`"), descriptor=True)

    def _rows(self, rows: Operand, column: Operand) -> Place:
        picks = of_kind(rows, rules.INTEGERS, "the row indices")
        if len(self.block_shape) != 2 or self.block_shape[0] != 1 or len(picks.shape) != 1:
            raise error("bad-shape", "this needs blocks of shape [1, N] and a 1-D tile of rows")
        columns = _scalars(column, 1, "the column")[0] + tensor(builder().iota(self.block_shape[1]))
        return self._place(outer_product([picks, columns]))

    @builtin
    def load(self, offsets: Any) -> tensor:
        return self._elements(offsets).read(self._padding(self.padding_option))

    @builtin
    def store(self, offsets: Any, value: Operand) -> None:
        self._elements(offsets).write(value)

    @builtin
    def gather(self, x_offsets: Operand, y_offset: Operand) -> tensor:
        return self._rows(x_offsets, y_offset).read(self._padding(self.padding_option))

    @builtin
    def scatter(self, value: Operand, x_offsets: Operand, y_offset: Operand) -> None:
        self._rows(x_offsets, y_offset).write(value)

    atomic_add, atomic_min, atomic_max = map(_descriptor_update, ("add", "min", "max"))
    atomic_and, atomic_or, atomic_xor = map(_descriptor_update, ("and", "or", "xor"))


@builtin
def make_tensor_descriptor(
    base: Operand, shape: Any, strides: Any, block_shape: Any, padding_option: Any = "zero"
) -> tensor_descriptor:
    """A descriptor, whose `load(offsets)` and `store(offsets, value)` move one block."""
    block = arguments.shape(block_shape)
    descriptor = tensor_descriptor(*_view(base, shape, strides, len(block)), block, padding_option)
    descriptor._padding(padding_option)
    return descriptor


def _descriptor(desc: object) -> tensor_descriptor:
    if not isinstance(desc, tensor_descriptor):
        raise error("bad-type", f"expected a tensor descriptor, not {describe(desc)}")
    return desc


@builtin
def load_tensor_descriptor(desc: Any, offsets: Any) -> tensor:
    """`desc.load(offsets)`."""
    return _descriptor(desc).load(offsets)


@builtin
def store_tensor_descriptor(desc: Any, offsets: Any, value: Operand) -> None:
    """`desc.store(offsets, value)`."""
    _descriptor(desc).store(offsets, value)
