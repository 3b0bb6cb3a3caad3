"""The hook through which PyTorch takes over the calls that it must see.

`arrays/tracing.py` says which those are. `tilery.pytorch` sets the hook when `tilery` is imported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Interceptor(Protocol):
    def traced_call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Puts a call of an op into the graph that is being recorded."""

    def traced_launch(self, kernel: Any, grid: Any) -> Callable[..., None]:
        """What `kernel[grid]` is while a graph is being recorded."""

    def autocast(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, in the types that `torch.autocast` gives them."""

    def eager(self, op: Any) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """The op for tensors that need a gradient, or are more than plain memory."""


interceptor: Interceptor
