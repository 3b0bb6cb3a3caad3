"""Specs of declared kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilery
from support.specs import COPY, refused, write_spec

KERNELS = """
kernel k(x: T[M, N], out y: T[M], const POWER = 1) {
    axis row < M, col < N
    y[row] = sum(x[row, col] ** POWER, col)
}

kernel halve(y: T[M], out halves: T[M]) {
    halves[program_id(0)] = y[program_id(0)] / 2
}

kernel centre(values: T[L], offset: f32, out centred: T[L]) {
    axis i < L
    centred[i] = values[i] - mean(values[i], i) + offset
}
"""
TYPES = "types: {T: [f32]}\n"
X = np.arange(35, dtype=np.float32).reshape(5, 7)


@pytest.mark.parametrize(
    ("launch", "power"),
    [
        ("", 1),
        ("launch:", 1),
        ("launch: {constants: {POWER: 2}, num_warps: 2, tune: {key: [N]}}", 2),
        ("launch: {tiles: {row: 2, col: next_power_of_2(N)}, cpu: {tiles: {row: 4}}}", 1),
        ("launch: {tune: {space: {row: [1, 2], POWER: [1]}}}", 1),
    ],
)
def test_launch_is_optional_as_is_each_key(tmp_path, target, launch, power):
    op = tilery.load(write_spec(tmp_path, KERNELS, TYPES + launch))
    assert_allclose(op(X), (X**power).sum(1), rtol=1e-6)
    with refused("argument-dtype", "f32"):
        op(X.astype(np.float64))


def test_steps_of_both_kinds(tmp_path, target):
    rest = """
    params: {x: "f32[...M, N]", z: "out f32[...M]"}
    steps:
      - kernel: k
      - {kernel: halve, launch: {grid: M}}
      - {kernel: centre, bind: {values: halves, centred: z, offset: N}, launch: {tiles: {i: 4}}}
    """
    halves = X.sum(1) / 2
    op = tilery.load(write_spec(tmp_path, KERNELS, rest))
    assert_allclose(op(X), halves - halves.mean() + 7, rtol=1e-6)


@pytest.mark.parametrize(
    ("launch", "code", "words"),
    [
        ("{tiles: {rwo: 4}}", "unknown-name", ["k.yaml:5:18", "did you mean `row`"]),
        ("{cuda: {tiles: {N: 4}}}", "unknown-name", ["no axis `N`", "row, col"]),
        ("{tiles: {row: MM}}", "unknown-name", ["k.yaml:5:23", "did you mean `M`"]),
        ("{tiles: {row: 0}}", "spec-value", ["k.yaml:5:23", "at least 1"]),
        ("{tiles: {row: 2**30}}", "bad-size", ["k.yaml:5:23", "such as 64"]),
        ("{tiles: {row: M / 2}}", "bad-size", ["k.yaml:5:23", "`cdiv`"]),
        ("{tune: {space: {row: [4, -1]}}}", "bad-size", ["k.yaml:5:34"]),
        ("{tune: {space: {rwo: [4]}}}", "unknown-name", ["did you mean `row`"]),
        ("{grid: M}", "spec-conflict", ["k.yaml:5:10", "tiles: {row: 64}"]),
        ("{cpu: {grid: M}}", "spec-conflict", ["declared kernel"]),
        ("{heuristic: {kind: pointwise}}", "spec-conflict", ["`heuristic` has no place"]),
    ],
)
def test_mistakes(tmp_path, target, launch, code, words):
    with refused(code, *words):
        tilery.load(write_spec(tmp_path, KERNELS, f"{TYPES}launch: {launch}"))(X)


@pytest.mark.parametrize(
    ("launch", "code", "words"),
    [
        ("{grid: 1, tiles: {m: 4}}", "spec-conflict", "no `axis` statement"),
        ("{grid: 1, tune: {key: [N]}}", "spec-missing-key", "`space`"),
        ("", "spec-missing-key", "`grid`"),
    ],
)
def test_an_explicit_kernel_needs_what_it_did(tmp_path, launch, code, words):
    with refused(code, words):
        tilery.load(write_spec(tmp_path, COPY, f"{TYPES}launch: {launch}"))


def test_one_array_cannot_be_both_input_and_output(tmp_path):
    rest = "kernel: centre\nparams: {v: 'inout f32[L]'}\nbind: {values: v, centred: v, offset: 0}"
    with refused("spec-bind", "`inout`"):
        tilery.load(write_spec(tmp_path, KERNELS, rest))
