"""For code that runs beside Python: calls of C functions, and the fields of ctypes structures."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tilery_compiler.cache import code_digest, current_cache, digest
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.features import Features
from tilery_compiler.system import system_of


class HostEmitter(Emitter):
    def __init__(self) -> None:
        super().__init__(Features(fma=False, rounding=False, half=False, ldexp=False))
        #: For the module, of the C functions that were called.
        self.declarations: dict[str, str] = {}

    def c(self, name: str, result: str) -> Callable[..., Reg]:
        """A function of C, Python or the system layer. It takes `Reg`s, and numbers as `i64`."""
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
    writers: Iterable[Callable[[Any], str]], emitter: type[HostEmitter] = HostEmitter
) -> str:
    emitters = {write: emitter() for write in writers}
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


def linked(texts: Sequence[str], exports: Sequence[str], processor: jit.Processor) -> str:
    """One module of these, with the system layer inlined, and only what `exports` need."""
    with jit.parsing() as parse:
        module = parse(system_of(processor.triple).native_code())
        for function in module.functions:
            if not function.is_declaration:
                function.add_function_attribute("alwaysinline")
        for text in texts:
            module.link_in(parse(text))
        hide_all_but(module, exports)
        with jit.running_passes(module, processor) as passes:
            passes.add_always_inliner_pass()
            passes.add_global_dead_code_eliminate_pass()
        return str(module)


def hide_all_but(module: Any, exports: Sequence[str]) -> None:
    for value in (*module.functions, *module.global_variables):
        if not (value.is_declaration or value.name in exports or value.name.startswith("llvm.")):
            value.linkage = "internal"


def host_code(texts: Sequence[str], exports: Sequence[str]) -> bytes:
    return jit.machine_code(linked(texts, exports, jit.host()), jit.host())


def cached_library(texts: Sequence[str], exports: Sequence[str]) -> jit.Library:
    key, cache = digest(*texts, code_digest(), repr(jit.host())), current_cache()
    if (code := cache.get(key)) is None:
        cache.put(key, code := host_code(texts, exports))
    return jit.Library(code, exports)
