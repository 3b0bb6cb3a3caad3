"""Chains of 16-bit floats round at every step, as the interpreter does."""

import ml_dtypes
import numpy as np
import pytest

import tilery

COUNT = 1 << 17
KERNELS = tilery.loads("""
kernel chains(x: T[N], y: T[N], z: T[N], bits: i32[N], out results: f32[6, N]) {
    i = program_id(0) * 1024 + arange(1024)
    a, b, c = x[i], y[i], z[i]
    results[0, i] = f32(fma(a, b, c))
    results[1, i] = f32(T(f32(a)) * b + c)
    results[2, i] = f32(T(bits[i] & 4095) * b - c)
    results[3, i] = f32(T(bits[i].to(f32, bitcast=true)))
    results[4, i] = f32(fma(T(bits[i] & 255), b, c))
    results[5, i] = f32(fma(a, T(i8(bits[i])), c))
}
""")


def results_on(target, arguments):
    results = np.empty((6, COUNT), np.float32)
    with tilery.target(target), np.errstate(all="ignore"):
        KERNELS.chains[(COUNT // 1024,)](*arguments, results)
    return np.where(np.isnan(results), np.nan, results).view(np.int32)


@pytest.mark.parametrize("gap", range(-20, 28, 3))
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_quantised_weight_is_scaled_with_one_rounding(dtype, gap):
    """Whole vectors have offsets so many powers of two below their scales."""
    rng = np.random.default_rng(0)
    scales = rng.integers(-64, 64, COUNT) * 2.0 ** (gap // 2 - 6)
    offsets = rng.uniform(1, 2, COUNT) * 2.0 ** (gap // 2 - gap)
    bits = rng.integers(0, 256, COUNT, np.int32)
    arguments = *(each.astype(dtype) for each in (scales, scales, offsets)), bits
    expected = results_on("interpreter", arguments)
    np.testing.assert_array_equal(results_on("cpu", arguments), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_any_bits_give_the_interpreter_s_results(dtype):
    rng = np.random.default_rng(0)
    x, y, z = rng.integers(0, 1 << 16, (3, COUNT), np.uint16)
    # With few digits, products often fall on a tie, which a small addend must then break.
    x[::2] &= 0xFFE0
    bits = rng.integers(-(2**31), 2**31, COUNT, np.int32)
    bits[:2] = -1, 0x7F80_0001
    arguments = x.view(dtype), y.view(dtype), z.view(dtype), bits
    expected = results_on("interpreter", arguments)
    np.testing.assert_array_equal(results_on("cpu", arguments), expected)
