import ctypes
import ctypes.util
import itertools
import os
from functools import cache
from math import erf

import mpmath
import numpy as np
import pytest

from support.lanewise import compile_loop, library_calls, loop_text, runnable_machine
from support.numbers import (
    assert_same_bits,
    edge_values,
    exact_values,
    random_bits,
    ulp_errors,
    with_neighbours,
)
from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import F32, F64
from tilery_compiler.llvm import math
from tilery_compiler.targets.cpu.machine import MODELS, machine_for

#: The bounds of docs/reference/numerics.md in ulp: with fused multiply-add, and without.
BOUNDS = {
    "exp": (1.0, 1.3),
    "exp2": (1.0, 1.3),
    "log": (1.0, 1.0),
    "log2": (1.1, 2.0),
    "sin": (2.0, 2.0),
    "cos": (2.0, 2.0),
    "erf": (1.0, 1.3),
    "rsqrt": (1.5, 1.5),
}
ROUNDINGS = ("floor", "ceil", "trunc", "rint")
LOOPS = [
    ("x86-64", 0), ("x86-64", 4), ("x86-64-v3", 8), ("x86-64-v4", 16),
    (None, 0), (None, 1), (None, 4), ("x86-64", 16), ("x86-64-v3", 32),
]  # fmt: skip
EXACT = {
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
}

each_type = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def in_f64(name, x):
    own = {"erf": np.vectorize(erf), "rsqrt": lambda x: 1 / np.sqrt(x)}
    function = own.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        return function(x.astype(np.float64))


def samples(name, dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype.numpy)
    lowest = info.minexp - info.nmant - 3
    ranges = {
        "exp": [(-1, 1), (-20, 20), (lowest * 0.7, info.maxexp * 0.7)],
        "exp2": [(-1, 1), (-20, 20), (lowest, info.maxexp + 3)],
        "log": [(0.5, 2), (0.99, 1.01), (0, 4 * float(info.smallest_normal))],
        "sin": [(-7, 7), (-1000, 1000), (-(2**21), 2**21)],
        "erf": [(-1, 1), (0.9, 1.5), (-7, 7)],
    }[{"log2": "log", "cos": "sin", "rsqrt": "log"}.get(name, name)]
    parts = [rng.uniform(low, high, count).astype(dtype.numpy) for low, high in ranges]
    # Where a result overflows, vanishes or crosses zero.
    ends = np.array([info.maxexp, info.minexp, *range(lowest, lowest + 5)], np.float64)
    turns = [*range(1, 40), *rng.integers(1, 2**20, 60)]
    awkward = [*ends, *(ends * np.log(2)), *(np.pi / 2 * np.array(turns)), 2**20, 4, 6]
    # These lie closest of all to a multiple of pi / 2.
    awkward.append(16367173 * 2.0**72 if dtype is F32 else 6381956970095103 * 2.0**797)
    parts += [with_neighbours(np.array(awkward, dtype.numpy)), edge_values(dtype)]
    return np.concatenate([*parts, random_bits(rng, dtype, count)])


@cache
def cases(name, dtype):
    """Inputs, with the exact results as sums of two f64."""
    x = samples(name, dtype, 50_000 if dtype is F32 else 1500)
    exact, rest = in_f64(name, x), np.zeros(len(x))
    if dtype is F64:
        ordinary = np.isfinite(x) & np.isfinite(exact) & (exact != 0)
        function = EXACT.get(name) or getattr(mpmath, name)
        exact[ordinary], rest[ordinary] = exact_values(function, x[ordinary])
    return x, exact, rest


def compiled(name, dtype, machine, lanes, arity=1):
    function = getattr(math, name)
    return compile_loop(lambda *args: [function(*args)], [dtype] * arity, [dtype], machine, lanes)


@each_type
@pytest.mark.parametrize(("model", "lanes"), LOOPS)
@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_the_documented_bound(name, model, lanes, dtype):
    machine = runnable_machine(model)
    x, exact, rest = cases(name, dtype)
    (actual,) = compiled(name, dtype, machine, lanes)(x)
    errors = ulp_errors(actual, exact, rest)
    assert errors.max() <= BOUNDS[name][not machine.features.fma], f"at {x[errors.argmax()]!r}"


@each_type
@pytest.mark.parametrize("model", ["x86-64", None])
def test_exact_results_are_exact(model, dtype):
    machine, info = runnable_machine(model), np.finfo(dtype.numpy)

    def run(name, values):
        return compiled(name, dtype, machine, 4)(np.array(values, dtype.numpy))[0].tolist()

    exponents = list(range(info.minexp - info.nmant, info.maxexp))
    powers = [2.0**exponent for exponent in exponents]
    assert run("exp2", exponents) == powers
    assert run("log2", powers) == exponents
    assert run("exp", [0, -np.inf, -2000, -1e30]) == [1, 0, 0, 0]
    assert run("erf", [7, np.inf, -1e30]) == [1, 1, -1]
    assert run("cos", [0]) == [1]


@each_type
@pytest.mark.parametrize("model", ["x86-64", "x86-64-v3", "x86-64-v4"])
def test_exp_reaches_zero_without_the_slow_path_of_an_underflow(model, dtype):
    machine = runnable_machine(model)
    library, underflow = ("ucrtbase", 2) if os.name == "nt" else (ctypes.util.find_library("m"), 16)
    c = ctypes.CDLL(library)
    run, info = compiled("exp", dtype, machine, machine.lanes), np.finfo(dtype.numpy)

    def underflows(x):
        x = np.array(x, dtype.numpy)
        c.feclearexcept(underflow)
        run(x)
        return bool(c.fetestexcept(underflow))

    assert underflows([np.log(float(info.smallest_normal)) - 5])
    vanishing = np.log(float(info.smallest_subnormal)) - 2
    assert not underflows([-np.inf, info.min, *np.linspace(vanishing, 30 * vanishing, 5000)])


@each_type
@pytest.mark.parametrize(("model", "lanes"), [("x86-64", 0), ("x86-64", 4), (None, 8)])
def test_rounding(model, lanes, dtype, rng):
    halves = np.concatenate(
        [np.arange(-9, 9) / 2, 2.0 ** np.arange(20, 56), -(2.0 ** np.arange(20, 56))]
    )
    x = np.concatenate(
        [
            with_neighbours(halves.astype(dtype.numpy), 3),
            edge_values(dtype),
            random_bits(rng, dtype, 9999),
        ]
    )
    run = compile_loop(
        lambda x: [getattr(math, name)(x) for name in ROUNDINGS],
        [dtype], [dtype] * 4, runnable_machine(model), lanes,
    )  # fmt: skip
    for name, actual in zip(ROUNDINGS, run(x), strict=True):
        assert_same_bits(actual, in_f64(name, x).astype(dtype.numpy), x)


@cache
def fma_cases(dtype):
    rng, info, count = np.random.default_rng(0), np.finfo(dtype.numpy), 4000

    def scaled(low, high, digits=info.nmant):
        whole = rng.integers(-(2**digits), 2**digits, count)
        return np.ldexp(whole.astype(dtype.numpy), rng.integers(low, high, count) - digits)

    with np.errstate(all="ignore"):
        groups = [
            np.array(list(itertools.product(edge_values(dtype), repeat=3))).T,
            random_bits(rng, dtype, 3 * count).reshape(3, -1),
        ]
        for scale in (0, info.minexp // 2 - 4, info.maxexp // 2):
            x, y = scaled(scale - 4, scale + 4), scaled(scale - 4, scale + 4)
            # Products of short numbers often lie halfway, where the least addend decides.
            short = [scaled(scale, scale + 2, info.nmant // 2 + 2) for _ in range(2)]
            groups += [[x, y, -(x * y)], [x, y, scaled(2 * scale - 70, 2 * scale + 70)]]
            groups.append([*short, scaled(info.minexp, 0)])
        x, y, z = np.concatenate(groups, axis=1)
        return x, y, z, numerics.fused_multiply_add(x, y, z).astype(dtype.numpy)


@each_type
@pytest.mark.parametrize(("model", "lanes"), [("x86-64", 0), ("x86-64", 4), (None, 8)])
def test_fma_rounds_once(model, lanes, dtype):
    *inputs, expected = fma_cases(dtype)
    (actual,) = compiled("fma", dtype, runnable_machine(model), lanes, arity=3)(*inputs)
    assert_same_bits(actual, expected, *inputs)


@each_type
@pytest.mark.parametrize("model", MODELS)
def test_no_machine_needs_a_library(model, dtype):
    def everything(x):
        return [math.fma(x, x, x), *(getattr(math, name)(x) for name in (*BOUNDS, *ROUNDINGS))]

    machine, results = machine_for(model), [dtype] * (1 + len(BOUNDS) + len(ROUNDINGS))
    for lanes in (0, 1, machine.lanes):
        assert not library_calls(loop_text(everything, [dtype], results, machine, lanes), machine)
