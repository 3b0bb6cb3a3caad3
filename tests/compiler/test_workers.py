"""Compiles that other processes help with."""

import os
import sys
import threading
import time
from dataclasses import replace

import pytest

from support.lowered import lowered
from tilery_compiler import workers
from tilery_compiler.backend.target import target_named
from tilery_compiler.diagnostics import TileryError
from tilery_compiler.driver import Compilation

BODY = "c = arange({})\nassert n > 0\nstore(y + c, exp(load(x + c)))"


@pytest.fixture
def pool(monkeypatch):
    """A new one, which starts a worker at once."""
    cpu = target_named("cpu")
    monkeypatch.setattr(cpu, "properties", replace(cpu.properties, cores=2))
    monkeypatch.setattr(workers, "WORTH_STARTING", 0)
    workers._pool.cache_clear()
    yield lambda: workers._pool(os.getpid())
    workers._pool.cache_clear()


def compilations(target="cpu", body=BODY):
    return [Compilation(target, {"tile": lowered(body.format(size))}) for size in (16, 64, 256)]


def finish(batch_of, wait=False):
    """With `wait`, the caller leaves all to a worker that is running."""
    with workers.CompileBatch() as batch:
        for compilation in batch_of:
            batch.add(compilation)
        while wait and not all(job.done() for job in batch._jobs.values()):
            time.sleep(0.01)
    return [compilation.is_finished for compilation in batch_of]


def start_worker(pool):
    """Gives the thread that feeds it."""
    pool().consider(1, [(compilations()[0], workers.Future())])
    (feeder,) = pool()._feeders
    return feeder


@pytest.fixture
def processes(monkeypatch):
    """The workers that have been started."""
    started = []

    def popen(*args, start=workers.Popen, **kwargs):
        started.append(start(*args, **kwargs))
        return started[-1]

    monkeypatch.setattr(workers, "Popen", popen)
    return started


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_a_worker_makes_the_same_code(pool, monkeypatch, target):
    start_worker(pool)
    monkeypatch.setattr(workers, "_compile", None)
    helped = compilations(target)
    assert finish(helped, wait=True) == [True] * 3
    assert [x.loadable for x in helped] == [x.loadable for x in compilations(target)]


def test_a_worker_with_another_compiler_makes_nothing(pool, monkeypatch):
    start_worker(pool)
    monkeypatch.setattr(workers, "setting_digest", lambda *_: "older")
    assert finish(compilations(), wait=True) == [False] * 3


def test_the_caller_does_all_if_no_worker_starts(pool, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert finish(compilations()) == [True] * 3


def test_an_error_waits_until_the_code_is_asked_for(pool):
    refused = compilations(body="breakpoint()")
    assert finish(refused) == [False] * 3
    with pytest.raises(TileryError, match="breakpoint"):
        _ = refused[0].loadable


def test_a_worker_ends_though_its_pipe_stays_open(pool, processes):
    """As it does in a forked child."""
    feeder = start_worker(pool)
    finish(compilations(), wait=True)
    with open(os.dup(processes[0].stdin.fileno()), "wb"):
        feeder.join(60)
        assert not feeder.is_alive()
        assert processes[0].poll() is not None


def test_another_worker_follows_one_that_was_stopped(pool, processes):
    feeder = start_worker(pool)
    finish(compilations(), wait=True)
    processes[0].kill()
    finish(compilations())
    feeder.join()
    start_worker(pool)
    assert finish(compilations(), wait=True) == [True] * 3


@pytest.mark.filterwarnings("error")
def test_a_kernel_too_deep_to_send_is_left_to_the_caller(pool, monkeypatch):
    def too_deep(*_):
        raise RecursionError

    monkeypatch.setattr(workers, "_send", too_deep)
    feeder = start_worker(pool)
    feeder.join()
    assert pool()._can_start
    assert finish(compilations()[:1]) == [True]


def test_a_kernel_is_lowered_on_the_caller_s_thread(pool):
    threads = []

    def lower():
        threads.append(threading.current_thread())
        return lowered(BODY.format(16))

    start_worker(pool)
    assert finish([Compilation("cpu", {"tile": lower})], wait=True) == [True]
    assert threads == [threading.current_thread()]
