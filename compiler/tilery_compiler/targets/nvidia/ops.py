"""The IR of the stage `cuda`: every side of a tile is a power of two, and every tile has a layout.

An op that makes tiles has the attribute `layout`. What a loop or a branch hands on keeps the layout
in which it came.
"""

from __future__ import annotations

from typing import Any

from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import (
    Attributes,
    Block,
    Dialect,
    Effect,
    Function,
    OpDef,
    Operation,
    Value,
)
from tilery_compiler.ir.rules import shape_attribute, types
from tilery_compiler.ir.types import BF16, F16, F32, I32, I64, DType, Type
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.layout import TileLayout
from tilery_compiler.targets.nvidia.ptx.tensor_maps import MapAttribute
from tilery_compiler.targets.nvidia.swizzle import VECTOR_BYTES

#: LLVM compares each address that it sees with those before it, which takes quadratic time. So
#: where a thread has more than this of one tile, they are made by instructions that it cannot read.
MOST_VISIBLE_POINTERS = 128
#: The orders of atomic ops that do so.
ACQUIRING, RELEASING = ("acquire", "acq_rel"), ("release", "acq_rel")

_TILE: Attributes = {"type": DType, "shape": tuple}
#: The axis along which addresses count up, and the lanes that one instruction may move.
_VECTORS: Attributes = {"axis": int, "width": int}
#: Also whether the program, and so the scope `cta`, is a whole cluster.
_ATOMIC: Attributes = {**_VECTORS, "is_clustered": bool}
#: The recipe of a tensor map, and the tile's axis that is its innermost.
_MAPPED: Attributes = {"map": MapAttribute, "axis": int}
#: The blocks of a cluster, if it concerns the same place in the shared memory of them all.
_MULTICAST: Attributes = {"blocks": int}

DIALECT = Dialect(
    "cuda",
    {
        # A tile's layout, and the address in shared memory of an op's result or of its scratch.
        None: {"layout": TileLayout, "shared": int},
        # Whether its loop may make it some trips early.
        ops.LOAD: {**_VECTORS, "ahead": bool},
        ops.STORE: _VECTORS,
        ops.ATOMIC: _ATOMIC,
        ops.ATOMIC_CAS: _ATOMIC,
        # products.py explains the first two, and `cuda.finish` the last.
        ops.DOT: {"unit": ("fma", "mma", "wgmma"), "paired": tuple, "in_flight": bool},
        # Whether the product that it sums becomes multiply-adds.
        ops.REDUCE: {"fuses": bool},
        # Whether each trip is another program.
        ops.FOR: {"persistent": bool},
        ops.BARRIER: {"cluster": bool},
        # Of its operands' axes, before padding.
        ops.PRINT: {"sizes": tuple},
    },
    renamed={
        "cuda.load_box": "cuda.tma_load",
        "cuda.store_box": "cuda.tma_store",
        "cuda.copy_box": "cuda.tma_copy",
        "cuda.ring": "cuda.stages",
        "cuda.signals": "cuda.mbarriers",
        "cuda.wait_signal": "cuda.mbarrier_wait",
    },
)


def _declared_tile(op: Operation) -> list[Type]:
    return [Type(op.attrs["type"], shape_attribute(op))]


def _action(name: str, doc: str, operands: str = "", **traits: Any) -> OpDef:
    return OpDef(f"cuda.{name}", doc, operands, lambda _: [], effect=Effect.ORDERED, **traits)


CONVERT = OpDef(
    "cuda.convert", "The same tile in another layout.",
    "x", lambda op: types(op.args), lambda _, args: args[0],
)  # fmt: skip
STRIDED = OpDef(
    "cuda.strided", "The pointers of an array of this `shape`, with a stride for each axis.",
    "base *strides", lambda op: [Type(op["base"].element, shape_attribute(op))],
    attributes={"shape": tuple},
)  # fmt: skip
MUL_WIDE = OpDef(
    "cuda.mul_wide", "The `i64` product of two `i32` scalars.", "x y", lambda _: [Type(I64)]
)  # fmt: skip
RANK = OpDef(
    "cuda.rank", "This block's place in its cluster. Without `shares`, only the first one works.",
    "", lambda _: [Type(I32)], attributes={"shares": bool},
)  # fmt: skip

# TMA moves a window of an array, given the coordinates of its corner from the innermost on.

TMA_LOAD = OpDef(
    "cuda.tma_load", "Reads a window.", "*corner", _declared_tile,
    attributes={**_TILE, **_MAPPED}, optional={"ahead": bool}, effect=Effect.READ,
)  # fmt: skip
TMA_STORE = _action(
    "tma_store", "Writes a tile from shared memory. In a loop, it `is_repeated`.", "tile *corner",
    attributes={**_MAPPED, "is_repeated": bool},
)  # fmt: skip

# A pipeline's stages are slots in shared memory, which asynchronous copies fill in turn.

STAGES = OpDef(
    "cuda.stages", "A buffer of `slots` tiles.", "", _declared_tile,
    attributes={**_TILE, "slots": int}, effect=Effect.ORDERED,
)  # fmt: skip
SLOT = OpDef(
    "cuda.slot", "One tile of a buffer where it lies, seen with any shape and layout.",
    "buffer slot", _declared_tile, attributes=_TILE, effect=Effect.READ,
)  # fmt: skip
COPY = _action(
    "copy", "Starts a `cp.async`, if the condition holds.", "pointers mask buffer slot condition",
    optional=_VECTORS,
)  # fmt: skip
COMMIT = _action("commit", "Makes a group of the copies since the last one.")
WAIT = _action(
    "wait", "Waits for this thread's groups, but the `pending` newest.", "*buffers",
    attributes={"pending": int},
)  # fmt: skip
MBARRIERS = OpDef(
    "cuda.mbarriers", "One for each slot. Each changes its phase after `count` arrivals.",
    "", _declared_tile, attributes={**_TILE, "slots": int, "count": int}, effect=Effect.ORDERED,
)  # fmt: skip
TMA_COPY = _action(
    "tma_copy", "Starts to copy a window, if the condition holds.",
    "mbarriers buffer slot condition *corner", attributes=_MAPPED, optional=_MULTICAST,
)  # fmt: skip
MBARRIER_WAIT = _action("mbarrier_wait", "Waits for the end of a phase.", "mbarriers slot phase")
DISCARD = _action("discard", "Makes mbarriers ordinary memory again.", "mbarriers")
FINISH = OpDef(
    "cuda.finish",
    "Waits for the dots that have `in_flight=true`, but the `pending` newest. Takes what they read "
    "in shared memory. With a `layout`, it first takes an accumulator, and gives it back. A loop "
    "does that for its own results as it ends.",
    "*tiles", lambda op: types(op.args[: "layout" in op.attrs]),
    attributes={"pending": int}, effect=Effect.ORDERED,
)  # fmt: skip
FENCE = _action(
    "fence", "Orders this thread's accesses to a `space` before asynchronous ones.",
    attributes={"space": ("global", "shared::cta")},
)  # fmt: skip

# With warp specialisation, a producer warp fills the slots and the program's own warps free them.

ROLES = OpDef(
    "cuda.roles",
    "After a barrier of the block or the `cluster`, one further warp runs the first region while "
    "the others run the second, whose barriers are theirs alone. It is a kernel's last op.",
    "", lambda _: [], attributes={"cluster": bool}, regions=2, effect=Effect.ORDERED,
)  # fmt: skip
ADVANCE = OpDef(
    "cuda.advance",
    "Gives the slots in turn, with a phase that changes after the last. Each thread counts alone.",
    "mbarriers", lambda _: [Type(I32), Type(I32)], effect=Effect.ORDERED,
)  # fmt: skip
ARRIVE = _action(
    "arrive", "Each warp arrives once, if the condition holds.", "mbarriers slot condition",
    optional=_MULTICAST,
)  # fmt: skip
PIN = _action("pin", "Has these tiles computed by here, though nothing needs them yet.", "*tiles")
GRID = OpDef(
    "cuda.grid", "The programs along an `axis`, where blocks are `persistent` and run several.",
    "", lambda _: [Type(I32)], attributes={"axis": int},
)  # fmt: skip


def is_asynchronous(op: Operation) -> bool:
    """Whether TMA or a warpgroup does it, reaching shared memory by their own way."""
    return op.kind in (TMA_COPY, TMA_STORE) or op.attrs.get("unit") == "wgmma"


def observes_other_writers(op: Operation) -> bool:
    """Whether it may learn that another kernel or device has written memory during the launch."""
    is_told = op.attrs.get("order") in ACQUIRING or bool(op.attrs.get("volatile"))
    return is_told or op.kind is ops.ORDERED_ASM


def atomic_bytes(op: Operation, chip: Chip) -> int:
    """How much one instruction of an atomic op can update."""
    if adds_floats(op, chip) and chip.has_vector_atomics:
        return VECTOR_BYTES
    return 4 if adds_floats(op, chip) else op.result.dtype.size


def adds_floats(op: Operation, chip: Chip) -> bool:
    """Whether an atomic op is a sum of floats for which the chip has an instruction."""
    dtypes = (F32, F16, BF16) if chip.has_vector_atomics else (F32, F16)
    return op.attrs.get("update") == "add" and op.result.dtype in dtypes


def owner(tile: Value) -> Operation:
    """The op to which a tile's shared memory is allotted."""
    assert tile.op is not None
    return owner(tile.op.args[0]) if tile.op.kind is SLOT else tile.op


class Layouts(dict[Value, TileLayout]):
    """Of every value in a function. Each thread has a copy of a scalar."""

    def __init__(self, function: Function, warps: int) -> None:
        self._read(function.body)
        #: Saved IR has its own number.
        self.warps = next((each.warps for each in self.values() if not each.is_shared), warps)

    def __missing__(self, scalar: Value) -> TileLayout:
        assert not scalar.shape
        return TileLayout.over_threads((), (), self.warps)

    def _read(self, block: Block) -> None:
        for op in block.ops:
            if op.kind in ops.LOOPS:
                for first, param, _, result in ops.carried(op):
                    if first.shape:
                        self[param] = self[result] = self[first]
            for region in op.regions:
                self._read(region)
            for place, result in enumerate(op.results):
                if result.shape and op.kind is ops.IF:
                    self[result] = self[op.regions[0].results[place]]
                elif result.shape and op.kind not in ops.LOOPS:
                    self[result] = _declared(op, result)


def _declared(op: Operation, result: Value) -> TileLayout:
    layout = op.attrs.get("layout")
    if not isinstance(layout, TileLayout) or layout.shape != result.shape:
        raise CompileError("ir-invalid", f"`{op.kind}` lacks a valid `layout`", op.span)
    return layout
