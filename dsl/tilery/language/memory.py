"""Loads and stores through pointers."""

from __future__ import annotations

from typing import Any

from tilery.language import arguments
from tilery.language.blocks import BlockPointer
from tilery.language.context import builder, builtin, error
from tilery.language.places import Place, place_of
from tilery.language.values import Operand, access, tensor
from tilery_compiler.ir import ops

_CACHE_MODIFIERS = ("", ".ca", ".cg", ".cv", ".wb", ".cs", ".wt", None)
_EVICTION_POLICIES = ("", "evict_first", "evict_last", "evict_normal", None)


def _check_hints(cache_modifier: object, eviction_policy: object) -> None:
    arguments.choice(cache_modifier, _CACHE_MODIFIERS, "`cache_modifier`")
    arguments.choice(eviction_policy, _EVICTION_POLICIES, "`eviction_policy`")


def _place(
    what: str, pointer: Operand, mask: Operand, other: Operand, boundary_check: Any
) -> Place:
    if isinstance(pointer, BlockPointer):
        return pointer._elements(boundary_check).masked(mask)
    if boundary_check:
        raise error("bad-argument", "`boundary_check` needs a block pointer", "give a `mask`")
    place = place_of(pointer, what)
    return (place.widened(mask, other) if place.shape else place).masked(mask)


@access
def load(
    pointer: Operand,
    mask: Operand = None,
    other: Operand = None,
    boundary_check: Any = (),
    padding_option: Any = "",
    cache_modifier: Any = "",
    eviction_policy: Any = "",
    volatile: Any = False,
) -> tensor:
    """Reads through pointers. Lanes that `mask` switches off give `other`, or else 0."""
    if isinstance(boundary_check, str):  # Triton 3.9 has its hints in these places.
        hints = boundary_check, padding_option or eviction_policy, bool(cache_modifier or volatile)
        return load(pointer, mask, other, (), "", *hints)
    _check_hints(cache_modifier, eviction_policy)
    place = _place("`load`", pointer, mask, other, boundary_check)
    if padding_option and not isinstance(pointer, BlockPointer):
        raise error("bad-argument", "`padding_option` needs a block pointer", "give `other`")
    padding = pointer._padding(padding_option) if padding_option else None
    return place.read(
        padding if other is None else other, volatile=arguments.flag(volatile, "`volatile`")
    )


@access
def store(
    pointer: Operand,
    value: Operand,
    mask: Operand = None,
    boundary_check: Any = (),
    cache_modifier: Any = "",
    eviction_policy: Any = "",
) -> None:
    """Writes through pointers, but not in lanes that `mask` switches off."""
    if isinstance(boundary_check, str):  # as in `load`
        return store(pointer, value, mask, (), boundary_check, cache_modifier or eviction_policy)
    _check_hints(cache_modifier, eviction_policy)
    return _place("`store`", pointer, mask, None, boundary_check).write(value)


for _access in (load, store):
    setattr(BlockPointer, _access.__name__, _access)


@builtin
def debug_barrier() -> None:
    """Finishes this program's earlier accesses before its later ones begin."""
    builder().op(ops.BARRIER)
