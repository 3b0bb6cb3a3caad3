"""Triton's settings, for code that reads or sets them: environment variables and hooks."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Self

from tilery.compat.kernels import JITFunction
from tilery.runtime.compiled import CompiledKernel, LaunchHook
from tilery_compiler.settings import flag


class Env:
    """Its instance `env` asks a setting to follow the environment, as ours always do."""


env = Env()


@dataclass
class _Variable:
    key: str
    #: That of a flag. None for a setting that is text.
    default: bool | None = False

    def __get__(self, group: object, owner: type) -> object:
        return os.environ.get(self.key) if self.default is None else flag(self.key, self.default)

    def __set__(self, group: object, value: object) -> None:
        if value is None:
            os.environ.pop(self.key, None)
        elif not isinstance(value, Env):
            is_text = self.default is None or isinstance(value, str)
            os.environ[self.key] = str(value if is_text else int(bool(value)))

    def __delete__(self, group: object) -> None:
        """As in Triton, the variable keeps what was last assigned."""


def _hook(owner: type, name: str) -> property:
    return property(lambda _: getattr(owner, name), lambda _, hook: setattr(owner, name, hook))


@dataclass(frozen=True)
class _Chain:
    """The hooks that one attribute of `CompiledKernel` holds. Changes replace that attribute."""

    name: str
    calls: tuple[LaunchHook, ...]

    @classmethod
    def of(cls, name: str) -> _Chain:
        held = getattr(CompiledKernel, name)
        return held if isinstance(held, cls) else cls(name, (held,) if held else ())

    def __bool__(self) -> bool:
        return bool(self.calls)

    def __call__(self, facts: SimpleNamespace) -> None:
        for hook in self.calls:
            hook(facts)

    def add(self, hook: LaunchHook) -> None:
        self._install((*self._without(hook), hook))

    def remove(self, hook: LaunchHook) -> None:
        self._install(self._without(hook))

    def _without(self, hook: LaunchHook) -> tuple[LaunchHook, ...]:
        return tuple(other for other in self.of(self.name).calls if other != hook)

    def _install(self, calls: tuple[LaunchHook, ...]) -> None:
        setattr(CompiledKernel, self.name, _Chain(self.name, calls) or None)


def _launch_hooks(name: str) -> property:
    return property(
        lambda _: _Chain.of(name), lambda _, hook: setattr(CompiledKernel, name, hook or None)
    )


class base_knobs:
    """A setting that means nothing here can be set, and is None until it is."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)

    @property
    def knob_descriptors(self) -> dict[str, _Variable]:
        return {name: v for name, v in vars(type(self)).items() if isinstance(v, _Variable)}

    def copy(self) -> Self:
        return copy.copy(self)

    def reset(self) -> Self:
        vars(self).clear()
        return self

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Restores the settings afterwards."""
        hooks = [n for n, v in vars(type(self)).items() if isinstance(v, property) and v.fset]
        before = {name: getattr(self, name) for name in (*hooks, *vars(self))}
        before |= {name: os.environ.get(v.key) for name, v in self.knob_descriptors.items()}
        try:
            yield
        finally:
            self.reset()
            for name, value in before.items():
                setattr(self, name, value)


class _Runtime(base_knobs):
    interpret = _Variable("TRITON_INTERPRET")
    debug = _Variable("TRITON_DEBUG")
    jit_cache_hook = _hook(JITFunction, "cache_hook")
    launch_enter_hook = _launch_hooks("launch_enter_hook")
    launch_exit_hook = _launch_hooks("launch_exit_hook")


class _Autotuning(base_knobs):
    print = _Variable("TRITON_PRINT_AUTOTUNING")
    cache = _Variable("TRITON_CACHE_AUTOTUNING")


class _Cache(base_knobs):
    dir = _Variable("TRITON_CACHE_DIR", None)


class _Language(base_knobs):
    fp32_default = _Variable("TRITON_F32_DEFAULT", None)
    default_fp_fusion = _Variable("TRITON_DEFAULT_FP_FUSION", True)
    force_disable_fp_fusion = _Variable("TRITON_FORCE_DISABLE_FP_FUSION")


runtime, autotuning, cache, language = _Runtime(), _Autotuning(), _Cache(), _Language()
amd, build, compilation, nvidia, proton, redis = (base_knobs() for _ in range(6))
propagate_env = True


def refresh_knobs() -> None:
    """There is nothing to refresh: each setting is read when it is needed."""
