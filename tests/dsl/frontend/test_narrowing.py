"""`.tile` loses neither a float's precision nor an index's high bits."""

import math

import numpy as np
import pytest

from support.tile_kernels import lowered, python_cell, run
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.types import DTYPES, F64

HELPERS = """
fn scaled(v, by = 0.1) { by *= 3; return v * by }
fn as_type(number, T) { return number.to(T) }
fn either(c) { if c { return 0.1 }; return 0.2 }
"""


def kernel(parameters, body):
    return f"{HELPERS}kernel k({parameters}) {{ i = arange(4); {body} }}".replace("; ", "\n")


def floats(body, dtype):
    source, y = kernel("x: T[N], out y: T[N]", body), np.zeros(3, dtype)
    element = DTYPES[f"f{8 * y.itemsize}"]
    return run(source, x=np.ones(3, dtype), y=y, N=np.int64(3), T=element), y


UNTYPED = {
    "y[i] = x[i] * sqrt(2.0)": 2**0.5,
    "y[i] = x[i] * (1 / N)": 1 / 3,
    "y[i] = i / N": 2 / 3,
    "y[i] = where(x[i] > 0, 0.1, 0.2)": 0.1,
    "c = 0.1; y[i] = x[i] * c": 0.1,
    "a, b = 0.1, 0.7; y[i] = a * b": 0.07,
    "y[i] = exp(1.0) + log(2) * x[i]": math.e + math.log(2),
    "y[i] = 4 * atan(1.0)": math.pi,
    "y[i] = tanh(-i / N)": math.tanh(-2 / 3),
    "y[i] = (i * 0.1)[:, None].T[0]": 0.2,
    "y[i] = sum(i * 0.1)": 0.6,
    "s = 0.0; for j in range(N) { s += x[j] / 7 }; y[i] = s": 3 / 7,
    "t = 0.0; for j in range(N) { t += 0.1 }; y[i] = t": 0.3,
    "s = -inf; if N > 1 { s = 1.0 * f32(0) + x[0] / 3 }; y[i] = s": 1 / 3,
    "y[i] = scaled(x[i])": 0.3,
    "y[i] = as_type(0.1, T)": 0.1,
    "y[i] = either(N > 1)": 0.1,
    "y[i] = x[i + 1] else 1 / N": 1 / 3,
    "y[i] = full([4], 1 / N, T)": 1 / 3,
    "y[i] = T(1 / N)": 1 / 3,
}


@pytest.mark.parametrize("body", UNTYPED)
def test_constants_and_sizes_have_the_kernels_precision(body):
    assert floats(body, np.float64)[1][2] == pytest.approx(UNTYPED[body], rel=1e-14)
    for dtype in (np.float32, np.float16):
        function, y = floats(body, dtype)
        assert y[2] == pytest.approx(UNTYPED[body], rel=4 * float(np.finfo(dtype).eps))
        assert all(value.element is not F64 for op in function.body.walk() for value in op.results)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] = f32(1 / N)", np.float32(1 / 3)),
        ("c = 0.1; y[i] = f32(x[i]) * c", np.float32(0.1)),
        ("s = 0.1; for j in range(N) { s *= f32(x[j]) }; y[i] = s", np.float32(0.1)),
        ("s = f32(1); if N > 1 { s = 0.1 }; y[i] = s", np.float32(0.1)),
        ("s = 0.0; for j in range(N) { s += x[j] / 3 }; y[i] = s / 3 * f32(1)", 1 / 3),
        ("c = 1.0; y[i] = c.to(i32, bitcast=true) + float_as_int(c)", 2 * 0x3F800000),
        ("y[i] = 10000.0 ** (-i / N)", pytest.approx(10000 ** (-2 / 3), rel=1e-14)),
        ("y[i] = (i + 2**24) / 1 > 2**24 + 1.5", 1),
    ],
)
def test_floats_in_an_f64_kernel(body, expected):
    assert floats(body, np.float64)[1][2] == expected


def test_an_f32_kernel_that_sums_in_f64():
    x, y = np.ones(3, np.float32), np.zeros((), np.float64)
    body = "s = 0.0; for j in range(3) { s += f64(x[j]) * sqrt(2.0) }; y[] = s"
    run(kernel("x: f32[3], out y: f64[]", body), x=x, y=y)
    assert y == pytest.approx(3 * 2**0.5, rel=1e-15)


def test_python_kernels_keep_f32_constants():
    y = np.zeros(1)
    run(python_cell("@jit\ndef k(y):\n c = 0.1\n tl.store(y, c)")["k"], y=y)
    assert y[0] == np.float32(0.1)


def read(body, target="interpreter"):
    """`x` holds 9 at each of 2**33 places, and `step` is 2**30."""
    y, x = np.zeros(4, np.int32), np.broadcast_to(np.uint8(9), 2**33)
    source = kernel("x: u8[N], at: i32[4], step: i32, out y: i32[4]", body)
    at = np.int32([0, 1, 2, 3])
    run(source, target=target, x=x, at=at, step=np.int32(2**30), y=y, N=np.int64(x.size))
    return y.tolist()


@pytest.mark.parametrize("target", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    "body",
    [
        "y[i] = x[i * 2**30]",
        "j = i * step; y[i] = x[j, mask=j >= 0]",
        "y[i] = x[at[i] * 2**30 + i]",
        "y[i] = x[program_id(0) + (i << 30)]",
        "y[i] = x[i * step % N // 2 * 2]",
        "y[i] = x[where(i > 0, scaled(i, step // 2), 0) & ~3]",
        "for r in range(4) { y[r] = x[r * step] }",
        "j = i; for r in range(3) { j += step }; y[i] = x[j]",
        "j = 0; while j <= 3 * i64(step) { y[j // step] = x[j]; j += step }",
        "j = i; if step > 0 { j *= step }; y[i] = x[j]",
        "for j in range(0, 4 * step, step) { y[j // step] = x[j] }",
    ],
)
def test_an_index_does_not_wrap(body, target):
    assert read(body, target) == [9] * 4


def test_stored_products_and_hashes_still_wrap():
    product = np.arange(4, dtype=np.int32) * 2**30
    assert read("j = i * step; y[i] = j + x[j]") == (product + 9).tolist()
    hashed = np.arange(4, dtype=np.int32) * 1103515245
    for bucket, expected in {
        "(h % 3 + 3) % 3": hashed % 3,
        "abs(h) % 3": abs(hashed) % 3,
        "(h >> 30) & 3": (hashed >> 30) & 3,
    }.items():
        assert read(f"h = at[i] * 1103515245; y[i] = at[{bucket}]") == expected.tolist()


def test_an_index_that_cannot_wrap_stays_narrow():
    source = kernel("x: f32[N], out y: f32[N]", "y[i] = x[2 * i + 1]")
    function, _ = lowered(source, x=np.ones(3, "f4"), y=np.ones(3, "f4"), N=np.int64(3))
    sums = [op.result.element.bits for op in function.body.walk() if op.kind is ops.ADD]
    assert sums == [32]


def test_a_negative_literal_counts_from_the_end():
    x, y = np.float32([[1, 2, 3], [4, 5, 6]]), np.zeros(4, np.float32)
    body = "y[-1] = x[-1, -3]; y[0] = x[0, -4]; for j in static_range(2) { y[j + 1] = x[0, j - 1] }"
    run(kernel("x: f32[2, 3], out y: f32[4]", body), x=x, y=y)
    assert y.tolist() == [0, 0, 1, 4]


@pytest.mark.parametrize("index", ["LAST", "-K", "-K - 1"])
def test_other_negated_constants_are_refused(index):
    source = kernel("out y: f32[4]", f"const K = 1; const LAST = -1; y[{index}] = 1")
    with pytest.raises(CompileError, match="outside `y`"):
        lowered(source, y=np.zeros(4, np.float32))


@pytest.mark.parametrize(("setting", "expected"), [("", "tf32"), ("ieee", "ieee")])
def test_tritons_setting_for_dot_holds_in_python_kernels_alone(monkeypatch, setting, expected):
    def precision(kernel):
        (dot,) = (op for op in lowered(kernel)[0].body.ops if op.kind is ops.DOT)
        return dot.attrs["precision"]

    python = "@jit\ndef k():\n a = tl.zeros((16, 16), tl.float32)\n b = tl.dot(a, a)"
    monkeypatch.setenv("TRITON_F32_DEFAULT", setting)
    assert precision(python_cell(python)["k"]) == expected
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32")
    assert precision(kernel("", "a = zeros([16, 16], f32); b = dot(a, a)")) == "ieee"
