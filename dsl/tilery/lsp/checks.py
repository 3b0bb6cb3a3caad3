"""Decides when each document is checked, and which findings stand for its present text."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tilery.lsp.analysis import AnalysisJob, Result
from tilery.lsp.documents import Document, moved
from tilery.lsp.facts import Fact
from tilery.lsp.workers import Worker, WorkerError
from tilery.specfile.origins import real_path
from tilery.tools.checking.checker import identity_of
from tilery_compiler.diagnostics import Diagnostic, Source, Span

#: The code of the note that a check broke down.
NOT_CHECKED = "not-checked"
#: In seconds. Starting a process takes about this long, so a job that ends sooner is not killed.
_PATIENCE = 2.0
#: In seconds without an edit, before the full checks start.
_PAUSE = 0.4


@dataclass(eq=False)
class _Open:
    document: Document
    #: Counts the changes to it, and to the files that it depends on.
    revision: int = 0
    #: The latest quick result, which is for the present revision once `is_current` is set.
    quick: Result = field(default_factory=Result)
    is_current: asyncio.Event = field(default_factory=asyncio.Event)
    findings: list[Diagnostic] = field(default_factory=list)
    #: Those that only the last full check found. They stay while their lines do, or would flicker.
    slow: list[Diagnostic] = field(default_factory=list)


class _Queue:
    """The documents that wait for one worker, the one that was changed last first."""

    def __init__(self, worker: Worker, pause: float) -> None:
        self.worker, self._pause = worker, pause
        self._waiting: dict[_Open, None] = {}
        self._is_changed = asyncio.Event()

    def add(self, entry: _Open) -> None:
        self.remove(entry)
        self._waiting[entry] = None

    def remove(self, entry: _Open) -> None:
        self._waiting.pop(entry, None)
        self._is_changed.set()

    async def serve(
        self, job_of: Callable[[_Open], AnalysisJob], done: Callable[[_Open, Result], None]
    ) -> None:
        while True:
            while self._is_changed.is_set() or not self._waiting:
                await self._is_changed.wait()
                self._is_changed.clear()
                await asyncio.sleep(self._pause)
            entry = next(reversed(self._waiting))
            revision, result = entry.revision, await self._result(job_of(entry))
            if result and entry.revision == revision and entry in self._waiting:
                del self._waiting[entry]
                try:
                    done(entry, result)
                except Exception:  # It must not end the checks of all other texts.
                    traceback.print_exc()

    async def _result(self, job: AnalysisJob) -> Result | None:
        try:
            await self.worker.start()
            return await self._unless_overtaken(job)
        except (OSError, WorkerError) as error:
            message, hint = f"this file could not be checked: {error}", "the log may say more"
            return Result([Diagnostic(NOT_CHECKED, message, Span(job.source, 1, 1), help=hint)])

    async def _unless_overtaken(self, job: AnalysisJob) -> Result | None:
        """A long job gives way when the queue changes. If it is still wanted, it starts again."""

        async def overtaken() -> None:
            await asyncio.sleep(_PATIENCE)
            await self._is_changed.wait()

        work = asyncio.create_task(self.worker.run(job))
        change = asyncio.create_task(overtaken())
        try:
            await asyncio.wait([work, change], return_when=asyncio.FIRST_COMPLETED)
            return work.result() if work.done() else None
        finally:
            work.cancel()
            change.cancel()
            await asyncio.gather(work, change, return_exceptions=True)


class Checks:
    def __init__(
        self, targets: Sequence[str], is_strict: bool, report: Callable[[Document, bool], None]
    ) -> None:
        """`report` is called after each check, and told whether it was that document's last."""
        self._targets, self._is_strict, self._report = tuple(targets), is_strict, report
        #: By real path.
        self._open: dict[str, _Open] = {}
        self._quick = _Queue(Worker(is_background=False), 0)
        self._full = _Queue(Worker(is_background=True), _PAUSE)

    async def serve(self) -> None:
        try:
            with suppress(OSError, WorkerError):  # The first check tries again, and reports it.
                await self._quick.worker.start()
            await asyncio.gather(
                self._quick.serve(self._quick_job, self._quick_done),
                self._full.serve(self._full_job, self._full_done),
            )
        finally:
            await asyncio.gather(self._quick.worker.stop(), self._full.worker.stop())

    @property
    def texts(self) -> dict[str, str]:
        return {each.document.source.name: each.document.text for each in self._open.values()}

    def update(self, document: Document) -> None:
        path = real_path(document.source.name)
        entry = self._open.setdefault(path, _Open(document))
        entry.document = document
        self.changed(path)
        self._check(entry)

    def close(self, path: str) -> None:
        if entry := self._open.pop(real_path(path), None):
            self._quick.remove(entry)
            self._full.remove(entry)
            entry.is_current.set()
            self.changed(path)

    def changed(self, path: str) -> None:
        """Checks again what depends on a file."""
        for entry in self._open.values():
            if real_path(path) in entry.quick.files:
                self._check(entry)

    async def facts(self, path: str) -> list[Fact]:
        """For the present text. There are none if its check takes long."""
        if entry := self._open.get(real_path(path)):
            with suppress(TimeoutError):
                await asyncio.wait_for(entry.is_current.wait(), _PATIENCE)
                return entry.quick.facts
        return []

    def findings(self) -> dict[str, list[Diagnostic]]:
        """By the real path of their file. Several documents may lead to one."""
        found: dict[str, dict[object, Diagnostic]] = {}
        for entry in self._open.values():
            for finding in entry.findings:
                for each in self._placed(finding, entry.document.source):
                    assert each.span
                    in_file = found.setdefault(real_path(each.span.source.name), {})
                    in_file.setdefault(identity_of(each), each)
        return {path: list(each.values()) for path, each in found.items()}

    def _placed(self, finding: Diagnostic, own: Source) -> Iterator[Diagnostic]:
        """In the present text. One in an imported helper also shows at the call that led there."""
        assert finding.span
        spans = [finding.span, *finding.span.callers()]
        call = next((span for span in spans if span.source.name == own.name), finding.span)
        for span in dict.fromkeys([finding.span, call]):
            entry = self._open.get(real_path(span.source.name))
            if present := moved(span, entry.document.source) if entry else span:
                labels = finding.labels if span is finding.span else {finding.span: "found here"}
                yield replace(finding, span=present, labels=labels)

    def _check(self, entry: _Open) -> None:
        entry.revision += 1
        entry.is_current.clear()
        self._full.remove(entry)
        self._quick.add(entry)

    def _quick_job(self, entry: _Open) -> AnalysisJob:
        return AnalysisJob(entry.document.source, entry.document.is_yaml, self.texts)

    def _full_job(self, entry: _Open) -> AnalysisJob:
        return replace(self._quick_job(entry), targets=self._targets, is_strict=self._is_strict)

    def _quick_done(self, entry: _Open, result: Result) -> None:
        entry.quick = result
        entry.findings = result.findings if result.is_final else result.findings + entry.slow
        entry.is_current.set()
        if not result.is_final:
            self._full.add(entry)
        self._report(entry.document, result.is_final)

    def _full_done(self, entry: _Open, result: Result) -> None:
        quick = set(map(identity_of, entry.quick.findings))
        entry.slow = [each for each in result.findings if identity_of(each) not in quick]
        has_failed = any(each.code == NOT_CHECKED for each in result.findings)
        entry.findings = entry.quick.findings * has_failed + result.findings
        self._report(entry.document, True)
