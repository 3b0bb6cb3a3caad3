"""The benchmark's explicit kernels, at small sizes."""

import pytest

pytest.importorskip("torch")
from benchmarks.explicit.command import launcher
from benchmarks.explicit.rows import ROWS


@pytest.mark.parametrize("name", ROWS)
def test_a_kernel_agrees_with_its_reference(name):
    row = ROWS[name]
    arguments = row.arguments(small=True)
    assert row.fault(row.results(launcher(name), arguments), row.expected(arguments)) is None
