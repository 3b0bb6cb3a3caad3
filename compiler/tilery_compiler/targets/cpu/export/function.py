"""Writes a `Launcher` as an LLVM function."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tilery_compiler.ir.types import DTYPES, F64, I64, DType
from tilery_compiler.llvm.convert import cast
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.types import from_memory, memory_type, to_memory
from tilery_compiler.progress import DEADLOCK_SECONDS
from tilery_compiler.system.linux import AMX_REQUEST
from tilery_compiler.targets.cpu.export.calculator import LlvmCalculator
from tilery_compiler.targets.cpu.layout import CACHE_LINE
from tilery_compiler.targets.cpu.machine import AMX, Machine
from tilery_compiler.targets.cpu.manifest import DEADLOCK, CpuManifest, Slot
from tilery_compiler.targets.cpu.runtime import cooperative
from tilery_compiler.targets.cpu.runtime.launch_code import Job
from tilery_compiler.targets.cpu.runtime.pool import MOST_THREADS
from tilery_compiler.terms import Symbolic, Term
from tilery_compiler.terms.launcher import WORKSPACE, FillArray, Launcher, PackArray, RunKernel
from tilery_compiler.terms.status import ExportStatus

#: With fewer instructions than this in all, starting threads takes longer than the work.
_SMALL_LAUNCH = 500_000

_DECLARATIONS = """
declare ptr @malloc(i64)
declare void @free(ptr)
declare i64 @syscall(i64, ...)
declare i64 @system_cores()
declare ptr @share(ptr)
declare void @clear_counters(ptr)
"""


class Linked(NamedTuple):
    symbol: str
    manifest: CpuManifest


class ExportedFunction:
    """`kernels` is by LLVM text."""

    def __init__(self, launcher: Launcher, kernels: Mapping[str, Linked], machine: Machine) -> None:
        self._launcher, self._kernels = launcher, kernels
        self._e = Emitter(machine.features)
        self._terms = LlvmCalculator(self._e)

    def module(self) -> str:
        e, launcher = self._e, self._launcher
        parameters = [
            self._parameter(n, *pair) for n, pair in enumerate(launcher.parameters.items())
        ]
        for condition, status in launcher.checks.items():
            self._return_if(~self._terms.holds(condition), status)
        if any(AMX in kernel.manifest.instructions for kernel in self._kernels.values()):
            # Linux refuses if a thread's signal stack has no room for the tile registers.
            request = ", ".join(f"i64 {number}" for number in AMX_REQUEST)
            refusal = e.effect(f"call i64 (i64, ...) @syscall({request})", "i64")
            self._return_if(refusal.ne(0), ExportStatus.MEMORY)
        self._threads = self._thread_count()
        # Each thread's scratch comes first, and then the workspace.
        most = max((kernel.manifest.scratch_bytes for kernel in self._kernels.values()), default=0)
        start = _lines(self._threads * (most + CACHE_LINE))
        size = start + _lines(self._terms[launcher.workspace_bytes] + 1)
        # Not every C library has `aligned_alloc`.
        self._memory = e.effect(f"call ptr @malloc({size + CACHE_LINE})", "ptr")
        self._return_if(self._memory.eq(0), ExportStatus.MEMORY)
        address = _lines(self._memory.to("ptrtoint", "i64"))
        self._scratch = address.to("inttoptr", "ptr")
        self._terms.provide(WORKSPACE, address + start)
        for action in launcher.actions:
            if isinstance(action, FillArray):
                self._fill(action)
            elif isinstance(action, PackArray):
                self._copy(action)
            else:
                self._launch(action)
        e.line(f"call void @free({self._memory})")
        listed = ", ".join([*map(str, parameters), "i32 %threads"])
        body = e.finish(f'define i32 @"{launcher.symbol}"({listed}) nounwind', "ret i32 0")
        kernels = (f"declare void @{k.symbol}(ptr, ptr, i64, i64)" for k in self._kernels.values())
        return "\n".join([_DECLARATIONS, cooperative.DECLARATIONS, *kernels, body])

    def _parameter(self, place: int, term: Term, kind: DType | Sequence[Term]) -> Reg:
        e, terms = self._e, self._terms
        if isinstance(kind, DType):
            value = e.named(f"%p{place}", memory_type(kind))
            terms.provide(term, cast(from_memory(value, kind), kind, F64 if kind.is_float else I64))
            return value
        pointer = e.named(f"%p{place}", "ptr")
        self._return_if(pointer.to("ptrtoint", "i64").eq(0), ExportStatus.NULL)
        for index, field in enumerate(kind):
            terms.provide(field, e.load(e.address(pointer, index, 8), "i64"))
        return pointer

    def _return_if(self, condition: Reg, status: ExportStatus) -> None:
        with self._e.when(condition):
            self._e.leave(f"ret i32 {status.value}")

    def _thread_count(self) -> Reg:
        e, asked = self._e, self._e.named("%threads", "i32").to("sext", "i64")
        count = e.choose(
            asked > 0, lambda: asked, lambda: e.effect("call i64 @system_cores()", "i64")
        )
        return e.max(e.min(count, MOST_THREADS), 1)

    def _stored(self, value: Symbolic, dtype: DType | None) -> Reg:
        number = self._terms[value]
        return to_memory(cast(number, F64 if number.is_float else I64, dtype or I64))

    def _words(self, values: Sequence[Reg | int]) -> Reg:
        """A new array of 8-byte slots, each of which starts with its value."""
        e = self._e
        words = e.allocate(f"[{len(values)} x i64]")
        for place, value in enumerate(values):
            slot = e.address(words, place, 8)
            e.store(slot, e.const(value, "i64") if isinstance(value, int) else value)
        return words

    def _fill(self, fill: FillArray) -> None:
        e, terms = self._e, self._terms
        value = self._stored(fill.value, fill.dtype)
        axes = [(terms[n], terms[s]) for n, s in zip(fill.shape, fill.strides, strict=True)]
        address = terms[fill.address].to("inttoptr", "ptr")
        with ExitStack() as loops:
            for size, stride in axes:
                index = loops.enter_context(e.loop(0, size))
                address = e.address(address, index * stride, fill.dtype.size)
            e.store(address, value)

    def _copy(self, copy: PackArray) -> None:
        e, terms, size = self._e, self._terms, copy.dtype.size
        axes = [(terms[n], terms[s]) for n, s in zip(copy.shape, copy.strides, strict=True)]
        source, target = (terms[at].to("inttoptr", "ptr") for at in (copy.source, copy.target))
        place = e.const(0, "i64")
        with e.when(terms.holds(copy.condition)), ExitStack() as loops:
            for count, stride in axes:
                index = loops.enter_context(e.loop(0, count))
                source, place = e.address(source, index * stride, size), place * count + index
            e.store(e.address(target, place, size), e.load(source, f"i{8 * size}"))

    def _launch(self, launch: RunKernel) -> None:
        e, grid = self._e, [self._terms[extent] for extent in launch.grid]
        programs = math.prod(grid, start=e.const(1, "i64"))
        kernels = [
            (self._kernels[text], self._terms.holds(c)) for text, c in launch.variants.items()
        ]
        pairs = zip(launch.arguments, kernels[0][0].manifest.parameters, strict=True)
        arguments = [self._stored(value, DTYPES.get(element)) for value, element in pairs]
        record = self._words([*grid, *[0] * (Slot.ARGUMENTS - len(grid)), *arguments])
        for (symbol, manifest), condition in kernels:
            with e.when(condition & (programs > 0)):
                threads = e.min(self._threads, programs)
                if manifest.work is not None:
                    is_small = programs < _SMALL_LAUNCH // max(manifest.work, 1)
                    threads = e.select(is_small, 1, threads)
                fields: dict[str, Reg | int] = {
                    "run": e.named(f"@{symbol}", "ptr"),
                    "record": record,
                    "scratch": self._scratch,
                    "scratch_bytes": manifest.scratch_bytes,
                    "programs": programs,
                    "threads": threads,
                    "merges": manifest.merges,
                }
                if manifest.may_wait:
                    shared = e.allocate(
                        f"[{ctypes.sizeof(cooperative.CooperativeGrid) // 8} x i64]"
                    )
                    facts = f"{fields['run']}, {record}, i64 {manifest.scratch_bytes}, {programs}"
                    e.line(
                        f"call void @begin_grid({shared}, {facts}, i64 {DEADLOCK_SECONDS * 10**9})"
                    )
                    fields |= {"run": e.named("@join_grid", "ptr"), "programs": threads}
                job = self._words([fields.get(entry[0], 0) for entry in Job._fields_])
                e.line(f"call void @clear_counters({job})")
                e.effect(f"call ptr @share({self._words([job, 0, threads])})", "ptr")
                if manifest.may_wait:
                    e.line(f"call void @end_grid({shared})")
        failure = e.load(e.address(record, Slot.FAILURE, 8), "i64")
        with e.when(failure.ne(0)):
            e.line(f"call void @free({self._memory})")
            self._return_if(failure >= DEADLOCK, ExportStatus.DEADLOCK)
            e.leave(f"ret i32 {ExportStatus.ASSERTION.value}")


def _lines(size: Reg) -> Reg:
    return (size + (CACHE_LINE - 1)) & -CACHE_LINE
