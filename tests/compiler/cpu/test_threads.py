import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.ir_text import arguments
from support.lowered import lowered
from support.systems import FORKS, needs_torch, only_on
from tilery_compiler.diagnostics import CallError
from tilery_compiler.driver import Compilation
from tilery_compiler.targets.cpu.runtime import pool

#: Each program adds its number to its own element, through a large tile in scratch.
COUNT = """
    p = (program_id(2) * num_programs(1) + program_id(1)) * num_programs(0) + program_id(0)
    for i in range(n) {
        atomic_add(ids + p, i32(max(cumsum(full([5000], p, i64)))) // 5000)
    }"""

#: Ends only if `n` programs run at the same time.
MEET = "atomic_add(ids, 1)\nwhile atomic_add(ids, 0) < n {\n}"


def launcher(body):
    launch = Compilation("cpu", {"tile": lowered(body)}).executable.launch

    def run(grid, n):
        floats, ids = np.zeros(1, np.float32), np.zeros(np.prod(grid), np.int32)
        launch(grid, arguments(floats, floats.copy(), ids, n, 0))
        return ids.tolist()

    return run


def in_a_new_process(script, threads):
    start = "from test_threads import *\n"
    paths = os.pathsep.join([*(str(Path(__file__).parents[up]) for up in (0, 2)), *sys.path])
    settings = {**os.environ, "TILERY_NUM_THREADS": str(threads), "PYTHONPATH": paths}
    command = [sys.executable, "-c", start + textwrap.dedent(script)]
    subprocess.run(command, env=settings, check=True, timeout=120)


def test_atomics_in_groups_and_alone_lose_nothing_to_each_other():
    run = launcher("atomic_add(ids + program_id(0) % 2 + arange(64), 1)")
    assert run((20_000, 1, 1), 0)[:66] == [10_000, *[20_000] * 63, 10_000, 0]


def test_every_program_runs_once_also_from_many_callers():
    run, grids = launcher(COUNT), [(1, 1, 1), (2, 1, 1), (7, 3, 5), (0, 4, 1), (301, 1, 1)] * 20
    with ThreadPoolExecutor(4) as callers:
        for grid, counts in zip(grids, callers.map(lambda grid: run(grid, 2), grids), strict=True):
            assert counts == list(range(0, 2 * np.prod(grid), 2))


@pytest.mark.parametrize(
    "first", ["", pytest.param("import torch; torch.ones(10**6).exp()", marks=needs_torch)]
)
def test_threads_run_together_after_sleeping_and_after_a_fork(first):
    script = f"""
        {first}
        import time
        meet = launcher(MEET)
        for pause in (0, 0, 0.05, 0):
            time.sleep(pause)
            assert meet((3, 1, 1), 3)[0] == 3
        if {FORKS} and (child := os.fork()) == 0:
            os._exit(meet((3, 1, 1), 3)[0])
        assert not {FORKS} or os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    """
    in_a_new_process(script, threads=3)


@needs_torch
@only_on("linux")
@pytest.mark.parametrize(("ours", "theirs", "shares"), [(3, 3, True), (2, 4, True), (4, 2, False)])
def test_launches_between_pytorch_s_ops_start_no_threads(ours, theirs, shares):
    script = f"""
        import torch
        torch.set_num_threads({theirs})
        run, x = launcher(COUNT), torch.ones(10**6)
        x + x
        first = seen = set(os.listdir("/proc/self/task"))
        for _ in range(20):
            assert run((40, 1, 1), 2) == list(range(0, 80, 2))
            x + x
            seen = seen | set(os.listdir("/proc/self/task"))
        assert len(seen - first) == {0 if shares else ours - 1}
    """
    in_a_new_process(script, ours)


@needs_torch
@only_on("linux")
@pytest.mark.parametrize("setting", ["OMP_PROC_BIND=close", "OMP_PLACES=cores"])
def test_our_threads_keep_the_cores_that_openmp_takes_from_their_starter(setting, monkeypatch):
    monkeypatch.setenv("TILERY_OPENMP", "0")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = f"""
        cores, count = os.sched_getaffinity(0), pool.thread_count.__wrapped__()
        os.environ.update([{setting.split("=")}])
        import torch
        pinned, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        assert pool.thread_count() == count
        launcher(COUNT)((40, 1, 1), 2)
        workers = set(os.listdir("/proc/self/task")) - before
        assert [os.sched_getaffinity(int(worker)) for worker in workers] == [cores] * (count - 1)
        assert os.sched_getaffinity(0) == pinned
    """
    in_a_new_process(script, threads="")


def test_a_launch_that_turns_out_small_or_large_still_runs_each_program_once():
    run = launcher(COUNT)
    for n in (0, 0, 30, 0, 1, 0, 0, 30):
        assert run((40, 1, 1), n) == [n * program for program in range(40)]


def test_python_runs_during_a_launch():
    script = """
        import threading
        ids, floats = np.zeros(1, np.int32), np.zeros(1, np.float32)
        launch = Compilation("cpu", {"tile": lowered(MEET)}).executable.launch
        def join_in():
            while not ids[0]:
                pass
            ids[0] = 2
        threading.Thread(target=join_in).start()
        launch((1, 1, 1), arguments(floats, floats.copy(), ids, 2, 0))
    """
    in_a_new_process(script, threads=1)


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "99999"])
def test_a_bad_thread_count_is_named(setting, monkeypatch):
    monkeypatch.setenv("TILERY_NUM_THREADS", setting)
    with pytest.raises(CallError, match=f"TILERY_NUM_THREADS is `{setting}`"):
        pool.thread_count.__wrapped__()


@pytest.mark.parametrize(("setting", "is_one"), [("1", True), ("1,4", True), ("many", False)])
def test_openmp_s_thread_count_is_a_limit(setting, is_one, monkeypatch):
    monkeypatch.delenv("TILERY_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    unlimited = pool.thread_count.__wrapped__()
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert pool.thread_count.__wrapped__() == (1 if is_one else unlimited)
