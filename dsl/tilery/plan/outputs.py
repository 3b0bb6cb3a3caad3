"""Keeps an op from returning memory that nothing wrote.

An array that the op allocates is left as it is if its launches surely store every element. If they
surely miss some of a result, the call is refused. Otherwise the array starts as zeros: with
atomics, `while`, indices such as `i % W`, stores that depend on memory or on scalars, or over 4
million programs and iterations.
"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import partial
from typing import NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from tilery.frontend.signature import Signature
from tilery.plan.evaluation import Evaluation
from tilery.plan.plan import Allocation, Fill, Plan, PlannedLaunch
from tilery.plan.variants import Variant
from tilery_compiler.analysis.coverage import Box, Gaps, gaps
from tilery_compiler.analysis.write_sets import WriteSet, WriteSetAnalysis
from tilery_compiler.backend import Grid
from tilery_compiler.cache import current_cache, digest
from tilery_compiler.diagnostics import CallError, Source, Span
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.ir.printer import print_function

_analyses: WeakKeyDictionary[Variant, WriteSetAnalysis] = WeakKeyDictionary()


def guard_new_arrays(plan: Plan, signature: Signature, first_slot: int) -> None:
    """Adds the fills or the refusal that the plan's allocations need."""
    set_up = {copy.slot for copy in plan.copies} | plan.complete
    set_up |= {action.slot for action in plan.actions if isinstance(action, Fill)}
    blank = {
        slot: allocation
        for slot, allocation in enumerate(plan.allocations, first_slot)
        if slot not in set_up and not allocation.layout.is_empty
    }
    stored, zeroed = defaultdict[int, WriteSet](WriteSet), set[int]()
    for action in (action for action in plan.actions if isinstance(action, Evaluation)):
        zeroed |= blank.keys() & action.read
        for slot in action.written:
            stored[slot].is_exact = False
    for launch in plan.launches:
        pointers = [pointer for pointer in launch.pointers if pointer.slot in blank]
        write_sets = _write_sets(launch) if pointers else {}
        for pointer in pointers:
            early, sure = write_sets[pointer.place].before_reads, stored[pointer.slot].boxes
            if early is not None and _gaps(sure + early, blank[pointer.slot]) != Gaps(0):
                zeroed.add(pointer.slot)
        for pointer in pointers:
            stored[pointer.slot].boxes += write_sets[pointer.place].boxes
            stored[pointer.slot].is_exact &= write_sets[pointer.place].is_exact

    for slot, allocation in blank.items():
        found = _gaps(stored[slot].boxes, allocation)
        if found and found.missed and stored[slot].is_exact and allocation.is_result:
            grids = [launch.grid for launch in plan.launches]
            span = signature.by_name[allocation.name].span
            plan.refuse = plan.refuse or partial(_refuse, allocation, span, found, grids)
        elif found != Gaps(0) and (allocation.is_result or stored[slot].may_store):
            zeroed.add(slot)
    plan.actions[:0] = [Fill(slot, 0) for slot in sorted(zeroed)]


def _gaps(boxes: list[Box], allocation: Allocation) -> Gaps | None:
    layout = allocation.layout
    return gaps(boxes, math.prod(layout.shape), layout.dtype.size)


def _write_sets(launch: PlannedLaunch) -> dict[int, WriteSet]:
    variant = launch.variant()
    if variant not in _analyses:
        _analyses[variant] = WriteSetAnalysis(_write_slice(variant))
    return _analyses[variant](launch.grid, launch.fixed_arguments)


def _write_slice(variant: Variant) -> Function:
    """It is kept on disk beside the code, so that a warm start lowers nothing."""
    disk, key = current_cache(), digest("write slice", variant.compilation.known_key)
    if (data := disk.get(key)) is not None:
        return parse_function(Source("write slice", data.decode()))
    from tilery_compiler.passes.slicing import write_slice

    function = write_slice(variant.compilation.function())
    disk.put(key, print_function(function, debug_info=False).encode())
    return function


def _refuse(allocation: Allocation, span: Span, found: Gaps, grids: list[Grid]) -> NoReturn:
    name, shape = allocation.name, allocation.layout.shape
    first = [int(index) for index in np.unravel_index(found.first, shape)]
    message = (
        f"nothing would write {found.missed:,} of the {math.prod(shape):,} elements of `{name}`; "
        f"the first is {first}"
    )
    shown = " and ".join(str(list(grid)) for grid in grids) or "empty"
    hint = (
        f"the grid is {shown}: see that it and the tiles reach the end of each axis, "
        f"or give `{name}` a fill such as `= 0`"
    )
    raise CallError("unwritten-output", message, span, help=hint)
