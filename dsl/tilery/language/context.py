"""What a built-in function sees of the lowering that calls it.

A built-in is a Python function that appends ops when it is called. Most are composed from others
with ordinary operators, just as a kernel would be.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple, TypeAlias, cast

from tilery.language.constants import Function, plain
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Operation, Value
from tilery_compiler.ir.types import F32, DType, Shape

_HIDDEN_KEYWORDS = ("_semantic", "_builder", "_generator")


INDEX_NAMES = "ijklpqrstuvw"
#: For each axis of a reshaped tile, the axes that it comes from.
AxisSources: TypeAlias = Sequence[Sequence[int]]


class Sort(NamedTuple):
    #: An op that does nothing, through which the lanes go in.
    entry: Operation
    result: Value
    axis: int
    is_descending: bool


@dataclass
class PaddingNotes:
    """What the IR does not show, and is needed to keep padding out of results."""

    #: The reads of arrays that have no `else`.
    unnamed: set[Operation] = field(default_factory=set)
    #: The reductions by which built-ins steer their loops.
    internal: set[Operation] = field(default_factory=set)
    sorts: list[Sort] = field(default_factory=list)
    #: The ops of a trip of an unrolled loop, and a variable's values before and after it.
    unrolled: list[tuple[list[Operation], Value, Value]] = field(default_factory=list)
    #: For each such loop, the ops of each of its trips.
    trips: list[list[list[Operation]]] = field(default_factory=list)
    #: Shapes do not show where axes of size 1 go. None is for a reshape that was given only sizes.
    reshapes: dict[Operation, AxisSources | None] = field(default_factory=dict)

    def reshape(self, b: Builder, value: Value, shape: Shape, sources: AxisSources | None) -> Value:
        is_moved = any(list(each) != [axis] for axis, each in enumerate(sources or ()))
        if value.shape == shape and not is_moved:
            return value
        result = b.emit(ops.RESHAPE, value, shape=shape)
        assert result.op is not None
        self.reshapes[result.op] = sources
        return result


class Context(ABC):
    builder: Builder
    padding: PaddingNotes
    is_declared: ClassVar[bool] = False
    #: Whether Python's `assert` and `device_assert` are checked.
    debug: bool
    #: What `dot` in Python takes where it is given no precision, if anything.
    dot_precision: str = ""
    #: The type of a float that no operand gives one.
    default_float: DType = F32

    @property
    @abstractmethod
    def in_tile_source(self) -> bool:
        """Whether the call stands in a `.tile` file rather than in Python."""

    @abstractmethod
    def call(
        self, function: object, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> Any:
        """Calls anything that a kernel can call."""

    @abstractmethod
    def error(self, code: str, message: str, help: str | None = None) -> CompileError:
        """An error at the present operation, whose operands are labelled with their types."""

    def elements_of(self, array: Any) -> str:
        """For a hint: how the code at hand would index an `ArrayParameter`."""
        return f"`{array.name}[{', '.join(INDEX_NAMES[: len(array.shape)])}]`"

    @abstractmethod
    def require_f64(self) -> None:
        """Starts the lowering again with untyped floats in f64, unless they already are."""

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


_active: ContextVar[Context] = ContextVar("lowering")


def current() -> Context:
    if (context := _active.get(None)) is None:
        hint = "a kernel is launched with `kernel[grid](...)`"
        raise CallError("outside-kernel", "this can be called only inside a kernel", help=hint)
    return context


def is_lowering() -> bool:
    return _active.get(None) is not None


def builder() -> Builder:
    return current().builder


def error(code: str, message: str, help: str | None = None) -> CompileError:
    return current().error(code, message, help)


def builtin(function: Function) -> Function:
    """Lets kernels call a Python function with run-time values."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # Users' Python may call it too, with lists, `constexpr`s and Triton's hidden keywords.
        named = {k: plain(v) for k, v in keywords.items() if k not in _HIDDEN_KEYWORDS}
        return function(*map(plain, arguments), **named)

    call.__dict__["is_builtin"] = True
    return cast(Function, call)


def must_use_result(function: Any, advice: str = "") -> Any:
    """Makes it an error to call a function and drop its result. It may be given `advice` first."""
    if isinstance(function, str):
        return partial(must_use_result, advice=function)
    function.unused_result_advice = advice
    return function
