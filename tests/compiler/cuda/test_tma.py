"""Descriptors and windows of arrays: by TMA where there is one, and alike elsewhere."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
import tilery.language as tl
from support.gpu import aligned, capability, free_of_bank_conflicts, whole_numbers
from tilery.arrays.wrappers import TensorDescriptor

LOAD, STORE = "global.mbarrier::complete_tx", "global.shared::cta.bulk_group"


@tilery.jit
def move(source, target, row, column, to_row):
    target.store([to_row, column * 16], source.load([row, column * 16]) + 1)


def moved(x, shape, row, column, to_row):
    """What `move` leaves in zeros."""
    margin = 300
    wide, out = np.pad(x, margin), np.pad(np.zeros_like(x), margin)
    columns = slice(margin + 16 * column, margin + 16 * column + shape[1])
    out[margin + to_row :][: shape[0], columns] = wide[margin + row :][: shape[0], columns] + 1
    return out[margin:-margin, margin:-margin]


@pytest.mark.parametrize(
    ("dtype", "shape"), [(np.float16, (16, 16)), (np.int8, (32, 64)), (np.float32, (8, 128))]
)
def test_boxes_over_every_edge(gpu, rng, dtype, shape):
    x = whole_numbers(rng, dtype, 37, 80)
    for place in [(30, 4, 33), (-5, -1, 2), (2, 2, -3), (90, 9, 5)]:
        out = aligned(np.zeros_like(x))
        descriptors = (TensorDescriptor.from_tensor(array, shape) for array in (x, out))
        ptx = move[1,](*descriptors, *place).asm["ptx"]
        assert_array_equal(out, moved(x, shape, *place))
        assert (LOAD in ptx) == (STORE in ptx) == (capability(gpu) >= 90)


@pytest.mark.parametrize("view", [np.s_[:, 1:], np.s_[::-1], np.s_[:, ::2]], ids=str)
def test_arrays_that_break_the_engines_rules_take_ordinary_loads(hopper, rng, view):
    x = whole_numbers(rng, np.float16, 24, 64)[view]
    out = np.zeros(x.shape, x.dtype)
    descriptors = (TensorDescriptor.from_tensor(array, (16, 32)) for array in (x, out))
    assert LOAD not in move[1,](*descriptors, 12, 0, 0).asm["ptx"]
    assert_array_equal(out, moved(x, (16, 32), 12, 0, 0))


def test_an_array_without_rows_reads_as_zeros(hopper, rng):
    x, out = whole_numbers(rng, np.float16, 16, 16), aligned(np.zeros((16, 16), np.float16))
    source = TensorDescriptor(x, [0, 16], [16, 1], [16, 16])
    assert LOAD in move[1,](source, TensorDescriptor.from_tensor(out, (16, 16)), 0, 0, 0).asm["ptx"]
    assert_array_equal(out, 1)


def test_a_box_that_the_kernel_also_writes_keeps_its_order(hopper, rng):
    x = whole_numbers(rng, np.float16, 16, 16)
    expected, descriptor = x + 1, TensorDescriptor.from_tensor(x, (16, 16))
    assert "cp.async.bulk" not in move[1,](descriptor, descriptor, 0, 0, 0).asm["ptx"]
    assert_array_equal(x, expected)


@tilery.jit
def persistent(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, 32])
    right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [BN, 32])
    out = tl.make_tensor_descriptor(c, [M, N], [N, 1], [BM, BN])
    across = tl.cdiv(N, BN)
    for tile in range(tl.program_id(0), tl.cdiv(M, BM) * across, tl.num_programs(0)):
        m, n, acc = tile // across * BM, tile % across * BN, tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, 32):
            acc = tl.dot(left.load([m, k]), right.load([n, k]).T, acc)
        out.store([m, n], acc.to(tl.float16))


@pytest.mark.parametrize(
    ("tile", "options"),
    [
        ((64, 32), {}),
        ((32, 32), {"num_stages": 2}),
        ((64, 16), {"num_stages": 1}),
        ((128, 32), {"num_ctas": 2}),
    ],
    ids=str,
)
def test_a_persistent_product(gpu, rng, tile, options):
    a, b = (whole_numbers(rng, np.float16, rows, 112) for rows in (144, 48))
    c = aligned(np.zeros((144, 48), np.float16))
    with free_of_bank_conflicts():
        compiled = persistent[2,](a, b, c, 144, 48, 112, *tile, **options)
    assert_array_equal(c, a @ b.T)
    assert (
        (LOAD in compiled.asm["ptx"]) == (STORE in compiled.asm["ptx"]) == (capability(gpu) >= 90)
    )
    assert compiled.n_spills == 0 < compiled.n_regs


def test_threads_fence_their_accesses_before_the_engine_follows(hopper, rng):
    a, c = whole_numbers(rng, np.float16, 32, 112), aligned(np.zeros((32, 32), np.float16))
    ptx = persistent[1,](a, a, c, 32, 32, 112, 32, 32).asm["ptx"]
    assert "fence.proxy.async.shared" in ptx[ptx.rindex("ldmatrix") :].partition("bar.sync")[0]
    assert "fence.proxy.async.global" in ptx


def test_later_chips_copy_within_the_block(rng):
    x, out = whole_numbers(rng, np.float16, 16, 16), aligned(np.zeros((16, 16), np.float16))
    with tilery.target("sim:sm_120"):
        compiled = move[1,](*(TensorDescriptor.from_tensor(a, (16, 16)) for a in (x, out)), 0, 0, 0)
    assert_array_equal(out, x + 1)
    assert "2d.shared::cta.global" in compiled.asm["ptx"]
    assert b"syscall" not in compiled.asm["cubin"]


@pytest.mark.parametrize("turns", [(False, False), (True, True)], ids=str)
def test_the_library_product_of_ragged_views(gpu, rng, turns):
    a = whole_numbers(rng, np.float16, 96, 160, turned=turns[0])[:77, :131]
    b = whole_numbers(rng, np.float16, 160, 160, turned=turns[1])[:131, :139]
    assert_array_equal(tilery.ops.matmul(a, b, BM=64, BN=128, BK=64, num_warps=8), a @ b)
