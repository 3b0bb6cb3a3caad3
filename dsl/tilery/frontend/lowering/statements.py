"""Statements."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from tilery import language
from tilery.frontend.lowering import calls, expressions, loops, names
from tilery.frontend.lowering.branches import branch, reach
from tilery.frontend.lowering.expressions import Located, evaluate, located
from tilery.frontend.lowering.state import LEAVE, SKIP, Lowering
from tilery.frontend.nodes import AxisStatement, text_at
from tilery.language import arguments
from tilery.language.constants import like_tuple
from tilery.language.parts import with_part
from tilery.language.places import ArrayParameter
from tilery.language.values import Table, describe, tensor


def execute(low: Lowering, statements: Sequence[ast.stmt]) -> None:
    for statement in statements:
        with low.at(statement):
            low.builder.step()
            if not reach(low):
                return
            _execute_one(low, statement)


def _execute_one(low: Lowering, node: ast.stmt) -> None:
    match node:
        case ast.Expr(ast.Call() as call):
            expressions.call(low, call, is_used=False)
        case ast.Expr(value):
            evaluate(low, value)
        case ast.Assign(targets, value):
            source = located(low, value)
            for target in targets:
                _store(low, target, source)
        case ast.AnnAssign():
            _declare(low, node)
        case ast.AugAssign():
            _update(low, node)
        case ast.If():
            _if(low, node)
        case ast.For(orelse=[]):
            loops.lower_for(low, node)
        case ast.While(orelse=[]):
            loops.lower_while(low, node)
        case ast.For() | ast.While():
            raise low.error("unsupported", "a loop in a kernel cannot have an `else`")
        case ast.Break() | ast.Continue():
            _stop_trip(low, leave=isinstance(node, ast.Break))
        case ast.Return(value):
            _return(low, None if value is None else evaluate(low, value))
        case ast.Assert():
            _assert(low, node)
        case AxisStatement():
            for axis in node.axes:
                with low.at(axis):
                    low.declare_axis(axis)
        case ast.Raise():
            _raise(low, node)
        case ast.FunctionDef():
            # Decorators are passed over, since the one that makes sense here is `jit`.
            low.frame.variables[node.name] = expressions.closure(low, node)
        case ast.Pass():
            pass
        case _:
            raise expressions.unsupported(low, node)


def _store(low: Lowering, target: ast.expr, source: Located) -> None:
    match target:
        case ast.Name():
            with low.at(source[0]):
                names.assign(low, target, source[1])
        case ast.Tuple(targets) | ast.List(targets):
            for part, value in names.unpack(low, targets, source[1]):
                _store(low, part, (source[0], value))
        case ast.Subscript():
            _store_item(low, target, low.stored(target), source)
        case _:
            raise low.error_at(target, "unsupported", "a kernel cannot assign to an attribute")


def _store_item(low: Lowering, target: ast.Subscript, subject: Any, source: Located) -> None:
    if isinstance(subject, ArrayParameter):
        elements = expressions.place(low, target, subject)
        with low.at(target, source):
            elements.write(source[1])
    elif isinstance(subject, Table) and isinstance(target.value, ast.Name):
        changed = Table(subject | {expressions.key_of(low, target.slice): source[1]})
        names.assign(low, target.value, changed)
    elif isinstance(subject, tuple) and isinstance(target.value, ast.Name):
        index, items = evaluate(low, target.slice), list(subject)
        with low.at(target), low.running_python("this item"):
            items[arguments.integer(index, "an index into a tuple")] = source[1]
            names.assign(low, target.value, like_tuple(subject, items))
    elif names.has_parts(subject) and isinstance(target.value, ast.Name) and not low.is_declared:
        index = evaluate(low, target.slice)
        with low.at(target, source):
            indices = index if isinstance(index, tuple) else (index,)
            names.assign(low, target.value, with_part(subject, indices, source[1]))
    else:
        hint = "test an optional array with `is not none` first"
        if subject is not None:
            hint = "`where` makes a tile with some lanes replaced; `store` writes through pointers"
        message = f"cannot assign to a part of {describe(subject)}"
        raise low.error_at(target, "bad-assignment", message, hint)


def _declare(low: Lowering, node: ast.AnnAssign) -> None:
    is_constant = ast.unparse(node.annotation).strip("'").rpartition(".")[2] == "constexpr"
    if node.value is None:
        if is_constant:
            low.frame.announced.add(ast.unparse(node.target))
        return
    source = located(low, node.value)
    if not (is_constant and isinstance(node.target, ast.Name)):
        _store(low, node.target, source)
        return
    with low.at(node.value, source):
        # Triton lets `tl.constexpr` annotate a run-time value, and some kernels count on it.
        if low.in_tile_source:
            names.require_constant(low, node.target.id, source[1])
        names.assign(low, node.target, source[1], keep_constant=True)
    low.frame.constants.add(node.target.id)


def _update(low: Lowering, node: ast.AugAssign) -> None:
    target = node.target
    subject = low.stored(target) if isinstance(target, ast.Subscript) else None
    if not isinstance(subject, ArrayParameter):
        new = expressions.apply(low, node, node.op, located(low, target), located(low, node.value))
        _store(low, target, (node, new))
        return
    assert isinstance(target, ast.Subscript)
    if low.is_declared and isinstance(node.op, ast.Add | ast.Sub):
        terms: Any = expressions.place(low, target, subject)
        source = located(low, node.value)
        with low.at(target, source):
            terms.add(source[1], negated=isinstance(node.op, ast.Sub))
        return
    if subject.access == "out":
        name = subject.name
        hint = f"use `atomic_add({name}[i], v)` with a fill such as `= 0`, or declare it `inout`"
        if low.is_declared:
            hint = "only `+=` and `-=` work on it; update a local array, or declare it `inout`"
        raise low.error(
            "update-of-output", f"`{name}` is `out`, so it has no value to update", hint
        )
    elements = expressions.place(low, target, subject)
    with low.at(target):
        old = elements.read()
    new = expressions.apply(low, node, node.op, (target, old), located(low, node.value))
    elements.write(new)


def _if(low: Lowering, node: ast.If) -> None:
    condition = expressions.condition_of(low, node.test)
    if isinstance(condition, bool):
        execute(low, node.body if condition else node.orelse)
        return
    with low.at(node.test):
        branch(low, condition, lambda: execute(low, node.body), lambda: execute(low, node.orelse))


def _stop_trip(low: Lowering, *, leave: bool) -> None:
    if low.frame.loop_variables is None:
        word = "break" if leave else "continue"
        raise low.error("outside-loop", f"`{word}` is outside any loop", "`return` ends a program")
    low.frame.variables |= {SKIP: True, LEAVE: leave}


def _return(low: Lowering, result: object) -> None:
    if result is not None and len(low.frames) == 1:
        hint = "a kernel gives its results by writing to memory"
        if low.in_tile_source:
            hint += ": add a parameter such as `out y: f32[N]`, and store to `y[i]`"
        raise low.error("bad-return", "a kernel cannot return a value", hint)
    calls.finish(low, result)


def _assert(low: Lowering, node: ast.Assert) -> None:
    if not (low.debug or low.in_tile_source):
        return
    holds = evaluate(low, node.test)
    message = text_at(low.span(node.test)) if node.msg is None else evaluate(low, node.msg)
    # Each call has a region; any other region is a branch or a loop, which may never run.
    always_runs = low.depth == len(low.frames) - 1
    with low.at(node, (node.test, holds)), low.running_python("this condition"):
        if always_runs and not isinstance(holds, tensor):
            language.static_assert(holds, arguments.text(message, "the message"))
        else:
            language.device_assert(holds if isinstance(holds, tensor) else bool(holds), message)


def _raise(low: Lowering, node: ast.Raise) -> None:
    what = ast.unparse(node.exc) if node.exc else "an exception"
    if isinstance(node.exc, ast.Call) and node.exc.args:
        what = f"{ast.unparse(node.exc.func)}: {evaluate(low, node.exc.args[0])}"
    hint = "a `raise` stops the compile wherever it is reached, so guard it with constants"
    raise low.error("raised", f"the kernel raises {what}", hint)
