"""Keeps the tensor cores busy in the loops of consumer warps, by waiting for products later.

The products that overlap.py finds run on into the next trip, which then frees their slots. But in a
loop of two, like attention's, the second is put off by a trip if there are registers for that. It
then runs beside the work that lies between them, such as a softmax:

    s = first(0); p = between(s)
    for each later trip i:
        start s = first(i); start total = second(i - 1, p)
        wait for s; p = between(s)
        wait for total, and do what needs it
    total = second(last, p)
"""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Effect, Function, Operation, Value
from tilery_compiler.ir.rewrite import copy_block, inputs, rewrite
from tilery_compiler.ir.types import BOOL, F32, I32
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia.passes.builder import LayoutBuilder
from tilery_compiler.targets.nvidia.passes.overlap import InFlightDot, Overlaps, claim_after
from tilery_compiler.targets.nvidia.passes.specialize import taking_of
from tilery_compiler.targets.nvidia.registers import split_registers

#: What a thread needs beside the operands and results of two products.
_SPARE_REGISTERS = 64


def overlap_products(function: Function, warps: int) -> None:
    b = LayoutBuilder(function, warps)

    def visit(loop: Operation) -> list[Value] | None:
        # With one slot, the producer could not fill the next while the last is held.
        if loop.kind is not ops.FOR or not _takes_several_slots(loop):
            return None
        overlaps = Overlaps(loop, b.layouts, b.uses)
        if running := overlaps.accumulations():
            return _run_on(b, loop, running, None)
        if second := overlaps.second_of_two():
            staggered = _StaggeredLoop(b, loop, overlaps.dots[0], second)
            if staggered.is_possible(split_registers(warps).consumer - _SPARE_REGISTERS):
                return staggered.rewrite()
        if running := overlaps.after_first():
            return _run_on(b, loop, running, overlaps.dots[0])
        return None

    rewrite(function, b, visit)


def _takes_several_slots(loop: Operation) -> bool:
    arrivals = (op for op in loop.regions[0].ops if op.kind is gpu.ARRIVE)
    return min((gpu.owner(op["mbarriers"]).attrs["slots"] for op in arrivals), default=0) > 1


def _shared_operands(b: LayoutBuilder, dot: Operation) -> list[Value]:
    return [arg for arg in dot.args[:2] if b.layouts[arg].is_shared]


def _slots_read(dot: Operation) -> list[Value]:
    return [view["slot"] for arg in dot.args[:2] if (view := made_by(arg, gpu.SLOT))]


def _run_on(
    b: LayoutBuilder, loop: Operation, running: Sequence[InFlightDot], until: Operation | None
) -> list[Value]:
    """Products run on `until` the next trip has waited for a dot, or else has started its own."""
    (body,), results = loop.regions, list(loop.results)
    slots = {slot for dot, _ in running for slot in _slots_read(dot)}
    late = [op for op in body.ops if op.kind is gpu.ARRIVE and op["slot"] in slots]
    body.ops = [op for op in body.ops if op not in late]
    read = [gpu.owner(arg).result for dot, _ in running for arg in _shared_operands(b, dot)]
    for dot, _ in running:
        dot.attrs["in_flight"] = True

    def free(held: Sequence[Value]) -> None:
        has_run, *slots = held
        for op, slot in zip(late, slots, strict=True):
            b.op(gpu.ARRIVE, [op["mbarriers"], slot, has_run], **op.attrs)

    first = [b.const(False, BOOL), *(b.const(0, I32) for _ in late)]
    params = [Value(value.type) for value in first]
    with b.inside(Block()) as freeing:
        if not until:
            b.op(gpu.FINISH, read, pending=len(running))
        free(params)
    place = body.ops.index(until) + 1 if until else len(body.ops)
    body.ops[place:place] = freeing.ops
    if until:
        claim_after(b, body, until, running)
    body.params += params
    body.results += b.const(True, BOOL), *(op["slot"] for op in late)
    loop.args += first
    loop.results = [*results, *(Value(param.type, loop) for param in params)]
    b.append(loop)
    b.op(gpu.FINISH, read, pending=0)
    free(loop.results[len(results) :])
    return results


class _StaggeredLoop:
    """In place of the second product's result, it carries the operands that are in registers."""

    def __init__(
        self, b: LayoutBuilder, loop: Operation, first: Operation, second: InFlightDot
    ) -> None:
        self._b, self._loop, self._body, self._first = b, loop, loop.regions[0], first
        self._second, self._total = second
        work, slots = self._body.ops, _slots_read(self._second)
        self._held = [arg for arg in self._second.args if not b.layouts[arg].is_shared]
        self._others = [each for each in ops.carried(loop) if each[1] is not self._total]
        #: What is put off with the second product: taking its slots, and freeing them.
        advances = (op for op in work if op.kind is gpu.ADVANCE and op.results[0] in slots)
        self._taking = [each for op in advances for each in taking_of(op, self._body)]
        self._freeing = [op for op in work if op.kind is gpu.ARRIVE and op["slot"] in slots]
        put_off = {*self._taking, self._second, *self._freeing}
        # A view of an outer slot has no wait, and is made again where it is needed.
        views = (made_by(arg, gpu.SLOT) for arg in self._second.args[:2])
        self._views = [op for op in views if op and op in work and op not in put_off]
        rest = [op for op in work if op not in put_off]
        self._before, self._beside = rest[: rest.index(first)], rest[rest.index(first) + 1 :]
        self._after = self._needing_its_registers()
        self._beside = [op for op in self._beside if op not in self._after]

    def _needing_its_registers(self) -> list[Operation]:
        """The ops that use the second product's result, or overwrite its operands."""
        found, tainted = [], {self._total}
        for op in self._beside:
            is_operand = any(x in self._held and self._b.uses[x] == 1 for x in op.results)
            if (is_operand and op.effect is Effect.PURE) or not tainted.isdisjoint(inputs(op)):
                found.append(op)
                tainted.update(op.results)
        return found

    def is_possible(self, registers: int) -> bool:
        layouts, taken = self._b.layouts, {x for op in self._taking for x in op.results}
        staying = [*self._before, self._first, *self._beside, *self._after]
        tiles = [self._first.result, *self._held]
        return (
            not any(self._total in inputs(op) for op in (*self._before, self._first))
            and all(taken.isdisjoint(inputs(op)) for op in staying)
            # A tile that is read from a slot must be read before the slot is freed.
            and not any(layouts[x].is_shared for op in self._after for x in inputs(op))
            and all(op.effect is Effect.PURE for op in self._after)
            and sum(len(layouts[x].places) * x.element.size for x in tiles) <= 4 * registers
        )

    def rewrite(self) -> list[Value]:
        b, loop, step = self._b, self._loop, self._loop["step"]
        start, stop = loop.args[:2]
        with b.inside(Block()) as some_trips:
            values = {param: first for first, param, _, _ in ops.carried(loop)}
            values[self._body.params[0]] = start
            self._copy([*self._before, self._first, *self._beside, *self._after], values)
            state = self._state(values)
            limit = b.stop_before(loop, int(constant(step) or 0), b.distance(loop))
            state = b.op(ops.FOR, [start, limit, step, *state], [self._trip(state)], **loop.attrs)
            values, earlier = self._resumed(state)
            self._copy([*self._views, *self._taking, self._second, *self._freeing], earlier)
            values[self._total] = earlier[self._second.result]
            some_trips.results = [values[param] for param in self._body.params[1:]]
        none = Block(results=loop.rest)
        results = b.op(ops.IF, [b.apply(ops.LT, start, stop)], [some_trips, none])
        b.layouts.update((x, b.layouts[y]) for x, y in zip(results, loop.results, strict=True))
        return results

    def _trip(self, state: Sequence[Value]) -> Block:
        b, params = self._b, [Value(x.type) for x in (self._loop["start"], *state)]
        with b.inside(Block(params)) as body:
            values, earlier = self._resumed(params[1:])
            values[self._body.params[0]] = b.apply(ops.ADD, params[0], self._loop["step"])
            self._copy([*self._before, self._first], values)
            self._copy([*self._views, *self._taking, self._second], earlier)
            values[self._first.result] = self._finished(self._first, values, pending=1)
            self._copy(self._beside, values)
            self._keep_above_the_wait(values, earlier)
            values[self._total] = self._finished(self._second, earlier, pending=0)
            self._copy(self._freeing, earlier)
            self._copy(self._after, values)
            body.results = self._state(values)
        return body

    def _keep_above_the_wait(self, values: dict[Value, Value], earlier: dict[Value, Value]) -> None:
        """LLVM would sink the work to its uses, and the assembler lift the wait to the top of its
        basic block. Polling a full mbarrier again takes no time, but ends that block.
        """
        needed = {*self._body.results, *(x for op in self._after for x in inputs(op))}
        made = (x for op in self._beside for x in op.results if x in needed and x.element is F32)
        self._b.op(gpu.PIN, [values[x] for x in made])
        self._copy([op for op in self._taking if op.kind is gpu.MBARRIER_WAIT][:1], earlier)

    def _copy(self, work: list[Operation], values: dict[Value, Value]) -> None:
        self._b.block.ops += copy_block(Block(ops=work), values).ops

    def _finished(self, dot: Operation, values: dict[Value, Value], pending: int) -> Value:
        b, result = self._b, values[dot.result]
        assert result.op is not None
        result.op.attrs["in_flight"] = True
        read = [values.get(arg, arg) for arg in _shared_operands(b, dot)]
        return b.tile(gpu.FINISH, [result, *read], b.layouts[dot.result], pending=pending)

    def _state(self, values: dict[Value, Value]) -> list[Value]:
        handed_on = [*(following for _, _, following, _ in self._others), *self._held]
        return [values.get(value, value) for value in handed_on]

    def _resumed(self, state: Sequence[Value]) -> tuple[dict[Value, Value], dict[Value, Value]]:
        """The values of this trip, and those of the one before."""
        params, count = (param for _, param, _, _ in self._others), len(self._others)
        return (
            dict(zip(params, state[:count], strict=True)),
            dict(zip(self._held, state[count:], strict=True)),
        )
