import itertools
import math
import operator
import re
import struct
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from mpmath import mp

import tilery
import tilery.language as tl
from support.ir_text import arguments
from support.numbers import assert_same_bits, edge_values, exact_values, random_bits, ulp_errors
from tilery.language.context import Context, PaddingNotes
from tilery.language.extra import libdevice
from tilery_compiler.diagnostics import CompileError, Source, Span
from tilery_compiler.driver import Compilation
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Value
from tilery_compiler.ir.types import BF16, DTYPES, F16, F32, F64, I32, I64, U32, U64, Pointer, Type
from tilery_compiler.ir.verifier import verify

MANUAL = (Path(__file__).parents[3] / "docs/reference/libdevice.md").read_text(encoding="utf-8")
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}
COUNT = 150
nan, inf = math.nan, math.inf

each_type = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


class Tracing(Context):
    """Built-ins append their ops as they are called, so they need no source."""

    in_tile_source = debug = False
    padding = PaddingNotes()

    def call(self, function, arguments):
        return function(*arguments)

    def error(self, code, message, help=None):
        return CompileError(code, message, help=help)

    def require_f64(self):
        raise AssertionError("only `.tile` source is lowered again")


def run(target, function, *inputs):
    """`function`, or the one of that name, on tiles that hold `inputs`."""
    function = getattr(libdevice, function) if isinstance(function, str) else function
    inputs = [np.ascontiguousarray(array) for array in inputs]
    kernel, context = Function("test", Block()), Tracing()
    context.builder = Builder(kernel.body, Span(Source("test"), 1, 1))

    def pointers(element):
        kernel.params.append(Value(Type(Pointer(element))))
        return tl.tensor(kernel.params[-1]) + tl.arange(0, len(inputs[0]))

    with context.active():
        result = function(*(tl.load(pointers(BY_NUMPY[array.dtype])) for array in inputs))
        tl.store(pointers(result._element), result)
    verify(kernel)
    output = np.empty(len(inputs[0]), result._element.numpy)
    Compilation(target, {"tile": kernel}).executable.launch((1, 1, 1), arguments(*inputs, output))
    return output


def all_pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def inverse_erfc(q):
    if q > 1e-3:
        return mp.erfinv(1 - q)
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / q), mp.sqrt(-mp.log(q)))


def norm(*parts):
    return mp.sqrt(mp.fsum(part**2 for part in parts))


# The ranges that arguments come from. `WIDE` has every exponent alike, and `EXP` reaches from
# where exp vanishes to where it overflows; a number scales it.
WIDE, POSITIVE, TINY = "wide", "positive", "tiny"
REFERENCES = {
    "tanh": (mp.tanh, (-1, 1), (-20, 20), WIDE),
    "sinh": (mp.sinh, (-2, 2), 1.0, TINY),
    "cosh": (mp.cosh, (-2, 2), 1.0),
    "asinh": (mp.asinh, (-2, 2), WIDE),
    "acosh": (mp.acosh, (1, 1.01), (1, 4), (1e8, 1e9)),
    "atanh": (mp.atanh, (-1, 1), TINY),
    "expm1": (mp.expm1, (-2, 2), 1.0, TINY),
    "log1p": (mp.log1p, (-1, 2), POSITIVE, (-2e-7, 2e-7), (-1e-3, 1e-3)),
    "exp10": (lambda x: 10**x, (-2, 2), 0.44),
    "log10": (mp.log10, (0.5, 2), POSITIVE),
    "cbrt": (lambda x: mp.sign(x) * mp.cbrt(abs(x)), WIDE),
    "rcbrt": (lambda x: mp.sign(x) / mp.cbrt(abs(x)), WIDE),
    "rsqrt_rn": (lambda x: 1 / mp.sqrt(x), POSITIVE),
    "tan": (mp.tan, (-7, 7), WIDE),
    "sinpi": (mp.sinpi, (-2, 2), (-999, 999), TINY),
    "cospi": (mp.cospi, (-2, 2), WIDE),
    "asin": (mp.asin, (-1, 1), TINY),
    "acos": (mp.acos, (-1, 1), (0.99, 1)),
    "atan": (mp.atan, (-3, 3), WIDE),
    "atan2": (lambda y, x: mp.atan2(y, x), (-3, 3), WIDE),
    "pow": (lambda x, y: x**y, (0, 9), (0, 140)),
    "hypot": (lambda x, y: norm(x, y), (-3, 3), WIDE),
    "rhypot": (lambda x, y: 1 / norm(x, y), (-3, 3), WIDE),
    "norm3d": (lambda x, y, z: norm(x, y, z), (-3, 3), WIDE),
    "rnorm3d": (lambda x, y, z: 1 / norm(x, y, z), (-3, 3), WIDE),
    "norm4d": (lambda x, y, z, w: norm(x, y, z, w), (-3, 3), WIDE),
    "rnorm4d": (lambda x, y, z, w: 1 / norm(x, y, z, w), (-3, 3), WIDE),
    "erfc": (mp.erfc, (-2, 2), (0, 28)),
    "erfcx": (lambda x: mp.exp(x * x) * mp.erfc(x), (-2, 2), (-27, 200)),
    "normcdf": (mp.ncdf, (-3, 3), (-39, 9)),
    "erfinv": (mp.erfinv, (-1, 1), (0.999, 1), TINY),
    "erfcinv": (inverse_erfc, (0, 2), TINY),
    "normcdfinv": (lambda p: -mp.sqrt(2) * inverse_erfc(2 * p), (0, 1), TINY),
    "lgamma": (mp.loggamma, (0, 3), (0, 30), POSITIVE),
    "tgamma": (mp.gamma, (-5, 5), (-40, 40), (-180, 180), TINY),
    "cyl_bessel_i0": (lambda x: mp.besseli(0, x), (-12, 12), 1.0),
    "cyl_bessel_i1": (lambda x: mp.besseli(1, x), (-12, 12), 1.0, TINY),
}


def sample(rng, dtype, where, count):
    if isinstance(where, tuple):
        return rng.uniform(*where, count).astype(dtype.numpy)
    info = np.finfo(dtype.numpy)
    if isinstance(where, float):
        reach = (info.minexp - info.nmant) * 0.7 * where, info.maxexp * 0.7 * where
        return sample(rng, dtype, reach, count)
    exponents = rng.integers(info.minexp - info.nmant, -1 if where == TINY else info.maxexp, count)
    signs = rng.choice([-1, 1], count) if where == WIDE else 1
    return np.ldexp(rng.uniform(1, 1.99, count) * signs, exponents).astype(dtype.numpy)


@cache
def cases(name, dtype, count=COUNT):
    (function, *ranges), rng = REFERENCES[name], np.random.default_rng(0)
    arity = function.__code__.co_argcount if function.__name__ == "<lambda>" else 1
    inputs = [np.concatenate([sample(rng, dtype, r, count) for r in ranges]) for _ in range(arity)]
    return inputs, exact_values(function, *inputs)


def documented_bound(name, dtype):
    (row,) = re.findall(rf"^\|[^|]*`{name}`[^|]*\| ([\d.]+) \| ([\d.]+) \|", MANUAL, re.MULTILINE)
    return float(row[dtype is F64])


@each_type
@pytest.mark.parametrize("name", REFERENCES)
def test_error_is_within_the_documented_bound(name, dtype, target):
    inputs, exact = cases(name, dtype)
    errors = ulp_errors(run(target, name, *inputs), *exact)
    worst = [array[errors.argmax()] for array in inputs]
    assert errors.max() <= documented_bound(name, dtype), f"at {worst}"


@each_type
def test_pow_stays_accurate_near_one_and_exact_when_it_can(dtype, target, rng):
    x = sample(rng, dtype, (0.7, 1.42), COUNT)
    y = (sample(rng, dtype, 0.8, COUNT) / np.log(x)).astype(dtype.numpy)
    errors = ulp_errors(run(target, "pow", x, y), *exact_values(mp.power, x, y))
    assert errors.max() <= documented_bound("pow", dtype)
    x, y = all_pairs(np.arange(-7, 8, dtype=dtype.numpy))
    assert_same_bits(run(target, "pow", x, abs(y)), x ** abs(y))


@each_type
def test_pow_with_integer_exponents(dtype, target):
    x = np.array([-1, -1, -2, 0, -0.0, 1.5], dtype.numpy)
    n = np.int32([2**24 + 1, -(2**31), -3, 0, -1, 2])
    assert run(target, "pow", x, n).tolist() == [-1, 1, -0.125, 1, -inf, 2.25]
    for constant in (0, 1, 2, 2.0, 3, 16, 17):
        actual = run(target, lambda x, n=constant: libdevice.pow(x, n), x)
        assert_same_bits(actual, (x.astype(np.float64) ** constant).astype(x.dtype))


def numpy_functions():
    same = "tanh sinh cosh expm1 log1p log10 cbrt tan asin acos atan asinh acosh atanh exp exp2"
    same += " log log2 sin cos sqrt atan2 hypot pow"
    aliases = {f"fast_{name}f": name for name in ("exp", "log", "log2", "log10", "sin", "cos")}
    aliases |= {"fast_tanf": "tan", "fast_tanhf": "tanh", "fast_powf": "pow"}
    aliases |= {"fast_dividef": "divide", "rcp64h": "reciprocal"}
    return {name: name for name in same.split()} | aliases


@each_type
@pytest.mark.parametrize(("name", "ufunc"), numpy_functions().items())
def test_special_values_are_those_of_c(name, ufunc, dtype):
    ufunc, values = getattr(np, ufunc), edge_values(dtype)
    inputs = all_pairs(values) if ufunc.nin == 2 else [values]
    with np.errstate(all="ignore"):
        exact = ufunc(*(array.astype(np.float64) for array in inputs))
    errors = ulp_errors(run("interpreter", name, *inputs), exact)
    assert errors.max() <= 4, [array[errors.argmax()] for array in inputs]


#: Values at -inf, -2, -1, -0.0, 0.0, 1, 2 and inf. None stands for an ordinary one.
LIMITS = {
    "exp10": [0, None, None, 1, 1, 10, 100, inf],
    "fast_exp10f": [0, None, None, 1, 1, 10, 100, inf],
    "rcbrt": [-0.0, None, -1, -inf, inf, 1, None, 0],
    "rsqrt": [nan, nan, nan, -inf, inf, 1, None, 0],
    "rsqrt_rn": [nan, nan, nan, -inf, inf, 1, None, 0],
    "sinpi": [nan, -0.0, -0.0, -0.0, 0, 0, 0, nan],
    "cospi": [nan, 1, -1, 1, 1, -1, 1, nan],
    "erf": [-1, None, None, -0.0, 0, None, None, 1],
    "erfc": [2, None, None, 1, 1, None, None, 0],
    "erfcx": [inf, None, None, 1, 1, None, None, 0],
    "normcdf": [0, None, None, 0.5, 0.5, None, None, 1],
    "erfinv": [nan, nan, -inf, -0.0, 0, inf, nan, nan],
    "erfcinv": [nan, nan, nan, inf, inf, 0, -inf, nan],
    "normcdfinv": [nan, nan, nan, -inf, -inf, inf, nan, nan],
    "lgamma": [inf, inf, inf, inf, inf, 0, 0, inf],
    "tgamma": [nan, nan, nan, -inf, inf, 1, 1, inf],
    "j0": [0, None, None, 1, 1, None, None, 0],
    "j1": [-0.0, None, None, -0.0, 0, None, None, 0],
    "y0": [nan, nan, nan, -inf, -inf, None, None, 0],
    "y1": [nan, nan, nan, -inf, -inf, None, None, 0],
    "cyl_bessel_i0": [inf, None, None, 1, 1, None, None, inf],
    "cyl_bessel_i1": [-inf, None, None, -0.0, 0, None, None, inf],
    "logb": [inf, 1, 0, -inf, -inf, 0, 1, inf],
}


@each_type
@pytest.mark.parametrize("name", LIMITS)
def test_limits(name, dtype):
    places = [-inf, -2, -1, -0.0, 0, 1, 2, inf]
    known = [pair for pair in zip(places, LIMITS[name], strict=True) if pair[1] is not None]
    x, expected = np.array([*known, (nan, nan)], dtype.numpy).T
    assert_same_bits(run("interpreter", name, x), expected, x)


@each_type
def test_lgamma_of_negative_numbers(dtype, target, rng):
    x = -np.concatenate([sample(rng, dtype, where, 50) for where in ((0, 30), TINY)])
    exact, _ = exact_values(lambda x: mp.log(abs(mp.gamma(x))), x)
    eps = np.finfo(dtype.numpy).eps
    np.testing.assert_allclose(run(target, "lgamma", x), exact, rtol=2 * eps, atol=2 * eps)


@cache
def bessel_cases(name):
    rng = np.random.default_rng(0)
    x = np.concatenate([sample(rng, F32, where, 20) for where in ((0, 5), (4, 40), (40, 9999))])
    n = rng.integers(0, 30, len(x)) if name[1] == "n" else np.full(len(x), int(name[1]))
    return n, x, exact_values(mp.besselj if name[0] == "j" else mp.bessely, n, x)[0]


@pytest.mark.parametrize("name", ["j0", "j1", "jn", "y0", "y1", "yn"])
def test_bessel_functions(name, target):
    n, x, exact = bessel_cases(name)
    actual = run(target, name, *([n] if name[1] == "n" else []), x.astype(np.float64))
    # Below its order a function does not oscillate, so the error is relative.
    assert np.all(
        abs(actual - exact) <= 4e-15 * np.where(x < n, abs(exact), np.maximum(abs(exact), 1))
    )


def test_bessel_orders_and_limits(target):
    n, x = np.int32([-1, 3, 3, 2, 2, 900]), np.float32([1, 0, nan, inf, -0.0, 1])
    assert_same_bits(abs(run(target, "jn", n, x)), np.float32([nan, 0, nan, 0, 0, 0]))
    assert_same_bits(run(target, "yn", n, x) + 0, np.float32([nan, -inf, nan, 0, -inf, -inf]))
    odd, even = run(target, "jn", np.int32([3, 3, 4, 4]), np.float32([2, -2, 2, -2])).reshape(2, 2)
    assert (odd[0], even[0]) == (-odd[1], even[1])


def round_away(x):
    return (
        math.copysign(math.floor(abs(Fraction(x)) + Fraction(1, 2)), x) if math.isfinite(x) else x
    )


def ieee_remainder(x, y):
    return nan if math.isinf(x) or y == 0 else math.remainder(x, y)


def to_integer(x, dtype):
    return 0 if x != x else int(min(max(x, dtype.limits[0]), dtype.limits[1]))


def exponent(x):
    return math.frexp(x)[1] - 1 if 0 < abs(x) < inf else 2**31 - 1 if math.isinf(x) else -(2**31)


def lanewise(function, arity, result=None):
    def apply(*arrays):
        lanes = zip(*(array.tolist() for array in arrays), strict=True)
        return np.array([function(*lane) for lane in lanes], result or arrays[0].dtype)

    apply.nin = arity
    return apply


EXACT = {
    **{n: getattr(np, n) for n in ("abs", "floor", "ceil", "trunc", "rint", "isnan", "isinf")},
    **{n: getattr(np, n) for n in ("copysign", "nextafter", "fmod")},
    "nearbyint": np.rint,
    "finitef": np.isfinite,
    "isfinited": np.isfinite,
    "signbit": lanewise(lambda x: math.copysign(1, x) < 0, 1, np.int32),
    "round": lanewise(round_away, 1),
    "llround": lanewise(lambda x: to_integer(round_away(x), I64), 1, np.int64),
    "llrint": lanewise(lambda x: to_integer(round(x, 0), I64), 1, np.int64),
    "ilogb": lanewise(exponent, 1, np.int32),
    "saturatef": lanewise(lambda x: min(x, 1) if x > 0 else 0, 1),
    "fdim": lanewise(lambda x, y: 0 if x <= y else x - y, 2),
    "remainder": lanewise(ieee_remainder, 2),
}


def operands(rng, dtype, arity):
    """Edge values in every pairing, any bits, and numbers of one size."""
    edges = all_pairs(edge_values(dtype))
    edges.append(rng.permutation(edges[0]))
    return [
        np.concatenate([edge, random_bits(rng, dtype, 300), sample(rng, dtype, (-9, 9), 200)])
        for edge in edges[:arity]
    ]


@each_type
@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(name, dtype, target, rng):
    inputs = operands(rng, dtype, EXACT[name].nin)
    with np.errstate(all="ignore"):
        expected = EXACT[name](*inputs)
    assert_same_bits(run(target, name, *inputs), expected, *inputs)


@each_type
@pytest.mark.parametrize("name", ["ldexp", "scalbn"])
def test_ldexp(name, dtype, target, rng):
    (x,), reach = operands(rng, dtype, 1), np.finfo(dtype.numpy).maxexp
    n = np.concatenate([rng.integers(-2 * reach, 2 * reach, len(x) - 2, np.int32), I32.limits])
    with np.errstate(all="ignore"):
        expected = np.ldexp(x, n)
    assert_same_bits(run(target, name, x, n), expected, x, n)


def rounded(exact, mode, dtype):
    """A fraction other than 0 in a float type."""
    info, size = np.finfo(dtype.numpy), abs(exact)
    power = size.numerator.bit_length() - size.denominator.bit_length()
    power -= size < Fraction(2) ** power
    step = Fraction(2) ** (max(power, info.minexp) - info.nmant)
    outward = mode == ("ru" if exact > 0 else "rd")
    size = step * (round if mode == "rn" else math.ceil if outward else math.floor)(size / step)
    if size > float(info.max):
        size = inf if outward or mode == "rn" else float(info.max)
    return float(size) if exact > 0 else -float(size)


def square_root(x):
    """Exact, or strictly between the same two floats as the root."""
    whole = math.isqrt(int(x * 4**700))
    return (whole + Fraction(whole**2 != x * 4**700, 2)) / 2**700


MODES = ("rn", "rz", "rd", "ru")
ARITHMETIC = {
    "add": (operator.add, np.add),
    "sub": (operator.sub, np.subtract),
    "mul": (operator.mul, np.multiply),
    "div": (operator.truediv, np.divide),
    "rcp": (lambda x: 1 / x, np.reciprocal),
    "sqrt": (square_root, np.sqrt),
    "fma": (
        lambda x, y, z: x * y + z,
        lanewise(lambda x, y, z: z if math.isinf(z) and math.isfinite(0 * x * y) else x * y + z, 3),
    ),
}


@cache
def arithmetic_cases(name, dtype):
    """Operands, their exact results, and what to expect where that is 0 or no number."""
    function, special = ARITHMETIC[name]
    inputs = [array[::3] for array in operands(np.random.default_rng(0), dtype, special.nin)]

    def exact(lane):
        try:
            return function(*map(Fraction, lane))
        except (ValueError, OverflowError, ZeroDivisionError):
            return None

    lanes = zip(*(array.tolist() for array in inputs), strict=True)
    with np.errstate(all="ignore"):
        nearest = special(*inputs)
        # A sum of opposites is -0.0 when rounding down.
        negated = [array if (name, n) == ("fma", 1) else -array for n, array in enumerate(inputs)]
        down = -special(*negated) if name in ("add", "sub", "fma") else nearest
    return inputs, list(map(exact, lanes)), nearest, down


@each_type
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_directed_arithmetic(name, mode, dtype):
    inputs, exact, nearest, down = arithmetic_cases(name, dtype)
    lanes = zip(exact, down if mode == "rd" else nearest, strict=True)
    expected = [rounded(value, mode, dtype) if value else special for value, special in lanes]
    actual = run("cpu", f"{name}_{mode}", *inputs)
    assert_same_bits(actual, np.array(expected, dtype.numpy), *inputs)


@pytest.mark.parametrize("mode", ["rz", "rd", "ru"])
def test_a_narrow_float_keeps_the_direction(mode):
    x, y = all_pairs(np.float16([1, -1, 0.001, 1 / 3, 6e-8, -60000]))
    products = (Fraction(float(a)) * Fraction(float(b)) for a, b in zip(x, y, strict=True))
    expected = np.float16([rounded(product, mode, F16) for product in products])
    assert_same_bits(run("cpu", f"mul_{mode}", x, y), expected, x, y)


C_TYPES = {"float": F32, "double": F64, "int": I32, "uint": U32, "ll": I64, "ull": U64}
CONVERSIONS = [name for name in libdevice.__all__ if re.fullmatch(r"\w+2\w+_r.", name)]


@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions(name, rng):
    *names, mode = re.split("[2_]", name)
    source, result = (C_TYPES[name] for name in names)
    x = np.concatenate([edge_values(source), random_bits(rng, source, 100)])
    whole = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}[mode]

    def convert(x):
        if result.is_integer:
            return to_integer(whole(x) if math.isfinite(x) else x, result)
        return rounded(Fraction(x), mode, result) if x and math.isfinite(x) else x

    actual = run("interpreter", name, x).view(result.numpy)
    assert_same_bits(actual, lanewise(convert, 1, result.numpy)(x), x)


def binary(x, dtype):
    return f"{x % 2**dtype.bits:0{dtype.bits}b}"


def low_24(x, dtype):
    return x % 2**24 - (2**24 if dtype.kind == "signed" and x & 2**23 else 0)


def permute_bytes(x, y, selector):
    source = (x % 2**32).to_bytes(4, "little") + (y % 2**32).to_bytes(4, "little")
    return int.from_bytes([source[selector >> 4 * n & 7] for n in range(4)], "little")


#: Each takes the operands' type first.
INTEGER_RULES = {
    "clz": lambda t, x: (binary(x, t) + "1").index("1"),
    "popc": lambda t, x: binary(x, t).count("1"),
    "ffs": lambda t, x: binary(x, t)[::-1].find("1") + 1,
    "brev": lambda t, x: int(binary(x, t)[::-1], 2),
    "mulhi": lambda t, x, y: x * y >> t.bits,
    "mul24": lambda t, x, y: low_24(x, t) * low_24(y, t),
    "hadd": lambda t, x, y: (x + y) // 2,
    "rhadd": lambda t, x, y: (x + y + 1) // 2,
    "sad": lambda t, x, y, z: abs(x - y) + z,
    "byte_perm": lambda t, x, y, z: permute_bytes(x, y, z),
}


@pytest.mark.parametrize("dtype", [I32, U32, I64], ids=str)
@pytest.mark.parametrize("name", INTEGER_RULES)
def test_integer_functions(name, dtype, rng):
    rule = INTEGER_RULES[name]
    inputs = operands(rng, dtype, rule.__code__.co_argcount - 1)
    actual = run("interpreter", name, *inputs)
    lanes = zip(*(array.tolist() for array in inputs), strict=True)
    assert actual.tolist() == [BY_NUMPY[actual.dtype].wrap(rule(dtype, *lane)) for lane in lanes]


def test_reinterpretations(target):
    def one(name, *scalars):
        return run(target, name, *(scalar.reshape(1) for scalar in scalars)).item()

    (word,), (long,) = (
        struct.unpack("i", struct.pack("f", -2.5)),
        struct.unpack("q", struct.pack("d", -0.3)),
    )
    low, high = struct.unpack("<ii", struct.pack("<d", -0.3))
    assert one("float_as_int", np.float32(-2.5)) == one("float_as_uint", np.float32(-2.5)) == word
    assert (
        one("int_as_float", np.int32(word)) == one("uint_as_float", np.uint32(word % 2**32)) == -2.5
    )
    assert one("double_as_longlong", np.float64(-0.3)) == long
    assert one("longlong_as_double", np.int64(long)) == -0.3
    assert (one("double2loint", np.float64(-0.3)), one("double2hiint", np.float64(-0.3))) == (
        low,
        high,
    )
    assert one("hiloint2double", np.int32(high), np.int32(low)) == -0.3


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_narrow_floats_are_computed_in_f32(dtype, target):
    x = np.array([0.25, 1.5, -3], dtype.numpy)
    for function in (
        libdevice.tanh,
        lambda x: libdevice.pow(2, x),
        lambda x: libdevice.fma(x, x, 1),
    ):
        expected = run(target, function, x.astype(np.float32)).astype(dtype.numpy)
        assert_same_bits(run(target, function, x), expected)


def test_scalars_and_numbers_mix_with_tiles(target):
    def function(x):
        return libdevice.fmod(7, 4) + libdevice.fmod(9.5, x) + libdevice.jn(0, 0.0)

    assert run(target, function, np.float64([2, 5])).tolist() == [5.5, 8.5]


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("tanh", I32, "`tanh` needs floats, not i32"),
        ("sqrt_rz", I32, "`sqrt_rz` needs floats, not i32"),
        ("clz", F32, "`clz` needs integers, not f32"),
        ("int2float_rn", F32, "`int2float_rn` needs integers, not f32"),
    ],
)
def test_a_wrong_type_is_refused_by_name(name, dtype, message):
    with pytest.raises(CompileError, match=message):
        run("interpreter", name, np.zeros(1, dtype.numpy))


def test_a_tile_kernel_calls_them(tmp_path, target):
    source = tmp_path / "k.tile"
    source.write_text("""kernel k(x: f32[N], out y: f32[N]) {
        i = arange(8)
        y[i] = tanh(x[i]) + libdevice.pow(x[i], 3) + libdevice.add_ru(fmod(x[i], 2), 1)
    }""")
    x, y = np.float32([0.5, 3, 4.5]), np.zeros(3, np.float32)
    tilery.load(source).k[(1,)](x, y)
    np.testing.assert_allclose(y, np.tanh(x) + x**3 + x % 2 + 1, rtol=1e-6)


def test_the_manual_names_every_function():
    listed = set(re.findall(r"`(\w+)`", MANUAL))
    listed |= {f"{name}_{mode}" for name, mode in itertools.product(listed, MODES)}
    assert set(libdevice.__all__) <= listed
