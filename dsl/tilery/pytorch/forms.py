"""Arguments of a launch as a graph can hold them: tensors, numbers, text and tuples.

`flattened` is traced by `torch.compile`. It turns anything else into a tuple whose head says what
it was, and an object into a token, which stands for it in this process.

    (x, tl.float16)    ("tuple", x, ("object", "float16#..."))
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from tilery.arrays.wrappers import Placeholder, TensorDescriptor, TensorWrapper
from tilery.language.constants import constexpr
from tilery.language.dtypes import dtype
from tilery.pytorch.schema import SYMBOLS
from tilery.runtime.kernel import KernelInterface
from tilery_compiler.cache import digest
from tilery_compiler.diagnostics import CallError
from tilery_compiler.forks import new_lock

_LEAVES = (torch.Tensor, Placeholder, bool, int, float, str, *SYMBOLS)

_lock = new_lock()
#: Never emptied, since any graph may hold a token.
_objects: dict[str, Any] = {}
_tokens: dict[int, str] = {}


def flattened(value: Any) -> Any:
    if value is None or isinstance(value, _LEAVES):
        return value
    if isinstance(value, tuple | list):
        fields = ("named", token_of(type(value))) if hasattr(value, "_fields") else ("tuple",)
        return *fields, *[flattened(part) for part in value]
    if isinstance(value, dict):
        return "dict", *[flattened(pair) for pair in value.items()]
    if isinstance(value, TensorDescriptor):
        parts = value.base, value.shape, value.strides, value.block_shape, value.padding
        return "descriptor", *[flattened(part) for part in (*parts, value.round_f32_to_tf32)]
    if isinstance(value, TensorWrapper):
        return "wrapper", value.base, flattened(value.dtype)
    if isinstance(value, constexpr):
        return "constexpr", flattened(value.value)
    return "object", token_of(value)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *parts: parts,
    "named": lambda token, *parts: object_of(token)(*parts),
    "dict": lambda *pairs: dict(pairs),
    "descriptor": TensorDescriptor,
    "wrapper": TensorWrapper,
    "constexpr": constexpr,
    "object": lambda token: object_of(token),
}


def rebuilt(form: Any, **builders: Callable[..., Any]) -> Any:
    """The reverse of `flattened`. `builders` give the values of further heads."""
    if not isinstance(form, tuple | list):
        return form
    head, *parts = form
    return (builders.get(head) or _BUILDERS[head])(*(rebuilt(part, **builders) for part in parts))


def with_leaves(form: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(form, tuple | list):
        return tuple(with_leaves(part, change) for part in form)
    return change(form)


def object_at(address: int) -> Any:
    """The reverse of `id`, for an object that the code being traced holds.

    In PyTorch 2.11 a function with a constant result takes only constants, and `id` gives one.
    """
    return ctypes.cast(address, ctypes.py_object).value


def token_of(value: Any) -> str:
    """The same from run to run where it can be, so that PyTorch finds the graph in its cache."""
    is_ours = isinstance(value, (KernelInterface, dtype))
    token: str = _token_at(id(value)) if is_ours else _token(value)
    return token


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _token_at(address: int) -> Any:
    return _token(object_at(address))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _token(value: Any) -> str:
    with _lock:
        if id(value) not in _tokens:
            inner = value
            while hasattr(inner, "fn") and not hasattr(inner, "cache_key"):
                inner = inner.fn
            identity = digest(str(getattr(inner, "cache_key", "")), repr(inner))[:12]
            token = f"{getattr(value, '__name__', type(value).__name__)}#{identity}"
            while token in _objects:
                token += "'"
            _objects[token], _tokens[id(value)] = value, token
        return _tokens[id(value)]


def object_of(token: str) -> Any:
    if token not in _objects:
        message = f"this graph uses `{token.partition('#')[0]}`, which another process traced"
        hint = "only ops can be saved in an exported program: give the kernel a spec"
        raise CallError("foreign-graph", message, help=hint)
    return _objects[token]
