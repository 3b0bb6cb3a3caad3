"""Native code that runs a launch whose programs may wait for each other, as progress.py describes.

The usual threads take such programs one at a time. A program in a spin loop (spinning.py) gives way
to other threads, and once it has waited a while, it votes. If all running programs have voted, the
last one starts more threads or, if no more programs can start, reports a deadlock.

A vote follows whole trips that began in the present epoch, and an epoch ends whenever a program
starts or stops waiting. So a program that is slow, or not scheduled, is never taken for stuck.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int64, c_void_p

from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.host import Fields, HostEmitter, Writer
from tilery_compiler.progress import MOST_RESIDENT
from tilery_compiler.targets.cpu.layout import CACHE_LINE
from tilery_compiler.targets.cpu.manifest import Slot
from tilery_compiler.targets.cpu.runtime.interrupts import SignalWatch, failure, now

#: Nanoseconds until a loop asks for more threads: if its trips are all alike; if only what it polls
#: is, as under a timeout; and in any case, since it may be taking turns at a lock.
_STUCK, _IDLE, _BUSY = 100_000, 2_000_000, 200_000_000
#: Added threads take this much scratch, unless they are few.
_ADDED_BYTES, _FEW_THREADS = 2**30, 256
_PROGRAMS_BETWEEN_POLLS = 64
#: The units of the three counts in `CooperativeGrid.ballot`.
_VOTE, _THREAD, _EPOCH = 1, 2**16, 2**32


class CooperativeGrid(ctypes.Structure):
    """One for a launch. It takes the `SignalWatch`'s place in the record, and starts alike."""

    _fields_ = (
        *((name, c_void_p) for name in ("poll", "spin", "resume", "watch", "run", "record")),
        *((name, c_int64) for name in ("scratch_bytes", "programs", "next", "ballot")),
        # The last `_Added` thread, and how many more there may be.
        ("added", c_void_p),
        ("room", c_int64),
        *((name, c_int64) for name in ("patience", "is_growing", "grown_at", "resumed_at")),
    )


class Spin(ctypes.Structure):
    """One run of a spin loop: its last two hashes, and when the first or either last changed."""

    _fields_ = (
        ("vote", c_void_p),
        *((name, c_int64) for name in ("began_at", "polled", "carried", "polled_at", "moved_at")),
        *((name, c_int64) for name in ("is_candidate", "epoch")),
    )


class _Added(ctypes.Structure):
    """A thread, whose scratch follows."""

    _fields_ = (("grid", c_void_p), ("earlier", c_void_p), ("handle", c_int64))


#: For a launcher. It calls the first, runs the second in place of the kernel, and calls the third.
DECLARATIONS = """
declare void @begin_grid(ptr, ptr, ptr, i64, i64, i64)
declare void @join_grid(ptr, ptr, i64, i64)
declare void @end_grid(ptr)
"""


def writers() -> list[Writer]:
    return [_begin, _join, _end, _poll, _work, _next_epoch, _spin, _resume, _grow, _start]


def _grid(e: HostEmitter) -> Fields:
    return Fields(CooperativeGrid, e.named("%grid", "ptr"))


def _call(e: HostEmitter, name: str, *args: Reg | int) -> None:
    e.call(e.named(f"@grid_{name}", "ptr"), "void", *args)


def _read(grid: Fields, name: str) -> Reg:
    return grid.base.emitter.effect(f"load atomic i64, {grid.at(name)} seq_cst, align 8", "i64")


def _write(grid: Fields, name: str, value: Reg) -> None:
    grid.base.emitter.line(f"store atomic {value}, {grid.at(name)} seq_cst, align 8")


def _swap_ballot(grid: Fields, old: Reg, new: Reg) -> Reg:
    e = old.emitter
    outcome = e.effect(f"cmpxchg {grid.at('ballot')}, {old}, {new} seq_cst seq_cst", "{i64, i1}")
    return e.effect(f"extractvalue {outcome}, 1", "i1")


def _threads(ballot: Reg) -> Reg:
    return (ballot & (_EPOCH - 1)).lshr(_THREAD.bit_length() - 1)


def _begin(e: HostEmitter) -> str:
    grid, record, size = _grid(e), e.named("%record", "ptr"), e.named("%scratch_bytes", "i64")
    e.c("memset", "ptr")(grid.base, 0, ctypes.sizeof(CooperativeGrid))
    for name in ("poll", "spin", "resume"):
        grid[name] = e.named(f"@grid_{name}", "ptr")
    grid["run"], grid["record"], grid["scratch_bytes"] = e.named("%run", "ptr"), record, size
    grid["programs"], grid["patience"] = e.named("%programs", "i64"), e.named("%patience", "i64")
    grid["room"] = e.min(
        e.max(e.binary("udiv", _ADDED_BYTES, size + 1), _FEW_THREADS), MOST_RESIDENT
    )
    grid["watch"] = e.load(slot := e.address(record, Slot.WATCH, 8), "ptr")
    e.store(slot, grid.base)
    parameters = (
        "ptr %grid, ptr %run, ptr %record, i64 %scratch_bytes, i64 %programs, i64 %patience"
    )
    return e.finish(f"define void @begin_grid({parameters})", "ret void")


def _join(e: HostEmitter) -> str:
    grid = e.load(e.address(e.named("%record", "ptr"), Slot.WATCH, 8), "ptr")
    _call(e, "next_epoch", grid, 1)
    _call(e, "work", grid, e.named("%scratch", "ptr"))
    header = "define void @join_grid(ptr %record, ptr %scratch, i64 %begin, i64 %end)"
    return e.finish(header, "ret void")


def _end(e: HostEmitter) -> str:
    grid = _grid(e)
    with e.repeat() as go_on_if:
        go_on_if(_threads(_read(grid, "ballot")).ne(0))
        _call(e, "poll", grid.base, grid["record"])
        e.c("system_sleep", "void")(50)
    with e.repeat() as go_on_if:
        added = Fields(_Added, grid["added"])
        go_on_if(added.base.ne(0))
        e.c("system_join", "void")(added["handle"])
        grid["added"] = added["earlier"]
        e.c("free", "void")(added.base)
    return e.finish("define void @end_grid(ptr %grid)", "ret void")


def _poll(e: HostEmitter) -> str:
    watch = Fields(SignalWatch, _grid(e)["watch"])
    with e.when(watch.base.ne(0)):
        e.call(watch["poll"], "void", watch.base, e.named("%record", "ptr"))
    return e.finish("define void @grid_poll(ptr %grid, ptr %record)", "ret void")


def _work(e: HostEmitter) -> str:
    """For a thread that the ballot already counts."""
    grid, done = _grid(e), StackVariable(e, e.const(0, "i64"))
    run, record, programs = grid["run"], grid["record"], grid["programs"]
    with e.repeat() as go_on_if:
        go_on_if(failure(record).eq(0))
        number = e.effect(f"atomicrmw add {grid.at('next')}, i64 1 seq_cst", "i64")
        go_on_if(number.below(programs))
        e.call(run, "void", record, e.named("%scratch", "ptr"), number, number + 1)
        done.set(done.get() + 1)
        with e.when((done.get() & (_PROGRAMS_BETWEEN_POLLS - 1)).eq(0)):
            _call(e, "poll", grid.base, record)
    _call(e, "next_epoch", grid.base, -1)
    return e.finish("define void @grid_work(ptr %grid, ptr %scratch)", "ret void")


def _next_epoch(e: HostEmitter) -> str:
    """Voids all votes, and counts threads that come or go."""
    grid, step = _grid(e), e.named("%threads", "i64") * _THREAD + _EPOCH
    with e.repeat() as go_on_if:
        ballot = _read(grid, "ballot")
        go_on_if(~_swap_ballot(grid, ballot, (ballot & -_THREAD) + step))
    return e.finish("define void @grid_next_epoch(ptr %grid, i64 %threads)", "ret void")


def _spin(e: HostEmitter) -> str:
    grid, spin, moment = _grid(e), Fields(Spin, e.named("%spin", "ptr")), now(e)
    polled, carried = e.named("%polled", "i64"), e.named("%carried", "i64")
    with e.when(spin["began_at"].eq(0)):
        spin["began_at"], spin["polled"], spin["carried"] = moment, ~polled, carried
    is_new = polled.ne(spin["polled"])
    with e.when(is_new):
        spin["polled_at"] = moment
    with e.when(is_new | carried.ne(spin["carried"])):
        spin["moved_at"] = moment
    spin["polled"], spin["carried"] = polled, carried

    ballot, grown_at = _read(grid, "ballot"), _read(grid, "grown_at")
    stuck, idle, busy = (
        moment - e.max(spin[name], grown_at) for name in ("moved_at", "polled_at", "began_at")
    )
    can_grow = (_read(grid, "room") > 0) & (_read(grid, "next") < grid["programs"])
    wants_more = (stuck > _STUCK) | (idle > _IDLE) | (busy > _BUSY)
    is_candidate = e.select(can_grow, wants_more, stuck > grid["patience"])
    epoch, was_candidate = ballot & -_EPOCH, spin["is_candidate"].ne(0)
    with e.when(is_candidate.ne(was_candidate)):
        _call(e, "next_epoch", grid.base, 0)
    has_looked = is_candidate & was_candidate & epoch.eq(spin["epoch"])
    spin["is_candidate"], spin["epoch"] = is_candidate.to("zext", "i64"), epoch
    may_vote = has_looked & epoch.ne(e.load(spin["vote"], "i64"))
    with e.when(may_vote), e.when(_swap_ballot(grid, ballot, ballot + _VOTE)):
        e.store(spin["vote"], epoch)
        with e.when(((ballot + _VOTE) & (_THREAD - 1)).eq(_threads(ballot))):
            with e.when(~can_grow):
                e.leave("ret i1 true")
            _write(grid, "is_growing", e.const(1, "i64"))
            _call(e, "grow", grid.base, _threads(ballot))
            _write(grid, "is_growing", e.const(0, "i64"))

    # The longer nothing has happened, and the more threads wait, the longer each sleeps.
    quiet = e.min(stuck, moment - _read(grid, "resumed_at"))
    longest = _threads(ballot) * 40
    microseconds = e.select(
        _read(grid, "is_growing").ne(0), longest, e.min(quiet >> 14, longest + 1000)
    )
    with e.when(microseconds > 50):
        e.c("system_sleep", "void")(microseconds)
    with e.when(~is_new | grown_at.ne(0)):
        e.c("system_yield", "void")()
    header = "define i1 @grid_spin(ptr %grid, ptr %spin, i64 %polled, i64 %carried)"
    return e.finish(header, "ret i1 false")


def _resume(e: HostEmitter) -> str:
    grid = _grid(e)
    _write(grid, "resumed_at", now(e))
    with e.when(Fields(Spin, e.named("%spin", "ptr"))["is_candidate"].ne(0)):
        _call(e, "next_epoch", grid.base, 0)
    return e.finish("define void @grid_resume(ptr %grid, ptr %spin)", "ret void")


def _grow(e: HostEmitter) -> str:
    """One thread at a time is here, since it does not vote meanwhile."""
    grid = _grid(e)
    threads = e.named("%threads", "i64")
    # A vote among many takes long.
    wanted = e.min(
        e.select(threads < _FEW_THREADS, threads, threads * 4),
        grid["programs"] - _read(grid, "next"),
    )
    count = e.min(wanted, _read(grid, "room"))
    _write(grid, "room", _read(grid, "room") - e.max(count, 0))
    with e.loop(0, count):
        _call(e, "next_epoch", grid.base, 1)
        added = Fields(_Added, e.c("calloc", "ptr")(grid["scratch_bytes"] + 2 * CACHE_LINE, 1))

        def create(added: Fields = added) -> Reg:
            added["grid"], added["earlier"] = grid.base, grid["added"]
            start = e.named("@grid_start", "ptr")
            return ~e.c("system_start", "i1")(added.at("handle"), start, added.base)

        with e.when(e.choose(added.base.eq(0), lambda: e.const(1, "i1"), create)):
            e.c("free", "void")(added.base)
            _write(grid, "room", e.const(0, "i64"))
            _call(e, "next_epoch", grid.base, -1)
            e.leave("ret void")
        grid["added"] = added.base
    _write(grid, "grown_at", now(e))
    _call(e, "next_epoch", grid.base, 0)
    return e.finish("define void @grid_grow(ptr %grid, i64 %threads)", "ret void")


def _start(e: HostEmitter) -> str:
    added = Fields(_Added, e.named("%added", "ptr"))
    scratch = (added.base.to("ptrtoint", "i64") + (2 * CACHE_LINE - 1)) & -CACHE_LINE
    _call(e, "work", added["grid"], scratch.to("inttoptr", "ptr"))
    return e.finish("define ptr @grid_start(ptr %added)", "ret ptr null")
