"""The back end for NVIDIA GPUs: a program is a block of threads, which share out each tile.

passes/       IR to IR, in the order of prepare.py; ops.py describes what they leave
codegen/      IR to one thread's LLVM code, starting in kernel.py
assemble.py   PTX, and machine code; ptx/ describes what a launch must know about it
runtime/      runs PTX through the CUDA driver
simulator/    runs PTX on the host
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from tilery_compiler.backend import Backend, Executable, OutOfResources, Stage
from tilery_compiler.diagnostics import CallError
from tilery_compiler.targets.nvidia.assemble import to_cubin, to_ptx
from tilery_compiler.targets.nvidia.chip import chip_for
from tilery_compiler.targets.nvidia.codegen.kernel import generate
from tilery_compiler.targets.nvidia.ops import DIALECT
from tilery_compiler.targets.nvidia.passes.prepare import prepare
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest


class CudaBackend(Backend):
    """Compiles for a model such as `sm_80`. `loader` makes PTX run, on a GPU or simulated."""

    loads = "ptx"
    load_options = ("launch_cooperative_grid",)
    uses_divisibility = True

    def __init__(self, model: str, loader: Callable[[str, bool], Executable]) -> None:
        self.chip, self._loader = chip_for(model), loader

    @property
    def stages(self) -> Mapping[str, Stage]:
        chip = self.chip
        planning = ("num_warps", "num_stages", "num_ctas", "enable_fp_fusion")
        writing = ("num_warps", "num_ctas", "maxnreg")
        return {
            "cuda": Stage("optimized", partial(prepare, chip=chip), planning, dialect=DIALECT),
            "llvm": Stage("cuda", partial(generate, chip=chip), writing, holds=str, suffix=".ll"),
            "ptx": Stage("llvm", partial(to_ptx, chip=chip), holds=str, suffix=".ptx"),
            "cubin": Stage(
                "ptx", lambda ptx: to_cubin(ptx, chip).code, holds=bytes, suffix=".cubin"
            ),
        }

    @property
    def identity(self) -> str:
        return repr(self.chip)

    def load(self, artifact: str, launch_cooperative_grid: bool = False) -> Executable:
        if (needed := Manifest.from_ptx(artifact).shared_bytes) > self.chip.shared_bytes:
            raise OutOfResources(needed, self.chip.shared_bytes, "shared memory")
        return self._loader(artifact, launch_cooperative_grid)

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
