"""Arrays, and the elements of memory that an access reaches: through pointers, or by index."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from tilery.language import borders, dtypes
from tilery.language.context import builder, current, error
from tilery.language.semantic import convert, joint_shape, of_kind, stretch, to_tensor
from tilery.language.shapes import is_whole, with_axes
from tilery.language.values import Aggregate, Operand, describe, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import BOOL, I64, DType, Shape


@dataclass(frozen=True, eq=False)
class Place:
    """Elements of memory that have not been read yet. Without a mask, every lane is on."""

    #: Pointers, or the array that `indices` index.
    subject: tensor | Strided
    shape: Shape
    indices: Sequence[tensor] = ()
    mask: tensor | None = None
    #: For the access in the IR.
    attrs: Mapping[str, object] = field(default_factory=dict)

    @property
    def pointee(self) -> DType:
        pointer = self.subject.base if isinstance(self.subject, Strided) else self.subject
        return pointer.handle.pointee

    def fit(self, value: tensor, what: str) -> tensor:
        """`value` with one lane for each element."""
        shape = self.shape
        if math.prod(joint_shape(shape, value)) != math.prod(shape):
            places = f"places of shape {list(shape)}" if shape else "one place"
            hint = "reduce it first, or give a tile of places"
            message = f"{what} has the shape {list(value.shape)}, too many lanes for {places}"
            raise error("shape-mismatch", message, hint)
        rank = len(value.shape)
        return stretch(with_axes(value, range(max(0, rank - len(shape)), rank)), shape)

    def widened(self, *values: Operand) -> Place:
        """With the elements repeated to meet every tile among `values`."""
        tiles = (value for value in values if isinstance(value, tensor))
        return replace(self, shape=joint_shape(self.shape, *tiles))

    def masked(self, mask: Operand) -> Place:
        if mask is None:
            return self
        lanes = of_kind(mask, ("bool",), "a mask", "compare it, as in `x != 0`")
        lanes = self.fit(lanes, "the mask")
        return replace(self, mask=lanes if self.mask is None else self.mask & lanes)

    def operands(self, *values: Operand) -> list[Value]:
        """As the accesses of the IR take them: the subject, the mask, the values, any indices."""
        mask = convert(True, BOOL) if self.mask is None else self.mask
        if isinstance(self.subject, Strided):
            first = self.subject._declared()
        else:
            first = stretch(self.subject, self.shape)
        data = (self.fit(convert(v, self.pointee), "the value") for v in values)
        return [x.handle for x in (first, self.fit(mask, "the mask"), *data, *self.indices)]

    def read(self, padding: Operand = None, *, volatile: bool = False) -> tensor:
        kind = ops.READ if isinstance(self.subject, Strided) else ops.LOAD
        attrs = {**self.attrs, **({"volatile": True} if volatile else {})}
        lanes = builder().emit(kind, *self.operands(0 if padding is None else padding), **attrs)
        if padding is None and isinstance(self.subject, ArrayParameter) and lanes.op is not None:
            current().padding.unnamed.add(lanes.op)
        return tensor(lanes)

    def read_or(self, padding: Operand) -> tensor:
        """A read with `else`."""
        return self.read(convert(padding, self.pointee))

    def write(self, value: Operand) -> None:
        self._require_writable()
        kind = ops.WRITE if isinstance(self.subject, Strided) else ops.STORE
        builder().op(kind, self.operands(value), (), **self.attrs)

    def for_atomics(self) -> Place:
        self._require_writable()
        return self.by_pointers()

    def by_pointers(self, **more: bool) -> Place:
        """The same elements, through pointers."""
        if not isinstance(self.subject, Strided):
            return self
        attrs = {name: value for name, value in self.attrs.items() if name != "descriptor"}
        pointers, mask = map(
            tensor, builder().op(ops.ADDRESS, self.operands(), (), **attrs, **more)
        )
        return Place(pointers, self.shape, mask=mask)

    def _require_writable(self) -> None:
        if isinstance(self.subject, ArrayParameter) and self.subject.access == "in":
            name = self.subject.name
            hint = f"declare it `out {name}` or `inout {name}`"
            raise error("read-only", f"`{name}` is an input, so it cannot be written", hint)


@dataclass(frozen=True, eq=False)
class Strided(Aggregate):
    """Memory seen as an array. Sizes and strides count elements, and are numbers or integers."""

    base: tensor
    shape: tuple[Operand, ...]
    strides: tuple[Operand, ...]

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype_of(self.base.handle.pointee)

    def _declared(self, **attrs: str) -> tensor:
        """The array of the IR."""
        numbers = (*self.shape, *self.strides)
        layout = (x if isinstance(x, tensor) else convert(x, I64) for x in numbers)
        return tensor(builder().emit(ops.ARRAY, *(x.handle for x in (self.base, *layout)), **attrs))

    def _place(self, indices: Sequence[tensor], **attrs: object) -> Place:
        """The elements at indices that broadcast together."""
        return Place(self, joint_shape(*indices), indices, attrs=attrs)


def outer_product(indices: Sequence[tensor]) -> list[tensor]:
    """Scalars as they are, and each 1-D tile along an axis of its own."""
    tiles = [place for place, index in enumerate(indices) if index.shape]
    return [
        with_axes(index, [0 if other == place else None for other in tiles])
        if index.shape
        else index
        for place, index in enumerate(indices)
    ]


@dataclass(frozen=True, eq=False)
class ArrayParameter(Strided):
    """An array parameter of a `.tile` kernel."""

    _varying: ClassVar[tuple[str, ...]] = ("base", "shape", "strides")
    #: "in", "out" or "inout"; in a declared kernel, also "local".
    access: str
    name: str = field(compare=False)
    #: Its `array` op, at the kernel's start.
    declaration: Operation | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"an array {self.dtype._element}[{', '.join(self.size_names)}]"

    @property
    def size_names(self) -> list[str]:
        names = (size.handle.name if isinstance(size, tensor) else size for size in self.shape)
        return [f"{self.name}.shape[{n}]" if x is None else str(x) for n, x in enumerate(names)]

    def _reading_hint(self) -> str:
        elements = current().elements_of(self)
        return f"an array is no value and no pointer: read its elements first, as in {elements}"

    def _declared(self, **attrs: str) -> tensor:
        # A loop or a branch may have chosen among arrays.
        if self.declaration is None or self.declaration["base"] is not self.base.handle:
            return super()._declared(role=self.access)
        return tensor(self.declaration.result)

    def _checked(self, indices: Sequence[Operand]) -> list[tensor]:
        if len(indices) != len(self.shape):
            message = f"`{self.name}` needs one index for each of its {len(self.shape)} axes"
            message += f", but has {len(indices)}"
            raise error("bad-index", message, self._miscount_hint(indices))
        return [self._index(index) for index in indices]

    def _miscount_hint(self, indices: Sequence[Operand]) -> str:
        elements = current().elements_of(self)
        if any(isinstance(index, tensor) and index._element is BOOL for index in indices):
            return f"a condition is no index: add `mask=condition` to the indices of {elements}"
        if any(index is None for index in indices) and current().is_declared:
            return f"operands line up by the names of their axes, with no `None`: write {elements}"
        if len(indices) < len(self.shape):
            return f"give them all in one pair of brackets, with no strides, as in {elements}"
        return f"write {elements}"

    def at(
        self,
        indices: Sequence[Operand],
        mask: Operand = None,
        border: object = None,
        unchecked: object = (),
    ) -> Place:
        given, attrs = self._checked(indices), self._unchecked(unchecked)
        if (mode := borders.mode_of(border)) is not None:
            given = [borders.inside(mode, *pair) for pair in zip(given, self.shape, strict=True)]
        ranks = {len(index.shape) for index in given}
        if 1 in ranks and max(ranks) > 1:
            hint = "give the 1-D tile its axes with `[:, None]` or `[None, :]`"
            raise error("bad-index", "1-D indices cannot be mixed with those of higher rank", hint)
        return self._place(outer_product(given) if 1 in ranks else given, **attrs).masked(mask)

    def _unchecked(self, axes: object) -> dict[str, tuple[int, ...]]:
        is_list = isinstance(axes, tuple | list) and all(type(axis) is int for axis in axes)
        if not (is_list and isinstance(axes, Sequence) and {*axes} <= {*range(len(self.shape))}):
            message = f"`unchecked` takes a list of the axes of `{self.name}`, not {describe(axes)}"
            raise error("bad-index", message, f"they count from 0, and it has {len(self.shape)}")
        return {"unchecked": tuple(sorted({*axes}))} if axes else {}

    def _index(self, index: Operand) -> tensor:
        hint: str | None
        if not isinstance(index, tensor | int | float):
            shown = "a slice" if isinstance(index, slice) else describe(index)
            hint = "index with integers and tiles of them, such as `start + arange(BLOCK)`"
            if current().is_declared:
                hint = f"an axis takes all its indices at once: write {current().elements_of(self)}"
                if isinstance(index, slice) and not is_whole(index):
                    hint = "compute the index from an axis `i`, as `i + 1`, `2 * i` or `N - 1 - i`"
            raise error("bad-index", f"{shown} cannot index the array `{self.name}`", hint)
        if type(index) is int and index != I64.wrap(index):
            raise error("out-of-range", f"the index {describe(index)} does not fit in i64")
        value = convert(index, I64) if type(index) is int else to_tensor(index)
        hint = {
            "float": "`/` gives a float, and `//` an integer; `i32(v)` casts",
            "bool": "a condition goes after the indices, as `mask=condition`",
        }.get(value._element.kind)
        return of_kind(value, rules.INTEGERS, "an index", hint)


def place_of(pointer: Operand, what: str) -> Place:
    """The `pointer` argument of an access, which may already be an array's elements."""
    if isinstance(pointer, Place):
        return pointer
    if isinstance(pointer, ArrayParameter):
        hint = f"say which elements, as in `{pointer.name}[i]`"
        raise error("bad-type", f"{what} cannot take the whole array `{pointer.name}`", hint)
    pointers = of_kind(pointer, ("pointer",), what)
    return Place(pointers, pointers.shape)
