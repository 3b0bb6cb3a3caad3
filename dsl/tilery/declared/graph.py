"""A declared kernel's meaning: pure values over named axes, and the stores of each array.

    c[m, n] = sum(a[m, k] * b[k, n], k)

is a `Store` over the ranges of m and n, whose value is a `Reduce` over the range of k. An `Axis` is
only a variable: each reduction, scan, loop or store that binds it says over what range. So one
axis may be bound in one part of a value and free in another.

Nodes that are made alike are one object. Nothing promotes: operands already have the right types.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import BOOL, I64, DType

Axes: TypeAlias = "frozenset[Axis]"
Part = TypeVar("Part")

#: The function that gives the index of a read with each `border`, and that border.
BORDERS = {"clamped": "clamp", "wrapped": "wrap", "mirrored": "mirror"}
_SHALLOW = 24
_NODES: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *parts: Any) -> Any:
        node = super().__call__(*parts)
        return _NODES.setdefault((cls, *map(_identity, node.parts)), node)


def _identity(part: object) -> Hashable:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(part, tuple):
        return tuple(map(_identity, part))
    return repr(part) if isinstance(part, int | float) else part


@dataclass(eq=False, repr=False)
class Node(metaclass=_Interned):
    """Never changed, but for the span. Its fields are given by position."""

    def __post_init__(self) -> None:
        self.parts = tuple(getattr(self, each.name) for each in fields(self))
        self.children = tuple(nodes_in(self.parts))
        #: The free axes: those that it varies along.
        self.axes: Axes = self._free_axes()
        #: Whether an array's element goes into it.
        self.is_loaded: bool = isinstance(self, Read) or any(x.is_loaded for x in self.children)
        #: The longest path from it to a leaf.
        self.depth: int = 1 + max((x.depth for x in self.children), default=0)
        #: Where a loaded value was first written. Others are shared between kernels.
        self.span: Span | None = None

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def binds(self) -> tuple[Axis, ...]:
        return ()

    def _free_axes(self) -> Axes:
        return axes_of(self.children).difference(self.binds)

    def at(self, span: Span | None) -> Self:
        if self.is_loaded:
            self.span = self.span or span
        return self

    def mapped(self, function: Callable[[Node], Node]) -> Node:
        """With `function` of each child in its place. If it recurses, it must remember results."""
        each = map_deep if self.binds else map_nodes
        return type(self)(*each(function, self.parts)).at(self.span)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.parts}"


@dataclass(eq=False, repr=False)
class Typed(Node):
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type


@dataclass(eq=False, repr=False)
class Const(Typed):
    #: Its type holds it exactly.
    value: Number


@dataclass(eq=False, repr=False)
class Scalar(Typed):
    """A run-time size or a scalar parameter."""

    name: str


@dataclass(eq=False, repr=False)
class Axis(Node):
    name: str
    #: Tells apart axes of one name.
    version: int = 0

    @property
    def dtype(self) -> DType:
        return I64

    def _free_axes(self) -> Axes:
        return frozenset([self])


@dataclass(eq=False, repr=False)
class Apply(Typed):
    """An elementwise function. It is a built-in, by its name in a `.tile` file, or one of these:

    + - * / ** << >> & | ^ < <= == !=   the operators, on operands of one type
    // %                                as in Python, but x // 0 is 0 and x % 0 is x for integers
    neg ~                               `~` is also the negation of a bool
    cast bitcast                        to the node's type
    clamped wrapped mirrored            an index and a size give the index that a `border` reads
    normalized                          a softmax's power times the reciprocal of their sum
    """

    function: str
    #: Nodes, and for a built-in also the compile-time values that it is given, all by position.
    arguments: tuple[Any, ...]
    #: Which result, of a built-in that gives a tuple.
    item: int | None = None


class Range(NamedTuple):
    """Among several, each may use the axes before it. Its bounds are i64, and may be crossed."""

    axis: Axis
    start: Node
    stop: Node


@dataclass(eq=False, repr=False)
class Variable(Typed):
    """What a loop carries, or a parameter of a `Combiner`."""

    name: str
    version: int
    #: What it varies along. A loop's variables also have its index here.
    along: tuple[Axis, ...] = ()

    @property
    def key(self) -> tuple[str, int]:
        """The same at whatever indices it is read."""
        return self.name, self.version


class Combiner(NamedTuple):
    """A user's helper: it takes an earlier value of each operand, then a later one of each."""

    parameters: tuple[Variable, ...]
    results: tuple[Node, ...]


#: The last two take one range, and give an i64. `max`, `min` and both of those skip NaN.
Kind: TypeAlias = Literal["sum", "prod", "max", "min", "any", "all", "argmax", "argmin"]


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """Combines the operands where `guard` holds. Only a `Combiner` has several, and gives `item`.

    With no index it gives the kind's `identity`, and a `Combiner` gives 0. The first index wins
    among equal extremes, and if all are NaN.
    """

    kind: Kind | Combiner
    operands: tuple[Node, ...]
    ranges: tuple[Range, ...]
    guard: Node
    item: int = 0

    @property
    def dtype(self) -> DType:
        return I64 if self.kind in ("argmax", "argmin") else self.operands[self.item].dtype

    @property
    def binds(self) -> tuple[Axis, ...]:
        return tuple(each.axis for each in self.ranges)


@dataclass(eq=False, repr=False)
class Scan(Node):
    """The reduction, in order, from the range's start up to and with `index`, or from its end down.

    `index` stands outside the binding, and is at first the axis itself. Where it is outside the
    range, nothing may depend on the result.
    """

    kind: Kind | Combiner
    operands: tuple[Node, ...]
    range: Range
    guard: Node
    index: Node
    is_reversed: bool = False
    item: int = 0

    @property
    def dtype(self) -> DType:
        return self.operands[self.item].dtype

    @property
    def binds(self) -> tuple[Axis, ...]:
        return (self.range.axis,)

    def _free_axes(self) -> Axes:
        return super()._free_axes() | self.index.axes


@dataclass(eq=False, repr=False)
class Loop(Node):
    """A run-time loop, which is no value itself. Each trip gives the variables their `nexts`.

    A `for` has `bounds`: a start, a stop and a step, which vary along no axis but the indices of
    loops around it. A `while` has none. Its first variable says whether to make another trip, and
    each variable has that one's axes; `index` then counts trips, and only marks what is inside.
    """

    index: Axis
    bounds: tuple[Node, ...]
    variables: tuple[Variable, ...]
    firsts: tuple[Node, ...]
    nexts: tuple[Node, ...]
    #: Of the variables' axes, which the loop's surroundings need not bind.
    ranges: tuple[Range, ...]

    @property
    def binds(self) -> tuple[Axis, ...]:
        return (self.index,)


@dataclass(eq=False, repr=False)
class Final(Node):
    """A variable after its loop."""

    loop: Loop
    item: int

    @property
    def dtype(self) -> DType:
        return self.loop.variables[self.item].dtype

    def _free_axes(self) -> Axes:
        own = self.loop.variables[self.item].axes - {self.loop.index}
        return own | self.loop.axes.difference(each.axis for each in self.loop.ranges)


class Store(NamedTuple):
    """Happens for each tuple of `ranges` where `guard` holds, in each trip of `loops`.

    `value` has the array's type, unless it `adds`: then the terms and the element are summed in the
    value's type, which is at least as wide, and rounded once. Those outside the array are dropped.
    """

    indices: tuple[Node, ...]
    value: Node
    ranges: tuple[Range, ...]
    guard: Node
    adds: bool
    #: Outermost first. Stores of one array within one loop take turns, trip by trip.
    loops: tuple[Loop, ...]
    span: Span

    @staticmethod
    def plain(
        indices: tuple[Node, ...], value: Node, ranges: tuple[Range, ...], span: Span
    ) -> Store:
        """One with `=`, without a guard and outside loops."""
        return Store(indices, value, ranges, TRUE, False, (), span)


@dataclass(eq=False, repr=False)
class Array:
    """A parameter as it was before the call, or a local array: zeros, and then its `stores`."""

    name: str
    dtype: DType
    #: Each is free of axes and of reads.
    shape: tuple[Node, ...]
    role: Literal["in", "out", "inout", "local"]
    stores: tuple[Store, ...] = ()
    #: For a local array that each trip makes anew, the indices of the loops around it.
    axes: Axes = frozenset()

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class Read(Node):
    """Gives 0 outside the array. The indices are i64."""

    array: Array
    indices: tuple[Node, ...]

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    def _free_axes(self) -> Axes:
        return super()._free_axes() | self.array.axes


class Assertion(NamedTuple):
    #: Free of axes.
    holds: Node
    message: str
    span: Span


@dataclass(eq=False)
class Graph:
    """A kernel for one set of types, constants and absent arrays."""

    name: str
    span: Span
    #: The stores of each `out` and `inout` array, in order.
    outputs: Mapping[Array, tuple[Store, ...]]
    assertions: tuple[Assertion, ...] = ()
    #: The names of the declared axes, each with its place.
    axis_names: Mapping[str, Span] = field(default_factory=dict)


def nodes_in(parts: Iterable[object]) -> Iterator[Node]:
    """Through tuples, such as ranges and stores."""
    for part in parts:
        if isinstance(part, Node):
            yield part
        elif isinstance(part, tuple):
            yield from nodes_in(part)


def map_nodes(function: Callable[[Node], Node], part: Part) -> Part:
    result: Any = part
    if isinstance(part, Node):
        result = function(part)
    elif isinstance(part, tuple):
        items = [map_nodes(function, item) for item in part]
        result = type(part)(*items) if hasattr(part, "_fields") else tuple(items)
    return result  # type: ignore[no-any-return]


def axes_of(parts: Iterable[object]) -> Axes:
    return frozenset[Axis]().union(*(node.axes for node in nodes_in(parts)))


def walk(parts: Iterable[object]) -> Iterator[Node]:
    """Each node once, after its children. It does not enter the stores of local arrays."""
    seen = set[Node]()
    pending = [(node, False) for node in reversed(list(nodes_in(parts)))]
    while pending:
        node, is_done = pending.pop()
        if is_done:
            yield node
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((child, False) for child in reversed(node.children))]


def arrays_in(parts: Iterable[object]) -> list[Array]:
    """Those that are read, each after those that its stores read."""
    found: dict[Array, None] = {}

    def visit(parts: Iterable[object]) -> None:
        for array in (node.array for node in walk(parts) if isinstance(node, Read)):
            if array not in found:
                visit(array.stores)
                found[array] = None

    visit(parts)
    return list(found)


def footholds(parts: Iterable[object]) -> Iterator[Node]:
    """Some nodes outside all bindings, children first, with only short paths between them.

    A recursion that remembers its results stays shallow if it takes these first.
    """
    seen = set[Node]()
    pending = [(node, False) for node in nodes_in(parts) if node.depth >= _SHALLOW]
    while pending:
        node, is_done = pending.pop()
        if is_done:
            yield from (
                x for x in node.children if 0 < x.depth // _SHALLOW < node.depth // _SHALLOW
            )
        elif node not in seen and not (node.binds or isinstance(node, Final)):
            seen.add(node)
            pending += [(node, True), *((x, False) for x in node.children if x.depth >= _SHALLOW)]


def map_deep(function: Callable[[Node], Node], part: Part) -> Part:
    """As `map_nodes`, for a function that recurses and remembers its results."""
    for node in footholds([part]):
        function(node)
    return map_nodes(function, part)


def rewritten(part: Part, rule: Callable[[Node], Node]) -> Part:
    """With `rule` applied to each node, from the leaves up."""
    new: dict[Node, Node] = {}
    for node in walk([part]):
        is_same = all(new[child] is child for child in node.children)
        new[node] = rule(node if is_same else node.mapped(new.__getitem__)).at(node.span)
    return map_nodes(new.__getitem__, part)


def replaced(part: Part, values: Mapping[Node, Node]) -> Part:
    """With values in place of some nodes, wherever they stand."""
    new = dict(values)

    def visit(node: Node) -> Node:
        if node not in new:
            new[node] = node.mapped(visit) if node.children else node
        return new[node]

    return map_deep(visit, part)


def substituted(part: Part, values: Mapping[Axis, Node]) -> Part:
    """With values in place of free axes. Those of a loop's variables can only become other axes."""
    new: dict[Node, Node] = dict(values.items())

    def visit(node: Node) -> Node:
        if node.axes.isdisjoint(values):
            return node
        if node not in new:
            new[node] = _under_binding(node, values) if node.binds else node.mapped(visit)
        return new[node]

    return map_deep(visit, part)


def _under_binding(node: Node, values: Mapping[Axis, Node]) -> Node:
    """Its own axes are left alone, or renamed if they would capture those of the values."""
    inner = {axis: x for axis, x in values.items() if axis in node.axes and axis not in node.binds}
    incoming = axes_of(inner.values())
    taken = set(incoming | axes_of(node.children))
    for axis in (axis for axis in node.binds if axis in incoming):
        inner[axis] = renamed = fresh_axis(axis.name, taken)
        taken.add(renamed)
    result = type(node)(*substituted(node.parts, inner))
    if isinstance(node, Scan):
        result = replace_part(result, index=substituted(node.index, values))
    return result.at(node.span)


def replace_part(node: Node, **changes: object) -> Any:
    parts = (changes.get(each.name, getattr(node, each.name)) for each in fields(node))
    return type(node)(*parts).at(node.span)


def fresh_axis(name: str, taken: Iterable[Axis]) -> Axis:
    versions = {axis.version for axis in taken if axis.name == name}
    return Axis(name, next(version for version in count() if version not in versions))


def identity(kind: Kind, dtype: DType) -> Const:
    """What a reduction whose result has this type gives over no index."""
    if kind in ("max", "min"):
        low, high = (-float("inf"), float("inf")) if dtype.is_float else dtype.limits
        return const(low if kind == "max" else high, dtype)
    return const({"prod": 1, "all": 1, "argmax": -1, "argmin": -1}.get(kind, 0), dtype)


def const(value: Number, dtype: DType = I64) -> Const:
    """`value` must be one that the type holds."""
    return Const(dtype, (float if dtype.is_float else bool if dtype is BOOL else int)(value))


def apply(function: str, *operands: Node) -> Node:
    """An operator, `where`, or a function whose result has the type of its last operand."""
    return Apply(
        BOOL if function in ("<", "<=", "==", "!=") else operands[-1].dtype, function, operands
    )


def cast(value: Node, dtype: DType) -> Node:
    return value if value.dtype is dtype else Apply(dtype, "cast", (value,))


def all_of(conditions: Iterable[Node]) -> Node:
    result: Node = TRUE
    for condition in dict.fromkeys(each for each in conditions if each is not TRUE):
        result = condition if result is TRUE else apply("&", result, condition)
    return result


def conjuncts(condition: Node) -> list[Node]:
    """Each once, from left to right."""
    found, seen, pending = [], set[Node]([TRUE]), [condition]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if isinstance(node, Apply) and node.function == "&":
                pending += reversed(node.arguments)
            else:
                found.append(node)
    return found


def is_within(index: Node, start: Node, stop: Node) -> Node:
    return all_of([apply("<=", start, index), apply("<", index, stop)])


TRUE, FALSE, ZERO, ONE = const(True, BOOL), const(False, BOOL), const(0), const(1)
