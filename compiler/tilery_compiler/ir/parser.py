"""Reads what `printer` writes, or is written by hand. docs/internals/ir.md has the grammar."""

from __future__ import annotations

import json
import math
import re
import struct
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from tilery_compiler.diagnostics import CompileError, Source, Span, called_from, did_you_mean
from tilery_compiler.ir.builder import result_types
from tilery_compiler.ir.core import (
    OP_DEFS,
    Block,
    Dialect,
    Function,
    InvalidIR,
    Operation,
    Promise,
    Value,
)
from tilery_compiler.ir.printer import BARE_NAME, FORMAT_NAME, FORMAT_VERSION
from tilery_compiler.ir.rules import may_hold
from tilery_compiler.ir.types import DTYPES, DType, Element, Pointer, Shape, StridedArray, Type
from tilery_compiler.ir.verifier import check_op, check_parameter, declared_attributes

#: Of regions within regions, and of callers in a position.
MAX_DEPTH = 200
MAX_RANK = 64
MAX_LANES = 2**26

_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKEN_KINDS = {
    "blank": r"[ \t\r]+|#.*",
    "format": FORMAT_NAME,
    "value": rf"%(?:\d+|(?:{BARE_NAME}|{_STRING})(?:\.\d+)?)",
    "position": r"@\d{1,9}:\d{1,9}:\d{1,9}\+\d{1,9}\b",
    "float": r"(?:nan:0x[0-9a-f]{16}|nan|-?inf|-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+))\b",
    "integer": r"-?\d{1,20}\b",
    "name": rf"{BARE_NAME}(?:\.{BARE_NAME})*",
    "string": _STRING,
    "symbol": r"[][(){},:=*?]",
    "unknown": r"\w+|.",
}
_TOKEN = re.compile("|".join(f"(?P<{kind}>{p})" for kind, p in _TOKEN_KINDS.items()), re.ASCII)
_PROMISE_TYPES = {"multiple_of": int, "low": int, "high": int, "distinct": bool}
_DESCRIPTIONS = {
    "value": "a value such as `%x`",
    "integer": "an integer",
    "name": "a name",
    "string": "a string in double quotes",
    "newline": "the end of the line",
    "end": "the end of the text",
}

_T = TypeVar("_T")


def parse_function(source: Source, dialect: Dialect | None = None) -> Function:
    """A function that `verify` accepts. Raises `CompileError`, with a place in `source`."""
    return _Parser(source, dialect).file()


class _Token(NamedTuple):
    #: A key of `_TOKEN_KINDS`, `newline`, `end`, or a symbol itself.
    kind: str
    text: str
    span: Span


class _Definition(NamedTuple):
    label: _Token
    type: Type | None


def _tokens(source: Source) -> Iterator[_Token]:
    """Only the lines that hold a token end in a `newline`."""
    end = Span(source, 1, 1)
    for number, line in enumerate(source.text.split("\n"), 1):
        matches = [match for match in _TOKEN.finditer(line) if match.lastgroup != "blank"]
        for match in matches:
            kind = match[0] if match.lastgroup == "symbol" else str(match.lastgroup)
            yield _Token(kind, match[0], Span(source, number, match.start() + 1, len(match[0])))
        if matches:
            end = Span(source, number, matches[-1].end() + 1)
            yield _Token("newline", "", end)
    yield _Token("end", "", end)


def _syntax_error(message: str, token: _Token, hint: str | None = None) -> CompileError:
    return CompileError("ir-syntax", message, token.span, help=hint)


def _unquoted(text: str, token: _Token) -> str:
    try:
        return str(json.loads(text)) if text.startswith('"') else text
    except ValueError:
        raise _syntax_error("this string is malformed", token, "escape it as in JSON") from None


class _Reader:
    """Tokens, and the phrases that need no context."""

    def __init__(self, source: Source) -> None:
        self._tokens = _tokens(source)
        self.next, self._version = next(self._tokens), FORMAT_VERSION

    def accept(self, kind: str, text: str | None = None) -> _Token | None:
        token = self.next
        if token.kind != kind or text not in (None, token.text):
            return None
        self.next = next(self._tokens, token)
        return token

    def expect(self, kind: str, text: str | None = None) -> _Token:
        if token := self.accept(kind, text):
            return token
        raise self.unexpected(f"`{text}`" if text else _DESCRIPTIONS.get(kind, f"`{kind}`"))

    def unexpected(self, wanted: str) -> CompileError:
        token = self.next
        found = repr(token.text[:40]) if token.text else _DESCRIPTIONS[token.kind]
        return _syntax_error(f"expected {wanted}, but found {found}", token)

    def listed(self, kind: str, item: Callable[[], _T]) -> list[_T]:
        """Items between commas, of which there are none unless a token of `kind` comes next."""
        items = [item()] if self.next.kind == kind else []
        while items and self.accept(","):
            items.append(item())
        return items

    def integer(self) -> int:
        return int(self.expect("integer").text)

    def integers(self) -> Shape:
        self.expect("[")
        items = self.listed("integer", self.integer)
        self.expect("]")
        return tuple(items)

    def string(self) -> str:
        token = self.expect("string")
        return _unquoted(token.text, token)

    def element(self) -> Element:
        is_pointer, name = self.accept("*"), self.expect("name")
        if name.text not in DTYPES:
            message = f"there is no type `{name.text}`"
            raise _syntax_error(message, name, did_you_mean(name.text, DTYPES))
        return Pointer(DTYPES[name.text]) if is_pointer else DTYPES[name.text]

    def definition(self) -> _Definition:
        label = self.expect("value")
        if not self.accept(":"):
            return _Definition(label, None)
        element = self.element()
        if not self.accept("["):
            return _Definition(label, Type(element))
        shape = tuple(self.listed("integer", self.integer))
        if not shape and isinstance(element, DType) and self._version > 1:
            element = StridedArray(element, len(self.listed("?", lambda: self.expect("?"))))
        self.expect("]")
        return _Definition(label, Type(element, shape))

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        while name := self.accept("name"):
            if name.text in found:
                raise _syntax_error(f"`{name.text}` is given twice", name)
            self.expect("=")
            found[name.text] = self._literal()
        return found

    def _literal(self) -> object:
        if token := self.accept("name", "true") or self.accept("name", "false"):
            return token.text == "true"
        if token := self.accept("float"):
            if not token.text.startswith("nan:"):
                return float(token.text)
            (number,) = struct.unpack(">d", bytes.fromhex(token.text.removeprefix("nan:0x")))
            if not math.isnan(number):
                raise _syntax_error("these are not the bits of a NaN", token)
            return number
        readers: dict[str, Callable[[], object]] = {
            "integer": self.integer,
            "string": self.string,
            "[": self.integers,
            "name": self.element,
            "*": self.element,
        }
        if self.next.kind not in readers:
            raise self.unexpected("a number, a string, a type, a list, `true` or `false`")
        return readers[self.next.kind]()


class _Parser(_Reader):
    def __init__(self, source: Source, dialect: Dialect | None) -> None:
        super().__init__(source)
        self._dialect = dialect
        self._sources: dict[int, Source] = {}
        self._scope: ChainMap[str, Value] = ChainMap()

    def file(self) -> Function:
        self._header()
        self.expect("name", "kernel")
        name = self.accept("string") or self.accept("float") or self.expect("name")
        function = Function(_unquoted(name.text, name), Block(), dialect=self._dialect)
        self.expect("(")
        self.accept("newline")
        while self.next.kind == "value":
            self._kernel_parameter(function)
            more = self.accept(",")
            self.accept("newline")
            if not more:
                break
        self.expect(")")
        self._ops(function.body)
        self.expect("}")
        self.expect("newline")
        self.expect("end")
        return function

    def _header(self) -> None:
        self.expect("format", FORMAT_NAME)
        token, self._version = self.next, self.integer()
        if not 1 <= self._version <= FORMAT_VERSION:
            message = f"this IR is of version {self._version}, but the latest is {FORMAT_VERSION}"
            hint = "upgrade Tilery, or compile the kernel again from its source"
            raise CompileError("ir-version", message, token.span, help=hint)
        self.expect("newline")
        while self.accept("name", "source"):
            token = self.next
            if (number := self.integer()) in self._sources:
                raise _syntax_error(f"source {number} is declared twice", token)
            self._sources[number] = Source(self.string())
            self.expect("newline")

    def _kernel_parameter(self, function: Function) -> None:
        label, param, made = self.next, self._parameter(), self.attributes()
        for key, value in made.items():
            if type(value) is not _PROMISE_TYPES.get(key):
                hint = "`multiple_of`, `low` and `high` take integers, and `distinct` a bool"
                raise _syntax_error(f"`{key}` is not a valid promise", label, hint)
        function.params.append(param)
        if made:
            function.promises[param] = Promise(**made)
        try:
            check_parameter(param, Promise(**made))
        except InvalidIR as error:
            raise CompileError("ir-invalid", str(error), label.span) from None

    def _parameter(self) -> Value:
        label, type_ = self.definition()
        if type_ is None:
            raise self.unexpected("`:` and a type")
        return self._define(label, Value(type_))

    def _ops(self, block: Block) -> None:
        self.expect("{")
        self.expect("newline")
        while self.next.kind not in ("}", "end") and self.next.text != "yield":
            block.ops += self._op()

    def _region(self) -> Block:
        if len(self._scope.maps) > MAX_DEPTH:
            raise CompileError("limit", f"regions nest more than {MAX_DEPTH} deep", self.next.span)
        self._scope = self._scope.new_child()
        block = Block()
        if self.accept("("):
            block.params = self.listed("value", self._parameter)
            self.expect(")")
        self._ops(block)
        if self.accept("name", "yield"):
            block.results = self.listed("value", self._use)
            self.expect("newline")
        self.expect("}")
        self._scope = self._scope.parents
        return block

    def _op(self) -> list[Operation]:
        """The next op, after any that its migration adds."""
        old = self._dialect if self._version == 1 else None
        renamed = old.renamed if old else {}
        definitions = self.listed("value", self.definition)
        if definitions:
            self.expect("=")
        name = self.expect("name")
        if not (kind := OP_DEFS.get(renamed.get(name.text, name.text))):
            message = f"there is no op `{name.text}`"
            raise _syntax_error(message, name, did_you_mean(name.text, OP_DEFS))
        owner, is_dotted, _ = name.text.partition(".")
        if is_dotted and owner != (self._dialect and self._dialect.name):
            message = f"`{name.text}` is an op of the stage `{owner}`, but this is read as another"
            hint = f"end the file's name in `.{owner}.ir`, and compile it for a `{owner}` target"
            raise CompileError("wrong-stage", message, name.span, help=hint)
        args, attrs = self.listed("value", self._use), self.attributes()
        attrs = {renamed.get(key, key): value for key, value in attrs.items()}
        op = Operation(kind, args, attrs, self._position() or name.span)
        while self.next.kind in ("(", "{"):
            op.regions.append(self._region())
        self.expect("newline")
        try:
            added = old.migrate(op) if old else []
            # Inference reads the op's own attributes, and a layout needs the result's shape.
            others = op.attrs.keys() - op.kind.attributes.keys()
            self._convert_attributes(op, op.attrs.keys() - others)
            self._give_results(op, definitions)
            self._convert_attributes(op, others)
            check_op(op, self._dialect)
        except InvalidIR as error:
            raise CompileError("ir-invalid", str(error), name.span) from None
        return [*added, op]

    def _give_results(self, op: Operation, definitions: list[_Definition]) -> None:
        try:
            inferred = result_types(op)
        except (AttributeError, LookupError, TypeError, ValueError, AssertionError):
            # A back end's rules are written for its own passes, which give them the right form.
            if "." not in op.kind.name:
                raise
            raise InvalidIR(f"`{op.kind}` lacks operands or attributes that it needs") from None
        if len(inferred) != len(definitions):
            raise InvalidIR(f"`{op.kind}` gives {len(inferred)} results, not {len(definitions)}")
        for (label, written), type_ in zip(definitions, inferred, strict=True):
            op.results.append(self._define(label, Value(written or type_, op)))

    def _convert_attributes(self, op: Operation, names: set[str]) -> None:
        declared = declared_attributes(op.kind, self._dialect)
        for name in sorted(names):
            value = op.attrs[name]
            if parse := getattr(declared.get(name), "parse", None):
                try:
                    op.attrs[name] = parse(str(value), op.results[0].shape if op.results else ())
                except (IndexError, RecursionError, ValueError):
                    raise InvalidIR(f"`{op.kind}` lacks a valid `{name}`") from None
            # Version 1 took any value for a flag, and ignored what it had no use for.
            elif self._version == 1 and declared.get(name) is bool:
                op.attrs[name] = bool(value)
            elif self._version == 1 and not may_hold(declared.get(name, ()), value):
                del op.attrs[name]

    def _position(self) -> Span | None:
        places: list[Span] = []
        while token := self.accept("position"):
            source, line, column, length = map(int, re.findall(r"\d+", token.text))
            if source not in self._sources:
                raise _syntax_error(f"source {source} is not declared", token)
            if len(places) > MAX_DEPTH:
                raise CompileError("limit", f"a position has over {MAX_DEPTH} callers", token.span)
            places.append(Span(self._sources[source], line, column, length))
        span = None
        for place in reversed(places):
            span = called_from(place, span)
        return span

    def _define(self, label: _Token, value: Value) -> Value:
        if label.text in self._scope:
            raise CompileError("ir-invalid", f"`{label.text}` is defined twice", label.span)
        if len(value.shape) > MAX_RANK or value.type.count > MAX_LANES:
            message = f"a tile has at most {MAX_RANK} axes and {MAX_LANES:,} lanes"
            raise CompileError("limit", message, label.span)
        name = re.sub(r"\.\d+$", "", label.text[1:])
        value.name = None if name.isdigit() else _unquoted(name, label)
        self._scope[label.text] = value
        return value

    def _use(self) -> Value:
        label = self.expect("value")
        if label.text not in self._scope:
            hint = did_you_mean(label.text, self._scope)
            raise CompileError(
                "ir-invalid", f"`{label.text}` is not in scope", label.span, help=hint
            )
        return self._scope[label.text]
