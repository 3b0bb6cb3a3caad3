"""The findings as text, JSON, GitHub's annotations and SARIF."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tilery_compiler.diagnostics import Diagnostic, Span

JSON_VERSION = 1


def as_text(findings: Sequence[Diagnostic]) -> str:
    return "".join(f"{found}\n\n" for found in findings)


def as_json(findings: Sequence[Diagnostic]) -> str:
    entries = [
        {
            **_place(found.span),
            "code": found.code,
            "message": found.message,
            "help": found.help,
            "related": [{**_place(span), "message": text} for span, text in _related(found)],
        }
        for found in findings
    ]
    return json.dumps({"version": JSON_VERSION, "findings": entries}, indent=2) + "\n"


def as_github(findings: Sequence[Diagnostic]) -> str:
    lines = []
    for found in findings:
        place = _place(found.span)
        file = _escaped(place["file"]).replace(":", "%3A").replace(",", "%2C")
        columns = f"col={place['column']},endColumn={place['end_column']}"
        properties = f"file={file},line={place['line']},{columns},title={found.code}"
        lines.append(f"::error {properties}::{_escaped(_with_help(found))}\n")
    return "".join(lines)


def as_sarif(findings: Sequence[Diagnostic]) -> str:
    rules = [{"id": code} for code in sorted({found.code for found in findings})]
    results = [
        {
            "ruleId": found.code,
            "level": "error",
            "message": _message(_with_help(found)),
            "locations": [_location(found.span)],
            "relatedLocations": [
                {"id": number, **_location(span), "message": _message(text)}
                for number, (span, text) in enumerate(_related(found))
            ],
        }
        for found in findings
    ]
    run = {
        "tool": {"driver": {"name": "tilery", "version": version("tilery"), "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2) + "\n"


FORMATS = {"text": as_text, "json": as_json, "github": as_github, "sarif": as_sarif}


def _related(found: Diagnostic) -> list[tuple[Span, str]]:
    callers = found.span.callers() if found.span else ()
    return [*found.labels.items(), *((span, "called from here") for span in callers)]


def _with_help(found: Diagnostic) -> str:
    return f"{found.message}\nhelp: {found.help}" if found.help else found.message


def _message(text: str) -> dict[str, str]:
    """In SARIF a single brace starts a placeholder."""
    return {"text": text.replace("{", "{{").replace("}", "}}")}


def _place(span: Span | None) -> dict[str, Any]:
    """A file within the current folder is named from there, which is how CI services find it."""
    assert span
    path, here = Path(os.path.abspath(span.source.name)), Path.cwd()
    file = (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()
    end = span.column + span.length
    if (line := span.source.line(span.line)) is not None:
        end = max(min(end, len(line) + 1), span.column + 1)
    return {"file": file, "line": span.line, "column": span.column, "end_column": end}


def _location(span: Span | None) -> dict[str, Any]:
    file, line, column, end = _place(span).values()
    uri = Path(file).as_uri() if Path(file).is_absolute() else quote(os.fsencode(file))
    region = {"startLine": line, "startColumn": column, "endColumn": end}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
