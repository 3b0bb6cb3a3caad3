"""Computes a spec's expressions as far as it can while exporting, and leaves the rest terms."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

from tilery.frontend.expressions import FUNCTIONS, Expression
from tilery.frontend.nodes import span_of
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.language.constant_arithmetic import OPERATORS
from tilery_compiler.diagnostics import CallError
from tilery_compiler.targets.cpu.export.terms import BITWISE, Term, Value, is_float

_MEANINGS: dict[str, Callable[..., Any]] = {
    **{
        text: meaning
        for kind, (text, meaning) in OPERATORS.items()
        if ast.unaryop not in kind.mro()
    },
    **{name: meaning for name, (meaning, _) in FUNCTIONS.items()},
}
PIN_HINT = "fix what it depends on, as in `N=1024` on the command line"


def apply(operator: str, *operands: Any) -> Any:
    """Raises TypeError if C has no way to compute it."""
    if operator in ("in", "not in") and isinstance(operands[1], tuple):
        found = any_of(equal(operands[0], item) for item in operands[1])
        return found if operator == "in" else negated(found)
    if not any(isinstance(operand, Term) for operand in operands):
        return _MEANINGS[operator](*operands)
    if operator in ("min", "max") and len(operands) > 2:
        return reduce(lambda x, y: apply(operator, x, y), operands)
    if not all(isinstance(operand, Term | int | float) for operand in operands):
        if operator in ("==", "!=", "is", "is not"):
            return operator in ("!=", "is not")
        raise TypeError("it mixes a number with something else")
    if operator in ("is", "is not", "in", "not in", "@") or (
        operator in BITWISE and any(map(is_float, operands))
    ):
        raise TypeError(f"`{operator}` cannot take these numbers")
    if operator == "cdiv":
        return apply("//", operands[0] + (operands[1] - 1), operands[1])
    return Term.of(operator, *operands)


def where(condition: Any, yes: Any, no: Any) -> Any:
    if not isinstance(condition, Term):
        return yes if condition else no
    if not all(isinstance(side, Term | int | float) for side in (yes, no)):
        raise TypeError("it chooses, at each call, between values that are no numbers")
    return Term.of("where", condition, yes, no)


def equal(x: Any, y: Any) -> Any:
    return x is y or apply("==", x, y)


def negated(x: Any) -> Any:
    return where(x, False, True)


def all_of(conditions: Iterable[Any]) -> Any:
    return reduce(lambda so_far, last: where(so_far, last, False), conditions, True)


def any_of(conditions: Iterable[Any]) -> Any:
    return reduce(lambda so_far, last: where(so_far, True, last), conditions, False)


def compute(expression: Expression, scope: Mapping[str, Any]) -> Any:
    return _compute(expression.node, scope)


def _compute(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    try:
        return _by_kind(node, lambda part: _compute(part, scope), scope)
    except KeyError as error:
        message = f"`{error.args[0]}` has no value here"
        raise CallError("unknown-name", message, span_of(node)) from None
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        message = f"cannot export `{Expression(node)}`: {error}"
        raise CallError("bad-expression", message, span_of(node), help=PIN_HINT) from None


def _by_kind(node: ast.expr, value: Callable[[ast.expr], Any], scope: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(constant):
            return constant
        case ast.Name(name):
            return DTYPES_BY_NAME[name] if name in DTYPES_BY_NAME else scope[name]
        case ast.UnaryOp(op, operand):
            if not isinstance(x := value(operand), Term):
                return OPERATORS[type(op)][1](x)
            forms = {ast.USub: ("*", x, -1), ast.UAdd: ("*", x, 1), ast.Invert: ("^", x, -1)}
            return negated(x) if isinstance(op, ast.Not) else apply(*forms[type(op)])
        case ast.BinOp(left, op, right):
            return apply(OPERATORS[type(op)][0], value(left), value(right))
        case ast.BoolOp(op, [first, *rest]):
            result, is_or = value(first), isinstance(op, ast.Or)
            for operand in rest:
                if isinstance(result, Term) or bool(result) is not is_or:
                    sides = (result, value(operand))
                    result = where(result, *(sides if is_or else sides[::-1]))
            return result
        case ast.Compare(first, comparisons, rest):
            chain = list(map(value, [first, *rest]))
            return all_of(
                apply(OPERATORS[type(op)][0], *chain[place : place + 2])
                for place, op in enumerate(comparisons)
            )
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(value, items))
        case ast.Call(ast.Name("where"), [condition, yes, no]):
            if isinstance(test := value(condition), Term):
                return where(test, value(yes), value(no))
            return value(yes if test else no)
        case ast.Call(ast.Name(name), arguments):
            values = map(value, arguments)
            return apply(name, *values) if name in FUNCTIONS else scope[name](*values)
    raise AssertionError(ast.dump(node))


def evaluate(value: Value, known: dict[Term, Any]) -> Any:
    """What Python makes of a term, given its inputs. It adds the terms on the way to `known`."""
    if not isinstance(value, Term):
        return value
    if value not in known:
        if value.operator == "where":
            condition, yes, no = value.operands
            known[value] = evaluate(yes if evaluate(condition, known) else no, known)
        else:
            known[value] = _MEANINGS[value.operator](*(evaluate(x, known) for x in value.operands))
    return known[value]


def inputs_of(value: Value, stops: Collection[Term]) -> Iterator[Term]:
    """The terms that a value is made from: those among `stops`, and the function's own inputs."""
    seen, pending = set[Term](), [value]
    while pending:
        if isinstance(term := pending.pop(), Term) and term not in seen:
            seen.add(term)
            if term in stops or term.operator == "load" or not term.operands:
                yield term
            else:
                pending += term.operands
