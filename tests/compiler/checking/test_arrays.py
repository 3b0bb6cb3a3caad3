import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from support.ir_text import arguments
from tilery_compiler.checking.arrays import ArrayMemory, element_name, footprint
from tilery_compiler.ir.types import I32


def memory_of(view):
    strides = tuple(stride // 4 for stride in view.strides)
    return ArrayMemory.of(*arguments(view), I32, view.shape, strides)


def held(view, count):
    """Which elements of the `arange(count)` behind a view its footprint holds."""
    offsets = 4 * (np.arange(count) - view.flat[0])
    return set(np.flatnonzero(footprint(memory_of(view)).holds(offsets, 4)))


def test_sliced_views_are_exact(rng):
    for _ in range(200):
        shape = rng.integers(1, 7, rng.integers(1, 5))
        whole = np.arange(shape.prod(), dtype=np.int32).reshape(shape)
        cuts = [slice(rng.integers(n), None, rng.choice([1, 1, 2, 3, -1, -2])) for n in shape]
        view = whole[tuple(cuts)].transpose(rng.permutation(len(shape)))
        assert held(view, whole.size) == set(view.flat)
        index = [int(rng.integers(n)) for n in view.shape]
        address = whole.ctypes.data + 4 * int(view[tuple(index)])
        assert element_name("x", memory_of(view), address, 4) == f"`x{index}`"


def test_any_strides_hold_at_least_their_elements(rng):
    whole = np.arange(200, dtype=np.int32)
    for _ in range(300):
        view = as_strided(whole, rng.integers(1, 5, 3), 4 * rng.integers(0, 12, 3))
        assert set(view.flat) <= held(view, 200) <= set(range(view.max() + 1))


@pytest.mark.parametrize(("offset", "inside"), [(0, True), (4, True), (8, False), (16, True)])
def test_a_wide_access_must_not_overhang_a_row(offset, inside):
    area = footprint(memory_of(np.zeros((2, 4), np.int32)[:, :3]))
    assert area.holds(np.array(offset), 8) == inside
