"""The search of a declared kernel's tiles, where its spec gives no `tune.space`.

It starts from the scheduler's choice, and tries what is one move from the fastest so far.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from tilery.frontend.expressions import Expression
from tilery.plan.dry_run import plan_sample
from tilery.plan.variants import variants_of
from tilery.specfile.model import OPTIONS, Formulas
from tilery.tiling.gpu import hopper_options
from tilery.tuning.search import Search
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.diagnostics import TileryError

if TYPE_CHECKING:
    from tilery.scheduling.schedule import Schedule

_LARGEST = {"num_warps": 16, "num_stages": 6}
_LARGEST_TILE = 2**16


class TileSearch(Search):
    """`count` grows as it goes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._variants = variants_of(self.spec)
        self._start: dict[str, int] = {}
        #: Options that start off, with the value that turns each on.
        self._switches: dict[str, int] = {}
        self._considered: set[Hashable] = set()
        self._programs: set[Hashable] = set()
        self.count = 1
        if schedule := self._schedule({}):
            options = {n: v for launch in schedule.launches for n, v in launch.options.items()}
            chosen = {**schedule.tiles, **options}
            self._start = {name: chosen[name] for name in self._tune.free if name in chosen}
            self._is_new(self._start)
            if "num_stages" in options:  # It has a product.
                offered = hopper_options(DeviceProperties.of(self.target)).items()
                self._switches = {n: on for n, (_, on) in offered if n in self._tune.free}

    def _schedule(self, settings: Formulas) -> Schedule | None:
        """None if the call has nothing to do."""
        spec = self._with(settings)
        plan, _ = plan_sample(spec, self.sample, self._variants, self.target)
        launches = spec.steps[self.step].launches
        return next((s.schedule for s in plan.scheduled if s.step.launches is launches), None)

    def _candidates(self, on_trial: Callable[[], None]) -> Iterator[Formulas]:
        sizes: Mapping[str, int] | None = {}
        while sizes is not None:
            yield self._formulas(sizes)
            on_trial()
            best = (self.tuner.ranking or self.tuner.trials)[0].candidate
            centre = {name: formula.term for name, formula in best.items()} or self._start
            sizes = next(filter(self._is_new, _around(centre, self._switches)), None)
            self.count += sizes is not None

    def _formulas(self, sizes: Mapping[str, int]) -> Formulas:
        return {name: Expression(size, self._tune.free[name]) for name, size in sizes.items()}

    def _is_new(self, sizes: Mapping[str, int]) -> bool:
        """Other tiles may come to the same code, as when they are longer than their axes."""
        if (key := tuple(sizes.items())) in self._considered:
            return False
        self._considered.add(key)
        with suppress(TileryError):  # Its trial will say why.
            schedule = self._schedule(self._formulas(sizes))
            launches = [(x.source, x.grid) for x in schedule.launches] if schedule else []
            program = (*launches, *(sizes.get(option) for option in OPTIONS))
            if program in self._programs:
                return False
            self._programs.add(program)
        return True


def _around(centre: Mapping[str, int], switches: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """The nearer moves first. The farther ones get past a step that is lost in noise."""
    sizes = {name: size for name, size in centre.items() if name not in switches}
    # The first switch is of use alone, and the others only with it.
    first = dict(islice(switches.items(), 1))
    yield from ({**centre, **first, name: on} for name, on in switches.items())
    for distance in (1, 2):
        for name, size in sizes.items():
            moves = (size << distance, size >> distance)
            for moved in (size + distance, size - distance) if name == "num_stages" else moves:
                if 1 <= moved <= _LARGEST.get(name, _LARGEST_TILE):
                    yield {**centre, name: moved}
