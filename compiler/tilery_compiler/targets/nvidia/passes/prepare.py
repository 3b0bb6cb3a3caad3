"""The passes that bring optimised IR into the form that `ops.py` describes."""

from __future__ import annotations

from functools import partial

from tilery_compiler.backend import OutOfResources
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, Op, OpDef, Value
from tilery_compiler.ir.types import F8E4M3, F8E5M2, F16, F32, I32
from tilery_compiler.passes import CLEAN_UP, expand
from tilery_compiler.passes.branches import speculate_branches
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.passes.fold import fold
from tilery_compiler.passes.fuse import fuse_multiply_add
from tilery_compiler.passes.runner import Pass, run_passes
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.codegen.pointers import stride_pointers
from tilery_compiler.targets.nvidia.codegen.sums import mark_sums_of_products
from tilery_compiler.targets.nvidia.layout import WARP_SIZE
from tilery_compiler.targets.nvidia.ops import DIALECT, Layouts
from tilery_compiler.targets.nvidia.passes.allocate import allocate, shared_bytes
from tilery_compiler.targets.nvidia.passes.assign import assign_layouts
from tilery_compiler.targets.nvidia.passes.barriers import place_barriers
from tilery_compiler.targets.nvidia.passes.clusters import share_out
from tilery_compiler.targets.nvidia.passes.coalescing import describe_accesses
from tilery_compiler.targets.nvidia.passes.indices import narrow_indices
from tilery_compiler.targets.nvidia.passes.lookahead import mark_streams
from tilery_compiler.targets.nvidia.passes.padding import pad
from tilery_compiler.targets.nvidia.passes.pipeline import pipeline
from tilery_compiler.targets.nvidia.passes.products import choose_units, fits_tensor_cores
from tilery_compiler.targets.nvidia.passes.tma import use_boxes

_TF32_BITS = -1 << 13
_MOST_WARPS = 32
#: The largest cluster that every chip can launch.
_MOST_BLOCKS = 8
#: A thread has 255 registers. Far beyond that, code is slow to run and takes minutes to compile.
_MOST_LANES_A_THREAD = 2048


def prepare(
    function: Function,
    chip: Chip,
    num_warps: int,
    num_stages: int,
    num_ctas: int,
    enable_fp_fusion: bool,
) -> Function:
    _require_power_of_two("num_warps", num_warps, _MOST_WARPS)
    _require_power_of_two("num_ctas", num_ctas, _MOST_BLOCKS)
    blocks = chip.cluster(num_ctas)
    sharing: list[Pass] = [partial(share_out, count=blocks), remove_dead, fold, *CLEAN_UP]
    passes: list[Pass] = [
        partial(expand.expand, expansions=_EXPANSIONS),
        *([fuse_multiply_add] if enable_fp_fusion else []),
        pad,
        speculate_branches,  # those that padding puts in combiners
        partial(expand.expand, expansions={ops.DOT: partial(_widen_8_bit_floats, chip)}),
        fold,
        *CLEAN_UP,
        partial(describe_accesses, chip=chip),
        *(sharing if blocks > 1 else []),
        partial(_refuse_what_cannot_fit, warps=num_warps),
        partial(choose_units, chip=chip, warps=num_warps),
        partial(mark_streams, stages=num_stages),
        *([use_boxes] if chip.has_copy_engine else []),
        partial(stride_pointers, warps=num_warps),
        remove_dead,
        narrow_indices,
        *CLEAN_UP,
        partial(assign_layouts, warps=num_warps),
        *CLEAN_UP,
        *([mark_sums_of_products] if enable_fp_fusion else []),
    ]
    function = run_passes(function, passes, DIALECT)
    staged = _staged(function, num_warps, fewer=0)
    # Without warpgroups, Triton keeps one stage in registers. What fits there must fit here.
    is_too_large = shared_bytes(staged, Layouts(staged, num_warps)) > chip.shared_bytes
    if is_too_large and not chip.has_warpgroups:
        return _staged(function, num_warps, fewer=1)
    return staged


def _require_power_of_two(name: str, value: int, most: int) -> None:
    if not 0 < value <= most or value & (value - 1):
        raise CallError("bad-option", f"`{name}` must be a power of two up to {most}, not {value}")


def _staged(function: Function, warps: int, *, fewer: int) -> Function:
    passes: list[Pass] = [
        partial(pipeline, warps=warps, fewer=fewer),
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


def _three_products(op: Op, b: Builder) -> list[Value] | None:
    """tf32x3: each operand is what tensor cores see of it, plus a rest."""
    if op.attrs["precision"] != "tf32x3" or (op.args[0].dtype, op.result.dtype) != (F32, F32):
        return None
    x, y = (
        b.bitcast(b.apply(ops.AND, b.bitcast(arg, I32), _TF32_BITS), F32) for arg in op.args[:2]
    )
    dot = partial(b.emit, ops.DOT, precision="tf32")
    rest = dot(b.emit(ops.SUB, op["a"], x), y, b.const(0, F32, op.result.shape))
    rest = dot(x, b.emit(ops.SUB, op["b"], y), rest)
    # The rest of an infinity is NaN. True NaNs show in the main product too.
    rest = b.apply(ops.SELECT, b.emit(ops.EQ, rest, rest), rest, 0)
    return [b.emit(ops.ADD, rest, dot(x, y, op["accumulator"]))]


_EXPANSIONS: dict[OpDef, expand.Expansion] = {
    ops.DOT: _three_products,
    ops.CONCAT: expand.concat_by_gather,
    ops.SLICE: lambda op, b: expand.slice_by_selection(op, b) or expand.slice_by_gather(op, b),
    ops.REDUCE: expand.nothing_to_combine,
    ops.SCAN: expand.nothing_to_combine,
}
