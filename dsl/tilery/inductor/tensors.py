"""Makes arrays and views as Inductor's own code does, without PyTorch's dispatcher.

After a kernel has filled the caches, the dispatcher takes as long as a small product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

guards: Any = torch._C._dynamo.guards


def allocator(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, strides: Sequence[int] = ()
) -> Callable[[], Tensor]:
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return partial(guards._empty_strided_cpu, (*shape,), (*strides,), dtype)


def viewer(reshape: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """`reshape`, for tensors with the sizes and strides of `example`."""
    view = reshape(example)
    if view.data_ptr() != example.data_ptr():
        return reshape
    shape, strides = (*view.shape,), view.stride()
    return lambda x: guards._reinterpret_tensor(x, shape, strides, 0)
