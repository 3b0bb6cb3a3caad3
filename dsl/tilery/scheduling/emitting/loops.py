"""Writes a kernel's own `for` and `while` loops, whose variables are tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilery.declared.graph import ZERO, Final, Loop, Node, Variable, all_of, const, is_within
from tilery.scheduling.emitting.reductions import Reductions
from tilery.scheduling.emitting.values import BoundAxis, Values
from tilery.scheduling.nodes import masked, minus, plus, times
from tilery_compiler.ir.types import I64


class Loops:
    def __init__(self, code: Values, reductions: Reductions) -> None:
        self._code, self._reductions = code, reductions
        #: For each variable of the open loops: itself, its present value, and its axes' bindings.
        self._open: dict[tuple[str, int], tuple[Variable, Node, list[BoundAxis]]] = {}
        #: The conditions of the `while` loops that are open.
        self.running: list[Node] = []

    def write(self, loop: Loop, inside: Callable[[], None] = lambda: None) -> None:
        """`inside` writes more into each trip."""
        code, variables, firsts, nexts = self._code, loop.variables, [*loop.firsts], [*loop.nexts]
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
            again = carried[0]
            head = f"while reduce_or({again.name})" if again.dims else f"while {again.name}"
        with code.nested(head) as block:
            block.known["axis", loop.index] = BoundAxis(block, name)
            old = [code.now(each) for each in carried]
            for variable, value in zip(variables, old, strict=True):
                bindings = [*map(code.binding, variable.along)]
                self._open[variable.key] = variable, value, bindings
            self.running += old[: not loop.bounds]
            inside()
            self._reductions.prepare(nexts)
            if not loop.bounds:
                nexts = [masked(x, old[0], before) for x, before in zip(nexts, old, strict=True)]
                self.running.pop()
            code.assign(carried, nexts)
        for item, each in enumerate(carried):
            code.remember(Final(loop, item), code.now(each))

    def _gather_by_axes(
        self, node: Variable, declared: Variable, value: Node, bindings: Sequence[BoundAxis]
    ) -> bool:
        """If each index has only its own axis's lanes, whole rows move, and not single lanes."""
        code, dims = self._code, self._code.dims(declared)
        moves = [
            (dims.index(a), x, at)
            for a, x, at in zip(declared.along, node.along, bindings, strict=True)
            if a in dims
        ]
        if not dims or any(
            code.dims(x) != (dims[n],) or code.binding(dims[n]) is not at for n, x, at in moves
        ):
            return False
        text = code.text(value)
        for place, index, at in (x for x in moves if x[1] is not dims[x[0]]):
            lane = minus(index, at.first)
            text = f"gather({text}, {code.filled(lane, dims)}, {place})"
        code.remember(node, code.opaque("other", text, node.dtype, dims))
        return True

    def read(self, node: Variable) -> None:
        """Its own lanes, or others of the tile that holds it."""
        code, (declared, value, bindings) = self._code, self._open[node.key]
        places = zip(declared.along, node.along, bindings, strict=True)
        if all(axis is index and code.binding(axis) is at for axis, index, at in places):
            code.remember(node, value)
            return
        if self._gather_by_axes(node, declared, value, bindings):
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
