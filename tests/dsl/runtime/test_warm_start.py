"""Kernels that an earlier process compiled. A module that is run anew stands in for most."""

import linecache
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tilery.plan.variants import Variants
from tilery_compiler.llvm import jit

MODULE = """
import math, types, tilery, tilery.language as tl
GLOBAL = tl.constexpr(1)
settings = types.ModuleType("settings")
settings.value = 2
loose = types.SimpleNamespace(value=3)
tiles = tilery.load(__file__.replace(".py", ".tile"))

@tilery.jit
def inner(x, default=4):
    return x * 5 + default

@tilery.jit
def helper(x):
    return inner(x)

@tilery.constexpr_function
def computed(x):
    return x + 6

def make(cell):
    @tilery.jit
    def kernel(y, FUNCTION: tl.constexpr):
        total = GLOBAL + settings.value + helper(1) + cell + tiles.outer() + FUNCTION(0)
        tl.store(y, total + EXTRA)
    return kernel

kernel = make(7)
"""
FILES = {
    "k.py": MODULE.replace("EXTRA", "math.floor(0.5)"),
    "k.tile": 'import "common.tile"\nfn outer() { return shared() + 8 }',
    "common.tile": "fn shared() { return 9 }",
}
TOTAL = 1 + 2 + 9 + 7 + 17 + 4


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Writes the files with one change, and gives the result and the work that it took."""
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    work = []
    monkeypatch.setattr(Variants, "_lower", counted(Variants._lower, work, "lower"))
    monkeypatch.setattr(jit, "_prepare", counted(jit._prepare, work, "compile"))

    def run(old="", new="", files=FILES):
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace(old, new))
        linecache.clearcache()
        work.clear()
        module, y = SimpleNamespace(**runpy.run_path(str(tmp_path / "k.py"))), np.zeros(1, np.int32)
        module.kernel[(1,)](y, module.helper)
        return y[0], set(work)

    return run


def counted(function, work, name):
    return lambda *args: work.append(name) or function(*args)


def test_an_edit_of_anything_that_is_reached_is_noticed(start):
    assert start() == (TOTAL, {"lower", "compile"})
    assert start() == (TOTAL, set())
    for old, new, more in [
        ("constexpr(1)", "constexpr(2)", 1),
        ("value = 2", "value = 4", 2),
        ("default=4", "default=7", 6),
        ("x * 5", "x * 9", 4),
        ("make(7)", "make(12)", 5),
        ("+ 8", "+ 15", 7),
        ("return 9", "return 17", 8),
        ("floor", "ceil", 1),
    ]:
        assert start(old, new)[0] == TOTAL + more, old
        assert start()[0] == TOTAL


@pytest.mark.parametrize(
    ("extra", "value", "old"), [("loose.value", 3, "value=3"), ("computed(0)", 6, "x + 6")]
)
def test_what_cannot_be_described_is_lowered_again(start, extra, value, old):
    files = FILES | {"k.py": MODULE.replace("EXTRA", extra)}
    start(files=files)
    assert start(files=files) == (TOTAL + value, {"lower"})
    assert start(old, f"{old}0", files)[0] == TOTAL + 10 * value


SCRIPT = """
import sys, numpy as np, tilery
from tilery_compiler.llvm import jit
if sys.argv[1:]:
    jit._prepare = None
x = np.ones(4, np.float32)
for _ in range(3):
    assert tilery.ops.add(x, x).sum() == 8
print(*{"tilery.frontend.lowering", "ml_dtypes"} & set(sys.modules))
"""


def test_processes_share_a_cache_and_a_warm_one_compiles_nothing(tmp_path, command, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    python = [sys.executable, "-c", SCRIPT]
    cold = [subprocess.Popen(python, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in cold] == [0, 0]
    assert subprocess.check_output([*python, "warm"], text=True) == "\n"
    count = len(os.listdir(tmp_path / "cache"))
    assert f"entries  {count}\n" in command("cache")
    assert "entries  0\n" in command("cache --clear")
    assert count and not os.listdir(tmp_path / "cache")


def test_importing_loads_nothing_heavy():
    script = "import sys, tilery; print(*{'numpy', 'llvmlite', 'lark', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
