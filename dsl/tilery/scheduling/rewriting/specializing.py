"""Fixes the small sizes and steps of a call, so that loops over them can be unrolled."""

from __future__ import annotations

from functools import partial

from tilery.declared.graph import (
    Apply,
    Array,
    Graph,
    Node,
    Read,
    Reduce,
    Scalar,
    arrays_in,
    const,
    rewritten,
    walk,
)
from tilery.scheduling.domain import Domain
from tilery.scheduling.nodes import minus
from tilery.scheduling.rewriting.folding import folded

#: Code is specialised on sizes and steps up to this, in calls with at least so many elements.
_SMALL_NUMBER, _WORTH_SPECIALISING = 7, 2048


def arrays_of(graph: Graph) -> list[Array]:
    """With those that local arrays are made from, which come before them."""
    read = arrays_in([*graph.outputs.values(), graph.assertions])
    return [*dict.fromkeys([*read, *graph.outputs])]


def specialized(graph: Graph, domain: Domain, largest: int) -> Graph:
    """With constants for the small numbers that make reductions, rows or steps short."""
    arrays = arrays_of(graph)
    parts = [*graph.outputs.values(), graph.assertions, *(array.stores for array in arrays)]
    shaping: list[object] = [array.shape[-1] for array in arrays if len(array.shape) > 1]
    for node in walk(parts):
        if isinstance(node, Reduce):
            shaping += (minus(stop, start) for _, start, stop in node.ranges)
        elif isinstance(node, Read):
            steps = (x for x in walk(node.indices) if isinstance(x, Apply) and x.axes)
            scaling = (x for x in steps if x.function in ("*", "//", "%"))
            shaping += (y for x in scaling for y in x.arguments if not y.axes)
    numbers: dict[Node, Node] = {}
    for scalar in walk(shaping if largest >= _WORTH_SPECIALISING else ()):
        if isinstance(scalar, Scalar) and (value := domain.facts.exactly(scalar, _SMALL_NUMBER)):
            numbers[scalar] = const(value, scalar.dtype)
    new: dict[Array, Array] = {}

    def rule(node: Node) -> Node:
        if isinstance(node, Read):
            return Read(new[node.array], node.indices)
        return numbers.get(node, node)

    for array in arrays:
        shape = rewritten(rewritten(array.shape, rule), partial(folded, domain))
        new[array] = Array(
            array.name, array.dtype, shape, array.role, rewritten(array.stores, rule), array.axes
        )
        domain.sizes.update(shape if array.role != "local" else ())
    outputs = {new[array]: rewritten(stores, rule) for array, stores in graph.outputs.items()}
    return Graph(
        graph.name, graph.span, outputs, rewritten(graph.assertions, rule), graph.axis_names
    )
