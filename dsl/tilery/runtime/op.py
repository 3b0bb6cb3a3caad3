"""A spec, as a function of arrays."""

from __future__ import annotations

import importlib
import os
import uuid
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tilery.arrays.tracing import is_autocasting, is_tracing, needs_pytorch
from tilery.launch.dispatch import Dispatcher
from tilery.launch.native.store import Entry, Shortcuts, is_under_dynamo
from tilery.plan.plan import Plan
from tilery.runtime import interception
from tilery.runtime.launch_hooks import announced, has_hooks, stays_without_hooks
from tilery.specfile.library import library_specs
from tilery.specfile.model import Spec
from tilery.specfile.origins import Embedded, Origin
from tilery.specfile.reader import load_spec
from tilery_compiler.cache import digest
from tilery_compiler.diagnostics import CallError


class Op:
    """Takes its inputs in declared order, and outputs, sizes, types and constants by keyword.

    Returns its `out` arrays: one, a tuple of several, or None.
    """

    def __init__(
        self,
        spec: Spec,
        path: Path | None = None,
        texts: Mapping[str, str] = {},
        kernel: str | None = None,
    ) -> None:
        """`path`, `texts` and `kernel` are what `load_op` read the spec from."""
        self.__name__ = spec.name
        self.__doc__ = f"{spec.name}{spec.signature}\n\n{spec.doc}".rstrip()
        self.dispatcher = Dispatcher(spec)
        self._path, self._texts, self._kernel = path, texts, kernel
        self._backward_ops: dict[object, Op] = {}
        self._shortcuts = Shortcuts(self.dispatcher, stays_without_hooks)
        # Both replay a recorded call. Failing that, only the first asks if PyTorch must see it.
        self._called, self._direct = map(self._shortcuts.entry, (self._call, self._run_planned))

    def __repr__(self) -> str:
        return f"<Op {self.__name__}{self.dispatcher.spec.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_under_dynamo():
            return self._call(*args, **kwargs)
        return self._called.call(*args, **kwargs)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return interception.interceptor.traced_call(self, args, kwargs)
        if is_autocasting() and self.dispatcher.spec.is_declared:
            args, kwargs = (), interception.interceptor.autocast(self, args, kwargs)
        if needs_pytorch((*args, *kwargs.values())):
            return self._eager(args, kwargs)
        return self._run_planned(*args, **kwargs)

    def vjp(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., dict[str, Any]]]:
        """Calls the op, and gives its results with their pullback. PyTorch is not involved.

        `pullback(*gradients, wrt=None)` takes the gradient of each float result, and gives those of
        the float arrays by name, or of those that `wrt` names. It reads the arguments and results.
        """
        from tilery.runtime.pullbacks import Pullback

        spec, named = self.dispatcher.spec, self.dispatcher.by_name(args, kwargs)
        known = self.dispatcher.prepare(args, kwargs).plan.known
        results = self.run_directly(args, kwargs)
        scope = known | named | spec.signature.named_outputs(results)
        return results, Pullback(spec, scope, self._backward_op)

    def _backward_op(self, key: object, spec: Callable[[], Spec]) -> Op:
        return self._backward_ops.get(key) or self._backward_ops.setdefault(key, Op(spec()))

    @cached_property
    def _eager(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        return interception.interceptor.eager(self)

    def run_directly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call itself, unseen by PyTorch's dispatcher."""
        return self._direct.call(*args, **kwargs)

    def replay_entry(self, otherwise: Callable[..., Any]) -> Entry:
        """Its `call` repeats a call that has been recorded, and hands any other to `otherwise`."""
        return self._shortcuts.entry(otherwise)

    def _run_planned(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.dispatcher.prepare(args, kwargs)
        if has_hooks():
            with announced(partial(self._launch_facts, call.plan, kwargs)):
                call.run()
        else:
            call.run()
        self._shortcuts.learn(call, args, kwargs)
        results = call.results()
        return results[0] if len(results) == 1 else tuple(results) or None

    def _launch_facts(self, plan: Plan, kwargs: dict[str, Any]) -> dict[str, Any]:
        grid = plan.launches[0].grid if len(plan.launches) == 1 else None
        return {"name": self.__name__, "grid": grid, "stream": kwargs.get("stream")}

    def __reduce__(self) -> tuple[Any, ...]:
        """One of the library's is pickled by its name, and any other with its files."""
        if self._path is None:
            raise CallError("unpicklable", f"`{self.__name__}` was not loaded from a file")
        if self._is_in_library:
            return _unpickle, (self._path.stem, None)
        return _unpickle, (str(self._path), dict(self._texts), *filter(None, [self._kernel]))

    def __deepcopy__(self, memo: object) -> Op:
        return self

    @property
    def _is_in_library(self) -> bool:
        return self._path in library_specs().values()

    @cached_property
    def unique_name(self) -> str:
        """No different op has it, and an op from the same files has it in every process."""
        if self._path is None:
            return f"{self.__name__}_{uuid.uuid4().hex}"
        if self._is_in_library:
            return self.__name__
        texts = [text for name, text in self._texts.items() if not name.endswith(".json")]
        # What a Python file imports is not among the texts, so its place stands for that.
        places = [os.path.abspath(name) for name in self._texts if name.endswith(".py")]
        return f"{self.__name__}_{digest(*texts, *places)[:12]}"


def load_op(
    path: str | os.PathLike[str], origin: Origin | None = None, kernel: str | None = None
) -> Op:
    origin = origin or Origin()
    return Op(load_spec(path, origin, kernel), Path(path), origin.texts, kernel)


def _unpickle(name: str, texts: Mapping[str, str] | None, kernel: str | None = None) -> Op:
    """Saved models name this function, so it keeps its module, its name and its arguments."""
    if texts is not None:
        return load_op(name, Embedded(texts), kernel)
    op: Op = getattr(importlib.import_module("tilery.ops"), name)
    return op
