"""The scalars, indices, masks and arithmetic of a random kernel.

Whatever keeps a kernel valid and its results exact is built under `pinned`. Any other value may be
swapped for any of its type, which is how the shrinker works.
"""

import math
import random
from contextlib import contextmanager

from tilery_compiler.diagnostics import Source, Span
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Promise, Value
from tilery_compiler.ir.types import BOOL, DTYPES, F32, F64, I32, I64, U32, Type, integer_type

FREE, PINNED = (Span(Source("random"), line, 1) for line in (1, 2))

INTEGERS = (I32, I32, I32, I64, I64, *(dtype for dtype in DTYPES.values() if dtype.is_integer))
ALL_TYPES = (*DTYPES.values(), I32, I32, I32, I64, F32, F32, F32)
_SHORT_SIDES = (2, 3, 4, 5, 8, 16, 17, 32)
_LONG_SIDES = (*_SHORT_SIDES, 16, 31, 32, 40, 64, 64, 70, 128, 131)
_ROWS = (100, 256, 300, 520, 1024, 1100, 2100)
_BITWISE = (ops.AND, ops.OR, ops.XOR, ops.MIN, ops.MAX)
_ON_INTEGERS = (
    *(*_BITWISE, ops.ADD, ops.ADD, ops.SUB, ops.MUL, ops.QUOT, ops.REM, ops.SHL, ops.SHR),
    *(ops.MULHI, ops.NEG, ops.ABS, ops.NOT, ops.CLZ, ops.POPCOUNT),
)
_ON_FLOATS = (
    *(ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMA, ops.MIN, ops.MAX, ops.NEG, ops.ABS, ops.SQRT),
    *(ops.FLOOR, ops.CEIL, ops.TRUNC, ops.RINT),
)
_UNARY = (ops.NEG, ops.ABS, ops.NOT, ops.CLZ, ops.POPCOUNT, *_ON_FLOATS[-5:])


class _CountingBuilder(Builder):
    count = 0

    def append(self, op):
        self.count += 1
        return super().append(op)


class Expressions:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.function = Function("random", Block())
        self.b = _CountingBuilder(self.function.body, FREE)
        self.numbers = {}
        #: What is in scope: the results of statements, and the masks of loads.
        self.values, self.masks = [], []
        self.grid = rng.choice([(1, 1, 1)] * 4 + [(2, 1, 1), (3, 1, 1), (1, 2, 1), (2, 1, 2)])
        #: Whether sizes are multiples of 16, as a GPU likes them.
        self.is_round = rng.random() < 0.3
        self.sides = [rng.choice(_SHORT_SIDES), rng.choice(_LONG_SIDES)]
        if self.chance(0.2):
            self.sides = [rng.choice([1, 2, 3]), rng.choice(_ROWS)]
        elif self.is_round:
            self.sides = [rng.choice([16, 32, 64]), rng.choice([16, 32, 64])]
        self.one = self.integer("one", 1)
        numbers = (rng.randrange(self.sides[1] + 9), rng.randrange(-9, 90), 16 * rng.randrange(5))
        self.scalars = [self.one, *map(self.integer, "abc", numbers)]
        self.huge = self.integer("huge", 2**31 - rng.randrange(1, 60))

    def chance(self, probability):
        return self.rng.random() < probability

    @contextmanager
    def pinned(self):
        outer, self.b.span = self.b.span, PINNED
        yield
        self.b.span = outer

    def parameter(self, name, element, number, promise):
        param = Value(Type(element), name=name)
        self.function.params.append(param)
        self.function.promises[param], self.numbers[name] = promise, number
        return param

    def integer(self, name, number):
        """A parameter, with some true promise."""
        promises = [Promise(), Promise(math.gcd(number, 16)), Promise(low=min(number, 0))]
        promises.append(Promise(math.gcd(number, 48), number - 20, min(number + 20, 2**31 - 1)))
        if number == 1:
            promises += [Promise(low=1, high=1)] * 8
        elif self.is_round:
            promises += [promises[1]] * 20
        return self.parameter(name, I32, number, self.rng.choice(promises))

    def shape(self):
        m, n = self.sides
        usual = [(n,), (n,), (m, n), (m, n), (m, n)]
        return self.rng.choice([*usual, *usual, (), (m,), (n, m), (m, 1), (1,), (2, m, n)])

    def pick(self):
        return self.rng.choice(self.values[-3:]) if self.values else self.index(self.shape())

    def operand(self, shape, dtype):
        """A recent value that broadcasts to `shape`, or else a new one."""

        def fits(value):
            pairs = zip(value.shape[::-1], shape[::-1], strict=False)
            return len(value.shape) <= len(shape) and all(a in (1, b) for a, b in pairs)

        options = sorted(filter(fits, self.values[-10:]), key=lambda value: value.type.count)[-3:]
        value = self.rng.choice(options) if options and self.chance(0.8) else self.line(shape)
        return self.b.broadcast(self.b.cast(value, dtype), shape)

    def whole(self, value, dtype):
        """Small whole numbers made from `value`, whose sums and products are exact."""
        b = self.b
        with self.pinned():
            return b.cast(b.apply(ops.SUB, b.apply(ops.AND, b.cast(value, I32), 7), 3), dtype)

    def settled(self, value):
        """With one zero for both, since `min` and `max` may give either."""
        with self.pinned():
            return self.b.apply(ops.ADD, value, 0.0, exact=True) if value.dtype.is_float else value

    # Indices

    def scalar(self):
        rng = self.rng
        if self.chance(0.45):
            return self.b.const(rng.choice([0, 0, 1, -1, 3, 16, 37, self.sides[1] - 1]), I32)
        if self.chance(0.15):
            place = self.b.emit(rng.choice([ops.PROGRAM_ID] * 3 + [ops.NUM_PROGRAMS]), axis=0)
            return self.b.apply(ops.MUL, place, rng.choice([1, *self.sides]))
        known = [value for value in self.values if value.type == Type(I32)][-2:]
        return rng.choice([*self.scalars, *self.scalars, self.huge, *known * 4])

    def line(self, shape, axis=None):
        """An index along one axis, in the ways in which kernels are really written."""
        b, rng = self.b, self.rng
        if not shape:
            return self.scalar()
        index = b.lane_index(shape, rng.randrange(len(shape)) if axis is None else axis)
        if self.chance(0.7):
            index = b.apply(ops.ADD, index, self.scalar())
        match rng.randrange(24):
            case 0 | 1 | 2 | 3 | 4 as choice:
                kind = [ops.REM, ops.REM, ops.QUOT, ops.MIN, ops.MAX][choice]
                return b.apply(kind, index, self.scalar())
            case 5:
                return b.apply(ops.SELECT, b.apply(ops.LT, index, self.scalar()), index, 0)
            case 6:
                return b.apply(ops.SUB, self.scalar(), b.apply(ops.SHL, index, rng.randrange(2)))
            case 7 | 8:
                return b.apply(ops.MUL, index, rng.choice([2, 2, 3, 4, -1, -3, 5]))
            case 9:
                return b.cast(b.cast(index, rng.choice(INTEGERS)), I32)
            case 10:
                return self.operand(index.shape, I32)
            case 11:
                return b.apply(
                    rng.choice([ops.SHR, ops.AND, ops.XOR]), index, rng.choice([1, 3, 31])
                )
        return index

    def index(self, shape):
        b, rng = self.b, self.rng
        dtype = rng.choice([I32, I32, I32, I64, I64, U32])
        unit = rng.choice([len(shape) - 1] * 3 + [0])
        total = b.cast(self.scalar(), dtype) if not shape or self.chance(0.3) else None
        for axis in range(len(shape)):
            pitch = self.one if axis == unit else self.scalar()
            term = b.apply(ops.MUL, b.cast(self.line(shape, axis), dtype), b.cast(pitch, dtype))
            total = b.apply(ops.ADD, total, term) if total else term
        return b.broadcast(total, shape)

    def mask(self, shape):
        b, rng = self.b, self.rng
        dtype = rng.choice(INTEGERS) if self.chance(0.3) else I32
        sides = [self.line(shape), self.line(shape) if self.chance(0.25) else self.scalar()]
        rng.shuffle(sides)
        kind = rng.choice([ops.LT, ops.LT, ops.LT, ops.LE, ops.LE, ops.NE])
        mask = b.apply(kind, *(b.cast(side, dtype) for side in sides))
        if self.chance(0.2):
            mask = b.apply(rng.choice([ops.AND, ops.AND, ops.OR]), mask, self.mask(shape))
        return b.broadcast(b.emit(ops.NOT, mask) if self.chance(0.1) else mask, shape)

    # Arithmetic

    def arithmetic(self):
        b, rng, x = self.b, self.rng, self.pick()
        if self.chance(0.3):
            x = b.cast(x, rng.choice(ALL_TYPES))
        dtype, y = x.dtype, self._second(x)
        match rng.randrange(10):
            case 0 | 1:
                return b.apply(ops.SELECT, self.mask(x.shape), x, y)
            case 2:
                holds = b.apply(rng.choice([ops.LT, ops.LE, ops.EQ, ops.NE]), x, y)
                return b.apply(ops.SELECT, holds, self._second(x), x) if self.chance(0.6) else holds
            case 3 if dtype is not BOOL:
                return self._reinterpreted(x)
            case 4 if dtype in (F32, F64):
                terms = [self.whole(term, dtype) for term in (x, y, self._second(x))]
                with self.pinned():
                    sides = [b.apply(ops.MUL, *terms[:2]), terms[2]]
                    return b.apply(rng.choice([ops.ADD, ops.SUB]), *rng.sample(sides, 2))
        kinds = _ON_FLOATS if dtype.is_float else _BITWISE if dtype is BOOL else _ON_INTEGERS
        kind = rng.choice(kinds)
        args = [x] if kind in _UNARY else [x, y, self._second(x)] if kind is ops.FMA else [x, y]
        result = b.apply(kind, *args, **({"exact": True} if dtype.is_float else {}))
        return self.settled(result) if kind in (ops.MIN, ops.MAX) else result

    def _second(self, like):
        if self.chance(0.25):
            numbers = [0, 1, -1, 2, 7, 8, 100, *([0.5, -0.0, math.inf] * like.dtype.is_float)]
            return self.b.const(self.rng.choice(numbers), like.dtype, like.shape)
        if self.chance(0.15):
            return self.b.broadcast(self.b.cast(self.scalar(), like.dtype), like.shape)
        return self.operand(like.shape, like.dtype)

    def _reinterpreted(self, x):
        """Which NaN an op gives is not defined, so the bits of none are looked at."""
        b = self.b
        if not x.dtype.is_float:
            return b.bitcast(x, self.rng.choice([t for t in ALL_TYPES if t.bits == x.dtype.bits]))
        with self.pinned():
            number = b.apply(ops.SELECT, b.apply(ops.EQ, x, x), x, 1)
            return b.bitcast(number, integer_type(x.dtype.bits, signed=self.chance(0.5)))
