"""What each pass achieves. That they change no result is shown on random kernels."""

import json
import math

import pytest

from support.ir_text import kernel
from support.lowered import all_of, lowered, stage
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.printer import print_function
from tilery_compiler.passes import optimize
from tilery_compiler.targets.nvidia.ops import DIALECT


def optimized(body, helpers=""):
    return stage("optimized", body, helpers).body


def text(body):
    return print_function(stage("optimized", body), debug_info=False)


def test_optimizing_leaves_its_input_alone():
    function = lowered("for i in range(n) {\n store(x + i, f32(n) * 1.0)\n}")
    before = print_function(function)
    assert print_function(optimize(function)) != before
    assert print_function(function) == before


def test_helpers_are_inlined_and_keep_their_callers():
    source = ("store(x, twice(twice(load(x))))", "fn twice(v) {\n return v + v\n}")
    assert len(all_of(lowered(*source).body, ops.CALL)) == 2
    body = optimized(*source)
    assert not all_of(body, ops.CALL)
    assert [(op.span.line, op.span.caller.line) for op in all_of(body, ops.ADD)] == [(2, 5), (2, 5)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("store(ids, n * 1 + 0 - 0)", "store(ids, n)"),
        ("a = 6\nstore(ids, a * 7)", "a = 42\nstore(ids, a)"),
        ("store(ids, where(program_id(0) >= 0, n, pitch))", "store(ids, n)"),
        ("store(ids + arange(8), arange(8) % 8)", "store(ids + arange(8), arange(8))"),
        ("store(ids, i32(not n < pitch))", "store(ids, i32(pitch <= n))"),
        ("for i in range(3, 4) {\n store(ids + i, n)\n}", "store(ids + 3, n)"),
        ("for i in range(4, 4) {\n store(ids + i, n)\n}", "return"),
        ("a = 1\nif a > 2 {\n store(ids, 1)\n} else {\n store(ids, n)\n}", "store(ids, n)"),
        ("v = exp(load(x + arange(8)))\nfor i in range(n) {\n v += 1\n}", "return"),
    ],
)
def test_simplifies_to(written, meant):
    assert text(written) == text(meant)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("store(x, load(x) + 0.0)", ops.ADD),  # -0.0 + 0.0 is 0.0
        ("store(x, load(x) * 0.0)", ops.MUL),  # NaN
        ("store(ids, i32(not load(x) < 1.0))", ops.NOT),  # NaN
        ("store(ids, i32(n + 1 > n))", ops.LT),  # integers wrap
        ("a = 1.0\nstore(x, exp(a))", ops.EXP),  # the same approximation as at run time
        ("v = load(x, volatile=true)", ops.LOAD),
    ],
)
def test_is_not_simplified_away(body, kind):
    assert all_of(optimized(body), kind)


def test_common_work_is_done_once_but_loads_are_repeated():
    body = optimized("store(x, load(x) + f32(n * pitch))\nstore(y, load(x) + f32(pitch * n))")
    assert (len(all_of(body, ops.MUL)), len(all_of(body, ops.LOAD))) == (1, 2)


def test_invariants_leave_nested_loops_but_loads_stay():
    body = optimized("""
        for i in range(n) {
            for j in range(n) {
                store(x + j, sqrt(f32(pitch)) + exp(f32(i)) + load(y))
            }
        }""")
    outer, inner = (loop.regions[0] for loop in all_of(body, ops.FOR))
    assert all_of(body, ops.SQRT)[0] in body.ops
    assert all_of(body, ops.EXP)[0] in outer.ops
    assert all_of(body, ops.LOAD)[0] in inner.ops


def test_moving_pointers_become_one_scalar_through_loops_and_branches():
    body = optimized("""
        p = x + arange(16) * pitch
        for i in range(n) {
            for j in range(n) {
                store(p, 1.0)
                p += 16
            }
            if load(y) > 0 {
                store(y, 0.0)
                p -= pitch
            }
        }
        store(p, 2.0)""")
    results = [value for op in body.walk() if op.regions for value in op.results]
    assert [str(value.type) for value in results] == ["i64"] * 3


def test_a_sum_becomes_the_accumulator_of_its_dot():
    start = "p = x + arange(4)[:, None] * 4 + arange(4)[None, :]\na = load(p)\nd = dot(a, a)\n"
    (dot,) = all_of(optimized(start + "store(p, a + d)"), ops.DOT)
    assert dot["accumulator"] is dot["a"]
    (dot,) = all_of(optimized(start + "store(p, (a + d) * d)"), ops.DOT)
    assert constant(dot["accumulator"]) == 0


def test_only_a_product_with_one_use_is_fused():
    start = "v = load(x) * load(y)\n"
    assert all_of(stage("cpu", start + "store(x, 1.0 - v)").body, ops.FMA)
    assert not all_of(stage("cpu", start + "store(x, v - floor(v))").body, ops.FMA)
    assert not all_of(stage("cpu", start + "store(x, 1.0 - v)", target="cpu:x86-64").body, ops.FMA)


def test_a_small_branch_becomes_a_select():
    body = optimized("m = n\nif n > pitch {\n m = pitch * 2\n}\nstore(ids, m)")
    assert all_of(body, ops.SELECT)
    assert not all_of(body, ops.IF)


def test_nans_of_opposite_signs_are_not_merged():
    stores = all_of(optimized("store(x, nan)\nstore(y, -nan)"), ops.STORE)
    assert [math.copysign(1, constant(store["values"])) for store in stores] == [1, -1]


@pytest.mark.parametrize("recipe", ["{", "[]", '{"base": 0}'])
def test_saved_ir_with_a_broken_tensor_map_is_refused(recipe):
    load = f"%a = cuda.tma_load %n axis=1 map={json.dumps(recipe)} shape=[8, 16] type=f16"
    with pytest.raises(CompileError, match="lacks a valid `map`"):
        kernel("%n: i32", load, DIALECT)
