"""Kinds of fault that users of tile compilers report, through a launch on every target.

Those of arithmetic and control flow have fuller tests with the language; those of caches and
tuning are beside this file.
"""

import numpy as np
import pytest

import tilery
import tilery.language as tl
from tilery_compiler.ir.types import DTYPES


@pytest.fixture(autouse=True, params=["interpreter", "cpu", "sim:sm_80"])
def every_target(request, monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", request.param)


def test_an_integer_argument_wraps_in_the_type_that_holds_it():
    @tilery.jit
    def kernel(out, pitch):
        row = tl.arange(0, 4)
        tl.store(out + row, row * pitch)
        tl.store(out + 4 + row, row.to(tl.int64) * pitch)

    out = np.zeros((2, 4), np.int64)
    for pitch in (1, 2**30, 2**31 - 1, -(2**31), 2**31, -(2**31) - 1, 2**40 + 3):
        kernel[(1,)](out, pitch)
        exact = np.arange(4) * pitch
        wrapped = exact.astype(np.int32) if -(2**31) <= pitch < 2**31 else exact
        assert out.tolist() == [wrapped.tolist(), exact.tolist()]


def test_a_masked_load_gives_zero_of_every_type():
    @tilery.jit
    def kernel(arrays, n):
        i = tl.arange(0, 16)
        for array in arrays:
            tl.store(array + i, tl.load(array + i, mask=i < n))

    for n in (0, 5, 16):
        arrays = tuple(np.ones(16, dtype.numpy) for dtype in DTYPES.values())
        kernel[(1,)](arrays, n)
        assert {tuple(x.astype(float)) for x in arrays} == {(1,) * n + (0,) * (16 - n)}


def test_arguments_may_alias_at_any_distance():
    @tilery.jit
    def kernel(source, target):
        i = tl.arange(0, 64)
        for _ in range(2):
            x = tl.load(source + i)
            tl.debug_barrier()
            tl.store(target + i, x + 100)
            tl.debug_barrier()

    for start in (0, 1, 63, 64, 65, 72, 127, 128):
        actual, expected = np.arange(192), np.arange(192)
        kernel[(1,)](actual[64:128], actual[start : start + 64])
        for _ in range(2):
            expected[start : start + 64] = expected[64:128] + 100
        assert actual.tolist() == expected.tolist()


def test_each_program_counts_once_and_an_empty_grid_runs_none():
    @tilery.jit
    def kernel(unused, count, tickets):
        ticket = tl.atomic_add(count, 1)
        tl.store(tickets + ticket, ticket)

    for grid in [(0,), (2, 3), (5, 0), (0,), (2, 2, 0), (7, 3, 2), (0, 1, 1)]:
        count, tickets = np.zeros(1, np.int32), np.full(42, -1, np.int32)
        kernel[grid](np.empty(0), count, tickets)
        assert count[0] == np.prod(grid)
        assert tickets.tolist() == [*range(count[0]), *[-1] * (42 - count[0])]


def test_a_variable_that_changes_type_is_named_before_anything_runs():
    @tilery.jit
    def kernel(out, n, HOW: tl.constexpr):
        tl.store(out, 1)
        running = 0
        if HOW == "for":
            for _ in range(n):
                running += 0.5
        elif HOW == "while":
            while running < n:
                running += tl.arange(0, 2)
        elif n > 2:
            running = 0.5
        tl.store(out, running)

    out = np.zeros(1)
    for how in ("for", "while", "if"):
        with pytest.raises(tilery.CompileError, match="`running`"):
            kernel[(1,)](out, 3, how)
    assert out[0] == 0
