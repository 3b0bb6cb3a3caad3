"""Writes a kernel's LLVM module: the code of one thread, with its share of each tile in registers.

Scalars are the same in all of a program's threads, so they all take the same branches.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, Function, OpDef, Operation, Value
from tilery_compiler.ir.rewrite import builder_position, use_counts
from tilery_compiler.llvm.emitter import Emitter, Reg, StackVariable
from tilery_compiler.llvm.lines import Lines
from tilery_compiler.llvm.types import from_memory, literal, memory_type
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.codegen import reporting, roles, shared
from tilery_compiler.targets.nvidia.codegen.arithmetic import lanewise
from tilery_compiler.targets.nvidia.codegen.assembly import assembly
from tilery_compiler.targets.nvidia.codegen.atomics import Neighbours, atomic
from tilery_compiler.targets.nvidia.codegen.combine import CombineWriter, chained
from tilery_compiler.targets.nvidia.codegen.copies import Tma, copy_run
from tilery_compiler.targets.nvidia.codegen.dot import DotWriter
from tilery_compiler.targets.nvidia.codegen.pointers import strided
from tilery_compiler.targets.nvidia.codegen.thread import Address, Thread, Tile, computed, zero
from tilery_compiler.targets.nvidia.codegen.warpgroup import WgmmaWriter, crowded_dots, finish
from tilery_compiler.targets.nvidia.exchange import exchange_of, shared_bytes
from tilery_compiler.targets.nvidia.layout import (
    WARP_SIZE,
    axis_bits,
    combinations,
    follow,
    log2,
    result_axes,
    union,
)
from tilery_compiler.targets.nvidia.products import MatrixProduct
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.targets.nvidia.registers import PRODUCER_WARPS, split_registers

_MOST_REGISTERS = 255


def generate(
    function: Function, chip: Chip, num_warps: int, num_ctas: int, maxnreg: int | None
) -> str:
    layouts = gpu.Layouts(function, num_warps)
    return _ThreadWriter(function, chip, layouts, chip.cluster(num_ctas), maxnreg).module()


class _ThreadWriter:
    def __init__(
        self, function: Function, chip: Chip, layouts: gpu.Layouts, blocks: int, maxnreg: int | None
    ) -> None:
        self.function, self.layouts, self.e = function, layouts, Emitter(chip.features)
        self.chip, self._maxnreg = chip, maxnreg
        has_roles = any(op.kind is gpu.ROLES for op in function.body.ops)
        self.manifest = Manifest(
            entry=f"tilery_{re.sub('[^A-Za-z0-9_]', '_', function.name)}_kernel",
            parameters=[str(param.element) for param in function.params],
            threads=WARP_SIZE * (layouts.warps + PRODUCER_WARPS * has_roles),
            shared_bytes=shared_bytes(function, layouts),
            cluster=blocks,
        )
        self.lines = Lines(
            self.manifest.entry, builder_position(function)[1], self.manifest.add_line
        )
        is_asynchronous = any(map(gpu.is_asynchronous, function.body.walk()))
        self.thread = Thread(self.e, knows_warp=is_asynchronous, has_stmatrix=chip.has_stmatrix)
        self.reporter = reporting.Reporter(self.thread, self.manifest)
        self.tma = Tma(self.thread, self.manifest, chip)
        self.memory = MemoryAnalysis(function)
        self._writers = [op for op in function.body.walk() if op.kind in ops.WRITERS]
        self._may_be_told = any(map(gpu.observes_other_writers, function.body.walk()))
        self._has_wgmma = any(op.attrs.get("unit") == "wgmma" for op in function.body.walk())
        self._uses, self._crowded_dots = use_counts(function), crowded_dots(function)
        self.tiles: dict[Value, Tile] = {}
        self.buffers: dict[Value, shared.SharedTile] = {}
        self._cursors: dict[Value, roles.SlotCursor] = {}

    def module(self) -> str:
        e, manifest, params = self.e, self.manifest, self.function.params
        given = [e.named(f"%p{n}", memory_type(param.element)) for n, param in enumerate(params)]
        scalars = [from_memory(reg, p.element) for reg, p in zip(given, params, strict=True)]
        self._run_on_scalars(self.function.body, scalars)
        listing = [*map(str, given), *self.tma.parameters]
        listing += [f"i32 %grid{axis}" for axis in range(3)] if manifest.resident else []
        listing += [f"ptr {reporting.PARAMETER}"] if manifest.report_bytes else []
        maxnreg = self._maxnreg
        limit = f' "nvvm.maxnreg"="{min(maxnreg, _MOST_REGISTERS)}"' if maxnreg else ""
        limit += ' "nvvm.minctasm"="1"' if not maxnreg and self._is_crowded() else ""
        limit += f' "nvvm.cluster_dim"="{manifest.cluster},1,1"' if manifest.cluster > 1 else ""
        header = (
            f"define ptx_kernel void @{manifest.entry}({', '.join(listing)}) nounwind "
            f'"nvvm.reqntid"="{manifest.threads}"{limit} {self.lines.subprogram}'
        )
        body = e.finish(header, "ret void")
        return f"; {manifest.to_comment()}{shared.DECLARATION}\n{body}\n{self.lines}"

    def _is_crowded(self) -> bool:
        """Whether one load fills half of the registers.

        Unless it is told that one block at a time will do, an assembler that must spill aims for
        many blocks instead, and may keep as few as 32 registers.
        """
        loaded = (op.result for op in self.function.body.walk() if op.kind is ops.LOAD)
        sizes = (len(self.layouts[tile].places) * tile.element.size for tile in loaded)
        return max(sizes, default=0) > 4 * _MOST_REGISTERS // 2

    def _run_region(self, block: Block, arguments: Sequence[Tile]) -> list[Tile]:
        self.tiles.update(zip(block.params, arguments, strict=True))
        outer = self.e.suffix
        for op in block.ops:
            emit = _ThreadWriter._elementwise if op.kind.elementwise else _EMITTERS.get(op.kind)
            if emit is None:
                raise CompileError("ir-invalid", f"a GPU has no code for `{op.kind}`", op.span)
            self.e.suffix = self.lines.suffix(op.span)
            self.tiles.update(zip(op.results, emit(self, op) or (), strict=False))
        self.e.suffix = outer
        return [self.tiles[result] for result in block.results]

    def _run_on_scalars(self, block: Block, arguments: Sequence[Reg]) -> list[Reg]:
        return [tile[0] for tile in self._run_region(block, [{0: each} for each in arguments])]

    def _operands(self, op: Operation) -> list[Tile]:
        return [self.tiles[arg] for arg in op.args]

    def _exchanged(self, op: Operation, tile: Tile) -> Tile:
        """Unchanged if the op has no scratch."""
        if "shared" not in op.attrs or (plan := exchange_of(op, self.layouts)) is None:
            return tile
        return shared.exchange(self.thread, plan, op.attrs["shared"], [tile])[0]

    # Values

    def _const(self, op: Operation) -> list[Tile]:
        return [{0: literal(self.e, op.attrs["value"], op.result.dtype)}]

    def _grid_query(self, op: Operation) -> list[Tile]:
        name = f"{'n' * (op.kind is ops.NUM_PROGRAMS)}{reporting.program_register(self.manifest)}"
        return [{0: self.thread.special(f"{name}.{'xyz'[op.attrs['axis']]}")}]

    def _rank(self, op: Operation) -> list[Tile]:
        return [{0: self.thread.special("cluster.ctarank")}]

    def _iota(self, op: Operation) -> list[Tile]:
        layout = self.layouts[op.result]
        return [{place: self.thread.apply(layout.threads) | place for place in layout.places}]

    def _mul_wide(self, op: Operation) -> list[Tile]:
        return [{0: computed("mul.wide.s32 $0, $1, $2", "i64", *self._scalars(op.args))}]

    def _strided(self, op: Operation) -> list[Tile]:
        (base, *strides), size = self._scalars(op.args), op.result.pointee.size
        return [strided(self.thread, self.layouts[op.result], size, base, strides)]

    def _elementwise(self, op: Operation) -> list[Tile]:
        tiles, places = self._operands(op), self.layouts[op.result].places
        lanes = [[tile[place] for tile in tiles] for place in places]
        results = lanewise(self.e, self.chip, op, lanes, has_wgmma=self._has_wgmma)
        return [dict(zip(places, results, strict=True))]

    def _ordered_assembly(self, op: Operation) -> list[Tile]:
        tiles, places = self._operands(op), self.layouts[op.results[0]].places
        results = assembly(self.e, op, [[tile[place] for tile in tiles] for place in places])
        return [dict(zip(places, lanes, strict=True)) for lanes in results]

    def _rearrange(self, op: Operation) -> list[Tile]:
        """The layouts are such that no lane moves."""
        (source,), layout = op.args, self.layouts[op.result]
        if op.kind is ops.RESHAPE:
            return [self.tiles[source]]
        back = result_axes(op)
        places = combinations(follow(layout.shape, source.shape, back, b) for b in layout.register)
        return [dict(zip(layout.places, map(self.tiles[source].__getitem__, places), strict=True))]

    def _convert(self, op: Operation) -> list[Tile]:
        (source,), layout = op.args, self.layouts[op.result]
        if source in self.buffers:
            return [self.buffers[source].read(layout)]
        if not layout.is_shared:
            return [self._exchanged(op, self.tiles[source])]
        self._allot(op)
        self.buffers[op.result].write(self.layouts[source], self.tiles[source])
        return []

    def _gather(self, op: Operation) -> list[Tile]:
        (source, index), axis, layout = op.args, op.attrs["axis"], self.layouts[op.result]
        others = [None if each == axis else each for each in range(len(source.shape))]
        step = (*axis_bits(source.shape, axis), 0)[0]
        line = self.thread.apply(layout.following(source.shape, others).threads)
        result = {}
        for place, along in self.tiles[index].items():
            wide = along.resized(f"i{max(32, along.bits)}", signed=index.dtype.kind == "signed")
            offset = line + wide.to("trunc", "i32") * step
            offset += follow(layout.shape, source.shape, others, place)
            result[place] = self.buffers[source].pick(offset, wide.below(source.shape[axis]))
        return [result]

    def _combine(self, op: Operation) -> list[Tile]:
        layout, plan = self.layouts[op.args[0]], exchange_of(op, self.layouts)
        combiner = CombineWriter(
            self.thread, op, plan, lambda g: self._run_on_scalars(op.regions[0], g)
        )
        if op.kind is ops.SCAN:
            return combiner.scan(layout, self._operands(op))
        places, tiles = self.layouts[op.results[0]].places, self._operands(op)
        if op.attrs.get("fuses") and (product := made_by(op.args[0], ops.MUL)):
            layout, tiles[0] = chained(op, layout, *self._operands(product))
        tiles = combiner.reduce(layout, tiles)
        return [
            dict(zip(places, map(tile.__getitem__, sorted(tile)), strict=True)) for tile in tiles
        ]

    def _dot(self, op: Operation) -> list[Tile]:
        operands = [self.buffers.get(arg) or self.tiles[arg] for arg in op.args[:2]]
        product, layout, total = (
            MatrixProduct(op),
            self.layouts[op.result],
            self.tiles[op["accumulator"]],
        )
        if product.unit == "wgmma":
            dot = WgmmaWriter(self.thread, product, layout, is_crowded=op in self._crowded_dots)
            return [dot.emit(operands, total, is_zero=constant(op["accumulator"]) == 0)]
        return [DotWriter(self.thread, product, layout).emit(operands, total)]

    def _finish(self, op: Operation) -> list[Tile]:
        total = self.tiles[op.args[0]] if op.results else {}
        return [finish(self.thread, op.attrs["pending"], total)]

    # Pipeline stages and asynchronous copies

    def _scalars(self, values: Sequence[Value]) -> list[Reg]:
        return [self.tiles[value][0] for value in values]

    def _slot_of(self, buffer: Value, number: Value) -> shared.SharedTile:
        return self.buffers[buffer].slot(self.tiles[number][0])

    def _allot(self, op: Operation) -> None:
        start = shared.shared_address(self.thread, op.attrs["shared"])
        layout = self.layouts[op.result]
        self.buffers[op.result] = shared.SharedTile(self.thread, start, layout, op.result.element)

    def _slot(self, op: Operation) -> None:
        self.buffers[op.result] = replace(self._slot_of(*op.args), layout=self.layouts[op.result])

    def _copy(self, op: Operation) -> None:
        buffer, side = self._slot_of(op["buffer"], op["slot"]), self.layouts[op["pointers"]]
        for address, mask, places in self._runs(op):
            copy_run(buffer, side, places, address, mask, self.tiles[op["condition"]][0])

    def _plain(self, op: Operation) -> None:
        self.thread.instruction(_PLAIN[op.kind].format(**op.attrs), [])

    def _mbarriers(self, op: Operation) -> None:
        self._allot(op)
        self.tma.open_mbarriers(self.buffers[op.result], op.attrs["slots"], op.attrs["count"])

    def _discard(self, op: Operation) -> None:
        (mbarriers,) = op.args
        self.tma.discard_mbarriers(self.buffers[mbarriers], gpu.owner(mbarriers).attrs["slots"])

    def _mbarrier_wait(self, op: Operation) -> None:
        self.tma.wait(self._slot_of(op["mbarriers"], op["slot"]), self.tiles[op["phase"]][0])

    def _tma_copy(self, op: Operation) -> None:
        mbarrier, tile = (self._slot_of(op[name], op["slot"]) for name in ("mbarriers", "buffer"))
        slot, exists, *corner = self._scalars([op["slot"], op["condition"], *op.rest])
        self.tma.load(op, tile, mbarrier, corner, slot, exists)

    def _tma_store(self, op: Operation) -> None:
        self.tma.store(op, self.buffers[op["tile"]], self._scalars(op.rest))

    # Warp specialisation

    def _roles(self, op: Operation) -> None:
        thread, warps = self.thread, self.layouts.warps
        room = self.chip.blocks_within(self.manifest.shared_bytes)
        registers = split_registers(warps, room, self._maxnreg)
        self._maxnreg = registers.entry
        if any(each.attrs.get("persistent") for each in op.walk()):
            self.manifest.resident = registers.resident
        for mbarriers in (each for each in self.function.body.ops if each.kind is gpu.MBARRIERS):
            self._cursors[mbarriers.result] = roles.SlotCursor(thread, mbarriers.attrs["slots"])
        if op.attrs["cluster"]:
            thread.instruction("fence.mbarrier_init.release.cluster", [])
        self._barrier(op)
        produce, consume = (partial(self._run_region, region, []) for region in op.regions)
        roles.split_into_roles(thread, warps, registers, produce, consume)

    def _grid(self, op: Operation) -> list[Tile]:
        return [{0: self.e.named(f"%grid{op.attrs['axis']}", "i32")}]

    def _pin(self, op: Operation) -> None:
        self.thread.instruction("// pin", [x for tile in self._operands(op) for x in tile.values()])

    def _advance(self, op: Operation) -> list[Tile]:
        return [{0: each} for each in self._cursors[op["mbarriers"]].advance()]

    def _arrive(self, op: Operation) -> None:
        mbarrier, when = self._slot_of(op["mbarriers"], op["slot"]), self.tiles[op["condition"]][0]
        roles.arrive(self.thread, mbarrier.start, op.attrs.get("blocks", 1), when)

    # Global memory

    def _runs(self, op: Operation) -> Iterator[tuple[Reg, Reg, list[int]]]:
        """The address, the mask and the places of each instruction of an access."""
        pointers, mask = self.tiles[op["pointers"]], self.tiles[op["mask"]]
        layout = self.layouts[op["pointers"]]
        width = op.attrs.get("width", 1)
        bits = axis_bits(layout.shape, op.attrs["axis"])[: log2(width)] if width > 1 else ()
        is_once = op.kind in ops.WRITERS or op.attrs.get("volatile")
        takes_part = self.thread.is_owner(layout) if is_once else self.e.const(1, "i1")
        for first in layout.places:
            if not first & union(bits):
                places = [first | place for place in combinations(bits)]
                yield pointers[first], mask[first] & takes_part, places

    def _load(self, op: Operation) -> list[Tile]:
        name, others, tile = "ld.global", self.tiles[op["other"]], Tile()
        if op.attrs.get("volatile"):
            name = "ld.volatile.global"
        elif self._is_never_written(op.args[0]):
            name = "ld.global.nc"
        for address, mask, places in self._runs(op):
            defaults = [others[place] for place in places]
            values = self.thread.load(name, Address(address), defaults, mask)
            tile.update(zip(places, values, strict=True))
        return [self._exchanged(op, tile)]

    def _is_never_written(self, pointers: Value) -> bool:
        return not self._may_be_told and not any(
            self.memory.may_alias(op.args[0], pointers) for op in self._writers
        )

    def _store(self, op: Operation) -> None:
        values = self.tiles[op["values"]]
        for address, mask, places in self._runs(op):
            run = [values[place] for place in places]
            self.thread.store("st.global", Address(address), run, mask)

    def _atomic(self, op: Operation) -> list[Tile]:
        tiles, runs, order = self._operands(op)[2:], [], []
        for address, mask, places in self._runs(op):
            runs.append(
                Neighbours(address, mask, [[tile[place] for place in places] for tile in tiles])
            )
            order += places
        old = atomic(self.thread, self.chip, op, runs, is_used=self._uses[op.result] > 0)
        return [self._exchanged(op, dict(zip(order, old, strict=True)))]

    def _barrier(self, op: Operation) -> None:
        if op.attrs.get("cluster"):
            self.thread.cluster_barrier()
        else:
            self.thread.barrier()

    def _assert(self, op: Operation) -> None:
        self.reporter.check(op, self.tiles[op.args[0]][0])

    def _print(self, op: Operation) -> None:
        tiles = [(self.layouts[arg], self.tiles[arg]) for arg in op.args]
        self.reporter.print(op, tiles, lambda value: self._exchanged(op, {0: value})[0])

    # Control flow

    def _variables(self, values: Sequence[Value]) -> list[dict[int, StackVariable]]:
        return [
            {
                place: StackVariable(self.e, zero(self.e, v.element))
                for place in self.layouts[v].places
            }
            for v in values
        ]

    def _branch(self, op: Operation) -> list[Tile]:
        condition, variables = self.tiles[op.args[0]][0], self._variables(op.results)
        then, otherwise = (
            lambda region=region: _assign(variables, self._run_region(region, []))
            for region in op.regions
        )
        self.e.branch(condition, then, otherwise)
        return _current(variables)

    def _loop(self, op: Operation) -> list[Tile]:
        e, (body,), variables = self.e, op.regions, self._variables(op.results)
        controls = [tile[0] for tile in self._operands(op)[: len(op.args) - len(variables)]]
        _assign(variables, self._operands(op)[len(controls) :])
        if op.kind is ops.WHILE:
            with e.when(controls[0]), e.repeat(hoist=True) as go_on_if:
                again, *following = self._run_region(body, _current(variables))
                _assign(variables, following)
                go_on_if(again[0])
            return _current(variables)
        (start, stop, step), signed = controls, op.args[0].element.kind == "signed"
        falling, index = step < 0 if signed else e.const(0, "i1"), StackVariable(e, start)
        runs = e.select(falling, stop < start, start < stop) if signed else start.below(stop)
        with e.when(runs & step.ne(0)):
            with e.repeat(hoist=True) as go_on_if:
                now = index.get()
                if op.attrs.get("persistent"):
                    self.thread.renumber()
                _assign(variables, self._run_region(body, [{0: now}, *_current(variables)]))
                index.set(now + step)
                # Unlike the next index, the distance that is left cannot wrap.
                go_on_if(e.select(falling, (-step).below(now - stop), step.below(stop - now)))
            # Were the wait to follow the way round the loop too, the assembler might take the first
            # values for writes to a running accumulator, and make every `wgmma` wait.
            for variable, result in zip(variables, body.results, strict=True):
                if result.op and result.op.attrs.get("in_flight"):
                    _assign([variable], [finish(self.thread, 0, *_current([variable]))])
        return _current(variables)


def _assign(variables: Sequence[dict[int, StackVariable]], tiles: Sequence[Tile]) -> None:
    for each, tile in zip(variables, tiles, strict=True):
        for place, variable in each.items():
            variable.set(tile[place])


def _current(variables: Sequence[dict[int, StackVariable]]) -> list[Tile]:
    return [{place: variable.get() for place, variable in each.items()} for each in variables]


_PLAIN = {
    gpu.COMMIT: "cp.async.commit_group",
    gpu.WAIT: "cp.async.wait_group {pending}",
    gpu.FENCE: "fence.proxy.async.{space}",
}
_EMITTERS: dict[OpDef, Callable[[_ThreadWriter, Operation], list[Tile] | None]] = {
    ops.CONST: _ThreadWriter._const,
    ops.IOTA: _ThreadWriter._iota,
    **dict.fromkeys((ops.PROGRAM_ID, ops.NUM_PROGRAMS), _ThreadWriter._grid_query),
    **dict.fromkeys((ops.BROADCAST, ops.RESHAPE, ops.PERMUTE), _ThreadWriter._rearrange),
    gpu.CONVERT: _ThreadWriter._convert,
    gpu.STRIDED: _ThreadWriter._strided,
    gpu.MUL_WIDE: _ThreadWriter._mul_wide,
    gpu.RANK: _ThreadWriter._rank,
    gpu.FINISH: _ThreadWriter._finish,
    gpu.STAGES: _ThreadWriter._allot,
    gpu.SLOT: _ThreadWriter._slot,
    gpu.COPY: _ThreadWriter._copy,
    **dict.fromkeys(_PLAIN, _ThreadWriter._plain),
    gpu.MBARRIERS: _ThreadWriter._mbarriers,
    gpu.DISCARD: _ThreadWriter._discard,
    gpu.MBARRIER_WAIT: _ThreadWriter._mbarrier_wait,
    gpu.TMA_COPY: _ThreadWriter._tma_copy,
    gpu.TMA_STORE: _ThreadWriter._tma_store,
    gpu.ROLES: _ThreadWriter._roles,
    gpu.GRID: _ThreadWriter._grid,
    gpu.PIN: _ThreadWriter._pin,
    gpu.ADVANCE: _ThreadWriter._advance,
    gpu.ARRIVE: _ThreadWriter._arrive,
    ops.GATHER: _ThreadWriter._gather,
    **dict.fromkeys((ops.REDUCE, ops.SCAN), _ThreadWriter._combine),
    ops.DOT: _ThreadWriter._dot,
    ops.LOAD: _ThreadWriter._load,
    ops.STORE: _ThreadWriter._store,
    **dict.fromkeys((ops.ATOMIC, ops.ATOMIC_CAS), _ThreadWriter._atomic),
    ops.ORDERED_ASM: _ThreadWriter._ordered_assembly,
    ops.BARRIER: _ThreadWriter._barrier,
    ops.ASSERT: _ThreadWriter._assert,
    ops.PRINT: _ThreadWriter._print,
    ops.IF: _ThreadWriter._branch,
    **dict.fromkeys(ops.LOOPS, _ThreadWriter._loop),
}
