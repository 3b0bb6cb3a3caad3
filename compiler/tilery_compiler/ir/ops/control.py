"""Structured control flow. A region always runs to its end: front ends turn exits into flags.

A loop's last operands are the first values of what it carries. They are its region's last
parameters; the region's last results are their next values, and the op's results the final ones.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilery_compiler.ir.core import OpDef, Operation, Value
from tilery_compiler.ir.rules import INTEGERS, alike, require, types
from tilery_compiler.ir.types import BOOL, Type


def _call(op: Operation) -> list[Type]:
    (body,) = op.regions
    require(not body.params, "its region uses outer values directly")
    return types(body.results)


def _if(op: Operation) -> list[Type]:
    then, otherwise = op.regions
    require(types(op.args) == [Type(BOOL)], "needs a scalar bool")
    require(not then.params and not otherwise.params, "its regions take no parameters")
    require(types(then.results) == types(otherwise.results), "its regions give different types")
    return types(then.results)


def _for(op: Operation) -> list[Type]:
    (body,) = op.regions
    index, carried = alike(types(op.args[:3]), INTEGERS), types(op.rest)
    require(not index.shape, "needs scalar bounds")
    require(
        types(body.params) == [index, *carried], "its region takes the index and what it carries"
    )
    require(types(body.results) == carried, "its region gives what it carries")
    return carried


def _while(op: Operation) -> list[Type]:
    (body,), state = op.regions, types(op.args)
    require(state[:1] == [Type(BOOL)], "needs a scalar bool")
    require(types(body.params) == state[1:], "its region takes what it carries")
    require(types(body.results) == state, "its region gives a bool and what it carries")
    return state[1:]


CALL = OpDef(
    "call", "Runs its region once: the body of the helper `name` at one call.",
    "", _call, attributes={"name": str}, regions=1,
)  # fmt: skip
IF = OpDef(
    "if", "Runs its first region if the operand is true, otherwise its second.",
    "condition", _if, regions=2,
)  # fmt: skip
FOR = OpDef(
    "for",
    "Runs its region for each index of Python's range(start, stop, step). The index never wraps, "
    "and a step of 0 makes no trips. `stages` asks a GPU to pipeline its loads, and "
    "`warp_specialize` to leave them to warps of their own.",
    "start stop step *carried", _for, optional={"stages": int, "warp_specialize": bool}, regions=1,
)  # fmt: skip
WHILE = OpDef(
    "while",
    "Runs its region if the first operand is true, and again while the region's first result is.",
    "condition *carried", _while, regions=1,
)  # fmt: skip

LOOPS = (FOR, WHILE)
CONTROL_FLOW = (CALL, IF, *LOOPS)


def carried(loop: Operation) -> list[tuple[Value, Value, Value, Value]]:
    """For each value that a loop carries: its first value, parameter, next value and result."""
    (body,), count = loop.regions, len(loop.results)
    lists = (loop.args, body.params, body.results)
    first, params, following = (values[len(values) - count :] for values in lists)
    return list(zip(first, params, following, loop.results, strict=True))


def joins(op: Operation) -> list[tuple[Sequence[Value], Sequence[Value]]]:
    """For each result of control flow: the values that it may be, and those that it defines."""
    if op.kind in LOOPS:
        return [((first, later), (param, last)) for first, param, later, last in carried(op)]
    sources = zip(*(region.results for region in op.regions), strict=True)
    return list(zip(sources, zip(op.results), strict=True)) if op.kind in CONTROL_FLOW else []
