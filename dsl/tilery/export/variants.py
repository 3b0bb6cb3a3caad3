"""The specialisations in which an exported function may need a kernel."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from tilery.export.constants import MOST_VARIANTS, outcomes_of
from tilery.export.forms import Form
from tilery.frontend.expressions import FIX_HINT
from tilery.frontend.python_kernel import AnyKernel
from tilery.frontend.specialization import Runtime
from tilery.plan.binding import Binding
from tilery.plan.specializer import Specializer
from tilery.plan.variants import Variants
from tilery_compiler.diagnostics import CallError
from tilery_compiler.ir.core import Promise
from tilery_compiler.ir.types import DType
from tilery_compiler.terms import COMPARISONS, Term, parts_of


class ExportSpecializer(Specializer):
    """Also promises the value of each integer that is fixed, and all that a form assumes."""

    def __init__(
        self,
        binding: Binding,
        views: Mapping[str, Any],
        variants: Variants,
        target: str,
        form: Form,
    ) -> None:
        self._promises = form.promises
        aligned = {
            name: replace(views[name], layout=replace(views[name].layout, aligned=True))
            for name in form.aligned
        }
        super().__init__(binding, {**views, **aligned}, variants, target)

    def _runtime(self, value: Any, dtype: DType, promise: Promise) -> Runtime:
        if type(value) is int and dtype.is_integer:
            promise = replace(promise, low=value, high=value)
        elif value in self._promises and dtype.is_integer:
            promise = self._promises[value]
            promise = replace(promise, high=min(promise.high or 0, dtype.limits[1]))
        return super()._runtime(value, dtype, promise)


def constant_choices(
    kernel: AnyKernel,
    constants: Mapping[str, Term],
    sizes: Collection[Term],
    known: Sequence[Mapping[Term, Any]],
) -> list[dict[str, Any]]:
    """The values that `constants` take together.

    They may depend on nothing but `sizes`, unless they are comparisons such as `stride == 1`.
    """
    signature, flags = kernel.signature, list[str]()
    for name, term in constants.items():
        inputs = {part for part in parts_of([term], sizes) if part.operator == "input"}
        if inputs.difference(sizes) and term.operator in COMPARISONS:
            flags.append(name)
        elif inputs.difference(sizes) or (term in inputs and name in signature.sizes):
            span = signature.sizes.get(name) or signature.by_name.get(name, kernel).span
            message = f"`{name}` must be known to compile, but it comes with each call"
            hint = f"fix it, or what it depends on, as in `{name}=64` on the command line"
            raise CallError("not-exportable", message, span, help=hint)
    sized = {name: term for name, term in constants.items() if name not in flags}
    outcomes = outcomes_of(tuple(sized.values()), known)
    if outcomes is None or len(outcomes) << len(flags) > MOST_VARIANTS:
        used = (part for part in parts_of(constants.values()) if part.operator == "input")
        message = (
            f"the constants of `{kernel.name}` ({', '.join(constants)}) depend on "
            f"{', '.join(map(str, used))} in more than {MOST_VARIANTS} ways"
        )
        raise CallError("too-many-variants", message, kernel.span, help=FIX_HINT)
    choices = product(outcomes, product((False, True), repeat=len(flags)))
    return [dict(zip([*sized, *flags], (*own, *held), strict=True)) for own, held in choices]
