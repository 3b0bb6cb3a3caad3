"""Plants a bug of each kind, and sees `tilery test` find it, shrink it and repeat it."""

import itertools
import platform
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.specs import COPY, write_spec
from tilery.specfile.library import library_specs
from tilery.specfile.reader import load_spec
from tilery.tools.spectest.calls import Caller
from tilery.tools.spectest.session import Budget, Outcome, try_spec
from tilery.tools.spectest.trials import TrialSeries
from tilery_compiler.backend.target import TYPICAL, DeviceProperties

TILED = "launch: {grid: cdiv(N, B), constants: {B: 16}}\n"
ROWS = "launch: {grid: [M, cdiv(N, BLOCK)], constants: {BLOCK: 16}}\n"
REFERENCE = "test: {reference: r.py:f}\n"
RAW = """
kernel k(x: *f32, y: *f32, n: i64, const B) {{
    i = program_id(0) * B + arange(B)
    store(y + i, load(x + i, mask={}), mask={})
}}
"""
RAW_REST = 'params: {x: "f32[N]", y: "out f32[N]"}\nbind: {n: N}\n' + TILED
VECTOR = """
kernel k(x: f32[N], out y: f32[N], const B) {{
    i = program_id(0) * B + arange(B)
    {}
}}
"""

#: Kernel, spec, reference, the finding's code, and the smallest call that shows it.
BUGS = {
    "read past the end": (RAW.format("i <= n", "i < n"), RAW_REST, "x", "out-of-bounds", "N=1"),
    "write past the end": (RAW.format("i < n", "i <= n"), RAW_REST, "x", "out-of-bounds", "N=1"),
    "short grid": (
        VECTOR.format("y[i] = x[i]"),
        "launch: {grid: max(N // B, 1), constants: {B: 16}}\n",
        "x",
        "unwritten-output",
        "N=17",
    ),
    "race": (VECTOR.format("y[i] = x[i]\ny[0] = x[program_id(0)]"), TILED, "x", "race", "N=17"),
    "padding in a reduction": (
        VECTOR.format("y[i] = x[i] - min(abs(x[i] else 0))"),
        "launch: {grid: 1, constants: {B: next_power_of_2(N)}}\n",
        "x - abs(x).min()",
        "wrong-result",
        "N=3",
    ),
    "a forgotten stride": (
        "kernel k(x: *f32, y: *f32, s: i64) { store(y + program_id(0), load(x + program_id(0))) }",
        'params: {x: "f32[N]", y: "out f32[N]"}\nbind: {s: "stride(x, 0)"}\nlaunch: {grid: N}\n',
        "x",
        "out-of-bounds|wrong-result",
        "N=2",
    ),
    "an empty input": (
        "kernel k(x: f32[N], out y: f32[]) { if N > 0 { y[] = 1 } }",
        "launch: {grid: 1}\n",
        "1",
        "unwritten-output",
        "N=0",
    ),
    "one type": (
        "kernel k(x: T[N], out y: T[N]) { y[program_id(0)] = x[program_id(0)] * 1e6 / 1e6 }",
        "types: {T: [f32, f16]}\nlaunch: {grid: N}\n",
        "x",
        "wrong-result",
        "N=1 T=f16",
    ),
    "an absent array": (
        "kernel k(x: f32[], w: f32[] = none, out y: f32[]) { if w is not none { y[] = x[] } }",
        "launch: {grid: 1}\n",
        "x",
        "unwritten-output",
        "w=none",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_shrunk_and_repeated(command, tmp_path, bug):
    kernel, rest, result, code, smallest = BUGS[bug]
    (tmp_path / "r.py").write_text(f"def f(x): return {result}\n")
    write_spec(tmp_path, kernel, rest + REFERENCE)
    text = command("test k.yaml", 1)
    assert re.search(rf"error\[({code})\]", text), text
    line = re.search("to repeat: tilery (.*)", text)[1]
    assert set(smallest.split()) <= set(line.split())
    assert command(line, 1) == text


def test_a_sound_kernel_passes_and_is_tried_in_every_way(command, tmp_path):
    write_spec(tmp_path, COPY, "types: {T: [f32, i8]}\n" + ROWS)
    text = command("test . -v -t interpreter")
    assert "k.yaml: 60 trials passed on interpreter" in text
    assert "no `test.reference`" in text
    sizes = [f"N={size}" for size in (0, 1, 15, 16, 17, 97)]
    layouts = [f"x={how}" for how in ("transposed", "padded", "strided", "reversed", "broadcast")]
    assert {*sizes, *layouts, "T=i8"} <= set(text.split())


def test_trials_meet_require_and_depend_only_on_the_seed(tmp_path):
    rest = "types: {T: [f32]}\nrequire: [N % 12 == 0, M > N]\n" + ROWS
    caller = Caller(load_spec(write_spec(tmp_path, COPY, rest)), "cpu", ["interpreter"])

    def first(seed):
        return [trial for _, trial in zip(range(12), TrialSeries(caller, {}, seed), strict=False)]

    trials = first(0)
    assert len(trials) == 12
    assert all(trial["N"] % 12 == 0 and trial["M"] > trial["N"] for trial in trials)
    assert trials == first(0) != first(1)


def test_a_case_too_large_to_interpret_still_has_its_bounds_checked(command, tmp_path):
    kernel = RAW.format("i < n + (n > 500000)", "i < n")
    write_spec(tmp_path, kernel, RAW_REST)
    assert "out-of-bounds" in command("test k.yaml N=600001", 1)


def test_a_target_that_cannot_run_here_is_no_fault_of_a_trial(command):
    other = "cpu:x86-64" if platform.machine() in ("aarch64", "arm64") else "cpu:aarch64"
    text = command(f"test add -t {other}", 1)
    assert "wrong-machine" in text
    assert "to repeat" not in text


def test_no_clock_decides_the_trials_or_where_they_run(command, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(step=1000).__next__)
    monkeypatch.setattr("tilery.tools.spectest.session.time", clock)
    write_spec(tmp_path, COPY, "types: {T: [f32]}\n" + ROWS)
    assert "60 trials passed on interpreter (20 on cpu)" in command("test .")
    assert "4 trials passed on interpreter, cpu" in command("test . --trials 4 --seconds 3500")
    assert "INCOMPLETE: 4 trials passed" in command("test . --trials 5 --seconds 3500", 1)


def test_no_processor_decides_the_trials(monkeypatch):
    def first(**facts):
        machine = replace(TYPICAL["cpu"], **facts)
        monkeypatch.setattr(DeviceProperties, "of", lambda _: machine)
        caller = Caller(load_spec(library_specs()["matmul"]), "cpu", ["cpu"])
        return list(itertools.islice(TrialSeries(caller, {}, 0), 8))

    assert first(cores=1, vector_bytes=16, l2_bytes=1 << 16) == first(cores=96, vector_bytes=64)


def test_a_fault_of_one_target_is_found_by_the_interpreter_s_results(
    command, tmp_path, monkeypatch
):
    call = Caller.call

    def faulty(self, arrays, sample, target):
        written = call(self, arrays, sample, target)
        written["y"][:, 16:] += target == "cpu"
        return written

    monkeypatch.setattr(Caller, "call", faulty)
    write_spec(tmp_path, COPY, "types: {T: [f32]}\n" + ROWS)
    text = command("test .", 1)
    assert "FAILED on cpu\nerror[wrong-result]: `y` disagrees with the interpreter" in text
    assert "M=1 N=17" in text


def test_a_folder_goes_on_after_a_broken_spec(command, tmp_path):
    write_spec(tmp_path, COPY, "types: {T: [f32]}\n" + ROWS)
    (tmp_path / "a.yaml").write_text("version: 1\nsource: k.tile\n")
    assert "1 of 2 specs passed" in command("test . --trials 1 -t interpreter", 1)


@pytest.mark.parametrize(
    ("words", "more", "status", "message"),
    [
        ("x=sideways", "", 2, "no arrangement"),
        ("y=broadcast", "", 2, "no arrangement"),
        ("n=3", "", 2, "did you mean `N`"),
        ("", "require: N < 0", 1, "no call of `k`"),
        ("N=3", "require: N % 2 == 0", 1, "no call of `k`"),
    ],
)
def test_mistakes(command, tmp_path, words, more, status, message):
    write_spec(tmp_path, COPY, "types: {T: [f32]}\n" + ROWS + more)
    assert message in command(f"test k.yaml {words}", status)


@pytest.mark.parametrize("name", [name for name in library_specs() if "backward" not in name])
def test_the_library_passes_in_its_first_types(name):
    spec = replace(load_spec(library_specs()[name]), backward=None, declared=None)
    outcome = try_spec(spec, ["interpreter"], {}, Budget(3))
    assert outcome == Outcome(passed=3, everywhere=3, gradients=outcome.gradients)
    # Without its `backward`, a declared kernel has the derived gradient.
    assert bool(outcome.gradients) == spec.is_declared


@pytest.mark.parametrize(("size", "target"), [(3, "interpreter"), (2**20, "cpu")])
def test_a_trial_that_never_ends_fails(command, tmp_path, size, target):
    write_spec(tmp_path, VECTOR.format("while x[0] != 7 {\ny[i] = 1\n}"), TILED)
    text = command(f"test k.yaml N={size} --timeout 1", 1)
    assert f"FAILED on {target}\nerror[timeout]: the trial did not end within 1 s" in text
    assert "--timeout 1" in text.partition("to repeat")[2]
