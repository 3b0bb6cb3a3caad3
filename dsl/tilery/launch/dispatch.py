"""The path of every call: look at the arguments, find their plan, and run it.

A plan is found by the target and the key of keys.py. If an op's outputs would overwrite some
inputs, it takes another plan, which copies those.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from tilery.arrays.kinds import ANYWHERE, NotOnHost
from tilery.arrays.placement import device_views
from tilery.frontend.python_kernel import AnyKernel
from tilery.launch import executor
from tilery.launch.keys import DIVISORS, NO_DIVISORS, open_call
from tilery.plan.options import ACCEPTED_OPTIONS, stream_handle
from tilery.plan.plan import CallFrame, Plan
from tilery.plan.planner import plan_call
from tilery.plan.scope import ScalarArgument, View
from tilery.plan.settings import current_settings, device_target, launch_target
from tilery.plan.variants import Variant, Variants, explain, is_explaining, variants_of
from tilery.specfile.model import Spec
from tilery_compiler.backend import Grid
from tilery_compiler.backend.target import Target, target_named
from tilery_compiler.diagnostics import CallError, suggestion
from tilery_compiler.forks import new_lock
from tilery_compiler.ir.types import DType

#: Plans kept for each op or kernel. The oldest goes first; compiled code stays.
PLANS_KEPT = 1024
_NOTHING = frozenset[str]()


class Call(NamedTuple):
    """`names` and `values` are the arguments, by slot."""

    names: tuple[str, ...]
    values: tuple[Any, ...]
    frame: CallFrame
    plan: Plan

    def run(self, grid: Grid | None = None) -> Variant | None:
        """`grid` replaces the plan's. Returns the variant that it launched last."""
        return executor.execute(self.plan, self.frame, grid)

    def results(self) -> list[Any]:
        """After `run`, an op's `out` arrays, with None for an optional one that is absent."""
        _, values, (kinds, handles, _), plan = self
        like = None if plan.first_array is None else values[plan.first_array]
        results: list[Any] = []
        for slot in plan.results:
            if slot is None or slot < len(values):
                results.append(None if slot is None else values[slot])
            else:
                results.append(kinds[slot].export(handles[slot], like))
        return results


class Dispatcher:
    """Finds or makes the plan of each call of one op or bare kernel."""

    ignores_autograd = False

    def __init__(self, spec: Spec, variants: Variants | None = None) -> None:
        """`variants` are those of a bare kernel, if they are not to be made anew."""
        self.spec = spec
        self._positional = spec.positional
        self._scalars = frozenset(p.name for p in spec.signature.parameters if p.kind == "scalar")
        #: The scalars whose values no plan has depended on so far. Those stay out of the keys.
        self.unread = self._scalars
        self._lock = new_lock()
        self._start(variants_of(spec) if variants is None else {spec.steps[0].kernel: variants})

    def _start(self, variants: dict[AnyKernel, Variants]) -> None:
        self.variants, self.settings = variants, current_settings()
        self._watched = [v for v in variants.values() if v.kernel.language == "python"]
        self._is_pinned = next(iter(variants.values())).is_pinned
        self._plans: dict[Hashable, Plan] = {}

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None = None
    ) -> Call:
        self.refresh()
        names, values = self._slots(args, kwargs)
        try:
            on_host = target_named(target or launch_target())
            return Call(names, values, *self._find(on_host, names, values))
        except NotOnHost:
            pass
        device, views = device_views(names, values)
        # Libraries make a new object whenever they are asked for a stream, so its handle counts.
        if (stream := self.stream_of(dict(zip(names, values, strict=True)))) is not None:
            views[names.index("stream")] = stream
        return Call(names, values, *self._find(device_target(device), names, views))

    def _find(
        self, target: Target, names: tuple[str, ...], values: Sequence[Any]
    ) -> tuple[CallFrame, Plan]:
        frame, key = self._open(target, names, values)
        copied = _NOTHING
        while True:
            plan = self._plans.get((target, key, copied))
            plan = plan or self._make_plan(target, names, values, frame, copied)
            if not (plan.overwritten and (more := plan.overwritten(frame))):
                return frame, plan
            copied |= more

    def _open(
        self, target: Target, names: tuple[str, ...], values: Sequence[Any]
    ) -> tuple[CallFrame, Hashable]:
        divisors = DIVISORS if target.uses_divisibility or self._is_pinned else NO_DIVISORS
        return open_call(names, values, self.unread, divisors)

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names, values = Dispatcher._slots(self, args, kwargs)
        self.check_names(names)
        return dict(zip(names, values, strict=True))

    def refresh(self) -> None:
        """Starts again if something that a Python kernel was compiled from has changed."""
        if self.settings != current_settings():
            self._start(dict(self.variants))  # Plans hold options. The variants stay.
        for variants in self._watched:
            if changed := variants.watch.changed():
                if is_explaining():
                    explain(variants.kernel.name, f"`{changed}` has changed")
                self._start({k: Variants(v.kernel, v.policy) for k, v in self.variants.items()})
                return

    def _slots(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], tuple[Any, ...]]:
        if len(args) > len(self._positional):
            raise self._too_many(len(args))
        names = self._positional[: len(args)]
        return ((*names, *kwargs), (*args, *kwargs.values())) if kwargs else (names, tuple(args))

    def _make_plan(
        self,
        target: Target,
        names: tuple[str, ...],
        values: Sequence[Any],
        frame: CallFrame,
        copied: frozenset[str],
    ) -> Plan:
        plans = self._plans  # If `refresh` runs meanwhile, this plan is dropped with them.
        self.check_names(names)
        given: dict[str, Any] = {}
        for slot, (name, kind, handle, address) in enumerate(zip(names, *frame, strict=True)):
            if kind is None:
                given[name] = ScalarArgument(slot, handle) if name in self._scalars else handle
            elif kind.needs_gradient(handle) and not self.spec.is_bare:
                self.refuse_gradient(name)
            elif target.checks and address and kind.allocation(handle) is ANYWHERE:
                message = f"`{name}` is only an address, so `{target}` cannot check its bounds"
                raise CallError("argument-kind", message, help="pass an array")
            else:
                layout = replace(kind.layout(name, handle), aligned=address % 16 == 0)
                given[name] = View(name, slot, layout)
        plan = self._new_plan(target, given, copied)
        arrays = [view for view in given.values() if isinstance(view, View)]
        if self.loses_gradients(v.layout.dtype for v in arrays if v.slot in plan.written):
            needy = (v for v in arrays if frame.kinds[v.slot].needs_gradient(frame.handles[v.slot]))
            if not plan.refuse and (view := next(needy, None)):
                plan.refuse = partial(self.refuse_gradient, view.name)
        is_on_device = any(kind and kind.is_on_device for kind in frame.kinds)
        plan.device = target.device if is_on_device else None
        plan.stream = self.stream_of(given) if is_on_device else None
        with self._lock:
            self.unread -= {
                n for n, v in given.items() if isinstance(v, ScalarArgument) and v.is_read
            }
            if len(plans) >= PLANS_KEPT:
                del plans[next(iter(plans))]
            plans[target, self._open(target, names, values)[1], copied] = plan
        return plan

    def _new_plan(self, target: Target, given: dict[str, Any], copied: frozenset[str]) -> Plan:
        return plan_call(self.spec, self.variants, target, given, copied, will_run=True)

    def loses_gradients(self, written: Iterable[DType]) -> bool:
        """Whether a call that writes these types must refuse a tensor that needs a gradient."""
        return not self.ignores_autograd and any(dtype.is_float for dtype in written)

    def refuse_gradient(self, name: str) -> NoReturn:
        message = f"`{name}` needs a gradient, and `{self.spec.name}` cannot give one"
        hint = f"call it under `torch.no_grad()`, or pass `{name}.detach()`"
        if self.spec.is_bare:
            hint += "; for a gradient, use a spec with `backward` or a `torch.autograd.Function`"
        raise CallError("no-gradient", message, help=hint)

    def stream_of(self, named: Mapping[str, Any]) -> int | None:
        """The handle of the option `stream`. A parameter of that name is no option."""
        is_given = named.get("stream") is not None and "stream" not in self.spec.keywords
        return stream_handle(named["stream"]) if is_given else None

    def check_names(self, names: Sequence[str]) -> None:
        spec, known = self.spec, self.spec.keywords
        for place, name in enumerate(names):
            if name not in known and name not in ACCEPTED_OPTIONS:
                hint = suggestion(name, known, "it takes")
                raise CallError("unknown-argument", f"`{spec.name}` takes no `{name}`", help=hint)
            if name in names[:place]:
                message = f"`{spec.name}` got `{name}` both by position and by keyword"
                raise CallError("repeated-argument", message)

    def _too_many(self, count: int) -> CallError:
        names = ", ".join(self._positional) or "nothing"
        message = f"`{self.spec.name}` takes {names} by position, but it got {count} arguments"
        hint = None if self.spec.is_bare else "pass outputs and constants by keyword"
        return CallError("too-many-arguments", message, help=hint)
