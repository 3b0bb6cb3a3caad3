"""Writes elementwise values as explicit code, each as far outside loops as it can be.

A value is a tile over those of its axes that have tiles. Lanes past the end of an axis hold
anything: reads are checked, so they do no harm, and `conditions` masks them where lanes combine.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from tilery.declared.affine import affine
from tilery.declared.graph import (
    ZERO,
    Apply,
    Axis,
    Const,
    Node,
    Read,
    Scalar,
    Variable,
    apply,
    footholds,
    nodes_in,
    walk,
)
from tilery.frontend.expressions import literal
from tilery.scheduling.domain import Domain
from tilery.scheduling.emitting.blocks import CodeBlock
from tilery.scheduling.emitting.expansions import expanded
from tilery.scheduling.emitting.parameters import Parameters
from tilery.scheduling.names import Names
from tilery.scheduling.nodes import INFIX
from tilery.scheduling.stage import Stage, stores_of
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import BOOL, DType

Dims = Sequence[Axis]

#: A longer expression gets a name.
_LONGEST_INLINE = 44
#: A deeper one is written from the leaves up, or it would overflow the stack.
_DEEPEST = 72


@dataclass(eq=False)
class BoundAxis:
    """An axis while it has a value: a scalar, or a 1-D tile of indices."""

    block: CodeBlock
    name: str
    #: What its lanes must meet to be inside the range.
    conditions: tuple[Node, ...] = ()
    #: Its first lane, as a scalar.
    first: Node = ZERO


@dataclass(frozen=True)
class Carried:
    """A variable of the explicit kernel, which a loop assigns again."""

    name: str
    dtype: DType
    dims: Dims


class Values:
    def __init__(self, stage: Stage, domain: Domain, parameters: Parameters, names: Names) -> None:
        self.tiling, self.domain = stage.tiling, domain
        self.parameters, self.names = parameters, names
        self.span: Span = stage.writes[0].store.span
        self._serials, self._is_climbing = count(), False
        self.block = self.new_block(None)
        stores = stores_of(stage.writes)
        self.uses = Counter(x for node in walk(stores) for x in node.children)
        self.uses.update(nodes_in(stores))
        #: The helpers that the kernel calls, as lines.
        self.helpers: list[str] = []
        #: Writes what is more than elementwise: a read, a reduction, a scan or a loop's value.
        self.special: Callable[[Node], str | None]

    # Blocks and bindings

    def new_block(self, parent: CodeBlock | None) -> CodeBlock:
        block = CodeBlock(parent, Axis("", next(self._serials)))
        block.known["axis", block.marker] = BoundAxis(block, "")
        return block

    @contextmanager
    def within(self, block: CodeBlock) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextmanager
    def nested(self, head: str) -> Iterator[CodeBlock]:
        span = self.span
        with self.within(block := self.new_block(self.block)):
            yield block
        block.close(head, span)

    @contextmanager
    def as_lanes(self, axes: Iterable[Axis]) -> Iterator[None]:
        """Lets tiles keep the axes of a loop that has ended."""
        known, keys = self.block.known, [("axis", axis) for axis in axes]
        outer = {key: known[key] for key in keys if key in known}
        known.update({key: BoundAxis(self.block, "") for key in keys})
        yield
        for key in keys:
            del known[key]
        known.update(outer.items())

    def line(self, text: str) -> None:
        self.block.lines.append((text, self.span))

    def binding(self, axis: Axis) -> BoundAxis:
        found: BoundAxis | None = self.block.find(("axis", axis))
        return found or self._bind_whole(axis)

    def bind(self, axis: Axis, first: Node, conditions: Iterable[Node] = ()) -> BoundAxis:
        """In the present block, to a scalar or to the tile that starts there."""
        if size := self.tiling.sizes.get(axis):
            lanes = f"arange({size})"
            text = f"i64({lanes})" if first is ZERO else f"{self.operand(first)} + {lanes}"
        else:
            text = self.text(first)
        name = text if text.isidentifier() else self.define(axis.name, text)
        binding = self.block.known["axis", axis] = BoundAxis(
            self.block, name, (*conditions,), first
        )
        return binding

    def _bind_whole(self, axis: Axis) -> BoundAxis:
        """One tile covers it, so it is the same tile for every reduction and store."""
        assert axis in self.tiling.whole, axis
        _, start, stop = self.domain.ranges[axis]
        is_exact = affine(self.domain.length(axis)).number == self.tiling.sizes[axis]
        with self.within(self.home(self.domain.parents(axis))):
            return self.bind(axis, start, [] if is_exact else [apply("<", axis, stop)])

    def can_compute(self, node: Node) -> bool:
        """Whether all of its axes have values here, or can be given them."""

        def is_at_hand(axis: Axis) -> bool:
            is_whole = axis in self.tiling.whole and all(map(is_at_hand, self.domain.parents(axis)))
            return is_whole or bool(self.block.find(("axis", axis)))

        return all(map(is_at_hand, node.axes))

    def conditions(self, axes: Iterable[Axis]) -> list[Node]:
        return [each for axis in axes for each in self.binding(axis).conditions]

    def home(self, axes: Iterable[Axis]) -> CodeBlock:
        """The outermost block in which all of the axes have their values."""
        *_, root = self.block.chain()
        blocks = (self.binding(axis).block for axis in self.domain.ordered(axes))
        return max(blocks, key=lambda block: block.depth, default=root)

    def key(self, node: Node) -> Hashable:
        return node, frozenset(map(self.binding, self.domain.ordered(node.axes)))

    def remember(self, node: Node, value: Node) -> None:
        text = self.filled(value, self.dims(node))
        self.block.known[self.key(node)] = text if text.isidentifier() else self.define("v", text)

    # Variables

    def define(self, hint: str, text: str) -> str:
        self.line(f"{(name := self.names.fresh(hint))} = {text}")
        return name

    def now(self, variable: Carried) -> Node:
        """What the variable holds at this line."""
        along = (*variable.dims, self.block.marker)
        node = Variable(variable.dtype, variable.name, next(self._serials), along)
        self.block.known[self.key(node)] = variable.name
        return node

    def opaque(self, hint: str, text: str, dtype: DType, dims: Dims) -> Node:
        """A node for the result of some text."""
        return self.now(Carried(self.define(hint, text), dtype, dims))

    def carry(self, hint: str, first: Node, dims: Dims) -> Carried:
        return Carried(self.define(hint, self.filled(first, dims)), first.dtype, dims)

    def assign(self, variables: Sequence[Carried], values: Sequence[Node]) -> None:
        """All at once."""
        texts = [self.filled(x, each.dims) for each, x in zip(variables, values, strict=True)]
        if variables:
            self.line(f"{', '.join(each.name for each in variables)} = {', '.join(texts)}")

    def computed(self, node: Node, dims: Dims) -> Node:
        """A node for the value as a tile over `dims`, at this line."""
        text = self.filled(node, dims)
        return self.now(
            Carried(text if text.isidentifier() else self.define("v", text), node.dtype, dims)
        )

    # Shapes

    def dims(self, *parts: object) -> tuple[Axis, ...]:
        return self.tiling.dims(axis for node in nodes_in(parts) for axis in node.axes)

    def shape(self, dims: Dims) -> list[int]:
        return [self.tiling.sizes[axis] for axis in dims]

    def spread(self, node: Node, dims: Dims) -> str:
        """An operand that broadcasts over `dims`."""
        own = self.dims(node)
        if not own or len(own) == len(dims):
            return self.operand(node)
        return f"{self.operand(node)}[{', '.join(':' if d in own else 'None' for d in dims)}]"

    def filled(self, node: Node, dims: Dims) -> str:
        """With a lane for each place in `dims`."""
        if len(self.dims(node)) == len(dims):
            return self.text(node)
        if isinstance(node, Const):
            return f"full({self.shape(dims)}, {literal(node.value)}, {node.dtype})"
        return f"broadcast_to({self.spread(node, dims)}, {self.shape(dims)})"

    # Expressions

    def operand(self, node: Node) -> str:
        text = self.text(node)
        return text if _is_primary(text) else f"({text})"

    def text(self, node: Node) -> str:
        if isinstance(node, Const):
            return f"{node.dtype}({literal(node.value)})"
        if isinstance(node, Axis):
            return self.binding(node).name
        if known := self.parameters.size_name(node) or self.block.find(key := self.key(node)):
            return str(known)
        if isinstance(node, Scalar):
            return self.parameters.scalar(node)
        if node.depth > _DEEPEST and not self._is_climbing:
            self._is_climbing = True
            for part in footholds([node]):
                with self.within(self.home(part.axes)):
                    self.remember(part, part)
            self._is_climbing = False
        is_here, outer = (home := self.home(node.axes)) is self.block, self.span
        with self.within(home):
            self.span = node.span or outer
            text = self._written(node)
            # A line has one span, so what the user wrote on another line gets a line of its own.
            is_here &= self.span.line == outer.line
            is_brief = is_here and self.uses[node] <= 1 and len(text) <= _LONGEST_INLINE
            if not (is_brief or text.isidentifier()):
                text = home.known[key] = self.define(_hint(node), text)
        self.span = outer
        return text

    def _written(self, node: Node) -> str:
        if text := self.special(node):
            return text
        assert isinstance(node, Apply)
        if not (simpler := expanded(node, self.domain)):
            return self._applied(node)
        self.uses.update(
            [x for new in walk([simpler]) if new not in self.uses for x in new.children]
        )
        return self.text(simpler)

    def _applied(self, node: Apply) -> str:
        dims, function, arguments = self.dims(node), node.function, node.arguments
        function = {"normalized": "*", "quotient": "//", "remainder": "%"}.get(function, function)
        takes_numbers = function in INFIX and not all(isinstance(x, Const) for x in arguments)

        def argument(x: Any) -> str:
            if not isinstance(x, Node):
                return literal(x)
            if takes_numbers and isinstance(x, Const):
                return f"({text})" if (text := literal(x.value))[0] == "-" else text
            is_bare = function not in (*INFIX, "neg", "~", "bitcast") and self.dims(x) in ((), dims)
            return self.text(x) if is_bare else self.spread(x, dims)

        texts = [*map(argument, arguments)]
        if function in INFIX:
            return f" {function} ".join(texts)
        match function:
            case "neg" | "~":
                return f"{'-' if function == 'neg' else '~'}{texts[0]}"
            case "cast":
                return f"{node.dtype}({texts[0]})"
            case "bitcast":
                return f"{texts[0]}.to({node.dtype}, bitcast=true)"
        return f"{function}({', '.join(texts)})" + ("" if node.item is None else f"[{node.item}]")


def _is_primary(text: str) -> bool:
    """Whether it has no operator outside brackets."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if depth == 0 and character in " -~":
            return False
    return True


def _hint(node: Node) -> str:
    if isinstance(node, Read):
        return f"{node.array.name}_v"
    return "holds" if node.dtype is BOOL else "v"
