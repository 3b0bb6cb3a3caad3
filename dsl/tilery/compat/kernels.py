"""Kernels as users hold them: the runtime's `Kernel` with Triton's hooks and attributes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import MethodType, SimpleNamespace
from typing import Any, ClassVar, overload

from tilery.arrays.tracing import is_tracing
from tilery.arrays.wrappers import TensorDescriptor
from tilery.compat.type_strings import spelling
from tilery.frontend.definitions import Defined
from tilery.frontend.ir_kernel import IRKernel
from tilery.frontend.python_kernel import declared_parameters
from tilery.frontend.python_source import PythonFunction
from tilery.frontend.specialization import Specialization
from tilery.frontend.tile_file import TileKernel
from tilery.language.constants import constexpr, like_tuple
from tilery.language.context import is_lowering
from tilery.launch.dispatch import Dispatcher
from tilery.launch.native.guards import Observations
from tilery.plan.plan import Plan
from tilery.plan.variants import Policy, Variant, describe_variant
from tilery.runtime.compiled import CompiledKernel, GridLike
from tilery.runtime.kernel import Kernel, found_by_name, placeholder
from tilery.runtime.python_dispatch import PythonDispatcher
from tilery.runtime.tile_kernels import TileFileKernel
from tilery_compiler.backend import Options
from tilery_compiler.cache import digest

_is_warming_up = ContextVar("is_warming_up", default=False)


class Vetoed(Exception):
    """`JITFunction.cache_hook` has refused a compile."""


class Hooked(Kernel):
    """Calls `pre_run_hooks`, `JITFunction.cache_hook`, and a `run` that a tool has replaced."""

    pre_run_hooks: Sequence[Callable[..., object]] = ()

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """Returns the `CompiledKernel`, or None if `cache_hook` refused to compile it."""
        if not warmup:
            return self._direct.call(grid, *args, **kwargs)
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        token = _is_warming_up.set(True)
        try:
            return super().run(*args, grid=grid, warmup=True, **kwargs)
        finally:
            _is_warming_up.reset(token)

    def _launch_indexed(self, grid: GridLike, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_run_replaced() and not is_tracing():
            return self.run(*args, grid=grid, warmup=False, **kwargs)
        return super()._launch_indexed(grid, *args, **kwargs)

    def _launch_directly(self, grid: GridLike, /, *args: Any, **kwargs: Any) -> Any:
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        return super()._launch_directly(grid, *args, **kwargs)

    def _is_run_replaced(self) -> bool:
        return getattr(self.run, "__func__", None) is not _RUN

    def _allows_shortcuts(self, seen: Observations) -> bool:
        seen.attribute(type(self), "run")
        seen.item(vars(self), "run")
        seen.item(vars(self), "pre_run_hooks")
        is_plain = seen.is_empty(self.pre_run_hooks) and not self._is_run_replaced()
        return is_plain and super()._allows_shortcuts(seen)

    def _launch(self, *arguments: Any, **keywords: Any) -> CompiledKernel | None:
        try:
            return super()._launch(*arguments, **keywords)
        except Vetoed:
            return None

    def _compile(self, *arguments: Any, **keywords: Any) -> CompiledKernel | None:
        try:
            return super()._compile(*arguments, **keywords)
        except Vetoed:
            return None

    def _approve(self, specialization: Specialization, target: str, options: Options) -> None:
        if not (hook := JITFunction.cache_hook):
            return
        key = ", ".join(map("=".join, describe_variant(specialization, target, options).items()))
        if hook(
            key=key,
            repr=f"{self.__name__}[{key}]",
            fn=SimpleNamespace(name=self.__name__, module=self.__module__, jit_function=self),
            compile={"key": key, "target": target, "specialization": specialization}
            | vars(options),
            is_manual_warmup=_is_warming_up.get(),
            already_compiled=False,
        ):
            raise Vetoed


_RUN = Hooked.run


class HookedTileKernel(Hooked, TileFileKernel):
    """A kernel of a `.tile` or `.ir` file, as `tilery.load` gives it."""

    def __init__(self, kernel: TileKernel | IRKernel) -> None:
        super().__init__(kernel)
        self._policy = Policy(approve=self._approve)


class JITFunction(Defined, Hooked):
    """A function that can be launched as a kernel, or called from one."""

    #: Called before each compile of a kernel. If it returns True, nothing is compiled or launched.
    cache_hook: ClassVar[Callable[..., object] | None] = None

    def __init__(
        self,
        fn: Callable[..., Any],
        version: object = None,
        do_not_specialize: Iterable[int | str] | None = None,
        do_not_specialize_on_alignment: Iterable[int | str] | None = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[..., str] | None = None,
        launch_metadata: Callable[..., Mapping[str, Any]] | None = None,
    ) -> None:
        self._definition: PythonFunction = PythonFunction(fn)
        self.fn = fn
        functools.update_wrapper(self, fn, updated=())
        self.version, self.debug, self.launch_metadata = version, debug, launch_metadata
        self.module, self.signature, self._repr = fn.__module__, inspect.signature(fn), repr
        self.starting_line_number = self._definition.first_line
        self.do_not_specialize = list(do_not_specialize or ())
        self.do_not_specialize_on_alignment = list(do_not_specialize_on_alignment or ())
        self.params = declared_parameters(
            self._definition, self.do_not_specialize, self.do_not_specialize_on_alignment
        )
        self.arg_names = [param.name for param in self.params]
        self.constexprs = [param.num for param in self.params if param.is_constexpr]
        self.pre_run_hooks: list[Callable[..., object]] = []
        self._policy = Policy(
            "" if version is None else str(version),
            frozenset(p.name for p in self.params if p.do_not_specialize),
            frozenset(p.name for p in self.params if p.do_not_specialize_on_alignment),
            bool(debug),
            self._approve,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module}:{self.fn.__qualname__})"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A method is bound only within a kernel, so that a class may also just hold a kernel."""
        is_method = instance is not None and self.arg_names[:1] == ["self"] and is_lowering()
        return MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name, as a function is."""
        return found_by_name(self, self.fn) or self.fn.__qualname__

    @property
    def __globals__(self) -> dict[str, Any]:
        names: dict[str, Any] = inspect.unwrap(self.fn).__globals__
        return names

    @property
    def src(self) -> str:
        """The source from `def` on. Setting it replaces what compiles."""
        return self._definition.src

    @src.setter
    def src(self, text: str) -> None:
        self._definition.src = text

    @property
    def cache_key(self) -> str:
        """Stands for its source, and for that of the `jit` functions that it can reach."""
        reached = [self._definition]
        for function in reached:
            reached += (other for other in function.named_functions() if other not in reached)
        return digest(self._policy.version, *(function.src for function in reached))

    def _unsafe_update_src(self, new_src: str) -> None:
        self.src = new_src

    def add_pre_run_hook(self, hook: Callable[..., object]) -> None:
        self.pre_run_hooks.append(hook)

    def _name_of(self, variant: Variant) -> str:
        if self._repr is None:
            return self.__name__
        entries = variant.specialization
        signature = {name: spelling(entry) for name, entry in entries.items()}
        constants = {name: entries[name] for name in entries if signature[name] == "constexpr"}
        return self._repr(SimpleNamespace(signature=signature, constants=constants))

    def _launch_facts(
        self, plan: Plan, grid: GridLike, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        facts = super()._launch_facts(plan, grid, args, kwargs)
        if self.launch_metadata is None:
            return facts
        metadata = self._compiled(plan, plan.launches[0].variant()).metadata
        return {**facts, **self.launch_metadata(grid, metadata, self._named(plan, args, kwargs))}

    def _new_dispatcher(self, pinned: Variant | None) -> Dispatcher:
        variants = self._new_variants(self._definition, pinned)
        fixed = pinned.specialization if pinned else {}
        return PythonDispatcher(self._definition, self.params, variants, fixed)

    def _mocked(self, named: dict[str, Any], target: str) -> dict[str, Any]:
        constants = {param.name for param in self.params if param.is_constexpr}
        return {n: v if n in constants else _mocked(n, v) for n, v in named.items()}

    def _as_argument(self, name: str, constant: object) -> object:
        return constexpr(constant)


def _mocked(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return like_tuple(value, [_mocked(name, part) for part in value])
    if isinstance(value, TensorDescriptor):
        return replace(value, base=_mocked(name, value.base))
    return placeholder(name, value)


@overload
def jit(fn: Callable[..., Any], **settings: Any) -> JITFunction: ...
@overload
def jit(fn: None = None, **settings: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Makes a kernel or a helper of a Python function. `settings` are those of `JITFunction`."""
    return functools.partial(JITFunction, **settings) if fn is None else JITFunction(fn, **settings)
