"""The derived gradients of a declared op, as specs. Each is written, and read as any text is."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from tilery.arrays.values import as_constant, as_dtype, identity
from tilery.declared.derivative.kernels import Derived, derive, free_prefix, kernel_text
from tilery.declared.lowering import graph_of
from tilery.frontend.specialization import Runtime, Shaped
from tilery.frontend.tile_file import TileKernel, load_tile_file
from tilery.specfile.model import GRADIENT, Spec
from tilery.specfile.origins import Embedded
from tilery_compiler.forks import new_lock
from tilery_compiler.ir.core import Promise
from tilery_compiler.ir.types import I64, DType, Pointer

_lock = new_lock()
_made: WeakKeyDictionary[TileKernel, dict[Hashable, Derivative]] = WeakKeyDictionary()


def derivative_of(
    spec: Spec, scope: Mapping[str, Any], wanted: Sequence[str], *, saves: bool = False
) -> Derivative:
    """For the call whose names `scope` has. An array that is absent is None there.

    If it `saves`, it may come with a forward op that leaves it residuals.
    """
    facts = facts_of(spec, scope)
    key = spec.name, saves, *map(identity, facts.values()), *wanted
    with _lock:
        known = _made.setdefault(_kernel(spec), {})
    if key not in known:
        known.setdefault(
            key, Derivative(f"{spec.name}_backward", derived_for(spec, facts, wanted, saves=saves))
        )
    return known[key]


def facts_of(spec: Spec, scope: Mapping[str, Any]) -> dict[str, Any]:
    """What a derivative depends on: types, constants, and whether each optional array is there."""
    signature = _kernel(spec).signature
    facts: dict[str, Any] = {n: as_dtype(n, scope[n], None) for n in signature.type_variables}
    facts |= {name: int(scope[name]) for name in sorted(signature.const_sizes)}
    for p in signature.parameters:
        if p.kind == "const":
            facts[p.name] = as_constant(p.name, scope[p.name], p.span)
        elif p.optional:
            facts[p.name] = scope[p.name] is not None
    return facts


def derived_for(
    spec: Spec, facts: Mapping[str, Any], wanted: Sequence[str], *, saves: bool = False
) -> Derived:
    kernel, prefix = _kernel(spec), free_prefix(spec.signature.by_name, GRADIENT)
    graph = graph_of(kernel, _specialization(kernel, facts))
    return derive(graph, kernel.signature, wanted, prefix, saves=saves)


def _kernel(spec: Spec) -> TileKernel:
    kernel = spec.declared or spec.steps[0].kernel
    assert isinstance(kernel, TileKernel) and spec.is_derivable
    return kernel


def _specialization(kernel: TileKernel, facts: Mapping[str, Any]) -> dict[str, object]:
    def dtype(element: DType | str | None) -> DType:
        return facts[element] if isinstance(element, str) else element  # type: ignore[return-value]

    entries: dict[str, object] = {name: Runtime(I64, Promise()) for name in kernel.signature.sizes}
    entries |= facts
    for p in kernel.signature.parameters:
        if p.kind == "scalar":
            entries[p.name] = Runtime(dtype(p.element), Promise())
        elif p.kind == "array":
            shaped = Shaped(Runtime(Pointer(dtype(p.element)), Promise()), (), ())
            entries[p.name] = shaped if facts.get(p.name, True) else None
    return entries


class Derivative:
    def __init__(self, name: str, derived: Derived) -> None:
        self.derived, self.prefix, self.text = derived, derived.prefix, derived.text(name)
        self.path = Path(f"<{name}>")
        kernels = self._kernels(self.text)
        #: They run in order, and each has a gradient of its own.
        self.stages = [Spec.of_kernel(kernels[own]) for own in derived.names(name)]
        #: All stages as one op, with the traces of loops as its scratch.
        self.spec = self.stages[-1]
        if len(self.stages) > 1:
            whole = self._kernels(kernel_text(name, derived.parameters(derived.reads), []))[name]
            steps = tuple(step for stage in self.stages for step in stage.steps)
            self.spec = replace(self.spec, signature=whole.signature, steps=steps)
        #: Stands in for the forward op, and gives the residuals after its outputs.
        self.forward: Spec | None = None
        if derived.saving:
            own = f"{name.removesuffix('_backward')}_saving"
            self.forward = Spec.of_kernel(self._kernels(derived.saving_text(own))[own])

    def attached(self, forward: Spec) -> Spec:
        """The forward spec, with this as its `backward`."""
        return replace(self.forward or forward, backward=self.spec, gradient_prefix=self.prefix)

    def _kernels(self, text: str) -> Mapping[str, TileKernel]:
        return load_tile_file(self.path, None, Embedded({self.path.name: text}).read).kernels
