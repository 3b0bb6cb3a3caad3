"""Runs some programs of one call in the interpreter, to see a counterexample happen.

Arrays are mapped and not touched, so a huge one costs only the pages that those programs reach.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np

from tilery.plan.scope import View
from tilery.tools.proofs.calls import SymbolicLaunch
from tilery.tools.proofs.kernels import function_of
from tilery_compiler.backend import BoundedPointer, Grid
from tilery_compiler.backend.target import target_named
from tilery_compiler.checking.arrays import ArrayMemory
from tilery_compiler.diagnostics import Diagnostic, KernelError, TileryError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import Array
from tilery_compiler.system import HOST

#: A replay gives up after so many ops, with one more for each few thousand lanes.
_MOST_STEPS, _LANES_IN_A_STEP = 400_000, 2048
#: The elements at each end of an array that get random values.
_DRAWN = 2**18


class Inconclusive(Exception):
    """The replay could not be made, or took too long."""


class Replay:
    def __init__(self) -> None:
        self._arrays: dict[int, Array] = {}
        self._steps = 0

    def fault(self, launch: SymbolicLaunch, programs: Sequence[Grid]) -> Diagnostic | None:
        """The first mistake that the interpreter finds."""
        try:
            self._run(launch, programs, lambda *_: None, is_strict=True)
        except KernelError as error:
            return error.diagnostic
        return None

    def written(self, launch: SymbolicLaunch, programs: Sequence[Grid], view: View) -> list[Array]:
        """The offsets of the elements of `view` that the programs write."""
        start, offsets = np.uint64(self._array(view).ctypes.data), []

        def watch(program: Any, op: Operation) -> None:
            if op.kind in ops.WRITERS:
                addresses = np.asarray(program.values[op["pointers"]][program.values[op["mask"]]])
                offsets.append(((addresses - start) // view.layout.dtype.size).view(np.int64))

        try:
            self._run(launch, programs, watch, is_strict=False)
        except KernelError:
            raise Inconclusive from None
        return offsets

    def _run(
        self,
        launch: SymbolicLaunch,
        programs: Sequence[Grid],
        watch: Callable[[Any, Operation], None],
        *,
        is_strict: bool,
    ) -> None:
        def observe(program: Any, op: Operation) -> None:
            self._steps += 1 + sum(x.type.count for x in op.results) // _LANES_IN_A_STEP
            if self._steps > _MOST_STEPS:
                raise Inconclusive
            watch(program, op)

        arguments = list(launch.planned.arguments)
        for place, view in launch.views.items():
            array, layout = self._array(view), view.layout
            memory = BoundedPointer(start := array.ctypes.data, start, start + array.nbytes)
            arguments[place] = ArrayMemory.of(memory, layout.dtype, layout.shape, layout.strides)
        target: Any = target_named("interpreter")
        try:
            function = function_of(launch)
            if any(op.kind is ops.BREAKPOINT for op in function.body.walk()):
                raise Inconclusive
            interpreter = target.observed(function, observe)
        except TileryError:
            raise Inconclusive from None
        with redirect_stdout(StringIO()):
            interpreter.launch(launch.planned.grid, arguments, strict=is_strict, programs=programs)

    def _array(self, view: View) -> Array:
        if view.slot not in self._arrays:
            dtype, count = view.layout.dtype, math.prod(view.layout.shape)
            array = np.frombuffer(_mapped(max(count, 1) * dtype.size), dtype.numpy)[:count]
            rng = np.random.default_rng(view.slot)
            for part in (array[:_DRAWN], array[-_DRAWN:]):
                size = part.size
                part[:] = rng.uniform(1, 2, size) if dtype.is_float else rng.integers(0, 10, size)
            self._arrays[view.slot] = array
        return self._arrays[view.slot]


def _mapped(size: int) -> mmap.mmap:
    try:
        return HOST.zeros(size)
    except (OSError, OverflowError):
        raise Inconclusive from None
