"""A spec, as a function of arrays."""

from __future__ import annotations

from typing import Any

from tilery.runtime.arrays import NUMPY
from tilery.runtime.dispatch import Dispatcher
from tilery.specfile.model import Spec


class Op:
    """Takes its inputs in declared order, and outputs, sizes, types and constants by keyword.

    Returns its `out` arrays: one, a tuple of several, or None.
    """

    def __init__(self, spec: Spec) -> None:
        self.__name__ = spec.name
        self.__doc__ = f"{spec.name}{spec.signature}\n\n{spec.doc}".rstrip()
        self._dispatcher = Dispatcher(spec)

    def __repr__(self) -> str:
        return f"<Op {self.__name__}{self._dispatcher.spec.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _, values, frame, plan = self._dispatcher.prepare(args, kwargs)
        kinds, handles, _ = frame
        kind, like = NUMPY, None
        if plan.first_array is not None:
            kind, like = kinds[plan.first_array], values[plan.first_array]
        plan.run(frame, kind)
        passed = len(values)
        for slot in plan.written:
            if slot < passed:
                kinds[slot].note_written(handles[slot])
        results = [
            None
            if slot is None
            else values[slot]
            if slot < passed
            else kind.export(handles[slot], like)
            for slot in plan.results
        ]
        return results[0] if len(results) == 1 else tuple(results) or None
