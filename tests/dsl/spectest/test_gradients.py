"""`backward`, as `tilery test` and `tilery check` judge it."""

import re

import numpy as np
import pytest

from support.gradients import write_pair
from tilery.tools.spectest.differences import Differences

SQUARE = "v * v"


@pytest.mark.parametrize(
    ("forward", "derivative"),
    [
        (SQUARE, "2 * v"),
        ("maximum(v, 0.0)", "where(v > 0, 1.0, 0.0)"),
        ("floor(8 * v)", "0.0"),
        ("1 / v", "-1 / (v * v)"),
        ("log(v)", "1 / v"),
    ],
)
def test_right_gradients_pass(command, tmp_path, forward, derivative):
    write_pair(tmp_path, forward, derivative, types="[f32, bf16]")
    text = command("test k.yaml --trials 8 -t interpreter")
    assert re.search(r"8 trials passed .*; [67] checked `backward`", text), text


@pytest.mark.parametrize(
    ("derivative", "types", "smallest"),
    [
        ("2.02 * v", "[f32]", "N=1"),
        ("v", "[f16]", "N=1"),
        ("nan", "[f32]", "N=1"),
        ("where(i < B, 2 * v, 0.0)", "[f32]", "N=17"),
        ("2 * v * (1 + (T == bf16))", "[f32, bf16]", "T=bf16"),
    ],
)
def test_wrong_gradients_are_found(command, tmp_path, derivative, types, smallest):
    write_pair(tmp_path, SQUARE, derivative, types=types)
    text = command("test k.yaml", 1)
    assert re.search(r"error\[wrong-gradient\]: `grad_x\[\d+\]` is .* finite differences", text)
    line = re.search("to repeat: tilery (.*)", text)[1]
    assert smallest in line.split()
    assert command(line, 1) == text


def test_a_call_on_integers_needs_no_gradient(command, tmp_path):
    write_pair(tmp_path, "v", "1", types="[f32, i32]", backward_types="[f32]")
    command("check k.yaml -t interpreter")
    assert "; 0 checked" in command("test k.yaml T=i32 --trials 2 -t interpreter")


def test_the_backward_op_must_write_all_of_a_gradient(command, tmp_path):
    write_pair(tmp_path, SQUARE, "2 * v", grid="1")
    assert "of `grad_x`; the first is [16]" in command("test k.yaml -t interpreter", 1)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (2, 1)])
def test_broadcast_optional_and_inout_arrays(command, tmp_path, factor, status):
    (tmp_path / "k.tile").write_text(f"""
        kernel k(inout y: f32[N], b: f32[N|1] = none, a: f32 = 3) {{
            y[program_id(0)] *= a
            if b is not none {{ y[program_id(0)] += b[program_id(0)] }}
        }}
        kernel back(inout grad_y: f32[N], out grad_b: f32[N] = none, a: f32) {{
            if grad_b is not none {{ grad_b[program_id(0)] = {factor} * grad_y[program_id(0)] }}
            grad_y[program_id(0)] *= a
        }}
    """)
    rest = "version: 1\nsource: k.tile\nlaunch: {grid: N}\n"
    (tmp_path / "k.yaml").write_text(rest + "name: k\nbackward: back.yaml\n")
    (tmp_path / "back.yaml").write_text(rest + "name: back\n")
    for b in ("broadcast", "reversed"):
        command(f"test k.yaml N=5 b={b} --trials 1 -t interpreter", status)
    assert "1 checked" in command("test k.yaml N=5 b=none --trials 1 -t interpreter")


def test_a_backward_op_of_the_library_with_several_steps(command):
    text = command("test layer_norm M=3 N=7 T=bf16 --trials 1 -t interpreter")
    assert "1 checked `backward`" in text


def test_a_kink_beside_the_point_refutes_nothing():
    x = np.float32([1e-4, 1])
    differences = Differences(lambda: np.abs(x.astype(float)), np.ones(2), x, 2.0**-23)
    assert differences.refutation((0,), 1.0, 1e-3) is None
    assert differences.refutation((1,), 1.01, 1e-3) == pytest.approx(1)
    assert x.tolist() == np.float32([1e-4, 1]).tolist()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"backward_types": "[f32]"}, "cannot take what `k` hands on"),
        ({"shape": "N + 1"}, "`grad_x` is [100001], but `x` is [100000]"),
        ({"derivative": "2 * vv"}, "did you mean `v`"),
    ],
)
def test_check_matches_the_two_ops_and_compiles_both(command, tmp_path, change, words):
    write_pair(tmp_path, **{"forward": SQUARE, "derivative": "v", "types": "[f32, f16]", **change})
    text = command("check k.yaml -t interpreter", 1)
    assert words in text
    assert text.count("error[") - text.count("nothing writes `grad_x[") == 1


def test_rounding_in_the_gradient_of_zeros_is_no_finding(command):
    text = command("test cross_entropy_backward I=i64 M=2 N=1 T=f32 --trials 1")
    assert "1 checked the derived gradient" in text
