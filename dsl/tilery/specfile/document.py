"""YAML as a tree in which every value knows its place.

PyYAML only parses. Scalars are read here, by the rules of YAML 1.2, so `on` is a name and `1e-5`
is a number; keys are always text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import yaml

from tilery.language import limits
from tilery_compiler.diagnostics import Source, Span, SpecError

_SCALARS: list[tuple[str, Callable[[str], object]]] = [
    (r"~|null|Null|NULL|", lambda _: None),
    (r"true|True|TRUE", lambda _: True),
    (r"false|False|FALSE", lambda _: False),
    (r"[-+]?[0-9]{1,100}|0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100}", lambda text: int(text, 0)),
    (r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
]
_CORE_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
# PyYAML takes no tab as a separator, and ends lines at characters that YAML 1.2 does not.
_BLANKS = str.maketrans(dict.fromkeys("\t\xa0\x85\u2028\u2029\ufeff", " "))
_TAB_INDENT = re.compile(r"\t[ \t]*[^ \t#]")


@dataclass(frozen=True)
class YamlNode:
    """A scalar, a list of nodes or a dict of nodes. In a dict, `key` is the place of its key."""

    value: Any
    span: Span
    key: Span | None = None
    depth: int = 0

    def plain(self) -> Any:
        """The value without places, as a JSON reader would give it."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def get(self, key: str) -> YamlNode | None:
        node: YamlNode | None = self.value.get(key)
        return node

    def entries(self, key: str) -> dict[str, YamlNode]:
        """The mapping under `key`, which may be left out."""
        node = self.get(key)
        return node.value or {} if node else {}

    def listed(self, key: str) -> list[YamlNode]:
        """The list under `key`, which may be left out, or written as its only item."""
        node = self.get(key)
        if node is None or node.value is None:
            return []
        return node.value if isinstance(node.value, list) else [node]


def parse_document(source: Source) -> YamlNode:
    if len(source.text) > limits.SPEC_CHARACTERS:
        what, span = "the number of characters", Span(source, 1, 1)
        raise limits.exceeded(what, limits.SPEC_CHARACTERS, span, error=SpecError)
    try:
        return _Composer(source).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, source) from None
    except yaml.reader.ReaderError as error:
        before = source.text[: error.position].split("\n")
        span = Span(source, len(before), len(before[-1]) + 1)
        message = f"YAML does not allow the character U+{error.character:04X}"
        raise SpecError("yaml-syntax", message, span, help="delete it") from None
    except (ValueError, OverflowError):
        message = "a quoted text holds an escape that is no character"
        raise SpecError("yaml-syntax", message, Span(source, 1, 1)) from None


def _with_plain_blanks(text: str) -> str:
    """Keeps every column, and a tab that indents: its width cannot be guessed."""
    lines = text.split("\n")
    return "\n".join(
        "\t" + line[1:].translate(_BLANKS) if _TAB_INDENT.match(line) else line.translate(_BLANKS)
        for line in lines
    )


def _syntax_error(error: yaml.MarkedYAMLError, source: Source) -> SpecError:
    problem = error.problem or "it cannot be read"
    unclosed = "simple key" in (error.context or "") or "end of stream" in problem
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    span = Span(source, mark.line + 1, mark.column + 1) if mark else Span(source, 1, 1)
    hints = {
        "but got '['": "inside `{...}` or `[...]`, put quotes around a value that holds brackets, "
        'as in `{x: "T[M, N]"}`, or write one entry a line',
        "'\\t'": "indent with spaces, not tabs",
        "mapping values": "put quotes around a value that holds `: `, and check the indentation",
        "expected ':'": "write `key: value`, with a space after the colon",
        "<block end>": "check the indentation, and put quotes around the whole of a value",
        "cannot start any token": "put quotes around the value",
    }
    hint = next((hint for symptom, hint in hints.items() if symptom in problem), None)
    if (source.line(span.line) or "").lstrip().startswith("```"):
        hint = "delete the lines that start with ```, which are Markdown"
    return SpecError("yaml-syntax", f"this is not YAML: {problem}", span, help=hint)


def _check_depth(depth: int, span: Span) -> None:
    if depth > limits.SPEC_DEPTH:
        raise limits.exceeded("the nesting of values", limits.SPEC_DEPTH, span, error=SpecError)


class _Composer:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._text = _with_plain_blanks(source.text)
        self._events: Iterator[Any] = yaml.parse(self._text, Loader=yaml.SafeLoader)
        self._next = next(self._events)
        #: Each with its size.
        self._anchors: dict[str, tuple[YamlNode, int]] = {}
        #: The values so far and their characters, with aliases expanded.
        self._size = 0

    def document(self) -> YamlNode:
        root = YamlNode(None, Span(self._source, 1, 1))
        self._take()
        while not isinstance(self._next, yaml.StreamEndEvent):
            self._take()
            node = self._node(depth=0, in_flow=False)
            self._take()
            if root.value is None:
                root = node
            elif node.value is not None:
                message = "a second YAML document starts here"
                raise SpecError("yaml-documents", message, node.span, help="a file holds one spec")
        return root

    def _take(self) -> Any:
        event, self._next = self._next, next(self._events)
        if isinstance(event, yaml.NodeEvent):
            self._grow(1 + len(getattr(event, "value", "")), self._span(event))
        return event

    def _grow(self, size: int, span: Span) -> None:
        self._size += size
        if self._size > limits.SPEC_SIZE:
            what = "the number of values and their characters, with aliases expanded,"
            raise limits.exceeded(what, limits.SPEC_SIZE, span, error=SpecError)

    def _span(self, event: Any) -> Span:
        start, end = event.start_mark, event.end_mark
        length = end.column - start.column if end.line == start.line else 1
        return Span(self._source, start.line + 1, start.column + 1, max(length, 1))

    def _node(self, depth: int, in_flow: bool) -> YamlNode:
        size_before, event = self._size, self._take()
        span = self._span(event)
        _check_depth(depth, span)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), span)
        if event.tag and not _CORE_TAG.fullmatch(event.tag):
            hint = "put quotes around a value that starts with `!`"
            raise SpecError("yaml-tag", f"a spec has no use for `{event.tag}`", span, help=hint)
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, in_flow)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = []
            while not isinstance(self._next, yaml.SequenceEndEvent):
                items.append(self._node(depth + 1, bool(event.flow_style)))
            node = self._collection(items, items, span)
        else:
            entries = self._mapping(depth + 1, bool(event.flow_style))
            node = self._collection(entries, list(entries.values()), span)
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - size_before
        return node

    def _collection(self, value: object, children: list[YamlNode], span: Span) -> YamlNode:
        self._take()
        depth = 1 + max((child.depth for child in children), default=0)
        _check_depth(depth, span)
        return YamlNode(value, span, depth=depth)

    def _alias(self, name: str, span: Span) -> YamlNode:
        if name not in self._anchors:
            message = f"no anchor `&{name}` is complete before this alias"
            hint = "put quotes around a value that starts with `*`"
            raise SpecError("yaml-alias", message, span, help=hint)
        node, size = self._anchors[name]
        self._grow(size, span)
        return node

    def _scalar(self, event: Any, in_flow: bool) -> YamlNode:
        span = self._span(event)
        is_text = event.tag.endswith(("str", "!")) if event.tag else event.style is not None
        if is_text:
            quoted = event.style in ("'", '"') and span.length > 2
            inner = replace(span, column=span.column + 1, length=span.length - 2)
            return YamlNode(event.value, inner if quoted else span)
        if in_flow and event.value.count("(") > event.value.count(")"):
            return self._rejoined(event)
        if re.fullmatch(r"[-+]?0[0-9]+", event.value):
            message = f"`{event.value}` is octal to some YAML readers and decimal to others"
            hint = "drop the leading zeros, or write octal with `0o`"
            raise SpecError("yaml-ambiguous", message, span, help=hint)
        for pattern, read in _SCALARS:
            if re.fullmatch(pattern, event.value):
                return YamlNode(read(event.value), span)
        return YamlNode(event.value, span)

    def _rejoined(self, first: Any) -> YamlNode:
        """Mends a call such as `cdiv(M, BM)`, which YAML splits at each comma within brackets."""
        opened = first.value.count("(") - first.value.count(")")
        end = first.end_mark
        # In a mapping each piece comes as a key, followed by an empty value.
        while isinstance(self._next, yaml.ScalarEvent) and (
            opened > 0 or not (self._next.value or self._next.style)
        ):
            piece = self._take()
            opened += piece.value.count("(") - piece.value.count(")")
            end = piece.end_mark if piece.value else end
        lines = self._text[first.start_mark.index : end.index].split("\n")
        text = " ".join(line.partition(" #")[0] for line in lines)
        return YamlNode(text, replace(self._span(first), length=len(lines[0])))

    def _mapping(self, depth: int, in_flow: bool) -> dict[str, YamlNode]:
        own: dict[str, YamlNode] = {}
        while not isinstance(self._next, yaml.MappingEndEvent):
            event = self._take()
            span = self._span(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise SpecError("yaml-key", "a key must be a name", span)
            if event.value in own:
                first = {own[event.value].key or span: "first given here"}
                message, hint = f"the key `{event.value}` is repeated", "keep one of the two"
                raise SpecError("yaml-repeated-key", message, span, labels=first, help=hint)
            own[event.value] = replace(self._node(depth, in_flow), key=span)
        merge = own.pop("<<", None)
        if merge is None:
            return own
        merged: dict[str, YamlNode] = {}
        for base in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(base.value, dict):
                raise SpecError("yaml-merge", "`<<` takes a mapping or a list of them", merge.key)
            for key, node in base.value.items():
                merged.setdefault(key, node)
        return merged | own
