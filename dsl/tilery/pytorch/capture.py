"""The way from a call of an op into a graph. `torch.compile` traces `call_op`, and no further."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from tilery.pytorch.operators import operators_named, operators_of
from tilery.runtime.op import Op


class Unloaded(Protocol):
    def load(self) -> Op: ...


def call_op(op: Op | Unloaded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call(_registered(op), *args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _registered(op: Op | Unloaded) -> str:
    return operators_of(op if isinstance(op, Op) else op.load()).name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return operators_named(name)(*args, **kwargs)
