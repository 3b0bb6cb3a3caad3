"""A builder for the passes that come after `assign_layouts`, whose new tiles need layouts too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import trace_back
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Function, OpDef, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, use_counts
from tilery_compiler.ir.types import DType, integer_type
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia.layout import TileLayout


def rearrangements(tile: Value) -> tuple[Value, list[Operation]]:
    return trace_back(tile, ops.PERMUTE, ops.RESHAPE, gpu.CONVERT)


class LayoutBuilder(Builder):
    def __init__(self, function: Function, warps: int) -> None:
        super().__init__(*builder_position(function))
        self.layouts, self.uses = gpu.Layouts(function, warps), use_counts(function)

    def tile(self, kind: OpDef, args: Sequence[Value], layout: TileLayout, **attrs: Any) -> Value:
        made = self.emit(kind, *args, **attrs, layout=layout)
        self.layouts[made] = layout
        return made

    def shared(
        self, kind: OpDef, args: Sequence[Value], dtype: DType, layout: TileLayout, **attrs: Any
    ) -> Value:
        return self.tile(kind, args, layout, type=dtype, shape=layout.shape, **attrs)

    def from_slot(self, op: Operation) -> list[Value] | None:
        """Lets a conversion start from shared memory, or end there, if its lanes lie in a slot."""
        source, chain = rearrangements(op.result) if op.kind is gpu.CONVERT else (None, [])
        if source is None or not (slot := made_by(source, gpu.SLOT)) or len(chain) == 1:
            return None
        layout, target = self.layouts[source], self.layouts[op.result]
        for step in reversed(chain):
            layout = layout.after(step)
        if target.is_shared and target != layout:
            return None
        view = self.shared(gpu.SLOT, slot.args, source.dtype, layout)
        return [view if target.is_shared else self.tile(gpu.CONVERT, [view], target)]

    def distance(self, loop: Operation) -> Value:
        """From the start of a rising loop to its stop, or 0. It is unsigned, and cannot wrap."""
        start, stop = loop.args[:2]
        unsigned = integer_type(stop.dtype.bits, signed=False)
        distance = self.cast(self.apply(ops.SUB, stop, start), unsigned)
        return self.apply(ops.SELECT, self.apply(ops.LT, start, stop), distance, 0)

    def stop_before(self, loop: Operation, reach: int, distance: Value) -> Value:
        """The index from which on `reach` further would be past the loop's end."""
        (start, stop), has_more = loop.args[:2], self.apply(ops.LT, reach, distance)
        return self.apply(ops.SELECT, has_more, self.apply(ops.SUB, stop, reach), start)
