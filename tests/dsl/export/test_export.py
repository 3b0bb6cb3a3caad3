import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.exported import STRICT, described, link, needs_cc
from support.specs import write_spec
from tilery.plan.tuned import model_of
from tilery.specfile.model import Winner
from tilery.specfile.tuned import tuning_path, tuning_text

AFFINE = """
kernel k(x: T[M, N], b: T[N|1] = none, a: i8, out y: T[M, N], const B) {
    assert a != 13
    cols = program_id(1) * B + arange(B)
    v = x[program_id(0), cols] * a
    if b is not none { v += b[cols] }
    y[program_id(0), cols] = v
}
"""
REST = """
doc: "Ends no comment */ #error ??/"
types: {T: [f32, f16]}
require: M != 7
launch: {grid: [M, cdiv(N, B)], constants: {B: where(N > 8, 64, 4)}}
"""
PROGRAM = """
#include <pthread.h>
#include <stdio.h>
#include "k.h"

enum { M = 2000, N = 1001 };
static float x[M * N + 1], y[M * N];

static int started;

/* Takes the place of the C library's, and refuses: the caller then has to do all the work. */
#ifdef COUNT_THREADS
int pthread_create(pthread_t *t, const pthread_attr_t *a, void *(*f)(void *), void *x) {
    return started++, 11;
}
#endif

int main(void) {
    for (int i = 0; i < M * N; i++) x[i + 1] = (float)(i % 1000);
    struct tilery_k_x transposed = {x, 1, {M, N}, {1, M}};
    struct tilery_k_y result = {y, 0, {M, N}, {N, 1}};
    int status = tilery_k(&transposed, -3, &result, 4), wrong = 0;
    for (int i = 0; i < M * N; i++) wrong += y[i] != -3 * x[1 + i / N + i % N * M];
    result.shape[1] = 5;
    int refused = tilery_k(&transposed, 1, &result, 0) == TILERY_ERROR_SHAPE;
    printf("%d %d %d %d", status, wrong, refused, started);
}
"""
CROSS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


@pytest.mark.parametrize(
    ("target", "compiler", "runner"),
    [
        pytest.param("cpu", f"cc -std=c99 {STRICT}", [], marks=needs_cc),
        pytest.param("cpu", "cc -DCOUNT_THREADS", [], marks=needs_cc),
        pytest.param("cpu", f"c++ {STRICT}", [], marks=needs("c++")),
        pytest.param("cpu:aarch64", f"{CROSS[0]} -static", [CROSS[1]], marks=needs(*CROSS)),
    ],
)
def test_a_c_program_links_and_runs_it(command, tmp_path, target, compiler, runner):
    write_spec(tmp_path, AFFINE, REST)
    command(f"export k.yaml b=none --target {target}")
    Path("main.c").write_text(PROGRAM)
    subprocess.run([*compiler.split(), "main.c", "k.o", "-pthread", "-lm"], check=True)
    started = 2 if "COUNT" in compiler else 0
    assert subprocess.check_output([*runner, "./a.out"], text=True) == f"0 0 1 {started}"


def test_any_strides_are_taken_and_each_wrong_call_has_its_status(command, tmp_path, rng):
    write_spec(tmp_path, AFFINE, REST)
    command("export k.yaml -o out")
    k = link("out/k")
    for n in (0, 1, 5, 70):
        x = rng.standard_normal((6, 2 * n), np.float32)
        for view, b in [(x[:3, :n], x[0, :n]), (x[::-2, ::2], np.float32([4]))]:
            y = np.zeros((n, 3), np.float32).T
            assert k(x=view, b=b, a=2, y=y) == "OK"
            assert_array_equal(y, 2 * view + b)

    x, y = np.ones((2, 3), np.float32), np.zeros((2, 3), np.float32)
    address, *rest = described(x)
    calls = [
        ("NULL", {"x": None}),
        ("NULL", {"x": [0, *rest]}),
        ("ALIGNMENT", {"x": [address + 1, *rest]}),
        ("SHAPE", {"x": [address, 0, -2, 3, 3, 1]}),
        ("SHAPE", {"b": x[0, :2]}),
        ("STRIDES", {"y": np.broadcast_to(y[0], y.shape)}),
        ("STRIDES", {"x": [address, 0, 2, 3, 2**62, 1]}),
        ("ALIAS", {"b": y[1]}),
        ("REQUIRE", {"x": np.ones((7, 3), np.float32), "y": np.zeros((7, 3), np.float32)}),
        ("ASSERTION", {"a": 13}),
    ]
    for status, change in calls:
        assert k(**{"x": x, "b": x[0], "a": 1, "y": y, **change}) == status
        assert not y.any()


def test_programs_that_wait_for_each_other_finish_or_report_it(command, tmp_path, monkeypatch):
    monkeypatch.setattr("tilery_compiler.targets.cpu.export.function.DEADLOCK_SECONDS", 0)
    kernel = """kernel k(inout count: i32[1], out y: i32[N]) {
        atomic_add(count[0], 1)
        while atomic_add(count[0], 0) < N {
        }
        y[program_id(0)] = N
    }"""
    write_spec(tmp_path, kernel, "launch: {grid: N}")
    command("export k.yaml")
    k = link("k")
    for threads in (1, 3):
        y = np.zeros(20, np.int32)
        assert k(count=np.int32([-1]), y=y, threads=threads) == "DEADLOCK"
        assert k(count=np.int32([0]), y=y, threads=threads) == "OK"
        assert (y == 20).all()


@needs_cc
def test_no_name_of_an_array_breaks_the_header(command, tmp_path):
    kernel = "kernel k(h: f32[N], int: f32[N], out NULL: f32[]) { NULL[] = h[0] + int[0] }"
    write_spec(tmp_path, kernel, "launch: {grid: 1}")
    command("export k.yaml")
    subprocess.run(["cc", *STRICT.split(), "-fsyntax-only", "-xc", "k.h"], check=True)


def test_a_constant_that_nothing_gives_is_asked_for_on_the_command_line(command, tmp_path):
    write_spec(tmp_path, "kernel k(out y: i32[], const B) { y[] = B }", "launch: {grid: 1}")
    output = command("export k.yaml", status=1)
    assert "needs the argument `B`" in output and "NAME=VALUE" in output


def test_a_value_that_cannot_be_fixed_is_named(command, tmp_path):
    write_spec(tmp_path, AFFINE, REST)
    assert "the size `M` must be" in command("export k.yaml M=-1", status=1)
    assert "`x` is not optional" in command("export k.yaml x=none", status=2)


def test_arrays_may_overlap_where_that_was_asked_for(command, tmp_path):
    write_spec(tmp_path, AFFINE, REST)
    command("export k.yaml T=f16 b=none a=3 --alias x=y --name triple")
    assert "It may overlap y." in Path("triple.h").read_text()
    x = np.ones((2, 3), np.float16)
    assert link("triple")(x=x, y=x) == "OK"
    assert (x == 3).all()
    for source, target in [np.s_[:-1, 1:], np.s_[::-1, :], np.s_[1:, :-1]]:
        x = np.arange(600, dtype=np.float16).reshape(6, 100)
        expected = 3 * x[source]
        assert link("triple")(x=x[source], y=x[target]) == "OK"
        assert_array_equal(x[target], expected)


def test_arrays_that_only_interleave_do_not_overlap(command, tmp_path, rng):
    write_spec(tmp_path, AFFINE, REST)
    command("export k.yaml b=none a=3")
    k, m = link("k"), rng.standard_normal((5, 12), np.float32)
    for x, y in [(m[:, :6], m[:, 6:]), (m[:, ::2], m[::-1, 1::2]), (m[::2][:2], m[1::2])]:
        assert k(x=x, y=y) == "OK"
        assert_array_equal(y, 3 * x)
    for x, y in [(m[:, :6], m[:, 5:11]), (m[:, 6:], m[:, 1:7]), (m[:, :5], m[:, :5].T), (m, m)]:
        assert k(x=x, y=y) == "ALIAS"


def test_outputs_cannot_be_allowed_to_overlap(command, tmp_path):
    kernel = "kernel k(inout a: f32[], out b: f32[]) { b[] = a[] }"
    write_spec(tmp_path, kernel, "launch: {grid: 1}")
    assert "two outputs" in command("export k.yaml --alias a=b", status=2)


def test_text_is_no_flag_on_the_command_line(command):
    for verb in ("export", "run"):
        assert "must be true or false" in command(f"{verb} gelu N=4 APPROXIMATE=no", status=1)


def test_steps_scratch_fills_and_sizes_that_were_not_compiled(command, tmp_path):
    kernels = """
        kernel part(x: f32[N], out parts: f32[P = cdiv(N, 32)]) {
            parts[program_id(0)] = sum(x[program_id(0) * 32 + arange(32)])
        }
        kernel finish(parts: f32[P], inout total: f32[], const B) {
            static_assert(B < 100)
            total[] += sum(parts[arange(B)])
        }
    """
    rest = """
        params: {x: "f32[N]", total: "out f32[] = 100"}
        steps:
          - {kernel: part, launch: {grid: P}}
          - {kernel: finish, launch: {grid: 1, constants: {B: where(P > 64, 128, 64)}}}
    """
    write_spec(tmp_path, kernels, rest)
    command("export k.yaml")
    k, x, total = link("k"), np.ones(3000, np.float32), np.zeros((), np.float32)
    assert (k(x=x, total=total), total) == ("NOT_COMPILED", 0)
    assert (k(x=x[:1000], total=total), total) == ("OK", 1100)


@pytest.mark.parametrize(("words", "most"), [("M=50 N=70", 64), ("--case 2", 2)])
def test_a_heuristic_s_choices_are_compiled_unless_too_many(command, rng, monkeypatch, words, most):
    monkeypatch.setattr("tilery.export.constants.MOST_VARIANTS", most)
    assert ("too many choices" in command(f"export matmul {words}")) == (most == 2)
    a, b = rng.standard_normal((50, 33), np.float32), rng.standard_normal((33, 70), np.float32)
    c = np.zeros((50, 70), np.float32)
    assert link("matmul")(a=a, b=b, c=c) == "OK"
    assert_allclose(c, a @ b, atol=1e-4)


def test_a_comparison_of_a_scalar_is_compiled_both_ways(command, tmp_path):
    kernel = "kernel k(n: i32, out y: i32[], const LOW) { if LOW { y[] = n } else { y[] = 7 } }"
    write_spec(tmp_path, kernel, "launch: {grid: 1, constants: {LOW: n < 0}}")
    command("export k.yaml")
    k, y = link("k"), np.zeros((), np.int32)
    assert (k(n=-3, y=y), y) == ("OK", -3)
    assert (k(n=3, y=y), y) == ("OK", 7)


def test_the_heuristic_of_the_one_step_that_is_launched_gives_way(command, monkeypatch):
    monkeypatch.setattr("tilery.export.constants.MOST_VARIANTS", 1)
    printed = command("export conv2d --case 2 C=3 H=5 W=5 R=2 S=2 stride=1 padding=0 dilation=1")
    assert "too many choices" in printed and "PIXELS" not in printed


def test_a_size_is_solved(command, tmp_path):
    write_spec(tmp_path, "kernel k(x: i8[M + 2], out y: i32[]) { y[] = M }", "launch: {grid: 1}")
    command("export k.yaml")
    k, y = link("k"), np.zeros((), np.int32)
    assert (k(x=np.zeros(7, np.int8), y=y), y) == ("OK", 5)
    assert k(x=np.zeros(1, np.int8), y=y) == "SHAPE"


def test_constants_may_depend_on_derived_sizes_and_in_rare_ways(command, tmp_path):
    kernel = """kernel k(x: i8[A, C, D, E], step: i32, out y: i32[P = E // step], const B) {
        y[0] = B
    }"""
    formula = "where(A == 2, 1 + (C == 2) * (1 + (D == 2) * (1 + (P == 2))), 0)"
    write_spec(tmp_path, kernel, f"launch: {{grid: 1, constants: {{B: {formula}}}}}")
    command("export k.yaml")
    x, y = np.zeros((2, 2, 2, 6), np.int8), np.zeros(2, np.int32)
    assert (link("k")(x=x, step=3, y=y), y[0]) == ("OK", 4)


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        ("where(N == 1001, 1, where(N + 3 == 10, 2, 3))", {1001: 1, 7: 2, 8: 3}),
        ("where(N % 16 == 5, 1, 2) + 10 * (300 < N < 310)", {5: 1, 309: 11, 301: 12, 0: 2}),
        ("min(next_power_of_2(N + 1), 8) * 10 + min(next_power_of_2(N), 8)", {3: 44, 4: 84}),
    ],
)
def test_every_branch_of_a_constant_is_compiled(command, tmp_path, formula, values):
    kernel = "kernel k(x: i8[N], out y: i32[], const B) { y[] = B }"
    write_spec(tmp_path, kernel, f"launch: {{grid: 1, constants: {{B: '{formula}'}}}}")
    command("export k.yaml")
    k, y = link("k"), np.zeros((), np.int32)
    for n, value in values.items():
        assert (k(x=np.zeros(n, np.int8), y=y), y) == ("OK", value)


def test_tuned_constants_are_used_for_their_key(command, tmp_path):
    kernel = "kernel k(x: f32[N], out y: i32[], const B) { y[] = B }"
    rest = "launch: {grid: 1, constants: {B: 1}, tune: {key: N, space: {B: [2, 3]}}}"
    path = write_spec(tmp_path, kernel, rest)
    winner = Winner(0, {}, {"N": 5}, {"B": "3"}, {"N": 5})
    tuning_path(path, model_of("cpu")).write_text(tuning_text([winner]))
    command("export k.yaml")
    k, y = link("k"), np.zeros((), np.int32)
    for n, used in [(5, 3), (6, 1)]:
        assert (k(x=np.zeros(n, np.float32), y=y), y) == ("OK", used)


@pytest.mark.parametrize("name", ["k.h", "k.o"])
def test_only_its_own_files_are_replaced(command, tmp_path, name):
    write_spec(tmp_path, "kernel k(out y: f32[]) { y[] = 1 }", "launch: {grid: 1}")
    command("export k.yaml")
    first = Path(name).read_bytes()
    command("export k.yaml")
    assert Path(name).read_bytes() == first
    Path(name).write_text("mine")
    assert "foreign-file" in command("export k.yaml", 1)
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("-t sim:sm_90", 2, "cuda:sm_90"),
        ("-t cuda:sm_90+check", 2, "cannot export"),
        ("-t cuda:sm_70", 2, "sm_80"),
        ("-t cpu:z80", 2, "cpu:aarch64"),
        ("--name a-b", 2, "C name"),
        ("--alias x=z", 2, "no pair"),
        ("T=i8", 1, "f32, f16"),
        ("M=7", 1, "requires `M != 7`, but M = 7"),
    ],
)
def test_mistakes(command, tmp_path, words, status, message):
    write_spec(tmp_path, AFFINE, REST)
    assert message in command(f"export k.yaml {words}", status)
    assert not list(Path().glob("*.[ho]"))
