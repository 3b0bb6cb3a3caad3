"""`test.inputs`, in every command that makes up a call."""

import numpy as np
import pytest

from support.specs import write_spec

#: Its assertion fails on random offsets.
KERNEL = """
kernel k(starts: i32[M + 1], x: T[...N], out y: T[M], const B) {
    i = program_id(0) * B + arange(B)
    assert i >= M or starts[i] <= starts[i + 1] and starts[i + 1] <= N
    y[i] = x[starts[i]]
}
"""
REST = """
types: {T: [f32, f16]}
launch: {grid: 'cdiv(M, B)', constants: {B: 8}, tune: {key: M, space: {B: [8]}}}
test: {cases: {M: 40, N: 50}, inputs: %s}
"""
SORTED = "return {'starts': np.sort(rng.integers(0, N + 1, M + 1))}"


def write(folder, inputs="m.py:f", body=SORTED, parameters="rng, M, N"):
    (folder / "m.py").write_text(f"import numpy as np\ndef f({parameters}):\n    {body}\n")
    np.save(folder / "starts.npy", np.arange(12))
    np.save(folder / "x.npy", np.arange(12.0).reshape(3, 4))
    write_spec(folder, KERNEL, REST % inputs)


@pytest.mark.parametrize("inputs", ["m.py:f", "{starts: starts.npy, x: x.npy}"])
@pytest.mark.parametrize(
    ("line", "words"),
    [("run k.yaml", "time"), ("test k.yaml --trials 9 -t interpreter", "9 trials passed")],
)
def test_run_and_test(command, tmp_path, inputs, line, words):
    write(tmp_path, "null")
    assert "assertion" in command(line, 1)
    write(tmp_path, inputs)
    assert words in command(line)


@pytest.mark.parametrize("line", ["bench k.yaml --sweep N=50", "tune k.yaml --budget 0"])
def test_bench_and_tune(command, tmp_path, line):
    write(tmp_path, "{starts: starts.npy}")
    assert "error" not in command(line)
    write(tmp_path, body="raise ValueError('called')")
    assert "called" in command(line, 1)


def test_files_fix_sizes_and_a_given_array_is_kept(command, tmp_path):
    write(tmp_path, "{starts: starts.npy, x: x.npy}")
    command("run k.yaml -o out")
    assert np.load("out/y.npy").tolist() == list(range(11))
    np.save("few.npy", np.int32([5, 7, 9]))
    command("run k.yaml starts=few.npy -o out")
    assert np.load("out/y.npy").tolist() == [5, 7]


def test_a_function_gets_random_arrays_and_may_refuse_sizes(command, tmp_path):
    body = "return {'starts': np.sort(starts), 'x': x.astype(T)} if N > 9 else None"
    write(tmp_path, body=body, parameters="starts, x, N, T")
    assert "5 trials passed" in command("test k.yaml --trials 5 N=10 -t interpreter")
    assert "makes no inputs for these sizes" in command("run k.yaml N=3", 1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"inputs": "m.py"}, "must be `module:function`"),
        ({"inputs": "m.py:g"}, "cannot be loaded"),
        ({"inputs": "{start: starts.npy}"}, "did you mean `starts`"),
        ({"inputs": "{starts: lost.npy}"}, "cannot read"),
        ({"inputs": "{starts: x.npy}"}, "gives `starts` as [3, 4]"),
        ({"parameters": "n"}, "asks for `n`"),
        ({"body": "return np.arange(M)"}, "must return a dict"),
        ({"body": "return {'y': 0}"}, "`y`, which is no input"),
        ({"body": "return {'starts': np.arange(M)}"}, "as [40], but it is i32[41]"),
        ({"body": "return {'starts': rng.random(M + 1)}"}, "values that i32 cannot hold"),
    ],
)
def test_mistakes(command, tmp_path, arguments, words):
    write(tmp_path, **arguments)
    assert words in command("run k.yaml", 1)


@pytest.mark.parametrize(
    ("inputs", "words"), [("m.py:g", "defines no `g`"), ("{x: lost.npy}", "there is no file")]
)
def test_check_looks_for_them(command, tmp_path, inputs, words):
    write(tmp_path, inputs)
    assert words in command("check k.yaml", 1)
