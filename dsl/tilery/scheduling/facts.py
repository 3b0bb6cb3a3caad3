"""What the scheduler learns about a call. Answers are coarse, so that many calls get the same.

Each question is noted with its answer. A schedule serves every call that gives the same answers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

from tilery.declared.graph import Apply, Const, Node, Scalar
from tilery.frontend.expressions import evaluate
from tilery.scheduling.schedule import ScheduledCall
from tilery_compiler.ir.types import BOOL, I64
from tilery_compiler.terms import Term, parts_of

_Answer = TypeVar("_Answer", bound=Hashable)
_OPERATORS = {
    **{symbol: symbol for symbol in ("+", "-", "*", "<", "<=", "==", "!=", "&", "|", "where")},
    "minimum": "min",
    "maximum": "max",
}


def formula(node: Node) -> Term | int | None:
    """The value as a spec would compute it before a launch, if a spec can."""
    match node:
        case Const(dtype, value) if not dtype.is_float:
            return int(value)
        case Scalar(dtype, name) if dtype.is_integer and name.isidentifier():
            return Term.named(name)
        case Apply(dtype, "cast", (Scalar(source, _) as scalar,)) if dtype is I64:
            return formula(scalar) if source.limits[1] <= I64.limits[1] else None
        case Apply(dtype, function, arguments) if dtype in (I64, BOOL):
            parts = [formula(x) if isinstance(x, Node) else None for x in arguments]
            if any(part is None for part in parts):
                return None
            if function in _OPERATORS:
                return Term.of(_OPERATORS[function], *parts)
            if function == "neg":
                return Term.of("-", 0, *parts)
            if function in ("//", "%"):
                result, divisor = Term.of(function, *parts), parts[1]
                if isinstance(divisor, int) and divisor:
                    return result
                by_zero = 0 if function == "//" else parts[0]
                return Term.of("where", Term.of("==", divisor, 0), by_zero, result)
    return None


class Facts:
    def __init__(self, call: ScheduledCall) -> None:
        self._call, self.device, self.tiles = call, call.device, call.tiles
        self.zeros = call.zeros
        self.is_gpu = call.device.kind == "cuda"
        self._answers: dict[tuple[Any, ...], object] = {}
        #: What the schedule relies on.
        self.require: dict[str, None] = {}

    def hold_for(self, call: ScheduledCall) -> bool:
        own, answers = self._call, self._answers.items()
        if replace(call, numbers=own.numbers, strides=own.strides) != own:
            return False
        return all(question(call, *given) == known for (question, *given), known in answers)

    def _ask(self, question: Callable[..., _Answer], *given: Hashable) -> _Answer:
        answer = self._answers[question, *given] = question(self._call, *given)
        return answer

    def _is_settled(self, term: Term | int) -> bool:
        fixed, names = self._call.fixed, (x for x in parts_of([term]) if x.operator == "name")
        return fixed is None or all(name.operands[0] in fixed for name in names)

    def about(self, node: Node) -> int | None:
        """No less than the value, and at most half as much again. It is a guide, no promise."""
        if (term := formula(node)) is None:
            return None
        return max(term, 0) if isinstance(term, int) else self._ask(_rounded_up, term)

    def is_at_most(self, node: Node, limit: int) -> bool:
        """If it is, the schedule may rely on that."""
        if (term := formula(node)) is None or not self._is_settled(term):
            return False
        if (holds := self._ask(_is_at_most, term, limit)) and isinstance(term, Term):
            self.require[repr(term <= limit)] = None
        return holds

    def exactly(self, node: Node, limit: int) -> int | None:
        """Its value, if that is from 1 to `limit`. The schedule may rely on it."""
        if (term := formula(node)) is None or not self._is_settled(term):
            return None
        if (value := self._ask(_if_small, term, limit)) is not None and isinstance(term, Term):
            self.require[repr(Term.of("==", term, value))] = None
        return value

    def stride(self, array: str, axis: int) -> int:
        """A guide: exact for short steps, and otherwise only as large as they are."""
        return self._ask(_stride, array, axis)

    def is_packed(self, array: str, axis: int, size: Node) -> bool:
        """Whether a step along `axis` is `size` steps along the next axis."""
        term = formula(size)
        if term is None or self._call.fixed is not None:
            return False
        return self._ask(_is_packed, array, axis, term)


def _value(call: ScheduledCall, term: Term | int) -> int:
    return int(evaluate(term, call.numbers, {}))


def _coarse(number: int) -> int:
    power = 1 << max(number - 1, 0).bit_length()
    return max(number, 0) if number <= 4 else power * 3 // 4 if 4 * number <= 3 * power else power


def _rounded_up(call: ScheduledCall, term: Term) -> int:
    return _coarse(_value(call, term))


def _is_at_most(call: ScheduledCall, term: Term | int, limit: int) -> bool:
    return _value(call, term) <= limit


def _if_small(call: ScheduledCall, term: Term, limit: int) -> int | None:
    return value if 1 <= (value := _value(call, term)) <= limit else None


def _stride(call: ScheduledCall, array: str, axis: int) -> int:
    stride = call.strides[array][axis]
    return stride if 0 <= stride <= 4 else _coarse(max(abs(stride), 2))


def _is_packed(call: ScheduledCall, array: str, axis: int, size: Term | int) -> bool:
    outer, inner = call.strides[array][axis : axis + 2]
    return outer == inner * _value(call, size)
