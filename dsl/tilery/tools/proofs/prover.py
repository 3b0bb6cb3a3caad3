"""States the claims of a spec, and decides each for all of the calls that it covers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from tilery.specfile.model import Spec
from tilery.tools.proofs.accesses import SymbolicProgram
from tilery.tools.proofs.calls import SymbolicCall
from tilery.tools.proofs.claims import OVER_BUDGET, Claim, Refuted, Unknown, Verdict, worse
from tilery.tools.proofs.coverage import Coverage
from tilery.tools.proofs.faults import check_bounds, check_races
from tilery.tools.proofs.kernels import kernels_of
from tilery.tools.proofs.settings import settings_of
from tilery.tools.proofs.solver import OverBudget, renew_budget
from tilery_compiler.backend.target import target_named
from tilery_compiler.diagnostics import Span, TileryError


def prove(spec: Spec, targets: Sequence[str]) -> list[Claim]:
    """A declared kernel has none, since it holds them by construction."""
    prover = _Prover(spec)
    for target in map(target_named, () if spec.is_declared else targets):
        for settings in settings_of(spec):
            try:
                prover.decide(SymbolicCall(spec, target, settings))
            except TileryError as error:
                if error.diagnostic.code != "requirement":
                    reason = f"it cannot be planned for all sizes: {error.diagnostic.message}"
                    prover.give_up(Unknown(reason, error.diagnostic.span))
            except (OverBudget, RecursionError):
                prover.give_up(OVER_BUDGET)
            except _Refused:
                continue
    if not (prover.has_decided or prover.verdicts or spec.is_declared):
        prover.give_up(Unknown("no call was found that compiles"))
    return [Claim(spec.name, *claim, verdict) for claim, verdict in prover.verdicts.items()]


class _Refused(Exception):
    """No call with these settings compiles, as when a `static_assert` forbids them."""


class _Prover:
    def __init__(self, spec: Spec) -> None:
        self._spec, self.has_decided = spec, False
        self.verdicts: dict[tuple[str, Span], Verdict] = {}

    def _note(self, text: str, span: Span, verdicts: Iterable[Verdict]) -> None:
        """`verdicts` is lazy, so that a claim that is refuted already costs no more."""
        worst = self.verdicts.get((text, span))
        renew_budget()
        try:
            for verdict in () if isinstance(worst, Refuted) else verdicts:
                worst = worse(worst, verdict)
        except (OverBudget, RecursionError):
            worst = worse(worst, OVER_BUDGET)
        self.verdicts[text, span] = worst

    def give_up(self, verdict: Unknown) -> None:
        assert self._spec.span
        text = "every output is written, without a race or a stray pointer"
        self._note(text, self._spec.span, [verdict])

    def decide(self, call: SymbolicCall) -> None:
        # By slot: the variants of each launch that may write it, and why there may be others.
        writers: dict[int, list[list[SymbolicProgram]]] = {
            view.slot: [] for view in call.outputs.values()
        }
        gaps: dict[int, list[Verdict]] = {slot: [] for slot in writers}
        for launch in call.launches:
            renew_budget()
            kernel, (variants, unlisted) = launch.step.kernel, kernels_of(call, launch)
            programs = [
                SymbolicProgram(call, launch, when, code) for when, code in variants if code
            ]
            missing: list[Verdict] = [_unlisted(unlisted)] if unlisted else []
            if not (programs or missing):
                raise _Refused
            races = _each(missing, (check_races(call, program) for program in programs))
            self._note(f"no two programs of `{kernel.name}` race", kernel.span, races)
            accesses = [access for program in programs for access in program.accesses]
            if any(access.is_raw for access in accesses):
                bounds = _each(missing, (check_bounds(call, program) for program in programs))
                self._note(f"the pointers of `{kernel.name}` stay inside", kernel.span, bounds)
            stored = {access.view and access.view.slot for access in accesses if access.writes}
            for slot in writers.keys() & {view.slot for view in launch.views.values()}:
                gaps[slot] += missing
                if {slot, None} & stored or missing:
                    writers[slot].append(programs)

        self.has_decided = True
        for name, view in call.outputs.items():
            if view.slot not in call.complete:
                parameter = self._spec.signature.by_name[name]
                choices = product(*writers[view.slot])
                checks = (Coverage(call, chosen, parameter).check() for chosen in choices)
                text = f"every element of `{name}` is written"
                self._note(text, parameter.span, _each(gaps[view.slot], checks))


def _each(first: list[Verdict], checks: Iterable[Iterator[Verdict]]) -> Iterator[Verdict]:
    """After one variant is not proved, the others are not worth their time."""
    yield from first
    for check in checks:
        is_proved = True
        for verdict in check:
            is_proved &= verdict is None
            yield verdict
        if not is_proved:
            return


def _unlisted(names: list[str]) -> Unknown:
    listed = ", ".join(f"`{name}`" for name in names)
    reason = f"the kernel is compiled anew for each value of {listed}, and there are too many"
    return Unknown(reason, help="list the values that are allowed under `require`")
