"""Damages Triton's PTX, which ran clean, and sees each fault reported or the result go wrong."""

import re
from collections import Counter

import numpy as np
import pytest

pytest.importorskip("triton.backends.nvidia")

from support import triton_kernels as kernels
from support.triton_oracle import Described, aligned, compiled
from tilery import KernelError

M, N, K = 80, 144, 176
TILES = {"BM": 64, "BN": 64, "BK": 32}


class Case:
    def __init__(self, kernel, chip, grid, arguments, result, expected, **settings):
        self.good = compiled(kernel, chip, *arguments, **settings)
        self._grid, self._arguments = grid, arguments
        self._result, self._expected = result, expected
        assert self._outcome(self.good) == "right"

    def _outcome(self, program):
        self._result[...] = 0
        try:
            program.run(self._grid, *self._arguments)
        except KernelError as error:
            self.error = error
            return error.diagnostic.code
        return "right" if np.allclose(self._result, self._expected, atol=3e-3) else "wrong"

    def with_all(self, pattern, replacement=""):
        return self._outcome(self.good.edited(re.sub(pattern, replacement, self.good.ptx)))

    def without_each(self, pattern):
        ptx = self.good.ptx
        edits = (ptx[: found.start()] + ptx[found.end() :] for found in re.finditer(pattern, ptx))
        return Counter(self._outcome(self.good.edited(edit)) for edit in edits)


def factors(dtype="f2"):
    rng = np.random.default_rng(0)
    return [aligned(rng.integers(-3, 4, shape).astype(dtype)) for shape in ((M, K), (K, N))]


def matmul(chip):
    (a, b), c = factors(), aligned(np.zeros((M, N), "f4"))
    arguments, expected = (a, b, c, M, N, K), a.astype("f4") @ b.astype("f4")
    return Case(kernels.matmul, chip, [2, 3], arguments, c, expected, **TILES, TA=False, TB=False)


def described_matmul():
    (a, b), c = factors(), aligned(np.zeros((M, N), "f2"))
    arguments = Described(a, (64, 32)), Described(b, (32, 64)), Described(c, (64, 64)), K
    expected = a.astype("f4") @ b.astype("f4")
    return Case(kernels.described_matmul, 90, [2, 3], arguments, c, expected, **TILES, num_ctas=1)


def softmax(chip, warps, blocks):
    x = aligned(np.random.default_rng(0).standard_normal((3, 1000), "f4"))
    out, expected = aligned(np.zeros_like(x)), np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    settings = {"BLOCK": 1024, "num_warps": warps, "num_ctas": blocks}
    return Case(kernels.softmax, chip, [3], (x, out, 1000), out, expected, **settings)


BARRIER = r"bar\.sync\s+0;"


def test_every_barrier_of_a_softmax_is_missed():
    assert set(softmax(80, 8, 1).without_each(BARRIER)) == {"shared-race"}


def test_a_race_names_both_lines_of_source():
    case = softmax(80, 8, 1)
    assert case.with_all(BARRIER) == "shared-race"
    assert "triton_kernels.py" in str(case.error) or "standard.py" in str(case.error)
    assert re.search(r"`ld\.shared\S*` in PTX line \d+.*after `st\.shared", str(case.error), re.S)


def test_barriers_of_a_pipelined_matmul_are_missed():
    # The spare one on sm_80 has only reads since the barrier before it.
    assert matmul(80).without_each(BARRIER) == {"shared-race": 7, "right": 1}
    assert matmul(90).without_each(BARRIER) == {"shared-race": 4}


def test_barriers_around_tensor_maps():
    """Triton has spare ones here, so they go by the stretch: set-up, loop and store."""
    case = described_matmul()
    for stretch in (r"mbarrier\.init.*?waitLoop", r"waitLoop:.*?_group\S* 0", r"stmatrix.*?bulk"):
        outcome = case.with_all(f"(?s){stretch}", lambda found: re.sub(BARRIER, "", found[0]))
        assert outcome == "shared-race"


def test_barriers_of_a_cluster_are_missed():
    case = softmax(90, 4, 2)
    pair = r"barrier\.cluster\.arrive\.aligned;[^;]*?barrier\.cluster\.wait\.aligned;"
    assert case.without_each(pair) == {"shared-race": 4}
    assert "may have exited" in str(case.error)
    assert case.with_all(r"barrier\.cluster\.arrive\.aligned;") == "divergent-barrier"
    assert case.with_all(r"barrier\.cluster\.wait\.aligned;") == "shared-race"
    assert case.with_all(r"cluster\.arrive", "cluster.arrive.relaxed") == "shared-race"
    assert case.with_all("ld.shared::cluster", "ld.shared") == "out-of-bounds"


def one_more(match):
    return f"{match[1]} {int(match[2]) + 1};"


@pytest.mark.parametrize(
    ("chip", "pattern", "replacement", "outcome"),
    [
        (80, r"cp\.async\.wait_group\s+\d;", "", "missing-wait"),
        (80, r"(cp\.async\.wait_group)\s+(\d);", one_more, "missing-wait"),
        (80, r"cp\.async\.commit_group\s*;", "", "missing-wait"),
        (80, r"(ldmatrix\S*)\.trans", r"\1", "wrong"),
        (90, r"(cp\.async\.wait_group)\s+(\d);", one_more, "missing-wait"),
        (90, r"wgmma\.wait_group\S* 1;", "", "missing-wait"),
        (90, r"wgmma\.wait_group\S* 0;", "", "missing-wait"),
        (90, r"wgmma\.commit_group\S*;", "", "missing-wait"),
        (90, r"wgmma\.fence\S*;", "", "missing-fence"),
        (90, r"1, 1, 0, 1;", "1, -1, 0, 1;", "wrong"),
    ],
)
def test_a_damaged_matmul(chip, pattern, replacement, outcome):
    assert matmul(chip).with_all(pattern, replacement) == outcome


@pytest.mark.parametrize(
    ("pattern", "replacement", "outcome"),
    [
        (r"@!complete bra\.uni waitLoop;", "", "missing-wait"),
        (r"mbarrier\.try_wait[^;]*;\s*@!complete[^;]*;", "", "missing-wait"),
        (r"(expect_tx[^;]*), 8192;", r"\1, 4096;", "missing-wait"),
        (r"(expect_tx[^;]*), 8192;", r"\1, 8000;", "mbarrier"),
        (r"(expect_tx[^;]*), 8192;", r"\1, 9000;", "deadlock"),
        (r"(mbarrier\.init[^;]*), 1;", r"\1, 2;", "deadlock"),
        (r"@%p\d+ mbarrier\.init[^;]*;", "", "unwritten-shared"),
        (r"fence\.proxy\.async\S*;", "", "missing-fence"),
        (r"cp\.async\.bulk\.wait_group\s+0;", "", "missing-wait"),
        (r"cp\.async\.bulk\.wait_group", "cp.async.bulk.wait_group.read", "right"),
    ],
)
def test_a_damaged_matmul_through_tensor_maps(pattern, replacement, outcome):
    assert described_matmul().with_all(pattern, replacement) == outcome


@pytest.mark.parametrize("operand", range(3))
def test_a_tensor_map_with_the_wrong_swizzle(operand, monkeypatch):
    case = described_matmul()
    monkeypatch.setitem(case.good.metadata.tensordesc_meta[operand], "swizzle", 0)
    assert case.with_all("\\Z", "\n") == "wrong"


def test_a_descriptor_with_the_wrong_swizzle():
    """Rows of 128 bytes become rows of 64."""
    flip = r"add.s64 \3, \3, 0x4000000000000000; \1\2\3\4 sub.s64 \3, \3, 0x4000000000000000;"
    assert (
        matmul(90).with_all(r"(wgmma\.mma_async[^}]*\}, )(%rd\d+, )(%rd\d+)([^;]*;)", flip)
        == "wrong"
    )


def test_attention_needs_its_fences():
    rng = np.random.default_rng(0)
    q, k, v, out = (aligned(rng.standard_normal((192, 32)).astype("f2")) for _ in "qkvo")
    weights = np.exp(q.astype("f8") @ k.T.astype("f8"))
    expected = weights / weights.sum(axis=1, keepdims=True) @ v.astype("f8")
    case = Case(kernels.attention, 90, [3], (q, k, v, out, 192), out, expected, BM=64, BN=64, D=32)
    assert case.without_each(r"wgmma\.fence\S*;") == {"missing-fence": 2}
    assert case.without_each(r"wgmma\.wait_group\S* 0;") == {"missing-wait": 2}
    assert case.with_all(r"fence\.proxy\.async\S*;") == "missing-fence"


def test_a_box_must_not_overtake_the_reads_of_the_one_before():
    """The tiles are too small for warpgroups, so threads read what TMA brings."""
    (a, b), c = factors(), aligned(np.zeros((M, N), "f2"))
    arguments = Described(a, (32, 32)), Described(b, (32, 32)), Described(c, (32, 32)), K
    expected = np.zeros((M, N))
    expected[:32, :32] = a[:32].astype("f4") @ b[:, :32].astype("f4")
    settings = {"BM": 32, "BN": 32, "BK": 32, "num_ctas": 1}
    case = Case(kernels.described_matmul, 90, [1, 1], arguments, c, expected, **settings)
    assert case.with_all(r"fence\.proxy\.async\S*;") == "missing-fence"
    assert "between an ordinary read and this write" in str(case.error)
