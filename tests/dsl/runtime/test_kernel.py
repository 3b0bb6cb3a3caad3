import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.specs import COPY, refused

pytestmark = pytest.mark.usefixtures("target")

RAW = """
kernel gather(source: *T, target: *T, step: i64, extra: *T = none, const BLOCK = 4) {
    i = arange(BLOCK)
    v = load(source + i * step)
    if extra is not none { v += load(extra) }
    store(target + i, v)
}
kernel count(source: *i32, target: *i32) {
    for i in range(3) { store(target + i, load(source + 2) + 1) }
}
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("bare") / "k.tile"
    path.write_text(COPY + RAW)
    return tilery.load(path)


@pytest.mark.parametrize(
    "grid", [(3, 2), [3, np.int64(2), 1], lambda a: (len(a["x"]), tilery.cdiv(a["N"], a["BLOCK"]))]
)
def test_grids(kernels, grid):
    x = np.arange(21.0).reshape(3, 7)
    y = np.zeros_like(x)
    assert kernels.k[grid](x, y, BLOCK=4, num_warps=4).name == "k"
    assert_array_equal(y, x)


def test_an_empty_grid_runs_nothing(kernels):
    y = np.zeros((1, 1))
    kernels.k[1, 0](y + 1, y, 4)
    assert not y.any()


def test_a_raw_pointer_reaches_its_whole_allocation(kernels, monkeypatch):
    monkeypatch.setenv("TILERY_CHECK", "0")
    whole, y = np.arange(10, dtype=np.int32), np.zeros(4, np.int32)
    for step in (1, -2, 0, 1):
        kernels.gather[(1,)](whole[6:7], y, step)
        assert_array_equal(y, 6 + step * np.arange(4))
    kernels.gather[(1,)](whole.astype(">i4"), y, 1, whole[9:])
    assert_array_equal(y, [9, 10, 11, 12])


def test_views_of_one_allocation_may_alias(kernels, monkeypatch):
    monkeypatch.setenv("TILERY_CHECK", "0")
    whole = np.zeros(4, np.int32)
    kernels.count[(1,)](whole[:1], whole[1:])
    assert whole.tolist() == [0, 1, 1, 2]


def test_refusals(kernels):
    x = np.ones((2, 4))
    for grid in (2, (), (1, 1, 1, 1), (2**31 - 1,) * 3):
        with refused("bad-grid"):
            kernels.k[grid](x, x, 4)
    for grid in ((-1,), (1.0,), (2**31,)):
        with refused("bad-size", "grid"):
            kernels.k[grid](x, x, 4)
    with refused("bad-grid", "k[grid]"):
        kernels.k(x, x, 4)
    with refused("missing-argument", "`y`"):
        kernels.k[(1,)](x, BLOCK=4)
    with refused("missing-argument", "`BLOCK`"):
        kernels.k[(1,)](x, x)
    with refused("argument-read-only", "`target`"):
        kernels.gather[(1,)](x, np.broadcast_to(x, x.shape), 1)
    with refused("argument-layout", "`source`"):
        kernels.gather[(1,)](x.astype(">f8")[:, ::2], x, 1)
    with refused("unknown-kernel", "did you mean `gather`"):
        kernels.gahter[(1,)]()
    assert not hasattr(kernels, "other")
