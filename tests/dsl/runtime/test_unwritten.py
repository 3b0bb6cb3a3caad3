"""An op never returns memory that nothing wrote, and pays for that only where it must."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tilery
from support.specs import refused, write_spec
from tilery.plan import outputs
from tilery.plan.dry_run import plan_sample
from tilery.plan.plan import Fill
from tilery.plan.samples import Sample
from tilery.specfile.library import library_specs
from tilery_compiler.analysis.coverage import Box, Gaps, gaps

X = np.arange(1, 71, dtype=np.float32).reshape(7, 10)
AT = np.int32([3, 1, 4])
HEAD = "kernel k(x: f32[M, N], at: i32[3], out y: f32[M, N]) { p = program_id(0); j = arange(4); "


@pytest.fixture(autouse=True)
def old_memory(monkeypatch):
    """New arrays hold -1, where they might hold anything."""
    empty = np.empty

    def used(*args, **kwargs):
        array = empty(*args, **kwargs)
        array[...] = -1 if array.dtype == np.float32 else array
        return array

    monkeypatch.setattr(np, "empty", used)


def load(folder, body, grid):
    kernel = (HEAD + body + " }").replace("; ", "\n")
    return tilery.load(write_spec(folder, kernel, f"launch: {{grid: {grid}}}"))


def fills(op, target="cpu", case=None, **sizes):
    spec = op.dispatcher.spec
    sample = Sample(spec, target[:4].rstrip(":"), sizes, case or {})
    plan, _ = plan_sample(spec, sample, op.dispatcher.variants, target)
    assert plan.refuse is None
    return sum(isinstance(action, Fill) for action in plan.actions)


def copy(indices):
    return f"y[{indices}] = x[{indices}]"


ROW = "for s in range(0, N, 4) { " + copy("p, s + j") + " }"

COVERED = [
    (copy("p, program_id(1) * 4 + j"), "[M, 3]"),
    (copy("p * 4 + j, program_id(1) * 4 + j"), "[2, 3]"),
    (copy("p // 3, p % 3 * 4 + j"), "[3 * M]"),
    (copy("M - 1 - p, N - 1 - arange(16)"), "[M]"),
    (copy("p, 2 * arange(8)") + "; " + copy("p, 2 * arange(8) + 1"), "[M]"),
    (copy("p, program_id(1) * 3 + j"), "[M, 3]"),
    ("c = arange(16); y[p, c, mask=c < 5] = x[p, c]; y[p, c, mask=c >= 5] = x[p, c]", "[M]"),
    (ROW, "[M]"),
    ("for r in range(p, M, num_programs(0)) { " + copy("r, arange(16)") + " }", "[2]"),
    ("for s in range(N - 1, -1, -1) { " + copy("p, s") + " }", "[M]"),
    ("c = j; for s in range(3) { " + copy("p, c") + "; c += 4 }", "[M]"),
    ("if p >= M { return }; " + ROW, "[M + 5]"),
    (ROW + "; for s in range(0, N, 4) { y[p, s + j] = y[p, s + j] * 1 }", "[M]"),
    ("if p >= M { return }; " + ROW + "; y[p, j] = y[p, j] * 1", "[M + 5]"),
    ("if at[0] > p { " + ROW + " } else { " + ROW + " }", "[M]"),
]


@pytest.mark.parametrize(("body", "grid"), COVERED)
def test_a_covered_output_is_not_filled(tmp_path, body, grid):
    op = load(tmp_path, body, grid)
    assert fills(op, M=7, N=10) == 0
    with tilery.target("interpreter" if "* 3 + j" not in body else "cpu"):
        assert_array_equal(op(X, AT), X)


@pytest.mark.parametrize(
    ("body", "grid", "missed", "first"),
    [
        (copy("p, program_id(1) * 4 + j"), "[M, N // 4]", 14, [0, 8]),
        (copy("p, program_id(1) * 4 + j"), "[M, N // 16]", 70, [0, 0]),
        (copy("p, program_id(1) * 5 + j"), "[M, 2]", 14, [0, 4]),
        (copy("p, arange(8)"), "[M]", 14, [0, 8]),
        (copy("p, 2 * arange(8)"), "[M]", 35, [0, 1]),
        (ROW, '["min(M, 6)"]', 10, [6, 0]),
        ("if p != 2 { " + ROW + " }", "[M]", 10, [2, 0]),
        ("c = arange(16); y[p, c, mask=c <= p] = 1", "[M]", 42, [0, 1]),
    ],
)
def test_a_launch_that_misses_elements_is_refused(tmp_path, target, body, grid, missed, first):
    op = load(tmp_path, body, grid)
    for x in (X, X, X, X, torch.from_numpy(X)):
        with refused("unwritten-output", f"{missed} of the 70 elements of `y`", f"is {first}"):
            op(x, AT)
    # An array that the caller passes keeps them.
    y = op(X, AT, y=np.full_like(X, 99))
    assert (y == 99).sum() == missed


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[at[j], 0] = 5", [1, 3, 4]),
        ("y[j, 0, mask=x[0, j] > 2] = 5", [2, 3]),
        ("if at[0] == 3 { y[1, 0] = 5 }", [1]),
        ("if at[0] == 3 { y[1, 0] = 5 } else { y[2, 0] = 5 }", [1]),
        ("for r in range(at[0]) { y[r, 0] = 5 }", [0, 1, 2]),
        ("r = 0; while r < 2 { y[r, 0] = 5; r += 1 }", [0, 1]),
        ("y[j * j % 7, 0] = 5", [0, 1, 2, 4]),
    ],
)
def test_what_may_be_unwritten_is_zero(tmp_path, target, body, expected):
    op, wanted = load(tmp_path, body, "[1]"), np.zeros_like(X)
    wanted[expected, 0] = 5
    for _ in range(4):
        assert_array_equal(op(X, AT), wanted)


@pytest.mark.parametrize(
    "loop",
    [
        "o = 0; for r in range(5) { y[o + j, mask=j < r] = 1; o += r }",
        "n, o = 1, 0; for r in range(4) { m = n; n += 1; y[o + j, mask=j < m] = 1; o += m }",
    ],
)
def test_an_offset_whose_step_grows_is_not_taken_for_a_gap(tmp_path, loop):
    kernel = f"kernel k(x: f32[N], out y: f32[N]) {{ j = arange(4); {loop} }}".replace("; ", "\n")
    assert_array_equal(tilery.load(write_spec(tmp_path, kernel, "launch: {grid: 1}"))(X[0]), 1)


def test_atomics_start_from_zero(tmp_path):
    op = load(tmp_path, "atomic_add(y[at[j], 0], 5)", "[2]")
    with tilery.target("cpu"):
        assert op(X, AT)[:, 0].tolist() == [0, 10, 0, 10, 10, 0, 0]


def test_branches_that_store_alike_in_different_programs_are_not_sure(tmp_path):
    whole = copy("arange(8), arange(16)")
    body = f"if at[p] == 1 {{ if p == 0 {{ {whole} }} }} else {{ if p == 1 {{ {whole} }} }}"
    assert_array_equal(load(tmp_path, body, "[2]")(X, AT), 0)


PYTHON = """
import tilery
import tilery.language as tl

@tilery.jit
def k(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < n) + {more}, i < n)
"""
PYTHON_SPEC = """version: 1
name: k
source: k.py
params: {{x: "f32[N]", y: "out f32[N]"}}
bind: {{n: N}}
launch: {{grid: "{grid}", constants: {{BLOCK: 4}}}}
"""


def python_op(folder, grid, more="0"):
    (folder / "k.py").write_text(PYTHON.format(more=more))
    (folder / "k.yaml").write_text(PYTHON_SPEC.format(grid=grid))
    return tilery.load(folder / "k.yaml")


def test_a_python_kernel_that_covers_its_output(tmp_path):
    assert fills(python_op(tmp_path, "cdiv(N, 4)"), N=10) == 0


def test_a_python_kernel_that_misses_some(tmp_path):
    with refused("unwritten-output", "2 of the 10"):
        python_op(tmp_path, "N // 4")(X[0])


def test_an_output_that_is_read_first_starts_as_zeros(tmp_path):
    op = python_op(tmp_path, "cdiv(N, 4)", "tl.load(y + i, i < n)")
    with tilery.target("cpu"):
        assert_array_equal(op(X[0]), X[0])


@pytest.mark.parametrize(
    "body",
    [
        "y[p, 0] = x[p, 0]; for s in range(1, N) { y[p, s] = y[p, s] + x[p, s] }",
        "for s in range(N) { y[p, s] = x[p, s]; y[p, s] = y[p, s] + y[p, s + 1] }",
        "y[p, 0] = 0; c = arange(16); atomic_add(y[p, c], x[p, c]); y[p, c] = y[p, c]",
        "c = arange(16); if at[0] < 0 { y[p, c] = 1 }; y[p, c] = y[p, c] + x[p, c]",
    ],
)
def test_an_output_that_is_read_before_all_is_stored_starts_as_zeros(tmp_path, body):
    with tilery.target("cpu"):
        assert_array_equal(load(tmp_path, body, "[M]")(X, AT), X)


def test_scratch_that_is_partly_written_starts_as_zeros(tmp_path):
    kernels = """
        kernel first(x: f32[N], out t: f32[N]) { t[arange(4)] = x[arange(4)] }
        kernel second(t: f32[N], out y: f32[N]) { y[arange(16)] = t[arange(16)] }"""
    rest = """
        params: {x: "f32[N]", y: "out f32[N]"}
        steps: [{kernel: first, launch: {grid: 1}}, {kernel: second, launch: {grid: 1}}]"""
    with tilery.target("cpu"):
        y = tilery.load(write_spec(tmp_path, kernels, rest))(X[0])
    assert y.tolist() == [1, 2, 3, 4, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("name", library_specs())
def test_the_library_needs_no_fill(name, target, monkeypatch):
    op = getattr(tilery.ops, name)
    case = op.dispatcher.spec.test.cases[0]
    counted = fills(op, target, case)
    monkeypatch.setattr("tilery.plan.planner.guard_new_arrays", lambda *_: None)
    assert counted == fills(op, target, case)


def test_a_second_process_finds_the_slice_on_disk(tmp_path, monkeypatch):
    with tilery.target("cpu"):
        load(tmp_path, ROW, "[M]")(X, AT)
        outputs._analyses.clear()
        monkeypatch.setattr("tilery_compiler.passes.slicing.write_slice", None)
        assert_array_equal(load(tmp_path, ROW, "[M]")(X, AT), X)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data())
def test_gaps_agree_with_marking_every_element(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    marked, boxes = np.zeros(shape, np.int16), []
    for _ in range(data.draw(st.integers(1, 6))):
        lows = [data.draw(st.integers(0, size - 1)) for size in shape]
        highs = [data.draw(st.integers(low + 1, n)) for low, n in zip(lows, shape, strict=True)]
        marked[tuple(map(slice, lows, highs))] = 1
        counts = np.subtract(highs, lows)[:, None]
        boxes.append(Box(np.array([np.dot(lows, marked.strides)]), 2, marked.strides, counts))
    missed = np.flatnonzero(marked == 0)
    assert gaps(boxes, marked.size, 2) == Gaps(len(missed), *missed[:1])
