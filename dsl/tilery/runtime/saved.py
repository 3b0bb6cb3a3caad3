"""Kernels that start from a file which holds one stage of a compile."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from tilery.frontend.ir_kernel import IRKernel
from tilery.frontend.sources import read_source
from tilery.frontend.specialization import Specialization
from tilery.launch.dispatch import Dispatcher
from tilery.plan.variants import Variant, Variants, written_by
from tilery.runtime.compiled import CompiledKernel, GridLauncher, GridLike
from tilery.runtime.tile_kernels import TileFileKernel
from tilery.specfile.model import Spec
from tilery_compiler.backend import FIRST_STAGE, Argument, Artifact, BoundedPointer, Options
from tilery_compiler.backend.target import target_named
from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.driver import Compilation, stages_of
from tilery_compiler.ir.core import Block, Function, Promise, Value
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.ir.types import DTYPES, Element, Pointer, Type

#: Triton's ends of file names, for the stages that `CompiledKernel.asm` also has under them.
_TRITON_SUFFIXES = {".ttgir": "cuda", ".llir": "llvm"}
#: Of the files that hold no IR, for any target.
_CODE_SUFFIXES = (".ll", ".s", ".o", ".ptx", ".cubin", *_TRITON_SUFFIXES)


def resume(path: Path, target: str, options: Options | None = None) -> Compilation:
    """The end of the file's name tells its stage: `.ll`, `.ptx`, `.cuda.ir` and the like."""
    stages = stages_of(target)
    ends = {s.suffix or f".{name}.ir": name for name, s in stages.items()} | _TRITON_SUFFIXES
    matches = (
        n for end, n in ends.items() if f".{path.name.lower()}".endswith(end) and n in stages
    )
    stage = next(matches, FIRST_STAGE)
    if stage == FIRST_STAGE and path.suffix.lower() in _CODE_SUFFIXES:
        message = f"`{target}` has no stage that is kept in a `{path.suffix}` file"
        raise CallError("unknown-stage", message, help="name the target that it was made for")
    holds = stages[stage].holds if stage in stages else Function
    artifact: Artifact
    if holds is bytes:
        try:
            artifact = path.read_bytes()
        except OSError as error:
            raise CallError("unreadable-file", f"cannot read `{path}`: {error.strerror}") from None
    elif holds is str:
        artifact = read_source(path).text
        # LLVM would end the process at the first instruction that only a GPU has.
        if "ptx" not in stages and re.search(r"^define .*\bptx_kernel ", artifact, re.MULTILINE):
            message = f"`{path}` holds code for a GPU, but the target is `{target}`"
            raise CompileError("wrong-stage", message, help="name the target that it was made for")
    else:
        artifact = parse_function(
            read_source(path), stages[stage].dialect if stage in stages else None
        )
    return Compilation(target, {stage: artifact}, options, version="", origin=str(path))


def read_kernel(path: str | PathLike[str]) -> IRKernel:
    if (name := Path(path).name.lower()).endswith(".optimized.ir"):
        message = f"`{name}` is optimised, so it holds only for the arguments that it was made for"
        raise CallError("wrong-stage", message, help="pass it to `tilery.compile`")
    return IRKernel(parse_function(read_source(Path(path))))


def from_saved_stage(path: Path, target: str, options: Options) -> CompiledKernel:
    compilation = resume(path, target, options)
    _ = compilation.loadable
    first = compilation.artifact(compilation.stage_names[0])
    if isinstance(first, Function):
        variant = Variant({}, compilation, written_by(first))
        promises = [first.promises.get(param, Promise()) for param in first.params]
        types = [param.element for param in first.params]
        launcher = partial(_saved_launcher, first.name, types, promises)
        return CompiledKernel(first.name, variant, options, launcher)

    def from_code(variant: Variant) -> GridLauncher:
        """Code keeps its parameters' types, but not what it writes or was promised."""
        _ = compilation.executable
        names = target_named(target).parameters(compilation.loadable)
        types = [Pointer(DTYPES[name[1:]]) if name[0] == "*" else DTYPES[name] for name in names]
        variant.written = frozenset(place for place, name in enumerate(names) if name[0] == "*")
        return _saved_launcher(path.stem, types, (), variant)

    return CompiledKernel(path.stem, Variant({}, compilation, frozenset()), options, from_code)


class _Saved(Variants):
    """There is no source from which another variant could be made."""

    def __init__(self, kernel: Any, variant: Variant) -> None:
        super().__init__(kernel)
        self._variant = variant

    def get(
        self, specialization: Specialization, target: str, options: Options | None = None
    ) -> Variant:
        return self._variant


def _saved_launcher(
    name: str, types: Sequence[Element], promises: Sequence[Promise], variant: Variant
) -> GridLauncher:
    """Launches it as a kernel that has the same parameters."""
    stub = IRKernel(Function(name, Block([Value(Type(element)) for element in types])))
    kernel, target = TileFileKernel(stub), variant.compilation.target
    dispatcher = Dispatcher(Spec.of_kernel(stub), _Saved(stub, variant))

    def launch(grid: GridLike, /, *args: Any, **kwargs: Any) -> None:
        _, _, frame, plan = dispatcher.prepare(args, kwargs, target)
        arguments = [] if plan.allocations else plan.launches[0].prepare(frame)[1]
        for place, promise in enumerate(promises):
            if not (arguments and _is_kept(promise, place, arguments, variant.written)):
                message = f"`{name}` was saved for other arguments: argument {place} must keep"
                hint = "compile it from its source, or take the promise out of the file"
                raise CallError("broken-promise", f"{message} {promise}", help=hint)
        kernel._launch(dispatcher, target, grid, args, kwargs)

    return partial(partial, launch)


def _is_kept(
    promise: Promise, place: int, arguments: Sequence[Argument], written: frozenset[int]
) -> bool:
    argument = arguments[place]
    if not isinstance(argument, BoundedPointer):
        number = argument if isinstance(argument, int) else 0
        return Promise(abs(number), number, number).implies(promise)
    overlaps = any(
        isinstance(other, BoundedPointer)
        and argument.start < other.stop
        and other.start < argument.stop
        for index, other in enumerate(arguments)
        if index != place and written & {index, place}
    )
    return Promise(argument.address, distinct=not overlaps).implies(promise)
