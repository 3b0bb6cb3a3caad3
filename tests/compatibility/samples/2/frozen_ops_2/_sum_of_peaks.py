# Written by `tilery bindgen`. Do not edit: change the spec, and run it again.
# ruff: noqa: E501, E741, I001, N802, N803, RUF001, RUF002, RUF100
# mypy: disable-error-code="overload-overlap"
# pyright: reportOverlappingOverload=false
"""The op `sum_of_peaks`, with the files that it was generated from."""

import typing

import numpy
from tilery.bindings import v2


# fmt: off
@typing.overload
def sum_of_peaks(
    x: v2.NDArray[typing.Any],
    *,
    result: v2.NDArray[typing.Any] | None = None,
    BLOCK: int | None = None,
) -> v2.NDArray[numpy.float32]: ...
@typing.overload
def sum_of_peaks(
    x: v2.Tensor[v2.TensorT],
    *,
    result: v2.Tensor[v2.TensorT] | None = None,
    BLOCK: int | None = None,
) -> v2.TensorT: ...
@typing.overload
def sum_of_peaks(
    x: v2.ArrayT,
    *,
    result: v2.ArrayT | None = None,
    BLOCK: int | None = None,
) -> v2.ArrayT: ...
@typing.overload
def sum_of_peaks(
    x: v2.Array,
    *,
    result: v2.NDArray[typing.Any] | None = None,
    BLOCK: int | None = None,
) -> v2.NDArray[numpy.float32]: ...
def sum_of_peaks(
    x: v2.Array,
    *,
    result: v2.Array | None = None,
    BLOCK: int | None = None,
) -> typing.Any:
    """Runs the op `sum_of_peaks`.

    Args:
        x: f32[...N].
        result: f32[]; written, and allocated if not given.
        BLOCK: a constant; by default 4.

    Returns:
        result: f32[].
    """
    return _call(
        x,
        result=result,
        BLOCK=BLOCK,
    )


_FILES = {
    "helpers.tile": """\
const HALF = 0.5

# A file's own name wins over a built-in one, so that new built-in functions break nothing.
fn sigmoid(v, gain = 1) {
    return v * HALF * gain
}

fn larger(a, b) {
    return maximum(a, b)
}
""",
    "kernels.tile": """\
import "helpers.tile"

kernel scale(x: T[...M, N], bias: T[M|1, N] = none, factor: f32 = 2, out y: T[...M, N],
    const BLOCK, const HALVE = false) {
    row, cols = program_id(0), program_id(1) * BLOCK + arange(BLOCK)
    v = f32(x[row, cols]) * factor
    if bias is not none {
        v += bias[row, cols]
    }
    if HALVE {
        v = sigmoid(v)
    }
    y[row, cols] = v
}

kernel product(a: f32[M, K], b: f32[K, N], out c: f32[M, N], const BM, const BN, const BK) {
    rows = program_id(0) * BM + arange(BM)
    cols = program_id(1) * BN + arange(BN)
    acc = zeros([BM, BN], f32)
    for k in range(0, K, BK) {
        ks = k + arange(BK)
        acc += dot(a[rows, ks], b[ks, cols])
    }
    c[rows, cols] = acc
}

kernel peaks(x: f32[N], out parts: f32[P = cdiv(N, BLOCK)], const BLOCK) {
    v = x[program_id(0) * BLOCK + arange(BLOCK)] else -inf
    parts[program_id(0)] = reduce(v, 0, larger)
}

kernel total(p: *f32, n: i32, out result: f32[] = 0) {
    i = 0
    while true {
        if i >= n {
            break
        }
        atomic_add(result[], load(p + i))
        i += 1
    }
}
""",
    "sum_of_peaks.yaml": """\
version: 1
name: sum_of_peaks
source: kernels.tile
params:
  x: f32[...N]
  result: out f32[] = 0
steps:
  - kernel: peaks
    launch: {grid: P, constants: {BLOCK: 4}}
  - kernel: total
    launch: {grid: 1}
    bind: {p: parts, n: "cdiv(N, 4)"}
""",
}
_call = v2.embedded("sum_of_peaks.yaml", _FILES)
# fmt: on
