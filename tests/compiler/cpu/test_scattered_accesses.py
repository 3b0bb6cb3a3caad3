"""Narrow gathers, neighbouring loads, stores with gaps, atomics without locks, and prefetches."""

import numpy as np
import pytest

import tilery
from support.guarded import guarded
from support.lanewise import runnable_machine

TARGETS = ["cpu", "cpu:x86-64-v2", "sim:sm_80", "interpreter"]
RNG = np.random.default_rng(0)
KERNELS = tilery.loads("""
kernel look_up(table: T[V], at: i64[N], out y: T[N]) {
    i = arange(128)
    prefetch(table[i64(i) * 2**40])
    y[i] = table[at[i] else -1] else 7
}

kernel resample(x: T[N], start: f32, step: f32, out y: T[M]) {
    i = arange(128)
    y[i] = x[i32(floor(start + i * step)), mask=i % 37 != 32] else 7
}

kernel spread(x: T[N], inout y: T[M], const STEP) {
    i = arange(128)
    y[i * STEP + 1, mask=i < N] = x[i]
}

kernel regroup(x: T[N], inout y: T[M], const STEP, const ORDER) {
    i = i64(arange(256))
    for c in static_range(len(ORDER)) {
        y[i * STEP + ORDER[c], mask=i < 200 - c] = x[i * STEP + c] + c
    }
}

kernel compare(x: T[N], bound: i64, out y: i32[N]) {
    i = arange(32)
    v = i64(x[i])
    y[i] = i32(v < bound) + 2 * i32(v <= bound) + 4 * i32(bound < v) + 8 * i32(bound <= v)
}

kernel count(at: i64[N], inout y: T[M], const STEP) {
    i = arange(128)
    atomic_add(y[at[i] else -1], 1, scope="program")
    atomic_add(y[M // 2 + i * STEP], 100, scope="program")
}
""")


@pytest.fixture(params=TARGETS)
def target(request):
    with tilery.target(request.param):
        yield


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float16])
@pytest.mark.parametrize("start", [0, 1, 3])
def test_narrow_elements_are_gathered_at_any_alignment(target, dtype, start):
    table, at = np.arange(99).astype(dtype)[start:], RNG.integers(-3, 103, 120)
    at[5], y = 2**40, np.zeros(120, dtype)
    KERNELS.look_up[(1,)](table, at, y)
    is_inside = (at >= 0) & (at < len(table))
    np.testing.assert_array_equal(y, np.where(is_inside, table[at % len(table)], 7))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("model", [None, "x86-64-v3"])
@pytest.mark.parametrize("at_start", [True, False])
def test_indices_that_creep_stay_inside_their_array(dtype, model, at_start):
    runnable_machine(model)
    x, i = guarded(np.arange(60).astype(dtype), at_start=at_start), np.arange(120)
    for start, step in [(0, 0.5), (-3.5, 0.75), (59, -0.5), (2, 1.75), (1, 9), (59, 0)]:
        y, at = np.zeros(120, dtype), np.floor(start + i * step)
        with tilery.target(f"cpu:{model}" if model else "cpu"):
            KERNELS.resample[(1,)](x, start, step, y)
        np.testing.assert_array_equal(y, np.where((at >= 0) & (at < 60) & (i % 37 != 32), at, 7))


@pytest.mark.parametrize("model", [None, "x86-64-v3"])
@pytest.mark.parametrize(
    ("dtype", "step", "order"),
    [
        (np.uint8, 3, (2, 0, 1)),
        (np.uint8, 12, (0, 11)),
        (np.int16, 4, (0, 1, 2, 3)),
        (np.float32, 6, (5, 4, 3, 2, 1, 0)),
        (np.float32, 2, (0, 1, 2)),
        (np.float64, 2, (1, 0, 1)),
    ],
)
def test_stores_that_fill_each_other_s_gaps_keep_their_order(model, dtype, step, order):
    runnable_machine(model)
    x = guarded(RNG.integers(0, 99, 200 * step).astype(dtype), at_start=False)
    y = guarded(np.full(201 * step, 120, dtype), at_start=False)
    expected = y.copy()
    for c, place in enumerate(order):
        expected[place::step][: 200 - c] = x[c::step][: 200 - c] + c
    with tilery.target(f"cpu:{model}" if model else "cpu"):
        KERNELS.regroup[(1,)](x, y, step, order)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_widened_lanes_compare_with_any_bound(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, y = np.resize(np.array([low, low + 1, 0, 7, high - 1, high], dtype), 32), np.zeros(32, "i4")
    for bound in (-(2**63), low - 1, low, 0, 7, high, high + 1, 2**32 + 7, 2**63 - 1):
        with tilery.target("cpu"):
            KERNELS.compare[(1,)](x, bound, y)
        assert y.tolist() == [3 if v < bound else 10 if v == bound else 12 for v in x.tolist()]


@pytest.mark.parametrize(("dtype", "step"), [(np.uint8, 3), (np.float32, 2), (np.float32, 3)])
def test_a_store_with_gaps_leaves_them_alone(target, dtype, step):
    x, y = np.arange(1, 101).astype(dtype), np.full(400, 200, dtype)
    expected = y.copy()
    expected[1::step][:100] = x
    KERNELS.spread[(1,)](x, y, step)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("step", [1, 0, -1, -2])
def test_an_atomic_within_a_program_counts_every_lane(target, step):
    at, y = RNG.integers(-2, 12, 100), np.zeros(200, np.float32)
    KERNELS.count[(1,)](at, y, step)
    places = 100 + np.arange(128) * step
    expected = np.bincount(at[at >= 0], minlength=200)
    expected += 100 * np.bincount(places[(places >= 0) & (places < 200)], minlength=200)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("taps", [(0, 1, 2, 3), (-9, -2, 0, 5, 7, 8, 30, 31, 33, 40)])
@pytest.mark.parametrize("block", [16, 64, 512])
def test_neighbouring_loads_keep_their_own_lanes(dtype, taps, block):
    terms = " + ".join(f"{n + 1} * x[i + {tap}]" for n, tap in enumerate(taps))
    body = f"i = program_id(0) * {block} + arange({block})\ny[i] = {terms}"
    kernel = tilery.loads(f"kernel k(x: T[N], out y: T[N]) {{\n{body}\n}}").k
    x, y = guarded(RNG.integers(-99, 99, 1200).astype(dtype)), np.zeros(1200, dtype)
    kernel[(tilery.cdiv(1200, block),)](x, y)
    shifted = (np.pad(x, 40)[40 + tap :][:1200] for tap in taps)
    np.testing.assert_array_equal(y, sum((n + 1) * each for n, each in enumerate(shifted)))
