"""Reads source files of every kind, however an editor saved them."""

from __future__ import annotations

import json
import os

from tilery.language import limits
from tilery_compiler.diagnostics import CompileError, Source, Span, TileryError


def read_source(
    path: str | os.PathLike[str], span: Span | None = None, error: type[TileryError] = CompileError
) -> Source:
    """The text of a file. `span` is the place that names it, and `error` is raised if it is bad."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as problem:
        reason = getattr(problem, "strerror", None) or str(problem)
        raise error("unreadable-file", f"cannot read `{name}`: {reason.lower()}", span) from None
    if len(data) > limits.FILE_BYTES:
        raise error("limit", f"`{name}` is over the limit of {limits.FILE_BYTES:,} bytes", span)
    encoding = json.detect_encoding(data)
    try:
        return source_from_text(name, data.decode(encoding))
    except UnicodeDecodeError as problem:
        valid = problem.object[: problem.start].decode(encoding)
        before = source_from_text(name, valid).text.split("\n")
        source = source_from_text(name, data.decode(encoding, "replace"))
        place = Span(source, len(before), len(before[-1]) + 1)
        message = f"this is not valid {encoding.upper().removesuffix('-SIG')} text"
        raise error("encoding", message, place, help="save the file as UTF-8") from None


def source_from_text(name: str, text: str) -> Source:
    return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
