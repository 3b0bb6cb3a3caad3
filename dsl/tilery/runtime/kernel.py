"""Kernels without a spec, in either language, launched as `kernel[grid](...)`."""

from __future__ import annotations

import pkgutil
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from types import MethodType
from typing import Any

from tilery.arrays.layout import Layout
from tilery.arrays.tracing import is_tracing
from tilery.arrays.values import as_dtype, as_grid, dtype_of
from tilery.arrays.wrappers import MockTensor, Placeholder
from tilery.frontend.specialization import runtime_leaves
from tilery.launch.dispatch import Call, Dispatcher
from tilery.launch.native.guards import Observations
from tilery.launch.native.store import Entry, Shortcuts, is_under_dynamo
from tilery.plan.plan import Plan
from tilery.plan.targets import current_target
from tilery.plan.variants import Policy, Variant, Variants
from tilery.runtime import interception
from tilery.runtime.compiled import CompiledKernel, GridLauncher, GridLike, Pinned
from tilery.runtime.launch_hooks import announced, has_hooks, stays_without_hooks
from tilery.runtime.postponing import finish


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


class Kernel(KernelInterface):
    """Takes every parameter, outputs too, by position or by keyword.

    A grid that is a function gets a dict of the arguments, sizes and constants.
    """

    __name__: str
    _policy = Policy()

    @abstractmethod
    def _new_dispatcher(self, pinned: Variant | None) -> Dispatcher: ...

    @abstractmethod
    def _mocked(self, named: dict[str, Any], target: str) -> dict[str, Any]:
        """The arguments of a `warmup`, with placeholders for what stands for arrays."""

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return self._new_dispatcher(None)

    def _new_variants(self, definition: Any, pinned: Variant | None) -> Variants:
        variants = Variants(definition, self._policy)
        return variants if pinned is None else Pinned(variants, pinned)

    @cached_property
    def _shortcuts(self) -> Shortcuts:
        return Shortcuts(self.dispatcher, self._allows_shortcuts)

    @cached_property
    def _indexed(self) -> Entry:
        """For `kernel[grid](...)`, which PyTorch may be tracing. `_direct` is for `run`."""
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
        """Returns the `CompiledKernel`."""
        if warmup:
            return self._compile(args, kwargs, current_target())
        return self._direct.call(grid, *args, **kwargs)

    def _launch_indexed(self, grid: GridLike, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return interception.interceptor.traced_launch(self, grid)(*args, **kwargs)
        return self._launch_directly(grid, *args, **kwargs)

    def _launch_directly(self, grid: GridLike, /, *args: Any, **kwargs: Any) -> Any:
        def learn(call: Call, result: object) -> None:
            self._shortcuts.learn(call, (grid, *args), kwargs, result)

        return self._launch(self.dispatcher, None, grid, args, kwargs, learn)

    def _allows_shortcuts(self, seen: Observations) -> bool:
        return stays_without_hooks(seen)

    def _launch(
        self,
        dispatcher: Dispatcher,
        target: str | None,
        grid: GridLike,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        learn: Callable[[Call, object], None] | None = None,
    ) -> CompiledKernel | None:
        """`learn` then gets the call and its result, to record a shortcut."""
        call = dispatcher.prepare(args, kwargs, target)
        plan = call.plan
        extents = as_grid(grid(self._named(plan, args, kwargs)) if callable(grid) else grid)
        if has_hooks():
            with announced(partial(self._launch_facts, plan, extents, args, kwargs)):
                variant = call.run(extents)
        else:
            variant = call.run(extents)
        assert variant
        compiled: CompiledKernel = plan.compiled.get(variant) or self._compiled(plan, variant)
        if learn:
            learn(call, compiled)
        return compiled

    def _compile(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], target: str
    ) -> CompiledKernel | None:
        named = self._mocked(self.dispatcher.by_name(args, kwargs), target)
        _, values, frame, plan = self.dispatcher.prepare((), named, target)
        (launch,) = plan.launches
        is_real = not (plan.allocations or any(isinstance(v, Placeholder) for v in values))
        variant = launch.prepare(frame)[0] if is_real else launch.variant()
        finish(variant.compilation)
        return plan.compiled.get(variant) or self._compiled(plan, variant)

    def _named(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**plan.known, **dict(zip(self.arg_names, args, strict=False)), **kwargs}

    def _compiled(self, plan: Plan, variant: Variant) -> CompiledKernel:
        (launch,) = plan.launches
        compiled = CompiledKernel(
            self._name_of(variant), variant, launch.options, self._launcher_of
        )
        compiled._written = {
            p.name: p.is_raw for p in launch.pointers if p.place in variant.written
        }
        plan.compiled[variant] = compiled
        return compiled

    def _launcher_of(self, variant: Variant) -> GridLauncher:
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

            def learn(call: Call, result: object) -> None:
                shortcuts.learn(call, (grid, *args), kwargs)

            self._launch(dispatcher, variant.compilation.target, grid, (), named, learn)

        shortcuts = Shortcuts(dispatcher, stays_without_hooks)
        entry = shortcuts.entry(launch)
        return lambda grid: partial(entry.call, grid)

    def _name_of(self, variant: Variant) -> str:
        return self.__name__

    def _as_argument(self, name: str, constant: object) -> object:
        return constant

    def _launch_facts(
        self, plan: Plan, grid: GridLike, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        return {"name": self.__name__, "grid": grid, "stream": kwargs.get("stream")}


def placeholder(name: str, value: Any) -> Any:
    """A `MockTensor` or an element type as an array without memory. Anything else is kept."""
    if isinstance(value, MockTensor):
        shape = (1,) if value.shape is None else tuple(value.shape)
        return Placeholder(Layout.contiguous(as_dtype(name, value.dtype, None), shape))
    return placeholder(name, MockTensor(value)) if dtype_of(value) else value
