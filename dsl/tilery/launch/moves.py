"""Copies and fills device arrays, on the stream of their target. Elements move as their bits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tilery.arrays.device_views import DEVICE, DeviceView
from tilery.arrays.layout import Layout
from tilery.frontend.python_kernel import AnyKernel
from tilery.plan.plan import CallFrame, PlannedLaunch
from tilery.plan.planner import plan_call
from tilery.plan.scope import View
from tilery.plan.variants import Variants
from tilery.specfile.model import Spec
from tilery_compiler.backend.devices import DeviceExecutable
from tilery_compiler.backend.target import Target, target_on
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import integer_type

_RANK, _BLOCK = 4, 512


def fill(target: DeviceView, value: Number) -> None:
    layout = target.layout
    bits = np.array(value, layout.dtype.numpy).view(f"u{layout.dtype.size}").item()
    if bits == 0 and layout.is_contiguous_from(0):
        target.stream.clear(target.address, layout.extent[1])
    else:
        for part in _parts(target):
            _launch("fill", [part], bits)


def copy(source: DeviceView, target: DeviceView) -> None:
    """They have one shape."""
    for old, new in zip(_parts(source), _parts(target), strict=True):
        _launch("copy", [new, old])


def _parts(view: DeviceView) -> Iterator[DeviceView]:
    """Views of four axes that together make the array. None if it is empty."""
    layout = view.layout
    shape, strides = (1,) * _RANK + layout.shape, (0,) * _RANK + layout.strides
    bits = integer_type(8 * layout.dtype.size, signed=False)
    for place in () if layout.is_empty else np.ndindex(shape[:-_RANK]):
        offset = sum(map(math.prod, zip(place, strides, strict=False))) * layout.dtype.size
        address = view.address + offset
        part = Layout(bits, shape[-_RANK:], strides[-_RANK:], aligned=address % 16 == 0)
        yield DeviceView(address, part, view.stream, True, view)


def _launch(name: str, views: list[DeviceView], value: int | None = None) -> None:
    """`views` has the target, and then any source."""
    stream, layouts = views[0].stream, tuple(view.layout for view in views)
    launch = _planned(name, target_on(stream.device), layouts, value)
    frame = CallFrame([DEVICE] * len(views), views, [view.address for view in views])
    variant, arguments = launch.prepare(frame)
    assert isinstance(variant.executable, DeviceExecutable)
    grid = -(-math.prod(layouts[0].shape) // _BLOCK), 1, 1
    variant.executable.prepare(stream, grid, arguments)()


@lru_cache(maxsize=256)
def _planned(
    name: str, target: Target, layouts: tuple[Layout, ...], value: int | None
) -> PlannedLaunch:
    kernel, variants = _kernels()[name]
    named = enumerate(zip(("target", "source"), layouts, strict=False))
    given: dict[str, Any] = {each: View(each, slot, layout) for slot, (each, layout) in named}
    given |= {"BLOCK": _BLOCK} if value is None else {"BLOCK": _BLOCK, "value": value}
    return plan_call(Spec.of_kernel(kernel), {kernel: variants}, target, given).launches[0]


@cache
def _kernels() -> dict[str, tuple[AnyKernel, Variants]]:
    from tilery.frontend.tile_file import load_tile_file

    kernels = load_tile_file(Path(__file__).with_suffix(".tile")).kernels
    return {name: (kernel, Variants(kernel)) for name, kernel in kernels.items()}
