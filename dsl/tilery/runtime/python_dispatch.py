"""Calls of a Python kernel, whose arguments decide its signature.

The arrays and scalars within a tuple or a descriptor get slots of their own, after the arguments.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tilery.arrays.kinds import kind_of
from tilery.arrays.values import as_size, identity, is_scalar, shown
from tilery.arrays.wrappers import TensorDescriptor
from tilery.frontend.python_kernel import (
    AnyKernel,
    KernelParam,
    Leaf,
    PythonKernel,
    literal,
    require_launchable,
)
from tilery.frontend.python_source import PythonFunction
from tilery.frontend.signature import Parameter
from tilery.frontend.specialization import Descriptor, Runtime, Specialization
from tilery.language import dtypes
from tilery.language.constants import constexpr, like_tuple, plain
from tilery.launch.dispatch import PLANS_KEPT, Dispatcher
from tilery.launch.keys import unread_key
from tilery.plan.plan import Plan, PointerArgument
from tilery.plan.planner import plan_call
from tilery.plan.scope import ScalarArgument, View
from tilery.plan.specializer import root_of
from tilery.plan.variants import Variants
from tilery.specfile.model import Spec
from tilery_compiler.backend.target import Target
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.types import I64, DType, Pointer


class PythonDispatcher(Dispatcher):
    """`fixed` may settle the types of scalars, and of what pointers point at."""

    #: As in Triton.
    ignores_autograd = True

    def __init__(
        self,
        function: PythonFunction,
        params: Sequence[KernelParam],
        variants: Variants,
        fixed: Specialization,
    ) -> None:
        require_launchable(function)
        self._function = function
        self._types = dict(pair for name, entry in fixed.items() for pair in _types(name, entry))
        self._params = {param.name: param for param in params}
        self._spans = {name: function.parameter_span(name) for name in self._params}
        declared = [
            Parameter(p.name, self._spans[p.name], "const" if p.is_constexpr else "scalar")
            for p in params
        ]
        super().__init__(Spec.of_kernel(PythonKernel(function, declared, {})), variants)

    def _slots(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], tuple[Any, ...]]:
        names, values = super()._slots(args, kwargs)
        if not any(map(_has_parts, map(type, values))):
            return names, values
        leaves: dict[str, Any] = {}
        forms = [
            unpack(name, value, leaves)
            if name in self._scalars and _has_parts(value.__class__)
            else value
            for name, value in zip(names, values, strict=True)
        ]
        if not self.unread.issuperset(leaves):
            with self._lock:
                self.unread = self._scalars = self._scalars.union(leaves)
        return (*names, *leaves), (*forms, *leaves.values())

    def check_names(self, names: Sequence[str]) -> None:
        super().check_names([n for n in names if root_of(n) == n or n not in self._scalars])

    def _start(self, variants: dict[AnyKernel, Variants]) -> None:
        super()._start(variants)
        #: A kernel sees no shapes, so one plan serves for all but the extents of its arrays.
        self._shapeless: dict[Hashable, Plan] = {}

    def _new_plan(self, target: Target, given: dict[str, Any], copied: frozenset[str]) -> Plan:
        plans, key = self._shapeless, (target.name, *given, *map(_without_shape, given.values()))
        if plan := plans.get(key):
            (launch,) = plan.launches
            pointers = [
                PointerArgument._make((name, place, slot, *given[name].layout.extent, is_raw))
                for name, place, slot, _, _, is_raw in launch.pointers
            ]
            return replace(plan, actions=[replace(launch, pointers=pointers)], runs=0)
        plan = self._plan_anew(target, given)
        is_read = any(
            isinstance(entry, ScalarArgument) and entry.is_read for entry in given.values()
        )
        if not (is_read or plan.copies or target.checks):
            if len(plans) >= PLANS_KEPT:
                plans.clear()
            plans[key] = plan
        return plan

    def _plan_anew(self, target: Target, given: dict[str, Any]) -> Plan:
        parameters: list[Parameter] = []
        forms = {name: self._form(p, given, parameters) for name, p in self._params.items()}
        kernel = PythonKernel(self._function, parameters, forms)
        (variants,) = self.variants.values()
        plan = plan_call(Spec.of_kernel(kernel), {kernel: variants}, target, given)
        plan.known = {name: p.default for name, p in self._params.items() if p.has_default}
        return plan

    def _form(self, param: KernelParam, given: dict[str, Any], found: list[Parameter]) -> object:
        """Adds the argument's run-time parts to `found`."""
        name, span = param.name, self._spans[param.name]
        if name not in given and not param.has_default:
            message = f"`{self.spec.name}` needs the argument `{name}`"
            hint = f"the parameters are {self.spec.signature}"
            raise CallError("missing-argument", message, span, help=hint)
        entry = given.get(name, param.default)
        value = entry.value if isinstance(entry, ScalarArgument) else entry
        if param.is_constexpr:
            if isinstance(value, View):
                message = f"`{name}` is a compile-time parameter, but it is {value}"
                raise CallError("argument-kind", message, span, help="pass `.item()` of it")
            return plain(value)

        def visit(form: Any, element: DType | None = None) -> object:
            match form:
                case Leaf(leaf):
                    is_pointer = isinstance(given.get(leaf), View)
                    element = self._types.get(leaf, None if is_pointer else element)
                    default = None if leaf in given else literal(value, span)
                    kind: Any = "pointer" if is_pointer else "scalar"
                    found.append(Parameter(leaf, span, kind, element, default=default))
                case Descriptor(pointer, sizes, strides):
                    visit(pointer), visit((*sizes, *strides), I64)
                case tuple():
                    return like_tuple(form, [visit(part, element) for part in form])
                case None | str() | constexpr() | dtypes.dtype():
                    return plain(form)
                case _ if not (callable(form) or (name not in given and is_scalar(form))):
                    message = f"`{name}` cannot be passed to a kernel: it holds {shown(form)}"
                    hint = "pass an array, a number, None or a tuple, or annotate it `tl.constexpr`"
                    raise CallError("argument-kind", message, span, help=hint)
            return form

        is_leaf = isinstance(value, View) or is_scalar(value)
        return visit(Leaf(name) if is_leaf else value, param.element)


def _types(name: str, entry: object) -> Iterator[tuple[str, DType]]:
    """Those of the scalars and pointees in one entry of a specialisation, by name."""
    match entry:
        case Runtime(element):
            yield name, element.pointee if isinstance(element, Pointer) else element
        case Descriptor(pointer):
            yield from _types(f"{name}.base", pointer)
        case tuple():
            for place, part in enumerate(entry):
                yield from _types(f"{name}[{place}]", part)


def _without_shape(entry: object) -> Hashable:
    if isinstance(entry, View):
        return entry.layout.dtype, entry.layout.writable, entry.layout.native, entry.layout.aligned
    return unread_key(entry.value) if isinstance(entry, ScalarArgument) else identity(entry)


@lru_cache(maxsize=256)
def _has_parts(cls: type) -> bool:
    return issubclass(cls, tuple | list | TensorDescriptor)


def unpack(name: str, value: Any, leaves: dict[str, Any]) -> Any:
    """The form of an argument. Adds its arrays and scalars to `leaves`."""
    if isinstance(value, tuple | list):
        parts = [unpack(f"{name}[{place}]", part, leaves) for place, part in enumerate(value)]
        return like_tuple(value, parts) if isinstance(value, tuple) else tuple(parts)
    if isinstance(value, TensorDescriptor):
        return _unpack_descriptor(name, value, leaves)
    if kind_of(value.__class__) or is_scalar(value):
        leaves[name] = value
        return Leaf(name)
    return value


def _unpack_descriptor(name: str, value: TensorDescriptor, leaves: dict[str, Any]) -> Descriptor:
    block = tuple(as_size(f"`{name}.block_shape`", size, None) for size in value.block_shape)
    is_whole = len(value.shape) == len(value.strides) == len(block) > 0 and all(block)
    if not (is_whole and kind_of(value.base.__class__) and value.padding in ("zero", "nan")):
        message = f"`{name}` is not a valid tensor descriptor"
        hint = "it takes an array; a size, a stride and a block size an axis; and `zero` or `nan`"
        raise CallError("argument-kind", message, help=hint)
    base, shape, strides = (
        unpack(f"{name}.{part}", getattr(value, part), leaves)
        for part in ("base", "shape", "strides")
    )
    return Descriptor(base, shape, strides, block, value.padding)
