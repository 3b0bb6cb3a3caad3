"""Kernels built op by op, whose outputs are held against the interpreter's."""

import numpy as np

from support.guarded import guarded
from support.ir_text import arguments
from support.numbers import assert_same_bits
from tilery_compiler.backend import Options
from tilery_compiler.diagnostics import Source, Span
from tilery_compiler.driver import Compilation
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import Builder
from tilery_compiler.ir.core import Block, Function, Promise, Value
from tilery_compiler.ir.types import BOOL, Pointer, Type


class Case:
    """A kernel under construction, with the arrays that it reads and writes."""

    def __init__(self):
        self.function = Function("case", Block())
        self.b = Builder(self.function.body, Span(Source("case"), 1, 1))
        self.arrays, self.checks = [], []

    def pointers(self, array, dtype):
        b, base = self.b, Value(Type(Pointer(dtype)))
        self.function.params.append(base)
        self.function.promises[base] = Promise(distinct=True)
        self.arrays.append(array)
        places = b.reshape(b.iota(array.size), array.shape)
        return b.apply(ops.OFFSET, base, places), b.const(True, BOOL, array.shape)

    def input(self, array, dtype):
        return self.b.emit(
            ops.LOAD, *self.pointers(array, dtype), self.b.const(0, dtype, array.shape)
        )

    def output(self, value, compare=assert_same_bits):
        self.checks.append((len(self.arrays), value.op.kind, compare))
        array = np.zeros(value.shape, value.element.numpy)
        self.b.op(ops.STORE, [*self.pointers(array, value.element), value])

    def check(self, target, **options):
        """Returns the target's compilation."""
        results, stages = [], {"tile": self.function}
        both = [Compilation(name, stages, Options(**options)) for name in (target, "interpreter")]
        for compilation in both:
            results.append([guarded(array) for array in self.arrays])
            compilation.executable.launch((1, 1, 1), arguments(*results[-1]))
        assert self.checks
        for place, kind, compare in self.checks:
            try:
                compare(*(np.atleast_1d(arrays[place]) for arrays in results))
            except AssertionError as error:
                raise AssertionError(f"`{kind}`: {error}") from None
        return both[0]
