"""The kernels that `ptx.py` gives to both compilers. It applies each one's `jit` and `tl`."""

import tilery.language as tl


def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < n
    tl.store(out + i, tl.load(x + i, live) + tl.load(y + i, live), live)


def softmax(x, out, cols, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * cols + j
    v = tl.load(x + at, j < cols, -float("inf"))
    e = tl.exp(v - tl.max(v, 0))
    tl.store(out + at, e / tl.sum(e, 0), j < cols)


def layer_norm(x, gain, bias, out, cols, eps, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    live = j < cols
    at = tl.program_id(0) * cols + j
    v = tl.load(x + at, live, 0.0).to(tl.float32)
    d = tl.where(live, v - tl.sum(v, 0) / cols, 0.0)
    scale = tl.rsqrt(tl.sum(d * d, 0) / cols + eps)
    r = d * scale * tl.load(gain + j, live).to(tl.float32) + tl.load(bias + j, live).to(tl.float32)
    tl.store(out + at, r.to(tl.float16), live)


def transpose(x, out, M, N, BLOCK: tl.constexpr):
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(x + m[:, None] * N + n[None, :], (m[:, None] < M) & (n[None, :] < N))
    tl.store(out + n[:, None] * M + m[None, :], tl.trans(tile), (n[:, None] < N) & (m[None, :] < M))


def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    pa = a + m * K + k[None, :]
    pb = b + k[:, None] * N + n
    acc = tl.zeros((BM, BN), tl.float32)
    for k0 in range(0, K, BK):
        ta = tl.load(pa, (m < M) & (k[None, :] < K - k0), 0.0)
        tb = tl.load(pb, (k[:, None] < K - k0) & (n < N), 0.0)
        acc = tl.dot(ta, tb, acc)
        pa += BK
        pb += BK * N
    tl.store(c + m * N + n, acc.to(tl.float16), (m < M) & (n < N))


def attention(q, k, v, out, S, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    head = tl.program_id(1) * S * D
    d = tl.arange(0, D)[None, :]
    rows = head + (tl.program_id(0) * BM + tl.arange(0, BM)[:, None]) * D + d
    tq = tl.load(q + rows)
    top = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for n0 in range(0, S, BN):
        at = head + (n0 + tl.arange(0, BN)[:, None]) * D + d
        s = tl.dot(tq, tl.trans(tl.load(k + at))) * (scale * 1.4426950408889634)
        new_top = tl.maximum(top, tl.max(s, 1))
        p = tl.exp2(s - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(tl.float16), tl.load(v + at), acc * shrink[:, None])
        top = new_top
    tl.store(out + rows, (acc / total[:, None]).to(tl.float16))


def conv2d(x, w, y, H, W, C, F, BF: tl.constexpr, PIXELS: tl.constexpr, BC: tl.constexpr):
    """3x3 with a padding of 1, and the channels last everywhere."""
    p = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    f = tl.program_id(1) * BF + tl.arange(0, BF)[None, :]
    image, i, j, chunks = x + tl.program_id(2) * H * W * C, p // W, p % W, tl.cdiv(C, BC)
    acc = tl.zeros((PIXELS, BF), tl.float32)
    for step in range(9 * chunks):
        tap, c = step // chunks, step % chunks * BC + tl.arange(0, BC)
        u, v = i + tap // 3 - 1, j + tap % 3 - 1
        inside = (u >= 0) & (u < H) & (v >= 0) & (v < W) & (c[None, :] < C)
        pixels = tl.load(image + (u * W + v) * C + c[None, :], inside, 0.0)
        taps = tl.load(w + (f * 9 + tap) * C + c[:, None], (f < F) & (c[:, None] < C), 0.0)
        acc = tl.dot(pixels, taps, acc)
    out = y + (tl.program_id(2) * H * W + p) * F + f
    tl.store(out, acc.to(tl.float16), (p < H * W) & (f < F))
