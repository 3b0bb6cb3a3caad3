import io
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.debugged import bare
from support.specs import refused, write_spec
from support.tile_kernels import python_cell, run


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "interpreter")


@pytest.fixture(params=["0", "1", "none"])
def any_order(request, monkeypatch):
    monkeypatch.setenv("TILERY_SEED", request.param)


def zeros(count):
    return np.zeros(count, np.int32)


def test_the_order_is_shuffled_by_the_seed(tmp_path, monkeypatch):
    kernel = bare(
        tmp_path, "kernel k(n: *i32, y: *i32) { store(y + atomic_add(n, 1), program_id(0)) }"
    )

    def order(seed):
        monkeypatch.setenv("TILERY_SEED", seed)
        kernel[(50,)](zeros(1), y := zeros(50))
        return y.tolist()

    assert order("") == order("0") != order("1")
    assert order("0") != sorted(order("0")) == order("none") == list(range(50))
    with refused("bad-setting", "TILERY_SEED"):
        order("-x")


# Bounds


def test_a_gap_of_a_view(tmp_path, monkeypatch):
    kernel = bare(tmp_path, "kernel k(y: *i32) { store(y + arange(6), 1) }")
    whole = zeros((3, 8))
    with refused("out-of-bounds", "lane [4]", "element 4 of `y`, in a gap", "strides [8, 1]"):
        kernel[(1,)](whole[:, :4])
    assert not whole.any()
    monkeypatch.setenv("TILERY_CHECK", "0")
    kernel[(1,)](whole[:, :4])
    assert whole.sum() == 6
    with refused("out-of-bounds", "element 5 of `y`"):
        kernel[(1,)](zeros(5))


# Races

RACES = {
    "two stores": ("y[0] = p", "writes `y[0]`, which program (", "also writes"),
    "overlapping tiles": ("y[3 * p + arange(4)] = p", "lane [", "`y[3]`"),
    "a neighbour's element": ("y[p] = y[1 - p] + 1", "it here"),
    "an update": ("y[7] += 1", "`y[7]`"),
    "zeroing for atomics": ("if p == 0 { y[2] = 0 }\natomic_add(y[2], 1)", "updates", "`y[2]`"),
    "reading a total": ("atomic_add(y[2], 1)\ny[4 + p] = y[2]", "reads", "`y[2]`"),
    "a store after both read": ("v = y[5]\nif p == 1 { y[5] = v + 1 }", "`y[5]`"),
    "a relaxed flag": (
        'y[p] = 1\nif atomic_add(y[7], 1, sem="relaxed") == 1 { y[6] = y[0] + y[1] }',
        "reads",
    ),
    "a store after the release": (
        "last = atomic_add(y[7], 1) == 1\ny[p] = 1\nif last { y[6] = y[0] + y[1] }",
        "reads",
    ),
    "two locks": (
        "while atomic_cas(y[p], 0, 1) == 1 { }\ny[7] += 1\natomic_xchg(y[p], 0)",
        "`y[7]`",
    ),
}
SAFE = {
    "own elements": ("y[p] += 1\ny[p] *= 2", [2] * 5),
    "one value": ("y[7] = 3\ny[p] = y[7]", [3] * 5 + [0, 0, 3]),
    "atomics": ("atomic_add(y[arange(2)], p)", [10, 10]),
    "a lock": ("while atomic_cas(y[1], 0, 1) == 1 { }\ny[0] += p\natomic_xchg(y[1], 0)", [10]),
    "the last one sums": (
        "y[2 + p] = p\nif atomic_add(y[1], 1) == 4 { y[0] = sum(y[2 + arange(5)]) }",
        [10, 5],
    ),
    "a chain": (
        "while atomic_load(y[1]) != p { }\ny[0] = 2 * y[0] + p\natomic_store(y[1], p + 1)",
        [26, 5],
    ),
}


def racer(folder, body):
    return bare(folder, f"kernel k(inout y: i32[N]) {{\np = program_id(0)\n{body}\n}}")


@pytest.mark.usefixtures("any_order")
@pytest.mark.parametrize("name", RACES)
def test_a_race_is_found_in_any_order(tmp_path, name):
    body, *words = RACES[name]
    with refused("race", "program (0, 0, 0)", "program (1, 0, 0)", "k.tile:", *words):
        racer(tmp_path, body)[(2,)](zeros(8))


@pytest.mark.usefixtures("any_order")
@pytest.mark.parametrize("name", SAFE)
def test_what_is_no_race(tmp_path, name):
    body, expected = SAFE[name]
    racer(tmp_path, body)[(5,)](y := zeros(8))
    assert y[: len(expected)].tolist() == expected


@pytest.mark.usefixtures("any_order")
def test_a_race_for_half_of_an_element(tmp_path):
    text = """
    kernel k(y: *i32, half: i32) {
        if program_id(0) == 0 { store(y + 1, 1) } else { store(y.to(pointer_type(i16)) + half, 9) }
    }"""
    bare(tmp_path, text)[(2,)](zeros(4), 4)
    with refused("race"):
        bare(tmp_path, text)[(2,)](zeros(4), 3)


def test_a_race_through_overlapping_arguments(tmp_path, monkeypatch):
    text = "kernel k(x: i32[N], out y: i32[N]) { y[program_id(0)] = x[program_id(0)] + 1 }"
    kernel, whole = bare(tmp_path, text), zeros(10_000)[::1000]
    kernel[(10,)](whole, whole)
    with refused("race"):
        kernel[(9,)](whole[1:], whole[:-1])
    monkeypatch.setenv("TILERY_CHECK", "off")
    kernel[(9,)](whole[1:], whole[:-1])


# Outputs that nothing wrote


@pytest.mark.parametrize("read", ["y[0, 0] = y[1, 2]", "atomic_add(y[1, 2], 1)"])
def test_a_read_of_an_output(tmp_path, read):
    body = f"y[1, arange(2)] = 1\ny[0, 1] = y[1, 1]\n{read}"
    with refused("unwritten-read", "program (0, 0, 0) reads `y[1, 2]`", "k.tile:4:"):
        bare(tmp_path, f"kernel k(out y: i32[M, N]) {{\n{body}\n}}")[(1,)](zeros((3, 4)).T[::-1])
    for declared in ("out y: i32[M, N] = 0", "inout y: i32[M, N]"):
        bare(tmp_path, f"kernel k({declared}) {{\n{body}\n}}")[(1,)](zeros((3, 4)))


def test_a_read_of_scratch_that_an_earlier_step_skipped(tmp_path):
    kernels = """
    kernel first(out parts: i32[4]) { parts[program_id(0)] = 1 }
    kernel second(parts: i32[4], out y: i32[]) { y[] = sum(parts[arange(4)]) }
    """
    rest = """
    params: {y: "out i32[]", P: const}
    steps:
      - {kernel: first, launch: {grid: P}}
      - {kernel: second, launch: {grid: 1}}
    """
    op = tilery.load(write_spec(tmp_path, kernels, rest))
    assert op(P=4) == 4
    with refused("unwritten-read", "lane [3]", "`parts[3]`"):
        op(P=3)


# Overflow

OFFSETS = {
    "a product": "i * i + arange(4)",
    "a shift": "arange(4) + (i << 16)",
    "widened too late": "i64(i * i) + arange(4)",
    "narrowed": "i32(i64(i) * i) + arange(4)",
    "unsigned": "u32(i) * u32(i)",
    "through a helper and a loop": "walk(i)",
}
WALK = "fn walk(i) {\nat = arange(4)\nfor _ in range(4) { at += i * 16384 }\nreturn at\n}\n"


@pytest.mark.parametrize("name", OFFSETS)
def test_an_offset_that_wraps_back_into_the_array(tmp_path, name):
    kernel = bare(
        tmp_path, f"{WALK}kernel k(y: *i32, i: i32) {{ store(y + ({OFFSETS[name]}), 1) }}"
    )
    with refused("address-overflow", f"element {2**32} of `y`", "program (0, 0, 0)", "^ overflows"):
        kernel[(1,)](zeros(4), 2**16)


@pytest.mark.parametrize(
    "access",
    [
        "store(y + (i * i + 2) % 4, 1)",
        "store(y + (i * i + 2 - i * i), 1)",
        "store(y + (arange(2) * i * i + 2), 1, mask=arange(2) == 0)",
        "store(y + where(i > 0, 2, i * i), i * i + 1)",
    ],
)
def test_wrapping_that_harms_no_address(tmp_path, access):
    bare(tmp_path, f"kernel k(y: *i32, i: i32) {{ {access} }}")[(1,)](y := zeros(4), 2**16)
    assert y.tolist() == [0, 0, 1, 0]


# Print and breakpoint


def test_print(tmp_path, target, capsys):
    text = (
        'kernel k(const N) {\nv = arange(N)\nprint(v, v * 2)\nprint("N is", N, v, "sum", sum(v))\n}'
    )
    bare(tmp_path, text)[(1,)](3)
    assert capsys.readouterr().out.splitlines() == [
        "program (0, 0, 0): k.tile:3: print(v, v * 2): [0, 1, 2] [0, 2, 4]",
        "program (0, 0, 0): N is 3 [0, 1, 2]",
        "program (0, 0, 0): sum 3",
    ]


STOPS = """
kernel k(x: f32[M, N], const BLOCK) {
    v = x[program_id(0), arange(BLOCK)]
    if program_id(0) == 1 {
        breakpoint()
    }
}
"""


@pytest.fixture
def frames(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1)))
    return seen


def test_breakpoint(tmp_path, frames, capsys):
    x = np.arange(6, dtype=np.float32).reshape(3, 2).T[:, ::-1]
    bare(tmp_path, STOPS)[(2,)](x, 4)
    ((frame, names),) = [(frame, frame.f_locals) for frame in frames]
    assert (frame.f_code.co_filename, frame.f_lineno) == (str(tmp_path / "k.tile"), 4)
    assert (names["BLOCK"], names["N"], names["program"]) == (4, 3, (1, 0, 0))
    assert_array_equal(names["v"], np.float32([5, 3, 1, 0]), strict=True)
    assert_array_equal(names["x"], x, strict=True)
    shown = capsys.readouterr().out
    assert "4 |         breakpoint()\n" in shown
    assert "  v = 5.0, 3.0, 1.0, 0.0  (float32[4])\n" in shown
    with tilery.target("cpu"), refused("breakpoint", "k.tile:4:9", "interpreter"):
        bare(tmp_path, STOPS)[(2,)](x, 4)


def test_python_kernels_print_and_stop(frames, capsys):
    cell = """
    @jit
    def k(x, N: tl.constexpr):
        v = tl.load(x + tl.arange(0, N))
        print(v)
        breakpoint()
    """
    run(python_cell(cell)["k"], x=np.int32([7, 8]), N=2)
    assert (frames[0].f_lineno, frames[0].f_locals["v"].tolist()) == (6, [7, 8])
    assert ":5: print(v): [7, 8]\n" in capsys.readouterr().out


def test_pdb_shows_the_kernels_source(tmp_path, monkeypatch):
    import pdb

    output, commands = io.StringIO(), io.StringIO("list\np v.sum() * BLOCK\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))
    bare(tmp_path, STOPS)[(2,)](np.ones((2, 3), np.float32), 4)
    assert "v = x[program_id(0), arange(BLOCK)]" in output.getvalue()
    assert "np.float32(12.0)" in output.getvalue()
