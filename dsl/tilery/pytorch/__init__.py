"""Ops and kernels as `torch.library` operators. Calls find their own way here when they need to.

`import tilery` imports this module, so it loads PyTorch only within its functions.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tilery.runtime import interception

if TYPE_CHECKING:
    from tilery.runtime.op import Op

__all__ = ["operator"]


def operator(op: Op, *outputs: str) -> Callable[..., Any]:
    """Registers an op in `torch.ops.tilery`, and returns it from there.

    It writes the `outputs` that are named in place, and allocates the others.
    """
    from tilery.pytorch.operators import operators_of

    return operators_of(op).variant(outputs).overload


class _Interceptor:
    def traced_call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from tilery.pytorch.capture import call_op

        return call_op(op, args, kwargs)

    def traced_launch(self, kernel: Any, grid: Any) -> Callable[..., None]:
        from tilery.pytorch.launches import launch

        return partial(launch, kernel, grid)

    def autocast(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        from tilery.pytorch.autocast import promoted

        return promoted(op.dispatcher.spec, op.dispatcher.by_name(args, kwargs))

    def eager(self, op: Op) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        from tilery.pytorch.eager import Eager

        return Eager(op)


interception.interceptor = _Interceptor()
