"""The shortcuts of one kernel or op: its recorded calls, which native code replays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from tilery.arrays.kinds import AddressKind
from tilery.arrays.tracing import is_tracing
from tilery.launch.dispatch import PLANS_KEPT, Call, Dispatcher
from tilery.launch.native.guards import Observations, environment
from tilery.launch.native.records import Choice, Guards, Shortcut, ShortcutTable, Torch
from tilery.plan.settings import current_settings, launch_target
from tilery.plan.targets import chosen
from tilery_compiler.backend.native import NeedsPython

#: Once recording a plan has failed to spare Python so many runs, it is tried only this seldom.
_RETRY_INTERVAL = 64


def is_under_dynamo() -> bool:
    """False, but Dynamo inlines `is_tracing` for it, and so never reaches the native builtin."""
    return False


vars(is_under_dynamo)["_torchdynamo_inline"] = is_tracing


class Entry:
    """`call` replays a shortcut if there is one, and otherwise is `slow`."""

    def __init__(self, slow: Callable[..., Any]) -> None:
        self.call: Callable[..., Any] = self._call_early
        #: The `self` of the builtin: the table, once there is one, and `slow`.
        self.held: list[Any] = [None, slow]

    def _call_early(self, /, *args: Any, **kwargs: Any) -> Any:
        """`call`, until there is a builtin. A caller that has kept it is passed on to that."""
        return (self.held[1] if self.held[0] is None else self.call)(*args, **kwargs)

    def use(self, table: ShortcutTable) -> None:
        from tilery.launch.native.loader import builtin

        if self.held[0] is None:
            held = [table, self.held[1]]
            self.call, self.held = builtin("call", held), held
        self.held[0] = table


class Shortcuts:
    """The recorded calls of one dispatcher.

    `observe` notes what else a call depends on, and says whether that now allows a shortcut.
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
        self._latest: tuple[ShortcutTable, object, str] | None = None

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
        if plan.runs < _RETRY_INTERVAL or plan.runs % _RETRY_INTERVAL == 0:
            try:
                self._record(call, args, kwargs, result, choice)
            except NeedsPython as reason:
                # Nobody can be listening before `logging` is imported, which takes milliseconds.
                if logging := sys.modules.get("logging"):
                    name = self._dispatcher.spec.name
                    logging.getLogger("tilery").debug("`%s` runs in Python: %s", name, reason)

    def _record(
        self,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: object,
        choice: Callable[[], Choice],
    ) -> None:
        from tilery.launch.native import loader, recorder

        launches = recorder.native_launches(call)
        # Loaded on the first run all the same, so that no later one stops to compile it.
        if not loader.load():
            raise NeedsPython("native code needs CPython with its GIL, and NumPy 2")
        if call.plan.runs == 1:
            return
        given = args[self._dispatcher.spec.is_bare :]
        table = self._table(call, loader.torch_access(sys.modules.get("torch")), len(given))
        for entry in self._entries:
            entry.use(table)
        if (key := loader.builtin("identify", [table])(*args, **kwargs)) is None:
            raise NeedsPython("an argument is too large, needs a gradient, or is no plain tensor")
        shortcut = recorder.record(key, call, launches, (*given, *kwargs.values()), table, result)
        if len(table.shortcuts) >= PLANS_KEPT:
            table.shortcuts.clear()
        table.shortcuts[key] = shortcut._replace(choice=choice())

    def _guards(self, call: Call, target: str) -> Guards:
        seen, variants = Observations(), list(self._dispatcher.variants.values())
        seen.call(chosen.get)
        # The pool hands its work to PyTorch's threads once there are any.
        if torch := seen.item(sys.modules, "torch"):
            seen.item(vars(torch.compiler), "_is_compiling_flag")
            seen.call(torch._C._len_torch_dispatch_stack)
            seen.call(torch._C._is_tracing)
            seen.item(vars(torch.autograd.forward_ad), "_current_level")
        launched = (launch.variants for launch in call.plan.launches)
        is_current = all(each in variants for each in launched if each.origin is each.kernel)
        try:
            for read in (read for each in variants for read in each.watch.reads):
                seen.read(read)
        except Exception:  # It has gone since the call began.
            is_current = False
        if not self._observe(seen) or is_tracing():
            raise NeedsPython("a hook, a replaced `run` or PyTorch must see it")
        is_current &= not any(each.watch.changed() for each in variants)
        is_current &= self._dispatcher.settings == current_settings()
        if not (is_current and launch_target() == target):
            raise NeedsPython("a setting, or something that it reads, changed while it ran")
        return seen.guards

    def _table(self, call: Call, torch: Torch, by_position: int) -> ShortcutTable:
        """With the shortcuts of the last one, if their fingerprints still mean the same."""
        # Noted before `_guards` checks that they are still those that the call was planned with.
        settings, target = environment(), launch_target()
        guards, positional = self._guards(call, target), call.names[:by_position]
        spec, variants = self._dispatcher.spec, self._dispatcher.variants
        unread = self._dispatcher.unread - self._exact
        shortcuts: dict[bytes, Shortcut] = {}
        last, recorded_from, last_target = self._latest or (None, None, None)
        addresses = set(last.addresses if last else ())
        if last and recorded_from is variants and (last.unread, last_target) == (unread, target):
            shorter, longer = sorted((last.positional, positional), key=len)
            if longer[: len(shorter)] == shorter:
                shortcuts, positional = last.shortcuts, longer
        is_raw = any(
            variants[step.kernel].kernel.language == "python"
            or any(parameter.kind == "pointer" for parameter in step.kernel.parameters)
            for step in spec.steps
        )
        if is_raw and spec.is_bare:
            arrays = zip(call.values, call.frame.kinds, strict=False)
            addresses |= {type(value) for value, kind in arrays if isinstance(kind, AddressKind)}
        table = ShortcutTable(
            shortcuts=shortcuts,
            recent=[None],
            guards=guards,
            environment=settings,
            is_bare=spec.is_bare,
            ignores_autograd=self._dispatcher.ignores_autograd,
            is_raw=is_raw,
            positional=positional,
            unread=unread,
            torch=torch,
            addresses=frozenset(addresses),
        )
        self._latest = table, variants, target
        return table
