"""Random kernels whose rows end in a short tail, with conversions to and from narrow types.

Masks that are constant, or nearly all false, are where LLVM rewrites an access into another.
"""

from support.fuzzing.case import Case
from support.fuzzing.expressions import ALL_TYPES, Expressions
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Promise
from tilery_compiler.ir.types import BOOL, DTYPES, I32, Pointer

_NARROW = [dtype for dtype in DTYPES.values() if dtype.bits <= 16]


def random_tails(seed):
    kernel = _Tails(seed)
    for number in range(3):
        kernel.convert(f"out_{number}")
    return Case(kernel.function, (1, 1, 1), kernel.numbers, False, kernel.chance(0.2))


class _Tails(Expressions):
    def __init__(self, seed):
        super().__init__(seed)
        rng = self.rng
        tail = rng.choice([1, 1, 2, rng.randint(1, 16), rng.randint(1, 16)])
        self.length = rng.choice([0, 0, 4, 8, 16, 32, 64, 128]) + tail
        self.x = self.array("x", rng.choice(ALL_TYPES))
        self.limit = self.integer("length", self.length)

    def array(self, name, dtype):
        return self.parameter(name, Pointer(dtype), self.length, Promise(distinct=True))

    def convert(self, name):
        b, rng = self.b, self.rng
        out = self.array(name, rng.choice(_NARROW if self.chance(0.75) else ALL_TYPES))
        with self.pinned():
            lanes = b.iota(rng.choice([self.length, 1 << (self.length - 1).bit_length()]))
            inside = b.apply(ops.LT, lanes, rng.choice([b.const(self.length, I32), self.limit]))
            places = b.apply(ops.SUB, self.length - 1, lanes) if self.chance(0.15) else lanes
            source, target = (b.apply(ops.OFFSET, array, places) for array in (self.x, out))
            chosen = b.apply(rng.choice([ops.EQ, ops.LT]), lanes, rng.randrange(self.length))

        def load(pointers):
            return b.emit(ops.LOAD, pointers, inside, b.const(0, pointers.pointee, lanes.shape))

        value = b.cast(load(source), out.pointee)
        if out.pointee is not BOOL and self.chance(0.3):
            value = b.apply(ops.MUL, value, value)
        if self.chance(0.25):
            value = b.apply(ops.SELECT, chosen, value, load(target))
        with self.pinned():
            mask = b.apply(ops.AND, inside, chosen) if self.chance(0.25) else inside
        b.op(ops.STORE, [target, mask, value])
