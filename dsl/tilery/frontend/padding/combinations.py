"""Reductions, scans and products skip absent lanes, and sorts put them last."""

from __future__ import annotations

import math
from functools import reduce

from tilery.frontend.padding.conditions import (
    Condition,
    Literal,
    every,
    literals,
    negated,
    parts_of,
    some,
)
from tilery.frontend.padding.graph import identity, yielded
from tilery.frontend.padding.harmless import Case, is_zero_product
from tilery.frontend.padding.inequalities import replaced
from tilery.frontend.padding.masker import Masker
from tilery.frontend.padding.presence import Direction, Presence, joined
from tilery.language.context import Sort
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import trace_back
from tilery_compiler.ir.builder import Builder, constant
from tilery_compiler.ir.core import Number, OpDef, Operation, Value
from tilery_compiler.ir.rules import with_size
from tilery_compiler.ir.types import BOOL, Shape, Type

#: The most terms of a sum that are masked one by one.
_TERMS = 32


def mask_combination(masker: Masker, op: Operation) -> None:
    direction, kind = Direction(op.attrs["axis"]), _combining_op(op)
    if masker.padded.isdisjoint(op.args):
        return
    if kind and identity(kind, op.args[0].dtype) is not None:
        _skip_absent(masker, op, kind)
        return
    presence = joined(*(masker.presences.of(arg, direction) for arg in op.args))
    absent = masker.absent(presence, op.args[0])
    if masker.is_impossible(absent, op.args[0].shape):
        return
    if not (op.kind is ops.SCAN and _is_idle_tail(masker, op, absent)):
        _combine_only_present(masker, op, absent)


def _skip_absent(masker: Masker, op: Operation, kind: OpDef) -> None:
    """In `max(maximum(a, b))`, the lanes of `a` and `b` are each the reduction's."""
    (value,), direction, b = op.args, Direction(op.attrs["axis"]), masker.conditions.draft
    # An infinity would win where all data is NaN. Only NaN itself takes no part.
    takes_nan = value.dtype.is_float and kind in (ops.MIN, ops.MAX)
    neutral = identity(kind, value.dtype) or 0
    terms, masked, absents = _terms(masker, value, direction, kind) or [value], [], []
    for term in terms:
        presence = masker.presences.of(term, direction)
        absents.append(absent := masker.absent(presence, term))
        if takes_nan and not _has_named(masker, term, kind, neutral):
            is_free = masker.is_impossible(absent, term.shape)
        else:
            is_free = masker.is_harmless(term, presence, absent, kind)
        fill = math.nan if takes_nan else neutral
        masked.append(term if is_free else masker.filled(term, absent, fill))
    if masked == terms:
        return
    empty = 0 if kind is ops.MAX and masker.prover.is_natural(value) else neutral
    masker.set_operand(op, 0, reduce(lambda x, y: b.emit(kind, x, y), masked))
    if takes_nan and not _is_merged_at_once(masker, op, kind):
        nothing = _without_lanes(masker, op, every(*absents))
        if nothing is not False:
            masker.keep(empty, op.result, nothing)


def _has_named(masker: Masker, term: Value, kind: OpDef, infinity: Number) -> bool:
    """As in `min((a[i] else inf) + b[i])`, where the source asks for that infinity."""

    def sources(value: Value) -> list[Value]:
        op = value.op
        return [] if op is None or op.regions else op.args

    if kind is ops.MAX and masker.prover.is_natural(term):
        return False
    return any(
        x.op in masker.graph.ops and constant(x) == infinity for x in reachable([term], sources)
    )


def _is_merged_at_once(masker: Masker, op: Operation, kind: OpDef) -> bool:
    """As in `m = maximum(m, max(v))`, which skips the NaN of a reduction without lanes."""

    def merges(user: Operation) -> bool:
        others = (x.op for x in user.args if x is not op.result)
        return user.kind is kind and all(x is None or x.kind is not ops.REDUCE for x in others)

    return all(map(merges, masker.graph.users[op.result]))


def _without_lanes(masker: Masker, op: Operation, absent: Condition) -> Condition:
    """Where the result of a reduction or a scan has met only absent lanes."""
    conditions, axis, shape = masker.conditions, op.attrs["axis"], op.args[0].shape
    b, along, whole = conditions.draft, list[Condition](), list[Condition]()
    for part in parts_of(absent, False):
        runs = any(conditions.axes.runs_along(x, axis) for x in literals(part))
        (along if runs else whole).append(part)
    if all(_is_tail(masker, part, shape, axis) for part in along):
        nothing = conditions.in_first_lane(absent, axis)
        if op.kind is ops.SCAN:
            rows = conditions.value(nothing, shape[:axis] + shape[axis + 1 :])
            nothing = Literal(b.reshape(rows, with_size(shape, axis, 1)))
    else:
        lanes = conditions.value(some(*along))
        lanes = b.broadcast(lanes, with_size(lanes.shape, axis, shape[axis]))
        (found,) = b.op(op.kind, [lanes], [b.combiner(ops.AND, BOOL)], axis=axis)
        rest = some(*whole)
        rest = rest if op.kind is ops.SCAN else conditions.without_axis(rest, axis)
        nothing = some(rest, Literal(found))
    return masker.prover.simplified(nothing, masker.forms.lane(op.result.shape))


def _terms(masker: Masker, value: Value, direction: Direction, kind: OpDef) -> list[Value]:
    """Those that `kind` combines into `value`, if there are several and each is read."""
    terms: list[Value] = []
    pending = [value]
    while pending and len(terms) < _TERMS:
        op = (term := pending.pop()).op
        if op is not None and op.kind is kind:
            pending += op.args[::-1]
        else:
            terms.append(term)
    presences = (masker.presences.of(term, direction) for term in terms)
    is_read = all(False not in (each.unnamed, each.data) for each in presences)
    return terms if len(terms) > 1 and is_read and not pending else []


def _is_tail(masker: Masker, absent: Condition, shape: Shape, axis: int) -> bool:
    """Whether the absent lanes come after all others."""
    forms, lane = masker.forms, masker.forms.lane(shape)
    if not isinstance(absent, Literal) or absent.is_true:
        return False
    here = forms.slack(absent.value, lane)
    further = forms.slack(absent.value, replaced(lane, axis, lane[axis].shifted(1)))
    return bool(here and further and forms.proves(here.plus(further, -1)))


def _is_idle_tail(masker: Masker, scan: Operation, absent: Condition) -> bool:
    """Whether the absent lanes come last, and nothing sees their results."""
    is_tail = _is_tail(masker, absent, scan.args[0].shape, scan.attrs["axis"])
    return is_tail and all(masker.is_unobserved(result, absent) for result in scan.results)


def _combine_only_present(masker: Masker, op: Operation, absent: Condition) -> None:
    """A user's helper has no known identity, so each lane brings a flag."""
    (region,), count, shape = op.regions, len(op.args), op.args[0].shape
    flags = masker.conditions.value(negated(absent), shape)
    op.args.append(masker.conditions.place(flags, masker.graph.blocks[op], op))
    masker.unmasked[op.args[-1]] = op.args[0]
    left, right = region.params[:count], region.params[count:]
    has_left, has_right, b = Value(Type(BOOL)), Value(Type(BOOL)), Builder(region, op.span)
    region.params = [*left, has_left, *right, has_right]
    region.results = [
        b.emit(ops.SELECT, has_right, b.emit(ops.SELECT, has_left, both, y), x)
        for x, y, both in zip(left, right, region.results, strict=True)
    ]
    region.results.append(b.emit(ops.OR, has_left, has_right))
    op.results = [*op.results, Value(Type(BOOL, op.results[0].shape), op)]


def mask_tree(masker: Masker, op: Operation) -> None:
    """Steps such as `v = maximum(v[:4], v[4:])` spell out a reduction. The first takes the mask."""
    users, kind = masker.graph.users, op.kind
    if op.result not in masker.padded or not (cut := _halving(masker, op)) or not kind.identity:
        return

    def is_step(other: Operation | None) -> bool:
        return other is not None and other.kind is kind and bool(_halving(masker, other))

    def moved(value: Value) -> list[Value]:
        return [user.result for user in users[value] if user.kind in (ops.SLICE, ops.RESHAPE)]

    later = (user for value in reachable([op.result], moved) for user in users[value])
    if is_step(_before_reshapes(cut.args[0]).op) or not any(map(is_step, later)):
        return
    whole = masker.presences.of(cut.args[0], Direction(cut.attrs["axis"]))
    for place, half in enumerate(tuple(op.args)):
        absent = masker.absent(presence := _followed(masker, whole, half), half)
        if not masker.is_harmless(half, presence, absent, kind):
            masker.set_operand(op, place, masker.filled(half, absent, kind.identity(half.dtype)))


def _halving(masker: Masker, op: Operation) -> Operation | None:
    """One of its operands' slices, if they are separate parts of a tile that only it takes."""
    halves = [masker.unmasked.get(x, x) for x in op.args]
    match [_before_reshapes(x).op for x in halves]:
        case [Operation(ops.SLICE) as left, Operation(ops.SLICE) as right] if (
            left.args == right.args
        ):
            is_apart = set(ops.slice_lanes(left)).isdisjoint(ops.slice_lanes(right))
            takers = (
                x for half in halves for x in masker.graph.users[half] if x in masker.graph.ops
            )
            if is_apart and left.attrs["axis"] == right.attrs["axis"] and set(takers) == {op}:
                return left
    return None


def _before_reshapes(value: Value) -> Value:
    return trace_back(value, ops.RESHAPE)[0]


def _followed(masker: Masker, presence: Presence, value: Value) -> Presence:
    """From the tile behind a slice, to `value`."""
    op = value.op
    assert op is not None
    before = presence if op.kind is ops.SLICE else _followed(masker, presence, op.args[0])
    return before.changed(lambda condition: masker.conditions.moved(condition, op))


def mask_sort(masker: Masker, sort: Sort) -> None:
    (keys,) = sort.entry.args
    presence = masker.presences.of(keys, Direction(sort.axis))
    absent, kind = masker.absent(presence, keys), ops.MAX if sort.is_descending else ops.MIN
    if not masker.is_harmless(keys, presence, absent, kind):
        is_nan_last = keys.dtype.is_float and not sort.is_descending
        fill = math.nan if is_nan_last else identity(kind, keys.dtype)
        masker.set_operand(sort.entry, 0, masker.filled(keys, absent, fill or 0))


def mask_product(masker: Masker, dot: Operation) -> None:
    (a, b, _), rank, forms = dot.args, len(dot.result.shape), masker.forms
    if masker.padded.isdisjoint((a, b)):
        return
    lane, k = forms.lane(dot.result.shape), forms.place(dot, a.shape[-1])
    lanes = (*lane[:-1], k), (*lane[:-2], k, lane[-1])
    presences = [
        masker.presences.of(x, Direction(rank - 1 - place)) for place, x in enumerate((a, b))
    ]
    absents = [masker.absent(*pair) for pair in zip(presences, (a, b), strict=True)]

    def goal(case: Case) -> bool:
        return is_zero_product(*map(case.known, (a, b), lanes))

    reads = joined(*presences).reads
    if all(masker.prover.shows(goal, *pair, reads) for pair in zip(absents, lanes, strict=True)):
        return
    for place, (x, presence, absent) in enumerate(zip((a, b), presences, absents, strict=True)):
        if not masker.is_harmless(x, presence, absent, ops.ADD):
            masker.set_operand(dot, place, masker.filled(x, absent, 0))


def _combining_op(op: Operation) -> OpDef | None:
    """Also where a helper does nothing but that."""
    (region,) = op.regions
    if len(op.args) != 1:
        return None
    (result,) = region.results
    while result.op is not None and result.op.kind is ops.CALL:
        (result,) = yielded(result)
    inner = result.op
    return inner.kind if inner and inner.args in (region.params, region.params[::-1]) else None
