"""The ops that only the CPU back end has. They add what its passes have found to ordinary ones.

A row is a line along the vector axis. The interpreter checks what these ops claim, so a wrong
analysis cannot pass a test unseen.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Dialect, Function, OpDef, Operation, Value
from tilery_compiler.ir.rules import require, types
from tilery_compiler.ir.types import BF16, BOOL, F32, I32, I64, Array, Type, long_axes
from tilery_compiler.targets.cpu.dot_instructions import LEAST_DEPTH, NARROW_INTEGERS
from tilery_compiler.targets.cpu.layout import row_shape


def _contiguous(op: Operation) -> list[Type]:
    pointers, guard, starts, *pitch = types(op.args)
    require(pitch in ([], [Type(I64)]), "needs a count of elements")
    rows = row_shape(pointers.shape)
    require(
        [guard, starts] == [Type(BOOL, rows), Type(pointers.element, rows)], "needs a row's start"
    )
    return [pointers]


def _interval(op: Operation) -> list[Type]:
    mask, guard, low, high, within = types(op.args)
    rows = row_shape(mask.shape)
    require([guard, low, high] == [Type(t, rows) for t in (BOOL, I64, I64)], "needs a row's bounds")
    require(mask == within == Type(BOOL, mask.shape), "needs masks")
    return [mask]


def _places(tile: Array) -> Array:
    return np.indices(tile.shape, sparse=True)[long_axes(tile.shape)[-1]]


def _check_contiguous(op: Operation, args: Sequence[Array]) -> Array:
    pointers, guard, starts, *pitch = args
    steps = _places(pointers) * (pitch[0] if pitch else op.attrs.get("step", 1))
    claimed = starts + (steps * op.result.pointee.size).astype(np.uint64)
    assert np.all((pointers == claimed) | ~guard), f"{op.span}: the rows are not contiguous"
    return pointers


def _check_interval(op: Operation, args: Sequence[Array]) -> Array:
    mask, guard, low, high, within = args
    claimed = (low <= _places(mask)) & (_places(mask) < high) & within
    assert np.all((mask == claimed) | ~guard), f"{op.span}: the mask is not that interval"
    return mask


#: By the size of an element: up to this stride, it is quicker to load those between the lanes too
#: than to gather.
WIDEST_STEPS = {1: 12, 2: 8, 4: 6, 8: 4}
#: A last axis of up to this length is unrolled.
LONGEST_UNROLLED = 4

CONTIGUOUS = OpDef(
    "cpu.contiguous",
    "Where `guard` holds, a row of pointers counts up from its start. If it `may_jump`, as at a "
    "`%` or a clamp, the loops do not count on that. It `is_guess` if the stride is not known.",
    "pointers guard starts", _contiguous, _check_contiguous,
    optional={"may_jump": bool, "is_guess": bool}, cost=0,
)  # fmt: skip
STRIDED = OpDef(
    "cpu.strided", "As `cpu.contiguous`, but a row goes up or down by a small `step` of elements.",
    "pointers guard starts", _contiguous, _check_contiguous,
    attributes={"step": int}, optional={"may_jump": bool, "is_guess": bool}, cost=2,
)  # fmt: skip
PITCHED = OpDef(
    "cpu.pitched", "As `cpu.contiguous`, but the lanes lie any `pitch` apart, as in a column.",
    "pointers guard starts pitch", _contiguous, _check_contiguous, cost=0,
)  # fmt: skip
INTERVAL = OpDef(
    "cpu.interval",
    "Where `guard` holds, a row of the mask is `within` from `low` up to `high`, else false.",
    "mask guard low high within", _interval, _check_interval, cost=0,
)  # fmt: skip
#: Each is its first operand, unchanged, with a claim about its rows.
HINTS = (CONTIGUOUS, STRIDED, PITCHED, INTERVAL)


def _interior(op: Operation) -> list[Type]:
    tile, plain, inside = types(op.args)
    require(tile == plain and inside == Type(BOOL, tile.shape), "needs two like tiles and a mask")
    return [tile]


def _check_interior(op: Operation, args: Sequence[Array]) -> Array:
    tile, plain, inside = args
    assert np.all((tile == plain) | ~inside), f"{op.span}: the tiles differ inside"
    return tile


INTERIOR = OpDef(
    "cpu.interior", "The tile. It equals `plain`, which has better hints, in the lanes `inside`.",
    "tile plain inside", _interior, _check_interior, cost=0,
)  # fmt: skip


def usual(tile: Value) -> Value:
    """The form that it takes away from the edges of its rows."""
    return tile.op["plain"] if tile.op and tile.op.kind is INTERIOR else tile


def _count(op: Operation) -> list[Type]:
    require(types(op.args) == [Type(I64)], "needs a count")
    return [Type(I64)]


def _interleaved(op: Operation) -> list[Type]:
    first, second = types(op.args)
    require(first == second and first.shape[-1:] > (1,), "needs two tiles of one type, with rows")
    return [Type(first.element, (*first.shape[:-1], 2 * first.shape[-1]))]


def _histogram(op: Operation) -> list[Type]:
    (values,) = types(op.args)
    require(values.element is I64 and len(values.shape) == 1, "needs a row of `i64`")
    return [Type(I32, (op.attrs["size"],))]


def _evaluate_histogram(op: Operation, args: Sequence[Array]) -> Array:
    (values,), size = args, op.attrs["size"]
    return np.bincount(values[(values >= 0) & (values < size)], minlength=size).astype(np.int32)


def _prefetching(op: Operation) -> list[Type]:
    tile, *rows = types(op.args)
    require(all(row.shape == row_shape(tile.shape) for row in rows), "needs each row's start")
    return [tile]


def _streamed(op: Operation) -> list[Type]:
    tile, condition = types(op.args)
    require(condition == Type(BOOL), "needs a scalar condition")
    return [tile]


def _upcoming(op: Operation) -> list[Type]:
    starts, ends = types(op.args)
    require(starts.element.kind == "pointer" and ends.element is I64, "needs starts and ends")
    return [starts]


def _product(op: Operation) -> list[Type]:
    counts = op["rows"], op["columns"], op["depth"]
    require(types(counts) == [Type(I64)] * 3, "needs counts of rows, columns and depth")
    require(all(tile.op and tile.op.kind is UPCOMING for tile in op.rest), "needs `cpu.upcoming`")
    a, b, total = op.args[:3]
    if is_packed(op):
        narrow = NARROW_INTEGERS if total.element is I32 else (BF16,)
        require({a.element, b.element} <= {*narrow}, "cannot pack these operands")
        require(total.element in (I32, F32) and len(b.shape) >= 2, "packs matrices for 32-bit sums")
        *batch, depth, columns = b.shape
        if op.attrs.get("transposed"):
            depth, columns = columns, depth
        require(depth >= LEAST_DEPTH and columns > 1, "cannot pack so small an operand")
        b = Value(Type(a.element, (*batch, depth, columns)))
    return list(ops.DOT.infer(replace(op, args=[a, b, total])))


def is_packed(product: Operation) -> bool:
    """Whether it takes its operands as they are, and packs them for a dot instruction."""
    is_narrow = any(tile.element is not product["accumulator"].element for tile in product.args[:2])
    return is_narrow or bool(product.attrs.get("transposed"))


def _evaluate_product(op: Operation, args: Sequence[Array]) -> Array:
    assert ops.DOT.evaluate is not None
    a, b, accumulator, rows, columns, depth, *_ = args
    b = b.mT if op.attrs.get("transposed") else b
    is_padding = not (a[..., depth:].any() or b[..., depth:, :].any())
    assert is_padding, f"{op.span}: the depth is greater"
    result = ops.DOT.evaluate(op, [a, b, accumulator])
    result[..., rows:, :] = result[..., columns:] = -12345
    return result


def _first(_: Operation, args: Sequence[Array]) -> Array:
    return args[0]


def _check_extent(op: Operation, args: Sequence[Array]) -> Array:
    assert 0 <= args[0] <= op.attrs["size"], f"{op.span}: the extent is out of range"
    return args[0]


MERGED = OpDef(
    "cpu.merged",
    "How many programs this one stands for, from itself on along the grid's `axis`: any number "
    "from 1 to its operand, which is at most `most`.",
    "limit", _count, lambda *_: np.array(1, np.int64), attributes={"axis": int, "most": int},
)  # fmt: skip
EXTENT = OpDef(
    "cpu.extent",
    "Its operand, from 0 to `size`. Loops stop there along an axis that masks compare with it.",
    "count", _count, _check_extent,
    attributes={"size": int}, bounds=lambda op: (0, op.attrs["size"]), cost=0,
)  # fmt: skip
INTERLEAVED = OpDef(
    "cpu.interleaved", "The lanes of two tiles in turn, along their last axis.",
    "even odd", _interleaved, lambda op, args: np.stack(args, -1).reshape(op.result.shape), cost=3,
)  # fmt: skip
HISTOGRAM = OpDef(
    "cpu.histogram", "How many lanes hold each of 0 to `size` - 1.",
    "values", _histogram, _evaluate_histogram, attributes={"size": int}, cost=16,
)  # fmt: skip
PREFETCHING = OpDef(
    "cpu.prefetching", "The tile. Computing it also prefetches rows as long, from their `starts`.",
    "tile *starts", _prefetching, _first,
)  # fmt: skip
STREAMED = OpDef(
    "cpu.streamed", "The tile, which a store may send past the caches if the condition holds.",
    "tile condition", _streamed, _first, cost=0,
)  # fmt: skip
UPCOMING = OpDef(
    "cpu.upcoming", "The `starts` of rows of `width` lanes, soon to be used up to their `ends`.",
    "starts ends", _upcoming, _first, attributes={"width": int}, cost=0,
)  # fmt: skip
PRODUCT = OpDef(
    "cpu.product",
    "A `dot` of which only so many rows and columns are used; the other lanes hold anything. From "
    "`depth` on, both operands are zeros. Meanwhile it prefetches the `upcoming` rows. Narrow "
    "operands may differ in type, and `b` may then be given `transposed`.",
    "a b accumulator rows columns depth *upcoming", _product, _evaluate_product,
    attributes=ops.DOT.attributes, optional={"transposed": bool},
)  # fmt: skip
#: Like elementwise ops, these take the same lanes of their operands as they give.
IN_STEP = (*HINTS, INTERIOR, PREFETCHING, STREAMED, UPCOMING)


def _migrate(op: Operation) -> list[Operation]:
    """In version 1, a product took the starts and ends of upcoming rows itself."""
    if op.kind is not PRODUCT:
        return []
    b, widths, rows = Builder(Block(), op.span), op.attrs.pop("widths", ()), op.args[6:]
    require(isinstance(widths, tuple) and len(rows) == 2 * len(widths), "needs starts and ends")
    op.args[6:] = [
        b.emit(UPCOMING, starts, ends, width=width)
        for starts, ends, width in zip(rows[::2], rows[1::2], widths, strict=True)
    ]
    return b.block.ops


#: On an access, the step in elements to try for where the stride is only known at run time.
LIKELY_STEP = "likely_step"
#: On a sum of products, which multiply-adds may then make.
FUSED = "fused"
#: On a select, whose first choice is then computed only for the vectors that need it.
RARE = "rare"
DIALECT = Dialect(
    "cpu",
    {
        ops.LOAD: {LIKELY_STEP: int},
        ops.STORE: {LIKELY_STEP: int},
        ops.REDUCE: {FUSED: bool},
        ops.SELECT: {RARE: bool},
    },
    renamed={
        "cpu.run": "cpu.interval",
        "cpu.spaced": "cpu.strided",
        "cpu.tally": "cpu.histogram",
        "doubtful": "may_jump",
    },
    migrate=_migrate,
)


def merged_op(function: Function) -> Operation | None:
    """Its `cpu.merged`, if it runs several programs as one."""
    return next((op for op in function.body.ops if op.kind is MERGED), None)
