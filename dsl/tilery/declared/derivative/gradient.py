"""The gradient of a whole graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilery.declared.derivative.algebra import plus, unwidened, wide
from tilery.declared.derivative.keeping import Keeper
from tilery.declared.derivative.rebinding import Rebinder
from tilery.declared.derivative.reductions import is_weighted_sum
from tilery.declared.derivative.settling import Recurrence, Settler
from tilery.declared.derivative.softmax import peak_of_softmax
from tilery.declared.derivative.space import Space
from tilery.declared.derivative.stores import seeds
from tilery.declared.derivative.sweep import Sweep, active_among, in_order
from tilery.declared.derivative.terms import Term
from tilery.declared.derivative.transposing import element, transposed
from tilery.declared.graph import TRUE, ZERO, Apply, Array, Graph, Node, Read, Store, cast, walk

#: A result of these functions alone is quicker to compute again than to read.
_CHEAP = frozenset(("+", "-", "*", "/", "neg", "cast", "where", "abs", "minimum", "maximum"))


@dataclass
class Gradient:
    space: Space
    #: Each after those that it reads.
    recurrences: list[Recurrence]
    #: By the name of an input that the outputs depend on.
    stores: dict[str, Sequence[Store]]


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


def gradient_of(
    graph: Graph, wanted: Collection[str], sizes: Iterable[Node], prefix: str
) -> Gradient:
    """It reads the adjoint of each output from an array whose name starts with `prefix`."""
    floats = {x: stores for x, stores in graph.outputs.items() if x.dtype.is_float}
    given = [x for x in arrays_in(floats.values()) if x.role != "local"]
    space = Space([*sizes, *(size for array in (*given, *floats) for size in array.shape)])
    settler = Settler(space, graph.span)
    floats = {
        x: stores
        for x, stores in floats.items()
        if any(y.name in wanted and y.role == "in" for y in arrays_in(stores))
    }
    outputs = {array: settler.stores(stores) for array, stores in floats.items()}
    inputs = [array for array in given if array.name in wanted]
    rebind = Rebinder(space)
    keeper = Keeper(space, _accesses(outputs.values()), graph.span)
    sweep = Sweep(rebind, keeper, dict(_saved(space, outputs)), graph.span)

    sources = _with_traces(inputs, settler.recurrences)
    terms = (
        pair
        for array, stores in outputs.items()
        for pair in seeds(space, stores, Array(prefix + array.name, array.dtype, array.shape, "in"))
    )
    adds, recurrences = sweep(terms, sources), list(settler.recurrences)
    for trace in reversed(settler.recurrences):
        sources = [array for array in sources if array not in trace.arrays]
        if any(array in adds for array in trace.arrays):
            backward, given_terms = _reversed(rebind, sweep, trace, adds)
            recurrences.append(backward)
            for array, more in sweep(given_terms, sources).items():
                adds.setdefault(array, []).extend(more)
    stores = {x.name: transposed(rebind, keeper, x, adds[x]) for x in inputs if x in adds}
    return Gradient(space, recurrences, dict(stores))


def _accesses(outputs: Iterable[Sequence[Store]]) -> Iterator[Sequence[Node]]:
    stores = [store for each in outputs for store in each]
    stores += [store for array in arrays_in(stores) for store in array.stores]
    yield from (store.indices for store in stores)
    yield from (node.indices for node in walk(stores) if isinstance(node, Read))


def _saved(space: Space, outputs: Mapping[Array, Sequence[Store]]) -> Iterator[tuple[Node, Node]]:
    """Costly values that an output holds, each with its read."""
    for array, stores in outputs.items():
        if len(stores) != 1 or stores[0].adds or stores[0].guard is not TRUE:
            continue
        indices, value, ranges = stores[0][:3]
        is_whole = all(map(space.spans, indices, array.shape)) and value.axes == {*indices}
        if not (is_whole and len(ranges) == len(indices) and _is_costly(value)):
            continue
        read, exact = (
            Read(Array(array.name, array.dtype, array.shape, "in"), indices),
            unwidened(value),
        )
        yield value, read
        # PyTorch, too, takes these two as they were rounded.
        if exact is not value and (is_weighted_sum(exact) or peak_of_softmax(exact)):
            yield exact, cast(read, exact.dtype)


def _is_costly(value: Node) -> bool:
    nodes = (x for x in walk([value]) if x.is_loaded and x.dtype.is_float)
    return any(x.binds or (isinstance(x, Apply) and x.function not in _CHEAP) for x in nodes)


def _with_traces(inputs: Sequence[Array], recurrences: Iterable[Recurrence]) -> list[Array]:
    """With the float traces of the loops that depend on them."""
    found = list(inputs)
    for trace in recurrences:
        values = [*trace.firsts, *trace.nexts]
        if not active_among(in_order(values), found).isdisjoint(values):
            found += (array for array in trace.arrays if array.dtype.is_float)
    return found


def _reversed(
    rebind: Rebinder, sweep: Sweep, trace: Recurrence, adds: dict[Array, list[Store]]
) -> tuple[Recurrence, list[tuple[Node, Term]]]:
    """The recurrence of a trace's adjoint, and what that gives the loop's values."""
    items = [n for n, array in enumerate(trace.arrays) if array.dtype.is_float]
    own, axes = [trace.arrays[n] for n in items], [trace.axes[n] for n in items]
    arrays = [Array(f"grad_{x.name}", wide(x.dtype), x.shape, "local") for x in own]
    backward = replace(trace, arrays=arrays, axes=axes, is_reversed=True)

    def terms(values: Sequence[Node], row: Node) -> Iterator[tuple[Node, Term]]:
        for item, array, along in zip(items, arrays, axes, strict=True):
            yield values[item], Term(Read(array, (row, *along)), TRUE, row.axes.union(along))

    def rows(found: Mapping[Array, list[Store]], row: Node) -> Iterator[Node]:
        for array, along in zip(own, axes, strict=True):
            yield element(rebind, array, found.get(array, []), (row, *along))

    carried = sweep(terms(trace.nexts, trace.after), own)
    backward.firsts = list(rows(adds, trace.count))
    backward.nexts = list(map(plus, rows(adds, trace.trip), rows(carried, trace.trip)))
    return backward, [*terms(trace.nexts, trace.after), *terms(trace.firsts, ZERO)]
