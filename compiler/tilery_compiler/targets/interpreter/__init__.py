"""Runs the IR on NumPy, one program at a time: every back end's oracle, and the debugger.

program.py   executes ops; memory.py makes the accesses, and refuses those that would be unsafe
faults.py    what else is wrong with an access, found with races.py and overflow.py
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from tilery_compiler.backend import FIRST_STAGE, Argument, CompileStage, Grid
from tilery_compiler.backend.target import DeviceProperties, Target, target_named, unknown_target
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.core import Function
from tilery_compiler.settings import flag
from tilery_compiler.targets.interpreter.program import Interpreter, Observer, Program

__all__ = ["Interpreter", "InterpreterTarget", "Observer", "Program"]


class InterpreterTarget(Target):
    #: The unoptimised IR, so that no pass can make the oracle wrong.
    loads = FIRST_STAGE
    load_options = ("extern_libs",)
    is_emulated = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        if name != "interpreter":
            raise unknown_target(name)

    @property
    def properties(self) -> DeviceProperties:
        """It runs what the CPU would."""
        return target_named("cpu").properties

    @property
    def stages(self) -> Mapping[str, CompileStage]:
        return {}

    def load(self, artifact: Function, extern_libs: Sequence[bytes] = ()) -> Debugger:
        return Debugger(Interpreter(artifact, extern_libs=extern_libs))

    def observed(self, function: Function, observe: Observer) -> Interpreter:
        """For a tool that follows each op, and chooses the programs."""
        return Interpreter(function, observe)


class Debugger:
    """The interpreter as users get it, set up by the environment at each launch."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter

    def launch(self, grid: Grid, arguments: Sequence[Argument]) -> None:
        seed = os.environ.get("TILERY_SEED") or "0"
        if seed != "none" and not seed.isdecimal():
            hint = "give a whole number, or `none` for the grid's own order"
            raise CallError("bad-setting", f"TILERY_SEED cannot be `{seed}`", help=hint)
        self._interpreter.launch(
            grid,
            arguments,
            seed=None if seed == "none" else int(seed),
            strict=flag("TILERY_CHECK", True),
        )
