"""Every tool, on a spec whose source is Python."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from support.exported import link, needs_cc

SOURCE = """
import tilery
import tilery.language as tl


@tilery.jit
def twice(v):
    return 2 * v


@tilery.jit
def k(x_ptr, y_ptr, n, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, twice(tl.load(x_ptr + i * step, mask=i < n)), mask=i < n)
"""
SPEC = """
version: 1
name: k
source: kernels.py
params: {x: "f32[N]", y: "out f32[N]"}
bind: {x_ptr: x, y_ptr: y, n: N, step: stride(x, 0)}
launch: {grid: cdiv(N, BLOCK), constants: {BLOCK: 16}}
"""
X = np.arange(50, dtype=np.float32)[::-2]


@pytest.fixture(autouse=True)
def files(command):
    Path("kernels.py").write_text(SOURCE)
    Path("k.yaml").write_text(SPEC)


def test_check(command):
    assert command("check .") == "0 findings in 1 spec; 0 claims proved, 3 unknown\n"
    Path("kernels.py").write_text(SOURCE.replace("2 * v", "2 * vv"))
    assert "kernels.py:8:16" in command("check .", 1)
    Path("kernels.py").write_text("import absent_module\n")
    assert "kernels.py:1:1" in command("check .", 1)


def test_test(command):
    assert "10 trials passed" in command("test . --trials 10")
    Path("kernels.py").write_text(SOURCE.replace("step, mask=i < n", "step"))
    assert "out-of-bounds" in command("test .", 1)


def test_bindgen(command):
    command("bindgen . -o ops")
    Path("kernels.py").write_text("# Another file of that name.\n" * 30)
    assert (runpy.run_path("ops/_k.py")["k"](X) == 2 * X).all()


@needs_cc
def test_export(command):
    command("export k.yaml")
    y = np.zeros(25, np.float32)
    assert link("k")(x=X, y=y) == "OK"
    assert (y == 2 * X).all()
