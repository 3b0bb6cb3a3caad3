"""What the interpreter does for a declared kernel: it runs the oracle, and nothing is scheduled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilery.plan.binding import Binding
from tilery.plan.scope import ScalarArgument, View
from tilery_compiler.ir.core import Number

if TYPE_CHECKING:
    from tilery.declared.graph import Graph


class Evaluation:
    """An action of a plan. It reads all of its arrays before it writes any."""

    def __init__(self, graph: Graph, binding: Binding, views: Mapping[str, View | None]) -> None:
        signature, scope = binding.signature, binding.scope
        self.graph, self._views = graph, {name: view for name, view in views.items() if view}
        accesses = [(view.slot, signature.by_name[n].access) for n, view in self._views.items()]
        #: The slots of the arrays whose elements it may use, and of those that it may change.
        self.read = {slot for slot, access in accesses if access != "out"}
        self.written = {slot for slot, access in accesses if access != "in"}
        self._numbers: dict[str, Number] = {name: binding.size(name) for name in signature.sizes}
        #: The slot and the converter of each scalar that may differ between calls.
        self._scalars: dict[str, tuple[int, Callable[[Any], Number]]] = {}
        for parameter in (p for p in signature.parameters if p.kind == "scalar"):
            name, (dtype, convert) = parameter.name, binding.scalar_type(parameter)
            if isinstance(entry := scope.entry(name), ScalarArgument) and entry.dtype is dtype:
                self._scalars[name] = entry.slot, convert
            else:
                self._numbers[name] = convert(scope[name])

    def prepare(self, handles: Sequence[Any], addresses: Sequence[int]) -> Callable[[], None]:
        from tilery.declared.oracle import evaluate

        arrays = {name: view.layout.at(addresses[view.slot]) for name, view in self._views.items()}
        scalars = {name: convert(handles[slot]) for name, (slot, convert) in self._scalars.items()}
        return lambda: evaluate(self.graph, arrays, self._numbers | scalars)
