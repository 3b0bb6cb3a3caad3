"""The parts of a softmax that shares its peak's loop, with fewer instructions for a GPU."""

from __future__ import annotations

import math

from tilery.declared.graph import Apply, Const, Node, Reduce, apply, const, replaced, walk
from tilery.declared.softmax import shift_of
from tilery.scheduling.emitting.values import Carried, Values
from tilery.scheduling.patterns import is_power_of
from tilery_compiler.ir.types import F32

#: Within this factor of 1, it makes no difference to a softmax where its scores are scaled.
_LARGEST_SCALE = 2.0**20
_LOWEST = const(-(2 - 2.0**-23) * 2.0**127, F32)
#: Tensor cores give so many threads so many neighbouring columns each, again and again.
_ROW_THREADS, _NEIGHBOURS = 4, 2


class Peak:
    """Where scores are a product times a constant, a GPU applies that with the factor of `exp`.

    Their maximum then starts from the lowest float, which is safe to subtract. A sum that comes to
    just that counts as one that has overflowed.
    """

    def __init__(self, code: Values, node: Reduce) -> None:
        self._code, self._node, self._scaled = code, node, None
        #: What the loop takes the maximum of.
        (self.scores,) = node.operands
        match self.scores:
            case Apply(dtype, "*" | "/", (unscaled, Const(_, factor))) if dtype is F32:
                is_product = code.domain.facts.is_gpu and unscaled in code.tiling.products
                if is_product and 1 / _LARGEST_SCALE < factor < _LARGEST_SCALE:
                    self._scaled, self.scores = self.scores, unscaled
        self.first: Node = _LOWEST if self._scaled else const(-math.inf, node.dtype)

    def power(self, score: Node, risen: Node) -> Node:
        """Of one of `scores`, relative to their maximum so far."""
        if not self._scaled:
            return apply("exp", apply("-", score, shift_of(risen)))
        factor = self._scaled.arguments[1].value ** (1 if self._scaled.function == "*" else -1)
        below = apply("-", score, risen)
        return apply("exp2", apply("*", below, const(factor * math.log2(math.e), F32)))

    def terms(self, operand: Node, risen: Node) -> Node:
        """A sum's, relative to the maximum so far."""
        if not self._scaled:
            return replaced(operand, {self._node: risen})
        power = self._code.computed(self.power(self.scores, risen), self._code.dims(self.scores))
        return replaced(operand, {x: power for x in walk([operand]) if is_power_of(x, self._node)})

    def result(self, highest: Node) -> Node:
        if not (scaled := self._scaled):
            return highest
        found = apply(scaled.function, highest, scaled.arguments[1])
        return apply("where", apply("==", highest, _LOWEST), const(-math.inf, F32), found)


class ThreadSums:
    """Sums along the rows of a product. Each thread keeps its own part until the loop has ended."""

    def __init__(self, code: Values, node: Reduce) -> None:
        self._code, self._node, self._rows = code, node, code.shape(dims := code.dims(node))
        zeros = f"zeros({[*self._rows, _ROW_THREADS]}, {node.dtype})"
        #: It has a further axis, for the threads.
        self.carried = Carried(code.define("sums_so_far", zeros), node.dtype, dims)

    @staticmethod
    def suit(code: Values, node: Reduce) -> bool:
        if not code.domain.facts.is_gpu or node in code.tiling.products:
            return False
        rows, dims = code.dims(node), code.dims(node, node.binds)
        products = (x for x in walk([node]) if x in code.tiling.products)
        has_tensor_cores = any(x.dtype.is_narrow_float for x in walk(products))
        if not (rows and dims[:-1] == rows and has_tensor_cores):
            return False
        return code.tiling.sizes[dims[-1]] % (_ROW_THREADS * _NEIGHBOURS) == 0

    def step(self, so_far: Node, decay: Node, terms: Node) -> Node:
        code, rank, dims = self._code, len(self._rows), self.carried.dims
        *_, last = whole = code.dims(self._node, self._node.binds)
        repeats = code.tiling.sizes[last] // (_ROW_THREADS * _NEIGHBOURS)
        shape = [*self._rows, repeats, _ROW_THREADS, _NEIGHBOURS]
        parts = f"sum(reshape({code.filled(terms, whole)}, {shape}), axis={[rank, rank + 2]})"
        factor = f"{code.text(code.computed(decay, dims))}[{':, ' * rank}None]"
        return code.opaque("v", f"{code.text(so_far)} * {factor} + {parts}", so_far.dtype, dims)

    def result(self) -> Node:
        name, dtype, dims = self.carried.name, self.carried.dtype, self.carried.dims
        return self._code.opaque("sum", f"sum({name}, axis={len(dims)})", dtype, dims)
