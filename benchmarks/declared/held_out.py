"""Kernels from all fields that were written after the scheduler's rules."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, rand, randint, randn

from benchmarks.declared.row import Row, f32, prange
from tilery_compiler.ir.types import Array


def _torch_focal_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    p = logits.sigmoid()
    right = torch.where(wanted, p, 1 - p)
    return (-((1 - right) ** 2) * (right + 1e-6).log()).sum(1)


FOCAL_LOSS = Row(
    "focal_loss",
    (40_000, 80),
    (5, 21),
    lambda m, n: (randn(m, n), rand(m, n) < 0.1),
    _torch_focal_loss,
)


def _torch_late_interaction(query: Tensor, documents: Tensor) -> Tensor:
    return (documents @ query.T).amax(1).sum(1)


LATE_INTERACTION = Row(
    "late_interaction",
    (200, 180, 32, 128),
    (3, 19, 16, 16),
    lambda n, length, q, d: (randn(q, d), randn(n, length, d)),
    _torch_late_interaction,
)


def _torch_tone_map(image: Tensor, exposure: float) -> Tensor:
    light = exposure * (0.2126 * image[..., 0] + 0.7152 * image[..., 1] + 0.0722 * image[..., 2])
    return (exposure * image / (1 + light)[..., None]).sqrt()


def _tone_map(image: Array, exposure: float) -> Array:
    result, gain = np.empty_like(image), f32(exposure)
    for y in prange(len(image)):
        line, target = image[y].ravel(), result[y].ravel()
        for x in range(image.shape[1]):
            r, g, b = line[3 * x], line[3 * x + 1], line[3 * x + 2]
            scale = gain / (f32(1) + gain * (f32(0.2126) * r + f32(0.7152) * g + f32(0.0722) * b))
            for c in range(3):
                target[3 * x + c] = np.sqrt(line[3 * x + c] * scale)
    return result


TONE_MAP = Row(
    "tone_map",
    (1080, 1920),
    (5, 23),
    lambda h, w: (0.1 + rand(h, w, 3), 2.0),
    _torch_tone_map,
    numba=_tone_map,
)


def _torch_match(image: Tensor, patch: Tensor) -> Tensor:
    windows = image.unfold(0, len(patch), 1).unfold(1, patch.shape[1], 1)
    return (windows - patch).abs().sum((2, 3))


def _match(image: Array, patch: Array) -> Array:
    cost = np.zeros((len(image) - len(patch) + 1, image.shape[1] - patch.shape[1] + 1), f32)
    for y in prange(len(cost)):
        for dy in range(len(patch)):
            for dx in range(patch.shape[1]):
                line, wanted, total = image[y + dy, dx:], patch[dy, dx], cost[y]
                for x in range(len(total)):
                    total[x] += abs(line[x] - wanted)
    return cost


MATCH = Row(
    "match",
    (480, 640, 12),
    (9, 25, 3),
    lambda h, w, side: (rand(h, w), rand(side, side)),
    _torch_match,
    numba=_match,
)


def _torch_burgers(u: Tensor, step: float) -> Tensor:
    middle, left, right = u[1:-1, 1:-1], u[1:-1, :-2], u[1:-1, 2:]
    slope = torch.where(middle > 0, middle - left, right - middle)
    spread = left + right + u[:-2, 1:-1] + u[2:, 1:-1] - 4 * middle
    return middle + step * (0.1 * spread - middle * slope)


def _burgers(u: Array, step: float) -> Array:
    result = np.empty((len(u) - 2, u.shape[1] - 2), f32)
    for y in prange(len(result)):
        for x in range(result.shape[1]):
            middle, left, right = u[y + 1, x + 1], u[y + 1, x], u[y + 1, x + 2]
            slope = middle - left if middle > 0 else right - middle
            spread = left + right + u[y, x + 1] + u[y + 2, x + 1] - f32(4) * middle
            result[y, x] = middle + f32(step) * (f32(0.1) * spread - middle * slope)
    return result


BURGERS = Row(
    "burgers",
    (2000, 2000),
    (9, 21),
    lambda h, w: (randn(h, w), 0.1),
    _torch_burgers,
    numba=_burgers,
)


def _torch_average_price(noise: Tensor, drift: float, spread: float) -> Tensor:
    return (drift + spread * noise).cumsum(1).exp().mean(1)


def _average_price(noise: Array, drift: float, spread: float) -> Array:
    price = np.empty(len(noise), f32)
    for path in prange(len(noise)):
        level = total = f32(0)
        for t in range(noise.shape[1]):
            level += f32(drift) + f32(spread) * noise[path, t]
            total += np.exp(level)
        price[path] = total / noise.shape[1]
    return price


AVERAGE_PRICE = Row(
    "average_price",
    (20_000, 252),
    (5, 37),
    lambda paths, days: (randn(paths, days), 2e-4, 0.01),
    _torch_average_price,
    numba=_average_price,
)


def _torch_impute(x: Tensor, known: Tensor) -> Tensor:
    return torch.where(known, x, torch.where(known, x, 0).sum(0) / known.sum(0).clamp(min=1))


def _impute(x: Array, known: Array) -> Array:
    totals, counts = np.zeros((8, x.shape[1]), f32), np.zeros((8, x.shape[1]), f32)
    for part in prange(8):
        for n in range(part * len(x) // 8, (part + 1) * len(x) // 8):
            for d in range(x.shape[1]):
                totals[part, d] += x[n, d] if known[n, d] else f32(0)
                counts[part, d] += f32(known[n, d])
    means, filled = totals.sum(0) / np.maximum(counts.sum(0), f32(1)), np.empty_like(x)
    for n in prange(len(x)):
        for d in range(x.shape[1]):
            filled[n, d] = x[n, d] if known[n, d] else means[d]
    return filled


IMPUTE = Row(
    "impute",
    (50_000, 100),
    (21, 9),
    lambda n, d: (randn(n, d), rand(n, d) < 0.9),
    _torch_impute,
    numba=_impute,
)


def _torch_bootstrap(x: Tensor, drawn: Tensor) -> Tensor:
    return x[drawn].var(1)


def _bootstrap(x: Array, drawn: Array) -> Array:
    variance, count = np.empty(len(drawn), f32), drawn.shape[1]
    for b in prange(len(drawn)):
        sample, total, squares = np.empty(count, f32), f32(0), f32(0)
        for n in range(count):
            sample[n] = x[np.uint32(drawn[b, n])]
            total += sample[n]
        centre = total / f32(count)
        for n in range(count):
            squares += (sample[n] - centre) * (sample[n] - centre)
        variance[b] = squares / (count - 1)
    return variance


BOOTSTRAP = Row(
    "bootstrap",
    (2000, 2000),
    (5, 37),
    lambda b, n: (randn(n), randint(n, (b, n)).int()),
    _torch_bootstrap,
    numba=_bootstrap,
)


def _torch_face_areas(points: Tensor, faces: Tensor) -> Tensor:
    a, b, c = points[faces].unbind(1)
    return 0.5 * torch.cross(b - a, c - a, dim=1).square().sum(1).sqrt()


def _face_areas(points: Array, faces: Array) -> Array:
    area, flat = np.empty(len(faces), f32), points.ravel()
    for f in prange(len(faces)):
        a, b, c = np.uint32(3 * faces[f, 0]), np.uint32(3 * faces[f, 1]), np.uint32(3 * faces[f, 2])
        ux, uy, uz = flat[b] - flat[a], flat[b + 1] - flat[a + 1], flat[b + 2] - flat[a + 2]
        vx, vy, vz = flat[c] - flat[a], flat[c + 1] - flat[a + 1], flat[c + 2] - flat[a + 2]
        x, y, z = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
        area[f] = f32(0.5) * np.sqrt(x * x + y * y + z * z)
    return area


def _mesh(points: int, faces: int) -> tuple[Tensor, ...]:
    """Each face has three different points, which are numbered near each other."""
    first = torch.arange(faces)[:, None] * points // faces
    return randn(points, 3), ((first + randint(1, 7, (faces, 3)).cumsum(1)) % points).int()


FACE_AREAS = Row(
    "face_areas", (500_000, 1_000_000), (23, 37), _mesh, _torch_face_areas, numba=_face_areas
)


def _ratings(count: int, people: int, films: int, d: int) -> tuple[Tensor, ...]:
    who, what = randint(people, (count,)), randint(films, (count,))
    return who, what, 5 * rand(count), randn(people, d), randn(films, d)


def _torch_rating_errors(
    who: Tensor, what: Tensor, rating: Tensor, people: Tensor, films: Tensor
) -> Tensor:
    return rating - (people.index_select(0, who) * films.index_select(0, what)).sum(1)


def _rating_errors(who: Array, what: Array, rating: Array, people: Array, films: Array) -> Array:
    error = np.empty_like(rating)
    for r in prange(len(rating)):
        person, film, total = np.uint64(who[r]), np.uint64(what[r]), f32(0)
        for d in range(people.shape[1]):
            total += people[person, d] * films[film, d]
        error[r] = rating[r] - total
    return error


RATING_ERRORS = Row(
    "rating_errors",
    (500_000, 50_000, 10_000, 40),
    (37, 11, 7, 9),
    _ratings,
    _torch_rating_errors,
    numba=_rating_errors,
)
