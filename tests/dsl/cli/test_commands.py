import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.specs import COPY, write_spec
from support.systems import LINKS
from tilery.specfile.library import library_specs

REST = (
    "types: {T: [f32, bf16, i64]}\nlaunch: {grid: [M, cdiv(N, BLOCK)], constants: {BLOCK: 256}}\n"
)


def with_reference(folder, body, more="", kernel=COPY, rest=REST):
    (folder / "r.py").write_text(f"import numpy as np\n{body}\n")
    write_spec(folder, kernel, f"{rest}test:\n  reference: r.py:f\n{more}")


def test_run_on_a_file_saves_the_output(command, target, rng):
    x = rng.standard_normal((2, 3, 5)).astype(np.float32)
    np.save("x.npy", x)
    text = command("run softmax x=x.npy -o out")
    assert f"softmax on {target}" in text
    assert "matches the reference" in text
    assert_allclose(np.load("out/y.npy"), np.exp(x) / np.exp(x).sum(-1, keepdims=True), rtol=1e-5)
    assert [path.name for path in Path("out").iterdir()] == ["y.npy"]


@pytest.mark.parametrize("name", library_specs())
def test_the_library_matches_its_references(command, name):
    assert "matches the reference" in command(f"run {name} --case 2")


def test_optional_outputs_are_computed_unless_left_out(command):
    command("run matmul_backward M=3 N=4 K=5 grad_b=none -t interpreter -o out")
    assert [path.name for path in Path("out").iterdir()] == ["grad_a.npy"]


def test_assignments_override_the_case(command):
    text = command("run attention S=5 L=2**3 T=bf16 scale=.5 CAUSAL=False -t interpreter")
    assert "bf16[1, 8, 8, 64]" in text
    assert "CAUSAL=False" in text
    assert "bias" not in text


def test_files_leave_optional_arrays_and_defaults_alone(command):
    np.save("x.npy", np.float32([[1, 3]]))
    command("run layer_norm x=x.npy -o . --case 2")
    assert_allclose(np.load("y.npy"), [[-1, 1]], rtol=1e-4)


def test_run_without_inputs_cases_or_reference(command, tmp_path):
    write_spec(tmp_path, COPY, REST)
    text = command("run k.yaml")
    assert "f32[256, 256]" in text
    assert "not checked" in text


def test_types_of_files(command, tmp_path):
    write_spec(tmp_path, COPY, REST)
    np.save("x.npy", [[0.5, 3.0]])
    assert "`T=f32`" in command("run k.yaml x=x.npy", 1)
    assert "values that i64 cannot" in command("run k.yaml x=x.npy T=i64", 1)
    np.save("b.npy", np.array([[0.5, 3.0]], ml_dtypes.bfloat16))
    assert "`T=bf16`" in command("run k.yaml x=b.npy", 1)
    for name in "xb":
        command(f"run k.yaml x={name}.npy T=bf16 -o {name}")
        assert_array_equal(np.load(f"{name}/y.npy"), np.float32([[0.5, 3]]), strict=True)


@pytest.mark.parametrize(
    ("result", "more", "status", "words"),
    [
        ("x", "", 0, "largest error 0,"),
        ("x * 1.01", "", 1, "WRONG"),
        ("x * 1.01", "  rtol: 0.02", 0, "matches"),
        ("x * 1.01", "  rtol: {bf16: 0.02}", 1, "WRONG"),
        ("x + 1", "  atol: N / 2", 0, "matches"),
        ("x * np.nan", "", 1, "6 of 6 elements differ; [0, 0] is"),
        ("x * np.inf", "", 1, "WRONG"),
        ("x.T", "", 1, "the reference gives float32[3, 2]"),
        ("x, x", "", 1, "must return y"),
        ("1 / 0", "", 1, "failed: ZeroDivisionError"),
        ("(", "", 1, "cannot be loaded: SyntaxError"),
        ("x.clip(5, 2 * N)", "  ranges: {x: [5, 2 * N]}", 0, "matches"),
        ("x", "  ranges: {x: [1, -1]}", 1, "no range"),
    ],
)
def test_judging_results(command, tmp_path, result, more, status, words):
    with_reference(tmp_path, f"def f(x, N): return {result}", more)
    assert words in command("run k.yaml M=2 N=3 -t interpreter", status)


@pytest.mark.parametrize("result", ["x", "None, x", "-x, x"])
def test_a_reference_may_return_outputs_that_were_left_out(command, tmp_path, result):
    kernel = "kernel k(x: f32[], out a: f32[] = none, out y: f32[]) { y[] = x[] }"
    with_reference(
        tmp_path, f"def f(x): return {result}", kernel=kernel, rest="launch: {grid: 1}\n"
    )
    command("test k.yaml a=none -t interpreter --trials 1")


def test_a_reference_gets_a_scalar_as_the_kernel_does(command, tmp_path):
    kernel = "kernel k(x: f64[], scale: f32 = 0.1, out y: f64[]) { y[] = x[] * scale }"
    body = "def f(x, scale): return x * scale"
    with_reference(tmp_path, body, kernel=kernel, rest="launch: {grid: 1}\n")
    assert "largest error 0, matches" in command("run k.yaml -t interpreter")


def test_a_reference_may_import_its_neighbours(command, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / "neighbour_of_reference.py").write_text("def f(x): return x\n")
    with_reference(folder, "from neighbour_of_reference import f")
    before = list(sys.path)
    assert "matches" in command("run elsewhere/k.yaml M=2 N=3 -t interpreter")
    assert sys.path == before


def test_the_simulator_reports_traffic_and_no_time(command):
    text = command("run add N=1000 -t sim:sm_80")
    assert "matches the reference" in text
    assert "sectors" in text
    assert "  time" not in text


def test_large_integers_are_compared_exactly(command, tmp_path):
    with_reference(tmp_path, "def f(x): return x + 1")
    np.save("x.npy", [[2**60]])
    assert "WRONG" in command("run k.yaml x=x.npy -t interpreter", 1)


@pytest.mark.parametrize("body", ["return y + a", "y += a"])
def test_an_inout_array_is_changed_once(command, tmp_path, body):
    kernel = "kernel k(inout y: f32[N], a: f32) { y[program_id(0)] += a }"
    with_reference(tmp_path, f"def f(y, a): {body}", kernel=kernel, rest="launch: {grid: N}\n")
    np.save("in.npy", np.float32([1, 2]))
    command("run k.yaml y=in.npy a=2 -o out")
    assert np.load("out/y.npy").tolist() == [3, 4]


@pytest.mark.parametrize(
    "function",
    ["f(x, a): return x * a + 3", "f(x, *, C, a): return x * a + C", "f(x): return x * 2 + 3"],
)
def test_a_reference_gets_what_it_asks_for(command, tmp_path, function):
    kernel = "kernel k(x: f32[], out y: f32[], a: f32 = 2, const C = 3) { y[] = x[] * a + C }"
    with_reference(tmp_path, f"def {function}", kernel=kernel, rest="launch: {grid: 1}\n")
    assert "matches" in command("run k.yaml -t interpreter")


def test_compile_from_a_spec_a_kernel_and_saved_ir(command, tmp_path):
    write_spec(tmp_path, COPY, REST)
    text = command("compile k.yaml T=bf16 --emit tile")
    assert "bf16" in text
    assert command("compile k.tile T=bf16 BLOCK=256 --emit tile") == text
    command("compile k.yaml T=bf16 --emit tile -o k.ir")
    assert Path("k.ir").read_text() == text
    assert command("compile k.ir") == command("compile k.yaml T=bf16")


def test_compile_for_another_machine(command):
    assert "zmm" in command("compile add --target cpu:x86-64-v4 --emit asm")


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("run", 2, "SPEC"),
        ("run sofmax", 2, "did you mean `softmax`"),
        ("run softmax N", 2, "NAME=VALUE"),
        ("run softmax n=3", 2, "did you mean `N`"),
        ("run softmax N=3 N=4", 2, "twice"),
        ("run softmax N=1+", 2, "has no value"),
        ("run softmax --case 9", 2, "has 2"),
        ("run softmax --target gpu", 2, "no target `gpu`"),
        ("run k.tile", 2, "no grid"),
        ("run softmax N=-3", 1, "`N`"),
        ("run softmax N=2**59", 1, "no memory for `x`"),
        ("run softmax T=i8", 1, "f32, f16, bf16"),
        ("run softmax x=absent.npy", 1, "cannot read `absent.npy`"),
        ("run softmax x=k.tile", 1, "not a .npy file"),
        ("run add N=1 -o k.tile/out", 1, "cannot write"),
        ("compile k.tile", 1, "`BLOCK`"),
        ("compile k.tile --kernel j", 2, "no kernel `j`"),
        ("compile k.tile -o k.tile", 2, "would replace"),
        ("compile k.yaml --emit ptx", 2, "optimized"),
        ("compile k.yaml M=0", 1, "no kernel is launched"),
    ],
)
def test_mistakes(command, tmp_path, line, status, words):
    write_spec(tmp_path, COPY, REST)
    assert words in command(line, status)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("line", "output", "source"),
    [
        ("run k.yaml x=x.npy -o .", "y.npy", "x.npy"),
        ("run k.yaml -o .", "y.npy", "r.py"),
        ("bench k.yaml x=x.npy -o plot.png", "plot.png", "x.npy"),
        ("compile k.yaml -o k.ir", "k.ir", "k.tile"),
        ("compile k.yaml x=x.npy -o k.ir", "k.ir", "x.npy"),
        ("compile k.tile BLOCK=4 -o k.ir", "k.ir", "shared.tile"),
    ],
)
def test_no_command_replaces_what_it_reads(command, tmp_path, link, line, output, source):
    with_reference(tmp_path, "def f(x): return -x", kernel=f'import "shared.tile"\n{COPY}')
    Path("shared.tile").write_text("const ONE = 1\n")
    np.save("x.npy", np.ones((2, 3), np.float32))
    link(source, output)
    before = Path(source).read_bytes()
    assert f"would replace the input `{source}`" in command(line, 2)
    assert Path(source).read_bytes() == before


@pytest.mark.parametrize("order", "CF")
def test_a_file_of_e5m2_names_its_own_type(command, tmp_path, order):
    write_spec(tmp_path, COPY, REST.replace("i64", "f8e5m2"))
    values = np.array([[0.5, 3], [-6, 57344]], ml_dtypes.float8_e5m2, order=order)
    np.save("x.npy", values)
    for words in ("", "T=f8e5m2", "T=f32"):
        command(f"run k.yaml x=x.npy {words} -o . -t interpreter")
        assert_array_equal(np.load("y.npy"), values.astype(np.float32))


def test_schema_through_python_m():
    text = subprocess.check_output([sys.executable, "-m", "tilery", "schema"])
    assert "launch" in json.loads(text)["properties"]


def test_version(command):
    assert command("--version").startswith("tilery 0.")


def test_compile_picks_among_kernels_and_steps(command, tmp_path):
    kernels = "kernel one(p: *f32, n: i32) { store(p, n) }\nkernel two(out y: f32[]) { y[] = 2 }"
    rest = """
        params:
          y: out f32[]
        steps:
          - {kernel: one, launch: {grid: 1}, bind: {p: y, n: 3}}
          - {kernel: two, launch: {grid: 1}}
    """
    write_spec(tmp_path, kernels, rest)
    assert command("compile k.yaml").count("\nkernel ") == 2
    for file in ("k.tile", "k.yaml"):
        assert "--kernel" in command(f"compile {file} -o k.ir", 2)
        assert "kernel two" not in command(f"compile {file} --kernel one")
