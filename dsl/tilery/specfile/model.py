"""A spec once it has been read: every op is a signature and a list of launches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from tilery.frontend.expressions import Expression
from tilery.frontend.signature import Parameter, Signature
from tilery.frontend.tile_file import TileKernel
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import DType

DEVICES = ("cpu", "cuda")
#: Settings of a launch that are not the kernel's parameters.
OPTIONS = ("num_warps", "num_stages")

Formulas: TypeAlias = Mapping[str, Expression]


@dataclass(frozen=True)
class Launch:
    """The settings for one device, with its overrides applied."""

    grid: tuple[Expression, ...] = ()
    constants: Formulas = field(default_factory=dict)
    options: Formulas = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    kernel: TileKernel
    #: By device.
    launches: Mapping[str, Launch]
    bind: Formulas = field(default_factory=dict)

    def array_for(self, parameter: Parameter) -> str | None:
        """The name of the array that a kernel's parameter receives; None if it is left out."""
        if parameter.name not in self.bind:
            return parameter.name
        return next(iter(self.bind[parameter.name].names), None)


@dataclass(frozen=True)
class Testing:
    reference: str | None = None
    reference_span: Span | None = None
    cases: tuple[Formulas, ...] = ()
    ranges: Mapping[str, tuple[Expression, Expression]] = field(default_factory=dict)
    #: By the type of the output; None stands for all types.
    rtol: Mapping[DType | None, Expression] = field(default_factory=dict)
    atol: Mapping[DType | None, Expression] = field(default_factory=dict)


@dataclass(frozen=True)
class Spec:
    name: str
    signature: Signature
    steps: tuple[Step, ...]
    doc: str = ""
    types: Mapping[str, tuple[DType, ...]] = field(default_factory=dict)
    require: tuple[Expression, ...] = ()
    test: Testing = field(default_factory=Testing)
    #: Made from a kernel alone, so each call gives the grid and every array.
    is_bare: bool = False

    @classmethod
    def of_kernel(cls, kernel: TileKernel) -> Spec:
        step = Step(kernel, dict.fromkeys(DEVICES, Launch()))
        return cls(kernel.name, kernel.signature, (step,), is_bare=True)

    @property
    def positional(self) -> tuple[str, ...]:
        """The parameters that a call may give by position."""
        return tuple(
            parameter.name
            for parameter in self.signature.parameters
            if self.is_bare or (parameter.access != "out" and parameter.kind != "const")
        )

    @property
    def keywords(self) -> list[str]:
        """Every name that a call may give."""
        names = names_in(self.signature)
        for step in self.steps:
            constants = (p.name for p in step.kernel.parameters if p.kind == "const")
            names += (name for name in constants if name not in step.bind)
            names += (name for launch in step.launches.values() for name in launch.constants)
        return list(dict.fromkeys([*names, *OPTIONS]))

    def constants(self, device: str) -> Formulas:
        """The constants that the op's own shapes and conditions may use."""
        return self.steps[0].launches[device].constants if len(self.steps) == 1 else {}


def names_in(signature: Signature) -> list[str]:
    return [*signature.by_name, *signature.sizes, *signature.type_variables]


def is_array(parameter: Parameter) -> bool:
    return parameter.kind in ("array", "pointer")
