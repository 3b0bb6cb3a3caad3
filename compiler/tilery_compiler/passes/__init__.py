"""The passes that every target shares. A pass changes a function in place."""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.ir.core import Function
from tilery_compiler.passes.arrays import lower_arrays
from tilery_compiler.passes.branches import speculate_branches
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.passes.fold import fold
from tilery_compiler.passes.fuse import accumulate_in_dot
from tilery_compiler.passes.hints import apply_hints, has_hints
from tilery_compiler.passes.hoist import hoist_invariants
from tilery_compiler.passes.inline import inline
from tilery_compiler.passes.offsets import carry_offsets
from tilery_compiler.passes.polling import make_polls_volatile
from tilery_compiler.passes.refusals import refuse_breakpoints
from tilery_compiler.passes.runner import Pass, run_passes
from tilery_compiler.passes.subexpressions import merge_common

#: To run after a pass that builds new ops.
CLEAN_UP: Sequence[Pass] = (remove_dead, hoist_invariants, merge_common)

_SIMPLIFY: Sequence[Pass] = (
    inline,
    fold,
    inline,  # branches and loops that folding has decided
    speculate_branches,
    carry_offsets,  # after folding, which shows the steps that are uniform
    fold,
)


def use_hints(function: Function) -> None:
    """Applies and removes the hints, and then simplifies what they kept from being folded."""
    if has_hints(function):
        for run in (apply_hints, *_SIMPLIFY):
            run(function)


PIPELINE: Sequence[Pass] = (
    refuse_breakpoints,
    lower_arrays,
    *_SIMPLIFY,
    use_hints,
    make_polls_volatile,  # before they can be taken for dead
    *CLEAN_UP,
    accumulate_in_dot,  # after cleaning up, since it counts uses
    remove_dead,
)


def optimize(function: Function) -> Function:
    return run_passes(function, PIPELINE)
