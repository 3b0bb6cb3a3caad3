"""What this machine does at best, on the threads that a launch may use."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilery_compiler.ir.types import Array, DType
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.emitter import Emitter, StackVariable
from tilery_compiler.llvm.types import register_type
from tilery_compiler.targets.cpu.layout import CACHE_LINE
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.runtime.pool import thread_count

_CHAINS = 12
#: Memory delivers several streams faster than one.
_STREAMS = 8
#: More than this misses the caches no more often.
_MOST_BYTES = 1 << 30
#: A peak is measured for so long, in runs of at least this length, and at least so many.
_SECONDS, _RUN_SECONDS, _LEAST_RUNS = 0.15, 0.0005, 3


def operations_per_second(machine: Machine, dtype: DType) -> float:
    """Of independent chains of multiply-adds in registers. `dtype` is `f32` or `f64`."""
    e, lanes = Emitter(machine.features), machine.lanes * 4 // dtype.size
    memory = e.named("%memory", "ptr")
    x = e.load(memory, register_type(dtype), lanes)
    chains = [StackVariable(e, x + float(number)) for number in range(_CHAINS)]
    with e.loop(0, e.named("%trips", "i64")):
        for chain in chains:
            chain.set(e.multiply_add(chain.get(), x, x))
    e.store(e.address(memory, CACHE_LINE), sum((chain.get() for chain in chains), x))
    arrays = [np.zeros(2 * CACHE_LINE, np.uint8) for _ in range(thread_count())]
    return 2 * _CHAINS * lanes * _trips_per_second(e, machine, arrays)


def bytes_per_second(machine: Machine, read: int, written: int) -> float:
    """Of a loop that only reads and writes as many bytes, and so meets the same caches."""
    e, vector, threads = Emitter(machine.features), 4 * machine.lanes, thread_count()
    total = max(read + written, 1)
    stored = min(round(_STREAMS * written / total), _STREAMS)
    # An odd count of lines keeps the streams out of each other's places in the caches.
    length = (min(total, _MOST_BYTES) // (threads * _STREAMS * CACHE_LINE) | 1) * CACHE_LINE
    memory = e.named("%memory", "ptr")
    memory = e.address(memory, -memory.to("ptrtoint", "i64") & (CACHE_LINE - 1))
    seen = StackVariable(e, e.const(0, "i32", machine.lanes))
    with e.loop(0, e.named("%trips", "i64")), e.loop(0, length, vector) as offset:
        places = [e.address(memory, offset + n * length) for n in range(_STREAMS)]
        loaded = (e.load(place, "i32", machine.lanes) for place in places[stored:])
        value = sum(loaded, e.const(1, "i32", machine.lanes))
        seen.set(seen.get() + value)
        for place in places[:stored]:
            e.store(place, value)
    e.store(memory, seen.get())
    arrays = [np.ones(_STREAMS * length + CACHE_LINE, np.uint8) for _ in range(threads)]
    return _STREAMS * length * _trips_per_second(e, machine, arrays)


def _trips_per_second(e: Emitter, machine: Machine, arrays: Sequence[Array]) -> float:
    """Of all threads together, each of which runs the emitter's code on one of the arrays."""
    header = "define void @run(ptr %memory, i64 %trips)"
    text = e.finish(f'{header} "min-legal-vector-width"="{32 * machine.lanes}"', "ret void")
    library = jit.Library(jit.machine_code(text, machine.processor), ["run"])
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["run"])

    def rate(array: Array) -> float:
        trips, rates, stop = 1, list[float](), time.perf_counter() + _SECONDS
        while len(rates) < _LEAST_RUNS or time.perf_counter() < stop:
            start = time.perf_counter()
            run(array.ctypes.data, trips)
            taken = time.perf_counter() - start
            if taken < _RUN_SECONDS:
                trips, rates = 2 * trips, []
            else:
                rates.append(trips / taken)
        # The fastest run may have had the memory to itself, and the slowest was interrupted.
        return statistics.median(rates)

    with ThreadPoolExecutor(len(arrays)) as pool:
        return sum(pool.map(rate, arrays))
