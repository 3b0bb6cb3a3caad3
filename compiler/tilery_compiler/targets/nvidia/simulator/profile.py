"""Counts what memory accesses would cost on the chip. It is a model, and no measurement of time.

Global memory moves 32-byte sectors: a warp needs as many as its distinct bytes fill, and takes as
many as it touches. Shared memory serves 128 bytes in a pass, one word from each of 32 banks: the
threads of a pass need one, and take as many as the most words that they ask of one bank.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.syntax import Instruction

_SECTOR, _BANKS, _WORD = 32, 32, 4
_ACCESSES_SHOWN = 3


@dataclass
class Cost:
    """Sectors of global memory, or passes of shared memory."""

    needed: int = 0
    taken: int = 0

    def add(self, other: Cost) -> None:
        self.needed += other.needed
        self.taken += other.taken


class AccessSite(NamedTuple):
    """A kind of access at one place in the source."""

    span: Span
    space: str
    verb: str
    #: Bytes for each thread.
    size: int


@dataclass
class Profile:
    costs: dict[AccessSite, Cost] = field(default_factory=dict)
    #: The launch at hand, by instruction, space, verb and size.
    recent: dict[tuple[Instruction, str, str, int], Cost] = field(default_factory=dict)
    #: How often a warp has run each instruction, by its line of PTX.
    issued: Counter[int] = field(default_factory=Counter)

    def issue(self, instructions: Iterable[Instruction], threads: Array) -> None:
        warps = int(np.count_nonzero(threads.reshape(-1, WARP).any(axis=1)))
        for instruction in instructions:
            self.issued[instruction.line] += warps

    def count(
        self, key: tuple[Instruction, str, str, int], threads: Array, addresses: Array
    ) -> None:
        _, space, _, size = key
        if model := {"global": _sectors, "shared": _passes}.get(space):
            self.recent.setdefault(key, Cost()).add(model(threads, addresses, size))

    def total(self, space: str) -> Cost:
        total = Cost()
        for access, cost in self.costs.items():
            if access.space == space:
                total.add(cost)
        return total

    def rows(self) -> Iterator[tuple[str, str, str]]:
        """A title, a figure and a remark for each space, and for its most wasteful accesses."""
        for space, (title, unit) in _WORDS.items():
            if not (total := self.total(space)).taken:
                continue
            remark = f"{total.taken:,} {unit}, of which {total.needed:,} are needed"
            yield space, title(total), remark
            wasteful = [
                (access, cost)
                for access, cost in self.costs.items()
                if access.space == space and cost.taken > cost.needed
            ]
            wasteful.sort(key=lambda item: item[1].needed - item[1].taken)
            for access, cost in wasteful[:_ACCESSES_SHOWN]:
                figure = f"{cost.taken / cost.needed:.2f}x the {unit}"
                yield "", figure, f"{access.size}-byte {access.verb} at {access.span}"


def _conflicts(cost: Cost) -> str:
    return f"{f'{extra:,}' if (extra := cost.taken - cost.needed) else 'no'} bank conflicts"


_WORDS: dict[str, tuple[Callable[[Cost], str], str]] = {
    "global": (lambda cost: f"{100 * cost.needed // cost.taken}% coalesced", "sectors"),
    "shared": (_conflicts, "passes"),
}

current_profile: ContextVar[Profile | None] = ContextVar("profile", default=None)


@contextmanager
def profiling(profile: Profile | None = None) -> Iterator[Profile]:
    """Counts the accesses of all simulated launches in the `with` block."""
    profile = profile or Profile()
    token = current_profile.set(profile)
    try:
        yield profile
    finally:
        current_profile.reset(token)


def _distinct(groups: Array, values: Array) -> tuple[Array, Array]:
    """Drops repeated pairs."""
    order = np.lexsort((values, groups))
    groups, values = groups[order], values[order]
    is_new = np.append(True, (groups[1:] != groups[:-1]) | (values[1:] != values[:-1]))
    return groups[is_new], values[is_new]


def _sectors(threads: Array, addresses: Array, size: int) -> Cost:
    warps, addresses = _distinct(threads // WARP, addresses)
    needed = -(-np.bincount(warps) * size // _SECTOR)
    return Cost(int(needed.sum()), len(_distinct(warps, addresses // _SECTOR)[0]))


def _passes(threads: Array, addresses: Array, size: int) -> Cost:
    # An access of several words fills aligned neighbouring banks, so its first stands for all.
    unit = max(size, _WORD)
    banks = _BANKS * _WORD // unit
    groups, units = _distinct(threads // banks, addresses // unit)
    words = np.bincount(groups * banks + units % banks, minlength=(groups[-1] + 1) * banks)
    deepest = words.reshape(-1, banks).max(axis=1)
    return Cost(int(np.count_nonzero(deepest)), int(deepest.sum()))
