"""What this machine can do at best, on all of its cores."""

from __future__ import annotations

import ctypes
import timeit
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.timing import median_seconds
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.emitter import Emitter, Variable
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.runtime.pool import thread_count

_CHAINS = 12
#: Long enough for the system to move threads that woke on one core apart.
_TRIPS = 50_000_000


def flops_per_second() -> float:
    """Independent chains of f32 multiply-adds, in registers."""
    machine, threads = machine_for(None), thread_count()
    e = Emitter(machine.features)
    memory = e.named("%memory", "ptr")
    x = e.load(memory, "float", machine.lanes)
    chains = [Variable(e, x + float(number)) for number in range(_CHAINS)]
    with e.loop(0, _TRIPS):
        for chain in chains:
            chain.set(e.multiply_add(x, x, chain.get()))
    e.store(memory, sum((chain.get() for chain in chains), x))
    text = e.finish("define void @spin(ptr %memory)", "ret void")
    library = jit.Library(jit.machine_code(text, machine.processor), ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"])
    with ThreadPoolExecutor(threads) as pool:

        def everywhere() -> None:
            list(pool.map(spin, [(ctypes.c_float * machine.lanes)() for _ in range(threads)]))

        seconds = min(timeit.repeat(everywhere, number=1, repeat=10))
    return 2 * _CHAINS * _TRIPS * machine.lanes * threads / seconds


def bytes_per_second() -> float:
    """Read and written by PyTorch's copy of 256 MB. Smaller arrays may do better, from a cache."""
    source, target = torch.ones(2**26), torch.ones(2**26)
    return 2 * source.nbytes / median_seconds({"copy": lambda: target.copy_(source)}, 3)["copy"]
