"""Runs a case at every stage of a target, against the interpreter on its unoptimised IR.

Seeds take turns among the targets of a family. Only the kind of a NaN may differ.

cpu     the optimised IR, the CPU's IR, and machine code for each instruction set that the host
        runs, of 4, 8 and 16 lanes, with and without stores past the caches
sim     PTX for sm_80 and sm_90, with 1 to 8 warps and with clusters
memory  every array starts or ends at a guard page, and the rest of its other page must not change
facts   ranges, divisibility, alignment, linear forms, the strides and bounds of accesses, and the
        CPU's claims about rows and masks, against the values seen
"""

from dataclasses import replace
from functools import cache

import numpy as np

from support.fuzzing.facts import fact_checker, with_access_claims
from support.fuzzing.kernels import random_case
from support.guarded import stray_bytes
from support.ir_text import arguments
from tilery_compiler.backend import Options, OutOfResources
from tilery_compiler.driver import Compilation
from tilery_compiler.llvm import jit
from tilery_compiler.passes import optimize
from tilery_compiler.targets.cpu.codegen.kernel import generate
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.passes.prepare import prepare
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable
from tilery_compiler.targets.interpreter import Interpreter

#: A model, and changes to its `Machine`. LLVM splits vectors that are too wide for the processor,
#: so the loops meant for AVX-512 run on any.
_CPUS = (
    "cpu",
    "cpu lanes=16 registers=32",
    "cpu:x86-64",
    "cpu least_streamed_bytes=1",
    "cpu:x86-64-v3 least_streamed_bytes=1",
    "cpu lanes=16 registers=32 least_streamed_bytes=1",
    "cpu:x86-64-v2 least_streamed_bytes=1",
    *["cpu:x86-64-v4"] * machine_for("x86-64-v4").runs_here,
)
if not machine_for(None).is_x86:
    _CPUS = ("cpu", "cpu:aarch64")
#: Changes to `Options`.
_GPU_OPTIONS = ("", "num_warps=2", "num_warps=8 num_stages=2", "num_warps=1", "num_ctas=2")
FAMILIES = {
    "cpu": _CPUS,
    "sim": [f"sim:sm_{model} {options}".strip() for options in _GPU_OPTIONS for model in (80, 90)],
    "cuda": [f"cuda {options}".strip() for options in _GPU_OPTIONS],
}


class Unfit(Exception):
    """The case cannot run on its target, through no fault of the compiler."""


def target_of(family, seed):
    """Seeds take turns among the targets of a family."""
    targets = FAMILIES[family]
    return targets[seed % len(targets)]


def check_seed(family, seed, scale=1):
    check(random_case(seed, scale), target_of(family, seed))


def check(case, target):
    """Raises something if the compiler is at fault."""
    name, *settings = target.split()
    changes = {key: int(value) for key, value in (each.split("=") for each in settings)}
    expected = _outcome(case, Interpreter(case.function))
    stages = _cpu_stages if name.startswith("cpu") else _gpu_stages
    for stage, executable in stages(case.function, name, changes):
        for array, actual in _outcome(case, executable).items():
            wrong = np.flatnonzero(_differs(actual, expected[array]))
            assert not wrong.size, (
                f"the stage `{stage}` differs\n{wrong.size} elements of `{array}`, "
                f"from {wrong[:6]}: {actual[wrong[:6]]}, not {expected[array][wrong[:6]]}"
            )


def _cpu_stages(function, name, changes):
    machine = replace(_machine(name), **changes)
    if machine.has_mask_registers:
        machine = replace(machine, features=replace(machine.features, truncating_stores=True))
    if not machine.runs_here:
        raise Unfit(f"this processor cannot run code for {name}")
    optimized = optimize(function)
    yield "optimized", Interpreter(optimized, fact_checker(optimized))
    yield "accesses", Interpreter(*with_access_claims(optimized))
    # The CPU's hints are ops that check their own claims when they are interpreted.
    prepared = prepare(optimized, machine)
    yield "cpu", Interpreter(prepared)
    yield "object", CpuExecutable(jit.machine_code(generate(prepared, machine), machine.processor))


@cache
def _machine(name):
    return machine_for(name.partition(":")[2] or None)


def _gpu_stages(function, name, changes):
    try:
        executable = Compilation(name, {"tile": function}, Options(**changes)).executable
    except OutOfResources as error:
        raise Unfit(str(error)) from None
    yield "ptx", executable


def _outcome(case, executable):
    values = case.arguments()
    executable.launch(case.grid, arguments(*values.values()))
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, array in arrays.items():
        views = (other for other in arrays.values() if other.base is array.base)
        assert not stray_bytes(*views), f"memory outside an array was written\nbeside `{name}`"
    return arrays


def _differs(x, y):
    """In any bit, except that all NaNs are alike."""
    bits = f"u{x.itemsize}"
    with np.errstate(all="ignore"):
        return (x.view(bits) != y.view(bits)) & ((x == x) | (y == y))
