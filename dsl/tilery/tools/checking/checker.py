"""Decides what each file is, and gathers the findings of all of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilery.files import files_under
from tilery.frontend.python_kernel import AnyKernel
from tilery.frontend.tile_file import TileFile, TileKernel, load_tile_file
from tilery.specfile.discovery import specs_under
from tilery.specfile.model import Spec
from tilery.specfile.origins import Origin, real_path
from tilery.specfile.reader import SpecReader
from tilery.tools.checking.compiling import compile_spec
from tilery.tools.checking.guessing import compile_kernel
from tilery.tools.checking.lints import kernel_lints, spec_lints, without_misspelt
from tilery.tools.checking.names import undefined_names
from tilery.tools.proofs.claims import Claim
from tilery.tools.proofs.prover import prove
from tilery_compiler.diagnostics import Diagnostic, Source, Span, TileryError


@dataclass
class CheckReport:
    """Each finding has a place, and they are in the order of their places."""

    specs: int = 0
    tile_files: int = 0
    findings: list[Diagnostic] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)


def check_paths(
    paths: Sequence[Path], targets: Sequence[str], *, strict: bool = False
) -> CheckReport:
    """If `strict`, a claim that is neither proved nor refuted is a finding."""
    tile_files = [p for p in files_under(paths, (".tile",)) if p.suffix.lower() == ".tile"]
    specs = specs_under([p for p in paths if p.is_dir() or p.suffix.lower() != ".tile"])
    checker = Checker(targets, strict)
    for path in specs:
        checker.check_spec(path)
    for path in tile_files:
        checker.check_tile_file(path)
    return CheckReport(len(specs), len(tile_files), checker.findings, checker.claims)


class Checker:
    """Give it the specs first, so that their kernels are not compiled with guesses."""

    def __init__(
        self, targets: Sequence[str], is_strict: bool = False, origin: Origin | None = None
    ) -> None:
        self._targets, self._is_strict, self._origin = targets, is_strict, origin or Origin()
        self.claims: list[Claim] = []
        self._findings: dict[tuple[str, int, int, str, str], Diagnostic] = {}
        #: The kernels that have been looked at, by file and name.
        self._seen: set[tuple[str, str]] = set()
        self._seen_specs: set[str] = set()
        #: The files that specs have loaded, which need not be parsed again.
        self._sources: dict[str, TileFile] = {}

    @property
    def findings(self) -> list[Diagnostic]:
        found = [self._findings[place] for place in sorted(self._findings)]
        return list(without_misspelt(found))

    def _add(self, findings: Iterable[Diagnostic], path: Path) -> None:
        for found in findings:
            placed = replace(found, span=found.span or Span(Source(str(path)), 1, 1))
            self._findings.setdefault(identity_of(placed), placed)

    def check_spec(self, path: Path) -> None:
        reader = SpecReader(self._origin)
        spec = reader.read(path)
        self._add((error.diagnostic for error in reader.errors), path)
        if spec:
            self._check_op(spec)
        # Without a sound spec, its kernels can still be checked alone.
        for kernel in reader.kernels:
            if isinstance(kernel, TileKernel):
                self._sources[_identity(kernel)[0]] = kernel.file
            self._check_kernel(kernel, path)

    def _check_op(self, spec: Spec) -> None:
        assert spec.span
        path = Path(spec.span.source.name)
        if os.path.realpath(path) in self._seen_specs:
            return
        self._seen_specs.add(os.path.realpath(path))
        self._seen.update(_identity(step.kernel) for step in spec.steps)
        self._add(spec_lints(spec, path), path)
        self._add(self._try_op(spec), path)
        if spec.backward:
            self._check_op(spec.backward)

    def _try_op(self, spec: Spec) -> Iterator[Diagnostic]:
        compiled = list(compile_spec(spec, self._targets))
        if all(found.code == "unwritten-output" for found in compiled):
            self.claims += (claims := prove(spec, self._targets))
            # A counterexample has the smallest sizes, so it takes the place of a test case.
            yield from filter(None, (claim.finding(self._is_strict) for claim in claims))
        yield from compiled

    def _try_kernel(self, kernel: TileKernel) -> Iterator[Diagnostic]:
        return compile_kernel(kernel, self._targets)

    def check_tile_file(self, path: Path) -> None:
        try:
            known = self._sources.get(os.path.realpath(path))
            file = known or load_tile_file(path, None, self._origin.read)
        except TileryError as error:
            self._add([error.diagnostic], path)
            return
        for kernel in file.kernels.values():
            self._check_kernel(kernel, path)
        self._add(undefined_names(file), path)

    def _check_kernel(self, kernel: object, path: Path) -> None:
        if isinstance(kernel, TileKernel) and _identity(kernel) not in self._seen:
            self._seen.add(_identity(kernel))
            self._add(kernel_lints(Spec.of_kernel(kernel)), path)
            self._add(self._try_kernel(kernel), path)


def identity_of(found: Diagnostic) -> tuple[str, int, int, str, str]:
    """The same for two reports of one mistake. It sorts them by their places."""
    assert found.span
    # A kernel's mistake is reported for each of its types, with another message each time.
    wording = found.message if found.code.startswith("spec-") else ""
    span = found.span
    return real_path(span.source.name), span.line, span.column, found.code, wording


def _identity(kernel: AnyKernel) -> tuple[str, str]:
    return os.path.realpath(kernel.span.source.name), kernel.name
