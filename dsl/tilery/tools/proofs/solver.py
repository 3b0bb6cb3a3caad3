"""Asks z3 whether formulas can all hold. Its budget counts steps, so answers never vary with load.

Each query is read in a context of its own, so that none affects another.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

import z3

from tilery.tools.proofs.formulas import Formula, Values
from tilery.tools.proofs.intervals import Interval
from tilery.tools.proofs.smtlib import PRODUCT, Script
from tilery_compiler.terms import Term

#: In the units of z3's `rlimit`, for one attempt.
BUDGET = 500_000
#: Left uninterpreted, products are known only by the script's lemmas, and the query is linear.
_LINEAR = f"(declare-fun {PRODUCT} (Int Int) Int)"
_NONLINEAR = f"(define-fun {PRODUCT} ((x Int) (y Int)) Int (* x y))"
#: Each fails on some nonlinear queries that another finds easy.
_SETTINGS: tuple[dict[str, Any], ...] = ({"arith.nl.grobner": False}, {"arith.solver": 2}, {})


#: For one claim. A query counts 1, and each attempt that uses up its budget counts as many more.
_MOST_EFFORT, _EFFORT_OF_UNKNOWN = 3000, 25
_effort_left = ContextVar("effort_left", default=_MOST_EFFORT)


class OverBudget(Exception):
    pass


def renew_budget() -> None:
    _effort_left.set(_MOST_EFFORT)


def _spend(effort: int) -> None:
    _effort_left.set(left := _effort_left.get() - effort)
    if left < 0:
        raise OverBudget


class Answer(NamedTuple):
    """Neither is set if the budget ran out."""

    is_unsat: bool = False
    model: Values | None = None


def solve(
    formulas: Iterable[Formula],
    bounds: Mapping[Term, Interval] = {},
    *,
    is_coarse: bool = False,
    is_linear: bool = False,
) -> Answer:
    """A coarse query forgets how heuristics choose, so only its `is_unsat` means anything."""
    _spend(1)
    script = Script(bounds, is_coarse)
    text, names = script.text(formulas), tuple(script.variables.values())
    attempts = [(_LINEAR, 0)] if script.has_products else []
    attempts += [] if attempts and is_linear else [(_NONLINEAR, n) for n in range(len(_SETTINGS))]
    for product, settings in attempts:
        is_unsat, values = _check(f"{product}\n{text}", settings, names)
        if is_unsat:
            return Answer(is_unsat=True)
        if values is None:
            _spend(_EFFORT_OF_UNKNOWN)
        elif product is _NONLINEAR:
            return Answer(model=dict(zip(script.variables, values, strict=True)))
    return Answer()


@lru_cache(4096)
def _check(text: str, settings: int, names: tuple[str, ...]) -> tuple[bool, list[int] | None]:
    solver = z3.SimpleSolver(z3.Context())
    solver.set(rlimit=BUDGET, **_SETTINGS[settings])
    solver.from_string(text)
    if (result := solver.check()) != z3.sat:
        return result == z3.unsat, None
    model = solver.model()
    return False, [model.eval(z3.Int(name, solver.ctx), True).as_long() for name in names]
