"""The path of every call: look at the arguments, find their plan, and run it."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tilery.frontend.tile_file import TileKernel
from tilery.runtime.arrays import kind_of
from tilery.runtime.plan import Frame, Plan
from tilery.runtime.planner import plan_call
from tilery.runtime.scope import Scalar, View, is_one
from tilery.runtime.targets import current_target
from tilery.runtime.values import as_constant
from tilery.runtime.variants import Variants
from tilery.specfile.model import Spec
from tilery_compiler.diagnostics import CallError, did_you_mean

#: Plans kept for each op or kernel. The oldest goes first; compiled code stays.
PLANS_KEPT = 1024


class Dispatcher:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.variants: dict[TileKernel, Variants] = {
            step.kernel: Variants(step.kernel) for step in spec.steps
        }
        self._positional = spec.positional
        self._scalars = frozenset(p.name for p in spec.signature.parameters if p.kind == "scalar")
        #: The scalars that no plan has read so far. Their values stay out of the plans' keys.
        self._unread = self._scalars
        self._plans: dict[Hashable, Plan] = {}
        self._lock = threading.Lock()

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], tuple[Any, ...], Frame, Plan]:
        """The names and values of the arguments by slot, the call's frame, and its plan."""
        if len(args) > len(self._positional):
            raise self._too_many(len(args))
        names = (*self._positional[: len(args)], *kwargs)
        values = (*args, *kwargs.values())
        target = current_target()
        frame, key = self._open(target, names, values)
        plan = self._plans.get(key) or self._make_plan(target, names, values, frame)
        return names, values, frame, plan

    def _open(
        self, target: str, names: tuple[str, ...], values: Sequence[Any]
    ) -> tuple[Frame, Hashable]:
        kinds, handles, addresses = [], [], []
        key: list[Hashable] = [target, names]
        part: Hashable
        for name, value in zip(names, values, strict=True):
            address, cls = 0, value.__class__
            if kind := kind_of(cls):
                value, address, part = kind.open(name, value)
            elif name in self._unread:
                part = "one" if is_one(value) else "any"
            else:
                part = value if cls is int else _identity(name, value)
            kinds.append(kind)
            handles.append(value)
            addresses.append(address)
            key.append(part)
        return Frame(kinds, handles, addresses), tuple(key)

    def _make_plan(
        self, target: str, names: tuple[str, ...], values: Sequence[Any], frame: Frame
    ) -> Plan:
        self.check_names(names)
        given: dict[str, Any] = {}
        for slot, (name, kind, handle) in enumerate(zip(names, *frame[:2], strict=True)):
            if kind is None:
                given[name] = Scalar(slot, handle) if name in self._scalars else handle
            elif kind.needs_gradient(handle) and not self.spec.is_bare:
                message = f"`{name}` needs a gradient, and `{self.spec.name}` cannot give one"
                hint = f"call it under `torch.no_grad()`, or pass `{name}.detach()`"
                raise CallError("no-gradient", message, help=hint)
            else:
                given[name] = View(name, slot, kind.layout(name, handle))
        plan = plan_call(self.spec, self.variants, target, given)
        with self._lock:
            self._unread -= {n for n, v in given.items() if isinstance(v, Scalar) and v.is_read}
            if len(self._plans) >= PLANS_KEPT:
                del self._plans[next(iter(self._plans))]
            self._plans[self._open(target, names, values)[1]] = plan
        return plan

    def check_names(self, names: Sequence[str]) -> None:
        spec, known = self.spec, self.spec.keywords
        for place, name in enumerate(names):
            if name not in known:
                hint = did_you_mean(name, known) or f"it takes {', '.join(known)}"
                raise CallError("unknown-argument", f"`{spec.name}` takes no `{name}`", help=hint)
            if name in names[:place]:
                message = f"`{spec.name}` got `{name}` both by position and by keyword"
                raise CallError("repeated-argument", message)

    def _too_many(self, count: int) -> CallError:
        names = ", ".join(self._positional) or "nothing"
        message = f"`{self.spec.name}` takes {names} by position, but it got {count} arguments"
        hint = None if self.spec.is_bare else "pass outputs and constants by keyword"
        return CallError("too-many-arguments", message, help=hint)


def _identity(name: str, value: object) -> str | None:
    """Tells 1, 1.0 and True apart. What is no constant gets None, and planning refuses it."""
    try:
        return repr(as_constant(name, value))
    except CallError:
        return None
