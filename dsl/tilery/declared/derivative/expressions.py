"""Writes values as the text of a declared kernel, with a variable for each that is shared."""

from __future__ import annotations

import json
import keyword
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from tilery.declared.affine import affine
from tilery.declared.derivative.space import Space
from tilery.declared.graph import (
    BORDERS,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Array,
    Axis,
    Combiner,
    Const,
    Node,
    Read,
    Reduce,
    Scalar,
    Scan,
    Variable,
    apply,
    nodes_in,
)
from tilery.declared.lowering import combining
from tilery.declared.softmax import peak_of_logsumexp, peak_of_softmax
from tilery.frontend.tile_names import tile_names
from tilery_compiler.ir.types import F32

#: How tightly each operator binds.
_LEVELS = {
    **dict.fromkeys(("<", "<=", "==", "!="), 1), "|": 2, "^": 3, "&": 4, "<<": 5, ">>": 5,
    "+": 6, "-": 6, "*": 7, "/": 7, "//": 7, "%": 7, "normalized": 7,
}  # fmt: skip
_UNARY, _ATOM = 8, 9
#: An expression gets a variable if it has more characters, or if it is shared and not short.
_LONGEST, _SHORT = 56, 20
_WORDS = ("axis", "const", "false", "fn", "inf", "inout", "kernel", "nan", "none", "out", "true")
_STEMS: dict[object, str] = {"sum": "total", "max": "peak", "min": "least", "prod": "product"}

Text = tuple[str, int]


class VariableNames:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*taken, *_WORDS, *keyword.kwlist, *tile_names(), *combining.FUNCTIONS}

    def fresh(self, stem: str, first: int = 1) -> str:
        stem = stem if stem.isidentifier() else "v"
        names = (stem + (str(n) if n != 1 else "") for n in count(first))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name


class Writer:
    """Gives the text of values, and adds the statements that they need to `lines`."""

    def __init__(
        self, space: Space, names: VariableNames, parameters: Iterable[str], file: VariableNames
    ) -> None:
        """`file` names the helpers, which all kernels share."""
        self._file = file
        self._space, self.names, self._parameters = space, names, {*parameters}
        self.lines: list[str] = []
        #: The declarations of the axes that need no statement before them.
        self.axes: list[str] = []
        self.helpers: list[str] = []
        #: The scalars and sizes that the text uses.
        self.scalars: dict[str, None] = {}
        #: The names of arrays, where they are not their own.
        self.arrays: dict[Array, str] = {}
        #: Those whose extent in the text is just their shape.
        self.exact: set[Array] = set()
        self.known: dict[Node, str] = {}
        self._uses = Counter[Node]()

    def count_uses(self, parts: Iterable[object]) -> None:
        pending = list(nodes_in(parts))
        while pending:
            self._uses[node := pending.pop()] += 1
            if self._uses[node] == 1:
                peak = peak_of_softmax(node) or peak_of_logsumexp(node)
                pending += (peak or node).children

    def __call__(self, node: Node, level: int = 0) -> str:
        if node in self.known:
            return self.known[node]
        text, own = self._text(node)
        is_short = isinstance(node, Read) or (not node.is_loaded and len(text) < _SHORT)
        is_shared = self._uses[node] > 1 and not is_short
        if node.children and (is_shared or (len(text) > _LONGEST and level)):
            return self.named(node, text)
        return text if own >= level else f"({text})"

    def named(self, node: Node, text: str | None = None) -> str:
        text = text or self(node)
        if node not in self.known:
            stem = _STEMS.get(node.kind) if isinstance(node, Reduce) else None
            stem = "weights" if peak_of_softmax(node) else stem
            self.known[node] = self.names.fresh(stem) if stem else self.names.fresh("v", 2)
            self.lines.append(f"{self.known[node]} = {text}")
        return self.known[node]

    def index(self, node: Node) -> str:
        """A negative literal would count from the end."""
        if isinstance(node, Const):
            return str(node.value) if node.value >= 0 else f"0 - {-node.value}"
        return self(node, 1)

    def _text(self, node: Node) -> Text:
        if peak := peak_of_softmax(node):
            return self._along("softmax", peak), _ATOM
        if peak := peak_of_logsumexp(node):
            return self._along("logsumexp", peak), _ATOM
        match node:
            case Const(dtype):
                text = _literal(node)
                return text if dtype.kind == "bool" else f"{dtype}({text})", _ATOM
            case Scalar(_, name):
                self.scalars[name] = None
                return name, _ATOM
            case Axis():
                return self._declared(node), _ATOM
            case Read():
                return self._read(node), _ATOM
            case Reduce() | Scan():
                return self._combined(node), _ATOM
        assert isinstance(node, Apply)
        return self._applied(node)

    def _declared(self, axis: Axis) -> str:
        _, start, stop = self._space.ranges[axis]
        if start is ZERO:
            bounds = f"< {self._operands([stop, axis], [_LEVELS['+']])[0]}"
        else:
            bounds = f"in range({', '.join(self._operands([start, stop, axis], [1, 1]))})"
        self.known[axis] = name = self.names.fresh(axis.name)
        if self._space.is_box([axis]) and not any(word in bounds for word in self.variables()):
            self.axes.append(f"{name} {bounds}")
        else:
            self.lines.append(f"axis {name} {bounds}")
        return name

    def variables(self) -> Iterator[str]:
        return (name for node, name in self.known.items() if node.children and not node.axes)

    def _read(self, node: Read) -> str:
        array, indices, border = node.array, list(node.indices), []
        modes = {x.function for x in indices if isinstance(x, Apply) and x.function in BORDERS}
        if len(modes) == 1 and (array.role != "local" or array in self.exact):
            (mode,), plain = modes, []
            for index, size in zip(indices, array.shape, strict=True):
                if index.children and index is apply(mode, index.children[0], size):
                    plain.append(index.children[0])
                elif self._space.within(index, ZERO, size) is TRUE:
                    plain.append(index)
            if len(plain) == len(indices):
                indices, border = plain, [f'border="{BORDERS[mode]}"']
        name = self.arrays.get(array, array.name)
        return f"{name}[{', '.join([*map(self.index, indices), *border])}]"

    def _along(self, function: str, node: Reduce | Scan, *more: str) -> str:
        axes, operands = [self(axis) for axis in node.binds], [self(x, 1) for x in node.operands]
        listed = (x[0] if len(x) == 1 else f"[{', '.join(x)}]" for x in (operands, axes))
        return f"{function}({', '.join([*listed, *more])})"

    def _combined(self, node: Reduce | Scan) -> str:
        is_scan = isinstance(node, Scan)
        more = ["reverse=true"] if isinstance(node, Scan) and node.is_reversed else []
        if isinstance(node.kind, str):
            return self._along("cum" * is_scan + node.kind, node, *more)
        function = "associative_scan" if is_scan else "reduce"
        text = self._along(function, node, self._helper(node.kind), *more)
        return f"{text}[{node.item}]" if len(node.operands) > 1 else text

    def _helper(self, combiner: Combiner) -> str:
        body, name = Writer(self._space, self.names, (), self._file), self._file.fresh("combine")
        parameters: Sequence[Variable] = combiner.parameters
        body.known = {parameter: self.names.fresh("part") for parameter in parameters}
        head = f"fn {name}({', '.join(body.known.values())}) {{"
        results = ", ".join(map(body, combiner.results))
        self.helpers.append("\n".join([head, *body.lines, f"return {results}", "}"]))
        return name

    def _operands(self, nodes: Sequence[Node], levels: Sequence[int]) -> list[str]:
        """A number is bare beside a value that gives it its type."""
        types = {x.dtype for x in nodes if not isinstance(x, Const)}
        texts = []
        for node, level in zip(nodes, levels, strict=False):
            is_bare = isinstance(node, Const) and node.dtype in types
            texts.append(_literal(node) if is_bare else self(node, level))  # type: ignore[arg-type]
        return texts

    def _applied(self, node: Apply) -> Text:
        function, operands = node.function, node.children
        match function, operands:
            case "+", (x, Const(dtype, value)) if -(2**31) < value < 0:
                function, operands = "-", (x, Const(dtype, -value))
            case "*", (x, Const(_, -1)):
                function, operands = "neg", (x,)
        if level := _LEVELS.get(function):
            # Comparisons do not chain, and conditions read better in brackets.
            left = _LEVELS["+"] if level == 1 else level
            one, other = self._operands(operands, (left, max(left, level + 1)))
            return f"{one} {function.replace('normalized', '*')} {other}", level
        if function in BORDERS:
            return self._applied(_bordered(function, *operands))
        match function:
            case "neg" | "~":
                return function.replace("neg", "-") + self(operands[0], _ATOM), _UNARY
            case "**":
                return f"pow({', '.join(self._operands(operands, (1, 1)))})", _ATOM
            case "cast":
                return f"{node.dtype}({self(operands[0], 1)})", _ATOM
            case "bitcast":
                return f"cast({self(operands[0], 1)}, {node.dtype}, bitcast=true)", _ATOM
        texts = iter(self._operands(operands, [1] * len(operands)))
        given = [next(texts) if isinstance(x, Node) else _constant(x) for x in node.arguments]
        if function in self._parameters and hasattr(tile_names()["libdevice"], function):
            function = f"libdevice.{function}"
        return f"{function}({', '.join(given)})" + f"[{node.item}]" * (node.item is not None), _ATOM


def _literal(node: Const) -> str:
    if node.dtype is F32 and math.isfinite(node.value) and abs(node.value) < 1e38:
        return repr(float(str(np.float32(node.value))))
    return _constant(node.value)


def _constant(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else str(value).lower()


def _bordered(function: str, index: Node, size: Node) -> Any:
    last = (affine(size) - 1).node
    if function == "clamped":
        return apply("minimum", apply("maximum", index, ZERO), last)
    if function == "wrapped":
        return apply("%", index, size)
    period = apply("maximum", (affine(last) * 2).node, ONE)
    return apply("minimum", place := apply("%", index, period), apply("-", period, place))
