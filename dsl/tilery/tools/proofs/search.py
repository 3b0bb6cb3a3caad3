"""Shows that a failure is impossible, or else finds the smallest calls that may have it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from tilery.tools.proofs.accesses import Access, SymbolicProgram
from tilery.tools.proofs.calls import SymbolicCall
from tilery.tools.proofs.claims import OVER_BUDGET, Refuted, Unknown, Verdict
from tilery.tools.proofs.formulas import Formula, Values, add, every, has_data, make, variables_in
from tilery.tools.proofs.intervals import Interval, Intervals
from tilery.tools.proofs.solver import Answer, solve
from tilery.tools.proofs.tactics import is_impossible
from tilery_compiler.diagnostics import Diagnostic, Span
from tilery_compiler.terms import Term, negated

#: Small bounds decide most of a heuristic's choices, which leaves the solver little to do.
_BOUNDS = (4, 64, 2**10, 2**14, 2**18, 2**24, 2**32, 2**64)
#: Of the counterexamples that are replayed for one failure.
_MOST_REPLAYS = 12


def refute(
    call: SymbolicCall, failure: Sequence[Formula], replay: Callable[[Values], Diagnostic | None]
) -> Verdict:
    """For a failure that has not been shown impossible."""
    verdict = OVER_BUDGET
    for _, model in zip(range(_MOST_REPLAYS), smallest(call, failure), strict=False):
        if found := replay(model):
            size = sum(abs(model.get(term, 0)) for term in call.inputs.values())
            message = f"{found.message}{_with(call, model)}"
            return Refuted(found.code, message, found.span, found.labels, found.help, size)
        verdict = Unknown("no proof was found, and no call that fails in the interpreter")
    return verdict


def from_data(span: Span) -> Unknown:
    reason = "an index, a mask or a branch depends on values in memory, or on what is not modelled"
    return Unknown(reason, span)


def check_overflow(
    call: SymbolicCall, accesses: Iterable[tuple[SymbolicProgram, Access]]
) -> Verdict:
    """Every claim about these accesses rests on this."""
    return next(filter(None, (_overflow(call, *each) for each in accesses)), None)


def _overflow(call: SymbolicCall, program: SymbolicProgram, access: Access) -> Verdict:
    failure = [*program.facts, access.overflow]
    if is_impossible(call, failure):
        return None
    span, hint = access.op.span, "widen it with `.to(int64)`, or bound the sizes under `require`"
    if has_data(failure):
        return from_data(span)
    if (model := next(smallest(call, failure), None)) is None:
        return OVER_BUDGET._replace(span=span)
    return Unknown(f"an integer may overflow{_with(call, model)}", span, hint)


def _with(call: SymbolicCall, model: Values) -> str:
    values = [f"{name} = {model[term]}" for name, term in call.inputs.items() if term in model]
    return f", with {', '.join(values)}" if values else ""


def smallest(call: SymbolicCall, failure: Sequence[Formula]) -> Iterator[Values]:
    """Models with different inputs, in the order of the sum of their magnitudes."""
    sizes = {call.inputs[name] for name in call.spec.signature.sizes if name in call.inputs}
    used = {*sizes, *variables_in(failure)}
    # A scalar that only `require` names must meet that too.
    used |= {
        x for fact in call.facts if Intervals().truth(fact) is None for x in variables_in([fact])
    }
    inputs = [term for term in call.inputs.values() if term in used and not term.is_float]
    total = add(*(term if term in sizes else make("abs", term) for term in inputs))
    formulas, low = [*call.facts, *failure], 0

    def within(limit: int) -> Answer:
        bounds = {term: _clipped(term, limit) for term in inputs}
        answer = solve([*formulas, make("<=", total, limit)], bounds)
        found = answer.model
        return answer if found is None else Answer(model=dict.fromkeys(inputs, 0) | dict(found))

    for bound in _BOUNDS:
        while (best := within(bound).model) is not None:
            while low < (high := sum(abs(best[term]) for term in inputs)):
                answer = within(middle := (low + high) // 2)
                if answer.model is not None:
                    best = answer.model
                elif answer.is_unsat:
                    low = middle + 1
                else:  # The rest of the bisection would be as hard.
                    break
            yield best
            formulas.append(negated(every(make("==", term, best[term]) for term in inputs)))
        low = bound + 1


def _clipped(term: Term, limit: int) -> Interval:
    low, high = Intervals()(term)
    return max(low, -limit), min(high, limit)
