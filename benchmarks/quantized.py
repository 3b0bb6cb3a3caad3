"""Integer products and linear layers with quantised weights, beside PyTorch's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilery
from benchmarks.timing import median_seconds

HEADINGS = ("Workload", "Tilery ms", "Rate", "Fastest peer", "Its ms", "Speed")
_SIDE = 1024
#: A layer of an 8B model. Calls take its copies in turn, so that the weights come from memory.
_OUTPUTS, _INPUTS, _COPIES = 14336, 4096, 6
_GROUP = 128
_DECLARED = """
kernel matmul(a: i8[M, K], b: i8[K, N], out c: i32[M, N]) {
    axis m < M, n < N, k < K
    c[m, n] = sum(a[m, k] * b[k, n], k)
}"""


def measure(rounds: int) -> Iterator[Sequence[str]]:
    torch.manual_seed(0)
    yield from _products(rounds)
    yield from _layers(rounds)


def _products(rounds: int) -> Iterator[Sequence[str]]:
    a, b = torch.randint(-128, 128, (2, _SIDE, _SIDE), dtype=torch.int8)
    library, declared = tilery.ops.matmul_int8, tilery.loads(_DECLARED).matmul
    rows = ("", library, b), (", `b` transposed", library, b.T), (", declared", declared, b)
    for note, ours, right in rows:
        title, peer = f"matmul_int8 {_SIDE}^3{note}", partial(torch._int_mm, a, right)
        if not ours(a, right).equal((a.double() @ right.double()).int()):
            raise SystemExit(f"{title}: Tilery is wrong")
        seconds = median_seconds({"Tilery": partial(ours, a, right), "`_int_mm`": peer}, rounds)
        yield _row(title, seconds, 2 * _SIDE**3, "Gop/s")


def _layers(rounds: int) -> Iterator[Sequence[str]]:
    weight = torch.randn(_OUTPUTS, _INPUTS).bfloat16()
    stream = _in_turn(lambda _, words: words.sum(), [weight.view(torch.float32)], 2)
    (seconds,) = median_seconds({"sum": partial(stream, None)}, rounds).values()
    rate = f"{weight.nbytes / seconds / 1e9:.1f} GB/s"
    yield "PyTorch's `sum`, as a measure of memory", "", rate, "", "", ""
    dense = _in_turn(lambda x, w: (x.float() @ w.T).bfloat16(), [weight.float()], 1)
    for name, prepare in (("int8", _int8), ("int4", _int4)):
        size, contenders = prepare(weight)
        for count in (1, 4, 16, 256):
            title, x = f"linear_{name} {count}x{_INPUTS}", torch.randn(count, _INPUTS).bfloat16()
            calls = {who: partial(layer, x) for who, layer in contenders.items()}
            ours, theirs = (call().float() for call in calls.values())
            if not (ours - theirs).norm() <= 0.02 * theirs.norm():
                raise SystemExit(f"{title}: the results differ")
            calls["PyTorch, `f32` weights"] = partial(dense, x)
            work = (size, "GB/s") if count == 1 else (2 * count * weight.numel(), "GFLOP/s")
            yield _row(title, median_seconds(calls, rounds), *work)


def _int8(weight: Tensor) -> tuple[int, Mapping[str, Callable[[Any], Tensor]]]:
    """The bytes that a call reads, and Tilery's and PyTorch's layers with the same levels."""
    packed, scales = tilery.ops.quantize_int8(weight)
    theirs = packed.mT.reshape(weight.shape), scales.bfloat16()
    return packed.nbytes + scales.nbytes, {
        "Tilery": _in_turn(tilery.ops.linear_int8, (packed, scales)),
        "`_weight_int8pack_mm`": _in_turn(torch._weight_int8pack_mm, theirs),
    }


def _int4(weight: Tensor) -> tuple[int, Mapping[str, Callable[[Any], Tensor]]]:
    aten = torch.ops.aten
    packed, scales, offsets = ours = tilery.ops.quantize_int4(weight, GROUP=_GROUP)
    levels = torch.cat([packed & 15, packed >> 4], 2).permute(0, 3, 1, 2).reshape(weight.shape)
    pairs = torch.stack([scales, offsets + 8 * scales], -1)
    theirs = aten._convert_weight_to_int4pack_for_cpu(levels.int(), 1), pairs

    def peer(x: Tensor, packed: Tensor, pairs: Tensor) -> Any:
        return aten._weight_int4pack_mm_for_cpu(x, packed, _GROUP, pairs)

    return sum(part.nbytes for part in ours), {
        "Tilery": _in_turn(tilery.ops.linear_int4, ours),
        "`_weight_int4pack_mm_for_cpu`": _in_turn(peer, theirs),
    }


def _in_turn(
    layer: Callable[..., Any], parts: Sequence[Tensor], copies: int = _COPIES
) -> Callable[[Any], Tensor]:
    turns = itertools.cycle([[part.clone() for part in parts] for _ in range(copies)])
    return lambda x: layer(x, *next(turns))


def _row(title: str, seconds: Mapping[str, float], work: float, unit: str) -> Sequence[str]:
    ours = seconds["Tilery"]
    theirs, peer = min((time, name) for name, time in seconds.items() if name != "Tilery")
    rate = f"{work / ours / 1e9:.1f} {unit}"
    return title, f"{ours * 1e3:.2f}", rate, peer, f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}x"
