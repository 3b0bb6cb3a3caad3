"""Numbers that are not known yet, and arithmetic that takes them together with those that are.

A spec's expression is a term over names. What an exported function computes is a term over its
inputs. Code that is written with the functions here gives a number if all that it reads is known,
and otherwise a term:

>>> least(Term.named("N") * 2, 4 * 256), least(3, 4)
(min(N * 2, 1024), 3)
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from keyword import iskeyword
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

COMPARISONS = frozenset(("<", "<=", ">", ">=", "==", "!="))
_WHOLE = COMPARISONS | {"ceil", "floor", "next_power_of_2"}
_REAL = frozenset(("/", "log2", "sqrt"))


class Term:
    """An operator, spelt as in a spec, and its operands. Terms that are made alike are one object.

    So `==` tells whether two terms are the same, and `equal` whether their values will be.
    """

    __slots__ = ("__weakref__", "is_float", "operands", "operator")

    def __init__(self, operator: str, operands: tuple[Any, ...]) -> None:
        self.operator, self.operands = operator, operands
        values = operands[1:] if operator == "where" else operands
        is_reciprocal = operator == "**" and isinstance(operands[1], int) and operands[1] < 0
        is_real = operator in _REAL or is_reciprocal or any(map(is_float, values))
        self.is_float: bool = is_real and operator not in _WHOLE

    @staticmethod
    def of(operator: str, *operands: Any) -> Term:
        key = operator, *map(_identity, operands)
        if (term := _TERMS.get(key)) is None:
            term = _TERMS[key] = Term(operator, operands)
        return term

    @staticmethod
    def named(name: str) -> Term:
        """What an expression looks up in a scope."""
        return Term.of("name", name)

    @staticmethod
    def input(name: str, kind: type[int | float] = int) -> Term:
        """What an exported function is given at each call."""
        return Term.of("input", name, kind())

    def __repr__(self) -> str:
        operator, operands = self.operator.removeprefix("unary "), self.operands
        if operator in ("name", "input"):
            return str(operands[0])
        if not self._is_infix:
            return f"{operator}({', '.join(map(repr, operands))})"
        parts = [f"({x!r})" if isinstance(x, Term) and x._is_infix else repr(x) for x in operands]
        return f" {operator} ".join(parts) if parts[1:] else f"{operator} {parts[0]}"

    @property
    def _is_infix(self) -> bool:
        return iskeyword(self.operator) or not self.operator.isidentifier()

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value: use `where`")

    def __add__(self, other: Symbolic) -> Term:
        return self if other == 0 else Term.of("+", self, other)

    def __sub__(self, other: Symbolic) -> Term:
        return Term.of("-", self, other)

    def __mul__(self, other: Symbolic) -> Term:
        return self if other == 1 else Term.of("*", self, other)

    def __floordiv__(self, other: Symbolic) -> Term:
        return self if other == 1 else Term.of("//", self, other)

    def __rfloordiv__(self, other: Symbolic) -> Term:
        return Term.of("//", other, self)

    def __mod__(self, other: Symbolic) -> Term:
        return Term.of("%", self, other)

    def __abs__(self) -> Term:
        return Term.of("abs", self)

    def __lt__(self, other: Symbolic) -> Term:
        return Term.of("<", self, other)

    def __le__(self, other: Symbolic) -> Term:
        return Term.of("<=", self, other)

    def __gt__(self, other: Symbolic) -> Term:
        return Term.of(">", self, other)

    def __ge__(self, other: Symbolic) -> Term:
        return Term.of(">=", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Symbolic: TypeAlias = Term | int | float
_TERMS: WeakValueDictionary[Hashable, Term] = WeakValueDictionary()


def _identity(operand: object) -> Hashable:
    """Tells 1 from 1.0 and True."""
    return operand if isinstance(operand, Term) else repr(operand)


def is_number(value: object) -> bool:
    return isinstance(value, Term | int | float)


def is_float(value: object) -> bool:
    return value.is_float if isinstance(value, Term) else isinstance(value, float)


def is_known_true(condition: object) -> bool:
    return not isinstance(condition, Term) and bool(condition)


def where(condition: Any, yes: Any, no: Any) -> Any:
    if not isinstance(condition, Term):
        return yes if condition else no
    return yes if _identity(yes) == _identity(no) else Term.of("where", condition, yes, no)


def equal(x: Any, y: Any) -> Any:
    if x is not y and (isinstance(x, Term) or isinstance(y, Term)):
        return is_number(x) and is_number(y) and Term.of("==", x, y)
    return x is y or x == y


def negated(condition: Any) -> Any:
    return where(condition, False, True)


def all_of(conditions: Iterable[Any]) -> Any:
    result = True
    for condition in conditions:
        result = where(result, condition, False)
    return result


def any_of(conditions: Iterable[Any]) -> Any:
    result = False
    for condition in conditions:
        result = where(result, True, condition)
    return result


def least(*values: Any) -> Any:
    return Term.of("min", *values) if Term in map(type, values) else min(values)


def most(*values: Any) -> Any:
    return Term.of("max", *values) if Term in map(type, values) else max(values)


def parts_of(values: Iterable[Any], leaves: Collection[Term] = frozenset()) -> Iterator[Term]:
    """The terms in `values`, from left to right and each once, without the insides of `leaves`."""
    seen, pending = set[Term](), list(values)[::-1]
    while pending:
        if isinstance(term := pending.pop(), Term) and term not in seen:
            seen.add(term)
            yield term
            if term not in leaves:
                pending += reversed(term.operands)
