import ctypes
import os
import re
import sys
import threading
import time
from ctypes import CFUNCTYPE, c_int64, c_void_p
from pathlib import Path

import pytest

from support.processes import in_a_new_process
from support.systems import needs_torch, real_linux_only
from tilery_compiler.llvm import host
from tilery_compiler.system import HOST, linux, macos
from tilery_compiler.system.base import CacheLevel


def test_nothing_else_asks_which_system_this_is():
    asking = re.compile(
        r'sys\.platform|os\.name|import platform|pthread_|"/(proc|sys)/|"apple"'
        r"|hasattr\((os|signal|mmap),|os\.(cpu_count|sysconf|sched_)"
    )
    root = Path(__file__).parents[2]
    files = [file for top in ("dsl", "compiler") for file in (root / top).rglob("*.[pl][yl]")]
    assert {f.parent.name for f in files if asking.search(f.read_text("utf-8"))} == {"system"}


@pytest.fixture(scope="module")
def native():
    text = """
        declare i64 @system_now()
        declare i64 @system_cores()
        declare i64 @system_thread()
        declare i1 @system_start(ptr, ptr, ptr)
        declare void @system_join(i64)
        define ptr @note(ptr %place) {
          %thread = call i64 @system_thread()
          store i64 %thread, ptr %place
          ret ptr null
        }
        define i64 @other_thread() {
          %handle = alloca i64
          %place = alloca i64
          call i1 @system_start(ptr %handle, ptr @note, ptr %place)
          %started = load i64, ptr %handle
          call void @system_join(i64 %started)
          %thread = load i64, ptr %place
          ret i64 %thread
        }
    """
    names = ["system_now", "system_cores", "system_thread", "other_thread"]
    library = host.cached_library([text], names)
    return lambda name: CFUNCTYPE(c_int64)(library[name])()


def test_native_code_sees_what_python_does(native):
    assert native("system_thread") == threading.get_ident() != native("other_thread") != 0
    assert 1 <= HOST.cores() <= native("system_cores") == os.cpu_count()
    moments = [time.perf_counter_ns(), native("system_now"), native("system_now")]
    moments += [time.perf_counter_ns()]
    assert moments[1] <= moments[2] and moments[2] - moments[1] <= moments[3] - moments[0] + 1000


def test_the_environment_follows_python_s(monkeypatch):
    read = HOST.variable_reader()
    for value in ("1", "2"):
        before = read(b"TILERY_PROBE")
        monkeypatch.setenv("TILERY_PROBE", value)
        assert f"TILERY_PROBE={value}".encode() in HOST.environment()
        assert read(b"TILERY_PROBE") != before
    monkeypatch.delenv("TILERY_PROBE")
    assert not any(entry.startswith(b"TILERY_PROBE") for entry in HOST.environment())


def test_memory_is_described():
    assert 2**28 < HOST.physical_memory() < 2**50
    assert all(2**12 <= nearest <= total for nearest, total in HOST.caches().values())


def test_functions_are_found():
    assert HOST.address_of("Py_IncRef") == ctypes.cast(ctypes.pythonapi.Py_IncRef, c_void_p).value
    assert HOST.address_of("cosf") and not HOST.address_of("no_such_function")


def priority():
    if sys.platform != "win32":
        return -os.nice(0)
    idle, below_normal, normal = 0x40, 0x4000, 0x20
    return [idle, below_normal, normal].index(ctypes.windll.kernel32.GetPriorityClass(c_void_p(-1)))


def give_way():
    before = priority()
    HOST.lower_priority()
    assert priority() < before or before == -19


def test_a_process_can_give_way():
    assert in_a_new_process(give_way) == 0


def find_openmp_under_a_name_that_was_cut_short():
    import torch  # noqa: F401

    # The kernel keeps 15 bytes, which here is seven letters and a half.
    Path("/proc/self/comm").write_bytes("обучение".encode())
    assert HOST.openmp()


@needs_torch
@real_linux_only
def test_a_process_may_have_any_name():
    assert in_a_new_process(find_openmp_under_a_name_that_was_cut_short) == 0


def test_an_alarm_rings_until_it_is_heeded():
    rings = []
    with HOST.alarm(0.01, lambda *_: rings.append(True)):
        while len(rings) < 2:
            time.sleep(0.01)
    with HOST.alarm(3600, lambda *_: rings.append(False)):
        pass
    assert all(rings)


def test_caches_that_cores_share_count_once(tmp_path):
    entries = [("Instruction", 1, "64K", "1"), ("Data", 1, "32K", "1"), ("Unified", 3, "8K", "0,f")]
    for number, entry in enumerate([*entries, ("Unified", 2, "unknown", "1")]):
        (tmp_path / f"index{number}").mkdir()
        for name, text in zip(("type", "level", "size", "shared_cpu_map"), entry, strict=True):
            (tmp_path / f"index{number}" / name).write_text(f"{text}\n")
    expected = {1: CacheLevel(32 << 10, 256 << 10), 3: CacheLevel(8 << 10, 16 << 10)}
    assert linux.caches_of(tmp_path, cores=8) == expected


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_container_limits(files, cores, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert linux.container_limit(tmp_path) == cores


def test_a_mac_is_described_by_its_performance_cores(monkeypatch):
    values = {
        "hw.nperflevels": 2,
        "hw.perflevel0.name": b"Performance\0",
        "hw.perflevel0.logicalcpu": 8,
        "hw.perflevel0.l1dcachesize": 128 << 10,
        "hw.perflevel0.l2cachesize": 12 << 20,
        "hw.perflevel0.cpusperl2": 4,
        "hw.perflevel1.name": b"Efficiency\0",
        "hw.perflevel1.logicalcpu": 2,
        "hw.l1dcachesize": 64 << 10,
        "hw.optional.arm.FEAT_DotProd": 1,
        "hw.optional.arm.FEAT_BF16": 0,
    }
    values |= {name: n.to_bytes(4, "little") for name, n in values.items() if isinstance(n, int)}
    monkeypatch.setattr(macos, "sysctl", lambda name: values.get(name, b""))
    mac = macos.MacOS()
    assert (mac.cores(), mac.arm_features()) == (8, {"dotprod"})
    assert mac.caches() == {1: CacheLevel(128 << 10, 1 << 20), 2: CacheLevel(12 << 20, 24 << 20)}
    values.clear()
    assert (mac.cores(), mac.caches()) == (os.cpu_count(), {})
