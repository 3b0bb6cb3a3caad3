"""Each rule of the scheduler: that it is applied, and that the result is still the oracle's."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilery
from tilery.scheduling import Scheduler
from tilery.scheduling.choosing import bands, tables

RNG = np.random.default_rng(0)


def small(*shape, dtype=np.float32, most=4):
    """Sums of these are exact in any order."""
    return RNG.integers(-most if dtype is not np.uint8 else 0, most, shape).astype(dtype)


@pytest.fixture
def schedules(monkeypatch):
    """Those that calls get, on a CPU of 8 cores with AVX-512, whatever this one is."""
    made, schedule = [], Scheduler.__call__

    def noting(self, call):
        cpu = {"cores": 8, "vector_bytes": 64, "l1_bytes": 48 << 10, "l2_bytes": 1280 << 10}
        device = replace(call.device, **cpu) if call.device.cores else call.device
        made.append(schedule(self, replace(call, device=device)))
        return made[-1]

    monkeypatch.setattr(Scheduler, "__call__", noting)
    return made


@pytest.fixture
def scheduled(schedules):
    """Runs a kernel, compares it with the oracle, and gives its schedule."""

    def run(signature, body, *arguments, tolerance=0, target="cpu"):
        op = tilery.loads(f"kernel k({signature}) {{\n{body.replace('; ', chr(10))}\n}}").k
        results = []
        for each in (target, "interpreter"):
            own = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
            with tilery.target(each):
                returned = op(*own)
            outputs = returned if isinstance(returned, tuple) else [returned]
            results.append([x for x in (*outputs, *own) if isinstance(x, np.ndarray)])
        for found, expected in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
        return schedules[-1]

    return run


def text(schedule):
    return "".join(launch.source for launch in schedule.launches)


@pytest.mark.parametrize(("length", "count"), [(42, 3), (41, 2), (40, 1)])
def test_reads_that_stay_inside_have_no_bounds_test(scheduled, length, count):
    body = "axis i < n; y[i] = x[i] + x[i + 1] + x[i + 2] + x[i - 1]"
    schedule = scheduled("x: T[N], n: i64, out y: T[n]", body, small(length), 40)
    assert text(schedule).count("unchecked") == count


def test_an_index_that_may_wrap_keeps_its_bounds_test(scheduled):
    body = "axis i < N; y[i] = x[minimum(i * k, N - 1)]"
    schedule = scheduled("x: T[N], k: i64, out y: T[N]", body, small(9), 2**62 + 2**40)
    assert "unchecked" not in text(schedule)


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
@pytest.mark.parametrize("way", ["", ", reverse=true"])
def test_a_scan_inside_a_short_reduction_is_carried(scheduled, way, target):
    body = (
        f"axis s < S, d < D, e < E; o[s, e] = sum(q[s, d] * cumsum(k[s, d] * v[s, e], s{way}), d)"
    )
    arrays = small(600, 20), small(600, 20), small(600, 24)
    signature = "q: T[S, D], k: T[S, D], v: T[S, E], out o: T[S, E]"
    schedule = scheduled(signature, body, *arrays, target=target)
    assert (len(schedule.launches), "dot(" in text(schedule)) == (1, False)


def test_a_short_reduction_of_long_ones_is_shared_out(scheduled):
    body = "axis m < M, n < N; y[] = max(sum(abs(x[m, n]), n), m)"
    schedule = scheduled("x: T[M, N], out y: T[]", body, small(300, 2000))
    assert int(schedule.launches[0].grid[0]) >= 8


PRODUCTS = {
    "transposed": (
        "a: T[M, K], b: T[N, K], out c: T[M, N]",
        "axis m < M, n < N, k < K; c[m, n] = sum(a[m, k] * b[n, k], k)",
        (small(70, 130), small(45, 130)),
    ),
    "three factors": (
        "a: T[M, K], w: T[K], b: T[K, N], out c: T[M, N]",
        "axis m < M, n < N, k < K; c[m, n] = sum(a[m, k] * w[k] * b[k, n], k)",
        (small(33, 50), small(50), small(50, 40)),
    ),
    "convolution": (
        "x: T[C, H, W], w: T[F, C, R, S], out y: T[F, H, W]",
        "axis f < F, c < C, i < H, j < W, r < R, s < S; "
        "y[f, i, j] = sum(x[c, i + r - 1, j + s - 1] * w[f, c, r, s], [c, r, s])",
        (small(20, 13, 21), small(24, 20, 3, 3)),
    ),
    "bytes": (
        "a: u8[M, K], b: i8[K, N], out c: i32[M, N]",
        "axis m < M, n < N, k < K; c[m, n] = sum(a[m, k] * b[k, n], k)",
        (small(20, 70, dtype=np.uint8, most=256), small(70, 33, dtype=np.int8, most=128)),
    ),
    "down a triangle's columns": (
        "a: T[N, N], b: T[N, D], out c: T[N, D]",
        "axis i < N, j < i + 1, d < D; c[j, d] = sum(a[i, j] * b[i, d], i)",
        (small(150, 150), small(150, 20)),
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_sum_of_products_is_a_dot(scheduled, name):
    signature, body, arguments = PRODUCTS[name]
    assert "dot(" in text(scheduled(signature, body, *arguments))


@pytest.mark.parametrize("keys", ["j < i + 1", "j in range(maximum(i - 40, 0), i + 1)"])
def test_attention_is_one_loop_over_two_products(scheduled, keys):
    schedule = scheduled(
        "q: T[B, S, D], k: T[B, S, D], v: T[B, S, D], out o: T[B, S, D]",
        f"axis b < B, i < S, {keys}, d < D, e < D; "
        "o[b, i, e] = sum(softmax(sum(q[b, i, d] * k[b, j, d], d) / 8, j) * v[b, j, e], j)",
        *(small(8, 150, 24) for _ in range(3)),
        tolerance=2e-5,
    )
    assert (text(schedule).count("dot("), text(schedule).count("for ")) == (2, 1)


def test_narrow_floats_reach_tensor_cores_as_they_are(scheduled):
    signature, body, arguments = PRODUCTS["transposed"]
    halves = (x.astype(np.float16) for x in arguments)
    assert "f32(a" not in text(scheduled(signature, body, *halves, target="sim:sm_80"))


@pytest.mark.parametrize("border", ["clamp", "wrap", "mirror"])
def test_borders_are_peeled_and_channels_fused(scheduled, border):
    interior, _ = scheduled(
        "x: u8[H, W, C], out y: i32[H, W, C]",
        "axis i < H, j < W, c < C, d in range(-2, 3); "
        f'y[i, j, c] = sum(x[i, j + d, c, border="{border}"], d)',
        small(9, 101, 3, dtype=np.uint8, most=256),
    ).launches
    assert set(interior.bind.values()) == {"flatten(x, 1)", "flatten(y, 1)"}
    assert "%" not in interior.source
    assert "for " not in interior.source


@pytest.mark.parametrize("result", ["sum(x[i], i)", "argmin(x[i], i)", "logsumexp(x[i], i)"])
def test_a_long_reduction_is_shared_out(scheduled, result):
    body = f"axis i < N; y[] = {result}"
    first, *_ = scheduled("x: T[N], out y: T[]", body, small(600_001), tolerance=1e-6).launches
    assert int(first.grid[0]) >= 8


@pytest.mark.parametrize("way", ["false", "true"])
def test_a_long_scan_is_shared_out(scheduled, way):
    body = f"axis i < N; y[i] = cumsum(x[i], i, reverse={way})"
    _, last = scheduled("x: T[N], out y: T[N]", body, small(600_001)).launches
    assert int(last.grid[0]) >= 8


def test_a_reduction_that_programs_would_repeat_is_kept(scheduled):
    body = "axis m < M, n < N; y[m, n] = x[m, n] - max(x[m, n], [m, n])"
    *_, last = scheduled("x: T[M, N], out y: T[M, N]", body, small(700, 900)).launches
    assert "k_kept" in last.source


def test_no_array_has_an_element_for_each_pair(scheduled):
    op = tilery.loads("""
        kernel k(x: T[N], out y: T[N]) {
            axis i < N, j < N
            apart[i, j] = abs(x[i] - x[j])
            y[i] = sum(apart[i, j] * apart[j, i], j) / max(apart[i, j], j)
        }""").k
    x = np.arange(3000, dtype=np.float32) % 8
    expected = np.square(x[:, None] - x).sum(1) / np.maximum(x, 7 - x)
    np.testing.assert_allclose(op(x), expected, rtol=1e-6)
    (plan,) = op.dispatcher._plans.values()
    assert sum(math.prod(each.layout.shape) for each in plan.allocations) < 40 * len(x)


@pytest.mark.parametrize("index", ["i + j", "2 * i + j", "i // 3"])
def test_a_store_that_adds_becomes_a_gather(scheduled, index):
    body = f"axis i < N, j < K; y[{index}] += a[i] * b[j]"
    schedule = scheduled("a: T[N], b: T[K], out y: T[2 * N]", body, small(300), small(20))
    assert "atomic" not in text(schedule)
    assert not schedule.filled


def test_a_scatter_takes_no_lock_and_repeats_bit_for_bit(scheduled):
    signature, body = "at: i64[N], x: f32[N], out y: f32[50]", "axis i < N; y[at[i]] += x[i]"
    at = RNG.integers(-5, 55, 400_000)
    assert 'scope="program"' in text(scheduled(signature, body, at, small(400_000)))
    op = tilery.loads(f"kernel k({signature}) {{\n{body.replace('; ', chr(10))}\n}}").k
    x = RNG.standard_normal(400_000, np.float32)
    assert len({op(at, x).tobytes() for _ in range(5)}) == 1


def test_rows_that_are_looked_up_are_prefetched(scheduled):
    schedule = scheduled(
        "at: i64[B, L], table: T[V, D], out y: T[B, D]",
        "axis b < B, l < L, d < D; y[b, d] = sum(table[at[b, l], d], l)",
        RNG.integers(-9, 40_009, (50, 19)),
        small(40_000, 64),
    )
    assert "prefetch(" in text(schedule)


@pytest.mark.parametrize(
    ("body", "is_filled"),
    [
        ("axis i < N; y[N - 1 - i] = x[i]", False),
        ("axis i < N // 2; y[2 * i] = x[i]; y[2 * i + 1] = 1", False),
        ("axis i < N // 2; y[2 * i] = x[i]; y[2 * i + 3] = 1", True),
        ("axis g < 10, k < N // 10; y[g * (N // 10) + k] = x[k]", False),
        ("axis g < 7, k < N // 7; y[g * (N // 7) + k] = x[k]", True),
        ("axis i in range(1, N - 1); y[i] = x[i - 1] + x[i + 1]", False),
        ("axis i < N; y[i, mask=x[i] > 0] = 1", False),
    ],
)
def test_only_an_output_that_may_have_gaps_is_filled(scheduled, body, is_filled):
    assert bool(scheduled("x: T[N], out y: T[N]", body, small(1000)).filled) == is_filled


@pytest.mark.parametrize(("read", "launches"), [("x[i]", 1), ("x[i - 1]", 2), ("x[0]", 2)])
def test_only_an_update_that_reads_elsewhere_takes_a_copy(scheduled, read, launches):
    schedule = scheduled("inout x: T[N]", f"axis i < N; x[i] = 2 * {read}", small(100_000))
    assert len(schedule.launches) == launches


def test_a_reduction_along_a_parent_keeps_the_range_of_the_child(scheduled):
    body = "axis i < N, j in range(i, N); y[i, j] = sum(x[j, i], i)"
    scheduled("x: T[N, N], out y: T[N, N]", body, small(5, 5))


def test_a_hash_of_an_index_may_wrap(scheduled):
    body = "axis i < N; y[i] = (i * 6364136223846793005 + 1) % N + (i * i * i * i * i * i) // 7"
    scheduled("x: T[N], out y: i64[N]", body, small(5000))


def test_a_long_chain_does_not_overflow_the_stack(scheduled):
    body = (
        "axis i < N, d < 2; v = x[i + d]; for n in static_range(300) {; v = abs(v - 1); }; "
        'y[i] = sum(v, d) + x[i - 1, border="clamp"]'
    )
    scheduled("x: T[N], out y: T[N]", body, small(100))


def test_new_sizes_seldom_need_new_code(schedules):
    op = tilery.loads("""
        kernel k(x: T[M, N], out y: T[M, N]) {
            axis m < M, n < N
            y[m, n] = x[m, n] - max(x[m, n], n)
        }""").k
    for size in range(300, 1000, 7):
        x = small(size // 2, size)
        np.testing.assert_array_equal(op(x), x - x.max(1, keepdims=True))
    assert len(set(schedules)) <= 12
    assert len(set(map(text, schedules))) <= 3


def test_a_schedule_is_the_same_in_every_process(tmp_path):
    signature, body, _ = PRODUCTS["convolution"]
    (path := tmp_path / "k.tile").write_text(
        f"kernel k({signature}) {{\n{body.replace('; ', chr(10))}\n}}"
    )
    command = [sys.executable, "-m", "tilery", "compile", path, "--emit", "tiled"]
    texts = {
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    }
    assert len(texts) == 1


TABLES = {
    "a box": (
        "axis i < H, j < W, a < 9, b < 9; "
        'y[i, j] = sum(x[i + a - 4, j + b - 4, border="wrap"], [a, b])'
    ),
    "a long window": "axis i < H, j < W, k < 101; y[i, j] = max(x[i, j + k - 50] else -1, k)",
    "a window that starts short": (
        "axis i < H, j < W, k in range(maximum(j - 149, 0), j + 1); y[i, j] = sum(x[i, k], k)"
    ),
    "enlarged rows": (
        "axis i < H, j < W; at = i32(j * 0.5); "
        'y[i, j] = x[i // 8, at, border="clamp"] * x[i // 8, at + 1, border="mirror"]'
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_value_of_an_index_that_repeats_is_tabulated(scheduled, name):
    schedule = scheduled("x: T[H, W], out y: T[H, W]", TABLES[name], small(150, 1100))
    assert "out k_kept" in schedule.launches[0].source


@pytest.mark.parametrize(
    ("term", "is_tabulated"),
    [("x[at[n, k]] / (w[at[n, k]] + 8)", True), ("x[at[n, k]] / (w[at[n, k]] else 8)", False)],
)
def test_what_is_looked_up_together_is_tabulated(scheduled, term, is_tabulated):
    at = RNG.integers(-2, 503, (6000, 20))
    schedule = scheduled(
        "at: i64[N, K], x: T[V], w: T[V], out y: T[N]",
        f"axis n < N, k < K; y[n] = max({term}, k)",
        *(at, small(500), small(500) + 5),
    )
    assert ("out k_kept" in schedule.launches[0].source) == is_tabulated


def test_strips_of_a_tall_array_are_prefetched(scheduled):
    signature = "w: T[M, N], a: T[M, D], b: T[N, D], out y: T[N, D]"
    body = "axis i < M, j < N, d < D; y[j, d] = sum(w[i, j] * abs(a[i, d] - b[j, d]), i)"
    arrays = small(2100, 1100), small(2100, 8), small(1100, 8)
    assert "prefetch(w[" in text(scheduled(signature, body, *arrays))


BLURRED = "axis i < H, j < W, d in range(-4, 5); u[i, j] = sum(x[i, j + d] * (d + 7), d); "
BANDS = {
    "zeros": ("y[i, j] = sum(u[i + d, j + d] * d, d)", 1),
    "clamped": ('y[i, j] = sum(u[i + d - 2, j, border="clamp"] * d, d)', 1),
    "mirrored": ('y[i, j] = sum(u[i + d + 3, j, border="mirror"] * d, d)', 1),
    "halved": ("axis h < H // 2; y[h, j] = sum(u[2 * h + d, j] * d, d)", 1),
    "three": ("v[i, j] = sum(u[i + d, j + 1] * d, d); y[i, j] = sum(v[i + d, j - d] * d, d)", 1),
    "wrapped": ('y[i, j] = sum(u[i + d, j, border="wrap"] * d, d)', 2),
    "a whole column": ("y[i, j] = sum(u[i + d, j] * d, d) - max(u[i, j], i)", None),
}


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(bands, "_LEAST_SHARE", 0)


@pytest.mark.parametrize("name", BANDS)
def test_stages_hand_on_their_rows_a_band_at_a_time(scheduled, small_caches, name):
    last, launches = BANDS[name]
    schedule = scheduled("x: T[H, W], out y: T[H, W]", BLURRED + last, small(2051, 40))
    assert ("for band" in text(schedule)) == (launches == 1)
    assert launches in (None, len(schedule.launches))


def test_an_update_in_place_takes_no_bands(scheduled, small_caches):
    body = "axis i < H, j < W, d < 9; u[i, j] = sum(x[i + d, j] * d, d); "
    body += "x[i, j] = sum(u[i - d, j] * d, d)"
    assert "for band" not in text(scheduled("inout x: T[H, W]", body, small(2051, 40)))


def test_bands_read_an_input_that_is_also_the_output_first(small_caches):
    body = (BLURRED + BANDS["zeros"][0]).replace("; ", "\n")
    op, x = tilery.loads(f"kernel k(x: T[H, W], out y: T[H, W]) {{\n{body}\n}}").k, small(2051, 40)
    expected = op(x)
    np.testing.assert_array_equal(op(x, y=x), expected)


def test_small_matrices_are_not_gathered(scheduled):
    signature = "a: T[N, 3, 3], b: T[N, 3, 3], out c: T[N, 3, 3]"
    body = "axis n < N, i < 3, j < 3, k < 3; c[n, i, j] = sum(a[n, i, k] * b[n, k, j], k)"
    assert "arange" not in text(scheduled(signature, body, small(900, 3, 3), small(900, 3, 3)))


def test_a_table_that_takes_a_table_keeps_both_indices(scheduled, monkeypatch):
    monkeypatch.setattr(tables, "_ROUND_TRIP", -(10**9))
    term = '(1 + x[j - 1, border="mirror"]) * x[i + 2, border="clamp"]'
    body = f"axis i < N, j < N; y[i, j] = {term}"
    assert scheduled("x: T[N], out y: T[N, N]", body, small(20)).launches[1:]


def test_a_long_argmax_may_give_an_index_below_zero(scheduled):
    body = "axis i in range(-5, N - 5); y[] = argmax(x[i + 5], i)"
    x = small(1_000_000)
    x[2] = 9
    scheduled("x: T[N], out y: i64[]", body, x)


def test_a_tile_may_start_at_a_quotient(scheduled):
    body = "axis i in range(shift, N), j in range(i // 2, i + shift); y[j - 1, i] = 1"
    scheduled("x: T[N], shift: i32, out y: T[N + 2, N]", body, small(2), 1)


@pytest.mark.parametrize("target", ["sim:sm_80", "sim:sm_90"])
def test_several_products_fit_a_gpu_s_shared_memory(scheduled, target):
    terms = (f"sum(a[m, k] * b[k + {shift}, n], k) * {shift + 1}" for shift in range(9))
    body = f"axis m < M, n < N, k < K; c[m, n] = {' + '.join(terms)}"
    signature = "a: T[M, K], b: T[K, N], out c: T[M, N]"
    scheduled(signature, body, small(64, 96), small(96, 64), target=target)


def test_a_small_window_takes_no_table(scheduled):
    body = "axis i < H, j < W, a < 3, b < 3; y[i, j] = sum(x[i + a - 1, j + b - 1], [a, b])"
    assert len(scheduled("x: T[H, W], out y: T[H, W]", body, small(150, 1100)).launches) == 1


def test_borders_are_peeled_off_a_reduction(scheduled):
    body = 'axis i < N, k < 7; y[k] = sum(x[i] * x[i + k - 3, border="mirror"], i)'
    assert "i_edge" in text(scheduled("x: T[N], out y: T[7]", body, small(500)))


@pytest.mark.parametrize("border", ["wrap", "mirror"])
@pytest.mark.parametrize(("size", "divides"), [(1, True), (2, True), (9, False)])
def test_an_index_that_strays_little_takes_no_division(scheduled, border, size, divides):
    body = f'axis i < N, k < 7; y[i, k] = x[i + k - 3, border="{border}"]'
    schedule = scheduled("x: T[N], out y: T[N, 7]", body, np.arange(size, dtype=np.float32))
    assert ("%" in text(schedule)) == divides


@pytest.mark.parametrize("is_sorted", [True, False])
def test_segments_that_add_are_shared_out_only_if_they_are_apart(scheduled, is_sorted):
    starts = np.arange(0, 60001, 20, dtype=np.int32)
    if not is_sorted:
        starts[1000:] -= 19990
    signature = "starts: i32[M + 1], w: T[M], x: T[Z], out y: T[Z]"
    body = "axis r < M, j in range(starts[r], starts[r + 1]); y[j] += w[r] * x[j]"
    schedule = scheduled(signature, body, starts, small(3000), small(60000))
    assert schedule.launches[-1].grid == ("128",)


def test_a_large_array_is_cleared_by_all_threads(scheduled):
    signature, at = "at: i64[N], x: T[N], out y: T[300000]", np.array([5, 299999, 5])
    assert not scheduled(signature, "axis i < N; y[at[i]] += x[i]", at, small(3)).filled


def gpu_launches(signature, body, *shapes, dtype=np.float32):
    """Those of a call, which is only planned."""
    op = tilery.loads(f"kernel k({signature}) {{\n{body.replace('; ', chr(10))}\n}}").k
    arrays = tuple(np.empty(shape, dtype) for shape in shapes)
    return op.dispatcher.prepare(arrays, {}, "sim:sm_90").plan.launches


def test_a_gpu_s_grid_takes_any_number_of_rows():
    signature, body = (
        "x: T[M, N], b: T[N], out y: T[M, N]",
        "axis m < M, n < N; y[m, n] = x[m, n] + b[n]",
    )
    (launch,) = gpu_launches(signature, body, (300_000, 3000), 3000)
    assert max(launch.grid[1:]) <= 65535


def test_a_gpu_takes_one_launch_for_long_rows_and_for_a_short_product():
    body = "axis m < M, n < N; y[m, n] = softmax(x[m, n], n)"
    assert len(gpu_launches("x: T[M, N], out y: T[M, N]", body, (256, 8192))) == 1
    signature, body, _ = PRODUCTS["transposed"]
    assert len(gpu_launches(signature, body, (512, 512), (512, 512), dtype=np.float16)) == 1


@pytest.mark.parametrize("length", [40, 41])
def test_a_strided_store_that_adds_is_gathered_phase_by_phase(scheduled, length):
    signature = f"x: T[N], w: T[K], out y: T[{length}]"
    body = "axis i < N, k < K; y[2 * i + k - 1] += x[i] * w[k]"
    source = text(scheduled(signature, body, small(20), small(9)))
    assert "atomic" not in source and "& 1" not in source


@pytest.mark.parametrize(("start", "is_filled"), [("N", False), ("N + 1", True)])
def test_stores_to_stretches_of_an_axis_share_a_launch(scheduled, start, is_filled):
    body = f"axis m < M, n < N; y[m, n] = x[m, n]; y[m, {start} + n] = -x[m, n]"
    schedule = scheduled("x: T[M, N], out y: T[M, 2 * N] = 7", body, small(9, 33))
    assert (len(schedule.launches), bool(schedule.filled)) == (1, is_filled)


def test_a_rotation_divides_only_its_shift(scheduled):
    body = 'axis m < M, n < N; y[m, n] = x[m, n + by[m], border="wrap"]'
    by = np.array([0, -1, 70, -140, 33], np.int32)
    source = text(scheduled("x: T[M, N], by: i32[M], out y: T[M, N]", body, small(5, 70), by))
    assert not any("%" in line and "None" in line for line in source.splitlines())


def test_steps_of_a_stencil_move_whole_rows(scheduled):
    body = "axis i < H, j < W; u[i, j] = x[i, j]; for t in range(3) {; "
    body += "u[i, j] = u[i - 1, j] + u[i, j + 1] - u[i + 1, j - 2]; }; y[i, j] = u[i, j]"
    assert "reshape" not in text(scheduled("x: T[H, W], out y: T[H, W]", body, small(13, 50)))


def test_a_sum_that_needs_a_split_peak_is_split_once(scheduled):
    body = "axis i < N; y[i] = x[i] + sum(softmax(x[i], i) * x[i], i)"
    schedule = scheduled("x: T[N], out y: T[N]", body, small(2**21), tolerance=1e-5)
    assert all(len(launch.grid) == 1 for launch in schedule.launches)


def test_a_variance_takes_one_pass_and_keeps_its_digits(scheduled):
    x = (1e4 + RNG.normal(size=(9001, 300))).astype(np.float32)
    x[0, :100], x[:, 100:200] = 2e4, np.sort(x[:, 100:200], axis=0)
    body = "axis n < N, d < D; y[d] = mean((x[n, d] - mean(x[n, d], n)) ** 2, n)"
    schedule = scheduled("x: T[N, D], out y: T[D]", body, x, tolerance=1e-3)
    assert ["x:" in launch.source.split(",")[0] for launch in schedule.launches] == [True, False]


def test_a_variance_over_two_axes_may_have_empty_pieces(scheduled):
    body = "axis b < B, i < H, j < W, c < C; d = x[b, i, j, c] - mean(x[b, i, j, c], [i, j]); "
    body += "y[b, i, j, c] = d * rsqrt(mean(d * d, [i, j]))"
    signature, x = "x: T[B, H, W, C], out y: T[B, H, W, C]", small(2, 9, 1500, 200)
    assert len(scheduled(signature, body, x, tolerance=1e-5).launches) > 1


SCANS = {
    "both ways": ("y[m, n] = cumsum(v, n); z[m, n] = cumsum(v, n, reverse=true)", (1, 300001)),
    "both axes": ("y[m, n] = cumsum(v, n); z[m, n] = cumsum(v, m)", (9, 100000)),
    "in sums": (
        "y[m, 0] = max(cumsum(v, n), n); z[m, 0] = max(cumsum(v, n, reverse=true), n)",
        (2, 100001),
    ),
}


@pytest.mark.parametrize("name", SCANS)
def test_scans_that_run_other_ways_share_no_loop(scheduled, name):
    body, shape = SCANS[name]
    signature = "x: T[M, N], out y: T[M, N], out z: T[M, N]"
    scheduled(signature, f"axis m < M, n < N; v = x[m, n]; {body}", small(*shape))


DIVIDED = {
    "halves": "y[i] = x[i // 2]",
    "pairs": "y[i] = where(i % 2 == 0, -x[i + 1], x[i - 1]) * x[(i - 1) // 2]",
    "shifts": "y[i] = x[i >> 2] + x[i & 3]",
    "run-time strips": "y[i] = x[i // P] * x[i % P]",
    "blocks": "y[i] = x[i // 8 * 8] - x[i % 8]",
    "a sum": "y[i] = x[i] + sum(x[j // 2] * x[j] * x[j // 32], j)",
}


@pytest.mark.parametrize("length", [1, 160, 203])
@pytest.mark.parametrize("name", DIVIDED)
def test_an_axis_that_is_divided_is_strip_mined(scheduled, name, length):
    signature, body = "x: T[N], P: i64, out y: T[N]", f"axis i < N, j < N; {DIVIDED[name]}"
    schedule = scheduled(signature, body, small(length), 20)
    assert ("_strip" in text(schedule)) == (length > 1)


@pytest.mark.parametrize("divisor", [-7, 0, 1])
def test_strips_take_only_a_divisor_that_makes_them(scheduled, divisor):
    body = "axis i in range(3, N); y[i] = x[i // P + 9] * x[i % P + 9]"
    schedule = scheduled("x: T[N], P: i64, out y: T[N]", body, small(100), divisor)
    assert "_strip" not in text(schedule)


def test_strips_of_an_update_in_place_read_what_was_there(scheduled):
    schedule = scheduled("inout x: T[N]", "axis i < N; x[i] = x[i // 2] + x[i]", small(301))
    assert "_strip" in text(schedule)


def launches_that_scatter(schedule):
    return [launch for launch in schedule.launches if "atomic_add" in launch.source]


def test_scatters_share_their_copies_and_a_launch(scheduled):
    signature = "ends: i32[E, 2], x: T[E, 3], out y: T[50, 3], out counts: i32[50, 3]"
    body = (
        "axis e < E, c < 3; y[ends[e, 0], c] += x[e, c]; y[ends[e, 1], c] -= 2 * x[e, c]; "
        "counts[ends[e, 0], c] += 1"
    )
    ends = RNG.integers(-2, 53, (40_000, 2)).astype(np.int32)
    (launch,) = launches_that_scatter(scheduled(signature, body, ends, small(40_000, 3)))
    assert launch.grid != ("1",)


def test_scatters_whose_programs_would_meet_share_no_launch(scheduled):
    signature = "at: i32[E], x: T[E, D], out y: T[3000, D]"
    body = "axis e < E, d < D; y[at[e], d] += x[e, d]; y[at[e], D - 1 - d] += x[e, d]"
    at = RNG.integers(0, 9, 30).astype(np.int32)
    assert len(launches_that_scatter(scheduled(signature, body, at, small(30, 3000)))) == 2


@pytest.mark.parametrize("border", ["", ', border="clamp"', ', border="mirror"'])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_flat_offset_lets_no_index_wrap_into_the_array(scheduled, dtype, border):
    limits = np.iinfo(np.int32)
    near = [-2, -1, 0, 3, 4, 5, 9, 10, limits.min, limits.max, limits.max - 1, 2**31 // 5 + 1]
    near += [2**32, 2**32 + 1, -(2**32)] * (dtype is np.int64)
    rows, columns = (x.ravel().astype(dtype) for x in np.meshgrid(near, near))
    signature = "x: T[H, W], u: I[N], v: I[N], out y: T[N]"
    body = f"axis n < N; y[n] = exp(x[u[n] + 1, v[n] - 1{border}]) * exp(x[u[n], v[n]{border}])"
    schedule = scheduled(signature, body, small(5, 10, most=2), rows, columns, tolerance=1e-6)
    assert "x_flat" in text(schedule)


def test_peeled_stores_to_channels_share_a_launch(scheduled):
    reads = (f'y[i, j, {c}] = x[i, j - 1, border="mirror"] + {c} * x[i, j + 1]' for c in range(3))
    body = f"axis i < H, j < W; {'; '.join(reads)}"
    assert len(scheduled("x: T[H, W], out y: T[H, W, 3]", body, small(9, 300)).launches) == 2


def test_an_axis_that_a_sum_unrolls_is_unrolled_in_the_store(scheduled):
    body = "axis q < 9, i < N; v = x[q, i + q % 3 - 1]; y[q, i] = v - sum(v * (q // 3), q)"
    schedule = scheduled("x: T[9, N], out y: T[9, N]", body, small(9, 500))
    assert text(schedule).count("x[") == 9


@pytest.mark.parametrize("taps", ["k < 3", "k < K"])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_a_running_extreme_skips_nan(scheduled, kind, taps):
    x = small(200)
    x[RNG.random(200) < 0.5] = np.nan
    body = f"axis i < N, {taps}; y[i] = {kind}(x[i + k], k)"
    assert "where(" in text(scheduled("x: T[N], K: i64, out y: T[N]", body, x, 4))


@pytest.mark.parametrize("beside", ["0", "sum(cumsum(w[m, n], n, reverse=true), n)"])
@pytest.mark.parametrize("shape", [(300, 11), (3, 5000)])
def test_the_first_of_equal_extremes_wins_whichever_way_a_loop_runs(scheduled, shape, beside):
    x = small(*shape, most=2)
    x[RNG.random(shape) < 0.5], x[1], x[2] = np.nan, np.nan, -np.inf
    signature = "x: T[M, N], w: T[M, N], out y: T[M], out at: i64[M]"
    body = f"axis m < M, n < N; y[m] = {beside}; at[m] = argmax(x[m, n], n)"
    scheduled(signature, body, x, small(*shape))


@pytest.mark.parametrize(("outside", "is_narrow"), [(255, True), (256, False)])
def test_extremes_of_bytes_are_taken_as_bytes(scheduled, outside, is_narrow):
    body = f"axis i < N, k < 5; y[i] = max(x[i + k] else {outside}, k)"
    schedule = scheduled("x: u8[N], out y: i32[N]", body, small(99, dtype=np.uint8, most=256))
    assert (text(schedule).count("i32(") == 1) == is_narrow


def test_sums_of_channels_share_one_pass(scheduled):
    body = "axis i < H, j < W, c < 3; y[c] = sum(x[i, j, c], [i, j])"
    schedule = scheduled("x: T[H, W, 3], out y: T[3]", body, small(200, 300, 3))
    assert schedule.launches[0].source.count("x_flat[") == 3


def test_a_repeated_reduction_is_kept_though_it_reads_nothing(scheduled):
    body = "axis i < N; y[i] = x[i] + sum(i % 7, i)"
    assert len(scheduled("x: T[N], out y: T[N]", body, small(300_000)).launches) > 1


@pytest.mark.parametrize(("scale", "kept"), [(1, "i16"), (50, "i32"), (2**22, "i64")])
def test_integers_are_no_wider_than_their_values(scheduled, scale, kept):
    body = (
        "axis i < H, j < W, d in range(-2, 3); "
        f'rows[i, j] = sum(x[i, j + d, border="clamp"] * {scale}, d); '
        'y[i, j] = (sum(rows[i + d, j, border="clamp"], d) - 700) // 9 % 1001'
    )
    x = np.maximum(small(40, 50, dtype=np.uint8, most=256), np.uint8([0, 255]).repeat(25))
    assert f"k_rows: {kept}[" in text(scheduled("x: u8[H, W], out y: i64[H, W]", body, x))


@pytest.mark.parametrize(
    "index", ["a[i] - b[i]", "sum(where(k < 1, a[i], -b[i]), k)", "i64(c[i]) * 65536 + 2"]
)
def test_an_index_that_is_cast_to_i32_wraps(scheduled, index):
    signature = "x: T[P], a: i64[N], b: i64[N], c: i32[N], K: i64, out y: T[N]"
    a, b, c = np.full(40, 2**31 + 1), np.full(40, 2**31 - 1), np.full(40, 65536, np.int32)
    x = np.arange(1, 20, dtype=np.float32)
    scheduled(signature, f"axis i < N, k < K; y[i] = x[i32({index})]", x, a, b, c, 2)


def test_stores_of_a_loop_that_divide_an_index_take_turns(scheduled):
    body = "axis i < N; for t in range(3) {; y[t, i] = x[i // 2]; y[t, i, mask=x[i] > 0] = 1; }"
    assert len(scheduled("x: T[N], out y: T[3, N]", body, small(100)).launches) == 1


@pytest.mark.parametrize("rows", [1, 62, 64])
def test_the_heads_of_rows_in_registers_need_no_mask(scheduled, rows):
    schedule = scheduled(
        "a: T[M, D], b: T[N, D], out y: T[M, N]",
        "axis i < M, j < N, d < D; y[i, j] = sum(abs(a[i, d] - b[j, d]), d)",
        small(512 + rows, 40),
        small(500, 40),
    )
    assert "minimum(i, M" in text(schedule)


def test_heads_of_rows_may_lie_on_a_diagonal(scheduled):
    body = "axis i < M, j < N, d < D; y[i, j] = sum(abs(a[i, i, d] - b[j, d]), d)"
    signature = "a: T[M, M, D], b: T[N, D], out y: T[M, N]"
    assert "minimum(i, M" in text(scheduled(signature, body, small(201, 201, 40), small(500, 40)))


def test_a_total_of_running_sums_is_scanned_once(scheduled):
    signature = "x: T[M, N], out y: T[N]"
    body = "axis i < M, j < N; y[j] = sum(cumsum(x[i, j], j), i)"
    source = text(scheduled(signature, body, small(30, 100)))
    assert "\n    sum_part = cumsum(" in source
    # Here the rows that count depend on the place in the scan.
    scheduled(signature, body.replace("i < M, j < N", "j < N, i < j"), small(30, 100))


def test_an_index_equals_only_its_own_number(scheduled):
    labels = np.array([0, 199, 70, -1, 2**32 + 5, 5 - 2**32, 2**63 - 1, -(2**63)])
    body = "axis m < M, n < N; y[m, n] = where((n == at[m]) | (x[m, n] > 2), x[m, n], n != at[m])"
    scheduled("x: T[M, N], at: i64[M], out y: T[M, N]", body, small(8, 200), labels)


def test_recurrences_along_rows_run_side_by_side(scheduled):
    body = "axis m < M; s = 0.0; for t in range(N) {; s = x[m, t] - s; y[m, t] = s; }"
    assert "arange(" in text(scheduled("x: T[M, N], out y: T[M, N]", body, small(300, 500)))
