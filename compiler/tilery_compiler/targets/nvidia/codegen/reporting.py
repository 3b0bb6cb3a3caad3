"""`assert` and `print`, which write to the report that `ptx/manifest.py` describes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from tilery_compiler.ir.core import Operation
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.nvidia.codegen.thread import Address, Thread, Tile
from tilery_compiler.targets.nvidia.layout import TileLayout
from tilery_compiler.targets.nvidia.ptx import manifest as report
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest

PARAMETER = "%report"


def program_register(manifest: Manifest) -> str:
    return "clusterid" if manifest.cluster > 1 else "ctaid"


class Reporter:
    def __init__(self, thread: Thread, manifest: Manifest) -> None:
        self._thread, self._manifest = thread, manifest
        self._report = thread.e.named(PARAMETER, "ptr")

    def _program(self) -> list[Reg]:
        return [
            self._thread.special(f"{program_register(self._manifest)}.{axis}") for axis in "xyz"
        ]

    def _update(self, name: str, offset: int, *values: Reg) -> Reg:
        """An atomic by the first thread. The others get its first operand's complement."""
        thread = self._thread
        operands = ", ".join(f"${2 + place}" for place in range(len(values)))
        inputs = [thread.e.address(self._report, offset), *values]
        text = f"atom.relaxed.gpu.global.{name} $0, [$1], {operands}"
        return thread.instruction(text, inputs, [~values[0]], when=thread.number.eq(0))[0]

    def check(self, op: Operation, holds: Reg) -> None:
        e = self._thread.e
        number = e.const(self._manifest.add_assertion(op), "i32")
        with e.when(~holds, rarely=True):
            earlier = self._update("cas.b32", report.FAILURE_OFFSET, e.const(0, "i32"), number)
            for slot, coordinate in enumerate(self._program(), 1):
                address = Address(self._report, report.FAILURE_OFFSET + 4 * slot)
                self._thread.store("st.global", address, [coordinate], earlier.eq(0))
            e.leave("ret void")

    def print(
        self,
        op: Operation,
        tiles: Sequence[tuple[TileLayout, Tile]],
        tell_all: Callable[[Reg], Reg],
    ) -> None:
        """Tiles are written with their padding, which the host leaves out."""
        thread, e = self._thread, self._thread.e
        lengths = (-(-arg.type.count * arg.element.size // 16) * 16 for arg in op.args)
        *starts, length = itertools.accumulate(lengths, initial=report.LINE.size)
        sizes = iter(op.attrs.get("sizes") or [size for arg in op.args for size in arg.shape])
        places = []
        for arg, start in zip(op.args, starts, strict=True):
            steps = [math.prod(arg.shape[axis + 1 :]) for axis in range(len(arg.shape))]
            shape = [next(sizes) for _ in arg.shape]
            places.append((shape, start, [step * arg.element.size for step in steps]))
        number = e.const(self._manifest.add_print(op, places), "i32")
        self._manifest.line_bytes.append(length)

        used = tell_all(self._update("add.u64", report.ASKED_OFFSET, e.const(length, "i64")))
        line = e.address(self._report, used + report.HEADER.size)
        has_room = thread.number.eq(0) & (used < report.PRINT_BYTES)
        thread.store("st.global", Address(line), [number, *self._program()], has_room)
        for arg, start, (layout, tile) in zip(op.args, starts, tiles, strict=True):
            writes = thread.is_owner(layout) & (used <= report.PRINT_BYTES - length)
            first = e.address(
                e.address(line, start), thread.apply(layout.threads), arg.element.size
            )
            for place, value in tile.items():
                thread.store("st.global", Address(first, place * arg.element.size), [value], writes)
