"""Carries out a `Plan` in Python. The host and a device differ only in their queues."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from tilery.arrays.device_views import DeviceView
from tilery.arrays.kinds import NUMPY, ArrayKind
from tilery.arrays.layout import Layout
from tilery.launch import moves
from tilery.plan.inspection import attach_layouts
from tilery.plan.plan import CallFrame, Fill, Plan, PlannedLaunch
from tilery.plan.variants import Variant
from tilery_compiler.backend import Grid
from tilery_compiler.backend.devices import DeviceExecutable
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import Array, Shape

_Work: TypeAlias = Callable[[], object]
#: Makes a launch on host arrays in place of the variant's own code, as a profiler does.
StandIn: TypeAlias = Callable[[PlannedLaunch, Variant, list[Any]], object]


def execute(
    plan: Plan, frame: CallFrame, grid: Grid | None, stand_in: StandIn | None = None
) -> Variant | None:
    """Adds the new arrays to `frame`, and launches. Whatever can be refused comes first."""
    kinds, handles, addresses = frame
    queue = _DeviceQueue(plan, frame) if plan.device else _HostQueue(frame)
    passed, variant = len(kinds), None
    for name, layout, is_result in plan.allocations:
        like = plan.first_array if is_result else queue.leader
        kind, handle, address = _new(name, layout, frame, like)
        kinds.append(kind)
        handles.append(handle)
        addresses.append(address)

    work: list[_Work] = []
    for copy in plan.copies:
        work += queue.copy(*copy)
    written: dict[int, Array] = {}
    for action in plan.actions:
        if isinstance(action, PlannedLaunch):
            variant, arguments = action.prepare(frame)
            if action.inspected:
                attach_layouts(arguments, action.inspected, written)
            if stand_in:
                work.append(partial(stand_in, action, variant, arguments))
            else:
                work.append(queue.launch(variant, grid or action.grid, arguments))
        elif isinstance(action, Fill):
            work.append(partial(fill, kinds[action.slot], handles[action.slot], action.value))
        else:
            work.append(action.prepare(handles, addresses))
    for source, slot, _ in plan.copies:
        if slot in plan.written:
            work += queue.copy(slot, source, kinds[source].layout("", handles[source]).shape)

    if plan.refuse:
        plan.refuse()
    # Writes are noted before they are made, since a kernel that fails has made some.
    for slot in () if grid and 0 in grid else plan.written:
        if slot < passed:
            kinds[slot].note_written(handles[slot])
    queue.run(work)
    return variant


def fill(kind: ArrayKind, handle: Any, value: Number) -> None:
    if kind.is_on_device:
        moves.fill(handle, value)
    else:
        kind.as_numpy(handle)[...] = value


class _HostQueue:
    #: The slot of the array whose library makes copies and scratch. None for NumPy.
    leader = None

    def __init__(self, frame: CallFrame) -> None:
        self._frame = frame

    def copy(self, source: int, target: int, shape: Shape) -> Iterator[_Work]:
        """`target[...] = source.reshape(shape)`, by slot. One of the two is contiguous."""
        kinds, handles, _ = self._frame
        old, new = (kinds[slot].as_numpy(handles[slot]) for slot in (source, target))
        yield lambda: new.__setitem__(..., old.reshape(shape))

    def launch(self, variant: Variant, grid: Grid, arguments: list[Any]) -> _Work:
        return partial(variant.executable.launch, grid, arguments)

    def run(self, work: list[_Work]) -> None:
        for step in work:
            step()


class _DeviceQueue:
    """Puts all work on one stream, and does not wait for it if that is safe.

    The stream is the caller's, or else that of the first array whose library names one. It follows
    the other arrays' streams, and they follow it afterwards.
    """

    def __init__(self, plan: Plan, frame: CallFrame) -> None:
        self._frame = frame
        given = [handle for handle in frame.handles if isinstance(handle, DeviceView)]
        leader = next((view for view in given if view.keeps_stream), given[0])
        self.leader = next(slot for slot, handle in enumerate(frame.handles) if handle is leader)
        self._waits = not all(view.keeps_stream for view in given)
        own = leader.stream
        self._stream = own if plan.stream is None else own.device.stream(plan.stream)
        # A caller who names a stream orders it with the current one, as in Triton. But new tensors
        # belong to the current stream, which may have used their memory, and will again.
        is_apart = plan.stream is not None and not plan.allocations
        self._others = {v.stream for v in given if v.names_stream or not is_apart} - {self._stream}
        for view in given:
            view.stream = self._stream

    def copy(self, source: int, target: int, shape: Shape) -> Iterator[_Work]:
        old, new = self._frame.handles[source], self._frame.handles[target]
        if math.prod(shape) != math.prod(new.layout.shape):
            stored = Layout.contiguous(old.layout.dtype, shape)
            between = _new("a copy", stored, self._frame, target)[1]
            yield partial(moves.copy, old, between.reshaped(old.layout.shape))
            yield partial(
                moves.copy, replace(between, layout=stored.broadcast(new.layout.shape)), new
            )
        elif new.layout.is_contiguous_from(0):
            yield partial(moves.copy, old, new.reshaped(old.layout.shape))
        else:
            yield partial(moves.copy, old.reshaped(new.layout.shape), new)

    def launch(self, variant: Variant, grid: Grid, arguments: list[Any]) -> _Work:
        if not isinstance(executable := variant.executable, DeviceExecutable):
            message = f"the kernel was compiled for `{variant.compilation.target}`, not for a GPU"
            raise CallError("argument-device", message, help="pass it arrays on the host")
        return executable.prepare(self._stream, grid, arguments)

    def run(self, work: list[_Work]) -> None:
        for other in self._others:
            self._stream.follow(other)
        try:
            for step in work:
                step()
        finally:
            for other in self._others:
                other.follow(self._stream)
            if self._waits:
                self._stream.finish()


def _new(
    name: str, layout: Layout, frame: CallFrame, like: int | None
) -> tuple[ArrayKind, Any, int]:
    kind, handle = (NUMPY, None) if like is None else (frame.kinds[like], frame.handles[like])
    try:
        return kind.empty(layout, handle)
    except MemoryError:
        size = math.prod(layout.shape) * layout.dtype.size
        message = f"there is no memory for `{name}`: {layout} takes {size:,} bytes"
        raise CallError("out-of-memory", message) from None
