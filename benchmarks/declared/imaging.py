"""Imaging. The peers may count on three channels, as code for RGB does."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, rand, randint
from torch.nn import functional

from benchmarks.declared.row import Row, f32, prange
from tilery_compiler.ir.types import Array


def _pixels(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def _normalised(taps: Tensor) -> Tensor:
    return taps / taps.sum()


def _shifted(image: Tensor, radius: int) -> dict[tuple[int, int], Tensor]:
    """The image at each offset along its last two axes, with its edges repeated."""
    padded = functional.pad(image[None], [radius] * 4, "replicate")[0]
    (height, width), span = image.shape[-2:], range(2 * radius + 1)
    return {
        (i - radius, j - radius): padded[..., i : i + height, j : j + width]
        for i in span
        for j in span
    }


def _torch_filter5(image: Tensor, taps: Tensor) -> Tensor:
    planes = image.permute(2, 0, 1)[None].to(taps.dtype)
    padded = functional.pad(planes, [2] * 4, "replicate").contiguous()
    total = functional.conv2d(padded, taps.expand(3, 1, 5, 5), taps.new_full([3], 0.5), groups=3)
    return total[0].byte().permute(1, 2, 0).contiguous()


def _shifted_filter5(image: Tensor, taps: Tensor) -> Tensor:
    """In float64 a convolution takes seconds."""
    planes = image.permute(2, 0, 1).to(taps.dtype).contiguous()
    total = torch.full_like(planes, 0.5)
    for (dy, dx), other in _shifted(planes, 2).items():
        total.addcmul_(other, taps[dy + 2, dx + 2])
    return total.byte().permute(1, 2, 0)


def _filter5(image: Array, taps: Array) -> Array:
    height, width = len(image), image.shape[1] * 3
    flat, result = image.reshape(height, width), np.empty((height, width), np.uint8)
    for strip in prange((height + 23) // 24):
        first = int(strip) * 24
        padded, total = np.empty((28, width + 12), f32), np.empty(width, f32)
        for i in range(28):
            line = flat[min(max(first + i - 2, 0), height - 1)]
            for x in range(width):
                padded[i, x + 6] = line[x]
            for x in range(6):
                padded[i, x], padded[i, width + 6 + x] = line[x % 3], line[width - 3 + x % 3]
        for i in range(min(24, height - first)):
            total[:] = 0.5
            for dy in range(5):
                line, (a, b, c, d, e) = padded[i + dy], taps[dy]
                for x in range(width):
                    left = a * line[x] + b * line[x + 3] + c * line[x + 6]
                    total[x] += left + d * line[x + 9] + e * line[x + 12]
            target = result[first + i]
            for x in range(width):
                target[x] = np.int32(total[x])
    return result.reshape(image.shape)


FILTER5 = Row(
    "filter5",
    (1080, 1920),
    (9, 13),
    lambda h, w: (_pixels(h, w, 3), _normalised(rand(5, 5))),
    _torch_filter5,
    numba=_filter5,
    reference=_shifted_filter5,
)


def _torch_gaussian(image: Tensor, taps: Tensor) -> Tensor:
    """Adds shifted slices, which is quicker than a convolution of one channel."""
    total = functional.pad(image[None], [5] * 4, "reflect")[0]
    for axis, size in enumerate(image.shape):
        parts = [total.narrow(axis, k, size) for k in range(11)]
        total = parts[0] * taps[0]
        for k in range(1, 11):
            total.addcmul_(parts[k], taps[k])
    return total


def _gaussian(image: Array, taps: Array) -> Array:
    (height, width), result = image.shape, np.empty_like(image)
    for strip in prange((height + 15) // 16):
        line, own = np.empty(width + 10, f32), taps.copy()
        for y in range(strip * 16, min(strip * 16 + 16, height)):
            line[:] = 0
            for k in range(11):
                source = image[height - 1 - abs(height - 1 - abs(y + k - 5))]
                for x in range(width):
                    line[x + 5] += own[k] * source[x]
            for k in range(5):
                line[k], line[width + 5 + k] = line[10 - k], line[width + 3 - k]
            for x in range(width):
                total = f32(0)
                for k in range(11):
                    total += own[k] * line[x + k]
                result[y, x] = total
    return result


GAUSSIAN = Row(
    "gaussian",
    (1440, 2560),
    (13, 19),
    lambda h, w: (rand(h, w), _normalised(torch.exp(-(torch.arange(-5, 6) ** 2) / 8))),
    _torch_gaussian,
    numba=_gaussian,
)


def _torch_sobel(image: Tensor) -> Tensor:
    at = _shifted(image, 1)
    falling, rising = at[1, 1] - at[-1, -1], at[-1, 1] - at[1, -1]
    across = falling + rising + 2 * (at[0, 1] - at[0, -1])
    down = falling - rising + 2 * (at[1, 0] - at[-1, 0])
    return (across * across + down * down).sqrt()


def _sobel(image: Array) -> Array:
    (height, width), result = image.shape, np.empty_like(image)
    for strip in prange((height + 15) // 16):
        smooth, slope = np.empty(width + 2, f32), np.empty(width + 2, f32)
        for y in range(strip * 16, min(strip * 16 + 16, height)):
            above, centre, below = image[max(y - 1, 0)], image[y], image[min(y + 1, height - 1)]
            for x in range(width):
                smooth[x + 1] = above[x] + f32(2) * centre[x] + below[x]
                slope[x + 1] = below[x] - above[x]
            smooth[0], smooth[-1], slope[0], slope[-1] = smooth[1], smooth[-2], slope[1], slope[-2]
            for x in range(width):
                across = smooth[x + 2] - smooth[x]
                down = slope[x] + f32(2) * slope[x + 1] + slope[x + 2]
                result[y, x] = math.sqrt(across * across + down * down)
    return result


SOBEL = Row("sobel", (1440, 2560), (9, 19), lambda h, w: (rand(h, w),), _torch_sobel, numba=_sobel)


def _torch_resize(image: Tensor, *size: int) -> Any:
    """PyTorch has a kernel for just this layout of bytes."""
    planes = image[None].permute(0, 3, 1, 2)
    return functional.interpolate(planes, size, mode="bilinear")[0].permute(1, 2, 0)


def _resize(image: Array, height: int, width: int) -> Array:
    rows, columns, _ = image.shape
    flat, result = image.reshape(rows, -1), np.empty((height, width * 3), np.uint8)
    places, shares = np.empty(width * 3, np.uint32), np.empty(width * 3, f32)
    for x in range(width * 3):
        u = max((x // 3 + 0.5) * columns / width - 0.5, 0)
        places[x], shares[x] = int(u) * 3 + x % 3, u - int(u)
    for y in prange(height):
        v = max((y + 0.5) * rows / height - 0.5, 0)
        above, below, share = flat[int(v)], flat[min(int(v) + 1, rows - 1)], f32(v - int(v))
        line = np.empty(columns * 3 + 3, f32)
        for x in range(columns * 3):
            line[x] = f32(above[x]) + (f32(below[x]) - f32(above[x])) * share + f32(0.5)
        for c in range(3):
            line[columns * 3 + c] = line[columns * 3 - 3 + c]
        for x in range(width * 3):
            left, right = line[places[x]], line[places[x] + np.uint32(3)]
            result[y, x] = np.int32(left + (right - left) * shares[x])
    return result.reshape(height, width, 3)


RESIZE = Row(
    "resize",
    (720, 1280, 1080, 1920),
    (7, 9, 11, 20),
    lambda h, w, height, width: (_pixels(h, w, 3), height, width),
    _torch_resize,
    numba=_resize,
    reference=lambda image, *size: (_torch_resize(image.double(), *size) + 0.5).byte(),
)


def _grey(image: Array) -> Array:
    flat, result = image.reshape(len(image), -1), np.empty(image.shape[:2], np.uint8)
    for y in prange(len(image)):
        line = flat[y]
        for x in range(image.shape[1]):
            r, g, b = f32(line[3 * x]), f32(line[3 * x + 1]), f32(line[3 * x + 2])
            result[y, x] = np.int32(f32(0.5) + f32(0.299) * r + f32(0.587) * g + f32(0.114) * b)
    return result


GREY = Row(
    "grey",
    (2160, 3840),
    (9, 19),
    lambda h, w: (_pixels(h, w, 3),),
    lambda x: (0.5 + 0.299 * x[..., 0] + 0.587 * x[..., 1] + 0.114 * x[..., 2]).byte(),
    numba=_grey,
)


def _histogram(image: Array) -> Any:
    parts = np.zeros((8, 256), np.int32)
    for part in prange(8):
        counts = parts[part]
        for y in range(part * len(image) // 8, (part + 1) * len(image) // 8):
            for value in image[y]:
                counts[value] += 1
    return parts.sum(0)


HISTOGRAM = Row(
    "histogram",
    (2160, 3840),
    (19, 37),
    lambda h, w: (_pixels(h, w),),
    lambda image: torch.bincount(image.ravel(), minlength=256),
    lambda image: np.bincount(image.ravel(), minlength=256),
    _histogram,
    compiled=False,  # The size of a `bincount` depends on the data.
)


def _torch_bilateral(image: Tensor, sigma_space: float, sigma_value: float) -> Tensor:
    total, weights = torch.zeros_like(image), torch.zeros_like(image)
    for (dy, dx), other in _shifted(image, 3).items():
        near = -0.5 * (dy * dy + dx * dx) / sigma_space**2
        weight = (other - image).square_().mul_(-0.5 / sigma_value**2).add_(near).exp_()
        total.addcmul_(weight, other)
        weights += weight
    return total / weights


def _bilateral(image: Array, sigma_space: float, sigma_value: float) -> Array:
    (height, width), result = image.shape, np.empty_like(image)
    scale = f32(-0.5 / sigma_value**2)
    for y in prange(height):
        total, weights, line = np.zeros(width, f32), np.zeros(width, f32), np.empty(width + 6, f32)
        for dy in range(-3, 4):
            source = image[min(max(np.int64(y) + dy, 0), height - 1)]
            line[:3], line[3:-3], line[-3:] = source[0], source, source[-1]
            for dx in range(7):
                near = f32(-0.5 * (dy * dy + (dx - 3) ** 2) / sigma_space**2)
                for x in range(width):
                    step = line[x + dx] - image[y, x]
                    weight = math.exp(near + scale * step * step)
                    total[x] += weight * line[x + dx]
                    weights[x] += weight
        for x in range(width):
            result[y, x] = total[x] / weights[x]
    return result


BILATERAL = Row(
    "bilateral",
    (720, 1280),
    (9, 19),
    lambda h, w: (rand(h, w), 2.0, 0.2),
    _torch_bilateral,
    numba=_bilateral,
)


def _integral_image(image: Array) -> Array:
    """Each strip starts from the column sums above it, so that the result is written once."""
    (height, width), result = image.shape, np.empty(image.shape, np.int32)
    sums = np.zeros((8, width), np.int32)
    for part in prange(8):
        for y in range(part * height // 8, (part + 1) * height // 8):
            for x in range(width):
                sums[part, x] += image[y, x]
    for part in prange(8):
        columns = np.zeros(width, np.int32)
        for earlier in range(part):
            for x in range(width):
                columns[x] += sums[earlier, x]
        for y in range(part * height // 8, (part + 1) * height // 8):
            line, target, total = image[y], result[y], 0
            for x in range(width):
                columns[x] += line[x]
            for x in range(width):
                total += columns[x]
                target[x] = total
    return result


INTEGRAL_IMAGE = Row(
    "integral_image",
    (2160, 3840),
    (19, 37),
    lambda h, w: (_pixels(h, w),),
    lambda image: image.cumsum(1, dtype=torch.int32).cumsum_(0),
    lambda image: image.cumsum(1, np.int32).cumsum(0, np.int32),
    _integral_image,
)


def _torch_unsharp(image: Tensor, amount: float) -> Tensor:
    padded = functional.pad(image[None], [3] * 4, "replicate")[0]
    rows = reduce(torch.add, (padded[:, k : k + image.shape[1]] for k in range(7)))
    total = reduce(torch.add, (rows[k : k + len(image)] for k in range(7)))
    return image + amount * (image - total / 49)


def _unsharp(image: Array, amount: float) -> Array:
    (height, width), result = image.shape, np.empty_like(image)
    keep, take = f32(1 + amount), f32(amount / 49)
    for y in prange(height):
        sums = np.zeros(width + 6, f32)
        inner = sums[3:]
        for dy in range(-3, 4):
            row = image[min(max(y + dy, 0), height - 1)]
            for x in range(width):
                inner[x] += row[x]
        sums[:3], sums[-3:] = sums[3], sums[-4]
        for x in range(width):
            total = f32(0)
            for dx in range(7):
                total += sums[x + dx]
            result[y, x] = keep * image[y, x] - take * total
    return result


UNSHARP = Row(
    "unsharp", (2048, 2560), (9, 21), lambda h, w: (rand(h, w), 0.7), _torch_unsharp, numba=_unsharp
)


def _torch_chroma(image: Tensor) -> Tensor:
    red, green, blue = image.unbind(2)
    plane = 0.5 * blue - 0.169 * red - 0.331 * green
    return (128 + functional.avg_pool2d(plane[None], 2)[0]).byte()


def _chroma(image: Array) -> Array:
    result = np.empty((image.shape[0] // 2, image.shape[1] // 2), np.uint8)
    for y in prange(len(result)):
        a, b = image[2 * y].ravel(), image[2 * y + 1].ravel()
        for x in range(result.shape[1]):
            at = 6 * x
            red = f32(a[at]) + f32(a[at + 3]) + f32(b[at]) + f32(b[at + 3])
            green = f32(a[at + 1]) + f32(a[at + 4]) + f32(b[at + 1]) + f32(b[at + 4])
            blue = f32(a[at + 2]) + f32(a[at + 5]) + f32(b[at + 2]) + f32(b[at + 5])
            mixed = f32(0.5) * blue - f32(0.169) * red - f32(0.331) * green
            result[y, x] = np.uint8(f32(128) + f32(0.25) * mixed)
    return result


CHROMA = Row(
    "chroma",
    (2160, 3840),
    (7, 22),
    lambda h, w: (randint(256, (h, w, 3), dtype=torch.uint8),),
    _torch_chroma,
    numba=_chroma,
)


def _torch_decode_video(luma: Tensor, colour: Tensor) -> Tensor:
    u, v = (colour.float() - 128).repeat_interleave(2, 0).repeat_interleave(2, 1).unbind(2)
    planes = luma + 1.402 * v, luma - 0.344 * u - 0.714 * v, luma + 1.772 * u
    return torch.stack(planes, 2).clamp(0, 255).byte()


def _decode_video(luma: Array, colour: Array) -> Array:
    (height, width), low, high = luma.shape, f32(0), f32(255)
    image = np.empty((height, width, 3), np.uint8)
    for y in prange(height):
        levels, pairs, row = luma[y], colour[y // 2].ravel(), image[y].ravel()
        for x in range(width // 2):
            u, v = f32(pairs[2 * x]) - f32(128), f32(pairs[2 * x + 1]) - f32(128)
            red, green, blue = f32(1.402) * v, f32(-0.344) * u - f32(0.714) * v, f32(1.772) * u
            for k in range(2):
                level, at = f32(levels[2 * x + k]), 6 * x + 3 * k
                row[at] = np.uint8(min(max(level + red, low), high))
                row[at + 1] = np.uint8(min(max(level + green, low), high))
                row[at + 2] = np.uint8(min(max(level + blue, low), high))
    return image


DECODE_VIDEO = Row(
    "decode_video",
    (2160, 3840),
    (6, 22),
    lambda h, w: (randint(256, (h, w)).byte(), randint(256, (h // 2, w // 2, 2)).byte()),
    _torch_decode_video,
    numba=_decode_video,
)


def _torch_similarity(a: Tensor, b: Tensor) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        rows = reduce(torch.add, (x[k : k + len(x) - 6] for k in range(7)))
        return reduce(torch.add, (rows[:, k : k + x.shape[1] - 6] for k in range(7))) / 49

    mp, mq = mean(a), mean(b)
    both, squares = mp * mq, mp * mp + mq * mq
    spread, shared = mean(a * a + b * b) - squares, mean(a * b) - both
    return (2 * both + 1e-4) * (2 * shared + 9e-4) / ((squares + 1e-4) * (spread + 9e-4))


def _similarity(a: Array, b: Array) -> Array:
    width, share = a.shape[1], f32(1 / 49)
    result = np.empty((len(a) - 6, width - 6), f32)
    for y in prange(len(result)):
        sums = np.zeros((4, width), f32)
        ps, qs, both, squares = sums[0], sums[1], sums[2], sums[3]
        for dy in range(7):
            p, q = a[y + dy], b[y + dy]
            for x in range(width):
                ps[x] += p[x]
                qs[x] += q[x]
                both[x] += p[x] * q[x]
                squares[x] += p[x] * p[x] + q[x] * q[x]
        for x in range(width - 6):
            mp = mq = shared = spread = f32(0)
            for dx in range(7):
                mp, mq = mp + ps[x + dx], mq + qs[x + dx]
                shared, spread = shared + both[x + dx], spread + squares[x + dx]
            mp, mq = mp * share, mq * share
            level = mp * mp + mq * mq
            above = (f32(2) * mp * mq + f32(1e-4)) * (
                f32(2) * (shared * share - mp * mq) + f32(9e-4)
            )
            result[y, x] = above / ((level + f32(1e-4)) * (spread * share - level + f32(9e-4)))
    return result


SIMILARITY = Row(
    "similarity",
    (1080, 1920),
    (9, 25),
    lambda h, w: (rand(h, w), rand(h, w)),
    _torch_similarity,
    numba=_similarity,
)


def _torch_harris(image: Tensor) -> Tensor:
    def window(x: Tensor) -> Tensor:
        rows = x[:-2] + x[1:-1] + x[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    gx, gy = image[1:-1, 2:] - image[1:-1, :-2], image[2:, 1:-1] - image[:-2, 1:-1]
    xx, yy, xy = window(gx * gx), window(gy * gy), window(gx * gy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def _harris(image: Array) -> Array:
    response = np.empty((len(image) - 4, image.shape[1] - 4), f32)
    for y in prange(len(response)):
        for x in range(response.shape[1]):
            xx = yy = xy = f32(0)
            for dy in range(3):
                for dx in range(3):
                    gx = image[y + dy + 1, x + dx + 2] - image[y + dy + 1, x + dx]
                    gy = image[y + dy + 2, x + dx + 1] - image[y + dy, x + dx + 1]
                    xx, yy, xy = xx + gx * gx, yy + gy * gy, xy + gx * gy
            response[y, x] = xx * yy - xy * xy - f32(0.04) * (xx + yy) * (xx + yy)
    return response


HARRIS = Row(
    "harris", (1440, 2560), (9, 25), lambda h, w: (rand(h, w),), _torch_harris, numba=_harris
)


def _torch_composite(top: Tensor, under: Tensor) -> Tensor:
    alpha = top[..., 3:].int()
    return ((top[..., :3] * alpha + under * (255 - alpha) + 127) // 255).byte()


def _composite(top: Array, under: Array) -> Array:
    image, u32 = np.empty_like(under), np.uint32
    for y in prange(len(top)):
        over, below, row = top[y].ravel(), under[y].ravel(), image[y].ravel()
        for x in range(top.shape[1]):
            alpha = u32(over[4 * x + 3])
            for c in range(3):
                mixed = over[4 * x + c] * alpha + below[3 * x + c] * (u32(255) - alpha) + u32(127)
                row[3 * x + c] = u32(mixed) // u32(255)
    return image


COMPOSITE = Row(
    "composite",
    (1440, 2560),
    (5, 23),
    lambda h, w: (randint(256, (h, w, 4)).byte(), randint(256, (h, w, 3)).byte()),
    _torch_composite,
    numba=_composite,
)
