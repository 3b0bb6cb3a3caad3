"""All that generated bindings use. They outlive the release that wrote them, so this is fixed.

A change that they would notice goes into a `v2` beside it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

__all__ = ["Array", "DType", "embedded"]

#: NumPy's, PyTorch's, or any with DLPack. No one type covers them.
Array: TypeAlias = Any
#: An element type: its name, or NumPy's or PyTorch's object for it.
DType: TypeAlias = Any


def embedded(spec: str, files: Mapping[str, str]) -> Callable[..., Any]:
    """The op of the spec `files[spec]`, loaded at its first call. A keyword of None is left out."""
    op: Callable[..., Any] | None = None
    lock = threading.Lock()

    def load() -> Callable[..., Any]:
        from tilery.runtime.op import Op
        from tilery.specfile.origins import Embedded
        from tilery.specfile.reader import load_spec

        nonlocal op
        with lock:
            op = op or Op(load_spec(spec, Embedded(files)))
            return op

    def call(**arguments: Any) -> Any:
        return (op or load())(**{name: v for name, v in arguments.items() if v is not None})

    return call
