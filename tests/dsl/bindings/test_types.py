"""What linters and type checkers make of generated bindings."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilery
from support.specs import COPY, write_spec
from tilery.specfile.library import library_specs

TOOLS = Path(sys.executable).parent
KERNELS = """
kernel count(out y: T[N]) {
    axis i < N
    y[i] = i
}
kernel several(bias: T[N] = none, x: T[N], out y: T[N], out low: bf16[N] = none, out on: bool[N]) {
    axis i < N
    y[i] = x[i]
}
kernel bump(inout x: T[N]) {
    axis i < N
    x[i] += 1
}
"""
#: Each line that ends with `# wrong` must be reported, and no other.
WITH_NUMPY = """
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import ops


class Bare:
    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


class Standard(Bare):
    def __array_namespace__(self, *, api_version: str | None = None) -> object:
        return np


x, ids = np.ones((2, 2), np.float32), np.ones(2, np.int64)
assert_type(ops.softmax(x), NDArray[np.float32])
assert_type(ops.softmax(x=x, y=x, BLOCK=64), NDArray[np.float32])
assert_type(ops.cross_entropy(np.ones((2, 2), np.float16), ids), NDArray[np.float32])
assert_type(ops.embedding(ids, x), NDArray[Any])
assert_type(ops.count(N=3, T=np.int8), NDArray[Any])
assert_type(ops.several(None, x), tuple[NDArray[Any], NDArray[Any] | None, NDArray[np.bool]])
assert_type(ops.softmax(Standard()), Standard)
assert_type(ops.softmax(Bare()), NDArray[Any])
ops.bump(x)
ops.softmax(ops.softmax(x) + 1).no_such_method()  # wrong
ops.softmax("text")  # wrong
ops.softmax([1.0, 2.0])  # wrong
ops.softmax(None)  # wrong
ops.matmul(x, "text")  # wrong
ops.softmax(x, y="text")  # wrong
ops.layer_norm(x, weight="text")  # wrong
ops.layer_norm(x, eps="text")  # wrong
ops.softmax(x, BLOCK="text")  # wrong
ops.count(N=3, T=32)  # wrong
ops.bump("text")  # wrong


def of_any_shape(typed: NDArray[np.float32], untyped: NDArray[Any]) -> None:
    ops.softmax(typed).no_such_method()  # wrong
    ops.softmax(untyped).no_such_method()  # wrong
"""
WITH_PYTORCH = """
from typing import assert_type

import torch
from torch import Tensor

import ops

x = torch.ones(2, 2)
assert_type(ops.softmax(x), Tensor)
assert_type(ops.softmax(x, y=x), Tensor)
assert_type(ops.matmul(torch.nn.Parameter(x), x), Tensor)
assert_type(ops.several(None, x), tuple[Tensor, Tensor | None, Tensor])
assert_type(ops.count(y=x, T=torch.float32), Tensor)
ops.bump(x)
ops.softmax(x).tobytes()  # wrong
ops.matmul(x, "text")  # wrong
"""


@pytest.fixture
def package(command, tmp_path):
    doc = json.dumps('""" \\N{x} é \u202e # fmt: on\n"')
    write_spec(tmp_path, COPY, f"types: {{T: [f32]}}\nlaunch: {{grid: 1}}\ndoc: {doc}")
    Path("own.tile").write_text(KERNELS)
    command(f"bindgen k.yaml own.tile {library_specs()['add'].parent} -o ops")
    # Of Tilery, only the entry points are read: the rest is slow to check, and checked elsewhere.
    Path("tilery/bindings").mkdir(parents=True)
    Path("tilery/__init__.py").touch()
    Path("tilery/bindings/__init__.py").touch()
    for name in ("v1.py", "v2.py"):
        shutil.copy(Path(tilery.__file__).parent / "bindings" / name, "tilery/bindings")


def run(line):
    tool, *words = line.split()
    return subprocess.run([TOOLS / tool, *words], capture_output=True, text=True)


def test_ruff_finds_nothing(package):
    for line in ("check --extend-select B,E,F,N,RUF,UP,W", "format --check"):
        done = run(f"ruff {line} --isolated ops")
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "checker",
    ["mypy --strict --follow-imports=silent --cache-dir=/dev/null", "pyright --pythonpath {}"],
)
def test_type_checkers_report_the_wrong_calls_and_nothing_else(package, checker):
    if checker.startswith("pyright") and not (TOOLS / "pyright").exists():
        pytest.skip("`make test` installs pyright where there is npm")
    uses = {"with_numpy.py": WITH_NUMPY, "with_pytorch.py": WITH_PYTORCH}
    for name, text in uses.items():
        Path(name).write_text(text)
    done = run(f"{checker.format(sys.executable)} ops {' '.join(uses)}")
    reported = set(re.findall(r"(\w+\.py):(\d+):(?:\d+ -)? (?:error|warning)", done.stdout))
    assert reported == {
        (name, str(number))
        for name, text in uses.items()
        for number, line in enumerate(text.split("\n"), 1)
        if line.endswith("# wrong")
    }, done.stdout + done.stderr
