"""Checks the invariants on which every pass and back end relies."""

from __future__ import annotations

from collections.abc import Iterable

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import result_types
from tilery_compiler.ir.core import Block, Effect, Function, InvalidIR, Op, Promise, Value
from tilery_compiler.ir.rules import INTEGERS, require, types
from tilery_compiler.ir.types import DType, Pointer


class InvalidOp(InvalidIR):
    """`InvalidIR` that names the op at fault."""

    def __init__(self, op: Op, problem: str) -> None:
        super().__init__(f"{op.span}: {problem}")
        self.op = op


def verify(function: Function) -> None:
    """Raises `InvalidIR` at the first broken invariant."""
    require(not function.body.results, "a kernel gives no results")
    require(set(function.promises) <= set(function.params), "a promise is about no parameter")
    for param in function.params:
        check_parameter(param, function.promises.get(param, Promise()))
    _Verifier().block(function.body)


def check_op(op: Op) -> None:
    """The rules that concern one op, whatever surrounds it."""
    for name, value in op.attrs.items():
        if not _is_attribute(value):
            raise InvalidIR(f"the attribute `{name}` cannot be {value!r}")
    expected = list(result_types(op))
    if types(op.results) != expected:
        raise InvalidIR(f"`{op.kind}` gives {expected}, not {types(op.results)}")
    if op.kind in (ops.REDUCE, ops.SCAN):
        require(op.effect is Effect.PURE, f"the region of `{op.kind}` must be pure")


def check_parameter(param: Value, promise: Promise) -> None:
    require(not param.shape, "a kernel takes only scalars")
    is_pointer, is_integer = param.element.kind == "pointer", param.element.kind in INTEGERS
    bounds = [bound for bound in (promise.low, promise.high) if bound is not None]
    holds = (
        promise.multiple_of >= 1
        and (promise.multiple_of == 1 or is_pointer or is_integer)
        and (is_pointer or not promise.distinct)
        and (not bounds or param.element.kind in (*INTEGERS, "bool"))
        and bounds == sorted(bounds)
    )
    require(holds, f"the promise about {param} cannot hold")


class _Verifier:
    def __init__(self) -> None:
        self._defined: set[Value] = set()
        self._visible: set[Value] = set()
        self._placed: set[Op] = set()

    def block(self, block: Block) -> None:
        self._define(block.params, None)
        for op in block.ops:
            try:
                self._op(op)
            except InvalidOp:
                raise
            except InvalidIR as error:
                raise InvalidOp(op, str(error)) from None
        self._use(block.results, "a region yields")
        self._visible.difference_update(block.params, *(op.results for op in block.ops))

    def _op(self, op: Op) -> None:
        require(op not in self._placed, f"this `{op.kind}` is in the function twice")
        self._placed.add(op)
        self._use(op.args, f"`{op.kind}` uses")
        for region in op.regions:
            self.block(region)
        check_op(op)
        self._define(op.results, op)

    def _use(self, values: Iterable[Value], user: str) -> None:
        for value in values:
            if value not in self._visible:
                raise InvalidIR(f"{user} {value}, which is not in scope")

    def _define(self, values: Iterable[Value], op: Op | None) -> None:
        for value in values:
            if value in self._defined:
                raise InvalidIR(f"{value} is defined twice")
            if value.op is not op:
                raise InvalidIR(f"{value} does not link to its definition")
            self._defined.add(value)
            self._visible.add(value)


def _is_attribute(value: object) -> bool:
    if isinstance(value, tuple):
        return all(type(item) is int for item in value)
    return isinstance(value, int | float | str | DType | Pointer)
