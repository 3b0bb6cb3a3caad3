"""Turns a call that Python has just run into a `Shortcut`."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from tilery.arrays.device_views import DeviceView
from tilery.arrays.kinds import HUGE_BYTES, NUMPY, ArrayKind, kind_of
from tilery.arrays.layout import Layout
from tilery.frontend.definitions import Defined, Definition
from tilery.launch import executor
from tilery.launch.dispatch import Call
from tilery.launch.native import devices
from tilery.launch.native.records import (
    MOST_SLOTS,
    MOST_WORDS,
    NUMBERS,
    Callback,
    Conversion,
    CpuLaunch,
    GpuLaunch,
    Map,
    Pointer,
    Scalar,
    Shortcut,
    Step,
    Table,
)
from tilery.plan.plan import Fill, PlannedLaunch
from tilery.plan.values import dtype_of
from tilery_compiler.backend.devices import Device
from tilery_compiler.ir.types import F32, F64, DType
from tilery_compiler.targets.cpu.manifest import Slot
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable
from tilery_compiler.targets.cpu.runtime.pool import the_pool
from tilery_compiler.targets.nvidia.runtime.executable import GpuExecutable

#: What cannot change, so that its address tells all about it.
_FIXED = (NoneType, bool, str, enum.Enum, FunctionType, Defined, Definition)


class Unrecordable(Exception):
    """The call has a part that only Python can do."""


def record(
    key: bytes, call: Call, given: tuple[Any, ...], table: Table, result: object
) -> Shortcut:
    """`given` is what the caller passed, to which only constants may have been added since.

    `result` is what a bare kernel returned. An op's results are among the slots.
    """
    names, values, (kinds, handles, _), plan = call
    if plan.copies or len(kinds) > MOST_SLOTS or not all(_is_known(v, table) for v in given):
        raise Unrecordable
    if any(kinds[len(given) : len(values)]):
        raise Unrecordable
    stream = plan.stream
    if stream is not None and (plan.allocations or len(plan.launches) < len(plan.actions)):
        raise Unrecordable  # A shortcut makes and fills arrays on the current stream.
    unread = table.unread.intersection(names[: len(given)])
    device = next((h.stream.device for h in handles if isinstance(h, DeviceView)), None)
    words, pointers, steps, fills = b"", [], [], []
    scalars: list[Scalar] = []
    maps: list[Map] = []
    for action in plan.actions:
        if isinstance(action, Fill):
            slot, value = action
            on_host = partial(executor.fill, kinds[slot], value=value)
            fill = devices.filler(handles[slot], value) if device else on_host
            fills.append(Callback(slot, fill))
            continue
        variant, arguments = action.prepare(call.frame)
        (launch, how), start = _launcher(variant.executable, device, stream), len(words) // 8
        if any(pointer.is_raw != table.is_raw for pointer in action.pointers):
            raise Unrecordable
        words += launch.record(action.grid, arguments)
        pointers += [Pointer(start + Slot.ARGUMENTS + p.place, p.slot) for p in action.pointers]
        scalars += _scalars(call, unread, action, launch.parameters, start + Slot.ARGUMENTS)
        if isinstance(launch, devices.DeviceLaunch):
            maps += launch.maps(start)
        steps.append(Step(tuple(fills), start, how, device is not None, launch.conclude))
        fills = []
    if len(words) > 8 * MOST_WORDS:
        raise Unrecordable
    made = zip(kinds[len(values) :], plan.allocations, strict=True)
    return Shortcut(
        key,
        tuple(devices.maker(device, a.layout) if device else _maker(k, a.layout) for k, a in made),
        words,
        tuple(pointers),
        tuple(scalars),
        tuple(maps),
        tuple(s for s in plan.written if s < len(values) and kinds[s] is not NUMPY),
        tuple(steps),
        tuple(fills),
        () if table.is_bare else tuple(-1 if slot is None else slot for slot in plan.results),
        result,
        plan.known | dict(zip(names[len(given) :], values[len(given) :], strict=True)),
        names,
        tuple(v.dtype if kind_of(v.__class__) else v for v in given),
    )


def _launcher(
    executable: object, device: Device | None, stream: int | None
) -> tuple[CpuExecutable | devices.DeviceLaunch, CpuLaunch | GpuLaunch | None]:
    """What writes and concludes its record, and how native code launches it."""
    if isinstance(executable, CpuExecutable) and not executable.manifest.prints:
        return executable, CpuLaunch(the_pool().entry, the_pool().threads, executable.address)
    if device and isinstance(executable, GpuExecutable) and not executable.manifest.report_bytes:
        launch = devices.DeviceLaunch(executable, device, stream)
        return launch, launch.natively()
    raise Unrecordable


def _is_known(value: object, table: Table) -> bool:
    """Whether the fingerprint tells enough about it."""
    if type(value) in (*NUMBERS, table.ndarray, table.torch.tensor, table.torch.parameter):
        return True
    return isinstance(value, _FIXED) or dtype_of(value) is not None


def _scalars(
    call: Call,
    unread: frozenset[str],
    launch: PlannedLaunch,
    parameters: Sequence[DType | None],
    first: int,
) -> Iterator[Scalar]:
    """Those that the fingerprint leaves open. The others are in the launch record already."""
    for place, slot, _ in launch.scalars:
        if call.names[slot] in unread and type(call.values[slot]) in NUMBERS:
            dtype = parameters[place]
            assert isinstance(dtype, DType)
            if dtype in (F32, F64):
                conversion = Conversion.SINGLE if dtype is F32 else Conversion.DOUBLE
                yield Scalar(first + place, slot, conversion)
            elif dtype.is_float:
                raise Unrecordable
            else:
                low, high = dtype.limits
                yield Scalar(first + place, slot, Conversion.INTEGER, low, min(high, 2**63 - 1))


def _maker(kind: ArrayKind, layout: Layout) -> Callable[[], object]:
    if kind is NUMPY:
        return partial(np.empty, layout.shape, layout.dtype.numpy)
    torch = sys.modules["torch"]
    # What PyTorch's own compiler calls: `torch.empty` spends longer on its arguments alone.
    quick = getattr(sys.modules.get("torch._C._dynamo.guards"), "_empty_strided_cpu", None)
    if quick and 0 < layout.extent[1] < HUGE_BYTES:
        return partial(quick, layout.shape, layout.strides, getattr(torch, layout.dtype.numpy_name))
    return lambda: kind.empty(layout.shape, layout.dtype)[0]
