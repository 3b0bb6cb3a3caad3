"""Arrays and kernels for tests of the code for NVIDIA GPUs."""

import os
from contextlib import contextmanager

import numpy as np

import tilery
import tilery.language as tl
from tilery_compiler.targets.nvidia.simulator.profile import profiling

#: The targets on which GPU code is tried. With a device at hand, set the variable to `cuda`.
GPUS = os.environ.get("TILERY_TEST_GPUS", "sim:sm_80 sim:sm_90").split()


def aligned(array):
    """A copy at a multiple of 64 bytes, as a GPU's allocator would give."""
    memory = np.zeros(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def whole_numbers(rng, dtype, *shape, turned=False):
    """Their products and sums are exact. If `turned`, the last axis but one is contiguous."""
    values = rng.integers(0 if dtype == np.uint8 else -3, 4, shape).astype(dtype)
    return aligned(values.mT).mT if turned else aligned(values)


def strides(*arrays):
    return [stride // array.itemsize for array in arrays for stride in array.strides]


@tilery.jit
def matmul(a, b, c, M, N, K, am, ak, bk, bn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    left, right = a + m * am + k[None, :] * ak, b + k[:, None] * bk + n * bn
    acc = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, K, BK):
        x = tl.load(left, (m < M) & (k[None, :] < K - start))
        acc += tl.dot(x, tl.load(right, (k[:, None] < K - start) & (n < N)), out_dtype=acc.dtype)
        left += BK * ak
        right += BK * bk
    tl.store(c + m * N + n, acc, (m < M) & (n < N))


def multiply(a, b, tile, **options):
    """Checks `matmul` against NumPy, and gives the compiled kernel."""
    (M, K), N, (BM, BN, BK) = a.shape, b.shape[1], tile
    c = aligned(np.zeros((M, N), np.int32 if a.dtype.kind in "iu" else np.float32))
    launch = matmul[tilery.cdiv(M, BM), tilery.cdiv(N, BN)]
    compiled = launch(a, b, c, M, N, K, *strides(a, b), BM, BN, BK, **options)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    return compiled


def capability(target):
    return tilery.DeviceProperties.of(target).capability


@contextmanager
def free_of_bank_conflicts():
    """Only the simulator counts them."""
    with profiling() as profile:
        yield
    costs = ((access, cost) for access, cost in profile.costs.items() if access.space == "shared")
    assert not [(access, cost) for access, cost in costs if cost.taken > cost.needed]
