"""`tilery.compile`: one variant for any target, from types alone or from a saved stage."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilery.arrays.values import shown
from tilery.compat.kernels import HookedTileKernel, JITFunction, Vetoed
from tilery.compat.type_strings import parse_dtype, parse_entry
from tilery.frontend.tile_file import load_tile_file
from tilery.language.constants import like_tuple, plain
from tilery.plan.options import ACCEPTED_OPTIONS, as_options
from tilery.plan.targets import current_target
from tilery.runtime.compiled import CompiledKernel
from tilery.runtime.kernel import Kernel
from tilery.runtime.saved import from_saved_stage
from tilery_compiler.backend import Options
from tilery_compiler.diagnostics import CallError, did_you_mean, suggestion


@dataclass(frozen=True)
class GPUTarget:
    """Triton's way to name a target: `GPUTarget("cuda", 80, 32)` is `cuda:sm_80`."""

    backend: str
    arch: int | str
    warp_size: int = 32

    def __str__(self) -> str:
        model = f"sm_{self.arch}" if self.arch and isinstance(self.arch, int) else self.arch
        return f"{self.backend}:{model}" if model else self.backend


class ASTSource:
    """A kernel with the types of its parameters, its constants, and what divides its arguments.

    Each mapping is by a parameter's name, its place, or a tuple of places that leads into a tuple.
    """

    def __init__(
        self,
        fn: Kernel,
        signature: Mapping[Any, Any] | None = None,
        constexprs: Mapping[Any, Any] | None = None,
        attrs: Mapping[Any, Any] | None = None,
    ) -> None:
        if not isinstance(fn, Kernel):
            message = f"`ASTSource` takes a kernel, but it got {shown(fn)}"
            raise CallError("argument-kind", message, help="under `autotune`, the kernel is `.fn`")
        self.fn, self.name = fn, fn.__name__
        self.signature, self.constants, self.attrs = signature or {}, constexprs or {}, attrs or {}

    def _by_path(self, entries: Mapping[Any, Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """With each key as a parameter's name, followed by places."""
        names = self.fn.arg_names
        known = self.fn.dispatcher.spec.signature.names
        for key, value in entries.items():
            first, *rest = key if isinstance(key, tuple) and key else (key,)
            name = names[first] if isinstance(first, int) and 0 <= first < len(names) else first
            if name not in known:
                hint = suggestion(str(name), known, "it takes")
                raise CallError("unknown-argument", f"`{self.name}` takes no `{name}`", help=hint)
            yield (name, *rest), value


def compile(
    src: ASTSource | Kernel | str | os.PathLike[str],
    target: GPUTarget | str | None = None,
    options: Mapping[str, Any] | None = None,
) -> CompiledKernel | None:
    """Gives None only if `JITFunction.cache_hook` refuses."""
    name, options = current_target() if target is None else str(target), dict(options or {})
    for option in options.keys() - ACCEPTED_OPTIONS:
        hint = did_you_mean(option, ACCEPTED_OPTIONS)
        raise CallError("bad-option", f"there is no option `{option}`", help=hint)
    if isinstance(src, str | os.PathLike):
        if Path(src).suffix.lower() != ".tile":
            return from_saved_stage(Path(src), name, as_options(options))
        src = _only_kernel(src)
    source = src if isinstance(src, ASTSource) else ASTSource(src)
    if isinstance(source.fn, JITFunction):
        return _from_python(source, source.fn, name, as_options(options))
    return source.fn._compile((), options | _tile_arguments(source), name)


def _only_kernel(path: str | os.PathLike[str]) -> Kernel:
    kernels = list(load_tile_file(path).kernels.values())
    if len(kernels) != 1:
        hint = "pass one of them: `tilery.load(path).NAME`"
        raise CallError("unknown-kernel", f"`{path}` has {len(kernels)} kernels", help=hint)
    return HookedTileKernel(kernels[0])


def _tile_arguments(source: ASTSource) -> dict[str, Any]:
    declared = source.fn.dispatcher.spec.signature.by_name
    named = {name: value for (name, *_), value in source._by_path(source.constants)}
    for (name, *_), written in source._by_path(source.signature):
        if written != "constexpr" and (name not in declared or declared[name].is_array):
            named[name] = parse_dtype(name, written)
    return named


def _from_python(
    source: ASTSource, kernel: JITFunction, target: str, options: Options
) -> CompiledKernel | None:
    types, constants, attrs = (
        dict(source._by_path(part)) for part in (source.signature, source.constants, source.attrs)
    )

    def entry(path: tuple[Any, ...], written: Any) -> object:
        name = path[0]
        if path in constants:
            return plain(constants[path])
        if isinstance(written, tuple):
            return like_tuple(written, [entry((*path, i), w) for i, w in enumerate(written)])
        if written in (None, "constexpr"):
            param = kernel.params[kernel.arg_names.index(name)]
            if len(path) == 1 and param.has_default:
                return plain(param.default)
            hint = "give its type in `signature`, or its value in `constexprs`"
            raise CallError("missing-argument", f"`{source.name}` needs `{name}`", help=hint)
        return parse_entry(name, written, dict(attrs.get(path, ())).get("tt.divisibility", 1))

    entries = {name: entry((name,), types.get((name,))) for name in kernel.arg_names}
    kernel.dispatcher.refresh()
    (variants,) = kernel.dispatcher.variants.values()
    try:
        variant = variants.get(entries, target, options)
    except Vetoed:
        return None
    _ = variant.compilation.loadable
    return CompiledKernel(kernel._name_of(variant), variant, options, kernel._launcher_of)
