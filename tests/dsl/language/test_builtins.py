import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from support.tile_kernels import assert_same, compute, lowered, python_cell
from tilery import CompileError
from tilery_compiler.ir import ops

A = np.random.default_rng(0).integers(-9, 9, (2, 3, 5), np.int32)


@pytest.mark.parametrize(
    ("expression", "expected"),
    {
        "reshape(a, 5, -1)": A.reshape(5, 6),
        "a.view([6, 5]).ravel()": A.ravel(),
        "permute(a, (2, 0, 1))": A.transpose(2, 0, 1),
        "trans(a)": A.swapaxes(1, 2),
        "expand_dims(a, (0, -1))": A[None, ..., None],
        "squeeze(unsqueeze(a, 1), 1)": A,
        "broadcast_to(a[0, 0], 2, 5)": np.tile(A[0, 0], (2, 1)),
        "flip(a, 1)": A[:, ::-1],
        "a[1, None, ::-2, 1:-1]": A[1, None, ::-2, 1:-1],
        "a[..., -1]": A[..., -1],
        "a[1, 2, 3]": A[1, 2, 3],
        "cat(a, a[:, :1], dim=1)": np.concatenate([A, A[:, :1]], 1),
        "join(a, -a)": np.stack([A, -A], -1),
        "split(join(a, -a))[1]": -A,
        "interleave(a, -a)": np.stack([A, -A], -1).reshape(2, 3, 10),
        "gather(a, abs(a) % 3, 1)": np.take_along_axis(A, abs(A) % 3, 1),
        "arange(-2, 3) + full([2, 1], 7, i32) + zeros_like(a[0, 0])": np.int32([range(5, 10)] * 2),
        "arange(min(9, max(2, cdiv(5, 2))))": np.int32([0, 1, 2]),
        "where(a > 0, a, 0)": np.maximum(A, 0),
        "clamp(a, -2, 3)": A.clip(-2, 3),
        "cdiv(abs(a), 4)": -(-abs(A) // 4),
        "umulhi(a, 16)": np.int32(A.astype(np.uint32) >> 28),
        "sum(a)": A.sum(dtype=np.int32),
        "max(a, keep_dims=true)": A.max(keepdims=True),
        "argmin(a)": np.int32(A.argmin()),
        "histogram(a, 7, a != 2)": np.int32([(k != 2) * (k == A).sum() for k in range(7)]),
        "histogram(a + 9, 5000)": np.int32(np.bincount(A.ravel() + 9, minlength=5000)),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_against_numpy(expression, expected):
    assert_same(compute(expression, a=A), expected)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_along_each_axis(axis):
    ordered = np.sort(A, axis)
    expected = {
        "sum(a, AXIS, keep_dims=true)": A.sum(axis, keepdims=True),
        "min(a, AXIS)": A.min(axis),
        "max(a, AXIS, return_indices=true)[0]": A.max(axis),
        "argmax(a, AXIS, keep_dims=true)": A.argmax(axis, keepdims=True),
        "xor_sum(a, AXIS)": np.bitwise_xor.reduce(A, axis),
        "reduce_or(a, AXIS)": np.bitwise_or.reduce(A, axis),
        "cumprod(a, AXIS)": A.cumprod(axis),
        "cumsum(a, AXIS, reverse=true)": np.flip(np.flip(A, axis).cumsum(axis), axis),
        "sort(a, AXIS)": ordered,
        "topk(a, 2, AXIS)": np.take(ordered, [-1, -2], axis),
        "argsort(a % 3, AXIS)": np.fmod(A, 3).argsort(axis, stable=True),
        "i32(any(a > 4, AXIS))": (A > 4).any(axis),
        "i32(all(a, AXIS, keep_dims=true))": A.all(axis, keepdims=True),
    }
    for expression, values in expected.items():
        assert_same(compute(expression.replace("AXIS", str(axis)), a=A), np.int32(values))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, np.bool_])
@pytest.mark.parametrize(("size", "k"), [(1, 1), (13, 1), (13, 13), (13, 5), (64, 4), (100, 20)])
def test_topk_gives_the_first_of_equal_lanes(dtype, size, k, rng):
    a = rng.integers(0, 9, (2, size)).astype(dtype)
    for descending, sign in (("true", -1), ("false", 1)):
        places = np.argsort(sign * a.astype(np.int64), stable=True)[:, :k]
        call = f"topk(a, {k}, descending={descending}, return_indices=true)"
        assert_same(compute(f"{call}[0]", a=a), np.take_along_axis(a, places, 1))
        assert_same(compute(f"{call}[1]", a=a), places.astype(np.int32))


def test_a_mean_neither_wraps_nor_rounds_its_sum():
    assert_same(compute("mean(a)", a=np.int32([2**30] * 4)), np.float32(2**30))
    assert_same(
        compute("mean(a, 1)", a=np.float16([[60000, 60000], [1, 2]])), np.float16([60000, 1.5])
    )
    assert_same(compute("mean(a)", a=[True, False, False, False]), np.float32(0.25))


def test_pi_is_as_precise_as_what_it_meets():
    assert_same(compute("a * pi", a=np.float64(1)), np.float64(np.pi))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, bfloat16, float8_e4m3fn, np.uint8])
@pytest.mark.parametrize("size", [1, 13, 64])
def test_sorting_any_type_and_size(dtype, size, rng):
    values = rng.normal(0, 9, size)
    values = abs(values) if dtype is np.uint8 else np.where(abs(values) < 1, -np.nan, values)
    a = values.astype(dtype)
    assert_same(compute("sort(a)", a=a), np.sort(a.astype(np.float64)).astype(dtype))


def test_nan_is_skipped_unless_it_is_asked_for():
    a = np.float32([[np.nan, -3, 5, 5], [np.nan] * 4])
    assert_same(compute("max(a, 1)", a=a), np.float32([5, np.nan]))
    assert compute("argmax(a, 1)", a=a).tolist() == [2, 0]
    assert_same(compute("maximum(a, 1)", a=a), np.fmax(a, 1))
    assert_same(compute("minimum(a, 1, PropagateNan.ALL)", a=a), np.minimum(a, 1))


def test_narrow_sums_accumulate_in_f32():
    ones = np.ones(1000, bfloat16)
    assert compute("sum(a)", a=ones) == 1000
    assert compute("cumsum(a)[-1]", a=ones) == 1000


def test_combine_functions_take_several_tiles(rng):
    helpers = """
        fn both(low, high, other_low, other_high) {
            if low < other_low { return low, maximum(high, other_high) }
            return other_low, maximum(high, other_high)
        }
        fn compose(a, b, c, d) { return a * c, b * c + d }"""
    spread = compute("join(reduce((a, a), 1, both)[0], a.reduce(1, maximum))", helpers, a=A)
    assert_same(spread, np.stack([A.min(1), A.max(1)], -1))
    gain, bias = rng.integers(-3, 4, (2, 7))
    state, states = 0, []
    for g, b in zip(gain, bias, strict=True):
        states.append(state := state * g + b)
    assert (
        compute("associative_scan((g, b), 0, compose)[1]", helpers, g=gain, b=bias).tolist()
        == states
    )


FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos")},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "abs")},
    "sqrt_rn": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_math(name, rng):
    for dtype, tolerance in ((np.float32, 1e-6), (np.float16, 1e-3)):
        a = rng.uniform(0.1, 4, 9).astype(dtype)
        expected = FUNCTIONS[name](a.astype(np.float64))
        np.testing.assert_allclose(compute(f"{name}(a)", a=a), expected, rtol=tolerance)


def test_fma_rounds_once_and_div_rn_correctly():
    a = np.float32(1 + 2**-12)
    assert compute("fma(a, a, -1)", a=a) == np.float32(float(a) ** 2 - 1) != a * a - 1
    assert compute("div_rn(a, 3)", a=a) == a / np.float32(3)


@pytest.mark.parametrize(
    ("left", "right", "keywords", "result"),
    [
        (np.float32, np.float32, "", np.float32),
        (np.float64, np.float64, "", np.float64),
        (np.int8, np.int8, "", np.int32),
        (bfloat16, bfloat16, "", np.float32),
        (np.float16, np.float16, ", out_dtype=f16", np.float16),
        (float8_e4m3fn, float8_e5m2, ", zeros([2, 3, 4], f16)", np.float16),
    ],
)
def test_batched_dot(left, right, keywords, result, rng):
    a, b = rng.integers(-4, 5, (2, 3, 5)), rng.integers(-4, 5, (2, 5, 4))
    actual = compute(f"dot(a, b{keywords})", a=a.astype(left), b=b.astype(right))
    assert_same(actual, (a @ b).astype(result))


def test_dot_defaults_to_tf32_only_in_python():
    python = python_cell("@jit\ndef k():\n a = tl.zeros([2, 2], tl.float32)\n tl.dot(a, a)")["k"]
    tile = "kernel k() {\n a = zeros([2, 2], f32)\n dot(a, a) }"
    dots = [op for k in (python, tile) for op in lowered(k)[0].body.ops if op.kind is ops.DOT]
    assert [op.attrs["precision"] for op in dots] == ["tf32", "ieee"]


def test_swizzle_walks_down_groups_of_rows():
    expression = "join(swizzle2d(i[:, None], i, 3, 3, 2)[0], swizzle2d(i[:, None], i, 3, 3, 2)[1])"
    visited = compute(expression, i=np.int32([0, 1, 2])).reshape(9, 2).tolist()
    assert visited == [[0, 0], [1, 0], [0, 1], [1, 1], [0, 2], [1, 2], [2, 0], [2, 1], [2, 2]]


def philox_word(seed, offset):
    low = 2**32 - 1
    c, k = [offset & low, offset >> 32, 0, 0], [seed & low, seed >> 32 & low]
    for _ in range(10):
        a, b = 0xD2511F53 * c[0], 0xCD9E8D57 * c[2]
        c = [b >> 32 ^ c[1] ^ k[0], b & low, a >> 32 ^ c[3] ^ k[1], a & low]
        k = [k[0] + 0x9E3779B9 & low, k[1] + 0xBB67AE85 & low]
    return c[0]


def test_philox_gives_tritons_bits():
    assert compute("randint(0, 0)") == 0x6627E8D5
    assert compute("rand(0, 0)") == np.float32(0.7980929)
    offsets = np.int64([0, 5, 2**40 + 3])
    for seed in (np.int32(-7), np.int64(2**45 + 1)):
        expected = [philox_word(int(seed), int(offset)) for offset in offsets]
        assert compute("randint(s, i)", s=seed, i=offsets).tolist() == expected


def test_wide_philox_is_numpys():
    words = np.random.Philox(key=12345, counter=0).random_raw(4)
    assert compute("philox(12345, u64(1), 0, 0, 0)[3]") == words[3]


def test_normal_numbers_have_the_right_moments():
    values = compute("randn(3, arange(4096))")
    assert abs(values.mean()) < 0.05 and abs(values.std() - 1) < 0.05


def test_printing(capsys):
    compute("show(a)", "fn show(a) {\n static_print(a, 2)\n print('a', a)\n return a }", a=A[0, 0])
    output = capsys.readouterr().out
    assert "i32[5] 2\n" in output
    assert f"a {np.array2string(A[0, 0], separator=', ')}" in output


def test_a_scalar_function_with_branches_maps_over_tiles():
    helpers = """
        fn step(n, limit) {
            if n > limit { return 0 }
            if n % 2 == 0 { return n // 2 }
            return 3 * n + 1
        }
        fn swap(a, b) { return b, a }"""
    expected = np.where(A > 5, 0, np.where(A % 2 == 0, A // 2, 3 * A + 1))
    assert_same(compute("map_elementwise(step, a, 5)", helpers, a=A), expected)
    swapped = A.reshape(-1, 2)[:, ::-1].reshape(A.shape)
    assert_same(compute("map_elementwise(swap, a, pack=2)", helpers, a=A), swapped)


def test_scaled_dot_decodes_both_operands(rng):
    codes, exponents = rng.integers(0, 16, (3, 64), np.uint8), rng.integers(125, 130, (3, 2))
    b = rng.integers(-4, 5, (64, 5))
    table = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    a = np.concatenate([table, -table])[codes] * np.repeat(2.0 ** (exponents - 127), 32, 1)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    given = {"a": packed, "s": np.uint8(exponents), "b": b.astype(float8_e5m2)}
    assert_same(compute("dot_scaled(a, s, 'e2m1', b, none, 'e5m2')", **given), np.float32(a @ b))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("reshape(a, 4, shape=(1, 4))", "`shape` is given twice"),
        ("permute(a, 0, 1, dims=(1, 0))", "`dims` is given twice"),
        ("squeeze(a, 0)", "an axis of size 1, not 2"),
        ("dot_scaled(a, none, 'bf16', a, none, 'fp16')", "f16 is not in the format bf16"),
    ],
)
def test_arguments_that_contradict_each_other_are_refused(expression, message):
    with pytest.raises(CompileError, match=message):
        compute(expression, a=np.ones((2, 2), np.float16))
