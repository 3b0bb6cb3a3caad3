"""The workloads in Halide, with schedules written for them. Halide lists the innermost axis first.

Each function takes the inputs as buffers of known size, and gives the output and its shape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import halide as hl
import numpy as np

from tilery_compiler.ir.types import Array

Pipeline: TypeAlias = tuple[Any, Sequence[int]]

LANES = hl.get_host_target().natural_vector_size(hl.Float(32))
x, y, xi, yi, lane = (hl.Var(name) for name in ("x", "y", "xi", "yi", "lane"))


def compiled(define: Callable[..., Pipeline], inputs: Sequence[Array]) -> Callable[[], Array]:
    output, extents = define(*map(hl.Buffer, inputs))
    for axis, extent in zip(output.args(), extents, strict=True):
        output.bound(axis, 0, extent)
    run = output.compile_to_callable([])

    def call() -> Array:
        result = np.empty(extents[::-1], np.float32)
        run(result)
        return result

    return call


def _by_rows(value: Any, like: Any, shrink: int = 0) -> Pipeline:
    f = hl.Func()
    f[x, y] = value
    f.split(y, y, yi, 8).parallel(y).vectorize(x, LANES)
    return f, (like.width() - shrink, like.height() - shrink)


def _row_total(term: Callable[[Any], Any], width: int, *, peak: bool = False) -> tuple[Any, Any]:
    """The sum or maximum of each row, and the vector of partial results on the way to it."""
    total, r = hl.Func(), hl.RDom([(0, width)])
    total[y] = hl.f32(-np.inf if peak else 0)
    total[y] = hl.max(total[y], term(r.x)) if peak else total[y] + term(r.x)
    outer, inner = hl.RVar(), hl.RVar()
    partial = total.update().split(r.x, outer, inner, LANES).rfactor(inner, lane)
    partial.vectorize(lane).update().vectorize(lane)
    return total, partial


def _within(output: Any, level: Any, *stages: Any) -> None:
    for stage in stages:
        stage.compute_at(output, level)


def add(a: Any, b: Any) -> Pipeline:
    f = hl.Func()
    f[x] = a[x] + b[x]
    f.split(x, x, xi, 2**16).parallel(x).vectorize(xi, LANES)
    return f, (a.width(),)


def swiglu(gate: Any, up: Any) -> Pipeline:
    return _by_rows(gate[x, y] / (1 + hl.exp(-gate[x, y])) * up[x, y], gate)


def softmax(a: Any) -> Pipeline:
    peak, e = _row_total(lambda i: a[i, y], a.width(), peak=True), hl.Func()
    e[x, y] = hl.exp(a[x, y] - peak[0][y])
    total = _row_total(lambda i: e[i, y], a.width())
    f, extents = _by_rows(e[x, y] * (1 / total[0][y]), a)
    _within(f, yi, *peak, e.vectorize(x, LANES), *total)
    return f, extents


def layer_norm(a: Any, weight: Any, bias: Any) -> Pipeline:
    total = _row_total(lambda i: a[i, y], a.width())
    mean = total[0][y] / a.width()
    squares = _row_total(lambda i: (a[i, y] - mean) * (a[i, y] - mean), a.width())
    scale = 1 / hl.sqrt(squares[0][y] / a.width() + hl.f32(1e-5))
    f, extents = _by_rows((a[x, y] - mean) * scale * weight[x] + bias[x], a)
    _within(f, yi, *total, *squares)
    return f, extents


def cross_entropy(a: Any, labels: Any) -> Pipeline:
    peak, f = _row_total(lambda i: a[i, y], a.width(), peak=True), hl.Func()
    total = _row_total(lambda i: hl.exp(a[i, y] - peak[0][y]), a.width())
    label = hl.clamp(hl.i32(labels[y]), 0, a.width() - 1)
    f[y] = hl.log(total[0][y]) + peak[0][y] - a[label, y]
    _within(f.parallel(y), y, *peak, *total)
    return f, (a.height(),)


def column_sum(a: Any) -> Pipeline:
    parts, f, r = hl.Func(), hl.Func(), hl.RDom([(0, a.height() // 8)])
    parts[x, y] = hl.f32(0)
    parts[x, y] += a[x, y * (a.height() // 8) + r.x]
    f[x] = sum((parts[x, part] for part in range(1, 8)), parts[x, 0])
    parts.compute_root().vectorize(x, LANES)
    parts.update().reorder(x, r.x, y).vectorize(x, LANES, hl.TailStrategy.GuardWithIf).parallel(y)
    return f.vectorize(x, LANES), (a.width(),)


def transpose(a: Any) -> Pipeline:
    block, f = hl.Func(), hl.Func()
    block[x, y] = a[x, y]
    f[x, y] = block[y, x]
    xo, yo = hl.Var(), hl.Var()
    f.tile(x, y, xo, yo, x, y, 64, 64).tile(x, y, xi, yi, 8, 8).vectorize(xi).unroll(yi).parallel(
        yo
    )
    block.compute_at(f, x).vectorize(x).unroll(y)
    return f, (a.height(), a.width())


def blur(a: Any) -> Pipeline:
    parts = [a[x + j, y + i] for i in range(3) for j in range(3)]
    return _by_rows(sum(parts[1:], parts[0]) * hl.f32(1 / 9), a, shrink=2)
