"""All that generated bindings use. They outlive the release that wrote them, so this is fixed.

Other libraries' types are protocols here. If PyTorch were imported, then wherever it is not
installed a type checker would read its `Tensor` as `Any`, and take text for an array.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilery.bindings.v1 import embedded

__all__ = [
    "Array",
    "ArrayT",
    "Constant",
    "DType",
    "ElementT",
    "NDArray",
    "Tensor",
    "TensorT",
    "embedded",
]


class _DLPackArray(Protocol):
    def __dlpack_device__(self) -> object: ...


class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...


class _StandardArray(_DLPackArray, Protocol):
    def __array_namespace__(self) -> object: ...


_Plain = TypeVar("_Plain", covariant=True)


class Tensor(_DLPackArray, Protocol[_Plain]):
    """PyTorch's. `detach` names the class of a result, which for a `Parameter` is `Tensor`."""

    def detach(self) -> _Plain: ...


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class _LanguageDType(Protocol):
    def is_floating(self) -> bool: ...


#: NumPy's, PyTorch's, or any with DLPack or `__cuda_array_interface__`.
Array: TypeAlias = _DLPackArray | _CudaArray
#: An element type: its name, or NumPy's, PyTorch's or Tilery's object for it.
DType: TypeAlias = str | np.dtype[Any] | type[np.generic] | _TorchDType | _LanguageDType
#: A compile-time value whose kind the spec does not show.
Constant: TypeAlias = float | DType | tuple[object, ...] | Callable[..., object] | None

ElementT = TypeVar("ElementT", bound=np.generic)
TensorT = TypeVar("TensorT", bound=Array)
#: An array whose library can take in a result, as JAX and CuPy can.
ArrayT = TypeVar("ArrayT", bound=_StandardArray | _CudaArray)
