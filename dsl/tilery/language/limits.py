"""The limits on sources, stated in docs/reference/limits.md. Each is far above what files need."""

from __future__ import annotations

from tilery_compiler.diagnostics import CompileError, Span, TileryError

FILE_BYTES = 4 * 2**20
#: With comments and line ends.
FILE_TOKENS = 200_000
SYNTAX_DEPTH = 150
#: Also of specs that name one another as `backward`.
IMPORT_DEPTH = 32
CALL_DEPTH = 64
#: Calls of a helper from within itself, in one kernel.
RECURSIVE_CALLS = 5_000
#: Run-time branches, loops and calls, one inside another.
REGION_DEPTH = 100
#: Ops made, statements, calls and constants computed, and trips unrolled, in one kernel.
LOWERING_STEPS = 200_000
#: Operations of a declared kernel, each of which needs the one before.
GRAPH_DEPTH = 1_000
AXES = 1_000
#: Stores to one local array that no later one replaces.
LOCAL_STORES = 1_000
TILE_RANK = 32
TILE_ELEMENTS = 2**22
INTEGER_BITS = 4096
#: Items of a compile-time string, or of a tuple at all its depths.
SEQUENCE_LENGTH = 2**16

SPEC_CHARACTERS = 500_000
SPEC_DEPTH = 32
#: Values and their characters, with aliases expanded.
SPEC_SIZE = 100_000
#: Of a spec's names that are computed from one another.
DEFINITION_DEPTH = 64
TYPE_COMBINATIONS = 10_000
TUNING_CANDIDATES = 100_000

#: For a declared kernel that is too long or too deep.
UNROLLING_HINT = "a reduction along an axis, or a loop over `range`, is not unrolled"


def exceeded(
    what: str,
    limit: int,
    span: Span | None,
    help: str | None = None,
    error: type[TileryError] = CompileError,
) -> TileryError:
    return error("limit", f"{what} is over the limit of {limit:,}", span, help=help)
