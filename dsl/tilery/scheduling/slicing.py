"""What a use of a run-time loop needs of it: which variables, and which axes whole."""

from __future__ import annotations

from collections.abc import Iterable

from tilery.declared.graph import (
    Axis,
    Final,
    Loop,
    Node,
    Range,
    Store,
    Variable,
    axes_of,
    replace_part,
    walk,
)


def within(store: Store, loop: Loop) -> tuple[object, ...]:
    """The parts of a store that each trip of one of its loops computes."""
    inner = store.loops[store.loops.index(loop) + 1 :]
    return store.indices, store.value, store.guard, store.ranges, inner


def sliced_final(node: Node) -> Node:
    if not isinstance(node, Final):
        return node
    variable = node.loop.variables[node.item]
    loop = _sliced(node.loop, [variable], ())
    return Final(loop, loop.variables.index(variable))


def with_sliced_loops(store: Store) -> Store:
    for place, loop in reversed([*enumerate(store.loops)]):
        own = _sliced(loop, within(store, loop), (each.axis for each in store.ranges))
        store = store._replace(loops=(*store.loops[:place], own, *store.loops[place + 1 :]))
    return store


def _sliced(loop: Loop, roots: Iterable[object], axes: Iterable[Axis]) -> Loop:
    """Without the variables that bring in further axes. Others stay, so that uses can share it."""

    def axes_in(items: Iterable[int]) -> set[Axis]:
        return set(axes_of(loop.variables[item] for item in items))

    needed = _needed(loop, roots)
    allowed = axes_in(needed).union(axes, loop.axes - {x.axis for x in loop.ranges}, [loop.index])
    closures = (_needed(loop, [variable]) for variable in loop.variables)
    items = sorted(needed.union(*(each for each in closures if axes_in(each) <= allowed)))
    variables, firsts, nexts = (
        tuple(each[item] for item in items) for each in (loop.variables, loop.firsts, loop.nexts)
    )
    used, ranges = axes_in(items), list[Range]()
    for each in reversed(loop.ranges):
        if each.axis in used:
            ranges.insert(0, each)
            used |= axes_of(each)
    sliced: Loop = replace_part(
        loop, variables=variables, firsts=firsts, nexts=nexts, ranges=(*ranges,)
    )
    return sliced


def _needed(loop: Loop, roots: Iterable[object]) -> set[int]:
    """The variables that `roots` use, those that these use, and so on."""
    places = {variable.key: item for item, variable in enumerate(loop.variables)}

    def used_by(parts: Iterable[object]) -> set[int]:
        found = (node.key for node in walk(parts) if isinstance(node, Variable))
        return {places[each] for each in found if each in places}

    items = used_by(roots) | ({0} if not loop.bounds else set())
    while more := used_by(loop.nexts[item] for item in items) - items:
        items |= more
    return items


def coupled_axes(loop: Loop, roots: Iterable[object] = ()) -> set[Axis]:
    """Those along which a trip uses a variable's other elements. One tile must hold them all."""
    own = {variable.key: variable for variable in loop.variables}
    coupled = set[Axis]()
    for node in walk([loop.nexts, *roots]):
        if isinstance(node, Variable) and (declared := own.get(node.key)):
            pairs = zip(declared.along, node.along, strict=True)
            coupled |= {axis for axis, index in pairs if axis is not index}
        elif isinstance(node, Final):
            # An inner loop that is coupled along an axis uses all of it, as a reduction does.
            coupled |= coupled_axes(node.loop)
        elif node.binds:
            inside = (x for x in walk(node.children) if isinstance(x, Variable))
            coupled |= {a for x in inside if x.key in own for a in x.axes & {*node.binds}}
    return coupled.intersection(each.axis for each in loop.ranges)
