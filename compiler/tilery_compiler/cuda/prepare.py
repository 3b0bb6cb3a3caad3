"""The passes that bring optimised IR into the form that `ops.py` describes."""

from __future__ import annotations

from functools import partial

from tilery_compiler.backend import OutOfResources
from tilery_compiler.cuda.allocate import allocate, shared_bytes
from tilery_compiler.cuda.assign import assign_layouts
from tilery_compiler.cuda.barriers import place_barriers
from tilery_compiler.cuda.boxes import use_boxes
from tilery_compiler.cuda.chip import Chip
from tilery_compiler.cuda.layout import WARP_SIZE
from tilery_compiler.cuda.ops import Layouts
from tilery_compiler.cuda.padding import pad
from tilery_compiler.cuda.pipeline import pipeline
from tilery_compiler.cuda.products import choose_units, fits_tensor_cores
from tilery_compiler.cuda.streams import mark_streams
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Op, OpDef
from tilery_compiler.ir.types import F8E4M3, F8E5M2, F16
from tilery_compiler.passes import CLEAN_UP, Pass, expand, run_passes
from tilery_compiler.passes.branches import speculate_branches
from tilery_compiler.passes.fold import fold
from tilery_compiler.passes.fuse import fuse_multiply_add

_MOST_WARPS = 32
#: More would hide no more latency.
_MOST_STAGES = 16
#: A thread has 255 registers. Far beyond that, code is slow to run and takes minutes to compile.
_MOST_LANES_A_THREAD = 2048


def prepare(
    function: Function, chip: Chip, num_warps: int, num_stages: int, enable_fp_fusion: bool
) -> Function:
    if not 0 < num_warps <= _MOST_WARPS or num_warps & (num_warps - 1):
        message = f"`num_warps` must be a power of two up to {_MOST_WARPS}, not {num_warps}"
        raise CallError("bad-option", message)
    passes: list[Pass] = [
        partial(expand.expand, expansions=_EXPANSIONS),
        *([fuse_multiply_add] if enable_fp_fusion else []),
        pad,
        speculate_branches,  # those that padding puts in combiners
        partial(expand.expand, expansions={ops.DOT: partial(_widen_8_bit_floats, chip)}),
        fold,
        *CLEAN_UP,
        partial(_refuse_what_cannot_fit, warps=num_warps),
        partial(choose_units, chip=chip, warps=num_warps),
        *([mark_streams] if num_stages > 1 else []),
        *([use_boxes] if chip.has_copy_engine else []),
        *CLEAN_UP,
        partial(assign_layouts, warps=num_warps),
        *CLEAN_UP,
    ]
    function = run_passes(function, passes)
    staged = _staged(function, num_warps, num_stages)
    # Before sm_90, Triton keeps one stage in registers. What fits there must fit here.
    is_too_large = shared_bytes(staged, Layouts(staged, num_warps)) > chip.shared_bytes
    if is_too_large and not chip.has_copy_engine:
        return _staged(function, num_warps, num_stages - 1)
    return staged


def _staged(function: Function, warps: int, stages: int) -> Function:
    passes: list[Pass] = [
        partial(pipeline, warps=warps, stages=min(stages, _MOST_STAGES)),
        *CLEAN_UP,
        partial(allocate, warps=warps),
        partial(place_barriers, warps=warps),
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


def _widen_8_bit_floats(chip: Chip, op: Op, b: Builder) -> None:
    """Every chip's tensor cores take f16, which holds them exactly."""
    if op.args[0].dtype in (F8E4M3, F8E5M2) and not (chip.has_fp8 and fits_tensor_cores(op)):
        op.args[:2] = [b.cast(arg, F16) for arg in op.args[:2]]


_EXPANSIONS: dict[OpDef, expand.Expansion] = {
    ops.CONCAT: expand.concat_by_gather,
    ops.SLICE: expand.slice_by_gather,
    ops.REDUCE: expand.nothing_to_combine,
    ops.SCAN: expand.nothing_to_combine,
}
