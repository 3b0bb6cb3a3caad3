"""Calls of the functions in users' LLVM libraries, which the option `extern_libs` holds."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from tilery_compiler.diagnostics import CallError, CompileError, did_you_mean
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Operation
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.types import register_type
from tilery_compiler.system import HOST

#: Keeps a library's names apart from the kernel's own.
_PREFIX = "extern."


def calls_in(function: Function) -> list[Operation]:
    return [op for op in function.body.walk() if op.kind is ops.EXTERN]


def call(e: Emitter, op: Operation, args: Sequence[Reg]) -> Reg:
    """Once for each lane."""
    args, result = e.match(*args), register_type(op.result.element)
    results = []
    for lane in range(args[0].lanes or 1):
        scalars = [e.lane(arg, lane) for arg in args]
        text = f"call {result} {_name(op)}({', '.join(map(str, scalars))})"
        results.append(e.pure(text, result, 0, *scalars))
    return e.gather(results) if args[0].lanes else results[0]


def link(text: str, calls: Sequence[Operation], libraries: Sequence[bytes], triple: str) -> str:
    """The module `text`, with the functions that `calls` name inlined. Its first comments stay."""
    if not calls:
        return text
    # In the global context: after an error, the collector might free a new one before its modules.
    library = _merged(libraries, triple)
    defined = {f.name: f for f in library.functions if not f.is_declaration}
    for op in calls:
        _check(op, defined)
    needed = {f.name for f in library.functions if f.is_declaration}
    for name, function in defined.items():
        function.name, function.linkage = _PREFIX + name, "external"
        if "noinline" not in b" ".join(function.attributes).decode().split():
            function.add_function_attribute("alwaysinline")
    declarations = {_name(op): f"declare {_type(op, f' {_name(op)}')}\n" for op in calls}
    module = llvm.parse_assembly(text + "".join(declarations.values()))
    module.link_in(library)
    for name in defined:
        module.get_function(_PREFIX + name).linkage = "internal"
    with jit.running_passes(module, jit.host()) as passes:
        passes.add_always_inliner_pass()
        passes.add_global_dead_code_eliminate_pass()
    for name in (f.name for f in module.functions if f.name in needed and f.is_declaration):
        is_of_c = not triple.startswith("nvptx") and HOST.address_of(name)
        if not (is_of_c or name.startswith("llvm.")):
            message = f"a library of `extern_libs` calls `{name}`, which none defines"
            raise CompileError("extern", message, calls[0].span)
    return "".join(re.findall(r"\A(?:;.*\n)+", text)) + str(module)


def _name(op: Operation) -> str:
    return f"@{json.dumps(_PREFIX + op.attrs['symbol'])}"


def _type(op: Operation, name: str = " ") -> str:
    parameters = ", ".join(register_type(arg.element) for arg in op.args)
    return f"{register_type(op.result.element)}{name}({parameters})"


def _merged(libraries: Sequence[bytes], triple: str) -> Any:
    merged = llvm.parse_assembly("")
    for number, data in enumerate(libraries, 1):
        try:
            if data.startswith((b"BC\xc0\xde", b"\xde\xc0\x17\x0b")):
                library = llvm.parse_bitcode(data)
            else:
                library = llvm.parse_assembly(data.decode())
            library.verify()
            if (made_for := _architecture(library.triple)) not in ("", _architecture(triple)):
                raise ValueError(f"it is for {made_for}, not for {_architecture(triple)}")
            library.triple = library.data_layout = ""
            merged.link_in(library)
        except (RuntimeError, ValueError) as error:
            message = f"library {number} of `extern_libs` cannot be used: {str(error).strip()}"
            raise CallError("extern", message, help="give LLVM bitcode or text") from None
    return merged


def _architecture(triple: str) -> str:
    name = triple.partition("-")[0]
    return {"unknown": "", "arm64": "aarch64"}.get(name, name)


def _check(op: Operation, defined: dict[str, Any]) -> None:
    symbol = op.attrs["symbol"]
    if symbol not in defined:
        hint = did_you_mean(symbol, defined) or 'launch with `extern_libs={"name": path}`'
        raise CompileError("extern", f"no library defines `{symbol}`", op.span, help=hint)
    if (actual := str(defined[symbol].global_value_type)) != _type(op):
        message = f"`{symbol}` is called as `{_type(op)}`, but it is `{actual}`"
        raise CompileError("extern", message, op.span)
