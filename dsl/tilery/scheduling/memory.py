"""The arrays that a schedule makes: scratch, copies of `inout` arrays, and flat views."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce

from tilery.declared.graph import Array, Node
from tilery.scheduling.domain import Domain
from tilery.scheduling.names import Names
from tilery.scheduling.nodes import times
from tilery_compiler.ir.types import DType


class Memory:
    def __init__(self, domain: Domain, names: Names, prefix: str) -> None:
        self._domain, self._names, self._prefix = domain, names, prefix
        self._views: dict[tuple[Array, int], Array] = {}
        #: For a view, its array and the first of the axes that it merges.
        self.bases: dict[Array, tuple[Array, int]] = {}
        #: The scratch arrays that no launch has made yet, and whether each starts as zeros.
        self.unmade: dict[Array, bool] = {}
        #: The copies from which some `inout` arrays are read.
        self.snapshots: dict[Array, Array] = {}
        #: The scratch that holds a value for a later stage. It is not copied to another layout.
        self.kept: set[Array] = set()

    def is_kept(self, array: Array) -> bool:
        return self.base(array) in self.kept

    def scratch(
        self, hint: str, dtype: DType, shape: Iterable[Node], *, is_zeroed: bool = False
    ) -> Array:
        array = Array(self._names.fresh(f"{self._prefix}_{hint}"), dtype, tuple(shape), "local")
        self.unmade[array] = is_zeroed
        return array

    def base(self, array: Array) -> Array:
        return self.bases[array][0] if array in self.bases else array

    def flattened(self, array: Array) -> Array | None:
        """With its last two axes as one, if they lie so."""
        base, first = self.base(array), len(array.shape) - 2
        is_packed = self._domain.facts.is_packed
        if base.role != "local" and not is_packed(base.name, first, base.shape[first + 1]):
            return None
        if (base, first) not in self._views:
            shape = (*base.shape[:first], reduce(times, base.shape[first:]))
            view = self._views[base, first] = Array(base.name, base.dtype, shape, base.role)
            self.bases[view] = base, first
            self._domain.sizes.add(shape[-1])
        return self._views[base, first]

    def strides(self, array: Array) -> list[int]:
        """A guide, as `Facts.stride` is."""
        facts, rank = self._domain.facts, len(array.shape)
        if array.role == "local":
            sizes = [facts.about(size) or 1 for size in array.shape]
            return [math.prod(sizes[axis + 1 :]) for axis in range(rank)]
        axes = [*range(rank - 1), len(self.base(array).shape) - 1][:rank]
        return [facts.stride(array.name, axis) for axis in axes]
