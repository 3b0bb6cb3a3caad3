"""The oracle on source text, against NumPy and plain loops."""

import numpy as np
import pytest

import tilery
from tilery.declared.oracle import scopes


@pytest.fixture(autouse=True, params=[5, scopes.BLOCK])
def any_block(request, monkeypatch):
    monkeypatch.setattr(scopes, "BLOCK", request.param)


def run(parameters, body, *arguments):
    with tilery.target("interpreter"):
        return tilery.loads(f"kernel k({parameters}) {{{body}}}").k(*arguments)


def numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float64)


def test_an_axis_that_is_both_bound_and_free():
    body = """
        axis i < N, j < N, c < 3
        d = pos[j, c] - pos[i, c]
        pull[i, c] = sum(d * mass[j] * rsqrt(sum(d * d, c) + 0.5) ** 3, j)
    """
    pos, mass = numbers(11, 3), numbers(11)
    d = pos[None] - pos[:, None]
    expected = (d * (mass * ((d * d).sum(2) + 0.5) ** -1.5)[..., None]).sum(1)
    found = run("pos: T[N, 3], mass: T[N], out pull: T[N, 3]", body, pos, mass)
    np.testing.assert_allclose(found, expected, atol=1e-13)


def test_an_infinity_spoils_no_earlier_row_of_causal_attention():
    body = """
        axis i < S, j < i + 1, d < D
        o[i, d] = sum(softmax(sum(q[i, d] * q[j, d], d) / 8, j) * v[j, d], j)
    """
    q, v = numbers(9, 4), numbers(9, 4)[::-1].copy()
    v[6] = np.inf
    weights = [np.exp(q[: i + 1] @ q[i] / 8) for i in range(9)]
    expected = [w @ v[: len(w)] / w.sum() for w in weights]
    found = run("q: T[S, D], v: T[S, D], out o: T[S, D]", body, q, v)
    np.testing.assert_allclose(found, expected, atol=1e-13)


def test_a_loop_that_carries_a_ragged_value():
    body = """
        axis r < M, j in range(starts[r], starts[r + 1])
        v = x[j] + r
        for t in range(n) {
            v = v * 2 - max(v, j)
        }
        y[j] = v
    """
    starts, x = np.array([1, 4, 4, 9], np.int32), numbers(10)
    expected = np.zeros(10)
    for r, row in (0, slice(1, 4)), (2, slice(4, 9)):
        expected[row] = x[row] + r
        for _ in range(3):
            expected[row] = expected[row] * 2 - expected[row].max()
    found = run("starts: i32[M + 1], x: T[Z], n: i32, out y: T[Z]", body, starts, x, 3)
    assert np.array_equal(found, expected)


def test_each_trip_makes_a_local_array_anew():
    body = """
        axis i < N
        v = x[i]
        for t in range(n) {
            old[i] = v
            v = old[i - 1] + old[i + 1] - t
            y[t, i] = v
        }
    """
    rows = [x := numbers(13)]
    for t in range(4):
        rows.append(np.convolve(rows[-1], [1, 0, 1], "same") - t)
    assert np.array_equal(run("x: T[N], n: i32, out y: T[4, N]", body, x, 4), rows[1:])


def test_a_while_runs_for_as_long_as_each_element_needs():
    body = """
        axis i < N
        n = x[i]
        steps = 0
        while n != 1 {
            n = where(n % 2 == 0, n // 2, 3 * n + 1)
            steps += 1
        }
        y[i] = steps
    """
    found = run("x: i64[N], out y: i32[N]", body, np.array([1, 2, 3, 6, 7, 27]))
    assert found.tolist() == [0, 1, 7, 8, 16, 111]


def test_a_sum_of_floats_rounds_once():
    x = np.array([2**24, *[1] * 10], np.float32)
    assert run("x: T[N], out y: T[]", "\naxis i < N\ny[] = sum(x[i], i)\n", x) == 2**24 + 10
