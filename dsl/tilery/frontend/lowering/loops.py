"""Loops: unrolled over compile-time sequences, or as `for` and `while` ops."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tilery.frontend.lowering import names
from tilery.frontend.lowering.branches import display_name, reach, scope
from tilery.frontend.lowering.expressions import condition_of, items_of
from tilery.frontend.lowering.merging import Mismatch, align, mismatch_hint, origins, placeholder
from tilery.frontend.lowering.state import FLAGS, LEAVE, RESULT, RETURNED, SKIP, Lowering, Variables
from tilery.frontend.nodes import placed, span_of
from tilery.language.ranges import LoopRange, is_before
from tilery.language.semantic import convert, to_tensor
from tilery.language.values import leaves, map_tensors, tensor, type_text, with_leaves
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.builder import constant
from tilery_compiler.ir.core import Block, OpDef, Operation, Value
from tilery_compiler.ir.rewrite import substitute

_AGAIN = "$again"
#: Marks a variable that is no longer there at the end of a trip.
_GONE = object()


def lower_for(low: Lowering, node: ast.For) -> None:
    over = low.evaluate(node.iter)
    if not isinstance(over, LoopRange):
        _unroll(low, node, items_of(low, node.iter, over))
        return
    if not isinstance(node.target, ast.Name):
        raise low.error_at(node.target, "bad-unpacking", "`range` gives one value at a time")
    name = node.target.id
    names.require_no_axis(low, node.target)
    low.frame.variables.pop(name, None)
    index = tensor(Value(over.start.handle.type, name=name))

    def trip() -> None:
        low.frame.variables[name] = index
        low.execute(node.body)

    body = _lower_body(low, node, trip)
    bounds = [bound.handle for bound in (over.start, over.stop, over.step)]
    if body.after[LEAVE] is False:
        hints = {} if over.stages is None else {"stages": over.stages}
        hints |= {"warp_specialize": True} if over.warp_specialize else {}
        _emit(low, body, ops.FOR, bounds, [index.handle], [], **hints)
    else:
        # The `for` op cannot stop early, so the index becomes a value that a `while` carries.
        first = is_before(over.start, over.stop, over.step)
        with low.builder.inside(body.block):
            following = index + over.step
            again = is_before(following, over.stop, over.step) & ~to_tensor(body.after[LEAVE])
            if constant(over.step.handle) not in (1, -1):
                again &= is_before(index, following, over.step)  # It has not wrapped.
        heads, tails = [first.handle, bounds[0]], [again.handle, following.handle]
        _emit(low, body, ops.WHILE, heads, [index.handle], tails)
    low.frame.vanished[name] = f"it is the index of the loop on line {low.builder.span.line}"


def lower_while(low: Lowering, node: ast.While) -> None:
    """The op is rotated: the condition is lowered before the loop, and again after each trip."""
    if names.assigned_in([node.test], {}):
        node = _testing_within(node)
    conditions: dict[str, Any] = {}

    def test_first() -> None:
        conditions["first"] = condition_of(low, node.test)

    def test_again() -> None:
        variables = low.frame.variables
        low.frame.variables = variables | {SKIP: variables[LEAVE], _AGAIN: False}
        with _inside_loop(low, [_AGAIN]), scope(low, [_AGAIN]):
            if reach(low):
                low.frame.variables[_AGAIN] = condition_of(low, node.test)
        conditions["again"] = to_tensor(low.frame.variables[_AGAIN])

    with low.builder.inside(Block()):
        if condition_of(low, node.test) is False:
            return
    body = _lower_body(low, node, lambda: low.execute(node.body), test_first, test_again)
    first, again = to_tensor(conditions["first"]), conditions["again"]
    _emit(low, body, ops.WHILE, [first.handle], [], [again.handle])
    only_returns = body.after[LEAVE] is body.after[RETURNED] is not False
    if only_returns and isinstance(node.test, ast.Constant):
        low.frame.variables |= dict.fromkeys(FLAGS, True)


def _testing_within(node: ast.While) -> ast.While:
    """`while True:` with a `break`, so that what the condition assigns with `:=` is carried."""
    span = span_of(node.test)
    test = placed(ast.If(node.test, [], [placed(ast.Break(), span)]), span)
    return ast.While(placed(ast.Constant(True), span), [test, *node.body], [])


@contextmanager
def _inside_loop(low: Lowering, variables: Collection[str]) -> Iterator[None]:
    frame = low.frame
    outer, frame.loop_variables = frame.loop_variables, variables
    yield
    frame.loop_variables = outer


@dataclass
class _Body:
    """One trip of a run-time loop, with the variables before the loop, before it and after it."""

    block: Block
    outside: Variables
    carried: Variables
    after: Variables


def _lower_body(
    low: Lowering,
    node: ast.For | ast.While,
    trip: Callable[[], None],
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> _Body:
    """Lowers a trip, and does so again for as long as it makes a variable widen or vary."""
    frame, outer = low.frame, low.builder.block
    outside = {name: value for name, value in frame.variables.items() if name != RESULT}
    assigned = names.assigned_in(node.body, outside)
    while True:
        kept_ops = len(outer.ops)
        frame.variables = dict(outside)
        before()
        carried = {name: _parameters(name, outside[name]) for name in assigned if name in outside}
        frame.variables |= carried
        with low.region() as block:
            with _inside_loop(low, carried), scope(low, carried):
                trip()
            body = _Body(block, outside, carried, dict(frame.variables))
            revised = _close_cycle(low, body)
            if not revised:
                frame.variables = outside | body.after
                after()
        if not revised:
            break
        del outer.ops[kept_ops:]
        _revise(outside, revised)
    for name in assigned:
        if name not in outside:
            frame.vanished[name] = f"the loop on line {low.builder.span.line} is first to set it"
    return body


def _parameters(name: str, value: object) -> Any:
    def parameter(leaf: tensor) -> tensor:
        return tensor(Value(leaf.handle.type, name=name), widens=leaf._widens)

    return map_tensors(parameter, value)


def _close_cycle(low: Lowering, body: _Body) -> Variables:
    """Fits each variable's next value to its parameter. Gives those that must start otherwise."""
    revised = {}
    for name, start in body.carried.items():
        if body.after[RETURNED] is True:
            body.after[name] = start
        if name not in body.after:
            revised[name] = _GONE
            continue
        try:
            model, body.after[name] = align(low, start, body.after[name], (Block(), body.block))
        except Mismatch:
            raise _disagreement(low, name, body.outside[name], body.after[name]) from None
        if any(x is not y for x, y in zip(leaves(model), leaves(start), strict=True)):
            revised[name] = model
    return revised


def _revise(variables: Variables, models: Variables) -> None:
    def like(leaf: object, model: object) -> object:
        if not isinstance(model, tensor):
            return leaf
        return tensor(convert(leaf, model._element).handle, widens=model._widens)

    for name, model in models.items():
        if model is _GONE:
            del variables[name]
        else:
            variables[name] = with_leaves(model, map(like, leaves(variables[name]), leaves(model)))


def _disagreement(low: Lowering, name: str, first: object, following: object) -> CompileError:
    message = f"`{name}` is {type_text(first)} before the loop, but {type_text(following)} in it"
    labels, hint = origins(first, following), mismatch_hint(low, first, following)
    return CompileError("loop-type", message, low.builder.span, labels=labels, help=hint)


def _emit(
    low: Lowering,
    body: _Body,
    kind: OpDef,
    operands: list[Value],
    parameters: list[Value],
    results: list[Value],
    **attrs: int,
) -> None:
    """Makes the loop's op. The lists are what stands before the carried values in each place."""
    block, variables = body.block, body.outside
    if body.after[RETURNED] is not False:
        with low.builder.inside(block):
            body.after[RETURNED] = to_tensor(body.after[RETURNED])
        for name in (RETURNED, RESULT):
            variables[name] = placeholder(body.after[name])
            body.carried[name] = _parameters(display_name(name), variables[name])
    block.params, block.results = parameters, results
    finals: dict[Value, Value] = {}
    varying = []
    for name, start in body.carried.items():
        stages = map(leaves, (variables[name], start, body.after[name]))
        for first, parameter, following in zip(*stages, strict=True):
            if isinstance(first, tensor) and following.handle is parameter.handle:
                finals[parameter.handle] = first.handle
            elif isinstance(first, tensor):
                varying.append(parameter.handle)
                operands.append(first.handle)
                block.params.append(parameter.handle)
                block.results.append(following.handle)
    if finals:
        substitute(block, finals)
    made = low.builder.op(kind, operands, [block], **attrs)
    for parameter, result in zip(varying, made[len(made) - len(varying) :], strict=True):
        finals[parameter], result.name = result, parameter.name
    for name, start in body.carried.items():
        variables[name] = map_tensors(lambda p: tensor(finals[p.handle], widens=p._widens), start)
    low.frame.variables = variables | dict.fromkeys(FLAGS, variables[RETURNED])


def _unroll(low: Lowering, node: ast.For, items: Iterable[object]) -> None:
    can_stop, trips = _has_loop_exit(node.body), list[list[Operation]]()
    low.padding.trips.append(trips)
    for item in items:
        if low.frame.variables[SKIP] is True:
            break
        with _stoppable_trip(low, node) if can_stop else nullcontext():
            reach(low)
            names.bind(low, node.target, item)
            with _noting_accumulators(low, trips):
                low.execute(node.body)
    if can_stop:
        low.frame.variables |= dict.fromkeys(FLAGS, low.frame.variables[RETURNED])


@contextmanager
def _noting_accumulators(low: Lowering, trips: list[list[Operation]]) -> Iterator[None]:
    """An unrolled trip leaves no trace in the IR, but treats padding as any other does."""
    before, start = dict(low.frame.variables), len(low.builder.made)
    yield
    if low.padding.unnamed:
        trips.append(made := low.builder.made[start:])
        for name, value in before.items():
            for old, new in zip(leaves(value), leaves(low.frame.variables.get(name)), strict=False):
                is_pair = isinstance(old, tensor) and isinstance(new, tensor) and old is not new
                if is_pair and old.handle.type == new.handle.type:
                    low.padding.unrolled.append((made, old.handle, new.handle))


@contextmanager
def _stoppable_trip(low: Lowering, node: ast.For) -> Iterator[None]:
    frame = low.frame
    for name in names.assigned_in([node.target], frame.variables):
        frame.variables.pop(name, None)
    known = {*frame.variables, RESULT}
    with _inside_loop(low, known), scope(low):
        yield
        may_stop = bool(frame.forks) or any(isinstance(frame.variables[f], tensor) for f in FLAGS)
    for name in frame.variables.keys() - known if may_stop else ():
        frame.vanished[name] = f"the loop on line {low.builder.span.line} may stop before it is set"
        del frame.variables[name]
    frame.variables[SKIP] = frame.variables[LEAVE]


def _has_loop_exit(statements: Sequence[ast.stmt]) -> bool:
    return any(
        isinstance(statement, ast.Break | ast.Continue)
        or (isinstance(statement, ast.If) and _has_loop_exit([*statement.body, *statement.orelse]))
        for statement in statements
    )
