"""The checks that are over while one types: each kernel is lowered once, and nothing is proved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from tilery.frontend.tile_file import TileKernel
from tilery.specfile.model import Spec
from tilery.specfile.origins import Origin
from tilery.tools.checking.checker import Checker
from tilery.tools.checking.compiling import Compiler
from tilery.tools.checking.guessing import compile_kernel, unknown_constants
from tilery_compiler.diagnostics import Diagnostic

#: They differ, so that the shape of a tile shows which constants it comes from.
_SIZES = (64, 32, 16, 128, 8)


class QuickChecker(Checker):
    def __init__(self, origin: Origin) -> None:
        super().__init__([], origin=origin)

    def _check_op(self, spec: Spec) -> None:
        cases = spec.test.cases[:1]
        super()._check_op(replace(spec, test=replace(spec.test, cases=cases), backward=None))

    def _try_op(self, spec: Spec) -> Iterator[Diagnostic]:
        compiler = Compiler(spec, None)
        calls = compiler.check_cases()
        yield from compiler.findings
        if calls and not spec.test.cases:
            found = compiler.attempt(*calls[0])
            yield from [found] if isinstance(found, Diagnostic) else ()

    def _try_kernel(self, kernel: TileKernel) -> Iterator[Diagnostic]:
        sizes = dict(zip(unknown_constants(kernel), cycle(_SIZES)))
        if isinstance(Compiler(Spec.of_kernel(kernel), None).attempt(sizes, {}), Diagnostic):
            yield from compile_kernel(kernel, [None])
