"""Opens and runs what users have stored. The files in `samples/` are never edited or regenerated:
a new version of a format gets a new folder.
"""

import importlib
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilery
from support.gpu import aligned, whole_numbers
from support.specs import refused
from support.systems import needs_torch
from tilery.cli import main

X = np.arange(60, dtype=np.float32).reshape(3, 20)


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    for version in Path(__file__).with_name("samples").iterdir():
        shutil.copytree(version, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("frozen_ops")]:
        del sys.modules[name]


def remove_sources():
    for path in (*Path().glob("*.tile"), *Path().glob("*.yaml"), *Path().glob("*.py")):
        path.unlink()


def edit(file, old, new):
    text = Path(file).read_text("utf-8")
    assert old in text
    Path(file).write_text(text.replace(old, new, 1), "utf-8")


def test_specs(target):
    assert_array_equal(tilery.load("scale.yaml")(X, X[:1], 3, HALVE=True), (3 * X + X[0]) / 2)
    assert_array_equal(tilery.load("scale_backward.yaml")(X, 3), 3 * X)
    assert_array_equal(tilery.load("product.yaml")(X, X.T), X @ X.T)
    assert tilery.load("sum_of_peaks.yaml")(-X) == -X.ravel()[::4].sum()


def test_tuning_file(capsys):
    with pytest.raises(SystemExit):
        main(["compile", "scale.yaml", "--target", "cpu:x86-64-v3", "--emit", "tile"])
    assert "iota size=4" in capsys.readouterr().out


@pytest.mark.parametrize("package", ["frozen_ops", "frozen_ops_2"])
def test_bindings(package):
    remove_sources()
    ops = importlib.import_module(package)
    assert_array_equal(ops.scale(X, BLOCK=8), 2 * X)
    assert ops.sum_of_peaks(X) == X.ravel()[3::4].sum()


def test_pickled_ops():
    remove_sources()
    add, product = pickle.loads(Path("ops.pickle").read_bytes())
    assert add is tilery.ops.add
    assert_array_equal(product(X, X.T), X @ X.T)


@needs_torch
def test_the_operator_that_an_exported_program_names():
    operator = importlib.import_module("tilery.pytorch").operator(tilery.load("product.yaml"))
    assert str(operator._schema) == (
        "tilery::matrix_product_91a7fc531dca(Tensor a, Tensor b, Scalar? BM=None, Scalar? BN=None, "
        'Scalar? BK=None, str others="") -> Tensor'
    )


@pytest.mark.parametrize(
    ("file", "target"),
    [("mix.tile", "cpu"), ("mix.ir", "cpu"), ("mix.optimized.ir", "cpu"), ("mix.ptx", "sim:sm_80")],
)
def test_saved_stages(file, target):
    x = (np.arange(256, dtype=np.float32) % 7).reshape(16, 16)
    y, counts = np.zeros(16, np.float32), np.zeros(2, np.int32)
    kernel = tilery.compile(file, target)
    kernel[(1,)](x, y, counts, 250)
    a = np.where(np.arange(256).reshape(16, 16) < 250, x, 1)
    assert_allclose(y, (a @ a.T - a).sum(1).cumsum() + np.exp(a.max(0)), rtol=1e-6)
    assert counts.tolist() == [8, 8]
    with pytest.raises(tilery.KernelError, match="n must be positive"):
        kernel[(1,)](x, y, counts, 0)


@pytest.mark.parametrize(
    ("file", "target"), [("blocks.cpu.ir", "cpu"), ("blocks.cuda.ir", "sim:sm_90")]
)
def test_a_back_end_s_saved_product(file, target, rng):
    a, b = (whole_numbers(rng, np.float16, *shape) for shape in ((128, 192), (192, 64)))
    c = aligned(np.zeros((128, 64), np.float32))
    tilery.compile(file, target)[(2,)](a, 192, 1, b, 64, 1, c, 64, 1, 128, 192, 64)
    assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def test_the_cpu_s_saved_claims_about_rows():
    x, i = np.arange(512, dtype=np.int32) % 31, np.arange(256)
    y, counts = np.zeros(256, np.int32), np.zeros(64, np.int32)
    tilery.compile("wrapped.cpu.ir", "cpu")[(1,)](x, y, counts, 100)
    assert_array_equal(y, x[(i + 5) % 100] + x[2 * i])
    assert_array_equal(counts, np.bincount(y, minlength=64))


def test_saved_arrays(target):
    y, counts = np.zeros(3, np.float32), np.zeros(2, np.int32)
    tilery.load("arrays.ir")(-X[:, 1:6], np.int32([1, 1, 7]), y, counts)
    assert (y.tolist(), counts.tolist()) == ([-1, -21, -41], [0, 2])


@pytest.mark.parametrize(
    ("file", "first", "code"),
    [
        ("scale.yaml", "version: 1", "spec-version"),
        ("scale.cpu-x86-64-v3.tuned.json", '"version": 1', "tuning-version"),
    ],
)
def test_a_later_spec_or_tuning_is_refused(file, first, code):
    edit(file, first, first.replace("1", "2"))
    with refused(code, "upgrade Tilery"):
        tilery.load("scale.yaml")


@pytest.mark.parametrize(
    ("file", "target", "first", "code"),
    [
        ("mix.ir", "cpu", "tilery-ir 1", "ir-version"),
        ("mix.ptx", "sim:sm_80", '"version": 1', "code-version"),
        ("mix.ll", "cpu", r"version\22: 1", "code-version"),
    ],
)
def test_a_later_stage_is_refused(file, target, first, code):
    if file == "mix.ll":
        Path(file).write_text(tilery.compile("mix.ir", target).asm["llvm"], "utf-8")
    edit(file, first, first.replace("1", "9"))
    with refused(code, "upgrade Tilery"):
        tilery.compile(file, target)[(1,)](X, X.copy(), np.zeros(2, np.int32), 1)


def test_later_bindings_are_refused():
    edit("frozen_ops/_scale.py", "import v1", "import v3")
    with pytest.raises(ImportError, match="versions 1 and 2, not 3: upgrade Tilery"):
        importlib.import_module("frozen_ops")
