"""What declared kernels refuse, with the line and the way out, and the manual's examples."""

import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.declared import lowered, meaning
from support.specs import refused
from support.tile_kernels import run, tile
from tilery import CompileError
from tilery.frontend.tile_names import name_of_builtin, tile_name
from tilery.language.extra import libdevice

X = np.arange(1.0, 8.0) / 8
HELPERS = """
fn peek(t) { t[0] = 1 }
fn loud(a, b) {
    axis k < 2
    return a + b
}
"""


def kernel(body):
    """Its lines are separated by `; `."""
    lines = "\n".join(body.split("; "))
    head = "kernel k(x: f64[N], at: i32[N], out y: f64[N]) {\naxis i < N, j < N"
    return f"{head}\n{lines}\n}}{HELPERS}"


def lower(body):
    return lowered(kernel(body), x=X, at=np.zeros(7, np.int32))


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ("axis k <= N", "syntax", "`axis i < N`"),
        ("axis x < 3", "duplicate-name", "would hide an array"),
        ("axis N < 3", "duplicate-name", "`N`"),
        ("axis i < 3", "duplicate-name", "on line 2"),
        ("axis k < N / 2", "bad-type", "`//`"),
        ("axis k in N", "bad-axis", "`k < N`"),
        ("axis k in range(0, N, N)", "bad-axis", "start + step * k"),
        ("i += 1", "bad-assignment", "`i` is an axis"),
        ("for j in range(3) {}", "bad-assignment", "`j` is an axis"),
        ("y[i] = x[i] * x[j]", "unreduced-axis", "`sum(value, j)`"),
        ("y[0] = x[i] * x[j]", "unreduced-axis", "`sum(value, [i, j])`"),
        ("axis k < i + 1; y[k] = x[i]", "unreduced-axis", "`i`"),
        ("axis k in range(i, i + 2); y[k] = sum(x[k], k)", "unreduced-axis", "`i`"),
        ("h = 0; for t in range(3) { y[t] = h; >h = x[i] }", "unreduced-axis", "`i`"),
        ("y[i + j] = x[i]", "repeated-place", "`i` and `j`"),
        ("y[i // 2] = x[i]", "repeated-place", "`+=`"),
        ("y[i // N] = x[i]", "repeated-place", "`i`"),
        ("y[i % 4] = x[i]", "repeated-place", "`i`"),
        ("axis c < 9; y[8 * i + c] = c", "repeated-place", "`i` and `c`"),
        ("for t in range(N) { y[t + i] = 1 }", "repeated-place", "`t` and `i`"),
        ("y[i] = sum(x[i])", "bad-axis", "`sum(value, i)`"),
        ("y[i] = sum(x[i], 0)", "bad-axis", "`sum(value, i)`"),
        ("y[i] = sum(x[i], i + 1)", "bad-axis", "the name of the axis"),
        ("y[i] = sum(x[i], [i, i])", "bad-axis", "twice"),
        ("y[i] = max(x[i], x[0])", "bad-axis", "`maximum(a, b)`"),
        ("y[i] = argmax(x[i] * j, [i, j])", "bad-axis", "one axis"),
        ("y[i] = sum(x[i], j)", "missing-axis", "along `j`"),
        ("y[i] = mean(x[0], j)", "missing-axis", "`sum(1, j)`"),
        ("for t in range(3) { y[i] += sum(x[t], j) }", "missing-axis", "along `j`"),
        ("for t in range(i) { y[i] += sum(x[t], i) }", "bad-axis", "only some"),
        ("h = 0; for t in range(3) { axis k < t; >h = x[k] }", "bad-axis", "bounds it changes"),
        ("y[i] = reduce(x[i], i, loud)", "bad-combine", "combine function"),
        ("y[i] = y[i - 1]", "read-of-output", "local array"),
        ("y[i] *= 2", "update-of-output", "`inout`"),
        ("x[i] += 1", "read-only", "`inout x`"),
        ("yy[i] = 1", "unknown-name", "`y`"),
        ("t[i] *= 2; >y[i] = t[i]", "unknown-name", "no value to update"),
        ("for k in range(2) { t[i] = 1 }; y[i] = t[i]", "unknown-name", "the loop on line 3"),
        ("t[at[i]] += 1; >y[i] = t[i]", "local-extent", "store zeros first"),
        ("t[i] = 0; t[i * i] = 1; >y[i] = t[i]", "local-extent", "computed index"),
        ("t[i - 1] = 0; y[i] = t[-1]", "bad-index", "`0 - 1`"),
        ("t[i] = 0; y[i] = t[i, j]", "bad-index", "one index for each"),
        ("t[i] = 0; for k in range(2) { t[i + 1] = t[i] }", "local-extent", "before the loop"),
        ("t[i] = 0; for k in range(N) { t[k] = t[k - 1] }", "unsupported", "in a variable"),
        ("t[i] = 0; for k in range(i) { t[i] = t[i - 1] }", "unsupported", "only some indices"),
        ("t[i] = 0; u[i] = 1; if i > 2 { t = u }", "unsupported", "`where`"),
        ("for t in range(3) { assert t < N }", "unsupported", "afterwards"),
        ('y[i] = x[i, border="edge"]', "bad-argument", "'clamp'"),
        ('y[i] = x[i, border="wrap"] else 1', "bad-index", "keep one"),
        ("y[i] = x[i, unchecked=[0]]", "explicit-only", "drop `unchecked`"),
        ('y[i, border="wrap"] = 1', "bad-index", "only a read"),
        ("y[i] = program_id(0)", "explicit-only", "`axis i < N`"),
        ("y[i] = dot(x[i], x[i])", "explicit-only", "sum(a[m, k] * b[k, n], k)"),
        ("y[i] = x[i] @ x[i]", "explicit-only", "sum(a[m, k] * b[k, n], k)"),
        ("atomic_add(y[i], 1)", "explicit-only", "+="),
        ("y[i] = x[i].sort()", "explicit-only", "`sort`"),
        ("y[i] = x[i][None]", "explicit-only", "by the names"),
        ("y[i] = x.strides[0]", "explicit-only", "index the array"),
        ("print(x[i])", "explicit-only", "`out` array"),
        ("breakpoint()", "explicit-only", "`out` array"),
        ("y[i] = u64(i) + -1", "out-of-range", "i64"),
        ("y[i] = x[i] & 1", "bad-type", "bools or integers"),
        ("y[i] = sum(x[i], i, keep_dims=true)", "bad-call", "`keep_dims`"),
    ],
)
def test_errors(body, code, words):
    """Each is on the last line, or on the one before a `>`."""
    with pytest.raises(CompileError) as caught:
        lower(body.replace("; >", "; "))
    found = caught.value.diagnostic
    assert (found.code, found.span.line) == (code, 3 + body.partition("; >")[0].count("; "))
    assert words in f"{found.message} {found.help}"


def test_a_helper_cannot_store_to_its_callers_local_array():
    with refused("bad-assignment", "return that"):
        lower("t[i] = 0; peek(t)")


def test_pointers_are_refused():
    with refused("explicit-only", "p: f32[N]"):
        lowered("kernel k(p: *f32) { axis i < 3 }", p=np.zeros(3, np.float32))


def test_only_an_axis_statement_of_its_own_makes_a_kernel_declared():
    assert tile("kernel k() { if true { axis i < 3 } }").is_declared
    explicit = f"kernel k(out y: f64[]) {{ y[] = loud(1, 2) }}{HELPERS}"
    assert not tile(explicit).is_declared
    with refused("axis-in-explicit", "`k`"):
        run(explicit, y=np.zeros(()))


def test_axis_is_still_a_name():
    text = (
        "kernel axis(axis: i32, out y: i32[2]) {\naxis += 1\naxis out < 2\ny[out] = axis * out\n}"
    )
    assert_array_equal(meaning(text, axis=4), [0, 5])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("v = x[i]; for _ in static_range(5000) { v = v * v }", "chain of operations"),
        ("v = i; for _ in static_range(900) { v += j }; y[i] = x[v]", "Python's stack"),
        ("for _ in static_range(5000) { axis k < 2 }", "number of axes"),
        ("for k in static_range(5000) { t[k] = 1 }; y[i] = t[i]", "stores to `t`"),
    ],
)
def test_limits(body, words, request):
    # Inductor raises the limit for the rest of the process.
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)
    with refused("limit", words):
        lower(body)


def test_values_that_are_used_twice_are_visited_once():
    body = "c = i > 1; m = i; for _ in static_range(60) { c = c & c; m = minimum(m, m + 1) }; "
    body += "t[m] = 2; if c { y[i] = t[i] }"
    assert_array_equal(meaning(kernel(body), x=X, at=np.zeros(7, "i")), [0, 0, 2, 2, 2, 2, 2])


def test_a_finished_loop_can_be_reduced_under_a_condition():
    body = "s = 0; for k in range(i) { s += k }; if i > 4 { y[i] = sum(s, i) }"
    assert_array_equal(meaning(kernel(body), x=X, at=np.zeros(7, "i")), [0] * 5 + [35, 35])


@pytest.mark.parametrize(
    "call",
    [
        "erfinv(v)", "libdevice.jn(2, v)", "hypot(v, 2)", "pow(v, 2.5)", "pow(v, 3)", "ilogb(v)",
        "scalbn(v, i)", "mul24(i32(i), 3)", "int2float_rn(i32(i))", "float2int_rd(f32(v * 9))",
        "isnan(v)", "div_rn(v, 3)", "umulhi(u32(i) << 29, 9)", "randn(7, i)", "fmod(v, 0.25)",
        "philox(1, i32(i), 0, 0, 0)[1]", "swizzle2d(i, 1, N, 4, 2)[0]", "libdevice.abs(-v)",
        "maximum(v, nan, PropagateNan.ALL)", "zeros_like(v)", "v.logical_and(i)",
    ],
)  # fmt: skip
def test_built_ins_mean_what_they_do_in_explicit_kernels(call):
    text = f"kernel k(x: f64[N], out y: f64[N]) {{\nINDEX\nv = x[i]\ny[i] = {call}\n}}"
    run(text.replace("INDEX", "i = i64(arange(7))"), x=X, y=(expected := np.zeros(7)), N=7)
    assert_allclose(meaning(text.replace("INDEX", "axis i < N"), x=X), expected, 1e-14)


def test_every_function_of_libdevice_can_be_named():
    for function in (getattr(libdevice, name) for name in libdevice.__all__):
        first, _, second = name_of_builtin(function).partition(".")
        assert (getattr(tile_name(first), second) if second else tile_name(first)) is function


def test_the_manuals_examples():
    page = (Path(__file__).parents[3] / "docs/reference/declared.md").read_text("utf-8")
    examples = {tile(text).name: text for text in re.findall(r"```tile\n(.*?)```", page, re.S)}
    normed = meaning(examples["layer_norm"], x=X[None], weight=X, eps=0.0)
    assert_allclose(normed, [(X - X.mean()) / X.std() * X], atol=1e-15)
    shares = meaning(examples["normalise_segments"], starts=np.int32([0, 2, 7]), x=X)
    assert_allclose(shares, X / np.repeat([X[:2].sum(), X[2:].sum()], [2, 5]))
    image = np.uint8(np.arange(12).reshape(3, 4) * 23)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3))
    assert_array_equal(meaning(examples["blur"], image=image), windows.sum((2, 3)) // 9)
    once = np.convolve(X, [0.25, 0.5, 0.25], "same")
    twice = np.convolve(once, [0.25, 0.5, 0.25], "same")
    assert_allclose(meaning(examples["diffuse"], x=X, steps=2), twice)
