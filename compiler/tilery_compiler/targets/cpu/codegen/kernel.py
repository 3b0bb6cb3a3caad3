"""Writes a kernel's LLVM module: scalars and control flow here, tiles through sinks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.analysis.spin_loops import spin_loops
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Function, Operation, Value
from tilery_compiler.ir.rewrite import inputs
from tilery_compiler.llvm.emitter import Emitter, Reg, StackVariable
from tilery_compiler.llvm.lines import Lines
from tilery_compiler.llvm.types import from_memory, literal, memory_type, register_type
from tilery_compiler.targets.cpu import ops as cpu
from tilery_compiler.targets.cpu.codegen.combine import combines_vectors, combining_sink
from tilery_compiler.targets.cpu.codegen.context import CpuContext, whole_steps
from tilery_compiler.targets.cpu.codegen.dot import emit_product
from tilery_compiler.targets.cpu.codegen.fusion import Fuser
from tilery_compiler.targets.cpu.codegen.grid import GridWalk
from tilery_compiler.targets.cpu.codegen.lanes import Lanes, Position
from tilery_compiler.targets.cpu.codegen.nest import loops_over
from tilery_compiler.targets.cpu.codegen.sinks import (
    AtomicSink,
    CopySink,
    HistogramSink,
    InterleavedStoreSink,
    InterleaveSink,
    KeepSink,
    PrefetchSink,
    StoreSink,
    borrow,
)
from tilery_compiler.targets.cpu.codegen.spinning import Spinner
from tilery_compiler.targets.cpu.codegen.storage import Storage, is_lanewise
from tilery_compiler.targets.cpu.codegen.transpose import emit_transpose
from tilery_compiler.targets.cpu.layout import ScratchBuffer
from tilery_compiler.targets.cpu.machine import AMX, Machine
from tilery_compiler.targets.cpu.manifest import DEADLOCK, ENTRY_SYMBOL, CpuManifest, Slot
from tilery_compiler.targets.cpu.runtime.interrupts import InterruptChecks


def generate(function: Function, machine: Machine, lines: Lines | None = None) -> str:
    return _ModuleWriter(function, machine, lines).module()


class _ModuleWriter:
    def __init__(self, function: Function, machine: Machine, lines: Lines | None) -> None:
        self.function, self.e = function, Emitter(machine.features)
        self.storage = Storage(function, machine)
        self.ctx = CpuContext(self.e, machine, self.storage, self.e.named("%scratch", "ptr"), lines)
        self.fuser = Fuser(self.ctx)
        self.checks = InterruptChecks(self.e, self.e.named("%record", "ptr"))
        self.manifest = CpuManifest([str(param.element) for param in function.params])
        sizes = [self._read_slot(Slot.GRID + axis, "i64") for axis in range(3)]
        self.grid = GridWalk(self.e, function, sizes)
        self._facts = Simplifier(function).facts
        self._spin_loops = spin_loops(function)
        #: Of the spin loops that are being written.
        self._spinners: list[Spinner] = []
        if self._spin_loops:
            self._vote = self.e.allocate("i64")
            self.e.store(self._vote, self.e.const(-1, "i64"))

    def module(self) -> str:
        e = self.e
        arguments = [
            from_memory(self._read_slot(slot, memory_type(param.element)), param.element)
            for slot, param in enumerate(self.function.params, Slot.ARGUMENTS)
        ]
        work = _own_work(self.function.body, self.ctx.machine.lanes)
        if merged := cpu.merged_op(self.function):
            work = work // merged.attrs["most"] + 1
        once, each = self._split_body()
        self._run_region(once, arguments)
        with self.grid.programs(self.checks, work):
            self._run_region(each, [])
        if any(op.kind is cpu.STREAMED for op in self.function.body.walk()):
            e.line("call void @llvm.x86.sse.sfence()")
        self.manifest.instructions = [
            name for name in self.ctx.machine.instructions if name != AMX or self.ctx.uses_amx
        ]
        self.manifest.scratch_bytes, self.manifest.merges = (
            self.storage.scratch.size,
            self.storage.merges,
        )
        has_loops = any(op.kind in ops.LOOPS for op in self.function.body.walk())
        self.manifest.work = None if has_loops else work
        self.manifest.may_wait = bool(self._spin_loops)
        bits = 32 * self.ctx.machine.lanes
        # On an unaligned stack, a spilled vector may straddle two pages and halve the speed.
        header = (
            f"define void @{ENTRY_SYMBOL}(ptr %record, ptr noalias align 64 %scratch, i64 %begin, "
            f'i64 %end) nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" '
            "alignstack(64)"
        )
        lines = self.ctx.lines
        body = e.finish(f"{header} {lines.subprogram}" if lines else header, "ret void")
        return "\n".join([self.manifest.to_llvm(), *self.ctx.constants, f"{body}{lines or ''}"])

    def _split_body(self) -> tuple[Block, Block]:
        """The scalars that all programs share, such as a power of an argument, and the rest."""
        once, each, shared = Block(self.function.params), Block(), self.storage.invariants
        known = {*once.params}
        for op in self.function.body.ops:
            is_scalar = not any(value.shape for inner in op.walk() for value in inner.results)
            if is_scalar and not shared.isdisjoint(op.results) and known.issuperset(inputs(op)):
                once.ops.append(op)
                known.update(op.results)
            else:
                each.ops.append(op)
        return once, each

    def _slot(self, slot: int) -> Reg:
        return self.e.address(self.e.named("%record", "ptr"), slot, 8)

    def _read_slot(self, slot: int, element: str) -> Reg:
        return self.e.load(self._slot(slot), element)

    # Ops

    def _run_region(self, block: Block, arguments: Sequence[Reg]) -> list[Reg]:
        """Takes the scalars among the parameters, and gives those among the results."""
        scalars, extents = self.ctx.scalars, dict(self.ctx.extents)
        scalars.update(zip(_scalars(block.params), arguments, strict=True))
        for spinner in self._spinners:
            for param in (param for param in block.params if param in spinner.loop.carried):
                spinner.observe(param)
        for op in block.ops:
            # A region may be emitted again, and what it defined last time is then out of reach.
            for result in op.results:
                scalars.pop(result, None)
            with self.ctx.at(op):
                self._emit(op)
            for spinner in self._spinners:
                if not spinner.loop.polled.isdisjoint(op.results):
                    self.fuser.flush()
                    spinner.observe(op.result)
        self.fuser.flush()
        self.ctx.extents = extents
        return [scalars[result] for result in _scalars(block.results)]

    def _emit(self, op: Operation) -> None:
        ctx, kind = self.ctx, op.kind
        if kind is ops.CONST:
            ctx.scalars[op.result] = literal(self.e, op.attrs["value"], op.result.dtype)
        elif kind in (ops.PROGRAM_ID, ops.NUM_PROGRAMS):
            answers = self.grid.place if kind is ops.PROGRAM_ID else self.grid.sizes
            ctx.scalars[op.result] = answers[op.attrs["axis"]].to("trunc", "i32")
        elif kind is cpu.MERGED:
            most = self.e.min(ctx.scalars[op.args[0]], self.storage.merges)
            ctx.scalars[op.result] = self.grid.merge(most)
        elif kind is cpu.EXTENT:
            self._extent(op)
        elif is_lanewise(op) and not op.result.shape:
            self._scalar(op)
        elif is_lanewise(op) and self.storage.is_lazy(op.result):
            pass
        elif is_lanewise(op) and self.storage.buffers[op.result].table is None:
            self.fuser.add(KeepSink(ctx, op))
        elif kind is ops.RESHAPE:
            buffer = self.storage.buffers[op.result]
            self.fuser.add(CopySink(ctx, op.args[0], buffer, buffer.reshaped(op.args[0].type)))
        elif kind is ops.CONCAT:
            buffer, axis = self.storage.buffers[op.result], op.attrs["axis"]
            for tile, start in zip(op.args, (0, op.args[0].shape[axis]), strict=True):
                self.fuser.add(CopySink(ctx, tile, buffer, buffer.part(tile.type, axis, start)))
        elif kind is cpu.INTERLEAVED:
            self.fuser.add(InterleaveSink(ctx, op))
        elif kind is ops.PREFETCH:
            self.fuser.add(PrefetchSink(ctx, op))
        elif kind is ops.STORE:
            self.fuser.add(
                (InterleavedStoreSink if op in self.storage.interleaved else StoreSink)(ctx, op)
            )
        elif kind in (ops.REDUCE, ops.SCAN) and combines_vectors(op):
            self.fuser.add(combining_sink(ctx, op, self._run_region))
        else:
            self.fuser.flush()
            self._emit_alone(op)
            self.fuser.flush()

    def _emit_alone(self, op: Operation) -> None:
        match op.kind:
            case cpu.PRODUCT:
                emit_product(self.ctx, op)
            case cpu.HISTOGRAM:
                self.fuser.add(HistogramSink(self.ctx, op))
            case ops.LOAD:
                borrow(self.ctx, op)
            case ops.PERMUTE:
                emit_transpose(self.ctx, op)
            case ops.ATOMIC | ops.ATOMIC_CAS:
                self.fuser.add(AtomicSink(self.ctx, op))
            case ops.REDUCE | ops.SCAN:
                self.fuser.add(combining_sink(self.ctx, op, self._run_region))
            case ops.BARRIER:
                self.e.line('fence syncscope("singlethread") seq_cst')
            case ops.IF:
                self._branch(op)
            case ops.FOR | ops.WHILE:
                self._loop(op)
            case ops.ASSERT:
                self._fail_if(~self.ctx.scalars[op.args[0]], self.manifest.add_assertion(op))
            case ops.PRINT:
                self._print(op)
            case _:
                raise AssertionError(f"`{op.kind}` should not reach the code generator")

    def _extent(self, op: Operation) -> None:
        ctx, size = self.ctx, op.attrs["size"]
        ctx.scalars[op.result] = live = ctx.scalars[op.args[0]]
        # A product of one row takes a vector for each sum, and all other loops can take one.
        multiplies = any(inner.kind is cpu.PRODUCT for inner in self.function.body.walk())
        step = ctx.machine.lanes * (ctx.tuning.least_sums if multiplies else 1)
        ctx.extents[op.result] = self.e.min(whole_steps(live, step), size)

    def _scalar(self, op: Operation) -> None:
        if op.kind is ops.LOAD or not all(arg in self.ctx.scalars for arg in op.args):
            self.fuser.flush()
        if op.attrs.get("volatile"):
            self.e.line('fence syncscope("singlethread") seq_cst')
        self.ctx.scalars[op.result] = Lanes(self.ctx).define(op.result, Position(()))

    # Control flow. Scalars cross it in variables, and tiles in their buffers.

    def _variables(self, values: Sequence[Value]) -> list[StackVariable]:
        zeros = (self.e.const(0, register_type(value.element)) for value in _scalars(values))
        return [StackVariable(self.e, zero) for zero in zeros]

    def _hand_over(
        self, sources: Sequence[Value], targets: Sequence[Value], variables: Sequence[StackVariable]
    ) -> None:
        """Assigns all `targets` at once."""
        buffers = self.storage.buffers
        for variable, source in zip(variables, _scalars(sources), strict=True):
            variable.set(self.ctx.scalars[source])
        pairs = zip(sources, targets, strict=True)
        moves = [(s, t) for s, t in pairs if t.shape and buffers.get(s) != buffers[t]]
        overwritten = {buffers[target] for _, target in moves}
        detours = []
        moves.sort(key=lambda move: buffers.get(move[0]) not in overwritten)
        for source, target in moves:
            buffer = buffers[target]
            if buffers.get(source) in overwritten:
                detours.append((self.storage.scratch.fresh(source.type), buffer))
                buffer = detours[-1][0]
            self.fuser.add(CopySink(self.ctx, source, buffer, becomes=target))
        self.fuser.flush()
        for spare, buffer in detours:
            self._copy_buffer(spare, buffer)

    def _copy_buffer(self, source: ScratchBuffer, target: ScratchBuffer) -> None:
        with loops_over(self.e, source.type.shape) as index:
            self.ctx.write(target, index, self.ctx.read(source, index, 0, movable=False))

    def _receive(self, results: Sequence[Value], variables: Sequence[StackVariable]) -> None:
        self.ctx.scalars.update(
            zip(_scalars(results), map(StackVariable.get, variables), strict=True)
        )

    def _branch(self, op: Operation) -> None:
        condition, variables = self.ctx.scalars[op.args[0]], self._variables(op.results)
        for region, taken in zip(op.regions, (condition, ~condition), strict=True):
            if region.ops or region.results:
                with self.e.when(taken):
                    self._run_region(region, [])
                    self._hand_over(region.results, op.results, variables)
        self._receive(op.results, variables)

    def _loop(self, op: Operation) -> None:
        e, (body,), carried = self.e, op.regions, ops.carried(op)
        variables, work = self._variables(op.results), _own_work(body, self.ctx.machine.lanes)
        self._hand_over([first for first, _, _, _ in carried], op.results, variables)

        def trip(*index: Reg) -> list[Reg]:
            results = self._run_region(body, [*index, *map(StackVariable.get, variables)])
            self._hand_over([following for _, _, following, _ in carried], op.results, variables)
            return results

        if op.kind is ops.FOR:
            start, stop, step = (self.ctx.scalars[arg] for arg in op.args[:3])
            signed = op.args[0].element.kind == "signed"
            trips = _trip_count(start, stop, step, signed=signed)
            with self.checks.loop(0, trips, work, self._most_trips(op)) as count:
                trip(start + count.to("trunc", start.element) * step)
        elif op in self._spin_loops:
            with e.when(self.ctx.scalars[op.args[0]]):
                self._spin(op, trip, work)
        else:
            with e.when(self.ctx.scalars[op.args[0]]), e.repeat() as go_on_if:
                self.checks.spend(work)
                go_on_if(trip()[0])
        self._receive(op.results, variables)

    def _most_trips(self, loop: Operation) -> float:
        start, stop, step = map(self._facts, loop.args[:3])
        return stop.high - start.low if step.low > 0 else math.inf

    def _spin(self, op: Operation, trip: Callable[[], list[Reg]], work: int) -> None:
        e, loop = self.e, self._spin_loops[op]
        spinner = Spinner(self.ctx, loop, e.named("%record", "ptr"), self._vote)
        self._spinners.append(spinner)
        with e.repeat() as go_on_if:
            self.checks.spend(work)
            go_on_if(trip()[0])
            with e.when(spinner.count_trip(), rarely=True):
                self._fail_if(spinner.report(), self.manifest.add_assertion(op) + DEADLOCK)
                self.checks.check()
        self._spinners.pop().finish()

    # Reports to the host

    def _fail_if(self, condition: Reg, number: int) -> None:
        e = self.e
        with e.when(condition, rarely=True):
            claim = f"cmpxchg {self._slot(Slot.FAILURE)}, i64 0, i64 {number}"
            outcome = e.effect(f"{claim} monotonic monotonic", "{i64, i1}")
            with e.when(e.effect(f"extractvalue {outcome}, 1", "i1")):
                e.store(self._slot(Slot.FAILED_PROGRAM), self.grid.number)
            e.leave("ret void")

    def _print(self, op: Operation) -> None:
        places = []
        for value in op.args:
            buffer = (
                self.storage.buffers[value]
                if value.shape
                else self.storage.scratch.fresh(value.type)
            )
            if not value.shape:
                self.ctx.write(buffer, (), self.ctx.scalars[value])
            strides = [stride * value.element.size for stride in buffer.strides]
            places.append((value.shape, buffer.offset, strides))
        number, callback = self.manifest.add_print(op, places), self._read_slot(Slot.PRINT, "ptr")
        self.e.line(
            f"call void {callback.text}(i64 {number}, {self.grid.number}, {self.ctx.scratch})"
        )


def _scalars(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if not value.shape]


def _trip_count(start: Reg, stop: Reg, step: Reg, *, signed: bool) -> Reg:
    """The length of the range, computed so that nothing overflows."""
    e = start.emitter
    start, stop, step = (bound.resized("i64", signed=signed) for bound in (start, stop, step))
    falling = step < 0 if signed else e.const(0, "i1")
    low, high = e.select(falling, stop, start), e.select(falling, start, stop)
    runs = (low < high if signed else low.below(high)) & step.ne(0)
    size = e.select(step.eq(0), 1, e.select(falling, -step, step))
    return e.select(runs, e.binary("udiv", high - low - 1, size) + 1, 0)


def _own_work(block: Block, lanes: int) -> int:
    """Roughly the instructions that a block takes, without its loops."""
    work = 1
    for op in (op for op in block.ops if op.kind not in ops.LOOPS):
        work += sum(_own_work(region, lanes) for region in op.regions)
        count = max((value.type.count for value in (*op.results, *op.args)), default=1)
        depth = op.args[0].shape[-1] if op.kind is cpu.PRODUCT else 1
        work += op.kind.cost * depth * -(-count // lanes)
    return work
