"""The ends of rows: clamps, wraps, steps that overlap, narrow tails, and short ragged gathers."""

import numpy as np
import pytest

import tilery
from support.guarded import guarded

RNG = np.random.default_rng(0)
KERNELS = tilery.loads("""
kernel shift(x: T[H, W], by: i64, inout y: T[H, W], const FORM) {
    rows, cols = arange(4), program_id(0) * 128 + arange(128)
    if FORM == "clamp" {
        y[rows, cols] = x[rows, clamp(cols + by, 0, W - 1)]
    } else if FORM == "border" {
        y[rows, cols] = x[rows, cols + by, border="clamp"]
    } else {
        y[rows, cols] = x[rows, (cols + by + 2 * W) % W]
    }
}

kernel filter(x: T[N, const C], taps: i64, inout y: i32[N, C]) {
    i, c = program_id(0) * 64 + arange(64), arange(C)
    total = zeros([64, C], i32)
    for d in range(taps) {
        total += i32(x[clamp(i + d - 1, 0, N - 1), c]) * (c + 1)[None, :]
    }
    y[i, c] = total
}

kernel halve(x: T[N, 3], inout y: T[M, 3]) {
    i, c = arange(64), arange(3)
    y[i, c] = x[2 * i + 1, c]
}

kernel double(x: T[N], times: i64, inout y: T[N]) {
    i = arange(256)
    v = x[i]
    for _ in range(times) {
        v = v + v + x[i]
    }
    y[i] += v
}

kernel update(inout x: T[N], inout y: T[N], const SHIFT, const PERIOD) {
    i = arange(256) % PERIOD
    u, v = x[i], y[i]
    x[i + SHIFT] = u + v
    y[i] = u - v
}

kernel tail(x: T[N], inout y: T[M], const STEP) {
    i = arange(64)
    y[i] = x[i * STEP] else 7
}

kernel copy_column(x: T[M, N], inout y: T[M, N]) {
    i = arange(32)
    y[i, 1] = x[i, 2]
}

kernel ragged(starts: i32[R], at: i32[Z], x: f32[N], inout sums: f32[R], inout peaks: f32[R]) {
    r, total, peak = program_id(0), zeros([16], f32), full([16], -9.0, f32)
    for s in range(starts[r], starts[r + 1], 16) {
        j = s + arange(16)
        v = x[at[j, mask=j < starts[r + 1]] else -1] else 1
        total, peak = total + v, maximum(peak, v)
    }
    sums[r], peaks[r] = sum(total), max(peak)
}

kernel rows_around(x: f32[H, W], inout y: f32[H, W], const OTHER) {
    row, cols = program_id(0), arange(128)
    y[row, cols] = (x[row - 1, cols + 1] else OTHER) + (x[row + 1, cols - 1] else OTHER)
}

kernel zip(a: T[H, const W], b: T[H, W], inout y: T[H, 2 * W]) {
    rows, cols = arange(3), arange(W)
    y[rows, arange(2 * W)] = interleave(a[rows, cols], b[rows, cols])
}

kernel pairs(y: *i32, const PITCH) {
    at = y + arange(4)[:, None] * PITCH + 2 * arange(32)[None, :]
    store(at, 1 + arange(4)[:, None] + zeros([4, 32], i32))
    store(at + 1, -1 - arange(4)[:, None] + zeros([4, 32], i32))
}

kernel turn_pairs(x: *f32, y: *f32, n: i32, const IS_FLAT) {
    i = program_id(0) * 64 + arange(64)
    at = 2 * i[:, None] + arange(2)[None, :]
    flat = program_id(0) * 128 + arange(128)
    a, b = split(load(x + at, mask=i[:, None] < n))
    if IS_FLAT {
        store(y + flat, interleave(-b, a), mask=flat < 2 * n)
    } else {
        store(y + at, join(-b, a), mask=i[:, None] < n)
    }
}

kernel blur(x: f32[H, W], inout y: f32[H, W]) {
    rows, cols = arange(8), arange(64)
    total, last = zeros([8, 64], f32), 0
    for dy in range(1, -2, -1) {
        for dx in range(0, 6, 2) {
            total = 2 * total + (x[rows + dy, cols + dx] else 0)
            last = dy + dx
        }
    }
    y[rows, cols] = total + last
}

kernel columns(x: T[const M, const N], inout y: T[3, M]) {
    rows = arange(M)
    v = x[rows, arange(N)] + 1
    y[0, rows], y[1, rows], y[2, arange(N)] = v[:, 0], v[:, N - 1], permute(v, [1, 0])[:, 1]
}

kernel scale(factors: f32[F], x: f32[N], inout y: f32[N]) {
    i = arange(128)
    y[i] = x[i] * factors[zeros([128], i64)]
}
""")


@pytest.fixture(params=["cpu", "cpu:x86-64-v2"], autouse=True)
def target(request):
    with tilery.target(request.param):
        yield


def numbers(shape, dtype):
    return guarded(RNG.integers(1, 100, shape).astype(dtype))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("form", ["clamp", "border", "wrap"])
def test_only_the_edges_of_a_row_are_clamped_or_wrapped(form, dtype):
    for width in (3, 37, 128, 301):
        for by in (-5, -1, 0, 2, 200):
            x, y = numbers((3, width), dtype), numbers((3, width), dtype)
            compiled = KERNELS.shift[(-(-width // 128),)](x, by, y, FORM=form)
            mode = "wrap" if form == "wrap" else "clip"
            np.testing.assert_array_equal(y, x.take(np.arange(width) + by, 1, mode=mode))
    assert "cpu.merged" in compiled.asm["cpu"]
    assert ("while" if form == "wrap" else "cpu.interior") in compiled.asm["cpu"]


@pytest.mark.parametrize("other", [0.0, -0.0, 7.0])
@pytest.mark.parametrize("shape", [(1, 37), (3, 128)])
def test_a_row_outside_the_array_gives_its_padding(shape, other):
    x, y = numbers(shape, np.float32), numbers(shape, np.float32)
    KERNELS.rows_around[shape[:1]](x, y, OTHER=other)
    padded = np.pad(x, 1, constant_values=other)
    assert y.tobytes() == (padded[:-2, 2:] + padded[2:, :-2]).tobytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("width", [2, 3, 12, 17, 64])
def test_interleaved_rows_keep_apart(dtype, width):
    a, b, y = numbers((3, width), dtype), numbers((3, width), dtype), numbers((3, 2 * width), dtype)
    KERNELS.zip[(1,)](a, b, y)
    np.testing.assert_array_equal(y, np.stack([a, b], -1).reshape(y.shape))


@pytest.mark.parametrize("is_flat", [False, True])
def test_pairs_that_are_split_and_joined_get_a_row_each(is_flat):
    x, y = numbers((150, 2), np.float32), numbers((150, 2), np.float32)
    compiled = KERNELS.turn_pairs[(3,)](x, y, 150, IS_FLAT=is_flat)
    np.testing.assert_array_equal(y, x[:, ::-1] * [-1, 1])
    assert "[64, 2]" not in compiled.asm["cpu"]


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("shape", [(40, 3), (21, 7), (33, 20)])
def test_a_column_of_a_tile(shape, dtype):
    x, y = numbers(shape, dtype), numbers((3, shape[0]), dtype)
    KERNELS.columns[(1,)](x, y)
    np.testing.assert_array_equal(y[:2], x.T[[0, -1]] + 1)
    np.testing.assert_array_equal(y[2, : shape[1]], x[1] + 1)


def test_short_loops_over_taps_are_unrolled_in_their_order():
    x, y = numbers((7, 50), np.float32), numbers((7, 50), np.float32)
    compiled, padded, total = KERNELS.blur[(1,)](x, y), np.pad(x, ((1, 1), (0, 4))), 0
    for dy in (2, 1, 0):
        for dx in (0, 2, 4):
            total = 2 * total + padded[dy : dy + 7, dx : dx + 50]
    np.testing.assert_array_equal(y, total + 3)
    assert " for " not in compiled.asm["cpu"]


@pytest.mark.parametrize("pitch", [64, 66, 63])
def test_a_later_store_wins_where_rows_fall_into_each_other_s_gaps(pitch):
    y, expected = np.zeros((2, 300), np.int32)
    KERNELS.pairs[(1,)](y, PITCH=pitch)
    for start, sign in (0, 1), (1, -1):
        for row in range(4):
            expected[start + row * pitch :][:64:2] = sign * (row + 1)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("channels", "pitch"), [(2, 2), (3, 3), (3, 4), (4, 4)])
def test_channels_join_their_row(channels, pitch):
    for n in (2, 64, 150):
        x, y = numbers((n, pitch), np.uint8)[:, :channels], numbers((n, channels), np.int32)
        compiled = KERNELS.filter[(-(-n // 64),)](x, 3, y)
        taps = (x.take(np.arange(n) + d - 1, 0, mode="clip").astype(int) for d in range(3))
        np.testing.assert_array_equal(y, sum(taps) * np.arange(1, channels + 1))
    assert f"i32[{64 * channels}, 1]" in compiled.asm["cpu"]


@pytest.mark.parametrize("pitch", [3, 4])
def test_every_other_pixel_is_shuffled(pitch):
    x, y = numbers((100, pitch), np.uint8)[:, :3], numbers((50, pitch), np.uint8)
    expected = np.concatenate([x[1::2], y[:, 3:]], 1)
    assert "step=6" in KERNELS.halve[(1,)](x, y[:, :3]).asm["cpu"]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("n", [31, 33, 100, 255])
def test_no_lane_is_updated_twice(n):
    x, y = numbers(n, np.int32), numbers(n, np.int32)
    expected = y + 7 * x
    KERNELS.double[(1,)](x, 2, y)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("step", [1, 3, -1])
def test_a_narrow_tail_stays_in_its_page(dtype, step):
    for n in range(20):
        x, y = numbers(n, dtype), numbers(64, dtype)
        KERNELS.tail[(1,)](x, y, STEP=step)
        places = np.arange(64) * step
        expected = np.r_[x, 7][np.where((places >= 0) & (places < n), places, n)]
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("rows", [5, 32])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_column_is_walked_by_its_pitch(rows, direction):
    x, y = (numbers((rows, 11), np.float32)[::direction] for _ in range(2))
    expected = y.copy()
    expected[:, 1] = x[:, 2]
    assert "cpu.pitched" in KERNELS.copy_column[(1,)](x, y).asm["cpu"]
    np.testing.assert_array_equal(y, expected)


def test_idle_lanes_of_a_short_gather_still_count():
    lengths = np.array([0, 1, 5, 16, 17, 40])
    starts = np.r_[0, lengths.cumsum()].astype(np.int32)
    at, x = numbers(starts[-1], np.int32), numbers(100, np.float32)
    sums, peaks = np.zeros((2, len(starts)), np.float32)
    KERNELS.ragged[(len(lengths),)](starts, at, x, sums, peaks)
    rows = [np.r_[row, np.ones(-len(row) % 16)] for row in np.split(x[at], starts[1:-1])]
    assert sums[:-1].tolist() == [row.sum() for row in rows]
    assert peaks[:-1].tolist() == [row.max(initial=-9) for row in rows]


@pytest.mark.parametrize("count", [0, 1])
def test_an_element_that_all_lanes_share_is_read_only_if_it_is_there(count):
    factors, x, y = (numbers(n, np.float32) for n in (count, 100, 100))
    KERNELS.scale[(1,)](factors, x, y)
    np.testing.assert_array_equal(y, x * factors.sum())


@pytest.mark.parametrize(("shift", "period"), [(0, 256), (1, 256), (0, 32)])
@pytest.mark.parametrize("size", [100, 256])
def test_an_update_in_place_sees_only_what_was_there(shift, period, size):
    x, y = (guarded(RNG.integers(100, size=size).astype(np.float32)) for _ in range(2))
    want_x, want_y, count = x.copy(), y.copy(), min(size, period)
    want_x[shift : count + shift] = (x + y)[: min(count, size - shift)]
    want_y[:count] = (x - y)[:count]
    KERNELS.update[(1,)](x, y, SHIFT=shift, PERIOD=period)
    np.testing.assert_array_equal([x, y], [want_x, want_y])


FAR = tilery.loads("""
kernel far(x: i32[N], start: i64, stop: i64, inout y: i32[3, 100], const STEP) {
    i = arange(100)
    y[0, i] = x[start + STEP * i] else -1
    y[1, i] = x[i, mask=STEP * i < stop] else -1
    y[2, i] = x[i, mask=start + STEP * i < 5] else -1
}
""")


@pytest.mark.parametrize("step", [1, 3, -2])
def test_indices_and_limits_near_the_ends_of_i64(step):
    x, i = guarded(np.arange(100, dtype=np.int32)), np.arange(100)
    for far in (-(2**63), 40 - 2**63, -(2**62) - 7, -30, 60, 2**62 - 7, 2**63 - 40, 2**63 - 1):
        y, index = np.zeros((3, 100), np.int32), np.int64(far) + step * i
        FAR.far[(1,)](x, far, far, y, STEP=step)
        masks = (index >= 0) & (index < 100), step * i < far, index < 5
        np.testing.assert_array_equal(y, np.where(masks, [index, i, i], -1))
