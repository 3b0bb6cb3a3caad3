"""The library against formulas in float64, on sizes that no tile divides."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.specs import refused
from tilery import ops

pytestmark = pytest.mark.usefixtures("target")

TOLERANCES = {np.float32: 1e-5, np.float16: 2e-3, ml_dtypes.bfloat16: 1.6e-2}
floats = pytest.mark.parametrize("dtype", TOLERANCES)


def draw(rng, dtype, *shapes):
    """Random arrays, then the same values in float64."""
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    return arrays, [array.astype(np.float64) for array in arrays]


def check(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    tolerance = TOLERANCES[dtype]
    typical = max(np.abs(expected).mean(), 1e-4)
    assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance * typical)


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


@pytest.mark.parametrize("dtype", [*TOLERANCES, np.float64, np.int32, np.int64])
def test_add(rng, dtype):
    x, y = (100 * rng.standard_normal((2, 3, 7, 1001))).astype(dtype)
    assert_array_equal(ops.add(x, y), x + y, strict=True)


@floats
@pytest.mark.parametrize("shape", [(1,), (2, 3, 1000), (2, 20001)])
def test_softmax(rng, dtype, shape):
    (x,), (exact,) = draw(rng, dtype, shape)
    check(ops.softmax(x), softmax(exact), dtype)


@pytest.mark.parametrize("block", [16, 4])
def test_softmax_of_extreme_rows(block):
    x = np.zeros((4, 11), np.float32)
    x[0] = 1e4 + np.arange(11)
    x[1, :9] = -np.inf
    x[2] = -1e4
    x[3, 5] = np.nan
    y = ops.softmax(x, BLOCK=block)
    check(y[:3], softmax(x[:3].astype(np.float64)), np.float32)
    assert np.isnan(y[3]).all()


@floats
@pytest.mark.parametrize("shape", [(2, 3, 771), (2, 5001)])
def test_layer_norm(rng, dtype, shape):
    given, (x, weight, bias) = draw(rng, dtype, shape, shape[-1], shape[-1])
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    check(ops.layer_norm(*given), centred / np.sqrt(variance + 1e-5) * weight + bias, dtype)
    check(ops.layer_norm(given[0], eps=0.5), centred / np.sqrt(variance + 0.5), dtype)


def test_layer_norm_with_a_large_mean():
    x = np.float32([4095, 4097] * 300)
    check(ops.layer_norm(x, eps=0), np.array([-1.0, 1.0] * 300), np.float32)


@floats
def test_matmul(rng, dtype):
    given, (a, b) = draw(rng, dtype, (3, 89, 131), (131, 259))
    check(ops.matmul(*given), a @ b, dtype)


def test_matmul_of_views_and_empty_arrays(rng):
    (a, b), (exact_a, exact_b) = draw(rng, np.float32, (37, 19), (23, 37))
    check(ops.matmul(a.T, b.T), exact_a.T @ exact_b.T, np.float32)
    assert_array_equal(ops.matmul(a[:, :0], b[:0]), np.zeros((37, 37)))
    assert ops.matmul(a[:0], b[:19]).shape == (0, 37)


def attention(q, k, v, bias=0.0, scale=None):
    scale = scale or q.shape[-1] ** -0.5
    heads = np.arange(q.shape[-3]) * k.shape[-3] // q.shape[-3]
    scores = np.einsum("...sd,...ld->...sl", q, k[..., heads, :, :]) * scale + bias
    return np.einsum("...sl,...le->...se", softmax(scores), v[..., heads, :, :])


def future(queries, keys, offset=0):
    return np.triu(np.full((queries, keys), -np.inf), 1 + offset)


@floats
def test_causal_attention(rng, dtype):
    given, exact = draw(rng, dtype, *[(2, 141, 24)] * 3)
    check(ops.attention(*given, CAUSAL=True), attention(*exact, future(141, 141)), dtype)


@pytest.mark.parametrize("bias_shape", [(2, 4, 13, 29), (2, 1, 1, 29), (4, 13, 29)])
def test_attention_with_grouped_heads_and_a_bias(rng, bias_shape):
    given, exact = draw(rng, np.float32, (2, 4, 13, 6), (2, 2, 29, 6), (2, 2, 29, 10), bias_shape)
    result = ops.attention(*given, scale=0.3, BM=8, BN=8)
    check(result, attention(*exact, scale=0.3), np.float32)


def test_attention_with_an_offset(rng):
    given, exact = draw(rng, np.float32, (1, 5, 6), (1, 21, 6), (1, 21, 6))
    settings = {"CAUSAL": True, "BM": 4, "BN": 8}
    result = ops.attention(*given, offset=16, **settings)
    check(result, attention(*exact, future(5, 21, 16)), np.float32)
    result = ops.attention(*given, offset=-2, **settings)
    assert not result[:, :2].any()
    check(result[:, 2:], attention(exact[0][:, 2:], *exact[1:], future(3, 21)), np.float32)


def test_large_f16_gradients_of_attention_do_not_overflow(rng):
    """As under loss scaling: those of the weights are beyond f16, and the results are not."""
    q, k, v, incoming = rng.standard_normal((4, 1, 512, 64)).astype(np.float16)
    given = q / 4, k / 4, v, ops.attention(q / 4, k / 4, v)
    scaled = ops.attention_backward(*given, incoming * np.float16(8192))
    plain = ops.attention_backward(*given, incoming)
    assert_allclose(scaled[0] / 8192, plain[0], atol=1e-4)


def test_attention_needs_whole_groups(rng):
    given, _ = draw(rng, np.float32, (3, 2, 2), (2, 2, 2), (2, 2, 2))
    with refused("requirement", "H = 3, G = 2"):
        ops.attention(*given)


def dequantized_int4(packed, scales, offsets):
    """By the layout that the manual gives."""
    half, groups = packed.shape[2], len(scales)
    n, k = np.indices((scales.shape[1], 2 * half * groups))
    q, place = np.divmod(k, 2 * half)
    levels = packed[n // 128, q, place % half, n % 128] >> 4 * (place // half) & 15
    return levels * scales[q, n].astype(np.float64) + offsets[q, n].astype(np.float64)


@pytest.mark.parametrize(
    ("dtype", "rows"), [(np.float32, 1), (np.float16, 3), (ml_dtypes.bfloat16, 21)]
)
def test_int8_weights(rng, dtype, rows):
    given, (x, weight, bias) = draw(rng, dtype, (rows, 75), (131, 75), 131)
    given[1][7] = weight[7] = 0
    packed, scales = ops.quantize_int8(given[1])
    n = np.arange(131)
    rounded = packed[n // 128, :, n % 128] * scales[:, None].astype(np.float64)
    assert (np.abs(rounded - weight) <= np.abs(weight).max(1, keepdims=True) / 253.9).all()
    check(ops.linear_int8(given[0], packed, scales, given[2]), x @ rounded.T + bias, dtype)


@pytest.mark.parametrize(
    ("dtype", "rows", "group"),
    [(np.float32, 1, 32), (np.float16, 3, 128), (ml_dtypes.bfloat16, 21, 64)],
)
def test_int4_weights(rng, dtype, rows, group):
    given, (x, weight, bias) = draw(rng, dtype, (rows, 256), (131, 256), 131)
    given[1][7] = weight[7] = 1.5
    parts = ops.quantize_int4(given[1], GROUP=group)
    rounded = dequantized_int4(*parts)
    # Half a step, which is itself rounded to the weight's type.
    spans = np.ptp(weight.reshape(131, -1, group), axis=2).repeat(group, axis=1)
    assert (np.abs(rounded - weight) <= spans / 30 * 1.004).all()
    check(ops.linear_int4(given[0], *parts, given[2]), x @ rounded.T + bias, dtype)


def test_quantized_weights_of_the_wrong_size_are_refused():
    weight = np.ones((8, 96), np.float32)
    with refused("requirement", "K = 96, GROUP = 128"):
        ops.quantize_int4(weight)
    parts = ops.quantize_int4(weight, GROUP=32)
    with refused("requirement", "K = 64"):
        ops.linear_int4(weight[:, :64], *parts)
