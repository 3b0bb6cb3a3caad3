"""The native code between a launch and its programs: it finds scratch, and chooses who runs them.

Handing programs to other threads takes microseconds, so a launch that is small stays on its
caller's. Small is judged by how long the kernel's programs took last time, and checked on the first
few, since the arguments may have changed.
"""

from __future__ import annotations

import ctypes
import enum
from ctypes import c_int64, c_void_p
from functools import partial

from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.host import Fields, HostEmitter, module_of
from tilery_compiler.targets.cpu.layout import CACHE_LINE
from tilery_compiler.targets.cpu.manifest import Slot
from tilery_compiler.targets.cpu.runtime import cooperative
from tilery_compiler.targets.cpu.runtime.interrupts import SignalWatch, now, poll
from tilery_compiler.targets.cpu.runtime.openmp import Team

_SMALL_NANOSECONDS = 20_000
_IN_POOL = """\
declare void @clear_counters(ptr)
declare void @launch(ptr, ptr)
declare void @launch_in_team(ptr, ptr)
"""
_PARAMETERS = "ptr %threads, ptr %kernel, ptr %record, i64 %programs"


class LaunchStatus(enum.IntEnum):
    """Unless it is `DONE`, nothing has run."""

    DONE = 0
    NO_THREADS = 1
    NO_MEMORY = 2


class KernelInfo(ctypes.Structure):
    _fields_ = (
        ("run", c_void_p),
        ("scratch_bytes", c_int64),
        ("merges", c_int64),
        ("may_wait", c_int64),
        # For one program, when it was last timed; 0 before that.
        ("nanoseconds", c_int64),
    )


class Job(ctypes.Structure):
    """Its scratch has a cache line more for each thread than `scratch_bytes`."""

    _fields_ = (
        ("run", c_void_p),
        ("record", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("programs", c_int64),
        ("threads", c_int64),
        ("first", c_int64),
        ("merges", c_int64),
    )


class Threads(ctypes.Structure):
    """One for the process. OpenMP's `team` and our own `pool` are null until they exist."""

    _fields_ = (
        ("count", c_int64),
        ("team", c_void_p),
        ("pool", c_void_p),
        ("busy", c_int64),
        ("scratch_key", c_int64),
        ("watch", c_void_p),
        # Nanoseconds until programs that all wait are in a deadlock.
        ("patience", c_int64),
    )


class _Call(ctypes.Structure):
    _fields_ = (("kernel", c_void_p), ("record", c_void_p))


def module() -> str:
    own = poll, _poll_for_job, _run_timed, _launch, _spread
    return _IN_POOL + module_of([*own, *cooperative.writers()])


def _poll_for_job(e: HostEmitter) -> str:
    """For a caller that has run out of programs, and waits for the other threads."""
    record = Fields(_Call, Fields(Job, e.named("%job", "ptr"))["record"])["record"]
    watch = e.load(e.address(record, Slot.WATCH, 8), "ptr")
    e.call(Fields(SignalWatch, watch)["poll"], "void", watch, record)
    return e.finish("define void @poll_for_job(ptr %job)", "ret void")


def _run_timed(e: HostEmitter) -> str:
    """Stands in for a kernel's entry point, and notes how long a program took."""
    call, begin, end = Fields(_Call, e.named("%call", "ptr")), *_integers(e, "%begin", "%end")
    kernel, start = Fields(KernelInfo, call["kernel"]), now(e)
    e.call(kernel["run"], "void", call["record"], e.named("%scratch", "ptr"), begin, end)
    each = e.binary("udiv", now(e) - start, end - begin) + 1
    e.line(f"store atomic {each}, {kernel.at('nanoseconds')} monotonic, align 8")
    return e.finish(
        "define void @run_timed(ptr %call, ptr %scratch, i64 %begin, i64 %end)", "ret void"
    )


def _parameters(e: HostEmitter) -> tuple[Fields, Fields, Reg, Reg]:
    threads, kernel, record = (
        e.named(f"%{name}", "ptr") for name in ("threads", "kernel", "record")
    )
    return Fields(Threads, threads), Fields(KernelInfo, kernel), record, e.named("%programs", "i64")


def _launch(e: HostEmitter) -> str:
    threads, kernel, record, programs = _parameters(e)
    e.store(e.address(record, Slot.WATCH, 8), threads["watch"])
    spread = partial(e.call, e.named("@spread", "ptr"), "i64", threads.base)
    with e.when(kernel["may_wait"].ne(0), rarely=True):
        shared = Fields.on_stack(e, cooperative.CooperativeGrid).base
        joiner = Fields.on_stack(e, KernelInfo)
        join = e.named("@join_grid", "ptr")
        joiner["run"], joiner["scratch_bytes"] = join, kernel["scratch_bytes"]
        joiner["merges"], joiner["nanoseconds"] = 1, 0
        facts = kernel["run"], record, kernel["scratch_bytes"], programs, threads["patience"]
        e.call(e.named("@begin_grid", "ptr"), "void", shared, *facts)
        status = spread(joiner.base, record, e.min(programs, threads["count"]))
        e.call(e.named("@end_grid", "ptr"), "void", shared)
        e.leave(f"ret {status}")
    status = spread(kernel.base, record, programs)
    return e.finish(f"define i64 @tilery_launch({_PARAMETERS})", f"ret {status}")


def _spread(e: HostEmitter) -> str:
    threads, kernel, record, programs = _parameters(e)
    is_alone = programs.eq(1) | threads["count"].eq(1)
    team, pool = Fields(Team, _published(threads, "team")), _published(threads, "pool")

    def team_size() -> Reg:
        size = e.call(team["size"], "i32").to("sext", "i64")
        return e.select(size < team["least"], 0, e.min(size, threads["count"]))

    in_team = e.choose(is_alone | team.base.eq(0), lambda: e.const(0, "i64"), team_size)
    with e.when(~is_alone & in_team.eq(0) & pool.eq(0)):
        e.leave(f"ret i64 {LaunchStatus.NO_THREADS}")
    count = e.select(in_team.ne(0), in_team, e.select(is_alone, 1, threads["count"]))
    scratch = _scratch(e, threads, (kernel["scratch_bytes"] + CACHE_LINE) * count)
    with e.when(is_alone):
        e.call(kernel["run"], "void", record, scratch, 0, programs)
        e.leave(f"ret i64 {LaunchStatus.DONE}")

    call = Fields.on_stack(e, _Call)
    run = e.named("@run_timed", "ptr")
    done = StackVariable(e, programs * 0)
    call["kernel"], call["record"] = kernel.base, record

    def is_small() -> Reg:
        each = e.effect(f"load atomic i64, {kernel.at('nanoseconds')} monotonic, align 8", "i64")
        is_quick = each <= e.binary("udiv", _SMALL_NANOSECONDS, programs)
        return each.ne(0) & is_quick

    with e.when(is_small()):
        done.set(e.max(programs.lshr(3), 1))
        e.call(run, "void", call.base, scratch, 0, done.get())
    with e.when(~is_small()):
        was_busy = e.effect(f"atomicrmw xchg {threads.at('busy')}, i64 1 acquire", "i64")
        with e.when(was_busy.eq(0)):
            job = Fields.on_stack(e, Job)
            job["run"], job["record"], job["first"] = run, call.base, done.get()
            job["scratch"], job["scratch_bytes"] = scratch, kernel["scratch_bytes"]
            job["programs"], job["threads"] = programs - done.get(), count
            job["merges"] = kernel["merges"]
            e.line(f"call void @clear_counters({job.base})")
            e.branch(
                in_team.ne(0),
                lambda: e.line(f"call void @launch_in_team({team.base}, {job.base})"),
                lambda: e.line(f"call void @launch({pool}, {job.base})"),
            )
            e.line(f"store atomic i64 0, {threads.at('busy')} release, align 8")
            e.leave(f"ret i64 {LaunchStatus.DONE}")
    e.call(run, "void", call.base, scratch, done.get(), programs)
    return e.finish(f"define internal i64 @spread({_PARAMETERS})", f"ret i64 {LaunchStatus.DONE}")


def _published(threads: Fields, name: str) -> Reg:
    e = threads.base.emitter
    return e.effect(f"load atomic ptr, {threads.at(name)} acquire, align 8", "ptr")


def _scratch(e: HostEmitter, threads: Fields, size: Reg) -> Reg:
    """The scratch of all threads belongs to the caller, and only grows. It starts with its size."""
    key = threads["scratch_key"]
    block = StackVariable(e, e.c("system_local", "ptr")(key))
    held = e.choose(block.get().eq(0), lambda: size * 0, lambda: e.load(block.get(), "i64"))
    with e.when(held < size, rarely=True):
        e.c("free", "void")(block.get())
        block.set(e.c("calloc", "ptr")(size + 2 * CACHE_LINE, 1))
        e.c("system_set_local", "void")(key, block.get())
        with e.when(block.get().eq(0)):
            e.leave(f"ret i64 {LaunchStatus.NO_MEMORY}")
        e.store(block.get(), size)
    start = (block.get().to("ptrtoint", "i64") + (2 * CACHE_LINE - 1)) & -CACHE_LINE
    return start.to("inttoptr", "ptr")


def _integers(e: HostEmitter, *names: str) -> list[Reg]:
    return [e.named(name, "i64") for name in names]
