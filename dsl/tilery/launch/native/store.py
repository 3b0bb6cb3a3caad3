"""The shortcuts of one kernel or op."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tilery.arrays.tracing import is_tracing
from tilery.launch.dispatch import PLANS_KEPT, Call, Dispatcher
from tilery.launch.native.guards import Observations
from tilery.launch.native.records import (
    NUMPY_FLOATS,
    NUMPY_INTEGERS,
    Choice,
    Guards,
    Shortcut,
    Table,
    Torch,
)
from tilery.plan.options import current_settings
from tilery.plan.targets import launch_target
from tilery.plan.values import as_grid

#: Where recording keeps being of no use, a plan tries it only once in this many runs.
_PATIENCE = 64


def is_under_dynamo() -> bool:
    """`torch.compile` traces `is_tracing` in its place, and so never comes to the builtin."""
    return False


vars(is_under_dynamo)["_torchdynamo_inline"] = is_tracing


class Entry:
    """`call` replays a shortcut if there is one, and otherwise is `slow`."""

    def __init__(self, slow: Callable[..., Any]) -> None:
        self.call: Callable[..., Any] = self._call_early
        #: The `self` of the builtin: the table, once there is one, and `slow`.
        self.held: list[Any] = [None, slow]

    def _call_early(self, /, *args: Any, **kwargs: Any) -> Any:
        """A caller may keep it, and then gains from the builtin too."""
        return (self.held[1] if self.held[0] is None else self.call)(*args, **kwargs)

    def use(self, table: Table) -> None:
        from tilery.launch.native.native import builtin

        if self.held[0] is None:
            held = [table, self.held[1]]
            self.call, self.held = builtin("call", held), held
        self.held[0] = table


class Shortcuts:
    """`observe` notes what else a call depends on, and says whether that now allows a shortcut.

    `exact` names the scalars whose values matter, though no plan reads them.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        observe: Callable[[Observations], bool] = lambda _: True,
        exact: Iterable[str] = (),
    ) -> None:
        self._dispatcher, self._observe, self._exact = dispatcher, observe, frozenset(exact)
        self._entries: list[Entry] = []
        #: The latest table, and the variants and the target that its shortcuts were recorded with.
        self._latest: tuple[Table, object, str] | None = None

    def entry(self, slow: Callable[..., Any]) -> Entry:
        """`slow` runs a call in Python, and then tells `learn`."""
        self._entries.append(entry := Entry(slow))
        if self._latest:
            entry.use(self._latest[0])
        return entry

    def learn(
        self,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: object = None,
        choice: Callable[[], Choice] = Choice,
    ) -> None:
        """Records a plan from its second run on. `args` and `kwargs` are those that `slow` got."""
        plan = call.plan
        plan.runs += 1
        is_due = plan.runs < _PATIENCE or plan.runs % _PATIENCE == 0
        is_on_device = any(kind and kind.is_on_device for kind in call.frame.kinds)
        target = launch_target()
        if not (
            is_due and (is_on_device or {target, *(a.target for a in plan.launches)} == {"cpu"})
        ):
            return
        from tilery.launch.native import native, recorder

        # Loaded on the first run all the same, so that no later one stops to compile it.
        if not (native.load() and plan.runs > 1 and (guards := self._guards(call, target))):
            return
        given = args[self._dispatcher.spec.is_bare :]
        torch = native.torch_access(sys.modules.get("torch"))
        table = self._table(guards, target, torch, call.names[: len(given)])
        for entry in self._entries:
            entry.use(table)
        key = native.builtin("identify", [table])(*args, **kwargs)
        if key is not None:
            try:
                shortcut = recorder.record(key, call, (*given, *kwargs.values()), table, result)
            except recorder.Unrecordable:
                return
            if len(table.shortcuts) >= PLANS_KEPT:
                table.shortcuts.clear()
            table.shortcuts[key] = shortcut._replace(choice=choice())

    def _guards(self, call: Call, target: str) -> Guards | None:
        """None if calls as things stand must go through Python."""
        seen, variants = Observations(), list(self._dispatcher.variants.values())
        seen.environment(target, self._dispatcher.settings)
        # The pool hands its work to PyTorch's threads once there are any.
        if torch := seen.item(sys.modules, "torch"):
            seen.item(vars(torch.compiler), "_is_compiling_flag")
            seen.call(torch._C._len_torch_dispatch_stack)
            seen.call(torch._C._is_tracing)
            seen.item(vars(torch.autograd.forward_ad), "_current_level")
        try:
            for read in (read for each in variants for read in each.watch.reads):
                seen.read(read)
        except Exception:  # It has changed since the call began.
            return None
        is_current = all(launch.variants in variants for launch in call.plan.launches)
        is_current &= not any(each.watch.changed() for each in variants)
        is_current &= self._dispatcher.settings == current_settings()
        is_allowed = self._observe(seen) and launch_target() == target and not is_tracing()
        return seen.guards if is_current and is_allowed else None

    def _table(
        self, guards: Guards, target: str, torch: Torch, positional: tuple[str, ...]
    ) -> Table:
        """With the shortcuts of the last one, if their fingerprints still mean the same."""
        spec, variants = self._dispatcher.spec, self._dispatcher.variants
        unread = self._dispatcher.unread - self._exact
        shortcuts: dict[bytes, Shortcut] = {}
        last, recorded_from, last_target = self._latest or (None, None, None)
        if last and recorded_from is variants and (last.unread, last_target) == (unread, target):
            shorter, longer = sorted((last.positional, positional), key=len)
            if longer[: len(shorter)] == shorter:
                shortcuts, positional = last.shortcuts, longer
        is_raw = any(
            variants[step.kernel].kernel.language == "python"
            or any(parameter.kind == "pointer" for parameter in step.kernel.parameters)
            for step in spec.steps
        )
        ignores_autograd = self._dispatcher.ignores_autograd
        recent: list[Shortcut | None] = [None]
        table = Table(
            *(shortcuts, recent, guards, spec.is_bare, ignores_autograd, is_raw, positional),
            *(unread, np.ndarray, NUMPY_INTEGERS, NUMPY_FLOATS, torch, as_grid),
        )
        self._latest = table, variants, target
        return table
