"""Programs that wait for each other finish as on a GPU, or report a deadlock at its line."""

import inspect
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tilery
import tilery.language as tl
from support.processes import in_a_new_process
from support.systems import needs_torch
from tilery.launch import executor
from tilery_compiler import progress
from tilery_compiler.targets.cpu.runtime.pool import the_pool
from tilery_compiler.targets.nvidia.simulator import kernel as simulator

#: More than the host has threads, or the simulator blocks in a batch.
PROGRAMS = 70


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(the_pool()._threads, "patience", 50_000_000)
    monkeypatch.setenv("TILERY_DEADLOCK_SECONDS", "0.05")


@pytest.fixture(params=["cpu", "interpreter", "sim:sm_80"])
def target(request):
    with tilery.target(request.param):
        yield request.param


def zeros(*counts):
    return [np.zeros(count, np.int32) for count in counts]


@tilery.jit
def wait_until(flag, value, HOW: tl.constexpr):
    """Gives a number that is not negative."""
    trips = 0
    if HOW == "atomic":
        while tl.atomic_add(flag, 0) < value:
            pass
    elif HOW == "volatile":
        while tl.load(flag, volatile=True) < value:
            trips += 1
    elif HOW == "break":
        while True:
            if tl.atomic_load(flag) >= value:
                break
            trips += 1
    elif HOW == "tile":
        while tl.min(tl.atomic_add(flag + tl.zeros([4], tl.int32), 0)) < value:
            pass
    elif HOW == "poll":
        tl.atomic_poll(flag, value)
    elif HOW == "timeout":
        trips = tl.atomic_poll(flag, value, timeout_ns=10**12).to(tl.int32) - 1
    elif HOW == "uncounted":
        while tl.load(flag) < value:
            pass
    elif HOW == "plain":
        while tl.load(flag) < value:
            trips += 1
    else:
        seen = 0
        while seen < value:
            while tl.atomic_cas(flag + 1, 0, 1) == 1:
                pass
            seen = tl.atomic_add(flag, 0)
            tl.atomic_xchg(flag + 1, 0)
    return trips


@tilery.jit
def meet(arrived, out, missing, HOW: tl.constexpr):
    tl.atomic_add(arrived, 1)
    trips = wait_until(arrived, tl.num_programs(0) + missing, HOW)
    tl.store(out + tl.program_id(0), tl.where(trips < 0, -1, tl.atomic_add(arrived, 0)))


@pytest.mark.parametrize("how", ["atomic", "volatile", "break", "tile", "poll", "timeout", "lock"])
def test_programs_meet_at_a_barrier(target, how):
    arrived, out = zeros(2, 40)
    meet[(40,)](arrived, out, 0, how)
    assert out.tolist() == [40] * 40


PLAIN = ("plain", "uncounted")


@pytest.mark.parametrize("how", ["atomic", "volatile", "break", "tile", "poll", "lock", *PLAIN])
def test_a_barrier_that_one_misses_is_a_deadlock(target, how):
    programs = 1 if how in PLAIN else 5  # Plain loads would race.
    with pytest.raises(tilery.KernelError, match="deadlock") as caught:
        meet[(programs,)](*zeros(2, 5), 1, how)
    found, (lines, first) = caught.value.diagnostic, inspect.getsourcelines(wait_until.fn)
    assert found.code == "deadlock" and first < found.span.line < first + len(lines)
    arrived, out = zeros(2, programs)
    meet[(programs,)](arrived, out, 0, how)
    assert out.tolist() == [programs] * programs


@tilery.jit
def rotate(arrived, tiles, rounds):
    """Each round, every program takes its neighbour's tile and adds one."""
    me, count, i = tl.program_id(0), tl.num_programs(0), tl.arange(0, 32)
    for done in range(rounds):
        tile = tl.load(tiles + (me + 1) % count * 32 + i)
        tl.atomic_add(arrived, 1)
        wait_until(arrived, (2 * done + 1) * count, "atomic")
        tl.store(tiles + me * 32 + i, tile + 1)
        tl.atomic_add(arrived, 1)
        wait_until(arrived, (2 * done + 2) * count, "atomic")


def test_a_cooperative_grid_passes_tiles_round(target):
    start = np.arange(PROGRAMS * 32, dtype=np.int32)
    rotate[(PROGRAMS,)](*zeros(1), tiles := start.copy(), 3, launch_cooperative_grid=True)
    assert (tiles == np.roll(start, -3 * 32) + 3).all()


@tilery.jit
def chain(ready, sums, STEP: tl.constexpr):
    me, total = tl.program_id(0), 0
    if me + STEP >= 0 and me + STEP < tl.num_programs(0):
        tl.atomic_poll(ready + me + STEP, 1)
        total = tl.load(sums + me + STEP)
    tl.store(sums + me, total + me)
    tl.atomic_xchg(ready + me, 1)


@pytest.mark.parametrize("step", [-1, 1])
def test_a_chain_waits_for_earlier_or_later_programs(target, step):
    ready, sums = zeros(PROGRAMS, PROGRAMS)
    chain[(PROGRAMS,)](ready, sums, step)
    assert (sums[::-step] == np.arange(PROGRAMS)[::-step].cumsum()).all()


@tilery.jit
def add_under_a_lock(lock, total):
    i = tl.arange(0, 64)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + i)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_lock_guards_a_critical_section(target):
    programs, (lock, total) = 50_000 if target == "cpu" else PROGRAMS, zeros(1, 64)
    add_under_a_lock[(programs,)](lock, total)
    assert (total == programs * np.arange(64)).all()


def test_a_barrier_for_more_than_fit_is_a_deadlock(target, monkeypatch):
    monkeypatch.setattr("tilery_compiler.targets.interpreter.program.MOST_RESIDENT", 64)
    monkeypatch.setattr(simulator, "MOST_RESIDENT", 64)
    programs = progress.MOST_RESIDENT + 1025
    with pytest.raises(tilery.KernelError, match="deadlock"):
        meet[(programs,)](*zeros(2, programs), 0, "atomic")


@tilery.jit
def wait_for_the_slow(flag, out, n, HOW: tl.constexpr):
    if tl.program_id(0) < tl.num_programs(0) - 1:
        wait_until(flag, 1, "atomic")
    elif HOW == "computes":
        x = 1.0
        for _ in range(n):
            x = tl.sqrt(x + 2)
        tl.store(out, x)
        tl.atomic_add(flag, 1)
    else:
        trips = 0
        while tl.atomic_add(flag, 0) == 0:
            if HOW == "counts":
                trips += 1
            else:
                tl.store(out, trips := tl.load(out) + 1)
            if trips == n:
                tl.store(out, 2)
                tl.atomic_add(flag, 1)


@pytest.mark.parametrize("how", ["computes", "counts", "counts in memory"])
def test_a_slow_program_is_no_deadlock(target, how, monkeypatch):
    monkeypatch.setattr(the_pool()._threads, "patience", 0)
    monkeypatch.setenv("TILERY_DEADLOCK_SECONDS", "0")
    flag, out = zeros(1, 1)
    wait_for_the_slow[(4,)](flag, out, 3_000_000 if target == "cpu" else 300, how)
    assert (flag[0], out[0]) == (1, 2)


@pytest.mark.parametrize("target", ["cpu", "interpreter"], indirect=True)
def test_the_host_may_end_a_wait(target, monkeypatch):
    monkeypatch.setattr(the_pool()._threads, "patience", 10**12)
    monkeypatch.setenv("TILERY_DEADLOCK_SECONDS", "inf")
    arrived, out = zeros(2, 3)

    def arrive_late():
        while arrived[0] < 3:
            time.sleep(0.001)
        time.sleep(0.2)
        arrived[0] = 4

    threading.Thread(target=arrive_late, daemon=True).start()
    meet[(3,)](arrived, out, 1, "volatile" if target == "cpu" else "atomic")
    assert out.tolist() == [4] * 3


@tilery.jit
def fail_before_the_barrier(arrived):
    tl.device_assert(tl.program_id(0) < 6, "too far")
    tl.atomic_add(arrived, 1)
    wait_until(arrived, 7, "atomic")


def test_a_failed_assertion_is_reported_in_place_of_the_deadlock_that_follows(target):
    with pytest.raises(tilery.KernelError, match="too far"):
        fail_before_the_barrier[(7,)](*zeros(1), debug=True)


def system_threads():
    """Only Linux lists them."""
    return len(list(Path("/proc/self/task").glob("*"))) if sys.platform == "linux" else None


def repeat_natively(with_torch):
    if with_torch:
        import torch

        torch.ones(10**6).exp()
    for _ in range(3):
        meet[(9,)](*zeros(2, 9), 0, "atomic")
    executor.execute, threads = None, system_threads()
    with pytest.raises(tilery.KernelError, match="deadlock"):
        meet[(9,)](np.int32([-1, 0]), *zeros(9), 0, "atomic")
    arrived, out = zeros(2, 9)
    meet[(9,)](arrived, out, 0, "atomic")
    assert out.tolist() == [9] * 9
    time.sleep(0.1)
    assert system_threads() == threads


@pytest.mark.parametrize(
    ("threads", "with_torch"),
    [("1", False), ("2", False), pytest.param("2", True, marks=needs_torch)],
)
def test_repeated_launches_have_the_same_outcomes_and_leave_no_threads(threads, with_torch):
    settings = {"TILERY_NUM_THREADS": threads, "TILERY_TARGET": "cpu"}
    assert in_a_new_process(repeat_natively, with_torch, **settings) == 0


@pytest.mark.parametrize("setting", ["-1", "soon", "nan"])
def test_a_bad_patience_is_named(setting, monkeypatch):
    monkeypatch.setenv("TILERY_DEADLOCK_SECONDS", setting)
    with pytest.raises(tilery.CallError, match=f"TILERY_DEADLOCK_SECONDS is `{setting}`"):
        progress.deadlock_seconds()
