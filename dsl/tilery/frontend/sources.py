"""Reads source files of every kind, however an editor saved them."""

from __future__ import annotations

import codecs
import os

from tilery.language import limits
from tilery_compiler.diagnostics import CompileError, Source, Span, TileryError

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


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
    encoding = encoding_of(data)
    try:
        return source_from_text(name, data.decode(encoding))
    except UnicodeDecodeError as problem:
        before = source_from_text(name, data[: problem.start].decode(encoding)).text.split("\n")
        source = source_from_text(name, data.decode(encoding, "replace"))
        place = Span(source, len(before), len(before[-1]) + 1)
        message = f"this is not valid {encoding.upper()} text"
        raise error("encoding", message, place, help="save the file as UTF-8") from None


def source_from_text(name: str, text: str) -> Source:
    return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte of a first character that is ASCII.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(0, 0, 2), "utf-8")
