"""Neighbouring programs that run as one, and accumulators that are reduced as they fill."""

import ctypes

import numpy as np
import pytest

import tilery
import tilery.language as tl
from support.guarded import guarded
from support.ir_text import arguments
from support.lowered import all_of, lowered, stage
from tilery_compiler.driver import Compilation
from tilery_compiler.ir import ops
from tilery_compiler.targets.cpu.ops import merged_op

COLUMNS = "c = program_id({}) * 32 + arange(32)\n"
COLUMN_SUM = """
    r = arange(16)[:, None]
    total = full([16, 32], {first}, f32)
    for start in range(0, pitch, 16) {{
        total += load(x + (start + r) * n + c, mask=(start + r < pitch) & (c < n))
    }}
    store(y + c, {result}, mask=c < n)"""
SUMMED = COLUMN_SUM.format(first=0, result="sum(total, 0)")


@pytest.mark.parametrize(
    ("statement", "is_merged"),
    [
        ("store(y + c, load(x + c, mask=c < n) * 2, mask=c < n)", True),
        ("store(y + program_id(1) * 32 + arange(32), f32(c))", True),
        ("atomic_add(y + c, load(x + load(ids + c)))", True),
        (SUMMED, True),
        ("store(y + c, f32(arange(32)))", False),
        ("store(y + c, f32(program_id(1)))", False),
        ("store(y + c, load(x + arange(32)))", False),
        ("store(y + c, cumsum(load(x + c)))", False),
        ("store(y + c, load(x + c) - max(load(x + c)))", False),
        ("store(y + c, f32(program_id(1) // n))", True),
        ("store(y + c, 1.0)\nstore(x + c, f32(program_id(1) // n))", False),
        ("store(y + c, 1.0)\natomic_add(ids, 1)", False),
        ('assert n > 0, "empty"\nstore(y + c, 1.0)', False),
        ("for i in range(program_id(1)) {\nstore(y + c + i * n, 1.0)\n}", False),
    ],
)
def test_programs_merge_only_if_lanes_do_not_know_their_block(statement, is_merged):
    merged = merged_op(stage("cpu", COLUMNS.format(1) + statement))
    assert (merged and merged.attrs["axis"]) == (1 if is_merged else None)


def test_rows_that_are_summed_are_not_piled_up():
    body = """r = program_id(0) * 4 + arange(4)
        store(y + r, sum(load(x + r[:, None] * pitch + arange(256)), 1))"""
    assert not merged_op(stage("cpu", body))


@pytest.mark.parametrize(("block", "shapes"), [(16, [(1024,), (16,)]), (64, [(1024,)])])
def test_narrow_blocks_are_also_kept_for_grids_with_few_of_them(block, shapes):
    function = stage("cpu", f"store(y + program_id(0) * {block} + arange({block}), 1.0)")
    assert [op["pointers"].shape for op in all_of(function.body, ops.STORE)] == shapes


def test_the_explanation_says_what_is_merged():
    text = stage("explanation", COLUMNS.format(1) + "store(y + c, 1.0)")
    assert "Up to 32 neighbouring programs along grid axis 1 run as one" in text


def test_any_range_of_programs_does_just_its_own_work():
    body = COLUMNS.format(1) + "atomic_add(ids + program_id(0) * n + c, i32(c) + 1, mask=c < n)"
    kernel = Compilation("cpu", {"tile": lowered(body)}).executable
    assert kernel.manifest.merges > 1
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)(kernel.kernel.run)
    scratch, unused = guarded(np.zeros(1 << 20, np.uint8)), np.zeros(1, np.float32)
    for begin, end in ((0, 1), (1, 4), (3, 13), (0, 15), (14, 15)):
        counts, expected = guarded(np.zeros((3, 150), np.int32)), np.zeros((3, 160), np.int32)
        record = kernel.record((3, 5, 1), arguments(unused, unused, counts, 150, 0))
        run(record, scratch.ctypes.data, begin, end)
        expected.reshape(15, 32)[begin:end] = 1
        np.testing.assert_array_equal(counts, (expected * np.arange(1, 161))[:, :150])


def test_sums_do_not_depend_on_how_programs_are_handed_out():
    body = (COLUMNS.format(0) + SUMMED).replace("32", "8").replace("f8", "f32")
    kernel = Compilation("cpu", {"tile": lowered(body)}).executable
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)(kernel.kernel.run)
    x, results = np.random.default_rng(0).standard_normal((40, 600), np.float32), set()
    scratch = guarded(np.zeros(1 << 20, np.uint8))
    for count in (1, 3, 15, 75):
        y = np.zeros(600, np.float32)
        record = kernel.record((75, 1, 1), arguments(x, y, np.zeros(1, np.int32), 600, 40))
        for begin in range(0, 75, count):
            run(record, scratch.ctypes.data, begin, begin + count)
        np.testing.assert_allclose(y, x.sum(0), atol=1e-4)
        results.add(y.tobytes())
    assert len(results) == 1


@tilery.jit
def far_blocks(y, first, BLOCK: tl.constexpr):
    start, lanes = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    index = start.to(tl.int64) + lanes
    tl.store(y + (index + 2**31), 1, mask=(index >= -(2**31)) & (index < first))


def test_a_block_number_that_wraps_still_wraps():
    y, block = guarded(np.zeros(5000, np.int8)), 512
    far_blocks[(2**31 // block + 8,)](y, 5000 - 2**31, BLOCK=block)
    assert y.tolist() == [1] * 4096 + [0] * 904


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (16, 32), (37, 250), (70, 9001)])
def test_a_column_sum(rows, columns):
    x = guarded(np.random.default_rng(0).integers(-9, 9, (rows, columns)).astype(np.float32))
    y = guarded(np.zeros(columns, np.float32))
    kernel = Compilation("cpu", {"tile": lowered(COLUMNS.format(0) + SUMMED)}).executable
    kernel.launch((-(-columns // 32), 1, 1), arguments(x, y, np.zeros(1, np.int32), columns, rows))
    np.testing.assert_array_equal(y, x.sum(0))


@pytest.mark.parametrize(
    ("first", "result", "carried_axes"),
    [
        (0, "sum(total, 0)", 1),
        (1, "sum(total, 0)", 2),
        (0, "max(total, 0)", 2),
        (0, "sum(total, 0) + max(total, 0)", 2),
        (0, "sum(sum(total, 1))", 2),
    ],
)
def test_an_accumulator_that_is_only_summed_is_not_carried(first, result, carried_axes):
    body = COLUMNS.format(0) + COLUMN_SUM.format(first=first, result=result)
    loops = all_of(stage("cpu", body).body, ops.FOR)
    assert {tuple(len(v.shape) for v in loop.results) for loop in loops} == {(carried_axes,)}


def test_eight_rows_are_summed_before_the_total_is_touched():
    code = stage("llvm", COLUMNS.format(0) + SUMMED)
    wide_loop = max(code.split("phi i64"), key=lambda part: part.count("load <16 x float>"))
    assert (wide_loop.count("load <16 x float>"), wide_loop.count("store <16 x float>")) == (9, 1)
