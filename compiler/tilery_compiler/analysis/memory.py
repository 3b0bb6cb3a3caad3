"""Which arguments a pointer comes from, and so which accesses may meet."""

from __future__ import annotations

from collections.abc import Iterator

from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Effect, Function, Operation, Promise, Value
from tilery_compiler.ir.types import Pointer


class MemoryAnalysis:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._pointers = frozenset(filter(_is_pointer, function.params))
        self._shared = frozenset(
            param
            for param in self._pointers
            if not function.promises.get(param, Promise()).distinct
        )
        self._inputs: dict[Value, list[Value]] = {}
        for op in function.body.walk():
            for value, inputs in _flows(op):
                if _is_pointer(value):
                    self._inputs[value] = list(filter(_is_pointer, inputs))
        self._origins: dict[Value, frozenset[Value | None]] = {}

    def origins(self, pointer: Value) -> frozenset[Value | None]:
        """The parameters from which `pointer` may derive. None stands for an integer."""
        if pointer not in self._origins:
            earlier = reachable([pointer], lambda value: self._inputs.get(value, ()))
            roots = (value for value in earlier if not self._inputs.get(value))
            self._origins[pointer] = frozenset(x if x in self._pointers else None for x in roots)
        return self._origins[pointer]

    def may_alias(self, first: Value, second: Value) -> bool:
        """Whether a write through one pointer may change what the other reads."""
        one, other = self.origins(first), self.origins(second)
        if None in one or None in other or one & other:
            return True
        return bool(one & self._shared and other & self._shared)

    def disturbs(self, op: Operation, pointer: Value) -> bool:
        """Whether an access through `pointer` must stay on its side of `op` itself."""
        if op.kind.effect is Effect.WRITE:
            return self.may_alias(op.args[0], pointer)
        return op.kind.effect is Effect.ORDERED

    def written(self) -> frozenset[Value]:
        """The parameters through which the kernel may write.

        A pointer made from an integer, or an address in assembly, counts for the parameters that
        were turned into integers.
        """
        everything = list(self._function.body.walk())
        found = {o for op in everything if op.kind in ops.WRITERS for o in self.origins(op.args[0])}
        if None in found or any(map(ops.writes_by_assembly, everything)):
            for op in everything:
                if (
                    op.kind is ops.BITCAST
                    and _is_pointer(op.args[0])
                    and not _is_pointer(op.result)
                ):
                    found |= self.origins(op.args[0])
        return self._pointers & found


def _is_pointer(value: Value) -> bool:
    return isinstance(value.element, Pointer)


def _flows(op: Operation) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that `op` defines, with the values that it is made from."""
    if op.kind in ops.CONTROL_FLOW:
        for sources, defined in ops.joins(op):
            yield from ((value, list(sources)) for value in defined)
    else:
        inner = [result for region in op.regions for result in region.results]
        for value in (*op.results, *(param for region in op.regions for param in region.params)):
            yield value, [*op.args, *inner]
