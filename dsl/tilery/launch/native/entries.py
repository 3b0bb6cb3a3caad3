"""Writes the two builtins. The `self` of each is a list of a table and of Python's own path."""

from __future__ import annotations

from tilery.launch.native import fingerprint, replay
from tilery.launch.native.objects import NativeFrame, ObjectEmitter, TupleFields
from tilery.launch.native.records import SETTING_PREFIXES, Guard, Guards, Shortcut, ShortcutTable
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.host import Fields, module_of

_PARAMETERS = "(ptr %self, ptr %args, i64 %given, ptr %keywords)"


def module() -> str:
    own = _guards_hold, _settings_hold, _find, _call, _identify
    return module_of((*fingerprint.FUNCTIONS, *replay.FUNCTIONS, *own), emitter=ObjectEmitter)


def _guards_hold(e: ObjectEmitter) -> str:
    guards = TupleFields(e, Guards, e.named("%guards", "ptr"))
    with e.each(guards["items"], Guard) as guard:
        found = e.c("PyDict_GetItemWithError", "ptr")(guard["owner"], guard["key"])
        e.leave_if(e.select(found.eq(0), e.none, found).ne(guard["expected"]), e.no)
    with e.each(guards["attributes"], Guard) as guard:
        found = e.c("PyObject_GetAttr", "ptr")(guard["owner"], guard["key"])
        e.leave_if(e.release(found).ne(guard["expected"]), e.no)
    with e.each(guards["empty"], Guard) as guard:
        e.leave_if(e.length(guard["owner"]).ne(0), e.no)
    with e.each(guards["calls"], Guard) as guard:
        e.leave_if(e.release(e.invoke(guard["owner"])).ne(guard["expected"]), e.no)
    return e.finish("define i1 @guards_hold(ptr %guards)", "ret i1 true")


def _settings_hold(e: ObjectEmitter) -> str:
    """One pass over the environment costs less than a `getenv` for each setting."""
    expected, entries = e.named("%expected", "ptr"), e.c("system_environment", "ptr")()
    e.leave_if(entries.eq(0), e.length(expected).eq(0))
    index, found = StackVariable(e, e.const(0, "i64")), StackVariable(e, e.const(0, "i64"))
    with e.repeat() as go_on_if:
        entry = e.word(entries, index.get(), "ptr")
        go_on_if(entry.ne(0))
        index.set(index.get() + 1)
        with e.when(e.load(entry, "i8").eq(SETTING_PREFIXES[0][0]), rarely=True):
            ours, tritons = (
                e.c("strncmp", "i32")(entry, e.text(prefix), len(prefix)).eq(0)
                for prefix in SETTING_PREFIXES
            )
            with e.when(ours | tritons):
                e.leave_if(found.get().eq(e.length(expected)), e.no)
                known = e.contents(e.item(expected, found.get()))
                e.leave_if(e.c("strcmp", "i32")(entry, known).ne(0), e.no)
                found.set(found.get() + 1)
    is_all = found.get().eq(e.length(expected))
    return e.finish("define i1 @settings_hold(ptr %expected)", f"ret {is_all}")


def _find(e: ObjectEmitter) -> str:
    """The shortcut for a fingerprint, borrowed, or null."""
    table, words = e.parameters("table", "words")
    known, size = TupleFields(e, ShortcutTable, table), e.named("%size", "i64")
    recent = e.c("PyList_GetItem", "ptr")(known["recent"], 0)
    with e.when(recent.ne(e.none)):
        other = TupleFields(e, Shortcut, recent)["fingerprint"]
        difference = e.c("memcmp", "i32")(e.contents(other), words, e.min(size, e.length(other)))
        with e.when(difference.eq(0) & e.length(other).eq(size)):
            e.leave(f"ret {recent}")
    key = e.c("PyBytes_FromStringAndSize", "ptr")(words, size)
    e.leave_if(key.eq(0), key)
    found = e.c("PyDict_GetItemWithError", "ptr")(known["shortcuts"], key)
    e.release(key)
    with e.when(found.ne(0)):
        e.c("PyList_SetItem", "i32")(known["recent"], 0, e.retain(found))
    return e.finish("define ptr @find(ptr %table, ptr %words, i64 %size)", f"ret {found}")


def _held(e: ObjectEmitter, index: int) -> Reg:
    return e.c("PyList_GetItem", "ptr")(e.named("%self", "ptr"), index)


def _arguments(e: ObjectEmitter) -> list[Reg]:
    return [e.named("%args", "ptr"), e.named("%given", "i64"), e.named("%keywords", "ptr")]


def _forget_exception(e: ObjectEmitter) -> None:
    """Python's path meets the cause again, and explains it. An interrupt would not come again."""
    with e.when(e.c("PyErr_Occurred", "ptr")().ne(0), rarely=True):
        ordinary = e.load(e.symbol("PyExc_Exception"), "ptr")
        e.leave_if(e.c("PyErr_ExceptionMatches", "i32")(ordinary).eq(0), e.const(0, "ptr"))
        e.c("PyErr_Clear", "void")()


def _call(e: ObjectEmitter) -> str:
    """Other threads may replace the table and its shortcuts meanwhile, so it holds on to them."""
    table = TupleFields(e, ShortcutTable, e.retain(_held(e, 0)))
    frame = Fields.on_stack(e, NativeFrame)
    result, arguments = StackVariable(e, replay.declined(e)), _arguments(e)
    is_set_alike = e.function("settings_hold", "i1", table["environment"])
    with e.when(is_set_alike), e.when(e.function("guards_hold", "i1", table["guards"])):
        size = e.function("fingerprint", "i64", table.base, frame.base, *arguments)
        with e.when(size.ne(0)):
            shortcut = e.retain(e.function("find", "ptr", table.base, frame["words"], size))
            with e.when(shortcut.ne(0)):
                is_bare = table["is_bare"].ne(0)
                grid = e.choose(is_bare, lambda: e.word(arguments[0], 0, "ptr"), lambda: e.none)
                result.set(e.function("replay", "ptr", table.base, shortcut, frame.base, grid))
                with e.loop(frame["passed"], frame["slots"]) as slot:
                    e.release(e.word(frame["objects"], slot, "ptr"))
                e.release(shortcut)
    e.release(table.base)
    with e.when(result.get().eq(replay.declined(e)), rarely=True):
        _forget_exception(e)
        result.set(e.c("PyObject_Vectorcall", "ptr")(_held(e, 1), *arguments))
    return e.finish(f"define ptr @call{_PARAMETERS}", f"ret {result.get()}")


def _identify(e: ObjectEmitter) -> str:
    """The fingerprint of a call, or None."""
    table, frame = e.retain(_held(e, 0)), Fields.on_stack(e, NativeFrame)
    size = e.function("fingerprint", "i64", table, frame.base, *_arguments(e))
    e.release(table)
    with e.when(size.eq(0)):
        _forget_exception(e)
        e.leave(f"ret {e.retain(e.none)}")
    key = e.c("PyBytes_FromStringAndSize", "ptr")(frame["words"], size)
    return e.finish(f"define ptr @identify{_PARAMETERS}", f"ret {key}")
