"""Follows the lanes of a tile to the stores in which they end: no others are needed."""

from __future__ import annotations

from collections import defaultdict

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Value
from tilery_compiler.targets.cpu.ops import INTERVAL, PREFETCHING, STREAMED

#: The operand whose lanes each of these ops leaves in their places.
_PASSED_ON = {ops.DOT: 2, PREFETCHING: 0, STREAMED: 0}


class Flows:
    """Where each lane of a tile goes, for the uses that leave it in its place."""

    def __init__(self, function: Function) -> None:
        self._onward: defaultdict[Value, list[Value]] = defaultdict(list)
        self._stores: defaultdict[Value, list[Operation]] = defaultdict(list)
        self._carriers: dict[Value, Operation] = {}
        self._escaping: set[Value] = set()
        self._reshapes: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in function.body.walk():
            self._record(op)

    def _record(self, op: Operation) -> None:
        if op.kind in ops.CONTROL_FLOW:
            for sources, defined in ops.joins(op):
                for source in sources:
                    self._onward[source] += defined
            self._carriers.update(dict.fromkeys(op.regions[0].params, op))
        elif op.kind is ops.STORE:
            self._stores[op["values"]].append(op)
            self._escaping.update(op.args[:2])
        elif op.kind is ops.RESHAPE:
            self._reshapes[op.args[0]].append(op.result)
        else:
            for region in op.regions:
                self._escaping.update(region.results)
            for place, arg in enumerate(op.args):
                if op.kind.elementwise or _PASSED_ON.get(op.kind) == place:
                    self._onward[arg].append(op.result)
                else:
                    self._escaping.add(arg)

    def destinations(
        self, tile: Value, *, reshaped: bool = False
    ) -> tuple[list[Operation], list[Operation]]:
        """The stores that its lanes end in, and the loops that carry them. Empty if unknown.

        If they may be `reshaped` on the way, they keep only their order.
        """
        reached = [tile]
        for value in reached:
            if self._reshapes[value] and not reshaped:
                return [], []
            onward = dict.fromkeys([*self._onward[value], *self._reshapes[value]])
            reached += (new for new in onward if new not in reached)
        if not self._escaping.isdisjoint(reached):
            return [], []
        stores = [store for value in reached for store in self._stores[value]]
        return stores, [self._carriers[value] for value in reached if value in self._carriers]

    def limit(self, tile: Value) -> Operation | None:
        """The `cpu.interval`, if there is one, outside which no lane is used."""
        stores, loops = self.destinations(tile)
        masks = {store["mask"] for store in stores}
        return made_by(masks.pop(), INTERVAL) if len(masks) == 1 and not loops else None
