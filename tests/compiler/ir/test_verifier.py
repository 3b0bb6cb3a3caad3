import numpy as np
import pytest

from support.ir_text import kernel
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Dialect, InvalidIR, Promise, Value
from tilery_compiler.ir.types import F32, I32, Type
from tilery_compiler.ir.verifier import verify


@pytest.fixture
def function():
    body = """%a = neg %x
    %b = if %c {
        %inner = neg %a
        yield %inner
    } {
        yield %a
    }
    %t = broadcast %b shape=[4]"""
    function = kernel("%x: i32, %c: bool", body)
    verify(function)
    return function


def assert_refused(function, pattern):
    with pytest.raises(InvalidIR, match=pattern):
        verify(function)


def test_use_before_definition(function):
    function.body.ops.reverse()
    assert_refused(function, "test.ir:10:10: `broadcast` uses <b: i32>, which is not in scope")


def test_a_value_cannot_leave_its_region(function):
    _, branch, last = function.body.ops
    last.args = list(branch.regions[0].results)
    assert_refused(function, "test.ir:10:10: .*inner.* not in scope")


def test_a_region_sees_neither_its_sibling_nor_its_own_op(function):
    branch = function.body.ops[1]
    then, otherwise = branch.regions
    otherwise.results = list(then.results)
    assert_refused(function, "test.ir:4:10: a region yields <inner")
    then.ops[0].args = [branch.result]
    assert_refused(function, "test.ir:5:18: `neg` uses <b")


def test_single_definition(function):
    function.body.ops.append(function.body.ops[0])
    assert_refused(function, "test.ir:3:6: this `neg` is in the function twice")
    function.params.append(function.params[0])
    assert_refused(function, "<x: i32> is defined twice")


def test_results_link_to_their_op(function):
    function.body.ops[0].result.op = None
    assert_refused(function, "test.ir:3:6: <a: i32> does not link")


def test_result_types_follow_the_rule(function):
    function.params[0].type = Type(F32)
    assert_refused(function, r"test.ir:3:6: `neg` gives \[f32\], not \[i32\]")


def test_attributes_can_be_saved(function):
    function.body.ops[-1].attrs["shape"] = (np.int64(4),)
    assert_refused(function, "lacks a valid `shape`")


def test_attributes_are_declared(function):
    attrs = function.body.ops[0].attrs
    attrs["exct"] = True
    assert_refused(function, "`neg` has no attribute `exct`; it has `accuracy`, `exact`")
    function.dialect = Dialect("mine", {ops.NEG: {"exct": bool}})
    verify(function)
    attrs["accuracy"] = "near"
    assert_refused(function, "the attribute `accuracy` cannot be 'near'")


def test_a_kernel_takes_scalars_and_gives_nothing(function):
    function.params.append(Value(Type(I32, (2,))))
    assert_refused(function, "only scalars")
    function.body.results.append(function.params[0])
    assert_refused(function, "gives no results")


@pytest.mark.parametrize("promise", [Promise(0), Promise(low=1, high=0), Promise(distinct=True)])
def test_promises_can_hold(function, promise):
    function.promises[function.params[0]] = promise
    assert_refused(function, "cannot hold")


def test_promises_are_about_parameters(function):
    function.promises[function.body.ops[0].result] = Promise()
    assert_refused(function, "no parameter")


@pytest.mark.parametrize("name", ["reduce", "scan"])
def test_combining_regions_are_pure(name):
    body = f"%t = iota size=2\n%r = {name} %t axis=0 (%a: i32, %b: i32) {{\nbarrier\nyield %a\n}}"
    with pytest.raises(CompileError, match="must be pure"):
        kernel("", body)
