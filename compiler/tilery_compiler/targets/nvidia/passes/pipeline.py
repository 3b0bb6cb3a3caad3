"""Turns loads into asynchronous copies to shared memory, started some trips before they are needed.

With three stages, each load that lookahead.py has marked gets a buffer of three slots:

    copy trip 0 to slot 0, and trip 1 to slot 1
    for each trip i:
        wait for slot i % 3
        copy trip i + 2, if there is one, to the slot that trip i - 1 used
        use slot i % 3

One barrier, after the wait, serves both for what has arrived and for what may be overwritten. If
the loop only accumulates, its warpgroups run on into the next trip. The copy then comes last, once
the products of trip i - 1 are finished. So it does in a loop like attention's, whose first product
is waited for, and whose later ones run on until the next trip waits for its first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import (
    rewrite,
    rewrite_block,
)
from tilery_compiler.ir.types import BOOL, I32, I64
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia import swizzle
from tilery_compiler.targets.nvidia.layout import TileLayout, axis_bits, log2, row_major
from tilery_compiler.targets.nvidia.passes.builder import LayoutBuilder, rearrangements
from tilery_compiler.targets.nvidia.passes.coalescing import LEAST_COPY_BYTES
from tilery_compiler.targets.nvidia.passes.lookahead import LoopSlice, slice_for
from tilery_compiler.targets.nvidia.passes.overlap import Overlaps, claim_after


def pipeline(function: Function, warps: int, fewer: int) -> None:
    """Each loop gets `fewer` stages than it asks for."""
    b = LayoutBuilder(function, warps)

    def visit_loop(op: Operation) -> list[Value] | None:
        stages = op.attrs.get("stages", 1) - fewer if op.kind is ops.FOR else 1
        loads = list(filter(can_run_ahead, op.regions[0].ops)) if stages > 1 else []
        return _PipelinedLoop(b, op, loads, stages).rewrite() if loads else None

    def visit_tma_load(op: Operation) -> list[Value] | None:
        if op.kind is not gpu.TMA_LOAD:
            return b.from_slot(op)
        stages, first = _StageBuffers(b, [op], Block(), 1), b.const(0, I32)
        stages.copy({}, first, b.const(True, BOOL))
        stages.wait(first, first)
        stages.close()
        return [stages.read(op, first)]

    rewrite(function, b, visit_loop)
    rewrite(function, b, visit_tma_load)


def can_run_ahead(op: Operation) -> bool:
    if not op.attrs.get("ahead"):
        return False
    moved = op.attrs.get("width", 1) * op.result.element.size
    return op.kind is gpu.TMA_LOAD or (op.result.dtype is not BOOL and moved >= LEAST_COPY_BYTES)


class _StageBuffers:
    """A buffer for each of some loads, with what it takes to know when their slots are full."""

    def __init__(
        self, b: LayoutBuilder, loads: Sequence[Operation], users: Block, slots: int
    ) -> None:
        self._b, self._slots = b, slots
        self.buffers = {
            load: b.shared(
                gpu.STAGES, [], load.result.dtype, self._layout(load, users), slots=slots
            )
            for load in loads
        }
        self._copied = [buffer for load, buffer in self.buffers.items() if load.kind is ops.LOAD]
        self._mbarriers = []
        if by_tma := len(loads) - len(self._copied):
            word = row_major((1,))
            self._mbarriers.append(
                b.shared(gpu.MBARRIERS, [], I64, word, slots=slots, count=by_tma)
            )

    def _layout(self, load: Operation, users: Block) -> TileLayout:
        """That of a dot's operand if the copy can fill it, or one that suits the first reader."""
        layouts, shape, size = self._b.layouts, load.result.shape, load.result.element.size
        axis, readers = load.attrs.get("axis", len(shape) - 1), []
        if load.kind is gpu.TMA_LOAD and (banded := swizzle.banded(shape, axis, size)):
            return banded
        vector = axis_bits(shape, axis)[: log2(load.attrs.get("width", 1))]
        for op in (op for op in users.walk() if op.kind is gpu.CONVERT):
            (source, chain), layout = rearrangements(op.result), layouts[op.result]
            if source is load.result:
                for step in chain:
                    layout = layout.before(step)
                if layout.is_shared and swizzle.keeps_whole(layout, vector):
                    return layout
                readers += [] if layout.is_shared else [layout]
        writer = layouts[load.result]
        return swizzle.between(writer, next(iter(readers), writer), axis, size)

    def copy(self, values: Mapping[Value, Value], slot: Value, is_valid: Value) -> None:
        """Starts the copies, with `values` in place of the loads' operands."""
        b, span = self._b, self._b.span
        for load, buffer in self.buffers.items():
            b.span, args = load.span, [values.get(arg, arg) for arg in load.args]
            attrs = {key: load.attrs[key] for key in ("axis", "width", "map") if key in load.attrs}
            if load.kind is ops.LOAD:
                b.op(gpu.COPY, [*args[:2], buffer, slot, is_valid], **attrs)
            else:
                b.op(gpu.TMA_COPY, [*self._mbarriers, buffer, slot, is_valid, *args], **attrs)
        b.span = span
        if self._copied:
            b.op(gpu.COMMIT)

    def wait(self, slot: Value, phase: Value) -> None:
        if self._copied:
            self._b.op(gpu.WAIT, self._copied, pending=self._slots - 2)
        for mbarriers in self._mbarriers:
            self._b.op(gpu.MBARRIER_WAIT, [mbarriers, slot, phase])

    def read(self, load: Operation, slot: Value) -> Value:
        b, buffer = self._b, self.buffers[load]
        view = b.shared(gpu.SLOT, [buffer, slot], buffer.dtype, b.layouts[buffer])
        return b.tile(gpu.CONVERT, [view], b.layouts[load.result])

    def close(self) -> None:
        """Every copy that was started has been waited for."""
        for mbarriers in self._mbarriers:
            self._b.op(gpu.DISCARD, [mbarriers])


class _PipelinedLoop:
    def __init__(
        self, b: LayoutBuilder, loop: Operation, loads: Sequence[Operation], stages: int
    ) -> None:
        self._b, self._loop, self._body, self._ahead = b, loop, loop.regions[0], stages - 1
        self._step = int(constant(loop["step"]) or 0)
        needed = slice_for(loop, (arg for load in loads for arg in load.args))
        # The body's ops are about to get other operands.
        self._slice = LoopSlice([replace(op) for op in needed.ops], needed.carried)
        self._stages = _StageBuffers(b, [replace(load) for load in loads], self._body, stages)
        self._loads = dict(zip(loads, self._stages.buffers, strict=True))

    def rewrite(self) -> list[Value]:
        b, loop, body, ahead = self._b, self._loop, self._body, self._ahead
        results, first_state, limit = list(loop.results), *self._fill()
        own = [b.const(number, I32) for number in (0, ahead, 0)]
        params = [Value(value.type) for value in (*own, *first_state)]
        slot, free, phase, *state = params

        def visit(op: Operation) -> list[Value] | None:
            if op in self._loads:
                return [self._stages.read(self._loads[op], slot)]
            return b.from_slot(op)

        rewrite_block(body, b, visit, {})
        b.span, overlaps = loop.span, Overlaps(loop, b.layouts, b.uses)
        running = accumulations = overlaps.accumulations()
        # With two stages, a copy that came last would be waited for at once.
        if not running and ahead > 1 and (running := overlaps.after_first()):
            claim_after(b, body, overlaps.dots[0], running)
        work, body.ops = body.ops, []
        with b.inside(body):
            self._stages.wait(slot, phase)
            body.ops += work if running else []
            if accumulations:
                b.op(gpu.FINISH, list(self._stages.buffers.values()), pending=len(running))
            index = body.params[0]
            later = b.apply(ops.ADD, index, ahead * self._step)
            state = self._produce(later, state, free, b.apply(ops.LT, index, limit))
            body.ops += [] if running else work
            wraps = b.apply(ops.EQ, slot, ahead)
            following = b.apply(ops.SELECT, wraps, 0, b.apply(ops.ADD, slot, 1))
            body.results += following, slot, b.apply(ops.XOR, phase, b.cast(wraps, I32)), *state
        body.params += params
        loop.args += *own, *first_state
        loop.results = [*results, *(Value(param.type, loop) for param in params)]
        b.append(loop)
        for dot, _ in running:
            dot.attrs["in_flight"] = True
            read = [gpu.owner(arg).result for arg in dot.args[:2] if b.layouts[arg].is_shared]
            b.op(gpu.FINISH, read, pending=0)
        self._stages.close()
        return results

    def _fill(self) -> tuple[list[Value], Value]:
        """Starts the first copies. Gives their state, and the index from which on none is left."""
        b, start, step = self._b, self._loop["start"], self._step
        distance = b.distance(self._loop)
        state = [first for first, _, _ in self._slice.carried]
        for trip in range(self._ahead):
            index, exists = (
                b.apply(ops.ADD, start, trip * step),
                b.apply(ops.LT, trip * step, distance),
            )
            state = self._produce(index, state, b.const(trip, I32), exists)
        return state, b.stop_before(self._loop, self._ahead * step, distance)

    def _produce(self, index: Value, state: list[Value], slot: Value, exists: Value) -> list[Value]:
        """Starts the copies of one trip, and gives the state of the next."""
        b, carried, span = self._b, self._slice.carried, self._b.span
        values = dict(zip((param for _, param, _ in carried), state, strict=True))
        values[self._body.params[0]] = index
        for op in self._slice.ops:
            b.span, args = op.span, [values.get(arg, arg) for arg in op.args]
            if op.kind is ops.LOAD:
                args[1] = self._only_if(exists, args[1], b.layouts[op.result])
            values[op.result] = b.emit(op.kind, *args, **op.attrs)
        b.span = span
        self._stages.copy(values, slot, exists)
        return [values.get(following, following) for _, _, following in carried]

    def _only_if(self, condition: Value, mask: Value, layout: TileLayout) -> Value:
        b = self._b
        if not mask.shape:
            return b.emit(ops.AND, mask, condition)
        stretched = b.tile(ops.BROADCAST, [condition], layout, shape=mask.shape)
        return b.tile(ops.AND, [mask, stretched], layout)
