"""`inline_asm_elementwise`. Real Triton, in the simulator, confirms how lanes fill registers."""

import importlib.util

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
import tilery.language as tl
from support.gpu import aligned, whole_numbers
from support.specs import refused
from tilery_compiler.diagnostics import Source
from tilery_compiler.ir.parser import parse_function

UNPACK = """{
.reg .b8 tmp<4>;
mov.b32 {tmp0, tmp1, tmp2, tmp3}, $8;
cvt.u32.u8 $0, tmp0; cvt.u32.u8 $1, tmp1; cvt.u32.u8 $2, tmp2; cvt.u32.u8 $3, tmp3;
}
cvt.rn.f32.s32 $4, $0; cvt.rn.f32.s32 $5, $1; cvt.rn.f32.s32 $6, $2; cvt.rn.f32.s32 $7, $3;
max.f32 $4, $4, $9; max.f32 $5, $5, $10; max.f32 $6, $6, $11; max.f32 $7, $7, $12;
"""
#: The text, the constraints and `pack`; the types of x and y; and the two results.
CASES = {
    "two results": (
        ('and.b32 $0, $2, $3; shr.u32 $1, $2, 2; // "quoted" \\ 100%', "=r,=r,r,r", 1),
        (np.int32, np.int32, lambda x, y: (x & y, x >> 2)),
    ),
    "bytes and floats": (
        (UNPACK, "=r," * 8 + "r,r,r,r,r", 4),
        (np.uint8, np.float32, lambda x, y: (x.astype(np.int32), np.maximum(x, y))),
    ),
    "pairs of halves": (
        (
            "fma.rn.f16x2 $0, $2, $3, $2; cvt.rn.f16x2.f32 $1, 0f3F800000, 0f3F800000;",
            "=r,=r,r,r",
            2,
        ),
        (np.float16, np.float16, lambda x, y: (x * y + x, np.ones_like(x))),
    ),
    "narrow and wide": (
        ("add.s16 $0, $2, $2; cvt.rzi.s64.f64 $1, $3;", "=h,=l,h,d", 1),
        (np.int16, np.float64, lambda x, y: (2 * x, y.astype(np.int64))),
    ),
    "tied, in several registers": (
        (
            "xor.b32 $0, $0, $6; xor.b32 $1, $1, $7; prmt.b32 $2, $6, 0, 0x3210; "
            "lop3.b32 $3, $7, 0, 0, 0xf0;",
            "=r,=r,=&r,=&r,0,1,r,r",
            8,
        ),
        (np.int8, np.int8, lambda x, y: (x ^ y, y)),
    ),
}
SOURCE = """
import {library} as triton
import {library}.language as tl

@triton.jit
def kernel(x, y, first, second, N: tl.constexpr):
    i = tl.arange(0, N)
    given = [tl.load(x + i), tl.load(y + i)]
    a, b = tl.inline_asm_elementwise(
        {0!r}, {1!r}, given, (first.dtype.element_ty, second.dtype.element_ty), {is_pure}, {2}
    )
    tl.store(first + i, a)
    tl.store(second + i, b)
"""


def kernel_of(folder, parts, library="tilery", is_pure=True):
    (path := folder / f"{library}_kernel.py").write_text(
        SOURCE.format(*parts, library=library, is_pure=is_pure)
    )
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.kernel


def check(launch, rng, name, n):
    *dtypes, reference = CASES[name][1]
    x, y = (aligned(rng.integers(0, 40, n).astype(dtype)) for dtype in dtypes)
    expected = reference(x, y)
    results = [aligned(np.zeros_like(each)) for each in expected]
    made = launch(x, y, *results, N=n)
    for result, right in zip(results, expected, strict=True):
        assert_array_equal(result, right)
    return made


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("n", "is_pure"), [(1024, True), (300, True), (64, False)])
def test_results(gpu, tmp_path, rng, name, n, is_pure):
    made = check(kernel_of(tmp_path, CASES[name][0], is_pure=is_pure)[(1,)], rng, name, n)
    assert parse_function(Source("k.ir", made.asm["tile"])).name == "kernel"
    if n == 1024:
        # One run serves both results.
        assert made.asm["ptx"].count("// inline_asm_elementwise") == 8 // CASES[name][0][2]
        assert made.asm["cubin"]


@pytest.mark.parametrize("name", CASES)
def test_triton_gives_the_same(tmp_path, rng, name):
    pytest.importorskip("triton.backends.nvidia")
    from support import triton_oracle

    kernel = kernel_of(tmp_path, CASES[name][0], "triton")
    check(lambda *arrays, N: triton_oracle.run(kernel, 80, (1,), *arrays, N=N), rng, name, 1024)


@tilery.jit
def through_memory(x, y, times):
    i = tl.arange(0, 128)
    before = tl.load(y + i)
    for _ in range(times):
        # Said to be pure, but it must not run before a loop that has no trips.
        step = tl.inline_asm_elementwise(
            "ld.global.b32 $0, [$1];", "=r,l", [x + i], tl.int32, True, 1
        )
        text: tl.constexpr = "red.global.add.s32 [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(text, "=r,l,r", [y + i, step], tl.int32, False, 1)
    lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
    tl.store(y + 128 + i, tl.load(y + i) - before + 1000 * lane)


def test_effects_keep_their_place(gpu):
    x, y = np.arange(128, dtype=np.int32), np.ones(256, np.int32)
    through_memory[(1,)](x[:0], y, 0)
    made = through_memory[(1,)](x, y, 3)
    assert_array_equal(y, np.concatenate([1 + 3 * x, 3 * x + 1000 * (x % 32)]))
    assert ".nc" not in made.asm["ptx"]


@tilery.jit
def poke(x):
    tl.inline_asm_elementwise(
        "st.global.b32 [$1], 7; mov.b32 $0, 0;", "=r,l", [x], tl.int32, False, 1
    )


@tilery.jit
def peek(x, y):
    text: tl.constexpr = "ld.global.b32 $0, [$1]; // st.global [$1]"
    tl.store(y, tl.inline_asm_elementwise(text, "=r,l", [x], tl.int32, False, 1))


def test_an_array_counts_as_written_if_assembly_may_store(gpu):
    x, y = np.zeros((2, 1), np.int32)
    poke[(1,)](x)
    x.flags.writeable = False
    peek[(1,)](x, y)
    assert y[0] == 7
    with refused("argument-read-only"):
        poke[(1,)](x)


@tilery.jit
def widened_product(a, b, c, K):
    i, k = tl.arange(0, 64)[:, None], tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 32):
        halves = tl.load(a + i * K + start + k[None, :])
        doubled = tl.inline_asm_elementwise(
            "add.f16x2 $0, $1, $1;", "=r,r", [halves], tl.float16, True, 2
        )
        total += tl.dot(doubled, tl.load(b + (start + k[:, None]) * 64 + i.T))
    tl.store(c + i * 64 + i.T, total)


def test_a_loop_of_products_stays_pipelined(gpu, rng):
    a, b = whole_numbers(rng, np.float16, 64, 96), whole_numbers(rng, np.float16, 96, 64)
    made = widened_product[(1,)](a, b, c := aligned(np.zeros((64, 64), np.float32)), 96)
    assert_array_equal(c, 2 * a @ b)
    assert "ld.global" not in made.asm["ptx"]


def launch(folder, text, constraints, pack=1, n=32, is_pure=True):
    arrays = np.zeros((4, n), np.int32)
    kernel_of(folder, (text, constraints, pack), is_pure=is_pure)[(1,)](*arrays, N=n)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (("", "=r,r,r,r"), "2 constraints with `=` and then 2 without"),
        (("", "=r,=r,r,r", 2), "4 constraints"),
        (("", "=r,=r,r,r", 0), "positive `pack`"),
        (("", "=r,=r,r,x"), "the constraint 'x'"),
        (("", "=r,=r,0,0"), "the constraint '0'"),
        (("", "=r,=r,r,h"), "cannot hold 32 bits"),
        (("mov.b32 $0, $4;", "=r,=r,r,r"), "uses `$4`"),
        (("bra $L;", "=r,=r,r,r"), "after each `$`"),
        (("// é", "=r,=r,r,r"), "ASCII"),
        (("", "=r,=r,r,r", 1, 12, False), "powers of two"),
    ],
)
def test_mistakes_name_the_line_and_never_reach_llvm(tmp_path, parts, words):
    with tilery.target("sim:sm_80"), refused("bad-argument", words, "kernel.py:9:"):
        launch(tmp_path, *parts)


@pytest.mark.parametrize("text", ["frob.b32 $0, $2;", "add.s32 $0, $2;"])
def test_what_the_simulator_does_not_know_is_refused_at_its_line(tmp_path, text):
    with tilery.target("sim:sm_80"), refused("ptx-instruction", "kernel.py:9:"):
        launch(tmp_path, text, "=r,=r,r,r")


@pytest.mark.parametrize("is_pure", [False, True])
def test_other_targets_refuse_it(tmp_path, target, is_pure):
    with refused("unsupported", "NVIDIA", "kernel.py:9:"):
        launch(tmp_path, "mov.b32 $0, $2; mov.b32 $1, $3;", "=r,=r,r,r", is_pure=is_pure)
