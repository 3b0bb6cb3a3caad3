"""Run-time values: `tensor`, and the base of values that are made of several tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeAlias

from tilery.language import dtypes
from tilery.language.constants import Function, constexpr_type, like_tuple, tuple_type
from tilery.language.context import builtin, error
from tilery_compiler.ir.core import Value
from tilery_compiler.ir.types import Element, Shape

#: A tensor or a Python number, or whatever a kernel wrongly passed for one.
Operand: TypeAlias = Any


class tensor:
    """A scalar or a tile. One that `widens` began as a literal, and may take another's type."""

    __slots__ = ("_widens", "handle")

    def __init__(self, handle: Value, *, widens: bool = False) -> None:
        self.handle = handle
        self._widens = widens

    def __repr__(self) -> str:
        return str(self.handle.type)

    @property
    def _element(self) -> Element:
        return self.handle.element

    @property
    def shape(self) -> Shape:
        return self.handle.shape

    @property
    def numel(self) -> int:
        return self.handle.type.count

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype_of(self._element)

    @property
    def type(self) -> dtypes.dtype:
        return dtypes.block_type(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def T(self) -> tensor:
        transposed: tensor = self.trans()
        return transposed

    if TYPE_CHECKING:  # operators.py adds these, and `method` the others.

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> tensor: ...
        def __neg__(self) -> tensor: ...
        def __add__(self, other: Operand) -> tensor: ...

        __invert__ = __neg__
        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __add__
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __rpow__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__
        __eq__: Any
        __ne__: Any

    def __dir__(self) -> list[str]:
        return tensor_attributes()

    @builtin
    def to(self, dtype: Any, fp_downcast_rounding: Any = None, bitcast: Any = False) -> tensor:
        converted: tensor = self.cast(dtype, fp_downcast_rounding, bitcast)
        return converted

    def __bool__(self) -> NoReturn:
        raise error("not-constant", f"this needs a compile-time value, not {describe(self)}")

    def __iter__(self) -> NoReturn:
        raise error("bad-type", f"cannot iterate over {describe(self)}")

    __hash__ = object.__hash__


def tensor_attributes() -> list[str]:
    """What kernels may use."""
    return [name for name in vars(tensor) if name[0] != "_" and name != "handle"]


def method(function: Function) -> Function:
    """A built-in that can also be written `x.name(...)`."""
    setattr(tensor, function.__name__, made := builtin(function))
    return made


def access(function: Function) -> Function:
    """A method whose `pointer` may be an array's elements, `x[i]`, which are then not read."""
    function.__dict__["takes_place"] = True
    return method(function)


@dataclasses.dataclass(frozen=True, eq=False)
class Aggregate:
    """A record whose `_varying` fields hold tensors, and so can be carried by loops and branches.

    Users' classes derive from it, so names without an underscore are left to them.
    """

    _varying: ClassVar[tuple[str, ...]]

    def __dir__(self) -> list[str]:
        """What kernels may use."""
        data = ("shape", "strides", "dtype", "type", "block_shape", "block_type")
        methods = (n for n in dir(type(self)) if hasattr(getattr(type(self), n), "is_builtin"))
        return [*(name for name in data if hasattr(self, name)), *methods]

    def _attribute(self, name: str) -> Any:
        """An attribute as kernels see it."""
        return getattr(self, name)

    def _reading_hint(self) -> str:
        return "read its elements first"

    def _parts(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._varying)

    def _with_parts(self, parts: tuple[Any, ...]) -> Self:
        return dataclasses.replace(self, **dict(zip(self._varying, parts, strict=True)))

    def _fixed(self) -> tuple[Any, ...]:
        """What must be the same on every path."""
        names = (f.name for f in dataclasses.fields(self) if f.compare)
        return tuple(getattr(self, name) for name in names if name not in self._varying)


class Table(dict[Any, Any]):
    """A dict that a kernel made. Its keys are compile-time values, and it is never changed."""


def leaves(value: object) -> Iterator[Any]:
    """What a value is made of, through tuples, dicts and aggregates."""
    if isinstance(value, tuple):
        for part in value:
            yield from leaves(part)
    elif isinstance(value, Aggregate):
        yield from leaves(value._parts())
    elif isinstance(value, Table):
        yield from leaves(tuple(value.values()))
    else:
        yield value


def with_leaves(value: Any, new: Iterator[Any]) -> Any:
    """A value like `value`, made of the next items of `new`."""
    if isinstance(value, tuple):
        return like_tuple(value, [with_leaves(part, new) for part in value])
    if isinstance(value, Aggregate):
        return value._with_parts(with_leaves(value._parts(), new))
    if isinstance(value, Table):
        return Table({key: with_leaves(part, new) for key, part in value.items()})
    return next(new)


def map_tensors(function: Callable[[tensor], tensor], value: Any) -> Any:
    mapped = [function(leaf) if isinstance(leaf, tensor) else leaf for leaf in leaves(value)]
    return with_leaves(value, iter(mapped))


def is_runtime(value: object) -> bool:
    return any(isinstance(leaf, tensor) for leaf in leaves(value))


def type_of(value: Any) -> object:
    """The `.type` of any value."""
    if isinstance(value, tuple):
        return tuple_type([type_of(part) for part in value], getattr(value, "_fields", None))
    return value.type if isinstance(value, tensor) else constexpr_type(value)


def is_number(value: object) -> bool:
    return isinstance(value, int | float)


def type_text(value: object) -> str:
    """A value's type as labels show it. A compile-time value shows itself."""
    match value:
        case tuple():
            more = ", ..." if len(value) > 8 else "," * (len(value) == 1)
            return f"({', '.join(map(type_text, value[:8]))}{more})"
        case dtypes.dtype():
            return f"the type {value._element}"
        case tensor() | Aggregate() | str() | int() | float() | None:
            text = repr(value)
            return text if len(text) <= 80 else f"{text[:77]}..."
    return f"a {type(value).__name__}" if not callable(value) else "a function"


def describe(value: object) -> str:
    """A phrase for a value, for use within a message."""
    match value:
        case tensor():
            return f"a tile {value}" if value.shape else f"a run-time {value}"
        case tuple():
            return f"the tuple {type_text(value)}"
        case str() | int() | float() | None:
            return f"`{type_text(value)}`"
    return type_text(value)
