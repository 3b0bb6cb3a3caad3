"""The loads, stores and atomics of a random kernel.

Each program has a matrix of its own in `x`, which it may write, and in `y`, which may overlap it.
All share `w`, which is only read, and `sums`, which takes one kind of atomic. Values are reported
in an array `out_T` for each type.
"""

import math
from dataclasses import replace

from support.fuzzing.case import SHIFT
from support.fuzzing.expressions import ALL_TYPES, Expressions
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Promise
from tilery_compiler.ir.types import BF16, BOOL, F8E4M3, F16, F32, F64, I8, I32, I64, U8, Pointer


class Accesses(Expressions):
    def __init__(self, seed):
        super().__init__(seed)
        rng, (m, n) = self.rng, self.sides
        self.overlap, self.at_start = self.chance(0.25), self.chance(0.4)
        height = rng.choice([m, m + 1, 2 * m + 1, rng.randint(1, m)])
        width = rng.choice([n, n + 3, 2 * n + 5, rng.randint(1, n)])
        if self.is_round:
            width += -width % 16
        pitch = width + rng.choice([0, 16] if self.is_round else [0, 0, 1, 5])
        self.size = (height - 1) * pitch + width
        self.height, self.width = self.integer("height", height), self.integer("width", width)
        self.pitch, self.programs = self.integer("pitch", pitch), math.prod(self.grid)
        self.arrays, self._number = {}, self._program_number()
        dtype, apart = rng.choice(ALL_TYPES), self.size + (16 if self.overlap else 0)
        length = (self.programs - 1) * apart + self.size
        types = {"x": dtype, "y": dtype if self.overlap else rng.choice(ALL_TYPES)}
        self.x, self.y = (self._own(self.array(*item, length), apart) for item in types.items())
        factors = [F16, F16, BF16, F32, F32, F32, F64, F8E4M3, I8, U8, I32]
        self.w = self.array("w", rng.choice(factors), self.size)
        summed = rng.choice(ALL_TYPES)
        self.sums, self._update = self.array("sums", summed, self.size), self._any_update(summed)
        if summed.is_narrow_float and self._update == "add":
            self._update = "max"

    def array(self, name, dtype, length):
        is_distinct = not (self.overlap and name in ("x", "y")) and self.chance(0.9)
        self.arrays[name] = self.parameter(
            name, Pointer(dtype), length, Promise(distinct=is_distinct)
        )
        return self.arrays[name]

    def promise_alignments(self):
        """Once the arrays' lengths are final."""
        promises = self.function.promises
        for name, param in self.arrays.items():
            place = 0 if self.at_start else -self.numbers[name]
            if self.overlap and name == ("y" if self.at_start else "x"):
                place += SHIFT if self.at_start else -SHIFT
            multiple = math.gcd(place * param.pointee.size, 16)
            promises[param] = replace(promises[param], multiple_of=multiple)

    def _program_number(self):
        b, number = self.b, None
        with self.pinned():
            for axis in (axis for axis in range(3) if self.grid[axis] > 1):
                place = b.emit(ops.PROGRAM_ID, axis=axis)
                earlier = number and b.apply(ops.MUL, number, self.grid[axis])
                number = b.apply(ops.ADD, earlier, place) if earlier else place
        return number

    def _own(self, array, apart):
        if not self._number:
            return array
        with self.pinned():
            return self.b.apply(ops.OFFSET, array, self.b.apply(ops.MUL, self._number, apart))

    # Pointers, each with a mask that keeps them within the array

    def anywhere(self, base, shape):
        """Lanes may meet."""
        b, rng = self.b, self.rng
        if len(shape) in (1, 2) and self.chance(0.45):
            return self.window(base, shape, may_wrap=True)
        index = self.index(shape)
        if self.chance(0.75):
            return self._bounded(base, index)
        with self.pinned():
            if self.chance(0.5):
                index = b.apply(ops.MIN, b.apply(ops.MAX, index, 0), self.size - 1)
            else:
                period = rng.choice([b.const(self.size, I32), self.width])
                index = b.apply(ops.REM, b.apply(ops.MAX, index, 0), b.cast(period, index.dtype))
            return b.apply(ops.OFFSET, base, index), b.const(True, BOOL, shape)

    def apart(self, base, shape):
        """No two lanes meet."""
        b, rng = self.b, self.rng
        if len(shape) in (1, 2) and self.chance(0.6):
            return self.window(base, shape)
        axes, index = list(range(len(shape)))[::-1], self.scalar()
        if self.chance(0.3):
            rng.shuffle(axes)
        step = rng.choice([1, 1, 1, 1, -1, 2, 3, -2, 7])
        with self.pinned():
            if step < 0:
                index = b.apply(ops.SUB, self.size - 1, index)
            for axis in axes:
                term = b.apply(ops.MUL, b.lane_index(shape, axis), self.one)
                index = b.apply(ops.ADD, index, b.apply(ops.MUL, term, step))
                step *= shape[axis] + rng.randrange(2)
            index = b.broadcast(index, shape)
        return self._bounded(base, index)

    def _bounded(self, base, index):
        b, shape = self.b, index.shape
        further = self.mask(shape) if self.chance(0.2) else None
        with self.pinned():
            mask = b.apply(ops.AND, b.apply(ops.LE, 0, index), b.apply(ops.LT, index, self.size))
            return b.apply(ops.OFFSET, base, index), b.apply(
                ops.AND, mask, further
            ) if further else mask

    def window(self, base, shape, *, may_wrap=False, starts=(None, None), turned=None):
        """A block of the matrix, as real kernels take them. Given `starts` must not be negative."""
        b, rng = self.b, self.rng
        sides = [(self.height, self.pitch), (self.width, self.one)][-len(shape) :]
        if self.chance(0.15) if turned is None else turned:
            sides.reverse()
        pointers, mask, dtype = base, None, rng.choice([I32, I32, I64])
        for axis, (limit, stride) in enumerate(sides):
            start = starts[axis] or (self.scalar() if self.chance(0.4) else None)
            is_signed = start and not starts[axis]
            with self.pinned():
                line, limit = b.cast(b.lane_index(shape, axis), dtype), b.cast(limit, dtype)
                line = b.apply(ops.ADD, b.cast(start, dtype), line) if start else line
                tests = [b.apply(ops.LE, 0, line)] if is_signed else []
                if may_wrap and not starts[axis] and self.chance(0.25):
                    line = b.apply(ops.REM, line, limit)
                else:
                    tests.append(b.apply(ops.LT, line, limit))
                for test in tests:
                    mask = b.apply(ops.AND, mask, test) if mask else test
                moves = b.apply(ops.MUL, line, b.cast(stride, dtype))
                pointers = b.apply(ops.OFFSET, pointers, moves)
        with self.pinned():
            return pointers, b.broadcast(mask or b.const(True, BOOL), shape)

    # Statements

    def load(self, shape=None):
        shape = self.shape() if shape is None else shape
        base = self.rng.choice([self.x, self.y])
        pointers, mask = self.anywhere(base, shape)
        if self.x.type == self.y.type and self.chance(0.1):
            either = self.anywhere(self.y, shape)
            first = self.mask(self.rng.choice([shape, ()]))
            with self.pinned():
                pairs = zip((pointers, mask), either, strict=True)
                pointers, mask = (self.b.apply(ops.SELECT, first, *pair) for pair in pairs)
        self.masks = [*self.masks, mask]
        is_zero, manner = self.chance(0.5), {"volatile": True} if self.chance(0.03) else {}
        other = (
            self.b.const(0, base.pointee, shape) if is_zero else self.operand(shape, base.pointee)
        )
        return self.b.emit(ops.LOAD, pointers, mask, other, **manner)

    def padded(self, pointers, mask):
        """Whole numbers from `w`, and zeros."""
        with self.pinned():
            zeros = self.b.const(0, pointers.pointee, pointers.shape)
            return self.b.emit(ops.LOAD, pointers, mask, zeros)

    def store(self, value=None):
        value = self.b.cast(value or self.pick(), self.x.pointee)
        self.b.op(ops.STORE, [*self.apart(self.x, value.shape), value])

    def update(self):
        """Reads and writes the same places."""
        b, dtype, shape = self.b, self.x.pointee, self.shape()
        place = self.apart(self.x, shape)
        old = b.emit(ops.LOAD, *place, b.const(0, dtype, shape))
        self.values.append(old)
        b.op(
            ops.STORE,
            [*place, self.operand(shape, dtype) if self.chance(0.2) else self._changed(old)],
        )

    def _changed(self, old):
        if old.dtype.is_float:
            return self.b.emit(ops.NEG, old)
        return self.b.apply(ops.XOR, old, self.operand(old.shape, old.dtype))

    def atomic(self):
        b, rng, shape = self.b, self.rng, self.shape()
        manner = {"order": rng.choice(ops.ATOMIC_ORDERS), "scope": "gpu"}
        if self.chance(0.5):
            value = self.whole(self.operand(shape, I32), self.sums.pointee)
            b.op(
                ops.ATOMIC, [*self.anywhere(self.sums, shape), value], update=self._update, **manner
            )
            return None
        dtype = self.x.pointee
        args = [*self.apart(self.x, shape), self.operand(shape, dtype)]
        if not dtype.is_float and self.chance(0.2):
            return b.emit(ops.ATOMIC_CAS, *args, self.operand(shape, dtype), **manner)
        # The other updates of floats tell NaNs apart.
        update = "add" if dtype.is_float else self._any_update(dtype)
        return b.emit(
            ops.ATOMIC, *args, update="exchange" if self.chance(0.2) else update, **manner
        )

    def _any_update(self, dtype):
        """One whose order does not matter."""
        sums, bits = ["add"] * 3 * (dtype is not BOOL), ["and", "or", "xor"] * (not dtype.is_float)
        return self.rng.choice(["min", "max", *sums, *bits])

    def _numbered(self, shape):
        b = self.b
        if len(shape) != 2 or self.chance(0.3):
            return b.reshape(b.iota(math.prod(shape)), shape)
        rows = b.apply(ops.MUL, b.lane_index(shape, 0), shape[1])
        return b.apply(ops.ADD, rows, b.lane_index(shape, 1))

    def report(self, value):
        b, count, name = self.b, value.type.count, f"out_{value.dtype}"
        out = self.arrays.get(name) or self.array(name, value.dtype, 0)
        start = self.numbers[name]
        self.numbers[name] += count * self.programs
        known = [mask for mask in self.masks if mask.shape == value.shape]
        mask = self.mask(value.shape) if self.chance(0.25) else b.const(True, BOOL, value.shape)
        mask = known[-1] if known and self.chance(0.4) else mask
        with self.pinned():
            places = b.apply(ops.ADD, self._numbered(value.shape), start)
            pointers = b.apply(ops.OFFSET, self._own(out, count), places)
        b.op(ops.STORE, [pointers, mask, value])
