"""The kernels of the products, each of which leaves room for an epilogue.

Most are explicit, and take their sizes at run time. The layers of a model then need only a few
compiles, where a declared kernel would be scheduled anew for each. These keep a block of sums in
registers while they read a panel of the weights: see `panels.py`, and `panels.tile` for helpers.
"""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from string import Template
from typing import Any

import tilery
from tilery.inductor.epilogues import Epilogue

# For products that would not repay packing. The schedule follows the sizes and the strides.
PRODUCT = """
kernel product(
    a: T[M, K],
    b: T[K, N],
    addend: T[M|1, N|1] = none,
    $operands
    out y: T[M, N],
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

BATCHED_PRODUCT = """
kernel batched_product(left: T[B, M, K], right: T[B, K, N], $operands out y: T[B, M, N]) {
    axis b < B, m < M, n < N, k < K
    total = sum(left[b, m, k] * right[b, k, n], k)
    $epilogue
    y[b, m, n] = total
}
"""

# The parameters that `PanelLaunch` fills in. Further work arrays follow them.
_WEIGHTS = """
    weight: T[G, K] = none,  # Weights that a program packs into its own panel.
    inout own: f32[CORES, K, BN] = none,
    packed: T[J, K, BN] = none,  # Or else constant ones.
    places: i32[K] = none,  # The row of `own` for each column of `weight`, if it is another.
    chunk: i64,
    const BM,
    inout totals: f32[CORES, Y, const BN],
"""

# Opens such a kernel's loop over its tasks, each of which is a chunk of its rows and a panel.
_TASKS = """
    core, count, weights = program_id(0), cdiv(columns, BN), (packed, weight, places, own)
    tasks = cdiv(all_rows, chunk) * count
    start = tasks * core // CORES
    for task in range(start, tasks * (core + 1) // CORES) {
        first, j = task // count * chunk, task % count
        rows, is_new_chunk = minimum(chunk, all_rows - first), task == start or j == 0
        panel, following = fetch(weights, j), (j + 1) % count
        n = j * BN + arange(BN)
        f = n
        $invariant
"""

PANEL_PRODUCT = """
kernel product(
    a: T[M, K],
    addend: T[M|1, N|1] = none,
    $operands
    out y: T[M, N],
    $weights
    inout strips: f32[Z, K] = none,  # For an `a` that cannot be read in place.
) {
    all_rows, columns = M, N
    $tasks
        if strips is not none {
            if is_new_chunk {
                copy_rows(a, first, rows, strips, core * chunk)
            }
        }
        pace = cdiv(BN, cdiv(rows, BM))
        for top in range(0, rows, BM) {
            ahead = lookahead(weights, following, top // BM, pace)
            if strips is none {
                sums = multiply(a, rows_from(first + top, M, BM), panel, ahead)
            } else {
                mine = core * chunk
                sums = multiply(strips, rows_from(mine + top, mine + rows, BM), panel, ahead)
            }
            keep(sums, totals, 0)
            for i in range(minimum(BM, rows - top)) {
                m, total = first + top + i, own_row(totals, i)
                if addend is not none {
                    total += f32(addend[m, n])
                }
                $varying
                y[m, n] = total
            }
        }
    }
}
$helpers
"""

# For a few rows and a linear layer's weights, it is cheaper to exchange the operands: the weights
# are read in place, `a` is packed first, and the sums are transposed.
PACK = """
kernel pack(weight: T[G, K], inout own: f32[J, K, const BN]) {
    fetch((none, weight, none, own), program_id(0))
}
$helpers
"""

TURNED_PRODUCT = """
kernel product(
    weight: f32[N, K],
    packed: f32[J, K, const BN],
    addend: f32[M|1, N|1] = none,
    $operands
    out y: f32[M, N],
    inout totals: f32[CORES, Y, BN],
    const CHUNK,
    const BM,
) {
    core, tasks, pace = program_id(0), cdiv(N, CHUNK) * J, cdiv(BM, J)
    for task in range(tasks * core // CORES, tasks * (core + 1) // CORES) {
        first, j = task // J * CHUNK, task % J
        for top in range(0, minimum(CHUNK, N - first), BM) {
            ahead = weight, first + CHUNK, (j * CHUNK + top) // BM * pace * K, pace
            keep(multiply(weight, rows_from(first + top, N, BM), (packed, j), ahead), totals, top)
        }
        down, across = arange(BN)[:, None], arange(CHUNK)[None, :]
        m, n, total = j * BN + down, first + across, totals[core, across, down, unchecked=[0, 1, 2]]
        if addend is not none {
            total += addend[m, n]
        }
        $epilogue
        y[m, n] = total
    }
}
$helpers
"""

# The parameters of all convolutions. Their rows are lines of the result.
_IMAGES = """
    x: T[B, H, V],  # A line's pixels, each with all of its channels.
    bias: T[F] = none,
    $operands
    out y: T[B, F, P, Q],
    runs: i64[R],  # Where the numbers under a filter are in its window, as runs of K // R.
    stride_h: i64,
    step: i64,  # From a window to the next in its line.
    above: i64,  # The lines of padding before an image.
    before: i64,  # The numbers of padding before a line.
    height: i64,  # Of a padded image, in lines.
    pitch: i64,  # Of a padded line, in numbers.
    $weights
    inout padded: f32[CORES, Z],  # The lines of `x` that a chunk needs, with the zeros around them.
"""

# Line `i` of the padded images is in `padded` from `(i - origin) * pitch` on.
_PAD_CHUNK = """
    origin = first // down * height + first % down * stride_h
    if is_new_chunk {
        last = first + rows - 1
        stop = (last // down + 1) * height - (down - 1 - last % down) * stride_h
        copy_lines(x, origin, stop, height, pitch, above, before, padded)
    }
    if bias is not none {
        shift = f32(bias[f])
    }
"""

_FINISH_PIXEL = """
    if bias is not none {
        total += shift
    }
    $varying
    y[b, f, p, q, unchecked=[0, 2, 3]] = total
"""

CONVOLUTION = """
kernel convolution($images) {
    down, all_rows, columns, length = P, B * P, F, K // R
    $tasks
        $pad_chunk
        pace = cdiv(BN, cdiv(rows * Q, BM))
        b, p, q = first // P, first % P, i64(0)
        for top in range(0, rows * Q, BM) {
            at = (b * height + p * stride_h - origin) * pitch + q * step
            windows = ()
            for lane in static_range(BM) {
                windows += (at + lane * step,)
            }
            if q + BM > Q {
                windows, pixel = (), (b, p, q)
                for lane in static_range(BM) {
                    image, row, column = pixel
                    at = (image * height + row * stride_h - origin) * pitch + column * step
                    windows += (where(top + lane < rows * Q, at, 0),)
                    pixel = next_pixel(pixel, P, Q)
                }
            }
            ahead = lookahead(weights, following, top // BM, pace)
            # Between runs the sums are in memory, or LLVM would spill them within the runs too.
            keep(no_sums(BM, BN), totals, 0)
            for r in range(R) {
                left, run = (padded, runs[r, unchecked=[0]]), (r * length, length)
                sums = kept(totals, BM)
                keep(add_products(sums, window_number, left, windows, panel, run, ahead), totals, 0)
            }
            for i in range(minimum(BM, rows * Q - top)) {
                total = own_row(totals, i)
                $finish_pixel
                b, p, q = next_pixel((b, p, q), P, Q)
            }
        }
    }
}
$helpers
"""

# Winograd's F(2x2, 3x3) makes a square of four results from 16 products for each channel, not 36.
# Its rows are lines of squares. It is not sound for a masked filter, and turns infinities into NaN.
WINOGRAD = """
kernel winograd(
    $images
    inout points: f32[A, L],
    inout filters: f32[POINTS, C, BN],
    out is_sound: bool[CORES],
) {
    down, across, zero = cdiv(P, 2), cdiv(Q, 2), zeros([BN], f32)
    all_rows, columns, most = B * down, F, A // POINTS
    $tasks
        $pad_chunk
        squares, mine = rows * across, 16 * core * most
        if is_new_chunk {
            for row in range(rows) {
                line = (first + row) // down * height + (first + row) % down * 2 - origin
                for v in range(across) {
                    at = line * pitch + 2 * v * C
                    spread_square(padded, at, pitch, C, points, mine + row * across + v, most)
                }
            }
        }
        spread_filters(panel, filters)
        zero += f32(has_weak_tap(panel, C, BN) & (j * BN + arange(BN) < F))
        blocks = cdiv(squares, BM)
        pace = cdiv(9 * BN, 16 * blocks)
        for point in range(16) {
            taps, base = (filters, 16 * core + point), mine + point * most
            for top in range(0, squares, BM) {
                ahead = lookahead(weights, following, point * blocks + top // BM, pace, C)
                sums = multiply(points, rows_from(base + top, base + squares, BM), taps, ahead)
                keep(sums, totals, point * most + top)
            }
        }
        for half in range(2 * rows) {
            b, p = (first + half // 2) // down, (first + half // 2) % down * 2 + half % 2
            for v in range(where(p < P, across, 0)) {
                even, odd = collect_square(totals, half // 2 * across + v, most, half % 2)
                zero += (even - even) + (odd - odd)
                for i in range(minimum(2, Q - 2 * v)) {
                    q, total = 2 * v + i, where(i == 0, even, odd)
                    $finish_pixel
                }
            }
        }
    }
    is_sound[core] = all(zero == 0)
}
$helpers
"""

# One filter for each channel. A block is BM pixels of a line.
DEPTHWISE = """
kernel depthwise($images) {
    down, all_rows, columns = P, B * P, F
    $tasks
        $pad_chunk
        for row in range(first, first + rows) {
            b, p = row // P, row % P
            line = (b * height + p * stride_h - origin) * pitch + j * BN
            for left in range(0, Q, BM) {
                sums = no_sums(BM, BN)
                for k in range(minimum(K, MOST_DEPTH)) {
                    at = line + left * step + runs[k, unchecked=[0]]
                    sums = add_pixels(sums, panel_row(panel, k), padded, at, step)
                }
                keep(sums, totals, 0)
                for i in range(minimum(BM, Q - left)) {
                    q, total = left + i, own_row(totals, i)
                    $finish_pixel
                }
            }
        }
    }
}
$helpers
"""


def alone(axes: str, inner: str) -> str:
    """An epilogue that updates PyTorch's result, which is contiguous along the axis `inner`."""
    index, outer = ", ".join(axes), axes.replace(inner, "")
    digits = "\n".join(f"{a}, at = at % {a.upper()}, at // {a.upper()}" for a in outer[:0:-1])
    return f"""
kernel epilogue(inout y: T[{index.upper()}], $operands const BM, const BN) {{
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
    parts = {
        "operands": "".join(f"{parameter}, " for parameter in epilogue.parameters),
        "invariant": "\n".join(epilogue.invariant),
        "varying": "\n".join(epilogue.varying),
        "epilogue": "$invariant\n$varying",
        "weights": _WEIGHTS,
        "tasks": _TASKS,
        "images": _IMAGES,
        "pad_chunk": _PAD_CHUNK,
        "finish_pixel": _FINISH_PIXEL,
        "helpers": Path(__file__).with_name("panels.tile").read_text(encoding="utf-8"),
    }
    text = template
    while "$" in text:
        text = Template(text).substitute(parts)
    name = template.removeprefix("\nkernel ").partition("(")[0]
    return getattr(tilery.loads(text), name)
