"""The scheduler's rules for GPUs. `make gpu-sweep` tries them on all of the benchmark's kernels."""

import math

import numpy as np
import pytest

import tilery
from support.gpu import GPUS, aligned, capability
from tilery_compiler.targets.nvidia.assemble import to_cubin
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.simulator.profile import profiling

RNG = np.random.default_rng(0)


def op_of(signature, body):
    return tilery.loads(f"kernel k({signature}) {{\n{body.replace('; ', chr(10))}\n}}").k


def planned(op, *arrays):
    """The launches of a call on sm_90, and their text. A shape stands for an array of `f32`."""
    arrays = tuple(np.empty(x, np.float32) if isinstance(x, tuple) else x for x in arrays)
    plan = op.dispatcher.prepare(arrays, {}, "sim:sm_90").plan
    return plan.launches, "".join(x.source for x in plan.scheduled[0].schedule.launches)


def agree(op, *arguments, target="sim:sm_80", tolerance=0):
    results = []
    for each in (target, "interpreter"):
        with tilery.target(each):
            returned = op(*arguments)
        results.append(returned if isinstance(returned, tuple) else [returned])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def whole(*shape, dtype=np.float32):
    return aligned(RNG.integers(0, 4, shape).astype(dtype))


def threads(launch):
    return math.prod(launch.grid) * launch.options.num_warps * 32


def test_short_rows_share_a_program():
    op = op_of("x: T[M, N], out y: T[M, N]", "axis m < M, n < N; y[m, n] = softmax(x[m, n], n)")
    (launch,), _ = planned(op, (1 << 16, 32))
    assert math.prod(launch.grid) <= (1 << 16) // 16


@pytest.mark.parametrize("shape", [(20000, 500), (1 << 22, 2), (4096, 4096)])
def test_a_sum_down_columns_has_threads_for_the_whole_device(shape):
    op = op_of("x: T[M, N], out y: T[N]", "axis m < M, n < N; y[n] = sum(x[m, n], m)")
    (first, *_), _ = planned(op, shape)
    assert threads(first) >= 132 * 256


def test_a_long_reduction_within_one_tile_of_another_is_split():
    body = "axis n < N, q < Q, l < L, d < D; y[n] = max(min(sum(a[q, d] * x[n, l, d], d), l), q)"
    op = op_of("a: T[Q, D], x: T[N, L, D], out y: T[N]", body)
    (first, *_), _ = planned(op, (16, 64), (100, 300, 64))
    assert math.prod(first.grid) >= 66
    a, x = whole(16, 16), whole(20, 70, 16)
    assert planned(op, a, x)[0][1:]
    agree(op, a, x)


def test_a_short_sum_of_long_ones_is_split():
    body = "axis k < 5, m < M, n < N; y[k] = sum(w[m + k] * sqrt(sum(x[m, n], n)), m)"
    launches, _ = planned(op_of("x: T[M, N], w: T[M], out y: T[5]", body), (2000, 800), (2000,))
    assert max(map(threads, launches)) >= 132 * 128


def test_a_thin_product_is_split():
    signature = "a: T[M, K], b: T[K, N], out c: T[M, N]"
    op = op_of(signature, "axis m < M, n < N, k < K; c[m, n] = sum(a[m, k] * b[k, n], k)")
    (first, _), text = planned(op, (64, 1 << 16), (1 << 16, 64))
    assert "dot(" in text and math.prod(first.grid) >= 132


def test_a_wide_stencil_does_not_spill():
    read = 'x[i + a - 2, j + b - 2, c, border="clamp"]'
    body = f"axis i < H, j < W, c < 3, a < 5, b < 5; y[i, j, c] = sum(w[a, b] * {read}, [a, b])"
    op = op_of("x: u8[H, W, 3], w: f32[5, 5], out y: u8[H, W, 3]", body)
    (launch,), _ = planned(op, np.empty((1080, 1920, 3), np.uint8), (5, 5))
    assert not to_cubin(launch.variant().compilation.loadable, Chip(90)).spilled_bytes


def test_neighbouring_threads_take_neighbouring_pixels():
    body = "axis i < N; y[i] = x[i, 0] + x[i, 1] + x[i, 2]"
    with profiling() as profile:
        agree(op_of("x: T[N, 3], out y: T[N]", body), whole(1 << 17, 3))
    # Each of three loads moves all the sectors of its pixels, and no more.
    loads = (x for at, x in profile.costs.items() if (at.space, at.verb) == ("global", "load"))
    assert sum(cost.taken for cost in loads) == 3 * (3 << 17) // 8


def test_each_tap_of_a_filter_s_gradient_has_programs_of_its_own():
    terms = "sum(g[f, i] * x[c, i + r - 1], i)"
    body = f"axis f < F, c < C, r < 3, i < N; y[f, c, r] = {terms}"
    op = op_of("g: T[F, N], x: T[C, N], out y: T[F, C, 3]", body)
    assert planned(op, (64, 4096), (64, 4096))[1].count("dot(") == 1


@pytest.mark.parametrize(
    ("size", "statement"),
    [("M", "y[r] = max(x[j], j)"), ("M", "y[r] = mean(x[j], j)"), ("Z", "y[j] = softmax(x[j], j)")],
)
def test_short_segments_share_a_program(size, statement):
    body = f"axis r < M, j in range(starts[r], starts[r + 1]); {statement}"
    op = op_of(f"starts: i32[M + 1], x: T[Z], out y: T[{size}]", body)
    starts = np.cumsum([3, *RNG.integers(0, 9, 200), 70, 0], dtype=np.int32)
    (launch,), _ = planned(op, starts, x := whole(starts[-1] + 2))
    assert math.prod(launch.grid) <= 32
    agree(op, starts, x, tolerance=1e-6)


@pytest.mark.parametrize("index", ["minimum(maximum(i - 2, 0), N - 5)", "(i - 2) % (N - 4)"])
def test_only_the_ends_of_a_scatter_to_borders_are_left_to_one_thread(index):
    op = op_of("x: T[N], out y: T[N - 4]", f"axis i < N; y[{index}] += x[i]")
    launches, _ = planned(op, x := whole(1000))
    assert max(map(threads, launches)) >= 128
    agree(op, x)


ATTENTION = "q: T[S, 16], k: T[L, 16], v: T[L, 16], out o: f32[S, 16], out peak: f32[S]"
RANGES = {"j < i + 1": GPUS[-1], "j in range(i - 140, minimum(i - 3, L))": GPUS[0]}


@pytest.mark.parametrize(("keys", "target"), RANGES.items())
def test_attention_masks_only_the_tiles_at_its_edges(target, keys):
    op = op_of(
        ATTENTION,
        f"axis i < S, {keys}, d < 16, e < 16; scores = sum(q[i, d] * k[j, d], d) / 3; "
        "o[i, e] = sum(T(softmax(scores, j)) * v[j, e], j); peak[i] = max(scores, j)",
    )
    arrays = [aligned(RNG.normal(size=(n, 16)).astype(np.float16)) for n in (230, 270, 270)]
    _, text = planned(op, *arrays)
    inner = text.partition("for j_start")[2].partition("for j_edge")[0]
    assert "exp2(" in inner and "where(" not in inner
    agree(op, *arrays, target=target, tolerance=2e-3)


@pytest.mark.parametrize("target", GPUS)
def test_a_product_with_one_narrow_side_keeps_the_other_s_bits_on_tensor_cores(target):
    signature = "a: f32[M, K], b: f16[K, N], out c: f32[M, N]"
    op = op_of(signature, "axis m < M, n < N, k < K; c[m, n] = sum(a[m, k] * b[k, n], k)")
    a, b = RNG.normal(size=(32, 48)).astype(np.float32), 1 + whole(48, 32, dtype=np.float16)
    a[0], a[1, 0], a[2, 0], a[3, 0], b[5, 5] = 1, -np.inf, np.nan, 0, np.inf
    with np.errstate(invalid="ignore"):
        agree(op, a, b, target=target, tolerance=2e-5)
    (launch,) = op.dispatcher.prepare((a, b), {}, f"cuda:sm_{capability(target)}").plan.launches
    assert ".tf32" in launch.variant().compilation.loadable


WINDOW = "axis f < F, c < C, i < H, j < W, di < 3, dj < 3"
PIXEL = "x[c, i + di - 1, j + dj - 1]"
CONVOLUTIONS = {
    "image": ("w: T[F, C, 3, 3], out y: T[F, H, W]", "y[f, i, j]", "w[f, c, di, dj], [c, di, dj]"),
    "filters": ("w: T[F, H, W], out y: T[F, C, 3, 3]", "y[f, c, di, dj]", "w[f, i, j], [i, j]"),
}


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("made", "channels"), [("image", 256), ("image", 200), ("filters", 256)])
def test_a_convolution_copies_its_image_with_the_channels_last(target, made, channels):
    others, element, rest = CONVOLUTIONS[made]
    op = op_of(f"x: T[C, H, W], {others}", f"{WINDOW}; {element} = sum({PIXEL} * {rest})")
    shapes = (channels, 11, 16), (64, channels, 3, 3) if made == "image" else (64, 11, 16)
    x, w = (aligned(RNG.integers(-1, 2, shape).astype(np.float16)) for shape in shapes)
    agree(op, x, w, target=target)
    launches, text = planned(op, x, w)
    assert "k_x_packed: f16[H, W, C]" in text
    (product,) = (ptx for x in launches if "mma" in (ptx := x.variant().compilation.text("ptx")))
    assert "ld.global" not in product


@pytest.mark.parametrize("target", ["cpu", GPUS[0]])
def test_a_reduction_over_an_axis_and_a_short_one_that_moves_with_it(target):
    axes = "axis i < N, j in range(i // 4 * 4, minimum(N, i // 4 * 4 + 4)), c < C"
    op = op_of(
        "x: T[C, const N, N], out y: T[C]", f"{axes}; y[c] = min(x[c % 3, i - c, j], [i, j])"
    )
    agree(op, whole(769, 4, 4) - 2, target=target)
