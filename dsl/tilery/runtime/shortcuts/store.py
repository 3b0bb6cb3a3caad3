"""The shortcuts of one kernel or op."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.runtime.dispatch import PLANS_KEPT, Call, Dispatcher
from tilery.runtime.shortcuts.guards import Observations
from tilery.runtime.shortcuts.records import Guards, Shortcut, Table, Torch
from tilery.runtime.targets import launch_target
from tilery.runtime.values import as_grid

#: Where recording keeps being of no use, a plan tries it only once in this many runs.
_PATIENCE = 64


class Shortcuts:
    """`call` stands for `slow`, which must run the call in Python and then tell `learn`.

    `observe` notes what else `slow` depends on, and says whether it now allows a shortcut.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        slow: Callable[..., Any],
        observe: Callable[[Observations], bool] = lambda _: True,
    ) -> None:
        self._dispatcher, self._slow, self._observe = dispatcher, slow, observe
        self.call: Callable[..., Any] = self._call_early
        #: The `self` of the builtins, once there are any.
        self._held: list[Any] = []
        #: Those that the shortcuts in the table were recorded from.
        self._variants: object = None

    def __len__(self) -> int:
        return len(self._held[0].shortcuts) if self._held else 0

    def _call_early(self, /, *args: Any, **kwargs: Any) -> Any:
        """A caller may keep it, and then gains from the builtin too."""
        return (self.call if self._held else self._slow)(*args, **kwargs)

    def learn(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], result: object = None
    ) -> None:
        """Records a plan from its second run on. `args` and `kwargs` are those that `slow` got."""
        plan = call.plan
        plan.runs += 1
        is_due = plan.runs < _PATIENCE or plan.runs % _PATIENCE == 0
        if not is_due or launch_target() != "cpu" or any(a.target != "cpu" for a in plan.launches):
            return
        from tilery.runtime.shortcuts import native, recorder

        # Loaded on the first run all the same, so that no later one stops to compile it.
        if not (native.load() and plan.runs > 1 and (guards := self._guards(call))):
            return
        given = args[self._dispatcher.spec.is_bare :]
        torch = native.torch_access(sys.modules.get("torch"))
        table = self._table(guards, torch, call.names[: len(given)])
        if not self._held:
            held = [table, self._slow]
            self.call, self._held = native.builtin("call", held), held
        self._held[0] = table
        key = native.builtin("identify", [table])(*args, **kwargs)
        if key is not None and key not in table.shortcuts:
            try:
                shortcut = recorder.record(call, (*given, *kwargs.values()), table, result)
            except recorder.Unrecordable:
                return
            if len(table.shortcuts) >= PLANS_KEPT:
                table.shortcuts.clear()
            table.shortcuts[key] = shortcut

    def _guards(self, call: Call) -> Guards | None:
        """None if calls as things stand must go through Python."""
        seen, variants = Observations(), list(self._dispatcher.variants.values())
        seen.target()
        # The pool hands its work to PyTorch's threads once there are any.
        seen.item(sys.modules, "torch")
        try:
            for read in (read for each in variants for read in each.watch.reads):
                seen.read(read)
        except Exception:  # It has changed since the call began.
            return None
        is_current = all(launch.variants in variants for launch in call.plan.launches)
        is_current &= not any(each.watch.changed() for each in variants)
        is_allowed = self._observe(seen) and launch_target() == "cpu"
        return seen.guards if is_current and is_allowed else None

    def _table(self, guards: Guards, torch: Torch, positional: tuple[str, ...]) -> Table:
        """With the shortcuts of the last one, if their fingerprints still mean the same."""
        spec, variants = self._dispatcher.spec, self._dispatcher.variants
        unread = self._dispatcher.unread
        shortcuts: dict[bytes, Shortcut] = {}
        if self._held and self._variants is variants and (last := self._held[0]).unread == unread:
            shorter, longer = sorted((last.positional, positional), key=len)
            if longer[: len(shorter)] == shorter:
                shortcuts, positional = last.shortcuts, longer
        self._variants = variants
        is_raw = any(
            variants[step.kernel].kernel.language == "python"
            or any(parameter.kind == "pointer" for parameter in step.kernel.parameters)
            for step in spec.steps
        )
        return Table(
            *(shortcuts, guards, spec.is_bare, is_raw, positional, unread),
            *(np.ndarray, torch, as_grid),
        )
