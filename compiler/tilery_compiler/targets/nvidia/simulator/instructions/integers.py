"""Integer arithmetic and work on bits. All of it wraps."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch, Unit
from tilery_compiler.targets.nvidia.simulator.forms import (
    BITS,
    INTEGER,
    SIGNED,
    Run,
    form,
    lanewise,
)
from tilery_compiler.targets.nvidia.simulator.operands import Operands, interleave
from tilery_compiler.targets.nvidia.simulator.syntax import TYPES

#: Those that atomics and the reductions of a warp also apply.
COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    **COMBINERS,
    "sub": np.subtract,
    # PTX leaves a division by zero to the machine, so nothing may rely on this value.
    "div": lambda a, b: np.where(b == 0, ~b, numerics.quotient(a, b)),
    "rem": lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)),
}
_UNARY: dict[str, Callable[[Array], Array]] = {"neg": np.negative, "abs": np.abs, "not": np.invert}
_ONE = np.uint64(1)


@form(f"add|sub|min|max|div|rem {INTEGER}")
@form("add|min|max s16x2|u16x2", since="sm_90")
@form(f"and|or|xor {BITS}|pred")
def _binary(operands: Operands, name: str, type: str) -> Run:
    return lanewise(operands, _BINARY[name], type, type, type)


@form("min|max relu s32|s16x2", since="sm_90")
def _rectified(operands: Operands, name: str, type: str) -> Run:
    return lanewise(operands, lambda a, b: np.maximum(_BINARY[name](a, b), 0), type, type, type)


@form(f"neg|abs {SIGNED}")
def _unary(operands: Operands, name: str, type: str) -> Run:
    return lanewise(operands, _UNARY[name], type, type)


@form(f"not {BITS}|pred")
def _not(operands: Operands, type: str) -> Run:
    return _unary(operands, "not", type)


def _wide_product(a: Array, b: Array) -> Array:
    return np.asarray(np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}"))


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype)
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFF_FFFF) for x in (a, b))
    low = (a0.view(np.uint64) * b0.view(np.uint64) >> 32).view(a.dtype)
    middle = a1 * b0 + low
    return np.asarray(a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFF_FFFF) >> 32))


_PRODUCTS: dict[str, Callable[[Array, Array], Array]] = {
    "lo": np.multiply,
    "hi": _high_product,
    "wide": _wide_product,
}


@form(f"mul|mad lo|hi {INTEGER}")
def _multiply(operands: Operands, name: str, part: str, type: str) -> Run:
    product = _PRODUCTS[part]
    result = f"{type[0]}{2 * int(type[1:])}" if part == "wide" else type
    if name == "mul":
        return lanewise(operands, product, result, type, type)
    return lanewise(operands, lambda a, b, c: product(a, b) + c, result, type, type, result)


@form("mul|mad wide s16|u16|s32|u32")
def _multiply_wide(operands: Operands, name: str, type: str) -> Run:
    return _multiply(operands, name, "wide", type)


class _Carry(Unit):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.bits = np.zeros(batch.size, np.uint32)


@form("add|sub cc u32|s32|u64|s64")
def _start_chain(operands: Operands, name: str, type: str) -> Run:
    return _chain(operands, name, "", "cc", type)


@form("addc|subc cc? u32|s32|u64|s64")
def _continue_chain(operands: Operands, name: str, sets: str, type: str) -> Run:
    return _chain(operands, name, "", sets, type)


@form("mad|madc lo|hi cc? u32|s32|u64|s64")
def _chain(operands: Operands, name: str, part: str, sets: str, type: str) -> Run:
    """Sums that take a carry if their name ends in `c`, and leave one if they have `.cc`."""
    bits = f"b{type[1:]}"

    result, *factors, last = operands.take(4 if part else 3)
    write, read_last = operands.writer(result, bits), operands.reader(last, bits)
    reads = [operands.reader(factor, type) for factor in factors]

    def run(batch: Batch) -> None:
        carry, b, values = batch.unit(_Carry), read_last(batch), [r(batch) for r in reads]
        a = (_PRODUCTS[part](*values) if part else values[0]).view(b.dtype)
        c = carry.bits * name.endswith("c")
        if name.startswith("sub"):
            total, is_carried = a - b - c, (a < b) | (a - b < c)
        else:
            total, is_carried = a + b + c, (a + b < a) | (a + b + c < c)
        if sets:
            carry.bits = np.where(batch.mask, is_carried, carry.bits)
        write(batch, total)

    return run


@form("dp4a s32|u32 s32|u32")
def _dot_of_bytes(operands: Operands, first: str, second: str) -> Run:
    def dot(a: Array, b: Array, c: Array) -> Array:
        products = a.view(f"{a.dtype.kind}1").astype(np.int32) * b.view(f"{b.dtype.kind}1")
        return np.asarray(products.reshape(-1, 4).sum(axis=1, dtype=np.int32) + c)

    return lanewise(operands, dot, "s32", first, second, "s32")


@form(f"shl|shr {BITS}|{INTEGER}")
def _shift(operands: Operands, name: str, type: str) -> Run:
    # Like PTX, NumPy shifts everything out when the count is the width or more.
    shift = np.left_shift if name == "shl" else np.right_shift
    return lanewise(
        operands, lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), type, type, "u32"
    )


@form("shf l|r clamp|wrap b32")
def _funnel_shift(operands: Operands, direction: str, mode: str) -> Run:
    def shift(low: Array, high: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if mode == "clamp" else count & 31
        both = interleave([low, high]).view(np.uint64)
        return np.asarray(both >> (32 - count if direction == "l" else count), np.uint32)

    return lanewise(operands, shift, "b32", "b32", "b32", "u32")


def _bit_length(a: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.asarray(np.bitwise_count(a), np.uint32)


@form("popc|clz b32|b64")
def _count_bits(operands: Operands, name: str, type: str) -> Run:
    if name == "popc":
        return lanewise(operands, lambda a: np.bitwise_count(a).astype(np.uint32), "u32", type)
    return lanewise(operands, lambda a: 8 * a.itemsize - _bit_length(a), "u32", type)


@form("bfind shiftamt? u32|u64|s32|s64")
def _find_top_bit(operands: Operands, shiftamt: str, type: str) -> Run:
    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(bool(shiftamt) & (length > 0), 8 * a.itemsize - length, length - 1)

    return lanewise(operands, find, "u32", type)


@form("brev b32|b64")
def _reverse_bits(operands: Operands, type: str) -> Run:
    def reverse(a: Array) -> Array:
        mirrored = np.packbits(np.unpackbits(a.view(np.uint8)), bitorder="little")
        return mirrored.view(a.dtype).byteswap()

    return lanewise(operands, reverse, type, type)


def _low_bits(count: Array) -> Array:
    return np.asarray((_ONE << count) - _ONE)


@form("bfe u32|u64|s32|s64")
def _extract_field(operands: Operands, type: str) -> Run:
    def extract(a: Array, start: Array, length: Array) -> Array:
        mask = _low_bits(length & 255).astype(a.dtype)
        field = a >> (start & 255).astype(a.dtype) & mask
        if type[0] == "u":
            return np.asarray(field)
        top = mask & ~(_low_bits(length & 255) >> _ONE).astype(a.dtype)
        return np.asarray(np.where(field & top, field | ~mask, field))

    return lanewise(operands, extract, type, type, "u32", "u32")


@form("bfi b32|b64")
def _insert_field(operands: Operands, type: str) -> Run:
    def insert(field: Array, into: Array, start: Array, length: Array) -> Array:
        mask = (_low_bits(length & 255) << (start & 255)).astype(into.dtype)
        return np.asarray(into & ~mask | field << (start & 255) & mask)

    return lanewise(operands, insert, type, type, type, "u32", "u32")


@form("prmt b32")
def _permute_bytes(operands: Operands) -> Run:
    def permute(a: Array, b: Array, selectors: Array) -> Array:
        both, picked = interleave([a, b]).view(np.uint64), []
        for place in range(4):
            selector = selectors >> 4 * place
            byte = (both >> 8 * (selector & 7)).astype(np.int8)
            picked.append(np.where(selector & 8, byte >> 7, byte))
        return interleave(picked)

    return lanewise(operands, permute, "b32", "b32", "b32", "b32")


@form("lop3 b32")
def _logic_table(operands: Operands) -> Run:
    destination, *sources, table = operands.take(5)
    rows = [row for row in range(8) if operands.number(table) >> row & 1]
    write = operands.writer(destination, "b32")
    reads = [operands.reader(source, "b32") for source in sources]

    def apply(a: Array, b: Array, c: Array) -> Array:
        terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
        return reduce(np.bitwise_or, terms, np.zeros(a.size, TYPES["b32"].element))

    return lambda batch: write(batch, apply(*(read(batch) for read in reads)))
