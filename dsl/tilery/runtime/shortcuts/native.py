"""Loads the native code, and makes Python functions of it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_uint32, c_void_p, py_object
from functools import cache
from typing import Any

import numpy as np

from tilery.runtime.shortcuts.records import Torch
from tilery.runtime.variants import front_end_digest
from tilery_compiler.cache import code_digest, current_cache, digest
from tilery_compiler.llvm import jit

_ENTRIES = ("call", "identify")
_FASTCALL_WITH_KEYWORDS = 0x82


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


class _ExchangeAPI(ctypes.Structure):
    """DLPack's table of functions, up to the one that is needed."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("other", c_void_p * 4),
        ("describe", c_void_p),
    )


@cache
def load() -> dict[str, _MethodDef]:
    """Empty where the code cannot run: it counts on the GIL, and on NumPy 2's structures."""
    has_gil = sys.implementation.name == "cpython" and "t" not in getattr(sys, "abiflags", "t")
    if not (has_gil and np.__version__.startswith("2.")):
        return {}
    key = digest("shortcuts", front_end_digest(), code_digest(), repr(jit.host()))
    if (code := current_cache().get(key)) is None:
        from tilery.runtime.shortcuts.entries import module

        current_cache().put(key, code := jit.machine_code(module(), jit.host()))
    library = jit.Library(code, _ENTRIES)
    found = {n: _MethodDef(n.encode(), library[n], _FASTCALL_WITH_KEYWORDS) for n in _ENTRIES}
    # Builtins point into these, and may outlive this module when Python shuts down.
    ctypes.pythonapi.Py_IncRef(py_object((library, found)))
    return found


def builtin(name: str, owner: list[Any]) -> Callable[..., Any]:
    new = PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    function: Callable[..., Any] = new(ctypes.addressof(load()[name]), owner, None)
    return function


@cache
def torch_access(torch: Any) -> Torch:
    """Tensors are read through DLPack's C interface. Without it they stay in Python."""
    capsule = getattr(getattr(torch, "Tensor", None), "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return Torch()
    pointer_in = PYFUNCTYPE(c_void_p, py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    api = _ExchangeAPI.from_address(pointer_in(capsule, b"dlpack_exchange_api"))
    if api.major != 1 or not api.describe:
        return Torch()
    return Torch(
        torch.Tensor,
        torch.nn.Parameter,
        api.describe,
        is_neg=torch.Tensor.is_neg,
        is_grad_enabled=torch.is_grad_enabled,
        storage=torch.Tensor.untyped_storage,
        storage_address=torch.UntypedStorage.data_ptr,
        storage_bytes=torch.UntypedStorage.nbytes,
    )
