"""What compiled code cannot say for itself: the texts and places of its `assert` and `print` ops.

The code hands the host only an op's number. These tables travel with the code, as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import UnionType
from typing import (
    Any,
    Self,
    TypeAlias,
    TypedDict,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import numpy as np

from tilery_compiler.backend import assertion_failure, show
from tilery_compiler.diagnostics import CompileError, KernelError, Source, Span
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import DTYPES, numpy_dtype

#: Of the tables, and of how code is launched. Saved code that has another is refused.
CODE_VERSION = 1


#: No source has more lines.
_LAST_LINE = 2**24
_NUMPY_NAMES = {dtype.numpy_name for dtype in DTYPES.values()}

#: A file's name, the line's text, and a `Span`'s line, column and length.
_Place: TypeAlias = tuple[str, str | None, int, int, int]


class BadManifest(Exception):
    """Whoever knows where the code came from makes a diagnostic of this."""


class AssertionRecord(TypedDict):
    message: str
    #: Its own place, then those of its callers.
    span: list[_Place]


class Print(TypedDict):
    prefix: str
    hex: bool
    #: NumPy's name for the type, the shape, and the offset and strides in bytes.
    tiles: list[tuple[str, list[int], int, list[int]]]


@dataclass(kw_only=True)
class Reports:
    version: int = CODE_VERSION
    assertions: list[AssertionRecord] = field(default_factory=list)
    prints: list[Print] = field(default_factory=list)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Saved code may have been edited. Raises `BadManifest`."""
        try:
            fields = {**json.loads(text)}
            if (version := fields.get("version")) != CODE_VERSION:
                message = f"this release launches code of version {CODE_VERSION}, not {version}"
                hint = "upgrade Tilery, or compile the kernel again from its source"
                raise CompileError("code-version", message, help=hint)
            made = cls(**fields)
        except (RecursionError, TypeError, ValueError):
            raise BadManifest("the manifest is not a JSON object with the right keys") from None
        for name, kind in _field_types(cls).items():
            if not (_conforms(getattr(made, name), kind) and made._makes_sense(name)):
                raise BadManifest(f"`{name}` in the manifest is not valid")
        return made

    def _makes_sense(self, name: str) -> bool:
        """Asked of each field in turn, once it is known to have the right type."""
        match name:
            case "assertions":
                spans = [assertion["span"] for assertion in self.assertions]
                places = (place for span in spans for place in span)
                return all(spans) and all(0 < line <= _LAST_LINE for _, _, line, _, _ in places)
            case "prints":
                return all(
                    dtype in _NUMPY_NAMES
                    and len(shape) == len(strides)
                    and min(offset, *shape, *strides, 0) == 0
                    for line in self.prints
                    for dtype, shape, offset, strides in line["tiles"]
                )
        return True

    def add_assertion(self, op: Operation) -> int:
        """Its number, which is not 0."""
        message = op.attrs.get("message", "")
        self.assertions.append({"message": message, "span": _span_to_json(op.span)})
        return len(self.assertions)

    def failure(self, number: int, program: Sequence[int]) -> KernelError:
        if not 0 < number <= len(self.assertions):
            return assertion_failure(f"the manifest has no assertion {number}", None, program)
        failed = self.assertions[number - 1]
        return assertion_failure(failed["message"], _span_from_json(failed["span"]), program)

    def add_print(
        self, op: Operation, places: Iterable[tuple[Sequence[int], int, Sequence[int]]]
    ) -> int:
        """Its number. `places` has each operand's shape, and its offset and strides in bytes."""
        tiles = [
            (value.element.numpy.name, list(shape), offset, list(strides))
            for value, (shape, offset, strides) in zip(op.args, places, strict=True)
        ]
        self.prints.append({"prefix": op.attrs["prefix"], "hex": op.attrs["hex"], "tiles": tiles})
        return len(self.prints) - 1

    def show(self, number: int, memory: memoryview, program: Sequence[int]) -> None:
        line = self.prints[number]
        tiles = [
            np.ndarray(shape, numpy_dtype(dtype), memory, offset, strides)
            for dtype, shape, offset, strides in line["tiles"]
        ]
        show(line["prefix"], tiles, program, hex=line["hex"])


def _span_to_json(span: Span) -> list[_Place]:
    chain = (span, *span.callers())
    return [(s.source.name, s.source.line(s.line), s.line, s.column, s.length) for s in chain]


def _span_from_json(chain: list[_Place]) -> Span | None:
    span = None
    for name, text, line, column, length in reversed(chain):
        span = Span(Source.excerpt(name, line, text), line, column, length, span)
    return span


_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def _conforms(value: Any, kind: Any) -> bool:
    """Whether what JSON gave has a type. A list stands for a tuple."""
    form, parts = get_origin(kind), get_args(kind)
    if form is UnionType:
        return any(_conforms(value, part) for part in parts)
    if form is tuple:
        is_whole = type(value) is list and len(value) == len(parts)
        return is_whole and all(map(_conforms, value, parts))
    if form in (list, dict):
        items = value.values() if type(value) is dict else value
        return type(value) is form and all(_conforms(item, parts[-1]) for item in items)
    if is_typeddict(kind):
        kinds = _field_types(kind)
        has_keys = type(value) is dict and kind.__required_keys__ <= value.keys() <= kinds.keys()
        return has_keys and all(_conforms(item, kinds[key]) for key, item in value.items())
    return kind is Any or type(value) is kind
