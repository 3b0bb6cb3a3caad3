"""The arithmetic of exported C must be Python's, or else undefined."""

import ctypes
import itertools
import math
import struct
import subprocess
from importlib import resources

import numpy as np
import pytest

from support.exported import needs_cc
from tilery.frontend.expressions import evaluate
from tilery_compiler.ir import numerics
from tilery_compiler.ir.types import DTYPES, F64
from tilery_compiler.targets.nvidia.export.calculator import CCalculator
from tilery_compiler.terms import Term

pytestmark = needs_cc

INTEGERS = [
    -(2**63),
    -(2**32),
    -7,
    -2,
    -1,
    0,
    1,
    2,
    3,
    31,
    62,
    63,
    64,
    2**31,
    2**32,
    2**62 + 1,
    2**63 - 1,
]
FLOATS = [-7.5, -1.0, 0.0, 0.3, 2.0, 9.0, 1e30]
ON_BOTH = ["+", "-", "*", "/", "//", "%", "**", "<", "<=", ">", ">=", "==", "!=", "min", "max"]
OF_ONE = ["abs", "ceil", "floor", "sqrt", "log2"]


class Number(ctypes.Structure):
    _fields_ = (("whole", ctypes.c_int64), ("real", ctypes.c_double), ("is_defined", ctypes.c_bool))


def compiled(folder, kind, expressions):
    """A function of x and y that gives a `Number` for each expression. Undefined C would trap."""
    terms = CCalculator(lines := [])
    for name in "xy":
        terms.provide(Term.input(name, kind), f"{'real' if kind is float else 'whole'}({name})")
    results = expressions(terms, Term.input("x", kind), Term.input("y", kind))
    lines += [f"results[{place}] = {result};" for place, result in enumerate(results)]
    c_type, as_c = ("double", ctypes.c_double) if kind is float else ("int64_t", ctypes.c_int64)
    text = [
        *(f"#include <{name}.h>" for name in ("math", "stdbool", "stdint", "string")),
        resources.files("tilery_compiler.targets.nvidia.export").joinpath("numbers.c").read_text(),
        *(f"void f({c_type} x, {c_type} y, number *results) {{", *lines, "}"),
    ]
    (folder / "f.c").write_text("\n".join(text))
    checks = "-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"
    subprocess.run(
        ["cc", *checks, "-shared", "-fPIC", "f.c", "-lm", "-o", "f.so"], cwd=folder, check=True
    )
    function = ctypes.CDLL(folder / "f.so").f

    def call(x, y):
        function(as_c(x), as_c(y), numbers := (Number * len(results))())
        return numbers

    return call


def in_python(term, x, y):
    """None where there is no value that an export must have."""
    if term.operator == "<<" and y > 64:
        return None if x else 0
    if term.operator == "**" and type(y) is int and y > 64 and abs(x) > 1:
        return None
    try:
        value = evaluate(
            term, {}, {Term.input(n, type(x)): v for n, v in zip("xy", (x, y), strict=True)}
        )
    except (ArithmeticError, TypeError, ValueError):
        return None
    if isinstance(value, complex) or isinstance(value, float) != term.is_float:
        return None
    limit = 2**53 if term.operator == "**" else 2**63
    return value if term.is_float or -limit + (limit == 2**53) <= value < limit else None


@pytest.mark.parametrize(("kind", "values"), [(int, INTEGERS), (float, FLOATS)])
def test_each_operator(tmp_path, kind, values):
    x, y, is_whole = Term.input("x", kind), Term.input("y", kind), kind is int
    made = [Term.of(name, x, y) for name in ON_BOTH + ["&", "|", "^", "<<", ">>"] * is_whole]
    made += [Term.of(name, x) for name in OF_ONE + ["next_power_of_2"] * is_whole]
    made.append(Term.of("where", x, x // y, kind(-(2**63))))
    call = compiled(tmp_path, kind, lambda terms, *_: [terms[term] for term in made])
    for pair in itertools.product(values, repeat=2):
        for term, number in zip(made, call(*pair), strict=True):
            found = (number.real if term.is_float else number.whole) if number.is_defined else None
            expected = in_python(term, *pair)
            # The remainder of the lowest integer by -1 is refused, as on a CPU.
            if (term.operator, *pair) == ("%", -(2**63), -1):
                expected = None
            is_real = term.is_float and expected is not None
            assert found == (pytest.approx(expected, rel=1e-15) if is_real else expected), (
                term,
                pair,
            )


def test_scalars_round_as_a_cast_does(tmp_path, rng):
    dtypes = [dtype for dtype in DTYPES.values() if dtype.is_float]
    call = compiled(tmp_path, float, lambda terms, x, _: [terms.argument(x, t) for t in dtypes])
    ties = rng.integers(-4096, 4096, 1000) * 2.0 ** rng.integers(-40, 10, 1000)
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, 448, 465, 65519.9, 65520, 1e-40, 3.4e38]
    values = np.array([*edges, *ties, *np.nextafter(ties, 0)])
    with np.errstate(all="ignore"):
        expected = [numerics.cast(values, F64, dtype) for dtype in dtypes]
    for place, value in enumerate(values):
        for wanted, number in zip(expected, call(value, 0), strict=True):
            assert struct.pack("q", number.whole)[: wanted.itemsize] == wanted[place].tobytes(), (
                value
            )
