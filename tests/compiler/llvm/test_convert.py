from functools import cache

import numpy as np
import pytest

from support.lanewise import compile_loop, library_calls, loop_text, runnable_machine
from support.numbers import assert_same_bits, edge_values, random_bits, with_neighbours
from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import DTYPES
from tilery_compiler.llvm.convert import cast
from tilery_compiler.targets.cpu.machine import machine_for

TARGETS = list(DTYPES.values())
each_source = pytest.mark.parametrize("source", TARGETS, ids=str)


def to_every_type(source):
    return lambda x: [cast(x, source, target) for target in TARGETS]


@cache
def cases(source):
    """Every value of a short type. For a long one, those around the ties of shorter types."""
    if source.kind == "bool":
        x = edge_values(source)
    elif source.size <= 2:
        x = np.arange(2**source.bits, dtype=f"u{source.size}").view(source.numpy)
    else:
        rng = np.random.default_rng(0)
        digits = rng.integers(-(2**12), 2**12, 20_000) >> rng.integers(0, 12, 20_000)
        if source.is_float:
            ties = np.ldexp(digits, rng.integers(-40, 60, digits.size))
            ties = np.concatenate([ties, np.ldexp(digits[:2000], -140), [65520, 464, 61440]])
        else:
            ties = digits << rng.integers(0, source.bits, digits.size)
        near = with_neighbours(np.concatenate([ties.astype(source.numpy), edge_values(source)]))
        x = np.concatenate([near, random_bits(rng, source, 20_000)])
    with np.errstate(all="ignore"):
        return x, [numerics.cast(x, source, target) for target in TARGETS]


@each_source
@pytest.mark.parametrize(
    ("model", "lanes"), [("x86-64", 4), ("x86-64-v3", 8), ("x86-64-v4", 16), (None, 0)]
)
def test_casts_match_the_ir(model, lanes, source):
    x, expected = cases(source)
    run = compile_loop(to_every_type(source), [source], TARGETS, runnable_machine(model), lanes)
    for actual, wanted in zip(run(x), expected, strict=True):
        assert_same_bits(actual, wanted, x)


@each_source
@pytest.mark.parametrize("model", ["x86-64", "x86-64-v3", "aarch64"])
def test_no_machine_needs_a_library(model, source):
    machine = machine_for(model)
    text = loop_text(to_every_type(source), [source], TARGETS, machine, machine.lanes)
    assert not library_calls(text, machine)
