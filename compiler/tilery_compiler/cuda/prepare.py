"""The passes that bring optimised IR into the form that `ops.py` describes."""

from __future__ import annotations

from functools import partial

from tilery_compiler.backend import OutOfResources
from tilery_compiler.cuda.allocate import allocate
from tilery_compiler.cuda.assign import assign_layouts
from tilery_compiler.cuda.barriers import place_barriers
from tilery_compiler.cuda.layout import WARP_SIZE
from tilery_compiler.cuda.padding import pad
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Op, OpDef
from tilery_compiler.ir.types import F8E4M3, F8E5M2, F16
from tilery_compiler.passes import CLEAN_UP, expand, run_passes
from tilery_compiler.passes.branches import speculate_branches
from tilery_compiler.passes.fold import fold
from tilery_compiler.passes.fuse import fuse_multiply_add

_MOST_WARPS = 32
#: A thread has 255 registers. Far beyond that, code is slow to run and takes minutes to compile.
_MOST_LANES_A_THREAD = 2048


def prepare(function: Function, num_warps: int, enable_fp_fusion: bool) -> Function:
    if not 0 < num_warps <= _MOST_WARPS or num_warps & (num_warps - 1):
        message = f"`num_warps` must be a power of two up to {_MOST_WARPS}, not {num_warps}"
        raise CallError("bad-option", message)
    passes = [
        partial(expand.expand, expansions=_EXPANSIONS),
        *([fuse_multiply_add] if enable_fp_fusion else []),
        pad,
        speculate_branches,  # those that padding puts in combiners
        fold,
        *CLEAN_UP,
        partial(_refuse_what_cannot_fit, warps=num_warps),
        partial(assign_layouts, warps=num_warps),
        *CLEAN_UP,
        partial(allocate, warps=num_warps),
        partial(place_barriers, warps=num_warps),
    ]
    return run_passes(function, passes)


def _refuse_what_cannot_fit(function: Function, warps: int) -> None:
    for op in function.body.walk():
        lanes = max((value.type.count for value in op.results), default=0) // (WARP_SIZE * warps)
        if lanes > _MOST_LANES_A_THREAD:
            raise OutOfResources(lanes, _MOST_LANES_A_THREAD, "a tile's lanes in each thread")
        for inner in op.regions[0].walk() if op.kind in (ops.REDUCE, ops.SCAN) else ():
            if any(value.shape for value in inner.results):
                message = "on a GPU, a combine function works on scalars alone"
                raise CompileError("tile-in-combiner", message, inner.span)


def _widen_8_bit_floats(op: Op, b: Builder) -> None:
    """Every chip's tensor cores take f16, which holds them exactly."""
    if op.args[0].dtype in (F8E4M3, F8E5M2):
        op.args[:2] = [b.cast(arg, F16) for arg in op.args[:2]]


_EXPANSIONS: dict[OpDef, expand.Expansion] = {
    ops.DOT: _widen_8_bit_floats,
    ops.CONCAT: expand.concat_by_gather,
    ops.SLICE: expand.slice_by_gather,
    ops.REDUCE: expand.nothing_to_combine,
    ops.SCAN: expand.nothing_to_combine,
}
