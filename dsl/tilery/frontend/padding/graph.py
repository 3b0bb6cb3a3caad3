"""Where each value of a function is defined, and what it is computed from."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Block, Effect, Function, Number, OpDef, Operation, Value
from tilery_compiler.ir.types import DType, Shape, long_axes

Method = TypeVar("Method", bound=Callable[..., Any])
#: How many calls of `memoized` methods may be open at once.
_DEPTH = 40
_stack = threading.local()
_NONE: dict[Hashable, Any] = {}


class _TooDeep(Exception):
    pass


def memoized(method: Method) -> Method:
    """For a recursion along definitions, which unrolled code takes past Python's stack.

    A call that is too deep is made first, from the outermost one, which then starts again.
    """

    name = f"_{method.__name__}_answers"

    def answer(self: Any, *key: Hashable) -> Any:
        known = vars(self).setdefault(name, {})
        if key not in known:
            if _stack.depth > _DEPTH:
                raise _TooDeep(partial(answer, self, *key))
            _stack.depth += 1
            try:
                known[key] = method(self, *key)
            finally:
                _stack.depth -= 1
        return known[key]

    @wraps(method)
    def call(self: Any, *key: Hashable) -> Any:
        if (found := vars(self).get(name, _NONE).get(key, _NONE)) is not _NONE:
            return found
        if vars(_stack).setdefault("depth", 0):
            return answer(self, *key)
        pending = [partial(answer, self, *key)]
        while pending:
            try:
                result = pending[-1]()
                pending.pop()
            except _TooDeep as deeper:
                pending.append(deeper.args[0])
        return result

    return cast(Method, call)


class Carry(NamedTuple):
    loop: Operation
    first: Value
    param: Value
    following: Value
    result: Value


class Trip(NamedTuple):
    """The ops of one trip of a loop, or of one program along an axis of the grid."""

    ops: frozenset[Operation]
    loop: Operation | None = None
    #: For a program, the values that may be others in its neighbour.
    own: frozenset[Value] | None = None

    @property
    def is_unrolled(self) -> bool:
        return self.loop is None and self.own is None


class DataFlow:
    def __init__(self, function: Function) -> None:
        self.function = function
        #: The ops that it began with, each with its place in their order.
        self.ops = {op: place for place, op in enumerate(function.body.walk())}
        self.blocks: dict[Operation | Value, Block] = {}
        self.owners: dict[Block, Operation] = {}
        self.users: defaultdict[Value, list[Operation]] = defaultdict(list)
        #: For the ops that spell out an access's bounds, that access.
        self.drafted_for: dict[Operation, Operation] = {}
        self.note(function.body)
        results = (result for op in self.ops for result in op.results)
        params = (param for block in self.owners for param in block.params)
        self._targets: defaultdict[Value, list[Value]] = defaultdict(list)
        for value in (*results, *params):
            for source in self.sources(value):
                self._targets[source].append(value)

    def note(self, block: Block, added: Iterable[Operation] | None = None) -> None:
        self.blocks.update(dict.fromkeys(block.params, block))
        for op in block.ops if added is None else added:
            self.blocks.update(dict.fromkeys((op, *op.results), block))
            for value in (*op.args, *(each for region in op.regions for each in region.results)):
                self.users[value].append(op)
            for region in op.regions:
                self.owners[region] = op
                self.note(region)

    def maker(self, value: Value) -> Operation | None:
        """The op that gives `value`, or that has it as a region's parameter."""
        return value.op or self.owners.get(self.blocks[value])

    def carry(self, value: Value) -> Carry | None:
        """If `value` is what a loop carries, within it or after it."""
        if (loop := self.maker(value)) is not None and loop.kind in ops.LOOPS:
            for first, param, following, result in ops.carried(loop):
                if value in (param, result):
                    return Carry(loop, first, param, following, result)
        return None

    def sources(self, value: Value) -> list[Value]:
        if carry := self.carry(value):
            return [carry.first, carry.following]
        if (op := value.op) is None or op.kind in ops.LOOPS:
            return []
        return [*op.args, *yielded(value)] if op.kind in (ops.IF, ops.CALL) else op.args

    def after(self, values: Iterable[Value]) -> set[Value]:
        """Those, and all that were computed from them when the graph was made."""
        return reachable(values, self._targets.__getitem__)

    @memoized
    def trip(self, loop: Operation) -> Trip:
        return Trip(frozenset(loop.regions[0].walk()), loop)

    def programs(self) -> list[Trip]:
        """One for each axis of the grid that the kernel asks about."""

        def targets(value: Value) -> list[Value]:
            loops = (op for op in self.users[value] if op.kind is ops.FOR and value in op.args[:3])
            return [*self._targets[value], *(op.regions[0].params[0] for op in loops)]

        ids = defaultdict(list)
        for op in (op for op in self.ops if op.kind is ops.PROGRAM_ID):
            ids[op.attrs["axis"]].append(op.result)
        owns = (frozenset(reachable(each, targets)) for each in ids.values())
        return [Trip(frozenset(self.ops), own=own) for own in owns]

    def around(self, op: Operation) -> Iterator[tuple[Operation, Block]]:
        """The ops that it stands in, from the inside out, each with that region."""
        while owner := self.owners.get(block := self.blocks[op]):
            yield (op := owner), block

    @memoized
    def varies(self, value: Value, trip: Trip) -> bool:
        """Unless `value` is from before the loop, or is pure arithmetic on such values."""
        op = self.maker(value)
        if trip.own is not None:
            is_added = op not in self.ops
            return value in trip.own or (
                is_added and any(self.varies(source, trip) for source in self.sources(value))
            )
        if op is None or op is trip.loop:
            return op is not None
        if trip.loop is None and self.drafted_for.get(op) in trip.ops:
            return True
        if op.kind is not ops.CALL and op in trip.ops:
            if op.regions or op.kind.effect is not Effect.PURE or trip.loop is None:
                return True
        elif op.kind is not ops.CALL and op in self.ops:
            return False
        return any(self.varies(source, trip) for source in self.sources(value))


def addresses_of(access: Operation) -> list[Value]:
    return access.rest if access.kind in ops.INDEXED else [access["pointers"]]


def array_of(access: Operation) -> Value:
    pointer = access.args[0]
    while pointer.op is not None and pointer.op.args:
        pointer = pointer.op.args[0]
    return pointer


def indexed(access: Operation) -> Operation:
    """The op that has its indices: an atomic takes pointers that were made from them."""
    op = access.args[0].op
    while op is not None and op.kind in (ops.BROADCAST, ops.RESHAPE):
        op = op.args[0].op
    return op if op is not None and op.kind is ops.ADDRESS else access


def identity(kind: OpDef, dtype: DType) -> Number | None:
    """What a lane holds so as to take no part."""
    if dtype.is_float and kind in (ops.MIN, ops.MAX):
        return math.inf if kind is ops.MIN else -math.inf
    return kind.identity(dtype) if kind.identity else None


def yielded(result: Value) -> list[Value]:
    """What each region of an `if` or a `call` gives for one of its results."""
    assert result.op is not None
    return [region.results[result.op.results.index(result)] for region in result.op.regions]


def axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The least runs of long axes that a reshape turns into one another."""
    groups, before, after = [], long_axes(old), long_axes(new)
    while before:
        sources, targets = [before.pop(0)], [after.pop(0)]
        while excess := math.prod(old[a] for a in sources) - math.prod(new[a] for a in targets):
            if excess > 0:
                targets.append(after.pop(0))
            else:
                sources.append(before.pop(0))
        groups.append((sources, targets))
    return groups
