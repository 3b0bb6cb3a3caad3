"""What the PTX looks like, what it approximates, and that none of its waiting is needless."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilery
import tilery.language as tl
from support.gpu import aligned, free_of_bank_conflicts, whole_numbers
from support.ir_text import arguments, kernel
from support.numbers import edge_values, random_bits
from support.op_cases import Case
from support.specs import refused
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.driver import Compilation
from tilery_compiler.ir import ops
from tilery_compiler.ir.types import BOOL, F16, F32, F64
from tilery_compiler.targets.nvidia.simulator.profile import profiling


def launch_of(op, *arrays, target=None, **settings):
    """The compilation, the grid and the arguments of a library call."""
    _, _, frame, plan = op.dispatcher.prepare(arrays, settings, target)
    variant, given = plan.launches[0].prepare(frame)
    return variant.compilation, plan.launches[0].grid, given


@tilery.jit
def transpose(x, out, M, N, BLOCK: tl.constexpr):
    m, n = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    tl.store(out + n * M + m, tl.load(x + m * N + n, (m < M) & (n < N)), (m < M) & (n < N))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_a_transpose_is_wide_coalesced_and_free_of_conflicts(rng, dtype):
    x, out = whole_numbers(rng, dtype, 48, 64), aligned(np.zeros((64, 48), dtype))
    with tilery.target("sim:sm_80"), profiling() as profile:
        transpose[1,](x, out, 48, 64, 64)
    assert_array_equal(out, x.T)
    assert {access.size for access in profile.costs if access.space == "global"} == {16}
    assert profile.total("shared").taken == profile.total("shared").needed > 0
    assert profile.total("global").taken <= 1.2 * profile.total("global").needed


@pytest.mark.parametrize(("columns", "access"), [(1024, "v4.b32"), (1001, "b32")])
def test_rows_are_read_in_vectors_where_that_is_proved(gpu, rng, columns, access):
    x = aligned(rng.normal(size=(2, columns)).astype(np.float32))
    with free_of_bank_conflicts():
        out = tilery.ops.softmax(x)
    assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    ptx = launch_of(tilery.ops.softmax, x, y=out)[0].text("ptx")
    assert set(re.findall(r"ld\.global\.nc\.(\S+)", ptx)) == {access}


@pytest.mark.parametrize("dtype", [BOOL, F16, F64], ids=str)
def test_halves_and_quarters_of_a_tile(gpu, rng, dtype):
    case = Case()
    tile = case.input(random_bits(rng, dtype, 3 * 16 * 4).reshape(3, 16, 4), dtype)
    for axis, start, step, size in [
        (1, 8, 1, 8),
        (1, 3, 4, 4),
        (2, 1, 2, 2),
        (2, 2, 1, 1),
        (1, 4, 1, 8),
    ]:
        case.output(case.b.emit(ops.SLICE, tile, axis=axis, start=start, step=step, size=size))
    case.check(gpu)


@tilery.jit
def rotate_pairs(x, out, n):
    i = (tl.program_id(0) // 3 * 2048 + tl.arange(0, 2048)) % n
    even, odd = tl.split(tl.load(x + i).reshape(1024, 2))
    tl.store(out + tl.arange(0, 2048), tl.interleave(-odd, even))


def test_wrapped_indices_pairs_and_mixed_widths_stay_in_wide_registers(gpu, rng):
    x, out = whole_numbers(rng, np.float32, 48), aligned(np.zeros(2048, np.float16))
    compiled = rotate_pairs[1,](x, out, 48)
    assert_array_equal(out.reshape(-1, 2), np.resize(x, (1024, 2))[:, ::-1] * [-1, 1])
    assert compiled.metadata.shared == 0
    assert set(re.findall(r"global(?:\.nc)?\.(\S+)", compiled.asm["ptx"])) == {"v4.b32"}


@pytest.mark.parametrize("divisor", [1, -1])
def test_a_tile_kernel_reads_at_a_negative_remainder_what_the_cpu_does(gpu, tmp_path, divisor):
    (tmp_path / "k.tile").write_text("""kernel k(x: *f32, y: *f32, n: i32, d: i32) {
        i = (num_programs(0) // d * 1024 + arange(1024)) % n
        store(y + arange(1024), load(x + n + i))
    }""")
    x, y = aligned(np.arange(128, dtype=np.float32)), aligned(np.zeros(1024, np.float32))
    tilery.load(tmp_path / "k.tile").k[1,](x, y, 64, divisor)
    assert_array_equal(y, 64 + np.fmod(divisor * 1024 + np.arange(1024), 64))


@tilery.jit
def inner_products(x, y, out, AXIS: tl.constexpr):
    i = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + tl.arange(0, 64), tl.sum(tl.load(x + i) * tl.load(y + i), AXIS))


@pytest.mark.parametrize(("axis", "fuses", "count"), [(0, True, 28), (1, True, 24), (1, False, 0)])
def test_a_sum_of_products_is_fused(gpu, rng, axis, fuses, count):
    x, y, out = *(whole_numbers(rng, np.float32, 64, 64) for _ in "xy"), np.zeros(64, np.float32)
    compiled = inner_products[1,](x, y, out, axis, enable_fp_fusion=fuses)
    assert_array_equal(out, (x * y).sum(axis))
    assert compiled.asm["ptx"].count("fma.rn.f32") == count


def test_approximations_keep_their_bounds(gpu, rng):
    def within(actual, expected):
        assert_allclose(actual, expected, rtol=2**-17, atol=2**-126)

    def closely(actual, expected):
        assert_allclose(actual, expected, rtol=2**-21, atol=2**-126)

    case = Case()
    values = np.concatenate([edge_values(F32), rng.uniform(-88, 88, 200).astype(np.float32)])
    x, y = case.input(values, F32), case.input(rng.permutation(values), F32)
    case.output(case.b.emit(ops.EXP, x), within)
    for kind, *args in [(ops.EXP2, x), (ops.SQRT, x), (ops.RSQRT, x), (ops.DIV, x, y)]:
        case.output(case.b.emit(kind, *args), closely)
    case.check(gpu)


@pytest.mark.parametrize(
    ("target", "dtype", "kinds"),
    [
        ("sim:sm_80", np.float16, ["cp.async.wait_group", "bar.sync"]),
        ("sim:sm_90", np.float16, ["wgmma.wait_group", "wgmma.fence", "bar.sync"]),
    ],
)
def test_the_main_loop_needs_all_of_its_waiting(rng, target, dtype, kinds):
    a, b = whole_numbers(rng, dtype, 128, 80), whole_numbers(rng, dtype, 80, 16)
    c, settings = aligned(np.zeros((128, 16), dtype)), {"BM": 128, "BN": 16, "BK": 16}
    settings["num_stages"] = 3  # fewer than the trips, so that slots are used again
    compilation, grid, given = launch_of(tilery.ops.matmul, a, b, c=c, target=target, **settings)
    ptx = compilation.text("ptx")
    for kind in kinds:
        places = [found.span() for found in re.finditer(rf"\t{kind}[^;]*;", ptx)]
        start, stop = min(places, key=lambda place: abs(place[0] - ptx.index(kinds[0])))
        with pytest.raises(KernelError, match=r"missing-wait|missing-fence|shared-race"):
            Compilation(target, {"ptx": ptx[:start] + ptx[stop:]}).executable.launch(grid, given)


@pytest.mark.parametrize("target", ["sim:sm_80", "sim:sm_90"])
def test_a_saved_stage_gives_the_same_code(tmp_path, target):
    x = aligned(np.zeros((1, 64, 16), np.float16))
    compilation = launch_of(tilery.ops.attention, x, x, x, o=x.copy(), target=target)[0]
    (tmp_path / "kernel.cuda.ir").write_text(compilation.text("cuda"))
    resumed = tilery.compile(tmp_path / "kernel.cuda.ir", target)
    texts = (resumed.asm["ptx"], compilation.text("ptx"))
    first, second = (re.findall(r"^\t[@a-z].*", text, re.MULTILINE) for text in texts)
    assert first == second
    assert any("mma" in line for line in first)


def test_any_name_is_safe_in_llvm_and_ptx(gpu):
    function = kernel(
        "%out: *i32", "%n: i32 = num_programs axis=0\n%t: bool = eq %n, %n\nstore %out, %t, %n"
    )
    function.name, out = 'größe."x"\n', np.zeros(1, np.int32)
    compilation = Compilation(gpu, {"tile": function})
    compilation.executable.launch((3, 1, 1), arguments(out))
    assert out == 3
    assert compilation.artifact("cubin")


@tilery.jit
def receive(flag, data, out):
    while tl.load(flag, volatile=True) == 0:
        pass
    tl.store(out, tl.load(data))


def test_a_kernel_that_waits_for_others_bypasses_the_read_only_cache(gpu):
    out = np.zeros(1, np.int32)
    compiled = receive[1,](np.int32([1]), np.int32([7]), out, maxnreg=2**40)
    assert out == 7
    assert ".nc" not in compiled.asm["ptx"]
    assert ".maxnreg 255" in compiled.asm["ptx"]


@tilery.jit
def pick(x, places, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + (n - 1) - i, tl.load(x + 100 + tl.load(places + i, i < n), i < n), i < n)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_llvm_sees_few_addresses_of_a_huge_tile(gpu, rng, dtype):
    x, places = np.arange(400, dtype=np.float32), rng.integers(-100, 100, 8001).astype(dtype)
    out = np.zeros(8001, np.float32)
    compiled = pick[1,](x, places, out, 8001, 8192, num_warps=1)
    assert_array_equal(out[::-1], x[100 + places.astype(int)])
    assert compiled.asm["llvm"].count("getelementptr") < 10


def test_a_tile_beyond_all_registers_is_refused(gpu):
    with refused("out-of-resources", "lanes in each thread"):
        transpose[1,](np.zeros(1, np.int8), np.zeros(1, np.int8), 1, 1, 1024)


@tilery.jit
def newest_nonzero(before, after):
    return tl.where(after == 0, before, after)


@tilery.jit
def scan_rows(x, sums, filled, ROWS: tl.constexpr, LENGTH: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * LENGTH + tl.arange(0, LENGTH)[None, :]
    tl.store(sums + at, tl.cumsum(tl.load(x + at), 1))
    tl.store(filled + at, tl.associative_scan(tl.load(x + at), 1, newest_nonzero))


@pytest.mark.parametrize(("rows", "length", "warps"), [(1, 2048, 4), (1, 512, 1), (32, 128, 2)])
def test_a_long_scan_keeps_the_layout_of_its_accesses(gpu, rng, rows, length, warps):
    x = aligned(np.int32(rng.integers(1, 9, (rows, length)) * (rng.random((rows, length)) < 0.01)))
    sums, filled = aligned(x), aligned(x)
    compiled = scan_rows[1,](x, sums, filled, rows, length, num_warps=warps)
    assert_array_equal(sums, x.cumsum(1))
    newest = np.maximum.accumulate((x != 0) * np.arange(length), 1)
    assert_array_equal(filled, np.take_along_axis(x, newest, 1))
    assert compiled.metadata.shared <= 128


def test_unaligned_neighbours_do_not_pass_through_shared_memory(gpu, rng):
    @tilery.jit
    def smooth(x, out):
        i = tl.arange(0, 1024)
        tl.store(out + i, tl.load(x + i) + tl.load(x + i + 1) + tl.load(x + i + 2))

    x, out = whole_numbers(rng, np.float32, 1026), aligned(np.zeros(1024, np.float32))
    assert smooth[1,](x, out).metadata.shared == 0
    assert_array_equal(out, x[:-2] + x[1:-1] + x[2:])
