"""`flatten` in `bind`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.exported import link, needs_cc
from support.specs import refused, write_spec

KERNEL = """
kernel k(flat: f32[M, L], whole: f32[M, A, B], out y: f32[M, L]) {
    m, i = program_id(0), arange(64)
    y[m, i] = flat[m, i] + whole[m, 0, 0]
}
"""
REST = """
params: {x: "f32[M, A, B]", y: "out f32[M, A, B]"}
bind: {flat: "flatten(x, 1)", whole: x, y: "flatten(y, -2)"}
launch: {grid: M}
"""
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(("x", "copies"), [(X, 0), (X[::-1], 0), (X[..., ::2], 0), (X[..., 1:], 1)])
def test_an_array_is_copied_only_if_it_cannot_be_merged(tmp_path, target, x, copies):
    op = tilery.load(write_spec(tmp_path, KERNEL, REST))
    assert_array_equal(op(x), x + x[:, :1, :1])
    assert len(op.dispatcher.prepare((x,), {}).plan.copies) == copies


def test_an_output_is_copied_back(tmp_path, target):
    y = np.zeros((2, 4, 3), np.float32).transpose(0, 2, 1)
    tilery.load(write_spec(tmp_path, KERNEL, REST))(X, y=y)
    assert_array_equal(y, X + X[:, :1, :1])


def test_a_step_flattens_the_scratch_that_it_makes(tmp_path, target):
    kernels = """
    kernel double(x: f32[L], out t: f32[M, A, B], out flat: f32[L]) {
        flat[arange(64)] = 2 * x[arange(64)]
    }

    kernel pick(t: f32[M, A, B], out y: f32[M]) {
        y[arange(8)] = t[arange(8), 1, 2]
    }
    """
    rest = """
    params: {x: "f32[M, A, B]", y: "out f32[M]"}
    steps:
      - {kernel: double, bind: {x: "flatten(x, 0)", flat: "flatten(t, 0)"}, launch: {grid: 1}}
      - {kernel: pick, launch: {grid: 1}}
    """
    op = tilery.load(write_spec(tmp_path, kernels, rest))
    assert_array_equal(op(X), 2 * X[:, 1, 2])
    assert not op.dispatcher.prepare((X,), {}).plan.launches[0].may_alias


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("flatten(z, 1)", "unknown-name", "no array `z`"),
        ("flatten(x)", "spec-bind", "`flatten(x, 1)`"),
        ("flatten(x, M)", "spec-bind", "a number for the axis"),
        ("flatten(x, 3)", "bad-expression", "`x` has no axis 3"),
        ("flatten(x, 0)", "argument-rank", "`flat` must have 2 axes"),
    ],
)
def test_mistakes(tmp_path, text, code, words):
    with refused(code, words):
        tilery.load(write_spec(tmp_path, KERNEL, REST.replace("flatten(x, 1)", text)))(X)


@needs_cc
def test_an_export_checks_the_strides(command, tmp_path):
    write_spec(tmp_path, KERNEL, REST)
    command("export k.yaml")
    function, y = link("k"), np.zeros_like(X)
    assert function(x=X, y=y) == "OK"
    assert_array_equal(y, X + X[:, :1, :1])
    assert function(x=X[..., 1:], y=np.zeros((2, 3, 3), np.float32)) == "STRIDES"
