"""The same op with other tile sizes, which must give the same results.

A spec *offers* the sizes that a heuristic, `tune` or a schedule may choose. With no reference, the
other constants that look like tile sizes are tried too, but only doubled, and all together: a right
kernel may need its tile to hold a row, or two tiles to be equal.
"""

from __future__ import annotations

import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tilery.frontend.expressions import Expression
from tilery.plan.samples import Sample
from tilery.specfile.model import OPTIONS, Spec, Step
from tilery.tools.spectest.calls import INTERPRETER, NOT_ALLOWED, Arrays, Caller, Trial, as_read
from tilery_compiler.backend.target import TYPICAL
from tilery_compiler.diagnostics import KernelError, TileryError, as_error
from tilery_compiler.terms import Term, least, most, parts_of

_TILE_NAME = re.compile(r"B[A-Z]?|\w*(BLOCK|TILE)\w*")
_NOT_A_TILE = re.compile(r"(N|NUM|MAX)_\w*|\w*(BLOCKS|TILES)\w*")
_DECLARED_TILES = (1, 3, 8, 32)
#: How many tiles of a `tune.space` may go into the longest axis, for the interpreter's sake.
_MOST_TILES = 64
_DRAWS = 4


@dataclass(frozen=True)
class TileSizes:
    caller: Caller
    target: str
    #: The sizes that differ, for messages.
    sizes: Mapping[str, object]
    is_offered: bool

    @property
    def text(self) -> str:
        return ", ".join(f"{name} = {size}" for name, size in self.sizes.items())

    @property
    def hint(self) -> str:
        hint = "look for padding that counts, and for a row that is longer than its tile"
        name = next(iter(self.sizes))
        meant = f"; if the result is meant to depend on `{name}`, fix its value under `require`"
        return hint + meant * (not self.is_offered)

    def results(self, trial: Trial, inputs: Arrays) -> Arrays | None:
        """None if the op cannot run with sizes that its spec never chooses."""
        try:
            return self.caller.results(trial, self.caller.sample(trial), inputs, self.target)
        except TileryError as error:
            found = error.diagnostic
            if not self.is_offered or found.code in NOT_ALLOWED:
                return None
            message = f"with {self.text}: {found.message}"
            raise as_error(replace(found, message=message), KernelError) from None


class Tilings:
    def __init__(self, caller: Caller, asked: Collection[str], seed: int) -> None:
        """`asked` has the names that the spec's functions take, and so give a meaning."""
        self._caller, self._spec, self._seed = caller, as_read(caller.spec), seed
        axes = (axis for p in self._spec.signature.parameters for axis in p.shape)
        in_shapes = (name for axis in axes if axis.expression for name in axis.expression.names)
        self._held = {*asked, *in_shapes, *self._spec.signature.sizes}
        self._callers: dict[str, Caller] = {}

    def for_call(self, trial: Trial, sample: Sample, targets: Sequence[str]) -> TileSizes | None:
        """The same for equal sizes, so that a failure can be repeated and shrunk."""
        sizes = [sample.scope[name] for name in self._spec.signature.sizes]
        rng, held = random.Random(f"{self._seed} {sizes}"), {*self._held, *trial}
        ways = [True] * _DRAWS
        ways.insert(rng.choice((0, _DRAWS)), False)
        for is_offered in ways:
            if is_offered:
                spec = self._offered(rng, held, max(sizes, default=0), targets[0] != INTERPRETER)
            else:
                spec = self._doubled(held)
            with suppress(TileryError):  # The spec or the kernel refuses these sizes.
                caller = self._caller_of(spec)
                if changed := self._changes(caller, trial, sample):
                    return TileSizes(caller, targets[0], changed, is_offered)
        return None

    def _caller_of(self, spec: Spec) -> Caller:
        launches = (step.launches[self._caller.device] for step in spec.steps)
        key = repr([(launch.constants, launch.tiles, launch.require) for launch in launches])
        if key not in self._callers:
            self._callers[key] = Caller(spec, self._caller.device, self._caller.targets)
        return self._callers[key]

    def _changes(self, caller: Caller, trial: Trial, sample: Sample) -> dict[str, object]:
        """Nothing if the call would be another one, or a much slower one."""
        usual, other, device = self._caller, caller.sample(trial), self._caller.device
        changed: dict[str, object] = {}
        pairs = list(zip(self._spec.steps, caller.spec.steps, strict=True))
        for old, new in ((a.launches[device].tiles, b.launches[device].tiles) for a, b in pairs):
            changed |= {axis: size for axis, size in new.items() if size is not old.get(axis)}
        if all(a.launches[device] == b.launches[device] for a, b in pairs):
            return {}
        if any(other.layout(p) != sample.layout(p) for p in usual.arrays.values()):
            return {}
        if caller.is_large(other) > usual.is_large(sample):
            return {}
        before = list(_constants(usual, sample))
        return changed | dict(pair for pair in _constants(caller, other) if pair not in before)

    def _offered(
        self, rng: random.Random, held: Collection[str], longest: int, is_compiled: bool
    ) -> Spec:
        spec, device = self._spec, self._caller.device
        for number, step in enumerate(self._caller.spec.steps):
            launch, span = step.launches[device], step.kernel.span
            terms: dict[str, Any] = {}
            if step.is_declared and is_compiled:
                axes = rng.sample(list(step.axes), min(len(step.axes), 2))
                terms = {axis: rng.choice(_DECLARED_TILES) for axis in axes}
            elif launch.advised:
                terms = dict(_advised(step, device, rng))
            if launch.tune and not (step.is_declared or (launch.advised and launch.advised.tunes)):
                for name, values in launch.tune.space.items():
                    quick = (x.term for x in values if not _is_below(x.term, longest / _MOST_TILES))
                    terms[name] = rng.choice([*quick] or [values[-1].term])
            free = (name for name in terms if name not in (*held, *OPTIONS))
            spec = spec.with_settings(number, device, {n: Expression(terms[n], span) for n in free})
        return spec

    def _doubled(self, held: Collection[str]) -> Spec:
        spec, device, steps = self._spec, self._caller.device, []
        exact = (x for x in spec.require if _uses(x, "==", "%"))
        required = {name for condition in exact for name in condition.names}
        for step, usual in zip(spec.steps, self._caller.spec.steps, strict=True):
            tiles = _tile_sizes(usual, device, guess=not spec.test.reference)
            tiles = {n: size for n, size in tiles.items() if n not in held}
            launch = step.launches[device].with_settings(
                {name: Expression(size.term * 2, size.span) for name, size in tiles.items()}
            )
            # `require` may be what keeps padding out of the usual tile, as `N % 64 == 0` does.
            ragged = (
                Expression(Term.of("!=", Term.named(name) % size.term, 0), size.span)
                for size in tiles.values()
                for name in spec.signature.sizes
                if name in required
            )
            launch = replace(launch, require=(*launch.require, *ragged))
            steps.append(replace(step, launches={**step.launches, device: launch}))
        return replace(spec, steps=tuple(steps))


def _advised(step: Step, device: str, rng: random.Random) -> Iterator[tuple[str, Any]]:
    """For a heuristic's constants, sizes that cut each axis into a few tiles."""
    advised = step.launches[device].advised
    assert advised
    heuristic = advised.heuristic
    space = heuristic.advice(TYPICAL[device]).space
    for name, size in {**heuristic.blocks, **heuristic.reduce}.items():
        if name in advised.names and name in space:
            part = Term.of("next_power_of_2", size.term) // rng.choice((1, 2, 4))
            block = least(most(part, space[name][0].term), space[name][-1].term)
            yield name, block
            if name in heuristic.reduce and heuristic.splits in advised.names:
                yield str(heuristic.splits), least(most(size.term // block, 1), 3)


def _tile_sizes(step: Step, device: str, guess: bool) -> dict[str, Expression]:
    launch = step.launches[device]
    if step.is_declared:
        return {}
    defaults = {p.name: p.default for p in step.kernel.parameters if p.kind == "const"}
    formulas = {
        n: x for n, x in {**defaults, **launch.constants}.items() if x and n not in step.bind
    }
    advised: set[str] = set()
    if launch.advised:
        heuristic = launch.advised.heuristic
        advised = {*heuristic.blocks, *heuristic.reduce} & launch.advised.names

    def looks_like_one(name: str, formula: Expression) -> bool:
        if type(formula.term) is int:
            return bool(_TILE_NAME.fullmatch(name)) and not _NOT_A_TILE.fullmatch(name)
        return name in defaults and _uses(formula, "next_power_of_2")

    found = {n: x for n, x in formulas.items() if n in advised or (guess and looks_like_one(n, x))}
    # One that is computed from another follows it.
    return {name: x for name, x in found.items() if found.keys().isdisjoint(x.names)}


def _constants(caller: Caller, sample: Sample) -> Iterator[tuple[str, object]]:
    parameters = (p for step in caller.spec.steps for p in step.kernel.parameters)
    names = {p.name for p in parameters if p.kind == "const"}
    for launch in caller.plan(sample).launches:
        entries = launch.specialization.items()
        yield from ((name, value) for name, value in entries if name in names)


def _uses(formula: Expression, *operators: str) -> bool:
    return any(part.operator in operators for part in parts_of([formula.term]))


def _is_below(value: object, limit: float) -> bool:
    return type(value) is int and value < limit
