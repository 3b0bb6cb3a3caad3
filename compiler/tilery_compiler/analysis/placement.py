"""Where ops stand, and how to compute a value at another place or for another trip of a loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.rewrite import inputs

_DEPTH = 64


class Placement:
    """A snapshot: it knows nothing of ops that are added later."""

    def __init__(self, function: Function) -> None:
        self._places: dict[Operation | Value, tuple[Block, int]] = {}
        self._owners: dict[Block, Operation] = {}
        self._record(function.body)

    def _record(self, block: Block) -> None:
        self._places.update(dict.fromkeys(block.params, (block, -1)))
        for index, op in enumerate(block.ops):
            self._places.update(dict.fromkeys((op, *op.results), (block, index)))
            for region in op.regions:
                self._owners[region] = op
                self._record(region)

    def enclosing(self, item: Operation | Value) -> Iterator[Operation]:
        """The ops around an op or a definition, innermost first."""
        owner = self._owners.get(self._places[item][0])
        while owner is not None:
            yield owner
            owner = self._owners.get(self._places[owner][0])

    def loops(self, item: Operation | Value) -> list[Operation]:
        return [op for op in self.enclosing(item) if op.kind in ops.LOOPS]

    def is_visible(self, value: Value, at: Operation) -> bool:
        if value not in self._places:
            return True
        block, index = self._places[value]
        around = (self._places[op] for op in (at, *self.enclosing(at)))
        return any(block is other and index < later for other, later in around)


class Recomputer:
    """Builds values just before `at`, from what is visible there and with some values `changed`.

    A change to None says that the value cannot be known.
    """

    def __init__(
        self, b: Builder, placement: Placement, at: Operation, changed: Mapping[Value, Value | None]
    ) -> None:
        self._b, self._placement, self._at = b, placement, at
        self._known = dict(changed)

    def __call__(self, value: Value, depth: int = 0) -> Value | None:
        """None if that would take more than pure ops."""
        if value not in self._known:
            self._known[value] = self._build(value, depth) if depth < _DEPTH else None
        return self._known[value]

    def _build(self, value: Value, depth: int) -> Value | None:
        op = value.op
        old = inputs(op) if op else []
        new = [arg for arg in (self(arg, depth + 1) for arg in old) if arg is not None]
        if new == old and self._placement.is_visible(value, self._at):
            return value
        if op is None or op.regions or op.kind.effect is not Effect.PURE or len(new) < len(old):
            return None
        return self._b.emit(op.kind, *new, **op.attrs)
