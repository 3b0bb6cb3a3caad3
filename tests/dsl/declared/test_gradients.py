"""Derived gradients through `Op.vjp`, against finite differences and known values."""

from functools import partial

import numpy as np
import pytest

import tilery
from support.fuzzing.declared.gradients import check_gradient, gradient_case
from support.fuzzing.declared.smooth import smooth_case
from tilery.declared.derivative.rules import RULES
from tilery.plan.derivatives import derivative_of
from tilery.scheduling import Scheduler


def kernel(body, parameters="x: f64[N], out y: f64[N]", helpers=""):
    return tilery.loads(
        f"{helpers}\nkernel k({parameters}) {{\n{body.replace('; ', chr(10))}\n}}"
    ).k


def listed(results):
    return results if isinstance(results, tuple) else (results,)


def gradient(op, *arguments, weights=None, **keywords):
    results, pullback = op.vjp(*arguments, **keywords)
    return pullback(*(weights or map(np.ones_like, listed(results))))


def assert_matches_differences(op, **named):
    rng = np.random.default_rng(1)
    weights = [rng.standard_normal(y.shape) for y in listed(op(**named))]

    def loss(name, change):
        results = listed(op(**{**named, name: named[name] + change}))
        return sum((w * y).sum() for w, y in zip(weights, results, strict=True))

    found = gradient(op, weights=weights, **named)
    assert found
    for name, ours in found.items():
        assert ours.shape == named[name].shape
        for step in 1e-6 * rng.standard_normal((3, *ours.shape)):
            expected = (loss(name, step) - loss(name, -step)) / 2e-6
            assert (ours * step).sum() / 1e-6 == pytest.approx(expected, rel=1e-5, abs=1e-7)


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


@pytest.fixture(autouse=True)
def oracle():
    with tilery.target("interpreter"):
        yield


FORMS = {
    **{name: f"a {name} b" for name in ("+", "-", "*", "/", "**", "%")},
    **{name: f"{name}(a, b)" for name in ("atan2", "copysign", "fdim", "fmod", "hypot")},
    **{name: f"{name}(a, b)" for name in ("nextafter", "remainder", "rhypot")},
    **{name: f"{name}(a, b, a * b)" for name in ("fma", "norm3d", "rnorm3d")},
    **{name: f"{name}(a, b, a * b, 2 * a)" for name in ("norm4d", "rnorm4d")},
    **{name: f"libdevice.{name}(a)" for name in ("j0", "j1", "y0", "y1")},
    "neg": "-a", "acosh": "acosh(a + 1)", "ldexp": "ldexp(a, 3)", "rcp": "rcp_rn(a)",
    "saturatef": "saturatef(2 * a)",
}  # fmt: skip


@pytest.mark.parametrize("name", RULES)
def test_each_rule(name):
    body = f"axis i < N; a = x[i]; b = z[i]; y[i] = {FORMS.get(name, f'{name}(a)')}"
    op = kernel(body, "x: f64[N], z: f64[N], out y: f64[N]")
    assert_matches_differences(op, x=np.array([0.2, 0.45, 0.8]), z=np.array([0.7, 0.32, 0.15]))


VECTORS = [
    "y[i] = x[i] ** 3 + abs(x[i]) ** 1.5 + x[i] ** 7 + floor(x[i]) + fast_dividef(x[i], 3.0)",
    "y[i] = cumsum(x[i], i) * cumprod(x[i], i, reverse=true)",
    "y[i] = x[i] * prod(x[i], i) + max(x[i], i) - min(x[i] * x[i] + x[i], i)",
    "y[i] = logsumexp(x[i], i) * softmax(x[i], i)",
    "axis j < i + 1; y[i] = sum(softmax(x[i] * x[j], j) * x[j - 1], j)",
    "axis j in range(maximum(i - 2, 0), minimum(2 * i + 1, N)); y[i] = mean(sin(x[j]), j)",
    "axis j < i * i % 5; y[i] = sum(x[j] * x[i], j)",
    'axis d in range(-9, 10); y[i] = sum(d * x[i + d, border="mirror"] ** 2, d)',
    'y[i] = x[i - 2, border="clamp"] * x[2 * i + 1, border="wrap"] + x[(i + 1) % N]',
    "y[i] = x[i // 2] * x[N - 1 - i] + x[-1] + (x[3 * i] else 2.0)",
    "axis d in range(-2, N - 3); y[i] = sum(x[3 * i - d] * x[1 - 3 * i + d] * d, d) + x[3 * i + 1]",
    "axis d < 3; t[i] = sum(x[i - d], d); y[i] = t[i + 1]",
    "axis d < 3; t[i] = sum(x[i + d], d); y[i] = t[2 * i - 1] + t[2 * i] + t[2 * i + 1]",
    "y[i] = where(rand(5, i) < 0.5, x[i], 0) * randn4x(3, i, 7)[1]",
    "y[i] = x[argmax(x[i], i)] * x[i]",
    "y[i] = x[i]; y[2 * i] = sin(x[i]); y[i + 1] += x[i] ** 2",
    "y[i, mask=x[i] > 0] = x[i] ** 2",
    't[i] = sin(x[i]); t[i + 1] += x[i]; y[i] = t[i - 1] * t[i + 2, border="mirror"]',
    "s = x[i]; for t in range(N) { s = sin(s) + x[t] }; y[i] = s",
    "s = x[i]; for t in range(7, 0, -2) { s += x[t] * x[i] }; y[i] = s",
    "a = 1.0; b = 0.0; for t in range(N) { a, b = a * x[t] + b, a; y[t] = a }",
    'u[i] = x[i]; for t in range(3) { u[i] = u[i - 1, border="wrap"] * u[i + 1] }; y[i] = u[i]',
    "for t in range(3) { y[i] = x[i + t] ** 2 }",
    "y[i] = x[i] * reduce(i, i, add)",
]


@pytest.mark.parametrize("body", VECTORS)
def test_each_construct(body):
    assert_matches_differences(kernel(f"axis i < N; {body}"), x=random(7))


def test_optional_and_broadcast_arrays():
    op = kernel(
        "axis m < M, n < N; v = x[m, n] * w[m, n]; if b is not none { v += b[n] }; y[m, n] = v",
        "x: T[...M, N], w: T[...M|1, N|1], b: T[N] = none, out y: T[...M, N]",
    )
    assert_matches_differences(op, x=random(2, 3, 4), w=random(4), b=random(4))
    assert_matches_differences(op, x=random(2, 3, 4), w=random(2, 3, 1))


def test_a_stencil_in_two_dimensions_folds_its_corners():
    body = 'axis i < H, j < W, d < 4, e < 3; y[i, j] = sum(w[d, e] * x[i + d - 2, 2 * j - e, border="clamp"], [d, e])'  # noqa: E501
    op = kernel(body, "x: f64[H, W], w: f64[4, 3], out y: f64[H, W]")
    for shape in ((1, 1), (5, 6)):
        assert_matches_differences(op, x=random(*shape), w=random(4, 3))


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y[0] = max(x[i], i)", [3, 1, 3], [0.5, 0, 0.5]),
        ("y[i] = maximum(x[i], 1)", [0, 1, 2], [0, 0.5, 1]),
        ("y[i] = clamp(x[i], 0, 1)", [-1, 0, 1, 2], [0, 1, 1, 0]),
        ("y[i] = abs(x[i])", [-2, 0, 2], [-1, 0, 1]),
        ("y[i] = x[i] ** 1.5", [0, 4], [0, 3]),
        ("y[0] = prod(x[i], i)", [2, 0, 3], [0, 6, 0]),
        ("y[i] = cumprod(x[i], i)", [2, 0, 3, 0], [1, 8, 0, 0]),
        ("y[i] = where(x[i] > 0, sqrt(x[i]), 0)", [-1, 0, 4], [0, 0, 0.25]),
        ("axis j < N; y[i] = sum(where(x[i] > j, log(x[i]), 0), j)", [0, 2], [0, 1]),
        ("y[i] = softmax(x[i], i) * i", [-np.inf, -np.inf], [0, 0]),
        ("y[i] = softmax(x[i], i) * i", [-1e30, -1e30], [-0.25, 0.25]),
        ("y[i - 1] = log(x[i])", [0, 2], [0, 0.5]),
        ("y[i] = f16(x[i]) + i32(x[i])", [0.1, 2], [1, 1]),
        ("y[i] = x[i]", [], []),
    ],
)
def test_kinks_ties_and_untaken_branches(body, x, expected):
    found = gradient(kernel(f"axis i < N; {body}"), np.array(x, float))
    np.testing.assert_allclose(found["x"], expected, atol=1e-12)


def test_a_masked_row_of_nan_does_not_reach_a_product():
    op = kernel(
        "axis m < M, k < K, n < N; y[m, n] = where(m > 0, sum(x[m, k] * w[k, n], k), 0)",
        "x: f64[M, K], w: f64[K, N], out y: f64[M, N]",
    )
    found = gradient(op, np.array([[np.nan] * 2, [1, 2]]), np.ones((2, 2)))
    assert found["w"].tolist() == [[1, 1], [2, 2]]
    assert found["x"].tolist() == [[0, 0], [2, 2]]


@pytest.mark.parametrize(
    ("line", "what"),
    [
        ("y[i] = reduce(x[i], i, add)", "`reduce` with a helper"),
        ("y[i] = associative_scan(x[i], i, add)", "`associative_scan`"),
        ("y[i] = lgamma(x[i])", "`lgamma`"),
        ("y[i] = (x[i].to(i64, bitcast=true) + 1).to(f64, bitcast=true)", "`bitcast`"),
        ("while v > 1 { v = v / x[i] - 1 }; y[i] = v", "`while`"),
    ],
)
def test_what_has_no_rule_is_refused_by_its_line(line, what):
    op = kernel(f"axis i < N; v = x[i]; {line}")
    with pytest.raises(tilery.CallError, match=what) as raised:
        gradient(op, np.full(3, 2.0))
    assert (raised.value.diagnostic.code, raised.value.diagnostic.span.line) == ("no-gradient", 5)


def test_only_what_is_wanted_needs_a_rule_or_is_computed():
    op = kernel("axis i < N; y[i] = lgamma(z[i]) * x[i]", "x: f64[N], z: f64[N], out y: f64[N]")
    y, pullback = op.vjp(np.ones(2), np.array([3.0, 4.0]))
    found = pullback(np.ones(2), wrt=["x"])
    assert found.keys() == {"x"}
    np.testing.assert_allclose(found["x"], y)


def test_wrong_uses_of_a_pullback_are_refused():
    _, pullback = kernel("axis i < N; y[i] = x[i] * x[i]").vjp(np.ones(2))
    with pytest.raises(tilery.CallError, match="takes gradients of y, but it got 2"):
        pullback(np.ones(2), np.ones(2))
    with pytest.raises(tilery.CallError, match="`z` is no float input"):
        pullback(np.ones(2), wrt="z")
    with pytest.raises(tilery.CallError, match="argument-size"):
        pullback(np.ones(3))
    op = kernel(
        "axis i < N; z[i] += x[i]; y[i] = x[i]", "x: f64[N], inout z: f64[N], out y: f64[N]"
    )
    with pytest.raises(tilery.CallError, match="writes to `z` in place"):
        gradient(op, np.ones(2), np.ones(2))


def test_a_written_backward_serves_vjp_too():
    x, weight = (random(*shape).astype(np.float32) for shape in ((2, 3, 4), (5, 4)))
    found = gradient(tilery.ops.linear, x, weight, np.ones(5, np.float32))
    np.testing.assert_allclose(found["x"], np.broadcast_to(weight.sum(0), x.shape), rtol=1e-5)
    np.testing.assert_allclose(found["bias"], np.full(5, 6))


def test_solvable_reads_become_gathers_and_a_costly_output_is_reused():
    op = kernel("axis i < N, d < 3; y[i] = tanh(sum(x[i + d - 1] * d, d))")
    text = derivative_of(op.dispatcher.spec, {}, ["x"]).text
    assert "y[" in text.replace("grad_y[", "")
    assert "+=" not in text
    assert "tanh" not in text


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("K: i64, out y: f64[K]", "axis k < K, t < N; y[k] = sum(x[t + k], t)"),
        ("w: f64[K], out y: f64[L = N - K]", "axis k < K, t < L; y[t] = sum(x[t + k] * w[k], k)"),
    ],
)
def test_a_windows_gradient_sums_over_its_short_axis(parameters, body):
    text = derivative_of(kernel(body, f"x: f64[N], {parameters}").dispatcher.spec, {}, ["x"]).text
    assert ", k)" in text
    assert ", t" not in text.partition("grad_x[t] =")[2]


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
def test_compiled_gradients_agree_with_the_oracle_and_repeat(target):
    body = 'axis i < N, d < 3; y[i] = softmax(sum(w[d] * x[i - d, border="wrap"], d), i)'
    op = kernel(body, "x: f64[N], w: f64[3], out y: f64[N]")
    found = partial(gradient, op, random(300), random(3), weights=[np.arange(300.0)])
    with tilery.target(target):
        first, second = found(), found()
    for name, expected in found().items():
        np.testing.assert_allclose(first[name], expected, rtol=1e-9, atol=1e-12)
        np.testing.assert_array_equal(first[name], second[name])


#: Those of the first seeds whose kernels have a smooth float result, and a rule for all they use.
SEEDS = [0, 1, 3, 4, 5, 7, 8, 10, 11, 12, 14, 15, 17, 18, 19, 20, 140, 488, 493, 646]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_kernels(seed):
    check_gradient(gradient_case(seed), "cpu" if seed < 5 else "interpreter")


@pytest.mark.parametrize("seed", range(4))
def test_random_smooth_kernels(seed):
    check_gradient(smooth_case(seed), "interpreter")


def test_linear_attention_and_its_gradient_take_no_quadratic_sum(monkeypatch):
    """Its scans are too large to keep, and go both ways."""
    body = "axis s < S, d < D, e < D; u = cumsum(k[s, d] * v[s, e], s); w = cumsum(k[s, d], s)"
    body += "; y[s, e] = sum(q[s, d] * u, d) / sum(q[s, d] * w, d)"
    op = kernel(body, "q: f64[S, D], k: f64[S, D], v: f64[S, D], out y: f64[S, D]")
    arrays, made, schedule = np.abs(random(3, 70, 32)), [], Scheduler.__call__
    monkeypatch.setattr(Scheduler, "__call__", lambda *a: made.append(schedule(*a)) or made[-1])
    expected = gradient(op, *arrays)
    with tilery.target("cpu"):
        found = gradient(op, *arrays)
    np.testing.assert_allclose([*found.values()], [*expected.values()], atol=1e-9)
    assert made
    assert not any("dot(" in launch.source for each in made for launch in each.launches)


def test_the_best_of_many_products_gives_each_side_the_other():
    op = kernel(
        "axis q < Q, l < L, d < D; y[0] = sum(max(sum(x[q, d] * w[l, d], d), l), q)",
        "x: f64[Q, D], w: f64[L, D], out y: f64[1]",
    )
    x, w = np.random.default_rng(0).standard_normal((2, 20, 16))
    chosen = np.eye(20)[(x @ w.T).argmax(1)]
    found = gradient(op, x, w)
    np.testing.assert_allclose(found["x"], chosen @ w)
    np.testing.assert_allclose(found["w"], chosen.T @ x)


def test_a_kept_scan_is_written_before_another_reads_it():
    op = kernel(
        """axis i < N, j < M, d < 3
        scores = sum(w[i, j] * x[i, j], i) * x[d, j]
        a[i, j] = sum(softmax(scores, d) * sum(x[i - d - 2, d] * x[d, j], d), d)
        y[i, j] = cumsum(cumsum(w[i, 2 * j + 2, border="clamp"] * x[i, j], i) * x[i, j], j)
        y[2 * i, j - 1] += sum(a[N - i, 3 * j - d] * x[d, j], d)""",
        "x: f64[N, M], w: f64[K, M], out y: f64[N, M]",
    )
    x, w = np.linspace(-1, 1, 5)[None], np.linspace(-1, 2, 25).reshape(5, 5)
    with tilery.target("cpu"):
        assert_matches_differences(op, x=x, w=w)
