"""`Config`, `heuristics`, and what they share with `autotune`: they add constants to a launch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self, SupportsIndex, TypeAlias

from tilery.arrays.tracing import is_tracing
from tilery.arrays.values import shown
from tilery.runtime import interception
from tilery.runtime.compiled import GridLike
from tilery.runtime.kernel import KernelInterface, found_by_name
from tilery_compiler.diagnostics import CallError

Named: TypeAlias = dict[str, Any]
Hook: TypeAlias = Callable[..., object]

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")


@dataclass(eq=False)
class Config:
    """Values for a kernel's constants, with options. `pre_hook` gets the arguments by name."""

    kwargs: dict[str, Any]
    num_warps: int | None = 4
    num_stages: int | None = 3
    num_ctas: int | None = 1
    maxnreg: int | None = None
    pre_hook: Hook | None = None
    ir_override: str | None = None

    def all_kwargs(self) -> dict[str, Any]:
        options = vars(self)
        return {name: options[name] for name in _OPTIONS if options[name] is not None} | self.kwargs

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(self.kwargs))


class Decorated(KernelInterface):
    def __init__(self, fn: Any, arg_names: Sequence[str]) -> None:
        self.fn, self.arg_names = fn, list(arg_names)
        self.__name__ = getattr(self.base_fn, "__name__", "kernel")

    @cached_property
    def base_fn(self) -> Any:
        inner = self.fn
        while hasattr(inner, "fn"):
            inner = inner.fn
        return inner

    def __getitem__(self, grid: GridLike) -> Callable[..., Any]:
        if is_tracing():
            return interception.interceptor.traced_launch(self, grid)
        return partial(self.run, grid=grid, warmup=False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return found_by_name(self, self.base_fn) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """Without what is made when needed. Shortcuts serve only the tuner that recorded them."""
        return {n: value for n, value in vars(self).items() if n not in ("_shortcuts", "base_fn")}

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has lists and dicts of its own. It shares the kernel, hooks and constants."""
        memo[id(self)] = twin = copy.copy(self)
        for name, value in vars(twin).items():
            vars(twin)[name] = _copied(value, memo)
        return twin

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Named:
        return dict(zip(self.arg_names, args, strict=False), **kwargs)


class Heuristics(Decorated):
    def __init__(
        self, fn: Any, arg_names: Sequence[str], values: Mapping[str, Callable[[Named], Any]]
    ) -> None:
        super().__init__(fn, arg_names)
        self.values = values

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        named = self._by_name(args, kwargs)
        for name, choose in self.values.items():
            kwargs[name] = named[name] = choose(named)
        return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    if type(value) is list:
        return [_copied(part, memo) for part in value]
    if type(value) is dict:
        return {key: _copied(part, memo) for key, part in value.items()}
    if isinstance(value, Config) and id(value) not in memo:
        memo[id(value)] = twin = copy.copy(value)
        twin.kwargs = dict(value.kwargs)
    return copy.deepcopy(value, memo) if isinstance(value, Config | Decorated) else value


def parameters_of(fn: Any) -> list[str]:
    if not hasattr(fn, "arg_names"):
        message = f"only a kernel can be tuned, but this is {shown(fn)}"
        raise CallError("bad-kernel", message, help="put `@tilery.jit` below this decorator")
    return list(fn.arg_names)


def heuristics(values: Mapping[str, Callable[[Named], Any]]) -> Callable[[Any], Heuristics]:
    """Decorates a kernel: each constant is a function of the arguments, by name."""
    return lambda fn: Heuristics(fn, parameters_of(fn), values)
