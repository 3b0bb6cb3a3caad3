"""The memory and the streams of a target whose arrays do not lie on the host."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tilery_compiler.backend import Argument, Grid
from tilery_compiler.ir.types import Array


class Device(ABC):
    """There is one object for each device."""

    number: int
    #: The name of the target whose code it runs, such as `cuda:sm_90`.
    target: str
    multiprocessors: int
    threads_per_multiprocessor: int

    @classmethod
    @abstractmethod
    def numbered(cls, number: int) -> Device: ...

    @classmethod
    @abstractmethod
    def holding(cls, address: int) -> Device: ...

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes it this thread's device, and then gives the thread back the one that it had."""

    @abstractmethod
    def stream(self, handle: int | None = None) -> Stream:
        """The default stream for None and 0."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """An address that is a multiple of 256. Raises MemoryError."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Once no work can be using it."""

    @abstractmethod
    def allocation(self, address: int) -> tuple[int, int]:
        """The start and stop of the allocation that holds an address."""


class DeviceBuffer:
    """Memory on a device, which is freed with this object."""

    def __init__(self, device: Device, size: int) -> None:
        self.address = device.allocate(max(size, 1))
        weakref.finalize(self, device.free, self.address).atexit = False


class Stream(Protocol):
    """A queue of work, which runs in order, after the call that asked for it. Sizes are bytes."""

    @property
    def device(self) -> Device: ...

    @property
    def handle(self) -> int: ...

    def finish(self) -> None:
        """Waits for all of its work."""

    def follow(self, other: Stream) -> None:
        """Its later work starts after all that `other` has been given so far."""

    def upload(self, target: int, source: int, size: int) -> None:
        """From the host, whose memory must stay as it is until the stream has finished."""

    def download(self, source: int, size: int) -> Array:
        """Waits for the bytes."""

    def copy(self, target: int, source: int, size: int) -> None: ...

    def clear(self, target: int, size: int) -> None: ...

    def seconds(self, enqueue: Callable[[], object]) -> float:
        """How long the device takes over the work that `enqueue` puts on this stream."""


class DeviceExecutable(ABC):
    """An `Executable` that also takes arguments that are on a device already."""

    @abstractmethod
    def on(self, device: Device) -> object:
        """Loads it there, unless it has. Raises `OutOfResources` if it does not fit."""

    @abstractmethod
    def prepare(
        self, stream: Stream, grid: Grid, arguments: Sequence[Argument]
    ) -> Callable[[], None]:
        """Refuses what it must, and gives a function that puts the launch on the stream."""
