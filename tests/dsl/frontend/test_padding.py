"""Padding that nobody named changes no result, and harmless padding costs nothing."""

from itertools import product

import numpy as np
import pytest

from support.tile_kernels import lowered, run
from tilery.frontend.lowering import kernel as lowering
from tilery_compiler.ir.printer import print_function

HELPERS = """
fn block(x, start) { return x[start + arange(4)] }
fn plus(a, b) { return a + b }
fn greater(a, b) { return maximum(a, b) }
fn lesser(a, i, b, j) { return minimum(a, b), where(a < b or (a == b and i < j), i, j) }
fn compose(a, b, c, d) { return a * c, b * c + d }
"""
PARAMETERS = "x: f32[N], w: f32[N], at: i32[N], a: f32[M, N], b: f32[N, M], inout y: f32[K]"
X, W = np.float32([-3, -1, -2, -5, -4]), np.float32([2, 4, 1, 3, 5])
AT = np.int32([3, 1, 4, 2, 1])
A = np.float32([[1, 2, 3, 4, 2], [2, 1, 5, 1, 1], [3, 3, 1, 2, 4]])
B = A.T[::-1] / 2


def source(body):
    text = f"{HELPERS}kernel k({PARAMETERS}) {{ i, j = arange(8), arange(4); {body} }}"
    return text.replace("; ", "\n")


def given():
    sizes = {"N": np.int64(5), "M": np.int64(3), "K": np.int64(6)}
    return {"x": X, "w": W, "at": AT, "a": A, "b": B, "y": np.full(6, 9, np.float32), **sizes}


def looped(start, step, end, over="range(0, N, 4)"):
    return f"{start}; for s in {over} {{ {step} }}; y[0] = {end}"


def scattered(update, values):
    y = np.full(6, 9, np.float32)
    update.at(y, AT, values)
    return y


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


UNROLLED = "static_range(0, 12, 4)"
PAIRS = "p, q = split(reshape(x[i], [4, 2]))"
LOWEST = "m = full([4], -inf, f32)"
NANS = "z = x[i] * nan"
EACH = "for k in range(4)"

#: Each gave a wrong result while its padding took part.
MENDED = {
    "y[0] = max(x[i])": -1,
    "y[0] = min(w[i])": 1,
    "y[0] = min(at[i])": 1,
    "y[0] = max(x[N - 1 - i])": -1,
    "y[0] = max(load(x[i]))": -1,
    "y[0] = max(x[i, mask=i % 2 == 0])": -2,
    "y[0] = argmax(x[i]); y[1] = argmin(w[i])": [1, 2],
    "d = x[i] - sum(x[i]) / N; y[0] = sum(d * d) / N": X.var(),
    "v = x[i]; m = max(v); y[0] = m + log(sum(exp(v - m)))": np.log(np.exp(X).sum()),
    "y[i] = softmax(x[i])": softmax(X),
    "y[0] = sum(w[i] * log(w[i]))": (W * np.log(W)).sum(),
    "y[0] = sum(x[i] / w[i])": (X / W).sum(),
    "y[0] = sum(w[i] * exp(x[i] * 0 + 90 * (1 - (w[i] > 0))))": W.sum(),
    "y[0] = sum(x[i] > -2); y[1] = min(w[i] > 0); y[2] = reduce_or(w[i] == 0)": [1, 1, 0],
    "y[0] = sum(where(x[i] > -2, 1, 10))": 41,
    "y[0] = sum(where(i < 7, exp(x[i]), 1.0))": np.exp(X).sum() + 1,
    "y[0] = sum(exp(block(x, 0)) + exp(block(x, 4)))": np.exp(X).sum(),
    "y[0] = max(maximum(x[j], x[j + 4]))": -1,
    "y[0] = max(cat(x[j + 4], x[j])); y[1] = max(flip(x[i])[:5])": [-1, -4],
    "y[0] = max(gather(x[i], 7 - j, 0))": -4,
    "y[0] = min(sum(reshape(w[i], [4, 2]), axis=1))": 4,
    "y[0] = max(-a[j[:, None, None], i[None, :]])": -1,
    "y[0] = sum(a[j[:, None, None], (i % N)[None, :]] + w[i])": (A + W).sum(),
    "y[0] = min(a[j, i]); y[1] = argmin(a[j, i]); y[2] = min(trans(a[j, i]))": [1, 0, 1],
    "y[0] = min(sum(a[j, i], axis=1))": 10,
    "y[0] = argmin(sum((a[j, i] - 0.1 * w[i][None, :]) ** 2, axis=1))": 0,
    "y[j] = sum(exp(a[j, 0][:, None] - w[i][None, :]), 1)": np.exp(A[:, :1] - W).sum(1),
    "v = x[i]; if N > 2 { v = x[i + 2] }; y[0] = max(v)": -2,
    "v = x[i]; if N > 9 { v = x[i + 2] }; y[0] = max(v)": -1,
    "y[0] = max(tanh(x[i]) % 0.75)": np.fmod(np.tanh(X), 0.75).max(),
    "y[0] = sum(abs(x[(i + 1) % N] - x[i]))": 8,
    "y[0] = sum(abs(x[minimum(i + 1, N - 1)] - x[i]))": 7,
    "y[0] = sum(abs(x[maximum(minimum(i - 1, N - 1), 0)] - x[i]))": 7,
    "f = arange(32)[None]; y[0] = sum((a[f // N, f % N] - w[f % N]) ** 2)": ((A - W) ** 2).sum(),
    "f = arange(32)[None]; y[0] = sum(a[f // N, f % N] + w[f % N])": (A + W).sum(),
    "y[0] = sum(abs(x[where(i + 1 < N, i + 1, 0)] - x[i]))": 8,
    "y[0] = sum(abs(x[where(i + 1 >= N, i + 1 - N, i + 1)] - x[i]))": 8,
    "y[0] = sum(abs(x[i32(clamp(i + 1, 0, N - 1))] - x[i]))": 7,
    # Lanes that are taken apart and put together
    f"{PAIRS}; y[arange(3)] = max(join(p, q), 1)[:3]": [-1, -2, -4],
    f"{PAIRS}; y[0] = max(q); y[1] = sum(exp(q))": [-1, np.exp(X[1::2]).sum()],
    f"{PAIRS}; y[0] = max(interleave(q, p)); y[1] = max(cat(p, q))": [-1, -1],
    "y[arange(3)] = argmax(join(x[2 * j], x[2 * j + 1]), 1)[:3]": [1, 0, 0],
    "y[arange(3)] = sort(join(w[2 * j + 1], w[2 * j]))[:3, 0]": [2, 1, 5],
    "y[arange(3)] = sum(exp(join(x[2 * j], x[2 * j + 1])), 1)[:3]": np.add.reduceat(
        np.exp(X), [0, 2, 4]
    ),
    "y[0] = max(join(x[N - 1], x[N])); y[1] = max(cat(x[i][4:5], x[i][5:6]))": [-4, -4],
    "y[0] = max(max(join(join(x[j], x[j + 2]), join(x[j + 1], x[j + 3])), 1), 1)[3]": -4,
    "y[0] = max(x[i][j + 3])": -4,
    "v = x[i]; v[:2] = x[arange(2) + 4]; y[0] = max(v)": -2,
    # Scans, sorts and histograms
    "y[0] = cumprod(w[i])[-1]": W.prod(),
    "y[i] = cumsum(exp(x[i]), reverse=true)": np.exp(X)[::-1].cumsum()[::-1],
    "y[0] = sum(cumsum(w[i]))": W.cumsum().sum(),
    "y[0] = reduce(x[i] + 1, 0, plus)": X.sum() + 5,
    "y[0], y[1] = reduce((w[i], i), 0, lesser)": [1, 2],
    "y[0] = associative_scan((w[i], x[i]), 0, compose)[1][-1]": -254,
    "y[i] = sort(w[i])": np.sort(W),
    "y[i] = sort(at[i])": np.sort(AT),
    "y[arange(3)] = topk(x[i], 3)": [-1, -2, -3],
    "y[0] = sum(topk(x[i], 7)); y[1] = sum(topk(w[i], 2, descending=false))": [-15, 3],
    "y[i] = argsort(w[i])": np.argsort(W),
    "y[arange(3)] = topk(x[i], 3, return_indices=true)[1]": [1, 2, 0],
    "y[0] = argsort(abs(x[i - 3] + 3) * 0, descending=true)[0]": 3,
    "y[0] = sum(argsort(x[i])); y[1] = sum(w[argsort(x[i])])": [10, 15],
    "y[0] = mean(x[i]); y[1] = mean(at[i]); y[2] = mean(a[j, i])": [-3, 2.2, A.mean()],
    "v, k = topk(x[arange(1024)], 8, return_indices=true); y[0] = all(v == x[k])": 1,
    "y[0] = topk(abs(x[i - 3] + 3) * 0, 2, return_indices=true)[1][1]": 4,
    "y[j] = mean(a[j, i], 1)": A.mean(1),
    "y[0] = all(x[i] < 0); y[1] = any(w[i] < 1); y[2] = all(a[j, i])": [1, 0, 1],
    "y[j] = sort(a[j, i])[:, 1]": [2, 1, 2],
    "y[j] = histogram(at[i], 4)": [0, 2, 1, 1],
    "y[j] = histogram(i32(a[j, i]), 4)": [0, 5, 4, 3],
    # Products
    "y[j] = dot(exp(a[j, i]), exp(b[i, j]))[0]": (np.exp(A) @ np.exp(B))[0],
    "y[j] = dot(a[j, i] - 1, b[i, j] - 1)[1]": ((A - 1) @ (B - 1))[1],
    "y[j] = dot(log(a[j, i]), b[i, j])[1]": (np.log(A) @ B)[1],
    "y[0] = min(dot(a[j, i], b[i, j]))": (A @ B).min(),
    "y[j] = softmax(dot(a[j, i], b[i, j]) / 9, 1)[2]": softmax(A @ B / 9)[2],
    # Accumulators
    looped("t = zeros([4], f32)", "t += exp(block(x, s))", "sum(t)"): np.exp(X).sum(),
    looped("t = zeros([4], f32)", "t += exp(x[s + j])", "sum(t)", UNROLLED): np.exp(X).sum(),
    looped("t = zeros([4], f32)", "t += x[s + j] + 3", "sum(t)"): 0,
    looped("t = zeros([4], f32)", "t += (x[s + j] + 3) * w[s // 4]", "sum(t)"): -2,
    looped("t = full([4], 1, f32)", "t *= w[s + j]", "cumprod(t)[3]"): W.prod(),
    looped(LOWEST, "m = maximum(m, x[s + j])", "max(m)"): -1,
    looped(LOWEST, "v = x[s + j]; m = where(v > m, v, m)", "max(m)"): -1,
    looped("m = x[i]", "m = maximum(m, x[s + i])", "max(m)", "range(8, N, 8)"): -1,
    looped("m = -inf", "m = maximum(m, max(x[s + j]))", "m"): -1,
    looped("m = -inf", "m = maximum(m, x[s])", "m", "range(8)"): -1,
    looped("m, k = inf, 0", "if w[s] < m { m, k = w[s], s }", "k", "range(8)"): 2,
    looped("t = zeros([4], f32)", "t += a[j, s]", "min(t)", "range(N)"): 10,
    looped("v, m = x[j], -inf", "m = maximum(m, max(v)); v = x[s + 4 + j]", "m"): -1,
    looped(
        f"{LOWEST}; t = zeros([4], f32)",
        "v = x[s + j]; n = maximum(m, v); t = t * exp(m - n) + exp(v - n); m = n",
        "sum(t * exp(m))",
    ): np.exp(X).sum(),
    looped(
        "m, t = -inf, 0.0",
        "v = x[s + j]; n = maximum(m, max(v)); t = t * exp(m - n) + sum(exp(v - n)); m = n",
        "t * exp(m)",
    ): np.exp(X).sum(),
    looped(
        LOWEST, "for c in range(-1, 2) { m = maximum(m, -a[s, j + c]) }", "m[0]", "range(-1, 1)"
    ): -1,
    "t, s = zeros([4], f32), 0; while s < N { t += x[s + j] + 3; s += 4 }; y[0] = sum(t)": 0,
    looped(LOWEST, "m = maximum(m, x[s + j]); if max(m) > 9 { break }", "max(m)"): -1,
    f"{LOWEST}; s = 0; while s < N and max(m) < 9 {{ m = maximum(m, x[s + j]); s += 4 }}; "
    "y[0] = max(m)": -1,
    looped("m = 0.0", "m += (x[s] - m) / (s + 1)", "m", "range(8)"): X.mean(),
    looped("m = 0.0", "m -= (m - x[s]) / (s + 1)", "m", "range(8)"): X.mean(),
    looped("v, m = x[i], -inf", "m = maximum(m, max(v)); v = x[arange(8) + 2]", "m"): -1,
    **{
        looped("t = zeros([4], f32)", f"t += abs({read} - x[s + j])", "t[1]", over): 1
        for read in ("x[(s + j + 1) % N]", 'x[s + j + 1, border="wrap"]')
        for over in ("range(0, N, 4)", UNROLLED)
    },
    looped("t = 0.0", "t += abs(x[minimum(s + 1, N - 1)] - x[s])", "t", "range(8)"): 7,
    looped("t = 0.0", "t += abs(a[1, (s + 1) % N] - a[1, s])", "t", "static_range(8)"): 10,
    **{
        looped("p = program_id(0); t = zeros([4], f32)", step, "sum(t)", over): expected
        for step, expected in {
            "t += abs(a[s, j] - a[p, j])": np.abs(A - A[0])[:, :4].sum(),
            "t += abs(a[s, j] - a[1, j])": np.abs(A - A[1])[:, :4].sum(),
            "t += abs(a[s, j] - w[j])": np.abs(A - W)[:, :4].sum(),
        }.items()
        for over in ("range(4)", "static_range(4)", "range(p, M + 1)")
    },
    **{
        looped("m = full([4, 2], -inf, f32)", step, "max(m[0])", "range(0, M, 2)"): -(A @ B)[
            0
        ].min()
        for step in (
            "m = maximum(m, dot(-a[j, i], b[i, s + arange(2)]))",
            "p = zeros([4, 2], f32); for k in range(0, N, 4) "
            "{ p = dot(-a[j, k + j], b[k + j, s + arange(2)], p) }; m = maximum(m, p)",
        )
    },
    **{
        looped(
            "m = full([2], inf, f32)",
            f"p = zeros([2], f32); for k in {over} {{ p += (a[s + arange(2), k] - w[k]) ** 2 }}; "
            "m = minimum(m, p)",
            "min(m)",
            "range(0, M, 2)",
        ): ((A - W) ** 2).sum(1).min()
        for over in ("range(N)", "static_range(5)")
    },
    looped(LOWEST, "m = maximum(m, min(join(x[s + j], w[s + j]), 1))", "max(m)"): -1,
    looped(LOWEST, "m = maximum(m, sum(reshape(x[s + i], [4, 2]), 1))", "max(m)"): -4,
    looped("best = full([2], -inf, f32)", "best = topk(cat(best, x[s + j]), 2)", "best[1]"): -2,
    looped(
        "m, k = -inf, 0", "v = x[s + j]; if max(v) > m { m, k = max(v), s + argmax(v) }", "k"
    ): 1,
    looped("ok = full([4], true, bool)", "ok &= w[s + j] > 0", "all(ok)"): 1,
    looped("c = 1.0", "c = (cumprod(w[s + j]) * c)[3]", "c"): W.prod(),
    # Indices and atomics
    "y[at[i], mask=i != 1] = w[i]": [9, 5, 3, 2, 1, 9],
    "y[at[N - 1 - i]] = 1": [9, 1, 1, 1, 1, 9],
    "y[at[N]] = 1; y[at[N] + j] = 1": [9] * 6,
    "y[at[0, mask=N > 9]] = 1; y[at[0, mask=N > 9] * 4 + j] = 1": [9] * 6,
    "y[at[i, mask=i > 2] + program_id(0)] = 1": [9, 1, 1, 9, 9, 9],
    "y[i] = w[at[i]]": [3, 4, 5, 1, 4, 0],
    "y[0] = sum(w[at[i]]); y[1] = max(x[at[i] + 1])": [17, -2],
    "atomic_add(y[at[i]], 1)": scattered(np.add, 1),
    "atomic_min(y[at[i]], w[i])": scattered(np.minimum, W),
    "atomic_min(y[0], w[i])": 1,
    "atomic_add(y[0], exp(x[i]))": 9 + np.exp(X).sum(),
    "atomic_add(y[0 * i], 1, mask=w[i] < 3); atomic_add(y[1 + i % 1, mask=w[i] < 3], 1)": [11, 11],
    "for s in range(0, N, 4) { atomic_min(y[j], w[s + j] + a[1, j]) }": [4, 5, 6, 4],
    "for s in range(8) { if w[s] < 3 { atomic_add(y[0], 1) } }": 11,
    # Accumulators in memory
    **{
        f"y[j] = {start}; for s in {over} {{ {step} }}": expected
        for start, step, expected in [
            ("-inf", "y[j] = maximum(y[j], x[s + j])", [-3, -1, -2, -5]),
            ("1", "y[j] *= w[s + j]", [10, 4, 1, 3]),
            (
                "0",
                "y[j] += exp(x[s + j]) * (w[j] > 0)",
                np.exp(X[:4]) + np.exp([-4, -99, -99, -99]),
            ),
            ("9", "y[j, mask=w[s + j] < y[j]] = w[s + j]", [2, 4, 1, 3]),
            ("9", "if w[s + 1] < y[0] { y[0] = w[s + 1]; y[1] = s + 1 }", [4, 1]),
        ]
        for over in ("range(0, N, 4)", UNROLLED)
    },
    "for s in range(0, N, 4) { store(y[j], minimum(load(y[j]), w[s + j])) }": [2, 4, 1, 3],
    "y[j] = minimum(y[j], w[j]); y[j] = minimum(y[j], w[j + 4])": [2, 4, 1, 3],
    "for s in range(8) { y[s // 4] = minimum(y[s // 4], w[s]) }": [1, 5],
    "for d in range(2) { y[i + d] = minimum(y[i + d], w[i]) }": [2, 2, 1, 1, 3, 5],
    "n = 0; for s in range(8) { if w[s] < 3 { y[n] = w[s]; n += 1 } }": [2, 1, 9],
    "y[0 * i, mask=w[i] < 1] = 1": 9,
    "y[0] = 0; for s in range(8) { y[0] += (x[s] - y[0]) / (s + 1) }": X.mean(),
    "for s in range(8) { if w[s] > 2 { continue }; y[0] += 1 }": 11,
    # Loops over the lanes of a tile
    **{
        looped("v, m = w[i], inf", f"m = minimum(m, {lane})", "m", over): 1
        for lane in ("v[s]", "sum(where(i == s, v, 0))", "sum(v * (s + 2 == i + 2))")
        for over in ("range(8)", "static_range(8)")
    },
    looped(f"v = x[i]; {LOWEST}", "m = maximum(m, v[s : s + 4])", "max(m)", "(0, 4)"): -1,
    looped(f"v = x[i]; {LOWEST}", "m = maximum(m, v[s + j])", "max(m)"): -1,
    looped("v, m = a[j, j], inf", f"{EACH} {{ m = minimum(m, v[s, k]) }}", "m", "range(4)"): 1,
    looped("v, r = w[i], 0 * i", "r += v[s] < v", "r[0]", "range(8)"): 1,
    looped("v, m = sort(w[i]), 1.0", "m *= v[s]", "m", "range(8)"): W.prod(),
    "v = at[i]; for s in range(8) { y[v[s]] += 1 }": scattered(np.add, 1),
    "v = x[i]; for d in (4, 2, 1) { v = maximum(v[:d], v[d:]) }; y[0] = v[0]": -1,
    "v = exp(x[i]); for d in (4, 2, 1) { v = v[:d] + v[d:] }; y[0] = v[0]": np.exp(X).sum(),
    # Data that is all NaN
    f"{NANS}; y[0] = min(z); y[1] = max(abs(z)); y[2] = argmax(z)": [np.nan, np.nan, 0],
    "y[0] = max(a[j, i] * nan); y[1] = max(x[i - 2] * nan)": [np.nan] * 2,
    f"{NANS}; y[0] = associative_scan(z, 0, greater, reverse=true)[0]": np.nan,
    looped("m = abs(x[j] * nan)", "m = maximum(m, abs(x[s + j] * nan))", "max(m)"): np.nan,
    looped("m = nan", "m = maximum(m, max(x[s + j] * nan))", "m", UNROLLED): np.nan,
    "y[i] = associative_scan(x[i - 1], 0, greater)": [-np.inf, -3, -1],
    "y[0] = max(x[i - 8]); y[1] = max(abs(x[i + 8])); y[2] = min(x[i + 8])": [-np.inf, 0, np.inf],
    "y[0] = max(maximum(abs(x[i + 8]), x[i]))": -1,
}

#: Each is right without a mask, and gets none.
FREE = {
    "y[0] = sum(x[i] + x[i + 1])": -27,
    "y[0] = sum(x[i - 1] * x[i])": 35,
    "y[0] = sum(x[i] * w[i] / 2)": X @ W / 2,
    "y[0] = max(x[i] else 0); y[1] = sum(exp(0 * (x[i] else 1)))": [0, 8],
    "y[0] = max((x[i] else -inf) + w[i])": 3,
    "y[0] = max(where(i < N, x[i], -inf)); y[1] = sum(where(i >= N, 1.0, x[i]))": [-1, -12],
    "y[0] = sum(where(i < N and x[i] > -2, 0, 1))": 7,
    "y[0] = sum(exp(x[i]) * (i < N))": np.exp(X).sum(),
    "y[0] = max(abs(at[i])); y[1] = max(x[i] < -4); y[2] = topk(x[i] ** 2, 1)[0]": [4, 1, 25],
    "y[0] = sum(x[i, mask=i < 2])": -4,
    "y[i] = maximum(x[i - 1], x[i]) + 1": [1, 0, 0, -1, -3, 1],
    "y[i] = cumsum(w[i]); y[5] = cumsum(w[i])[-1]": [*W.cumsum(), 15],
    "y[j] = histogram(at[i], 4, mask=i < N)": [0, 2, 1, 1],
    "y[j] = dot(exp(a[j, i]), b[i, j])[0]": (np.exp(A) @ B)[0],
    "atomic_add(y[at[i], mask=i < N], 1)": scattered(np.add, 1),
    "atomic_add(y[0], x[i])": -6,
    looped("t = zeros([4], f32)", "t += x[s + j] * w[s + j]", "sum(t)"): X @ W,
    looped("t = zeros([4], f32)", "t += x[s + j]", "sum(t)", UNROLLED): -15,
    looped("m = zeros([4], f32)", "m = maximum(m, abs(x[s + j]))", "max(m)"): 5,
    looped("t = zeros([4], f32)", "t -= x[s + j]; t -= w[s + j]", "sum(t)"): 0,
    looped("t = 0", "t = t * 2 + (w[s] > 2)", "t", "range(8)"): 0b01011000,
    looped("t = 0.0", "t += cumsum(w[s + j])[-1]", "t"): 15,
    looped("t = zeros([4], f32)", "t += exp(a[j, s])", "t[0]", "range(N)"): np.exp(A[0]).sum(),
    looped("v, t = w[i], 0.0", "t += v[s]", "t", "range(8)"): 15,
    looped("v, t = w[i], 0.0", "t += sum(where(i == s, v, 0))", "t", "range(8)"): 15,
    looped("v, t = w[i], 1.0", "t *= v[s]", "t", "range(minimum(N, 8))"): W.prod(),
    "for s in range(0, N, 4) { y[j] += x[s + j] * w[s + j] }": [-17, 5, 7, -6],
    "for s in range(8) { if w[s] > 3 { y[0] += 1 } }": 11,
    "for s in range(0, N, 4) { y[s + j] *= w[s + j - 1] }": [0, 18, 36],
    "v = w[i]; for d in (4, 2, 1) { v = v[:d] + v[d:] }; y[0] = v[0]": 15,
    "s = 0; while w[s] != 0 { s += 1 }; y[0] = s": 5,
    "v = x[j + 1]; for s in range(3) { v = v * 2 + 1 }; y[j] = v": X[1:] * 8 + 7,
}

#: Their padding is meant.
MEANT = {
    "y[0] = sum(abs(x[i - 1] - x[i]) * (i < N))": 10,
    "y[0] = sum((x[i - 1] - w[i]) ** 2 * (i < N))": 4 + 49 + 4 + 25 + 100,
    "y[0] = sum(where(i == 7, cumsum(w[i]), 0.0))": 15,
    looped("c = w[j]; t = 0 * c", "t += w[j + s] - c", "t[0]", "(-1, 1)"): 0,
    looped("c = w[j]; t = 0 * c", "t += w[j + s] - c", "t[0]", "range(-1, 2)"): 0,
    **{
        looped("p = program_id(0); t = 0.0", step, "t", over): 0
        for step, over in [
            ("t += w[p + s] - w[p]", "range(-1, 2)"),
            ("t += w[p + s] - w[p]", "static_range(-1, 2)"),
            ("t += w[s] - w[p]", "range(p - 1, p + 2)"),
            ("t += w[(p + s) * K // 6] - w[p * K // 6]", "range(-1, 2)"),
        ]
    },
    looped("t = 0.0", 't += exp(x[s - 1, border="wrap"])', "t", "range(2)"): np.exp([-4, -3]).sum(),
    "y[j] = w[at[j - 1]]": [2, 3, 4, 5],
    looped("t = 1.0", "t = x[s - 1] - 2 * t", "t", "range(2)"): 1,
    looped("t = 1.0", "t = fma(2.0, t, x[s - 1])", "t", "range(2)"): 1,
    looped("n = -1", "if w[s] == 0 { n = s; break }", "n", "range(99)"): 5,
    "y[j] = w[at[j - 1, mask=j > 0 and j < N]]": [2, 3, 4, 5],
    "y[j] = w[at[j - 1, mask=j != 0]]": [2, 3, 4, 5],
    "p = program_id(0); y[0] = w[at[p - 1, mask=p > 0]]": 2,
    "y[j] = w[at[0, mask=N > 9] + j]": W[:4],
    "o = arange(1); y[j] = w[sum(at[o, mask=o < program_id(0)]) + j]": W[:4],
    "o = 0; for s in static_range(2) { o += at[s, mask=s < program_id(0)] }; y[o + j] = 1": [1] * 4,
    "y[0] = sum(x[i % N] + 1); y[1] = max(x[i % 6])": [-13, -1],
    "o = 0; for s in range(2) { y[o] = 1; o += at[4] }": [1, 1, 9],
    "y[j] = 0; for s in range(-1, 2) { y[j] += w[j + s] - w[j] }": [0, -5],
    looped("v = w[i]; t = 0 * v", "t += v[i + s] - v", "t[4]", "range(2)"): -5,
    "for s in range(99) { if w[s] == 0 { y[0] = s; break } }": 5,
    "for s in range(N) { if w[s - 1] == 0 { y[0] += 1 } }": 10,
    "y[j] = w[sum(where(i == 0, at[i, mask=i > 0], 0)) + j]": W[:4],
    "y[j] += 1; y[j] *= w[j - 1]": [0, 20],
    "for s in range(6) { if w[s] == 0 { y[s // 2 * 2 + s % 2] = 1 } }": [9, 9, 9, 9, 9, 1],
    looped("t = 0.0", "t += sum(where(j == 3, cumsum(w[s + j]), 0))", "t", UNROLLED): 15,
    looped("t = 0.0", "t += cumsum(w[s + j])[minimum(N, 3)]", "t", UNROLLED): 15,
    "y[i, mask=w[i] == 0] = 1": [9, 9, 9, 9, 9, 1],
    "p, q = split(reshape(w[i], [4, 2])); y[j] = p * q": [8, 3, 0, 0],
    "y[i] = x[i] % 2": [-1, -1, 0, -1, 0, 0],
    "y[0] = min(where(i < N and w[i] == 0, i, N))": 5,
}


@pytest.mark.parametrize("target", ["interpreter", "cpu"])
@pytest.mark.parametrize("body", [*MENDED, *FREE, *MEANT])
def test_results(body, target):
    arguments, expected = given(), np.atleast_1d((MENDED | FREE | MEANT)[body])
    run(source(body), target=target, **arguments)
    np.testing.assert_allclose(arguments["y"][: len(expected)], expected, rtol=1e-5, atol=1e-6)


#: For two programs, each with a block `p`.
SHARED = {
    "atomic_min(y[j], w[p] + a[1, j])": [4, 5, 6, 4],
    "if w[4 + program_id(0)] < 9 { atomic_add(y[0], 1) }": 10,
    "r = program_id(0); u[r, j] = minimum(u[r, j], w[p]); atomic_min(y[j], u[r, j])": W[:4],
    "atomic_add(y[0], abs(w[program_id(0) - 1] - w[program_id(0)]))": 13,
}


@pytest.mark.parametrize("body", SHARED)
def test_programs_that_update_the_same_elements(body):
    text = source(f"p = program_id(0) * 4 + j; {body}").replace("y:", "u: f32[M, N], inout y:")
    run(text, (2,), u=np.full_like(A, 9), **(arguments := given()))
    expected = np.atleast_1d(SHARED[body])
    assert arguments["y"][: len(expected)].tolist() == expected.tolist()


#: `r` and `c` are blocks of `R` and `C` lanes. Every lane but the first is outside each array.
SHORT = {
    "y[0] = max(x[c + 5]); y[1] = min(w[c + 5]); y[2] = max(x[c + 4])": [-np.inf, np.inf, -4],
    "y[0] = sum(exp(x[c + 5])); y[1] = all(x[c + 5]); y[2] = histogram(at[c + 5], 2)[0]": [0, 1, 0],
    "y[0] = cumprod(w[c + 5])[0]; y[1] = reduce(exp(x[c + 5]), 0, plus)": [1, 0],
    "y[0] = max(x[c, mask=c > 0]); y[1] = max(x[i][5 : 5 + C])": [-np.inf] * 2,
    "y[0] = max(a[r + 3, c]); y[1] = max(a[r, c + 5]); y[2] = max(a[r + 3, j])": [-np.inf] * 3,
    "y[0] = max(ravel(a[r + 3, j])); y[1] = max(trans(a[r + 3, c]), 1)[0]": [-np.inf] * 2,
    "y[0] = sum(exp(a[r, c + 5] - w[r][:, None]), 1)[0]": 0,
    "y[0] = sum(exp(a[r + 3, c] - w[c]), 0)[0]": 0,
    "y[0] = sum(exp(a[r + 3, c] - expand_dims(w[c], 0)), 0)[0]": 0,
    "y[0] = sum(exp(a[r, c + 5] - sum(a[r, j], 1, keep_dims=true)), 1)[0]": 0,
    "y[0] = sum(exp(a[r + 3, c]), 1)[0]": 1,
    "y[0] = dot(exp(a[r, c + 5]), exp(b[c + 5, r]))[0, 0]": 0,
    "y[0] = min(dot(a[r + 3, i], b[i, c]))": np.inf,
    "y[0] = sum(exp(reshape(x[arange(2 * C) + 5], [C, 2])), 0)[0]": 0,
    "y[0] = sum(exp(split(reshape(x[arange(2 * C) + 5], [C, 2]))[0]))": 0,
    "y[0] = max(gather(x[i], arange(C) + 5, 0)); y[1] = sum(exp(topk(x[i + 5], C)))": [-np.inf, 0],
    "y[0] = max(cat(x[c + 5], x[r])); y[1] = max(interleave(x[c + 5], x[c + 4]))": [-3, -4],
    "v = x[j]; v[:C] = x[c + 5]; y[0] = max(v[:C])": -np.inf,
    "y[0] = sum(abs(x[(c + 6) % N] - x[c + 5]))": 0,
    "y[0] = sum(where(c == 0, exp(x[c + 5]), 0.0))": 1,
    "y[at[c, mask=c > 0] + program_id(0)] = 1": 9,
    looped("m = -inf", "m = maximum(m, max(x[s + c]))", "m", "range(8)"): -1,
    looped("t = 0.0", "t += sum(x[s + c]) + 1", "t", "range(8)"): -7,
    looped("t = zeros([R], f32)", "t += exp(a[r + 3, s])", "min(t)", "range(N)"): np.inf,
}


@pytest.mark.parametrize("target", ["interpreter", "cpu"])
@pytest.mark.parametrize("body", SHORT)
def test_a_block_of_one_lane_is_as_any_other(body, target):
    expected = np.atleast_1d(SHORT[body])
    for rows, columns in product((1, 2), repeat=2):
        blocks = f"const R = {rows}; const C = {columns}; r, c = 99 * arange(R), 99 * arange(C)"
        run(source(f"{blocks}; {body}"), target=target, **(arguments := given()))
        assert arguments["y"][: len(expected)].tolist() == expected.tolist(), blocks


@pytest.mark.parametrize("body", FREE)
def test_harmless_padding_gets_no_mask(body, monkeypatch):
    masked = print_function(lowered(source(body), **given())[0])
    monkeypatch.setattr(lowering, "mask_padding", lambda *_: None)
    assert masked == print_function(lowered(source(body), **given())[0])


def test_unrolled_code_deeper_than_pythons_stack():
    body = looped("t = zeros([4], f32)", "t += exp(x[s + j])", "sum(t)", "static_range(0, 1200, 4)")
    run(source(body), **(arguments := given()))
    assert arguments["y"][0] == pytest.approx(np.exp(X).sum())
