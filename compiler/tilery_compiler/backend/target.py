"""A target: its properties, the stages that compile for it, and how its code is loaded and run.

A name such as `cpu`, `cpu:x86-64-v3` or `sim:sm_90` is a family, and perhaps a model of it. Code
depends on the name alone, so compiled code is kept by name. Everything else asks the `Target`.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

from tilery_compiler.backend import FIRST_STAGE, CompileStage, Executable
from tilery_compiler.backend.devices import Device
from tilery_compiler.backend.profiles import Profiler
from tilery_compiler.diagnostics import CallError, suggestion

if TYPE_CHECKING:
    from tilery_compiler.terms.launcher import Header, Launcher

#: The class of each family, which is imported when it is first used.
FAMILIES = {
    "cpu": "tilery_compiler.targets.cpu:CpuTarget",
    "interpreter": "tilery_compiler.targets.interpreter:InterpreterTarget",
    "cuda": "tilery_compiler.targets.nvidia:CudaTarget",
    "sim": "tilery_compiler.targets.nvidia:SimulatorTarget",
}
#: The family that runs calls on arrays in a GPU's memory.
GPU_FAMILY = "cuda"
#: After the name of a target, asks for code that checks the bounds of its accesses.
CHECKED = "+check"

#: The section of a spec's `launch` that applies to a target.
DeviceKind: TypeAlias = Literal["cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class DeviceProperties:
    """What heuristics know about a CPU or a GPU. Sizes are bytes; what the other kind has is 0."""

    kind: DeviceKind
    #: The name under which tuning is kept, such as `znver3` or `sm_90`.
    model: str

    #: As many as a launch may use.
    cores: int = 0
    vector_bytes: int = 0
    #: The data caches nearest to one core.
    l1_bytes: int = 0
    l2_bytes: int = 0

    multiprocessors: int = 0
    #: Such as 90.
    capability: int = 0
    registers_per_multiprocessor: int = 0
    threads_per_multiprocessor: int = 0
    warp_size: int = 0
    #: The most that one program may have.
    shared_bytes: int = 0

    @staticmethod
    def of(target: str) -> DeviceProperties:
        """Those of this machine for `cpu` and `cuda`; of a typical one, if a model is named."""
        return target_named(target).properties


#: What a spec is fitted to as it is read, which is the same on every machine.
TYPICAL = {
    "cpu": DeviceProperties(
        kind="cpu",
        model="x86-64-v3",
        cores=8,
        vector_bytes=32,
        l1_bytes=32 << 10,
        l2_bytes=512 << 10,
    ),
    "cuda": DeviceProperties(
        kind="cuda",
        model="sm_80",
        multiprocessors=108,
        capability=80,
        registers_per_multiprocessor=1 << 16,
        threads_per_multiprocessor=2048,
        warp_size=32,
        shared_bytes=163 << 10,
    ),
}


class Target(ABC):
    """Made by `target_named` and `target_on`. A subclass needs `loads`, `stages` and `load`."""

    kind: ClassVar[DeviceKind] = "cpu"
    #: The stage whose artifact `load` and `metadata` take. On a cache hit, no other is made.
    loads: ClassVar[str]
    #: The fields of `Options` that `load` takes, by keyword.
    load_options: ClassVar[tuple[str, ...]] = ()
    #: Whether code gains from knowing that addresses and integers are multiples of 16.
    uses_divisibility: ClassVar[bool] = False
    #: Whether it only imitates a device, so that its times say nothing.
    is_emulated: ClassVar[bool] = False
    #: If it has `exported`: the stage whose text that takes for each kernel.
    exports: ClassVar[str] = ""
    #: How the name of that file ends.
    export_suffix: ClassVar[str] = ".o"
    #: What a C compiler needs to link that.
    link_flags: Sequence[str] = ()
    #: The class of its devices, if they have memory and streams of their own.
    devices: ClassVar[type[Device] | None] = None

    def __init__(self, name: str, device: Device | None = None) -> None:
        """Raises `CallError` for a model that the family lacks."""
        self.name, self.model = name, name.removesuffix(CHECKED).partition(":")[2]
        #: The one device that it stands for, if it has been given or has picked one.
        self.device = device
        #: Whether the driver adds checks of bounds to its code.
        self.adds_checks = name.endswith(CHECKED)

    def __repr__(self) -> str:
        return self.name

    @property
    def interprets(self) -> bool:
        """Whether it runs the IR as the front end made it, and knows what has not been written."""
        return self.loads == FIRST_STAGE

    @property
    def checks(self) -> bool:
        """Whether it checks each access against the arrays that were passed."""
        return self.interprets or self.adds_checks

    @property
    def properties(self) -> DeviceProperties:
        return replace(TYPICAL[self.kind], model=self.name)

    @property
    def identity(self) -> str:
        """What its code depends on, beside its name: a processor, a tool's version."""
        return ""

    @property
    @abstractmethod
    def stages(self) -> Mapping[str, CompileStage]:
        """The stages after the shared ones, in order."""

    @abstractmethod
    def load(self, artifact: Any) -> Executable:
        """Raises `OutOfResources` if the kernel does not fit the device."""

    def parameters(self, artifact: Any) -> Sequence[str]:
        """The names of a kernel's parameters' types, if `loads` is code and no longer IR."""
        return [str(param.element) for param in artifact.params]

    def metadata(self, artifact: Any) -> Mapping[str, object]:
        """Facts for users, such as `shared`: the bytes of shared memory that a program takes."""
        return {}

    def usage(self, artifact: Any) -> Mapping[str, int]:
        """`n_regs` and `n_spills`, which may take an assembler's time to find out."""
        return {}

    def exported(self, launcher: Launcher, header: Header) -> bytes:
        """An exported function and its kernels, for programs without Python."""
        raise CallError("not-exportable", f"cannot export for `{self}`", help="use `cpu` or `cuda`")

    def timing(self) -> AbstractContextManager[list[float]]:
        """Collects the device's seconds for each launch that copies host arrays there and back."""
        return nullcontext([])

    def profile(self, run: Callable[[], object]) -> Iterable[tuple[str, str, str]]:
        """Calls `run`. Gives a title, a figure and a remark for each thing that it counted."""
        run()
        return ()

    def profiler(self) -> Profiler:
        message = f"`{self}` makes no machine code, so there is nothing to profile"
        raise CallError("not-profilable", message, help="use `cpu`, or a GPU such as `sim:sm_90`")


def family_of(name: str) -> type[Target]:
    """Unlike `target_named`, it needs no driver and no device."""
    if (home := FAMILIES.get(name.removesuffix(CHECKED).partition(":")[0])) is None:
        raise unknown_target(name)
    family: type[Target] = pkgutil.resolve_name(home)
    return family


@cache
def target_named(name: str) -> Target:
    return family_of(name)(name)


@cache
def target_on(device: Device, adds_checks: bool = False) -> Target:
    """With that device's own properties: chips of one model differ, and MIG gives part of one."""
    return family_of(device.target)(device.target + CHECKED * adds_checks, device)


@cache
def gpus() -> type[Device]:
    """For `gpus().numbered(0)` and `gpus().holding(address)`."""
    devices = family_of(GPU_FAMILY).devices
    assert devices
    return devices


def unknown_target(name: str) -> CallError:
    hint = suggestion(name, FAMILIES, "the targets are")
    return CallError("unknown-target", f"there is no target `{name}`", help=hint)
