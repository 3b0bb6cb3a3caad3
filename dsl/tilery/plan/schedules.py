"""From a declared kernel to steps: its graph, the schedule of a call, and that schedule's kernels.

Nothing else runs the scheduler, and only a call of a declared kernel imports this.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tilery.arrays.values import identity
from tilery.declared.graph import Graph
from tilery.frontend.expressions import FIX_HINT, Expression
from tilery.frontend.fragments import parse_expression
from tilery.frontend.specialization import Runtime, Shaped, Specialization
from tilery.frontend.tile_file import TileKernel, load_generated
from tilery.plan.binding import Binding
from tilery.plan.scope import View
from tilery.plan.variants import Variants, explain, is_explaining
from tilery.scheduling import Scheduler
from tilery.scheduling.schedule import Schedule, ScheduledCall, ScheduledLaunch
from tilery.specfile.model import DEVICES, Launch, Step
from tilery_compiler.diagnostics import CallError
from tilery_compiler.forks import new_lock
from tilery_compiler.terms import Term

_made: WeakKeyDictionary[Variants, Schedules] = WeakKeyDictionary()


def schedules_of(variants: Variants) -> Schedules:
    """They live as long as the variants that an op keeps for its declared kernel."""
    assert isinstance(variants.kernel, TileKernel)
    return _made.get(variants) or _made.setdefault(variants, Schedules(variants.kernel))


class Generated(NamedTuple):
    """A launch of a schedule."""

    step: Step
    variants: Variants


class Schedules:
    """Those of one declared kernel. Each part is made once, whichever threads ask for it."""

    def __init__(self, kernel: TileKernel) -> None:
        self._kernel, self._lock = kernel, new_lock()
        self._graphs: dict[Hashable, Graph] = {}
        self._schedulers: dict[Graph, Scheduler] = {}
        self._steps: WeakKeyDictionary[Schedule, list[Generated]] = WeakKeyDictionary()
        #: By the text that they come from, so that equal text compiles once.
        self._variants: dict[tuple[str, str], Variants] = {}

    def graph(self, specialization: Specialization) -> Graph:
        from tilery.declared.lowering import graph_of

        for name in (name for name, entry in specialization.items() if isinstance(entry, Term)):
            message = f"`{name}` must be known to compile, but it comes with each call"
            raise CallError("not-exportable", message, self._kernel.span, help=FIX_HINT)
        key = tuple(map(_without_promises, specialization.values()))
        with self._lock:
            if key not in self._graphs:
                self._graphs[key] = graph_of(self._kernel, specialization)
            return self._graphs[key]

    def schedule(self, graph: Graph, call: ScheduledCall) -> tuple[Schedule, list[Generated]]:
        with self._lock:
            if graph not in self._schedulers:
                self._schedulers[graph] = Scheduler(graph)
            schedule = self._schedulers[graph](call)
            if schedule not in self._steps:
                known = len(self._variants)
                self._steps[schedule] = list(map(self._generated, schedule.launches))
                if 0 < known < len(self._variants) and is_explaining():
                    explain(graph.name, "its types, constants, sizes or strides need other tiles")
            return schedule, self._steps[schedule]

    def expression(self, text: str) -> Expression:
        return parse_expression(text, self._kernel.span)

    def _generated(self, launch: ScheduledLaunch) -> Generated:
        if (key := (launch.kernel, launch.source)) not in self._variants:
            file = load_generated(launch.source, launch.spans, self._kernel.file)
            self._variants[key] = Variants(file.kernels[launch.kernel], origin=self._kernel)
        variants = self._variants[key]
        assert isinstance(variants.kernel, TileKernel)
        options = {name: Expression(n, self._kernel.span) for name, n in launch.options.items()}
        settings = Launch(tuple(map(self.expression, launch.grid)), options=options)
        bind = {name: self.expression(text) for name, text in launch.bind.items()}
        return Generated(Step(variants.kernel, dict.fromkeys(DEVICES, settings), bind), variants)


def _without_promises(entry: object) -> Hashable:
    entry = entry.pointer if isinstance(entry, Shaped) else entry
    return (entry.element,) if isinstance(entry, Runtime) else identity(entry)


class Numbers(Mapping[str, int]):
    """The sizes and integer scalars of a call. A scalar counts as read once it is looked up."""

    def __init__(
        self, binding: Binding, views: Mapping[str, View], typical: Callable[[Any], int]
    ) -> None:
        # A graph's name for a size that has none in the signature.
        shapes = ((name, enumerate(view.layout.shape)) for name, view in views.items())
        unnamed = {f"{name}.shape[{axis}]": size for name, sizes in shapes for axis, size in sizes}
        self._values = ChainMap[str, Any](unnamed, binding.scope)  # type: ignore[arg-type]
        self._typical = typical
        scalars = (p for p in binding.signature.parameters if p.kind == "scalar")
        integers = (p.name for p in scalars if not binding.scalar_type(p)[0].is_float)
        self._names = (*binding.signature.sizes, *integers, *unnamed)

    def fixed(self) -> frozenset[str]:
        """In an export, those that are the same in every call."""
        return frozenset(name for name in self._names if not isinstance(self._values[name], Term))

    def __getitem__(self, name: str) -> int:
        if name not in self._names:
            raise KeyError(name)
        return int(self._typical(self._values[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
