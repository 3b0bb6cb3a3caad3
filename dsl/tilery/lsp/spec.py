"""What can stand at a place of a spec: keys from the schema, and names from its kernels."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tilery.frontend.fragments import parse_parameter
from tilery.frontend.sources import read_source
from tilery.lsp import builtins
from tilery.lsp.documents import LONGEST_READ, Document
from tilery.lsp.outline import OutlinedFunction, outline_of, signature_symbols
from tilery.lsp.symbols import (
    OpenCall,
    Symbol,
    WordAtCursor,
    by_name,
    extent,
    file_word,
    keywords,
    open_calls,
)
from tilery.lsp.yaml_paths import KeyPath, YamlEntry, scan
from tilery.specfile.discovery import SPEC_SUFFIXES, looks_like_spec
from tilery.specfile.model import OPTIONS
from tilery.specfile.origins import Origin, beside
from tilery.specfile.schema import schema_text
from tilery_compiler.diagnostics import Source, TileryError

_PATH_LETTER = r"""[^\s"',{}\[\]:]"""
#: The keys whose values name files, with their suffixes.
_FILES = {
    ("source",): (".tile", ".py"),
    ("backward",): SPEC_SUFFIXES,
    ("test", "reference"): (".py",),
    ("test", "inputs"): (".py", ".npy"),
}


def word_at(document: Document, offset: int, files: Origin) -> WordAtCursor:
    start, stop = extent(document.text, offset)
    if len(document.text) > LONGEST_READ:
        return WordAtCursor(start, stop, {})
    spec, here = _Spec(document, files, offset), scan(document.text[:start])
    if here.is_comment or not spec.is_spec:
        return WordAtCursor(start, stop, {})
    path, schemas = here.path, _schemas_at(here.path)
    is_mapping = any("properties" in each or "propertyNames" in each for each in schemas)
    if here.takes_key and is_mapping:
        has_colon = re.compile(r"""["']?\s*:""").match(document.text, stop)
        keys = by_name(_keys(schemas), spec.keys(path)).values()
        return WordAtCursor(
            start, stop, by_name(replace(k, suffix=": " * (not has_colon)) for k in keys)
        )
    if suffixes := _FILES.get(path[:2]):
        first, last = extent(document.text, offset, _PATH_LETTER)
        if document.text[first - 1] != ":":
            return file_word(document.source, first, last, suffixes)
        module = document.text[extent(document.text, first - 1, _PATH_LETTER)[0] : first - 1]
        return WordAtCursor(start, stop, by_name(spec.python_functions(module)))
    choices = [str(value) for each in schemas for value in each.get("enum", ())]
    return WordAtCursor(
        start, stop, by_name(_choices(choices) or spec.values(path) if schemas else ())
    )


def calls_at(document: Document, offset: int) -> Iterator[OpenCall]:
    start = document.text.rfind("\n", 0, offset) + 1
    calls = open_calls(document.text[start:offset], offset - start)
    return (call._replace(offset=start + call.offset) for call in calls if call.bracket == "(")


@cache
def _schema() -> Any:
    return json.loads(schema_text())


def _alternatives(schema: Any) -> Iterator[Any]:
    """A schema and those that it leads to without a key."""
    if isinstance(schema, dict):
        yield schema
        if "$ref" in schema:
            yield from _alternatives(_schema()["$defs"][schema["$ref"].rpartition("/")[2]])
        for key in ("items", "then", "else"):
            yield from _alternatives(schema.get(key))


def _schemas_at(path: KeyPath) -> list[Any]:
    schemas = [_schema()]
    for key in path:
        inner = (s.get("properties", {}).get(key, s.get("additionalProperties")) for s in schemas)
        schemas = [each for schema in inner for each in _alternatives(schema)]
    return schemas


def _keys(schemas: list[Any]) -> Iterator[Symbol]:
    for schema in schemas:
        for name, value in schema.get("properties", {}).items():
            yield Symbol(name, "Property", doc=value.get("description", ""))
        for names in _alternatives(schema.get("propertyNames")):
            yield from _choices(names.get("enum", ()))


def _choices(names: Iterable[str]) -> list[Symbol]:
    types = by_name(builtins.types())
    plain = (
        replace(types[n], declaration="", parameters=()) if n in types else Symbol(n, "Keyword")
        for n in names
    )
    return list(plain)


class _Spec:
    """What can be made of a spec's text, as seen from one place in it."""

    def __init__(self, document: Document, files: Origin, offset: int) -> None:
        self._document, self._files, self._offset = document, files, offset
        self._entries = scan(document.text).entries
        self._folder = Path(document.source.name).parent

    @property
    def is_spec(self) -> bool:
        """Or may become one: a file that is only begun has no key that a spec lacks."""
        keys = {entry.path[0] for entry in self._entries}
        return keys <= _schema()["properties"].keys() or looks_like_spec(self._document.source)

    def keys(self, path: KeyPath) -> list[Symbol]:
        """For a mapping whose keys are names."""
        axes = [axis for kernel in self._kernels for axis in kernel.axes]
        constants = [each for each in self._inner if each.declaration.startswith("const ")]
        arrays = [each for each in self._outer if each.bracket == "["]
        options = [each for each in _keys(_schemas_at(("launch",))) if each.name in OPTIONS]
        return {
            "bind": self._inner,
            "blocks": constants,
            "cases": [*self._outer, *constants, *self._constants],
            "constants": [*constants, *self._inner, *self._constants],
            "inputs": arrays,
            "params": [*self._params, *(each for each in self._inner if each.kind == "Variable")],
            "ranges": arrays,
            "reduce": constants,
            "space": [*constants, *axes, *self._constants, *options],
            "tiles": axes,
            "types": [each for each in self._outer if each.kind == "TypeParameter"],
        }.get(path[-1] if path else "", [])

    def values(self, path: KeyPath) -> list[Symbol]:
        if path in (("name",), ("kernel",), ("steps", "kernel")):
            source = self._value(("source",))
            kernels = [kernel.symbol for kernel in self._all_kernels.values()]
            return [*kernels, *self.python_functions(source)]
        if path in ((), ("doc",)) or path[-2:] == ("heuristic", "hint"):
            return []
        functions = builtins.formula_functions(*("flatten", "stride") * ("bind" in path))
        words = keywords("false none true" + " const inout out" * (path[0] == "params"))
        names = [*self._params, *self._constants, *self._inner]
        return [*names, *functions, *words, *_choices(each.name for each in builtins.types())]

    def python_functions(self, module: str) -> Iterator[Symbol]:
        """Found in the file's text, which is never run."""
        path = beside(self._folder, module)
        with suppress(TileryError, OSError, ValueError):
            if path.suffix.lower() == ".py" and path.is_file():
                file = Document(read_source(path), False)
                for found in re.finditer(r"^def (\w+)(\([^()]*\))?", file.text, re.M):
                    declaration = " ".join(found[0].split())
                    yield Symbol(found[1], "Function", declaration, span=file.span(*found.span(1)))

    def _text(self, entry: YamlEntry) -> tuple[str, int]:
        """A scalar value as it is written, and its offset."""
        pattern = (
            r"""[ \t]*(?:"([^"\n]*)|'([^'\n]*)|((?:[^\n#,{}\[(]|\[[^\n\]]*\]|\([^\n)]*\))*))"""
        )
        found = re.compile(pattern).match(self._document.text, entry.value)
        assert found and found.lastindex
        return found[found.lastindex].rstrip(), found.start(found.lastindex)

    def _value(self, path: KeyPath) -> str:
        return next((self._text(each)[0] for each in self._entries if each.path == path), "")

    @cached_property
    def _all_kernels(self) -> dict[str, OutlinedFunction]:
        with suppress(TileryError):
            return outline_of(self._source()).kernels
        return {}

    def _source(self) -> Source:
        return self._files.read(beside(self._folder, self._value(("source",))))

    @cached_property
    def _kernels(self) -> list[OutlinedFunction]:
        """That of the step around the place comes first."""
        steps = [each for each in self._entries if each.path == ("steps", "kernel")]
        steps.sort(key=lambda each: (each.offset > self._offset, abs(each.offset - self._offset)))
        names = [self._text(each)[0] for each in steps]
        names = names or [self._value(("kernel",)) or self._value(("name",))]
        return [self._all_kernels[name] for name in names if name in self._all_kernels]

    @cached_property
    def _inner(self) -> list[Symbol]:
        """The names of the kernels' signatures."""
        return [symbol for kernel in self._kernels for symbol in kernel.signature]

    @property
    def _outer(self) -> list[Symbol]:
        """The names of the op's signature."""
        return self._params or self._inner

    @cached_property
    def _params(self) -> list[Symbol]:
        parameters, keys = [], {}
        for entry in (each for each in self._entries if each.path[:-1] == ("params",)):
            (text, start), name = self._text(entry), entry.path[-1]
            keys[name] = self._document.span(entry.offset, entry.offset + len(name))
            with suppress(TileryError):
                span = self._document.span(start, start + len(text))
                parameters.append(parse_parameter(name, text, span))
        symbols = signature_symbols(parameters)
        return [replace(each, span=keys.get(each.name, each.span)) for each in symbols]

    @cached_property
    def _constants(self) -> list[Symbol]:
        """Those that a launch sets, and that are no parameters of a kernel."""
        found = []
        for entry in self._entries:
            name, offset = entry.path[-1], entry.offset
            declaration = f"const {name} = {self._text(entry)[0]}"
            if name == "splits":
                name, offset = self._text(entry)
                declaration = f"const {name}"
            elif entry.path[-2:-1] != ("constants",):
                continue
            span = self._document.span(offset, offset + len(name))
            found.append(Symbol(name, "Constant", declaration, span=span))
        return found
