"""The state of the walk that builds a graph, and the ops that the first phase leaves for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tilery.declared.building.domain import AxisBounds
from tilery.declared.building.integers import Signs
from tilery.declared.graph import Array, Assertion, Axis, Loop, Node, all_of, conjuncts
from tilery_compiler.diagnostics import CompileError, Span
from tilery_compiler.ir.core import Effect, OpDef


@dataclass(frozen=True, eq=False, repr=False)
class _Private(OpDef):
    def __post_init__(self) -> None:
        """It reaches no pass and no back end, so the IR's table leaves it out."""


#: Their results are `build(site, *operands)`. A region is a helper that combines values, and comes
#: last among the operands as a `Combiner`.
COMPUTED = _Private("declared.computed", "An elementwise value.", "*operands", lambda _: [])
DECLARED = _Private(
    "declared.other", "Any other step.", "*operands", lambda _: [], effect=Effect.ORDERED
)


class PendingWrite(NamedTuple):
    """A store whose ranges are still to be found."""

    indices: tuple[Node, ...]
    value: Node
    guard: Node
    adds: bool
    span: Span
    loops: tuple[Loop, ...] = ()


class Site:
    """Where the walk stands, and what it has found so far."""

    def __init__(self, span: Span, sizes: Collection[Node]) -> None:
        self.span = span
        #: Stands for the present op, in each walk of a loop's body.
        self.place: Hashable = None
        self.signs = Signs(sizes)
        self.domain = AxisBounds()
        self.axis_names: dict[str, Span] = {}
        #: The axis k of each declared `start + step * k`, or of itself.
        self.axis_values: dict[Node, Axis] = {}
        #: The start, stop and step of each `for` loop, by its index.
        self.loop_bounds: dict[Axis, tuple[Node, ...]] = {}
        #: The indices of the loops around this place, outermost first.
        self.loops: tuple[Axis, ...] = ()
        #: By its index, the conditions with axes under which each `while` makes a trip.
        self.uneven: dict[Axis, set[Node]] = {}
        self.conditions: tuple[Node, ...] = ()
        self.writes: list[tuple[Array, PendingWrite]] = []
        self.assertions: list[Assertion] = []
        #: Errors that may go away when a loop's variables turn out to have more axes.
        self.doubts: list[CompileError] = []
        self._versions = Counter[str]()
        self._given: dict[Hashable, int] = {}

    def guard(self, *more: Node) -> Node:
        return all_of(part for each in (*self.conditions, *more) for part in conjuncts(each))

    @property
    def uneven_conditions(self) -> set[Node]:
        """Those that hold for only some indices."""
        return {each for each in self.conditions if self.domain.declared(each.axes)}

    def version(self, name: str, which: Hashable = None) -> int:
        """A number of its own for something that the present op makes."""
        if (key := (self.place, name, which)) not in self._given:
            self._given[key] = self._versions[name]
            self._versions[name] += 1
        return self._given[key]

    def new_axis(self, name: str, which: Hashable = None) -> Axis:
        return Axis(name, self.version(name, which))

    def error(self, code: str, message: str, help: str | None = None) -> CompileError:
        return CompileError(code, message, self.span, help=help)

    def doubt(self, error: CompileError) -> None:
        if not self.loops:
            raise error
        self.doubts.append(error)

    def listed(self, axes: Iterable[Axis]) -> str:
        """Declared axes, as a reduction takes them."""
        names = [each.axis.name for each in self.domain.ordered(axes)]
        return names[0] if len(names) == 1 else f"[{', '.join(names)}]"
