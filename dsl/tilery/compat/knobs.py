"""Triton's settings, for code that reads or sets them: environment variables and hooks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilery.runtime.compiled import CompiledKernel
from tilery.runtime.jit import JITFunction


def _variable(name: str, *, is_flag: bool = True) -> property:
    def read(_: object) -> object:
        return os.environ.get(name) == "1" if is_flag else os.environ.get(name)

    def write(_: object, value: Any) -> None:
        if value:
            os.environ[name] = "1" if is_flag else str(value)
        else:
            os.environ.pop(name, None)

    return property(read, write)


def _hook(owner: type, name: str) -> property:
    return property(lambda _: getattr(owner, name), lambda _, hook: setattr(owner, name, hook))


class _Group:
    """A setting that means nothing here can be set, and is None until it is."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Restores the settings afterwards."""
        names = [name for name, value in vars(type(self)).items() if isinstance(value, property)]
        before = {name: getattr(self, name) for name in (*names, *vars(self))}
        try:
            yield
        finally:
            vars(self).clear()
            for name, value in before.items():
                setattr(self, name, value)


class _Runtime(_Group):
    interpret = _variable("TRITON_INTERPRET")
    debug = _variable("TRITON_DEBUG")
    jit_cache_hook = _hook(JITFunction, "cache_hook")
    launch_enter_hook = _hook(CompiledKernel, "launch_enter_hook")
    launch_exit_hook = _hook(CompiledKernel, "launch_exit_hook")


class _Autotuning(_Group):
    print = _variable("TRITON_PRINT_AUTOTUNING")
    cache = _variable("TRITON_CACHE_AUTOTUNING")


class _Cache(_Group):
    dir = _variable("TRITON_CACHE_DIR", is_flag=False)


runtime, autotuning, cache = _Runtime(), _Autotuning(), _Cache()
amd, build, compilation, language, nvidia, proton = (_Group() for _ in range(6))
