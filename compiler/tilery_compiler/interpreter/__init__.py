"""Runs the IR on NumPy, one program after another. It is the oracle for every other back end."""

from __future__ import annotations

from collections.abc import Mapping

from tilery_compiler.backend import Backend, Stage
from tilery_compiler.interpreter.program import Interpreter, Observer, Program
from tilery_compiler.ir.core import Function

__all__ = ["Interpreter", "InterpreterBackend", "Observer", "Program"]


class InterpreterBackend(Backend):
    #: The unoptimised IR, so that no pass can make the oracle wrong.
    loads = "tile"

    @property
    def stages(self) -> Mapping[str, Stage]:
        return {}

    def load(self, artifact: Function) -> Interpreter:
        return Interpreter(artifact)
