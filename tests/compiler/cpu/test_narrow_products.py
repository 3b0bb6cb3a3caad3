"""Products of narrow integers and bf16, on each dot instruction that this machine runs."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from support.guarded import guarded
from support.tile_kernels import lowered, run
from tilery_compiler.diagnostics import CallError
from tilery_compiler.driver import Compilation
from tilery_compiler.ir.types import I8, I16, U8, Type
from tilery_compiler.llvm import jit
from tilery_compiler.passes import optimize
from tilery_compiler.targets.cpu.codegen.kernel import generate
from tilery_compiler.targets.cpu.dot_instructions import choose
from tilery_compiler.targets.cpu.machine import AMX, MODELS, machine_for
from tilery_compiler.targets.cpu.passes.prepare import prepare

TARGETS = ["cpu", *(f"cpu:{model}" for model in MODELS if machine_for(model).runs_here)]


def extended(model, *features, more=()):
    machine = machine_for(model)
    listed = ",".join(filter(None, [machine.processor.features, *(f"+{x}" for x in features)]))
    processor = replace(machine.processor, features=listed)
    return replace(
        machine, processor=processor, instructions=(*machine.instructions, *features, *more)
    )


WITH_VNNI = extended("x86-64-v3", "avxvnni")
WITH_AMX = extended("x86-64-v4", "avx512vnni", "amx-int8", "amx-bf16", more=[AMX])
#: The strides are constants, so that rows can be read where they lie.
KERNEL = """
kernel k(a: *A, b: *B, c: *i32, const M, const K, const N, const TILES, const TURNED) {
    const BM = TILES[0]
    const BK = TILES[1]
    const BN = TILES[2]
    rows, cols = program_id(0) * BM + arange(BM)[:, None], program_id(1) * BN + arange(BN)[None, :]
    acc = full([BM, BN], 7, i32)
    for k in range(0, K, BK) {
        across, down = k + arange(BK)[None, :], k + arange(BK)[:, None]
        x = load(a + rows * K + across, mask=(rows < M) & (across < K))
        places = where(TURNED, cols * K + down, down * N + cols)
        acc += dot(i32(x), i32(load(b + places, mask=(down < K) & (cols < N))))
    }
    store(c + rows * N + cols, acc, mask=(rows < M) & (cols < N))
}"""


def extremes(shape, dtype):
    """Half of the elements are at the type's limits, where instructions may saturate."""
    rng, info = np.random.default_rng(shape), np.iinfo(dtype)
    x = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
    return np.where(
        rng.random(shape) < 0.5, x, rng.choice([info.min, info.max], shape).astype(dtype)
    )


def operands(types, sizes, tiles, turned):
    m, k, n = sizes
    a, b = extremes((m, k), types[0]), extremes((k, n), types[1])
    arrays = {"a": a, "b": b.T if turned else b, "c": np.zeros((m, n), np.int32)}
    given = {name: guarded(x) for name, x in arrays.items()}
    given |= {"M": m, "K": k, "N": n, "TILES": tiles, "TURNED": turned}
    return given, (a.astype(np.int64) @ b + 7).astype(np.int32)


def check(target, types, sizes, tiles, turned):
    given, expected = operands(types, sizes, tiles, turned)
    run(KERNEL, (-(-sizes[0] // tiles[0]), -(-sizes[2] // tiles[2])), target=target, **given)
    np.testing.assert_array_equal(given["c"], expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("types", ["bb", "BB", "bB", "Bb", "hh", "hB", "bh", "HH"])
def test_each_pair_of_types_is_exact(target, types):
    check(target, types, (19, 150, 70), (16, 64, 32), turned=types[1] == "B")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("sizes", "tiles"),
    [
        ((14, 96, 96), (7, 48, 48)),  # whole rows that end at the guard page, in odd blocks
        ((5, 23, 9), (3, 7, 5)),  # a last word that is part empty, and rows of part of a vector
        ((5, 24, 6), (5, 12, 6)),  # an odd row, and a depth of one and a half 64-bit words
        ((50, 70, 43), (48, 64, 40)),  # whole tile registers, in odd blocks
        ((2, 8, 4), (2, 4, 2)),  # the smallest
        ((1, 40, 300), (1, 8, 64)),  # one row
    ],
)
def test_tiles_of_any_size(target, turned, sizes, tiles):
    check(target, "bb", sizes, tiles, turned)


@pytest.mark.parametrize("rows", [1, 3])
def test_programs_that_are_merged_read_no_further_than_their_columns(rows):
    kernel = """kernel k(a: *i8, b: *i8, c: *i32, n: i64, const M) {
        rows, cols, k = arange(M)[:, None], program_id(0) * 64 + arange(64)[None, :], arange(8)
        y = load(b + k[:, None] * n + cols, mask=cols < n)
        store(c + rows * n + cols, dot(load(a + rows * 8 + k[None, :]), y), mask=cols < n)
    }"""
    for n in (448, 4100):
        a, b = extremes((rows, 8), np.int8), guarded(extremes((8, n), np.int8))
        c, given = guarded(np.zeros((rows, n), np.int32)), {"n": np.int64(n), "M": rows}
        function = run(kernel, (-(-n // 64),), target="cpu", a=a, b=b, c=c, **given)
        np.testing.assert_array_equal(c, a.astype(np.int32) @ b)
    assert "cpu.merged" in Compilation("cpu", {"tile": function}).text("cpu")


@pytest.mark.parametrize("target", TARGETS)
def test_a_batch_times_its_own_transpose(target):
    x, y = extremes((3, 5, 12), np.int8), np.zeros((3, 5, 5), np.int32)
    kernel = """kernel k(x: i8[3, 5, 12], out y: i32[3, 5, 5]) {
        v = x[arange(3), arange(5), arange(12)]
        y[arange(3), arange(5), arange(5)] = dot(v, permute(v, [0, 2, 1]))
    }"""
    run(kernel, target=target, x=x, y=y)
    np.testing.assert_array_equal(y, x.astype(np.int32) @ x.mT)


def compiled(target, types):
    given, _ = operands(types, (16, 64, 32), (16, 64, 32), turned=False)
    return Compilation(target, {"tile": lowered(KERNEL, **given)[0]})


@pytest.mark.parametrize("model", ["x86-64", "x86-64-v3", "x86-64-v4"])
def test_x86_multiplies_pairs_of_elements(model):
    assert "pmaddwd" in compiled(f"cpu:{model}", "bb").text("asm")


@pytest.mark.parametrize(
    ("features", "types", "instruction"),
    [
        ("dotprod", "bb", "sdot"),
        ("dotprod", "bB", "udot"),
        ("dotprod i8mm", "Bb", "smmla"),
        ("dotprod i8mm", "BB", "ummla"),
    ],
)
def test_arm_takes_the_widest_instruction_that_it_has(features, types, instruction):
    machine, names = machine_for("aarch64"), features.split()
    processor = replace(machine.processor, features=",".join(f"+{name}" for name in names))
    machine = replace(machine, processor=processor, instructions=("aarch64", *names))
    prepared = prepare(compiled("cpu:aarch64", types).artifact("optimized"), machine)
    assert instruction in jit.assembly(generate(prepared, machine), processor)


@pytest.mark.parametrize(
    ("machine", "types", "tiles", "instruction"),
    [
        (WITH_VNNI, "bb", (16, 64, 32), "{vex}\tvpdpbusd"),
        (WITH_AMX, "bB", (32, 64, 32), "tdpbsud"),
        (WITH_AMX, "bb", (16, 64, 32), "vpdpbusd"),
        (WITH_AMX, "bb", (32, 32, 32), "vpdpbusd"),
    ],
)
def test_x86_takes_the_widest_instruction_that_fits(machine, types, tiles, instruction):
    """tests/emulated_x86.py runs them."""
    function, _ = lowered(KERNEL, **operands(types, tiles, tiles, turned=False)[0])
    text = generate(prepare(optimize(function), machine), machine)
    assert instruction in jit.assembly(text, machine.processor)
    assert (f"{AMX}\\22" in text) == instruction.startswith("tdp")


def test_bytes_are_flipped_only_where_no_order_of_the_operands_fits():
    machine = machine_for("x86-64-v4")
    machine = replace(machine, instructions=(*machine.instructions, "avx512vnni"))
    pairs = (U8, I8), (I8, U8), (I8, I8), (U8, U8), (I16, I8)
    found = [choose(machine, Type(a, (8, 8)), b) for a, b in pairs]
    assert [(c.instruction.group, c.is_swapped, c.is_flipped) for c in found] == [
        (4, False, False),
        (4, True, False),
        (4, False, True),
        (4, True, True),
        (2, False, False),
    ]


BFLOAT_KERNEL = KERNEL.replace("c: *i32", "c: *f32").replace("7, i32", "1e-42, f32")
BFLOAT_KERNEL = BFLOAT_KERNEL.replace("i32(", "(")


def bfloat_operands(scales, turned, sizes=(19, 70, 50), tiles=(16, 32, 32)):
    given, _ = operands("bb", sizes, tiles, turned)
    for name, scale in zip("ab", scales, strict=True):
        given[name] = guarded((given[name] // 16 * 2.0**scale).astype(ml_dtypes.bfloat16))
    return given | {"c": guarded(given["c"].astype(np.float32))}


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("scales", [(0, 0), (-133, 100), (100, -133), (-70, -70), (-200, 0)])
def test_bfloats_keep_subnormal_operands_products_and_sums(turned, scales):
    given = bfloat_operands(scales, turned)
    run(BFLOAT_KERNEL, (2, 2), target="cpu", **given)
    a, b = (given[name].astype(np.float64) for name in "ab")
    expected = a @ (b.T if turned else b) + np.float32(1e-42)
    # Small multiples of one power of two sum exactly. Only the start may be rounded away.
    tolerance = 2e-42 if sum(scales) > -100 else 0
    np.testing.assert_allclose(given["c"], expected.astype(np.float32), rtol=0, atol=tolerance)


@pytest.mark.parametrize("is_quick", [False, True])
def test_bfloats_are_paired_where_that_is_quicker(is_quick):
    machine = machine_for("x86-64-v4")
    machine = replace(
        machine,
        processor=replace(machine.processor, features="+avx512bf16"),
        instructions=(*machine.instructions, "avx512bf16"),
        tuning=replace(machine.tuning, pairs_bfloats=is_quick),
    )
    function, *_ = lowered(BFLOAT_KERNEL, **bfloat_operands((0, 0), turned=False))
    prepared = prepare(Compilation("cpu", {"tile": function}).artifact("optimized"), machine)
    text = jit.assembly(generate(prepared, machine), machine.processor)
    assert ("vdpbf16ps" in text) == is_quick


def test_a_saved_stage_is_refused_by_a_machine_without_its_instruction():
    with pytest.raises(CallError, match="no instruction for a product of i16 and i16"):
        generate(compiled("cpu:x86-64-v3", "hh").artifact("cpu"), machine_for("aarch64"))
