"""The expressions of specs and signatures, computed at each call with Python's arithmetic.

grid = parse_expression("cdiv(N, BLOCK)", span)
grid.evaluate({"N": 1000, "BLOCK": 64})

A name's value may be a term, as when exporting. The result is then what is left to compute.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, reduce
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from tilery.frontend import habits
from tilery.frontend.nodes import span_of, text_at
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language.constant_arithmetic import OPERATORS, cdiv, next_power_of_2, tuple_of
from tilery_compiler.diagnostics import (
    CallError,
    CompileError,
    Span,
    SpecError,
    TileryError,
    did_you_mean,
)
from tilery_compiler.terms import Term, any_of, equal, is_float, is_number, negated, parts_of, where

#: Each function, and how many arguments it takes; None is two or more.
FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    "abs": (abs, 1),
    "cdiv": (cdiv, 2),
    "ceil": (math.ceil, 1),
    "floor": (math.floor, 1),
    "log2": (math.log2, 1),
    "max": (max, None),
    "min": (min, None),
    "next_power_of_2": (next_power_of_2, 1),
    "sqrt": (math.sqrt, 1),
}
FUNCTION_NAMES = (*FUNCTIONS, "where")
FIX_HINT = "fix what it depends on, as in `N=1024` on the command line"

#: The operator of the term for each of Python's.
_OPERATORS = {
    kind: f"unary {text}" if issubclass(kind, ast.unaryop) else text
    for kind, (text, _) in OPERATORS.items()
}
_MEANINGS: dict[str, Callable[..., Any]] = {
    **{_OPERATORS[kind]: meaning for kind, (_, meaning) in OPERATORS.items()},
    **{name: meaning for name, (meaning, _) in FUNCTIONS.items()},
}
_INTEGERS_ONLY = frozenset(("&", "|", "^", "<<", ">>", "unary ~", "next_power_of_2"))


class Expression:
    """A term or a plain value, with its place in a file. A type's name stands for its `DType`."""

    def __init__(
        self, term: Any, span: Span, text: str | None = None, places: Mapping[Term, Span] = {}
    ) -> None:
        """`places` has the first use of each name and call, where that is known."""
        self.term, self.span, self._text, self._places = term, span, text, places

    @classmethod
    def of_node(cls, node: ast.expr, text: str | None = None) -> Expression:
        places: dict[Term, Span] = {}
        return cls(_term_of(node, places), span_of(node), text or _text_of(node), places)

    @cached_property
    def text(self) -> str:
        return " ".join((self._text or repr(self.term)).split())

    def __repr__(self) -> str:
        return self.text

    @property
    def is_name(self) -> bool:
        return isinstance(self.term, Term) and self.term.operator == "name"

    @cached_property
    def names(self) -> dict[str, Span]:
        """The values that the caller must supply, each with its first use."""
        return self._uses("name")

    @cached_property
    def functions(self) -> dict[str, Span]:
        """As `names`, for functions."""
        return self._uses("call")

    def _uses(self, operator: str) -> dict[str, Span]:
        uses = (part for part in parts_of([self.term]) if part.operator == operator)
        return {use.operands[0]: self._places.get(use, self.span) for use in uses}

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value, given the names and functions. Raises `CallError`."""
        try:
            return evaluate(self.term, values, {})
        except KeyError as error:
            name = error.args[0]
            span = self.names.get(name) or self.functions.get(name) or self.span
            raise CallError("unknown-name", f"`{name}` has no value here", span) from None
        except RecursionError:
            message = "the nesting of definitions is over the limit of Python's stack"
            raise CallError("limit", message, self.span) from None
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            shown = {n: values[n] for n in self.names if n in values}
            labels = {
                self.names[name]: f"{name} = {value!r}"
                for name, value in shown.items()
                if isinstance(value, int | float | str | None)
            }
            message = f"cannot compute `{self.text}`: {error}"
            hint = FIX_HINT if isinstance(error, _NotExportable) else None
            raise CallError(
                "bad-expression", message, self.span, labels=labels, help=hint
            ) from None

    def check_names(
        self,
        names: Collection[str],
        functions: Collection[str] = (),
        error: type[TileryError] = SpecError,
    ) -> None:
        """Refuses a name or a function that the caller will not supply."""
        for name, span in self.names.items():
            if name not in names:
                raise _unknown("name", name, span, names, error)
        for name, span in self.functions.items():
            if name not in functions:
                raise _unknown("function", name, span, [*functions, *FUNCTION_NAMES], error)


def evaluate(term: Any, names: Mapping[str, Any], known: dict[Term, Any]) -> Any:
    """`known` holds values for parts of the term, and gathers those that are computed."""
    if not isinstance(term, Term):
        return term
    if term in known:
        return known[term]
    operator, operands = term.operator, term.operands
    if operator == "name":
        return names[operands[0]]
    if operator == "input":
        return term
    if operator == "where":
        condition, yes, no = operands
        if isinstance(test := evaluate(condition, names, known), Term):
            value = _choice(test, evaluate(yes, names, known), evaluate(no, names, known))
        else:
            value = evaluate(yes if test else no, names, known)
    elif operator in ("and", "or"):
        value, is_or = evaluate(operands[0], names, known), operator == "or"
        for operand in operands[1:]:
            if not isinstance(value, Term) and bool(value) is is_or:
                break
            other = evaluate(operand, names, known)
            value = _choice(value, value, other) if is_or else _choice(value, other, value)
    else:
        values = [evaluate(x, names, known) if x.__class__ is Term else x for x in operands]
        if operator == "call":
            value = names[values[0]](*values[1:])
        elif operator == "tuple":
            value = tuple_of(*values)
        elif _holds_term(values):
            value = _deferred(operator, *values)
        else:
            value = _MEANINGS[operator](*values)
    known[term] = value
    return value


class _NotExportable(TypeError):
    """C has no way to compute it."""


def _holds_term(values: list[Any] | tuple[Any, ...]) -> bool:
    for value in values:
        if value.__class__ is Term or (value.__class__ is tuple and _holds_term(value)):
            return True
    return False


def _choice(condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(condition, Term) and not (is_number(yes) and is_number(no)):
        raise _NotExportable("it chooses, at each call, between values that are no numbers")
    return where(condition, yes, no)


def _deferred(operator: str, *operands: Any) -> Any:
    """An operation on values of which some are terms, in the operators that a back end has."""
    x, y = operands[0], operands[-1]
    if operator in ("in", "not in") and is_number(x) and isinstance(y, tuple):
        found = any_of(equal(x, item) for item in y)
        return found if operator == "in" else negated(found)
    if not all(map(is_number, operands)):
        if operator in ("==", "!=", "is", "is not") and any(map(is_number, operands)):
            return operator in ("!=", "is not")
        raise _NotExportable("it mixes a number with something else")
    if operator in ("is", "is not", "in", "not in", "@") or (
        operator in _INTEGERS_ONLY and any(map(is_float, operands))
    ):
        raise _NotExportable(f"`{operator.removeprefix('unary ')}` cannot take these numbers")
    match operator:
        case "min" | "max":
            return reduce(lambda first, second: Term.of(operator, first, second), operands)
        case "cdiv":
            return Term.of("//", x + (y - 1), y)
        case "unary not":
            return negated(x)
        case "unary +" | "unary -":
            return Term.of("*", x, 1 if operator == "unary +" else -1)
        case "unary ~":
            return Term.of("^", x, -1)
    return Term.of(operator, *operands)


def _term_of(node: ast.expr, places: dict[Term, Span]) -> Any:
    def terms(*nodes: ast.expr) -> list[Any]:
        return [_term_of(part, places) for part in nodes]

    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in DTYPES_BY_NAME:
            return DTYPES_BY_NAME[name]
        case ast.Name(name):
            places.setdefault(term := Term.named(name), span_of(node))
            return term
        case ast.UnaryOp(op, operand):
            return Term.of(_OPERATORS[type(op)], *terms(operand))
        case ast.BinOp(left, op, right):
            return Term.of(_OPERATORS[type(op)], *terms(left, right))
        case ast.BoolOp(op, operands):
            return Term.of("or" if isinstance(op, ast.Or) else "and", *terms(*operands))
        case ast.Compare(first, comparisons, rest):
            pairs = zip(comparisons, pairwise(terms(first, *rest)), strict=True)
            tests = [Term.of(_OPERATORS[type(op)], *sides) for op, sides in pairs]
            return Term.of("and", *tests) if tests[1:] else tests[0]
        case ast.Tuple(items) | ast.List(items):
            return Term.of("tuple", *terms(*items))
        case ast.Call(ast.Name(name) as function, arguments, []) if name in FUNCTION_NAMES:
            _check_count(function, len(arguments))
            return Term.of(name, *terms(*arguments))
        case ast.Call(ast.Name(name) as function, arguments, []):
            places.setdefault(term := Term.of("call", name, *terms(*arguments)), span_of(function))
            return term
    message = "this has no meaning outside a kernel's body"
    raise CompileError("bad-expression", message, span_of(node), help=_formula_hint(node))


def _formula_hint(node: ast.expr) -> str:
    match node:
        case ast.Call(ast.Attribute(ast.Name(module), name)) if module in habits.MODULES:
            if name in FUNCTION_NAMES:
                return f"functions have no prefix here: write `{name}`"
        case ast.Subscript(_, ast.Constant(str(name))):
            return f"a constant goes by its bare name: write `{name}`"
        case ast.Subscript(ast.Attribute(_, "shape")) | ast.Call(
            ast.Attribute(_, "size" | "numel")
        ):
            return "sizes go by their names in the signature: `M`, for `x: f32[M, N]`"
    return "it may hold numbers, names, operators, and calls such as `cdiv(N, 8)`"


def _check_count(function: ast.Name, given: int) -> None:
    count = 3 if function.id == "where" else FUNCTIONS[function.id][1]
    if given != (count or max(2, given)):
        takes = f"{count or 'two or more'} argument{'' if count == 1 else 's'}"
        message = f"`{function.id}` takes {takes}, not {given}"
        raise CompileError("bad-call", message, span_of(function))


def circle_among(formulas: Mapping[str, Expression]) -> list[str]:
    """Names of which each needs the next, and the last is the first. Empty if there are none."""
    try:
        TopologicalSorter({name: formula.names for name, formula in formulas.items()}).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def _unknown(
    what: str, name: str, span: Span, known: Collection[str], error: type[TileryError]
) -> TileryError:
    hint = did_you_mean(name, known) or did_you_mean(name, ("true", "false"))
    hint = hint or f"known here: {', '.join(known) or 'nothing'}"
    return error(f"unknown-{what}", f"unknown {what} `{name}`", span, help=hint)


def _text_of(node: ast.expr) -> str:
    """The source of a node, unless it is spread over lines or its exact place is unknown."""
    span = span_of(node)
    text, parts = text_at(span), {span_of(n) for n in ast.walk(node) if isinstance(n, ast.expr)}
    is_placed = len(parts) > 1 or isinstance(node, ast.Constant | ast.Name)
    return text if is_placed and len(text) == span.length else ast.unparse(node)


def literal(value: object) -> str:
    """A compile-time value, as a `.tile` file or a spec spells it."""
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
    if isinstance(value, tuple | list):
        return f"({''.join(f'{literal(item)}, ' for item in value).rstrip()})"
    return str(value).lower() if isinstance(value, bool | None) else str(value)
