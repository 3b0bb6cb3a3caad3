"""Compiles a function of LLVM values into a loop over NumPy arrays."""

import ctypes
import re

import numpy as np
import pytest

from tilery_compiler.llvm import jit
from tilery_compiler.llvm.emitter import Emitter
from tilery_compiler.llvm.types import from_memory, memory_type, to_memory
from tilery_compiler.targets.cpu.machine import machine_for


def runnable_machine(model):
    machine = machine_for(model)
    if not machine.runs_here:
        pytest.skip(f"this processor cannot run {model} code")
    return machine


def loop_text(function, sources, targets, machine, lanes):
    """`function` takes a value of each type in `sources` and gives one of each in `targets`."""
    e = Emitter(machine.features)
    table = e.named("%arrays", "ptr")
    arrays = [e.load(e.address(table, n, 8), "ptr") for n in range(len(sources) + len(targets))]
    with e.loop(0, e.named("%count", "i64"), lanes or 1, hoist=True) as index:
        places = [
            e.address(array, index, dtype.size)
            for array, dtype in zip(arrays, [*sources, *targets], strict=True)
        ]
        args = [
            from_memory(e.load(place, memory_type(dtype), lanes), dtype)
            for place, dtype in zip(places, sources, strict=False)
        ]
        for place, result in zip(places[len(sources) :], function(*args), strict=True):
            e.store(place, to_memory(result))
    return e.finish("define void @run(ptr %arrays, i64 %count)", "ret void")


def library_calls(text, machine):
    return re.findall(r"^\s*(?:callq?|bl)\s+(\S+)", jit.assembly(text, machine.processor), re.M)


def compile_loop(function, sources, targets, machine, lanes):
    text = loop_text(function, sources, targets, machine, lanes)
    library = jit.Library(jit.machine_code(text, machine.processor), ["run"])

    def run(*inputs):
        count = len(inputs[0])
        padded = count + lanes
        outputs = [np.empty(padded, target.numpy) for target in targets]
        arrays = [*(np.resize(array, padded) for array in inputs), *outputs]
        table = np.array([array.ctypes.data for array in arrays], np.uint64)
        entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["run"])
        entry(table.ctypes.data, count)
        return [output[:count] for output in outputs]

    return run
