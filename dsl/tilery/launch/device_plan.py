"""A plan on device arrays. All its work goes on one stream, and is not waited for if that is safe.

The stream is the caller's, or else that of the first array whose library names one. It follows the
other arrays' streams, and they follow it afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tilery.arrays.device_views import DEVICE, DeviceView
from tilery.arrays.kinds import ArrayKind
from tilery.arrays.layout import Layout
from tilery.launch import moves
from tilery.plan.plan import Copy, Fill, Frame, Plan, out_of_memory
from tilery.plan.variants import Variant
from tilery_compiler.backend import Grid
from tilery_compiler.backend.devices import DeviceExecutable, Stream
from tilery_compiler.diagnostics import CallError

_Work = Callable[[], None]


@dataclass
class DevicePlan(Plan):
    #: The handle that the caller gave as `stream`.
    stream: int | None = None

    def run(self, frame: Frame, result_kind: ArrayKind, grid: Grid | None = None) -> Variant | None:
        kinds, handles, addresses = frame
        given = [handle for handle in handles if isinstance(handle, DeviceView)]
        leader = next((view for view in given if view.keeps_stream), given[0])
        stream, variant = leader.stream, None
        if self.stream is not None:
            stream = stream.device.stream(self.stream)
        # A caller who names a stream orders it with the current one, as in Triton. But new tensors
        # belong to the current stream, which may have used their memory, and will again.
        is_apart = self.stream is not None and not self.allocations
        others = {view.stream for view in given if view.names_stream or not is_apart} - {stream}
        for view in given:
            view.stream = stream
        for name, layout, is_result in self.allocations:
            like = (
                handles[self.first_array] if is_result and self.first_array is not None else leader
            )
            made = _new(like, name, layout)
            kinds.append(DEVICE)
            handles.append(made)
            addresses.append(made.address)

        work = [step for copy in self.copies for step in _packing(copy, handles)]
        for action in self.actions:
            if isinstance(action, Fill):
                work.append(partial(moves.fill, handles[action.slot], action.value))
            else:
                variant, arguments = action.prepare(frame)
                work.append(_on_gpu(variant).prepare(stream, grid or action.grid, arguments))
        for source, slot, _ in self.copies:
            if slot in self.written:
                original = handles[source]
                work.append(partial(moves.copy, _packed(handles[slot], original), original))
        self._begin(frame, grid)
        _run(work, stream, others, waits=not all(view.keeps_stream for view in given))
        return variant


def _run(work: list[_Work], stream: Stream, others: set[Stream], *, waits: bool) -> None:
    for other in others:
        stream.follow(other)
    try:
        for step in work:
            step()
    finally:
        for other in others:
            other.follow(stream)
        if waits:
            stream.finish()


def _new(like: DeviceView, name: str, layout: Layout) -> DeviceView:
    try:
        return like.new(layout, like.stream)
    except MemoryError:
        raise out_of_memory(name, layout) from None


def _on_gpu(variant: Variant) -> DeviceExecutable:
    if not isinstance(executable := variant.executable, DeviceExecutable):
        message = f"the kernel was compiled for `{variant.compilation.target}`, not for a GPU"
        raise CallError("argument-device", message, help="pass it arrays on the host")
    return executable


def _packed(memory: DeviceView, like: DeviceView) -> DeviceView:
    """Contiguous memory, in the shape of another array."""
    layout = Layout.contiguous(like.layout.dtype, like.layout.shape)
    return memory.laid_out(shape=layout.shape, strides=layout.strides)


def _packing(copy: Copy, handles: list[DeviceView]) -> Iterator[_Work]:
    source, target = handles[copy.source], handles[copy.slot]
    if math.prod(source.layout.shape) == math.prod(target.layout.shape):
        yield partial(moves.copy, source, _packed(target, source))
        return
    stored = Layout.contiguous(source.layout.dtype, copy.shape)
    between, spread = _new(target, "a copy", stored), stored.broadcast(target.layout.shape)
    yield partial(moves.copy, source, _packed(between, source))
    yield partial(moves.copy, between.laid_out(shape=spread.shape, strides=spread.strides), target)
