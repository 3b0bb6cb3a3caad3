"""For code that runs beside Python: calls of C functions, and the fields of ctypes structures."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tilery_compiler.cache import current_cache, digest
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.emitter import Emitter, Features, Reg


class HostEmitter(Emitter):
    def __init__(self, clock: int = time.CLOCK_MONOTONIC) -> None:
        super().__init__(Features(fma=False, rounding=False, half=False, ldexp=False))
        #: The system's number for its monotonic clock.
        self.clock = clock
        #: For the module, of the C functions that were called.
        self.declarations: dict[str, str] = {}

    def c(self, name: str, result: str) -> Callable[..., Reg]:
        """A function of this process, to be called with `Reg`s, and numbers for `i64`s."""
        self.declarations[name] = f"declare void @{name}()\n"
        return partial(self.call, self.named(f"@{name}", "ptr"), result)

    def call(self, function: Reg, result: str, *args: Reg | int) -> Reg:
        listed = ", ".join(f"i64 {arg}" if isinstance(arg, int) else str(arg) for arg in args)
        if result == "void":
            self.line(f"call void {function.text}({listed})")
            return self.const(0, "ptr")
        return self.effect(f"call {result} {function.text}({listed})", result)

    def pointer(self, address: int) -> Reg:
        return self.named(f"inttoptr (i64 {address} to ptr)", "ptr")


#: Gives the text of one function.
Writer: TypeAlias = Callable[[HostEmitter], str]


def module_of(
    writers: Iterable[Callable[[Any], str]],
    clock: int = time.CLOCK_MONOTONIC,
    emitter: type[HostEmitter] = HostEmitter,
) -> str:
    emitters = {write: emitter(clock) for write in writers}
    functions = [write(e) for write, e in emitters.items()]
    declarations = dict.fromkeys(d for e in emitters.values() for d in e.declarations.values())
    return "".join((*declarations, *functions))


class Fields:
    """The fields of a ctypes structure that lies at `base`."""

    def __init__(self, structure: type[ctypes.Structure], base: Reg) -> None:
        self._structure, self.base = structure, base

    @classmethod
    def on_stack(cls, e: Emitter, structure: type[ctypes.Structure]) -> Fields:
        return cls(structure, e.allocate(f"[{ctypes.sizeof(structure) // 8} x i64]"))

    def at(self, name: str) -> Reg:
        return self.base.emitter.address(self.base, getattr(self._structure, name).offset)

    def __getitem__(self, name: str) -> Reg:
        """A pointer, the address of an array, or else an unsigned integer as `i64`."""
        kind = next(field[1] for field in self._structure._fields_ if field[0] == name)
        if issubclass(kind, ctypes.Array):
            return self.at(name)
        element = "ptr" if kind is ctypes.c_void_p else f"i{8 * ctypes.sizeof(kind)}"
        value = self.base.emitter.load(self.at(name), element)
        return value if element == "ptr" else value.resized("i64", signed=False)

    def __setitem__(self, name: str, value: Reg | int) -> None:
        e = self.base.emitter
        e.store(self.at(name), e.const(value, "i64") if isinstance(value, int) else value)


def cached_library(text: str, exports: Sequence[str]) -> jit.Library:
    key, cache = digest(text, repr(jit.host())), current_cache()
    if (code := cache.get(key)) is None:
        cache.put(key, code := jit.machine_code(text, jit.host()))
    return jit.Library(code, exports)
