"""Signals during a launch on the CPU. None of these launches would end by itself."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import tilery
import tilery.language as tl
from support.processes import in_a_new_process
from support.systems import FORKS, needs_torch
from tilery.launch import executor

STARTED, GO_ON = 0, 1


@tilery.jit
def endless_while(flags, n):
    tl.atomic_add(flags + STARTED, 1)
    x = tl.full([], 1, tl.int32)
    while x < n:
        x = x * 3 % 7
    tl.store(flags + 2, x)


@tilery.jit
def long_for(flags, n):
    tl.atomic_add(flags + STARTED, 1)
    x = tl.zeros([64], tl.float32)
    for _ in range(n):
        for i in range(n):
            x = tl.sqrt(x + i)
    tl.store(flags + 2, tl.sum(x))


@tilery.jit
def short_loops(flags, n):
    """None is long by itself."""
    tl.atomic_add(flags + STARTED, 1)
    x, trips = tl.zeros([8], tl.float32), min(n, 10_000)
    for _ in range(trips):
        for _ in range(trips):
            for _ in range(trips):
                for i in range(trips):
                    x = tl.sqrt(x + i)
    tl.store(flags + 2, tl.sum(x))


@tilery.jit
def no_loop(flags, n):
    tl.store(flags + STARTED, 1)


@tilery.jit
def last_one_is_endless(flags, n):
    """The first program, which is the caller's, waits until another thread has the last."""
    if tl.program_id(0) == 0:
        while tl.atomic_add(flags + STARTED, 0) < min(n, 1):
            pass
    else:
        tl.atomic_add(flags + STARTED, 1)
        while tl.atomic_add(flags + GO_ON, 0) < n:
            pass


@tilery.jit
def keep_a_tile(flags, y, first):
    tile = tl.cumsum(tl.full([4096], first, tl.int32))
    tl.atomic_add(flags + STARTED, 1)
    while tl.atomic_add(flags + GO_ON, 0) == 0:
        pass
    tl.store(y + tl.arange(0, 4096), tile)


def signal_once_started(flags, number):
    def send():
        while not flags[STARTED]:
            time.sleep(0.001)
        signal.raise_signal(number)

    threading.Thread(target=send, daemon=True).start()


def interrupt(kernel, grid, is_repeat):
    flags = np.zeros(3, np.int32)
    signal_once_started(flags, signal.SIGINT)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if is_repeat:
            patch.setattr(executor, "execute", None)
        kernel[grid](flags, 2**30)


def interrupt_every_kind(with_torch):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if with_torch:
        import torch

        torch.ones(10**6).exp()
    launches = [(endless_while, (1,)), (long_for, (9,)), (no_loop, (2**31 - 1, 2**20))]
    launches += [(short_loops, (1,)), (last_one_is_endless, (2,)), (last_one_is_endless, (20,))]
    for kernel, grid in launches:
        interrupt(kernel, grid, is_repeat=False)
        for _ in range(3):
            flags = np.zeros(3, np.int32)
            kernel[(2,)](flags, 0)
            assert flags[STARTED]
        interrupt(kernel, grid, is_repeat=True)
    if not FORKS:
        return
    if (child := os.fork()) == 0:
        interrupt(long_for, (9,), is_repeat=True)
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("with_torch", [False, pytest.param(True, marks=needs_torch)])
def test_ctrl_c_stops_every_thread_and_later_launches_work(with_torch):
    settings = {"TILERY_NUM_THREADS": "3", "TILERY_TARGET": "cpu"}
    assert in_a_new_process(interrupt_every_kind, with_torch, **settings) == 0


def launch_within_a_handler():
    flags, outer, inner = np.zeros(2, np.int32), np.zeros(4096, np.int32), np.zeros(4096, np.int32)

    def handler(*_):
        keep_a_tile[(1,)](np.ones(2, np.int32), inner, 5)
        flags[GO_ON] = 1

    signal.signal(signal.SIGTERM, handler)
    signal_once_started(flags, signal.SIGTERM)
    keep_a_tile[(1,)](flags, outer, 3)
    assert (outer == 3 * np.arange(1, 4097)).all()
    assert (inner == 5 * np.arange(1, 4097)).all()


def test_a_handler_that_does_not_raise_leaves_the_launch_whole():
    assert in_a_new_process(launch_within_a_handler, TILERY_TARGET="cpu") == 0
