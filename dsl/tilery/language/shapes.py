"""Built-ins that rearrange the lanes of tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

from tilery.language import arguments
from tilery.language.context import builder, builtin, current, error
from tilery.language.semantic import joint_shape, of_kind, stretch, to_tensor, unify
from tilery.language.values import Operand, method, tensor
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.types import Shape


def reshaped(x: tensor, shape: Sequence[int]) -> tensor:
    return tensor(current().padding.reshape(builder(), x.handle, tuple(shape), None))


def with_axes(x: tensor, axes: Sequence[int | None]) -> tensor:
    """Those axes of `x`, in their order, and a new one for each None. Any other has size 1."""
    shape = tuple(1 if axis is None else x.shape[axis] for axis in axes)
    sources = [[] if axis is None else [axis] for axis in axes]
    return tensor(current().padding.reshape(builder(), x.handle, shape, sources))


def with_new_axes(x: tensor, places: Collection[int]) -> tensor:
    """With an axis of size 1 at each of those places of the result."""
    old, rank = itertools.count(), len(x.shape) + len(places)
    return with_axes(x, [None if place in places else next(old) for place in range(rank)])


def take(x: tensor, axis: int, lanes: range) -> tensor:
    """The places `lanes` along an axis."""
    if lanes == range(x.shape[axis]):
        return x
    step = lanes.step if len(lanes) > 1 else 1
    attrs = {"axis": axis, "start": lanes.start, "step": step, "size": len(lanes)}
    return tensor(builder().emit(ops.SLICE, x.handle, **attrs))


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


@method
def reshape(input: Operand, *sizes: Any, shape: Any = None, can_reorder: Any = False) -> tensor:
    """The same lanes, in row-major order, with another shape. One size may be -1."""
    x = to_tensor(input)
    if len(sizes) == 2 and isinstance(sizes[0], tuple) and isinstance(sizes[1], bool):
        sizes = sizes[:1]  # `can_reorder`, by position
    new = arguments.integers(arguments.spread(sizes, shape, "`shape`"), "a tile's size")
    if new.count(-1) == 1 and (rest := -math.prod(new)) > 0 and x.numel % rest == 0:
        new = tuple(x.numel // rest if size == -1 else size for size in new)
    if math.prod(new) != x.numel:
        message = f"cannot reshape {list(x.shape)}, which has {x.numel} lanes, to {list(new)}"
        raise error("shape-mismatch", message)
    return reshaped(x, arguments.shape(new))


@method
def view(input: Operand, *shape: Any) -> tensor:
    """As `reshape`."""
    return reshape(input, *shape)


@method
def ravel(x: Operand, can_reorder: Any = False) -> tensor:
    """All lanes along one axis."""
    return reshape(x, -1)


@method
def item(input: Operand) -> tensor:
    """The scalar in a tile of one lane."""
    return reshape(input, ())


@method
def expand_dims(input: Operand, axis: Any) -> tensor:
    """Adds axes of size 1, at one place of the result or at several."""
    x, places = to_tensor(input), arguments.integers(axis, "the axis")
    rank = len(x.shape) + len(places)
    added = {arguments.axis(place, rank) for place in places}
    if len(added) != len(places):
        raise error("bad-axis", f"the axes {list(places)} name one place twice")
    return with_new_axes(x, added)


@method
def unsqueeze(x: Operand, dim: Any) -> tensor:
    """Adds an axis of size 1."""
    return expand_dims(x, dim)


@method
def squeeze(x: Operand, dim: Any) -> tensor:
    """Removes an axis of size 1."""
    shape = to_tensor(x).shape
    if shape[axis := arguments.axis(dim, len(shape))] != 1:
        raise error("shape-mismatch", f"`squeeze` needs an axis of size 1, not {shape[axis]}")
    return with_axes(to_tensor(x), [other for other in range(len(shape)) if other != axis])


@method
def broadcast_to(input: Operand, *sizes: Any, shape: Any = None) -> tensor:
    """Repeats a scalar, or a tile's axes of size 1, to fill a shape."""
    new = arguments.shape(arguments.spread(sizes, shape, "`shape`"))
    return stretch(to_tensor(input), new)


@builtin
def broadcast(input: Operand, other: Operand) -> tuple[tensor, tensor]:
    """Both values, repeated to their common shape."""
    x, y = to_tensor(input), to_tensor(other)
    shape = joint_shape(x, y)
    return stretch(x, shape), stretch(y, shape)


@method
def permute(input: Operand, *order: Any, dims: Any = None) -> tensor:
    """Axis i of the result is axis `order[i]` of `input`."""
    x = to_tensor(input)
    given = arguments.integers(arguments.spread(order, dims, "`dims`"), "an axis")
    axes = [arguments.axis(axis, len(x.shape)) for axis in given]
    if sorted(axes) != list(range(len(x.shape))):
        message = f"the order {list(given)} must name each of the {len(x.shape)} axes once"
        raise error("bad-axis", message)
    return tensor(builder().permute(x.handle, axes))


@method
def trans(input: Operand, *dims: Any) -> tensor:
    """Swaps the last two axes, or acts as `permute` if given an order."""
    rank = len(to_tensor(input).shape)
    if not dims and rank < 2:
        hint = "`x[:, None]` makes a column"
        raise error("bad-shape", "only a tile of rank 2 or more can be transposed", hint)
    return permute(input, *(dims or (*range(rank - 2), -1, -2)))


@method
def flip(x: Operand, dim: Any = None) -> tensor:
    """Reverses an axis, by default the last."""
    tile = to_tensor(x)
    axis = arguments.axis(-1 if dim is None else dim, len(tile.shape))
    return take(tile, axis, range(tile.shape[axis])[::-1])


def _require_agreement(x: tensor, y: tensor, axis: int, what: str) -> None:
    if len(x.shape) != len(y.shape) or _without(x.shape, axis) != _without(y.shape, axis):
        message = f"`{what}` needs shapes that differ only on axis {axis}"
        raise error("shape-mismatch", f"{message}, not {list(x.shape)} and {list(y.shape)}")


@builtin
def cat(input: Operand, other: Operand, can_reorder: Any = False, dim: Any = 0) -> tensor:
    """Two tiles, end to end along an axis."""
    x, y = to_tensor(input), to_tensor(other)
    if x._element != y._element:
        x, y = unify(x, y, what="`cat`")
    axis = arguments.axis(dim, len(x.shape))
    _require_agreement(x, y, axis, "cat")
    return tensor(builder().emit(ops.CONCAT, x.handle, y.handle, axis=axis))


@builtin
def join(a: Operand, b: Operand) -> tensor:
    """Two values side by side along a new last axis, of size 2."""
    x, y = broadcast(a, b)
    return cat(expand_dims(x, -1), expand_dims(y, -1), dim=-1)


@method
def split(a: Operand) -> tuple[tensor, tensor]:
    """The two halves of a last axis of size 2: the inverse of `join`."""
    x = to_tensor(a)
    if x.shape[-1:] != (2,):
        raise error("bad-shape", f"`split` needs a last axis of size 2, not {list(x.shape)}")
    return x[..., 0], x[..., 1]


@builtin
def interleave(a: Operand, b: Operand) -> tensor:
    """The lanes of two values in turn, along the last axis."""
    pairs = join(a, b)
    return reshape(pairs, (*pairs.shape[:-2], -1))


@method
def gather(src: Operand, index: Operand, axis: Any) -> tensor:
    """Lanes of `src`, picked along an axis by a tile of indices. One outside it gives 0."""
    source, picks = to_tensor(src), of_kind(index, rules.INTEGERS, "the index of `gather`")
    place = arguments.axis(axis, len(source.shape))
    _require_agreement(source, picks, place, "gather")
    return tensor(builder().emit(ops.GATHER, source.handle, picks.handle, axis=place))


def is_whole(index: slice) -> bool:
    return index.start is None and index.stop is None and index.step is None
