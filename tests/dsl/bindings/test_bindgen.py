import importlib
import inspect
import json
import os
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.gradients import write_pair
from support.specs import write_spec
from tilery import TileryError

SCALE = """
import "lib/helpers.tile"
kernel k(x: T[N], bias: T[N] = none, a: f32 = 2, out y: T[N], const B, const FLIP = false) {
    i = program_id(0) * B + arange(B)
    v = scaled(x[i], a)
    if bias is not none { v += bias[i] }
    y[i] = where(FLIP, -v, v)
}
"""
REST = "types: {T: [f32]}\nlaunch: {grid: cdiv(N, B), constants: {B: 8}}\n"
X = np.float32([1, 2, 3])
HOSTILE = '"""\'\'\' \\n \\N{x} {x} "" é 中 \u202e \x00 \r # fmt: on\nraise SystemExit \n\\"'


@pytest.fixture
def specs(tmp_path):
    (tmp_path / "specs/lib").mkdir(parents=True)
    (tmp_path / "specs/lib/helpers.tile").write_text("fn scaled(v, a) { return v * a }\n")
    return write_spec(tmp_path / "specs", SCALE, REST).parent


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports the package `generated`."""
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("generated")
    for name in [name for name in sys.modules if name.partition(".")[0] == "generated"]:
        del sys.modules[name]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.py")}


def test_bindings_work_without_their_specs(command, specs, imported):
    command("bindgen specs -o generated")
    shutil.rmtree(specs)
    k = imported().k
    assert list(inspect.signature(k).parameters) == ["x", "bias", "a", "y", "B", "FLIP"]
    assert k.__defaults__ == (None, 2)
    assert "x: T[N]." in k.__doc__
    assert_array_equal(k(X), 2 * X)
    y = np.empty_like(X)
    assert k(X, X, 3, y=y, B=2, FLIP=True) is y
    assert_array_equal(y, -4 * X)
    with pytest.raises(TileryError, match="must be 3"):
        k(X, X[1:])


def test_results_and_names_that_no_input_gives(command, tmp_path, imported):
    kernel = """kernel k(a: i32 = 1, b: i32, inout c: i32[], out y: T[N], out z: i32[] = 0) {
        y[program_id(0)] = a + b
        z[] = 5
        c[] = 7
    }"""
    write_spec(tmp_path, kernel, "types: {T: [f32, i8]}\nlaunch: {grid: 1}")
    command("bindgen k.yaml -o generated")
    y, z = imported().k(b=2, c=(c := np.zeros((), np.int32)), N=1, T=np.int8)
    assert (y.tolist(), y.dtype, z, c) == ([3], np.int8, 5, 7)
    with pytest.raises(TileryError, match="needs the argument"):
        imported().k(N=1, T="f32")


def test_bindings_carry_the_backward_op_through_autograd_and_compile(command, specs, imported):
    torch = pytest.importorskip("torch")
    write_pair(specs, "v * v", "2 * v")
    command("bindgen specs/k.yaml -o generated")
    shutil.rmtree(specs)
    k = imported().k
    for function in (torch.compile(lambda x: k(x), fullgraph=True, backend="aot_eager"), k):
        x = torch.tensor(X, requires_grad=True)
        function(x).sum().backward()
        assert x.grad.tolist() == [2, 4, 6]


def test_text_stays_text(command, specs, imported):
    comment = "# " + HOSTILE.replace("\x00", "").replace("\r", "").replace("\n", " \n# ")
    source = write_spec(specs, SCALE + comment, f"{REST}doc: {json.dumps(HOSTILE)}\n")
    quoted = "ours" if sys.platform == "win32" else '"ours"'  # No name there has a double quote.
    source.rename(specs / f"it's {quoted}.yaml")
    command("bindgen specs -o generated")
    module = importlib.import_module(imported().k.__module__)
    assert module._FILES["k.tile"] == SCALE + comment
    assert module.k.__doc__.split()[: len(HOSTILE.split())] == HOSTILE.split()
    assert_array_equal(module.k(X), 2 * X)


def test_the_bytes_depend_on_neither_place_nor_encoding_nor_process(command, specs):
    command("bindgen specs softmax -o one")
    shutil.copytree(specs, "elsewhere/deep")
    for path in Path("elsewhere").rglob("*.*"):
        path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    line = [sys.executable, "-m", "tilery", "bindgen", "softmax", "k.yaml", "-o", "../../two"]
    subprocess.run(line, cwd="elsewhere/deep", env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    assert contents("one") == contents("two")


def test_check_finds_what_is_stale_and_changes_nothing(command, specs):
    assert "_k.py is missing" in command("bindgen specs -o ops --check", 1)
    assert not Path("ops").exists()
    command("bindgen specs add -o ops")
    assert "up to date" in command("bindgen specs add -o ops --check")
    (specs / "lib/helpers.tile").write_text("fn scaled(v, a) { return a * v }\n")
    Path("ops/_mine.py").write_text("kept = True\n")
    before, text = contents("ops"), command("bindgen specs -o ops --check", 1)
    assert "_k.py is stale" in text
    assert "_add.py is obsolete" in text
    assert contents("ops") == before
    command("bindgen specs -o ops")
    assert sorted(contents("ops")) == ["__init__.py", "_k.py", "_mine.py"]


@pytest.mark.parametrize("text", ["", "mine = 1\n", "# {mark}\nmine = 1\n"])
def test_a_file_of_someone_else_is_not_replaced(command, specs, text):
    command("bindgen specs -o ours")
    text = text.format(mark=Path("ours/__init__.py").read_text().splitlines()[0])
    Path("ops").mkdir()
    Path("ops/__init__.py").write_bytes(text.encode())
    assert "foreign-file" in command("bindgen specs -o ops", 1)
    assert contents("ops") == {"__init__.py": text.encode()}


@pytest.mark.parametrize(
    ("op", "parameter"),
    [("class", "a"), ("int", "a"), ("k", "lambda"), ("v2", "a"), ("k", "_call"), ("k", "ﬁ")],
)
def test_a_name_that_python_reserves_is_refused(command, op, parameter):
    Path("k.tile").write_text(f"kernel k({parameter}: f32, out y: f32[]) {{ y[] = 1 }}", "utf-8")
    Path("k.yaml").write_text(
        f"{{version: 1, name: {op}, kernel: k, source: k.tile, launch: {{grid: 1}}}}"
    )
    assert "reserved-name" in command("bindgen k.yaml -o ops", 1)
    assert not Path("ops").exists()


def test_two_specs_of_one_name_are_refused(command, specs):
    shutil.copy(specs / "k.yaml", specs / "again.yaml")
    assert "duplicate-name" in command("bindgen specs -o ops", 1)


def test_the_package_is_marked_as_typed_and_a_mark_of_the_user_s_is_kept(command, specs):
    command("bindgen specs -o ops")
    Path("ops/py.typed").unlink()
    assert "py.typed is missing" in command("bindgen specs -o ops --check", 1)
    Path("ops/py.typed").write_text("partial\n")
    assert "up to date" in command("bindgen specs -o ops")
    assert Path("ops/py.typed").read_text() == "partial\n"


def test_parameters_may_have_the_names_of_the_module_s_imports(command, imported):
    Path("k.tile").write_text(
        "kernel k(v2: f32[N], typing: f32, numpy: f32, out y: f32[N]) {\n"
        "axis i < N\ny[i] = v2[i] * typing + numpy\n}"
    )
    command("bindgen k.tile -o generated")
    assert_array_equal(imported().k(v2=X, typing=2, numpy=1), 2 * X + 1)
    assert typing.get_type_hints(imported().k)["typing"] is float
