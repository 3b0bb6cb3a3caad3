"""An op whose output overlaps an input gives what it would if it had read its inputs first."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tilery
from support.specs import refused, write_spec
from tilery import ops


@pytest.fixture
def load(tmp_path):
    return lambda kernels, rest: tilery.load(write_spec(tmp_path, kernels, rest))


def copies(op, *args, **kwargs):
    """Checks the call against one on copies of its inputs, and names those that it copied."""
    outputs = {name: v.copy() if isinstance(v, np.ndarray) else v for name, v in kwargs.items()}
    expected = op(*(x.copy() for x in args), **outputs)
    names, _, _, plan = op.dispatcher.prepare(args, kwargs)
    assert_array_equal(op(*args, **kwargs), expected)
    return [names[copy.source] for copy in plan.copies]


def whole(rng, *shape):
    return rng.integers(-9, 10, shape).astype(np.float32)


def test_library_ops_in_place(target, rng):
    x, row = whole(rng, 5, 37), whole(rng, 37)
    assert copies(ops.add, x, x, z=x, BLOCK=32) == []
    assert copies(ops.swiglu, x, x + 1, y=x, BM=2, BN=16) == []
    # The interpreter does not schedule a declared kernel, and so has no code to prove this of.
    assert copies(ops.gelu, x, y=x) == ["x"] * (target == "interpreter")
    for block in (16, 64):
        assert copies(ops.softmax, x, y=x, BLOCK=block) == []
        assert copies(ops.layer_norm, x, row, y=x, BLOCK=block) == []
    assert copies(ops.layer_norm, x, x[2], y=x) == ["weight"]
    square = whole(rng, 40, 40)
    assert copies(ops.transpose, square, y=square, BM=16, BN=16) == ["x"]
    assert copies(ops.matmul, square, square, c=square, BM=16, BN=16, BK=16) == ["a", "b"]


def test_what_one_program_reads_whole_needs_no_copy(target, rng):
    square = whole(rng, 32, 32)
    assert copies(ops.transpose, square, y=square, BM=32, BN=32) == []
    assert copies(ops.matmul, square, square, c=square, BM=32, BN=32, BK=16) == []


def test_random_views_of_one_buffer(load, rng):
    op = load(
        """
        kernel k(x: f32[M, N], out y: f32[M, N]) {
            rows, cols = program_id(0) * 2 + arange(2), program_id(1) * 4 + arange(4)
            y[rows, cols] = x[rows, cols] + 1000
        }""",
        "launch: {grid: [cdiv(M, 2), cdiv(N, 4)]}",
    )

    def view(square, shape):
        for size in shape:
            square = square[:: rng.choice([1, 1, 2, -1])][rng.integers(2) :][:size].T
        return square.T if shape[0] == shape[1] and rng.random() < 0.3 else square

    verdicts = set()
    for _ in range(400):
        square, shape = np.arange(196, dtype=np.float32).reshape(14, 14), rng.integers(1, 7, 2)
        x, y = view(square, shape), view(square, shape)
        verdicts.add((np.shares_memory(x, y), bool(copies(op, x, y=y))))
    assert verdicts == {(False, False), (True, False), (True, True)}


@pytest.mark.parametrize(
    ("body", "grid", "is_copied"),
    [
        ("y[i] = x[i] + 1", "5", False),
        ("y[N - 1 - i] = x[N - 1 - i] + 1", "5", False),
        ("for j in range(p, N, num_programs(0)) { y[j] = x[j] + 1 }", "3", False),
        ("y[i] = x[p * 4 + 3 - arange(4)]", "5", False),
        ("y[i] = x[i] + 1", "[5, 2]", True),
        ("y[i] = x[i - 1]", "5", True),
        ("y[i] = x[i + 1]", "5", True),
        ("y[i] = x[i] + x[0]", "5", True),
        ("y[i] = x[N - 1 - i]", "5", True),
        ("y[i] = x[i32(x[i])]", "5", True),
        ("j = p * 3 + arange(4); y[j] = x[j] + 1", "7", True),
        ("j = minimum(p * 8, N - 8) + arange(8); y[j] = x[j] + 1", "3", True),
        ("j = u8(p * 128); y[j] = x[j] + 1", "3", True),
        ("y[i] = 0; y[i] = x[i] + 1", "5", True),
        ("for j in range(2) { y[i] = x[i] + 1 }", "5", True),
        ("for j in range(0, N, 2) { y[j + arange(4)] = x[j + arange(4)] + 1 }", "1", True),
        ("j = 0; while j < 2 { y[i] = x[i] + 1; j += 1 }", "5", True),
    ],
)
def test_the_proof(load, monkeypatch, body, grid, is_copied):
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    lines = f"p = program_id(0); i = p * 4 + arange(4); {body}".replace("; ", "\n")
    op = load(f"kernel k(x: f32[N], out y: f32[N]) {{\n{lines}\n}}", f"launch: {{grid: {grid}}}")
    x = np.arange(19, -1, -1, dtype=np.float32)
    assert bool(copies(op, x, y=x)) == is_copied


@pytest.mark.parametrize("array", [np.asarray, torch.from_numpy])
def test_a_repeated_call_sees_another_overlap(array):
    places = [(0, 200), (0, 0), (0, 4), (4, 0), (0, 1), (0, 0), (0, 2)]
    for source, target in (pair for pair in places for _ in range(4)):
        x, expected = np.arange(400, dtype=np.float32), np.arange(400, dtype=np.float32)
        a, z = (array(x)[start::2][:90] for start in (source, target))
        assert ops.add(a, a, z=z, BLOCK=16) is z
        expected[target::2][:90] = 2 * expected[source::2][:90]
        assert_array_equal(x, expected)


def test_fills_and_steps(load, target):
    kernels = """
        kernel part(x: f32[N], out parts: f32[P = cdiv(N, 4)]) {
            parts[program_id(0)] = sum(x[program_id(0) * 4 + arange(4)])
        }
        kernel total(parts: f32[P], out y: f32[]) { y[] = sum(parts[arange(4)]) }
        kernel again(x: f32[N], inout y: f32[]) { y[] += x[1] }
    """
    steps = "steps:\n- {kernel: part, launch: {grid: P}}\n- {kernel: total, launch: {grid: 1}}\n"
    params = "params:\n  x: f32[N]\n  y: out f32[]"
    for rest, copied in [
        (f"{params}\n{steps}", []),
        (f"{params} = 0\n{steps}", ["x"]),
        (f"{params}\n{steps}- {{kernel: again, launch: {{grid: 1}}}}", ["x"]),
    ]:
        x = np.arange(10, dtype=np.float32)
        assert copies(load(kernels, rest), x, y=x[1, ...]) == copied


def test_inout_and_two_outputs(load, target):
    op = load(
        """
        kernel k(x: i32[N], inout a: i32[N], out b: i32[N]) {
            a[program_id(0)] += x[N - 1 - program_id(0)]
            b[program_id(0)] = 7
        }""",
        "launch: {grid: N}",
    )
    m = np.int32([[1, 0], [2, 0], [4, 0]])
    op(m[:, 0], m[:, 0], b=m[:, 1])
    assert m.tolist() == [[5, 7], [4, 7], [5, 7]]
    swapped = m.view(m.dtype.newbyteorder())
    for b in (m[:, 0], m.ravel()[2:5], swapped[:, 0]):
        with refused("argument-overlap", "`a`", "`b`"):
            op(m[:, 1], m[:, 0], b=b)
    assert m.tolist() == [[5, 7], [4, 7], [5, 7]]


PYTHON = """
import tilery
import tilery.language as tl

@tilery.jit
def k(x, y, n, pitch, TYPE: tl.constexpr = tl.float32):
    row, cols = tl.program_id(0), tl.arange(0, 8)
    v = tl.load(x + row * pitch + cols, cols < n).to(TYPE)
    tl.store(y + row * n + cols, v + 1, cols < n)
"""


def test_raw_pointers(tmp_path, target, rng):
    (tmp_path / "k.py").write_text(PYTHON)
    (tmp_path / "k.yaml").write_text(
        "version: 1\nname: k\nsource: k.py\nlaunch: {grid: M}\n"
        "bind: {n: N, pitch: 'stride(x, 0)'}\n"
        "params: {x: 'f32[M, N]', y: 'out f32[M, N]'}"
    )
    op, m = tilery.load(tmp_path / "k.yaml"), whole(rng, 8, 5)
    for _ in range(3):
        assert copies(op, m, y=m, TYPE=np.float16) == []
        assert copies(op, m[:4], y=m[4:]) == []
        assert copies(op, m[:4], y=m[1:5]) == ["x"]
        assert copies(op, m[::2], y=m[:4]) == ["x"]
