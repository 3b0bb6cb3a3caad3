"""Writes the modules of a package of bindings. Nothing in them depends on the time or the place."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tilery.bindings.interface import Argument, arguments_of
from tilery.bindings.overloads import overloads_of
from tilery.specfile.model import Spec

MARK = "# Written by `tilery bindgen`. Do not edit: change the spec, and run it again."
#: Of docstrings: ruff's default.
_WIDTH = 88
_INDENT = "    "


def package_text(names: Sequence[str]) -> str:
    names = sorted(names, key=_natural)
    imports = "".join(f"from ._{name} import {name}\n" for name in names)
    listed = "".join(f'    "{name}",\n' for name in sorted(names, key=_as_in_all))
    # Projects sort imports in many ways, so no one order would suit every linter's settings.
    head = f'{MARK}\n# ruff: noqa: I001, RUF100\n"""Tilery ops."""'
    return f"{head}\n\n{imports}\n__all__ = [\n{listed}]\n"


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(p), "") if p.isdecimal() else (-1, p) for p in re.findall(r"[0-9]+|[^0-9]", name)]


def _as_in_all(name: str) -> tuple[int, list[tuple[int, str]]]:
    """Constants, then classes, then the rest, as linters want `__all__`."""
    bare = name.lstrip("_") or name
    return 0 if len(name) > 1 and name.isupper() else 1 if bare[0].isupper() else 2, _natural(name)


def module_text(spec: Spec, spec_file: str, files: Mapping[str, str], kernel: str | None) -> str:
    chosen = f", {_quoted(kernel)}" if kernel else ""
    types = [overload.result for overload in overloads_of(spec)]
    lines = [
        MARK,
        # The spec's own names and text are kept, however long or unusual they are.
        "# ruff: noqa: E501, E741, I001, N802, N803, RUF001, RUF002, RUF100",
        # An array fits several overloads, of which the first is meant.
        '# mypy: disable-error-code="overload-overlap"',
        "# pyright: reportOverlappingOverload=false",
        f'"""The op `{spec.name}`, with the files that it was generated from."""',
        "",
        *(["import typing", ""] if types else []),
        *(["import numpy"] if any("[numpy." in result for result in types) else []),
        "from tilery.bindings import v2",
        "",
        "",
        "# fmt: off",
        *_function(spec),
        "",
        "",
        "_FILES = {",
        *(f"{_INDENT}{_quoted(name)}: {_block(text)}," for name, text in sorted(files.items())),
        "}",
        f"_call = v2.embedded({_quoted(spec_file)}, _FILES{chosen})",
        "# fmt: on",
    ]
    return "\n".join(lines) + "\n"


def _function(spec: Spec) -> Iterator[str]:
    arguments, overloads = arguments_of(spec), list(overloads_of(spec))
    for overload in overloads:
        yield "@typing.overload"
        yield from _header(spec.name, overload.arguments, f"{overload.result}: ...")
    yield from _header(spec.name, arguments, "typing.Any:" if overloads else "None:")
    yield from _docstring(spec, arguments)
    passed = [
        a.name if a.is_positional and not a.default else f"{a.name}={a.name}" for a in arguments
    ]
    yield from _call_lines(_INDENT, "return _call" if overloads else "_call", passed)


def _header(name: str, arguments: Sequence[Argument], rest: str) -> Iterator[str]:
    declared = [
        f"{a.name}: {a.annotation}" + (f" = {a.default}" if a.default else "") for a in arguments
    ]
    positional = sum(argument.is_positional for argument in arguments)
    if positional < len(arguments):
        declared.insert(positional, "*")
    return _call_lines("", f"def {name}", declared, f" -> {rest}")


def _call_lines(indent: str, head: str, items: Sequence[str], tail: str = "") -> Iterator[str]:
    if not items:
        yield f"{indent}{head}(){tail}"
        return
    yield f"{indent}{head}("
    yield from (f"{indent}{_INDENT}{item}," for item in items)
    yield f"{indent}){tail}"


def _docstring(spec: Spec, arguments: Sequence[Argument]) -> Iterator[str]:
    outputs = list(spec.signature.outputs.values())
    sections = {
        "Args": [f"{argument.name}: {argument.description}." for argument in arguments],
        "Returns": [f"{p.name}: {p.type_text}." for p in outputs],
        "Types": [f"{name}: {', '.join(map(str, types))}." for name, types in spec.types.items()],
        "Requires": [str(condition) for condition in spec.require],
    }
    paragraphs = re.split(r"\n\s*\n", spec.doc) if spec.doc else [f"Runs the op `{spec.name}`."]
    blocks = [_wrapped([_escaped(" ".join(text.split()))], "", "") for text in paragraphs]
    for title, entries in sections.items():
        if entries:
            blocks.append([f"{title}:", *_wrapped(map(_escaped, entries), _INDENT, 2 * _INDENT)])
    first, *rest = [line for block in blocks for line in ("", *block)][1:]
    first = re.sub('^"', r'\\"', first)
    if not rest:
        rest = [""]
    yield f'{_INDENT}"""{first}'
    yield from (f"{_INDENT}{line}" if line else "" for line in rest)
    yield f'{_INDENT}"""'


def _wrapped(texts: Iterable[str], first: str, later: str) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH - len(_INDENT) - 3, first, later, break_long_words=False, break_on_hyphens=False
    )
    return [line for text in texts for line in wrapper.wrap(text)]


def _escaped(text: str) -> str:
    """For use between triple quotes. Line ends stay as they are."""
    text = "".join(
        c if c == "\n" or (c.isprintable() and c != "\\") else ascii(c)[1:-1] for c in text
    )
    return re.sub(r'"(?="|\Z)', r'\\"', text)


def _quoted(text: str) -> str:
    return '"' + re.sub(r"[^\w./ -]", lambda found: f"\\U{ord(found[0]):08x}", text) + '"'


def _block(text: str) -> str:
    """A space that ends a line is spelt out, or tools that strip such spaces would change it."""
    return '"""\\\n' + re.sub(r" (?=\n)", r"\\x20", _escaped(text)) + '"""'
