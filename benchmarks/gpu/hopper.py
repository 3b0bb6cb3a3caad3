"""What is off unless a call asks for it, beside the same call without it.

That is producer warps, persistent blocks, multicast, and atomics in the gradient of attention.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import bfloat16, float16
from torch.nn import functional

import tilery
from benchmarks.gpu import library
from benchmarks.gpu.contest import DEVICE, Contest, Function

_SPECIALIZED = {"enable_warp_specialization": True}
_FORMS: dict[str, dict[str, Any]] = {
    "specialized": _SPECIALIZED,
    "persistent": _SPECIALIZED | {"enable_persistent": True},
    "multicast": _SPECIALIZED | {"num_ctas": 2},
    "persistent multicast": _SPECIALIZED | {"enable_persistent": True, "num_ctas": 2},
}


def _forms(
    name: str,
    op: Function,
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    pytorch: Function,
    **settings: Any,
) -> Iterator[Contest]:
    for form, options in _FORMS.items():
        blocks = options.get("num_ctas", 1)
        if blocks > 1 and "BM" not in settings:
            continue
        # Each block of a cluster keeps the rows that it would have alone.
        rows = {"BM": blocks * settings["BM"]} if blocks > 1 else {}
        calls: dict[str, Function] = {
            "Tilery": partial(op, **settings | rows | options),
            "Default": partial(op, **settings),
        }
        calls |= {"PyTorch": pytorch} if DEVICE == "cuda" else {}
        yield Contest(
            f"{library.title_of(name, shapes, dtype)} {form}", shapes, dtype, pytorch, calls
        )


def _causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return library.attention(q[None], k[None], v[None], CAUSAL=True)[0]


def _atomic_gradients(n: int, depth: int, causal: bool) -> Contest:
    """Five products beside seven."""
    shapes, pytorch = [(1, n // 128, n, depth)] * 3, partial(library.attention, CAUSAL=causal)
    calls: dict[str, Function] = {
        "Tilery": partial(tilery.ops.attention, CAUSAL=causal, ATOMIC=True),
        "Default": partial(tilery.ops.attention, CAUSAL=causal),
    }
    calls |= {"PyTorch": pytorch} if DEVICE == "cuda" else {}
    title = library.title_of("causal " * causal + "attention", shapes, bfloat16)
    return library.of_gradients(Contest(f"{title} atomic", shapes, bfloat16, pytorch, calls))


def contests(n: int) -> Iterator[Contest]:
    """`n` is the side of a large matrix."""
    ops, tile = tilery.ops, {"BM": 128, "BK": 64, "num_warps": 8, "num_stages": 4}
    yield from _forms("matmul", ops.matmul, [(n, n)] * 2, float16, torch.matmul, BN=256, **tile)
    layer = [(2 * n, 768), (3072, 768), (3072,)]
    yield from _forms("linear", ops.linear, layer, bfloat16, functional.linear, BN=128, **tile)
    tile = {"BM": 128, "BN": 128, "num_warps": 8, "num_stages": 2}
    for depth, causal in [(64, False), (128, False), (128, True)]:
        name, shapes = "causal " * causal + "attention", [(1, n // 128, n, depth)] * 3
        pytorch = partial(library.attention, CAUSAL=causal)
        yield from _forms(name, ops.attention, shapes, float16, pytorch, CAUSAL=causal, **tile)
        yield _atomic_gradients(n, depth, causal)
    declared: Any = tilery.load(Path(__file__).parents[1] / "kernels" / "attention.yaml")
    heads = [(n // 128, n, 128)] * 3
    yield from _forms("declared attention", declared, heads, float16, _causal, num_warps=8)
