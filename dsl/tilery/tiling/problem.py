"""A launch as the rules see it.

They go by sizes rounded up to powers of two, so a new size seldom needs a new compilation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from tilery.tiling.formulas import Number, clamp, product
from tilery_compiler.terms import Term, least, most

#: The most elements in a tile, and so the longest row of a persistent reduction.
LARGEST_TILE = 1 << 16
MOST_SPLITS = 512

#: Values by the name of a constant or an option.
Choice: TypeAlias = dict[str, Number]


@dataclass(frozen=True)
class BlockAxis:
    #: That of the constant which gives the length of a block.
    name: str
    #: Rounded up to a power of two, and as it is.
    size: Number
    exact: Term

    @property
    def block(self) -> Term:
        """Whatever the constant turns out to be: the spec or the caller may overrule a rule."""
        return Term.named(self.name)


@dataclass(frozen=True)
class Problem:
    hint: str
    #: Spread over programs. The last is the one along which memory is contiguous.
    blocks: tuple[BlockAxis, ...]
    #: None, or the one that each program walks along.
    reduce: tuple[BlockAxis, ...]
    #: How many times over all of this is done, by programs of their own.
    batch: Number
    #: How many elements each position in a block stands for.
    width: Number
    one_per_thread: bool
    #: Of an element of the kernel's first array.
    element_bytes: Number

    @property
    def elements(self) -> Number:
        return product([self.batch, self.width, *(a.size for a in (*self.blocks, *self.reduce))])

    @property
    def tile(self) -> Number:
        return product([self.width, *(axis.block for axis in (*self.blocks, *self.reduce))])

    @property
    def programs(self) -> Number:
        return product([self.batch, *(most(axis.size // axis.block, 1) for axis in self.blocks)])

    def splits(self, wanted: int, least_work: int) -> Number:
        """Enough pieces for `wanted` programs, if each then has `least_work` elements to do."""
        (axis,) = self.reduce
        affordable = least(self.elements // (self.programs * least_work), axis.size // axis.block)
        return clamp(least(wanted // self.programs, affordable), 1, MOST_SPLITS)

    def fill(self, tile: Number, last: Number) -> Choice:
        """Gives the last of the blocks the length `last`, and the one before it what is left."""
        *outer, inner = self.blocks
        choice: Choice = {axis.name: 1 for axis in outer}
        if outer:
            choice[outer[-1].name] = most(tile // inner.block, 1)
        return choice | {inner.name: last}


def powers(low: int, high: int, step: int = 2) -> tuple[int, ...]:
    """From `low`, and ending with `high`."""
    return (low, *powers(low * step, high, step)) if low < high else (high,)


def power_within(number: int) -> int:
    """The greatest power of two that is at most `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0)
