"""Formulas as SMT-LIB text. What has no meaning there is left free, which is sound for proofs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

from tilery.tools.proofs.formulas import Formula, is_bool, is_chosen, make, some
from tilery.tools.proofs.intervals import Interval, Intervals
from tilery_compiler.terms import COMPARISONS, Term, is_float

#: The function that multiplies two unknowns, which the text leaves to its reader to declare.
PRODUCT = "times"
#: Of the products with one factor that are compared in lemmas.
_MOST_PRODUCTS = 10
_EXACT = frozenset(("+", "-", "*", "//", "%", "min", "max", "abs", "where", *COMPARISONS))
_SPELLINGS = {"==": "=", "!=": "distinct"}


def _number(number: int) -> str:
    return str(int(number)) if number >= 0 else f"(- {-number})"


class Script:
    """Names go by the order of appearance, so that queries that are alike have one text."""

    def __init__(self, bounds: Mapping[Term, Interval], is_coarse: bool) -> None:
        self._intervals, self._is_coarse = Intervals(bounds), is_coarse
        self._lines: list[str] = []
        self.variables: dict[Term, str] = {}
        self._names: dict[Term, str] = {}
        #: The text of each product of two unknowns, by either factor and then the other.
        self._products = defaultdict[str, dict[str, str]](dict)
        #: The names that stand for a number times another name.
        self._multiples: dict[str, tuple[str, str]] = {}
        self._divisions: dict[tuple[str, str], tuple[str, str]] = {}
        self._functions: dict[tuple[str, int], str] = {}

    @property
    def has_products(self) -> bool:
        return bool(self._products)

    def text(self, formulas: Iterable[Formula]) -> str:
        assertions = [*map(self._bool, formulas), *self._lemmas()]
        return "\n".join([*self._lines, *(f"(assert {x})" for x in assertions if x != "true")])

    def _lemmas(self) -> Iterator[str]:
        """That products with a common factor are ordered as the others are, and that far apart.

        With these, the digits of a number in mixed radix follow by linear reasoning.
        """
        for factor, others in self._products.items():
            products = [("0", "0"), ("1", factor), *list(others.items())[:_MOST_PRODUCTS]]
            for pair in list(combinations(products, 2))[1:]:
                for (x, low), (y, high) in (pair, pair[::-1]):
                    yield f"(=> (and (<= 0 {factor}) (< {x} {y})) (<= (+ {low} {factor}) {high}))"
                yield f"(=> (= {x} {y}) (= {low} {high}))"

    def _bool(self, formula: Formula) -> str:
        if (truth := self._intervals.truth(formula)) is not None:
            return str(truth).lower()
        return self._name(formula) if is_bool(formula) else f"(distinct {self._int(formula)} 0)"

    def _int(self, formula: Formula) -> str:
        low, high = self._intervals(formula)
        if low == high:
            return _number(low)
        if isinstance(formula, float):  # Only as the argument of an uninterpreted function.
            return self._application(repr(formula), ())
        return f"(ite {self._name(formula)} 1 0)" if is_bool(formula) else self._name(formula)

    def _name(self, term: Term) -> str:
        if term in self._names:
            return self._names[term]
        sort, body = "Bool" if is_bool(term) else "Int", self._body(term)
        self._names[term] = name = f"t{len(self._names)}"
        self._lines.append(
            f"(define-fun {name} () {sort} {body})" if body else f"(declare-const {name} {sort})"
        )
        if sort == "Int" and not term.is_float and (not body or term.operator == "data"):
            low, high = map(_number, self._intervals(term))
            self._lines.append(f"(assert (<= {low} {name} {high}))")
            if term.operator == "input":
                self.variables[term] = name
            elif term.operator == "next_power_of_2":
                self._lines.append(f"(assert (<= {self._int(term.operands[0])} {name}))")
        if term.operator == "*" and body:
            number, other = sorted(map(self._int, term.operands), key=str.isidentifier)
            if other.isidentifier() and not number.isidentifier():
                self._multiples[name] = number, other
        return name

    def _body(self, term: Term) -> str | None:
        """None if it is left free."""
        symbol, operands = term.operator, term.operands
        if symbol == "data":
            return self._application(operands[0], operands[3:])
        if any(map(is_float, (term, *operands))) or (self._is_coarse and is_chosen(term)):
            return None
        if symbol == "next_power_of_2":
            return self._rounding(term)
        if symbol not in _EXACT:
            return None
        if symbol == "where":
            side, test = self._bool if is_bool(term) else self._int, self._bool(operands[0])
            if test in ("true", "false"):
                return side(operands[1 if test == "true" else 2])
            return f"(ite {test} {side(operands[1])} {side(operands[2])})"
        if symbol == "==" and operands[1] == 0 and getattr(operands[0], "operator", "") == "*":
            return self._bool(some(make("==", factor, 0) for factor in operands[0].operands))
        x, y = self._int(operands[0]), self._int(operands[-1])
        if symbol in ("//", "%"):
            return self._division(symbol, x, operands[1])
        if symbol == "*":
            return self._product(x, y)
        if symbol in ("min", "max"):
            return f"(ite ({'<' if symbol == 'min' else '>'} {x} {y}) {x} {y})"
        return f"(abs {x})" if symbol == "abs" else f"({_SPELLINGS.get(symbol, symbol)} {x} {y})"

    def _product(self, x: str, y: str) -> str:
        if not (x.isidentifier() and y.isidentifier()):
            return f"(* {x} {y})"
        if y not in self._products[x]:
            text = self._products[x][y] = self._products[y][x] = f"({PRODUCT} {x} {y})"
            self._lines.append(f"(assert (= {text} ({PRODUCT} {y} {x})))")
            for one, other in ((x, y), (y, x)):
                if one in self._multiples:
                    number, rest = self._multiples[one]
                    scaled = f"(* {number} {self._product(rest, other)})"
                    self._lines.append(f"(assert (= {text} {scaled}))")
        return self._products[x][y]

    def _division(self, symbol: str, x: str, divisor: Formula) -> str:
        """SMT-LIB's is Python's only for a positive divisor."""
        y, (least, _) = self._int(divisor), self._intervals(divisor)
        body = self._divided(x, y)[symbol == "%"]
        if least < 0:
            q, r = self._divided(f"(- {x})", self._int(make("-", 0, divisor)))
            body = f"(ite (< {y} 0) {q if symbol == '//' else f'(- {r})'} {body})"
        return body if least > 0 else f"(ite (= {y} 0) {0 if symbol == '//' else x} {body})"

    def _divided(self, x: str, y: str) -> tuple[str, str]:
        """The quotient and the remainder by a positive `y`, so that the lemmas see the product."""
        if not y.isidentifier():
            return f"(div {x} {y})", f"(mod {x} {y})"
        if (x, y) not in self._divisions:
            q, r = self._divisions[x, y] = f"q{len(self._divisions)}", f"r{len(self._divisions)}"
            self._lines += (f"(declare-const {name} Int)" for name in (q, r))
            meaning = f"(and (= {x} (+ {self._product(q, y)} {r})) (<= 0 {r}) (< {r} {y}))"
            self._lines.append(f"(assert (=> (< 0 {y}) {meaning}))")
        return self._divisions[x, y]

    def _rounding(self, term: Term) -> str:
        (low, power), x = self._intervals(term), self._int(term.operands[0])
        body = str(power)
        while (power := power // 2) >= low:
            body = f"(ite (<= {x} {power}) {power} {body})"
        return body

    def _application(self, function: str, arguments: tuple[Formula, ...]) -> str:
        if (key := (function, len(arguments))) not in self._functions:
            self._functions[key] = name = f"f{len(self._functions)}"
            self._lines.append(f"(declare-fun {name} ({'Int ' * len(arguments)}) Int)")
        name = self._functions[key]
        return f"({name} {' '.join(map(self._int, arguments))})" if arguments else name
