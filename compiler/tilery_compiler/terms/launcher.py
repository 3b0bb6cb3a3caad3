"""An exported function, as a program of terms that a target turns into an object file or C source.

It makes every check, allocates once, and only then writes anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import DType
from tilery_compiler.terms import Symbolic, Term
from tilery_compiler.terms.status import ExportStatus

#: In every file of an export, so that a later export knows what it may replace.
MARK = "Written by tilery export."
#: The address of the memory for scratch arrays and copies. No check may use it.
WORKSPACE = Term.input("the workspace")
#: Of each array in the workspace: a cache line.
_ALIGNMENT = 64


class FillArray(NamedTuple):
    dtype: DType
    value: Symbolic
    address: Symbolic
    shape: Sequence[Symbolic]
    strides: Sequence[Symbolic]


class PackArray(NamedTuple):
    """If `condition` holds, copies the array at `source` to contiguous memory at `target`."""

    condition: Symbolic
    dtype: DType
    source: Symbolic
    target: Symbolic
    shape: Sequence[Symbolic]
    strides: Sequence[Symbolic]


class RunKernel(NamedTuple):
    grid: Sequence[Symbolic]
    arguments: Sequence[Symbolic]
    #: The text of each compiled kernel, with the condition on which it runs. At most one holds.
    variants: Mapping[str, Symbolic]


class Header(NamedTuple):
    """What C source must know to define the function that a header declares."""

    file: str
    #: Of the launcher's parameters.
    types: Sequence[str]


def refuse_prints(manifests: Iterable[Any]) -> None:
    if any(manifest.prints for manifest in manifests):
        message = "a kernel that prints needs Python to show its tiles"
        raise CallError("not-exportable", message, help="take out its `print`")


@dataclass
class Launcher:
    """`int symbol(parameters..., int threads)`. On a device, a stream comes last instead."""

    symbol: str
    #: The input that stands for each, with its type. For a pointer to a structure, which must not
    #: be null, the inputs that stand for its 8-byte fields.
    parameters: dict[Term, DType | Sequence[Term]] = field(default_factory=dict)
    #: The first condition that does not hold gives the result.
    checks: dict[Symbolic, ExportStatus] = field(default_factory=dict)
    workspace_bytes: Symbolic = 0
    actions: list[FillArray | PackArray | RunKernel] = field(default_factory=list)

    def reserve(self, size: Symbolic) -> Term:
        """The address of so many more bytes of the workspace."""
        address = WORKSPACE + self.workspace_bytes
        self.workspace_bytes += (size + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT
        return address
