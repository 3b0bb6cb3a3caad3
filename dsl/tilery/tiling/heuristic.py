"""A spec's `launch.heuristic`, and the expressions that it stands for on a device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilery.frontend.expressions import Expression
from tilery.tiling.cpu import CpuRules
from tilery.tiling.formulas import Number, product, rounded
from tilery.tiling.gpu import GpuRules
from tilery.tiling.problem import LARGEST_TILE, MOST_SPLITS, BlockAxis, Problem, powers
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import DTYPES, F32, DType
from tilery_compiler.terms import Term, most, where


@dataclass(frozen=True)
class Kind:
    #: How many `blocks` it takes.
    blocks: range
    hints: tuple[str, ...]
    #: The keys that it takes, beside those that all do. One that takes `reduce` needs it.
    keys: tuple[str, ...]


COMMON_KEYS = ("kind", "hint", "blocks", "batch", "width")
KINDS = {
    "pointwise": Kind(range(1, 4), ("default", "square"), ("one_per_thread",)),
    "reduction": Kind(range(2), ("default", "inner", "outer", "tiny_outer"), ("reduce", "splits")),
    "persistent_reduction": Kind(range(2), ("default", "or_loop"), ("reduce",)),
    "split_scan": Kind(range(1), ("default",), ("reduce", "splits")),
    "template": Kind(range(1, 3), ("default", "transposed"), ("reduce",)),
}


@dataclass(frozen=True)
class Advice:
    #: Constants and options.
    settings: Mapping[str, Expression]
    #: What `tilery tune` may try for each, in those combinations that meet the conditions.
    space: Mapping[str, tuple[Expression, ...]]
    conditions: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Heuristic:
    kind: str
    span: Span
    hint: str = "default"
    #: The size that each constant is a block of.
    blocks: Mapping[str, Expression] = field(default_factory=dict)
    reduce: Mapping[str, Expression] = field(default_factory=dict)
    batch: tuple[Expression, ...] = ()
    width: Expression | None = None
    #: The constant that counts the pieces of the `reduce` axis.
    splits: str | None = None
    one_per_thread: bool = False
    #: The type, or the type variable, of the kernel's first array.
    element: DType | str = F32
    _advice: dict[DeviceProperties, Advice] = field(default_factory=dict, init=False, repr=False)

    @property
    def sizes(self) -> list[Expression]:
        width = [self.width] if self.width else []
        return [*self.blocks.values(), *self.reduce.values(), *self.batch, *width]

    @property
    def grid(self) -> tuple[Expression, ...]:
        """An axis for each of the blocks, then for each size of the batch, then for the splits."""
        extents = [Term.of("cdiv", size.term, Term.named(n)) for n, size in self.blocks.items()]
        splits = [Term.named(self.splits)] if self.splits else []
        grid = (*map(self._expression, extents), *self.batch, *map(self._expression, splits))
        return grid or (self._expression(1),)

    @property
    def require(self) -> tuple[Expression, ...]:
        """Without these, a kernel that holds its row in one tile would drop a part of it."""
        if self.kind != "persistent_reduction" or self.hint == "or_loop":
            return ()
        ((name, size),) = self.reduce.items()
        bounds = (LARGEST_TILE, Term.named(name))
        return tuple(self._expression(Term.of("<=", size.term, bound)) for bound in bounds)

    def tuning_key(self, sizes: Mapping[str, Span]) -> tuple[Expression, ...]:
        """In terms of the op's `sizes`: those that the heuristic names, or else all of them."""
        named = {name for size in self.sizes for name in size.names}
        used = [name for name in sizes if name in named or not named <= sizes.keys()]
        return tuple(self._expression(rounded(Term.named(name))) for name in used)

    def advice(self, device: DeviceProperties) -> Advice:
        if device not in self._advice:
            self._advice[device] = self._advise(device)
        return self._advice[device]

    def _advise(self, device: DeviceProperties) -> Advice:
        problem = self._problem()
        rules = (CpuRules if device.kind == "cpu" else GpuRules)(device, problem)
        choice = getattr(rules, self.kind)()
        space = rules.candidates(self.kind)
        axes = [axis for axis in (*problem.blocks, *problem.reduce) if axis.name in space]
        # A block beyond the size of its axis only adds padding.
        conditions = [axis.block <= most(axis.size, space[axis.name][0]) for axis in axes]
        if self.splits:
            choice[self.splits] = rules.splits(self.kind)
            space[self.splits] = powers(1, MOST_SPLITS, 4)
            (axis,) = problem.reduce
            conditions.append(Term.named(self.splits) <= most(axis.size // axis.block, 1))
        return Advice(
            {name: self._expression(value) for name, value in choice.items()},
            {name: tuple(map(self._expression, values)) for name, values in space.items()},
            tuple(map(self._expression, [*conditions, *rules.limits(self.kind)])),
        )

    def _problem(self) -> Problem:
        def size(expression: Expression) -> Number:
            return Term.of("next_power_of_2", expression.term)

        def axes(sizes: Mapping[str, Expression]) -> tuple[BlockAxis, ...]:
            # As a term even if it is a plain value, so that a wrong one fails in a call.
            exact = {name: Term.of("unary +", each.term) for name, each in sizes.items()}
            return tuple(BlockAxis(name, size(each), exact[name]) for name, each in sizes.items())

        batch, width = product(list(map(size, self.batch))), size(self.width) if self.width else 1
        blocks, reduce = axes(self.blocks), axes(self.reduce)
        element_bytes = _bytes_of(self.element)
        return Problem(self.hint, blocks, reduce, batch, width, self.one_per_thread, element_bytes)

    def _expression(self, number: Number) -> Expression:
        return Expression(number, self.span)


def _bytes_of(element: DType | str) -> Number:
    if isinstance(element, DType):
        return element.size
    size: Number = F32.size
    for other in (8, 1, 2):
        dtypes = (dtype for dtype in DTYPES.values() if dtype.size == other)
        size = where(Term.of("in", Term.named(element), tuple(dtypes)), other, size)
    return size
