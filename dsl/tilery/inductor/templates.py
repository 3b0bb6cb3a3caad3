"""The kernels of the products, each of which leaves room for an epilogue.

Most are explicit, and take their share of a tile at run time. The layers of a model then need only
a few compiles, where a declared kernel would be scheduled anew for each.
"""

from __future__ import annotations

from functools import lru_cache
from string import Template
from typing import Any

import tilery
from tilery.inductor.epilogues import Epilogue

# For products with a short side. The schedule follows the sizes and the strides.
PRODUCT = """
kernel product(
    a: T[...M, K],
    b: T[K, N],
    addend: T[...M|1, N|1] = none,
    $operands
    out y: T[...M, N],
) {
    axis m < M, n < N, k < K
    total = sum(a[m, k] * b[k, n], k)
    if addend is not none {
        total += addend[m, n]
    }
    $epilogue
    y[m, n] = total
}
"""

LARGE_PRODUCT = """
kernel product(
    a: T[...M, K],
    b: T[K, N],
    addend: T[...M|1, N|1] = none,
    $operands
    out y: T[...M, N],
    rows: i64,
    columns: i64,
    const BM,
    const BN,
    const BK,
) {
    top, left = program_id(0) * rows, program_id(1) * columns
    down, across = arange(BM)[:, None], arange(BN)[None, :]
    m, n = top + down, left + across
    is_row, is_column = down < minimum(rows, M - top), across < minimum(columns, N - left)
    total = zeros([BM, BN], f32)
    for first in range(0, K, BK) {
        k = first + arange(BK)
        total += dot(a[m, k[None, :], mask=is_row], b[k[:, None], n, mask=is_column])
    }
    if addend is not none {
        total += f32(addend[m, n])
    }
    $epilogue
    y[m, n, mask=is_row & is_column] = total
}
"""

BATCHED_PRODUCT = """
kernel batched_product(left: T[B, M, K], right: T[B, K, N], $operands out y: T[B, M, N]) {
    axis b < B, m < M, n < N, k < K
    total = sum(left[b, m, k] * right[b, k, n], k)
    $epilogue
    y[b, m, n] = total
}
"""

# A product of BM pixels and BN filters. With the channels last, the S taps in a row of a filter
# are one run of L numbers, and so are the pixels under them. Dilated taps are a run each.
CONVOLUTION = """
kernel convolution(
    x: T[B, H, V],
    weight: T[F, R, S, L],
    bias: T[F] = none,
    $operands
    out y: T[B, F, P, Q],
    stride_h: i64,
    stride_w: i64,
    padding_h: i64,
    padding_w: i64,
    dilation_h: i64,
    dilation_w: i64,
    channels: i64,
    pixels: i64,
    filters: i64,
    const BM,
    const BN,
    const BK,
) {
    first, lane = program_id(0) * pixels, arange(BM)[:, None]
    at = first + lane
    b, p, q = at // Q // P, at // Q % P, at % Q
    fs = program_id(1) * filters + arange(BN)
    total = zeros([BM, BN], f32)
    for tap in range(R * S) {
        r, s = tap // S, tap % S
        row = p * stride_h - padding_h + r * dilation_h
        start = (q * stride_w - padding_w + s * dilation_w) * channels
        for k in range(0, L, BK) {
            run = arange(BK)[None, :]
            patch = x[b, row, start + k + run, mask=run < L - k] else 0
            total += dot(patch, trans(weight[fs, r, s, k + arange(BK)]))
        }
    }
    f = fs[None, :]
    if bias is not none {
        total += f32(bias[f])
    }
    $epilogue
    is_pixel = lane < minimum(pixels, B * P * Q - first)
    y[b, f, p, q, mask=is_pixel & (arange(BN)[None, :] < filters)] = total
}
"""

# One filter for each channel. A program takes BN channels of a row, and keeps a pixel in registers.
DEPTHWISE = """
kernel depthwise(
    x: T[B, F, H, W],
    weight: T[const R, const S, F],
    bias: T[F] = none,
    $operands
    out y: T[B, F, P, Q],
    stride_h: i64,
    stride_w: i64,
    padding_h: i64,
    padding_w: i64,
    dilation_h: i64,
    dilation_w: i64,
    const BN,
    const ROWS,  # Of a filter, that are unrolled. It divides R.
) {
    b, p, f = program_id(1) // P, program_id(1) % P, program_id(0) * BN + arange(BN)
    $invariant
    for q in range(Q) {
        total = zeros([BN], f32)
        for first in range(0, R, ROWS) {
            for i in static_range(ROWS * S) {
                r, s = first + i // S, i % S
                row = p * stride_h - padding_h + r * dilation_h
                pixel = x[b, f, row, q * stride_w - padding_w + s * dilation_w] else 0
                total += f32(pixel) * f32(weight[r, s, f])
            }
        }
        if bias is not none {
            total += f32(bias[f])
        }
        $varying
        y[b, f, p, q] = total
    }
}
"""


def alone(axes: str, inner: str) -> str:
    """An epilogue that updates PyTorch's result, which is contiguous along the axis `inner`."""
    index, outer = ", ".join(axes), axes.replace(inner, "")
    digits = "\n".join(f"{a}, at = at % {a.upper()}, at // {a.upper()}" for a in outer[:0:-1])
    return f"""
kernel epilogue(inout y: T[...{index.upper()}], $operands const BM, const BN) {{
    {inner} = program_id(0) * BN + arange(BN)[None, :]
    at = program_id(1) * BM + arange(BM)[:, None]
    {digits}
    {outer[0]} = at
    total = y[{index}]
    $epilogue
    y[{index}] = total
}}
"""


@lru_cache(maxsize=1024)
def kernel(template: str, epilogue: Epilogue) -> Any:
    operands = "".join(f"{parameter}, " for parameter in epilogue.parameters)
    invariant, varying = "\n".join(epilogue.invariant), "\n".join(epilogue.varying)
    text = Template(template).substitute(
        operands=operands, invariant=invariant, varying=varying, epilogue=f"{invariant}\n{varying}"
    )
    name = template.removeprefix("\nkernel ").partition("(")[0]
    return getattr(tilery.loads(text), name)
