"""Loops of products that TMA feeds on sm_90, each with a launch that checks its result."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tilery
import tilery.language as tl
from support.gpu import aligned, whole_numbers

SPECIALIZED = {"enable_warp_specialization": True}


def has_producer(compiled):
    return "setmaxnreg" in compiled.asm["ptx"]


@tilery.jit
def product(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, BK])
    right = tl.make_tensor_descriptor(b, [K, N], [N, 1], [BK, BN])
    out = tl.make_tensor_descriptor(c, [M, N], [N, 1], [BM, BN])
    m, n = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM, tl.program_id(2) * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        acc = tl.dot(left.load([m, k]), right.load([k, n]), acc)
    out.store([m, n], acc.to(tl.float16))


def multiply(rng, sizes, rows, columns=64, depth=32, **options):
    M, N, K = sizes
    a, b = whole_numbers(rng, np.float16, M, K), whole_numbers(rng, np.float16, K, N)
    c, grid = aligned(np.zeros((M, N), np.float16)), (-(-M // rows), 1, -(-N // columns))
    compiled = product[grid](a, b, c, M, N, K, rows, columns, depth, **options)
    assert_array_equal(c, a @ b)
    return compiled


@tilery.jit
def _weigh(queries, keys, values, state, start, stop, first, HIDES: tl.constexpr):
    peak, total, acc = state
    for j in range(start, stop, 64):
        k, v = keys.load([j, 0]), values.load([j, 0])
        scores = tl.dot(queries, k.T)
        if HIDES:
            is_seen = first + tl.arange(0, 128)[:, None] >= j + tl.arange(0, 64)[None, :]
            scores = tl.where(is_seen, scores, -1e6)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp(peak - new_peak)
        acc *= decay[:, None]
        weights = tl.exp(scores - new_peak[:, None])
        acc = tl.dot(weights.to(tl.float16), v, acc)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    return peak, total, acc


@tilery.jit
def causal_attention(q, k, v, o, S):
    keys = tl.make_tensor_descriptor(k, [S, 32], [32, 1], [64, 32])
    values = tl.make_tensor_descriptor(v, [S, 32], [32, 1], [64, 32])
    first = tl.program_id(0) * 128
    queries = tl.make_tensor_descriptor(q, [S, 32], [32, 1], [128, 32]).load([first, 0])
    peak = tl.full((128,), -float("inf"), tl.float32)
    state = peak, tl.zeros((128,), tl.float32), tl.zeros((128, 32), tl.float32)
    state = _weigh(queries, keys, values, state, 0, first, first, False)
    state = _weigh(queries, keys, values, state, first, tl.minimum(first + 128, S), first, True)
    out = tl.make_tensor_descriptor(o, [S, 32], [32, 1], [128, 32])
    out.store([first, 0], (state[2] / state[1][:, None]).to(tl.float16))


def attend(rng, length, **options):
    q, k, v, o = (aligned(rng.standard_normal((length, 32)).astype(np.float16)) for _ in "qkvo")
    compiled = causal_attention[-(-length // 128),](q, k, v, o, length, **options)
    weights = np.tril(np.exp(q.astype(float) @ k.T.astype(float)))
    assert_allclose(o, weights / weights.sum(1, keepdims=True) @ v, atol=3e-3)
    return compiled
