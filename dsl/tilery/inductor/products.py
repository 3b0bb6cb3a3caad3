"""Tilery's kernels for the products that Inductor leaves to PyTorch's libraries.

Each takes the arguments of the call that it stands for, and raises `CallError` before it writes
anything if they do not suit it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tilery
from tilery import ops
from tilery.inductor.contests import Contest
from tilery_compiler.diagnostics import CallError

_TYPES = torch.float32, torch.bfloat16, torch.float16


@cache
def _kernels() -> Any:
    return tilery.load(Path(__file__).with_suffix(".tile"))


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise CallError("argument-kind", f"Tilery's kernel needs {what}")


def _require_floats(x: Tensor) -> None:
    _require(x.dtype in _TYPES, "floats of 16 or 32 bits")


def _with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.ndim)]


def mm(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    _require_floats(a)
    _kernels().product(a, b, c=out)


def addmm(
    addend: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor
) -> None:
    _require_floats(a)
    _require(alpha == beta == 1, "an `alpha` and a `beta` of 1")
    _kernels().product(a, b, _with_axes(addend, 2), c=out)


def bmm(a: Tensor, b: Tensor, *, out: Tensor) -> None:
    _require_floats(a)
    _kernels().batched_product(a, b, c=out)


def frozen_linear(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Any:
    """Only MKL can read `packed`."""
    return _kernels().product(x, weight.t(), None if bias is None else bias[None])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, None]:
    """Makes no second result, so it serves only where no backward pass follows."""
    _require(dropout_p == 0, "no dropout")
    bias = None if attn_mask is None else _with_axes(attn_mask, q.ndim)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return ops.attention(q, k, v, bias, scale, CAUSAL=is_causal, o=torch.empty_like(q)), None


#: By the name under which Inductor's code calls PyTorch's.
KERNELS: dict[str, Callable[..., Any]] = {
    "extern_kernels.mm": mm,
    "extern_kernels.addmm": addmm,
    "extern_kernels.bmm": bmm,
    "torch.ops.mkl._mkl_linear.default": frozen_linear,
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default": attention,
}


def product(name: str, theirs: Callable[..., Any], choice: str, *, varies: bool) -> Contest:
    """What one place in a graph calls. `varies` says whether its sizes or strides can change."""
    return Contest(KERNELS[name], theirs, is_timed=choice == "fastest", varies=varies)
