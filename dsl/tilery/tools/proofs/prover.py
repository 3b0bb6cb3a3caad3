"""States the claims of a spec, and decides each for all of the calls that it covers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from tilery.specfile.model import Spec
from tilery.tools.proofs.accesses import Program
from tilery.tools.proofs.calls import Call, settings_of
from tilery.tools.proofs.claims import Claim, Unknown, Verdict, worse
from tilery.tools.proofs.coverage import Coverage
from tilery.tools.proofs.faults import check_bounds, check_races
from tilery.tools.proofs.kernels import kernels_of
from tilery_compiler.backend.target import target_named
from tilery_compiler.diagnostics import CallError, Diagnostic, Span


def prove(spec: Spec, targets: Sequence[str]) -> list[Claim]:
    """A declared kernel has none, since it holds them by construction."""
    prover = _Prover(spec)
    for target in map(target_named, () if spec.is_declared else targets):
        for settings in settings_of(spec, target.kind):
            try:
                prover.decide(Call(spec, target, settings))
            except CallError as error:
                if error.diagnostic.code != "requirement":
                    prover.give_up(error.diagnostic)
    return [Claim(spec.name, *claim, verdict) for claim, verdict in prover.verdicts.items()]


class _Prover:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.verdicts: dict[tuple[str, Span], Verdict] = {}

    def _note(self, text: str, span: Span, verdicts: Iterable[Verdict]) -> None:
        """Stops at a refutation, so `verdicts` should be lazy."""
        worst, pending = self.verdicts.get((text, span)), iter(verdicts)
        while not isinstance(worst, Diagnostic) and (found := next(filter(None, pending), None)):
            worst = worse(worst, found)
        self.verdicts[text, span] = worst

    def give_up(self, error: Diagnostic) -> None:
        assert self._spec.span
        reason = f"its launches cannot be planned for all sizes at once: {error.message}"
        text = "every output is written, without a race or a stray pointer"
        self._note(text, self._spec.span, [Unknown(reason, error.span)])

    def decide(self, call: Call) -> None:
        # By slot: the variants of each launch that may write it, and why there may be others.
        writers: dict[int, list[list[Program]]] = {view.slot: [] for view in call.outputs.values()}
        gaps: dict[int, list[Verdict]] = {slot: [] for slot in writers}
        for launch in call.launches:
            kernel, (variants, unlisted) = launch.step.kernel, kernels_of(call, launch)
            programs = [Program(call, launch, when, code) for when, code in variants if code]
            missing: list[Verdict] = [_unlisted(unlisted)] if unlisted else []
            if not (programs or missing):
                missing.append(Unknown("the kernel compiles for no size"))
            races = _each(missing, (check_races(call, program) for program in programs))
            self._note(f"no two programs of `{kernel.name}` race", kernel.span, races)
            accesses = [access for program in programs for access in program.accesses]
            if any(access.is_raw for access in accesses):
                bounds = _each(missing, (check_bounds(call, program) for program in programs))
                self._note(f"the pointers of `{kernel.name}` stay inside", kernel.span, bounds)
            stored = {access.view and access.view.slot for access in accesses if access.writes}
            for slot in writers.keys() & {view.slot for view in launch.views.values()}:
                gaps[slot] += missing
                if {slot, None} & stored or not programs:
                    writers[slot].append(programs)

        for name, view in call.outputs.items():
            if view.slot not in call.complete:
                parameter, choices = (
                    self._spec.signature.by_name[name],
                    product(*writers[view.slot]),
                )
                checks = (Coverage(call, chosen, parameter).check() for chosen in choices)
                text = f"every element of `{name}` is written"
                self._note(text, parameter.span, _each(gaps[view.slot], checks))


def _each(first: list[Verdict], checks: Iterable[Iterator[Verdict]]) -> Iterator[Verdict]:
    """After one variant is unknown, the others are not worth their time."""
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
