"""Checks the invariants on which every pass and back end relies."""

from __future__ import annotations

from collections.abc import Iterable

from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import result_types
from tilery_compiler.ir.core import (
    Attributes,
    Block,
    Dialect,
    Effect,
    Function,
    InvalidIR,
    OpDef,
    Operation,
    Promise,
    Value,
)
from tilery_compiler.ir.rules import INTEGERS, may_hold, require, types
from tilery_compiler.ir.types import StridedArray


class InvalidOp(InvalidIR):
    """`InvalidIR` that names the op at fault."""

    def __init__(self, op: Operation, problem: str) -> None:
        super().__init__(f"{op.span}: {problem}")
        self.op = op


def verify(function: Function) -> None:
    """Raises `InvalidIR` at the first broken invariant."""
    require(not function.body.results, "a kernel gives no results")
    require(set(function.promises) <= set(function.params), "a promise is about no parameter")
    for param in function.params:
        check_parameter(param, function.promises.get(param, Promise()))
    _Verifier(function.dialect).block(function.body)


def declared_attributes(kind: OpDef, dialect: Dialect | None) -> Attributes:
    added = dialect.attributes if dialect else {}
    return {**added.get(None, {}), **added.get(kind, {}), **kind.optional, **kind.attributes}


def check_op(op: Operation, dialect: Dialect | None) -> None:
    """The rules that concern one op, whatever surrounds it."""
    declared = declared_attributes(op.kind, dialect) if op.attrs else {}
    for name, value in op.attrs.items():
        if name not in declared:
            known = ", ".join(f"`{each}`" for each in sorted(declared)) or "none"
            raise InvalidIR(f"`{op.kind}` has no attribute `{name}`; it has {known}")
        if name not in op.kind.attributes and not may_hold(declared[name], value):
            raise InvalidIR(f"the attribute `{name}` cannot be {value!r}")
    used = [*op.args[op.kind in ops.INDEXED :], *(x for each in op.regions for x in each.results)]
    require(not any(map(_is_array, used)), "an array can only be indexed")
    expected = list(result_types(op))
    if types(op.results) != expected:
        raise InvalidIR(f"`{op.kind}` gives {expected}, not {types(op.results)}")
    if op.kind in (ops.REDUCE, ops.SCAN):
        require(op.effect is Effect.PURE, f"the region of `{op.kind}` must be pure")


def _is_array(value: Value) -> bool:
    return isinstance(value.element, StridedArray)


def check_parameter(param: Value, promise: Promise) -> None:
    require(not param.shape and not _is_array(param), "a kernel takes only scalars")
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
    def __init__(self, dialect: Dialect | None) -> None:
        self._dialect = dialect
        self._defined: set[Value] = set()
        self._visible: set[Value] = set()
        self._placed: set[Operation] = set()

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

    def _op(self, op: Operation) -> None:
        require(op not in self._placed, f"this `{op.kind}` is in the function twice")
        self._placed.add(op)
        self._use(op.args, f"`{op.kind}` uses")
        for region in op.regions:
            self.block(region)
        check_op(op, self._dialect)
        self._define(op.results, op)

    def _use(self, values: Iterable[Value], user: str) -> None:
        for value in values:
            if value not in self._visible:
                raise InvalidIR(f"{user} {value}, which is not in scope")

    def _define(self, values: Iterable[Value], op: Operation | None) -> None:
        for value in values:
            if value in self._defined:
                raise InvalidIR(f"{value} is defined twice")
            if value.op is not op:
                raise InvalidIR(f"{value} does not link to its definition")
            self._defined.add(value)
            self._visible.add(value)
