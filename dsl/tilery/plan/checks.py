"""The conditions that a call must meet, whether they can be decided now or only when it runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilery.arrays.values import MAX_SIZE, as_grid, as_size
from tilery_compiler.backend import MAX_GRID, Grid
from tilery_compiler.diagnostics import CallError, Span
from tilery_compiler.ir.types import DType
from tilery_compiler.terms import Symbolic, Term, all_of, any_of, negated
from tilery_compiler.terms.status import ExportStatus


class CallChecks:
    """A call from Python leaves no condition open. For an export, those on terms are deferred."""

    def __init__(self) -> None:
        #: In order, each with what an exported function returns if it does not hold.
        self.deferred: dict[Symbolic, ExportStatus] = {}

    def fails(self, condition: Any, status: ExportStatus) -> bool:
        """Whether it is known not to hold, so that the caller must raise."""
        if isinstance(condition, Term):
            self.defer(condition, status)
            return False
        return not condition

    def defer(self, condition: Any, status: ExportStatus) -> None:
        if condition is not True:
            self.deferred.setdefault(condition, status)

    def size(
        self,
        what: str,
        value: Any,
        span: Span,
        limit: int = MAX_SIZE,
        status: ExportStatus = ExportStatus.SHAPE,
    ) -> Any:
        """The value, which must be an integer from 0 to `limit`."""
        if not isinstance(value, Term):
            return as_size(what, value, span, limit)
        if value.is_float:
            hint = "divide with `//` or `cdiv`"
            raise CallError("bad-size", f"{what} must be an integer, not a float", span, help=hint)
        self.defer(all_of([value >= 0, value <= limit]), status)
        return value

    def grid(self, extents: list[Any], spans: Sequence[Span]) -> Grid:
        if Term not in map(type, extents):
            return as_grid(extents, spans)
        for extent, span in zip(extents, spans, strict=True):
            self.size("the grid", extent, span, MAX_GRID, ExportStatus.RANGE)
        self.defer(math.prod(extents) <= MAX_SIZE, ExportStatus.RANGE)
        x, y, z = [*extents, 1, 1][:3]
        return x, y, z

    def fits(self, value: Any, dtype: DType) -> None:
        """For a term, which `scalar_converter` lets through."""
        if not isinstance(value, Term):
            return
        if dtype.is_float or dtype.bits == 64:
            # Every value fits, so this check is always true, unless computing the value fails.
            self.defer(any_of([value, negated(value)]), ExportStatus.RANGE)
        else:
            low, high = dtype.limits
            self.defer(all_of([value >= low, value <= high]), ExportStatus.RANGE)
