"""What a back end offers the driver, and what all back ends do alike."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tilery_compiler.diagnostics import KernelError, Span
from tilery_compiler.ir.core import Function, Number
from tilery_compiler.ir.types import Array

#: Programs along three axes, each from 0 to `MAX_GRID`.
Grid: TypeAlias = tuple[int, int, int]
MAX_GRID = 2**31 - 1


class Memory(NamedTuple):
    """A pointer argument, and the bytes from `start` up to `stop` that may be reached through it.

    The address is aligned to its element, and the caller keeps the memory alive.
    """

    address: int
    start: int
    stop: int


#: A `Memory` for a pointer parameter, otherwise a number that the parameter's type can hold.
Argument: TypeAlias = Memory | Number

Artifact: TypeAlias = Function | str | bytes


class Executable(Protocol):
    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        """Runs every program and waits for them. Raises `KernelError` if one fails."""


@dataclass(frozen=True)
class Stage:
    """One step of a compile: `run` makes this stage's artifact from that of the stage `source`."""

    source: str
    run: Callable[[Any], Artifact]


class Backend(Protocol):
    @property
    def stages(self) -> Mapping[str, Stage]:
        """The stages after the shared ones, in order."""

    @property
    def loads(self) -> str:
        """The stage whose artifact `load` takes."""

    def load(self, artifact: Any) -> Executable: ...


def assertion_failure(message: str, span: Span, program: Sequence[int]) -> KernelError:
    text = f"assertion failed in program {tuple(program)}"
    return KernelError("assertion", f"{text}: {message}" if message else text, span)


def show(prefix: str, values: Sequence[Array], program: Sequence[int], *, hex: bool) -> None:
    """Writes the line of a `print` op in one piece, since programs may run side by side."""

    def text(value: Array) -> str:
        if not hex:
            return np.array2string(value, separator=", ")
        digits = f"#0{2 + 2 * value.itemsize}x"
        bits = value.view(f"u{value.itemsize}")
        return np.array2string(bits, separator=", ", formatter={"int": lambda x: f"{x:{digits}}"})

    parts = [f"program {tuple(program)}:", prefix.rstrip(), *map(text, values)]
    sys.stdout.write(" ".join(filter(None, parts)) + "\n")
