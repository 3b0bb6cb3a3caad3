"""The passes that bring optimised IR into the form that `ops.py` describes."""

from __future__ import annotations

from functools import partial

from tilery_compiler.backend import OutOfResources
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function
from tilery_compiler.passes import CLEAN_UP
from tilery_compiler.passes.branches import speculate_branches
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.passes.fold import fold
from tilery_compiler.passes.fuse import fuse_multiply_add
from tilery_compiler.passes.runner import Pass, run_passes
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.exchange import shared_bytes
from tilery_compiler.targets.nvidia.layout import WARP_SIZE
from tilery_compiler.targets.nvidia.ops import DIALECT, ROLES, Layouts
from tilery_compiler.targets.nvidia.passes.allocate import allocate
from tilery_compiler.targets.nvidia.passes.assign import assign_layouts
from tilery_compiler.targets.nvidia.passes.barriers import place_barriers
from tilery_compiler.targets.nvidia.passes.clusters import split_across_cluster
from tilery_compiler.targets.nvidia.passes.coalescing import describe_accesses
from tilery_compiler.targets.nvidia.passes.consumers import overlap_products
from tilery_compiler.targets.nvidia.passes.expansions import expand_ops, widen_8_bit_floats
from tilery_compiler.targets.nvidia.passes.indices import narrow_indices
from tilery_compiler.targets.nvidia.passes.lookahead import mark_pipelined_loads
from tilery_compiler.targets.nvidia.passes.nests import flatten_nests
from tilery_compiler.targets.nvidia.passes.padding import pad
from tilery_compiler.targets.nvidia.passes.persistent import make_persistent
from tilery_compiler.targets.nvidia.passes.pipeline import pipeline
from tilery_compiler.targets.nvidia.passes.pointers import stride_pointers
from tilery_compiler.targets.nvidia.passes.specialize import specialize_warps
from tilery_compiler.targets.nvidia.passes.sums import mark_sums_of_products
from tilery_compiler.targets.nvidia.passes.tma import use_tma
from tilery_compiler.targets.nvidia.passes.units import choose_units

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
    enable_warp_specialization: bool,
    enable_persistent: bool,
) -> Function:
    _require_power_of_two("num_warps", num_warps, _MOST_WARPS)
    _require_power_of_two("num_ctas", num_ctas, _MOST_BLOCKS)
    passes = layout_passes(chip, num_warps, num_stages, num_ctas, enable_fp_fusion)
    function = run_passes(function, passes, DIALECT)
    is_hinted = any(op.attrs.get("warp_specialize") for op in function.body.walk())
    if chip.has_warpgroups and (enable_warp_specialization or is_hinted):
        passes = role_passes(num_warps, num_ctas, enable_persistent)
        staged = run_passes(function, [*passes, *memory_passes(num_warps)])
        # Pipes share their memory with nothing, so they may not fit where stages do.
        if _has_working_roles(staged) and _fits(staged, chip, num_warps):
            return staged
    staged = run_passes(function, memory_passes(num_warps))
    # Without warpgroups, Triton keeps one stage in registers. What fits there must fit here.
    if not _fits(staged, chip, num_warps) and not chip.has_warpgroups:
        return run_passes(function, memory_passes(num_warps, fewer_stages=1))
    return staged


def layout_passes(chip: Chip, warps: int, stages: int, ctas: int, fuses: bool) -> list[Pass]:
    """The first half, after which every tile has a layout."""
    blocks = chip.cluster(ctas)
    splitting: list[Pass] = [
        partial(split_across_cluster, count=blocks),
        remove_dead,
        fold,
        *CLEAN_UP,
    ]
    return [
        expand_ops,
        *([fuse_multiply_add] if fuses else []),
        pad,
        speculate_branches,  # those that padding puts in combiners
        partial(widen_8_bit_floats, chip=chip),
        fold,
        *CLEAN_UP,
        partial(describe_accesses, chip=chip),
        *(splitting if blocks > 1 else []),
        partial(refuse_what_cannot_fit, warps=warps),
        partial(choose_units, chip=chip, warps=warps),
        partial(mark_pipelined_loads, stages=stages),
        *([use_tma] if chip.has_tma else []),
        partial(stride_pointers, warps=warps),
        remove_dead,
        narrow_indices,
        *CLEAN_UP,
        partial(assign_layouts, warps=warps),
        *CLEAN_UP,
        partial(flatten_nests, warps=warps),
        *([mark_sums_of_products] if fuses else []),
    ]


def role_passes(warps: int, blocks: int, is_persistent: bool) -> list[Pass]:
    """Those of warp specialisation, which come between the halves."""
    return [
        *([partial(make_persistent, blocks=blocks)] if is_persistent else []),
        partial(specialize_warps, warps=warps, blocks=blocks),
        partial(overlap_products, warps=warps),
    ]


def memory_passes(warps: int, fewer_stages: int = 0) -> list[Pass]:
    """The second half, which fills shared memory."""
    return [
        partial(pipeline, warps=warps, fewer=fewer_stages),
        *CLEAN_UP,
        partial(allocate, warps=warps),
        partial(place_barriers, warps=warps),
    ]


def _has_working_roles(function: Function) -> bool:
    """A cluster's barrier among the consumers would wait for the producers too."""
    has_roles = any(op.kind is ROLES for op in function.body.ops)
    barriers = (op for op in function.body.walk() if op.kind is ops.BARRIER)
    return has_roles and not any(op.attrs["cluster"] for op in barriers)


def _fits(function: Function, chip: Chip, warps: int) -> bool:
    return shared_bytes(function, Layouts(function, warps)) <= chip.shared_bytes


def _require_power_of_two(name: str, value: int, most: int) -> None:
    if not 0 < value <= most or value & (value - 1):
        raise CallError("bad-option", f"`{name}` must be a power of two up to {most}, not {value}")


def refuse_what_cannot_fit(function: Function, warps: int) -> None:
    for op in function.body.walk():
        lanes = max((value.type.count for value in op.results), default=0) // (WARP_SIZE * warps)
        if lanes > _MOST_LANES_A_THREAD:
            raise OutOfResources(lanes, _MOST_LANES_A_THREAD, "a tile's lanes in each thread")
        for inner in op.regions[0].walk() if op.kind in (ops.REDUCE, ops.SCAN) else ():
            if any(value.shape for value in inner.results):
                message = "on a GPU, a combine function works on scalars alone"
                raise CompileError("tile-in-combiner", message, inner.span)
