"""Puts the channels of a convolution's image last, for a GPU.

A tap that moves along the contiguous axis leaves no vector aligned, so threads would gather the
operand lane by lane. With the channels last it moves by whole vectors, which are copied
asynchronously. An earlier launch reads the image once to make that copy.
"""

from __future__ import annotations

from tilery.declared.graph import ZERO, Axis, Node, Read, Reduce, substituted, walk
from tilery.scheduling.choosing.scratch import Keeper
from tilery.scheduling.costs import Costs
from tilery.scheduling.stage import Product, Stage

#: With fewer, most of each vector would be padding.
_FEWEST_CHANNELS = 16
#: Of multiply-adds: in all, to repay a launch, and for each element, to repay its copy.
_LEAST_PRODUCT, _LEAST_REUSE = 1 << 24, 64


def channels_last(stage: Stage, keeper: Keeper, costs: Costs) -> dict[Node, Node]:
    """For each such read in a product, that of the copy."""
    domain, found = costs.domain, dict[Node, Node]()
    for node, product in stage.tiling.products.items() if domain.facts.is_gpu else ():
        work = domain.volume(node.axes.union(node.binds))
        for read in (x for x in walk(node.operands) if isinstance(x, Read)):
            is_worthwhile = work >= max(_LEAST_PRODUCT, _LEAST_REUSE * costs.elements(read.array))
            if not is_worthwhile or keeper.is_kept(read.array) or not _slides(read, product, costs):
                continue
            channel = _channel(read, node, product, costs)
            if channel and (copy := _copied(read, channel, keeper, stage)):
                found[read] = copy
    return found


def _slides(read: Read, product: Product, costs: Costs) -> bool:
    """Whether its last index is the contiguous one, and a sum such as `j + dj`."""
    axes = [axis for index in read.indices[-1:] for axis in index.axes]
    is_tiled = any(axis in side for side in product for axis in axes)
    return is_tiled and len(axes) > 1 and 1 in map(costs.steps(read.array, read.indices).get, axes)


def _channel(read: Read, node: Reduce, product: Product, costs: Costs) -> Axis | None:
    """A tiled axis that runs through one of the array's own. One that is summed is best."""
    domain = costs.domain
    whole = [
        index
        for index, size in zip(read.indices, read.array.shape, strict=True)
        if isinstance(index, Axis) and any(index in side for side in product)
        if domain.ranges[index][1:] == (ZERO, size) and domain.extent(index) >= _FEWEST_CHANNELS
        if sum(index in other.axes for other in read.indices) == 1
    ]
    return max(whole[::-1], key=node.binds.__contains__, default=None)


def _copied(read: Read, channel: Axis, keeper: Keeper, stage: Stage) -> Node | None:
    axes = [keeper.domain.new("at", ZERO, size).axis for size in read.array.shape]
    element, last = Read(read.array, (*axes,)), axes[read.indices.index(channel)]
    if not keeper.can_keep(element):
        return None
    order = [*(axis for axis in axes if axis is not last), last]
    copy = keeper.keep(element, order, stage.writes[0].store.span)
    return substituted(copy, dict(zip(axes, read.indices, strict=True)))
