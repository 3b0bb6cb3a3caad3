"""Gives a kernel in a graph the memory that it would have outside one.

To a graph, a tensor is its elements: a compiler may compute only those of a view, lay them out
anew, or pass a tensor in place of its clone. A raw pointer sees all of that. So the graph gets the
bases of the arguments, and the launch makes its views again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tilery_compiler.diagnostics import CallError


class TracedBase(NamedTuple):
    """What was true of a base when it was traced."""

    #: The same for those that shared memory.
    storage: int
    strides: Sequence[Any]


class TracedView(NamedTuple):
    """An argument. Without `dtype` it is its base itself."""

    base: int
    dtype: str = ""
    #: In bytes, from the base's first element.
    offset: Any = 0
    shape: Sequence[Any] = ()
    strides: Sequence[Any] = ()


def take_apart(
    tensors: Sequence[torch.Tensor], written: Collection[int]
) -> tuple[list[torch.Tensor], list[torch.Tensor], list[TracedBase], list[TracedView]]:
    """The bases that are only read, those that are written, and what `put_together` needs."""
    found = list(map(_base_of, tensors))
    # Such views as `detach` and `view(dtype)` forget their base, but another argument may know it.
    whole = list(filter(_is_whole, found))
    found = [next((w for w in whole if _is_alias(b, w) and not b.is_neg()), b) for b in found]
    changed = [found[place] for place in written]
    # A tracer that keeps views must be told that a write shows in all of them.
    changed += [b for b in found if not _is_functional(b) and _is_alias(b, *changed)]
    writes = {id(base): base for base in changed}
    reads = {id(base): base for base in found if id(base) not in writes}
    order, ordered = [*reads, *writes], [*reads.values(), *writes.values()]
    bases = [
        TracedBase(
            next(n for n, other in enumerate(ordered) if _is_alias(base, other)), base.stride()
        )
        for base in ordered
    ]
    views = [_view(order.index(id(b)), b, t) for b, t in zip(found, tensors, strict=True)]
    return [*reads.values()], [*writes.values()], bases, views


def _is_functional(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor)


def _base_of(tensor: Any) -> Any:
    """The tensor itself, unless the graph has made it as a view of another."""
    if _is_functional(tensor):
        base = tensor._inference_mode_base if tensor._base is None else tensor._base
    else:
        base = tensor._base if _is_traced_from(tensor, tensor._base) else None
    if base is None or tensor.is_neg() or not _is_alias(base, tensor):
        return tensor
    return torch.view_as_real(base) if base.is_complex() else base  # Inductor takes only these.


def _is_traced_from(view: torch.Tensor, base: torch.Tensor | None) -> bool:
    """Not so for an input of the graph, whose base may be anything in a later call."""
    if base is None or (mode := get_proxy_mode()) is None:
        return False
    node: object
    node, goal = (
        get_proxy_slot(tensor, mode.tracer, None, lambda slot: slot.proxy.node)
        for tensor in (view, base)
    )
    while isinstance(node, torch.fx.Node) and node is not goal:
        node = next(iter(node.args), None)
    return goal is not None and node is goal


def _is_whole(tensor: Any) -> bool:
    if not _is_functional(tensor):
        return False
    size = tensor.numel() * tensor.element_size()
    is_dense = all(not statically_known_true(stride == 0) for stride in tensor.stride())
    fills = is_dense and statically_known_true(size == tensor.untyped_storage().nbytes())
    return bool(tensor.is_base_tensor() or fills)


def _is_alias(tensor: torch.Tensor, *others: torch.Tensor) -> bool:
    return any(tensor is other or torch._C._is_alias_of(tensor, other) for other in others)  # type: ignore[attr-defined, unused-ignore]


def _view(place: int, base: torch.Tensor, tensor: torch.Tensor) -> TracedView:
    if tensor is base:
        return TracedView(place)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TracedView(
        place, dtype, _start(tensor) - _start(base), tuple(tensor.shape), tensor.stride()
    )


def _start(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


@contextmanager
def put_together(
    read: Sequence[torch.Tensor],
    written: Sequence[torch.Tensor],
    traced_bases: Iterable[Sequence[Any]],
    traced_views: Iterable[Sequence[Any]],
    *,
    guard: bool,
) -> Iterator[list[torch.Tensor]]:
    """The arguments. A base is copied if its strides or aliases are not those that were traced.

    With `guard`, PyTorch refuses writes to those that are `read`.
    """
    given, used, bases = [*read, *written], [], [*map(TracedBase._make, traced_bases)]
    for place, (tensor, base) in enumerate(zip(given, bases, strict=True)):
        writers = range(len(read), len(given)) if place < len(read) else ()
        apart = (given[other] for other in writers if bases[other].storage != base.storage)
        is_usable = _has_strides(tensor, base.strides)
        is_usable &= not any(_overlap(tensor, other) for other in apart)
        used.append(tensor if is_usable else _copy(tensor, base.strides))
    arguments = [_made(view, used[view.base]) for view in map(TracedView._make, traced_views)]
    with _WriteGuard(used[: len(read)], used[len(read) :]) if guard else nullcontext():
        yield arguments
    for tensor, copy in zip(written, used[len(read) :], strict=True):
        if copy is not tensor:
            tensor.copy_(copy)


class _WriteGuard(TorchDispatchMode):
    """A hook may write to any argument, but a graph loses a write that it has not been told of."""

    def __init__(self, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._read = [tensor for tensor in read if not _is_alias(tensor, *written)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = func._schema.arguments
        named = dict(zip((p.name for p in parameters), args, strict=False), **(kwargs or {}))
        changed = [named.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        if any(t is not None and _is_alias(t, *self._read) for t in tree_leaves(changed)):
            message = "a hook writes to a tensor that the traced graph takes to be only read"
            raise CallError("untraceable", message, help="name it in `autotune`'s `restore_value`")
        return func(*args, **(kwargs or {}))


def _has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return tensor.stride() == strides or all(size < 2 or a == b for size, a, b in axes)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    def stop(tensor: torch.Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return _is_alias(one, other) and one.data_ptr() < stop(other) and other.data_ptr() < stop(one)


def _copy(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once] = tensor[once]
    return copy


def _made(view: TracedView, base: torch.Tensor) -> torch.Tensor:
    if not view.dtype:
        return base
    tensor = base.new_empty(0, dtype=getattr(torch, view.dtype))
    offset = (_start(base) + view.offset) // tensor.element_size()
    return tensor.set_(base.untyped_storage(), offset, view.shape, view.strides)
