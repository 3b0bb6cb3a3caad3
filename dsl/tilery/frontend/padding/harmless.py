"""Proves what a lane holds where it is padding, so that harmless padding costs no mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from itertools import product
from typing import NamedTuple

from tilery.frontend.padding.conditions import (
    Condition,
    Conditions,
    Junction,
    Literal,
    mapped,
    parts_of,
)
from tilery.frontend.padding.graph import DataFlow, identity, memoized, yielded
from tilery.frontend.padding.inequalities import Forms, Lane, opposite, replaced
from tilery.frontend.padding.picks import Picks
from tilery_compiler.analysis.linear import Linear
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant, folded
from tilery_compiler.ir.core import Number, OpDef, Operation, Value
from tilery_compiler.ir.types import DType

#: How many of a condition's disjunctions are tried, each alone, as the cases of a proof.
_SPLITS = 3
#: How many numbers a lane may be known to be one of.
_OPTIONS = 4
_SUMS = (ops.ADD, ops.SUB, ops.FMA)
_COPIES = (ops.SELECT, ops.IF, ops.CALL, ops.BROADCAST, ops.RESHAPE, ops.PERMUTE)


class Known(NamedTuple):
    #: It is one of these, if there are any.
    options: frozenset[Number] = frozenset()
    #: Padding had a part in it.
    is_padded: bool = False
    #: Padding may have made it infinite or NaN.
    is_wild: bool = False
    #: It comes from the accumulator in question.
    is_running: bool = False
    #: It comes from the accumulator's distance to padding, as `(x[i] - mean) / n` does.
    is_gap: bool = False

    @property
    def number(self) -> Number | None:
        return next(iter(self.options)) if len(self.options) == 1 else None

    def being(self, *options: Number) -> Known:
        """Surely one of `options`, unless they are none or too many."""
        if not 0 < len(set(options)) <= _OPTIONS:
            return self
        return self._replace(options=frozenset(options), is_wild=False)

    @property
    def is_ordinary(self) -> bool:
        """Whether 0 times it can be taken for 0."""
        return not self.is_wild and all(map(math.isfinite, self.options))


#: The accumulator itself, which is told from what comes from it by `is`.
ACCUMULATOR = Known(is_running=True)


class Prover:
    def __init__(
        self,
        graph: DataFlow,
        conditions: Conditions,
        forms: Forms,
        picks: Picks,
        masked: Collection[Value],
    ) -> None:
        """`masked` has the values that masks have made so far."""
        self.graph, self.forms, self.conditions = graph, forms, conditions
        self.picks, self.masked = picks, masked
        self.sorts = {sort.result: sort for sort in conditions.axes.notes.sorts}

    def key(self, literal: Literal, lane: Lane) -> Hashable:
        """Equal for literals that are surely equal."""
        if (slack := self.forms.slack(literal.value, lane)) is None:
            return self.forms.of(literal.value, lane), literal.is_true
        return slack if literal.is_true else opposite(slack)

    def simplified(self, condition: Condition, lane: Lane) -> Condition:
        """Without the literals that always hold or never do, and with one for each meaning."""
        case = Case(self, True, lane)
        first: dict[Hashable, Literal] = {}

        def simplify(literal: Literal) -> Condition:
            truth = case.truth(literal, lane)
            return first.setdefault(self.key(literal, lane), literal) if truth is None else truth

        return mapped(condition, simplify)

    def shows(
        self,
        goal: Callable[[Case], bool],
        given: Condition,
        lane: Lane,
        reads: Collection[Operation] = (),
        values: Mapping[Value, Known] | None = None,
    ) -> bool:
        """Whether `goal` holds wherever `given` does. `reads` are the loads that are padding."""

        def holds(*more: Condition) -> bool:
            case = Case(self, Junction(True, (given, *more), 0), lane, reads, values)
            return case.is_impossible() or goal(case)

        splits = [part for part in parts_of(given) if isinstance(part, Junction)][:_SPLITS]
        return holds() or any(all(map(holds, split.parts)) for split in splits)

    @memoized
    def is_natural(self, value: Value, assumed: frozenset[Value] = frozenset()) -> bool:
        """Whether no lane is below 0."""
        if value.element.kind in ("bool", "unsigned") or value in assumed:
            return True
        if (number := constant(value)) is not None:
            return not number < 0
        if (carry := self.graph.carry(value)) and not assumed:
            ends = carry.first, carry.following
            return all(self.is_natural(each, frozenset([carry.param])) for each in ends)
        is_float = value.element.kind == "float"
        match op := value.op:
            case Operation(ops.ABS | ops.EXP | ops.EXP2 | ops.SQRT | ops.RSQRT):
                return True
            case Operation(ops.MUL, [x, y]) if x is y and is_float:
                return True
            case Operation(ops.MAX):
                return any(self.is_natural(arg, assumed) for arg in op.args)
            case Operation(ops.CAST, [x]) if is_float or x.element.bits < value.element.bits:
                pass
            case Operation(ops.ADD | ops.MUL | ops.DIV) if is_float:
                pass
            case Operation(ops.REDUCE) if ops.combining_op(op) in (
                ops.MAX,
                ops.ADD if is_float else None,
            ):
                return ops.combining_op(op) is not None and self.is_natural(op.args[0], assumed)
            case Operation(kind) if kind in _COPIES:
                pass
            case _:
                return False
        return all(self.is_natural(source, assumed) for source in self.graph.sources(value))

    @memoized
    def is_number(self, value: Value, assumed: frozenset[Value] = frozenset()) -> bool:
        """Whether no lane is NaN."""
        if value.element.kind != "float" or value in assumed:
            return True
        if (number := constant(value)) is not None:
            return not math.isnan(number)
        carry, kind = self.graph.carry(value), value.op and value.op.kind
        if not (carry or kind in (ops.MIN, ops.MAX, ops.CAST, *_COPIES)):
            return False
        assumed |= {carry.param, carry.result} if carry else set()
        numbers = (self.is_number(source, assumed) for source in self.graph.sources(value))
        return any(numbers) if kind in (ops.MIN, ops.MAX) else all(numbers)


class Case:
    """Evaluates lanes as far as it can, where a condition holds."""

    def __init__(
        self,
        prover: Prover,
        given: Condition,
        lane: Lane,
        reads: Collection[Operation] = (),
        values: Mapping[Value, Known] | None = None,
    ) -> None:
        self._prover, self._forms, self._given, self._lane = prover, prover.forms, given, lane
        self._reads, self._values = reads, values or {}
        facts = [fact for part in parts_of(given) for fact in parts_of(part)]
        #: Sets of literals that are not all true.
        self._denied: dict[Hashable, list[frozenset[Hashable]]] = {}
        self._slacks = []
        for fact in facts:
            options = [each for each in parts_of(fact, False) if isinstance(each, Literal)]
            if options and len(options) == len(parts_of(fact, False)):
                keys = [prover.key(Literal(x.value, not x.is_true), lane) for x in options]
                self._denied.setdefault(keys[0], []).append(frozenset(keys))
            if isinstance(fact, Literal) and (slack := self._forms.slack(fact.value, lane)):
                self._slacks.append(slack if fact.is_true else opposite(slack))

    def is_impossible(self) -> bool:
        is_refuted = (self._forms.proves(opposite(each), self._slacks) for each in self._slacks)
        return any(is_refuted) or self.truth(self._given, self._lane) is False

    def _is_denied(self, parts: Collection[Condition], lane: Lane) -> bool:
        if not self._denied:
            return False
        keys = {self._prover.key(part, lane) for part in parts if isinstance(part, Literal)}
        return any(each <= keys for key in keys for each in self._denied.get(key, ()))

    def truth(self, condition: Condition, lane: Lane) -> bool | None:
        if isinstance(condition, bool):
            return condition
        if self._is_denied(parts_of(condition), lane):
            return False
        if isinstance(condition, Literal):
            number = self.known(condition.value, lane).number
            return None if number is None else bool(number) is condition.is_true
        truths = {self.truth(part, lane) for part in condition.parts}
        if (not condition.is_all) in truths:
            return not condition.is_all
        return None if None in truths else condition.is_all

    @memoized
    def known(self, value: Value, lane: Lane) -> Known:
        if value in self._values:
            return self._values[value]
        value, lane = self._forms.origin(value, lane)
        if value in self._values or (op := value.op) is None:
            return self._values.get(value, Known())
        if op.kind is ops.CONST:
            return Known().being(op.attrs["value"])
        known = self._computed(op, value, lane)
        if known.number is None and value.element.kind == "bool":
            return known if (truth := self._decided(value, lane)) is None else known.being(truth)
        return known

    def _decided(self, value: Value, lane: Lane) -> bool | None:
        slack = self._forms.slack(value, lane)
        for is_true in (True, False):
            condition = self._prover.conditions.of(value) if is_true else Literal(value, False)
            if self._is_denied(parts_of(condition), lane):
                return not is_true
            if slack and self._forms.proves(slack if is_true else opposite(slack), self._slacks):
                return is_true
        return None

    def _computed(self, op: Operation, value: Value, lane: Lane) -> Known:
        def at(operand: Value, place: Lane = lane) -> Known:
            return self.known(operand, place)

        conditions = self._prover.conditions
        if sort := self._prover.sorts.get(value):
            # Following its network lane by lane would take time that grows exponentially.
            given = sort.entry.result
            k = self._forms.place(sort.entry, given.shape[sort.axis])
            return _unknown(at(given, replaced(lane, sort.axis, k)))
        match op.kind:
            case ops.ADDRESS:
                return _unknown(*map(at, conditions.addresses(op)))
            case ops.LOAD | ops.READ:
                is_off = self.truth(conditions.live(op), lane) is False
                known = at(op.args[2]) if is_off else _unknown(*map(at, conditions.addresses(op)))
                return known._replace(is_padded=True) if op in self._reads else known
            case ops.SELECT:
                known = _chosen(*map(at, op.args))
                # What a mask puts in place of padding is no more data than that was.
                is_filled = value in self._prover.masked and not known.is_running
                return (
                    known._replace(is_padded=True)
                    if is_filled and at(op.args[1]).is_padded
                    else known
                )
            case ops.IF:
                return _chosen(at(op.args[0]), *map(at, yielded(value)))
            case ops.FOR | ops.WHILE:
                return self._after_loop(value, lane)
            case ops.DOT:
                (a, b, total), k = op.args, self._forms.place(op, op.args[0].shape[-1])
                left, right = at(a, (*lane[:-1], k)), at(b, (*lane[:-2], k, lane[-1]))
                start, terms = at(total), _unknown(left, right)
                if not is_zero_product(left, right):
                    return _unknown(start, terms)
                # Only the accumulator is left as it was. Any other sum owes its value to padding.
                is_padded = start.is_padded or terms.is_padded
                return start if start.is_running else start._replace(is_padded=is_padded)
            case ops.REDUCE if ops.combining_op(op) is ops.ADD and (
                gather := self._prover.picks.gather(op)
            ):
                axis = op.attrs["axis"]
                return self._computed(gather, value, (*lane[:axis], Linear(), *lane[axis:]))
            case ops.REDUCE | ops.SCAN:
                axis = op.attrs["axis"]
                k = self._forms.place(op, op.args[0].shape[axis])
                rest = lane[axis:] if op.kind is ops.REDUCE else lane[axis + 1 :]
                lanes = [at(arg, (*lane[:axis], k, *rest)) for arg in op.args]
                kind = ops.combining_op(op)
                is_kept = kind in (ops.MIN, ops.MAX) or (kind is not None and lanes[0].number == 0)
                return lanes[0] if is_kept and kind is not ops.DIV else _unknown(*lanes)
            case ops.CONCAT:
                axis = op.attrs["axis"]
                places = ((x, self._forms.place((op, x), x.shape[axis])) for x in op.args)
                return _one_of(*(at(x, replaced(lane, axis, k)) for x, k in places))
            case ops.GATHER:
                tile, index = op.args
                axis, place = op.attrs["axis"], self._forms.of(index, lane)
                # Gathers of gathers would have more and more places to follow.
                if place != self._forms.of(index, self._forms.lane(index.shape)):
                    place = self._forms.place(op, tile.shape[axis])
                picked = at(tile, replaced(lane, axis, place))
                return _one_of(picked, _unknown(at(index)).being(0))
            case kind if kind.elementwise:
                return self._elementwise(op, [at(arg) for arg in op.args])
        return _unknown(*(at(arg) for arg in op.args))

    def _after_loop(self, value: Value, lane: Lane) -> Known:
        """By induction."""
        if (carry := self._prover.graph.carry(value)) is None:
            return Known()
        first = self.known(carry.first, lane)
        values = {**self._values, carry.param: first}
        trip = Case(self._prover, self._given, self._lane, self._reads, values)
        following = trip.known(carry.following, lane)
        if first.number is not None and following.number == first.number:
            return following
        return first if following is first else _unknown(first, following)

    def _elementwise(self, op: Operation, args: list[Known]) -> Known:
        result, element = _unknown(*args), op.result.element
        if all(x.options for x in args) and op.kind.evaluate and isinstance(element, DType):
            return result.being(*(folded(op, x) for x in product(*(x.options for x in args))))
        if op.kind in _SUMS and result.is_gap and sum(x.is_running for x in args) > 1:
            return result._replace(is_padded=True)  # A step towards the 0 does more than add it.
        if op.kind is ops.FMA and is_zero_product(*args[:2]) and args[2].is_running:
            return args[2]
        if op.kind is ops.FMA and args[2].number == 0 and result.is_running:
            return _unknown(*args[:2])
        running = [x for x in args if x.is_running]
        if op.kind is ops.SUB and running and any(x.number == 0 and x.is_padded for x in args):
            return _unknown(*running)._replace(is_gap=True)
        for place in range(2 if len(args) == 2 and isinstance(element, DType) else 0):
            x, y = args[place], args[1 - place]
            if place and not op.kind.commutative:
                break
            if x.is_running and (same := self._absorbed(op.kind, op.args[place], x, y)):
                return same
            if _decides(op.kind, x, y, op.result):
                return x._replace(is_padded=result.is_padded)
        is_singular = op.kind.singular and args[-1].is_padded and not self._is_softened(op)
        is_wild = element.kind == "float" and (result.is_wild or is_singular)
        return result._replace(is_wild=is_wild or (op.kind is ops.BITCAST and result.is_padded))

    def _is_softened(self, op: Operation) -> bool:
        """As in `rsqrt(d * d + eps)`, where the caller keeps the operand from 0."""
        match op.args[-1].op:
            case Operation(ops.ADD, [x, y]) if op.kind not in (ops.EXP, ops.EXP2):
                eps = self._forms.origin(y, self._forms.lane(y.shape))[0]
                is_given = eps in self._prover.graph.function.params or (constant(eps) or 0) > 0
                return is_given and self._prover.is_natural(x)
        return False

    def _absorbed(self, kind: OpDef, operand: Value, x: Known, y: Known) -> Known | None:
        """`x`, if combining it with `y` leaves it as it is."""
        if y.number is None:
            return None
        if kind in (ops.MIN, ops.MAX) and math.isnan(y.number):
            return x
        if kind in (ops.MIN, ops.MAX) and not self._prover.is_number(operand):
            return None
        if kind is ops.MAX and y.number == 0 and self._prover.is_natural(operand):
            return x
        return (
            x if y.number == identity(ops.ADD if kind is ops.SUB else kind, operand.dtype) else None
        )


def _unknown(*sources: Known) -> Known:
    return Known(
        is_padded=any(x.is_padded for x in sources),
        is_wild=any(x.is_padded and not x.is_ordinary for x in sources),
        is_running=any(x.is_running for x in sources),
        is_gap=any(x.is_gap for x in sources),
    )


def _chosen(condition: Known, yes: Known, no: Known) -> Known:
    if condition.number is not None:
        yes = no = yes if condition.number else no
    if yes is no is ACCUMULATOR:
        return yes
    return _one_of(yes, no)._replace(is_padded=_unknown(condition, yes, no).is_padded)


def _one_of(x: Known, y: Known) -> Known:
    return _unknown(x, y).being(*(x.options | y.options if x.options and y.options else ()))


def is_zero_product(x: Known, y: Known) -> bool:
    return 0 in (x.number, y.number) and x.is_ordinary and y.is_ordinary


def _decides(kind: OpDef, x: Known, y: Known, result: Value) -> bool:
    """Whether `x` is the result, whatever ordinary number `y` is."""
    if x.number is None or not y.is_ordinary:
        return False
    if kind in (ops.ADD, ops.SUB):
        return math.isinf(x.number)
    if kind is ops.OR:
        return result.element.kind == "bool" and bool(x.number)
    is_ratio = kind is ops.DIV and not y.is_padded
    return x.number == 0 and (is_ratio or kind in (ops.MUL, ops.AND, ops.SHL, ops.SHR, ops.QUOT))
