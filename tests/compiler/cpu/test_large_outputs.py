"""Stores that go past the caches, which here they do from a few kilobytes on."""

from dataclasses import replace

import numpy as np
import pytest

from support.guarded import guarded
from support.ir_text import arguments
from support.lanewise import runnable_machine
from support.lowered import all_of, lowered, stage
from tilery_compiler.driver import Compilation
from tilery_compiler.llvm import jit
from tilery_compiler.targets.cpu.codegen.kernel import generate
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.ops import STREAMED
from tilery_compiler.targets.cpu.passes.prepare import prepare
from tilery_compiler.targets.cpu.runtime.executable import CpuExecutable

ROWS = """
    c = arange(1000)
    at = (program_id(0) * 2 + arange(2))[:, None] * pitch + c[None, :]
    inside = ((c >= 3) & (c < n))[None, :]
    store(y + at, load(x + at, mask=inside) + 1, mask=inside)"""


@pytest.mark.parametrize("model", ["x86-64", "x86-64-v3", "x86-64-v4"])
def test_every_alignment_and_length_stores_the_same_lanes(model):
    machine = replace(runnable_machine(model), least_streamed_bytes=1)
    optimized = Compilation("cpu", {"tile": lowered(ROWS)}).artifact("optimized")
    text = generate(prepare(optimized, machine), machine)
    assert "movnt" in jit.assembly(text, machine.processor)
    kernel = CpuExecutable(jit.machine_code(text, machine.processor))
    for n in (0, 3, 4, 40, 67, 100, 640, 999, 1000):
        for pitch in (1000, 1001, 1007, 1024):
            x = guarded(np.arange(18 * pitch, dtype=np.float32).reshape(18, pitch))
            y, expected = guarded(np.zeros_like(x)), np.zeros_like(x)
            expected[:, 3:n] = x[:, 3:n] + 1
            kernel.launch((9, 1, 1), arguments(x, y, np.zeros(1, np.int32), n, pitch))
            np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("statement", "is_streamed"),
    [
        ("store(y + c, load(x + c))", True),
        ("store(y + c, load(y + c) + 1)", False),
        ("store(y + c, load(x + c))\natomic_add(ids, 1)", False),
        ("store(y + arange(64), 1.0)", False),
    ],
    ids=["copy", "in place", "signalled", "short"],
)
def test_only_long_rows_that_nobody_waits_for_are_streamed(statement, is_streamed):
    machine = replace(machine_for("x86-64-v3"), least_streamed_bytes=1)
    function = prepare(stage("optimized", f"c = arange(4096)\n{statement}"), machine)
    assert bool(all_of(function.body, STREAMED)) == is_streamed
