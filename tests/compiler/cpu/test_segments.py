"""Rows that are cut where a `%` or `//` jumps."""

import numpy as np
import pytest

from support.guarded import guarded
from support.ir_text import arguments
from support.lowered import all_of, lowered, stage
from tilery_compiler.driver import Compilation
from tilery_compiler.ir import ops
from tilery_compiler.targets.cpu.ops import CONTIGUOUS

FLAT = "i = i32(program_id(0)) * 256 + arange(256)\n"


def test_a_segment_has_no_division_of_lanes_and_no_gather():
    body = FLAT + "store(y + i, load(x + i // n * pitch + i % n) * load(x + i // n % 7))"
    (loop,) = all_of(stage("cpu", body).body, ops.WHILE)
    inside = list(loop.walk())
    assert not any(op.result.shape for op in inside if op.kind in (ops.QUOT, ops.REM))
    hints = [op for op in inside if op.kind is CONTIGUOUS]
    assert [hint.attrs for hint in hints] == [{}, {}]
    assert "Rows are cut where" in stage("explanation", body)


@pytest.mark.parametrize(
    ("statement", "loops", "stores"),
    [
        ("store(y + i, load(x + i % 100))", 1, 1),
        ("store(y + i, load(x + i % n))", 1, 2),
        ("store(y + i, load(y + i) + load(x + i % 100))", 1, 1),
        ("store(y + i, load(x + i % 3))", 0, 1),
        ("store(y + i, load(y + i % 100))", 0, 1),
        ("store(y + i % 100, load(y + i % 100) + 1)", 0, 1),
        (f"p = y + (i % n{' + pitch - n' * 8})\nstore(p, load(p) + load(x + i % n))", 0, 1),
        ("store(y + i, cumsum(load(x + i % 100)))", 0, 1),
    ],
    ids=["constant", "variable", "in place", "short", "overlap", "repeated", "buried", "scan"],
)
def test_only_lanes_that_ignore_each_other_are_cut(statement, loops, stores):
    body = stage("cpu", FLAT + statement).body
    assert (len(all_of(body, ops.WHILE)), len(all_of(body, ops.STORE))) == (loops, stores)


def test_quotients_and_remainders_of_any_sign_and_across_an_overflow():
    body = """j = i + pitch
        store(ids + i, j // n * 1000 + j % n)
        store(y + i, load(x + 300 + j % n, mask=n != 0))"""
    kernel = Compilation("cpu", {"tile": lowered(FLAT + body)}).executable
    x = guarded(np.arange(600, dtype=np.float32))
    for n in (-20, 1, 11, 12, 37, 64, 300):
        for first in (0, -400, 2**31 - 300):
            y, ids = guarded(np.zeros(768, np.float32)), guarded(np.zeros(768, np.int32))
            kernel.launch((3, 1, 1), arguments(x, y, ids, n, first))
            j = (first + np.arange(768)).astype(np.int32).astype(np.int64)
            left = np.fmod(j, n)
            np.testing.assert_array_equal(ids, ((j - left) // n * 1000 + left).astype(np.int32))
            np.testing.assert_array_equal(y, 300 + left)


@pytest.mark.parametrize(
    "statement",
    [
        "store(y + i + k, load(x + i % n) + f32(k))",
        "store(y + i + k, load(y + i + k) * 2 + load(x + i % n))",
        "store(y + i % n, load(x + i), mask=i // n == 2 - k)",
        "store(y + arange(32) + k, sum(load(x + arange(32)[:, None] * n + arange(32) + k), 1))",
    ],
    ids=["shifted", "shifted in place", "wrapped", "sums of many rows"],
)
def test_a_later_trip_overwrites_an_earlier_one(statement):
    x, results = np.arange(999, dtype=np.float32), []
    for target in ("interpreter", "cpu"):
        function = lowered(f"{FLAT}for k in range(pitch) {{\n{statement}\n}}")
        y, kernel = np.ones(300, np.float32), Compilation(target, {"tile": function}).executable
        kernel.launch((1, 1, 1), arguments(x, y, np.zeros(1, np.int32), 20, 3))
        results.append(y)
    np.testing.assert_array_equal(*results)
