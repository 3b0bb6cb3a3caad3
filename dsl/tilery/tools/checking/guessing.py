"""Compiles a kernel that has no spec, with guesses at its types and constants.

When a guess fails, others are tried, one name at a time. If none compiles, the mistake is on the
furthest line that any of them reached.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilery.frontend.tile_file import TileKernel
from tilery.specfile.model import Spec
from tilery.tools.checking.compiling import Compiler
from tilery_compiler.diagnostics import CompileError, Diagnostic, TileryError
from tilery_compiler.ir.types import BOOL, F16, F32, F64, I8, I32, I64, U32

_TYPES = (F32, I32, F16, I64, I8, U32, F64, BOOL)
_CONSTANTS = (16, 1, 64, F32, I32, "", (16,), None, 0.5)
_MOST_GUESSES = 200
#: The mistakes of a declared kernel that no other type or size would mend.
_WRONG_FOR_ALL = ("missing-axis", "read-of-output", "repeated-place", "unreduced-axis")
#: Some value that was not guessed may mend these.
_OF_VALUES = frozenset(("bad-shape", "dot-shape", "limit", "out-of-range", "shape-mismatch"))


def unknown_constants(kernel: TileKernel) -> list[str]:
    names = [p.name for p in kernel.parameters if p.kind == "const" and not p.default]
    return names + sorted(kernel.signature.const_sizes)


def compile_kernel(kernel: TileKernel, targets: Sequence[str | None]) -> Iterator[Diagnostic]:
    signature, constants = kernel.signature, unknown_constants(kernel)
    choices: dict[str, Sequence[Any]] = dict.fromkeys(signature.type_variables, _TYPES)
    choices |= dict.fromkeys(constants, _CONSTANTS)
    for target in targets:
        compiler = Compiler(Spec.of_kernel(kernel), target)
        failures = [_search(compiler, mode, choices) for mode in _modes(kernel)]
        for errors in filter(None, failures):
            yield from _unless_guessed(errors, len(constants), bool(choices))
        if not any(failures) and any(compiler.unwritten()):
            _search(compiler, dict.fromkeys(constants, 1), choices)
            yield from compiler.unwritten()


def _modes(kernel: TileKernel) -> Iterator[dict[str, Any]]:
    """As it stands; with each flag the other way; and without its optional arrays."""
    yield {}
    tests = (node.test for node in ast.walk(kernel.node) if isinstance(node, ast.If))
    bare = (test.operand if isinstance(test, ast.UnaryOp) else test for test in tests)
    tested = {test.id for test in bare if isinstance(test, ast.Name)}
    for parameter in (p for p in kernel.parameters if p.kind == "const"):
        if parameter.default and isinstance(parameter.default.term, bool):
            yield {parameter.name: not parameter.default.term}
        elif not parameter.default and parameter.name in tested:
            yield {parameter.name: False}
    if optional := [p.name for p in kernel.parameters if p.optional]:
        yield dict.fromkeys(optional)


def _search(
    compiler: Compiler, fixed: Mapping[str, Any], choices: Mapping[str, Sequence[Any]]
) -> list[TileryError]:
    """The errors on the furthest line; none if a guess compiles, or if there are too many."""
    free = {name: values for name, values in choices.items() if name not in fixed}
    first = {name: values[0] for name, values in free.items()}
    pending = [first, first | {name: 1 for name in free if free[name] is _CONSTANTS}]
    furthest: list[TileryError] = []
    for count, guess in enumerate(pending):
        try:
            compiler.compile({**guess, **fixed}, {})
        except TileryError as error:
            line, best = _line(error), _line(furthest[0]) if furthest else 0
            is_new = line > best or all(_kind(error) != _kind(each) for each in furthest)
            furthest = [error] if line > best else [*furthest, error] if line == best else furthest
            if line >= best and is_new:
                others = (guess | {name: x} for name, values in free.items() for x in values)
                pending += [other for other in others if other not in pending]
            if count < _MOST_GUESSES:
                continue
        return []
    return furthest


def _line(error: TileryError) -> int:
    """In the kernel itself. What fails before it is lowered comes before all of its lines."""
    span = error.diagnostic.span
    is_lowered = isinstance(error, CompileError) or error.diagnostic.code in _WRONG_FOR_ALL
    return [span, *span.callers()][-1].line if span and is_lowered else 0


def _kind(error: TileryError) -> tuple[object, ...]:
    return error.diagnostic.code, error.diagnostic.span


def _unless_guessed(
    errors: list[TileryError], constants: int, has_guesses: bool
) -> Iterator[Diagnostic]:
    """The commonest, unless a guess has got as far as an error that another value may mend."""
    ((kind, _),) = Counter(map(_kind, errors)).most_common(1)
    alike = [error for error in errors if _kind(error) == kind]
    codes = {error.diagnostic.code for error in errors}
    numbers = [set(re.findall(r"\b\d+", error.diagnostic.message)) for error in alike]
    varies = any(each != numbers[0] for each in numbers)
    # Shapes that both grow with the one constant, as `B` and `2 * B` do, never come to match.
    both_grow = constants == 1 and "limit" not in codes and not set.intersection(*numbers)
    may_mend = "static-assert" in codes or (codes & _OF_VALUES and varies and not both_grow)
    if _line(alike[0]) and not (has_guesses and may_mend):
        yield alike[0].diagnostic
