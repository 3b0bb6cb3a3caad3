"""What is timed. A workload's PyTorch form, in float64, is also its reference."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import tilery
from tilery_compiler.ir.types import Array

Function = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    #: Also the name of its function among each peer's kernels.
    name: str
    shapes: list[tuple[int, ...]]
    pytorch: Function
    tile: Function
    numpy: Function | None = None
    #: For a workload that arithmetic limits rather than memory.
    flops: float = 0
    #: The inputs that are indices, and what they are below.
    indices: dict[int, int] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32

    @property
    def title(self) -> str:
        sizes = self.shapes[0] + self.shapes[1][1:] if self.name == "matmul" else self.shapes[0]
        suffix = {torch.float16: " f16", torch.bfloat16: " bf16"}.get(self.dtype, "")
        return f"{self.name} {'x'.join(map(str, sizes))}{suffix}"

    def inputs(self) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [
            torch.randint(self.indices[place], shape)
            if place in self.indices
            else torch.randn(shape).to(self.dtype)
            for place, shape in enumerate(self.shapes)
        ]


@cache
def _blur() -> Any:
    return tilery.load(Path(__file__).parent / "kernels" / "blur.yaml")


def _library(name: str, **constants: object) -> Function:
    return lambda *inputs: getattr(tilery.ops, name)(*inputs, **constants)


def _windows(x: Any) -> Any:
    height, width = x.shape
    parts = [x[i : height - 2 + i, j : width - 2 + j] for i in range(3) for j in range(3)]
    return sum(parts[1:], parts[0]) / 9


def _numpy_softmax(x: Array) -> Array:
    e = np.exp(x - x.max(1, keepdims=True))
    return np.asarray(np.divide(e, e.sum(1, keepdims=True), out=e))


def _numpy_layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    scale = 1 / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    return np.asarray((x - x.mean(1, keepdims=True)) * scale * weight + bias)


def _numpy_cross_entropy(x: Array, labels: Array) -> Array:
    peak = x.max(1)
    total = np.exp(x - peak[:, None]).sum(1)
    return np.asarray(np.log(total) + peak - x[np.arange(len(x)), labels])


def _matmul(m: int, k: int, n: int) -> Workload:
    flops = 2 * m * k * n if m > 16 else 0
    return Workload("matmul", [(m, k), (k, n)], torch.matmul, _library("matmul"), np.matmul, flops)


MEMORY_BOUND = [
    Workload("add", [(2**24,)] * 2, torch.add, _library("add"), np.add),
    Workload(
        "swiglu",
        [(512, 2816)] * 2,
        lambda gate, up: functional.silu(gate) * up,
        _library("swiglu"),
        lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    ),
    Workload(
        "softmax", [(4096, 1000)], lambda x: x.softmax(1), _library("softmax"), _numpy_softmax
    ),
    Workload(
        "layer_norm",
        [(4096, 768), (768,), (768,)],
        lambda x, weight, bias: functional.layer_norm(x, x.shape[1:], weight, bias),
        _library("layer_norm"),
        _numpy_layer_norm,
    ),
    Workload(
        "cross_entropy",
        [(256, 32000), (256,)],
        lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
        _library("cross_entropy"),
        _numpy_cross_entropy,
        indices={1: 32000},
    ),
    Workload(
        "column_sum", [(4000, 3000)], lambda x: x.sum(0), _library("column_sum"), lambda x: x.sum(0)
    ),
    Workload(
        "transpose",
        [(3000, 2000)],
        lambda x: x.T.contiguous(),
        _library("transpose"),
        lambda x: x.T.copy(),
    ),
    Workload(
        "cumsum", [(4096, 1000)], lambda x: x.cumsum(1), _library("cumsum"), lambda x: x.cumsum(1)
    ),
    Workload("blur", [(2048, 2560)], _windows, lambda x: _blur()(x), _windows),
]

MAIN = [
    *MEMORY_BOUND,
    _matmul(1024, 1024, 1024),
    _matmul(1000, 1500, 700),
    Workload(
        "attention",
        [(1, 8, 1024, 64)] * 3,
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        _library("attention", CAUSAL=True),
        flops=2 * math.prod((8, 1024, 1024, 64)),
    ),
]

NARROW = [
    replace(workload, dtype=dtype)
    for dtype in (torch.float16, torch.bfloat16)
    for workload in (*MEMORY_BOUND, _matmul(512, 512, 512))
]

SKINNY = [_matmul(rows, 2048, 2048) for rows in (1, 4, 16)]

OTHER = [
    Workload(
        "embedding",
        [(8192,), (30000, 384)],
        functional.embedding,
        _library("embedding"),
        indices={0: 30000},
    ),
    *(
        Workload("linear", [(m, 768), (3072, 768)], functional.linear, _library("linear"), None, f)
        for m, f in ((1, 0), (512, 2 * 512 * 768 * 3072))
    ),
]
