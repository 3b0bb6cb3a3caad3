"""Declared kernels as ops, without a spec."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tilery
from support.specs import refused
from tilery.launch import executor

TEXT = """
import "helpers.tile"

kernel scale(x: T[...M, N], by: T = 2, bias: T[N] = none, out y: T[...M, N], const SQUARE = false) {
    axis m < M, n < N
    v = twice(x[m, n]) * by
    if SQUARE {
        v = v * v
    }
    if bias is not none {
        v += bias[n]
    }
    y[m, n] = v
}

kernel shift(x: f32[N], out y: f32[N]) {
    axis n < N
    y[n] = x[n - 1]
}

kernel smooth(inout x: f32[N]) {
    axis n < N
    x[n] = x[n - 1] + x[n + 1]
}

kernel evens(x: f32[N], out y: f32[2 * N] = 9) {
    axis n < N
    y[2 * n] = x[n]
}

kernel explicit(out y: f32[N]) {
    y[program_id(0)] = 1.0
}
"""
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture(params=["load", "loads"])
def kernels(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "helpers.tile").write_text("fn twice(x) {\n    return x + x\n}\n")
    (tmp_path / "k.tile").write_text(TEXT)
    return tilery.load("k.tile") if request.param == "load" else tilery.loads(TEXT)


def test_declared_kernels_are_ops_and_explicit_ones_are_bare(kernels, target):
    assert isinstance(kernels.scale, tilery.Op)
    assert_array_equal(kernels.scale(X), 4 * X)
    assert_array_equal(kernels.scale(X, 0.5, X[0, 1], SQUARE=True), X * X + X[0, 1])
    kernels.explicit[(3,)](y := np.zeros(3, np.float32))
    assert_array_equal(y, 1)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int16])
def test_a_type_variable_takes_any_type(kernels, target, dtype):
    y = kernels.scale(X.astype(dtype).transpose(1, 0, 2), 3)
    assert y.dtype == dtype
    assert_array_equal(y, 6 * X.transpose(1, 0, 2))


def test_reads_see_the_arrays_as_they_were(kernels, target):
    x = np.arange(1, 5001, dtype=np.float32)
    same, padded = x.copy(), np.pad(x, 1)
    kernels.shift(same, y=same)
    assert_array_equal(same, padded[:-2])
    assert kernels.smooth(x) is None
    assert_array_equal(x, padded[:-2] + padded[2:])


def test_what_no_store_reaches_is_filled(kernels, target):
    y = np.full(4, -1, np.float32)
    assert_array_equal(kernels.evens(X[0, 1, :2], y=y), [4, 9, 5, 9])
    assert kernels.evens(np.zeros(0, np.float32)).shape == (0,)


def test_the_interpreter_sees_each_calls_scalars(kernels):
    with tilery.target("interpreter"):
        for by in (1.0, 2.0, 3.0, 4.0):
            assert_array_equal(kernels.scale(X, by), 2 * by * X)


def test_a_repeated_call_stays_out_of_python(kernels, monkeypatch):
    with tilery.target("cpu"):
        kernels.scale(X + 2, 1.0), kernels.scale(X + 3, 2.0)
        monkeypatch.delattr(executor, "execute")
        assert_array_equal(kernels.scale(X + 1, 3.0), 6 * X + 6)


def test_a_pickle_holds_its_files_and_keeps_its_name(kernels, tmp_path, target):
    data = pickle.dumps(kernels.scale)
    for path in tmp_path.glob("*.tile"):
        path.unlink()
    again = pickle.loads(data)
    assert_array_equal(again(X), 4 * X)
    assert again.unique_name == kernels.scale.unique_name != kernels.shift.unique_name


def test_other_text_has_another_name(kernels):
    assert tilery.loads(TEXT).shift.unique_name == kernels.shift.unique_name
    assert tilery.loads(TEXT.replace("n - 1", "n")).shift.unique_name != kernels.shift.unique_name


def test_tensors_and_graphs(kernels, target):
    x = torch.from_numpy(X)
    torch.compiler.reset()
    traced = torch.compile(lambda x: kernels.scale(x + 1, 3.0), fullgraph=True, backend="aot_eager")
    assert_allclose(kernels.scale(x.bfloat16()).float(), 4 * x)
    assert_allclose(traced(x), 6 * x + 6)
    kernels.scale(leaf := x.clone().requires_grad_()).sum().backward()
    assert_allclose(leaf.grad, torch.full_like(x, 4))


def test_loads_takes_only_text():
    with refused("argument-kind", "`tilery.load`"):
        tilery.loads(b"kernel")
    with refused("syntax", "<text>:1:"):
        tilery.loads("kernel k(")


def test_an_explicit_op_imports_nothing_of_declared_kernels():
    script = """if True:
        import sys, numpy, tilery
        tilery.ops.softmax(numpy.ones((2, 3), "f4"))
        print([name for name in sys.modules if name.startswith(("tilery.sched", "tilery.decl"))])
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
