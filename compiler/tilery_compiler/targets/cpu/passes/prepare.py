"""The passes that bring optimised IR into the form that the CPU's code generator takes."""

from __future__ import annotations

from functools import partial

from tilery_compiler.ir.core import Function
from tilery_compiler.passes import CLEAN_UP
from tilery_compiler.passes.dead import remove_dead
from tilery_compiler.passes.fuse import fuse_multiply_add
from tilery_compiler.passes.refusals import refuse_assembly
from tilery_compiler.passes.runner import Pass, run_passes
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.ops import DIALECT
from tilery_compiler.targets.cpu.passes.counting import count_into_bins
from tilery_compiler.targets.cpu.passes.expansions import expand_ops
from tilery_compiler.targets.cpu.passes.fused_sums import fuse_sums_of_products
from tilery_compiler.targets.cpu.passes.hints import describe_accesses
from tilery_compiler.targets.cpu.passes.narrow_floats import widen_narrow_floats
from tilery_compiler.targets.cpu.passes.narrow_operands import narrow_operands
from tilery_compiler.targets.cpu.passes.prefetch import prefetch
from tilery_compiler.targets.cpu.passes.range_tests import merge_range_tests
from tilery_compiler.targets.cpu.passes.retiling.accumulators import reduce_early
from tilery_compiler.targets.cpu.passes.retiling.flattening import flatten_short_rows
from tilery_compiler.targets.cpu.passes.retiling.merging import merge_programs
from tilery_compiler.targets.cpu.passes.retiling.narrowing import narrow_products, narrow_row_loops
from tilery_compiler.targets.cpu.passes.retiling.segments import cut_into_segments
from tilery_compiler.targets.cpu.passes.retiling.unrolling import unroll_short_rows
from tilery_compiler.targets.cpu.passes.short_loops import unroll_short_loops
from tilery_compiler.targets.cpu.passes.streaming import stream_large_outputs
from tilery_compiler.targets.cpu.passes.trim import trim_products


def prepare(function: Function, machine: Machine, enable_fp_fusion: bool = True) -> Function:
    refuse_assembly(function)
    return run_passes(function, pipeline(machine, enable_fp_fusion), DIALECT)


def pipeline(machine: Machine, enable_fp_fusion: bool = True) -> list[Pass]:
    fusion: list[Pass] = [fuse_multiply_add, fuse_sums_of_products]
    streaming = partial(stream_large_outputs, least_bytes=machine.least_streamed_bytes)
    also_gathers = partial(reduce_early, gathered_lanes=machine.lanes)
    return [
        count_into_bins,
        partial(unroll_short_loops, lanes=machine.lanes),
        reduce_early if machine.has_mask_registers else also_gathers,
        remove_dead,  # resizing needs every value to be used
        narrow_products,
        partial(expand_ops, machine=machine),  # after narrowing, which makes products of one row
        partial(widen_narrow_floats, machine=machine),
        remove_dead,
        partial(narrow_row_loops, most_streams=machine.tuning.most_streams),
        partial(merge_programs, lanes=machine.lanes),
        flatten_short_rows,
        unroll_short_rows,
        partial(cut_into_segments, lanes=machine.lanes),
        *(fusion if machine.features.fma and enable_fp_fusion else []),
        trim_products,
        describe_accesses,
        partial(narrow_operands, machine=machine),  # after loads have been transposed
        streaming,
        remove_dead,
        partial(prefetch, most_bytes=machine.tuning.l2_bytes),
        merge_range_tests,  # last, since the analyses know only signed bounds
        *CLEAN_UP,
    ]
