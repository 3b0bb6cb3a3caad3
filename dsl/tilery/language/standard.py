"""Triton's `language.standard`: the language's names, and the helpers that kernels borrow."""

from __future__ import annotations

import operator

from tilery.language import core
from tilery.language.context import builtin
from tilery.language.math import maximum, minimum
from tilery.language.operators import operate
from tilery.language.values import Operand, tensor

__getattr__ = core.__getattr__


def _log2(n: int) -> int:
    return max(operator.index(n).bit_length() - 1, 0)


def _is_power_of_two(n: int) -> bool:
    return operator.index(n).bit_count() == 1


def _combiner(symbol: str) -> Operand:
    @builtin
    def combine(a: Operand, b: Operand) -> tensor:
        return operate(symbol, a, b)

    return combine


_sum_combine, _prod_combine, _or_combine, _xor_combine = map(_combiner, "+*|^")
_elementwise_max, _elementwise_min = maximum, minimum
