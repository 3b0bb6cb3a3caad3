"""Writes the LLVM code that computes terms when an exported function is called.

Terms have Python's arithmetic on 64-bit integers and doubles, with a bool as 0 or 1. Where Python
would raise, or give an integer that does not fit, the term is *undefined*, and fails any check.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.terms import Symbolic, Term, is_float


class Computed(NamedTuple):
    #: An `i64` or a `double`.
    value: Reg
    is_defined: Reg


class LlvmCalculator:
    """Writes each term once, where it is first asked for. So ask outside branches and loops."""

    def __init__(self, emitter: Emitter) -> None:
        self._e, self._true = emitter, emitter.const(1, "i1")
        self._known: dict[Term, Computed] = {}

    def provide(self, term: Term, value: Reg) -> None:
        self._known[term] = Computed(value, self._true)

    def __getitem__(self, value: Symbolic) -> Reg:
        return self._computed(value).value

    def holds(self, condition: Symbolic) -> Reg:
        value, is_defined = self._computed(condition)
        return value.ne(0) & is_defined

    def _computed(self, term: Symbolic) -> Computed:
        e = self._e
        if not isinstance(term, Term):
            fits = is_float(term) or -(2**63) <= term < 2**64
            return Computed(
                e.const(term, "double" if is_float(term) else "i64"), e.const(fits, "i1")
            )
        if term not in self._known:
            operands = list(map(self._computed, term.operands))
            if term.operator == "where":
                condition, yes, no = operands
                taken = condition.value.ne(0)
                sides = [_real(side.value) if term.is_float else side.value for side in (yes, no)]
                is_defined = condition.is_defined & e.select(taken, yes.is_defined, no.is_defined)
                self._known[term] = Computed(e.select(taken, *sides), is_defined)
            else:
                value, is_defined = self._apply(term, [operand.value for operand in operands])
                is_defined = reduce(Reg.__and__, (o.is_defined for o in operands), is_defined)
                self._known[term] = Computed(value, is_defined)
        return self._known[term]

    def _apply(self, term: Term, values: list[Reg]) -> Computed:
        e, operator = self._e, term.operator
        is_real = term.is_float or any(value.is_float for value in values)
        values = list(map(_real, values)) if is_real else values
        x, y = values[0], values[-1]
        tests = {"<": Reg.__lt__, "<=": Reg.__le__, ">": Reg.__gt__, ">=": Reg.__ge__}
        if test := (tests | {"==": Reg.eq, "!=": Reg.ne}).get(operator):
            return Computed(test(x, y).to("zext", "i64"), self._true)
        if operator in ("min", "max"):
            return Computed(e.select(y < x if operator == "min" else y > x, y, x), self._true)
        return self._on_floats(operator, x, y) if is_real else self._on_integers(operator, x, y)

    def _on_floats(self, operator: str, x: Reg, y: Reg) -> Computed:
        e = self._e
        match operator:
            case "+" | "-" | "*":
                return Computed(
                    {"+": x.__add__, "-": x.__sub__, "*": x.__mul__}[operator](y), self._true
                )
            case "/":
                return Computed(x / y, y.ne(0))
            case "%" | "//":
                rest = e.binary("frem", x, y)
                rest = e.select(rest.ne(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
                quotient = e.intrinsic("llvm.rint", (x - rest) / y)
                return Computed(rest if operator == "%" else quotient, y.ne(0))
            case "**":
                power = e.intrinsic("llvm.pow", x, y)
                return Computed(power, e.intrinsic("llvm.fabs", power) < float("inf"))
            case "abs":
                return Computed(e.intrinsic("llvm.fabs", x), self._true)
            case "sqrt" | "log2":
                return Computed(
                    e.intrinsic(f"llvm.{operator}", x), x > 0 if operator == "log2" else x >= 0
                )
        return _whole(e.intrinsic(f"llvm.{operator}", x), 2.0**63)

    def _on_integers(self, operator: str, x: Reg, y: Reg) -> Computed:
        e, wide_x, wide_y = self._e, x.to("sext", "i128"), y.to("sext", "i128")
        match operator:
            case "+" | "-" | "*":
                name = {"+": "add", "-": "sub", "*": "mul"}[operator]
                return _narrowed(e.binary(name, wide_x, wide_y))
            case "&" | "|" | "^":
                return Computed(
                    e.binary({"&": "and", "|": "or", "^": "xor"}[operator], x, y), self._true
                )
            case "%" | "//":
                is_defined = y.ne(0) & (x.ne(-(2**63)) | y.ne(-1))
                y = e.select(is_defined, y, 1)
                rest = e.binary("srem", x, y)
                rounds_down = rest.ne(0) & ((rest ^ y) < 0)
                quotient = e.binary("sdiv", x, y) - rounds_down.to("zext", "i64")
                rest = e.select(rounds_down, rest + y, rest)
                return Computed(rest if operator == "%" else quotient, is_defined)
            case ">>":
                return Computed(x >> e.max(e.min(y, 63), 0), y >= 0)
            case "<<":
                value, fits = _narrowed(wide_x << e.max(e.min(wide_y, 64), 0))
                return Computed(value, fits & (y >= 0))
            case "**":
                value, is_exact = _whole(e.intrinsic("llvm.pow", _real(x), _real(y)), 2.0**53)
                return Computed(value, is_exact & (y >= 0))
            case "abs":
                return _narrowed(e.select(x < 0, -wide_x, wide_x))
            case "next_power_of_2":
                zeros = e.intrinsic("llvm.ctlz", e.max(x, 1) - 1, flag="i1 false")
                return Computed(e.const(1, "i64") << 64 - zeros, x <= 2**62)
        assert operator in ("ceil", "floor"), operator
        return Computed(x, self._true)


def _real(x: Reg) -> Reg:
    return x if x.is_float else x.to("sitofp", "double")


def _narrowed(wide: Reg) -> Computed:
    value = wide.to("trunc", "i64")
    return Computed(value, value.to("sext", "i128").eq(wide))


def _whole(x: Reg, limit: float) -> Computed:
    fits = (x > -limit) & (x < limit)
    return Computed(x.emitter.select(fits, x, 0.0).to("fptosi", "i64"), fits)
