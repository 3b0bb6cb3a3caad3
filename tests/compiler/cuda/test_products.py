"""Dots on tensor cores. The operands are small whole numbers, so every result is exact."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilery
import tilery.language as tl
from support.gpu import aligned, capability, free_of_bank_conflicts, multiply, whole_numbers

TURNS = list(itertools.product((False, True), repeat=2))
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def operands(rng, dtype, sizes, turns=(False, False)):
    M, N, K = sizes
    a = whole_numbers(rng, dtype, M, K, turned=turns[0])
    return a, whole_numbers(rng, dtype, K, N, turned=turns[1])


@pytest.mark.parametrize("turns", TURNS, ids=str)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_every_operand_layout(gpu, rng, dtype, turns):
    with free_of_bank_conflicts():
        ptx = multiply(*operands(rng, dtype, (48, 80, 112), turns), (64, 64, 32)).asm["ptx"]
    is_group = capability(gpu) == 90 and (dtype is np.float16 or turns == (False, True))
    assert ("wgmma.mma_async" if is_group else "mma.sync") in ptx
    assert "cp.async.cg" in ptx
    assert "ld.global" not in ptx
    assert "ld.shared.b8" not in ptx


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(ml_dtypes.bfloat16, "bf16"), (np.uint8, "u8"), (E4M3, "e4m3"), (E5M2, "e5m2")],
)
def test_other_types(gpu, rng, dtype, name):
    ptx = multiply(*operands(rng, dtype, (48, 32, 144), (False, True)), (64, 32, 64)).asm["ptx"]
    name = "f16" if name[0] == "e" and capability(gpu) < 89 else name
    assert f".{name}.{name}" in ptx


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [(np.float16, (1, 64, 32)), (np.float16, (64, 2, 16)), (np.int8, (4, 32, 32))],
)
def test_thin_tiles_use_tensor_cores_too(gpu, rng, dtype, tile):
    given = operands(rng, dtype, (tile[0] + 1, tile[1] + 1, 64))
    assert "mma.sync" in multiply(*given, tile).asm["ptx"]


def test_ada_multiplies_8_bit_floats(rng):
    with tilery.target("sim:sm_89"):
        compiled = multiply(*operands(rng, E4M3, (32, 32, 96)), (32, 32, 32))
    assert "m16n8k32.row.col.f32.e4m3.e4m3.f32" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


@pytest.mark.parametrize(
    ("tile", "warps", "stages"),
    [
        ((32, 16, 16), 1, 1),
        ((16, 64, 64), 2, 2),
        ((128, 32, 16), 8, 4),
        ((64, 128, 32), 8, 2),
        ((128, 128, 16), 16, 5),
        ((64, 8, 128), 4, 1),
        ((16, 16, 16), 32, 3),
    ],
    ids=str,
)
def test_warps_and_stages(gpu, rng, tile, warps, stages):
    given = operands(rng, np.float16, (tile[0] + 16, 16 + tile[1] // 32 * 16, 16 + 5 * tile[2]))
    with free_of_bank_conflicts():
        ptx = multiply(*given, tile, num_warps=warps, num_stages=stages).asm["ptx"]
    if warps < 32:  # which leaves each thread too little for a copy
        assert (f"cp.async.wait_group {stages - 2}" in ptx) == (stages > 1)


@pytest.mark.parametrize("depth", [0, 16, 32, 64, 80])
def test_loops_shorter_than_the_pipeline(gpu, rng, depth):
    a, b = operands(rng, np.float16, (64, 16, 80))
    multiply(a[:, :depth], b[:depth], (64, 16, 32), num_stages=4)


@pytest.mark.parametrize(
    ("dtype", "turns", "tile"),
    [
        (np.float16, TURNS[0], (64, 32, 16)),
        (np.float16, TURNS[3], (48, 24, 40)),
        (np.float32, TURNS[1], (64, 16, 16)),
        (np.int8, TURNS[2], (32, 16, 32)),
    ],
)
def test_sizes_that_nothing_divides(gpu, rng, dtype, turns, tile):
    multiply(*operands(rng, dtype, (67, 21, 77), turns), tile)


@tilery.jit
def batched(a, b, c, B: tl.constexpr, M: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    batch, m, k = tl.arange(0, B)[:, None, None], tl.arange(0, M), tl.arange(0, K)
    at = (batch * M + m[None, :, None]) * K + k[None, None, :]
    product = tl.dot(tl.load(a + at), tl.trans(tl.load(b + at), 0, 2, 1), input_precision=PRECISION)
    tl.store(c + (batch * M + m[None, :, None]) * M + m[None, None, :], product)


@pytest.mark.parametrize(("count", "side", "warps"), [(2, 64, 8), (2, 64, 4), (8, 16, 4)])
def test_batches(gpu, rng, count, side, warps):
    a, b = (whole_numbers(rng, np.float16, count, side, 32) for _ in "ab")
    c = aligned(np.zeros((count, side, side), np.float32))
    compiled = batched[1,](a, b, c, count, side, 32, "ieee", num_warps=warps)
    assert_array_equal(c, a @ b.mT)
    assert "mma" in compiled.asm["ptx"]


@pytest.mark.parametrize(("precision", "error"), [("tf32", 4e-3), ("tf32x3", 4e-6), ("ieee", 1e-6)])
def test_precisions_of_f32(gpu, rng, precision, error):
    a, b = (aligned(rng.uniform(1, 2, (1, 64, 16)).astype(np.float32)) for _ in "ab")
    a[0, 3, 5], a[0, 4, 5], b[0, :, 5] = np.inf, np.nan, 1
    c = aligned(np.zeros((1, 64, 64), np.float32))
    compiled = batched[1,](a, b, c, 1, 64, 16, precision)
    assert_allclose(c, a.astype(np.float64) @ b.mT, rtol=error)
    assert ("mma" in compiled.asm["ptx"]) == (precision != "ieee")


@tilery.jit
def gated(x, w, v, rows, out, K, N: tl.constexpr):
    """Two accumulators, one operand for both, rows picked by a table and weights to be widened."""
    m, n, k = tl.arange(0, 64)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 32)
    first, second = tl.zeros((64, N), tl.float32), tl.zeros((64, N), tl.float32)
    for block in range(K // 32):
        ks = tl.load(rows + block) * 32 + k
        left = tl.load(x + m * K + ks[None, :])
        first += tl.dot(left, tl.load(w + ks[:, None] * N + n))
        second += tl.dot(left, tl.load(v + ks[:, None] * N + n).to(tl.float16))
    tl.store(out + m * N + n, first * second)


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_a_pipeline_with_indirect_addresses_and_two_products(gpu, rng, dtype):
    x, w = operands(rng, np.float16, (64, 32, 128))
    v, out = whole_numbers(rng, dtype, 128, 32), aligned(np.zeros((64, 32), np.float32))
    ptx = gated[1,](x, w, v, aligned(np.int32([2, 0, 3, 1])), out, 128, 32).asm["ptx"]
    assert_array_equal(out, (x @ w).astype(np.float32) * (x @ v))
    assert "ld.global.nc.v" not in ptx
    assert ("wgmma.wait_group.sync.aligned 2" in ptx) == (capability(gpu) == 90 and v.itemsize == 2)


@tilery.jit
def recurrence(states, w, steps):
    at = tl.arange(0, 64)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for step in range(steps):
        weights = tl.load(w + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :])
        following = tl.dot(tl.load(states + step * 1024 + at), weights) % 3
        tl.store(states + (step + 1) * 1024 + at, following)


def test_what_a_loop_writes_is_not_loaded_ahead(gpu, rng):
    states, w = (
        abs(whole_numbers(rng, np.float16, 5, 64, 16)),
        abs(whole_numbers(rng, np.float16, 16, 16)),
    )
    recurrence[1,](states, w, 4)
    assert_array_equal(states[1:], states[:-1] @ w % 3)


@tilery.jit
def column_sums(x, out, rows):
    total, columns = tl.zeros((512,), tl.float32), tl.arange(0, 512)
    for row in tl.range(1, rows, 2, num_stages=4):
        total += tl.load(x + row * 512 + columns) * tl.load(x + row)
    tl.store(out + columns, total)


def test_a_loop_that_names_its_stages_needs_no_dot(gpu, rng):
    x, out = whole_numbers(rng, np.float32, 12, 512), aligned(np.zeros(512, np.float32))
    assert "cp.async.wait_group 2" in column_sums[1,](x, out, 12).asm["ptx"]
    assert_array_equal(out, x[0, 1:12:2] @ x[1::2])


@pytest.mark.parametrize(
    ("block", "warps", "depth"), [(64, 4, 64), (128, 8, 16), (16, 4, 32), (64, 8, 32)]
)
def test_chained_products(gpu, rng, block, warps, depth):
    q, k, v = (aligned(rng.normal(size=(1, n, depth)).astype(np.float16)) for n in (70, 150, 150))
    with free_of_bank_conflicts():
        out = tilery.ops.attention(q, k, v, BM=block, BN=32, num_warps=warps, num_stages=3)
    weights = np.exp(q.astype(np.float64) @ k.mT / np.sqrt(depth))
    assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-3)


@tilery.jit
def chain(x, w, v, out, steps, SECOND: tl.constexpr):
    """The second product's left operand comes from the first, from before it, or from its own."""
    at = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
    square = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    left, total, peak = tl.load(x + at), tl.zeros((64, 32), tl.float32), 0.0
    for step in range(steps):
        if SECOND == "needed early":
            left = (total % 2).to(tl.float16) + left
        first = tl.dot(left, tl.load(w + step * 1024 + square))
        peak = tl.maximum(peak, tl.max(first))
        operand = total if SECOND == "its own" else first
        total = tl.dot((operand % 3).to(tl.float16), tl.load(v + step * 1024 + square), total + 1)
    tl.store(out + at, total + peak)


@pytest.mark.parametrize("second", ["from the first", "needed early", "its own"])
def test_a_later_product_runs_into_the_next_trip_if_it_can(hopper, rng, second):
    x, w, v = (abs(whole_numbers(rng, np.float16, n, 32)) for n in (64, 160, 160))
    out, expected = aligned(np.zeros((64, 32), np.float32)), np.zeros((64, 32), np.float32)
    compiled = chain[1,](*map(aligned, (x, w, v)), out, 5, second)
    with tilery.target("interpreter"):
        chain[1,](x, w, v, expected, 5, second)
    assert_array_equal(out, expected)
    assert ("in_flight" in compiled.asm["cuda"]) == (second == "from the first")


@tilery.jit
def take_turns(x, w, out, steps, BETWEEN: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
    square = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    left, one, other = (
        tl.load(x + at),
        tl.zeros((64, 32), tl.float32),
        tl.full((64, 32), 1.0, tl.float32),
    )
    for step in range(steps):
        right = tl.load(w + step * 1024 + square)
        operand = (tl.dot(left, right) % 3).to(tl.float16)
        if BETWEEN:
            other = tl.dot(left, right, other)
        one, other = tl.dot(operand, right, other), one
    tl.store(out + at, one + 2 * other)


@pytest.mark.parametrize("between", [False, True])
def test_a_product_is_finished_before_it_changes_registers(hopper, rng, between):
    x, w = (abs(whole_numbers(rng, np.float16, n, 32)) for n in (64, 96))
    out, expected = aligned(np.zeros((64, 32), np.float32)), np.zeros((64, 32), np.float32)
    compiled = take_turns[1,](aligned(x), aligned(w), out, 3, between)
    with tilery.target("interpreter"):
        take_turns[1,](x, w, expected, 3, between)
    assert_array_equal(out, expected)
    assert "in_flight" not in compiled.asm["cuda"]


def test_too_many_stages_say_what_to_change(gpu, rng):
    with pytest.raises(tilery.OutOfResources, match=r"shared memory.*\n.*fewer stages"):
        multiply(*operands(rng, np.float16, (64, 64, 64)), (64, 64, 128), num_stages=9)


@pytest.mark.parametrize("model", ["sm_86", "sm_120"])
def test_what_fits_for_triton_fits_with_one_stage_less(rng, model):
    with tilery.target(f"sim:{model}"):
        compiled = multiply(*operands(rng, np.float16, (16, 16, 272)), (64, 64, 128), num_stages=4)
    assert compiled.metadata.shared == 3 * 2 * 64 * 128 * 2


@pytest.mark.parametrize(("side", "warps"), [(64, 4), (128, 8), (256, 8)])
def test_a_narrow_product_is_stored_by_words_or_matrices(gpu, rng, side, warps):
    a, b = operands(rng, np.float16, (80, side + 16, 32))
    tile = {"BM": min(side, 128), "BN": side, "BK": 32, "num_warps": warps, "num_stages": 2}
    with free_of_bank_conflicts():
        assert_array_equal(tilery.ops.matmul(a, b, **tile), a.astype(np.float32) @ b)
    (launch,) = tilery.ops.matmul.dispatcher.prepare((a, b), tile).plan.launches
    writes = set(re.findall(r"st\.shared\S*|stmatrix", launch.variant().compilation.text("ptx")))
    assert writes == {"stmatrix" if capability(gpu) >= 90 else "st.shared.b32"}


@tilery.jit
def nested(a, b, c, first, rows, taps, depth):
    """Sums the products of the 64x64 blocks at `[row, tap, k]`."""
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for row in range(first, rows, 2):
        for tap in range(taps):
            start = (row * 3 + tap) * 2
            for k in range(depth):
                at = (start + k) * 4096 + square
                acc += tl.dot(tl.load(a + at), tl.load(b + at))
    tl.store(c + square, acc)


@pytest.mark.parametrize(
    "bounds", [(1, 4, 3, 2), (0, 5, 2, 1), (0, 4, 0, 2), (3, 2, 3, 2)], ids=str
)
def test_one_pipeline_runs_through_a_nest_of_loops(gpu, rng, bounds):
    first, rows, taps, depth = bounds
    a, b = (whole_numbers(rng, np.float16, 5, 3, 2, 64, 64) for _ in "ab")
    compiled = nested[(1,)](a, b, c := aligned(np.ones((64, 64), np.float32)), *bounds)
    assert_array_equal(c, (a.astype(np.float32) @ b)[first:rows:2, :taps, :depth].sum((0, 1, 2)))
    assert compiled.asm["cuda"].count(" = for ") == 1
    assert "ld.global" not in compiled.asm["ptx"]
