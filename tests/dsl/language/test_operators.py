import operator

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import tilery.language as tl
from support.tile_kernels import assert_same, compute, lowered, python_cell
from tilery_compiler.ir import ops
from tilery_compiler.ir.types import DTYPES

PROMOTIONS = """
    f64(a) + f32(a): f64,   f16(a) / f16(a): f32,   bf16(a) % bf16(a): f32,  f16(a) + bf16(a): f16,
    f16(a) * i64(a): f16,   bf16(a) + bf16(a): bf16,  bf16(a) + i8(a): f32,  i64(a) / i64(a): f32,
    f8e4m3(a) + f8e5m2(a): f16,  f8e5m2(a) + f8e5m2(a): f8e5m2,  bf16(a) + f8e5m2(a): f32,
    i8(a) + i8(a): i8,      i8(a) + u8(a): u8,      i16(a) + u8(a): i16,     i64(a) + u32(a): i64,
    bool(a) + bool(a): bool,  bool(a) + i8(a): i8,  bool(a) + 1: i32,        u8(a) + 200: u8,
    f16(a) * 0.3: f16,      f16(a) / 2: f32,        i8(a) * 0.5: f32,        a * 1e300: f64,
    to_tensor(2**31): u32,  to_tensor(2**32): i64,  to_tensor(2**63): u64,   program_id(0): i64,
    sum(i8(a)): i32,        sum(bool(a)): u32,      sum(f16(a)): f16,        max(bf16(a)): f32,
    min(u8(a)): i32,        exp(f16(a)): f16,       argmax(f64(a)): i32,     i8(a) << i64(a): i64
"""


@pytest.mark.parametrize("case", [case.strip() for case in PROMOTIONS.split(",")])
def test_result_types(case):
    expression, expected = case.split(": ")
    assert compute(expression, a=np.int32([1, 2])).dtype == DTYPES[expected].numpy


@pytest.mark.parametrize("symbol", ["+", "-", "*", "&", "|", "^", "<", "<=", ">", ">=", "==", "!="])
def test_operators_broadcast_as_numpy_does(symbol, rng):
    a, b = rng.integers(-128, 127, (3, 1), np.int8), rng.integers(-128, 127, 5, np.int8)
    assert_same(compute(f"a {symbol} b", a=a, b=b), eval(f"a {symbol} b"))
    assert_same(compute(f"7 {symbol} b", b=b), eval(f"7 {symbol} b"))


def test_division_truncates_and_never_traps():
    a, b = np.int32([11, -11, 11, -11, 5, -(2**31)]), np.int32([4, 4, -4, -4, 0, -1])
    assert compute("a // b", a=a, b=b).tolist() == [2, -2, -2, 2, 0, -(2**31)]
    assert compute("a % b", a=a, b=b).tolist() == [3, -3, 3, -3, 5, 0]


def test_float_remainder_is_fmod(rng):
    a = np.float32([1, 6, -7.5, 3, np.inf, 2, *rng.normal(0, 100, 50)])
    b = np.float32([0.1, 3, 2, np.inf, 2, 0, *rng.normal(0, 1, 50)])
    with np.errstate(invalid="ignore"):
        assert_same(compute("a % b", a=a, b=b), np.fmod(a, b))


def test_bools_are_one_bit_integers():
    a, b = np.array([[False], [True]]), np.array([False, True])
    meanings = {"a + b": a ^ b, "a * b": a & b, "a > b": a & ~b, "not a or b": ~a | b, "-b": b}
    for expression, expected in meanings.items():
        assert_same(compute(expression, a=a, b=b), expected)


def test_the_shifted_value_decides_whether_its_sign_is_kept():
    assert compute("a >> b", a=np.int32(-8), b=np.uint32(1)) == 2**32 - 4
    assert compute("a >> b", a=np.uint32(2**32 - 8), b=np.int32(1)) == 2**31 - 4
    assert compute("a << 40", a=np.int32(1)) == 0


def test_numbers_keep_their_digits():
    assert compute("a * 0.3", a=np.float64(7)) == 7 * 0.3
    assert compute("f64(0.1)") == 0.1
    assert compute("i8(-inf)") == -128


def test_powers_and_products(rng):
    a = rng.integers(-3, 4, (3, 3), np.int32)
    for exponent in (0, 1, 2, 5):
        assert_same(compute(f"a ** {exponent}", a=a), a**exponent)
    assert_same(compute("a @ a.T", a=a), a @ a.T)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("f16", np.float16), ("bf16", bfloat16), ("f8e4m3", float8_e4m3fn), ("f8e5m2", float8_e5m2)],
)
def test_narrowing_rounds_as_asked(name, dtype, rng):
    a = np.float32(rng.normal(0, 30, 64))
    assert_same(compute(f"a.to({name})", a=a), a.astype(dtype))
    size = np.dtype(dtype).itemsize
    positive = np.arange(2 ** (8 * size - 1), dtype=f"u{size}").view(dtype).astype(np.float32)
    below = positive[np.searchsorted(positive, np.abs(a), side="right") - 1]
    assert_same(compute(f"a.to({name}, 'rtz')", a=a), np.copysign(below, a).astype(dtype))


def test_bitcast():
    assert compute("a.to(u32, bitcast=true)", a=np.float32(1)) == 0x3F800000


def test_types_answer_tritons_queries():
    assert tl.dtype("fp16") == tl.float16 != tl.bfloat16
    assert (tl.bfloat16.fp_mantissa_width, tl.float8e4nv.exponent_bias) == (7, 7)
    assert (tl.int8.get_int_min_value(), tl.uint16.get_int_max_value()) == (-128, 65535)
    assert tl.int1.is_int_unsigned() and tl.float8e5.is_fp8() and not tl.pi32_t.is_int()
    assert tl.pointer_type(tl.float32).element_ty.is_fp32()


def test_a_constexpr_acts_like_its_value_on_the_host():
    four = tl.constexpr(4)
    assert (10 - four).value == 6 and four * 2 == 8 and not four < 4
    assert operator.index(four) == 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_remainder_is_exact_for_any_quotient(dtype):
    a = np.array([1e10, -1e30, 3e38, 7.5, 1e-30], dtype)
    b = np.array([3, 0.7, 1e-38, -2, 1e-44], dtype)
    assert_same(compute("a % b", a=a, b=b), np.fmod(a, b))


def test_only_tile_files_ask_for_a_rounded_quotient():
    def accuracies(kernel):
        function, _ = lowered(kernel, p=np.ones(2, np.float32))
        return [op.attrs.get("accuracy") for op in function.body.walk() if op.kind is ops.DIV]

    assert accuracies("kernel k(p: *f32) { store(p, fdiv(load(p) / 3, 7)) }") == ["rounded"] * 2
    assert "rounded" not in accuracies("kernel k(p: *f32) { store(p, tan(load(p))) }")
    assert accuracies(python_cell("@jit\ndef k(p): tl.store(p, tl.load(p) / 3)")["k"]) == [None]
