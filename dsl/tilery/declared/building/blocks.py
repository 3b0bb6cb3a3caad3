"""Walks the scalar IR of a declared kernel. Calls are inlined, and branches become `where`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tilery.declared.building import reductions
from tilery.declared.building.integers import converted
from tilery.declared.building.local import Local
from tilery.declared.building.loops import LoopBuilder
from tilery.declared.building.site import COMPUTED, DECLARED, Site
from tilery.declared.graph import (
    FALSE,
    TRUE,
    Apply,
    Combiner,
    Node,
    Read,
    Variable,
    apply,
    const,
    nodes_in,
)
from tilery.language import limits
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Operation, Value

_FUNCTIONS = {
    ops.ADD: "+", ops.SUB: "-", ops.MUL: "*", ops.DIV: "/", ops.NEG: "neg", ops.ABS: "abs",
    ops.AND: "&", ops.OR: "|", ops.XOR: "^", ops.NOT: "~", ops.SHL: "<<", ops.SHR: ">>",
    ops.LT: "<", ops.LE: "<=", ops.EQ: "==", ops.NE: "!=",
    ops.MIN: "minimum", ops.MAX: "maximum", ops.SELECT: "where",
}  # fmt: skip


class Blocks:
    """The IR's values stand for nodes, parameters' arrays and `Local`s."""

    def __init__(self, site: Site, parameters: Mapping[Value, Any]) -> None:
        self._site, self._values = site, dict(parameters)
        self._loops: dict[Operation, LoopBuilder] = {}
        self._depths: dict[Node, int] = {}
        self._steps = 0

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        site = self._site
        outer = site.span, site.place
        self._values.update(zip(block.params, arguments, strict=True))
        for op in block.ops:
            site.span, site.place = op.span, op
            made = self._made(op, [self._values[arg] for arg in op.args])
            results = made if isinstance(made, list) else [made]
            self._values.update(zip(op.results, results, strict=True))
            self._charge([x.at(op.span) for x in results if isinstance(x, Node)])
        site.span, site.place = outer
        return [self._values[result] for result in block.results]

    def axes_of(self, body: Block, value: Value) -> list[str]:
        """For tools. If an error came before `run`, this runs as much of `body` as there is."""
        if not self._steps:
            with suppress(CompileError):
                self.run(body)
        node = self._values.get(value)
        axes = node.axes if isinstance(node, Node) else ()
        return [each.axis.name for each in self._site.domain.ordered(axes)]

    def _charge(self, nodes: Sequence[Node]) -> None:
        span, self._steps = self._site.span, self._steps + 1
        hint = limits.UNROLLING_HINT
        if self._steps > limits.LOWERING_STEPS:
            raise limits.exceeded("the unrolled code", limits.LOWERING_STEPS, span, hint)
        if any(self._depth(node) > limits.GRAPH_DEPTH for node in nodes):
            raise limits.exceeded("this chain of operations", limits.GRAPH_DEPTH, span, hint)

    def _depth(self, node: Node) -> int:
        if node not in self._depths:
            stored = nodes_in(node.array.stores) if isinstance(node, Read) else ()
            self._depths[node] = 1 + max(map(self._depth, (*node.children, *stored)), default=0)
        return self._depths[node]

    def _made(self, op: Operation, args: list[Any]) -> Any:
        if op.kind in (COMPUTED, DECLARED):
            return op.attrs["build"](self._site, *args, *map(self._combiner, op.regions))
        if any(x.shape or x.element.kind == "pointer" for x in op.results):
            message = "this makes a tile or a pointer, and a declared kernel has neither"
            hint = "operands line up by the names of their axes"
            raise self._site.error("explicit-only", message, hint)
        match op.kind:
            case ops.CONST:
                return const(op.attrs["value"], op.result.dtype)
            case ops.CAST if isinstance(args[0], Local):
                return replace(args[0], dtype=op.result.dtype)
            case ops.CAST:
                return converted(args[0], op.result.dtype)
            case ops.BITCAST:
                return Apply(op.result.dtype, "bitcast", tuple(args))
            case ops.CALL:
                return self.run(op.regions[0])
            case ops.IF:
                return self._branch(op, args[0])
            case ops.FOR | ops.WHILE:
                return self._loop(op, args)
            case ops.ASSERT:
                reductions.require(self._site, args[0], op.attrs["message"])
                return []
        return apply(_FUNCTIONS[op.kind], *args)

    def _branch(self, op: Operation, condition: Node) -> list[Any]:
        site, outer, sides = self._site, self._site.conditions, []
        for region, test in zip(op.regions, (condition, apply("~", condition)), strict=True):
            site.conditions = (*outer, test)
            sides.append(self.run(region))
        site.conditions = outer
        return [_chosen(condition, *pair) for pair in zip(*sides, strict=True)]

    def _loop(self, op: Operation, args: list[Any]) -> list[Any]:
        (body,), is_for = op.regions, op.kind is ops.FOR
        if op not in self._loops:
            self._loops[op] = LoopBuilder(self._site, (is_for and body.params[0].name) or "trip")
        names = [param.name or "carried" for param in body.params[is_for:]]
        if is_for:
            return self._loops[op].counted(args[:3], names, args[3:], partial(self.run, body))
        return self._loops[op].conditional(args[0], names, args[1:], partial(self.run, body))

    def _combiner(self, region: Block) -> Combiner:
        site, outer = self._site, (self._site.conditions, self._site.loops)
        parameters = tuple(
            Variable(param.dtype, "operand", site.version("operand", place))
            for place, param in enumerate(region.params)
        )
        site.conditions, site.loops = (), ()
        results = tuple(self.run(region, parameters))
        site.conditions, site.loops = outer
        return Combiner(parameters, results)


def _chosen(condition: Node, x: Any, y: Any) -> Any:
    if isinstance(x, Local) and isinstance(y, Local):
        return x if x is y else x.merged(condition, y)
    if isinstance(x, Local) or isinstance(y, Local):
        # The other is a placeholder, from a path on which the array is never used.
        return x if isinstance(x, Local) else y
    if (x, y) == (TRUE, FALSE):
        return condition
    return x if x is y else apply("where", condition, x, y)
