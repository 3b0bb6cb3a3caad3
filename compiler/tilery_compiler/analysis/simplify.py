"""A builder that adds, in place of each op, the simplest thing with the same value.

It leaves a normal form on which the access analysis relies: constants stand on the right, and
work is done before a broadcast rather than after it, so a uniform tile is `broadcast(scalar)`.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops
from tilery_compiler.ir.axes import axis_origins
from tilery_compiler.ir.builder import Builder, common_shape, constant, folded
from tilery_compiler.ir.core import Effect, Function, OpDef, Operation, Value
from tilery_compiler.ir.rewrite import builder_position
from tilery_compiler.ir.rules import BITS
from tilery_compiler.ir.types import BOOL, DType, Shape, float_info


class Simplifier(Builder):
    def __init__(self, function: Function) -> None:
        super().__init__(*builder_position(function))
        self.facts = RangeAnalysis(function)

    def append(self, op: Operation) -> list[Value]:
        if op.kind.effect is Effect.PURE and not op.regions and op.kind is not ops.CONST:
            if op.kind.commutative and constant(op.args[0]) is not None:
                op.args.reverse()
            general = _ELEMENTWISE_RULES if op.kind.elementwise else ()
            for simplify in (*general, *_RULES[op.kind]):
                if (simpler := simplify(op, self)) is not None:
                    return [simpler]
        return super().append(op)


def unbroadcast(value: Value) -> Value:
    """The smallest tile, or the scalar, that `value` repeats."""
    while value.op is not None and value.op.kind is ops.BROADCAST:
        value = value.op.args[0]
    return value


def made_by(value: Value, *kinds: OpDef) -> Operation | None:
    return value.op if value.op is not None and value.op.kind in kinds else None


Rule: TypeAlias = Callable[[Operation, Simplifier], Value | None]
_RULES: defaultdict[OpDef, list[Rule]] = defaultdict(list)


def rule(*kinds: OpDef) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for kind in kinds:
            _RULES[kind].append(function)
        return function

    return register


def _is_exact(value: Value) -> bool:
    return value.element.kind in BITS


# Every elementwise op


def _known_from_ranges(op: Operation, b: Simplifier) -> Value | None:
    result = op.result
    number = b.facts(result).constant if _is_exact(result) else None
    return None if number is None else b.const(number, result.dtype, result.shape)


def _constant_operands(op: Operation, b: Simplifier) -> Value | None:
    numbers = [*map(constant, op.args)]
    # An approximated function must give one answer whether or not its argument was a constant.
    if None in numbers or not isinstance(op.result.element, DType) or op.kind.approximated:
        return None
    if op.kind.evaluate is None:
        return None
    number = folded(op, [n for n in numbers if n is not None])
    # A constant cannot hold the payload of a NaN.
    return None if math.isnan(number) else b.const(number, op.result.dtype, op.result.shape)


def _work_before_broadcast(op: Operation, b: Simplifier) -> Value | None:
    sources = [*map(unbroadcast, op.args)]
    if any(map(operator.is_, sources, op.args)):
        return None
    if common_shape(*(source.shape for source in sources)) == op.result.shape:
        return None
    return b.broadcast(b.apply(op.kind, *sources, **op.attrs), op.result.shape)


def _identity_operand(op: Operation, b: Simplifier) -> Value | None:
    if op.kind.identity is None or (number := constant(op.args[1])) is None:
        return None
    identity = op.kind.identity(op.result.dtype)
    same = number == identity and math.copysign(1, number) == math.copysign(1, identity)
    return op.args[0] if same else None


_ELEMENTWISE_RULES = (
    _known_from_ranges,
    _constant_operands,
    _identity_operand,
    _work_before_broadcast,
)

# Integers and bools


@rule(ops.SUB, ops.SHL, ops.SHR, ops.OFFSET)
def by_zero(op: Operation, b: Simplifier) -> Value | None:
    return op.args[0] if _is_exact(op.args[1]) and constant(op.args[1]) == 0 else None


@rule(ops.QUOT, ops.DIV)
def by_one(op: Operation, b: Simplifier) -> Value | None:
    return op.args[0] if constant(op.args[1]) == 1 else None


@rule(ops.DIV)
def by_power_of_two(op: Operation, b: Simplifier) -> Value | None:
    divisor = constant(op.args[1])
    if not divisor or abs(math.frexp(divisor)[0]) != 0.5:
        return None
    reciprocal = b.const(1 / divisor, op.result.dtype)
    # The type may be too narrow to hold the reciprocal.
    if constant(reciprocal) != 1 / divisor or math.isinf(1 / divisor):
        return None
    exact = {"exact": True} if op.attrs.get("exact") else {}
    return b.apply(ops.MUL, op.args[0], reciprocal, **exact)


@rule(ops.AND, ops.OR, ops.MIN, ops.MAX)
def with_itself(op: Operation, b: Simplifier) -> Value | None:
    return op.args[0] if op.args[0] is op.args[1] else None


@rule(ops.OR)
def or_true(op: Operation, b: Simplifier) -> Value | None:
    return op.args[1] if constant(op.args[1]) is True else None


@rule(ops.REM)
def remainder_of_smaller(op: Operation, b: Simplifier) -> Value | None:
    x, y = map(b.facts, op.args)
    return op.args[0] if x.low >= 0 and x.high < y.low else None


@rule(ops.MIN, ops.MAX)
def ordered_operands(op: Operation, b: Simplifier) -> Value | None:
    if _is_exact(op.result):
        for lesser, greater in (op.args, op.args[::-1]):
            if b.facts(lesser).high <= b.facts(greater).low:
                return lesser if op.kind is ops.MIN else greater
    return None


@rule(ops.LT)
def index_below_stop(op: Operation, b: Simplifier) -> Value | None:
    stop = b.facts.stop_of(op.args[0])
    least = made_by(stop, ops.MIN) if stop else None
    return b.const(True, BOOL) if op.args[1] in (least.args if least else [stop]) else None


@rule(ops.NOT)
def negated_comparison(op: Operation, b: Simplifier) -> Value | None:
    if twice := made_by(op.args[0], ops.NOT):
        return twice.args[0]
    comparison = made_by(op.args[0], ops.LT, ops.LE)
    # With a NaN, `not x < y` is true and `y <= x` is false.
    if comparison is None or not _is_exact(comparison.args[0]):
        return None
    return b.emit(ops.LE if comparison.kind is ops.LT else ops.LT, *comparison.args[::-1])


@rule(ops.SELECT)
def known_choice(op: Operation, b: Simplifier) -> Value | None:
    condition, yes, no = op.args
    if yes is no or constant(condition) is not None:
        return no if constant(condition) is False else yes
    if op.result.element is BOOL and (constant(yes), constant(no)) == (True, False):
        return condition
    return None


@rule(ops.CAST, ops.BITCAST, ops.BROADCAST, ops.RESHAPE)
def to_same_type(op: Operation, b: Simplifier) -> Value | None:
    return op.args[0] if op.args[0].type == op.result.type else None


@rule(ops.CAST)
def low_bits_after_widening(op: Operation, b: Simplifier) -> Value | None:
    """A number that only fills low bits which are 0 cannot wrap, so neighbours share the rest."""
    inner, dtype = made_by(op.args[0], ops.ADD), op.result.dtype
    if inner is None or op.result.shape or not (dtype.is_integer and inner.result.dtype.is_integer):
        return None
    number, multiple = constant(inner["y"]), b.facts(inner["x"]).multiple
    if number is None or not 0 < number < multiple & -multiple:
        return None
    return b.apply(ops.ADD, b.cast(inner["x"], dtype), number)


@rule(ops.CAST)
def through_exact_float(op: Operation, b: Simplifier) -> Value | None:
    """Small integers need not pass through a narrow float that holds each of them."""
    inner, between = made_by(op.args[0], ops.CAST), op.args[0].dtype
    if inner is None or not (between.is_narrow_float and inner.args[0].dtype.is_integer):
        return None
    low, high, _ = b.facts(inner.args[0])
    is_exact = max(-low, high) <= 2 << float_info(between).nmant
    return b.cast(inner.args[0], op.result.dtype) if is_exact and op.result.dtype.is_float else None


# Shapes


@rule(ops.BROADCAST, ops.RESHAPE)
def twice_over(op: Operation, b: Simplifier) -> Value | None:
    inner = made_by(op.args[0], op.kind)
    return b.emit(op.kind, inner.args[0], **op.attrs) if inner else None


@rule(ops.RESHAPE, ops.PERMUTE, ops.SLICE)
def rearranged_scalar(op: Operation, b: Simplifier) -> Value | None:
    source = unbroadcast(op.args[0])
    return None if source.shape else b.broadcast(source, op.result.shape)


@rule(ops.PERMUTE)
def permuted_again(op: Operation, b: Simplifier) -> Value | None:
    inner = made_by(op.args[0], ops.PERMUTE)
    if inner is None:
        return None
    return b.permute(inner.args[0], [inner.attrs["order"][axis] for axis in op.attrs["order"]])


@rule(ops.PERMUTE)
def moves_only_unit_axes(op: Operation, b: Simplifier) -> Value | None:
    moved = [axis for axis in op.attrs["order"] if op.args[0].shape[axis] > 1]
    return b.reshape(op.args[0], op.result.shape) if moved == sorted(moved) else None


@rule(ops.PERMUTE, ops.RESHAPE)
def rearrange_before_broadcast(op: Operation, b: Simplifier) -> Value | None:
    (tile,), shape = op.args, op.result.shape
    source = unbroadcast(tile)
    if source is tile:
        return None
    if op.kind is ops.PERMUTE:
        return b.broadcast(b.permute(source, op.attrs["order"]), shape)
    if axis_origins(op) is None:
        return None
    return b.broadcast(reshape_within(b, source, tile.shape, shape), shape)


def reshape_within(b: Builder, part: Value, old: Shape, new: Shape) -> Value:
    """For `part`, which broadcasts to `old`, the same lanes such that they broadcast to `new`.

    The two shapes differ only in axes of size 1.
    """
    if not part.shape:
        return part
    sizes = iter(size for size, whole in zip(part.shape, old, strict=True) if whole > 1)
    return b.reshape(part, tuple(next(sizes) if whole > 1 else 1 for whole in new))
