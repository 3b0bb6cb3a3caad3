"""What test suites import from `triton._internal_testing`, for kernels that run on the host.

An installed Triton lends its own file. This one gives the names that only other releases have, and
all of them if there is no Triton.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch

import tilery.language as tl
from tilery import TensorWrapper, reinterpret
from tilery.compat import knobs
from tilery.compat.type_strings import type_canonicalisation_dict

int_dtypes = [f"int{bits}" for bits in (8, 16, 32, 64)]
uint_dtypes = [f"u{name}" for name in int_dtypes]
float_dtypes = [f"float{bits}" for bits in (16, 32, 64)]
integral_dtypes = [*int_dtypes, *uint_dtypes]
dtypes = [*integral_dtypes, *float_dtypes]
float_dtypes_with_bfloat16 = [*float_dtypes, "bfloat16"]
dtypes_with_bfloat16 = [*dtypes, "bfloat16"]
torch_dtypes = ["bool", *int_dtypes, "uint8", *float_dtypes_with_bfloat16]
torch_float8_dtypes = ["float8_e4m3fn", "float8_e5m2"]
tma_dtypes = sorted(name for name in dtypes_with_bfloat16 if not name.endswith("64"))


def is_interpreter() -> bool:
    return bool(knobs.runtime.interpret)


def is_cpu() -> bool:
    return not is_interpreter()


def __getattr__(name: str) -> Callable[..., bool]:
    """Each release asks about other GPUs and their features. The host is none, and has none."""
    if name.startswith(("is_", "supports_")):
        return lambda *_, **__: False
    raise AttributeError(f"Tilery's stand-in for `triton._internal_testing` has no `{name}`")


def get_arch() -> str:
    """The name of the GPU's architecture."""
    return ""


def tma_skip_msg(byval_only: bool = False) -> str:
    return "the host has no tensor memory accelerator"


requires_tma = pytest.mark.skip(reason=tma_skip_msg())


def numpy_random(
    shape: int | tuple[int, ...],
    dtype_str: str,
    rs: np.random.RandomState | None = None,
    low: int | None = None,
    high: int | None = None,
) -> Any:
    """Integers are never 0. NumPy holds `bfloat16` as `float32`, and 8-bit floats as their bits."""
    random: Any = rs or np.random.RandomState(17)
    if "float8" in dtype_str:
        return random.randint(20, 40, shape, np.int8)
    if dtype_str in integral_dtypes:
        limits = np.iinfo(dtype_str)
        low = limits.min if low is None else max(limits.min, low)
        high = limits.max if high is None else min(limits.max, high)
        drawn = random.randint(low, high, shape, dtype_str)
        return np.where(drawn == 0, 1, drawn).astype(dtype_str)
    drawn = random.standard_normal(shape)
    if dtype_str in ("bool", "bool_", "int1"):
        return drawn > 0
    if dtype_str == "bfloat16":
        return (drawn.astype(np.float32).view(np.uint32) >> 16 << 16).view(np.float32)
    return drawn.astype(dtype_str)


def to_triton(x: Any, device: str, dst_type: str | None = None) -> Any:
    """A copy of an array from `numpy_random` as an argument of the type that was asked for."""
    name = x.dtype.name
    if name in uint_dtypes:
        return reinterpret(torch.tensor(x.astype(name[1:]), device=device), getattr(tl, name))
    copy = torch.tensor(x, device=device)
    if dst_type and "float8" in dst_type:
        return reinterpret(copy, getattr(tl, dst_type))
    return copy.bfloat16() if (name, dst_type) == ("float32", "bfloat16") else copy


def unwrap_tensor(x: Any) -> Any:
    return x.base if isinstance(x, TensorWrapper) else x


def to_numpy(x: Any) -> Any:
    held = unwrap_tensor(x).cpu()
    array = (held.float() if held.dtype is torch.bfloat16 else held).numpy()
    return array.astype(torch_dtype_name(x.dtype)) if isinstance(x, TensorWrapper) else array


def torch_dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def str_to_triton_dtype(name: str) -> Any:
    return tl.str_to_ty(type_canonicalisation_dict[name])
