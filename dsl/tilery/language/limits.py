"""The stated limits of the front end. Each is far above what real kernels need."""

from __future__ import annotations

from tilery_compiler.diagnostics import CompileError, Span

FILE_BYTES = 4 * 2**20
SYNTAX_DEPTH = 150
IMPORT_DEPTH = 32
CALL_DEPTH = 64
#: Run-time branches, loops and calls, one inside another.
REGION_DEPTH = 100
#: Ops made, statements and calls lowered, and trips unrolled, in one kernel.
LOWERING_STEPS = 200_000
TILE_RANK = 32
TILE_ELEMENTS = 2**22
INTEGER_BITS = 4096
#: Items of a compile-time tuple or string.
SEQUENCE_LENGTH = 2**16


def exceeded(what: str, limit: int, span: Span | None, help: str | None = None) -> CompileError:
    return CompileError("limit", f"{what} is over the limit of {limit:,}", span, help=help)
