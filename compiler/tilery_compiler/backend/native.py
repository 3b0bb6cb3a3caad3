"""What a target offers so that a repeated call can be launched without Python.

A launch is described by its record, a run of 8-byte words. The caller keeps one as a template, puts
in the grid, the stream and the arguments that vary, and passes it to a C function of the target's.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilery_compiler.backend import Argument, Grid
from tilery_compiler.backend.devices import Device
from tilery_compiler.ir.types import DType


class Word(enum.IntEnum):
    """The places in a record. Those that have no name here are the target's own."""

    #: Three words.
    GRID = 0
    #: 0, until the target sets it for a kernel that has failed.
    FAILURE = 3
    #: On a device, the handle of the stream.
    STREAM = 4
    #: Each argument starts its word.
    ARGUMENTS = 7


class DerivedWords(NamedTuple):
    """Words of a record that follow from others, as a tensor map does from an array's address."""

    word: int
    reads: tuple[int, ...]
    #: Gives their bytes from those of `reads`.
    encode: Callable[[bytes], bytes]


class NativeLaunch(NamedTuple):
    #: The address of `int64_t launch(void *context, void *kernel, int64_t *record, int64_t
    #: programs)`, which runs without the GIL and gives 0 if it has launched.
    function: int
    context: int
    kernel: int
    #: The kernel's, with None for a pointer.
    parameters: Sequence[DType | None]
    record: Callable[[Grid, Sequence[Argument]], bytes]
    #: Takes the record's address and the status, unless that and `FAILURE` are 0. It raises, or
    #: makes the launch that `function` has left alone. It keeps alive what the addresses point at.
    conclude: Callable[[int, int], None]
    derived: Sequence[DerivedWords] = ()


class NeedsPython(Exception):
    """Says why native code cannot repeat a call."""


class NativeExecutable(ABC):
    """An `Executable` that native code can launch."""

    @abstractmethod
    def native(self, device: Device | None) -> NativeLaunch:
        """For arrays on `device`, or on the host. Raises `NeedsPython`."""
