"""Loads the native code, and makes Python functions of it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_uint32, c_void_p, py_object
from functools import cache
from sysconfig import get_config_var
from typing import Any

import numpy as np

from tilery.launch.native.records import Torch
from tilery.plan.variants import front_end_digest
from tilery_compiler.cache import code_digest, current_cache, digest
from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.host import host_code

_ENTRIES = ("call", "identify")
_FASTCALL_WITH_KEYWORDS = 0x82
#: For the last fields of `Torch`. Windows spells them otherwise, so its tensors stay in Python.
_TORCH_FUNCTIONS = (
    "aoti_torch_get_storage_offset",
    "aoti_torch_get_storage_size",
    "_ZN2at6native6is_negERKNS_6TensorE",
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN2at6native12is_inferenceERKNS_6TensorE",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
)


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
    has_gil = sys.implementation.name == "cpython" and not get_config_var("Py_GIL_DISABLED")
    if not (has_gil and np.__version__.startswith("2.")):
        return {}
    try:
        library = jit.Library(_code(), _ENTRIES)
    except CallError:  # The host allows no machine code, which the interpreter can do without.
        return {}
    found = {n: _MethodDef(n.encode(), library[n], _FASTCALL_WITH_KEYWORDS) for n in _ENTRIES}
    # Builtins point into these, and may outlive this module when Python shuts down.
    ctypes.pythonapi.Py_IncRef(py_object((library, found)))
    return found


def _code() -> bytes:
    key = digest("shortcuts", front_end_digest(), code_digest(), repr(jit.host()))
    if (code := current_cache().get(key)) is None:
        from tilery.launch.native.entries import module

        current_cache().put(key, code := host_code([module()], _ENTRIES))
    return code


def builtin(name: str, owner: list[Any]) -> Callable[..., Any]:
    new = _c_function("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
    function: Callable[..., Any] = new(ctypes.addressof(load()[name]), owner, None)
    return function


@cache
def torch_access(torch: Any) -> Torch:
    """Python's methods would take most of a launch. Without these, tensors stay in Python."""
    capsule = getattr(getattr(torch, "Tensor", None), "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return Torch()
    pointer_in = _c_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
    api = _ExchangeAPI.from_address(pointer_in(capsule, b"dlpack_exchange_api"))
    library, probe = ctypes.CDLL(torch._C.__file__), torch.empty(0, device="cpu")
    functions = [getattr(library, name, None) for name in _TORCH_FUNCTIONS]
    # The code takes a tensor's `at::Tensor`, which is one pointer, to follow its header.
    is_laid_out = c_void_p.from_address(id(probe) + object.__basicsize__).value == probe._cdata
    if not (api.major == 1 and api.describe and all(functions) and is_laid_out):
        return Torch()
    addresses = (ctypes.cast(function, c_void_p).value or 0 for function in functions if function)
    return Torch(torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled, api.describe, *addresses)


@cache
def _c_function(name: str, result: Any, *parameters: Any) -> Any:
    return PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))
