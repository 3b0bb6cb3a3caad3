import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from numpy.testing import assert_array_equal
from traitlets.config import Config

import tilery

X = np.float32([1, 2, 3])
DOUBLE = """
kernel double(x: T[N], out y: T[N]) {
    axis i < N
    y[i] = 2 * x[i]
}
"""
FILL = """
kernel fill(value: f32, out y: f32[N], const BLOCK) {
    y[program_id(0) * BLOCK + arange(BLOCK)] = value
}
"""
SPEC = """
version: 1
name: filled
kernel: fill
source: fill.tile
launch: {grid: "cdiv(N, BLOCK)", constants: {BLOCK: 8}}
"""


class Notebook:
    def __init__(self, shell, capsys):
        self._shell, self._capsys, self.names = shell, capsys, shell.user_ns

    def run(self, cell, *, fails=False):
        """What the cell prints."""
        result = self._shell.run_cell(cell, store_history=True)
        text = re.sub(r"\x1b\[[\d;]*m", "", "".join(self._capsys.readouterr()))
        assert result.success != fails, text
        return text


@pytest.fixture
def notebook(tmp_path, tmp_path_factory, monkeypatch, capsys):
    """Its first cell has loaded the extension."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
    # A shell takes the place of `__main__`.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.user_ns["X"] = X
    (notebook := Notebook(shell, capsys)).run("%load_ext tilery")
    yield notebook
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_a_cell_defines_its_kernels_and_a_later_one_replaces_them(notebook):
    assert notebook.run(f"%%tile{DOUBLE}{FILL}") == ""
    first = notebook.names["double"]
    assert isinstance(first, tilery.Op)
    notebook.names["fill"][(1,)](7, y := np.empty_like(X), BLOCK=4)
    assert_array_equal(y, [7, 7, 7])
    notebook.run(f"%%tile{DOUBLE.replace('2 *', '3 *')}")
    assert_array_equal(notebook.names["double"](X), 3 * X)
    assert_array_equal(first(X), 2 * X)
    assert_array_equal(pickle.loads(pickle.dumps(first))(X), 2 * X)
    assert_array_equal(first.vjp(X)[1](X)["x"], 2 * X)


def test_named_cells_serve_as_files_and_none_is_written(notebook):
    Path("disk.tile").write_text("const TWO = 2\n")
    notebook.run('%%tile twice.tile\nimport "disk.tile"\nfn twice(v) { return TWO * v }')
    notebook.run(
        f'%%tile fill.tile\nimport "twice.tile"{FILL.replace("= value", "= twice(value)")}'
    )
    notebook.run(f"%%tile filled.yaml{SPEC}")
    assert_array_equal(notebook.names["filled"](4, N=20), np.full(20, 8))
    assert [path.name for path in Path().iterdir()] == ["disk.tile"]


@pytest.mark.parametrize("above", ["", "\n\n"])
def test_all_syntax_errors_show_the_cell_s_lines_and_no_traceback(notebook, above):
    broken = DOUBLE.replace("i < N", "i <").replace("2 * x", "2 x")
    text = notebook.run(f"{above}%%tile{broken}", fails=True)
    assert re.findall(r"Cell In\[2\]:(\d)", text) == [str(n + len(above)) for n in (3, 4)]
    assert "y[i] = 2 x[i]" in text
    assert "Traceback" not in text
    assert "double" not in notebook.names


def test_a_mistake_shows_when_its_cell_runs_and_again_at_the_call(notebook):
    text = notebook.run(f"%%tile{DOUBLE.replace('x[i]', 'x[i, i]')}")
    assert "warning[bad-index]" in text
    assert "Cell In[2]:4:16" in text
    assert "Cell In[2]:4:16" in notebook.run("double(X)", fails=True)


def test_all_mistakes_of_a_spec_show_its_cell_s_lines(notebook):
    notebook.run(f"%%tile fill.tile{FILL}")
    broken = SPEC.replace("cdiv(N", "cdiv(M") + "typs: {}\n"
    text = notebook.run(f"%%tile filled.yaml{broken}", fails=True)
    assert sorted(re.findall(r"filled.yaml:(\d)", text)) == ["6", "7"]


def test_the_manual_s_cells(notebook):
    page = (Path(__file__).parents[2] / "docs/guides/editors.md").read_text("utf-8")
    cells = re.findall(r"^```ipython\n(.*?)^```", page, re.M | re.S)
    assert [notebook.run(cell) for cell in cells] == ["", ""]


def test_a_wrong_name_is_refused(notebook):
    assert "not `double`" in notebook.run(f"%%tile double{DOUBLE}", fails=True)


def test_a_python_kernel_needs_no_file(notebook):
    notebook.run(
        "import tilery, tilery.language as tl\n"
        "@tilery.jit\n"
        "def negate(p):\n"
        "    tl.store(p, -tl.load(p))\n"
    )
    notebook.run("y = X.copy(); negate[(1,)](y)")
    assert_array_equal(notebook.names["y"], [-1, 2, 3])
