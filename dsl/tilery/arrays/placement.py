"""Finds the one device that all arrays of a call lie on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilery.arrays.device_sources import view_of
from tilery.arrays.device_views import DeviceView
from tilery.arrays.kinds import NotOnHost, kind_of
from tilery.arrays.wrappers import Placeholder
from tilery_compiler.backend.devices import Device
from tilery_compiler.diagnostics import CallError


def device_views(names: Sequence[str], values: Sequence[Any]) -> tuple[Device, list[Any]]:
    """The device of a call with an array on a GPU, and its values with views for the arrays."""
    seen = list(values)
    views: dict[str, DeviceView] = {}
    others: list[str] = []
    for slot, (name, value) in enumerate(zip(names, values, strict=True)):
        if kind_of(value.__class__) and not isinstance(value, Placeholder):
            if view := view_of(name, value):
                seen[slot] = views[name] = view
            else:
                others.append(name)
    if not views:
        raise NotOnHost(next(n for n in others if not _is_on_host(n, values[names.index(n)])))
    # An empty array's interface has no address by which to find its device.
    placed = {name: view for name, view in views.items() if view.address} or views
    first, device = next((name, view.stream.device) for name, view in placed.items())
    for name in (*others, *(n for n, view in placed.items() if view.stream.device is not device)):
        where = f"on {views[name].stream.device}" if name in views else "not"
        message = f"`{first}` is on {device}, but `{name}` is {where}"
        raise CallError("argument-device", message, help="put all arrays on one device")
    for view in (view for view in views.values() if view.stream.device is not device):
        view.stream = device.stream()
    return device, seen


def _is_on_host(name: str, value: Any) -> bool:
    kind = kind_of(value.__class__)
    try:
        return bool(kind and kind.open(name, value))
    except NotOnHost:
        return False
