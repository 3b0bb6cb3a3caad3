"""llvmlite's lifetimes and threads. What would crash or hang runs in a process of its own."""

import subprocess
import sys

import pytest
from llvmlite.binding import ffi

from support.systems import needs_fork, only_on
from tilery_compiler.llvm import jit

TEXT = "define i32 @f(i32 %x) {\n  %y = add i32 %x, 1\n  ret i32 %y\n}\n"

INTERRUPTED = """
def interrupt(*_):
    raise KeyboardInterrupt

def keep_the_traceback():
    try:
        jit.machine_code(TEXT, jit.host())
    except KeyboardInterrupt as error:
        cycle = error

jit.llvm.ModuleRef.verify = interrupt
for _ in range(20):
    keep_the_traceback()
    gc.collect()
"""

FIRST_LOADS_AT_ONCE = """
code, create, engines = jit.machine_code(TEXT, jit.host()), jit.llvm.create_lljit_compiler, []

def slowly(**options):
    time.sleep(0.05)
    engines.append(create(**options))
    return engines[-1]

jit.llvm.create_lljit_compiler = slowly
with ThreadPoolExecutor(2) as threads:
    one, other = threads.map(jit.Library, [code] * 2, [["f"]] * 2)
assert len(engines) == 1
"""

FORK_WHILE_COMPILING = """
inside = threading.Event()

def linger():
    if not inside.is_set():
        inside.set()
        time.sleep(0.1)

jit.llvm.ffi.register_lock_callback(linger, lambda: None)
threading.Thread(target=jit.host).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(20)
    jit.machine_code(TEXT, jit.host())
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    "script",
    [
        "INTERRUPTED",
        pytest.param("FIRST_LOADS_AT_ONCE", marks=only_on("linux", "darwin")),
        pytest.param("FORK_WHILE_COMPILING", marks=needs_fork),
    ],
)
def test_the_process_survives(script):
    start = (
        "import gc, os, signal, threading, time\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        f"from tilery_compiler.llvm import jit\nTEXT = {TEXT!r}\n"
    )
    command = [sys.executable, "-c", start + globals()[script]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("compile", [jit.machine_code, jit.optimized_assembly])
def test_passes_are_freed(monkeypatch, compile):
    name, freed = "LLVMPY_DisposeNewModulePassManger", []
    free = getattr(ffi.lib, name)
    monkeypatch.setitem(ffi.lib._fntab, name, lambda passes: freed.append(free(passes)))
    compile(TEXT, jit.host())
    assert len(freed) == 1
