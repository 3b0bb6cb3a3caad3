"""The commands, on declared kernels with a spec and without one."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilery
from support.exported import link, needs_cc
from support.schedules import launch, use_schedule
from support.specs import refused, write_spec
from tilery.declared.derivative.rules import RULES

NORM = """
kernel k(x: T[...M, N], bias: T[N] = none, eps: f32 = 1e-5, out y: T[...M, N], const HOW = "rms") {
    axis m < M, n < N
    v = x[m, n]
    if HOW == "rms" {
        v = v * rsqrt(mean(v * v, n) + eps)
    }
    if bias is not none {
        v += bias[n]
    }
    y[m, n] = v
}
"""
OTHERS = """
kernel matmul(a: T[M, K], b: T[K, N], out c: T[M, N]) {
    axis m < M, n < N, k < K
    c[m, n] = sum(a[m, k] * b[k, n], k)
}

kernel count(labels: i32[N], out counts: i32[10]) {
    axis i < N
    counts[labels[i]] += 1
}

kernel explicit(out y: f32[N]) {
    y[program_id(0)] = 1.0
}
"""
REFERENCE = """
def f(x, bias, eps, HOW):
    y = x / ((x * x).mean(-1, keepdims=True) + eps) ** 0.5 if HOW == "rms" else x
    return y if bias is None else y + bias
"""
REST = """
doc: "Normalises: rows.\\n# No comment, and \\u2028 no line end."
types: {T: [f32, f16]}
require: [N < 100000]
test:
  reference: r.py:f
  cases: [{M: 40, N: 300}, {M: 3, N: 5, T: f16}]
  ranges: {x: [-1, 1 + 1 / N]}
  rtol: {f32: 1e-4, f16: 4e-3}
"""
X = np.arange(35, dtype=np.float32).reshape(5, 7)
NORMED = X / np.sqrt((X * X).mean(1, keepdims=True) + 1e-5)


@pytest.fixture(autouse=True)
def files(command, tmp_path):
    write_spec(tmp_path, NORM, REST)
    (tmp_path / "r.py").write_text(REFERENCE)
    (tmp_path / "others.tile").write_text(OTHERS)


def test_run(command, target):
    assert "matches the reference" in command("run k.yaml")
    np.save("x.npy", X)
    assert "not checked" in command("run k.tile x=x.npy -o out")
    assert_allclose(np.load("out/y.npy"), NORMED, rtol=1e-5)
    assert "f16[2, 4]" in command("run others.tile --kernel matmul M=2 K=3 N=4 T=f16")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run others.tile", "choose from matmul, count with --kernel"),
        ("bench others.tile --kernel matmull", "did you mean `matmul`"),
        ("tune others.tile --kernel explicit", "`explicit` has no grid"),
        ("export k.yaml --kernel k", "is a spec"),
        ("compile k.tile -t interpreter", "evaluates a declared kernel directly"),
        ("compile others.tile --kernel explicit --emit tiled", "only a declared kernel"),
        ("compile k.tile --emit tiled -o .", "would replace the input"),
        ("compile k.tile -o .", "is a directory"),
    ],
)
def test_wrong_usage(command, line, words):
    assert words in command(line, 2)


def test_bench(command):
    assert "beside r.py:f" in command("bench k.yaml --sweep M=2")
    assert "beside no reference" in command("bench k.tile N=8 --sweep M=2")


def test_check_gives_no_false_alarms(command):
    assert "0 findings in 1 spec and 2 .tile files" in command("check . -t cpu -t sim:sm_80")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("i < N", "i < N, j < N", "error[unused-axis]: nothing uses the axis `j`"),
        ("[N], out counts", "[N], by: i32, out counts", "error[unused-parameter]"),
        ("out counts", "out more: f32[N], out counts", "nothing writes the output `more`"),
        ("sum(a[m, k] * b[k, n], k)", "a[m, k] * b[k, n]", "others.tile:4:"),
        ("* b[k, n], k)", "* b[k, n], k) + sum(T(a[m, k]), n)", "error[missing-axis]"),
    ],
)
def test_check_finds(command, old, new, words):
    Path("others.tile").write_text(OTHERS.replace(old, new))
    assert words in command("check others.tile", 1)


def test_test_compares_with_the_oracle(command):
    assert "k.yaml: 4 trials passed on interpreter, cpu" in command("test k.yaml --trials 4")
    text = command("test others.tile --trials 3")
    assert "count in others.tile: 3 trials passed on interpreter, cpu" in text
    assert "2 of 2 specs passed" in text


def test_test_finds_a_wrong_schedule_without_a_reference(command, monkeypatch):
    source = """kernel first(labels: i32[N], inout counts: i32[10]) {
        for i in range(minimum(N, 100)) {
            counts[labels[i]] = counts[labels[i]] + 1
        }
    }"""
    use_schedule(monkeypatch, [launch(source, ("1",))], filled=["counts"])
    text = command("test others.tile --kernel count", 1)
    assert "`counts` disagrees with the interpreter" in text
    assert "tilery test others.tile N=101 --trials 1 --kernel count" in text


@pytest.mark.parametrize(("name", "stem"), [("k.yaml", "k"), ("k.tile", "k.k")])
def test_tune_needs_no_space(command, monkeypatch, name, stem):
    assert "tried    1 of" in command(f"tune {name} M=64 N=100 --budget 0")
    (path,) = Path().glob(f"{stem}.cpu-*.tuned.json")
    document = json.loads(path.read_text())
    (entry,) = document["entries"]
    assert (document["version"], entry["types"]) == (1, {"T": "f32"})
    assert entry["key"] == {"next_power_of_2(M)": 64, "next_power_of_2(N)": 128}
    entry["settings"] = {"m": "2", "n": "32"}
    path.write_text(json.dumps(document))

    calls = use_schedule(monkeypatch, [], filled=["y"])
    op = tilery.load(name) if name == "k.yaml" else tilery.load(name).k
    op(np.ones((60, 128), np.float32)), op(np.ones((60, 128), np.float16)), op(X)
    assert [call.tiles for call, _ in calls] == [{"m": 2, "n": 32}, {}, {}]


def test_tune_leaves_what_the_spec_states(command, tmp_path, monkeypatch):
    write_spec(tmp_path, NORM, "types: {T: [f32]}\nlaunch: {tiles: {n: 16}}")
    calls = use_schedule(monkeypatch, [], filled=["y"], tiles={"m": 8, "n": 16})
    command("tune k.yaml M=4 N=4")
    assert {call.tiles.get("m") for call, _ in calls} == {None, 2, 4, 8, 16, 32}
    assert {call.tiles["n"] for call, _ in calls} == {16}


def test_bindgen(command, monkeypatch, tmp_path):
    command("bindgen k.yaml others.tile -o declared_ops")
    for path in (*tmp_path.glob("*.tile"), tmp_path / "k.yaml"):
        path.unlink()
    monkeypatch.syspath_prepend(tmp_path)
    ops = importlib.import_module("declared_ops")
    assert ops.__all__ == ["count", "k", "matmul"]
    assert_allclose(ops.k(X), NORMED, rtol=1e-5)
    assert_allclose(ops.matmul(X, X.T), X @ X.T)


@needs_cc
@pytest.mark.parametrize("name", ["k.yaml", "k.tile"])
def test_an_export_serves_all_sizes(command, rng, name):
    command(f"export {name} bias=none")
    function = link("k")
    for shape in [(5, 7), (1, 5000), (300, 1), (0, 3)]:
        x, y = rng.random(shape[::-1], np.float32).T, np.zeros(shape, np.float32)
        assert function(x=x, eps=0.5, y=y) == "OK"
        assert_allclose(y, x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5), rtol=1e-4)


def test_compile_shows_the_schedules_stages(command):
    assert "tilery-ir" in command("compile k.tile --emit tile")
    assert ".entry" in command("compile others.tile --kernel matmul -t sim:sm_80 --emit ptx")


@pytest.mark.parametrize("words", ["k.yaml", "k.tile N=300", "k.yaml HOW=plain bias=none"])
def test_tiled_files_load_and_give_the_same(command, rng, words):
    shown = command(f"compile {words} --emit tiled")
    command(f"compile {words} --emit tiled -o out")
    assert Path("out/k.tile").read_text() in shown
    assert "axis " not in Path("out/k.tile").read_text()
    assert "0 findings" in command("check out")
    command("fmt --check out")
    tiled, declared = tilery.load("out/k.yaml"), tilery.load("k.yaml")
    x, bias = rng.random((2, 20, 300), np.float32), rng.random(300, np.float32)
    given = {"HOW": "plain"} if "plain" in words else {"bias": bias}
    assert_allclose(tiled(x, **given), declared(x, **given), rtol=1e-5)
    with refused("requirement", "HOW =="):
        tiled(x, **given | {"HOW": "other"})
    if "k.yaml" in words:
        assert tiled.dispatcher.spec.doc == declared.dispatcher.spec.doc
        assert "matches the reference" in command("run out/k.yaml")


def test_tiled_files_for_a_gpu(command):
    command("compile others.tile --kernel matmul T=f16 -t sim:sm_80 --emit tiled -o out")
    assert "num_warps" in Path("out/matmul.yaml").read_text()
    assert "0 findings" in command("check out -t sim:sm_80")


def test_tiled_files_replace_only_their_like(command):
    Path("out").mkdir()
    Path("out/k.yaml").write_text("mine")
    assert "foreign-file" in command("compile k.tile --emit tiled -o out", 1)
    assert [path.name for path in Path("out").iterdir()] == ["k.yaml"]


def test_test_checks_the_derived_gradient(command, monkeypatch):
    line = "test k.yaml -t interpreter --trials 3"
    assert "checked the derived gradient by finite differences" in command(line)
    monkeypatch.setitem(RULES, "rsqrt", lambda g, r, x: g * r)
    assert "error[wrong-gradient]" in command(line, 1)


def test_test_only_remarks_on_a_missing_rule(command):
    Path("k.tile").write_text(NORM.replace("rsqrt", "lgamma"))
    text = command("test k.tile -t interpreter --trials 2")
    assert "`lgamma` has no derived gradient" in text


def test_derive_writes_what_backward_accepts(command):
    assert "out grad_bias" not in command("derive k.yaml --wrt x")
    command("derive k.yaml -o .")
    with Path("k.yaml").open("a") as spec:
        spec.write("backward: k_backward.yaml\n")
    assert "checked `backward`" in command("test k.yaml -t interpreter --trials 8")
    assert "0 findings" in command("check k.yaml k_backward.yaml")
    command("fmt --check k_backward.tile")
    with refused("requirement", 'HOW == "rms"'):
        tilery.load("k.yaml").vjp(X, HOW="plain")[1](X)


def test_derive_keeps_text_outside_ascii(command):
    kernel = """kernel pick(x: f32[N], out y: f32[N], const MODE = "carré") {
        axis i < N
        y[i] = where(MODE == "carré", x[i] * x[i], x[i])
    }"""
    Path("pick.tile").write_text(kernel, "utf-8")
    command("derive pick.tile -o out")
    x, backward = np.float32([1, 2, 3]), tilery.load("out/pick_backward.yaml")
    assert backward(x=x, grad_y=np.ones_like(x), MODE="carré").tolist() == [2, 4, 6]


def test_derive_writes_a_step_for_each_loop(command):
    Path("scan.tile").write_text(
        "kernel scan(x: f32[L, D], out y: f32[D]) {\naxis d < D\ns = 1.0\n"
        "for t in range(L) { s = s * x[t, d] }\ny[d] = s\n}"
    )
    command("derive scan.tile -o out")
    x = X[1:3] / 10
    assert_allclose(tilery.load("out/scan_backward.yaml")(x, np.ones(7, np.float32)), x[::-1])


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("derive add", 2, "no gradient can be derived"),
        ("derive k.yaml --wrt biass", 2, "did you mean `bias`"),
        ("derive others.tile --kernel count", 1, "no such array of floats"),
        ("derive k.yaml -o .", 1, "k_backward.tile"),
    ],
)
def test_derive_refuses(command, line, status, words):
    Path("k_backward.tile").write_text("# Mine.\n")
    assert words in command(line, status)
    assert Path("k_backward.tile").read_text() == "# Mine.\n"
