"""`cpu.extent` shortens the axes that masks compare with it, and no other of their size."""

import numpy as np
import pytest

from support.guarded import guarded
from support.ir_text import arguments
from tilery_compiler.diagnostics import Source
from tilery_compiler.driver import Compilation
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.targets.cpu.extents import ExtentAnalysis
from tilery_compiler.targets.cpu.ops import DIALECT

#: Stores the row sums of a square, of which only `count` rows are live, and then runs `{}`.
ROW_SUMS = """tilery-ir 2
kernel sums(%x: *f32, %y: *f32, %z: *f32, %count: i64) {{
    %extent = cpu.extent %count size=64
    %live = cast %extent to=i32
    %i = iota size=64
    %lives = broadcast %live shape=[64]
    %mask = lt %i, %lives
    %flat = iota size=4096
    %offsets = reshape %flat shape=[64, 64]
    %xs = broadcast %x shape=[64, 64]
    %from = offset %xs, %offsets
    %true = const type=bool value=true
    %all = broadcast %true shape=[64, 64]
    %zero = const type=f32 value=0.0
    %zeros = broadcast %zero shape=[64, 64]
    %square = load %from, %all, %zeros
    %sums = reduce %square axis=1 (%a: f32, %b: f32) {{
        %c = add %a, %b
        yield %c
    }}
    %ys = broadcast %y shape=[64]
    %to = offset %ys, %i
    store %to, %mask, %sums
    {}
}}
"""
STORE_ALL = """%zs = broadcast %z shape=[64]
    %also = offset %zs, %i
    %every = broadcast %true shape=[64]
    store %also, %every, %sums"""


def parsed(rest):
    return parse_function(Source("sums", ROW_SUMS.format(rest)), DIALECT)


@pytest.mark.parametrize(("rest", "cut"), [("", [0]), (STORE_ALL, [])])
def test_an_axis_is_cut_unless_some_use_needs_it_whole(rest, cut):
    function = parsed(rest)
    cuts = ExtentAnalysis(function)
    named = {value.name: value for op in function.body.walk() for value in op.results}
    for name in ("square", "sums"):
        assert [axis for axis, _ in cuts(named[name])] == cut


@pytest.mark.parametrize("rest", ["", STORE_ALL])
def test_other_axes_of_the_same_size_keep_all_their_lanes(rest):
    x = guarded(np.random.default_rng(0).integers(-9, 9, (64, 64)).astype(np.float32))
    y, z = guarded(np.zeros(5, np.float32)), guarded(np.zeros(64, np.float32))
    Compilation("cpu", {"cpu": parsed(rest)}).executable.launch((1, 1, 1), arguments(x, y, z, 5))
    np.testing.assert_array_equal(y, x.sum(1)[:5])
    np.testing.assert_array_equal(z, x.sum(1) if rest else 0)
