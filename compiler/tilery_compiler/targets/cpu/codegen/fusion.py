"""Gathers consecutive sinks into one nest for as long as that cannot change what they do."""

from __future__ import annotations

from tilery_compiler.analysis.simplify import made_by
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Value
from tilery_compiler.targets.cpu.codegen.context import CpuContext
from tilery_compiler.targets.cpu.codegen.nest import Sink, run_nest
from tilery_compiler.targets.cpu.layout import ScratchBuffer
from tilery_compiler.targets.cpu.ops import CONTIGUOUS, STRIDED

#: More sinks than this would run out of registers.
_MOST_SINKS = 6


class Fuser:
    def __init__(self, ctx: CpuContext) -> None:
        self._ctx = ctx
        self._waiting: list[Sink] = []

    def add(self, sink: Sink) -> None:
        # A group counts as one sink.
        others = [x for x in self._waiting if not _are_interleaved(x, sink)]
        is_full = len({x.group or x for x in others}) >= _MOST_SINKS
        if is_full or not all(self._fuses(s, sink) for s in self._waiting):
            self.flush()
        sink.origin = self._ctx.e.suffix
        self._waiting.append(sink)

    def flush(self) -> None:
        sinks, self._waiting = self._waiting, []
        if sinks:
            with self._ctx.at(sinks[-1].origin):
                run_nest(self._ctx, sinks)

    def _fuses(self, earlier: Sink, later: Sink) -> bool:
        ends = [[count.text for count in sink.counts] for sink in (earlier, later)]
        if earlier.shape != later.shape or ends[0] != ends[1]:
            return False
        return not (self._disturbs(earlier, later) or self._disturbs(later, earlier, follows=True))

    def _disturbs(self, writer: Sink, other: Sink, *, follows: bool = False) -> bool:
        in_step, elsewhere = map(self._homes, (other.reads.in_step, other.reads.elsewhere))
        if not elsewhere.isdisjoint(writer.fills):
            return True
        if not {*in_step, *elsewhere, *other.fills, *other.yields}.isdisjoint(writer.yields):
            return True
        # In an update in place, each step overwrites only what it has just read.
        updated = {writer.target} if follows and _is_one_run(writer.target) else set()
        pointers = {
            *(other.reads.pointers - updated),
            None if _are_interleaved(writer, other) else other.target,
        }
        memory, target = self._ctx.storage.memory, writer.target
        return target is not None and any(p and memory.may_alias(target, p) for p in pointers)

    def _homes(self, values: set[Value]) -> set[ScratchBuffer | Value]:
        return {self._ctx.storage.buffers.get(value, value) for value in values}


def _is_one_run(pointers: Value | None) -> bool:
    """Whether they surely count up along a single row, so that no two lanes meet."""
    hint = made_by(pointers, CONTIGUOUS, STRIDED) if pointers else None
    return bool(hint and hint["guard"].type.count == 1 and constant(hint["guard"]) is True)


def _are_interleaved(one: Sink, other: Sink) -> bool:
    return bool(one.group) and one.group is other.group
