"""A kernel that exists only as tile IR. Its signature is read from its parameters and arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilery.frontend.expressions import Expression
from tilery.frontend.signature import Dimension, Parameter, Signature
from tilery.frontend.specialization import Runtime, Shaped, Specialization
from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Function, Number, Operation, Promise, Value
from tilery_compiler.ir.rewrite import builder_position, clone
from tilery_compiler.ir.types import I64, Pointer, Type


class IRKernel:
    """Each array parameter takes one array, which gives its sizes and strides."""

    language = "ir"

    def __init__(self, function: Function) -> None:
        self.function, self.name = function, function.name
        self.span = builder_position(function)[1]
        self._grid = next((op for op in function.body.ops if op.kind is ops.GRID), None)
        arrays = [op for op in function.body.ops if op.kind is ops.ARRAY and "role" in op.attrs]
        self._check(arrays)
        self._arrays = {op["base"]: op for op in arrays}
        layouts = list(map(ops.sizes_and_strides, arrays))
        sizes = {size for layout in layouts for size in layout[0]}
        strides = {stride for layout in layouts for stride in layout[1]}
        fixed = {size: _fixed(function, size) for size in sizes}
        self._fixed_sizes = {size: number for size, number in fixed.items() if number is not None}
        unnamed = {*strides, *self._fixed_sizes}
        self._names = _names([p for p in function.params if p not in unnamed], sizes)
        self.signature = Signature(self._parameter(p) for p in self._names if p not in sizes)
        self.parameters = self.signature.parameters
        self.has_grid = self._grid is not None
        if self._grid is not None:
            self.grid(dict.fromkeys(self._names.values(), 1))

    def _check(self, arrays: list[Operation]) -> None:
        params, uses = self.function.params, Counter(arg for op in arrays for arg in op.args)
        for op in arrays:
            sizes, strides = ops.sizes_and_strides(op)
            given = [*strides, *(size for size in sizes if constant(size) is None)]
            if not (
                all(value in params and uses[value] == 1 for value in (op["base"], *strides))
                and all(value in params and value.element is I64 for value in given)
            ):
                message = "no argument could give this array its address, sizes and strides"
                hint = "each is a parameter, in i64; only a size may be shared, or be a constant"
                raise CompileError("ir-invalid", message, op.span, help=hint)

    def _parameter(self, param: Value) -> Parameter:
        name = self._names[param]
        if array := self._arrays.get(param):
            shape = tuple(
                Dimension(array.span, self._names[size])
                if size in self._names
                else Dimension(array.span, None, Expression(self._fixed_sizes[size], array.span))
                for size in ops.sizes_and_strides(array)[0]
            )
            return Parameter(name, array.span, "array", param.pointee, shape, array.attrs["role"])
        if isinstance(param.element, Pointer):
            return Parameter(name, self.span, "pointer", param.pointee)
        return Parameter(name, self.span, "scalar", param.dtype)

    def specialized(self, specialization: Specialization) -> Function:
        """A copy with the parameters and the promises of `specialization`, in their order."""
        function = clone(self.function)
        copies = dict(zip(self.function.params, function.params, strict=True))
        named = {name: param for param, name in self._names.items()}
        leaves: list[tuple[Value, Any]] = []
        for name, entry in specialization.items():
            if not isinstance(entry, Shaped):
                leaves.append((copies[named[name]], entry))
                continue
            sizes, strides = ops.sizes_and_strides(self._arrays[named[name]])
            leaves.append((copies[named[name]], entry.pointer))
            # A fixed size is passed too, and may be a constant or shared in the IR.
            for size, leaf in zip(sizes, entry.sizes, strict=True):
                if isinstance(leaf, Runtime):
                    leaves.append((copies.pop(size, Value(Type(I64))), leaf))
            leaves += zip(map(copies.__getitem__, strides), entry.strides, strict=True)
        function.body.params = [param for param, _ in leaves]
        function.promises = {param: leaf.promise for param, leaf in leaves}
        return function

    def grid(self, named: Mapping[str, Any]) -> list[int]:
        """The one that it declares, for these sizes and scalars."""
        assert self._grid is not None
        values = {size: np.array(number, np.int64) for size, number in self._fixed_sizes.items()}
        with np.errstate(all="ignore"):
            for param, name in self._names.items():
                if not isinstance(param.element, Pointer):
                    values[param] = np.asarray(named[name]).astype(param.dtype.numpy)
            for op in self.function.body.ops[: self.function.body.ops.index(self._grid)]:
                is_known = all(arg in values for arg in op.args)
                if op.kind.evaluate and is_known and not op.result.shape:
                    values[op.result] = op.kind.evaluate(op, [values[arg] for arg in op.args])
        if not all(size in values for size in self._grid.args):
            message = "a grid is computed from sizes, scalar parameters and constants alone"
            raise CompileError("ir-invalid", message, self._grid.span)
        return [int(values[size]) for size in self._grid.args]


def _fixed(function: Function, size: Value) -> Number | None:
    promise = function.promises.get(size, Promise())
    return promise.low if promise.is_fixed else constant(size)


def _names(params: list[Value], sizes: set[Value]) -> dict[Value, str]:
    """Its own for each, if a signature can have that."""
    names, counts = {}, Counter(param.name for param in params)
    for place, param in enumerate(params):
        name, is_size = param.name or "", param in sizes
        is_fit = name.isidentifier() and name not in DTYPES_BY_NAME and counts[name] == 1
        if not is_fit or (is_size and not name[0].isupper()):
            name = f"{'Size' if is_size else 'argument'}{place}"
        names[param] = name
    return names
