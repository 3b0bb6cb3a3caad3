"""Random well-typed kernels whose results are exact, so that any two runs must agree in every bit.

They aim at what the compiler reasons about: addresses and masks, kept and lazy tiles, fusion,
overlapping arguments and control flow. Each writes some of its values to `out`.
"""

import math
import random

import numpy as np

from support.guarded import guarded
from tilery_compiler.diagnostics import Source, Span
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Promise, Value
from tilery_compiler.ir.types import BOOL, F32, I16, I32, I64, U8, U32, Pointer, Type

SIZE = 8192
_SIDES = (2, 3, 5, 8, 16, 17, 31, 32, 40, 64, 70)
_INTEGERS = (I32, I32, I32, I64, I64, I16, U8, U32)


class RandomKernel:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.overlap = rng.random() < 0.3
        self.numbers = [1, rng.randrange(80), rng.randrange(-9, 90), 2**31 - rng.randrange(1, 60)]
        pointers = [Value(Type(Pointer(dtype))) for dtype in (I32, I32, I64)]
        self.x, self.y, self.out = pointers
        self.scalars = [Value(Type(I32)) for _ in self.numbers]
        self.function = Function("random", Block([*pointers, *self.scalars]))
        self.function.promises = {
            pointer: Promise(distinct=not self.overlap or pointer is self.out)
            for pointer in pointers
        }
        if rng.random() < 0.6:
            self.function.promises[self.scalars[0]] = Promise(low=1, high=1)
        self.b = Builder(self.function.body, Span(Source(f"seed {seed}"), 1, 1))
        self.sides = [rng.choice(_SIDES), rng.choice(_SIDES)]
        self.values, self.written, self.depth = [], 0, 0
        self.statements(rng.randrange(4, 16))

    def arguments(self):
        data = np.random.default_rng(1).integers(-50, 50, SIZE + 3, np.int32)
        both = guarded(data, at_start=self.sides[0] % 2 == 0)
        x, y = (both[:-3], both[3:]) if self.overlap else (guarded(data[:-3]), both[3:])
        return [x, y, guarded(np.full(self.written + 1, 77, np.int64)), *self.numbers]

    # Statements

    def statements(self, count):
        simple = [self.load] * 3 + [self.arithmetic] * 4 + [self.rearrange] * 2
        simple += [self.combine, self.combine, self.store, self.dot, self.atomic, self.index_value]
        nested = [self.loop, self.loop, self.branch] if self.depth < 2 else []
        for _ in range(count):
            made = self.rng.choice(simple + nested)()
            self.values += [made] if isinstance(made, Value) else made or []
            if self.values and self.rng.random() < 0.25:
                self.report(self.rng.choice(self.values))
        for value in self.values[-2:]:
            self.report(value)

    def report(self, value):
        b, count = self.b, value.type.count
        places = b.apply(ops.ADD, b.reshape(b.iota(count), value.shape), self.written)
        self.written += count
        pointers = b.apply(ops.OFFSET, self.out, places)
        mask = (
            self.mask(value.shape) if self.rng.random() < 0.3 else b.const(True, BOOL, value.shape)
        )
        b.op(ops.STORE, [pointers, mask, b.cast(value, I64)])

    def load(self, shape=None, *, padded=False):
        shape = shape or self.shape()
        index, other = self.index(shape), self.operand(shape, I32)
        if padded:
            other = self.b.const(0, I32, shape)
        base = self.rng.choice([self.x, self.y])
        return self.b.emit(ops.LOAD, *self.access(base, index), other)

    def store(self):
        b, shape = self.b, self.shape()
        axes, index, pitch = list(range(len(shape))), self.scalar(), 1
        self.rng.shuffle(axes)
        for axis in axes:
            term = b.apply(ops.MUL, b.lane_index(shape, axis), self.scalars[0])
            index = b.apply(ops.ADD, index, b.apply(ops.MUL, term, pitch))
            pitch *= shape[axis] + self.rng.randrange(2)
        b.op(ops.STORE, [*self.access(self.x, b.broadcast(index, shape)), self.operand(shape, I32)])

    def atomic(self):
        shape = self.shape()
        args = [*self.access(self.x, self.index(shape)), self.operand(shape, I32)]
        update = self.rng.choice(["add", "max", "xor"])
        self.b.op(ops.ATOMIC, args, update=update, order="relaxed", scope="gpu")

    def arithmetic(self):
        b, rng = self.b, self.rng
        x = self.pick()
        y = self.operand(x.shape, x.dtype)
        if rng.random() < 0.25:
            return b.apply(ops.SELECT, self.mask(x.shape), x, y)
        kinds = [ops.ADD, ops.SUB, ops.MUL, ops.XOR, ops.MIN, ops.QUOT, ops.REM, ops.SHR, ops.AND]
        result = b.apply(rng.choice(kinds), x, y)
        return b.cast(result, rng.choice(_INTEGERS)) if rng.random() < 0.3 else result

    def index_value(self):
        return self.index(self.shape())

    def rearrange(self):
        b, rng, x = self.b, self.rng, self.pick()
        if not x.shape:
            return b.broadcast(x, self.shape())
        axis = rng.randrange(len(x.shape))
        size = x.shape[axis]
        match rng.randrange(6):
            case 0:
                return b.permute(x, rng.sample(range(len(x.shape)), len(x.shape)))
            case 1:
                return b.reshape(x, rng.choice([x.shape[::-1], (x.type.count,)]))
            case 2:
                lanes = range(size)[rng.randrange(size) :: rng.choice([1, 1, 2, -1, -3])]
                return b.emit(
                    ops.SLICE, x, axis=axis, start=lanes.start, step=lanes.step, size=len(lanes)
                )
            case 3:
                return b.emit(ops.GATHER, x, self.index(x.shape), axis=axis)
            case 4 if x.type.count < 2000:
                return b.emit(ops.CONCAT, x, self.operand(x.shape, x.dtype), axis=axis)
        return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) if len(x.shape) < 3 else x

    def combine(self):
        b, rng, x = self.b, self.rng, self.pick()
        if not x.shape:
            return None
        kind, axis = rng.choice([ops.REDUCE, ops.REDUCE, ops.SCAN]), rng.randrange(len(x.shape))
        if rng.random() < 0.7:
            region = b.combiner(rng.choice([ops.ADD, ops.MAX, ops.XOR]), x.dtype)
            return b.op(kind, [x], [region], axis=axis)
        with b.inside(Block([Value(Type(x.dtype)) for _ in range(4)])) as region:
            p, q, r, s = region.params
            # Composing linear maps is associative but not commutative, which only scans allow.
            mixed = b.apply(ops.ADD, b.apply(ops.MUL, q, r) if kind is ops.SCAN else q, s)
            region.results = [b.apply(ops.MUL, p, r), mixed]
        return b.op(kind, [x, self.operand(x.shape, x.dtype)], [region], axis=axis)

    def dot(self):
        b, rng = self.b, self.rng
        m, n, k = (rng.choice([1, *self.sides, *self.sides]) for _ in range(3))
        dtype, batch = rng.choice([I32, F32]), rng.choice([(), (), (2,)])
        shapes = [(*batch, m, k), (*batch, k, n), (*batch, m, n)]
        args = [
            self.load(s, padded=dtype is I32) if rng.random() < 0.6 else self.operand(s, I32)
            for s in shapes
        ]
        if dtype is F32:
            args = [b.cast(b.apply(ops.AND, arg, 31), F32) for arg in args]
        return b.cast(b.emit(ops.DOT, *args, precision="ieee"), I32)

    def loop(self):
        b, rng = self.b, self.rng
        first = [self.pick() for _ in range(rng.randrange(1, 4))]
        start, stop, step = rng.choice([(0, 3, 1), (0, 0, 1), (0, 70, 32), (5, -2, -3), (2, 3, 1)])
        bounds = [b.const(number, I32) for number in (start, stop, step)]
        bounds[1] = b.apply(ops.MUL, bounds[1], self.scalars[0])
        params = [Value(Type(I32)), *(Value(value.type) for value in first)]
        return b.op(ops.FOR, [*bounds, *first], [self.region(params, params[1:])])

    def branch(self):
        like = [self.pick() for _ in range(self.rng.randrange(3))]
        return self.b.op(ops.IF, [self.mask(())], [self.region([], like), self.region([], like)])

    def region(self, params, like):
        b, outer = self.b, self.values
        self.values, self.depth = outer + params, self.depth + 1
        with b.inside(Block(params)) as block:
            self.statements(self.rng.randrange(4))
            for value in like:
                other = self.operand(self.rng.choice([value.shape, ()]), value.dtype)
                options = [b.apply(ops.ADD, value, other), b.broadcast(other, value.shape), value]
                block.results.append(self.rng.choices(options, [4, 2, 1])[0])
        self.values, self.depth = outer, self.depth - 1
        return block

    # Expressions

    def shape(self):
        m, n = self.sides
        return self.rng.choice(
            [(), (m,), (n,), (m, n), (m, n), (n, m), (m, 1), (1,), (2, m, n), (m * 5,)]
        )

    def pick(self):
        return self.rng.choice(self.values[-6:]) if self.values else self.index_value()

    def operand(self, shape, dtype):
        """A recent value that broadcasts to `shape`, or else a new one."""

        def fits(value):
            pairs = zip(value.shape[::-1], shape[::-1], strict=False)
            return len(value.shape) <= len(shape) and all(a in (1, b) for a, b in pairs)

        options = sorted(filter(fits, self.values[-10:]), key=lambda value: value.type.count)[-3:]
        value = (
            self.rng.choice(options) if options and self.rng.random() < 0.85 else self.line(shape)
        )
        return self.b.broadcast(self.b.cast(value, dtype), shape)

    def scalar(self):
        rng = self.rng
        known = [value for value in self.values if value.type == Type(I32)]
        if rng.random() < 0.5:
            return self.b.const(rng.choice([0, 1, -1, 3, 16, 37]), I32)
        return rng.choice([*self.scalars[:3], *self.scalars, *known[-2:], *known[-2:]])

    def line(self, shape, axis=None):
        """An index along one axis, in the ways in which kernels are really written."""
        b, rng = self.b, self.rng
        if not shape:
            return self.scalar()
        axis = rng.randrange(len(shape)) if axis is None else axis
        index = b.apply(ops.ADD, b.lane_index(shape, axis), self.scalar())
        match rng.randrange(14):
            case 0 | 1 | 2 | 3 as choice:
                return b.apply([ops.REM, ops.QUOT, ops.MIN, ops.MAX][choice], index, self.scalar())
            case 4:
                return b.apply(ops.SELECT, b.apply(ops.LT, index, self.scalar()), index, 0)
            case 5:
                return b.apply(ops.SUB, self.scalar(), b.apply(ops.SHL, index, rng.randrange(2)))
            case 8:
                return b.apply(ops.MUL, index, rng.choice([2, 3, 4, -3, 5]))
            case 6:
                return b.cast(b.cast(index, rng.choice(_INTEGERS)), I32)
            case 7:
                return self.operand(index.shape, I32)
        return index

    def index(self, shape):
        b, rng = self.b, self.rng
        dtype = rng.choice([I32, I32, I64, U32])
        unit = rng.choice([len(shape) - 1] * 2 + [0])
        total = b.cast(self.scalar(), dtype)
        for axis in range(len(shape)):
            pitch = self.scalars[0] if axis == unit else self.scalar()
            term = b.apply(ops.MUL, b.cast(self.line(shape, axis), dtype), b.cast(pitch, dtype))
            total = b.apply(ops.ADD, total, term)
        return b.broadcast(total, shape)

    def mask(self, shape):
        b, rng = self.b, self.rng
        dtype = rng.choice(_INTEGERS)
        sides = [
            self.line(shape),
            rng.choice([self.scalar, self.scalar, lambda: self.line(shape)])(),
        ]
        rng.shuffle(sides)
        kind = rng.choice([ops.LT, ops.LT, ops.LE, ops.NE])
        mask = b.apply(kind, *(b.cast(side, dtype) for side in sides))
        if rng.random() < 0.4:
            mask = b.apply(rng.choice([ops.AND, ops.AND, ops.OR]), mask, self.mask(shape))
        return b.broadcast(b.emit(ops.NOT, mask) if rng.random() < 0.1 else mask, shape)

    def access(self, base, index):
        """Pointers, and a mask that keeps them within the array."""
        b = self.b
        limit = self.rng.choice([SIZE, SIZE, math.prod(index.shape) + 20])
        mask = b.apply(ops.AND, b.apply(ops.LE, 0, index), b.apply(ops.LT, index, min(limit, SIZE)))
        if self.rng.random() < 0.5:
            mask = b.apply(ops.AND, mask, self.mask(index.shape))
        return b.apply(ops.OFFSET, base, index), mask
