"""PTX as the parser gives it: declarations, and instructions whose names are not yet resolved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import ml_dtypes
import numpy as np


class PtxType(NamedTuple):
    """How a register's bits are read. A packed type holds two elements in `size` bytes."""

    element: np.dtype[np.generic]
    size: int


def _types() -> Iterator[tuple[str, PtxType]]:
    yield "pred", PtxType(np.dtype(np.bool_), 1)
    for size in (1, 2, 4, 8):
        for letter, kind in ("bu", "uu", "si"):
            yield f"{letter}{8 * size}", PtxType(np.dtype(f"{kind}{size}"), size)
    floats = {"f64": np.float64, "f32": np.float32, "tf32": np.float32, "f16": np.float16}
    narrow = {"bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn}
    for name, element in {**floats, **narrow, "e5m2": ml_dtypes.float8_e5m2}.items():
        yield name, PtxType(np.dtype(element), np.dtype(element).itemsize)


TYPES = dict(_types())
TYPES |= {
    f"{name}x2": PtxType(TYPES[name].element, 2 * TYPES[name].size)
    for name in ("f16", "bf16", "e4m3", "e5m2", "s16", "u16")
}


class AddressOperand(NamedTuple):
    """`[base + offset]`, or `[base, {coordinates}]` for a tensor."""

    base: str
    offset: int
    coordinates: tuple[str, ...] = ()


class VectorOperand(NamedTuple):
    """`{a, b}`, or the two results in `a|b`."""

    parts: tuple[str, ...]


#: A string is a register, a literal, a variable or a label.
Operand: TypeAlias = str | AddressOperand | VectorOperand


class Location(NamedTuple):
    """What `.loc` says: a number given by `.file`, and a place in that file."""

    file: int
    line: int
    column: int


@dataclass(eq=False)
class NameScope:
    """The names that one pair of braces declares."""

    parent: NameScope | None = None
    #: Types by name.
    registers: dict[str, str] = field(default_factory=dict)
    #: `%r<10>` is the type and count under `%r`.
    families: dict[str, tuple[str, int]] = field(default_factory=dict)
    #: Positions among the entry's instructions.
    labels: dict[str, int] = field(default_factory=dict)

    def outwards(self) -> Iterator[NameScope]:
        scope: NameScope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def register_type(self, name: str) -> str | None:
        stem = name.rstrip("0123456789")
        if stem != name and stem in self.families:
            type_name, count = self.families[stem]
            if int(name[len(stem) :]) < count:
                return type_name
        return self.registers.get(name)


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    operands: list[Operand]
    #: A predicate register, after `!` if negated.
    guard: str | None
    scope: NameScope
    #: The line of the PTX text.
    line: int
    location: Location | None

    @property
    def name(self) -> str:
        """The opcode without its modifiers."""
        return self.opcode.partition(".")[0]


@dataclass
class Declaration:
    name: str
    space: str
    #: 0 for the shared array whose size the launch gives.
    size: int
    alignment: int
    initial: bytes = b""


@dataclass
class EntryPoint:
    name: str
    parameters: list[Declaration]
    #: What `.reqntid` asks for, and what `.maxntid` allows.
    required_threads: int | None = None
    most_threads: int = 1024
    #: The blocks along the first axis that `.reqnctapercluster` asks for.
    required_cluster: int | None = None
    #: What `.maxnreg` gives each thread.
    registers: int | None = None
    variables: list[Declaration] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Module:
    text: str
    version: tuple[int, ...] = ()
    target: str = ""
    files: dict[int, str] = field(default_factory=dict)
    variables: list[Declaration] = field(default_factory=list)
    entries: dict[str, EntryPoint] = field(default_factory=dict)

    @property
    def capability(self) -> int:
        """90 for `sm_90a`."""
        return int(self.target.removeprefix("sm_").rstrip("af"))
