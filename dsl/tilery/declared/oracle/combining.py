"""How each kind of reduction combines its terms, along the first dimension of a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TypeAlias

import numpy as np

from tilery.declared import graph as g
from tilery.declared.oracle.scopes import NodeScope, in_front
from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import F64, Array

#: What some terms have come to.
State: TypeAlias = list[Array]

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum,
    "any": np.logical_or, "all": np.logical_and,
}  # fmt: skip


class Combining(ABC):
    #: Of no terms.
    empty: State

    @abstractmethod
    def term(self, scope: NodeScope) -> State:
        """Of one term, or of none where the guard fails."""

    @abstractmethod
    def combined(self, earlier: State, later: State) -> State: ...

    @abstractmethod
    def result(self, state: State) -> Array: ...

    def prefixes(self, state: State, parents: Array) -> State:
        """Each row combined with all earlier rows of its parent, by doubling."""
        reach = 1
        while (is_joined := parents[reach:] == parents[:-reach]).any():
            longer = self.combined([x[:-reach] for x in state], [x[reach:] for x in state])
            joins = in_front(is_joined, state[0].ndim)
            state = [
                np.concatenate([x[:reach], np.where(joins, new, x[reach:])])
                for x, new in zip(state, longer, strict=True)
            ]
            reach *= 2
        return state

    def totals(self, state: State, parents: Array, firsts: Array) -> State:
        """One row for each parent. `firsts` has the first row of each."""
        lasts = np.append(firsts[1:], len(parents)) - 1
        return [x[lasts] for x in self.prefixes(state, parents)]


class _BuiltIn(Combining):
    """Floats are combined in f64."""

    def __init__(self, kind: g.Kind, operand: g.Node, guard: g.Node) -> None:
        if kind in ("max", "min"):
            guard = g.all_of([guard, g.apply("==", operand, operand)])
        self._ufunc, self._dtype = _UFUNCS[kind], operand.dtype
        self._wide = F64 if operand.dtype.is_float else operand.dtype
        identity, self._term = g.identity(kind, self._wide), g.cast(operand, self._wide)
        if guard is not g.TRUE:
            self._term = g.apply("where", guard, self._term, identity)
        self.empty = [np.array(identity.value, self._wide.numpy)]

    def term(self, scope: NodeScope) -> State:
        return [scope.value(self._term)]

    def combined(self, earlier: State, later: State) -> State:
        return [self._ufunc(*earlier, *later)]

    def totals(self, state: State, parents: Array, firsts: Array) -> State:
        (x,) = state
        if len(firsts) == len(x):
            return state
        if len(firsts) == 1:
            return [self._ufunc.reduce(x, dtype=x.dtype, keepdims=True)]
        return [self._ufunc.reduceat(x, firsts, dtype=x.dtype)]

    def result(self, state: State) -> Array:
        return numerics.cast(state[0], self._wide, self._dtype)


class _Custom(Combining):
    """A helper has no identity, so a state starts with whether it has any term."""

    def __init__(self, scope: NodeScope, node: g.Reduce | g.Scan, helper: g.Combiner) -> None:
        self._compute, self._node, self._helper = scope.compute, node, helper
        self.empty = [np.array(False), *(np.zeros((), x.dtype.numpy) for x in node.operands)]

    def term(self, scope: NodeScope) -> State:
        return [scope.value(x) for x in (self._node.guard, *self._node.operands)]

    def combined(self, earlier: State, later: State) -> State:
        given = dict[g.Node, Array](
            zip(self._helper.parameters, earlier[1:] + later[1:], strict=True)
        )
        scope = NodeScope(self._compute, np.broadcast(*given.values()).shape, given)
        both = [scope.value(result) for result in self._helper.results]
        values = (
            np.where(later[0], np.where(earlier[0], joint, y), x)
            for x, y, joint in zip(earlier[1:], later[1:], both, strict=True)
        )
        return [earlier[0] | later[0], *values]

    def result(self, state: State) -> Array:
        item = 1 + self._node.item
        return np.where(state[0], state[item], self.empty[item])


def combining_of(scope: NodeScope, node: g.Reduce | g.Scan) -> Combining:
    if isinstance(node.kind, g.Combiner):
        return _Custom(scope, node, node.kind)
    return _BuiltIn(node.kind, node.operands[0], node.guard)
