"""A forked child goes on working, whatever its parent's other threads were doing."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import tilery
import tilery.language as tl
from support.processes import in_a_new_process
from tilery_compiler import forks

SETTINGS = {"TILERY_NUM_THREADS": "2", "TILERY_TARGET": "cpu", "OMP_NUM_THREADS": "2"}
inside, PARENT = threading.Event(), os.getpid()


@tilery.jit
def number(out):
    tl.store(out + tl.program_id(0), tl.program_id(0))


def numbers_are_right(count=100_000):
    number[(count,)](out := np.zeros(count, np.int32))
    return out.tolist() == list(range(count))


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def fork_within(module, name):
    """Another thread stays for good in a function that the first launch calls."""
    usual = getattr(module := import_module(f"tilery_compiler.{module}"), name)

    def linger(*args, **kwargs):
        if os.getpid() == PARENT:
            inside.set()
            threading.Event().wait()
        return usual(*args, **kwargs)

    setattr(module, name, linger)
    threading.Thread(target=numbers_are_right, daemon=True).start()
    assert inside.wait(60)
    assert holds_in_a_child(numbers_are_right)


@pytest.mark.parametrize(
    "place",
    [
        ("driver", "print_function"),
        ("targets.cpu", "generate"),
        ("targets.cpu.runtime.pool", "_python"),
    ],
)
def test_fork_while_another_thread_holds_our_locks(place):
    assert in_a_new_process(fork_within, *place, **SETTINGS, TILERY_CACHE_MB="0") == 0


def fork_within_an_import():
    class Announcer:
        def find_spec(self, name, *_):
            if name == "tilery_compiler.targets.cpu.codegen.kernel":
                inside.set()

    sys.meta_path.insert(0, Announcer())
    threading.Thread(target=numbers_are_right, daemon=True).start()
    assert inside.wait(60)
    assert holds_in_a_child(numbers_are_right)


def test_fork_while_another_thread_imports_a_back_end():
    assert in_a_new_process(fork_within_an_import, **SETTINGS) == 0


def fork_among_launches():
    def launch_on():
        while numbers_are_right(1_000_000):
            inside.set()

    threading.Thread(target=launch_on, daemon=True).start()
    assert inside.wait(60)
    for _ in range(5):
        time.sleep(0.01)
        assert holds_in_a_child(numbers_are_right)


def test_fork_while_another_thread_launches():
    assert in_a_new_process(fork_among_launches, **SETTINGS) == 0


def fork_after_sharing_openmp():
    import torch

    def both_work():
        return torch.zeros(10**6).exp().sum() == 10**6 and numbers_are_right()

    assert all(numbers_are_right() for _ in range(4))
    assert holds_in_a_child(both_work)
    assert both_work()
    assert holds_in_a_child(both_work)
    counts = [1000, 50_000, 7]
    loader = torch.utils.data.DataLoader(
        counts,
        batch_size=None,
        num_workers=2,
        collate_fn=numbers_are_right,
        multiprocessing_context=multiprocessing.get_context("fork"),
    )
    assert list(loader) == [True] * 3


def test_pytorch_works_in_a_child_after_launches_on_its_threads():
    assert in_a_new_process(fork_after_sharing_openmp, **SETTINGS) == 0


def test_every_lock_is_made_safe():
    roots = Path(tilery.__file__).parent, Path(forks.__file__).parent
    files = [path for root in roots for path in root.rglob("*.py")]
    makers = [path.name for path in files if re.search(r"\bR?Lock\(", path.read_text())]
    assert makers == ["forks.py"], "use `forks.new_lock`"
