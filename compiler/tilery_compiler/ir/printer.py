"""The IR as text, a stored format. docs/internals/ir.md gives its grammar, `parser` reads it back.

tilery-ir 2
source 0 "scale.tile"

kernel scale(
    %x: *f32 multiple_of=16,
) {
    %on: bool = const type=bool value=true @0:2:9+7
    %0: f32 = const type=f32 value=0.0 @0:2:9+7
    %v: f32 = load %x, %on, %0 @0:2:9+7
}
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.core import Block, Function, Operation, Promise, Value
from tilery_compiler.ir.types import Element

FORMAT_NAME = "tilery-ir"
FORMAT_VERSION = 2

#: The names that need no quotes.
BARE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
#: The bits of the NaN that is written `nan`.
USUAL_NAN = 0x7FF8 << 48

_INDENT = "    "


def print_function(function: Function, *, debug_info: bool = True) -> str:
    """The text of `function`. Without `debug_info` it has no positions, and values are numbered."""
    printer = _Printer(debug_info)
    kernel = list(printer.function(function))
    sources = [f"source {number} {json.dumps(name)}" for name, number in printer.sources.items()]
    return "\n".join([f"{FORMAT_NAME} {FORMAT_VERSION}", *sources, "", *kernel, ""])


class _Printer:
    def __init__(self, debug_info: bool) -> None:
        self.sources: dict[str, int] = {}
        self._debug_info = debug_info
        self._labels: dict[Value, str] = {}
        self._name_counts: Counter[str] = Counter()

    def function(self, function: Function) -> Iterator[str]:
        yield f"kernel {_name(function.name)}("
        for param in function.params:
            promise = dataclasses.asdict(function.promises.get(param, Promise()))
            made = {key: value for key, value in promise.items() if value != getattr(Promise, key)}
            yield f"{_INDENT}{_words(self._definitions([param]), _attributes(made))},"
        yield ") {"
        yield from self._block(function.body, _INDENT)
        yield "}"

    def _block(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            yield from self._op(op, indent)
        if block.results:
            yield f"{indent}yield {self._uses(block.results)}"

    def _op(self, op: Operation, indent: str) -> Iterator[str]:
        line = _words(
            f"{self._definitions(op.results)} =" if op.results else "",
            op.kind.name,
            self._uses(op.args),
            _attributes(op.attrs),
            self._position(op.span) if self._debug_info else "",
        )
        for region in op.regions:
            params = f"({self._definitions(region.params)})" if region.params else ""
            yield indent + _words(line, params, "{")
            yield from self._block(region, indent + _INDENT)
            line = "}"
        yield indent + line

    def _definitions(self, values: Sequence[Value]) -> str:
        return ", ".join(f"{self._label(value)}: {value.type}" for value in values)

    def _uses(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self._label, values))

    def _label(self, value: Value) -> str:
        if value not in self._labels:
            name = _name(value.name) if value.name and self._debug_info else ""
            count = self._name_counts[name]
            self._name_counts[name] += 1
            label = str(count) if not name else f"{name}.{count}" if count else name
            self._labels[value] = f"%{label}"
        return self._labels[value]

    def _position(self, span: Span) -> str:
        def place(span: Span) -> str:
            source = self.sources.setdefault(span.source.name, len(self.sources))
            return f"@{source}:{span.line}:{span.column}+{span.length}"

        return " ".join(map(place, (span, *span.callers())))


def _words(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _name(name: str) -> str:
    return name if re.fullmatch(BARE_NAME, name) else json.dumps(name)


def _attributes(attrs: Mapping[str, object]) -> str:
    return " ".join(f"{name}={_literal(attrs[name])}" for name in sorted(attrs))


def _literal(value: object) -> str:
    if isinstance(value, bool | str | tuple):
        return json.dumps(value)
    if isinstance(value, float) and math.isnan(value):
        bits = int.from_bytes(struct.pack(">d", value))
        return "nan" if bits == USUAL_NAN else f"nan:{bits:#018x}"
    if isinstance(value, int | float | Element):
        return repr(float(value) if isinstance(value, float) else value)
    return json.dumps(str(value))
