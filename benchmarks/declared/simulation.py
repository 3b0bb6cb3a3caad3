"""Simulation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, rand, randn
from torch.nn import functional

from benchmarks.declared.row import Row, f32, prange
from tilery_compiler.ir.types import Array


def _fusable_gravity(pos: Tensor, mass: Tensor, eps: float, first: int = 0, count: int = 0) -> Any:
    x, y, z = (c - c[first : first + (count or len(c)), None] for c in pos.T.contiguous())
    scale = mass * (x * x + y * y + z * z + eps).rsqrt() ** 3
    return torch.stack([(d * scale).sum(1) for d in (x, y, z)], 1)


def _torch_gravity(pos: Tensor, mass: Tensor, eps: float) -> Tensor:
    """In blocks that stay in the cache."""
    return torch.cat([_fusable_gravity(pos, mass, eps, i, 32) for i in range(0, len(pos), 32)])


def _gravity_by_products(pos: Tensor, mass: Tensor, eps: float) -> Tensor:
    """Quick, but only float64 can bear its cancellation."""
    scale = torch.cdist(pos, pos).square_().add_(eps).rsqrt_().pow_(3).mul_(mass)
    return scale @ pos - scale.sum(1, keepdim=True) * pos


def _gravity(pos: Array, mass: Array, eps: float) -> Array:
    pull, along = np.empty_like(pos), pos.T.copy()
    for i in prange(len(pos)):
        ax = ay = az = f32(0)
        for j in range(len(pos)):
            x, y, z = along[0, j] - pos[i, 0], along[1, j] - pos[i, 1], along[2, j] - pos[i, 2]
            inverse = f32(1) / math.sqrt(x * x + y * y + z * z + f32(eps))
            scale = mass[j] * inverse * inverse * inverse
            ax, ay, az = ax + x * scale, ay + y * scale, az + z * scale
        pull[i, 0], pull[i, 1], pull[i, 2] = ax, ay, az
    return pull


GRAVITY = Row(
    "gravity",
    (4096,),
    (37,),
    lambda n: (randn(n, 3), rand(n), 0.01),
    _torch_gravity,
    numba=_gravity,
    compiled=_fusable_gravity,
    reference=_gravity_by_products,
)


def _torch_heat3d(u: Tensor, rate: float) -> Tensor:
    p, inner = functional.pad(u, [1] * 6), slice(1, -1)
    around = p[:-2, inner, inner] + p[2:, inner, inner]
    for part in (
        p[inner, :-2, inner],
        p[inner, 2:, inner],
        p[inner, inner, :-2],
        p[inner, inner, 2:],
    ):
        around += part
    return around.mul_(rate).add_(u, alpha=1 - 6 * rate)


def _heat3d(u: Array, rate: float) -> Array:
    (depth, height, width), result = u.shape, np.empty_like(u)
    outside, keep, take = np.zeros(width, f32), f32(1 - 6 * rate), f32(rate)
    for plane in prange(depth):
        z = np.int64(plane)
        for y in range(height):
            line, target = u[z, y], result[z, y]
            a, b = u[z - 1, y] if z else outside, u[z + 1, y] if z + 1 < depth else outside
            c, d = u[z, y - 1] if y else outside, u[z, y + 1] if y + 1 < height else outside
            for x in range(width - 2):
                around = a[x + 1] + b[x + 1] + c[x + 1] + d[x + 1] + line[x] + line[x + 2]
                target[x + 1] = keep * line[x + 1] + take * around
            for x, beside in (0, 1), (width - 1, width - 2):
                target[x] = keep * line[x] + take * (a[x] + b[x] + c[x] + d[x] + line[beside])
    return result


HEAT3D = Row(
    "heat3d",
    (192, 192, 192),
    (5, 7, 19),
    lambda *shape: (rand(shape), 0.1),
    _torch_heat3d,
    numba=_heat3d,
)


def _torch_gray_scott(u: Tensor, v: Tensor, feed: float, kill: float) -> tuple[Tensor, Tensor]:
    du, dv = (a.roll(1, 0) + a.roll(-1, 0) + a.roll(1, 1) + a.roll(-1, 1) - 4 * a for a in (u, v))
    reaction = u * v * v
    return u + 0.16 * du - reaction + feed * (1 - u), v + 0.08 * dv + reaction - (feed + kill) * v


def _gray_scott(u: Array, v: Array, feed: float, kill: float) -> tuple[Array, Array]:
    (height, width), next_u, next_v = u.shape, np.empty_like(u), np.empty_like(v)
    for row in prange(height):
        y, laplacians = np.int64(row), np.empty((2, width), f32)
        for field, a in enumerate((u, v)):
            above, line, below, d = a[y - 1], a[y], a[(y + 1) % height], laplacians[field]
            for x in range(width - 2):
                around = above[x + 1] + below[x + 1] + line[x] + line[x + 2]
                d[x + 1] = around - f32(4) * line[x + 1]
            for x in 0, -1:
                d[x] = above[x] + below[x] + line[x - 1] + line[x + 1] - f32(4) * line[x]
        for x in range(width):
            p, q = u[y, x], v[y, x]
            next_u[y, x] = p + f32(0.16) * laplacians[0, x] - p * q * q + f32(feed) * (f32(1) - p)
            next_v[y, x] = q + f32(0.08) * laplacians[1, x] + p * q * q - f32(feed + kill) * q
    return next_u, next_v


GRAY_SCOTT = Row(
    "gray_scott",
    (1500, 1500),
    (9, 19),
    lambda *shape: (rand(shape), rand(shape), 0.035, 0.065),
    _torch_gray_scott,
    numba=_gray_scott,
)


def _torch_mandelbrot(im: Tensor, re: Tensor, limit: int) -> Tensor:
    a, b = im.new_zeros(2, len(im), len(re))
    count = torch.zeros_like(a, dtype=torch.int32)
    for _ in range(limit):
        # A point that has left never comes back, even as a NaN.
        aa, bb = a * a, b * b
        count += aa + bb <= 4
        a, b = aa.sub_(bb).add_(re), torch.addcmul(im[:, None], a, b, value=2)
    return count


def _numpy_mandelbrot(im: Array, re: Array, limit: int) -> Array:
    """Drops the points that have left."""
    c = (re + 1j * im[:, None]).ravel()
    z, places, steps = np.zeros_like(c), np.arange(len(c)), np.full(len(c), limit, np.int32)
    for step in range(limit):
        inside = z.real**2 + z.imag**2 <= 4
        steps[places[~inside]] = step
        z, c, places = z[inside], c[inside], places[inside]
        z = z * z + c
    return steps.reshape(len(im), len(re))


def _mandelbrot(im: Array, re: Array, limit: int) -> Array:
    """Steps 64 points together, so that it vectorises, until all of them have left."""
    steps = np.empty((len(im), len(re)), np.int32)
    for y in prange(len(im)):
        a, b = np.empty(64, f32), np.empty(64, f32)
        for first in range(0, len(re), 64):
            points, count = re[first : first + 64], steps[y, first : first + 64]
            a[:], b[:], count[:] = 0, 0, 0
            for _ in range(limit):
                left = np.int32(0)
                for x in range(len(points)):
                    p, q = a[x], b[x]
                    inside = p * p + q * q <= f32(4)
                    a[x] = p * p - q * q + points[x] if inside else p
                    b[x] = f32(2) * p * q + im[y] if inside else q
                    count[x] += inside
                    left = np.int32(left + inside)
                if not left:
                    break
    return steps


MANDELBROT = Row(
    "mandelbrot",
    (768, 1024, 100),
    (13, 19, 20),
    lambda h, w, limit: (torch.linspace(-1.2, 1.2, h), torch.linspace(-2.1, 0.7, w), limit),
    _torch_mandelbrot,
    _numpy_mandelbrot,
    _mandelbrot,
    compiled=False,  # It would unroll every step.
    reference=lambda im, re, limit: _numpy_mandelbrot(im.numpy(), re.numpy(), limit),
    outliers=0.002,
)


def _torch_black_scholes(
    spot: Tensor, strike: Tensor, years: Tensor, rate: float, volatility: float
) -> tuple[Tensor, Tensor]:
    spread = volatility * years.sqrt()
    d = ((spot / strike).log() + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * (-rate * years).exp()
    call = spot * torch.special.ndtr(d) - discounted * torch.special.ndtr(d - spread)
    return call, call - spot + discounted


def _black_scholes(
    spot: Array, strike: Array, years: Array, rate: float, volatility: float
) -> tuple[Array, Array]:
    call, put = np.empty_like(spot), np.empty_like(spot)
    drift, half, root = f32(rate + volatility**2 / 2), f32(0.5), f32(0.5**0.5)
    for i in prange(len(spot)):
        spread = f32(volatility) * math.sqrt(years[i])
        d = (math.log(spot[i] / strike[i]) + drift * years[i]) / spread
        discounted = strike[i] * math.exp(f32(-rate) * years[i])
        gained = spot[i] * (half + half * math.erf(d * root))
        call[i] = gained - discounted * (half + half * math.erf((d - spread) * root))
        put[i] = call[i] - spot[i] + discounted
    return call, put


BLACK_SCHOLES = Row(
    "black_scholes",
    (2**21,),
    (37,),
    lambda n: (50 + 100 * rand(n), 50 + 100 * rand(n), 0.25 + 5 * rand(n), 0.02, 0.3),
    _torch_black_scholes,
    numba=_black_scholes,
)


def _torch_wave(now: Tensor, before: Tensor, speed: Tensor) -> Tensor:
    (height, width), padded = now.shape, functional.pad(now, [2] * 4)

    def ring(r: int) -> Any:
        corners = (2 - r, 2), (2 + r, 2), (2, 2 - r), (2, 2 + r)
        return sum(padded[y : y + height, x : x + width] for y, x in corners)

    return 2 * now - before + speed**2 * ((16 * ring(1) - ring(2)) / 12 - 5 * now)  # type: ignore[no-any-return]


def _wave(now: Array, before: Array, speed: Array) -> Array:
    (height, width), after = now.shape, np.empty_like(now)
    outside = np.zeros(width, f32)
    for row in prange(height):
        y, mid = np.int64(row), np.zeros(width + 4, f32)
        mid[2:-2] = now[y]
        a, b = now[y - 2] if y > 1 else outside, now[y - 1] if y > 0 else outside
        c = now[y + 1] if y + 1 < height else outside
        d = now[y + 2] if y + 2 < height else outside
        for x in range(width):
            near, far = b[x] + c[x] + mid[x + 1] + mid[x + 3], a[x] + d[x] + mid[x] + mid[x + 4]
            change = (f32(16) * near - far) * f32(1 / 12) - f32(5) * mid[x + 2]
            after[y, x] = f32(2) * mid[x + 2] - before[y, x] + speed[y, x] * speed[y, x] * change
    return after


WAVE = Row(
    "wave",
    (2000, 2000),
    (9, 21),
    lambda h, w: (randn(h, w), randn(h, w), rand(h, w)),
    _torch_wave,
    numba=_wave,
)


def _torch_coulomb(atoms: Tensor, charge: Tensor, side: int) -> Tensor:
    at = torch.arange(side, dtype=atoms.dtype)[:, None] / side
    across, down = (at - atoms[:, 0]) ** 2, (at - atoms[:, 1]) ** 2 + atoms[:, 2] ** 2
    return (charge * (down[:, None] + across).rsqrt()).sum(2)


def _coulomb(atoms: Array, charge: Array, side: int) -> Array:
    potential, at = np.zeros((side, side), f32), (np.arange(side) / side).astype(f32)
    for i in prange(side):
        for n in range(len(atoms)):
            x, y, z, q = atoms[n, 0], at[i] - atoms[n, 1], atoms[n, 2], charge[n]
            for j in range(side):
                potential[i, j] += q / math.sqrt((at[j] - x) * (at[j] - x) + y * y + z * z)
    return potential


COULOMB = Row(
    "coulomb",
    (500, 256),
    (7, 5),
    lambda n, side: (rand(n, 3) + torch.tensor([0, 0, 0.1]), rand(n), side),
    _torch_coulomb,
    numba=_coulomb,
)


def _torch_advect(field: Tensor, u: Tensor, v: Tensor) -> Tensor:
    (height, width), padded = field.shape, functional.pad(field, [4] * 4).view(-1)
    down, across = (-v).floor(), (-u).floor()
    rows = torch.arange(4, height + 4)[:, None] + down.long()
    at = rows * (width + 8) + torch.arange(4, width + 4) + across.long()
    upper, lower = (padded[x].lerp(padded[x + 1], -u - across) for x in (at, at + width + 8))
    return upper.lerp(lower, -v - down)


def _advect(field: Array, u: Array, v: Array) -> Array:
    (height, width), moved = field.shape, np.empty_like(field)
    for y in prange(height):
        for x in range(width):
            down, across = np.floor(-v[y, x]), np.floor(-u[y, x])
            s, t, total = -v[y, x] - down, -u[y, x] - across, f32(0)
            for dy in range(2):
                for dx in range(2):
                    i, j = np.int64(y) + np.int64(down) + dy, x + np.int64(across) + dx
                    if 0 <= i < height and 0 <= j < width:
                        total += (s if dy else f32(1) - s) * (t if dx else f32(1) - t) * field[i, j]
            moved[y, x] = total
    return moved


ADVECT = Row(
    "advect",
    (1500, 1500),
    (9, 21),
    lambda h, w: (randn(h, w), 5 * rand(h, w) - 2.5, 5 * rand(h, w) - 2.5),
    _torch_advect,
    numba=_advect,
)


def _torch_lorenz(start: Tensor, steps: int) -> Tensor:
    x, y, z = start.T.contiguous()
    for _ in range(steps):
        x, y, z = x + 0.02 * (y - x), y + 0.002 * (x * (28 - z) - y), z + 0.002 * (x * y - 2.5 * z)
    return torch.stack([x, y, z], 1)


def _lorenz(start: Array, steps: int) -> Array:
    end = np.empty_like(start)
    for block in prange(-(-len(start) // 512)):
        own = start[512 * block : 512 * block + 512]
        xs, ys, zs = own[:, 0].copy(), own[:, 1].copy(), own[:, 2].copy()
        for _ in range(steps):
            for n in range(len(own)):
                x, y, z = xs[n], ys[n], zs[n]
                xs[n] = x + f32(0.02) * (y - x)
                ys[n] = y + f32(0.002) * (x * (f32(28) - z) - y)
                zs[n] = z + f32(0.002) * (x * y - f32(2.5) * z)
        for n in range(len(own)):
            end[512 * block + n, 0], end[512 * block + n, 1] = xs[n], ys[n]
            end[512 * block + n, 2] = zs[n]
    return end


LORENZ = Row(
    "lorenz",
    (200_000, 100),
    (21, 5),
    lambda n, steps: (randn(n, 3), steps),
    _torch_lorenz,
    numba=_lorenz,
    compiled=False,
)


def _torch_maxwell(ez: Tensor, hx: Tensor, hy: Tensor) -> tuple[Tensor, ...]:
    u = hx - 0.5 * (functional.pad(ez[1:], (0, 0, 0, 1)) - ez)
    v = hy + 0.5 * (functional.pad(ez[:, 1:], (0, 1)) - ez)
    curl = v - functional.pad(v[:, :-1], (1, 0)) - u + functional.pad(u[:-1], (0, 0, 1, 0))
    return ez + 0.5 * curl, u, v


def _maxwell(ez: Array, hx: Array, hy: Array) -> tuple[Array, ...]:
    e, u, v = np.empty_like(ez), np.empty_like(ez), np.empty_like(ez)
    (height, width), half, zeros = ez.shape, f32(0.5), np.zeros(ez.shape[1], f32)
    for y in prange(height):
        below = ez[y + 1] if y + 1 < height else zeros
        for x in range(width):
            u[y, x] = hx[y, x] - half * (below[x] - ez[y, x])
        for x in range(width - 1):
            v[y, x] = hy[y, x] + half * (ez[y, x + 1] - ez[y, x])
        v[y, -1] = hy[y, -1] - half * ez[y, -1]
    for y in prange(height):
        above = u[np.int64(y) - 1] if y else zeros
        e[y, 0] = ez[y, 0] + half * (v[y, 0] - u[y, 0] + above[0])
        for x in range(width - 1):
            curl = v[y, x + 1] - v[y, x] - u[y, x + 1] + above[x + 1]
            e[y, x + 1] = ez[y, x + 1] + half * curl
    return e, u, v


MAXWELL = Row(
    "maxwell",
    (1500, 1500),
    (9, 21),
    lambda h, w: (randn(h, w), randn(h, w), randn(h, w)),
    _torch_maxwell,
    numba=_maxwell,
)


def _scene(rays: int, spheres: int) -> tuple[Tensor, ...]:
    ahead = torch.tensor([0.0, 0.0, 4.0])
    return (
        functional.normalize(randn(rays, 3) + ahead),
        randn(spheres, 3) + ahead,
        rand(spheres) / 2,
    )


def _torch_ray_depth(rays: Tensor, centres: Tensor, radii: Tensor) -> Tensor:
    along = rays @ centres.T
    inside = radii**2 - centres.square().sum(1) + along**2
    return torch.where(inside > 0, along - inside.clamp(min=1e-30).sqrt(), 100).amin(1)


def _ray_depth(rays: Array, centres: Array, radii: Array) -> Array:
    depth, gaps = np.full(len(rays), 100, f32), radii * radii - (centres * centres).sum(1)
    for block in prange(-(-len(rays) // 512)):
        own, least = rays[512 * block : 512 * block + 512], depth[512 * block : 512 * block + 512]
        xs, ys, zs = own[:, 0].copy(), own[:, 1].copy(), own[:, 2].copy()
        for s in range(len(radii)):
            x, y, z, gap = centres[s, 0], centres[s, 1], centres[s, 2], gaps[s]
            for r in range(len(own)):
                along = xs[r] * x + ys[r] * y + zs[r] * z
                inside = gap + along * along
                hit = along - np.sqrt(abs(inside))
                least[r] = min(least[r], hit if inside > 0 else f32(100))
    return depth


#: A ray that grazes a sphere may hit it or miss it, and its gradient has no bound.
RAY_DEPTH = Row(
    "ray_depth",
    (200_000, 100),
    (21, 5),
    _scene,
    _torch_ray_depth,
    numba=_ray_depth,
    outliers=1e-3,
    is_derivable=False,
)
