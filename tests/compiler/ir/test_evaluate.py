"""The folder and the interpreter share each op's `evaluate`, so plain Python must vouch for it."""

import itertools
import math
import operator
import struct
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from support.numbers import assert_same_bits, edge_values, random_bits, with_neighbours
from tilery_compiler.diagnostics import Source, Span
from tilery_compiler.ir import numerics, ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, OpDef, Value
from tilery_compiler.ir.types import (
    BF16,
    BOOL,
    DTYPES,
    F8E4M3,
    F8E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    U32,
    U64,
    Pointer,
    Type,
)

INTEGERS = [dtype for dtype in DTYPES.values() if dtype.is_integer]
#: Significant bits, the exponent of the smallest subnormal, and the largest value.
FLOATS = {
    F8E4M3: (4, -9, 448),
    F8E5M2: (3, -16, 57344),
    F16: (11, -24, 65504),
    BF16: (8, -133, 255 * 2**120),
    F32: (24, -149, (2**24 - 1) * 2**104),
    F64: (53, -1074, (2**53 - 1) * 2**971),
}
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}


def evaluate(kind, *args, elements=None, **attrs):
    args = [np.asarray(arg) for arg in args]
    elements = elements or [BY_NUMPY[arg.dtype] for arg in args]
    values = [Value(Type(e, arg.shape)) for e, arg in zip(elements, args, strict=True)]
    result = Builder(Block(), Span(Source("test"), 1, 1)).emit(kind, *values, **attrs)
    with np.errstate(all="ignore"):
        array = np.asarray(kind.evaluate(result.op, args))
    assert (array.dtype, array.shape) == (result.element.numpy, result.shape)
    return array


def convert(number, dtype):
    """The rule of `cast`, in exact arithmetic."""
    if dtype is BOOL:
        return number != 0
    if dtype.is_integer:
        low, high = dtype.limits
        if isinstance(number, float):
            return 0 if math.isnan(number) else int(min(max(number, low), high))
        return (number - low) % 2**dtype.bits + low
    digits, lowest, largest = FLOATS[dtype]
    if number != number or number == 0:
        return float(number)
    if abs(number) == math.inf:
        return math.copysign(largest, number) if dtype is F8E4M3 else number
    size = abs(Fraction(number))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent += size >= Fraction(2) ** exponent
    step = Fraction(2) ** max(exponent - digits, lowest)
    size = round(size / step) * step
    if size > largest:
        size = largest if dtype.bits == 8 else math.inf
    return -float(size) if number < 0 else float(size)


def python_values(array):
    with np.errstate(invalid="ignore"):
        return (array.astype(np.float64) if BY_NUMPY[array.dtype].is_float else array).tolist()


def check(kind, inputs, function, **attrs):
    """Compares tiles and scalars with `function` of Python's numbers."""
    actual = evaluate(kind, *inputs, **attrs)
    lanes = zip(*map(python_values, inputs), strict=True)
    expected = [convert(function(*lane), BY_NUMPY[actual.dtype]) for lane in lanes]
    assert_same_bits(actual, np.array(expected, actual.dtype), *inputs)
    for lane in range(0, len(actual), 1 + len(actual) // 5):
        scalar = evaluate(kind, *(array[lane] for array in inputs), **attrs)
        assert_same_bits(scalar.reshape(1), actual[lane : lane + 1])


def combinations(values, arity):
    return [grid.ravel() for grid in np.meshgrid(*[values] * arity)]


def quotient(x, y):
    return int(Fraction(x, y)) if y else 0


def integer_rules(bits):
    return {
        ops.ADD: operator.add,
        ops.SUB: operator.sub,
        ops.MUL: operator.mul,
        ops.QUOT: quotient,
        ops.REM: lambda x, y: x - y * quotient(x, y),
        ops.MULHI: lambda x, y: x * y // 2**bits,
        ops.SHL: lambda x, n: x * 2**n if 0 <= n < bits else 0,
        ops.SHR: lambda x, n: x // 2 ** (n if 0 <= n < bits else bits),
        ops.NEG: operator.neg,
        ops.ABS: abs,
        ops.NOT: operator.invert,
        ops.CLZ: lambda x: (f"{x % 2**bits:0{bits}b}" + "1").index("1"),
        ops.POPCOUNT: lambda x: f"{x % 2**bits:b}".count("1"),
        **BIT_RULES,
    }


def exactly(function):
    """Python's floats give the sign of a zero and the special values; fractions give the rest."""

    def rule(*args):
        finite = all(map(math.isfinite, args))
        return (finite and function(*map(Fraction, args))) or function(*args)

    return rule


def divide(x, y):
    if y == 0:
        return math.nan if x == 0 else x * math.copysign(math.inf, y)
    return exactly(operator.truediv)(x, y)


def multiply_add(x, y, z):
    if math.isinf(z) and math.isfinite(x) and math.isfinite(y):
        return z
    return exactly(lambda x, y, z: x * y + z)(x, y, z)


def whole(function):
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


COMPARISONS = {ops.EQ: operator.eq, ops.NE: operator.ne, ops.LT: operator.lt, ops.LE: operator.le}
BIT_RULES = {
    ops.AND: operator.and_, ops.OR: operator.or_, ops.XOR: operator.xor,
    ops.MIN: min, ops.MAX: max, **COMPARISONS,
}  # fmt: skip
FLOAT_RULES = {
    ops.ADD: exactly(operator.add),
    ops.SUB: exactly(operator.sub),
    ops.MUL: exactly(operator.mul),
    ops.DIV: divide,
    ops.FMA: multiply_add,
    ops.NEG: operator.neg,
    ops.ABS: abs,
    ops.FLOOR: whole(math.floor),
    ops.CEIL: whole(math.ceil),
    ops.TRUNC: whole(math.trunc),
    ops.RINT: whole(round),
    **COMPARISONS,
}
UNARY = (ops.NEG, ops.ABS, ops.NOT, ops.CLZ, ops.POPCOUNT, ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT)
nan, inf = math.nan, math.inf
#: A function, and its values at -inf, -0.0, 0.0 and inf.
FUNCTIONS = {
    ops.SQRT: (mpmath.sqrt, [nan, -0.0, 0, inf]),
    ops.RSQRT: (lambda x: x**-0.5, [nan, -inf, inf, 0]),
    ops.EXP: (mpmath.exp, [0, 1, 1, inf]),
    ops.EXP2: (lambda x: 2**x, [0, 1, 1, inf]),
    ops.LOG: (mpmath.log, [nan, -inf, -inf, inf]),
    ops.LOG2: (lambda x: mpmath.log(x, 2), [nan, -inf, -inf, inf]),
    ops.SIN: (mpmath.sin, [nan, -0.0, 0, nan]),
    ops.COS: (mpmath.cos, [nan, 1, 1, nan]),
    ops.ERF: (mpmath.erf, [-1, -0.0, 0, 1]),
}


def test_every_elementwise_op_has_expected_values():
    with_own_tests = {ops.SELECT, ops.CAST, ops.BITCAST, ops.OFFSET}
    checked = {*integer_rules(8), *FLOAT_RULES, *FUNCTIONS, *with_own_tests}
    defined = (kind for kind in vars(ops).values() if isinstance(kind, OpDef))
    assert {kind for kind in defined if kind.elementwise and kind.evaluate} == checked


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_ops(dtype):
    for kind, rule in integer_rules(dtype.bits).items():
        check(kind, combinations(edge_values(dtype), 1 if kind in UNARY else 2), rule)


def test_bool_ops():
    for kind, rule in {**BIT_RULES, ops.NOT: operator.not_}.items():
        check(kind, combinations(edge_values(BOOL), 1 if kind in UNARY else 2), rule)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_ops(dtype, rng):
    for kind, rule in FLOAT_RULES.items():
        if kind is ops.FMA:
            inputs = list(rng.choice(edge_values(dtype), (3, 2000)))
        else:
            inputs = combinations(edge_values(dtype), 1 if kind in UNARY else 2)
        check(kind, inputs, rule)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_fma_lets_the_least_addend_break_a_tie(dtype):
    digits, lowest, _ = FLOATS[dtype]
    x, y = [(1 + 2.0 ** (1 - digits)) * 4] * 3, [6.0] * 3
    check(
        ops.FMA, list(np.array([x, y, [0, 2.0**lowest, -(2.0**lowest)]], dtype.numpy)), multiply_add
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("kind", "pick"), [(ops.MIN, min), (ops.MAX, max)])
def test_min_and_max_pass_over_any_nan(kind, pick, dtype):
    values = with_neighbours(np.array([inf, -inf, 1, -2, nan]).astype(dtype.numpy))
    values = values[np.array(python_values(values)) != 0]
    check(kind, combinations(values, 2), lambda *xy: pick((v for v in xy if v == v), default=nan))


@pytest.mark.parametrize("kind", FUNCTIONS, ids=str)
@pytest.mark.parametrize("dtype", [F8E5M2, F16, BF16, F32], ids=str)
def test_functions_are_rounded_from_f64(kind, dtype, rng):
    function, limits = FUNCTIONS[kind]
    x = rng.uniform(0.01, 9, 40).astype(dtype.numpy)
    check(kind, [x], lambda x: float(function(mpmath.mpf(x))))
    special = evaluate(kind, np.array([-inf, -0.0, 0.0, inf, nan], dtype.numpy))
    assert_same_bits(special, np.array([*limits, nan], dtype.numpy))


@pytest.mark.parametrize("source", DTYPES.values(), ids=str)
def test_casts(source, rng):
    x = np.concatenate([edge_values(source), random_bits(rng, source, 100)])
    if source.bits >= 16:
        # Ties of each shorter float type, where rounding twice goes wrong.
        ties = [(2**digits + 1) << shift for digits in (3, 4, 8, 11, 24) for shift in (0, 20, 38)]
        ties += [-tie for tie in ties] + [2**31, 2**32, 464, 61440, 65520]
        with np.errstate(over="ignore"):
            x = np.concatenate([x, with_neighbours(np.array(ties).astype(source.numpy))])
    for target in DTYPES.values():
        check(ops.CAST, [x], lambda number: number, to=target)


def test_identities_and_commutativity_hold():
    for dtype in DTYPES.values():
        x = edge_values(dtype)
        rules = FLOAT_RULES if dtype.is_float else integer_rules(8) if dtype.bits > 1 else BIT_RULES
        for kind in {*rules, ops.MIN, ops.MAX}:
            if kind.identity:
                assert_same_bits(evaluate(kind, x, np.full_like(x, kind.identity(dtype))), x)
            if kind.commutative:
                a, b = combinations(x, 2)
                np.testing.assert_array_equal(
                    python_values(evaluate(kind, a, b)), python_values(evaluate(kind, b, a))
                )


def test_select_bitcast_and_offset():
    assert evaluate(ops.SELECT, [True, False], [1.0, nan], [nan, 2.0]).tolist() == [1, 2]
    bits = evaluate(ops.BITCAST, np.float32([1.5, -0.0]), to=U32)
    assert bits.tolist() == list(struct.unpack("2I", struct.pack("2f", 1.5, -0.0)))
    assert evaluate(ops.BITCAST, np.int64(-8), to=Pointer(F32)) == 2**64 - 8
    for dtype, count in [(I8, -3), (U8, 200), (I32, -(2**31)), (U32, 2**32 - 1), (U64, 2**63)]:
        args = np.uint64(2**60 + 1), np.array(count, dtype.numpy)
        moved = evaluate(ops.OFFSET, *args, elements=[Pointer(F32), dtype])
        assert int(moved) == (2**60 + 1 + 4 * count) % 2**64


TILE = np.int32([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize(
    ("kind", "args", "attrs", "expected"),
    [
        (ops.CONST, [], {"type": U64, "value": 2**64 - 1}, 2**64 - 1),
        (ops.IOTA, [], {"size": 3}, [0, 1, 2]),
        (ops.BROADCAST, [TILE[:, :1]], {"shape": (2, 2)}, [[1, 1], [4, 4]]),
        (ops.RESHAPE, [TILE.T], {"shape": (6,)}, [1, 4, 2, 5, 3, 6]),
        (ops.PERMUTE, [TILE[None]], {"order": (2, 0, 1)}, [[[1, 4]], [[2, 5]], [[3, 6]]]),
        (ops.SLICE, [TILE], {"axis": 1, "start": 2, "step": -2, "size": 2}, [[3, 1], [6, 4]]),
        (ops.CONCAT, [TILE[1:], TILE], {"axis": 0}, [[4, 5, 6], [1, 2, 3], [4, 5, 6]]),
        (ops.GATHER, [TILE, [[2, -1], [3, 0]]], {"axis": 1}, [[3, 0], [0, 4]]),
    ],
    ids=lambda value: str(value) if isinstance(value, type(ops.ADD)) else "",
)
def test_tile_ops(kind, args, attrs, expected):
    assert evaluate(kind, *args, **attrs).tolist() == expected


@pytest.mark.parametrize(
    ("source", "total"), [(I8, I32), (I32, I32), (U64, I64), (BF16, F32)], ids=str
)
def test_dot(source, total, rng):
    def tile(dtype, *shape):
        if dtype.is_float:
            return rng.integers(-99, 99, shape).astype(dtype.numpy)
        return rng.choice(edge_values(dtype), shape)

    a, b, c = tile(source, 2, 3, 5), tile(source, 2, 5, 4), tile(total, 2, 3, 4)
    actual = evaluate(ops.DOT, a, b, c, precision="ieee")
    a, b, c = map(python_values, (a, b, c))
    for n, i, j in itertools.product(range(2), range(3), range(4)):
        exact = c[n][i][j] + sum(a[n][i][k] * b[n][k][j] for k in range(5))
        assert actual[n, i, j] == convert(exact, total)


@pytest.mark.parametrize("dtype", [F8E4M3, F8E5M2, BF16, F16, F32])
def test_a_constant_is_rounded_as_a_cast_does(dtype):
    # Every bf16 in a few binades, the ties between them, and the neighbours of both.
    bits = np.concatenate([start + np.arange(512) for start in (0, 0x7E00, 0xFE00, 0x17E00)]) << 15
    ties = bits.astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        wide = np.append(ties.astype(np.float64), [1e300, -1e-300, math.nan])
        wide = np.concatenate([wide, np.nextafter(wide, math.inf), np.nextafter(wide, -math.inf)])
        expected = numerics.cast(wide, F64, dtype).astype(np.float64)
    np.testing.assert_array_equal([numerics.rounded(x, dtype) for x in wide.tolist()], expected)
