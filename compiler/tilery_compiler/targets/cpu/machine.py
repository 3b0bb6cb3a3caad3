"""The processors that code can be made for, and what their instruction sets offer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache

from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.features import Features
from tilery_compiler.system import HOST
from tilery_compiler.targets.cpu.tuning import Tuning, tuning_for

_X86_LEVELS = {
    "x86-64": (),
    "x86-64-v2": ("sse4.2", "popcnt"),
    "x86-64-v3": ("sse4.2", "popcnt", "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt"),
}
_X86_LEVELS["x86-64-v4"] = (
    *_X86_LEVELS["x86-64-v3"],
    "avx512f",
    "avx512bw",
    "avx512dq",
    "avx512vl",
)
MODELS = (*_X86_LEVELS, "aarch64")
#: No machine has more `lanes`.
MOST_LANES = 16
#: Among `instructions` if the processor has tile registers, and the system lets them be used.
AMX = "amx"


@dataclass(frozen=True)
class Machine:
    processor: jit.Processor
    features: Features
    #: How many f32 fit a vector register. Loops take this many lanes of any type at a time.
    lanes: int
    registers: int
    #: The architecture, and the extensions of it that its code may use.
    instructions: tuple[str, ...]
    runs_here: bool = True
    tuning: Tuning = field(default_factory=Tuning)
    #: Outputs from this size on are stored past the caches; None for never.
    least_streamed_bytes: int | None = None

    @property
    def is_x86(self) -> bool:
        return self.processor.triple.startswith("x86_64")

    @property
    def has_mask_registers(self) -> bool:
        return self.is_x86 and self.registers == 32

    @property
    def gathers(self) -> bool:
        return "avx2" in self.instructions

    @property
    def masks_by_sign(self) -> bool:
        """Whether a masked load takes the sign bits of a vector, as with AVX."""
        return self.lanes >= 8 and "avx512vl" not in self.instructions

    def masks_loads_of(self, size: int) -> bool:
        """Whether one instruction loads some lanes of a vector, for elements of `size` bytes."""
        return self.has_mask_registers or (self.masks_by_sign and size >= 4)

    @property
    def swapped_bytes(self) -> int:
        """The most that one compare-and-swap takes."""
        return 16 if self.is_x86 and self.features.rounding else 8

    @property
    def dot_block(self) -> tuple[int, int]:
        """Rows and vectors of accumulators, leaving registers for a row of B and a lane of A."""
        if self.registers == 32:
            return 6, 4
        return (6, 2) if self.features.fma else (4, 2)


@cache
def machine_for(model: str | None) -> Machine:
    """The machine named by one of `MODELS`, or this one."""
    host = jit.host()
    present = {name[1:] for name in host.features.split(",") if name.startswith("+")}
    host_is_x86 = host.triple.startswith("x86_64")
    if model is None:
        if {"amx-int8", "amx-bf16"} <= present and HOST.grants_amx():
            present.add(AMX)
        machine = _x86(host, present) if host_is_x86 else _arm(host, present - {"neon"})
        tuning = tuning_for(host.cpu) if host_is_x86 else machine.tuning
        share = tuning.streamed_share
        least = int(last.total * share) if share and (last := HOST.caches().get(3)) else 0
        return replace(machine, tuning=tuning, least_streamed_bytes=least or None)
    if model == "aarch64":
        triple = "aarch64-unknown-linux-gnu" if host_is_x86 else host.triple
        return _arm(jit.Processor(triple, "generic", "+neon"), set(), runs_here=not host_is_x86)
    if model not in _X86_LEVELS:
        hint = f"use `cpu` for this machine, or one of {', '.join(f'cpu:{m}' for m in MODELS)}"
        raise CallError("unknown-target", f"there is no target `cpu:{model}`", help=hint)
    needed = set(_X86_LEVELS[model])
    processor = jit.Processor(host.triple if host_is_x86 else "x86_64-unknown-linux-gnu", model)
    return _x86(processor, needed, runs_here=host_is_x86 and needed <= present)


def _x86(processor: jit.Processor, has: set[str], *, runs_here: bool = True) -> Machine:
    wide = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= has
    lanes = 16 if wide else 8 if "avx" in has else 4
    features = Features(
        fma="fma" in has,
        rounding="sse4.2" in has,
        half="f16c" in has,
        ldexp=wide,
        truncating_stores="avx512f" in has,
        root_estimates=wide,
        mask_lanes=0 if wide else lanes,
    )
    if "avx2" in has and not wide:
        # LLVM would load lane after lane on AMD's, which takes twice as long with the masks.
        listed = filter(None, [processor.features, "+fast-gather"])
        processor = replace(processor, features=",".join(listed))
    return Machine(
        processor, features, lanes, 32 if wide else 16, ("x86-64", *sorted(has)), runs_here
    )


def _arm(processor: jit.Processor, has: set[str], *, runs_here: bool = True) -> Machine:
    features = Features(fma=True, rounding=True, half=True, ldexp=False, minimum_signals=True)
    instructions = ("aarch64", *sorted(has))
    return Machine(processor, features, 4, 32, instructions, runs_here, tuning_for("aarch64"))
