"""The way from a call of an op into a graph. `torch.compile` traces `call_op`, and no further."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from tilery.pytorch.forms import object_at
from tilery.pytorch.operators import operators_named, operators_of
from tilery.runtime.op import Op


class Unloaded(Protocol):
    def load(self) -> Op: ...


def call_op(op: Op | Unloaded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values())):
        return _run(op, args, kwargs)
    return _call(_registered(id(op)), *args, **kwargs)


def _loaded(op: Op | Unloaded) -> Op:
    return op if isinstance(op, Op) else op.load()


@torch.compiler.disable(reason="an op that gets no tensor gives none")  # type: ignore[untyped-decorator, no-untyped-call]
def _run(op: Op | Unloaded, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _loaded(op).run_directly(args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _registered(address: int) -> str:
    return operators_of(_loaded(object_at(address))).name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return operators_named(name)(*args, **kwargs)
