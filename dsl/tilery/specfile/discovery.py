"""Finds the specs in folders, among the YAML files of other tools."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tilery.files import files_under
from tilery.frontend.sources import source_from_text
from tilery.language import limits
from tilery.specfile.document import parse_document
from tilery_compiler.diagnostics import Source, TileryError

SPEC_SUFFIXES = (".yaml", ".yml")


def specs_under(paths: Sequence[Path]) -> list[Path]:
    """A file that is named is taken for a spec, whatever it holds."""
    named = set(map(os.path.realpath, paths))
    files = files_under(paths, SPEC_SUFFIXES)
    return [path for path in files if os.path.realpath(path) in named or _may_be_spec(path)]


def _may_be_spec(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES)
    except OSError:
        return True
    text = data.decode(json.detect_encoding(data), "replace")
    return looks_like_spec(source_from_text(str(path), text))


def looks_like_spec(source: Source) -> bool:
    """Lenient, since a spec with mistakes must not be taken for some other tool's file."""
    if not re.search(r"\.tile\b|\bsource\b|\blaunch\b", source.text):
        return False
    try:
        top = parse_document(source).plain()
    except TileryError:
        top = dict(re.findall(r"""^["']?(\w+)["']?[ \t]*:[ \t"']*([^\s"']*)""", source.text, re.M))
    if not isinstance(top, dict):
        return False
    if any(isinstance(value, str) and re.fullmatch(r"\S+\.tile", value) for value in top.values()):
        return True
    if str(top.get("source")).endswith(".py"):
        return bool(top.keys() & {"launch", "steps", "bind"})
    return "launch" in top and len(top.keys() & {"version", "name", "source"}) >= 2
