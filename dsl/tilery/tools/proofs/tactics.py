"""Ways to show that a failure is impossible. Nonlinear arithmetic is undecidable, and z3 does best
on small queries: so facts are left out at first, and a hard query is cut into lemmas.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import product

from tilery.tools.proofs.calls import SymbolicCall
from tilery.tools.proofs.formulas import Formula, make, some, substitution, variables_in
from tilery.tools.proofs.polynomials import Expansion, formula_of
from tilery.tools.proofs.solver import Answer, solve
from tilery_compiler.terms import Term, negated, parts_of


def facts_about(formulas: Sequence[Formula], facts: Iterable[Formula]) -> list[Formula]:
    """Those that name no other variables."""
    named = set(variables_in(formulas))
    return [fact for fact in facts if named.issuperset(variables_in([fact]))]


def solve_coarsely(
    call: SymbolicCall, failure: Sequence[Formula], *, is_linear: bool = False
) -> Answer:
    """First without the formulas of the sizes that have one, and always without the heuristics'."""
    if call.derived and not call.derived.keys().isdisjoint(parts_of(failure)):
        forget = substitution(call.derived)
        plain = list(map(forget, failure))
        facts = facts_about(plain, map(forget, call.plain_facts))
        answer = solve([*facts, *plain], is_coarse=True, is_linear=True)
        if answer.is_unsat or is_linear:
            return answer
    facts = facts_about(failure, call.plain_facts)
    return solve([*facts, *failure], is_coarse=True, is_linear=is_linear)


def follows(call: SymbolicCall, given: Sequence[Formula], goal: Formula) -> bool:
    return solve_coarsely(call, [*given, negated(goal)]).is_unsat


def is_impossible(
    call: SymbolicCall, failure: Sequence[Formula], by_lemmas: Callable[[], bool] = lambda: False
) -> bool:
    answer = solve_coarsely(call, failure)
    if answer.is_unsat or (answer.model is None and by_lemmas()):
        return True
    return solve([*call.facts, *failure]).is_unsat


def provable(
    call: SymbolicCall, given: Sequence[Formula], goals: Iterable[Formula]
) -> list[Formula]:
    """Those of the goals that follow, where each may use the others that do."""
    found: list[Formula] = []
    pending = list(dict.fromkeys(goals))
    given = [*given, *_scaled_minima(pending, call.derived)]
    while pending:
        count = len(found)
        for goal in pending:
            if solve_coarsely(call, [*given, *found, negated(goal)], is_linear=True).is_unsat:
                found.append(goal)
        pending = [goal for goal in pending if goal not in found] if len(found) > count else []
    return found


def _scaled_minima(goals: Sequence[Formula], constants: Collection[Term]) -> Iterator[Formula]:
    """Truths that name the products which a proof about a short last group needs."""
    expand = Expansion()
    products = [expand(part) for part in parts_of(goals, constants) if part.operator == "*"]
    factors = dict.fromkeys(x for each in products for m in each if len(m) > 1 for x in m)
    varying = [factor for factor in factors if factor not in constants]
    for least in (x for x in varying if x.operator == "min"):
        inside = set(parts_of([least]))
        scales = [x for x in varying if x not in inside]
        for scale, operand in product(scales, least.operands):
            bound = formula_of(expand(make("*", scale, operand)))
            yield some([make("<", scale, 0), make("<=", make("*", scale, least), bound)])
