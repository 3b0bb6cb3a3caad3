"""TILERY_CHECK=1 must refuse just what the interpreter refuses, in the same words."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.debugged import bare
from support.specs import refused

COPY = """
kernel k(x: *f32, y: *f32, first: i32, pitch: i32, step: i32, m: i32, n: i32, const FORM) {
    rows, cols = arange(5)[:, None], arange(12)[None, :]
    mask = (rows < m) & (cols < n)
    if FORM == "wrapped" { cols = cols % n }
    if FORM == "scattered" { cols = cols ^ 1 }
    if FORM == "holes" { mask = mask & (cols % 3 != 2) }
    store(y + rows * 12 + arange(12)[None, :], load(x + first + rows * pitch + cols * step, mask))
}
"""


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setenv("TILERY_CHECK", "1")


def outcome(target, kernel, x, *values):
    y = np.zeros(60, np.float32)
    try:
        with tilery.target(target):
            kernel[(1,)](x, y, *values)
    except tilery.KernelError as error:
        return str(error)
    return y.tolist()


@pytest.mark.parametrize("form", ["plain", "wrapped", "scattered", "holes"])
def test_it_agrees_with_the_interpreter(tmp_path, rng, form):
    kernel, whole = bare(tmp_path, COPY), np.arange(3 * 8 * 16, dtype=np.float32).reshape(3, 8, 16)
    views = [whole[1], whole[1, :5, :10], whole[1, ::-1, ::2], whole[:, :5, :10], whole[1, :0]]
    refusals = []
    for _ in range(300):
        x = views[rng.integers(len(views))]
        own = [stride // 4 for stride in x.strides[-2:]]
        pitch, step = (int(rng.choice([s, s, s, s + 1, -s, 0, 16, 2**30])) for s in own)
        first, m, n = (int(rng.choice(c)) for c in ([0, 0, 0, 2, -1, 128], range(6), range(13)))
        # Specialising on 1 would only add compiles, and the interpreter names overflow otherwise.
        values = first, pitch, step, m, n, form
        expected = outcome("interpreter", kernel, x, *values) if 1 not in (pitch, m, n) else None
        if expected is not None and "overflow" not in expected:
            assert outcome("cpu", kernel, x, *values) == expected
            refusals.append(isinstance(expected, str))
    assert 0.2 < np.mean(refusals) < 0.8


@pytest.mark.parametrize("access", ["store(y + i, 1)", "atomic_add(y + i, 1)"])
@pytest.mark.parametrize("lanes", ["arange(8)", "7"])
def test_a_write_outside_is_refused_before_it_happens(tmp_path, target, access, lanes):
    kernel = bare(tmp_path, f"kernel k(y: *i32) {{\ni = program_id(1) * 8 + {lanes}\n{access}\n}}")
    whole = np.zeros(400, np.int32)
    with refused("out-of-bounds", "program (0, 39, 0)", "element 319 of `y`", "k.tile:3:"):
        kernel[1, 40](whole[:319])
    assert not whole[312:].any()


def test_pointers_that_a_loop_carries(tmp_path, target):
    text = """
    kernel k(x: *f32, y: *f32, trips: i32) {
        p, total = x + arange(4), 0.0
        for _ in range(trips) {
            total += sum(load(p))
            p += 4
        }
        store(y, total)
    }"""
    kernel, x, y = bare(tmp_path, text), np.ones(14, np.float32), np.zeros(1, np.float32)
    kernel[(1,)](x, y, 3)
    assert y == 12
    with refused("out-of-bounds", "lane [2]", "element 14 of `x`, which spans elements 0 to 13"):
        kernel[(1,)](x, y, 4)


def test_a_pointer_into_either_of_two_arrays(tmp_path, target):
    text = """
    kernel k(a: *i32, b: *i32, n: i32) {
        p = a
        if program_id(0) == 1 { p = b }
        store(p + arange(8), 1, mask=arange(8) < n)
    }"""
    kernel, whole = bare(tmp_path, text), np.zeros(100, np.int32)
    kernel[(2,)](whole[:8], whole[50:55], 5)
    with refused("out-of-bounds", "program (1, 0, 0)", "element 5 of `b`"):
        kernel[(2,)](whole[:8], whole[50:55], 6)


def test_a_step_that_wraps_back_into_the_array(tmp_path, target):
    kernel = bare(tmp_path, "kernel k(y: *i32, step: i64) { store(y + arange(3) * step, 1) }")
    with refused("out-of-bounds", "lane [1]"):
        kernel[(1,)](np.zeros(4, np.int32), 2**61)


def test_the_kernels_own_assertions_and_the_setting(tmp_path, monkeypatch):
    kernel = bare(tmp_path, 'kernel k(y: *i32, i: i32) { assert i < 3, "no"\nstore(y + i, 1) }')
    whole = np.zeros(4, np.int32)
    with refused("assertion", "no"):
        kernel[(1,)](whole, 3)
    monkeypatch.delenv("TILERY_CHECK")
    kernel[(1,)](whole[:1], 2)
    monkeypatch.setenv("TILERY_CHECK", "1")
    with refused("out-of-bounds"):
        kernel[(1,)](whole[:1], 2)


def test_library_kernels_give_the_same_results(rng, monkeypatch):
    a, b = rng.integers(-9, 9, (2, 70, 90)).astype(np.float32)
    assert_array_equal(tilery.ops.matmul(a[::2, 3:], b.T[3:, ::-1]), a[::2, 3:] @ b.T[3:, ::-1])
    assert_array_equal(tilery.ops.embedding(np.array([3, -1]), a[:, 1:]), [a[3, 1:], np.zeros(89)])
