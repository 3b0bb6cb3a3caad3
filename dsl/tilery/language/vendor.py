"""Triton's ways into one vendor's code. A kernel here runs on every target, so few are open."""

from __future__ import annotations

import re
from typing import Any, NoReturn

from tilery.language import arguments
from tilery.language.constants import plain
from tilery.language.context import builder, builtin, error
from tilery.language.semantic import convert, joint_shape, of_kind, stretch
from tilery.language.values import tensor, type_text
from tilery_compiler.ir import ops, rules

_VENDOR_PREFIX = "__nv_"


@builtin
def inline_asm_elementwise(
    asm: Any, constraints: Any, args: Any, dtype: Any, is_pure: Any, pack: Any
) -> NoReturn:
    """Refused: assembly fits only one target."""
    hint = "use the functions of `libdevice`, or guard it with `target_info.is_cuda()`"
    raise error("unsupported", "a kernel cannot hold assembly, since it runs on every target", hint)


@builtin
def extern_elementwise(
    lib_name: Any, lib_path: Any, args: Any, arg_type_symbol_dict: Any, is_pure: Any
) -> tensor:
    """The function that a table names for the arguments' types: libdevice's, or a linked one."""
    values = [of_kind(arg, rules.DATA, "a library's function") for arg in args]
    types = tuple(value.dtype for value in values)
    if not values or types not in arg_type_symbol_dict:
        raise error("bad-type", f"the table has no function for {type_text(tuple(values))}")
    symbol, result = plain(arg_type_symbol_dict[types])
    if not re.fullmatch(r"[\w.$]+", arguments.text(symbol, "a symbol"), re.ASCII):
        raise error("bad-argument", f"{symbol!r} cannot be the name of a library's function")
    if symbol.startswith(_VENDOR_PREFIX):
        return convert(_from_libdevice(symbol)(*values), arguments.number_type(result))
    if not arguments.flag(is_pure, "`is_pure`"):
        message = "a library's function must be pure: it may be called for more lanes, or fewer"
        raise error("unsupported", message)
    handles = [stretch(value, joint_shape(*values)).handle for value in values]
    to = arguments.number_type(result)
    return tensor(builder().emit(ops.EXTERN, *handles, symbol=symbol, to=to))


def _from_libdevice(symbol: str) -> Any:
    from tilery.language.extra import libdevice

    bare = symbol.removeprefix(_VENDOR_PREFIX)
    for name in (bare, bare.removesuffix("f")):
        if name in libdevice.__all__:
            return getattr(libdevice, name)
    message = f"a kernel cannot call `{symbol}`, which is no function of `libdevice`"
    raise error("unsupported", message, "write it as a helper")
