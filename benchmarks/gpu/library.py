"""The library's ops, as they launch without tuning, beside PyTorch's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32
from torch.nn import functional

import tilery
from benchmarks.gpu.contest import DEVICE, Contest, Function

_TYPE_NAMES = {
    float32: "f32",
    float16: "f16",
    bfloat16: "bf16",
    torch.int8: "i8",
    torch.float8_e4m3fn: "f8",
}


def title_of(name: str, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> str:
    shown = shapes[:2] if name.endswith(("matmul", "linear", "int8", "embedding")) else shapes[:1]
    sizes = ", ".join(dict.fromkeys("x".join(map(str, shape)) for shape in shown))
    return f"{name} {sizes} {_TYPE_NAMES[dtype]}"


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


def attention(q: Tensor, k: Tensor, v: Tensor, CAUSAL: bool = False) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=CAUSAL)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _matmul_int8(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.is_floating_point() else torch._int_mm(a, b)


def _beside(
    name: str,
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    pytorch: Function,
    indices: Mapping[int, int] = {},
    **settings: Any,
) -> Contest:
    calls: dict[str, Function] = {"Tilery": partial(getattr(tilery.ops, name), **settings)}
    if DEVICE == "cuda":
        calls["PyTorch"] = pytorch
    title = title_of(f"causal {name}" if settings.get("CAUSAL") else name, shapes, dtype)
    return Contest(title, shapes, dtype, pytorch, calls, indices)


def contests(n: int) -> Iterator[Contest]:
    """`n` is the side of a large matrix."""
    tall, wide, linear = 8 * n, (2 * n, 4096), functional.linear
    softmax, cumsum = partial(torch.softmax, dim=1), partial(torch.cumsum, dim=1)
    yield _beside("add", [(4 * n * n,)] * 2, float32, torch.add)
    yield _beside("gelu", [(4 * n * n,)], bfloat16, functional.gelu)
    yield _beside("swiglu", [(n, 14336)] * 2, bfloat16, swiglu)
    yield _beside("softmax", [(tall, 1024)], float32, softmax)
    yield _beside("softmax", [(n // 4, 50257)], float16, softmax)
    yield _beside("softmax", [(8 * tall, 128)], float16, softmax)
    yield _beside("layer_norm", [(tall, 768), (768,), (768,)], float16, layer_norm)
    yield _beside("layer_norm", [wide, (4096,), (4096,)], bfloat16, layer_norm)
    yield _beside("rms_norm", [wide, (4096,)], bfloat16, _rms_norm)
    yield _beside("cross_entropy", [(n, 32000), (n,)], bfloat16, cross_entropy, {1: 32000})
    yield _beside("row_sum", [wide], float32, partial(torch.sum, dim=1))
    yield _beside("column_sum", [wide], float32, partial(torch.sum, dim=0))
    yield _beside("argmax", [(n, 32000)], float32, partial(torch.argmax, dim=1))
    yield _beside("cumsum", [wide], float32, cumsum)
    yield _beside("cumsum", [(1, n * n)], float32, cumsum)
    yield _beside("transpose", [wide], float16, lambda x: x.T.contiguous())
    yield _beside("embedding", [(tall,), (tall, 768)], float16, functional.embedding, {0: tall})
    yield _beside("rope", [(2, 32, n, 128), (n, 64), (n, 64)], bfloat16, _rope)
    yield _beside("matmul", [(n, n)] * 2, float16, torch.matmul)
    yield _beside("matmul", [(2 * n, 2 * n)] * 2, bfloat16, torch.matmul)
    yield _beside("matmul", [(n // 4, n // 4)] * 2, float16, torch.matmul)
    yield _beside("matmul", [(n // 2, n // 2)] * 2, float32, torch.matmul)
    yield _beside("matmul_int8", [(n, n)] * 2, torch.int8, _matmul_int8)
    yield _beside("linear", [(2 * n, 768), (3072, 768), (3072,)], bfloat16, linear)
    yield _beside("linear", [(16, n), (n, n)], bfloat16, linear)
    yield _beside("linear", [(1, n), (14336, n)], bfloat16, linear)
    images = [(n // 128, 128, 56, 56), (128, 128, 3, 3)]
    yield _beside("conv2d", images, float16, partial(functional.conv2d, padding=1), padding=1)
    for depth, causal in [(64, False), (128, False), (128, True)]:
        shapes, pytorch = [(1, n // 128, n, depth)] * 3, partial(attention, CAUSAL=causal)
        yield _beside("attention", shapes, float16, pytorch, CAUSAL=causal)
    for forward in [
        _beside("softmax", [wide], bfloat16, softmax),
        _beside("swiglu", [(n, 14336)] * 2, bfloat16, swiglu),
        _beside("layer_norm", [wide, (4096,), (4096,)], bfloat16, layer_norm),
        _beside("rms_norm", [wide, (4096,)], bfloat16, _rms_norm),
        _beside("linear", [(n, n), (n, n), (n,)], bfloat16, linear),
        _beside("attention", [(1, n // 128, n, 64)] * 3, bfloat16, attention),
    ]:
        yield of_gradients(forward)


class _Gradients:
    """A function's backward pass alone: the forward one runs at the first call only."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._kept: tuple[Tensor, list[Tensor], Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self._kept is None:
            leaves = [x.detach().requires_grad_() for x in inputs]
            result = self._function(*leaves)
            torch.manual_seed(1)
            incoming = torch.randn(result.shape, device=DEVICE).bfloat16().to(result)
            self._kept = result, leaves, incoming
        return torch.autograd.grad(*self._kept, retain_graph=True)


def of_gradients(forward: Contest) -> Contest:
    calls = {name: _Gradients(each) for name, each in forward.contenders.items()}
    title, reference = f"gradients of {forward.title}", _Gradients(forward.reference)
    return Contest(title, forward.shapes, forward.dtype, reference, calls)
