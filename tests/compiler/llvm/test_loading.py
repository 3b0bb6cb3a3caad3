"""Code loads whatever the address space looks like, or is refused with an error."""

import ctypes
import mmap
import os
import re
import sys
from contextlib import suppress
from ctypes import CFUNCTYPE, c_int64
from pathlib import Path

import numpy as np
import pytest

from support.processes import in_a_new_process
from support.specs import refused
from support.systems import real_linux_only
from tilery import ops
from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import coff, jit
from tilery_compiler.system import HOST
from tilery_compiler.system.windows import CodePages

#: Has constants, data of both kinds, and an import.
TEXT = """
@table = private constant [2 x i64] [i64 1, i64 -40]
@calls = internal global i64 0
@step = internal global i64 2
declare i32 @toupper(i32) nobuiltin
define i64 @f(i64 %i) {
  %place = getelementptr i64, ptr @table, i64 %i
  %entry = load i64, ptr %place
  %step = load volatile i64, ptr @step
  %before = atomicrmw add ptr @calls, i64 %step monotonic
  %letter = call i32 @toupper(i32 97)
  %wide = zext i32 %letter to i64
  %sum = add i64 %entry, %wide
  %total = add i64 %sum, %before
  ret i64 %total
}
"""
WINDOWS = jit.Processor("x86_64-pc-windows-msvc", "x86-64")


def runs(code):
    library = jit.Library(code, ["f"])
    f = CFUNCTYPE(c_int64, c_int64)(library["f"])
    return [f(0), f(1)] == [66, 27]


def test_code_reaches_its_data_and_its_imports():
    assert runs(jit.machine_code(TEXT, jit.host()))


def load_into_a_hole_far_from_all_other_room():
    code = jit.machine_code(TEXT, jit.host())
    assert runs(code)
    allocate = CodePages if sys.platform == "win32" else HOST.zeros
    above = [allocate(mmap.PAGESIZE) for _ in range(5000)]
    _below = [allocate(size) for size in (5 << 30, *[mmap.PAGESIZE] * 2000)]
    del above[-1]
    assert runs(code)


def load_without_executable_memory():
    x = np.ones(8, np.float32)
    if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
        sys.exit(77)
    with refused("wrong-machine", "does not let this process run code"):
        ops.add(x, x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILERY_TARGET", "interpreter")
        assert [ops.add(x, x).sum() for _ in range(4)] == [16] * 4


def load_with_few_mappings_left():
    code = jit.machine_code(TEXT, jit.host())
    assert runs(code)
    pages, outcomes = [None] * int(Path("/proc/sys/vm/max_map_count").read_text()), set()
    if len(pages) > 2**20:
        sys.exit(77)
    with suppress(OSError):
        for count in range(len(pages)):
            pages[count] = mmap.mmap(-1, mmap.PAGESIZE)
    for page in pages[count - 12 : count]:
        page.close()
        try:
            outcomes.add(runs(code))
        except CallError as error:
            outcomes.add(error.diagnostic.code)
    assert outcomes == {"out-of-memory", True}


def compile_near_a_limit():
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 20), -1))
    with refused("out-of-memory", "compiling may take"):
        jit.machine_code(TEXT, jit.host())


@pytest.mark.parametrize(
    "trial",
    [
        load_into_a_hole_far_from_all_other_room,
        pytest.param(load_without_executable_memory, marks=real_linux_only),
        pytest.param(load_with_few_mappings_left, marks=real_linux_only),
        pytest.param(compile_near_a_limit, marks=real_linux_only),
    ],
)
def test_the_host_cannot_make_llvm_abort(trial):
    if (status := in_a_new_process(trial)) == 77:
        pytest.skip("this kernel cannot be put in that state")
    assert status == 0


def test_a_machine_of_another_kind_is_named(monkeypatch):
    monkeypatch.setattr(jit.llvm, "get_process_triple", lambda: "riscv64-unknown-linux-gnu")
    with refused("wrong-machine", "riscv64"):
        jit.host.__wrapped__()


def test_bad_code_is_refused():
    code = jit.machine_code(TEXT, jit.host())
    for bad in (b"", code[:100], jit.machine_code(TEXT.replace("toupper", "absent"), jit.host())):
        with pytest.raises(RuntimeError):
            jit.Library(bad, ["f"])
    other = jit.Processor("x86_64-unknown-linux-gnu", "x86-64") if os.name == "nt" else WINDOWS
    with refused("wrong-machine", f"not for {HOST.name}"):
        jit.Library(jit.machine_code(TEXT, other), ["f"])


@pytest.mark.skipif(
    not jit.host().triple.startswith("x86_64") or sys.platform == "win32",
    reason="on Windows, every other test does this",
)
def test_coff_runs_wherever_it_is_put():
    text = re.sub(r"(declare|define|= call) ", r"\1 x86_64_sysvcc ", TEXT)
    text = text.replace("@step = internal global i64 2", "@step = external dllimport global i64")
    image, step = coff.Image(jit.machine_code(text, WINDOWS)), c_int64(2)
    imports = {"toupper": HOST.address_of("toupper"), "step": ctypes.addressof(step)}
    pages = HOST.zeros(image.size)
    base = np.frombuffer(pages, np.uint8).ctypes.data
    pages[:] = image.linked_at(base, imports.get)
    HOST.make_executable(base, image.code_size)
    f = CFUNCTYPE(c_int64, c_int64)(base + image.exports["f"])
    assert [f(0), f(1)] == [66, 27]


def test_coff_never_reads_a_stub_for_a_variable():
    text = TEXT.replace("internal global i64 2", "external global i64")
    with pytest.raises(RuntimeError, match="`step`, which is not `dllimport`"):
        coff.Image(jit.machine_code(text, WINDOWS)).linked_at(2**40, lambda _: 2**20)
