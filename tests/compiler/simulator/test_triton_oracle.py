"""Triton's PTX is right on real GPUs, so the simulator must find it right and raise no alarm."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("triton.backends.nvidia")

from support import triton_kernels as kernels
from support.triton_oracle import Described, aligned, run
from tilery_compiler.targets.nvidia.simulator.profile import Cost, profiling

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
chips = pytest.mark.parametrize("chip", [80, 90])


def normal(rng, *shape, dtype=np.float32):
    return aligned(rng.standard_normal(shape).astype(dtype))


def blank(*shape, dtype=np.float32):
    return aligned(np.full(shape, 77, dtype))


def softmax(x):
    x = x.astype(np.float64)
    return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


@pytest.mark.parametrize(
    ("chip", "dtype", "n"), [(80, "f4", 1001), (80, "f2", 4000), (90, BF16, 4000), (80, "i1", 999)]
)
def test_add(rng, chip, dtype, n):
    x, y = (aligned((20 * rng.standard_normal(n)).astype(dtype)) for _ in "xy")
    out = blank(n, dtype=dtype)
    run(kernels.add, chip, [-(-n // 1024)], x, y, out, n, BLOCK=1024)
    assert_array_equal(out, x + y)


@pytest.mark.parametrize(("chip", "warps", "blocks"), [(80, 1, 1), (80, 8, 1), (90, 4, 2)])
def test_softmax(rng, chip, warps, blocks):
    x, out = normal(rng, 37, 1000), blank(37, 1000)
    settings = {"BLOCK": 1024, "num_warps": warps, "num_ctas": blocks}
    made = run(kernels.softmax, chip, [37], x, out, 1000, **settings)
    assert ("ld.shared::cluster" in made.ptx) == (blocks > 1)
    assert_allclose(out, softmax(x), rtol=2e-6)


@pytest.mark.parametrize(("chip", "dtype", "blocks"), [(80, "f4", 1), (90, "f2", 1), (90, "f4", 4)])
def test_transpose(rng, chip, dtype, blocks):
    x, out = normal(rng, 80, 144, dtype=dtype), blank(144, 80, dtype=dtype)
    run(kernels.transpose, chip, [2, 3], x, out, 80, 144, BLOCK=64, num_ctas=blocks)
    assert_array_equal(out, x.T)


def test_scan_sort_argmax_and_histogram(rng):
    x = aligned(rng.integers(-999, 999, 256, np.int32))
    sums, ordered, largest, counts = (blank(n, dtype=np.int32) for n in (256, 256, 1, 64))
    run(kernels.order, 80, [1], x, sums, ordered, largest, counts, BLOCK=256)
    assert_array_equal(sums, x.cumsum())
    assert_array_equal(ordered, np.sort(x))
    assert_array_equal(counts, np.bincount(x & 63, minlength=64))
    assert largest[0] == x.argmax()


@chips
def test_atomics_and_a_lock(rng, chip):
    x = aligned(rng.integers(-50, 50, 5 * 256).astype(np.float32))
    bins, top, lock, total = (aligned(np.zeros(8, dtype)) for dtype in ("i4", "f4", "i4", "f4"))
    run(kernels.atomics, chip, [5], x, bins, top, lock, total, BLOCK=256)
    assert_array_equal(bins, np.bincount(x.astype(int) & 7))
    assert (top[0], lock[0], total[0]) == (x.max(), 0, x.sum())


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8"])
def test_integers(rng, dtype):
    limits = np.iinfo(dtype)
    a, b = (aligned(rng.integers(limits.min + 1, limits.max, 128, dtype)) for _ in "ab")
    b[::2] >>= limits.bits // 2
    b[b == 0] = 3
    out = blank(12, 128, dtype=dtype)
    run(kernels.integers, 80, [1], a, b, out, N=128)

    def quotient(x, y):
        return (x - np.fmod(x, y)) // y

    expected = [a + b, a - b, a * b, quotient(a, b), np.fmod(a, b), a << (b & 7), a >> (b & 7)]
    expected += [np.minimum(a, b), np.maximum(a, b), a ^ ~b]
    expected += [np.where(a < b, quotient(a, 7), np.fmod(b, 5)), (a >> 2) & 7]
    assert_array_equal(out, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-6), ("f8", 1e-15)])
def test_floats_through_libdevice(rng, dtype, tolerance):
    x, y = (aligned(5 * normal(rng, 128, dtype=dtype)) for _ in "xy")
    out = blank(9, 128, dtype=dtype)
    run(kernels.floats, 80, [1], x, y, out, N=128)
    a, b = x.astype(np.longdouble), y.astype(np.longdouble)
    expected = [a * b - a, a / b, np.sqrt(abs(a)), np.exp(a), np.log(abs(a))]
    expected += [np.floor(a), np.ceil(a), np.maximum(a, b), list(map(math.erf, x))]
    assert_allclose(out, np.array(expected, np.float64), rtol=tolerance)


def test_sines_of_huge_angles(rng):
    """Their reduction needs tables, local memory, carries and loops that differ between lanes."""
    x, out = aligned(np.float32(10 ** rng.uniform(-2, 30, 128))), blank(2, 128)
    run(kernels.waves, 80, [1], x, out, N=128)
    assert_allclose(out, [np.sin(x.astype("f8")), np.cos(x.astype("f8"))], rtol=3e-7)


@pytest.mark.parametrize(
    ("chip", "source", "result"),
    [
        *((80, "f4", result) for result in ("f2", BF16, "i4", "i1")),
        *((90, "f4", result) for result in (E4M3, E5M2)),
        *((90, source, "f2") for source in (E4M3, E5M2, "i8")),
        (80, BF16, "f8"),
    ],
)
def test_conversions(rng, chip, source, result):
    x = aligned(rng.uniform(-120, 120, 512).astype(source))
    out = blank(512, dtype=result)
    run(kernels.convert, chip, [1], x, out, N=512)
    assert_array_equal(out.astype("f8"), x.astype(result).astype("f8"))


@pytest.mark.parametrize(
    ("chip", "dtype", "sums", "settings", "instruction"),
    [
        (80, "f2", "f4", {}, "m16n8k16.row.col.f32.f16"),
        (80, "f2", "f2", {"TB": True}, "m16n8k16.row.col.f16.f16"),
        (
            80,
            BF16,
            "f4",
            {"TA": True, "num_warps": 8, "num_stages": 4},
            "m16n8k16.row.col.f32.bf16",
        ),
        (80, "f4", "f4", {"BK": 16}, "m16n8k8.row.col.f32.tf32"),
        (80, "i1", "i4", {"TB": True}, "m16n8k32.row.col.satfinite.s32.s8"),
        (89, E4M3, "f4", {"TB": True}, "m16n8k32.row.col.f32.e4m3"),
        (90, "f2", "f4", {}, "m64n64k16.f32.f16"),
        (90, "f2", "f4", {"BN": 128, "BK": 64, "TA": True}, "m64n128k16.f32.f16"),
        (90, "f2", "f2", {"BN": 16, "BK": 16}, "m64n16k16.f16.f16"),
        (90, BF16, "f4", {"BM": 128, "BN": 32, "TB": True, "num_warps": 8}, "m64n32k16.f32.bf16"),
        (90, "f2", "f4", {"BM": 128, "num_ctas": 2}, "%cluster_ctarank"),
        (90, "f4", "f4", {"TB": True}, "m64n64k8.f32.tf32"),
        (90, "i1", "i4", {"BK": 64}, "m64n64k32.s32.s8"),
        (90, E5M2, "f4", {"TB": True}, "m64n64k32.f32.e5m2"),
    ],
)
def test_matmul(rng, chip, dtype, sums, settings, instruction):
    """Small whole numbers make every product and sum exact."""
    settings = {"BM": 64, "BN": 64, "BK": 32, "TA": False, "TB": False} | settings
    m, n, k = 80, 144, 176
    a, b = rng.integers(-3, 4, (m, k)), rng.integers(-3, 4, (k, n))
    left = aligned((a.T if settings["TA"] else a).astype(dtype))
    right = aligned((b.T if settings["TB"] else b).astype(dtype))
    c, grid = blank(m, n, dtype=sums), [-(-m // settings["BM"]), -(-n // settings["BN"])]
    made = run(kernels.matmul, chip, grid, left, right, c, m, n, k, **settings)
    assert instruction in made.ptx
    assert_array_equal(c, a @ b)


def test_tritons_swizzles_have_no_bank_conflicts(rng):
    (a, b), c = normal(rng, 2, 128, 128, dtype="f2"), blank(128, 128)
    settings = {"BM": 64, "BN": 64, "BK": 32, "TA": False, "TB": False}
    with profiling() as profile:
        run(kernels.matmul, 80, [2, 2], a, b, c, 128, 128, 128, **settings)
    assert profile.total("shared").taken == profile.total("shared").needed > 0
    # Four programs read half of each factor, and write a quarter of the result.
    sectors = (2 * a.nbytes + 2 * b.nbytes + c.nbytes) // 32
    assert profile.total("global") == Cost(sectors, sectors)


@chips
def test_attention(rng, chip):
    q, k, v = (normal(rng, 192, 32, dtype="f2") for _ in "qkv")
    out = blank(192, 32, dtype="f2")
    run(kernels.attention, chip, [3], q, k, v, out, 192, BM=64, BN=64, D=32)
    assert_allclose(out, softmax(q.astype("f8") @ k.T.astype("f8")) @ v.astype("f8"), atol=3e-3)


@pytest.mark.parametrize(
    ("bm", "bn", "bk", "blocks"), [(64, 64, 32, 1), (64, 128, 16, 1), (128, 64, 64, 2)]
)
def test_matmul_through_tensor_maps(rng, bm, bn, bk, blocks):
    m, n, k = 75, 136, 200
    a, b = (aligned(rng.integers(-3, 4, shape).astype("f2")) for shape in ((m, k), (k, n)))
    c = blank(m, n, dtype="f2")
    described = Described(a, (bm, bk)), Described(b, (bk, bn)), Described(c, (bm, bn))
    grid, settings = [-(-m // bm), -(-n // bn)], {"BM": bm, "BN": bn, "BK": bk, "num_ctas": blocks}
    with profiling() as profile:
        made = run(kernels.described_matmul, 90, grid, *described, k, **settings)
    assert profile.total("global").needed >= (a.nbytes + b.nbytes + c.nbytes) // 32
    assert "cp.async.bulk.tensor.2d" in made.ptx
    assert "stmatrix.sync.aligned.m8n8.x4.shared.b16" in made.ptx
    assert_array_equal(c, a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("padding", [0, np.nan])
def test_a_tensor_map_pads_and_adds(rng, padding):
    x, out = normal(rng, 3, 13, 12), normal(rng, 3, 20, 12)
    expected = out + (np.pad(x, ((0, 0), (8, 0), (0, 0)), constant_values=padding)[:, :20] + 1)
    described = Described(x, (1, 8, 16), padding != 0), Described(out, (1, 8, 16))
    run(kernels.described_update, 90, [3, 3], *described)
    assert_array_equal(out, expected)
