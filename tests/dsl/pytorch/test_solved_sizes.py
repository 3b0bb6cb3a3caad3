import pytest

import tilery
from support.specs import write_spec

torch = pytest.importorskip("torch")

STEPS = """
kernel k(x: f32[M + 1], out y: f32[M]) {
    i = program_id(0)
    y[i] = x[i + 1] - x[i]
}
"""


def test_a_solved_size_stays_dynamic(tmp_path, compile_whole):
    steps = tilery.load(write_spec(tmp_path, STEPS, "launch: {grid: M}"))
    doubled = compile_whole(lambda x: 2 * steps(x))
    for size in (5, 9):
        x = torch.rand(size)
        torch.testing.assert_close(doubled(x), 2 * x.diff())
