"""What a back end offers, and what all back ends do alike.

target.py    `Target`, and the table of all targets
devices.py   memory and streams, for a target that has its own
native.py    launches without Python, for a target that can make them
profiles.py  what a target finds out about its code as it runs
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from tilery_compiler.diagnostics import CallError, KernelError, Span
from tilery_compiler.ir.core import Dialect, Function, Number
from tilery_compiler.ir.numerics import bits_of
from tilery_compiler.ir.types import Array

#: Programs along three axes, each from 0 to `MAX_GRID`.
Grid: TypeAlias = tuple[int, int, int]
MAX_GRID = 2**31 - 1


class BoundedPointer(NamedTuple):
    """A pointer argument, and the bytes from `start` up to `stop` that may be reached through it.

    The address is aligned to its element, and the caller keeps the memory alive.
    """

    address: int
    start: int
    stop: int


#: A `BoundedPointer` for a pointer parameter, otherwise a number that its type can hold.
Argument: TypeAlias = BoundedPointer | Number

Artifact: TypeAlias = Function | str | bytes
#: The stage that front ends make.
FIRST_STAGE = "tile"


class Executable(Protocol):
    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        """Runs every program and waits for them. Raises `KernelError` if one fails."""


@dataclass(frozen=True)
class Options:
    """How to compile, with Triton's names. A target ignores those that none of its stages takes."""

    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    #: As if every loop were over `tl.range(..., warp_specialize=True)`.
    enable_warp_specialization: bool = False
    #: Whether a block with specialised warps runs one program after another.
    enable_persistent: bool = False
    #: Whether a GPU must hold all programs at once, or else refuse the launch.
    launch_cooperative_grid: bool = False
    #: Modules of LLVM bitcode or text, whose functions a kernel may call.
    extern_libs: tuple[bytes, ...] = field(default=(), repr=False)
    #: Whether the front end keeps Python's `assert` and `device_assert`.
    debug: bool = False
    #: The `input_precision` of a Python kernel's `dot`, where it gives none.
    dot_precision: str = ""


@dataclass(frozen=True)
class CompileStage:
    """One step of a compile: `run` makes this stage's artifact from that of the stage `source`."""

    source: str
    run: Callable[..., Artifact]
    #: The fields of `Options` that `run` takes, by keyword.
    options: tuple[str, ...] = ()
    #: What the artifact is: `Function`, `str` or `bytes`.
    holds: type = Function
    #: How the name of a file that holds it ends.
    suffix: str = ""
    #: Of a `Function`.
    dialect: Dialect | None = None


#: How an amount of each is worded, and what makes a kernel need less.
_RESOURCES = {
    "shared memory": ("bytes of shared memory", "use smaller tiles or fewer stages"),
    "threads": ("threads", "use fewer warps, or set `maxnreg`"),
}


class OutOfResources(CallError):
    """A kernel needs more of something, such as "shared memory", than its device has."""

    def __init__(self, required: int, limit: int, name: str) -> None:
        unit, hint = _RESOURCES.get(name, (f"of {name}", "use smaller tiles or more warps"))
        message = f"the kernel needs {required:,} {unit}, but the limit is {limit:,}"
        super().__init__("out-of-resources", message, help=hint)
        self.required, self.limit, self.name = required, limit, name
        self.args = (required, limit, name)


def assertion_failure(message: str, span: Span | None, program: Sequence[int]) -> KernelError:
    text = f"assertion failed in program {tuple(program)}"
    return KernelError("assertion", f"{text}: {message}" if message else text, span)


def show(prefix: str, values: Sequence[Array], program: Sequence[int], *, hex: bool) -> None:
    """Writes the line of a `print` op in one piece, since programs may run side by side."""

    def text(value: Array) -> str:
        if not hex:
            return np.array2string(value, separator=", ")
        digits = f"#0{2 + 2 * value.itemsize}x"
        bits = bits_of(value)
        return np.array2string(bits, separator=", ", formatter={"int": lambda x: f"{x:{digits}}"})

    parts = [f"program {tuple(program)}:", prefix.rstrip(), *map(text, values)]
    sys.stdout.write(" ".join(filter(None, parts)) + "\n")
