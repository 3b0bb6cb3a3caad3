"""Saves the arrays of a launch, so that it can be run many times as if for the first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tilery.arrays.kinds import ANYWHERE, kind_of
from tilery.arrays.wrappers import opened
from tilery.plan.options import stream_handle
from tilery.runtime.python_dispatch import unpack
from tilery.runtime.timing import Clock, kernel_seconds
from tilery_compiler.backend.devices import Stream


class Snapshots:
    """A context manager, which leaves the arrays that it has saved as it found them.

    Of a view on the host it saves only the elements, unless told otherwise: the rest of the base
    may be large, and another thread may be writing it.
    """

    def __init__(self, named: Mapping[str, Any], stream: object) -> None:
        """`stream` is the launch's option of that name."""
        leaves: dict[str, Any] = {}
        for name, value in named.items():
            unpack(name, value, leaves)
        self.arrays = {name: value for name, value in leaves.items() if kind_of(value.__class__)}
        #: The arrays of which only the elements are saved, and not all that they are views of.
        self.partly_saved: set[str] = set()
        #: Whether there may be anything to restore.
        self.is_changed = False
        #: None for an array that could not be saved.
        self._restorers: dict[str, Callable[[], object] | None] = {}
        first = next((opened(*pair) for pair in self.arrays.items()), None)
        #: That of the arrays, on which trials are timed and undone. None on the host.
        self.stream: Stream | None = first[1].stream if first and first[0].is_on_device else None
        self.clock: Clock = self.stream.seconds if self.stream else kernel_seconds
        self._callers: Stream | None = None
        if self.stream and stream is not None:
            self._callers = self.stream.device.stream(stream_handle(stream))

    def __enter__(self) -> Snapshots:
        if self.stream and self._callers:
            self.stream.follow(self._callers)
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
        if self.stream and self._callers:
            self._callers.follow(self.stream)

    def save(self, names: Iterable[str], *, with_base: bool = False) -> bool:
        """Whether all of them can be restored."""
        names = [name for name in names if name in self.arrays]
        for name in names:
            if name not in self._restorers or (with_base and name in self.partly_saved):
                self._save(name, with_base)
        return all(self._restorers.get(name, True) for name in names)

    def _save(self, name: str, with_base: bool) -> None:
        kind, handle = opened(name, self.arrays[name])
        if not (layout := kind.layout(name, handle)).writable:
            return
        self.restore()  # It may share memory with an array that has been written.
        self._restorers[name] = None
        self.partly_saved.discard(name)
        if (allocation := kind.allocation(handle)) is ANYWHERE:
            return
        is_part = math.prod(layout.shape) * layout.dtype.size < allocation[1] - allocation[0]
        with suppress(MemoryError):
            if is_part and layout.native and not (with_base or kind.is_on_device):
                address = kind.open(name, self.arrays[name])[1]
                elements = layout.at(address).view(f"u{layout.dtype.size}")
                self._restorers[name] = partial(np.copyto, elements, elements.copy())
                self.partly_saved.add(name)
            else:
                self._restorers[name] = kind.snapshot(handle)

    def restore(self) -> None:
        for restore in filter(None, self._restorers.values()) if self.is_changed else ():
            restore()
        self.is_changed = False
