"""The faults that the interpreter looks for in an access that is safe to make."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilery_compiler.backend import BoundedPointer, Grid
from tilery_compiler.checking.arrays import (
    ArrayMemory,
    access_name,
    element_name,
    footprint,
    offsets_from,
    out_of_bounds,
)
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.interpreter.overflow import Wrapped
from tilery_compiler.targets.interpreter.races import Race


@dataclass(frozen=True)
class AccessRun:
    """One run of a load, store or atomic. A `place` counts among its active lanes."""

    op: Operation
    program: Grid
    pointers: Array
    mask: Array
    #: By name, the arguments from which its pointers may derive.
    memories: Mapping[str, BoundedPointer]

    @cached_property
    def addresses(self) -> Array:
        return np.asarray(self.pointers[self.mask])

    @property
    def size(self) -> int:
        return self.op.args[0].pointee.size

    def name(self, place: int) -> str:
        lane = np.argwhere(self.mask)[place].tolist() if self.mask.ndim else []
        return access_name(self.op.kind.name, self.program, lane)

    def element(self, address: int) -> str:
        if not self.memories:
            return f"the address {address:#x}"
        name = min(self.memories, key=lambda name: _distance(self.memories[name], address))
        return element_name(name, self.memories[name], address, self.size)

    def outside(self, place: int) -> KernelError:
        address = int(self.addresses[place])
        return out_of_bounds(self.name(place), self.op.span, address, self.size, self.memories)


def _distance(memory: BoundedPointer, address: int) -> int:
    area = footprint(memory)
    start = memory.address + area.start
    return max(start - address, address - (start + area.size - 1), 0)


def check_overflow(access: AccessRun, wrapped: Wrapped) -> None:
    meant = wrapped.exact[access.mask].astype(np.uint64)
    if (wrong := meant != access.addresses).any():
        place, culprit = int(wrong.argmax()), wrapped.culprit
        element = access.element(int(meant[place]))
        raise KernelError(
            "address-overflow",
            f"{access.name(place)} misses {element}, because its offset overflows 32 bits",
            access.op.span,
            labels={culprit.span: f"overflows {culprit.result.element}"},
            help="widen an operand first, as in `program_id(0).to(int64) * stride`",
        )


def check_views(access: AccessRun) -> None:
    """A raw pointer can reach all of an allocation, but is meant for the view that was passed."""
    inside = np.zeros(access.addresses.shape, bool)
    for memory in access.memories.values():
        inside |= footprint(memory).holds(offsets_from(memory, access.addresses), access.size)
    if not inside.all():
        raise access.outside(int(inside.argmin()))


def check_written(access: AccessRun) -> None:
    """Refuses a read of an output's elements that have no value, and notes those that get one."""
    op = access.op
    for memory in access.memories.values():
        if not isinstance(memory, ArrayMemory) or memory.written is None:
            continue
        area, itemsize = footprint(memory), memory.dtype.size
        offsets = offsets_from(memory, access.addresses)
        (places,) = np.nonzero(area.holds(offsets, access.size))
        first = (offsets[places] - area.start) // itemsize
        elements = first[:, None] + np.arange(max(access.size // itemsize, 1))
        if op.kind is ops.STORE or op.attrs.get("update") == "exchange":
            memory.written[elements] = True
        elif not (known := memory.written[elements].all(axis=1)).all():
            place = int(places[known.argmin()])
            element = access.element(int(access.addresses[place]))
            hint = "an `out` array starts without values: give it a fill such as `= 0`"
            raise KernelError(
                "unwritten-read",
                f"{access.name(place)} reads {element}, which nothing has written",
                op.span,
                help=f"{hint}, or declare it `inout`",
            )


def race_error(access: AccessRun, race: Race) -> KernelError:
    (other, program), op = race.earlier, access.op
    element = access.element(int(access.addresses[race.place]))
    verbs = {ops.LOAD: "reads", ops.STORE: "writes"}
    does, did = (verbs.get(each.kind, "updates") for each in (op, other))
    also = "also " if does == did else ""
    return KernelError(
        "race",
        f"{access.name(race.place)} {does} {element}, which program {program} {also}{did}",
        op.span,
        labels={} if other.span == op.span else {other.span: f"program {program} {did} it here"},
        help="programs run in any order: give each its own elements, or use atomics or `steps`",
    )
