"""Kernels that exist only as IR."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.specs import refused

DOUBLE = """tilery-ir 2
kernel double(%N: i64, %step: i64, %by: f32, %x: *f32, %y: *f32, %pitch: i64) {
    %from = array %x, %N, %step role="in"
    %to = array %y, %N, %pitch role="out"
    %one = const type=i64 value=1
    grid %N, %one, %one
    %i = program_id axis=0
    %on = const type=bool value=true
    %v = read %from, %on, %by, %i
    %w = mul %v, %by
    write %to, %on, %w, %i
}
"""
X = np.arange(20, dtype=np.float32)


def load(folder, text, name="k.ir"):
    (folder / name).write_text(text)
    return tilery.load(folder / name)


def test_it_takes_arrays_and_knows_its_grid(tmp_path, target):
    kernel = load(tmp_path, DOUBLE)
    assert repr(kernel) == "<kernel double(by: f32, x: f32[N], out y: f32[N])>"
    for x in (X, X, X, X, X[::3], X[::-1], X[:0]):
        kernel(2, x, y=(y := np.zeros_like(x)))
        assert_array_equal(y, 2 * x)
    kernel[(3,)](2, X, y := np.zeros_like(X))
    assert_array_equal(y, [0, 2, 4] + [0] * 17)
    with refused("argument-size", "`y`"):
        kernel(2, X, np.zeros(19, np.float32))


def test_the_stage_of_a_tile_kernel_serves_other_layouts(tmp_path, target):
    source = """kernel k(x: f32[M, N], w: f32[3], out y: f32[M]) {
        y[program_id(0)] = max(x[program_id(0), arange(8)]) + min(w[arange(3)])
    }"""
    x, w, y = -X.reshape(4, 5), X[1:4], np.zeros(4, np.float32)
    kernel = load(tmp_path, load(tmp_path, source, "k.tile").k.warmup(x, w, y).asm["tile"])
    kernel[(5,)](x.T, w[::-1], y := np.zeros(5, np.float32))
    assert_array_equal(y, x.max(0) + 1)
    with refused("argument-size", "`w`"):
        kernel[(5,)](x.T, X[:4], y)
    with refused("bad-grid"):
        kernel(x.T, w, y)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("%N, %pitch", "%N, %step", "no argument could give this array"),
        ("%N: i64", "%N: i32", "no argument could give this array"),
        ("grid %N", "grid %step", "a grid is computed from sizes"),
    ],
)
def test_what_no_call_could_give_is_refused(tmp_path, old, new, words):
    with refused("ir-invalid", words):
        load(tmp_path, DOUBLE.replace(old, new))


def test_optimised_ir_is_refused(tmp_path):
    with refused("wrong-stage", "tilery.compile"):
        load(tmp_path, DOUBLE, "k.optimized.ir")
