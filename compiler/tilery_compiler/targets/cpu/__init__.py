"""The CPU back end: fused loops of native vectors, with the grid spread over threads.

passes/    IR to IR, in the order of prepare.py; ops.py describes what they leave
codegen/   IR to LLVM, starting in kernel.py
runtime/   loads the machine code, and runs it on threads
export/    a C function around compiled kernels
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tilery_compiler.backend import Backend, Stage
from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.codegen.kernel import generate
from tilery_compiler.targets.cpu.explain import explain
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.ops import DIALECT
from tilery_compiler.targets.cpu.passes.prepare import prepare
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable


class CpuBackend(Backend):
    loads = "object"

    def __init__(self, model: str | None) -> None:
        self._model, self.machine = model, machine_for(model)

    @property
    def stages(self) -> Mapping[str, Stage]:
        machine, processor = self.machine, self.machine.processor
        assembly = partial(jit.assembly, processor=processor)
        machine_code = partial(jit.machine_code, processor=processor)
        return {
            "cpu": Stage(
                "optimized",
                partial(prepare, machine=machine),
                ("enable_fp_fusion",),
                dialect=DIALECT,
            ),
            "explanation": Stage(
                "cpu", partial(explain, machine=machine), holds=str, suffix=".txt"
            ),
            "llvm": Stage("cpu", partial(generate, machine=machine), holds=str, suffix=".ll"),
            "asm": Stage("llvm", assembly, holds=str, suffix=".s"),
            "object": Stage("llvm", machine_code, holds=bytes, suffix=".o"),
        }

    @property
    def identity(self) -> str:
        return repr(self.machine)

    def load(self, artifact: bytes) -> CpuExecutable:
        if not self.machine.runs_here:
            message = f"this machine cannot run code for `cpu:{self._model}`"
            raise CallError("wrong-machine", message, help="use the target `cpu`, or only compile")
        return CpuExecutable(artifact)
