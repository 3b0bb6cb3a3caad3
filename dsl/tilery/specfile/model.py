"""A spec once it has been read: every op is a signature and a list of launches."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from tilery.frontend.expressions import Expression
from tilery.frontend.python_kernel import AnyKernel
from tilery.frontend.signature import Parameter, Signature
from tilery.frontend.tile_file import TileKernel
from tilery.language import limits
from tilery.tiling.formulas import rounded
from tilery.tiling.gpu import HOPPER_OPTIONS
from tilery.tiling.heuristic import Heuristic
from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import DTYPES, F32, DType
from tilery_compiler.terms import Term

DEVICES = ("cpu", "cuda")
#: Settings of a launch that are not the kernel's parameters.
OPTIONS = ("num_warps", "num_stages", *HOPPER_OPTIONS)
#: What a backward spec puts before the name of an array, for its gradient.
GRADIENT = "grad_"

#: For a type variable that no spec limits. The first is the one that samples get.
_ANY_TYPE = (F32, *(dtype for dtype in DTYPES.values() if dtype is not F32))

Formulas: TypeAlias = Mapping[str, Expression]


@dataclass(frozen=True)
class Winner:
    """An entry of a tuning file: the fastest settings of a step, for some types and a key."""

    step: int
    types: Mapping[str, str]
    #: Values by the text of their expression.
    key: Mapping[str, object]
    #: The text of each value. Empty if the spec's own settings won.
    settings: Mapping[str, str]
    #: Those of the call that was timed.
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class Tune:
    key: tuple[Expression, ...]
    space: Mapping[str, tuple[Expression, ...]]
    #: A candidate that fails one of these is not worth trying.
    conditions: tuple[Expression, ...] = ()
    #: In place of a space: the axes and options of a declared kernel that may take any size.
    free: Mapping[str, Span] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.space, *self.free]

    def settings_of(self, winner: Winner) -> Formulas:
        """Those of a winner's settings that the space offers."""
        offered = [(name, value) for name, values in self.space.items() for value in values]
        for name, span in self.free.items():
            if re.fullmatch(r"[1-9][0-9]{0,6}", text := str(winner.settings.get(name))):
                offered.append((name, Expression(min(int(text), limits.TILE_ELEMENTS), span)))
        return {name: value for name, value in offered if winner.settings.get(name) == value.text}


@dataclass(frozen=True)
class Advised:
    """The part of a launch that its spec leaves to a heuristic."""

    heuristic: Heuristic
    device: str
    #: Of constants and options.
    names: frozenset[str]
    #: Whether the launch's `tune` is the heuristic's.
    tunes: bool


@dataclass(frozen=True)
class Launch:
    """The settings for one device, with its overrides applied."""

    grid: tuple[Expression, ...] = ()
    constants: Formulas = field(default_factory=dict)
    options: Formulas = field(default_factory=dict)
    tune: Tune | None = None
    #: Conditions on the step's own names.
    require: tuple[Expression, ...] = ()
    #: Where some of the above came from.
    advised: Advised | None = None
    #: For a declared kernel, by axis.
    tiles: Formulas = field(default_factory=dict)
    prefers_declared: bool = False
    #: A condition on the op's names. Unless it holds, the step is left out.
    when: Expression | None = None

    def is_made(self, op: Mapping[str, Any]) -> bool:
        return self.when is None or bool(self.when.evaluate(op))

    def with_settings(self, settings: Formulas, axes: Collection[str] = ()) -> Launch:
        """With other constants, options and tiles of `axes`, which no heuristic will change."""
        options = {name: value for name, value in settings.items() if name in OPTIONS}
        tiles = {name: value for name, value in settings.items() if name in axes}
        constants = {n: value for n, value in settings.items() if n not in options | tiles}
        advised = self.advised and replace(self.advised, names=self.advised.names - {*settings})
        return replace(
            self,
            constants={**self.constants, **constants},
            options={**self.options, **options},
            advised=advised,
            tiles={**self.tiles, **tiles},
        )

    def with_free_tuning(self, axes: Mapping[str, Span], device: str, op: Signature) -> Launch:
        """For a declared kernel: with no space, what the spec leaves open is tuned."""
        if self.tune and self.tune.space:
            return self
        options = dict.fromkeys(OPTIONS if device == "cuda" else (), next(iter(axes.values())))
        stated = {*self.tiles, *self.options}
        free = {name: span for name, span in {**axes, **options}.items() if name not in stated}
        key = (Expression(rounded(Term.named(name)), span) for name, span in op.sizes.items())
        return replace(self, tune=Tune((self.tune and self.tune.key) or tuple(key), {}, free=free))

    def fitted(self, device: DeviceProperties) -> Launch:
        """With what the heuristic advises for this device, where the spec leaves it the choice."""
        if (advised := self.advised) is None or advised.device != device.kind:
            return self
        advice, tune = advised.heuristic.advice(device), self.tune
        settings = {n: value for n, value in advice.settings.items() if n in advised.names}
        if tune and advised.tunes:
            stated = {*self.constants, *self.options} - advised.names - {*tune.space}
            space = {name: values for name, values in advice.space.items() if name not in stated}
            tune = replace(tune, space=space, conditions=advice.conditions)
        return replace(self.with_settings(settings), tune=tune, advised=advised)


@dataclass(frozen=True)
class Step:
    kernel: AnyKernel
    #: By device.
    launches: Mapping[str, Launch]
    bind: Formulas = field(default_factory=dict)

    @property
    def axes(self) -> Mapping[str, Span]:
        return self.kernel.axes if isinstance(self.kernel, TileKernel) else {}

    @property
    def is_declared(self) -> bool:
        return bool(self.axes)

    def flattens(self, parameter: Parameter) -> bool:
        return parameter.name in self.bind and "flatten" in self.bind[parameter.name].functions

    def may_access(self, array: str) -> bool:
        """Not so if the parameter is only there to make scratch, of which another is a view."""
        return not isinstance(self.kernel, TileKernel) or array in self.kernel.used_names

    def with_settings(self, device: str, settings: Formulas) -> Step:
        return self.with_launch(device, self.launches[device].with_settings(settings, self.axes))

    def with_launch(self, device: str, launch: Launch) -> Step:
        return replace(self, launches={**self.launches, device: launch})

    def with_free_tuning(self, op: Signature) -> Step:
        launches = {d: x.with_free_tuning(self.axes, d, op) for d, x in self.launches.items()}
        return replace(self, launches=launches)

    def array_for(self, parameter: Parameter) -> str | None:
        """The name of the array that a kernel's parameter receives; None if it is left out."""
        if parameter.name not in self.bind:
            return parameter.name
        return next(iter(self.bind[parameter.name].names), None)


@dataclass(frozen=True)
class Testing:
    reference: str | None = None
    reference_span: Span | None = None
    cases: tuple[Formulas, ...] = ()
    ranges: Mapping[str, tuple[Expression, Expression]] = field(default_factory=dict)
    #: By the type of the output; None stands for all types.
    rtol: Mapping[DType | None, Expression] = field(default_factory=dict)
    atol: Mapping[DType | None, Expression] = field(default_factory=dict)
    #: The function that makes structured inputs.
    inputs: str | None = None
    inputs_span: Span | None = None
    #: Or by array, a file as the spec names it.
    input_files: Mapping[str, tuple[str, Span]] = field(default_factory=dict)


@dataclass(frozen=True)
class Spec:
    name: str
    #: Of its name, and so in its file. A bare kernel's has none.
    span: Span | None
    signature: Signature
    steps: tuple[Step, ...]
    doc: str = ""
    types: Mapping[str, tuple[DType, ...]] = field(default_factory=dict)
    require: tuple[Expression, ...] = ()
    test: Testing = field(default_factory=Testing)
    #: Made from a kernel alone, so each call gives the grid and every array.
    is_bare: bool = False
    #: By model of device, such as `cpu-znver3`.
    tunings: Mapping[str, tuple[Winner, ...]] = field(default_factory=dict)
    #: The op that computes the gradients of the inputs.
    backward: Spec | None = None
    #: What `backward` puts before an array's name. A derived one may have to avoid the usual.
    gradient_prefix: str = GRADIENT
    #: A declared kernel that computes what the steps do. It gives the gradient.
    declared: TileKernel | None = None

    @classmethod
    def of_kernel(cls, kernel: AnyKernel) -> Spec:
        """An explicit kernel alone is bare, and a declared one is an op."""
        step, signature = Step(kernel, dict.fromkeys(DEVICES, Launch())), kernel.signature
        if not step.is_declared:
            return cls(kernel.name, None, signature, (step,), is_bare=True)
        return cls(kernel.name, kernel.span, signature, (step.with_free_tuning(signature),))

    @property
    def is_declared(self) -> bool:
        """Whether the interpreter runs none of the code that other targets do."""
        return all(step.is_declared for step in self.steps)

    @property
    def is_derivable(self) -> bool:
        """Whether it names a declared kernel, or is one as it stands, to derive a gradient from."""
        step = self.steps[0]
        return self.declared is not None or (
            self.is_declared
            and self.signature is step.kernel.signature
            and not (step.bind or self.steps[1:])
        )

    def why_no_gradient(self, name: str) -> str:
        """Empty if the input has one, be it written or derived."""
        changed = [p.name for p in self.signature.parameters if p.access == "inout"]
        if self.backward is None and self.is_derivable and changed:
            return f"`{self.name}` writes to `{changed[0]}` in place"
        if self.backward is None:
            more = ", and none is derived through `params`, `bind` or `steps`" * self.is_declared
            return "" if self.is_derivable else f"the spec of `{self.name}` has no `backward`{more}"
        if self.gradient_prefix + name in self.backward.signature.by_name:
            return ""
        return f"the backward op of `{self.name}` has no output `{GRADIENT}{name}`"

    def types_of(self, element: DType | str) -> tuple[DType, ...]:
        """Those that an element's type or type variable may be."""
        return self.types.get(element, _ANY_TYPE) if isinstance(element, str) else (element,)

    @property
    def positional(self) -> tuple[str, ...]:
        """The parameters that a call may give by position."""
        return tuple(
            parameter.name
            for parameter in self.signature.parameters
            if self.is_bare or (parameter.access != "out" and parameter.kind != "const")
        )

    @property
    def input_arrays(self) -> list[str]:
        return [p.name for p in self.signature.arrays if p.access != "out"]

    @cached_property
    def keywords(self) -> tuple[str, ...]:
        """Every name that a call may give."""
        names = self.signature.names
        for step in self.steps:
            constants = (p.name for p in step.kernel.parameters if p.kind == "const")
            names += (name for name in constants if name not in step.bind)
            names += (name for launch in step.launches.values() for name in launch.constants)
        return tuple(dict.fromkeys([*names, *OPTIONS]))

    @property
    def launch_names(self) -> set[str]:
        """The constants that a launch gives a value, on any device."""
        return {n for s in self.steps for launch in s.launches.values() for n in launch.constants}

    @property
    def saved_for_backward(self) -> tuple[str, ...]:
        """The arguments, outputs, sizes, types and constants that `backward` takes by name.

        It gets no constant that this op tunes, and none for which it has a value of its own.
        """
        if self.backward is None:
            return ()
        offered = set(self.signature.names) - self.chosen_names - self.backward.launch_names
        return tuple(name for name in self.backward.signature.names if name in offered)

    def with_residuals(self) -> Spec | None:
        """As an op that also returns what `backward` may take of its steps' optional outputs."""
        if self.backward is None:
            return None
        always = (s for s in self.steps if not any(each.when for each in s.launches.values()))
        made = {
            s.array_for(p)
            for s in always
            for p in s.kernel.signature.outputs.values()
            if p.optional
        }
        made -= self.signature.by_name.keys()
        taken = (p for p in self.backward.signature.arrays if p.optional and p.name in made)
        if not (residuals := [replace(p, access="out", optional=False) for p in taken]):
            return None
        return replace(self, signature=Signature([*self.signature.parameters, *residuals]))

    def constants(self, device: str) -> Formulas:
        """The constants that the op's own shapes and conditions may use."""
        return self.steps[0].launches[device].constants if len(self.steps) == 1 else {}

    def preferred(self, device: str, given: Collection[str]) -> Spec:
        """With its declared kernel as the only step, if its launch and these keywords allow."""
        if self.declared is None or not self.steps[0].launches[device].prefers_declared:
            return self
        own = {*self.keywords} - {*self.declared.signature.names, *OPTIONS}
        if not own.isdisjoint(given):
            return self
        launch = Launch(constants=self.constants(device))  # The op's own signature needs them.
        return replace(self, steps=(Step(self.declared, {device: launch}),))

    def tune_of(self, winner: Winner, device: str) -> Tune | None:
        """The tuning that a winner came from; None if that has changed since."""
        steps = dict(enumerate(self.steps))
        tune = steps[winner.step].launches[device].tune if winner.step in steps else None
        if tune is None or winner.key.keys() != {formula.text for formula in tune.key}:
            return None
        needed = tune.space.keys() - HOPPER_OPTIONS  # A winner without them has them off.
        is_whole = tune.settings_of(winner).keys() == winner.settings.keys() >= needed
        return tune if is_whole or not winner.settings else None

    def with_settings(self, number: int, device: str, settings: Formulas) -> Spec:
        """With other constants, options and tiles for one of the steps."""
        steps = list(self.steps)
        steps[number] = steps[number].with_settings(device, settings)
        if settings:  # The declared kernel would ignore them.
            launch = replace(steps[0].launches[device], prefers_declared=False)
            steps[0] = steps[0].with_launch(device, launch)
        return replace(self, steps=tuple(steps))

    @property
    def advised_names(self) -> set[str]:
        """The constants and options that a heuristic chooses, on any device."""
        launches = (launch for step in self.steps for launch in step.launches.values())
        return {name for launch in launches if launch.advised for name in launch.advised.names}

    @property
    def chosen_names(self) -> set[str]:
        """Those, and the ones that are tuned. No gradient may depend on them."""
        tunes = (launch.tune for step in self.steps for launch in step.launches.values())
        return self.advised_names.union(*(tune.space for tune in tunes if tune))

    def fitted(self, device: DeviceProperties) -> Spec:
        """A spec is read for a typical device of each kind. This one is for `device`."""
        if device not in self._fitted:
            steps = (
                replace(step, launches={n: x.fitted(device) for n, x in step.launches.items()})
                for step in self.steps
            )
            self._fitted[device] = replace(self, steps=tuple(steps)) if self.advised_names else self
        return self._fitted[device]

    @cached_property
    def _fitted(self) -> dict[DeviceProperties, Spec]:
        return {}
