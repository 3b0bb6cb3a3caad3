"""The claims that the interpreter checks at each access: no race, and no pointer outside."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations_with_replacement

from tilery.tools.proofs.accesses import Access, SymbolicProgram
from tilery.tools.proofs.calls import SymbolicCall
from tilery.tools.proofs.claims import Unknown, Verdict
from tilery.tools.proofs.formulas import (
    Formula,
    Values,
    below,
    every,
    has_data,
    make,
    multiply,
    substitution,
    variable,
)
from tilery.tools.proofs.replay import Inconclusive, Replay
from tilery.tools.proofs.search import check_overflow, from_data, refute
from tilery.tools.proofs.tactics import follows, is_impossible, provable
from tilery_compiler.diagnostics import Diagnostic, TileryError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.rewrite import use_counts
from tilery_compiler.terms import Term, negated, parts_of

#: Of the parts of an index that two programs are shown to share, one by one.
_MOST_DIGITS = 16


def check_bounds(call: SymbolicCall, program: SymbolicProgram) -> Iterator[Verdict]:
    raw = [access for access in program.accesses if access.is_raw]
    for access in raw:
        if access.view is None:
            yield _untraced(access)
            continue
        if access.indices is None:
            outside = negated(below(access.offset, multiply(*access.view.layout.shape)))
            failure = [*program.facts, *access.guards, outside]
            if not is_impossible(call, failure):
                replay = partial(_replay, call, program, "out-of-bounds", [program.place], [access])
                yield (
                    from_data(access.op.span)
                    if has_data(failure)
                    else refute(call, failure, replay)
                )
    yield check_overflow(call, ((program, access) for access in raw))


def check_races(call: SymbolicCall, program: SymbolicProgram) -> Iterator[Verdict]:
    """Looks at two programs, of which the second has primed variables."""
    if not any(isinstance(index, Term) for index in program.place):
        return
    compared: dict[Access, None] = {}
    for one, other in combinations_with_replacement(program.accesses, 2):
        if not _may_conflict(one.op, other.op):
            continue
        if one.view is None or other.view is None:
            yield _untraced(other if one.view else one)
        elif one.view.slot == other.view.slot:
            yield _check_pair(call, program, one, other)
            compared |= dict.fromkeys((one, other))
    yield check_overflow(call, ((program, access) for access in compared))


def _may_conflict(one: Operation, other: Operation) -> bool:
    """An atomic whose scope is one program is not atomic to the others."""
    writes = one.kind in ops.WRITERS or other.kind in ops.WRITERS
    scopes = [
        op.attrs.get("scope") in ("gpu", "sys") or op.attrs.get("volatile") for op in (one, other)
    ]
    return writes and not all(scopes)


def _check_pair(
    call: SymbolicCall, program: SymbolicProgram, one: Access, other: Access
) -> Verdict:
    assert one.view and other.view
    primed = substitution({x: variable(f"{x}'", *x.operands[2:]) for x in other.variables})
    second = list(map(primed, program.place))
    places: Sequence[tuple[Formula, Formula]] = [(one.offset, other.offset)]
    is_alike = one.view.layout.shape == other.view.layout.shape
    if is_alike and one.indices is not None and other.indices is not None:
        places = list(zip(one.indices, other.indices, strict=True))
    failure = [*program.facts, *one.guards, *map(primed, other.guards)]
    failure += (make("==", x, primed(y)) for x, y in places)
    are_same = every(make("==", *pair) for pair in zip(program.place, second, strict=True))

    def digit_by_digit(given: list[Formula]) -> bool:
        parts = parts_of((x for x, _ in places), call.derived)
        digits = [x for x in parts if x.operator in ("input", "//", "%") and primed(x) is not x]
        lemmas = provable(call, given, (make("==", x, primed(x)) for x in digits[:_MOST_DIGITS]))
        return follows(call, [*given, *lemmas], are_same)

    by_lemmas = partial(digit_by_digit, failure.copy())
    failure.append(negated(are_same))
    if is_impossible(call, failure, by_lemmas):
        return None
    is_certain = not has_data(failure)
    # Stores of the same bits do not race.
    if {one.op.kind, other.op.kind} <= {ops.STORE, ops.WRITE}:
        (x, fits), (y, needs) = program.stored(one), program.stored(other)
        failure.append(negated(every([make("==", x, primed(y)), *fits, *map(primed, needs)])))
        if is_impossible(call, failure):
            return None
    if not is_certain:
        return from_data(other.op.span)
    if acquiring := _acquiring(program):
        return Unknown("it may depend on the order that atomics give", acquiring[0].span)
    replay = partial(_replay, call, program, "race", [program.place, second], [one, other])
    return refute(call, failure, replay)


def _acquiring(program: SymbolicProgram) -> list[Operation]:
    function = program.generic.function
    uses = use_counts(function)
    return [
        op
        for op in function.body.walk()
        if op.attrs.get("order") in ("acquire", "acq_rel") or op.attrs.get("volatile")
        if uses[op.result]
    ]


def _untraced(access: Access) -> Unknown:
    return Unknown("a pointer is cast, or may come from several arrays", access.op.span)


def _replay(
    call: SymbolicCall,
    program: SymbolicProgram,
    code: str,
    places: Sequence[Sequence[Formula]],
    accesses: Sequence[Access],
    model: Values,
) -> Diagnostic | None:
    """Another fault would not count, since it may come of the arrays' random values."""
    programs = [tuple(model.get(index, 0) for index in place) for place in places]
    try:
        launches = [x for x in call.at(model).launches if x.number == program.launch.number]
        found = Replay().fault(launches[0], programs) if launches else None
    except (Inconclusive, TileryError):
        return None
    spans = {access.op.span for access in accesses}
    if found and found.code == code and {found.span, *found.labels} <= spans:
        return found
    return None
