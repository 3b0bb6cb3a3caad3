"""What is left to do at each call, once its types, shapes, strides and constants are known.

A call's arguments and the arrays made for it are numbered; these numbers are their slots.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tilery.arrays.layout import Layout
from tilery.frontend.specialization import Shaped, Specialization
from tilery.plan.evaluation import Evaluation
from tilery.plan.inspection import Inspected
from tilery.plan.variants import Variant, Variants
from tilery.specfile.model import Step
from tilery_compiler.backend import BoundedPointer, Grid, Options
from tilery_compiler.backend.devices import Device
from tilery_compiler.ir.core import Number

if TYPE_CHECKING:
    from tilery.scheduling.schedule import Schedule


class CallFrame(NamedTuple):
    """One call's state, by slot. For what is not an array, `handles` holds the value itself."""

    kinds: list[Any]
    handles: list[Any]
    addresses: list[int]


class Allocation(NamedTuple):
    name: str
    layout: Layout
    #: Whether the caller gets it, so that it must be of the inputs' kind.
    is_result: bool


class Copy(NamedTuple):
    """Stands in for an array that a kernel cannot use where it lies."""

    source: int
    slot: int
    #: The shape in which the source is read, before it is broadcast.
    shape: tuple[int, ...]


class PointerArgument(NamedTuple):
    """The array in `slot` as the argument at `place`. Its bytes count from its address."""

    name: str
    place: int
    slot: int
    start: int
    stop: int
    #: A raw pointer may reach all of the allocation that its array is a view of.
    is_raw: bool


@dataclass
class PlannedLaunch:
    """One launch of a plan, with all that is the same in each of its calls."""

    variants: Variants
    target: str
    options: Options
    #: For arguments that do not overlap. `variant` drops that promise for those that do.
    specialization: Specialization
    #: Puts the entries for the parts of a Python kernel's tuples together.
    arrange: Callable[[Specialization], Specialization]
    #: With zeros where `pointers` and `scalars` go.
    arguments: list[Any]
    pointers: Sequence[PointerArgument]
    #: The place, the slot and the converter of each scalar that may differ between calls.
    scalars: Sequence[tuple[int, int, Callable[[Any], Number]]]
    grid: Grid
    #: The pointers that may overlap in a way that matters.
    may_alias: Sequence[tuple[PointerArgument, PointerArgument]] = ()
    #: Empty unless the target checks accesses.
    inspected: Sequence[Inspected] = ()
    _by_overlap: dict[tuple[str, ...], Variant] = field(default_factory=dict)

    @property
    def fixed_arguments(self) -> dict[int, Any]:
        """By place, those that every call of the plan has. A pointer counts from its own array."""
        varying = {place for place, _, _ in self.scalars}
        return {place: x for place, x in enumerate(self.arguments) if place not in varying}

    def variant(self, overlapping: tuple[str, ...] = ()) -> Variant:
        if (variant := self._by_overlap.get(overlapping)) is None:
            entries = dict(self.specialization)
            entries |= {name: _not_distinct(entries[name]) for name in overlapping}
            variant = self.variants.get(self.arrange(entries), self.target, self.options)
            self._by_overlap[overlapping] = variant
        return variant

    def prepare(self, frame: CallFrame) -> tuple[Variant, list[Any]]:
        kinds, handles, addresses = frame
        arguments = self.arguments.copy()
        for _, place, slot, start, stop, is_raw in self.pointers:
            address = addresses[slot]
            start, stop = address + start, address + stop
            if is_raw:
                first, last = kinds[slot].allocation(handles[slot])
                is_empty = start == stop
                start = first if is_empty or first < start else start
                stop = last if is_empty or last > stop else stop
            arguments[place] = BoundedPointer(address, start, stop)
        for place, slot, convert in self.scalars:
            arguments[place] = convert(handles[slot])
        overlapping: tuple[str, ...] = ()
        for one, other in self.may_alias:
            a, b = arguments[one.place], arguments[other.place]
            if a.start < b.stop and b.start < a.stop:
                overlapping += (one.name, other.name)
        return self.variant(overlapping), arguments


def _not_distinct(entry: Any) -> Any:
    if isinstance(entry, Shaped):
        return replace(entry, pointer=_not_distinct(entry.pointer))
    return replace(entry, promise=replace(entry.promise, distinct=False))


class Fill(NamedTuple):
    slot: int
    value: Number


class Scheduled(NamedTuple):
    """What a step with a declared kernel came to, for tools."""

    step: Step
    specialization: Specialization
    schedule: Schedule


@dataclass
class Plan:
    #: They take the slots after the arguments, in order.
    allocations: list[Allocation] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    actions: list[Fill | PlannedLaunch | Evaluation] = field(default_factory=list)
    #: The slots of the arguments and the copies that may be written.
    written: set[int] = field(default_factory=set)
    #: The slots of the arrays that a declared kernel is known to write whole.
    complete: set[int] = field(default_factory=set)
    scheduled: list[Scheduled] = field(default_factory=list)
    #: The slots of the `out` arrays; None for an optional one that is absent.
    results: list[int | None] = field(default_factory=list)
    #: The slot of the array whose kind the results take.
    first_array: int | None = None
    #: The sizes, types, constants and defaults, for a grid that is a function.
    known: dict[str, Any] = field(default_factory=dict)
    #: What the launch of a bare kernel returns.
    compiled: dict[Variant, Any] = field(default_factory=dict)
    #: For an op: the inputs that a call's outputs would overwrite. Another plan must copy them.
    overwritten: Callable[[CallFrame], frozenset[str]] | None = None
    #: Raises the error of a call that can be compiled, but not run.
    refuse: Callable[[], NoReturn] | None = None
    #: The one that the arrays lie on, and the handle that the caller gave as `stream`.
    device: Device | None = None
    stream: int | None = None
    #: How often Python has run it.
    runs: int = 0

    @property
    def launches(self) -> list[PlannedLaunch]:
        return [action for action in self.actions if isinstance(action, PlannedLaunch)]
