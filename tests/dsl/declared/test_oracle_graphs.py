"""The oracle on graphs that are built by hand, so that the front end has no part in them."""

import inspect
import tracemalloc

import numpy as np
import pytest

import tilery
from tilery.declared import graph as g
from tilery.declared.oracle import evaluate, scopes
from tilery_compiler.diagnostics import KernelError, Source, Span
from tilery_compiler.ir.types import DTYPES, F32, I64

SPAN = Span(Source("test"), 1, 1)
TYPES = {dtype.numpy_name: dtype for dtype in DTYPES.values()}
i, j, k, trip = map(g.Axis, ["i", "j", "k", "trip"])


@pytest.fixture(params=[1, 7, scopes.BLOCK])
def any_block(request, monkeypatch):
    monkeypatch.setattr(scopes, "BLOCK", request.param)


class Call:
    def __init__(self):
        self.arrays = {}

    def array(self, x):
        name = f"x{len(self.arrays)}"
        self.arrays[name] = x
        return g.Array(name, TYPES[x.dtype.name], tuple(map(g.const, x.shape)), "inout")

    def read(self, x, *indices):
        return g.Read(self.array(x), indices)

    def run(self, y, *stores, assertions=()):
        evaluate(g.Graph("k", SPAN, {self.array(y): stores}, assertions), self.arrays, {})
        return y

    def result(self, value, **sizes):
        ranges = [below(g.Axis(name), size) for name, size in sizes.items()]
        y = np.zeros(tuple(sizes.values()), value.dtype.numpy)
        return self.run(y, store([each.axis for each in ranges], value, ranges))


def below(axis, stop):
    return g.Range(axis, g.ZERO, stop if isinstance(stop, g.Node) else g.const(stop))


def store(indices, value, ranges, adds=False, loops=()):
    return g.Store(tuple(indices), value, tuple(ranges), g.TRUE, adds, loops, SPAN)


def reduced(kind, operand, *ranges, guard=g.TRUE):
    return g.Reduce(kind, (operand,), ranges, guard)


def plus(x, number):
    return g.apply("+", x, g.const(number, x.dtype))


def numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def test_a_product_does_not_hold_all_its_terms():
    call, a, b = Call(), numbers(200, 300), numbers(300, 250)
    value = reduced("sum", g.apply("*", call.read(a, i, k), call.read(b, k, j)), below(k, 300))
    tracemalloc.start()
    found = call.result(value, i=200, j=250)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(found, a @ b)
    assert peak < 200 * 300 * 250


@pytest.mark.usefixtures("any_block")
def test_nothing_outside_loaded_bounds_reaches_a_result():
    call, x = Call(), numbers(20, 3)
    starts, stops = np.array([1, 9, 5, 12]), np.array([4, 7, 5, 19])
    x[[0, 4, 8, 11, 19]] = np.nan
    rows = g.Range(j, call.read(starts, i), call.read(stops, i))
    found = call.result(reduced("sum", call.read(x, j, k), rows), i=4, k=3)
    assert np.array_equal(found, [x[a:b].sum(0) for a, b in zip(starts, stops, strict=True)])


@pytest.mark.usefixtures("any_block")
def test_extremes_skip_nan_and_the_first_wins():
    x = np.array([[np.nan, 2, 2], [np.nan] * 3, [np.nan, -np.inf, -np.inf], [1, 2, 3]], np.float32)
    for kind, expected in ("argmax", [1, 0, 1, -1]), ("max", [2] + [-np.inf] * 3):
        call = Call()
        value = reduced(kind, call.read(x, i, j), below(j, 3), guard=g.apply("<", i, g.const(3)))
        assert call.result(value, i=4).tolist() == expected


@pytest.mark.usefixtures("any_block")
@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_ragged_scan_keeps_its_order(is_reversed):
    call, x = Call(), numbers(6, 6)
    a, b = (g.Variable(F32, name, 0) for name in "ab")
    first_nonzero = g.Combiner((a, b), (g.apply("where", g.apply("!=", a, g.const(0, F32)), a, b),))
    row = below(j, plus(i, 1))
    value = g.Scan(first_nonzero, (call.read(x, i, j),), row, g.TRUE, j, is_reversed)
    expected = np.zeros_like(x)
    for r in range(6):
        held = 0
        for c in range(r + 1)[:: -1 if is_reversed else 1]:
            expected[r, c] = held = held or x[r, c]
    found = call.run(np.zeros_like(x), store([i, j], value, [below(i, 6), row]))
    assert np.array_equal(found, expected)


@pytest.mark.usefixtures("any_block")
def test_a_loop_reduces_along_its_variable():
    call, x = Call(), numbers(4, 5)
    v = g.Variable(F32, "v", 0, (i, j, trip))
    following = g.apply("-", v, reduced("sum", v, below(j, 5)))
    bounds, ranges = (g.ZERO, g.const(3), g.ONE), (below(i, 4), below(j, 5))
    loop = g.Loop(trip, bounds, (v,), (call.read(x, i, j),), (following,), ranges)
    found = call.result(g.Final(loop, 0), j=5, i=4)
    for _ in range(3):
        x = x - x.sum(1, keepdims=True)
    assert np.array_equal(found, x.T)


@pytest.mark.usefixtures("any_block")
def test_a_while_and_its_stores_end_element_by_element():
    call = Call()
    again, n = g.Variable(g.TRUE.dtype, "again", 0, (i, trip)), g.Variable(I64, "n", 0, (i, trip))
    nexts = g.apply("<", plus(n, 2), i), plus(n, 2)
    loop = g.Loop(trip, (), (again, n), (g.apply("<", g.ZERO, i), g.ZERO), nexts, (below(i, 6),))
    assert call.result(g.Final(loop, 1), i=6).tolist() == [0, 2, 2, 4, 4, 6]
    counts = store([n], g.ONE, loop.ranges, adds=True, loops=(loop,))
    assert call.run(np.zeros(7, np.int64), counts).tolist() == [5, 0, 3, 0, 1, 0, 0]


def test_reads_come_before_stores_and_sums_round_once():
    call, x = Call(), np.arange(5, dtype=np.float32)
    call.run(x, store([plus(i, 1)], call.read(x, i), [below(i, 5)]))
    assert x.tolist() == [0, 0, 1, 2, 3]
    ones = store([], g.const(1, F32), [below(i, 4000)], adds=True)
    assert call.run(np.array(96, np.float16), ones) == 4096


def test_a_failed_assertion_writes_nothing():
    y, fails = np.zeros(2, np.int64), g.Assertion(g.FALSE, "too short", SPAN)
    with pytest.raises(KernelError, match="too short") as caught:
        Call().run(y, store([i], g.ONE, [below(i, 2)]), assertions=(fails,))
    assert caught.value.diagnostic.code == "assertion"
    assert not y.any()


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize(
    ("function", "mode"), [("clamped", "edge"), ("wrapped", "wrap"), ("mirrored", "reflect")]
)
def test_borders_are_those_of_numpy(function, mode, size):
    found = Call().result(g.apply(function, plus(i, -11), g.const(size)), i=size + 22)
    assert np.array_equal(found, np.pad(np.arange(size), 11, mode))


@pytest.mark.parametrize(
    ("function", "call_text", "types"),
    [
        ("tanh", "tanh(a[i])", "f"),
        ("libdevice.j0", "libdevice.j0(a[i])", "f"),
        ("libdevice.jn", "libdevice.jn(n[i], a[i])", "if"),
        ("fmod", "fmod(a[i], a[i])", "ff"),
        ("rand", "rand(7, n[i])", "7i"),
    ],
)
def test_built_ins_give_the_bits_of_explicit_kernels(function, call_text, types, tmp_path):
    a, n = numbers(40) * 2.7, np.arange(40, dtype=np.int32)
    path, expected = tmp_path / "k.tile", np.zeros(40, np.float32)
    path.write_text(
        inspect.cleandoc(f"""
        kernel k(a: f32[N], n: i32[N], out y: f32[N]) {{
            i = arange(40)
            y[i] = {call_text}
        }}""")
    )
    with tilery.target("interpreter"):
        tilery.load(path).k[(1,)](a, n, expected)
    call = Call()
    given = {"f": call.read(a, i), "i": call.read(n, i), "7": 7}
    found = call.result(g.Apply(F32, function, tuple(given[each] for each in types)), i=40)
    assert np.array_equal(found, expected, equal_nan=True)
