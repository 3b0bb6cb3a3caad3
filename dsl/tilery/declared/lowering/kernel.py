"""Lowers a whole declared kernel: its parameters, its body, and then the second phase."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, ClassVar

from tilery.declared.building import reductions
from tilery.declared.building.blocks import Blocks
from tilery.declared.building.site import Site
from tilery.declared.building.stores import store_of
from tilery.declared.graph import ONE, Array, Const, Graph, Node, Scalar, apply, cast, const
from tilery.declared.lowering import arithmetic, combining, functions
from tilery.declared.lowering.arrays import DeclaredArray, stored_array
from tilery.declared.lowering.deferring import defer
from tilery.frontend.dependencies import Dependencies
from tilery.frontend.expressions import evaluate
from tilery.frontend.lowering.kernel import Walker, run_kernel
from tilery.frontend.lowering.precision import precision_of
from tilery.frontend.lowering.state import NeedsF64
from tilery.frontend.nodes import AxisDeclaration, span_of
from tilery.frontend.signature import Dimension, Parameter
from tilery.frontend.specialization import Runtime, Shaped, Specialization, runtime_leaves
from tilery.frontend.tile_file import TileKernel
from tilery.language.constants import plain
from tilery.language.limits import UNROLLING_HINT
from tilery.language.ranges import LoopRange
from tilery.language.semantic import convert, is_untyped
from tilery.language.values import describe, tensor
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Value
from tilery_compiler.ir.types import F64, I64, DType, Pointer, Type
from tilery_compiler.terms import Term, parts_of

_SIZE_OPERATORS = {
    **{symbol: symbol for symbol in ("+", "-", "*", "//", "%")},
    "min": "minimum",
    "max": "maximum",
}


def graph_of(kernel: TileKernel, specialization: Specialization) -> Graph:
    """The meaning of a declared kernel, whatever the promises. Raises `CompileError`."""
    try:
        try:
            return _graph(
                kernel, specialization, precision_of(runtime_leaves(specialization.values()))
            )
        except NeedsF64:
            return _graph(kernel, specialization, F64)
    except RecursionError:
        message = "the nesting of operations is over the limit of Python's stack"
        raise CompileError("limit", message, kernel.span, help=UNROLLING_HINT) from None


def _graph(kernel: TileKernel, specialization: Specialization, precision: DType) -> Graph:
    low = _Walker(kernel, Dependencies(), False, precision)
    parameters = _Parameters(kernel, specialization)
    variables = parameters.variables
    low.frame.constants = {
        name for name, value in variables.items() if not isinstance(value, tensor | DeclaredArray)
    }
    site = Site(kernel.span, parameters.sizes)
    blocks = Blocks(site, parameters.meanings)
    if low.observation:
        low.observation.axes_of = partial(blocks.axes_of, low.builder.block)
    run_kernel(low, variables)
    blocks.run(low.builder.block)
    outputs = {
        array: tuple(store_of(site, write) for to, write in site.writes if to is array)
        for array in parameters.meanings.values()
        if isinstance(array, Array) and array.role != "in"
    }
    return Graph(kernel.name, kernel.span, outputs, tuple(site.assertions), site.axis_names)


class _Walker(Walker):
    is_declared = True
    extra_builtins: ClassVar[Mapping[str, Callable[..., Any]]] = combining.FUNCTIONS

    def stand_in(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        return functions.stand_in(builtin)

    def operator(self, symbol: str) -> Callable[..., Any]:
        return partial(arithmetic.operate, symbol)

    def stored(self, target: ast.Subscript) -> Any:
        return stored_array(self, target)

    def promoted(self, x: tensor, other: tensor) -> tensor:
        if x._element is other._element:
            return x
        # Without their handles, so that a variable that starts as a literal keeps its own type.
        sides = [tensor(Value(side.handle.type), widens=side._widens) for side in (x, other)]
        dtype, untyped = arithmetic.common_type(sides)
        if dtype is x._element and untyped == is_untyped(x):
            return x
        return tensor(convert(x, dtype).handle, widens=untyped)

    def declare_axis(self, node: AxisDeclaration) -> None:
        name, frame = node.target.id, self.frame
        if name in frame.variables and frame.axes.get(name) is not node:
            message = f"the axis `{name}` would hide {describe(frame.variables[name])} of that name"
            if name in frame.axes:
                line = span_of(frame.axes[name]).line
                message = f"the axis `{name}` is already declared, on line {line}"
            raise self.error_at(node.target, "duplicate-name", message, "give it another name")
        over = self.evaluate(node.over)
        with self.at(node.over, (node.over, over)):
            if node.is_below:
                over = LoopRange(
                    convert(0, I64), arithmetic.index_of(over, "an axis"), convert(1, I64)
                )
            elif not isinstance(over, LoopRange):
                message = f"the axis `{name}` cannot run over {describe(over)}"
                hint = f"write `{name} < N` or `{name} in range(start, stop)`"
                raise self.error("bad-axis", message, hint)
            if not (step := constant(over.step.handle)):
                message = f"the step of the axis `{name}` must be a compile-time one, and not 0"
                hint = "let an axis `k` count the steps, and use `start + step * k`"
                raise self.error("bad-axis", message, hint)
        with self.at(node.target):
            build = partial(reductions.declare, name=name, step=int(step))
            (frame.variables[name],) = defer(build, [over.start, over.stop], [I64])
        frame.axes[name] = node


class _Parameters:
    """The kernel's variables at its start, and what each of their values is in the graph."""

    def __init__(self, kernel: TileKernel, specialization: Specialization) -> None:
        signature = kernel.signature
        self.meanings: dict[Value, Node | Array] = {}
        self.variables: dict[str, Any] = {}
        #: The values that are never negative.
        self.sizes: set[Node] = {Scalar(I64, name) for name in signature.sizes}
        for parameter in signature.parameters:
            if parameter.kind == "pointer":
                message = f"`{parameter.name}` is a pointer, but `{kernel.name}` has axes"
                hint = f"make it an array, as in `{parameter.name}: {parameter.element}[N]`"
                raise CompileError("explicit-only", message, parameter.span, help=hint)
            if parameter.name not in specialization:
                message = (
                    f"`{kernel.name}` cannot be compiled without a value for `{parameter.name}`"
                )
                raise CompileError("missing-argument", message, kernel.span)
        for name, entry in specialization.items():
            if isinstance(entry, Runtime):
                assert isinstance(entry.element, DType)
                self.variables[name] = self._value(Scalar(entry.element, name))
            elif not isinstance(entry, Shaped):
                self.variables[name] = plain(entry)
        for parameter in signature.parameters:
            if isinstance(entry := specialization[parameter.name], Shaped):
                assert isinstance(entry.pointer.element, Pointer)
                self.variables[parameter.name] = self._array(
                    parameter, entry.pointer.element.pointee
                )

    def _value(self, meaning: Node | Array) -> tensor:
        self.meanings[value := Value(Type(meaning.dtype))] = meaning
        value.name = meaning.name if isinstance(meaning, Scalar) else None
        return tensor(value)

    def _array(self, parameter: Parameter, dtype: DType) -> DeclaredArray:
        name = parameter.name
        role: Any = parameter.access
        shape = tuple(
            self._size(axis) or Scalar(I64, f"{name}.shape[{place}]")
            for place, axis in enumerate(parameter.shape)
        )
        self.sizes.update(shape)
        base = self._value(Array(name, dtype, shape, role))
        sizes = tuple(
            size.value if isinstance(size, Const) else self._value(size) for size in shape
        )
        return DeclaredArray(base, sizes, (), role, name)

    def _size(self, axis: Dimension) -> Node | None:
        if axis.name:
            return self._node(Term.named(axis.name))
        assert axis.expression
        return self._node(axis.expression.term)

    def _node(self, term: Any) -> Node | None:
        """None if the graph has no words for it."""
        names = [part.operands[0] for part in parts_of([term]) if part.operator == "name"]
        if not any(isinstance(self.variables.get(name), tensor) for name in names):
            number = evaluate(term, self.variables, {})
            return const(number) if isinstance(number, int) else None
        if term.operator == "name":
            node = self.meanings[self.variables[names[0]].handle]
            return cast(node, I64) if isinstance(node, Node) and node.dtype.is_integer else None
        if term.operator not in (*_SIZE_OPERATORS, "cdiv"):
            return None
        operands = [node for node in map(self._node, term.operands) if node is not None]
        if len(operands) < len(term.operands):
            return None
        if term.operator == "cdiv":
            x, y = operands
            return apply("//", apply("+", x, apply("-", y, ONE)), y)
        return reduce(partial(apply, _SIZE_OPERATORS[term.operator]), operands)
