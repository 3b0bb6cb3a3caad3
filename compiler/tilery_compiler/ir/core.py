"""The nodes of the IR.

A function is one block of ops. An op may hold regions, blocks that see every value defined before
the op; what a region defines leaves it only through the region's `results`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import UnionType
from typing import Any, TypeAlias

from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.types import Array, DType, Element, Pointer, Shape, Type

Number: TypeAlias = bool | int | float
#: By name, the class of each attribute's values, or all the words that it may hold. A `tuple` holds
#: integers. A class that the IR's text has no literal for is written with `str`, and read with its
#: `parse(text, shape)`.
Attributes: TypeAlias = Mapping[str, type | UnionType | tuple[str, ...]]
#: For one axis of an op's result, the axis of each operand whose lanes run along it one for one.
#: None stands for an operand that every place along the axis needs whole.
Origins: TypeAlias = Sequence[int | None]


class InvalidIR(Exception):
    """An op breaks its typing rule. Front ends check first, so users see this only for saved IR."""


class Effect(enum.IntEnum):
    """What an op does beside giving results. Pure ops never trap, so they may be speculated."""

    PURE = 0
    READ = 1
    #: Writes through its first operand.
    WRITE = 2
    #: Keeps its place among all accesses; an atomic also writes through its first operand.
    ORDERED = 3


@dataclass(frozen=True, eq=False, repr=False)
class OpDef:
    """All that the compiler knows about one kind of op."""

    name: str
    doc: str
    #: The operands' names, between spaces. A last `*name` stands for any number more.
    operands: str
    #: The result types of an op that has the declared parts. Raises `InvalidIR`.
    infer: Callable[[Operation], Sequence[Type]]
    #: The result, given the op and its operands as arrays. None if it takes memory or regions.
    evaluate: Callable[[Operation, Sequence[Array]], Array] | None = None
    attributes: Attributes = field(default_factory=dict)
    optional: Attributes = field(default_factory=dict)
    regions: int = 0
    #: The `Origins` of each axis of the result or, without one, of the lanes that the op works on.
    #: None for an axis along which it moves or combines lanes.
    axes: Callable[[Operation], Sequence[Origins | None]] | None = None
    effect: Effect = Effect.PURE
    #: Each lane of the result depends on the same lane of the operands alone.
    elementwise: bool = False
    commutative: bool = False
    #: A back end's result may differ from that of `evaluate` in the last places.
    approximated: bool = False
    #: It can make an infinity or a NaN of an ordinary last operand, as `log` does of 0.
    singular: bool = False
    #: The value that leaves the other operand as it is.
    identity: Callable[[DType], Number] | None = None
    #: The lowest and the highest result, where no operand decides them.
    bounds: Callable[[Operation], tuple[int, int]] | None = None
    #: Roughly the machine instructions that a vector of lanes takes.
    cost: int = 1
    #: The LLVM instruction or intrinsic, by the operands' kind, where one has just this meaning.
    llvm: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        assert self.name not in OP_DEFS, f"{self.name} is defined twice"
        OP_DEFS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], OpDef], tuple[str]]:
        return _op_named, (self.name,)

    @cached_property
    def places(self) -> dict[str, int]:
        """Of the operands that every such op has."""
        return {name: place for place, name in enumerate(self.operands.split()) if name[0] != "*"}


OP_DEFS: dict[str, OpDef] = {}


def _op_named(name: str) -> OpDef:
    return OP_DEFS[name]


@dataclass(frozen=True, eq=False)
class Dialect:
    """What a back end's stage adds to the IR: ops that are named `name.op`, and attributes."""

    name: str
    #: By the op that may have them. Those under None may be on any.
    attributes: Mapping[OpDef | None, Attributes] = field(default_factory=dict)
    #: Today's names for the ops and attributes that version 1 of the text called otherwise.
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: Gives an op of version 1 today's operands, and returns any ops that make them.
    migrate: Callable[[Operation], list[Operation]] = lambda _: []


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A result of `op`, or a parameter of a block. `name` is the user's, for display only."""

    type: Type
    op: Operation | None = None
    name: str | None = None

    def __repr__(self) -> str:
        return f"<{self.name or (self.op.kind if self.op else 'parameter')}: {self.type}>"

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def element(self) -> Element:
        return self.type.element

    @property
    def dtype(self) -> DType:
        """The element type of a value that is known to hold numbers."""
        assert isinstance(self.type.element, DType), f"{self} holds pointers"
        return self.type.element

    @property
    def pointee(self) -> DType:
        assert isinstance(self.type.element, Pointer), f"{self} holds numbers"
        return self.type.element.pointee


@dataclass(eq=False, slots=True)
class Operation:
    kind: OpDef
    args: list[Value]
    attrs: dict[str, Any]
    span: Span = field(repr=False)
    regions: list[Block] = field(default_factory=list, repr=False)
    results: list[Value] = field(default_factory=list)

    def __getitem__(self, operand: str) -> Value:
        return self.args[self.kind.places[operand]]

    def __setitem__(self, operand: str, value: Value) -> None:
        self.args[self.kind.places[operand]] = value

    @property
    def rest(self) -> list[Value]:
        """The operands after the named ones."""
        return self.args[len(self.kind.places) :]

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def walk(self) -> Iterator[Operation]:
        """This op, then those within it."""
        yield self
        for region in self.regions:
            yield from region.walk()

    @property
    def effect(self) -> Effect:
        """The strongest effect of this op and those within it."""
        return max(op.kind.effect for op in self.walk()) if self.regions else self.kind.effect


@dataclass(eq=False, slots=True)
class Block:
    params: list[Value] = field(default_factory=list)
    ops: list[Operation] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Operation]:
        """Every op at any depth, in program order."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(frozen=True)
class Promise:
    """What every launch guarantees about one argument."""

    #: Divides an integer, or a pointer's address in bytes.
    multiple_of: int = 1
    low: int | None = None
    high: int | None = None
    #: The memory behind this pointer is not written through another argument, and if it is
    #: written through this one, no other argument reaches it.
    distinct: bool = False

    @property
    def is_fixed(self) -> bool:
        return self.low is not None and self.low == self.high

    def implies(self, other: Promise) -> bool:
        return (
            self.multiple_of % other.multiple_of == 0
            and self.distinct >= other.distinct
            and (other.low is None or (self.low is not None and self.low >= other.low))
            and (other.high is None or (self.high is not None and self.high <= other.high))
        )


@dataclass(eq=False)
class Function:
    """A kernel: what one program of the grid does. Its parameters are scalars."""

    name: str
    body: Block
    promises: dict[Value, Promise] = field(default_factory=dict)
    dialect: Dialect | None = None

    @property
    def params(self) -> list[Value]:
        return self.body.params
