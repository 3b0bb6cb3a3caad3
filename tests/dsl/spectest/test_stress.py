"""What `tilery test` finds with other tiles and other values, and what it must let pass."""

import re
from itertools import islice

import pytest

from support.specs import write_spec
from tilery.specfile.reader import load_spec
from tilery.tools.spectest.calls import Caller
from tilery.tools.spectest.trials import TrialSeries

BLOCKS = "launch: {grid: cdiv(N, B), constants: {B: 8}}\n"
WHOLE = "launch: {grid: 1, constants: {B: next_power_of_2(N)}}\n"
ADVISED = "launch: {heuristic: {kind: pointwise, blocks: {B: N}}}\n"
TUNED = "launch: {grid: cdiv(N, B), constants: {B: 64}, tune: {key: N, space: {B: [2, 4]}}}\n"
REFERENCE = "test: {reference: r.py:f}\n"


def write(folder, value, rest, reference="x", dtype="f32"):
    (folder / "r.py").write_text(f"import numpy as np\ndef f(x): return {reference}\n")
    head = f"kernel k(x: {dtype}[N], out y: {dtype}[N], const B, const W = 3)"
    body = f"i = program_id(0) * B + arange(B)\nv = x[i]\ny[i] = {value}"
    return write_spec(folder, f"{head} {{\n{body}\n}}", rest)


@pytest.mark.parametrize(
    ("value", "rest", "reference", "words"),
    [
        ("v - max(x[i] else 0)", WHOLE, "", "tile-dependent]: `y` changes with B = "),
        ("v - min(x[i] else 0)", WHOLE, "", "tile-dependent]: `y` changes with B = "),
        ("cumsum(v)", BLOCKS, "", "changes with B = 16"),
        ("cumsum(v)", ADVISED, "", "tile-dependent]"),
        ("cumsum(v)", TUNED + "require: N < 50\n" + REFERENCE, "x.cumsum()", "tile-dependent]"),
        ("exp(v) / sum(exp(v))", WHOLE, "", "error[overflow]: `y[0]` jumps from 1.0 to nan"),
        ("exp(v) / (1 + exp(v))", BLOCKS + REFERENCE, "(1 + np.tanh(x / 2)) / 2", "times as large"),
        ("where(max(v) < -1 and N > 7, 0.0, v)", WHOLE + REFERENCE, "x", "inputs shifted down"),
    ],
)
def test_a_fault_is_found_and_repeated(command, tmp_path, value, rest, reference, words):
    write(tmp_path, value, rest, reference)
    text = command("test k.yaml -t interpreter", 1)
    assert words in text
    assert command(re.search("to repeat: tilery (.*)", text)[1], 1) == text


@pytest.mark.parametrize(
    ("value", "rest", "reference", "dtype"),
    [
        ("exp(v) - exp(-2 * v)", BLOCKS, "", "f32"),
        ("v * v * v", BLOCKS + REFERENCE, "x**3", "f16"),
        ("sqrt(9 - v) * sigmoid(v)", BLOCKS, "", "f32"),
        ("cumprod(v)", WHOLE + "test: {cases: {N: 300}}", "", "f32"),
        ("v * x[i + 1] - x[i + 2] * x[i + 3]", BLOCKS, "", "f16"),
        ("softmax(v)", WHOLE + REFERENCE, "np.exp(x) / np.exp(x).sum()", "f32"),
        ("sin(v * v / 3)", BLOCKS + REFERENCE, "np.sin(x / 3 * x)", "f32"),
        ("log(1 + exp(v))", BLOCKS + "test: {ranges: {x: [-9, 9]}}", "", "f32"),
        ("sum(x[i[:, None] + arange(W)[None, :]], 1)", BLOCKS, "", "f32"),
        ("sort(v)", BLOCKS + "require: B == 8\n", "", "i32"),
        ("v - max(x[i] else 0)", "launch: {grid: 1, constants: {B: N}}\n", "", "f32"),
        ("v - max(x[i] else 0)", BLOCKS + "require: N in (0, 8) and N % 8 == 0\n", "", "f32"),
    ],
)
def test_a_right_kernel_passes(command, tmp_path, value, rest, reference, dtype):
    write(tmp_path, value, rest, reference, dtype)
    assert "passed" in command("test k.yaml -t interpreter --trials 8")


def test_the_op_in_f32_shows_an_overflow_that_leaves_a_finite_result(command, tmp_path):
    write(tmp_path, "v * rsqrt(f32(v * v) + 1)", "types: {T: [f16, f32]}\n" + BLOCKS, dtype="T")
    assert "error[overflow]: `y` is another in f32" in command("test k.yaml -t interpreter", 1)


def test_a_constant_in_a_shape_is_no_tile_size(command, tmp_path):
    kernel = """kernel k(x: f32[N], out y: f32[P = cdiv(N, B)], const B) {
        y[program_id(0)] = sum(x[program_id(0) * B + arange(B)]) / B
    }"""
    write_spec(tmp_path, kernel, BLOCKS)
    assert "passed" in command("test k.yaml -t interpreter --trials 8")


def test_a_declared_kernel_runs_with_other_tiles(command, tmp_path, monkeypatch):
    call = Caller.call

    def faulty(self, arrays, sample, target):
        written = call(self, arrays, sample, target)
        written["y"][...] += bool(self.spec.steps[0].launches["cpu"].tiles)
        return written

    monkeypatch.setattr(Caller, "call", faulty)
    write_spec(tmp_path, "kernel k(x: f32[N], out y: f32[N]) {\naxis n < N\ny[n] = x[n]\n}", "")
    text = command("test k.yaml N=1", 1)
    assert "FAILED on cpu\nerror[tile-dependent]: `y` changes with n = " in text


@pytest.mark.parametrize(
    ("value", "rest", "least"),
    [
        ("v", "launch: {grid: 'min(cdiv(N, B), 1000)', constants: {B: 1024}}\n", 1024_000),
        ("v", "launch: {grid: 1, constants: {B: 'min(next_power_of_2(N), 2**20)'}}\n", 2**20),
        ("v + sum(x[arange(5000)])", BLOCKS, 5000),
    ],
)
def test_an_early_trial_is_past_the_largest_block(tmp_path, value, rest, least):
    caller = Caller(load_spec(write(tmp_path, value, rest)), "cpu", ["cpu"])
    assert max(trial["N"] for trial in islice(TrialSeries(caller, {}, 0), 5)) > least
