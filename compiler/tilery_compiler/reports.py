"""What compiled code cannot say for itself: the texts and places of its `assert` and `print` ops.

The code hands the host only an op's number. These tables travel with the code, as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tilery_compiler.backend import assertion_failure, show
from tilery_compiler.diagnostics import CompileError, KernelError, Source, Span
from tilery_compiler.ir.core import Op
from tilery_compiler.ir.types import numpy_dtype

#: Of the tables, and of how code is launched. Saved code that has another is refused.
CODE_VERSION = 1


@dataclass(kw_only=True)
class Reports:
    version: int = CODE_VERSION
    #: Each has a `message` and a `span`.
    assertions: list[dict[str, Any]] = field(default_factory=list)
    #: Each has a `prefix`, `hex`, and `tiles`: NumPy's dtype name, shape, offset and strides.
    prints: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = {**json.loads(text)}
        if (version := fields.get("version")) != CODE_VERSION:
            message = f"this release launches code of version {CODE_VERSION}, not {version}"
            hint = "upgrade Tilery, or compile the kernel again from its source"
            raise CompileError("code-version", message, help=hint)
        return cls(**fields)

    def add_assertion(self, op: Op) -> int:
        """Its number, which is not 0."""
        self.assertions.append({"message": op.attrs["message"], "span": _span_to_json(op.span)})
        return len(self.assertions)

    def failure(self, number: int, program: Sequence[int]) -> KernelError:
        failed = self.assertions[number - 1]
        return assertion_failure(failed["message"], _span_from_json(failed["span"]), program)

    def add_print(self, op: Op, places: Iterable[tuple[Sequence[int], int, Sequence[int]]]) -> int:
        """Its number. `places` has each operand's shape, and its offset and strides in bytes."""
        tiles = [
            [value.element.numpy.name, list(shape), offset, list(strides)]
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


def _span_to_json(span: Span) -> list[list[Any]]:
    chain = (span, *span.callers())
    return [[s.source.name, s.source.line(s.line), s.line, s.column, s.length] for s in chain]


def _span_from_json(chain: list[list[Any]]) -> Span:
    (name, text, line, column, length), *callers = chain
    source = Source(name, "" if text is None else "\n" * (line - 1) + text)
    return Span(source, line, column, length, _span_from_json(callers) if callers else None)
