"""What can be known of the GPU's benchmark without one."""

import re
from pathlib import Path

import pytest

pytest.importorskip("torch")
from benchmarks import declared
from benchmarks.gpu import declared as on_gpu


def test_make_gpu_has_a_part_for_each_field():
    makefile = (Path(__file__).parents[1] / "Makefile").read_text("utf-8")
    assert re.search(r"^FIELDS := (.*)", makefile, re.M)[1].split() == list(declared.FIELDS)


@pytest.mark.parametrize("table", [on_gpu.contests, on_gpu.gradients])
@pytest.mark.parametrize(("factor", "words"), [(1, ""), (2, "is wrong"), (None, "raises")])
def test_only_a_right_kernel_is_timed(monkeypatch, capsys, table, factor, words):
    row = declared.ROWS["softmax"]
    monkeypatch.setattr(declared, "FIELDS", {"learning": [row]})
    monkeypatch.setattr(declared, "op", lambda _: lambda x: factor * row.pytorch(x))
    (contest,) = table(True)
    assert (contest.checked()["Tilery"] is None) == bool(words)
    assert words in capsys.readouterr().err
