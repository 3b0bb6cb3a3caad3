"""Lowers a whole kernel: its parameters from a specialisation, then its body."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilery.frontend.definitions import Definition
from tilery.frontend.dependencies import Dependencies
from tilery.frontend.lowering import calls, expressions, statements
from tilery.frontend.lowering.indices import widen_indices
from tilery.frontend.lowering.precision import precision_of
from tilery.frontend.lowering.state import Computation, Lowering, NeedsF64
from tilery.frontend.padding import mask_padding
from tilery.frontend.specialization import (
    Descriptor,
    Runtime,
    Shaped,
    Specialization,
    runtime_leaves,
)
from tilery.frontend.tile_file import TileKernel
from tilery.language.blocks import tensor_descriptor
from tilery.language.constants import like_tuple, plain
from tilery.language.dtypes import FOREIGN
from tilery.language.places import ArrayParameter
from tilery.language.values import is_runtime, leaves, tensor
from tilery_compiler.analysis.memory import MemoryAnalysis
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Value
from tilery_compiler.ir.types import F64, DType, Type


class Walker(Lowering):
    def evaluate(self, node: ast.expr) -> Any:
        return expressions.evaluate(self, node)

    def execute(self, body: Sequence[ast.stmt]) -> None:
        statements.execute(self, body)

    def call(self, function: object, arguments: Sequence[object], keywords: calls.Keywords) -> Any:
        return calls.call(self, function, arguments, keywords)


def lower(
    kernel: Definition,
    specialization: Specialization,
    *,
    dependencies: Dependencies | None = None,
    debug: bool = False,
    dot_precision: str | None = None,
    trace: list[Computation] | None = None,
    is_draft: bool = False,
) -> Function:
    """The IR of a kernel for one specialisation. Raises `CompileError`.

    What it reads from Python is added to `dependencies`. `debug` checks Python's asserts.
    What its source computes is added to `trace`. A draft is quick to make, but must not be run:
    its padding is not masked.
    """

    def walker(precision: DType | None) -> Walker:
        low = Walker(kernel, dependencies or Dependencies(), debug, precision)
        low.trace = trace
        return low

    if not isinstance(kernel, TileKernel):
        low = walker(None)
        low.dot_precision = dot_precision or ""
        return _lower(low, specialization, is_draft)
    try:
        precision = precision_of(runtime_leaves(specialization.values()))
        return _lower(walker(precision), specialization, is_draft)
    except NeedsF64:
        return _lower(walker(F64), specialization, is_draft)


def _lower(low: Lowering, specialization: Specialization, is_draft: bool) -> Function:
    kernel = low.frame.definition
    function = Function(kernel.name, low.builder.block)
    with low.active():
        variables = _Parameters(function, kernel, specialization).variables()
    low.frame.constants = {name for name, value in variables.items() if not is_runtime(value)}
    read_only = {name: value for name, value in variables.items() if kernel.is_read_only(name)}
    run_kernel(low, variables)
    if not is_draft:
        mask_padding(function, low.padding)
    widen_indices(function)
    _refuse_writes(function, read_only)
    return function


def run_kernel(low: Lowering, variables: Mapping[str, Any]) -> None:
    span = low.frame.definition.span
    if low.observation:
        low.observation.arguments = variables
    try:
        with low.active():
            calls.run_frame(low, variables)
    except RecursionError:
        message = "the nesting of calls and expressions is over the limit of Python's stack"
        hint = "helpers are inlined, so a recursion must end on compile-time values"
        raise CompileError("limit", message, low.frame.caller or span, help=hint) from None
    if low.observation:
        low.observation.is_complete = True


def _refuse_writes(function: Function, read_only: Mapping[str, Any]) -> None:
    """Also through a pointer that only some paths derive from one of these parameters."""
    if not read_only:
        return
    origins = MemoryAnalysis(function).origins
    names: dict[Value | None, str] = {
        leaf.handle: name
        for name, value in read_only.items()
        for leaf in leaves(value)
        if isinstance(leaf, tensor)
    }
    for op in (op for op in function.body.walk() if op.kind in ops.WRITERS):
        if written := sorted(names[each] for each in origins(op.args[0]) if each in names):
            message = f"`{written[0]}` is a constant pointer, so nothing can be written through it"
            raise CompileError("read-only", message, op.span, help="drop its `tl.const`")


@dataclass
class _Parameters:
    """Gives `function` its parameters, in the order of the specialisation's run-time leaves."""

    function: Function
    kernel: Definition
    specialization: Specialization

    def variables(self) -> dict[str, Any]:
        for name in self._required():
            if name not in self.specialization:
                message = f"`{self.kernel.name}` cannot be compiled without a value for `{name}`"
                raise CompileError("missing-argument", message, self.kernel.span)
        entries = {name: self._declare(name, e) for name, e in self.specialization.items()}
        # An array may come before the entries of its sizes.
        return {name: self._with_sizes(value, entries) for name, value in entries.items()}

    def _required(self) -> list[str]:
        if isinstance(self.kernel, TileKernel):
            return list(self.kernel.signature.by_name)
        declared = self.kernel.node.args
        names = [p.arg for p in (*declared.posonlyargs, *declared.args, *declared.kwonlyargs)]
        optional = calls.default_nodes(declared)
        return [name for name in names if name not in optional]

    def _declare(self, name: str, entry: object) -> Any:
        match entry:
            case Runtime(element, promise):
                if getattr(element, "pointee", element) in FOREIGN:
                    message = f"`{name}` cannot have the type {element}, which no target has"
                    raise CompileError("unsupported", message, self.kernel.span)
                value = Value(Type(element), name=name)
                self.function.params.append(value)
                self.function.promises[value] = promise
                return tensor(value)
            case Shaped(pointer, sizes, strides):
                parts = (pointer, ""), (sizes, "_size"), (strides, "_stride")
                base, shape, steps = (self._declare(name + end, part) for part, end in parts)
                if isinstance(entry, Descriptor):
                    return tensor_descriptor(base, shape, steps, entry.block_shape, entry.padding)
                return ArrayParameter(base, shape, steps, self._access(name), name)
            case tuple():
                return like_tuple(
                    entry, [self._declare(f"{name}{i}", e) for i, e in enumerate(entry)]
                )
        return plain(entry)

    def _access(self, name: str) -> str:
        if isinstance(self.kernel, TileKernel):
            return self.kernel.signature.by_name[name].access
        return "inout"

    @staticmethod
    def _with_sizes(value: Any, entries: dict[str, Any]) -> Any:
        if not isinstance(value, ArrayParameter):
            return value
        sizes = tuple(entries[size] if isinstance(size, str) else size for size in value.shape)
        array = value._with_parts((value.base, sizes, value.strides))
        declared = array._declared().handle
        declared.name = array.name
        return replace(array, declaration=declared.op)
