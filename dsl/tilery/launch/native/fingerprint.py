"""Writes the code that takes a call's fingerprint: the key of keys.py, as 64-bit words.

Python checks at each call how the arrays overlap, so here that is part of the key too. What is
neither an array nor a number counts by its address.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable
from ctypes import c_int32, c_int64, c_void_p
from functools import partial, reduce

from tilery.arrays.dlpack import CPU, CUDA, DLTensor
from tilery.arrays.kinds import ArrayKey
from tilery.launch.keys import DIVISORS, integer_facts
from tilery.launch.native.addresses import LEADING_WORDS
from tilery.launch.native.objects import HEADER, NativeFrame, ObjectEmitter, TupleFields
from tilery.launch.native.records import (
    MOST_SLOTS,
    MOST_WORDS,
    NUMPY_FLOATS,
    NUMPY_INTEGERS,
    ShortcutTable,
    Torch,
)
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.host import Fields

#: The most words that an argument takes, beside those of its shape, strides and overlaps.
_WORDS_AN_ARGUMENT = 6


class _Tag(enum.IntEnum):
    """Starts each part, so that no two calls read alike."""

    OBJECT = 0
    INTEGER = 1
    FLOAT = 2
    UNREAD_INTEGER = 3
    UNREAD_FLOAT = 4
    NUMPY = 5
    TORCH = 6
    OVERLAP = 7
    DISTANCE = 8
    ADDRESS = 9


class _NumPyArray(ctypes.Structure):
    _fields_ = (
        HEADER,
        ("data", c_int64),
        ("rank", c_int32),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("base", c_void_p),
        ("dtype", c_void_p),
        ("flags", c_int32),
    )


class _NumPyDType(ctypes.Structure):
    _fields_ = (HEADER, ("other", c_int64 * 3), ("itemsize", c_int64))


class Opened(ctypes.Structure):
    """An array of either library. A stride counts `unit` bytes."""

    _fields_ = (
        *((name, c_int64) for name in ("tag", "address", "dtype", "flags", "itemsize", "unit")),
        ("rank", c_int64),
        ("shape", c_void_p),
        ("strides", c_void_p),
    )


class _Reach(ctypes.Structure):
    """A kernel may reach bytes from `start` up to `stop`. The elements span `first` to `last`."""

    _fields_ = tuple((name, c_int64) for name in ("start", "stop", "first", "last"))


def _open(e: ObjectEmitter) -> str:
    """False if it is no array that can be read here. Like the rest, it may leave an exception."""
    table, value, result = e.parameters("table", "value", "result")
    known = TupleFields(e, ShortcutTable, table)
    opened = Fields(Opened, result)
    cls = e.type_of(value)
    with e.when(cls.eq(known["ndarray"])):
        array = Fields(_NumPyArray, value)
        opened["tag"], opened["address"], opened["unit"] = _Tag.NUMPY, array["data"], 1
        opened["itemsize"] = Fields(_NumPyDType, array["dtype"])["itemsize"]
        for name in ("dtype", "flags", "rank", "shape", "strides"):
            opened[name] = array[name]
        e.leave("ret i1 true")
    torch, tensor = TupleFields(e, Torch, known["torch"]), Fields.on_stack(e, DLTensor)
    e.leave_if(cls.ne(torch["tensor"]) & cls.ne(torch["parameter"]), e.no)
    describe = torch.pointer("describe")
    e.leave_if(e.call(describe, "i32", value, tensor.base).ne(0), e.no)
    place = tensor["device_type"]
    e.leave_if(place.ne(CPU) & place.ne(CUDA), e.no)
    address, itemsize = tensor["data"] + tensor["byte_offset"], tensor["bits"] >> 3
    misalignment = address & itemsize - 1
    opened["tag"], opened["address"] = _Tag.TORCH, address
    opened["flags"] = misalignment << 48 | place << 32 | tensor["device_id"]
    opened["dtype"] = tensor["code"] | tensor["bits"] << 8 | tensor["lanes"] << 16
    opened["itemsize"] = opened["unit"] = itemsize
    for name in ("rank", "shape", "strides"):
        opened[name] = tensor[name]
    return e.finish("define i1 @open_array(ptr %table, ptr %value, ptr %result)", "ret i1 true")


def _extent(e: ObjectEmitter) -> str:
    """The bytes of an opened array's elements, as `Layout.extent` has them."""
    array, result = e.parameters("array", "result")
    opened, reach = Fields(Opened, array), Fields(_Reach, result)
    address = opened["address"]
    reach["start"], reach["stop"] = address, address + opened["itemsize"]
    with e.loop(0, opened["rank"]) as axis:
        size = e.word(opened["shape"], axis)
        with e.when(size.eq(0)):
            reach["start"] = reach["stop"] = address
            e.leave("ret void")
        distance = (size - 1) * e.word(opened["strides"], axis) * opened["unit"]
        reach["start"] += e.min(distance, 0)
        reach["stop"] += e.max(distance, 0)
    return e.finish("define void @extent(ptr %array, ptr %result)", "ret void")


def _allocation(e: ObjectEmitter) -> str:
    """As `ArrayKind.allocation`."""
    table, value, array, result = e.parameters("table", "value", "array", "result")
    known, reach = TupleFields(e, ShortcutTable, table), Fields(_Reach, result)
    with e.when(e.type_of(value).eq(known["ndarray"])):
        owner, opened = StackVariable(e, value), Fields.on_stack(e, Opened)
        with e.repeat() as go_on_if:
            base = Fields(_NumPyArray, owner.get())["base"]
            go_on_if(base.ne(0))
            go_on_if(e.c("PyType_IsSubtype", "i32")(e.type_of(base), known["ndarray"]).ne(0))
            owner.set(base)
        e.leave_if(~e.function("open_array", "i1", table, owner.get(), opened.base), e.no)
        e.function("extent", "void", opened.base, result)
        e.leave("ret i1 true")
    torch, numbers = TupleFields(e, Torch, known["torch"]), []
    for name in ("storage_offset", "storage_bytes"):
        number = e.allocate("i64")
        status = e.call(torch.pointer(name), "i32", tensor_handle(e, value), number)
        e.leave_if(status.ne(0), e.no)
        numbers.append(e.load(number, "i64"))
    opened = Fields(Opened, array)
    # An empty view has no address, so there is no telling where its storage lies.
    e.leave_if(opened["address"].eq(0) & numbers[1].ne(0), e.no)
    start = opened["address"] - numbers[0] * opened["itemsize"]
    reach["start"], reach["stop"] = start, start + numbers[1]
    header = "define i1 @allocation(ptr %table, ptr %value, ptr %array, ptr %result)"
    return e.finish(header, "ret i1 true")


def tensor_handle(e: ObjectEmitter, tensor: Reg) -> Reg:
    """The address of its `at::Tensor`."""
    return e.address(tensor, object.__basicsize__)


class _Words:
    """Appends to a frame's words. Their count lies at `count`."""

    def __init__(self, e: ObjectEmitter, frame: Fields, count: Reg) -> None:
        self._e, self._frame, self._count = e, frame, count

    def require_room(self, more: Reg | int, otherwise: Reg) -> None:
        self._e.leave_if(self._e.load(self._count, "i64") + more > MOST_WORDS, otherwise)

    def add(self, *values: Reg | int) -> None:
        e, count = self._e, self._e.load(self._count, "i64")
        for place, value in enumerate(values):
            word = e.const(value, "i64") if isinstance(value, int) else value
            e.set_word(self._frame["words"], count + place, word)
        e.store(self._count, count + len(values))


def _packed(*facts: Reg) -> Reg:
    """Up to eight flags or small numbers in one word, a byte for each."""
    assert len(facts) <= 8
    wide = (fact.resized("i64", signed=False) for fact in facts)
    return reduce(Reg.__or__, (fact << 8 * place for place, fact in enumerate(wide)))


def _divisor(e: ObjectEmitter, number: Reg) -> Reg:
    """The logarithm of its entry in `DIVISORS`, from a constant with four bits for each."""
    table = sum(divisor.bit_length() - 1 << 4 * bits for bits, divisor in enumerate(DIVISORS))
    return e.const(table, "i64").lshr((number & len(DIVISORS) - 1) << 2) & 15


def _array_words(e: ObjectEmitter) -> str:
    """Describes the array in a slot, and notes its address, and what a kernel may reach by it."""
    table, base, count, result = e.parameters("table", "frame", "count", "result")
    known = TupleFields(e, ShortcutTable, table)
    frame = Fields(NativeFrame, base)
    slot = e.named("%slot", "i64")
    value, opened = e.word(frame["objects"], slot, "ptr"), Fields.on_stack(e, Opened)
    e.leave_if(~e.function("open_array", "i1", table, value, opened.base), e.no)
    words, address, rank = _Words(e, frame, count), opened["address"], opened["rank"]
    e.set_word(frame["addresses"], slot, address)
    words.require_room(_WORDS_AN_ARGUMENT + 2 * rank, e.no)
    # Where a need for a gradient matters, the call is left to Python, below.
    key = ArrayKey(opened["dtype"], opened["shape"], opened["strides"], opened["flags"], None)
    parts = [part for part in key if part is not None]
    words.add(opened["tag"], rank, _packed(_divisor(e, address), address.eq(0)))
    words.add(*(part for part in parts if part.element != "ptr"))
    with e.loop(0, rank) as axis:
        words.add(*(e.word(part, axis) for part in parts if part.element == "ptr"))
    reach, whole = Fields(_Reach, result), Fields.on_stack(e, _Reach)
    e.function("extent", "void", opened.base, result)
    reach["first"], reach["last"] = reach["start"], reach["stop"]

    with e.when(opened["tag"].eq(_Tag.TORCH)):
        torch, handle = TupleFields(e, Torch, known["torch"]), tensor_handle(e, value)

        def holds(name: str, argument: Reg) -> Reg:
            return e.call(torch.pointer(name), "i8", argument).ne(0)

        e.leave_if(holds("is_neg", handle), e.no)
        matters = known["ignores_autograd"].eq(0)
        with e.when(matters), e.when(holds("requires_grad", e.load(handle, "ptr"))):
            is_enabled = e.release(e.invoke(torch["is_grad_enabled"]))
            e.leave_if(is_enabled.ne(e.symbol("_Py_FalseStruct")), e.no)
    with e.when(known["is_raw"].ne(0)):
        e.leave_if(~e.function("allocation", "i1", table, value, opened.base, whole.base), e.no)
        is_empty = reach["start"].eq(reach["stop"])
        for name, outer in (("start", e.min), ("stop", e.max)):
            reach[name] = e.select(is_empty, whole[name], outer(reach[name], whole[name]))
    header = "define i1 @array_words(ptr %table, ptr %frame, i64 %slot, ptr %count, ptr %result)"
    return e.finish(header, "ret i1 true")


def _address_words(e: ObjectEmitter) -> str:
    """As `array_words`, for an object that only gives an address."""
    table, base, count, result = e.parameters("table", "frame", "count", "result")
    frame, slot, reach = Fields(NativeFrame, base), e.named("%slot", "i64"), Fields(_Reach, result)
    value, words = e.word(frame["objects"], slot, "ptr"), _Words(e, frame, count)
    found = e.invoke(TupleFields(e, ShortcutTable, table)["address_words"], value)
    e.leave_if(found.eq(0), e.no)
    length = e.length(found) >> 3
    fits = e.load(count, "i64") + length <= MOST_WORDS
    with e.when(fits):
        address, start, stop = (e.word(e.contents(found), n) for n in range(LEADING_WORDS))
        e.set_word(frame["addresses"], slot, address)
        reach["start"], reach["stop"], reach["first"], reach["last"] = start, stop, start, stop
        words.add(_Tag.ADDRESS, e.type_of(value), length)
        with e.loop(LEADING_WORDS, length) as place:
            words.add(e.word(e.contents(found), place))
    e.release(found)
    header = "define i1 @address_words(ptr %table, ptr %frame, i64 %slot, ptr %count, ptr %result)"
    return e.finish(header, f"ret {fits}")


def _single_words(
    e: ObjectEmitter, known: TupleFields, words: _Words, value: Reg, is_unread: Callable[[], Reg]
) -> None:
    """Describes what is not an array."""
    cls = e.type_of(value)
    is_integer, is_float = e.has_type(value, "Long"), e.has_type(value, "Float")
    for place in range(len(NUMPY_INTEGERS)):
        is_integer |= cls.eq(e.item(known["integers"], place))
    for place in range(len(NUMPY_FLOATS)):
        is_float |= cls.eq(e.item(known["floats"], place))
    with e.when(is_integer):
        number, fits = e.checked_integer(value)
        e.leave_if(~fits, e.const(0, "i64"))
        facts = _packed(*integer_facts(number, _divisor(e, number)))
        e.branch(
            is_unread(),
            lambda: words.add(_Tag.UNREAD_INTEGER, cls, facts),
            lambda: words.add(_Tag.INTEGER, cls, number),
        )
    with e.when(is_float):
        e.branch(
            is_unread(),
            lambda: words.add(_Tag.UNREAD_FLOAT, cls),
            lambda: words.add(_Tag.FLOAT, cls, e.c("PyFloat_AsDouble", "double")(value)),
        )
    with e.when(~(is_integer | is_float)):
        words.add(_Tag.OBJECT, value)


def _fingerprint(e: ObjectEmitter) -> str:
    """Puts a vectorcall's arguments and their words in the frame. Gives the words' bytes, or 0."""
    table, base, args, keywords = e.parameters("table", "frame", "args", "keywords")
    known = TupleFields(e, ShortcutTable, table)
    frame = Fields(NativeFrame, base)
    zero = e.const(0, "i64")
    torch, first = TupleFields(e, Torch, known["torch"]), known["is_bare"]
    positional = e.named("%given", "i64") - first
    passed = positional + e.choose(keywords.eq(0), lambda: first * 0, lambda: e.length(keywords))
    e.leave_if(e.length(known["positional"]).below(positional) | (passed > MOST_SLOTS), zero)
    frame["passed"] = frame["slots"] = passed
    count, reaches = e.allocate("i64"), e.allocate(f"[{len(_Reach._fields_) * MOST_SLOTS} x i64]")
    e.store(count, e.const(0, "i64"))
    words = _Words(e, frame, count)
    words.add(positional, passed)
    with e.loop(positional, passed) as slot:
        words.add(e.item(keywords, slot - positional))

    def is_unread(slot: Reg) -> Reg:
        name = e.choose(
            slot < positional,
            lambda: e.item(known["positional"], slot),
            lambda: e.item(keywords, slot - positional),
        )
        return e.c("PySet_Contains", "i32")(known["unread"], name) > 0

    def reach_at(slot: Reg) -> Fields:
        return Fields(_Reach, e.address(reaches, slot, ctypes.sizeof(_Reach)))

    def is_address(cls: Reg) -> Reg:
        return e.c("PySet_Contains", "i32")(known["addresses"], cls) > 0

    def array(slot: Reg, describe: str) -> None:
        mine = reach_at(slot)
        e.leave_if(~e.function(describe, "i1", table, base, slot, count, mine.base), zero)
        with e.loop(0, slot) as earlier:
            other = reach_at(earlier)
            with e.when((mine["start"] < other["stop"]) & (other["start"] < mine["stop"])):
                words.require_room(4, zero)
                words.add(_Tag.OVERLAP, earlier)
                # Whether an op must copy an input depends on just where the two lie.
                is_near = (mine["first"] < other["last"]) & (other["first"] < mine["last"])
                with e.when(is_near & known["is_bare"].eq(0)):
                    words.add(_Tag.DISTANCE, mine["first"] - other["first"])

    with e.loop(0, passed) as slot:
        value = e.word(args, first + slot, "ptr")
        e.set_word(frame["objects"], slot, value)
        reach_at(slot)["start"] = reach_at(slot)["stop"] = 0
        words.require_room(_WORDS_AN_ARGUMENT, zero)
        cls = e.type_of(value)
        is_array = cls.eq(known["ndarray"]) | cls.eq(torch["tensor"]) | cls.eq(torch["parameter"])
        single = partial(_single_words, e, known, words, value, partial(is_unread, slot))
        is_number = e.has_type(value, "Long") | e.has_type(value, "Float")
        with e.when(is_array):
            array(slot, "array_words")
        with e.when(~is_array):
            asks = e.choose(is_number, lambda: e.no, partial(is_address, cls))
            e.branch(asks, partial(array, slot, "address_words"), single)
    result = e.load(count, "i64") * 8
    header = "define i64 @fingerprint(ptr %table, ptr %frame, ptr %args, i64 %given, ptr %keywords)"
    return e.finish(header, f"ret {result}")


FUNCTIONS = (_open, _extent, _allocation, _array_words, _address_words, _fingerprint)
