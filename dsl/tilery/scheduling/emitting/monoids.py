"""How each kind of reduction or scan combines values: two of them, or the lanes of a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilery.declared.graph import (
    FALSE,
    TRUE,
    Axis,
    Combiner,
    Node,
    Reduce,
    Scalar,
    Scan,
    all_of,
    apply,
    cast,
    const,
    identity,
    rewritten,
    walk,
)
from tilery.scheduling.emitting.values import Carried, Dims, Values
from tilery.scheduling.nodes import COMBINING, extreme_so_far, masked
from tilery_compiler.ir.types import I32, I64

State = list[Node]
_FOLDS = {"sum": "sum", "max": "max", "min": "min", "any": "reduce_or"}
_SCANS = {"sum": "cumsum", "prod": "cumprod"}


class Monoid:
    """Its state is a few values. `nothing` is that of no index, and `lift` gives that of one."""

    def __init__(self, code: Values, node: Reduce | Scan) -> None:
        self.code, self.node, self.kind = code, node, node.kind

    def nothing(self) -> State:
        assert isinstance(self.kind, str)
        return [identity(self.kind, self.node.dtype)]

    def lift(self, operands: Sequence[Node], mask: Node) -> State:
        return [masked(x, mask, other) for x, other in zip(operands, self.nothing(), strict=True)]

    def combine(self, earlier: State, later: State) -> State:
        return [apply(COMBINING[str(self.kind)], *earlier, *later)]

    def advance(self, so_far: State, terms: State) -> State:
        """As `combine`, in a loop that starts from `nothing` and counts up."""
        is_extreme = self.kind in ("max", "min") and self.node.dtype.is_float
        if not is_extreme or self.code.domain.facts.is_gpu:
            return self.combine(so_far, terms)
        return [extreme_so_far(str(self.kind), so_far[0], self._named(terms[0]))]

    def _named(self, value: Node) -> Node:
        return self.code.computed(value, self.code.dims(value))

    def result(self, state: State, item: int) -> Node:
        return state[item]

    def fold(self, state: State, dims: Dims, axes: Sequence[Axis]) -> State:
        """Along those of the axes that have tiles."""
        if not (places := [place for place, axis in enumerate(dims) if axis in axes]):
            return state
        along = places[0] if len(places) == 1 else places
        if self.kind in _FOLDS:
            text = f"{_FOLDS[str(self.kind)]}({self.code.filled(state[0], dims)}, axis={along})"
        else:
            text = f"reduce({self._tiles(state, dims)}, {along}, {self._helper(state)})"
        return self._unpacked(text, state, [axis for axis in dims if axis not in axes])

    def scan(self, state: State, dims: Dims, axis: Axis, is_reversed: bool) -> State:
        along, way = dims.index(axis), ", reverse=true" * is_reversed
        if self.kind in _SCANS:
            tile = self.code.filled(state[0], dims)
            text = f"{_SCANS[str(self.kind)]}({tile}, axis={along}{way})"
        else:
            tiles = self._tiles(state, dims)
            text = f"associative_scan({tiles}, {along}, {self._helper(state)}{way})"
        return self._unpacked(text, state, dims)

    def _tiles(self, state: State, dims: Dims) -> str:
        return f"({', '.join(self.code.filled(x, dims) for x in state)}{',' * (len(state) == 1)})"

    def _unpacked(self, text: str, state: State, dims: Dims) -> State:
        code, hint = self.code, self.kind if isinstance(self.kind, str) else "combined"
        names = [code.names.fresh(f"{hint}_part") for _ in state]
        is_tuple = text.startswith(("reduce(", "associative_scan("))
        code.line(f"{', '.join(names)}{',' * (is_tuple and len(names) == 1)} = {text}")
        return [code.now(Carried(n, x.dtype, dims)) for n, x in zip(names, state, strict=True)]

    def _helper(self, state: State) -> str:
        code, types = self.code, [x.dtype for x in state]
        name = code.names.fresh(f"{code.names.helper_prefix}_combine")
        sides = [
            [Carried(code.names.fresh(side), t, ()) for t in types] for side in ("one", "other")
        ]
        with code.within(block := code.new_block(None)):
            results = self.combine(*([code.now(each) for each in side] for side in sides))
            code.line(f"return {', '.join(map(code.text, results))}")
        parameters = ", ".join(each.name for side in sides for each in side)
        code.helpers += [f"fn {name}({parameters}) {{", *(f"    {x}" for x, _ in block.lines), "}"]
        return name


class _Extreme(Monoid):
    """`argmax` and `argmin`: the best value, which is NaN until a number comes, and its index."""

    def __init__(self, code: Values, node: Reduce | Scan) -> None:
        super().__init__(code, node)
        index = I32 if code.domain.is_within(node.binds[0], I32.limits[1] - 1) else I64
        self._none = const(index.limits[1], index)

    def nothing(self) -> State:
        dtype = self.node.operands[0].dtype
        worst = identity("max" if self.kind == "argmax" else "min", dtype)
        return [const(math.nan, dtype) if dtype.is_float else worst, self._none]

    def lift(self, operands: Sequence[Node], mask: Node) -> State:
        return super().lift([*operands, cast(self.node.binds[0], self._none.dtype)], mask)

    def _ties(self, x: Node, y: Node) -> Node:
        if not x.dtype.is_float:
            return apply("==", x, y)
        return apply("|", apply("==", x, y), apply("!=", y, y))

    def combine(self, earlier: State, later: State) -> State:
        best = apply("maximum" if self.kind == "argmax" else "minimum", earlier[0], later[0])
        indices = (masked(i, self._ties(x, best), self._none) for x, i in (earlier, later))
        return [best, apply("minimum", *indices)]

    def advance(self, so_far: State, terms: State) -> State:
        """Only a better value takes over, or else the first."""
        (best, at), value = so_far, self._named(terms[0])
        is_worse = apply("<=", *(value, best)[:: 1 if self.kind == "argmax" else -1])
        is_number = apply("==", value, value) if value.dtype.is_float else TRUE
        is_better = all_of([apply("~", is_worse), is_number])
        takes = self._named(apply("|", is_better, apply("==", at, self._none)))
        return [apply("where", takes, value, best), apply("where", takes, terms[1], at)]

    def fold(self, state: State, dims: Dims, axes: Sequence[Axis]) -> State:
        """Two plain reductions, which vectorise better than one over pairs."""
        (axis,), code = axes, self.code
        if axis not in dims:
            return state
        along, rest = dims.index(axis), [each for each in dims if each is not axis]
        values = code.opaque("v", code.filled(state[0], dims), state[0].dtype, dims)
        text = f"{str(self.kind)[3:]}({code.text(values)}, axis={along})"
        best = code.opaque("best", text, values.dtype, rest)
        indices = code.filled(masked(state[1], self._ties(values, best), self._none), dims)
        return [best, code.opaque("first", f"min({indices}, axis={along})", self._none.dtype, rest)]

    def result(self, state: State, item: int) -> Node:
        return apply("where", apply("==", state[1], self._none), const(-1), cast(state[1], I64))


class _Users(Monoid):
    """A helper has no identity, so a flag tells whether the state holds anything.

    The scalars that it uses travel in the state too, since a helper sees only its parameters.
    """

    def __init__(self, code: Values, node: Reduce | Scan, combiner: Combiner) -> None:
        super().__init__(code, node)
        self._combiner = combiner
        self._scalars: State = [x for x in walk(combiner.results) if isinstance(x, Scalar)]

    def nothing(self) -> State:
        return [*(const(0, x.dtype) for x in self.node.operands), *self._scalars, FALSE]

    def lift(self, operands: Sequence[Node], mask: Node) -> State:
        return [*(masked(x, mask, const(0, x.dtype)) for x in operands), *self._scalars, mask]

    def scan(self, state: State, dims: Dims, axis: Axis, is_reversed: bool) -> State:
        """Where every lane holds something, the flag stays out of the helper."""
        if state[-1] is TRUE:
            return [*super().scan(state[:-1], dims, axis, is_reversed), TRUE]
        return super().scan(state, dims, axis, is_reversed)

    def combine(self, earlier: State, later: State) -> State:
        if len(earlier) < len(self.nothing()):
            return self.combine([*earlier, TRUE], [*later, TRUE])[:-1]
        count, (*_, has_earlier), (*_, has_later) = len(self.node.operands), earlier, later
        given: dict[Node, Node] = dict(zip(self._scalars, earlier[count:], strict=False))
        given |= zip(self._combiner.parameters, [*earlier[:count], *later[:count]], strict=True)
        results = rewritten(self._combiner.results, lambda node: given.get(node, node))
        chosen = (
            apply("where", has_earlier, apply("where", has_later, both, x), y)
            for both, x, y in zip(results, earlier, later, strict=False)
        )
        return [*chosen, *earlier[count:-1], apply("|", has_earlier, has_later)]


def monoid_of(code: Values, node: Reduce | Scan) -> Monoid:
    if isinstance(node.kind, Combiner):
        return _Users(code, node, node.kind)
    return (_Extreme if node.kind in ("argmax", "argmin") else Monoid)(code, node)
