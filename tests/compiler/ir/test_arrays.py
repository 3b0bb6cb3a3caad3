"""Arrays and indexed accesses, from their text to their results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.guarded import guarded
from support.ir_text import arguments, kernel
from support.specs import refused
from tilery_compiler.diagnostics import Source
from tilery_compiler.driver import Compilation
from tilery_compiler.ir import ops
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.ir.printer import print_function

PARAMETERS = "%p: *f32, %q: *f32, %m: i32, %n: i64, %pitch: i64"
PRELUDE = """
    %one = const type=i64 value=1
    %x = array %p, %m, %n, %pitch, %one role="in"
    %y = array %q, %n, %m, %m, %one role="inout"
    %lanes = iota size=4
    %ones = const type=i32 value=1
    %back = broadcast %ones shape=[4]
    %from_minus_1 = sub %lanes, %back
    %rows = reshape %from_minus_1 shape=[4, 1]
    %true = const type=bool value=true
    %all = broadcast %true shape=[4, 4]
    %nine = const type=f32 value=9.0
    %nines = broadcast %nine shape=[4, 4]
"""


def run(body, target):
    """On a 2 x 3 view of a wider array, and an output of the transposed shape."""
    x, y = guarded(np.arange(10, dtype=np.float32).reshape(2, 5)), guarded(np.ones((3, 2), "f"))
    compilation = Compilation(target, {"tile": kernel(PARAMETERS, PRELUDE + body)})
    compilation.executable.launch((1, 1, 1), arguments(x, y, 2, 3, 5))
    return x[:, :3], y


@pytest.mark.parametrize("target", ["interpreter", "cpu", "sim:sm_80"])
class TestResults:
    def test_lanes_outside_are_not_touched(self, target):
        body = "%v = read %x, %all, %nines, %rows, %lanes\nwrite %y, %all, %v, %lanes, %rows"
        x, y = run(body, target)
        assert_array_equal(y, x.T)

    def test_lanes_outside_read_the_padding(self, target):
        body = """%columns = reshape %lanes shape=[4, 1]
            %v = read %x, %all, %nines, %rows, %lanes
            write %y, %all, %v, %lanes, %columns"""
        x, y = run(body, target)
        assert_array_equal(y, np.stack([[9, 9, 9], x[0]], axis=1))

    def test_an_unchecked_axis_reaches_past_its_size(self, target):
        body = """%three = const type=i32 value=3
            %v = read %x, %all, %nines, %rows, %three unchecked=[1]
            write %y, %all, %v, %lanes, %rows"""
        assert_array_equal(run(body, target)[1], [[3, 8]] * 3)

    def test_an_atomic_takes_an_address(self, target):
        body = """%at, %inside = address %y, %all, %ones, %rows
            %old = atomic %at, %inside, %nines update="add" order="relaxed" scope="gpu" """
        assert_array_equal(run(body, target)[1], [[1, 1], [37, 37], [1, 1]])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("write %x, %all, %nines, %rows, %lanes", "cannot write to an input"),
        ("%a, %b = address %x, %all, %rows, %lanes", "cannot write to an input"),
        ("%v = read %x, %all, %nines, %rows", "needs 2 indices"),
        ("%v = read %x, %true, %nine, %rows, %lanes", "broadcast to its mask"),
        ("%v = read %x, %all, %nines, %rows, %nines", "needs integers"),
        ("%v = read %x, %all, %nine, %rows, %lanes", "needs padding for each lane"),
        ("%v = read %x, %all, %nines, %rows, %lanes unchecked=[2]", "has no such axis"),
        ("%v = read %p, %true, %nine", "needs the result of an `array`"),
        ("%v = load %x, %true, %nine", "an array can only be indexed"),
        ("%z = array %p, %m", "a stride for each size"),
    ],
)
def test_what_is_refused(line, problem):
    with refused("ir-invalid", problem):
        kernel(PARAMETERS, PRELUDE + line)


def test_a_kernel_keeps_its_arrays_until_it_is_optimised(tmp_path):
    path = tmp_path / "k.tile"
    path.write_text("kernel k(x: f32[M, N], out y: f32[]) { y[] = x[0, 1] else 7 }")
    stages = tilery.load(path).k.warmup(np.ones((2, 2), "f"), np.ones((), "f"), grid=(1,)).asm
    function = parse_function(Source("k.ir", stages["tile"]))
    assert print_function(function) == stages["tile"]
    arrays = [op for op in function.body.ops if op.kind is ops.ARRAY]
    assert [(str(op.result.type), op.attrs["role"]) for op in arrays] == [
        ("f32[?, ?]", "in"),
        ("f32[]", "out"),
    ]
    assert all(arg in function.params for op in arrays for arg in op.args)
    kinds = {op.kind for op in function.body.ops}
    assert {ops.READ, ops.WRITE} <= kinds
    assert ops.OFFSET not in kinds
    assert " = array " not in stages["optimized"]
