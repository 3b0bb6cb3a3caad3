"""Tilery: a tile-kernel language and compiler.

Importing it loads neither NumPy nor the compiler: each part comes in when it is first used.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from tilery import pytorch as pytorch  # It sets the runtime's hook, and does not load PyTorch.
from tilery.plan.targets import target
from tilery_compiler.diagnostics import CallError, CompileError, KernelError, SpecError, TileryError

if TYPE_CHECKING:
    from tilery import language, ops, testing
    from tilery.arrays.device_views import DeviceArray
    from tilery.arrays.wrappers import MockTensor, TensorDescriptor, TensorWrapper, reinterpret
    from tilery.compat.compiling import ASTSource, GPUTarget, compile
    from tilery.compat.kernels import JITFunction, jit
    from tilery.language.constant_arithmetic import cdiv, next_power_of_2
    from tilery.language.constants import constexpr_function
    from tilery.language.context import must_use_result
    from tilery.language.records import aggregate
    from tilery.runtime.autotuning import autotune
    from tilery.runtime.compiled import CompiledKernel
    from tilery.runtime.decorators import Config, heuristics
    from tilery.runtime.kernel import KernelInterface
    from tilery.runtime.op import Op
    from tilery_compiler.backend import OutOfResources
    from tilery_compiler.backend.target import DeviceProperties

    __version__: str

__all__ = [
    "ASTSource",
    "CallError",
    "CompileError",
    "CompiledKernel",
    "Config",
    "DeviceArray",
    "DeviceProperties",
    "GPUTarget",
    "JITFunction",
    "KernelError",
    "KernelInterface",
    "MockTensor",
    "Op",
    "OutOfResources",
    "SpecError",
    "TensorDescriptor",
    "TensorWrapper",
    "TileryError",
    "__version__",
    "aggregate",
    "autotune",
    "cdiv",
    "compile",
    "constexpr_function",
    "heuristics",
    "jit",
    "language",
    "load",
    "loads",
    "must_use_result",
    "next_power_of_2",
    "ops",
    "reinterpret",
    "set_allocator",
    "target",
    "testing",
]


def load(path: str | os.PathLike[str]) -> Any:
    """A spec's `Op`, an object with a `.tile` file's kernels, or the kernel of an `.ir` file."""
    if os.fspath(path).lower().endswith(".ir"):
        from tilery.compat.kernels import HookedTileKernel
        from tilery.runtime.saved import read_kernel

        return HookedTileKernel(read_kernel(path))
    if os.fspath(path).lower().endswith(".tile"):
        from tilery.compat.kernels import HookedTileKernel
        from tilery.runtime.tile_kernels import KernelFile
        from tilery.specfile.origins import Origin

        return KernelFile(path, Origin(), HookedTileKernel)
    from tilery.runtime.op import load_op

    return load_op(path)


def loads(text: str) -> Any:
    """As `load`, for the text of a `.tile` file. Its imports count from the current folder."""
    from tilery.compat.kernels import HookedTileKernel
    from tilery.runtime.tile_kernels import KernelFile
    from tilery.specfile.origins import GivenText

    if not isinstance(text, str):
        message = f"`loads` takes the text of a `.tile` file, not a `{type(text).__name__}`"
        raise CallError("argument-kind", message, help="`tilery.load` takes a path")
    return KernelFile(GivenText.NAME, GivenText(text), HookedTileKernel)


def set_allocator(allocator: object) -> None:
    """Accepted as Triton's: Tilery's tensor descriptors need no memory of their own."""


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext tilery` calls."""
    from tilery.compat.kernels import HookedTileKernel
    from tilery.notebook import TileMagic

    shell.register_magic_function(TileMagic(shell, HookedTileKernel).run, "cell", "tile")


_MODULES = ("language", "ops", "testing")
#: Where the other names of `__all__` are.
_NAMES = {
    "tilery.arrays.device_views": ["DeviceArray"],
    "tilery.arrays.wrappers": ["MockTensor", "TensorDescriptor", "TensorWrapper", "reinterpret"],
    "tilery.compat.compiling": ["ASTSource", "GPUTarget", "compile"],
    "tilery.compat.kernels": ["JITFunction", "jit"],
    "tilery.language.constant_arithmetic": ["cdiv", "next_power_of_2"],
    "tilery.language.constants": ["constexpr_function"],
    "tilery.language.context": ["must_use_result"],
    "tilery.language.records": ["aggregate"],
    "tilery.runtime.autotuning": ["autotune"],
    "tilery.runtime.compiled": ["CompiledKernel"],
    "tilery.runtime.decorators": ["Config", "heuristics"],
    "tilery.runtime.kernel": ["KernelInterface"],
    "tilery.runtime.op": ["Op"],
    "tilery_compiler.backend": ["OutOfResources"],
    "tilery_compiler.backend.target": ["DeviceProperties"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"tilery.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("tilery")
        if name not in _HOMES:
            raise AttributeError(f"module 'tilery' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))

    def __dir__() -> list[str]:
        return __all__
