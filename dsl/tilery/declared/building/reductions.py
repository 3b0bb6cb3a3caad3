"""Axes, and the reductions and scans along them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tilery.declared.affine import affine
from tilery.declared.building.domain import parents_of
from tilery.declared.building.integers import as_index, converted, length
from tilery.declared.building.site import Site
from tilery.declared.graph import (
    ONE,
    TRUE,
    ZERO,
    Assertion,
    Axes,
    Axis,
    Combiner,
    Kind,
    Loop,
    Node,
    Range,
    Reduce,
    Scan,
    all_of,
    apply,
    axes_of,
    const,
    substituted,
    walk,
)
from tilery.declared.softmax import logsumexp, weights
from tilery.language import limits
from tilery_compiler.ir.types import DType


def declare(site: Site, start: Node, stop: Node, *, name: str, step: int) -> Node:
    axis = site.new_axis(name)
    start, stop = as_index(start), as_index(stop)
    value: Node = axis
    if step != 1:
        value = (affine(start) + affine(axis) * step).node
        distance = length(start, stop) * (1 if step > 0 else -1) + (abs(step) - 1)
        start, stop = ZERO, distance.node
        if distance.number is not None:
            stop = const(distance.number // abs(step))
        elif step != -1:
            stop = apply("//", stop, const(abs(step)))
    if len(site.domain.ranges) >= limits.AXES:
        hint = "declare them outside `static_range`"
        raise limits.exceeded("the number of axes", limits.AXES, site.span, hint)
    site.domain.ranges[axis] = Range(axis, start, stop)
    site.axis_values[value] = axis
    site.axis_names.setdefault(name, site.span)
    return value


class Binder:
    """The ranges and the guard with which the function `name` binds some axes of its operands."""

    def __init__(
        self, site: Site, name: str, operands: Sequence[Node], along: Sequence[Node | None]
    ) -> None:
        self._site, self._name, self.operands, self._along = site, name, tuple(operands), along
        bound, free = self._axes(), axes_of(operands)
        self._require_present(bound, free)
        self._require_even(bound)

        def is_reduced_away(parent: Axis) -> bool:
            inner = (node for node in walk(operands) if isinstance(node, Reduce))
            heirs = {axis for axis in bound if parent in site.domain.with_ancestors([axis])}
            return parent not in free and any(parent in x.binds and x.axes & heirs for x in inner)

        ranges, exists = site.domain.projected(bound, is_reduced_away)
        self.ranges = tuple(ranges)
        self.guard = all_of([exists, site.domain.membership(bound, free | parents_of(ranges))])

    def _axes(self) -> Axes:
        site, name = self._site, self._name
        axes = [site.axis_values.get(value) if value else None for value in self._along]
        if not axes or None in axes:
            own = site.domain.declared(axes_of(self.operands))
            choices = [each.axis.name for each in site.domain.ordered(own)]
            calls = " or ".join(f"`{name}(value, {choice})`" for choice in choices or "i")
            hint = f"write {calls}" + ("" if own else ", after `axis i < N`")
            if name in ("max", "min") and len(axes) == 1:
                hint = f"for two values, write `{name}imum(a, b)`; to reduce, {hint}"
            message = f"`{name}` needs the name of the axis to run along"
            message += ", not a number or a value" if axes else ""
            raise site.error("bad-axis", message, hint)
        if twice := next((axis for axis in axes if axis and axes.count(axis) > 1), None):
            raise site.error("bad-axis", f"the axis `{twice.name}` is given twice")
        return frozenset(filter(None, axes))

    def _require_present(self, bound: Axes, free: Axes) -> None:
        site = self._site
        lacking = site.domain.ordered(bound - free - site.domain.with_ancestors(bound & free))
        if lacking and (free or any(x.is_loaded for x in self.operands)):
            own, axis = site.domain.declared(free), lacking[0].axis.name
            message = f"`{self._name}` runs along `{axis}`, but its operand has no such axis"
            hint = f"it varies along `{site.listed(own)}`" if own else "it varies along no axis"
            hint += f"; to count it once for each `{axis}`, multiply it by `sum(1, {axis})`"
            site.doubt(site.error("missing-axis", message, hint))

    def _require_even(self, bound: Axes) -> None:
        """What a loop computes is known only for the indices for which it runs."""
        site = self._site
        if not (conditions := site.uneven_conditions):
            return
        loops = [node.index for node in walk(self.operands) if isinstance(node, Loop)]
        for index in [*axes_of(self.operands), *loops]:
            if axes := bound & axes_of(conditions & site.uneven.get(index, set())):
                message = (
                    f"`{self._name}` runs along `{site.listed(axes)}`, "
                    "but its operand comes from a loop that runs for only some of those indices"
                )
                hint = "reduce after the loop and outside any `if`, or along an axis of its own"
                raise site.error("bad-axis", message, hint)

    def reduce(self, kind: Kind, operand: Node) -> Reduce:
        return Reduce(kind, (operand,), self.ranges, self.guard).at(self._site.span)

    def fold(self, kind: Kind | Combiner) -> list[Node]:
        make = partial(Reduce, kind, self.operands, self.ranges, self.guard)
        return [make(item) for item in range(len(self.operands))]

    def scan(self, kind: Kind | Combiner, reverse: bool) -> list[Node]:
        (along,) = self.ranges
        make = partial(Scan, kind, self.operands, along, self.guard, along.axis, reverse)
        return [make(item) for item in range(len(self.operands))]

    def place(self, kind: Kind) -> list[Node]:
        (found,), (value,), axis = self.fold(kind), self._along, self.ranges[0].axis
        if value is None or value is axis:
            return [found]
        stepped = substituted(value, {axis: found})
        return [apply("where", apply("<", found, ZERO), found, stepped)]

    def mean(self, dtype: DType) -> list[Node]:
        bound = {each.axis for each in self.ranges}
        if self.guard is TRUE and bound.isdisjoint(parents_of(self.ranges)):
            lengths = (self._site.signs.count(start, stop) for _, start, stop in self.ranges)
            count = reduce(partial(apply, "*"), lengths)
        else:
            count = self.reduce("sum", ONE)
        total = self.reduce("sum", *self.operands)
        return [apply("/", converted(total, dtype), converted(count, dtype))]

    def softmax(self) -> list[Node]:
        return [weights(self.reduce("max", *self.operands))]

    def logsumexp(self) -> list[Node]:
        return [logsumexp(self.reduce("max", *self.operands))]


def require(site: Site, holds: Node, message: str) -> None:
    if site.loops:
        hint = "carry a flag through the loop, and assert that afterwards"
        raise site.error("unsupported", "a declared kernel cannot assert inside a loop", hint)
    if site.conditions:
        holds = apply("|", apply("~", site.guard()), holds)
    if holds.axes:
        holds = Reduce("all", (holds,), tuple(site.domain.covering(holds.axes)), TRUE)
    site.assertions.append(Assertion(holds.at(site.span), message, site.span))
