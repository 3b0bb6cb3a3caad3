"""The benchmark's declared kernels at small sizes, and the check that guards its figures."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import tilery

pytest.importorskip("torch")
from benchmarks import declared
from benchmarks.declared import command, gradients


@pytest.mark.parametrize("name", declared.ROWS)
def test_a_kernel_agrees_with_its_reference(name):
    row, (op, arguments) = declared.ROWS[name], declared.case(name, small=True)
    expected = row.expected(arguments)
    with tilery.target("interpreter"):
        assert row.fault(row.results(op, arguments), expected) is None


@pytest.mark.parametrize("field", declared.FIELDS)
def test_every_kernel_has_a_row(field):
    names = [row.name for row in declared.FIELDS[field]]
    assert re.findall(r"^kernel (\w+)", declared.source(names[0]).read_text(), re.M) == names


@pytest.mark.parametrize(
    ("result", "right", "passes"),
    [
        (np.float32([1, 2.00001]), np.float64([1, 2]), True),
        (np.float32([1, 2.001]), np.float64([1, 2]), False),
        (np.float32([1, np.nan]), np.float64([1, 2]), False),
        (np.float32([1]), np.float64([1, 1]), False),
        (np.int32([10**6 + 1]), np.int32([10**6]), False),
        (np.uint8([4, 5, 5, 5, 5, 5, 5, 5]), np.uint8([5] * 8), True),
        (np.uint8([3, 5, 5, 5, 5, 5, 5, 5]), np.uint8([5] * 8), False),
        (np.uint8([4, 5, 4, 5, 4, 5, 4, 5]), np.uint8([5] * 8), False),
    ],
)
def test_the_check_allows_only_rounding(result, right, passes):
    assert (declared.ROWS["matmul"].fault([result], [right]) is None) == passes


def test_saved_peers_stand_beside_checked_kernels(tmp_path, monkeypatch):
    right, wrong = (replace(row, sizes=row.small) for row in declared.FIELDS["stats"][:2])
    rows = [right, replace(wrong, reference=lambda a, b: a @ b.T)]
    monkeypatch.setitem(declared.FIELDS, "stats", rows)
    for row in rows:
        monkeypatch.setitem(declared.ROWS, row.name, row)
    # The command changes both for the rest of its process.
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(command, "keep_freed_memory", lambda: None)
    saved = tmp_path / "peers.json"
    saved.write_text(json.dumps({row.name: {"PyTorch": 9.0, "Numba": 7.5} for row in rows}))
    app = typer.Typer()
    app.command()(command.main)
    with tilery.target("interpreter"):
        run = CliRunner().invoke(app, ["stats", "--rounds", "1", "--peers-from", str(saved)])
    assert run.exit_code == 1
    assert re.search(rf"\| {right.name} .*\| Numba +\| +7.50 \| +[\d.]+x", run.output)
    assert re.search(rf"\| {wrong.name} .* failed ", run.output)
    assert re.search(r"\| geometric mean +\| 1 of 2 ", run.output)


@pytest.mark.parametrize(
    "row", [*filter(gradients.is_differentiable, declared.ROWS.values())], ids=lambda row: row.name
)
def test_a_derived_gradient_agrees_with_pytorch(row):
    with tilery.target("interpreter"):
        assert gradients.Passes(row, small=True).fault(declared.op(row.name)) is None


def test_a_wrong_gradient_gets_no_time(monkeypatch):
    row = replace(declared.ROWS["softmax"], sizes=(3, 5))
    monkeypatch.setattr(declared, "op", lambda _: lambda x: 2 * row.pytorch(x))
    result = gradients.measure(row, 1, compiles=False)
    assert "is wrong" in result.fault
    assert list(result.milliseconds) == ["PyTorch"]
