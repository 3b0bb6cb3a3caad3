"""What goes wrong around a correct kernel: disks, kills, threads and sheer size."""

import ctypes
import mmap
import os
import resource
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest

import tilery
import tilery.language as tl
from support.specs import write_spec
from tilery.cli import main
from tilery_compiler.cache import Cache, digest

KERNEL = """
kernel k(x: T[N], out y: T[N], const BLOCK) {
    i = program_id(0) * BLOCK + arange(BLOCK)
    y[i] = x[i]+BLOCK // BLOCK
}
"""
REST = """
types: {T: [f32, i32]}
launch:
  grid: cdiv(N, BLOCK)
  constants: {BLOCK: 8}
  tune: {key: N, space: {BLOCK: [16]}}
test: {cases: [{N: 20}]}
"""


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "cpu")


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path, KERNEL, REST)


def works(spec):
    return tilery.load(spec)(np.arange(20, dtype=np.int32)).tolist() == list(range(1, 21))


@contextmanager
def full_disk():
    """A write past a file's 40th byte fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, before[1]))
    try:
        # Python would keep the short files of bytecode that it writes meanwhile.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def kill_within_a_write(action):
    """The system ends a child as it writes a file's 41st byte, so nothing is cleaned up."""
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            with full_disk():
                action()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_damaged_cache_is_filled_again(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(folder := tmp_path / "cache"))
    assert works(spec)
    damaged = {path: data[: len(data) // 2] for path, data in contents(folder).items()}
    for path, data in damaged.items():
        path.write_bytes(data)
    assert works(spec)
    assert sum(path.read_bytes() != data for path, data in damaged.items()) >= 2


def test_a_full_cache_only_warns(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(folder := tmp_path / "cache"))
    with warnings.catch_warnings(record=True, action="always") as caught, full_disk():
        is_right = works(spec)
    assert is_right
    assert ["cannot write its cache" in str(each.message) for each in caught] == [True]
    assert not contents(folder)


def test_a_kill_within_a_cache_entry_keeps_the_old_one(tmp_path):
    cache, key = Cache(tmp_path, 2**20), digest("key")
    cache.put(key, b"old")
    kill_within_a_write(partial(cache.put, key, b"new" * 100))
    assert cache.get(key) == b"old"
    cache.clear()
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("first", "line"),
    [
        ("check k.tile", "fmt k.tile"),
        ("bindgen k.yaml -o ops", "bindgen k.yaml add -o ops"),
        ("tune k.yaml", "tune k.yaml N=30"),
    ],
    ids=["fmt", "bindgen", "tune"],
)
def test_neither_a_kill_nor_a_full_disk_loses_a_file(spec, command, first, line, monkeypatch):
    command(first)
    # The only writes are then the command's own.
    monkeypatch.setenv("TILERY_CACHE_MB", "0")
    before = contents(spec.parent)
    with full_disk():
        text = command(line, 1)
    assert "cannot write" in text
    assert contents(spec.parent) == before
    kill_within_a_write(partial(main, line.split()))
    left = contents(spec.parent)
    assert [path.suffix for path in left.keys() - before.keys()] == [".part"]
    assert before.items() <= left.items()
    command(line)
    assert contents(spec.parent) != left


def test_threads_compile_and_launch_at_once(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    ops, start = [tilery.load(spec) for _ in range(2)], threading.Barrier(8)

    def work(number):
        x = np.arange(1000 + number, dtype=np.float32)
        start.wait()
        return all((ops[number % 2](x, BLOCK=8 << turn % 3) == x + 1).all() for turn in range(60))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


FAR = """
kernel far(x: u8[N], m: u8[R, C], out y: u8[N], out total: i32[] = 0, const BLOCK = 64) {
    i = program_id(0) * 2**30 + arange(BLOCK)
    y[i] = x[i] + m[program_id(0), arange(BLOCK)]
    atomic_add(total[], sum(i32(x[i])))
}
"""


def untouched_bytes(count):
    """They take memory only where they are used."""
    return np.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE), np.uint8)


@tilery.jit
def far_in_python(x, y, n):
    i = tl.program_id(0).to(tl.int64) * 2**30 + tl.arange(0, 64)
    tl.store(y + i, tl.load(x + i, mask=i < n), mask=i < n)


@pytest.mark.parametrize("size", [2**31 + 40, 2**32 + 40])
def test_arrays_of_over_two_billion_elements(size, tmp_path):
    (tmp_path / "far.tile").write_text(FAR)
    far, rows = tilery.load(tmp_path / "far.tile").far, size // 2**30 + 1
    x, y, total = untouched_bytes(size), untouched_bytes(size), np.zeros((), np.int32)
    # Small arrays first, whose code may use narrow indices and must not be taken again.
    for _ in range(3):
        far[(1,)](x[:100], x[:40].reshape(1, 40), y[:100], total)
    x[:: 2**30], x[-1] = range(1, rows + 1), 9
    m = np.lib.stride_tricks.as_strided(x, (rows, 40), (2**30, 1))
    for _ in range(3):
        far[(rows,)](x, m, y, total)
        assert y[:: 2**30].tolist() == list(range(2, 2 * rows + 1, 2))
        assert total == sum(range(rows + 1)) + 9
    far[(1,)](x[::-1], m[::-1], y, total)
    assert (y[0], y[39], y[-1]) == (9 + rows, rows + 9, 18)
    far_in_python[(rows,)](x, y, size)
    assert (y[:: 2**30].tolist(), y[-1]) == (list(range(1, rows + 1)), 9)


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc")
def test_a_million_launches_keep_no_memory(spec):
    op, x, info = tilery.load(spec), np.ones(20, np.float32), ctypes.CDLL(None).mallinfo2
    info.restype = MallocInfo

    def held_after(launches):
        for _ in range(launches):
            op(x)
        return np.array([sys.getallocatedblocks() * 16, info().used])

    before = held_after(1000)
    assert (held_after(1_000_000) - before < 100_000).all()
