"""Speed is guarded by the shape of the generated code, not by timing it."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from support.ir_text import arguments
from support.lowered import all_of, lowered, stage
from tilery_compiler.backend import Options
from tilery_compiler.driver import Compilation
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.llvm import jit
from tilery_compiler.passes import optimize
from tilery_compiler.targets.cpu.codegen.dot import register_block
from tilery_compiler.targets.cpu.codegen.kernel import generate
from tilery_compiler.targets.cpu.codegen.storage import Storage
from tilery_compiler.targets.cpu.machine import MODELS, machine_for
from tilery_compiler.targets.cpu.ops import HISTOGRAM, PREFETCHING, PRODUCT
from tilery_compiler.targets.cpu.passes.prepare import prepare
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable
from tilery_compiler.targets.cpu.tuning import Tuning

AVX2 = machine_for("x86-64-v3")
#: The lanes that a loop takes at a time.
STEP = AVX2.tuning.unroll * AVX2.lanes

SOFTMAX = """
    c = arange({})
    v = load(x + program_id(0) * pitch + c, mask=c < n, other=-inf)
    e = exp(v - max(v))
    store(y + program_id(0) * pitch + c, e / sum(e), mask=c < n)"""

MATMUL = """
    r = arange(96)
    k = arange(32)
    a = x + i64(r)[:, None] * pitch + k[None, :]
    b = x + i64(k)[:, None] * pitch + r[None, :]
    acc = zeros([96, 96], f32)
    for i in range(0, n, 32) {
        acc += dot(load(a, mask=k[None, :] < n - i), load(b, mask=k[:, None] < n - i))
        a += 32
        b += 32 * pitch
    }
    store(y + r[:, None] * 96 + r[None, :], acc)"""


def kept(body, **options):
    return sorted(
        value.name or "" for value in Storage(stage("cpu", body, **options), AVX2).buffers
    )


def test_a_chain_of_ops_keeps_nothing():
    body = "c = arange(4096)\nv = exp(load(x + c))\nstore(y + c, v * v + sqrt(v))"
    assert kept(body) == []


def test_only_what_is_costly_and_used_twice_is_kept():
    assert kept(SOFTMAX.format(1024)) == ["e"]


def test_a_load_is_kept_only_if_a_store_may_overlap_it():
    body = "c = arange(64)\nv = load(x + c)\nstore(y + c, v)"
    assert (kept(body), kept(body, distinct=False)) == ([], ["v"])


def test_a_dot_accumulates_in_place():
    function = stage("cpu", MATMUL)
    (dot,), buffers = all_of(function.body, PRODUCT), Storage(function, AVX2).buffers
    assert buffers[dot.result] == buffers[dot["accumulator"]]
    assert len(set(buffers.values())) == 3


@pytest.mark.parametrize("body", [SOFTMAX.format(1024), MATMUL], ids=["softmax", "matmul"])
def test_nothing_is_gathered_or_called(body):
    assert not re.search("gather|scatter", stage("llvm", body))
    for model in MODELS:
        # Only the check for signals is called, and that through a register.
        code = stage("asm", body, target=f"cpu:{model}")
        assert not re.search(r"\s(callq?|bl)\s(?!\*\(?%)", code)


@pytest.mark.parametrize("model", MODELS)
def test_a_block_of_sums_fits_the_registers_and_keeps_the_units_busy(model):
    machine = machine_for(model)
    for rows in range(1, 65):
        down, across = register_block(machine, rows, 64)
        sums = min(down, rows) * across
        assert machine.tuning.least_sums // 2 < sums < machine.registers
        if rows >= down:
            assert sums + across < machine.registers, "no room for a row of B and a lane of A"


@pytest.mark.parametrize("model", MODELS)
def test_partial_blocks_take_little_of_a_tile_whose_height_is_a_power_of_two(model):
    for rows in (8, 16, 32, 64, 128):
        down, _ = register_block(machine_for(model), rows, 64)
        assert rows % down <= rows / 16


@pytest.mark.parametrize("rows", [1, 5, 6, 8, 9, 16, 20])
def test_a_product_is_right_however_it_is_blocked(rng, rows):
    body = f"""
        r, c = arange({rows})[:, None], arange(112)[None, :]
        store(y + r * 112 + c, dot(load(x + r * 112 + c), load(x + trans(c) * 112 + c)))"""
    x, y = rng.integers(-9, 9, (112, 112)).astype(np.float32), np.zeros((rows, 112), np.float32)
    kernel = Compilation("cpu", {"tile": lowered(body)}).executable
    kernel.launch((1, 1, 1), arguments(x, y, np.zeros(1, np.int32), 0, 0))
    np.testing.assert_array_equal(y, x[:rows] @ x)


def test_a_dot_skips_what_is_never_stored():
    masked = MATMUL.replace("acc)", "acc, mask=(r < 50)[:, None] & (r < 70)[None, :])")
    for body, needed in ((masked, [50, 70]), (masked.replace(", acc,", ", trans(acc),"), [96, 96])):
        (dot,) = all_of(stage("cpu", body).body, PRODUCT)
        assert [constant(dot["rows"]), constant(dot["columns"])] == needed


def test_a_dot_stops_where_both_operands_are_padding():
    body = MATMUL.replace("n - i", "20")
    for old, new, depth in (("", "", 20), ("[:, None] < 20", "[:, None] < 20, other=1.0", 32)):
        (dot,) = all_of(stage("cpu", body.replace(old, new)).body, PRODUCT)
        assert constant(dot["depth"]) == depth


def test_what_is_needed_next_is_prefetched_during_the_arithmetic():
    (dot,) = all_of(stage("cpu", MATMUL).body, PRODUCT)
    assert [rows.op.attrs["width"] for rows in dot.rest] == [32, 96]
    (prefetching,) = all_of(stage("cpu", SOFTMAX.format(1024)).body, PREFETCHING)
    assert (prefetching["tile"].name, len(prefetching.rest)) == ("e", 2)


def test_a_row_that_every_program_reads_is_not_prefetched():
    for offset, streams in (("", 2), (" + program_id(0)", 3)):
        body = SOFTMAX.format(1024).replace("sum(e),", f"sum(e) * load(x + n{offset} + c),")
        (prefetching,) = all_of(stage("cpu", body).body, PREFETCHING)
        assert len(prefetching.rest) == streams


def test_an_operand_that_is_read_once_is_not_copied():
    body = """
        c = i64(arange(64))
        b = load(x + c[:, None] * pitch + c[None, :])
        store(y + c[None, :], sum(dot(full([{}, 64], 2.0, f32), b), 0, keep_dims=true))"""
    for rows, is_borrowed in ((4, True), (64, False)):
        buffers = Storage(stage("cpu", body.format(rows)), AVX2).buffers
        assert any(buffer.table for buffer in buffers.values()) == is_borrowed


def test_masks_become_loop_bounds():
    code = stage("llvm", "c = arange(1024)\nstore(y + c, load(x + c, mask=c < n), mask=c < n)")
    assert (code.count(f"load <{STEP} x float>"), code.count("@llvm.masked.load")) == (1, 1)


def widest_load(code):
    return max(map(int, re.findall(r"load <(\d+) x float>", code)))


def test_a_step_is_longer_where_it_would_wait_for_latency_and_has_registers_to_spare():
    def step(result, size=4096):
        body = f"c = arange({size})\nv = load(x + c)\nstore(y + c, {result})"
        return widest_load(stage("llvm", body))

    assert step("sigmoid(v)") == step("sqrt(v)") > step("v + 1")
    assert step("sigmoid(v)") > step("sigmoid(v)", size=256)
    assert step("sigmoid(v)") > step("exp(v) * sin(v)")


def test_tuning_changes_the_loops_and_not_the_result(rng):
    function = optimize(lowered("c = arange(4096)\nstore(y + c, erf(load(x + c)), mask=c < n)"))
    x, results, steps = rng.standard_normal(4096, np.float32), [], []
    for tuning in (Tuning(), Tuning(unroll=1, prefetch_distance=64, l1_bytes=0)):
        machine, y = replace(machine_for(None), tuning=tuning), np.zeros_like(x)
        code = generate(prepare(function, machine), machine)
        kernel = CpuExecutable(jit.machine_code(code, machine.processor))
        kernel.launch((1, 1, 1), arguments(x, y, np.zeros(1, np.int32), 4001, 0))
        results.append(y)
        steps.append(widest_load(code))
    assert steps[0] > steps[1] == machine.lanes
    np.testing.assert_array_equal(*results)


def test_a_stencil_prefetches_each_row_once():
    taps = " + ".join(f"load(x + {i} * i64(pitch) + c + {j})" for i in (0, 1) for j in range(3))
    code = stage("llvm", f"c = i64(arange(4096))\nstore(y + c, {taps})")
    two_rows_and_the_output, lines_in_a_step = 3, 4 * STEP // 64
    assert code.count("@llvm.prefetch") == two_rows_and_the_output * lines_in_a_step


@pytest.mark.parametrize(
    "result", ["sum(v * v)", "max(v)", "cumsum(v)"], ids=["sum", "max", "scan"]
)
def test_the_padding_of_a_tile_gets_no_loop(result):
    store = f"store(y + c, {result}, mask=c < n)"
    code = stage("llvm", f"c = arange(4096)\nv = load(x + c, mask=c < n)\n{store}")
    assert not re.search(r"icmp slt i64 %\w+, 4096\n\s+br .*\n.*:\n\s+br label", code)
    padded = stage("llvm", "c = arange(4096)\nstore(y + c, load(x + c, mask=c < n))")
    assert re.search(r"icmp slt i64 %\w+, 4096\n\s+br .*\n.*:\n\s+br label", padded)


def test_a_gather_takes_no_branch_for_each_lane():
    body = "c = arange(1024)\ni = load(ids + c)\nstore(y + c, load(x + i, mask=i >= 0))"
    assert len(re.findall(r"\n\tj\w+", stage("asm", body))) < 16


@pytest.mark.parametrize("index", ["2 * c", "n - c", "3 * c + 1"])
def test_a_small_step_is_loaded_whole_and_shuffled(index):
    body = f"c = i64(arange(1024))\nstore(y + c, load(x + {index}, mask=c < n))"
    assert "gather" not in stage("llvm", body)


def test_an_index_that_wraps_keeps_the_wide_loop_and_divides_once():
    code = stage(
        "llvm", "c = program_id(0) * 1024 + arange(1024)\nstore(y + c, load(x + c % n + pitch))"
    )
    assert code.count("load <16 x float>") == 2, "where it is proved, and where it is tested"
    assert "udiv i64" in code


def test_contiguous_atomics_are_swapped_together():
    code = stage("llvm", "c = arange(1024)\natomic_add(y + c, load(x + c))")
    assert re.search("cmpxchg ptr %\\w+, i128", code)


@pytest.mark.parametrize(("length", "is_side_by_side"), [(1024, True), (64, False)])
def test_long_rows_are_summed_side_by_side(length, is_side_by_side):
    body = f"""r = i64(arange(8))
        store(y + r, sum(load(x + r[:, None] * pitch + arange({length})[None, :]), 1))"""
    code = stage("llvm", body)
    streams = re.findall(rf"load <{widest_load(code)} x float>, ptr %v\d+, align", code)
    assert (len(streams) > 1) == is_side_by_side


@pytest.mark.parametrize("is_fused", [True, False])
def test_fusing_a_product_and_a_sum_can_be_switched_off(is_fused):
    function = lowered("c = arange(64)\nv = load(x + c)\nstore(y + c, v * v + 1)")
    compilation = Compilation(
        "cpu:x86-64-v3", {"tile": function}, Options(enable_fp_fusion=is_fused)
    )
    assert ("vfmadd" in compilation.artifact("asm")) == is_fused


def test_a_transposed_access_is_turned_in_registers():
    body = (
        "r = i64(arange(64))\nstore(y + r[:, None] + r[None, :] * n, load(x + r[:, None] * n + r))"
    )
    assert not re.search("gather|scatter", stage("llvm", body))


def test_code_and_stack_do_not_grow_with_the_tile():
    small, large = (stage("llvm", SOFTMAX.format(size)) for size in (1024, 2**20))
    assert large.count("\n") <= small.count("\n")
    assert max(map(int, re.findall(r"<(\d+) x", large))) == STEP


@pytest.mark.parametrize(
    ("model", "product"),
    [
        ("x86-64", r"mulps.*xmm"),
        ("x86-64-v3", r"vfmadd231ps.*ymm"),
        ("x86-64-v4", r"vfmadd231ps.*zmm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
    ],
)
def test_the_register_block_suits_the_machine(model, product):
    blocks = re.split(r"\n\.?LBB\w+:", stage("asm", MATMUL, target=f"cpu:{model}"))
    loop = max(blocks, key=lambda block: len(re.findall(product, block)))
    body = re.split(r"\n\s+(?:j[a-z]+|b\.[a-z]+)\s", loop)[0]
    trips, rest = divmod(len(re.findall(product, body)), math.prod(machine_for(model).dot_block))
    assert trips > 0 == rest, "the inner loop is not made of whole blocks"
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|str\s+q\d+, \[sp", body), "accumulators spill"


@pytest.mark.parametrize(
    ("statement", "note"),
    [
        ("store(y + c, load(x + c, mask=c < n))", None),
        ("store(y + c, load(x + load(ids + c)))", "[gather]: along axis 0 the addresses depend on"),
        ("store(y + c * c, 1.0)", "[scatter]: along axis 0 the addresses are not evenly spaced"),
        ("store(y + c * 2, 1.0)", "[scatter]: along axis 0 the addresses are 2 elements apart"),
        ("store(y + c * pitch, 1.0)", "[possible-scatter]: the stride along axis 0 is not known"),
        ("store(y + c, load(x + c % n))", "[possible-gather]: rows are contiguous unless"),
        ("store(y + c, 1.0, mask=c != n)", "[lane-mask]: the mask is more than a range"),
        ("store(y + c, 1.0, mask=load(x + c) > 0)", "[lane-mask]: the mask depends on loaded"),
        ("atomic_add(y + c, 1.0)", "[atomic]: each lane"),
        ("atomic_add(y, 1.0)", "[atomic]: it locks its memory"),
        ("for i in range(n) { store(y + i, load(x + i)) }", "[scalar-loop]: each trip takes one"),
        ("store(ids + c, i64(c) // n)", "[scalar-loop]: 64-bit"),
        ("store(y + c[:8, None] * 2 + arange(2)[None, :], 1.0)", "[short-rows]: rows of 2"),
    ],
)
def test_the_explanation_names_line_and_cause(statement, note):
    text = stage("explanation", f"c = arange(64)\n{statement}")
    if note is None:
        assert text.startswith("Every access is contiguous")
    else:
        assert text.startswith(f"note{note}")
        assert text.count("note[") == 1
        assert f"4 | {statement}" in text


@pytest.mark.parametrize(
    "tile",
    ["interleave(b, a)", "cat(a, b)", "reshape(cat(a[None, :], b[None, :]), [256])"],
    ids=["interleaved", "end to end", "row by row"],
)
def test_halves_are_split_and_joined_in_whole_vectors(tile):
    body = (
        f"c = i64(arange(256))\na, b = split(reshape(load(x + c), [128, 2]))\nstore(y + c, {tile})"
    )
    assert not re.search("gather|<2 x float>", stage("llvm", body))


@pytest.mark.parametrize(("bins", "tallies"), [(4, 0), (300, 1)])
def test_a_histogram_of_many_bins_reads_its_lanes_once(bins, tallies):
    body = f"""c = arange(4096)
        store(ids + arange({bins}), histogram(i32(load(x + c)), {bins}, mask=c < n))"""
    function = stage("cpu", body)
    assert len(all_of(function.body, HISTOGRAM)) == tallies
    assert bool(all_of(function.body, ops.REDUCE)) != tallies
    x, ids = np.random.default_rng(0).integers(-9, 320, 4096), np.zeros(bins, np.int32)
    floats = x.astype(np.float32)
    kernel = Compilation("cpu", {"tile": lowered(body)}).executable
    kernel.launch((1, 1, 1), arguments(floats, floats.copy(), ids, 4001, 0))
    np.testing.assert_array_equal(ids, np.bincount(x[:4001] + 9)[9 : 9 + bins])


@pytest.mark.parametrize(
    "step",
    ["m = m & (c < pitch + i)", "m, k = m & k, k & (m & (c < pitch + i))"],
    ids=["a chain", "shared terms"],
)
def test_a_mask_of_more_terms_than_the_analysis_follows(step):
    body = f"""c = arange(2048)
        m, k = c < n, c < pitch
        for i in static_range(60) {{
            {step}
        }}
        store(y + c, 1.0, mask=m)"""
    x, y = np.zeros((2, 2048), np.float32)
    kernel = Compilation("cpu", {"tile": lowered(body)}).executable
    kernel.launch((1, 1, 1), arguments(x, y, np.zeros(1, np.int32), 900, 700))
    np.testing.assert_array_equal(y, np.arange(2048) < 700)


@pytest.mark.parametrize(("first", "tallies"), [(0, 1), (100, 1), (50_000, 0)])
def test_bins_far_from_zero_are_compared(first, tallies):
    matches = f"load(ids + arange(64))[:, None] == (arange(16) + {first})[None, :]"
    function = stage("cpu", f"store(y + arange(16), f32(sum(i32({matches}), 0)))")
    assert len(all_of(function.body, HISTOGRAM)) == tallies


@pytest.mark.parametrize("depth", range(40, 46))
def test_a_long_chain_of_index_arithmetic_is_never_cut_at_a_hint(depth):
    """The loop reads the hint's row starts, and so `first`, whose buffer `other` must not get."""
    body = f"""r, c = arange(4)[:, None], arange(32)[None, :]
        rows = r
        for step in static_range({depth}) {{
            rows = rows ^ pitch
        }}
        first = load(ids + r) // n
        store(y + 256 + r, f32(first))
        p = x + rows + first + c
        for i in range(2) {{
            other = load(ids + 4 + r + i) // n
            store(y + 256 + r, f32(other + 1))
            store(y + i * 128 + r * 32 + c, load(p) + f32(other))
        }}"""
    x, ids = np.arange(999, dtype=np.float32), np.arange(9, dtype=np.int32) * 20
    results = np.zeros((2, 260), np.float32)
    for target, y in zip(("cpu", "interpreter"), results, strict=True):
        kernel = Compilation(target, {"tile": lowered(body)}).executable
        kernel.launch((1, 1, 1), arguments(x, y, ids, 2, 1))
    np.testing.assert_array_equal(*results)


def test_an_update_in_place_takes_one_pass():
    body = "c = i64(arange(4096))\nstore({} + c, load(x + c) + 1)"
    assert len({stage("llvm", body.format(name)).count("phi i64") for name in "xy"}) == 1


def test_what_all_programs_share_is_computed_once():
    text = stage("llvm", "store(y + program_id(0), sqrt(f32(n)) * sqrt(f32(program_id(0))))")
    before, _, within = text.partition("phi i64")
    assert before.count("llvm.sqrt") == within.count("llvm.sqrt") == 1


def test_a_cheap_use_of_a_tile_from_before_the_loop_is_not_kept():
    body = """
    c = i64(arange(512))
    p = load(x + c * pitch)
    total = zeros([512], f32)
    for j in range(n) {
        d = p - load(x + j)
        total += d * sqrt(d)
    }
    store(y + c, total)"""
    assert "p" in kept(body)
    assert "d" not in kept(body)


def test_a_prefetch_outlives_the_passes():
    body = """
    c = i64(program_id(0)) * 128 + arange(128)
    prefetch(x + i64(load(ids + 1)) * pitch + c)
    store(y + c, load(x + i64(load(ids)) * pitch + c))"""
    assert len(all_of(stage("cpu", body).body, ops.PREFETCH)) == 1
