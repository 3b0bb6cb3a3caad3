"""Parts of tiles, beside NumPy."""

import numpy as np
import pytest

from support.tile_kernels import run

X = np.arange(1, 25, dtype=np.float32).reshape(4, 6)
HEAD = "kernel k(x: f32[4, 6], k: i32, out y: f32[4, 6]) { i, j = arange(4), arange(6); v = x[i, j]"


def result(body, target, k=2):
    y, text = np.zeros_like(X), f"{HEAD}; r, c = i[:, None], j[None, :]; {body}; y[i, j] = v }}"
    run(text.replace("; ", "\n"), target=target, x=X, k=np.int32(k), y=y)
    return y


@pytest.mark.parametrize("target", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    "statement",
    [
        "v = v[3 - r, (c + r) % 6]",
        "v += v[k, 5 - j]",
        "v += v[i, -1][:, None]",
        "v[:, :3] = v[:, 3:]",
        "v[::-2, 1::2] = v[:2, :3]",
        "v[..., 2] = i",
        "v[k] += 1",
        "v[-k, 4:] = 0",
    ],
)
def test_as_in_numpy(statement, target):
    i, j = np.arange(4), np.arange(6)
    names = {"v": X.copy(), "i": i, "j": j, "r": i[:, None], "c": j[None, :], "k": 2}
    exec(statement, names)
    np.testing.assert_array_equal(result(statement, target), names["v"])


def test_a_place_outside_gives_0_and_takes_nothing():
    expected = np.pad(X, ((1, 0), (0, 1)))[:4, 1:]
    np.testing.assert_array_equal(result("v[k] = 9; v = v[r - 1, c + 1]", "cpu", k=4), expected)


def test_a_loop_carries_the_change_and_other_names_do_not_see_it():
    body = "u = v; for s in range(k) { v[s, 0] = 0 }; v -= u"
    expected = np.where(np.isin(X, X[:2, 0]), -X, 0)
    np.testing.assert_array_equal(result(body, "cpu"), expected)
