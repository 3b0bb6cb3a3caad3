"""Writes the code that carries out a `Shortcut`, as the executor would its plan.

Its result is a new reference, null after an exception, or `NotImplemented` (borrowed) if the call
is for Python after all. It gives that only before anything has run.
"""

from __future__ import annotations

from tilery.arrays.values import MAX_SIZE
from tilery.launch.native.fingerprint import Opened, tensor_handle
from tilery.launch.native.objects import NativeFrame, ObjectEmitter, TupleFields
from tilery.launch.native.records import (
    Assignment,
    Callback,
    Choice,
    Conversion,
    LaunchStep,
    PointerWord,
    ScalarWord,
    Shortcut,
    ShortcutTable,
    Torch,
)
from tilery_compiler.backend import MAX_GRID
from tilery_compiler.backend.native import DerivedWords, Word
from tilery_compiler.ir.types import F32, float_info
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.host import Fields


def declined(e: ObjectEmitter) -> Reg:
    return e.symbol("_Py_NotImplementedStruct")


def _replay(e: ObjectEmitter) -> str:
    table, shortcut, base, grid = e.parameters("table", "shortcut", "frame", "grid")
    known, recorded = TupleFields(e, ShortcutTable, table), TupleFields(e, Shortcut, shortcut)
    frame, null = Fields(NativeFrame, base), e.const(0, "ptr")
    words, choice = frame["words"], TupleFields(e, Choice, recorded["choice"])
    e.leave_if(~e.function("guards_hold", "i1", choice["guards"]), declined(e))
    with e.each(choice["assignments"], Assignment) as assignment:
        parts = (assignment[name] for name in Assignment._fields)
        e.leave_if(e.c("PyObject_SetAttr", "i32")(*parts).ne(0), null)
    e.c("memcpy", "ptr")(words, e.contents(recorded["words"]), e.length(recorded["words"]))
    with e.each(recorded["scalars"], ScalarWord) as scalar:
        _convert(e, frame, scalar)
    with e.when(known["is_bare"].ne(0)), e.when(~e.function("read_grid", "i1", grid, words)):
        e.leave_if(~e.function("compute_grid", "i1", table, shortcut, base, grid), null)
    _make_arrays(e, table, recorded["makers"], frame)
    with e.each(recorded["pointers"], PointerWord) as pointer:
        e.set_word(words, pointer["word"], e.word(frame["addresses"], pointer["slot"]))
    with e.each(recorded["derived"], DerivedWords) as derived:
        _encode(e, words, derived)
    x, y, z = (e.word(words, Word.GRID + axis) for axis in range(3))
    with e.when(known["is_bare"].eq(0) | (x * y * z).ne(0)):
        _bump_versions(e, TupleFields(e, Torch, known["torch"]), recorded["written"], frame)
    with e.each(recorded["steps"], LaunchStep) as step:
        _call_back(e, frame, step["before"])
        _launch(e, step, e.address(words, step["word"], 8))
    _call_back(e, frame, recorded["after"])
    header = "define ptr @replay(ptr %table, ptr %shortcut, ptr %frame, ptr %grid)"
    return e.finish(header, f"ret {_result(e, recorded, frame)}")


def _launch(e: ObjectEmitter, step: TupleFields, record: Reg) -> None:
    x, y, z = (e.word(record, Word.GRID + axis) for axis in range(3))
    with e.when((x * y * z).ne(0)):
        with e.when(step["stream"].ne(e.none)):
            handle = e.invoke(step["stream"])
            e.leave_if(handle.eq(0), handle)
            e.set_word(record, Word.STREAM, e.integer(handle))
            e.release(handle)
        function, *arguments = map(step.pointer, ("function", "context", "kernel"))
        with e.without_gil():
            status = e.call(function, "i64", *arguments, record, x * y * z)
        with e.when((status | e.word(record, Word.FAILURE)).ne(0), rarely=True):
            # The format is `LL`. A variadic function's type must be spelt out.
            call = f"call ptr (ptr, ptr, ...) {e.symbol('PyObject_CallFunction').text}"
            result = e.effect(
                f"{call}({step['conclude']}, {e.text(b'LL')}, {record}, {status})", "ptr"
            )
            e.leave_if(e.release(result).eq(0), e.const(0, "ptr"))


def _convert(e: ObjectEmitter, frame: Fields, scalar: TupleFields) -> None:
    """The fingerprint has shown it to be a float, or an integer of 64 bits."""
    value, conversion = e.word(frame["objects"], scalar["slot"], "ptr"), scalar["conversion"]
    word = e.address(frame["words"], scalar["word"], 8)

    def integer() -> None:
        number = e.checked_integer(value)[0]
        e.leave_if((number < scalar["low"]) | (number > scalar["high"]), declined(e))
        e.store(word, number)

    def floating() -> None:
        number = e.c("PyFloat_AsDouble", "double")(value)
        e.store(word, number)
        with e.when(conversion.eq(Conversion.SINGLE)):
            size = e.intrinsic("llvm.fabs", number)
            e.leave_if((size > float(float_info(F32).max)) & (size < float("inf")), declined(e))
            e.store(word, number.to("fptrunc", "float"))

    e.branch(conversion.eq(Conversion.INTEGER), integer, floating)


def _make_arrays(e: ObjectEmitter, table: Reg, makers: Reg, frame: Fields) -> None:
    opened = Fields.on_stack(e, Opened)
    with e.loop(0, e.length(makers)) as index:
        array, slot = e.invoke(e.item(makers, index)), frame["slots"]
        e.leave_if(array.eq(0), declined(e))
        e.set_word(frame["objects"], slot, array)
        frame["slots"] = slot + 1
        e.leave_if(~e.function("open_array", "i1", table, array, opened.base), declined(e))
        e.set_word(frame["addresses"], slot, opened["address"])


def _encode(e: ObjectEmitter, words: Reg, derived: TupleFields) -> None:
    reads = derived["reads"]
    key = e.c("PyBytes_FromStringAndSize", "ptr")(e.const(0, "ptr"), e.length(reads) * 8)
    e.leave_if(key.eq(0), declined(e))
    with e.loop(0, e.length(reads)) as index:
        e.set_word(e.contents(key), index, e.word(words, e.integer(e.item(reads, index))))
    encoded = e.invoke(derived["encode"], key)
    e.release(key)
    e.leave_if(encoded.eq(0), declined(e))
    target = e.address(words, derived["word"], 8)
    e.c("memcpy", "ptr")(target, e.contents(encoded), e.length(encoded))
    e.release(encoded)


def _bump_versions(e: ObjectEmitter, torch: TupleFields, slots: Reg, frame: Fields) -> None:
    with e.loop(0, e.length(slots)) as index:
        handle = tensor_handle(e, e.word(frame["objects"], e.integer(e.item(slots, index)), "ptr"))
        with e.when(e.call(torch.pointer("is_inference"), "i8", handle).eq(0)):
            e.call(torch.pointer("bump_version"), "void", handle)


def _call_back(e: ObjectEmitter, frame: Fields, callbacks: Reg) -> None:
    with e.each(callbacks, Callback) as callback:
        array = e.word(frame["objects"], callback["slot"], "ptr")
        e.leave_if(e.release(e.invoke(callback["function"], array)).eq(0), e.const(0, "ptr"))


def _result(e: ObjectEmitter, recorded: TupleFields, frame: Fields) -> Reg:
    def returned(index: Reg | int) -> Reg:
        slot = e.integer(e.item(recorded["results"], index))
        return e.retain(e.choose(slot < 0, lambda: e.none, lambda: e.word(objects, slot, "ptr")))

    objects, count = frame["objects"], e.length(recorded["results"])
    with e.when(count.eq(0)):
        e.leave(f"ret {e.retain(recorded['result'])}")
    with e.when(count.eq(1)):
        e.leave(f"ret {returned(0)}")
    results = e.c("PyTuple_New", "ptr")(count)
    with e.when(results.ne(0)), e.loop(0, count) as index:
        e.c("PyTuple_SetItem", "i32")(results, index, returned(index))
    return results


def _read_grid(e: ObjectEmitter) -> str:
    """False unless it is a tuple of plain integers that `as_grid` would take."""
    grid, record = e.parameters("grid", "record")
    e.leave_if(~e.has_type(grid, "Tuple"), e.no)
    count, programs = e.length(grid), StackVariable(e, e.const(1, "double"))
    e.leave_if(~(count - 1).below(3), e.no)
    for axis in range(3):
        e.set_word(record, Word.GRID + axis, e.const(1, "i64"))
    with e.loop(0, count) as index:
        extent = e.item(grid, index)
        e.leave_if(~e.has_type(extent, "Long"), e.no)
        number = e.checked_integer(extent)[0]  # -1 if it does not fit
        e.leave_if(~number.below(MAX_GRID + 1), e.no)
        e.set_word(record, index + Word.GRID, number)
        programs.set(programs.get() * number.to("sitofp", "double"))
    is_allowed = programs.get() < float(MAX_SIZE)
    return e.finish("define i1 @read_grid(ptr %grid, ptr %record)", f"ret {is_allowed}")


def _compute_grid(e: ObjectEmitter) -> str:
    """For any other grid. False after an exception."""
    table, shortcut, base, grid = e.parameters("table", "shortcut", "frame", "grid")
    recorded, frame = TupleFields(e, Shortcut, shortcut), Fields(NativeFrame, base)

    def called() -> Reg:
        named = e.c("PyDict_Copy", "ptr")(recorded["known"])
        e.leave_if(named.eq(0), e.no)
        with e.loop(0, frame["passed"]) as slot:
            name, value = e.item(recorded["names"], slot), e.word(frame["objects"], slot, "ptr")
            with e.when(e.c("PyDict_SetItem", "i32")(named, name, value).ne(0), rarely=True):
                e.release(named)
                e.leave("ret i1 false")
        extents = e.invoke(grid, named)
        e.release(named)
        return extents

    extents = e.choose(e.c("PyCallable_Check", "i32")(grid).ne(0), called, lambda: e.retain(grid))
    e.leave_if(extents.eq(0), e.no)
    with e.when(e.function("read_grid", "i1", extents, frame["words"])):
        e.release(extents)
        e.leave("ret i1 true")
    checked = e.invoke(TupleFields(e, ShortcutTable, table)["as_grid"], extents)
    e.release(extents)
    e.leave_if(checked.eq(0), e.no)
    for axis in range(3):
        e.set_word(frame["words"], Word.GRID + axis, e.integer(e.item(checked, axis)))
    e.release(checked)
    header = "define i1 @compute_grid(ptr %table, ptr %shortcut, ptr %frame, ptr %grid)"
    return e.finish(header, "ret i1 true")


FUNCTIONS = (_replay, _read_grid, _compute_grid)
