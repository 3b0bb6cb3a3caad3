"""Writes the code that launches a `Step`, on the CPU's threads or through NVIDIA's driver."""

from __future__ import annotations

from functools import partial

from tilery.launch.native.objects import ObjectEmitter, Record
from tilery.launch.native.records import MOST_WORDS, NOT_LAUNCHED, CpuLaunch, GpuLaunch
from tilery_compiler.llvm.emitter import Reg, Variable
from tilery_compiler.targets.cpu.manifest import Slot
from tilery_compiler.targets.nvidia.ptx.limits import GRID_LIMITS
from tilery_compiler.targets.nvidia.runtime.device import DEFAULT


def launch(e: ObjectEmitter, step: Record, record: Reg) -> None:
    """Leaves the function with null after an exception."""
    x, y, z = grid = [e.word(record, Slot.GRID + axis) for axis in range(3)]
    with e.when((x * y * z).ne(0)):
        status, how = Variable(e, e.const(NOT_LAUNCHED, "i64")), step["launch"]
        with e.when(how.ne(e.none)):
            e.branch(
                step["is_on_gpu"].ne(0),
                partial(_on_gpu, e, Record(e, GpuLaunch, how), record, grid, status),
                partial(_on_cpu, e, Record(e, CpuLaunch, how), record, x * y * z, status),
            )
        with e.when((status.get() | e.word(record, Slot.FAILURE)).ne(0), rarely=True):
            _conclude(e, step, record, status.get())


def _on_cpu(e: ObjectEmitter, how: Record, record: Reg, programs: Reg, status: Variable) -> None:
    function, threads, kernel = (how.pointer(name) for name in CpuLaunch._fields)
    with e.without_gil():
        status.set(e.call(function, "i64", threads, kernel, record, programs))


def _on_gpu(e: ObjectEmitter, how: Record, record: Reg, grid: list[Reg], status: Variable) -> None:
    """Leaves `status` as it is if another context is current, or if the grid is too large."""
    current = e.allocate("i64")
    e.store(current, e.const(0, "i64"))
    is_usual = e.call(how.pointer("get_context"), "i32", current).eq(0)
    is_usual &= e.load(current, "i64").eq(how["context"])
    for extent, limit in zip(grid, GRID_LIMITS, strict=True):
        is_usual &= extent <= limit
    with e.when(is_usual):
        table, offsets = e.allocate(f"[{MOST_WORDS} x ptr]"), how["offsets"]
        with e.loop(0, e.length(offsets)) as index:
            e.set_word(table, index, e.address(record, e.integer(e.item(offsets, index))))
        block = how["threads"], e.const(1, "i64"), e.const(1, "i64")
        sizes = (size.to("trunc", "i32") for size in (*grid, *block, how["shared_bytes"]))
        arguments = how.pointer("function"), *sizes, _stream(e, how), table, e.const(0, "ptr")
        function = how.pointer("launch")
        with e.without_gil():  # It waits while the stream's queue is full.
            status.set(e.call(function, "i32", *arguments).to("zext", "i64"))


def _stream(e: ObjectEmitter, how: Record) -> Reg:
    number = e.invoke(how["stream"])
    e.leave_if(number.eq(0), number)
    handle = e.integer(number)
    e.release(number)
    return e.select(handle.eq(0), DEFAULT, handle).to("inttoptr", "ptr")


def _conclude(e: ObjectEmitter, step: Record, record: Reg, status: Reg) -> None:
    numbers = e.allocate("i32")
    e.store(numbers, e.const(int.from_bytes(b"LL", "little"), "i32"))
    # The format is `LL`. A variadic function's type must be spelt out.
    function = e.symbol("PyObject_CallFunction")
    arguments = f"{step['conclude']}, {numbers}, {record}, {status}"
    result = e.effect(f"call ptr (ptr, ptr, ...) {function.text}({arguments})", "ptr")
    e.leave_if(e.release(result).eq(0), e.const(0, "ptr"))
