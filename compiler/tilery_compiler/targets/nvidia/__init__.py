"""The back end for NVIDIA GPUs: a program is a block of threads, which share out each tile.

passes/       IR to IR, in the order of prepare.py; ops.py describes what they leave
codegen/      IR to one thread's LLVM code, starting in kernel.py
assemble.py   PTX, and machine code; ptx/ describes what a launch must know about it
export/       C source that launches PTX without Python
registers.py  how producer and consumer warps share them out
profiling.py  registers, occupancy and the simulator's counts, by source line
runtime/      runs PTX through the CUDA driver
simulator/    runs PTX on the host
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tilery_compiler.backend import CompileStage, Executable, OutOfResources
from tilery_compiler.backend.devices import Device
from tilery_compiler.backend.profiles import Profiler
from tilery_compiler.backend.target import TYPICAL, DeviceProperties, Target
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.core import Function
from tilery_compiler.llvm.extern import calls_in, link
from tilery_compiler.targets.nvidia.assemble import to_cubin, to_ptx
from tilery_compiler.targets.nvidia.chip import Chip, chip_for
from tilery_compiler.targets.nvidia.codegen.kernel import generate
from tilery_compiler.targets.nvidia.ops import DIALECT
from tilery_compiler.targets.nvidia.passes.prepare import prepare
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice
from tilery_compiler.targets.nvidia.runtime.executable import GpuExecutable, timing

if TYPE_CHECKING:
    from tilery_compiler.terms.launcher import Header, Launcher

#: Multiprocessors and their threads in the A100, RTX 3090, RTX 4090 and H100 SXM.
_BEST_KNOWN_GPUS = {80: (108, 2048), 86: (82, 1536), 89: (128, 1536), 90: (132, 2048)}


class PtxTarget(Target):
    """Compiles for a model such as `sm_80`. A subclass makes the PTX run."""

    kind = "cuda"
    loads = "ptx"
    load_options = ("launch_cooperative_grid",)
    uses_divisibility = True
    chip: Chip

    @cached_property
    def properties(self) -> DeviceProperties:
        capability = self.chip.capability
        count, threads = _BEST_KNOWN_GPUS[max(c for c in _BEST_KNOWN_GPUS if c <= capability)]
        if self.device:
            count, threads = self.device.multiprocessors, self.device.threads_per_multiprocessor
        return replace(
            TYPICAL["cuda"],
            model=f"sm_{capability}",
            capability=capability,
            multiprocessors=count,
            threads_per_multiprocessor=threads,
            shared_bytes=self.chip.shared_bytes,
        )

    @property
    def stages(self) -> Mapping[str, CompileStage]:
        chip = self.chip
        planning = (
            *("num_warps", "num_stages", "num_ctas"),
            *("enable_fp_fusion", "enable_warp_specialization", "enable_persistent"),
        )
        writing = ("num_warps", "num_ctas", "maxnreg", "extern_libs")
        return {
            "cuda": CompileStage(
                "optimized", partial(prepare, chip=chip), planning, dialect=DIALECT
            ),
            "llvm": CompileStage("cuda", self._llvm, writing, holds=str, suffix=".ll"),
            "ptx": CompileStage("llvm", partial(to_ptx, chip=chip), holds=str, suffix=".ptx"),
            "cubin": CompileStage(
                "ptx", lambda ptx: to_cubin(ptx, chip).code, holds=bytes, suffix=".cubin"
            ),
        }

    def _llvm(self, function: Function, extern_libs: Sequence[bytes], **options: Any) -> str:
        text = generate(function, chip=self.chip, **options)
        return link(text, calls_in(function), extern_libs, "nvptx64")

    @property
    def identity(self) -> str:
        return repr(self.chip)

    def load(self, artifact: str, launch_cooperative_grid: bool = False) -> Executable:
        if (needed := Manifest.from_ptx(artifact).shared_bytes) > self.chip.shared_bytes:
            raise OutOfResources(needed, self.chip.shared_bytes, "shared memory")
        return self._executable(artifact, launch_cooperative_grid)

    @abstractmethod
    def _executable(self, ptx: str, is_cooperative: bool) -> Executable: ...

    def parameters(self, artifact: str) -> Sequence[str]:
        return Manifest.from_ptx(artifact).parameters

    def metadata(self, artifact: str) -> Mapping[str, object]:
        manifest = Manifest.from_ptx(artifact)
        return {
            "entry": manifest.entry,
            "parameters": manifest.parameters,
            "shared": manifest.shared_bytes,
            "num_ctas": manifest.cluster,
            "cluster_dims": (manifest.cluster, 1, 1),
        }

    def usage(self, artifact: str) -> Mapping[str, int]:
        try:
            cubin = to_cubin(artifact, self.chip)
        except CallError:  # there is no assembler
            return {}
        return {"n_regs": cubin.registers, "n_spills": cubin.spilled_bytes // 4}

    def profiler(self) -> Profiler:
        from tilery_compiler.targets.nvidia.profiling import SimulatorProfiler

        return SimulatorProfiler(self.chip, self.properties)


class CudaTarget(PtxTarget):
    """Without a model, it is the first GPU's."""

    devices = CudaDevice
    exports = "ptx"
    export_suffix = ".c"
    link_flags = ("-lcuda", "-lm")

    def __init__(self, name: str, device: Device | None = None) -> None:
        super().__init__(name, device)
        if not self.model:
            self.device = first = CudaDevice.numbered(0)
            self.model = first.model
        self.chip = chip_for(self.model)

    def _executable(self, ptx: str, is_cooperative: bool) -> Executable:
        return GpuExecutable(ptx, is_cooperative)

    def timing(self) -> AbstractContextManager[list[float]]:
        return timing()

    def exported(self, launcher: Launcher, header: Header) -> bytes:
        from tilery_compiler.targets.nvidia.export.source import source_text

        return source_text(launcher, header, self.chip).encode()


class SimulatorTarget(PtxTarget):
    """The simulator is imported only for a run."""

    is_emulated = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if not self.model:
            hint = "name a model, as in `sim:sm_80` or `sim:sm_90`"
            raise CallError("unknown-target", f"there is no target `{name}`", help=hint)
        self.chip = chip_for(self.model)

    def _executable(self, ptx: str, is_cooperative: bool) -> Executable:
        from tilery_compiler.targets.nvidia.simulator.executable import SimulatedExecutable

        return SimulatedExecutable(ptx, is_cooperative)

    def profile(self, run: Callable[[], object]) -> Iterable[tuple[str, str, str]]:
        from tilery_compiler.targets.nvidia.simulator.profile import profiling

        with profiling() as profile:
            run()
        return profile.rows()
