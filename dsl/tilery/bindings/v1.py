"""All that bindings of version 1 use, whose arrays have no types. It is fixed, as `v2` is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from tilery.arrays.tracing import is_tracing
from tilery_compiler.forks import new_lock

if TYPE_CHECKING:
    from tilery.runtime.op import Op

__all__ = ["Array", "DType", "embedded"]

#: NumPy's, PyTorch's, or any with DLPack. No one type covers them.
Array: TypeAlias = Any
#: An element type: its name, or NumPy's or PyTorch's object for it.
DType: TypeAlias = Any


def embedded(spec: str, files: Mapping[str, str], kernel: str | None = None) -> Callable[..., Any]:
    """The op of the spec `files[spec]`, loaded at its first call. A keyword of None is left out.

    With the name of a declared `kernel`, `spec` is its `.tile` file.
    """
    return _Embedded(spec, files, kernel)


class _Embedded:
    def __init__(self, spec: str, files: Mapping[str, str], kernel: str | None) -> None:
        self._spec, self._files, self._kernel, self._lock = spec, files, kernel, new_lock()
        self._op: Op | None = None

    def load(self) -> Op:
        from tilery.runtime.op import load_op
        from tilery.specfile.origins import Embedded

        with self._lock:
            self._op = self._op or load_op(self._spec, Embedded(self._files), self._kernel)
            return self._op

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        given = {name: value for name, value in keywords.items() if value is not None}
        if is_tracing():
            # `torch.compile` cannot trace the reading of a spec.
            from tilery.pytorch.capture import call_op

            return call_op(self, inputs, given)
        return (self._op or self.load())(*inputs, **given)
