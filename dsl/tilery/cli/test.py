"""`tilery test`."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilery.cli import arguments
from tilery_compiler.diagnostics import TileryError
from tilery_compiler.system import HOST

if TYPE_CHECKING:
    from tilery.specfile.model import Spec
    from tilery.tools.spectest.session import Budget

_TIMEOUT = 60


def testing_command(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH... [NAME=VALUE]...",
            help="Specs, folders, .tile files and library kernels; then what to hold fixed, "
            "such as N=5, T=f16, x=transposed or bias=none.",
        ),
    ],
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help="Run on this target too. Repeatable. [default: cpu]"),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(min=1, help="Run so many on every target. [default: up to 60, by the spec]"),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Fail a spec that has trials left after this.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(min=0, max=10**6, help="Fail a trial after so many seconds; 0 for never."),
    ] = _TIMEOUT,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the trials and their inputs.")] = 0,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print each trial.")] = False,
    kernel: arguments.Kernel = None,
) -> None:
    """Try specs on many sizes, types and strides, and shrink what fails."""
    from tilery.tools.spectest.session import Budget

    assignments = [word for word in words if re.match(r"\w+=", word) and not Path(word).exists()]
    specs = _specs([word for word in words if word not in assignments], kernel)
    chosen = list(dict.fromkeys(arguments.chosen_target(name) for name in targets or [""]))
    tester = _Tester(chosen, assignments, Budget(trials, seconds, timeout), seed, verbose)
    failed = [found for found, word in specs.items() if not tester.passes(word, *found)]
    if len(specs) > 1:
        print(f"{len(specs) - len(failed)} of {len(specs)} specs passed")
    if failed:
        raise typer.Exit(1)


def _specs(names: Sequence[str], kernel: str | None) -> dict[arguments.Found, str]:
    """Each with the word that names it in a command."""
    from tilery.specfile.discovery import specs_under

    specs: dict[arguments.Found, str] = {}
    for name in names:
        if Path(name).is_dir():
            specs |= {arguments.Found(path): str(path) for path in specs_under([Path(name)])}
        else:
            specs |= dict.fromkeys(arguments.find_specs(name, kernel), name)
    if not specs:
        raise arguments.usage_error(f"there is no spec in {', '.join(names) or 'the arguments'}")
    return specs


@dataclass(frozen=True)
class _Tester:
    targets: Sequence[str]
    assignments: Sequence[str]
    budget: Budget
    seed: int
    verbose: bool

    def passes(self, word: str, path: Path, kernel: str | None) -> bool:
        from tilery.specfile.reader import load_spec
        from tilery.tools.spectest.session import try_spec

        start, name = time.monotonic(), f"{kernel} in {word}" if kernel else word
        try:
            spec = load_spec(path, None, kernel)
            pins = _pins(spec, self.assignments)
            outcome = try_spec(spec, self.targets, pins, self.budget, self.seed, self._show)
        except TileryError as error:
            print(f"{name}: FAILED\n{error}\n", flush=True)
            return False
        if failure := outcome.failure:
            words = ["tilery", "test", word, *_as_words(failure.trial), "--trials", "1"]
            words += ["--kernel", kernel] if kernel else []
            words += (word for t in self.targets if self.targets != ["cpu"] for word in ("-t", t))
            if self.budget.timeout != _TIMEOUT:
                words += ["--timeout", f"{self.budget.timeout:g}"]
            words += ["--seed", str(self.seed)] if self.seed else []
            print(f"{name}: FAILED on {failure.target}\n{failure.diagnostic}")
            print(f"to repeat: {HOST.command_line(words)}\n", flush=True)
            return False
        passed, took = arguments.counted(outcome.passed, "trial"), time.monotonic() - start
        if not outcome.is_complete:
            print(f"{name}: INCOMPLETE: {passed} passed, and `--seconds` ran out before the rest")
            print("help: allow more time, or ask for fewer with `--trials`\n", flush=True)
            return False
        places = ", ".join(dict.fromkeys(["interpreter", *self.targets]))
        if outcome.everywhere < outcome.passed and self.targets != ["interpreter"]:
            others = ", ".join(name for name in self.targets if name != "interpreter")
            places = f"interpreter ({outcome.everywhere} on {others})"
        remark = "" if spec.test.reference else ", with no `test.reference` to check the results"
        if remark and spec.is_declared and self.targets != ["interpreter"]:
            remark = "; their results agree"
        if spec.backward:
            remark += f"; {outcome.gradients} checked `backward` by finite differences"
        elif outcome.gradients:
            remark += f"; {outcome.gradients} checked the derived gradient by finite differences"
        if outcome.underived:
            remark += f"; {outcome.underived}"
        print(f"{name}: {passed} passed on {places} in {took:.1f} s{remark}", flush=True)
        return True

    def _show(self, trial: Mapping[str, Any]) -> None:
        if self.verbose:
            print(f"  {HOST.command_line(_as_words(trial))}", flush=True)


def _pins(spec: Spec, assignments: Sequence[str]) -> dict[str, Any]:
    from tilery.tools.spectest.arrangements import arrangements_of

    pins: dict[str, Any] = {}
    for word in assignments:
        name, _, text = word.partition("=")
        if (parameter := spec.signature.by_name.get(name)) and parameter.is_array:
            allowed = (*arrangements_of(parameter), *["none"] * parameter.optional)
            if text not in allowed:
                hint = f"`{name}` can be {', '.join(allowed)}"
                raise arguments.usage_error(f"`{text}` is no arrangement in memory", hint)
            pins[name] = None if text == "none" else text
    others = [word for word in assignments if word.partition("=")[0] not in pins]
    return arguments.parse_assignments(spec, others) | pins


def _as_words(trial: Mapping[str, Any]) -> list[str]:
    def text(value: object) -> str:
        if isinstance(value, bool | None):
            return str(value).lower()
        return repr(value) if isinstance(value, str) and not value.isidentifier() else str(value)

    return [f"{name}={text(value)}" for name, value in sorted(trial.items())]
