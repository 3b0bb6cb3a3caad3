"""Writes elementwise values and reads as explicit code, each as far outside loops as it can be.

A value is a tile over those of its axes that have tiles. Lanes past the end of an axis hold
anything: reads are checked, so they do no harm, and `conditions` masks them where lanes combine.
"""

from __future__ import annotations

import math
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
    all_of,
    apply,
    cast,
    conjuncts,
    const,
    nodes_in,
    walk,
)
from tilery.scheduling.domain import Domain, plus, times
from tilery.scheduling.parameters import Parameters
from tilery.scheduling.source import INFIX, Block, Names
from tilery.scheduling.stage import Stage, stores_of
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import BOOL, I64, DType

Dims = Sequence[Axis]

#: A longer expression gets a name.
_LONGEST_INLINE = 44


@dataclass(eq=False)
class Binding:
    """An axis while it has a value: a scalar, or a 1-D tile of indices."""

    block: Block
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
        self._serials = count()
        self.block = self.new_block(None)
        stores = stores_of(stage.writes)
        self._uses = Counter(x for node in walk(stores) for x in node.children)
        self._uses.update(nodes_in(stores))
        #: The helpers that the kernel calls, as lines.
        self.helpers: list[str] = []
        #: Writes and remembers a reduction, a scan or a value of a loop.
        self.compound: Callable[[Node], None]

    # Blocks and bindings

    def new_block(self, parent: Block | None) -> Block:
        block = Block(parent, Axis("", next(self._serials)))
        block.known["axis", block.marker] = Binding(block, "")
        return block

    @contextmanager
    def within(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextmanager
    def nested(self, head: str) -> Iterator[Block]:
        span = self.span
        with self.within(block := self.new_block(self.block)):
            yield block
        block.close(head, span)

    @contextmanager
    def as_lanes(self, axes: Iterable[Axis]) -> Iterator[None]:
        """Lets tiles keep the axes of a loop that has ended."""
        known, keys = self.block.known, [("axis", axis) for axis in axes]
        outer = {key: known[key] for key in keys if key in known}
        known.update({key: Binding(self.block, "") for key in keys})
        yield
        for key in keys:
            del known[key]
        known.update(outer.items())

    def line(self, text: str) -> None:
        self.block.lines.append((text, self.span))

    def binding(self, axis: Axis) -> Binding:
        found: Binding | None = self.block.find(("axis", axis))
        return found or self._bind_whole(axis)

    def bind(self, axis: Axis, first: Node, conditions: Iterable[Node] = ()) -> Binding:
        """In the present block, to a scalar or to the tile that starts there."""
        text = self.text(first)
        if size := self.tiling.sizes.get(axis):
            text = f"i64(arange({size}))" if first is ZERO else f"{text} + arange({size})"
        name = text if text.isidentifier() else self.define(axis.name, text)
        binding = self.block.known["axis", axis] = Binding(self.block, name, (*conditions,), first)
        return binding

    def _bind_whole(self, axis: Axis) -> Binding:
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

    def home(self, axes: Iterable[Axis]) -> Block:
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
        is_here, outer = (home := self.home(node.axes)) is self.block, self.span
        with self.within(home):
            self.span = node.span or outer
            text = self._written(node)
            is_brief = is_here and self._uses[node] <= 1 and len(text) <= _LONGEST_INLINE
            if not (is_brief or text.isidentifier()):
                text = home.known[key] = self.define(_hint(node), text)
        self.span = outer
        return text

    def _written(self, node: Node) -> str:
        match node:
            case Read():
                return self._read(node, [], const(0, node.dtype))
            case Apply(_, "where", (condition, value, Const() as other)) if (
                text := self._masked_read(value, conjuncts(condition), other)
            ):
                return text
            case Apply():
                simpler = self._expanded(node)
                return self.text(simpler) if simpler else self._applied(node)
        self.compound(node)
        return str(self.block.find(self.key(node)))

    def _applied(self, node: Apply) -> str:
        dims, function, arguments = self.dims(node), node.function, node.arguments
        function = {"normalized": "*", "quotient": "//", "remainder": "%"}.get(function, function)
        takes_numbers = function in INFIX and not all(isinstance(x, Const) for x in arguments)

        def argument(x: Any) -> str:
            if not isinstance(x, Node):
                return literal(x)
            if takes_numbers and isinstance(x, Const):
                return f"({text})" if (text := literal(x.value))[0] == "-" else text
            is_bare = function not in (*INFIX, "neg", "~", "bitcast") and self.dims(x) in (
                (),
                dims,
            )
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

    def _expanded(self, node: Apply) -> Node | None:
        """What explicit kernels lack, in terms of what they have."""
        match node.function, node.arguments:
            case "//" | "%", (x, y):
                return self._floored(node.function, x, y)
            case "clamped", (index, size):
                return apply("minimum", apply("maximum", index, ZERO), plus(size, -1))
            case "wrapped", (index, size):
                return apply("%", index, size)
            case "mirrored", (index, size):
                period = apply("maximum", plus(times(size, 2), -2), const(1))
                place = apply("%", index, period)
                return apply("minimum", place, apply("-", period, place))
        return None

    def _floored(self, function: str, x: Node, y: Node) -> Node:
        dtype, zero, is_natural = x.dtype, const(0, x.dtype), self.domain.is_natural
        quotient, rest = apply("quotient", x, y), apply("remainder", x, y)
        divisor = y.value if isinstance(y, Const) and dtype.is_integer else 0
        is_plain = dtype.kind == "unsigned" or (
            dtype.is_integer
            and dtype.bits == 64
            and is_natural(affine(x))
            and is_natural(affine(y))
        )
        if is_plain:
            return quotient if function == "//" else rest
        if divisor > 0 and int(divisor).bit_count() == 1:
            if function == "%":
                return apply("&", x, const(divisor - 1, dtype))
            return apply(">>", x, const(int(divisor).bit_length() - 1, dtype))
        is_off = apply("<", rest, zero)
        if divisor <= 0 and not (dtype is I64 and is_natural(affine(y) - 1)):
            signs = apply("!=", is_off, apply("<", y, zero))
            is_off = all_of([apply("!=", rest, zero), signs, apply("!=", y, zero)])
        if function == "%":
            return apply("where", is_off, apply("+", rest, y), rest)
        if dtype.is_float:
            # As NumPy does, so that `1.0 // 0.1` agrees with `1.0 % 0.1`.
            exact = apply(
                "floor", apply("+", apply("/", apply("-", x, rest), y), const(0.5, dtype))
            )
            quotient = apply("where", apply("==", y, zero), apply("/", x, y), exact)
        return apply("-", quotient, cast(is_off, dtype))

    # Accesses

    def place(self, array: str, indices: Sequence[Node], mask: Sequence[Node], dims: Dims) -> str:
        """The elements, as a tile over `dims`. If `is_raised`, it has a further axis of 1."""
        tiles = [index for index in indices if self.dims(index)]
        if [self.dims(index) for index in tiles] == [(axis,) for axis in dims]:
            texts = [self._index(index) for index in indices]
        else:
            texts = [self.spread(x, dims) if self.dims(x) else self._index(x) for x in indices]
            if len(self.dims(*indices)) < len(dims):
                texts[0] = self.filled(indices[0], dims)
            if self.is_raised(indices, dims):
                is_tile = [
                    self.dims(x) or t.startswith(("full(", "broadcast_to("))
                    for x, t in zip(indices, texts, strict=True)
                ]
                texts = [
                    f"{t}[None, :]" if tile else t for t, tile in zip(texts, is_tile, strict=True)
                ]
        if mask:
            texts.append(f"mask={self.spread(all_of(mask), dims)}")
        return f"{array}[{', '.join(texts)}]"

    def is_raised(self, indices: Sequence[Node], dims: Dims) -> bool:
        """Several 1-D indices would form an outer product."""
        return len(dims) == 1 and sum(bool(self.dims(index)) for index in indices) > 1

    def _index(self, index: Node) -> str:
        is_plain = isinstance(index, Const) and index.value >= 0
        return literal(index.value) if isinstance(index, Const) and is_plain else self.text(index)

    def unimplied(
        self, conditions: Iterable[Node], indices: Sequence[Node], shape: Sequence[Node]
    ) -> list[Node]:
        """Those that an access does not test anyway."""
        tested = {apply("<", index, size) for index, size in zip(indices, shape, strict=True)}
        tested |= {apply("<=", ZERO, index) for index in indices}
        return [each for each in conditions if each not in tested]

    def prefetch(self, access: Read) -> None:
        if later := self.tiling.upcoming.get(access):
            array = self.parameters.array(later.array)
            self.line(f"prefetch({self.place(array, later.indices, [], self.dims(later))})")

    def _read(self, node: Read, mask: Sequence[Node], other: Const) -> str:
        self.prefetch(node)
        dims, array = self.dims(node), self.parameters.array(node.array)
        text = f"{self.place(array, node.indices, mask, dims)} else {literal(other.value)}"
        return (
            f"reshape({text}, {self.shape(dims)})" if self.is_raised(node.indices, dims) else text
        )

    def _masked_read(self, value: Node, conditions: Sequence[Node], other: Const) -> str | None:
        """A `where` around a read, as that read's own mask and padding."""
        read = (
            value.arguments[0] if isinstance(value, Apply) and value.function == "cast" else value
        )
        if not isinstance(read, Read) or self.dims(*conditions, read) != self.dims(read):
            return None
        mask = self.unimplied(conditions, read.indices, read.array.shape)
        if other.value != 0 or math.copysign(1, other.value) < 0:
            # Outside the array it must still give 0, unless the conditions leave that out.
            proves, pairs = self.domain.proves, zip(read.indices, read.array.shape, strict=True)
            is_inside = all(
                (apply("<=", ZERO, index) in conditions or proves(ZERO, index))
                and (apply("<", index, size) in conditions or proves(index, size, 1))
                for index, size in pairs
            )
            is_held = read is value or (
                read.dtype.is_float
                and read.dtype.bits >= 16
                and math.isinf(other.value)
                and value.dtype.is_float
            )
            if not (is_inside and is_held):
                return None
        elif not mask:
            return self.text(value)
        if self._uses[read] > 1 or self._uses[value] > 1:
            return None
        text = self._read(read, mask, other)
        return text if read is value else f"{value.dtype}({text})"


def literal(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case None:
            return "none"
        case str():
            return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
        case tuple():
            return f"[{', '.join(map(literal, value))}]"
    return str(value)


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
