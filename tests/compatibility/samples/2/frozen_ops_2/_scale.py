# Written by `tilery bindgen`. Do not edit: change the spec, and run it again.
# ruff: noqa: E501, E741, I001, N802, N803, RUF001, RUF002, RUF100
# mypy: disable-error-code="overload-overlap"
# pyright: reportOverlappingOverload=false
"""The op `scale`, with the files that it was generated from."""

import typing

from tilery.bindings import v2


# fmt: off
@typing.overload
def scale(
    x: v2.NDArray[v2.ElementT],
    bias: v2.Array | None = None,
    factor: float = 2,
    *,
    y: v2.NDArray[typing.Any] | None = None,
    BLOCK: int | None = None,
    HALVE: bool = False,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> v2.NDArray[v2.ElementT]: ...
@typing.overload
def scale(
    x: v2.Tensor[v2.TensorT],
    bias: v2.Array | None = None,
    factor: float = 2,
    *,
    y: v2.Tensor[v2.TensorT] | None = None,
    BLOCK: int | None = None,
    HALVE: bool = False,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> v2.TensorT: ...
@typing.overload
def scale(
    x: v2.ArrayT,
    bias: v2.Array | None = None,
    factor: float = 2,
    *,
    y: v2.ArrayT | None = None,
    BLOCK: int | None = None,
    HALVE: bool = False,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> v2.ArrayT: ...
@typing.overload
def scale(
    x: v2.Array,
    bias: v2.Array | None = None,
    factor: float = 2,
    *,
    y: v2.NDArray[typing.Any] | None = None,
    BLOCK: int | None = None,
    HALVE: bool = False,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> v2.NDArray[typing.Any]: ...
def scale(
    x: v2.Array,
    bias: v2.Array | None = None,
    factor: float = 2,
    *,
    y: v2.Array | None = None,
    BLOCK: int | None = None,
    HALVE: bool = False,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> typing.Any:
    """Scales rows, and adds a bias.

    Args:
        x: T[...M, N].
        bias: T[M|1, N]; optional.
        factor: f32.
        y: T[...M, N]; written, and allocated if not given.
        BLOCK: a constant; by default chosen for the device.
        HALVE: a constant.
        num_warps: a setting for GPUs.
        num_stages: a setting for GPUs.

    Returns:
        y: T[...M, N].

    Types:
        T: f32, f16.

    Requires:
        BLOCK % 4 == 0
    """
    return _call(
        x,
        bias=bias,
        factor=factor,
        y=y,
        BLOCK=BLOCK,
        HALVE=HALVE,
        num_warps=num_warps,
        num_stages=num_stages,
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
    "scale.cpu-x86-64-v3.tuned.json": """\
{
  "version": 1,
  "entries": [
    {"step": 0, "types": {"T": "f32"}, "key": {"next_power_of_2(N)": 32}, "settings": {"BLOCK": "4"}, "sizes": {"M": 3, "N": 20}}
  ]
}
""",
    "scale.yaml": """\
version: 1
name: scale
doc: Scales rows, and adds a bias.
source: kernels.tile
types:
  T: [f32, f16]
require:
  - BLOCK % 4 == 0
launch:
  grid: [M, cdiv(N, BLOCK)]
  constants: {BLOCK: 16}
  tune:
    key: [next_power_of_2(N)]
    space: {BLOCK: [4, 16]}
  cuda:
    constants: {BLOCK: 64}
    num_warps: 1
    num_stages: 1
backward: scale_backward.yaml
test:
  cases:
    - {M: 3, N: 20, bias: none}
  ranges:
    x: [-1, 1]
  rtol: {f32: 1e-6, f16: 1e-3}
  atol: 1e-3
""",
    "scale_backward.py": """\
import tilery
import tilery.language as tl


@tilery.jit
def scale_backward(source, target, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, factor * tl.load(source + i, mask=i < n), mask=i < n)
""",
    "scale_backward.yaml": """\
version: 1
name: scale_backward
source: scale_backward.py
types:
  T: [f32, f16]
params:
  grad_y: T[...M, N]
  factor: f32
  grad_x: out T[...M, N]
bind: {source: grad_y, target: grad_x, n: M * N}
launch:
  grid: cdiv(M * N, BLOCK)
  constants: {BLOCK: 32}
""",
}
_call = v2.embedded("scale.yaml", _FILES)
# fmt: on
