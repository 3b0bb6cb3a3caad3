"""Lowers a kernel once for all values of its block sizes.

The kernel is lowered twice, with two stand-ins for each constant. A number that differs between the
two depends on the constants, and the trace of what the source computed gives its formula. This is
sound while the source only does arithmetic on such numbers and makes tiles of them. If it decides
anything by one, as in `if BLOCK > 64`, that constant is refused and must be lowered value by value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

from tilery.frontend.lowering.state import Computation
from tilery.language.values import is_runtime, leaves, tensor
from tilery.tools.proofs.formulas import Formula, make, multiply
from tilery.tools.proofs.polynomials import are_equal
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation, Value

#: Even, so that halves are whole. No sum or product of some pairs is another.
_STAND_INS = ((18, 44), (22, 28), (26, 52), (34, 20), (38, 68), (46, 76), (58, 92), (62, 116))
#: They take a number as it is, whatever it is.
_UNIFORM = ("arange", "cast", "constexpr", "full", "len", "list", "range", "tuple", "zeros")


@dataclass
class Generic:
    """A function whose sizes and constants stand for formulas."""

    function: Function
    shapes: dict[Value, tuple[Formula, ...]] = field(default_factory=dict)
    #: For each op whose attributes vary: the formula of a constant, or None if there is none.
    varying: dict[Operation, Formula | None] = field(default_factory=dict)

    def shape(self, value: Value) -> tuple[Formula, ...]:
        return self.shapes.get(value, value.shape)


class NotGeneric(Exception):
    def __init__(self, names: frozenset[str] = frozenset()) -> None:
        #: The constants that are to blame, if that is known.
        self.names = names


class _Number(NamedTuple):
    formula: Formula
    names: frozenset[str] = frozenset()


def lower_generically(
    lower: Callable[[Mapping[str, int], list[Computation]], Function],
    constants: Mapping[str, Formula],
) -> Generic:
    """`lower` takes values for the `constants`, and a trace to add to. Raises `NotGeneric`."""
    if len(constants) > len(_STAND_INS):
        raise NotGeneric
    pairs = dict(zip(constants, _STAND_INS, strict=False))
    traces: tuple[list[Computation], ...] = [], []
    try:
        one, other = (lower({n: pair[i] for n, pair in pairs.items()}, traces[i]) for i in (0, 1))
    except CompileError:
        raise NotGeneric from None
    numbers = _Numbers({pairs[n]: _Number(x, frozenset([n])) for n, x in constants.items()})
    for first, second in _zipped(*traces):
        numbers.follow(first, second)

    generic, twins = Generic(one), dict(_zipped(one.params, other.params))
    for op, twin in _zipped(list(one.body.walk()), list(other.body.walk())):
        if op.kind is not twin.kind or [twins.get(arg) for arg in op.args] != twin.args:
            raise NotGeneric
        for value, same in _zipped(_defined(op), _defined(twin)):
            sizes = [numbers.find(*pair) for pair in _zipped(value.shape, same.shape)]
            if None in sizes or value.element != same.element:
                raise NotGeneric
            twins[value], generic.shapes[value] = same, tuple(x.formula for x in sizes if x)
        if repr(op.attrs) != repr(twin.attrs):
            found = op.kind is ops.CONST and numbers.find(op.attrs["value"], twin.attrs["value"])
            generic.varying[op] = found.formula if found else None
    return generic


def _defined(op: Operation) -> list[Value]:
    return [*op.results, *(param for region in op.regions for param in region.params)]


def _zipped(one: Any, other: Any) -> Iterator[tuple[Any, Any]]:
    yield from zip(one, other, strict=False)
    if len(one) != len(other):
        raise NotGeneric


def _constants_in(operands: object) -> list[object]:
    found: list[object] = []
    for leaf in leaves(operands):
        if isinstance(leaf, slice):
            found += leaf.start, leaf.stop, leaf.step
        elif isinstance(leaf, int | float | str | frozenset):
            found.append(leaf)
    return [each for each in found if each is not None and each == each]


class _Numbers:
    """By their values in the two lowerings."""

    def __init__(self, known: dict[tuple[int, int], _Number]) -> None:
        self._known = known

    def find(self, x: Any, y: Any) -> _Number | None:
        if type(x) is not int or type(y) is not int:
            return None
        if x == y:
            return _Number(x)
        if (x, y) in self._known:
            return self._known[x, y]
        # Built-ins compute these: `cdiv` one less than its divisor, and `ravel` a product.
        if found := self._known.get((x + 1, y + 1)):
            return _Number(make("-", found.formula, 1), found.names)
        for (p, one), (q, other) in combinations_with_replacement(self._known.items(), 2):
            if (p[0] * q[0], p[1] * q[1]) == (x, y):
                return _Number(multiply(one.formula, other.formula), one.names | other.names)
        return None

    def follow(self, first: Computation, second: Computation) -> None:
        name, results = first.name, (first.result, second.result)
        if name != second.name:
            raise NotGeneric
        if is_runtime(tuple(first.operands)):
            return
        pairs = list(_zipped(*(_constants_in(tuple(x.operands)) for x in (first, second))))
        if name == "[]" and pairs and all(isinstance(each, tensor) for each in results):
            # A slice of a tile stops at its end.
            pairs += _zipped(*(each.shape for each in results if isinstance(each, tensor)))
        if all(x == y for x, y in pairs):
            return
        operands = [self.find(*pair) for pair in pairs]
        names = frozenset(name for each in operands if each for name in each.names)
        formulas = [each.formula for each in operands if each]
        x, y = results
        if len(formulas) == len(pairs) <= 2 and type(x) is type(y) is int:
            if (formula := _arithmetic(name, formulas)) is None or x == y:
                raise NotGeneric(names)
            self._add((x, y), _Number(formula, names))
        elif name == "arange" and len(formulas) == 2:
            (a, b), (c, d) = pairs
            if c - a != d - b:
                self._add((c - a, d - b), _Number(make("-", *formulas[::-1]), names))
            elif not are_equal(make("-", *formulas[::-1]), c - a):
                raise NotGeneric(names)
        elif not _is_uniform(name, x, y):
            raise NotGeneric(names)

    def _add(self, pair: tuple[int, int], number: _Number) -> None:
        if not are_equal(self._known.setdefault(pair, number).formula, number.formula):
            raise NotGeneric(number.names)


def _arithmetic(name: str, operands: list[Formula]) -> Formula | None:
    if len(operands) == 1:
        (x,) = operands
        return make("-", 0, x) if name == "-" else x if name in ("constexpr", "int") else None
    x, y = operands
    if name == "cdiv":
        return make("//", make("+", x, make("-", y, 1)), y)
    return make(name, x, y) if name in ("+", "-", "*", "//") else None


def _is_uniform(name: str, x: object, y: object) -> bool:
    """Floats are not modelled, so they need only stay different, in case they decide something."""
    kind = x.handle.element.kind if isinstance(x, tensor) else None
    is_real = kind == "float" or (isinstance(x, float) and x != y)
    is_joined = name == "+" and isinstance(x, tuple)
    return is_real or is_joined or (name in _UNIFORM and (name, kind) != ("cast", "bool"))
