"""The back end for NVIDIA GPUs: a program is a block of threads, which share out each tile.

prepare.py   IR passes: padding.py, assign.py (layouts), allocate.py and barriers.py
layout.py    the one layout type; coalescing.py, products.py and swizzle.py choose layouts
codegen.py   one thread's code; combine.py, dot.py, atomics.py and shared.py write its parts
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from tilery_compiler.backend import Backend, Executable, OutOfResources, Stage
from tilery_compiler.cuda.assemble import to_cubin, to_ptx
from tilery_compiler.cuda.chip import chip_for
from tilery_compiler.cuda.codegen import generate
from tilery_compiler.cuda.prepare import prepare
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ptx.manifest import Manifest


class CudaBackend(Backend):
    """Compiles for a model such as `sm_80`. `loader` makes PTX run, on a GPU or simulated."""

    loads = "ptx"
    uses_divisibility = True

    def __init__(self, model: str, loader: Callable[[str], Executable]) -> None:
        self.chip, self._loader = chip_for(model), loader

    @property
    def stages(self) -> Mapping[str, Stage]:
        chip = self.chip
        planning = ("num_warps", "num_stages", "num_ctas", "enable_fp_fusion")
        writing = ("num_warps", "num_ctas", "maxnreg")
        return {
            "cuda": Stage("optimized", partial(prepare, chip=chip), planning),
            "llvm": Stage("cuda", partial(generate, chip=chip), writing, holds=str, suffix=".ll"),
            "ptx": Stage("llvm", partial(to_ptx, chip=chip), holds=str, suffix=".ptx"),
            "cubin": Stage(
                "ptx", lambda ptx: to_cubin(ptx, chip).code, holds=bytes, suffix=".cubin"
            ),
        }

    @property
    def identity(self) -> str:
        return repr(self.chip)

    def load(self, artifact: str) -> Executable:
        if (needed := Manifest.from_ptx(artifact).shared_bytes) > self.chip.shared_bytes:
            raise OutOfResources(needed, self.chip.shared_bytes, "shared memory")
        return self._loader(artifact)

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
