"""Single instructions on edge values, against Python's integers and exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from numpy import float32, inf, int32, nan, uint32
from numpy.testing import assert_array_equal

from support.ptx_text import lanewise, run


def u32(*values):
    return np.array([value % 2**32 for value in values], uint32)


@pytest.mark.parametrize(
    ("instruction", "operands", "expected"),
    [
        ("shl.b32", [(1, 1, 3), (31, 32, 999)], (2**31, 0, 0)),
        ("shr.s32", [(-8, -8, 8), (1, 40, 40)], (-4, -1, 0)),
        ("shf.l.wrap.b32", [(0x8000_0000,), (1,), (33,)], (3,)),
        ("shf.r.clamp.b32", [(5, 5), (7, 7), (40, 1)], (7, 0x8000_0002)),
        ("div.s32", [(-7, 7), (2, -2)], (-3, -3)),
        ("rem.s32", [(-7, 7), (2, -2)], (-1, 1)),
        ("bfe.u32", [(0xABCD,) * 3, (4, 28, 4), (8, 8, 0)], (0xBC, 0, 0)),
        ("bfe.s32", [(0xABCD, -1), (4, 30), (8, 8)], (-0x44, -1)),
        ("bfi.b32", [(0xFF, 0xFF), (0, 0), (4, 30), (4, 8)], (0xF0, 0xC000_0000)),
        ("prmt.b32", [(0x8433_2211,), (0x8877_6655,), (0x5140, 0x8B03)], (0x6622_5511, 0xFF_1184)),
        ("clz.b32", [(0, 1, -1)], (32, 31, 0)),
        ("bfind.s32", [(0, -1, -2, 9)], (-1, -1, 0, 3)),
        ("brev.b32", [(1, 0x1234)], (2**31, 0x2C48_0000)),
        ("dp4a.s32.u32", [(0xFF02,), (0xFF03,), (10,)], (10 + 6 - 255,)),
        ("cvt.sat.u8.s32", [(-5, 300, 7)], (0, 255, 7)),
        ("cvt.s32.s8", [(0x180, 0x17F)], (-128, 127)),
    ],
)
def test_bits(instruction, operands, expected):
    sources = ", ".join(f"%{place + 1}" for place in range(len(operands)))
    result = lanewise(f"{instruction} %0, {sources};", "u32", *(u32(*o) for o in operands))
    assert_array_equal(result, u32(*expected))


def test_a_logic_table(rng):
    a, b, c = rng.integers(0, 2**32, (3, 32), uint32)
    table = (0xF0 & 0xCC) ^ ~0xAA & 0xFF
    assert_array_equal(lanewise(f"lop3.b32 %0, %1, %2, %3, {table};", "u32", a, b, c), a & b ^ ~c)


@pytest.mark.parametrize("type", ["s16", "u32", "s32", "u64", "s64"])
def test_high_products(rng, type):
    bits, dtype = int(type[1:]), np.dtype(f"{type[0].replace('s', 'i')}{int(type[1:]) // 8}")
    limits = np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 64), dtype, endpoint=True)
    a[:3], b[:3] = (limits.min, limits.max, limits.min), (limits.min, limits.max, limits.max)
    expected = [x * y >> bits for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert lanewise(f"mul.hi.{type} %0, %1, %2;", type, a, b).tolist() == expected


@pytest.mark.parametrize(("name", "sign"), [("add", 1), ("sub", -1)])
def test_carries_pass_through_three_words(rng, name, sign):
    edges = np.array([0, 1, 2**63, 2**64 - 1], np.uint64)
    low, middle, high = (rng.choice(edges, (2, 128)) for _ in range(3))
    body = f"{name}.cc.u64 %0, %1, %2; {name}c.cc.u64 %0, %3, %4; {name}c.u64 %0, %5, %6;"
    a, b = low.astype(object) + (middle.astype(object) << 64) + (high.astype(object) << 128)
    assert_array_equal(lanewise(body, "u64", *low, *middle, *high), (a + sign * b >> 128) % 2**64)


def rounded(exact, dtype, mode):
    """Chooses among the neighbours of a near value."""
    near = dtype(float(exact))
    around = np.nextafter(near, dtype(-inf)), near, np.nextafter(near, dtype(inf))
    if mode == "rn":
        return min(around, key=lambda x: (abs(Fraction(float(x)) - exact), x.tobytes()[0] % 2))
    if mode == "rm" or (mode == "rz" and exact > 0):
        return max(x for x in around if Fraction(float(x)) <= exact)
    return min(x for x in around if Fraction(float(x)) >= exact)


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [(np.float16, "rn"), (np.float64, "rn"), *((float32, m) for m in ("rn", "rz", "rm", "rp"))],
)
def test_multiply_add_rounds_once(rng, dtype, mode):
    a, b, c = rng.standard_normal((3, 256)).astype(dtype)
    c[:64] = -(a * b)[:64]
    # These products lie midway between two floats, and a tiny addend breaks the tie.
    digits = np.finfo(dtype).nmant + 1
    a[64:66], b[64:66] = 1 + 2.0 ** -(digits // 2), 1 + 2.0 ** -(digits - digits // 2)
    c[64:66] = np.array([1, -1]) * np.finfo(dtype).smallest_normal
    exact = [Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in np.array([a, b, c]).T.tolist()]
    type = f"f{8 * a.itemsize}"
    result = lanewise(f"fma.{mode}.{type} %0, %1, %2, %3;", type, a, b, c)
    assert_array_equal(result, [rounded(x, dtype, mode) for x in exact])


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
def test_directed_conversions(rng, mode):
    x, whole = rng.standard_normal(64, float32), rng.integers(-(2**31), 2**31, 64, int32)
    expected = [rounded(Fraction(value), np.float16, mode) for value in x.tolist()]
    assert_array_equal(lanewise(f"cvt.{mode}.f16.f32 %0, %1;", "f16", x), expected)
    expected = [rounded(Fraction(value), float32, mode) for value in whole.tolist()]
    assert_array_equal(lanewise(f"cvt.{mode}.f32.s32 %0, %1;", "f32", whole), expected)


@pytest.mark.parametrize(
    ("instruction", "result", "operands", "expected"),
    [
        ("cvt.rzi.s32.f32", "s32", [(nan, inf, -3e9, -1.9)], (0, 2**31 - 1, -(2**31), -1)),
        ("cvt.rni.u32.f32", "u32", [(0.5, 1.5, 2.5, -4)], (0, 2, 2, 0)),
        ("cvt.rna.tf32.f32", "f32", [(1 + 2**-11, 1 + 2**-12)], (1 + 2**-10, 1)),
        ("cvt.rn.f16x2.f32", "f16x2", [(1,), (2,)], (2, 1)),
        ("cvt.rn.satfinite.e4m3x2.f32", "e4m3x2", [(1e9, nan), (-inf, 17)], (-448, 448, 16, nan)),
        ("max.f32", "f32", [(nan, 1, -0.0), (2, nan, 0.0)], (2, 1, 0.0)),
        ("min.NaN.f32", "f32", [(nan, 0.0), (2, -0.0)], (nan, -0.0)),
        ("mul.ftz.f32", "f32", [(1e-40, -1e-20), (1e20, 1e-20)], (0.0, -0.0)),
        ("add.sat.f32", "f32", [(nan, 3, -3), (0, 0, 0)], (0, 1, 0)),
        ("div.approx.f32", "f32", [(1e38, 1), (2e38, 4)], (0, 0.25)),
        ("copysign.f32", "f32", [(-1,), (3,)], (-3,)),
    ],
)
def test_floats(instruction, result, operands, expected):
    sources = ", ".join(f"%{place + 1}" for place in range(len(operands)))
    values = lanewise(f"{instruction} %0, {sources};", result, *map(float32, operands))
    assert list(map(repr, values.astype(float).tolist())) == [repr(float(x)) for x in expected]


LANES = np.arange(64, dtype=uint32)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.bfly.b32 %0, %1, 5, 31, -1;", LANES ^ 5),
        ("shfl.sync.up.b32 %0, %1, 3, 0, -1;", np.where(LANES % 32 < 3, LANES, LANES - 3)),
        ("shfl.sync.down.b32 %0, %1, 3, 0x181F, -1;", np.where(LANES % 8 > 4, LANES, LANES + 3)),
        ("shfl.sync.idx.b32 %0, %1, 2, 0x1C1F, -1;", LANES // 4 * 4 + 2),
        ("redux.sync.add.u32 %0, %1, -1;", np.repeat([496, 1520], 32)),
        ("setp.lt.u32 %p0, %1, 35; vote.sync.ballot.b32 %0, %p0, -1;", u32(-1, 7).repeat(32)),
        ("setp.lt.u32 %p0, %1, 35; bar.red.popc.u32 %0, 0, %p0;", 35),
        ("elect.sync _|%p0, -1; selp.u32 %0, 1, 0, %p0;", LANES % 32 == 0),
        ("st.shared.u32 [smem], 0; bar.sync 0; atom.shared.add.u32 %0, [smem], 2;", 2 * LANES),
        (
            "mov.u32 %0, 0; more: add.u32 %0, %0, 3; setp.lt.u32 %p0, %0, %1; @%p0 bra more;",
            np.maximum(3, (LANES + 2) // 3 * 3),
        ),
    ],
)
def test_threads_together(body, expected):
    assert_array_equal(lanewise(body, "u32", LANES), expected)


def test_a_short_asynchronous_copy_fills_zeros():
    source, out = np.arange(1, 7, dtype=np.uint8), np.ones(16, np.uint8)
    body = """setp.ne.u32 %p0, %t, 0; @%p0 ret;
        cp.async.cg.shared.global [smem], [%a0], 16, 6; cp.async.wait_all;
        ld.shared.v2.b64 {%d0, %d1}, [smem]; st.v2.b64 [%a1], {%d0, %d1};"""
    run(body, source, out)
    assert out.tolist() == [1, 2, 3, 4, 5, 6] + [0] * 10
