"""What the access analysis recovers from the ways in which people write addresses and masks.

That its claims are true is checked on random kernels.
"""

import pytest

from support.lowered import all_of, stage
from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant

START = "r = i32(program_id(0)) * 8 + arange(8)\nc = i32(program_id(1)) * 32 + arange(32)\n"


def analysed(body):
    function = stage("optimized", START + body)
    (store,), b = all_of(function.body, ops.STORE), Simplifier(function)
    return AccessAnalysis(b), store, b.facts


def describe(value):
    return "varies" if value is None else "run time" if constant(value) is None else constant(value)


@pytest.mark.parametrize(
    ("pointers", "strides", "is_proven"),
    [
        ("x + c", [1], True),
        ("x + n + arange(32)", [1], True),
        ("x + (n + arange(32))", [1], False),  # the sum may wrap
        ("x + (i64(n) + arange(32))", [1], True),
        ("x - c * 2", [-2], True),
        ("x + (c << 2)", [4], True),
        ("x + i64(r)[:, None] * pitch + c[None, :]", ["run time", 1], True),
        ("x + (r[:, None] * pitch + c[None, :])", ["run time", 1], False),
        ("trans(x + i64(r)[:, None] * pitch + c[None, :])", [1, "run time"], True),
        ("x + reshape(c, [4, 8])", [8, 1], True),
        ("x + load(ids + r)[:, None] * pitch + c[None, :]", ["varies", 1], True),
        ("x + (r % n)[:, None] * pitch + c[None, :]", ["varies", 1], True),
        ("x + c % n", [1], False),
        ("x + (c // n) * pitch + c % n", [1], False),
        ("x + minimum(c, n - 1)", [1], False),
        ("x + where(c < n, c, 0)", [1], False),
        ("where(c < n, x + c, x)", [1], False),
        ("where(c < n, x + 4 * c, x)", [4], False),
        ("x + load(ids + c)", ["varies"], True),
        ("x + c * c", ["varies"], True),
        ("x + arange(32) % 8", ["varies"], True),
    ],
)
def test_strides(pointers, strides, is_proven):
    analysis, store, _ = analysed(f"store({pointers}, 1.0)")
    form = analysis.affine(store.args[0], len(strides) - 1)
    assert [describe(form.stride_along(axis)) for axis in range(len(strides))] == strides
    assert (constant(form.guard) is True) == is_proven


def test_a_pointer_that_a_loop_carries():
    analysis, store, facts = analysed("p = x + c\nfor i in range(n) {\n store(p, 1.0)\n p += 64\n}")
    form = analysis.affine(store.args[0], 0)
    assert (constant(form.stride_along(0)), constant(form.guard)) == (1, True)
    assert facts(form.base.op.args[1]).multiple == 64


@pytest.mark.parametrize(
    ("mask", "across", "down"),
    [
        ("(arange(32) < 20)[None, :]", (0, 20), None),
        ("(arange(32) * 3 <= 30)[None, :]", (0, 11), None),
        ("(arange(32) * -2 < -9)[None, :]", (5, 32), None),
        (
            "(arange(8) > 2)[:, None] & (arange(32) - 1 >= 0)[None, :]",
            (1, "run time"),
            (3, "run time"),
        ),
        ("(r < n)[:, None] & (c < pitch)[None, :]", (0, "run time"), (0, "run time")),
        ("r[:, None] >= c[None, :]", (0, "run time"), ("run time", 8)),
    ],
)
def test_bounds(mask, across, down):
    analysis, store, _ = analysed(f"store(x + r[:, None] * 32 + c[None, :], 1.0, mask={mask})")
    for axis, expected in ((1, across), (0, down or (0, "run time"))):
        run = analysis.bounds(store.args[1], axis)
        assert (describe(run.low), describe(run.high)) == expected
        assert (constant(run.rest), constant(run.guard)) == (True, True)


@pytest.mark.parametrize(
    ("mask", "is_proven"),
    [
        ("(0 <= far + i) & (far + i < n)", True),
        ("(0 <= far - 3 * i) & (far - 3 * i < n)", True),
        ("i < far", True),
        ("far + i < n", False),  # the last lanes may wrap, and be on
        ("(0 <= far + i) & (far + i < far * far)", False),
    ],
)
def test_a_bounds_test_needs_no_guard_however_far_its_index(mask, is_proven):
    body = f"far = (i64(n) << 32) + pitch\ni = i64(arange(32))\nstore(x + i, 1.0, mask={mask})"
    analysis, store, _ = analysed(body)
    run = analysis.bounds(store["mask"], 0)
    assert (constant(run.rest), constant(run.guard) is True) == (True, is_proven)


def test_what_is_no_run_is_left_in_the_rest():
    analysis, store, _ = analysed("store(x + c, 1.0, mask=(arange(32) < 9) & (load(ids + c) > 0))")
    run = analysis.bounds(store.args[1], 0)
    assert (constant(run.high), run.rest.op.kind) == (9, ops.LT)


@pytest.mark.parametrize(
    ("index", "facts"),
    [
        ("c", (-(2**31), 2**31 - 1, 1)),
        ("program_id(0) * 48", (0, 48 * (2**31 - 2), 48)),
        ("n * 48", (-(2**31), 2**31 - 16, 16)),
        ("(n & 255) * 6", (0, 1530, 6)),
        ("arange(8) % 3", (0, 2, 1)),
        ("n % 3", (-2, 2, 1)),
    ],
)
def test_ranges_and_divisibility(index, facts):
    _, store, known = analysed(f"i = {index}\nstore(x + i, 1.0)")
    assert known(store.args[0].op.args[1]) == facts


def test_written_arguments_are_followed_through_control_flow():
    function = stage("tile", "p = x\nfor i in range(n) {\n store(p, load(y))\n p += load(ids)\n}")
    assert [param.name for param in MemoryAnalysis(function).written()] == ["x"]
