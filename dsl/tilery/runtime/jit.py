"""Kernels and helpers written in Python."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import MethodType, SimpleNamespace
from typing import Any, ClassVar, overload

from tilery.arrays.wrappers import TensorDescriptor
from tilery.frontend.definitions import Defined
from tilery.frontend.python_kernel import declared_parameters
from tilery.frontend.python_source import PythonFunction
from tilery.frontend.specialization import Descriptor, Runtime, runtime_leaves
from tilery.language.constants import constexpr, like_tuple
from tilery.language.context import is_lowering
from tilery.language.dtypes import dtype_of
from tilery.launch.dispatch import Dispatcher
from tilery.plan.variants import Policy, Variant
from tilery.runtime.kernel import Kernel, found_by_name, placeholder
from tilery.runtime.python_dispatch import PythonDispatcher
from tilery_compiler.cache import digest
from tilery_compiler.ir.types import DType, Pointer


class JITFunction(Defined, Kernel):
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
        signature = {name: _spelling(entry) for name, entry in entries.items()}
        constants = {name: entries[name] for name in entries if signature[name] == "constexpr"}
        return self._repr(SimpleNamespace(signature=signature, constants=constants))

    def _new_dispatcher(self, pinned: Variant | None) -> Dispatcher:
        entries = pinned.specialization.items() if pinned else ()
        types = dict(pair for name, entry in entries for pair in _leaf_types(name, entry))
        variants = self._new_variants(self._definition, pinned)
        return PythonDispatcher(self._definition, self.params, variants, types)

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


def _spelling(entry: object) -> object:
    """As in the signature of an `ASTSource`."""
    match entry:
        case Runtime(Pointer(pointee)):
            return f"*{_spelling(Runtime(pointee))}"
        case Runtime(DType() as dtype):
            return dtype_of(dtype).name if dtype.is_float else str(dtype).replace("bool", "u1")
        case Descriptor(pointer, block_shape=block):
            return f"tensordesc<{str(_spelling(pointer))[1:]}{list(block)}>"
        case tuple() if any(runtime_leaves(entry)):
            return tuple(map(_spelling, entry))
    return "constexpr"


def _leaf_types(name: str, entry: object) -> Iterator[tuple[str, DType]]:
    match entry:
        case Runtime(element):
            yield name, element.pointee if isinstance(element, Pointer) else element
        case Descriptor(pointer):
            yield from _leaf_types(f"{name}.base", pointer)
        case tuple():
            for place, part in enumerate(entry):
                yield from _leaf_types(f"{name}[{place}]", part)


@overload
def jit(fn: Callable[..., Any], **settings: Any) -> JITFunction: ...
@overload
def jit(fn: None = None, **settings: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Makes a kernel or a helper of a Python function. `settings` are those of `JITFunction`."""
    return functools.partial(JITFunction, **settings) if fn is None else JITFunction(fn, **settings)
