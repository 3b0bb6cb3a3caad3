"""Takes a kernel's IR through the stages of a target, making only those that are asked for.

compilation = Compilation("cpu", {"tile": function})
print(compilation.text("asm"))
compilation.executable.launch(grid, arguments)
"""

from __future__ import annotations

import os
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from tilery_compiler.backend import FIRST_STAGE, Artifact, CompileStage, Executable, Options
from tilery_compiler.backend.target import target_named
from tilery_compiler.cache import code_digest, current_cache, digest
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.printer import print_function
from tilery_compiler.passes import optimize
from tilery_compiler.passes.runner import watching
from tilery_compiler.reports import BadManifest


def stages_of(name: str) -> dict[str, CompileStage]:
    """Every stage of a target after the first, in order."""
    target = target_named(name)
    stages = {"optimized": CompileStage(FIRST_STAGE, optimize)}
    if not target.adds_checks:
        return stages | dict(target.stages)
    from tilery_compiler.checking.bounds import check_bounds

    stages["checked"] = CompileStage("optimized", check_bounds)
    for each, stage in target.stages.items():
        stages[each] = replace(stage, source="checked") if stage.source == "optimized" else stage
    return stages


@lru_cache(maxsize=256)
def options_for(target: str, options: Options) -> Options:
    """With the options that mean nothing on `target` at their defaults."""
    taken = {"debug", "dot_precision", *target_named(target).load_options}
    taken.update(*(stage.options for stage in stages_of(target).values()))
    return Options(**{name: getattr(options, name) for name in taken})


def setting_digest(target: str, options: Options) -> str:
    """Stands for all that code depends on, beside its kernel."""
    from llvmlite import __version__

    tools = code_digest(), __version__, target_named(target).identity
    return digest(*tools, target, repr(options), *options.extern_libs)


class Compilation:
    """One kernel on its way to one target, starting from the one artifact that is `given`.

    That may be a function that makes it. Given a `version`, which joins the key, what the back end
    loads is kept on disk; a caller who knows its `key` gets it without the first being made.
    `origin` names the file that it was read from, which is then blamed for what LLVM refuses.
    """

    def __init__(
        self,
        target: str,
        given: Mapping[str, Artifact | Callable[[], Artifact]],
        options: Options | None = None,
        *,
        version: str | None = None,
        key: str | None = None,
        origin: str | None = None,
    ) -> None:
        self.target, self.options = target, options_for(target, options or Options())
        self._target, self._stages = target_named(target), stages_of(target)
        ((self._start, self._given),) = given.items()
        self._artifacts: dict[str, Artifact] = {}
        self._dump_folder = os.environ.get("TILERY_DUMP_DIR")
        self._version, self._former_key, self._origin = version, key, origin
        #: How long each stage that has been made took.
        self.seconds: dict[str, float] = {}

    @property
    def stage_names(self) -> list[str]:
        """The stages that can be had."""
        names = [self._start]
        for name, stage in self._stages.items():
            if stage.source in names:
                names.append(name)
        return names

    @cached_property
    def key(self) -> str:
        """Stands for all that the code depends on."""
        first = self.artifact(self._start)
        # Messages quote the source, which the IR's text only points to.
        spans = (op.span for op in first.body.walk()) if isinstance(first, Function) else ()
        sources = dict.fromkeys(s.source for span in spans for s in (span, *span.callers()))
        return digest(
            *(setting_digest(self.target, self.options), self._version or ""),
            *(self._start, self.text(self._start), *(source.text for source in sources)),
        )

    @property
    def known_key(self) -> str:
        return self._former_key or self.key

    def artifact(self, stage: str) -> Artifact:
        if stage not in self._artifacts:
            if stage not in self.stage_names:
                message = f"the stage `{stage}` cannot be made for the target `{self.target}`"
                hint = f"its stages are {', '.join(self.stage_names)}"
                raise CallError("unknown-stage", message, help=hint)
            is_kept = self._version is not None and stage == self._target.loads != self._start
            self._artifacts[stage] = self._fetch(stage) if is_kept else self._make(stage)
            if self._dump_folder:
                suffix = self._stages[stage].suffix if stage in self._stages else ""
                self._dump(f"{stage}{suffix or '.ir'}", self._artifacts[stage])
        return self._artifacts[stage]

    def function(self, stage: str = FIRST_STAGE) -> Function:
        """The artifact of a stage that is IR."""
        function = self.artifact(stage)
        assert isinstance(function, Function)
        return function

    def text(self, stage: str) -> str | bytes:
        """A stage as it is shown or saved. Only machine code is bytes."""
        return _as_text(self.artifact(stage))

    @property
    def loadable(self) -> Artifact:
        """Compiles all that a launch needs, without loading it."""
        return self.artifact(self._target.loads)

    @property
    def is_finished(self) -> bool:
        """Whether `loadable` is made already, or kept on disk."""
        if self._target.loads in (*self._artifacts, self._start):
            return True
        return self._version is not None and current_cache().get(self.known_key) is not None

    def finish_with(self, code: Artifact) -> None:
        """Takes the `loadable` that another process has made."""
        if self._dump_folder:
            return
        self._artifacts[self._target.loads] = code
        if self._version is not None:
            current_cache().put(self.key, _as_bytes(code))

    @cached_property
    def executable(self) -> Executable:
        with self._blaming_origin():
            loaded = self._target.load(self.loadable, **self._taken(self._target.load_options))
        if not self._target.adds_checks:
            return loaded
        from tilery_compiler.checking.native import checked

        return checked(loaded)

    @cached_property
    def metadata(self) -> Mapping[str, object]:
        return self._target.metadata(self.loadable)

    @cached_property
    def usage(self) -> Mapping[str, int]:
        return self._target.usage(self.loadable)

    def _taken(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in names}

    def _make(self, stage: str) -> Artifact:
        if stage == self._start:
            if not callable(self._given):
                return self._given
            run = self._given
        else:
            step = self._stages[stage]
            run = partial(step.run, self.artifact(step.source), **self._taken(step.options))
        start = time.perf_counter()
        with self._blaming_origin(), self._dumping_passes(stage):
            made = run()
        self.seconds[stage] = time.perf_counter() - start
        return made

    @contextmanager
    def _blaming_origin(self) -> Iterator[None]:
        try:
            yield
        except (BadManifest, RuntimeError) as error:
            if self._origin is None or isinstance(self._given, Function):
                raise
            # Left to the collector, LLVM's context might be freed before its module.
            traceback.clear_frames(error.__traceback__)
            message = f"`{self._origin}` is not a valid `{self._start}` stage: {error}"
            raise CompileError("bad-stage", message.strip()) from None

    def _fetch(self, stage: str) -> Artifact:
        disk, holds = current_cache(), self._stages[stage].holds
        if holds is Function or self._dump_folder:
            return self._make(stage)
        if (data := disk.get(self.known_key)) is not None:
            return data.decode() if holds is str else data
        made = self._make(stage)
        disk.put(self.key, _as_bytes(made))
        return made

    @contextmanager
    def _dumping_passes(self, stage: str) -> Iterator[None]:
        times: list[str] = []

        def dump(name: str, function: Function, seconds: float) -> None:
            self._dump(f"{stage}/{len(times):02}-{name}.ir", function)
            times.append(f"{1000 * seconds:9.2f} ms  {name}\n")

        with watching(dump) if self._dump_folder and stage != self._start else nullcontext():
            yield
        if times:
            self._dump(f"{stage}/times.txt", "".join(times))

    def _dump(self, file: str, artifact: Artifact) -> None:
        first, folder = self.artifact(self._start), self._dump_folder or ""
        name = first.name if isinstance(first, Function) else "kernel"
        path = Path(folder, f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}-{self.key[:12]}", file)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_as_bytes(artifact))
        except OSError as error:
            message = f"cannot write in TILERY_DUMP_DIR, `{folder}`: {error.strerror}"
            raise CallError("unwritable-file", message) from None


def _as_text(artifact: Artifact) -> str | bytes:
    return print_function(artifact) if isinstance(artifact, Function) else artifact


def _as_bytes(artifact: Artifact) -> bytes:
    text = _as_text(artifact)
    return text.encode() if isinstance(text, str) else text
