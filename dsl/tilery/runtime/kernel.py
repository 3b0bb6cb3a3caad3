"""Kernels without a spec, in either language, launched as `kernel[grid](...)`."""

from __future__ import annotations

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

from tilery.arrays.kinds import NUMPY
from tilery.arrays.layout import Layout
from tilery.arrays.wrappers import MockTensor, Placeholder
from tilery.frontend.specialization import Specialization, runtime_leaves
from tilery.launch.dispatch import Call, Dispatcher
from tilery.launch.native.guards import Observations
from tilery.launch.native.store import Entry, Shortcuts, is_under_dynamo
from tilery.launch.tracing import is_tracing
from tilery.plan.plan import Plan
from tilery.plan.targets import current_target
from tilery.plan.values import as_dtype, as_grid, dtype_of
from tilery.plan.variants import Policy, Variant, Variants, describe_variant
from tilery.runtime import interception
from tilery.runtime.compiled import CompiledKernel, GridLike, Launcher, Pinned
from tilery.runtime.launch_hooks import announced, has_hooks, stays_without_hooks
from tilery_compiler.backend import Options

_is_warming_up = ContextVar("is_warming_up", default=False)


class KernelInterface:
    """Whatever has `run` can be launched as `kernel[grid](...)`."""

    arg_names: list[str]

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __getitem__(self, grid: GridLike) -> Callable[..., Any]:
        return partial(self.run, grid=grid, warmup=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> KernelInterface:
        """Like a function, it is shared by the copies of what holds it."""
        return self

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        """Compiles without launching. An element type or a `MockTensor` may stand for an array."""
        return self.run(*args, grid=grid, warmup=True, **kwargs)


def found_by_name(kernel: object, function: Any) -> tuple[Any, ...] | None:
    """How `pickle` finds a kernel under its function's name, or within the decorators there."""
    name = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
    with suppress(AttributeError, ImportError, ValueError):
        while pkgutil.resolve_name(name) is not kernel:
            name += ".fn"
        return pkgutil.resolve_name, (name,)
    return None


class Vetoed(Exception):
    """`JITFunction.cache_hook` has refused a compile."""


class Launched(NamedTuple):
    call: Call
    compiled: CompiledKernel


class Kernel(KernelInterface):
    """Takes every parameter, outputs too, by position or by keyword.

    A grid that is a function gets a dict of the arguments, sizes and constants.
    """

    __name__: str
    launch_metadata: Callable[..., Mapping[str, Any]] | None = None
    pre_run_hooks: Sequence[Callable[..., object]] = ()
    _policy = Policy()

    @abstractmethod
    def _new_dispatcher(self, pinned: Variant | None) -> Dispatcher: ...

    @abstractmethod
    def _mocked(self, named: dict[str, Any], target: str) -> dict[str, Any]:
        """The arguments of a `warmup`, with placeholders for what stands for arrays."""

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return self._new_dispatcher(None)

    @property
    def _variants(self) -> Variants:
        self.dispatcher.refresh()
        (variants,) = self.dispatcher.variants.values()
        return variants

    def _new_variants(self, definition: Any, pinned: Variant | None) -> Variants:
        variants = Variants(definition, replace(self._policy, approve=self._approve))
        return variants if pinned is None else Pinned(variants, pinned)

    @cached_property
    def _shortcuts(self) -> Shortcuts:
        return Shortcuts(self.dispatcher, self._allows_shortcuts)

    @cached_property
    def _indexed(self) -> Entry:
        return self._shortcuts.entry(self._launch_indexed)

    @cached_property
    def _direct(self) -> Entry:
        return self._shortcuts.entry(self._launch_directly)

    def __getitem__(self, grid: GridLike) -> Callable[..., Any]:
        if is_under_dynamo():
            return interception.interceptor.traced_launch(self, grid)
        # A bound method is the cheapest way to put the grid first, but None must be refused now.
        return MethodType(self._indexed.call, as_grid(grid) if grid is None else grid)

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """Returns the `CompiledKernel`, or None if `cache_hook` refused to compile it."""
        if not warmup:
            return self._direct.call(grid, *args, **kwargs)
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        token = _is_warming_up.set(True)
        try:
            return self._compile(args, kwargs, current_target())
        finally:
            _is_warming_up.reset(token)

    def _is_run_replaced(self) -> bool:
        """Tools wrap `run` to see every launch."""
        return getattr(self.run, "__func__", None) is not _RUN

    def _launch_indexed(self, grid: GridLike, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return interception.interceptor.traced_launch(self, grid)(*args, **kwargs)
        if self._is_run_replaced():
            return self.run(*args, grid=grid, warmup=False, **kwargs)
        return self._launch_directly(grid, *args, **kwargs)

    def _launch_directly(self, grid: GridLike, /, *args: Any, **kwargs: Any) -> Any:
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        if launched := self._launch(self.dispatcher, None, grid, args, kwargs):
            self._shortcuts.learn(launched.call, (grid, *args), kwargs, launched.compiled)
        return launched and launched.compiled

    def _allows_shortcuts(self, seen: Observations) -> bool:
        seen.attribute(type(self), "run")
        seen.item(vars(self), "run")
        seen.item(vars(self), "pre_run_hooks")
        is_plain = seen.is_empty(self.pre_run_hooks) and not self._is_run_replaced()
        return is_plain and stays_without_hooks(seen)

    def _launch(
        self,
        dispatcher: Dispatcher,
        target: str | None,
        grid: GridLike,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Launched | None:
        try:
            _, _, frame, plan = call = dispatcher.prepare(args, kwargs, target)
            extents = as_grid(grid(self._named(plan, args, kwargs)) if callable(grid) else grid)
            if has_hooks():
                with announced(partial(self._launch_facts, plan, extents, args, kwargs)):
                    variant = plan.run(frame, NUMPY, extents)
            else:
                variant = plan.run(frame, NUMPY, extents)
        except Vetoed:
            return None
        assert variant
        return Launched(call, plan.compiled.get(variant) or self._compiled(plan, variant))

    def _compile(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], target: str
    ) -> CompiledKernel | None:
        named = self._mocked(self.dispatcher.by_name(args, kwargs), target)
        try:
            _, values, frame, plan = self.dispatcher.prepare((), named, target)
            (launch,) = plan.launches
            is_real = not (plan.allocations or any(isinstance(v, Placeholder) for v in values))
            variant = launch.prepare(frame)[0] if is_real else launch.variant()
        except Vetoed:
            return None
        _ = variant.compilation.loadable
        return plan.compiled.get(variant) or self._compiled(plan, variant)

    def _named(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**plan.known, **dict(zip(self.arg_names, args, strict=False)), **kwargs}

    def _compiled(self, plan: Plan, variant: Variant) -> CompiledKernel:
        (launch,) = plan.launches
        compiled = CompiledKernel(
            self._name_of(variant), variant, launch.options, self._launcher_of
        )
        compiled._written = [p.name for p in launch.pointers if p.place in variant.written]
        plan.compiled[variant] = compiled
        return compiled

    def _launcher_of(self, variant: Variant) -> Launcher:
        """Takes all arguments, or all but the constants, which are fixed in any case."""
        dispatcher, entries = self._new_dispatcher(variant), variant.specialization
        fixed = {name: e for name, e in entries.items() if not any(runtime_leaves([e]))}
        declared = dispatcher.spec.signature.parameters
        undeclared = [parameter.name for parameter in declared if parameter.kind != "const"]
        lists = ([name for name in self.arg_names if name not in fixed], undeclared)

        def launch(grid: GridLike, /, *args: Any, **kwargs: Any) -> None:
            fitting = (n for n in lists if len(n) == len(args) and kwargs.keys().isdisjoint(n))
            names = next(fitting, None)
            if names is None:
                named = dispatcher.by_name(args, kwargs)
            else:
                named = dict(zip(names, args, strict=True)) | kwargs
            named |= {name: self._as_argument(name, value) for name, value in fixed.items()}
            launched = self._launch(dispatcher, variant.compilation.target, grid, (), named)
            if launched:
                shortcuts.learn(launched.call, (grid, *args), kwargs)

        shortcuts = Shortcuts(dispatcher, stays_without_hooks)
        entry = shortcuts.entry(launch)
        return lambda grid: partial(entry.call, grid)

    def _name_of(self, variant: Variant) -> str:
        return self.__name__

    def _as_argument(self, name: str, constant: object) -> object:
        return constant

    def _approve(self, specialization: Specialization, target: str, options: Options) -> None:
        from tilery.runtime.jit import JITFunction

        if hook := JITFunction.cache_hook:
            key = ", ".join(
                map("=".join, describe_variant(specialization, target, options).items())
            )
            kernel = SimpleNamespace(name=self.__name__, module=self.__module__, jit_function=self)
            details = {"key": key, "target": target, "specialization": specialization}
            if hook(
                key=key,
                repr=f"{self.__name__}[{key}]",
                fn=kernel,
                compile=details | vars(options),
                is_manual_warmup=_is_warming_up.get(),
                already_compiled=False,
            ):
                raise Vetoed

    def _launch_facts(
        self, plan: Plan, grid: GridLike, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        facts = {"name": self.__name__, "grid": grid, "stream": kwargs.get("stream")}
        if self.launch_metadata is None:
            return facts
        metadata = self._compiled(plan, plan.launches[0].variant()).metadata
        return {**facts, **self.launch_metadata(grid, metadata, self._named(plan, args, kwargs))}


_RUN = Kernel.run


def placeholder(name: str, value: Any) -> Any:
    """A `MockTensor` or an element type as an array without memory. Anything else is kept."""
    if isinstance(value, MockTensor):
        shape = (1,) if value.shape is None else tuple(value.shape)
        return Placeholder(Layout.contiguous(as_dtype(name, value.dtype, None), shape))
    return placeholder(name, MockTensor(value)) if dtype_of(value) else value
