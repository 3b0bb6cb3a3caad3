"""The interpreter on unoptimised IR, against the passes, the hints and the machine code."""

import numpy as np
import pytest

from support.ir_text import arguments
from support.lanewise import runnable_machine
from support.random_kernels import RandomKernel
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.driver import Compilation
from tilery_compiler.interpreter import Interpreter

MODELS = [None, "x86-64-v3", "x86-64"]


def outcome(kernel, executable):
    values = kernel.arguments()
    executable.launch((1, 1, 1), arguments(*values))
    return np.concatenate(values[:3])


def checking_ranges(function):
    """An interpreter that holds each value against the facts that are claimed for it."""
    facts = RangeAnalysis(function)

    def observe(program, op):
        for value in (*op.args, *op.results):
            if value.element.kind != "float":
                seen = np.unique(program.values[value]).astype(object)
                low, high, multiple = facts(value)
                assert low <= seen[0] <= seen[-1] <= high, op
                assert multiple == 0 or not np.any(seen % multiple), op

    return Interpreter(function, observe)


def check(seed, model):
    kernel = RandomKernel(seed)
    expected = outcome(kernel, Interpreter(kernel.function))
    compilation = Compilation(f"cpu:{model}" if model else "cpu", {"tile": kernel.function})
    for stage in ("optimized", "cpu"):
        actual = outcome(kernel, checking_ranges(compilation.artifact(stage)))
        np.testing.assert_array_equal(actual, expected, stage)
    np.testing.assert_array_equal(outcome(kernel, compilation.executable), expected, "native")


@pytest.mark.parametrize("seed", range(60))
def test_every_stage_agrees(seed):
    model = MODELS[seed % len(MODELS)]
    runnable_machine(model)
    check(seed, model)
