"""What is known about a kernel's arguments when it is compiled.

A specialisation gives an entry for each parameter, size and type variable, by name. An entry is a
`Runtime`, a `Shaped`, a tuple of entries, or else a compile-time value (None for an absent array,
a `DType` for a type variable). Each `Runtime` becomes one parameter of the IR, in the order of
`runtime_leaves`, and a launch passes its arguments in that order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from tilery_compiler.ir.core import Promise
from tilery_compiler.ir.types import Element

Specialization: TypeAlias = Mapping[str, object]


@dataclass(frozen=True)
class Runtime:
    """A scalar or a pointer that arrives with each launch.

    Lowering only copies the promise to the IR, so a promise never changes what compiles.
    """

    element: Element
    promise: Promise = field(default_factory=Promise)


@dataclass(frozen=True)
class Shaped:
    """An array. A size is the name of another entry, or has no name; strides count elements."""

    pointer: Runtime
    sizes: tuple[str | Runtime, ...]
    strides: tuple[Runtime, ...]


@dataclass(frozen=True)
class Descriptor(Shaped):
    """A tensor descriptor that was made on the host. Its sizes and strides are i64."""

    block_shape: tuple[int, ...]
    padding: str = "zero"


def runtime_leaves(entries: Iterable[object]) -> Iterator[Runtime]:
    for entry in entries:
        if isinstance(entry, Runtime):
            yield entry
        elif isinstance(entry, Shaped):
            yield from runtime_leaves((entry.pointer, *entry.sizes, *entry.strides))
        elif isinstance(entry, tuple):
            yield from runtime_leaves(entry)
