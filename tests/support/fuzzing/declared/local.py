"""Local arrays."""

from dataclasses import replace

from support.fuzzing.declared.axes import value_of
from support.fuzzing.declared.expressions import as_number, converted
from support.fuzzing.declared.reads import index_along, loaded_index, local_element
from support.fuzzing.declared.stores import (
    distinct_places,
    emit,
    store_axes,
    stored_value,
    terms_of,
)
from support.fuzzing.declared.values import PRODUCT, added, formed, number, tamed


def local_array(e):
    k, name = e.k, e.k.fresh("h")
    axes = store_axes(k, [x for x in k.axes if not k.axes[x].parent])
    k.say(python=f"{name} = {{}}")
    k.weighted({_stored: 4, _relaxed: bool(axes), _counted: 1})(e, name, axes)
    # It is read at least once, beside where it was stored.
    near = [index_along(k, axis, frozenset(axes))[0] for axis in axes]
    rank = k.locals[name][0]
    k.named.append(k.assign(k.fresh("v"), local_element(k, name, [*near, number(1)][:rank])))


def _offer(k, name, rank, like, has_edges):
    k.locals[name] = rank, replace(like, axes=frozenset()), has_edges


def _stored(e, name, axes):
    """Later stores replace an edge, or add one."""
    k, held = e.k, None
    dtype, count = k.pick(k.float, k.float, "i32"), k.pick(1, 1, 1, 2, 3)
    places, _ = distinct_places(k, axes, is_simple=True)
    for turn in range(count):
        allowed, indices = frozenset(axes), list(places)
        if turn and axes:
            place = k.rng.randrange(len(axes))
            allowed, indices[place] = allowed - {axes[place]}, number(k.pick(0, 1))
        value = converted(k, tamed(as_number(stored_value(e, allowed, dtype == "i32"))), dtype)
        adds = bool(turn) and k.chance(0.3)
        held = added(held, value, k.epsilon) if adds else formed("", held or value, value)
        emit(k, name, indices, value, adds=adds)
    _offer(k, name, len(axes), held, has_edges=count == 1)


def _relaxed(e, name, axes):
    """Each trip of a loop replaces it with a stencil of itself."""
    k, allowed, index = e.k, frozenset(axes), e.k.fresh("t")
    indices = [value_of(k, axis) for axis in axes]

    def small(x):
        return converted(
            k, formed("{} % 7 - 3", converted(k, as_number(x), "i32"), size=3), k.float
        )

    first = small(e.any(allowed, 1, exact=True))
    emit(k, name, indices, first)
    _offer(k, name, len(axes), first, has_edges=True)
    with k.block(f"for {index} in range(shift)", f"for {index} in range(shift):", trips=3):
        near = local_element(k, name, [index_along(k, axis, allowed)[0] for axis in axes])
        value = small(added(near, e.any(allowed, 1, exact=True), k.epsilon))
        k.note_sum(replace(value, traits=value.traits | {PRODUCT}))
        emit(k, name, indices, value)


def _counted(e, name, axes):
    """A histogram, with a loaded index."""
    k, allowed = e.k, frozenset(axes)
    bins = k.pick(*(axis for axis in k.axes if not k.axes[axis].parent))
    value, sums = terms_of(e, allowed, exact=True)
    dtype = k.float if value.kind == "float" else "i32"
    emit(k, name, [value_of(k, bins)], converted(k, number(0), dtype))
    place = loaded_index(k, axes, k.axes[bins].length)
    emit(k, name, [place], converted(k, value, dtype), adds=True)
    # The array does not grow to take a loaded index.
    k.say(python=f"{name} = {{(i,): {name}[i,] for i in {k.axes[bins].range}}}")
    _offer(k, name, 1, sums, has_edges=True)
