"""Computes integers in fewer bits where they fit, so that a vector holds more of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from tilery.declared.affine import affine
from tilery.declared.graph import (
    TRUE,
    Apply,
    Const,
    Node,
    Read,
    Reduce,
    Scan,
    apply,
    cast,
    const,
    replace_part,
)
from tilery.scheduling.domain import Domain
from tilery.scheduling.nodes import minus
from tilery_compiler.ir.types import I16, I32, I64, U32, DType

_COMPARISONS = ("<", "<=", "==", "!=")
#: No result of these is larger than the largest operand.
_CHOOSING = ("minimum", "maximum", "where", "abs", "neg")
_DEEPEST = 64
_magnitudes: WeakKeyDictionary[Node, int] = WeakKeyDictionary()


def narrowed(node: Node, domain: Domain) -> Node | None:
    """The same number in a narrower type, or the same comparison of narrower operands."""
    if not (isinstance(node, Apply | Reduce) and node.is_loaded) or node.dtype.is_float:
        return None
    found = _sum(node, domain) or _arithmetic(node)
    return found or (None if domain.facts.is_gpu else _choice(node, domain))


def storage_type(value: Node) -> DType:
    """The narrowest that holds it."""
    if value.dtype not in (I32, I64):
        return value.dtype
    return next((x for x in (I16, I32) if _magnitude(value) <= x.limits[1]), value.dtype)


def _sum(node: Node, domain: Domain) -> Node | None:
    match node:
        case Reduce("sum", (Apply(dtype, "cast", (terms,)),), ranges) if dtype is I64:
            if terms.dtype.bits > 32 or terms.dtype.is_float:
                return None
            most = I32.limits[1] // max(_magnitude(terms), 1)
            share = int(most ** (1 / len(ranges))) if ranges[1:] else most
            if (count := _count(node)) is not None:
                fits = count <= most
            else:
                fits = share > 1 and all(domain.is_at_most(a, share) for a in node.binds)
            return replace_part(node, operands=(cast(terms, I32),)) if fits else None
    return None


def _arithmetic(node: Node) -> Node | None:
    """In i32, of what has come from it."""
    if not isinstance(node, Apply) or node.function not in (
        *_COMPARISONS,
        *_CHOOSING,
        *"+-*%",
        "//",
    ):
        return None
    count = int(node.function == "where")
    tests, operands = node.children[:count], node.children[count:]
    if any(x.dtype is not I64 or _magnitude(x) >= I32.limits[1] for x in operands):
        return None
    if any(isinstance(x, Apply) and not _is_cast(x) for x in operands):
        return None
    if _magnitude(node) >= I32.limits[1]:
        return None
    return apply(node.function, *tests, *(_low_bits(x, {}) for x in operands))


def _choice(node: Node, domain: Domain) -> Node | None:
    """A choice among widened bytes or shorts, made before they are widened."""
    match node:
        case Apply(dtype, "minimum" | "maximum" as function, operands) if dtype is I32:
            return apply(function, *narrow) if (narrow := _unwidened(operands)) else None
        case Apply(dtype, "where", (test, *choices)) if dtype is I32 and not test.is_loaded:
            return apply("where", test, *narrow) if (narrow := _unwidened(choices)) else None
        # Over no index it would give another identity.
        case Reduce("min" | "max", operands, ranges, guard) if node.dtype in (I32, I64):
            if guard is TRUE and all(domain.proves(x.start, x.stop, 1) for x in ranges):
                narrow = _unwidened(operands, node.dtype.bits)
                return replace_part(node, operands=narrow) if narrow else None
    return None


def _unwidened(values: Sequence[Node], bits: int = 32) -> tuple[Node, ...] | None:
    """All in one narrow type of integers, if they come from it."""
    found = list[Node]()
    for value in values:
        match value:
            case Apply(_, "cast", (x,)) if x.dtype.is_integer and x.dtype.bits < bits:
                found.append(x)
            case Const():
                found.append(value)
            case _:
                return None
    dtypes = {x.dtype for x in found if not isinstance(x, Const)}
    if len(dtypes) != 1:
        return None
    low, high = (dtype := dtypes.pop()).limits
    if not all(low <= x.value <= high for x in found if isinstance(x, Const)):
        return None
    return tuple(const(x.value, dtype) if isinstance(x, Const) else x for x in found)


def truncated(node: Node) -> Node:
    """An i64 as an i32, with as much of its arithmetic as can be done in i32."""
    low = _low_bits(node, {})
    is_computed = all(x.children and not _is_cast(x) for x in (node, low))
    # An explicit kernel would undo the wrapping of signed arithmetic that goes into an index.
    return cast(cast(low, U32), I32) if is_computed else low


def _low_bits(node: Node, done: dict[Node, Node]) -> Node:
    """Sums and products have the same low bits if they are computed in i32."""
    if node in done:
        return done[node]
    result = cast(node, I32)
    match node:
        case Const(_, value):
            result = const(I32.wrap(int(value)), I32)
        case Apply(_, "cast", (x,)) if not x.dtype.is_float:
            result = cast(x, I32)
        case Apply(_, "+" | "-" | "*" as function, operands) if node.is_loaded:
            result = apply(function, *(_low_bits(x, done) for x in operands))
        case Reduce("sum", (x,)) | Scan("sum", (x,)):
            result = replace_part(node, operands=(_low_bits(x, done),))
    done[node] = result
    return result


def _is_cast(node: Node) -> bool:
    return isinstance(node, Apply) and node.function == "cast"


def _count(node: Reduce) -> int | None:
    """Of its terms, if that is a constant."""
    lengths = [affine(minus(x.stop, x.start)).number for x in node.ranges]
    return None if None in lengths else math.prod(max(n or 0, 1) for n in lengths)


def _magnitude(node: Node) -> int:
    """No less than that of any value of an integer node."""
    if node not in _magnitudes:
        own = 2**64 if node.dtype.is_float else max(map(abs, node.dtype.limits))
        is_known = node.dtype.kind == "signed" and node.depth <= _DEEPEST
        _magnitudes[node] = min(own, _from_operands(node)) if is_known else own
    return _magnitudes[node]


def _from_operands(node: Node) -> int:
    match node:
        case Const(_, value):
            return abs(int(value))
        case Apply(_, function, operands) if function in (*_CHOOSING, "cast"):
            return max(map(_magnitude, operands))
        case Apply(_, "+" | "-" | "//" | "%", (x, y)):
            return _magnitude(x) + _magnitude(y)
        case Apply(_, "*", (x, y)):
            return _magnitude(x) * _magnitude(y)
        case Read(array) if array.stores and not any(store.adds for store in array.stores):
            return max(_magnitude(store.value) for store in array.stores)
        case Reduce("sum", (x,)) if count := _count(node):
            return count * _magnitude(x)
        case Reduce("min" | "max", (x,), ranges, guard) if guard is TRUE:
            if all((affine(minus(each.stop, each.start)).number or 0) > 0 for each in ranges):
                return _magnitude(x)
    return 2**64
