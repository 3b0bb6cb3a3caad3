"""The CPU back end: fused loops of native vectors, with the grid spread over threads.

passes/    IR to IR, in the order of prepare.py; ops.py describes what they leave
codegen/   IR to LLVM, starting in kernel.py
runtime/   loads the machine code, and runs it on threads
export/    a C function around compiled kernels
profiling/ samples running code, and measures the machine's peaks
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tilery_compiler.backend import CompileStage
from tilery_compiler.backend.target import TYPICAL, DeviceProperties, Target
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.core import Function
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.extern import calls_in, link
from tilery_compiler.system import HOST, system_of
from tilery_compiler.targets.cpu.codegen.kernel import generate
from tilery_compiler.targets.cpu.explain import explain
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.ops import DIALECT
from tilery_compiler.targets.cpu.passes.prepare import prepare
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable
from tilery_compiler.targets.cpu.runtime.pool import thread_count

if TYPE_CHECKING:
    from tilery_compiler.backend.profiles import Profiler
    from tilery_compiler.terms.launcher import Header, Launcher


class CpuTarget(Target):
    loads = "object"
    exports = "llvm"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.machine = machine_for(self.model or None)
        self.link_flags = system_of(self.machine.processor.triple).link_flags

    @cached_property
    def properties(self) -> DeviceProperties:
        typical = replace(TYPICAL["cpu"], vector_bytes=4 * self.machine.lanes)
        if self.model:
            return replace(typical, model=self.model)
        caches, processor = HOST.caches(), self.machine.processor
        return replace(
            typical,
            model=processor.design or processor.cpu,
            cores=thread_count(),
            l1_bytes=caches[1].nearest if 1 in caches else typical.l1_bytes,
            l2_bytes=caches[2].nearest if 2 in caches else typical.l2_bytes,
        )

    @property
    def stages(self) -> Mapping[str, CompileStage]:
        machine, processor = self.machine, self.machine.processor
        assembly = partial(jit.assembly, processor=processor)
        machine_code = partial(jit.machine_code, processor=processor)
        return {
            "cpu": CompileStage(
                "optimized",
                partial(prepare, machine=machine),
                ("enable_fp_fusion",),
                dialect=DIALECT,
            ),
            "explanation": CompileStage(
                "cpu", partial(explain, machine=machine), holds=str, suffix=".txt"
            ),
            "llvm": CompileStage("cpu", self._llvm, ("extern_libs",), holds=str, suffix=".ll"),
            "asm": CompileStage("llvm", assembly, holds=str, suffix=".s"),
            "object": CompileStage("llvm", machine_code, holds=bytes, suffix=".o"),
        }

    def _llvm(self, function: Function, extern_libs: Sequence[bytes]) -> str:
        text = generate(function, machine=self.machine)
        return link(text, calls_in(function), extern_libs, self.machine.processor.triple)

    @property
    def identity(self) -> str:
        return repr(self.machine)

    def _require_runs_here(self) -> None:
        if not self.machine.runs_here:
            message = f"this machine cannot run code for `cpu:{self.model}`"
            raise CallError("wrong-machine", message, help="use the target `cpu`, or only compile")

    def load(self, artifact: bytes) -> CpuExecutable:
        self._require_runs_here()
        return CpuExecutable(artifact)

    def parameters(self, artifact: bytes) -> Sequence[str]:
        return self.load(artifact).manifest.parameters

    def profiler(self) -> Profiler:
        from tilery_compiler.targets.cpu.profiling import CpuProfiler

        self._require_runs_here()
        return CpuProfiler(self.name, self.machine)

    def exported(self, launcher: Launcher, header: Header) -> bytes:
        from tilery_compiler.targets.cpu.export.linking import object_file

        return object_file(launcher, self.machine)
