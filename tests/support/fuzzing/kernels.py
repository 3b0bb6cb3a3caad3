"""Random well-typed kernels whose results are exact, so that any two runs must agree in every bit.

They aim at what the compiler reasons about: addresses and masks, kept and lazy tiles, fusion,
overlapping arguments and control flow. Most are small, since many small ones find more in a minute.

values     every element type, with NaN, infinities and the ends of ranges; tiles of odd shapes,
           and rows of up to 2,100 lanes
addresses  blocks of a matrix: strided, reversed, wrapped, clamped and gathered, with offsets that
           overflow
ops        exact arithmetic, casts, rearrangements, reductions, scans, dots, atomics, and nested
           `if`, `for` and `while`. Float sums are of small whole numbers, so order cannot matter
tails      rows that end 1 to 16 lanes past a vector, under constant and run-time masks
launches   one to four programs, or up to 18 on neighbouring blocks; overlapping arguments
"""

from support.fuzzing.accesses import Accesses
from support.fuzzing.blocks import random_blocks
from support.fuzzing.case import Case
from support.fuzzing.tails import random_tails
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Value
from tilery_compiler.ir.types import BOOL, F32, F64, I32, I64, Type
from tilery_compiler.passes.dead import remove_dead


def random_case(seed, scale=1):
    if seed % 11 == 8:
        return random_blocks(seed)
    if seed % 11 == 4:
        return random_tails(seed)
    kernel = _ModuleWriter(seed)
    kernel.room *= scale
    kernel.statements(scale * kernel.rng.choice([1, 2, 2, 2, 2, 3, 3, 3, 4, 6]))
    kernel.promise_alignments()
    remove_dead(kernel.function)
    return Case(kernel.function, kernel.grid, kernel.numbers, kernel.overlap, kernel.at_start)


class _ModuleWriter(Accesses):
    def __init__(self, seed):
        super().__init__(seed)
        self.depth, self.nesting = 0, {self.for_loop: 1.5, self.while_loop: 1, self.branch: 1.5}
        self.weights = {self.load: 5, self.store: 2, self.update: 1.5, self.atomic: 1.5}
        self.weights |= {self.arithmetic: 7, self.rearrange: 4, self.combine: 4, self.ordered: 0.4}
        self.weights |= {self.dot: 1, self.product_loop: 1, self.row_loop: 1, **self.nesting}
        #: With these, a GPU makes any of a loop's loads ahead of time, if they pad with zeros.
        self.staging = {"stages": 2 + seed % 3} if self.is_round else {}
        #: No statement is begun once so many ops have been made.
        self.room = self.rng.choices([50, 100, 400], [16, 3, 1])[0]
        # Most faults need two things to meet, so each kernel has its favourites.
        for statement in self.rng.sample(list(self.weights), 3):
            self.weights[statement] *= 6

    def statements(self, count):
        allowed = [each for each in self.weights if self.depth < 2 or each not in self.nesting]
        known = len(self.values)
        for number in range(count):
            if number and self.b.count > self.room:
                break
            (statement,) = self.rng.choices(allowed, [self.weights[each] for each in allowed])
            made = statement() if self.values or self.chance(0.5) else self.load()
            self.values += [made] if isinstance(made, Value) else made or []
        used = {arg for op in self.b.block.walk() for arg in op.args}
        for value in self.values[known:]:
            if self.chance(0.1 if value in used else 0.3 if self.depth else 1):
                (self.store if self.chance(0.25) else self.report)(value)

    def ordered(self):
        b = self.b
        if self.chance(0.5):
            b.op(ops.BARRIER)
            return
        with self.pinned():
            b.op(ops.ASSERT, [b.apply(ops.LT, 0, self.width)], message="")

    # Tiles

    def rearrange(self):
        b, rng, x = self.b, self.rng, self.pick()
        if not x.shape:
            return b.broadcast(x, self.shape())
        axis = rng.randrange(len(x.shape))
        size = x.shape[axis]
        match rng.randrange(7):
            case 0 | 1 if len(x.shape) > 1:
                return b.permute(x, rng.sample(range(len(x.shape)), len(x.shape)))
            case 2:
                halves = [(2, x.type.count // 2), (x.type.count // 2, 2)] * (x.type.count % 2 == 0)
                return b.reshape(x, rng.choice([x.shape[::-1], (x.type.count,), *halves]))
            case 3 | 0:
                lanes = range(size)[rng.randrange(size) :: rng.choice([1, 1, 2, -1, -3])]
                where = {"start": lanes.start, "step": lanes.step, "size": len(lanes)}
                return b.emit(ops.SLICE, x, axis=axis, **where)
            case 1 | 6 if size > 1 and self.chance(0.6):
                apart, step = rng.choice([(1, 2), (size // 2, 1)])
                half = {"axis": axis, "step": step, "size": size // 2}
                return [b.emit(ops.SLICE, x, start=start, **half) for start in (0, apart)]
            case 4:
                return b.emit(ops.GATHER, x, self.index(x.shape), axis=axis)
            case 5 if x.type.count < 2000:
                return b.emit(ops.CONCAT, x, self.operand(x.shape, x.dtype), axis=axis)
        if len(x.shape) > 2 or x.type.count > 2000:
            return x
        axis = rng.randrange(len(x.shape) + 1)
        shapes = [(*x.shape[:axis], size, *x.shape[axis:]) for size in (1, rng.choice([1, 2, 5]))]
        return b.broadcast(b.reshape(x, shapes[0]), shapes[1])

    def combine(self):
        b, rng, x = self.b, self.rng, self.pick()
        if not x.shape:
            return None
        kind, axis = rng.choice([ops.REDUCE, ops.REDUCE, ops.SCAN]), rng.randrange(len(x.shape))
        if x.dtype.is_integer and self.chance(0.1):
            return self._combine_unusually(kind, x, axis)
        if x.dtype.is_integer and self.chance(0.3):
            return self._combine_pairs(kind, x, axis)
        kinds = [ops.MIN, ops.MAX]
        kinds += [] if x.dtype.is_float else [ops.XOR, ops.OR, ops.AND]
        kinds += [ops.ADD] * 3 + [ops.MUL] if x.dtype.is_integer else []
        how = ops.ADD if x.dtype in (F32, F64) and self.chance(0.5) else rng.choice(kinds)
        tile = self.whole(x, x.dtype) if x.dtype.is_float and how is ops.ADD else x
        with self.pinned():
            (result,) = b.op(kind, [tile], [b.combiner(how, x.dtype)], axis=axis)
        result = result if how is ops.ADD else self.settled(result)
        if kind is ops.REDUCE and self.chance(0.3):
            # As a softmax does, this reads the tile again after its reduction.
            line = b.reshape(result, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
            return b.apply(ops.SELECT, b.apply(ops.LT, x, line), line, self._changed(x))
        return result

    def _combine_unusually(self, kind, x, axis):
        """With a scalar from outside, which is added in a loop or straight away."""
        b, extra = self.b, self.b.cast(self.scalar(), x.dtype)
        with self.pinned():
            with b.inside(Block([Value(Type(x.dtype)) for _ in range(2)])) as region:
                total = b.apply(ops.ADD, *region.params)
                with b.inside(Block([Value(Type(I32)), Value(total.type)])) as body:
                    body.results = [b.apply(ops.ADD, body.params[1], extra)]
                looped = b.op(ops.FOR, [b.const(0, I32), self.one, self.one, total], [body])
                is_looped = x.type.count < 200 and self.chance(0.5)
                region.results = looped if is_looped else [b.apply(ops.ADD, total, extra)]
            return b.op(kind, [x], [region], axis=axis)

    def _combine_pairs(self, kind, x, axis):
        b, y = self.b, self.operand(x.shape, x.dtype)
        with self.pinned():
            with b.inside(Block([Value(Type(x.dtype)) for _ in range(4)])) as region:
                p, q, r, s = region.params
                if self.chance(0.5):
                    # Composing linear maps is associative but not commutative, as scans allow.
                    mixed = b.apply(ops.ADD, b.apply(ops.MUL, q, r) if kind is ops.SCAN else q, s)
                    region.results = [b.apply(ops.MUL, p, r), mixed]
                else:
                    tie = b.apply(ops.AND, b.apply(ops.EQ, p, r), b.apply(ops.LT, q, s))
                    wins = b.apply(ops.OR, b.apply(ops.LT, r, p), tie)
                    region.results = [b.apply(ops.SELECT, wins, *two) for two in ((p, r), (q, s))]
            return b.op(kind, [x, y], [region], axis=axis)

    # Products

    def _product_sizes(self):
        sizes = [min(side, 70) for side in self.sides]
        return [self.rng.choice([*sizes * 5, 1, 16]) for _ in range(3)]

    def _accumulator(self, shape):
        dtype = self.w.pointee
        wide, usual = (F64, F32) if dtype.is_float else (I64, I32)
        dtype = wide if dtype is F64 or self.chance(0.05) else usual
        if self.chance(0.3):
            return self.whole(self.operand(shape, I32), dtype)
        with self.pinned():
            return self.b.const(0, dtype, shape)

    def _multiply(self, x, y, total, precision):
        b = self.b
        with self.pinned():
            if self.chance(0.6):
                return b.emit(ops.DOT, x, y, total, precision=precision)
            zeros = b.const(0, total.dtype, total.shape)
            return b.apply(ops.ADD, total, b.emit(ops.DOT, x, y, zeros, precision=precision))

    def dot(self):
        (m, n, k), batch = self._product_sizes(), self.rng.choice([(), (), (), (2,)])

        def factor(shape):
            if self.chance(0.4):
                return self.whole(self.operand(shape, I32), self.w.pointee)
            if batch or self.chance(0.7):
                return self.padded(*self.anywhere(self.w, shape))
            turned = self.padded(*self.anywhere(self.w, shape[::-1]))
            with self.pinned():
                return self.b.permute(turned, (1, 0))

        factors = factor((*batch, m, k)), factor((*batch, k, n))
        total = self._accumulator((*batch, m, n))
        return self._finished(self._multiply(*factors, total, self.rng.choice(ops.DOT_PRECISIONS)))

    def _finished(self, product):
        """A store's mask tells a product which of its lanes matter."""
        return self.store(product) if self.chance(0.4) else product

    def product_loop(self):
        b, (m, n, k) = self.b, self._product_sizes()
        total, turns = self._accumulator((m, n)), [self.chance(0.2), self.chance(0.2)]
        with b.inside(Block([Value(Type(I32)), Value(total.type)])) as body:
            start, so_far = body.params
            factors = [
                self.padded(*self.window(self.w, shape, may_wrap=True, starts=starts, turned=turn))
                for shape, starts, turn in zip(
                    [(m, k), (k, n)], [(None, start), (start, None)], turns, strict=True
                )
            ]
            body.results = [self._multiply(*factors, so_far, self.rng.choice(["ieee", "tf32"]))]
        with self.pinned():
            stop = b.apply(ops.MIN, self.rng.choice([self.width, self.height]), 4 * k)
            (total,) = b.op(ops.FOR, [b.const(0, I32), stop, b.const(k, I32), total], [body])
        return self._finished(total)

    # Control flow

    def row_loop(self):
        """Walks along a row, with pointers that the loop carries."""
        b, base, n = self.b, self.rng.choice([self.x, self.y]), self.rng.choice(self.sides)
        total = self.operand((n,), base.pointee)
        with self.pinned():
            first = b.apply(ops.OFFSET, base, b.iota(n))
            with b.inside(Block([Value(Type(I32)), Value(first.type), Value(total.type)])) as body:
                start, pointers, so_far = body.params
                mask = b.apply(ops.LT, b.iota(n), b.apply(ops.SUB, self.width, start))
                following = b.apply(ops.OFFSET, pointers, b.const(n, I32))
        with b.inside(body):
            other = b.const(0 if self.staging else 1, base.pointee, (n,))
            loaded = b.emit(ops.LOAD, pointers, mask, other)
            if base is self.x and self.chance(0.4):
                b.op(ops.STORE, [pointers, mask, so_far])
            body.results = [following, self._merged(so_far, loaded)]
        with self.pinned():
            stop = b.apply(ops.MIN, self.width, 4 * n)
            bounds = b.const(0, I32), stop, b.const(n, I32)
            return b.op(ops.FOR, [*bounds, first, total], [body], **self.staging)[1]

    def for_loop(self):
        b, rng = self.b, self.rng
        first = [self.pick() for _ in range(rng.randrange(1, 3))]
        ranges = [(0, 3, 1), (0, 2, 1), (0, 0, 1), (0, 70, 32), (5, -2, -3), (2, 3, 1), (1, 4, 0)]
        numbers = rng.choice([*ranges, (2**31 - 9, 2**31 - 1, 5)])
        with self.pinned():
            bounds = [b.const(number, I32) for number in numbers]
            bounds = [b.apply(ops.MUL, x, self.one) if self.chance(0.5) else x for x in bounds]
            bounds = [b.cast(bound, I64) for bound in bounds] if self.chance(0.2) else bounds
        params = [Value(value.type) for value in (bounds[0], *first)]
        return b.op(ops.FOR, [*bounds, *first], [self._region(params, params[1:])], **self.staging)

    def while_loop(self):
        b, first = self.b, [self.pick() for _ in range(self.rng.randrange(1, 3))]
        params = [Value(Type(I32)), *(Value(value.type) for value in first)]
        body = self._region(params, params[1:])
        with b.inside(body):
            goes_on = self.mask(()) if self.chance(0.4) else b.const(True, BOOL)
            with self.pinned():
                trips = b.apply(ops.ADD, params[0], self.one)
                body.results[:0] = [b.apply(ops.AND, goes_on, b.apply(ops.LT, trips, 3)), trips]
        with self.pinned():
            zero = b.const(0, I32)
        begins = self.mask(()) if self.chance(0.3) else b.const(True, BOOL)
        return b.op(ops.WHILE, [begins, zero, *first], [body])[1:]

    def branch(self):
        like = [self.pick() for _ in range(self.rng.randrange(3))]
        if self.chance(0.1):
            return self.b.op(ops.CALL, [], [self._region([], like)], name="helper")
        return self.b.op(ops.IF, [self.mask(())], [self._region([], like), self._region([], like)])

    def _region(self, params, like):
        b, rng, outer = self.b, self.rng, (self.values, self.masks, self.depth)
        self.values, self.depth = self.values + params, self.depth + 1
        with b.inside(Block(params)) as block:
            self.statements(rng.choice([0, 1, 1, 1, 2, 2]))
            for value in like:
                other = self.operand(rng.choice([value.shape, value.shape, ()]), value.dtype)
                twins = [each for each in like if each.type == value.type]
                options = [self._merged(value, other), b.broadcast(other, value.shape)]
                block.results += rng.choices([*options, rng.choice(twins)], [4, 2, 1])
        self.values, self.masks, self.depth = outer
        return block

    def _merged(self, total, term):
        if total.dtype.is_float:
            return self.b.apply(ops.ADD, total, term, exact=True)
        kind = ops.XOR if total.dtype is BOOL else self.rng.choice([ops.ADD, ops.ADD, ops.SUB])
        return self.b.apply(kind, *self.rng.choice([(total, term), (total, term), (term, total)]))
