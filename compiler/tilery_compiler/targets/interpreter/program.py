"""Executes ops. Every value is a NumPy array of its type and shape, and is never written to."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.spin_loops import SpinLoop, spin_loops
from tilery_compiler.backend import Argument, BoundedPointer, Grid, assertion_failure, show
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.ir import numerics, ops
from tilery_compiler.ir.core import Block, Function, OpDef, Operation, Value
from tilery_compiler.ir.types import F64, Array
from tilery_compiler.passes.arrays import with_pointers
from tilery_compiler.passes.refusals import refuse_assembly
from tilery_compiler.progress import (
    MOST_RESIDENT,
    Coroutine,
    deadlock,
    deadlock_seconds,
    run_in_turns,
)
from tilery_compiler.targets.interpreter import breakpoints, combining
from tilery_compiler.targets.interpreter.memory import ACCESSES, AddressSpace
from tilery_compiler.targets.interpreter.overflow import Overflows
from tilery_compiler.targets.interpreter.races import RaceDetector, Sharing

#: Called after each op outside the regions of `reduce` and `scan`. The op's operands and results,
#: and all else in scope, are in `program.values`.
Observer: TypeAlias = Callable[["Program", Operation], None]

_Handler: TypeAlias = Callable[["Program", Operation, list[Array]], Sequence[Array]]
#: Pauses as a `Coroutine` does, and gives results.
_Steps: TypeAlias = Generator[KernelError | None, None, Sequence[Array]]
_Externs: TypeAlias = Mapping[Operation, Callable[[Sequence[Array]], Array]]


class Interpreter:
    def __init__(
        self, function: Function, observe: Observer | None = None, extern_libs: Sequence[bytes] = ()
    ) -> None:
        refuse_assembly(function)
        self._function = function = with_pointers(function)
        self._externs: _Externs = {}
        if calls := [op for op in function.body.walk() if op.kind is ops.EXTERN]:
            from tilery_compiler.targets.interpreter.extern import ExternCall

            self._externs = {op: ExternCall(op, extern_libs) for op in calls}
        self._observe = observe
        analysis = MemoryAnalysis(function)
        self._origins = analysis.origins
        self._sharing = Sharing.of(function, analysis)
        self._spin_loops = spin_loops(function)

    def launch(
        self,
        grid: Grid,
        arguments: Sequence[Argument],
        *,
        seed: int | None = None,
        strict: bool = False,
        programs: Sequence[Grid] | None = None,
    ) -> None:
        """`seed` shuffles the programs. `strict` also refuses what is safe but surely a mistake.

        With `programs`, only those of the grid run.
        """
        given = dict(zip(self._function.params, arguments, strict=True))
        memories = {param: arg for param, arg in given.items() if isinstance(arg, BoundedPointer)}
        races = RaceDetector(self._sharing, memories) if strict else None
        space = AddressSpace(memories, self._origins, races)
        width, height, _ = grid

        def run(number: int) -> Coroutine:
            place = number % width, number // width % height, number // (width * height)
            program = Program(place, grid, space, self._externs, self._observe)
            program.spin_loops = self._spin_loops
            if races:
                races.begin(place)
                program.overflows = Overflows()
            for pause in program.run(self._function.body, params):
                known = races.known if races else 0
                yield pause
                if races:
                    races.begin(place, known)

        # Programs that wait start in order, as on a GPU: not all may fit at once.
        order = _order(math.prod(grid), None if self._spin_loops else seed)
        if programs is not None:
            order = (x + width * (y + height * z) for x, y, z in programs)
        # `tilery test` counts overflows, by NumPy's callback.
        with np.errstate(all="ignore", over="call" if np.geterr()["over"] == "call" else None):
            params = [_scalar(param, argument) for param, argument in given.items()]
            run_in_turns(map(run, order), MOST_RESIDENT, deadlock_seconds())


def _order(count: int, seed: int | None) -> Iterator[int]:
    """Shuffles as it goes, so that a huge grid whose first program fails costs nothing."""
    if seed is None:
        yield from range(count)
        return
    rng, moved = random.Random(seed), dict[int, int]()
    for done in range(count):
        pick = rng.randrange(done, count)
        yield moved.get(pick, pick)
        moved[pick] = moved.pop(done, done)


def _scalar(param: Value, argument: Argument) -> Array:
    if isinstance(argument, BoundedPointer):
        return np.array(argument.address, np.uint64)
    if param.element.kind == "float":
        return numerics.cast(np.array(argument, np.float64), F64, param.dtype)
    return np.array(argument, param.element.numpy)


class Program:
    """One run of a kernel's body, at `place` in the grid."""

    def __init__(
        self,
        place: Grid,
        grid: Grid,
        space: AddressSpace,
        externs: _Externs,
        observe: Observer | None,
    ) -> None:
        self.place = place
        self.grid = grid
        self.space = space
        self.externs = externs
        self.values: dict[Value, Array] = {}
        self.overflows: Overflows | None = None
        self.spin_loops: Mapping[Operation, SpinLoop] = {}
        #: For each spin loop that is running, what its present trip has read.
        self.polls: dict[SpinLoop, list[bytes]] = {}
        self._observe = observe

    def run(self, block: Block, params: Sequence[Array] = ()) -> _Steps:
        values = self.values
        values.update(zip(block.params, params, strict=True))
        for op in block.ops:
            args = [values[arg] for arg in op.args]
            if op.kind.evaluate:
                values[op.result] = result = np.asarray(op.kind.evaluate(op, args))
                if self.overflows:
                    self.overflows.follow(op, args, result)
            else:
                if control := _CONTROL.get(op.kind):
                    results = yield from control(self, op, args)
                else:
                    results = _HANDLERS[op.kind](self, op, args)
                values.update(zip(op.results, map(np.asarray, results), strict=True))
            if self._observe:
                self._observe(self, op)
        return [values[result] for result in block.results]

    def combiner(self, op: Operation) -> combining.Combine:
        """The region of a `reduce` or `scan`, as a function of whole arrays of lanes."""
        unobserved = Program(self.place, self.grid, self.space, self.externs, None)
        unobserved.values = self.values
        (region,) = op.regions
        return combining.over_lanes(region, lambda params: _result(unobserved.run(region, params)))


def _result(steps: _Steps) -> list[Array]:
    """Of a region without spin loops."""
    try:
        next(steps)
    except StopIteration as end:
        return list(end.value)
    raise AssertionError("a combiner has paused")


def _if(program: Program, op: Operation, args: list[Array]) -> _Steps:
    (condition,), (then, otherwise) = args, op.regions
    if not condition.ndim:
        return (yield from program.run(then if condition else otherwise))
    # A combiner is running on many lanes at once. It is pure, so both sides may run.
    sides = zip(_result(program.run(then)), _result(program.run(otherwise)), strict=True)
    return [np.where(condition, first, second) for first, second in sides]


def _for(program: Program, op: Operation, args: list[Array]) -> _Steps:
    (start, stop, step), carried = map(int, args[:3]), args[3:]
    for index in range(start, stop, step) if step else ():
        carried = [
            *(yield from program.run(op.regions[0], [np.array(index, args[0].dtype), *carried]))
        ]
    return carried


def _while(program: Program, op: Operation, args: list[Array]) -> _Steps:
    (again, *carried), loop, last = args, program.spin_loops.get(op), None
    while again:
        if loop:
            program.polls[loop] = seen = list[bytes]()
        again, *carried = yield from program.run(op.regions[0], carried)
        if loop:
            del program.polls[loop]
            seen += (program.values[param].tobytes() for param in loop.carried)
            if again:
                yield deadlock(op.span, program.place) if seen == last else None
            last = seen
    return carried


def _assert(program: Program, op: Operation, args: list[Array]) -> Sequence[Array]:
    if not args[0]:
        raise assertion_failure(op.attrs["message"], op.span, program.place)
    return []


def _print(program: Program, op: Operation, args: list[Array]) -> Sequence[Array]:
    show(op.attrs["prefix"], args, program.place, hex=op.attrs["hex"])
    return []


def _breakpoint(program: Program, op: Operation, args: list[Array]) -> Sequence[Array]:
    breakpoints.stop(op, args, program.place, program.space.memories)
    return []


def _access(program: Program, op: Operation, args: list[Array]) -> Sequence[Array]:
    wrapped = program.overflows.of(args[0]) if program.overflows else None
    cells = program.space.reach(op, args, program.place, wrapped)
    results = ACCESSES[op.kind](op, cells, *args[1:])
    for loop, seen in program.polls.items():
        if results and op.result in loop.polled:
            seen.append(results[0].tobytes())
    return results


_CONTROL: dict[OpDef, Callable[[Program, Operation, list[Array]], _Steps]] = {
    ops.CALL: lambda program, op, _: program.run(op.regions[0]),
    ops.IF: _if,
    ops.FOR: _for,
    ops.WHILE: _while,
}

#: The other ops that have no `evaluate`.
_HANDLERS: dict[OpDef, _Handler] = {
    ops.PROGRAM_ID: lambda program, op, _: [np.array(program.place[op.attrs["axis"]], np.int32)],
    ops.NUM_PROGRAMS: lambda program, op, _: [np.array(program.grid[op.attrs["axis"]], np.int32)],
    ops.EXTERN: lambda program, op, args: [program.externs[op](args)],
    ops.REDUCE: lambda program, op, args: combining.reduce(
        args, op.attrs["axis"], program.combiner(op)
    ),
    ops.SCAN: lambda program, op, args: combining.scan(
        args, op.attrs["axis"], program.combiner(op)
    ),
    ops.BARRIER: lambda *_: [],
    ops.PREFETCH: lambda *_: [],
    ops.ASSERT: _assert,
    ops.PRINT: _print,
    ops.BREAKPOINT: _breakpoint,
    **dict.fromkeys(ACCESSES, _access),
}
