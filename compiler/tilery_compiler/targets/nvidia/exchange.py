"""What each op needs of shared memory: a tile, or scratch to pass lanes between threads."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation
from tilery_compiler.ir.types import I64, Element
from tilery_compiler.targets.nvidia import swizzle
from tilery_compiler.targets.nvidia.layout import TileLayout, axis_bits, leading, union
from tilery_compiler.targets.nvidia.ops import CONVERT, SLOT, Layouts

#: TMA and warpgroups swizzle whole addresses, in a pattern of this length.
ALIGNMENT = 1024
#: A larger tile goes through in rounds, as far as its layouts allow.
_ROUND_BYTES = 16 << 10


@dataclass(frozen=True)
class Exchange:
    """The owners in `source` write tiles of `elements`. After a barrier, `target` reads them."""

    elements: tuple[Element, ...]
    source: TileLayout
    target: TileLayout

    @cached_property
    def rounds(self) -> tuple[int, ...]:
        """The register bits that count the rounds."""
        common = [bit for bit in self.source.register if bit in self.target.register]
        size = sum(element.size for element in self.elements)
        lanes = len(self.source.places) << sum(map(bool, self.source.threads))
        count = (lanes * size // (2 * _ROUND_BYTES)).bit_length()
        return tuple(common[::-1][:count])

    @cached_property
    def buffers(self) -> list[TileLayout]:
        ignored = union(self.rounds)
        sizes = (element.size for element in self.elements)
        return [swizzle.for_exchange(self.source, self.target, size, ignored) for size in sizes]

    @cached_property
    def starts(self) -> list[int]:
        """The offset of each buffer in bytes, and then their end."""
        sizes = (
            max(swizzle.VECTOR_BYTES, element.size << len(buffer.offset))
            for element, buffer in zip(self.elements, self.buffers, strict=True)
        )
        return list(itertools.accumulate(sizes, initial=0))


def exchange_of(op: Operation, layouts: Layouts) -> Exchange | None:
    if op.kind is ops.PRINT:
        # One thread reserves the line, and tells the others where it is.
        scalar = TileLayout.over_threads((), (), layouts.warps)
        return Exchange((I64,), scalar, scalar)
    elements = tuple(result.element for result in op.results)
    if op.kind in (ops.REDUCE, ops.SCAN):
        return _across_warps(op, elements, layouts[op.args[0]])
    if op.kind is CONVERT:
        source, target = layouts[op.args[0]], layouts[op.result]
        return None if source.is_shared or target.is_shared else Exchange(elements, source, target)
    if is_done_by_owners(op) and (layout := layouts[op.result]).has_copies:
        return Exchange(elements, layout, layout)
    return None


def is_done_by_owners(op: Operation) -> bool:
    """Whether copies of a result could differ if each thread made its own."""
    return op.kind in (ops.ATOMIC, ops.ATOMIC_CAS) or bool(op.attrs.get("volatile") and op.results)


def _across_warps(
    op: Operation, elements: tuple[Element, ...], layout: TileLayout
) -> Exchange | None:
    """Each warp has a total for each line. Afterwards it has those of the other warps too."""
    along = axis_bits(layout.shape, op.attrs["axis"])
    among_warps = [basis for basis in layout.warp if basis in along]
    if not among_warps:
        return None
    combined = along if op.kind is ops.REDUCE else along[: leading(along, layout.register)]
    register = [basis for basis in layout.register if basis not in combined]
    lanes = [0 if basis in along else basis for basis in layout.lane]
    source = replace(layout, register=tuple(register), lane=tuple(lanes))
    # Four totals take one read. More are better spread over the lanes, to be shuffled.
    for bit, basis in enumerate(lanes):
        if op.kind is ops.REDUCE and not basis and len(among_warps) > 2:
            lanes[bit] = among_warps.pop()
    warp = tuple(0 if basis in along else basis for basis in layout.warp)
    target = TileLayout(layout.shape, (*among_warps, *register), tuple(lanes), warp)
    return Exchange(elements, source, target)


def shared_size(op: Operation, layouts: Layouts) -> int:
    """The bytes of an op's result or scratch."""
    if (
        len(op.results) == 1
        and op.kind not in (ops.IF, *ops.LOOPS)
        and layouts[op.result].is_shared
    ):
        slots: int = 0 if op.kind is SLOT else op.attrs.get("slots", 1)
        return slots * op.result.type.count * op.result.element.size
    plan = exchange_of(op, layouts)
    return plan.starts[-1] if plan else 0


def extent(op: Operation, layouts: Layouts) -> range:
    """The addresses that the pass `allocate` has given to an op."""
    if "shared" not in op.attrs:
        return range(0)
    return range(op.attrs["shared"], op.attrs["shared"] + shared_size(op, layouts))


def shared_bytes(function: Function, layouts: Layouts) -> int:
    return max((extent(op, layouts).stop for op in function.body.walk()), default=0)
