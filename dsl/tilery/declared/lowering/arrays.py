"""The arrays of a declared kernel, and their elements, as the walker sees them."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, ClassVar

from tilery.declared.building import accesses
from tilery.declared.lowering.arithmetic import (
    addend,
    common_type,
    is_float,
    like,
    meet,
    typed,
    where,
)
from tilery.declared.lowering.deferring import defer, lowering
from tilery.frontend.lowering.expressions import index_nodes
from tilery.frontend.lowering.state import Lowering
from tilery.frontend.nodes import IndexKeyword, walk_own
from tilery.language import borders, dtypes
from tilery.language.context import error
from tilery.language.places import ArrayParameter, Place
from tilery.language.semantic import convert, is_untyped, of_kind, to_tensor
from tilery.language.values import Operand, is_number, tensor
from tilery_compiler.diagnostics import did_you_mean
from tilery_compiler.ir.types import BOOL, F64, I64, DType


@dataclass(frozen=True, eq=False, repr=False)
class DeclaredArray(ArrayParameter):
    """A parameter. Its `base` has the type of an element, and stands for the whole array."""

    _varying: ClassVar[tuple[str, ...]] = ()

    @property
    def dtype(self) -> dtypes.dtype:
        return self.base.dtype

    def _fixed(self) -> tuple[Any, ...]:
        return (self.base.handle,)

    def _attribute(self, name: str) -> Any:
        if name == "strides":
            message = "arrays have no strides in a declared kernel, whose result they never change"
            raise error("explicit-only", message, "index the array")
        return super()._attribute(name)

    def at(
        self,
        indices: Sequence[Operand],
        mask: Operand = None,
        border: object = None,
        unchecked: object = (),
    ) -> Place:
        if unchecked != ():
            message = "a declared kernel leaves out a bounds test wherever it can prove it needless"
            raise error("explicit-only", message, "drop `unchecked`")
        if mask is not None:
            mask = of_kind(mask, ("bool",), "a mask", "compare it, as in `x != 0`")
        return Elements(self, (), self._checked(indices), mask, border=borders.mode_of(border))


@dataclass(frozen=True, eq=False, repr=False)
class LocalArray(DeclaredArray):
    """Each store gives it a new `base`, so branches and loops treat it as they do a variable."""

    _varying = ("base",)
    #: Whether nothing has been stored yet, so that it has no type.
    is_new: bool = False

    def __repr__(self) -> str:
        return f"a local array {self.base._element}[{', '.join('?' * len(self.shape))}]"

    def _fixed(self) -> tuple[Any, ...]:
        return (len(self.shape),)

    def _attribute(self, name: str) -> Any:
        if name == "shape" and not self.is_new:
            return tuple(defer(accesses.local_shape, [self.base], [I64] * len(self.shape)))
        if name == "shape":
            message = f"`{self.name}` has no end to count back from before its first store"
            raise error("bad-index", message, "the element at -1 is written `0 - 1`")
        return super()._attribute(name)


def stored_array(low: Lowering, target: ast.Subscript) -> Any:
    """What a store goes to. To a new name, that is a new local array."""
    if not isinstance(target.value, ast.Name):
        if isinstance(subject := low.evaluate(target.value), LocalArray):
            hint = "give it a name first"
            raise low.error_at(target, "bad-assignment", "a local array is stored to by name", hint)
        return subject
    name, frame = target.value.id, low.frame
    if name not in frame.variables:
        _require_read(low, target.value)
        rank = sum(not isinstance(index, IndexKeyword) for index in index_nodes(target))
        return LocalArray(convert(0, BOOL), (None,) * rank, (), "local", name, is_new=True)
    if not isinstance(subject := frame.variables[name], LocalArray):
        return subject
    if any(name == parameter.arg for parameter in frame.definition.node.args.args):
        message = f"a helper cannot store to `{name}`, which is its caller's local array"
        hint = "store to a new name, and return that"
        raise low.error_at(target, "bad-assignment", message, hint)
    return replace(subject, name=name)


@lru_cache(maxsize=16)
def _names_read(function: ast.FunctionDef) -> set[str]:
    nodes = [node for statement in function.body for node in walk_own(statement)]
    stores = (x for x in nodes if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store))
    stored = {store.value for store in stores}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in stored}


def _require_read(low: Lowering, name: ast.Name) -> None:
    """A local array that nothing reads is most likely a misspelt output."""
    if name.id not in _names_read(low.frame.definition.node):
        arrays = [n for n, x in low.frame.variables.items() if isinstance(x, DeclaredArray)]
        hint = did_you_mean(name.id, arrays) or f"a result is a parameter: `out {name.id}: ...`"
        message = f"`{name.id}` is no parameter, and nothing reads it as a local array"
        raise low.error_at(name, "unknown-name", message, hint)


@dataclass(frozen=True, eq=False)
class Elements(Place):
    subject: DeclaredArray
    border: str | None = None

    @property
    def pointee(self) -> DType:
        return self.subject.base.handle.dtype

    def _read(self) -> tuple[tensor, tensor]:
        array = self.subject
        if array.access == "out":
            hint = "keep the value in a variable or a local array, or declare the array `inout`"
            raise error("read-of-output", f"`{array.name}` is `out`, so it cannot be read", hint)
        if isinstance(array, LocalArray) and array.is_new:
            hint = "store to it with `=` first"
            raise error("unknown-name", f"`{array.name}` has no value to update", hint)
        build = partial(accesses.read, border=self.border)
        value, inside = defer(build, [array.base, *self.indices], [self.pointee, BOOL])
        return like(array.base, value), inside

    def read(self, padding: Operand = None, *, volatile: bool = False) -> tensor:
        value, _ = self._read()
        return value if self.mask is None else where(self.mask, value, False)

    def read_or(self, padding: Operand) -> tensor:
        value, inside = self._read()
        return where(inside if self.mask is None else inside & self.mask, value, padding)

    def write(self, value: Operand) -> None:
        array = self.subject
        if not isinstance(array, LocalArray):
            value = convert(value, self.pointee)
        elif array.is_new:
            value = meet(value, keeps_bools=True)[0] if is_number(value) else to_tensor(value)
        elif not _is_alike(value, array.base):
            value = typed(value, *common_type([array.base, value], keeps_bools=True))
        self._store(value, adds=False)

    def add(self, value: Operand, *, negated: bool) -> None:
        array = self.subject
        value = typed(value, *common_type([array.base, value]))
        if isinstance(array, LocalArray):
            value = addend(value)
        elif is_float(value) and self.pointee.is_integer and self.pointee.bits >= 32:
            value = convert(value, F64)  # An f32 would drop digits of the element.
        self._store(like(value, -value) if negated else value, adds=True)

    def _store(self, value: tensor, *, adds: bool) -> None:
        self._require_writable()
        array, dtype = self.subject, value.handle.dtype
        build, base = partial(accesses.store, adds=adds), array.base
        rest = [value, convert(True, BOOL) if self.mask is None else self.mask, *self.indices]
        if not isinstance(array, LocalArray):
            defer(build, [base, *rest], [])
            return
        if array.is_new:
            make = partial(accesses.new_local, name=array.name, dtype=dtype, rank=len(array.shape))
            (base,) = defer(make, [], [dtype])
        (base,) = defer(build, [base, *rest], [dtype])
        lowering().frame.variables[array.name] = replace(
            array, base=like(value, base), is_new=False
        )


def _is_alike(x: Operand, y: tensor) -> bool:
    return isinstance(x, tensor) and (x._element, is_untyped(x)) == (y._element, is_untyped(y))
