"""Declared kernels from their source to the oracle's results, against plain NumPy and loops."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilery
from support.declared import lowered, meaning
from tilery.declared import graph as g
from tilery_compiler.ir.types import DTYPES

X = np.random.default_rng(0).normal(size=7)
A = np.random.default_rng(1).normal(size=(5, 7))
STARTS = np.array([0, 2, 2, 6, 7], np.int32)
LINE = "x: f64[N], out y: f64[N]"


def kernel(parameters, body, helpers=""):
    return f"{helpers}\nkernel k({parameters}) {{\n{body.replace('; ', chr(10))}\n}}"


def line(body, helpers="", x=X):
    return meaning(kernel(LINE, f"axis i < N; {body}", helpers), x=x)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_layer_norm():
    text = """
    kernel k(x: T[M, N], weight: T[N], bias: T[N] = none, eps: f32 = 0.25, out y: T[M, N]) {
        axis m < M, n < N
        centred = x[m, n] - mean(x[m, n], n)
        scaled = centred * rsqrt((centred * centred).mean(axis=n) + eps) * weight[n]
        if bias is not none { scaled += bias[n] }
        y[m, n] = scaled
    }"""
    expected = (A - A.mean(1, keepdims=True)) / np.sqrt(A.var(1, keepdims=True) + 0.25) * X
    assert_allclose(meaning(text, x=A, weight=X), expected)
    assert_allclose(meaning(text, x=A, weight=X, bias=X), expected + X)


def test_causal_attention():
    text = """
    kernel k(q: T[S, const D], k: T[S, D], v: T[S, E], out o: T[S, E]) {
        axis i < S, j < i + 1, d < D, e < E
        weights = softmax(sum(q[i, d] * k[j, d], d) / sqrt(D), j)
        o[i, e] = sum(T(weights) * v[j, e], j)
    }"""
    scores = np.where(np.tri(5), A @ A[::-1].T / np.sqrt(7), -np.inf)
    assert_allclose(meaning(text, q=A, k=A[::-1], v=A[:, :3]), softmax(scores) @ A[:, :3], 1e-13)


def test_an_axis_is_bound_and_free_in_one_expression():
    text = """
    kernel k(pos: T[N, 3], mass: T[N], out pull: T[N, 3]) {
        axis i < N, j < N, c < 3
        d = pos[j, c] - pos[i, c]
        pull[i, c] = sum(d * mass[j] * rsqrt(sum(d * d, c) + 0.5) ** 3, j)
    }"""
    d = A[None, :, :3] - A[:, None, :3]
    expected = (d * X[:5, None] * ((d * d).sum(2, keepdims=True) + 0.5) ** -1.5).sum(1)
    assert_allclose(meaning(text, pos=A[:, :3], mass=X[:5]), expected)


def test_sparse_rows():
    text = """
    kernel k(starts: i32[M + 1], columns: i32[Z], x: T[Z], out y: T[M], out share: T[Z]) {
        axis r < M, j in range(starts[r], starts[r + 1])
        y[r] = sum(x[j] * x[columns[j]], j)
        share[j] = x[j] / sum(x[j], j)
    }"""
    columns = np.array([3, 1, 0, 6, 6, 2, 5], np.int32)
    y, share = meaning(text, starts=STARTS, columns=columns, x=X)
    assert_allclose(y, [part.sum() for part in np.split(X * X[columns], STARTS[1:-1])])
    assert_allclose(share, np.concatenate([p / p.sum() for p in np.split(X, STARTS[1:-1])]))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("x[i] - max(x[i], i) * min(x[i], i)", X - X.max() * X.min()),
        (
            "prod(x[i], i) + argmax(x[i], i) - 10 * x[i].argmin(i)",
            X.prod() + X.argmax() - 10 * X.argmin(),
        ),
        ("any(x[i] > 1, i) + 2 * all(x[i] > 0, i) + 4 * all(x[i] < 9, i)", 5),
        ("softmax(x[i], i) + logsumexp(x[i], i)", softmax(X) + np.log(np.exp(X).sum())),
        ("softmax(x[i] - inf, i)", 0),
        ("logsumexp(where(i == 2, inf, x[i]), i)", np.inf),
        ("cumsum(x[i], i) + cumprod(x[i], i, reverse=true)", X.cumsum() + X[::-1].cumprod()[::-1]),
        ("sum(1, i) + mean(i, i)", 10),
        ("xor_sum(i + 2, i) + 100 * reduce_or(i + 2, i)", (2 ^ 3 ^ 4 ^ 5 ^ 6 ^ 7 ^ 8) + 1500),
        ("x[i - 1] + x[-1] + (x[i + 1] else 5)", np.r_[0, X[:-1]] + X[-1] + np.r_[X[1:], 5]),
        ("x[i, mask=i > 2] + (x[i, mask=i < 1] else 9)", np.r_[X[0], 9, 9, X[3:] + 9]),
        ("x[(i - 1) % N] + (i - 3) // 2", np.roll(X, 1) + (np.arange(7) - 3) // 2),
        ("x[i] % 0.5 + x[i] // -0.25", X % 0.5 + X // -0.25),
        ("x[i] * sqrt(2.0) / N + sqrt(N) + i / 3", X * 2**0.5 / 7 + 7**0.5 + np.arange(7) / 3),
        (
            "abs(x[i]) ** 1.5 + abs(x[i]) ** -2.5 + x[i] ** -2",
            abs(X) ** 1.5 + abs(X) ** -2.5 + X**-2,
        ),
        ("2 ** i + abs(x[i]) ** 0.3 + x[i] ** 0", 2 ** np.arange(7) + abs(X) ** 0.3 + 1),
        (
            "tanh(x[i]) + atan2(i, 2) + ldexp(x[i], 3)",
            np.tanh(X) + np.arctan2(np.arange(7), 2) + 8 * X,
        ),
        (
            "clamp(x[i], 0, 0.5) + fma(x[i], 2, i) + cdiv(i, 3)",
            X.clip(0, 0.5) + 2 * X + np.arange(7) - np.arange(7) // -3,
        ),
        ("popc(i) + x[i].sigmoid()", np.array([0, 1, 1, 2, 1, 2, 2]) + 1 / (1 + np.exp(-X))),
        ("1 < i <= 3 or not i", [1, 0, 1, 1, 0, 0, 0]),
    ],
)
def test_values(value, expected):
    assert_allclose(line(f"y[i] = {value}"), expected, 1e-13)


def test_reductions_over_nothing():
    text = kernel(
        "x: f32[N], out y: f32[6]",
        "axis i < N; v = x[i]; y[0] = sum(v, i); y[1] = prod(v, i); y[2] = mean(v, i); "
        "y[3] = max(v, i); y[4] = argmax(v, i); y[5] = logsumexp(v, i)",
    )
    assert_array_equal(meaning(text, x=np.zeros(0, "f")), [0, 1, np.nan, -np.inf, -1, -np.inf])


def test_helpers_take_axes_and_declare_their_own():
    helpers = """
    fn centred(v, axis) { return v - mean(v, axis) }
    fn total(x) {
        axis i < x.shape[0]
        return sum(x[i], i)
    }
    fn affine(a, b, c, d) { return a * c, b * c + d }
    fn larger(a, b) {
        if abs(a) > abs(b) { return a }
        return b
    }"""
    assert_allclose(line("y[i] = centred(x[i], i) * total(x)", helpers), (X - X.mean()) * X.sum())
    assert_allclose(line("y[i] = reduce(x[i], i, larger)", helpers), X[abs(X).argmax()])
    smoothed = line("_, h = associative_scan((0.5, x[i]), i, affine); y[i] = h", helpers)
    assert_allclose(smoothed, list(itertools.accumulate(X, lambda h, x: 0.5 * h + x)))


@pytest.mark.parametrize("bounds", [(1, 7, 2), (6, -1, -1), (5, 0, -3), (4, 2, 2)])
def test_an_axis_with_a_step(bounds):
    start, stop, step = bounds
    body = f"axis j in range({start}, N + {stop - 7}, {step}); y[j] = cumsum(x[j], j)"
    y, best = meaning(kernel(f"{LINE}, out best: i64[]", f"{body}; best[] = argmax(x[j], j)"), x=X)
    taken, expected = list(range(*bounds)), np.zeros(7)
    expected[taken] = X[taken].cumsum()
    assert_allclose(y, expected)
    assert best == max(taken, key=X.__getitem__, default=-1)


@pytest.mark.parametrize("size", [0, 1, 7])
@pytest.mark.parametrize(
    "bounds",
    [
        "0, i + 1", "i + 1, N", "i - 1, i + 2", "2 * i, 2 * i + 1", "i, i + N - 3", "0, i + 4",
        "i * i, i * i + 2", "0, 5 - i // 2", "3 - i, 2 * i",
    ],
)  # fmt: skip
def test_ragged_axes_reduce_in_either_order(bounds, size):
    """What lies within the hull of `j`, but in no tuple, must not count."""
    text = kernel(
        "x: f64[N], out rows: f64[N], out columns: f64[9], out nested: f64[], out whole: f64[2]",
        f"axis i < N, j in range({bounds}); f = x[i] + j; rows[i] = mean(f, j); "
        "columns[j] = 1 + sum(f, i); nested[] = sum(1 + sum(f, i), j); "
        "whole[0] = mean(f, [j, i]); whole[1] += j",
    )
    rows, columns, nested, whole = meaning(text, x=X[:size])
    spans = [range(*eval(bounds, {"i": i, "N": size})) for i in range(size)]
    f = {(i, j): X[i] + j for i, span in enumerate(spans) for j in span}
    sums = {j: 1 + sum(v for (_, other), v in f.items() if other == j) for _, j in f}
    assert_allclose(rows, [X[i] + np.mean(s) if s else np.nan for i, s in enumerate(spans)])
    assert_allclose(columns, [sums.get(j, 0) for j in range(9)])
    assert_allclose(nested, sum(sums.values()))
    assert_allclose(whole, [np.mean([*f.values()]) if f else np.nan, sum(j for _, j in f)])


def test_a_sum_along_a_parent_that_meets_no_child_leaves_it_ragged():
    body = "axis i < M, j < i + 1, c < N; y[i] = sum(sum(a[i, c], i) * a[j, c], [j, c])"
    found = meaning(kernel("a: f64[M, N], out y: f64[M]", body), a=A)
    assert_allclose(found, (A @ A.sum(0)).cumsum())


def test_three_nested_ragged_axes():
    body = "axis i < N, j < i + 1, k < j + 1; f = x[i] * (k + 1); y[k] = sum(f, i); "
    body += "z[] = sum(sum(sum(f * j, i), j), k)"
    y, z = meaning(kernel(f"{LINE}, out z: f64[]", body), x=X)
    assert_allclose(y, [X[k:].sum() * (k + 1) for k in range(7)])
    tuples = [(i, j, k) for i in range(7) for j in range(i + 1) for k in range(j + 1)]
    assert_allclose(z, sum(X[i] * (k + 1) * j for i, j, k in tuples))


@pytest.mark.parametrize(
    ("types", "value", "x", "z", "expected"),
    [
        ("u8 u8", "x[i] + z[i]", 200, 100, 300),
        ("u8 u8", "x[i] - z[i]", 1, 2, -1),
        ("u8 u8", "x[i + 1] else -inf", 1, 2, -np.inf),
        ("bool bool", "x[i] + z[i]", True, True, 2),
        ("bool bool", "~(x[i] ^ z[i])", True, True, 1),
        ("f16 f16", "x[i] + z[i]", 2048, 1, 2049),
        ("f16 f16", "f16(x[i] + z[i]) + 1", 2048, 1, 2049),
        ("i32 u32", "x[i] + z[i]", -2, 1, -1),
        ("i32 u32", "x[i] < z[i]", -2, 1, 1),
        ("u32 u8", "(x[i] ^ z[i]) * 2", 2**31, 1, 2),
        ("u32 u8", "x[i] * -1", 3, 0, -3),
        ("i32 i32", "x[i] + 2**40", 1, 0, 2**40 + 1),
        ("i32 i32", "x[i] // z[i] * 10 + x[i] % z[i]", -7, 2, -39),
        ("i32 i32", "sum(x[i] + 0 * z[j], j)", 2**30, 0, 2**32),
        ("i32 i32", "x[i] / z[i]", 1, 3, 1 / 3),
        ("i32 i32", "z[x[i] * z[i]] else 7", 2**16, 2**16, 7),
        ("i32 i32", "z[i + x[i] * z[i]] else 7", 2**16, 2**16, 7),
        ("f32 f64", "0.1 * i + x[i] * 0 + z[i] + 1 / N", 0, 0, 1),
        ("f32 f64", "z[i] + sqrt(N + 1)", 0, 0, 2**0.5),
        ("f32 f32", "x[i].to(i32, bitcast=true)", 1, 0, 0x3F800000),
        ("f32 f32", 'x[i].to(f16, "rtz")', 2051, 0, 2050),
    ],
)
def test_arithmetic(types, value, x, z, expected):
    first, second = (DTYPES[t].numpy for t in types.split())
    text = kernel("x: T[N], z: U[N], out y: f64[N]", f"axis i < N, j < 4; y[i] = {value}")
    assert meaning(text, x=np.array([x], first), z=np.array([z], second)) == [expected]


@pytest.mark.parametrize(
    ("border", "mode"), [("clamp", "edge"), ("wrap", "wrap"), ("mirror", "reflect")]
)
@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_borders(border, mode, size):
    body = f'axis i < N, j < 40; t[i - 2] = x[i]; y[j] = x[j - 20, border="{border}"]; '
    body += f'z[j] = t[j - 22, border="{border}"]'
    y, z = meaning(kernel("x: f64[N], out y: f64[40], out z: f64[40]", body), x=X[:size])
    expected = np.pad(X[:size], 20, mode)[:40] if size else np.zeros(40)
    assert_array_equal([y, z], [expected, expected])


def test_stores_apply_in_order_and_reads_see_the_past():
    text = kernel(
        "inout x: f64[N], out y: f64[N]",
        "axis i < N; x[i] *= x[i - 1]; x[0] += 5; y[i] = x[i]; "
        "y[i // 2] -= 1; y[-1, mask=N > 1] = 3",
    )
    x, y = meaning(text, x=X)
    assert_allclose(x, np.r_[5, X[1:] * X[:-1]])
    assert_allclose(y, np.r_[X[:6] - [2, 2, 2, 1, 0, 0], 3])


@pytest.mark.parametrize(
    "index",
    [
        "i * N + j, 0", "2 * i + c, j", "i // 4, i % 4", "N - 1 - i, 0", "(i + s) % N, j", "i, i",
        "i + j, j", "at[i], at[j]", "at[i] + j, 0", "i // s, i % s", "i * s + j, 0", "i % s, 0",
        "where(i % 2 == 0, i // 2, -1), 0", "i // 2, 0, mask=i % 2 == 1", "i ^ 1, j",
    ],
)  # fmt: skip
def test_indices_that_may_be_one_to_one_are_accepted(index):
    text = kernel(
        "at: i32[N], s: i64, out y: f32[N * N, N]", f"axis i < N, j < N, c < 2; y[{index}] = 1"
    )
    assert meaning(text, at=np.arange(5, dtype="i"), s=5).max() == 1


def test_blocks_of_a_size_that_the_call_gives():
    body = "axis r < cdiv(N, b), j in range(r * b, r * b + b); y[j] = x[j] / sum(x[j], j)"
    expected = np.concatenate([part / part.sum() for part in np.split(X, [3, 6])])
    assert_allclose(meaning(kernel(f"b: i32, {LINE}", body), x=X, b=3), expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "t[i] = 2 * x[i]; y[i] = t[i + 1] + t[-1] + t.shape[0]",
            2 * np.r_[X[1:], 0] + 2 * X[-1] + 7,
        ),
        ("axis j in range(-1, N + 1); t[j] = j; y[i] = t[i - 2] else 9", [9, -1, 0, 1, 2, 3, 4]),
        ("t[i] = 1; t[N] = 0.5; t[0] = x[0]; y[i] = t[i + 1] * t[0]", np.r_[[1] * 6, 0.5] * X[0]),
        (
            "axis b < 3; h[b] = 0; h[i32(x[i] > 0) * 3] += 1; y[i] = h[i] else -1",
            [2, 0, 0, -1, -1, -1, -1],
        ),
        ("t[i // 2] += x[i]; y[i] = t[i] else 9", np.r_[np.r_[X, 0].reshape(4, 2).sum(1), 9, 9, 9]),
        ("axis c < 2; t[c * N + i] = x[i] + c; y[i] = t[i + N + 1] else 9", np.r_[X[1:] + 1, 9]),
        ("if i < 3 { t[i] = 1 } else { t[i] = x[i] }; y[i] = t[i + 1]", np.r_[1, 1, X[3:], 0]),
        ("t[i] = 1; if x[0] > 0 { t[i] = 2 }; if x[0] < 0 { t[i] = 3 }; y[i] = t[i]", 2),
        ("t[i] = x[i]; u = t; u[i] *= 2; y[i] = u[i] + t[i]", 3 * X),
        (
            "t[i] = x[i]; for _ in static_range(2) { t[i] = t[i - 1] }; y[i] = t[i]",
            np.r_[0, 0, X[:5]],
        ),
        ("t[i] = x[i]; for _ in range(2) { t[i] = t[i - 1] }; y[i] = t[i]", np.r_[0, 0, X[:5]]),
        (
            "t[i] = 0; for _ in range(2) { t[i] = t[i + 1] + 0.5; t[0] = 7 }; y[i] = t[i]",
            [7, 1, 1, 1, 1, 1, 0.5],
        ),
        (
            "t[i + 1] = i; for _ in range(2) { u[i + 1] = t[i]; t = u }; y[i] = t[i + 1]",
            [0, 0, 0, 1, 2, 3, 4],
        ),
        (
            "s = 0; for k in range(3) { t[i] = x[i] * k; s += t[i + 1] }; y[i] = s",
            3 * np.r_[X[1:], 0],
        ),
    ],
)
def test_local_arrays(body, expected):
    assert_allclose(line(body), expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if x[i] > 0 { v = x[i] } else { v = 2 }; y[i] = v", np.where(X > 0, X, 2)),
        ("if i > 2 { return }; y[i] = x[i]", np.r_[X[:3], 0, 0, 0, 0]),
        ("if i % 2 == 0 { y[i // 2] = x[i] }", np.r_[X[::2], 0, 0, 0]),
        (
            "h = 0; for t in range(N) { h = h * 0.5 + x[t]; y[t] = h }",
            [*itertools.accumulate(X, lambda h, x: h / 2 + x)],
        ),
        (
            "h = 1; s = 0; for t in range(3) { s += sum(h * x[0], i); h = x[i] }; y[i] = s",
            X[0] * (7 + 2 * X.sum()),
        ),
        ("s = 0; for k in range(i) { s += x[k] }; y[i] = s", X.cumsum() - X),
        ("for k in range(i, N, 2) { y[k] += 1 }", [1, 1, 2, 2, 3, 3, 4]),
        ("for s in range(0, N, 2) { axis c < 2; y[s + c] = s }", [0, 0, 2, 2, 4, 4, 6]),
        ("for t in range(N) { axis j < t + 1; y[t] = sum(x[j], j) }", X.cumsum()),
        (
            "n = i + 1; c = 0; while n != 1 { n = where(n % 2, 3 * n + 1, n // 2); c += 1 }; "
            "y[i] = c",
            [0, 1, 7, 2, 5, 8, 16],
        ),
        ("n = i; if i % 2 == 0 { while n != 0 { n -= 2 } }; y[i] = n", [0, 1, 0, 3, 0, 5, 0]),
        (
            "s = 0; for k in range(N) { if k == 1 { continue }; if k > i { break }; s += k }; "
            "y[i] = s",
            [0, 0, 2, 5, 9, 14, 20],
        ),
        (
            "s = 0; for a in range(3) { for b in range(a, 3) { s += b * i } }; y[i] = s",
            8 * np.arange(7),
        ),
        ("v = abs(x[i]); while max(v, i) > 0.1 { v /= 2 }; y[i] = v", abs(X) / 16),
    ],
)
def test_control_flow(body, expected):
    assert_allclose(line(body), expected, atol=1e-15)


def test_a_loop_widens_what_it_carries():
    body = "axis i < N; h = x[i]; u[i] = x[i]; for t in range(3) { h += 1; u[i] += 1 }; "
    body += "y[i] = h + u[i]"
    assert meaning(kernel("x: f16[N], out y: f32[N]", body), x=np.array([2048], "e")) == [4102]


def test_assertions_hold_where_they_are_reached():
    assert_array_equal(line("if i > 0 { assert x[i] != x[0] }; y[i] = 1"), 1)
    with pytest.raises(tilery.TileryError, match="too low"):
        line('assert x[i] > 0, "too low"')


def test_the_graph_keeps_names_and_makes_conversions_explicit():
    body = "axis i < N; y[i] = libdevice.j0(tanh(x[i] * x[i])) + rand4x(1, i, n_rounds=7)[2]"
    graph, _, _ = lowered(kernel("x: f16[N], out y: f16[N + 1]", body), x=X.astype("e"))
    ((array, (store,)),) = graph.outputs.items()
    applied = {node.function: node for node in g.walk([store.value]) if isinstance(node, g.Apply)}
    assert set(applied) == {"cast", "*", "tanh", "libdevice.j0", "rand4x", "+"}
    assert [x.arguments[0].dtype.name for x in applied["*"].arguments] == ["f16", "f16"]
    assert (applied["rand4x"].arguments[2], applied["rand4x"].item) == (7, 2)
    assert array.shape == (g.apply("+", g.Scalar(g.I64, "N"), g.ONE),)
    assert store.value.span.line == 4


def test_a_ragged_axis_on_its_own_runs_over_plain_bounds():
    graph, _, _ = lowered(kernel(LINE, "axis i < N, j < i + 1; y[j] = sum(x[i] * x[j], i)"), x=X)
    ((store,),) = graph.outputs.values()
    assert store.ranges == ((g.Axis("j"), g.ZERO, g.Scalar(g.I64, "N")),)


@pytest.mark.parametrize(("border", "place"), [("clamp", 0), ("wrap", -1), ("mirror", 1)])
def test_a_border_also_takes_a_negative_literal(border, place):
    assert_array_equal(line(f'y[i] = x[-1, border="{border}"]'), np.full(7, X[place]))
