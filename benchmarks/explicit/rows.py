"""Each kernel's inputs and peers. Functions of arrays are for Numba, and of tensors for PyTorch."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, rand, randint, randn
from torch.nn import functional

from benchmarks.declared.row import Row, f32, prange
from tilery_compiler.ir.types import Array

#: The columns that one of Numba's threads takes at a time.
_BAND = 256
_THREADS = torch.get_num_threads()


def _bytes(high: int, *shape: int) -> Tensor:
    return randint(high, shape, dtype=torch.uint8)


def _fir(x: Array, taps: Array) -> Array:
    y = np.zeros(len(x) - len(taps) + 1, f32)
    for band in prange(-(-len(y) // 2048)):
        part = y[band * 2048 : (band + 1) * 2048]
        for k in range(len(taps)):
            source, tap = x[band * 2048 + k :], taps[k]
            for i in range(len(part)):
                part[i] += tap * source[i]
    return y


def _median(image: Array) -> Array:
    result, (height, width) = np.empty_like(image), image.shape
    for y in prange(height):
        up, row, down = image[max(y - 1, 0)], image[y], image[min(y + 1, height - 1)]
        ranks = np.empty((3, width + 2), np.uint8)
        low, mid, high, out = ranks[0], ranks[1], ranks[2], result[y]
        for x in range(width):
            a, b, c = min(up[x], row[x]), max(up[x], row[x]), down[x]
            low[x + 1], mid[x + 1], high[x + 1] = min(a, c), max(a, min(b, c)), max(b, c)
        for n in range(3):
            ranks[n, 0], ranks[n, -1] = ranks[n, 1], ranks[n, -2]
        for x in range(width):
            a, c = max(low[x], low[x + 1], low[x + 2]), min(high[x], high[x + 1], high[x + 2])
            b = max(min(mid[x], mid[x + 1]), min(max(mid[x], mid[x + 1]), mid[x + 2]))
            out[x] = max(min(a, b), min(max(a, b), c))
    return result


def _torch_median(image: Tensor) -> Tensor:
    padded = functional.pad(image[None], (1, 1, 1, 1), "replicate")[0]
    return padded.unfold(0, 3, 1).unfold(1, 3, 1).flatten(2).median(2).values


def _halve(image: Array) -> Array:
    result = np.empty((image.shape[0] // 2, image.shape[1] // 2, 3), np.uint8)
    for y in prange(len(result)):
        top, low, out = image[2 * y].ravel(), image[2 * y + 1].ravel(), result[y].ravel()
        for x in range(result.shape[1]):
            for c in range(3):
                i = 6 * x + c
                out[3 * x + c] = (top[i] + top[i + 3] + low[i] + low[i + 3] + 2) >> 2
    return result


def _torch_halve(image: Tensor) -> Tensor:
    rows = image[::2].short() + image[1::2]
    return ((rows[:, ::2] + rows[:, 1::2] + 2) // 4).byte()


def _life(cells: Array) -> Array:
    following, (height, width) = np.empty_like(cells), cells.shape
    for y in prange(height):
        up, row, down = cells[(y + height - 1) % height], cells[y], cells[(y + 1) % height]
        sums, out = np.empty(width + 2, np.uint8), following[y]
        for x in range(width):
            sums[x + 1] = up[x] + row[x] + down[x]
        sums[0], sums[-1] = sums[-2], sums[1]
        for x in range(width):
            count = np.uint8(sums[x] + sums[x + 1] + sums[x + 2])
            out[x] = (count == 3) | ((count == 4) & (row[x] == 1))
    return following


def _torch_life(cells: Tensor) -> Tensor:
    sums = cells + cells.roll(1, 0) + cells.roll(-1, 0)
    count = sums + sums.roll(1, 1) + sums.roll(-1, 1)
    return (count == 3) | ((count == 4) & (cells == 1))


def _garch(returns: Array) -> Array:
    variances = np.empty_like(returns)
    for s in prange(len(returns)):
        variance = f32(1)
        for day in range(returns.shape[1]):
            variance = f32(0.05) + f32(0.1) * returns[s, day] ** 2 + f32(0.85) * variance
            variances[s, day] = variance
    return variances


def _torch_garch(returns: Tensor) -> Tensor:
    news = 0.05 + 0.1 * returns**2
    news[:, 0] += 0.85
    return _torch_recurrence(torch.full_like(news, 0.85), news)


def _forces(at: Array, near: Array) -> Array:
    force = np.empty_like(at)
    for i in prange(len(at)):
        x = y = z = f32(0)
        for k in range(near.shape[1]):
            j = near[i, k]
            dx, dy, dz = at[i, 0] - at[j, 0], at[i, 1] - at[j, 1], at[i, 2] - at[j, 2]
            inverse = f32(1) / (dx * dx + dy * dy + dz * dz + f32(0.5))
            sixth = inverse * inverse * inverse
            push = f32(24) * inverse * sixth * (f32(2) * sixth - f32(1))
            x, y, z = x + dx * push, y + dy * push, z + dz * push
        force[i, 0], force[i, 1], force[i, 2] = x, y, z
    return force


def _torch_forces(at: Tensor, near: Tensor) -> Tensor:
    d = at[:, None] - at[near]
    inverse = ((d * d).sum(2, keepdim=True) + 0.5).reciprocal()
    return (d * (24 * inverse**4 * (2 * inverse**3 - 1))).sum(1)


def _tridiagonal(diagonal: Array, right: Array) -> Array:
    x, (n, systems) = np.empty_like(right), right.shape
    for band in prange(-(-systems // _BAND)):
        part = slice(band * _BAND, (band + 1) * _BAND)
        ratios, before = np.zeros((n + 1, _BAND)), np.zeros(_BAND)
        for i in range(n):
            d, r, out = diagonal[i][part], right[i][part], x[i][part]
            for s in range(len(out)):
                ratios[i + 1, s] = ratio = 1 / (d[s] - ratios[i, s])
                before[s] = out[s] = (r[s] + before[s]) * ratio
        for i in range(n - 2, -1, -1):
            out = x[i][part]
            for s in range(len(out)):
                before[s] = out[s] = out[s] + ratios[i + 1, s] * before[s]
    return x


def _torch_tridiagonal(diagonal: Tensor, right: Tensor) -> Tensor:
    ratios, x = [diagonal[0].reciprocal()], [right[0] / diagonal[0]]
    for i in range(1, len(right)):
        ratios.append((diagonal[i] - ratios[-1]).reciprocal())
        x.append((right[i] + x[-1]) * ratios[-1])
    for i in reversed(range(len(right) - 1)):
        x[i] += ratios[i] * x[i + 1]
    return torch.stack(x)


def _edit_distance(a: Array, b: Array) -> Array:
    distance, n = np.empty(a.shape[1], np.int32), len(a)
    for band in prange(-(-len(distance) // _BAND)):
        part = slice(band * _BAND, (band + 1) * _BAND)
        old, new = np.empty((n + 1, _BAND), np.int32), np.empty((n + 1, _BAND), np.int32)
        for j in range(n + 1):
            old[j] = j
        for i in range(n):
            new[0], letters = i + 1, a[i][part]
            for j in range(n):
                others, corner, above, left, out = (
                    b[j][part],
                    old[j],
                    old[j + 1],
                    new[j],
                    new[j + 1],
                )
                for p in range(len(letters)):
                    kept = np.int32(corner[p] + (letters[p] != others[p]))
                    out[p] = min(kept, np.int32(min(left[p], above[p]) + 1))
            old, new = new, old
        distance[part] = old[n, : len(distance[part])]
    return distance


def _torch_edit_distance(a: Tensor, b: Tensor) -> Tensor:
    places = torch.arange(len(a) + 1, dtype=torch.int32)[:, None]
    row = places.expand(-1, a.shape[1])
    for letters in a:
        steps = torch.minimum(row[:-1] + (letters != b), row[1:] + 1)
        row = (torch.cat([row[:1] + 1, steps]) - places).cummin(0).values + places
    return row[-1]


def _search(keys: Array, queries: Array) -> Array:
    places = np.empty(len(queries), np.int64)
    for q in prange(len(queries)):
        low, count = 0, len(keys)
        while count > 1:
            half = count >> 1
            low, count = low + half * (keys[low + half - 1] < queries[q]), count - half
        places[q] = low + (keys[low] < queries[q])
    return places


def _min_plus(a: Array, b: Array) -> Array:
    c = np.full((len(a), b.shape[1]), f32(3e38))
    for m in prange(len(a)):
        out = c[m]
        for k in range(len(b)):
            first, row = a[m, k], b[k]
            for n in range(len(out)):
                out[n] = min(out[n], first + row[n])
    return c


def _rotary(x: Array, cos: Array, sin: Array) -> Array:
    y = np.empty_like(x)
    for t in prange(len(x)):
        for h in range(x.shape[1]):
            for p in range(cos.shape[1]):
                even, odd = x[t, h, 2 * p], x[t, h, 2 * p + 1]
                y[t, h, 2 * p] = even * cos[t, p] - odd * sin[t, p]
                y[t, h, 2 * p + 1] = odd * cos[t, p] + even * sin[t, p]
    return y


def _torch_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = torch.view_as_complex(x.view(*x.shape[:2], -1, 2)) * torch.complex(cos, sin)[:, None]
    return torch.view_as_real(turned).flatten(2)


def _quantize(x: Array) -> tuple[Array, Array]:
    q, scales = np.empty(x.shape, np.int8), np.empty(len(x), f32)
    for g in prange(len(x)):
        peak = f32(1e-10)
        for i in range(x.shape[1]):
            peak = max(peak, abs(x[g, i]))
        scales[g] = scale = peak / f32(127)
        for i in range(x.shape[1]):
            q[g, i] = np.int32(np.floor(x[g, i] / scale + f32(0.5)))
    return q, scales


def _torch_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1).clamp(min=1e-10) / 127
    return (x / scales[:, None] + 0.5).floor().char(), scales


def _route(logits: Array) -> tuple[Array, Array]:
    weights, experts = np.empty((len(logits), 4), f32), np.empty((len(logits), 4), np.int32)
    for t in prange(len(logits)):
        scores = np.exp(logits[t] - logits[t].max())
        total = scores.sum()
        for k in range(4):
            experts[t, k] = best = scores.argmax()
            weights[t, k], scores[best] = scores[best] / total, -1
    return weights, experts


def _batch_norm(x: Array, mean: Array, var: Array) -> Array:
    y = np.empty_like(x)
    for b in prange(len(x)):
        for c in range(len(mean)):
            centre, scale = mean[c], f32(1 / math.sqrt(var[c] + 1e-5))
            for i in range(x.shape[2]):
                y[b, c, i] = max((x[b, c, i] - centre) * scale, f32(0))
    return y


def _recurrence(gates: Array, x: Array) -> Array:
    y = np.empty_like(x)
    for row in prange(len(x)):
        state = f32(0)
        for t in range(x.shape[1]):
            y[row, t] = state = state * gates[row, t] + x[row, t]
    return y


def _torch_recurrence(gates: Tensor, x: Tensor) -> Tensor:
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(torch.addcmul(x[:, t], states[-1], gates[:, t]))
    return torch.stack(states, 1)


def _index_add(x: Array, index: Array, count: int) -> Array:
    y = np.zeros((count, x.shape[1]), f32)
    for thread in prange(_THREADS):
        for m in range(len(x)):
            if index[m] * _THREADS // count == thread:
                out = y[index[m]]
                for n in range(len(out)):
                    out[n] += x[m, n]
    return y


def _sample(image: Array, points: Array) -> Array:
    out, (height, width) = np.empty(len(points), f32), image.shape
    for i in prange(len(points)):
        x = (points[i, 0] + f32(1)) * f32(0.5 * (width - 1))
        y = (points[i, 1] + f32(1)) * f32(0.5 * (height - 1))
        left, top, total = math.floor(x), math.floor(y), f32(0)
        for v in range(top, top + 2):
            for u in range(left, left + 2):
                if 0 <= v < height and 0 <= u < width:
                    weight = (f32(1) - abs(x - f32(u))) * (f32(1) - abs(y - f32(v)))
                    total += weight * image[v, u]
        out[i] = total
    return out


def _torch_sample(image: Tensor, points: Tensor) -> Tensor:
    # It gives each image of a batch to one thread.
    images, grids = image.expand(8, 1, -1, -1), points.view(8, 1, -1, 2)
    return functional.grid_sample(images, grids, align_corners=True).flatten()


def _boxes(n: int) -> Tensor:
    corners = rand(n, 2)
    return torch.cat([corners, corners + 0.1 + rand(n, 2)], 1)


def _overlap(a: Array, b: Array) -> Array:
    out, sides = np.empty((len(a), len(b)), f32), b.T.copy()
    for i in prange(len(a)):
        ax, ay, ar, ab = a[i, 0], a[i, 1], a[i, 2], a[i, 3]
        for j in range(len(b)):
            bx, by, br, bb = sides[0, j], sides[1, j], sides[2, j], sides[3, j]
            shared = max(min(ar, br) - max(ax, bx), f32(0)) * max(min(ab, bb) - max(ay, by), f32(0))
            out[i, j] = shared / ((ar - ax) * (ab - ay) + (br - bx) * (bb - by) - shared)
    return out


def _torch_overlap(a: Tensor, b: Tensor) -> Tensor:
    sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
    first, second = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (a, b))
    shared = sides.clamp(min=0).prod(2)
    return shared / (first[:, None] + second - shared)


def _torch_decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q[None, :, None], k[None], v[None])[0, :, 0]


def _torch_causal_conv(x: Tensor, w: Tensor) -> Tensor:
    # As an image with its channels last, it needs no transposing.
    y = torch.conv2d(x.T[None, :, None], w[:, None, None], padding=(0, 3), groups=len(w))
    return functional.silu(y[0, :, 0].T[: len(x)])


# fmt: off
ROWS = {row.name: row for row in [
    Row("fir", (1 << 20, 63), (700, 5), lambda n, k: (randn(n), randn(k)),
        lambda x, taps: torch.conv1d(x[None], taps[None, None])[0], np.correlate, _fir),
    Row("median", (1080, 1920), (11, 300), lambda h, w: [_bytes(256, h, w)],
        _torch_median, None, _median),
    Row("halve", (2160, 3840), (6, 280), lambda h, w: [_bytes(256, h, w, 3)],
        _torch_halve, None, _halve),
    Row("life", (2000, 2000), (19, 150), lambda h, w: [_bytes(2, h, w)], _torch_life, None, _life),
    Row("garch", (4000, 750), (37, 21), lambda s, d: [randn(s, d)], _torch_garch, None, _garch),
    Row("forces", (32768, 64), (50, 64), lambda n, k: (9 * rand(n, 3), randint(n, (n, k)).int()),
        _torch_forces, None, _forces),
    Row("tridiagonal", (128, 10000), (9, 70),
        lambda n, s: (3 + rand(n, s).double(), randn(n, s).double()),
        _torch_tridiagonal, None, _tridiagonal),
    Row("edit_distance", (100, 2000), (9, 37), lambda n, p: (_bytes(4, n, p), _bytes(4, n, p)),
        _torch_edit_distance, None, _edit_distance),
    Row("search", (100000, 500000), (50, 150), lambda n, q: (randn(n).sort().values, randn(q)),
        torch.searchsorted, None, _search),
    Row("min_plus", (500,), (70,), lambda n: (rand(n, n), rand(n, n)),
        lambda a, b: torch.stack([(row[:, None] + b).amin(0) for row in a]), None, _min_plus),
    Row("rotary", (1024, 32, 128), (3, 2, 32),
        lambda t, h, d: (randn(t, h, d), randn(t, d // 2), randn(t, d // 2)),
        _torch_rotary, None, _rotary),
    Row("quantize", (32768, 128), (5, 128), lambda g, n: [randn(g, n)],
        _torch_quantize, None, _quantize, outliers=1e-4),
    Row("route", (16384, 60), (9, 60), lambda t, n: [randn(t, n)],
        lambda logits: tuple(logits.softmax(1).topk(4)), None, _route, outliers=1e-4),
    Row("batch_norm", (32, 512, 196), (2, 5, 196),
        lambda b, c, n: (randn(b, c, n), randn(c), 1 + rand(c)),
        lambda x, mean, var: functional.batch_norm(x, mean, var).relu_(), None, _batch_norm),
    Row("recurrence", (2048, 1000), (3, 50), lambda r, n: (rand(r, n), randn(r, n)),
        _torch_recurrence, None, _recurrence),
    Row("index_add", (50000, 96, 5000), (40, 20, 7),
        lambda m, n, count: (randn(m, n), randint(count, (m,)), count),
        lambda x, index, count: x.new_zeros(count, x.shape[1]).index_add_(0, index, x),
        None, _index_add),
    Row("sample", (512, 1 << 20), (20, 304), lambda s, n: (randn(s, s), 2.1 * rand(n, 2) - 1.05),
        _torch_sample, None, _sample, tolerance=2e-4),
    Row("overlap", (2000,), (70,), lambda n: (_boxes(n), _boxes(n)),
        _torch_overlap, None, _overlap),
    Row("decode", (32, 1000, 64), (2, 70, 16),
        lambda h, n, d: (randn(h, d), randn(h, n, d), randn(h, n, d)), _torch_decode),
    Row("causal_conv", (2048, 1536), (40, 70), lambda t, c: (randn(t, c), randn(c, 4)),
        _torch_causal_conv),
]}
# fmt: on
