"""Takes a kernel's IR through the stages of a target, making only those that are asked for.

compilation = Compilation("cpu", {"tile": function})
print(compilation.text("asm"))
compilation.executable.launch(grid, arguments)
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, cached_property

from tilery_compiler.backend import Artifact, Backend, Executable, Options, Stage
from tilery_compiler.diagnostics import CallError, did_you_mean
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.printer import print_function
from tilery_compiler.passes import optimize

#: The stage that front ends make.
FIRST_STAGE = "tile"
_SHARED_STAGES = {"optimized": Stage(FIRST_STAGE, optimize)}


@cache
def backend_for(target: str) -> Backend:
    """The back end for a name such as `interpreter`, `cpu` or `cpu:x86-64-v3`."""
    family, _, model = target.partition(":")
    if target == "interpreter":
        from tilery_compiler.interpreter import InterpreterBackend

        return InterpreterBackend()
    if family == "cpu":
        from tilery_compiler.cpu import CpuBackend

        return CpuBackend(model or None)
    known = ("cpu", "interpreter")
    hint = did_you_mean(target, known) or f"the targets are {' and '.join(known)}"
    raise CallError("unknown-target", f"there is no target `{target}`", help=hint)


class Compilation:
    """One kernel on its way to one target, starting from the `given` artifacts."""

    def __init__(
        self, target: str, given: Mapping[str, Artifact], options: Options | None = None
    ) -> None:
        self.target, self.options = target, options or Options()
        self._backend = backend_for(target)
        self._stages = {**_SHARED_STAGES, **self._backend.stages}
        self._artifacts = dict(given)

    @property
    def stage_names(self) -> list[str]:
        return [FIRST_STAGE, *self._stages]

    def artifact(self, stage: str) -> Artifact:
        if stage not in self._artifacts:
            if stage not in self._stages:
                message = f"the stage `{stage}` cannot be made for the target `{self.target}`"
                hint = f"its stages are {', '.join(self.stage_names)}"
                raise CallError("unknown-stage", message, help=hint)
            step = self._stages[stage]
            options = {name: getattr(self.options, name) for name in step.options}
            self._artifacts[stage] = step.run(self.artifact(step.source), **options)
        return self._artifacts[stage]

    def text(self, stage: str) -> str | bytes:
        """A stage as it is shown or saved. Only machine code is bytes."""
        artifact = self.artifact(stage)
        return print_function(artifact) if isinstance(artifact, Function) else artifact

    @cached_property
    def executable(self) -> Executable:
        return self._backend.load(self.artifact(self._backend.loads))

    @cached_property
    def metadata(self) -> Mapping[str, object]:
        return self._backend.metadata(self.artifact(self._backend.loads))
