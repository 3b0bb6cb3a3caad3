"""Native code's view of Python objects and C structures."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64, c_void_p
from typing import Any, get_type_hints

from tilery.launch.native.records import MOST_SLOTS, MOST_WORDS
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.llvm.host import HostEmitter

#: Every object starts with a header, whose last word is its type.
HEADER = ("header", ctypes.c_char * object.__basicsize__)


class NativeFrame(ctypes.Structure):
    """One call's state. The arrays in the slots from `passed` up to `slots` are its to release."""

    _fields_ = (
        ("passed", c_int64),
        ("slots", c_int64),
        ("objects", c_void_p * MOST_SLOTS),
        ("addresses", c_int64 * MOST_SLOTS),
        # First the fingerprint, then the launch records.
        ("words", c_int64 * MOST_WORDS),
    )


class ObjectEmitter(HostEmitter):
    def parameters(self, *names: str) -> list[Reg]:
        return [self.named(f"%{name}", "ptr") for name in names]

    def symbol(self, name: str) -> Reg:
        """The address of one of CPython's own objects. Only Windows heeds `dllimport`."""
        self.declarations[name] = f"@{name} = external dllimport global i8\n"
        return self.named(f"@{name}", "ptr")

    def text(self, letters: bytes) -> Reg:
        """The address of a C string."""
        name, size = f"text.{letters.decode()}", len(letters) + 1
        self.declarations[name] = f'@{name} = constant [{size} x i8] c"{letters.decode()}\\00"\n'
        return self.named(f"@{name}", "ptr")

    def function(self, name: str, result: str, *args: Reg | int) -> Reg:
        """Calls another function of this module."""
        return self.call(self.named(f"@{name}", "ptr"), result, *args)

    def leave_if(self, condition: Reg, result: Reg) -> None:
        with self.when(condition, rarely=True):
            self.leave(f"ret {result}")

    @property
    def no(self) -> Reg:
        return self.const(0, "i1")

    @property
    def none(self) -> Reg:
        return self.symbol("_Py_NoneStruct")

    def word(self, base: Reg, index: Reg | int, element: str = "i64") -> Reg:
        return self.load(self.address(base, index, 8), element)

    def set_word(self, base: Reg, index: Reg | int, value: Reg) -> None:
        self.store(self.address(base, index, 8), value)

    def type_of(self, value: Reg) -> Reg:
        return self.load(self.address(value, object.__basicsize__ - 8), "ptr")

    def has_type(self, value: Reg, name: str) -> Reg:
        return self.type_of(value).eq(self.symbol(f"Py{name}_Type"))

    def length(self, sequence: Reg) -> Reg:
        """Of a tuple, a list or bytes."""
        return self.load(self.address(sequence, object.__basicsize__), "i64")

    def contents(self, value: Reg) -> Reg:
        """Of bytes."""
        return self.address(value, bytes.__basicsize__ - 1)

    def item(self, items: Reg, index: Reg | int) -> Reg:
        """Of a tuple. The reference is borrowed."""
        return self.word(self.address(items, tuple.__basicsize__), index, "ptr")

    def integer(self, value: Reg) -> Reg:
        """Of an `int` that is known to fit."""
        return self.c("PyLong_AsSsize_t", "i64")(value)

    def checked_integer(self, value: Reg) -> tuple[Reg, Reg]:
        """Of anything with `__index__`, and whether it fits."""
        overflow = self.allocate("i32")
        number = self.c("PyLong_AsLongLongAndOverflow", "i64")(value, overflow)
        return number, self.load(overflow, "i32").eq(0)

    def invoke(self, function: Reg, argument: Reg | None = None) -> Reg:
        """A new reference, or null if it raised."""
        if argument is None:
            return self.c("PyObject_CallNoArgs", "ptr")(function)
        return self.c("PyObject_CallOneArg", "ptr")(function, argument)

    def retain(self, value: Reg) -> Reg:
        self.c("Py_IncRef", "void")(value)
        return value

    def release(self, value: Reg) -> Reg:
        """Takes null too. What it gives is good only for comparing."""
        self.c("Py_DecRef", "void")(value)
        return value

    @contextmanager
    def without_gil(self) -> Iterator[None]:
        state = self.c("PyEval_SaveThread", "ptr")()
        yield
        self.c("PyEval_RestoreThread", "void")(state)

    @contextmanager
    def each(self, records: Reg, kind: Any) -> Iterator[TupleFields]:
        with self.loop(0, self.length(records)) as index:
            yield TupleFields(self, kind, self.item(records, index))


class TupleFields:
    """A named tuple that lies at `base`. Its `int` fields are read as numbers."""

    def __init__(self, emitter: ObjectEmitter, kind: Any, base: Reg) -> None:
        self._emitter, self._kind, self.base = emitter, kind, base

    def __getitem__(self, name: str) -> Reg:
        item = self._emitter.item(self.base, self._kind._fields.index(name))
        return self._emitter.integer(item) if get_type_hints(self._kind)[name] is int else item

    def pointer(self, name: str) -> Reg:
        return self[name].to("inttoptr", "ptr")
