"""Checks one document. This runs in a child process: see `workers.py`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tilery.frontend.lowering.observing import observations
from tilery.frontend.recovery import MOST_ERRORS, recover
from tilery.lsp.documents import Document, EditorFiles, is_yaml
from tilery.lsp.facts import Fact, facts_of
from tilery.specfile.discovery import looks_like_spec
from tilery.specfile.document import parse_document
from tilery.specfile.origins import real_path
from tilery.tools.checking.checker import Checker
from tilery.tools.checking.quick import QuickChecker
from tilery_compiler.diagnostics import Diagnostic, Source, Span, TileryError


@dataclass(frozen=True)
class AnalysisJob:
    source: Source
    is_yaml: bool
    #: Those of all open documents, by path.
    texts: Mapping[str, str]
    #: Without any, only the quick checks are made.
    targets: tuple[str, ...] = ()
    is_strict: bool = False


@dataclass
class Result:
    findings: list[Diagnostic] = field(default_factory=list)
    facts: list[Fact] = field(default_factory=list)
    #: The real paths of the files that it depends on.
    files: set[str] = field(default_factory=set)
    #: Whether the full checks could find no more.
    is_final: bool = True


def analyse(job: AnalysisJob) -> Result:
    path, files = job.source.name, EditorFiles(job.texts)
    if job.is_yaml:
        if not looks_like_spec(job.source):
            return Result()
        if errors := _yaml_errors(job.source):
            return Result(errors)
        checker = _checker(job, files)
        checker.check_spec(Path(path))
        return Result(checker.findings, [], files.wanted, bool(job.targets))

    errors, text, _ = recover(job.source)
    if errors:  # What is left still has types to show. Its findings may be of our own making.
        files = EditorFiles({**job.texts, path: text})
    checker = _checker(job, files)
    with observations() as observed:
        for spec in _specs_of(path, job.texts):
            checker.check_spec(spec)
        checker.check_tile_file(Path(path))
    facts = [] if job.targets else facts_of(observed, path)
    return Result(errors or checker.findings, facts, files.wanted, bool(job.targets or errors))


def warm_up() -> None:
    """Imports what a check needs, while the editor is still starting."""
    text = "kernel k(out y: T[N]) {\n axis i < N\n y[i] = tanh(i)\n}"
    analyse(AnalysisJob(Source("<k>", text), False, {"<k>": text}))


def _checker(job: AnalysisJob, files: EditorFiles) -> Checker:
    return Checker(job.targets, job.is_strict, files) if job.targets else QuickChecker(files)


def _specs_of(path: str, texts: Mapping[str, str]) -> Iterator[Path]:
    """Those that name a `.tile` file, among the open ones and those beside it."""
    files, file = EditorFiles(texts), Path(path)
    beside = (str(file.parent / name) for name in files.names_in(file.parent))
    naming = re.compile(rf"""source["']?\s*:\s*["']?([^\n"']*{re.escape(file.name)})""")
    for other in map(Path, filter(is_yaml, dict.fromkeys([*beside, *texts]))):
        with suppress(TileryError):
            found = naming.search(files.read(other).text)
            if found and real_path(other.parent / found[1].replace("\\", "/")) == real_path(path):
                yield other


def _yaml_errors(source: Source) -> list[Diagnostic]:
    """The parser stops at the first, so the later top-level entries are then read one by one."""
    if not (first := _yaml_error(source)):
        return []
    errors, document = [first], Document(source, True)
    assert first.span
    for entry in re.finditer(r"^\w.*(?:\n(?!\w).*)*", source.text, re.M):
        if first.code == "limit" or len(errors) == MOST_ERRORS:
            break
        line = document.span(*entry.span()).line
        if line > first.span.line:
            found = _yaml_error(Source.excerpt(source.name, line, entry[0]))
            if found and found.span and found.code != "yaml-alias":
                span = Span(source, found.span.line, found.span.column, found.span.length)
                errors.append(Diagnostic(found.code, found.message, span, help=found.help))
    return errors


def _yaml_error(source: Source) -> Diagnostic | None:
    try:
        parse_document(source)
    except TileryError as error:
        return error.diagnostic
    return None
