"""Tilery: a tile-kernel language and compiler.

Importing it loads neither NumPy nor the compiler: each part comes in when it is first used.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from tilery.runtime.targets import target
from tilery_compiler.diagnostics import CallError, CompileError, KernelError, SpecError, TileryError

if TYPE_CHECKING:
    from tilery import ops
    from tilery.language.constant_arithmetic import cdiv, next_power_of_2
    from tilery.runtime.op import Op

    __version__: str

__all__ = [
    "CallError",
    "CompileError",
    "KernelError",
    "Op",
    "SpecError",
    "TileryError",
    "__version__",
    "cdiv",
    "load",
    "next_power_of_2",
    "ops",
    "target",
]


def load(path: str | os.PathLike[str]) -> Any:
    """The `Op` of a spec; or, for a `.tile` file, an object with its kernels as attributes."""
    if os.fspath(path).lower().endswith(".tile"):
        from tilery.frontend.tile_file import load_tile_file
        from tilery.runtime.kernel import KernelFile

        return KernelFile(load_tile_file(path))
    from tilery.runtime.op import Op
    from tilery.specfile.reader import load_spec

    return Op(load_spec(path))


_HOMES = {
    "Op": "tilery.runtime.op",
    "cdiv": "tilery.language.constant_arithmetic",
    "next_power_of_2": "tilery.language.constant_arithmetic",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "ops":
            return importlib.import_module("tilery.ops")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("tilery")
        if name not in _HOMES:
            raise AttributeError(f"module 'tilery' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))

    def __dir__() -> list[str]:
        return __all__
