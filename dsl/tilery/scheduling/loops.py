"""Writes a kernel's own `for` and `while` loops, whose variables are tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tilery.declared.graph import (
    ZERO,
    Axis,
    Final,
    Loop,
    Node,
    Store,
    Variable,
    all_of,
    const,
    is_within,
    walk,
)
from tilery.scheduling.domain import minus, plus, times
from tilery.scheduling.monoids import masked
from tilery.scheduling.reductions import Reductions
from tilery.scheduling.values import Binding, Values
from tilery_compiler.ir.types import I64


def _identity(variable: Variable) -> tuple[str, int]:
    return variable.name, variable.version


def within(store: Store, loop: Loop) -> tuple[object, ...]:
    """The parts of a store that each trip of one of its loops computes."""
    inner = store.loops[store.loops.index(loop) + 1 :]
    return store.indices, store.value, store.guard, store.ranges, inner


def needed_items(loop: Loop, roots: Iterable[object]) -> list[int]:
    """The variables that `roots` use, those that these use, and so on."""
    places = {_identity(variable): item for item, variable in enumerate(loop.variables)}

    def used_by(parts: Iterable[object]) -> set[int]:
        found = (_identity(node) for node in walk(parts) if isinstance(node, Variable))
        return {places[each] for each in found if each in places}

    items = used_by(roots) | ({0} if not loop.bounds else set())
    while more := used_by(loop.nexts[item] for item in items) - items:
        items |= more
    return sorted(items)


def coupled_axes(loop: Loop, roots: Iterable[object] = ()) -> set[Axis]:
    """Those along which a trip uses a variable's other elements. One tile must hold them all."""
    own = {_identity(variable): variable for variable in loop.variables}
    coupled = set[Axis]()
    for node in walk([loop.nexts, *roots]):
        if isinstance(node, Variable) and (declared := own.get(_identity(node))):
            coupled |= {a for a, b in zip(declared.along, node.along, strict=True) if a is not b}
        elif node.binds:
            inside = (x for x in walk(node.children) if isinstance(x, Variable))
            coupled |= {a for x in inside if _identity(x) in own for a in x.axes & {*node.binds}}
        elif isinstance(node, Final):
            # An inner loop that is coupled along an axis uses all of it, as a reduction does.
            coupled |= coupled_axes(node.loop) & {each.axis for each in loop.ranges}
    return coupled.intersection(each.axis for each in loop.ranges)


class Loops:
    def __init__(self, code: Values, reductions: Reductions) -> None:
        self._code, self._reductions = code, reductions
        #: For each variable of the open loops: itself, its present value, and its axes' bindings.
        self._open: dict[tuple[str, int], tuple[Variable, Node, list[Binding]]] = {}
        #: The conditions of the `while` loops that are open.
        self.running: list[Node] = []

    def write(
        self, loop: Loop, roots: Sequence[object], inside: Callable[[], None] = lambda: None
    ) -> None:
        """`roots` are what is wanted of it. `inside` writes more into each trip."""
        code, items = self._code, self._items(loop, roots)
        variables = [loop.variables[item] for item in items]
        firsts, nexts = ([each[item] for item in items] for each in (loop.firsts, loop.nexts))
        self._reductions.prepare(firsts)
        if not loop.bounds:
            # Lanes that hold no element must not keep the loop going.
            axes = variables[0].axes - {loop.index}
            tests = [*code.conditions(code.domain.ordered(axes)), *self.running]
            firsts[0] = all_of([firsts[0], *(x for x in tests if {*code.dims(x)} <= axes)])
        carried = [
            code.carry(x.name.strip("$") or "carried", first, code.dims(x))
            for x, first in zip(variables, firsts, strict=True)
        ]
        name = code.names.fresh(loop.index.name.strip("$") or "trip")
        if loop.bounds:
            head = f"for {name} in range({', '.join(map(code.text, loop.bounds))})"
        else:
            head = (
                f"while {f'reduce_or({carried[0].name})' if carried[0].dims else carried[0].name}"
            )
        with code.nested(head) as block:
            block.known["axis", loop.index] = Binding(block, name)
            old = [code.now(each) for each in carried]
            for variable, value in zip(variables, old, strict=True):
                bindings = [*map(code.binding, variable.along)]
                self._open[_identity(variable)] = variable, value, bindings
            self.running += old[: not loop.bounds]
            inside()
            self._reductions.prepare(nexts)
            if not loop.bounds:
                nexts = [masked(x, old[0], before) for x, before in zip(nexts, old, strict=True)]
                self.running.pop()
            code.assign(carried, nexts)
        for item, each in zip(items, carried, strict=True):
            code.remember(Final(loop, item), code.now(each))

    def _items(self, loop: Loop, roots: Sequence[object]) -> list[int]:
        """With the other variables that the kernel wants and that fit in the same loop."""
        code, items = self._code, {*needed_items(loop, roots)}
        for item, variable in enumerate(loop.variables):
            more = needed_items(loop, [variable])
            axes = {a for each in more for a in loop.variables[each].axes} - {loop.index}
            if code.is_used(Final(loop, item)) and all(map(code.can_compute, axes)):
                items.update(more)
        return sorted(items)

    def read(self, node: Variable) -> None:
        """Its own lanes, or others of the tile that holds it."""
        code, (declared, value, bindings) = self._code, self._open[_identity(node)]
        places = zip(declared.along, node.along, bindings, strict=True)
        if all(axis is index and code.binding(axis) is at for axis, index, at in places):
            code.remember(node, value)
            return
        flat: Node = ZERO
        inside = []
        for axis in code.dims(declared):
            place = declared.along.index(axis)
            index, size = minus(node.along[place], bindings[place].first), code.tiling.sizes[axis]
            flat = plus(times(flat, size), index)
            inside.append(is_within(index, ZERO, const(size)))
        dims = code.dims(node)
        indices = code.filled(masked(flat, all_of(inside), const(-1)), dims)
        lanes = f"reshape({code.text(value)}, [-1])"
        if dims:
            text = f"reshape(gather({lanes}, reshape({indices}, [-1]), 0), {code.shape(dims)})"
        else:
            text = f"{lanes}[{code.text(code.opaque('place', indices, I64, ()))}]"
        code.remember(node, code.opaque("other", text, node.dtype, dims))
