"""Operands of a product whose columns wrap or are clamped where nothing is stored."""

import numpy as np
import pytest

from support.guarded import guarded
from support.ir_text import arguments
from support.lowered import lowered
from tilery_compiler.driver import Compilation
from tilery_compiler.targets.cpu.ops import CONTIGUOUS
from tilery_compiler.targets.interpreter import Interpreter

PRODUCT_OF = """
    r = arange(32)
    c = i32(program_id(0)) * 32 + r
    wrapped = {index}
    b = load(x + {rows}[:, None] * n + wrapped[None, :])
    a = load(x + (r[:, None] + r[None, :]))
    store(y + r[:, None] * n + c[None, :], dot(a, b), mask=(c < n)[None, :])"""

#: Each index, and whether it counts up wherever the result is stored.
INDICES = {
    "c % n": True,
    "minimum(c, n - 1)": True,
    "where(c < n, c, 0)": True,
    "i64(c) % n": True,
    "(c + 1) % n": False,
    "minimum(c, n - 2)": False,
    "c % 5": False,
}


def run(executable, n):
    x = guarded(np.random.default_rng(n).integers(-4, 5, (32, n)).astype(np.float32))
    y = guarded(np.zeros((32, n), np.float32))
    executable.launch((-(-n // 32), 1, 1), arguments(x, y, np.zeros(1, np.int32), n, 0))
    return y


@pytest.mark.parametrize("rows", ["r", "(wrapped & 31)"])
@pytest.mark.parametrize("index", INDICES)
def test_the_result_is_unchanged(index, rows):
    function = lowered(PRODUCT_OF.format(index=index, rows=rows))
    compiled = Compilation("cpu", {"tile": function}).executable
    for n in (5, 32, 33, 45, 63):
        np.testing.assert_array_equal(run(compiled, n), run(Interpreter(function), n))


@pytest.mark.parametrize(("index", "counts_up"), INDICES.items())
def test_the_last_tile_is_contiguous_if_its_stored_lanes_are(index, counts_up):
    sure = []

    def observe(program, op):
        if op.kind is CONTIGUOUS:
            sure.append(np.all(program.values[op["guard"]]))

    function = lowered(PRODUCT_OF.format(index=index, rows="r"))
    run(Interpreter(Compilation("cpu", {"tile": function}).artifact("cpu"), observe), 45)
    assert len(sure) == 3 * 2, "accesses and programs"
    assert all(sure) == counts_up
