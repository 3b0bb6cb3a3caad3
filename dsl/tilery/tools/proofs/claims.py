"""What is claimed of a spec, and how each claim has ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilery_compiler.diagnostics import Diagnostic, Span


class Unknown(NamedTuple):
    reason: str
    span: Span | None = None
    help: str | None = None


@dataclass(frozen=True)
class Refuted(Diagnostic):
    #: The sum of the sizes and scalars that show it.
    size: int = 0


#: None if the claim is proved.
Verdict = Refuted | Unknown | None

OVER_BUDGET = Unknown("the solver could not decide it within its budget")


def worse(one: Verdict, other: Verdict) -> Verdict:
    """The smaller counterexample, or else the first doubt."""
    refuted = [each for each in (one, other) if isinstance(each, Refuted)]
    return min(refuted, key=lambda each: each.size) if refuted else one or other


@dataclass(frozen=True)
class Claim:
    op: str
    #: Such as "every element of `y` is written".
    text: str
    span: Span
    verdict: Verdict

    @property
    def end(self) -> str:
        is_unknown = isinstance(self.verdict, Unknown)
        return "unknown" if is_unknown else "refuted" if self.verdict else "proved"

    def __str__(self) -> str:
        if isinstance(self.verdict, Unknown):
            return f"{self.op}: unknown whether {self.text}: {self.verdict.reason}"
        return f"{self.op}: {self.end} that {self.text}"

    def finding(self, is_strict: bool) -> Diagnostic | None:
        if not isinstance(verdict := self.verdict, Unknown):
            return verdict
        message = f"cannot prove that {self.text}: {verdict.reason}"
        found = Diagnostic("unproved", message, verdict.span or self.span, help=verdict.help)
        return found if is_strict else None
