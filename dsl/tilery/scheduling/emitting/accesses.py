"""Writes the elements that a read or a store reaches, with as few masks as it needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from tilery.declared.graph import ZERO, Apply, Const, Node, Read, all_of, apply, substituted
from tilery.frontend.expressions import literal
from tilery.scheduling.costs import HELD_ROWS
from tilery.scheduling.emitting.values import Dims, Values
from tilery.scheduling.nodes import plus


def place(
    code: Values,
    array: str,
    indices: Sequence[Node],
    mask: Sequence[Node],
    dims: Dims,
    unchecked: Sequence[int] = (),
) -> str:
    """The elements, as a tile over `dims`. If `_is_raised`, it has a further axis of 1."""
    tiles = [index for index in indices if code.dims(index)]
    if [code.dims(index) for index in tiles] == [(axis,) for axis in dims]:
        texts = [_index(code, index) for index in indices]
    else:
        texts = [code.spread(x, dims) if code.dims(x) else _index(code, x) for x in indices]
        if len(code.dims(*indices)) < len(dims):
            texts[0] = code.filled(indices[0], dims)
        if _is_raised(code, indices, dims):
            is_tile = [
                code.dims(x) or t.startswith(("full(", "broadcast_to("))
                for x, t in zip(indices, texts, strict=True)
            ]
            texts = [f"{t}[None, :]" if tile else t for t, tile in zip(texts, is_tile, strict=True)]
    if mask:
        texts.append(f"mask={code.spread(all_of(mask), dims)}")
    if unchecked:
        texts.append(f"unchecked={[*unchecked]}")
    return f"{array}[{', '.join(texts)}]"


def _is_raised(code: Values, indices: Sequence[Node], dims: Dims) -> bool:
    """Several 1-D indices would form an outer product."""
    return len(dims) == 1 and sum(bool(code.dims(index)) for index in indices) > 1


def _index(code: Values, index: Node) -> str:
    if isinstance(index, Const) and index.value >= 0:
        return literal(index.value)
    return code.text(index)


def unimplied(
    conditions: Iterable[Node], indices: Sequence[Node], shape: Sequence[Node]
) -> list[Node]:
    """Those that an access does not test anyway."""
    tested = {apply("<", index, size) for index, size in zip(indices, shape, strict=True)}
    tested |= {apply("<=", ZERO, index) for index in indices}
    return [each for each in conditions if each not in tested]


def prefetch(code: Values, access: Read) -> None:
    if later := code.tiling.upcoming.get(access):
        array = code.parameters.array(later.array)
        code.line(f"prefetch({place(code, array, later.indices, [], code.dims(later))})")


def _inside(code: Values, read: Read) -> dict[int, list[Node]]:
    """The array's axes that need no bounds test, each with what its lanes must meet for that.

    All the taps of a stencil then share one mask. A product's operands keep their tests, from which
    the back ends learn its size.
    """
    domain, found = code.domain, dict[int, list[Node]]()
    if domain.facts.is_gpu or code.tiling.products:
        return found
    for axis, (index, size) in enumerate(zip(read.indices, read.array.shape, strict=True)):
        if domain.never_wraps(index) and domain.stays_inside(index, ZERO, size):
            tests = code.conditions(domain.ordered(domain.with_parents(index.axes)))
            if {*code.dims(*tests)} <= {*code.dims(read)}:
                found[axis] = tests
    return found


def _clamped(code: Values, read: Read, inside: Mapping[int, Sequence[Node]]) -> Sequence[Node]:
    """Indices that need no mask, for the few lanes that head the rows of a tile in registers.

    Those are loaded one by one, so each mask would be a branch.
    """
    tiling, dims = code.tiling, code.dims(read)
    if len(dims) != 1 or len(inside) < len(read.indices):
        return ()
    axis, stop = dims[0], code.domain.ranges[dims[0]].stop
    is_head = tiling.sizes[axis] <= HELD_ROWS and axis is not [*tiling.sizes][-1]
    # A tile in the grid has a live lane.
    if not (is_head and axis in tiling.grid):
        return ()
    if {x for each in inside.values() for x in each} != {apply("<", axis, stop)}:
        return ()
    return substituted(read.indices, {axis: apply("minimum", axis, plus(stop, -1))})


def read_text(code: Values, node: Read, mask: Sequence[Node], other: Const) -> str:
    prefetch(code, node)
    dims, array = code.dims(node), code.parameters.array(node.array)
    # Lanes past a segment's end have the next one's indices, and each would cost a fetch.
    ragged = (
        a for x in node.indices if x.is_loaded for a in code.dims(x) if code.domain.parents(a)
    )
    tests = (x for x in code.conditions(ragged) if {*code.dims(x)} <= {*dims})
    inside = _inside(code, node)
    if mask or not (indices := _clamped(code, node, inside)):
        indices = node.indices
        mask = [*dict.fromkeys([*(x for each in inside.values() for x in each), *mask, *tests])]
    text = f"{place(code, array, indices, mask, dims, [*inside])} else {literal(other.value)}"
    return f"reshape({text}, {code.shape(dims)})" if _is_raised(code, indices, dims) else text


def masked_read(code: Values, value: Node, conditions: Sequence[Node], other: Const) -> str | None:
    """A `where` around a read, as that read's own mask and padding."""
    read = value.arguments[0] if isinstance(value, Apply) and value.function == "cast" else value
    if not isinstance(read, Read) or code.dims(*conditions, read) != code.dims(read):
        return None
    mask = unimplied(conditions, read.indices, read.array.shape)
    if other.value != 0 or math.copysign(1, other.value) < 0:
        # Outside the array it must still give 0, unless the conditions leave that out.
        proves, pairs = code.domain.proves, zip(read.indices, read.array.shape, strict=True)
        is_inside = all(
            (apply("<=", ZERO, index) in conditions or proves(ZERO, index))
            and (apply("<", index, size) in conditions or proves(index, size, 1))
            for index, size in pairs
        )
        is_held = read is value or (
            read.dtype.is_float
            and read.dtype.bits >= 16
            and math.isinf(other.value)
            and value.dtype.is_float
        )
        if not (is_inside and is_held):
            return None
    elif not mask:
        return code.text(value)
    if code.uses[read] > 1 or code.uses[value] > 1:
        return None
    text = read_text(code, read, mask, other)
    return text if read is value else f"{value.dtype}({text})"
