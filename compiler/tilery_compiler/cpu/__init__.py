"""The CPU back end: fused loops of native vectors, with the grid spread over threads.

prepare.py   IR passes: counting.py and expansions.py replace ops; retiling/ chooses other tiles;
             hints.py records what the access analysis proves; trim.py and straightening.py use
             what a dot may skip; streaming.py and prefetch.py add how memory is best reached
plan.py      which tiles are kept in scratch; the others are computed where they are used
codegen.py   scalars and control flow; grid.py writes the loop over programs; fusion.py, nest.py and
             lanes.py write the loops over tiles, and vectors.py and probes.py their accesses
pool.py      threads, and through launch_code.py the choice of when to use them; crew.py and
             spinning.py add more for programs that wait for each other
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tilery_compiler.backend import Backend, Stage
from tilery_compiler.cpu.codegen import generate
from tilery_compiler.cpu.executable import CpuExecutable
from tilery_compiler.cpu.explain import explain
from tilery_compiler.cpu.machine import machine_for
from tilery_compiler.cpu.ops import DIALECT
from tilery_compiler.cpu.prepare import prepare
from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import jit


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
