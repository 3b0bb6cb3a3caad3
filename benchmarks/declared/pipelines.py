"""The rows in Halide, with schedules written for them. Halide lists the innermost axis first.

Each function takes a row's arguments, and gives a call. Sizes and scalars are compiled in.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import halide as hl
import numpy as np

from benchmarks.halide_pipelines import LANES
from benchmarks.timing import Call
from tilery_compiler.ir.types import Array

x, y, z, n, xi, yi = (hl.Var(name) for name in ("x", "y", "z", "n", "xi", "yi"))
_edges = hl.BoundaryConditions


def _call(f: Any, shape: Sequence[int], seen_as: Sequence[int] | None = None) -> Call:
    for axis, extent in zip(f.args(), shape[::-1], strict=True):
        f.bound(axis, 0, extent)
    run, types = f.compile_to_callable([]), [np.dtype(str(t)) for t in f.types()]

    def call() -> tuple[Array, ...]:
        results = [np.empty(shape, dtype) for dtype in types]
        run(*results)
        return tuple(result.reshape(seen_as or shape) for result in results)

    return call


def _total(terms: Any) -> Any:
    first, *rest = terms
    return sum(rest, first)


def _strips(value: Any, rows: int = 16, lanes: int = LANES) -> Any:
    f = hl.Func()
    f[x, y] = value
    return f.split(y, y, yi, rows).parallel(y).vectorize(x, lanes)


def _sliding(stage: Any, output: Any, lanes: int = LANES) -> None:
    """Computes each row of a stage once for a strip, just before it is needed."""
    stage.store_at(output, y).compute_at(output, yi).vectorize(x, lanes)


def depthwise_conv(planes: Array, weight: Array) -> Call:
    source, taps, padded, f = hl.Buffer(planes), hl.Buffer(weight), hl.Func(), hl.Func()
    # A copy into a frame of zeros has no tests in its loop.
    r = hl.RDom([(0, source.width()), (0, source.height())])
    padded[x, y, z, n] = hl.f32(0)
    padded[r.x, r.y, z, n] = source[r.x, r.y, z, n]
    f[x, y, z, n] = _total(
        padded[x + j - 1, y + i - 1, z, n] * taps[j, i, z] for i in range(3) for j in range(3)
    )
    f.tile(x, y, xi, yi, LANES, 4).vectorize(xi).unroll(yi).parallel(n)
    padded.compute_at(f, z).vectorize(x, LANES).update().vectorize(r.x, LANES // 2)
    return _call(f, planes.shape)


def max_pool(planes: Array) -> Call:
    source, peaks, f = hl.Buffer(planes), hl.Func(), hl.Func()
    batch, channels, height, width = planes.shape
    peaks[x, y, z, n] = hl.f32(-math.inf)
    r = hl.RDom([(0, width)])
    peaks[r.x, y, z, n] = hl.max(
        *(source[r.x, hl.clamp(2 * y + i, 0, height - 1), z, n] for i in (-1, 0, 1))
    )
    f[x, y, z, n] = hl.max(*(peaks[2 * x + j, y, z, n] for j in (-1, 0, 1)))
    f.vectorize(x, LANES).parallel(n)
    peaks.compute_at(f, z).vectorize(x, LANES).update().vectorize(r.x, LANES)
    return _call(f, (batch, channels, (height + 1) // 2, (width + 1) // 2))


def selective_scan(inputs: Array, *others: Array) -> Call:
    u, dt, a, b, c = map(hl.Buffer, (inputs, *others))
    rates, state, f = hl.Func(), hl.Func(), hl.Func()
    rates[x, n] = a[n, x]
    t = hl.RDom([(0, u.height())]).x
    state[x, n, y, z] = hl.undef(hl.Float(32))
    state[x, n, -1, z] = hl.f32(0)
    decayed = hl.exp(dt[x, t, z] * rates[x, n]) * state[x, n, t - 1, z]
    state[x, n, t, z] = decayed + dt[x, t, z] * u[x, t, z] * b[n, t, z]
    f[x, y, z] = _total(state[x, k, y, z] * c[k, y, z] for k in range(a.width()))
    f.split(x, x, xi, LANES).reorder(xi, y, x, z).vectorize(xi).parallel(x)
    rates.compute_at(f, x)
    state.update(0).vectorize(x, LANES)
    state.compute_at(f, x).update(1).reorder(x, n, t).vectorize(x, LANES)
    return _call(f, inputs.shape)


def filter5(image: Array, taps: Array) -> Call:
    """Takes a row as one run of bytes, so that its vectors are dense."""
    height, width = len(image), image[0].size
    source, weights, padded = hl.Buffer(image.reshape(height, width)), hl.Buffer(taps), hl.Func()
    row = hl.clamp(y, 0, height - 1)
    edge = source[hl.select(x < 0, 0, width - 3) + x % 3, row]
    inner = source[hl.clamp(hl.likely(x), 0, width - 1), row]
    padded[x, y] = hl.f32(hl.select((x < 0) | (x >= width), edge, hl.likely(inner)))
    lines = (
        _total(weights[j, i] * padded[x + 3 * (j - 2), y + i - 2] for j in range(5))
        for i in range(5)
    )
    f = _strips(hl.u8(hl.i32(0.5 + _total(lines))), 60, 2 * LANES)
    _sliding(padded, f)
    return _call(f, (height, width), image.shape)


def gaussian(image: Array, taps: Array) -> Call:
    source, weights, columns = _edges.mirror_interior(hl.Buffer(image)), hl.Buffer(taps), hl.Func()
    columns[x, y] = _total(weights[k] * source[x, y + k - 5] for k in range(11))
    f = _strips(_total(weights[k] * columns[x + k - 5, y] for k in range(11)), 32, 2 * LANES)
    _sliding(columns, f)
    return _call(f, image.shape)


def sobel(image: Array) -> Call:
    a = _edges.repeat_edge(hl.Buffer(image))
    falling, rising = a[x + 1, y + 1] - a[x - 1, y - 1], a[x + 1, y - 1] - a[x - 1, y + 1]
    across = falling + rising + 2 * (a[x + 1, y] - a[x - 1, y])
    down = falling - rising + 2 * (a[x, y + 1] - a[x, y - 1])
    return _call(_strips(hl.sqrt(across * across + down * down)), image.shape)


def resize(image: Array, height: int, width: int) -> Call:
    """Widens each row of the image once, since that pass has to gather."""
    rows, columns, _ = image.shape
    source, table, wide = hl.Buffer(image.reshape(rows, -1)), hl.Func(), hl.Func()
    u = hl.max((x // 3 + 0.5) * hl.f32(columns / width) - 0.5, 0)
    v = hl.max((y + 0.5) * hl.f32(rows / height) - 0.5, 0)
    table[x] = (*(hl.min(hl.i32(u) + k, columns - 1) * 3 + x % 3 for k in (0, 1)), u - hl.floor(u))
    left, right = (
        hl.f32(source[hl.clamp(table[x][k], 0, columns * 3 - 1), hl.clamp(y, 0, rows - 1)])
        for k in (0, 1)
    )
    wide[x, y] = hl.lerp(left, right, table[x][2])
    mixed = hl.lerp(wide[x, hl.i32(v)], wide[x, hl.i32(v) + 1], v - hl.floor(v))
    f = _strips(hl.u8(hl.i32(mixed + 0.5)), 36, 2 * LANES)
    table.compute_root().vectorize(x, LANES)
    wide.compute_at(f, y).vectorize(x, LANES)
    return _call(f, (height, width * 3), (height, width, 3))


def grey(image: Array) -> Call:
    source = hl.Buffer(image)
    parts = (hl.f32(share) * source[c, x, y] for c, share in enumerate((0.299, 0.587, 0.114)))
    return _call(_strips(hl.u8(hl.i32(0.5 + _total(parts))), 16, 4 * LANES), image.shape[:2])


def histogram(image: Array) -> Call:
    source, counts, f = hl.Buffer(image), hl.Func(), hl.Func()
    r, outer, inner = hl.RDom(source), hl.RVar(), hl.RVar()
    counts[x] = 0
    counts[hl.i32(source[r.x, r.y])] += 1
    f[x] = counts[x]
    parts = counts.compute_root().update().split(r.y, outer, inner, 135).rfactor(outer, y)
    parts.compute_root().vectorize(x, LANES).update().unroll(r.x, 4).parallel(y)
    return _call(f, (256,))


def bilateral(image: Array, sigma_space: float, sigma_value: float) -> Call:
    padded, sums, r = hl.Func(), hl.Func(), hl.RDom([(-3, 7), (-3, 7)])
    padded[x, y] = _edges.repeat_edge(hl.Buffer(image))[x, y]
    other = padded[x + r.x, y + r.y]
    near = (r.x * r.x + r.y * r.y) * hl.f32(-0.5 / sigma_space**2)
    step = other - padded[x, y]
    weight = hl.exp(near + step * step * hl.f32(-0.5 / sigma_value**2))
    sums[x, y] = (hl.f32(0), hl.f32(0))
    sums[x, y] = (sums[x, y][0] + weight * other, sums[x, y][1] + weight)
    f = _strips(sums[x, y][0] / sums[x, y][1], 24, 2 * LANES)
    sums.compute_at(f, x).vectorize(x).update().vectorize(x).unroll(r.x)
    _sliding(padded, f)
    return _call(f, image.shape)


def integral_image(image: Array) -> Call:
    source, f = hl.Buffer(image), hl.Func()
    across, down = (hl.RDom([(1, size - 1)]).x for size in image.shape[::-1])
    f[x, y] = hl.i32(source[x, y])
    f[across, y] += f[across - 1, y]
    f[x, down] += f[x, down - 1]
    f.vectorize(x, LANES).parallel(y, 16)
    f.update(0).split(y, y, yi, 4).reorder(yi, across, y).unroll(yi).parallel(y, 4)
    f.update(1).split(x, x, xi, 960).reorder(xi, down, x).vectorize(xi, LANES).parallel(x)
    return _call(f, image.shape)


def gravity(pos: Array, mass: Array, eps: float) -> Call:
    source, masses, j = hl.Buffer(pos), hl.Buffer(mass), hl.RDom([(0, len(pos))]).x
    own, sums, f = hl.Func(), hl.Func(), hl.Func()
    own[y] = tuple(source[c, y] for c in range(3))
    d = [source[c, j] - own[y][c] for c in range(3)]
    inverse = 1 / hl.sqrt(_total(part * part for part in d) + hl.f32(eps))
    scale = masses[j] * inverse * inverse * inverse
    sums[y] = (hl.f32(0),) * 3
    sums[y] = tuple(sums[y][c] + d[c] * scale for c in range(3))
    f[x, y] = hl.mux(x, [sums[y][c] for c in range(3)])
    f.split(y, y, yi, 2 * LANES).unroll(x).parallel(y)
    own.compute_at(f, y)
    sums.compute_at(f, y).vectorize(y).update().vectorize(y)
    return _call(f, pos.shape)


def heat3d(field: Array, rate: float) -> Call:
    u, f = _edges.constant_exterior(hl.Buffer(field), 0), hl.Func()
    around = _total(u[x + k, y, z] + u[x, y + k, z] + u[x, y, z + k] for k in (-1, 1))
    f[x, y, z] = u[x, y, z] * hl.f32(1 - 6 * rate) + around * hl.f32(rate)
    return _call(f.vectorize(x, LANES).parallel(z, 8), field.shape)


def gray_scott(first: Array, second: Array, feed: float, kill: float) -> Call:
    u, v = (_edges.repeat_image(hl.Buffer(a)) for a in (first, second))
    du, dv = (_total(a[x + k, y] + a[x, y + k] for k in (-1, 1)) - 4 * a[x, y] for a in (u, v))
    p, q = u[x, y], v[x, y]
    next_u = p + hl.f32(0.16) * du - p * q * q + hl.f32(feed) * (1 - p)
    next_v = q + hl.f32(0.08) * dv + p * q * q - hl.f32(feed + kill) * q
    return _call(_strips((next_u, next_v), 20), first.shape)


def mandelbrot(im: Array, re: Array, limit: int) -> Call:
    state, r = hl.Func(), hl.RDom([(0, limit)])
    state[x, y] = (hl.f32(0), hl.f32(0), 0)
    a, b, count = (state[x, y][k] for k in range(3))
    inside = a * a + b * b <= 4
    state[x, y] = (
        hl.select(inside, a * a - b * b + hl.Buffer(re)[x], a),
        hl.select(inside, 2 * a * b + hl.Buffer(im)[y], b),
        hl.select(inside & (r.x >= 0), count + 1, count),
    )
    f = _strips(state[x, y][2], 8, 4 * LANES)
    state.compute_at(f, x).vectorize(x).update().vectorize(x)
    return _call(f, (len(im), len(re)))


def black_scholes(spot: Array, strike: Array, years: Array, rate: float, volatility: float) -> Call:
    (s, k, t), f = (hl.Buffer(a)[x] for a in (spot, strike, years)), hl.Func()
    spread = hl.f32(volatility) * hl.sqrt(t)
    d = (hl.log(s / k) + hl.f32(rate + volatility**2 / 2) * t) / spread
    discounted = k * hl.exp(hl.f32(-rate) * t)
    gained, paid = (0.5 + 0.5 * hl.erf(e * hl.f32(0.5**0.5)) for e in (d, d - spread))
    call = s * gained - discounted * paid
    f[x] = (call, call - s + discounted)
    return _call(f.split(x, x, xi, 2**14).parallel(x).vectorize(xi, 2 * LANES), spot.shape)


def kernel_density(points: Array, samples: Array, width: float) -> Call:
    total, f, j = hl.Func(), hl.Func(), hl.RDom([(0, len(samples))]).x
    step = hl.Buffer(points)[x] - hl.Buffer(samples)[j]
    total[x] = hl.f32(0)
    total[x] += hl.exp(step * step * hl.f32(-0.5 / width**2))
    f[x] = total[x] * hl.f32(1 / (len(samples) * width * math.sqrt(2 * math.pi)))
    f.split(x, x, xi, 2 * LANES).vectorize(xi).parallel(x)
    total.compute_at(f, x).vectorize(x).update().vectorize(x)
    return _call(f, points.shape)
