"""The gradient of a whole graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilery.declared.derivative import saving
from tilery.declared.derivative.algebra import plus, wide
from tilery.declared.derivative.keeping import ValueKeeper
from tilery.declared.derivative.rebinding import Rebinder
from tilery.declared.derivative.settling import Recurrence, Settler
from tilery.declared.derivative.space import Space
from tilery.declared.derivative.stores import seeds
from tilery.declared.derivative.sweep import Sweep, active_among, in_order
from tilery.declared.derivative.terms import AdjointTerm
from tilery.declared.derivative.transposing import element, transposed
from tilery.declared.graph import TRUE, ZERO, Array, Graph, Loop, Node, Read, Store, arrays_in, walk


@dataclass
class Gradient:
    space: Space
    #: Each after those that it reads.
    recurrences: list[Recurrence]
    #: By the name of an input that the outputs depend on.
    stores: dict[str, Sequence[Store]]
    #: Arrays of the forward pass's reductions, which an earlier kernel must write.
    residuals: dict[Array, Sequence[Store]]
    #: The forward pass's own stores, if it is the one that writes them.
    forward: Mapping[Array, Sequence[Store]] | None


def gradient_of(
    graph: Graph, wanted: Collection[str], sizes: Iterable[Node], prefix: str, *, saves: bool
) -> Gradient:
    """It reads the adjoint of each output from an array whose name starts with `prefix`.

    If it `saves`, another forward kernel may stand in for the graph, and leave it more to read.
    """
    floats = {x: stores for x, stores in graph.outputs.items() if x.dtype.is_float}
    given = [x for x in arrays_in(floats.values()) if x.role != "local"]
    of_inputs, of_outputs = (
        {size for x in arrays for size in x.shape} for arrays in (given, floats)
    )
    space = Space([*sizes, *of_inputs, *of_outputs], of_outputs - of_inputs)
    settler = Settler(space, graph.span)
    floats = {
        x: stores
        for x, stores in floats.items()
        if any(y.name in wanted and y.role == "in" for y in arrays_in(stores))
    }
    outputs = {array: settler.stores(stores) for array, stores in floats.items()}
    inputs = [array for array in given if array.name in wanted]
    rebind = Rebinder(space)
    keeper = ValueKeeper(space, _accesses(outputs.values()), graph.span)
    saves = saves and _can_be_written(graph)
    saved, residuals = dict[Node, Node](), dict[Array, Sequence[Store]]()
    if not settler.recurrences:
        for node, read in saving.residuals(space, keeper, outputs, only_nested=not saves):
            array = replace(read.array, stores=())
            saved[node], residuals[array] = Read(array, read.indices), read.array.stores
    sweep = Sweep(rebind, keeper, saved | dict(saving.in_outputs(space, outputs)), graph.span)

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
    forward = {x: settler.stores(own) for x, own in graph.outputs.items()} if saves else None
    return Gradient(space, recurrences, dict(stores), residuals, forward)


def _can_be_written(graph: Graph) -> bool:
    """Whether its text would do all that it does, as quickly."""
    stores = [store for own in graph.outputs.values() for store in own]
    nodes = walk([*stores, *(array.stores for array in arrays_in(stores))])
    is_plain = (not isinstance(x, Loop) and isinstance(getattr(x, "kind", ""), str) for x in nodes)
    return not graph.assertions and all(is_plain)


def _accesses(outputs: Iterable[Sequence[Store]]) -> Iterator[Sequence[Node]]:
    stores = [store for each in outputs for store in each]
    stores += [store for array in arrays_in(stores) for store in array.stores]
    yield from (store.indices for store in stores)
    yield from (node.indices for node in walk(stores) if isinstance(node, Read))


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
) -> tuple[Recurrence, list[tuple[Node, AdjointTerm]]]:
    """The recurrence of a trace's adjoint, and what that gives the loop's values."""
    items = [n for n, array in enumerate(trace.arrays) if array.dtype.is_float]
    own, axes = [trace.arrays[n] for n in items], [trace.axes[n] for n in items]
    arrays = [Array(f"grad_{x.name}", wide(x.dtype), x.shape, "local") for x in own]
    backward = replace(trace, arrays=arrays, axes=axes, is_reversed=True)

    def terms(values: Sequence[Node], row: Node) -> Iterator[tuple[Node, AdjointTerm]]:
        for item, array, along in zip(items, arrays, axes, strict=True):
            yield values[item], AdjointTerm(Read(array, (row, *along)), TRUE, row.axes.union(along))

    def rows(found: Mapping[Array, list[Store]], row: Node) -> Iterator[Node]:
        for array, along in zip(own, axes, strict=True):
            yield element(rebind, array, found.get(array, []), (row, *along))

    carried = sweep(terms(trace.nexts, trace.after), own)
    backward.firsts = list(rows(adds, trace.count))
    backward.nexts = list(map(plus, rows(adds, trace.trip), rows(carried, trace.trip)))
    return backward, [*terms(trace.nexts, trace.after), *terms(trace.firsts, ZERO)]
