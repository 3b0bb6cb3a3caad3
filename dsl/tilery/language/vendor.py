"""Triton's ways into one vendor's code. A kernel here runs on every target, so few are open."""

from __future__ import annotations

from typing import Any, NoReturn

from tilery.language import arguments
from tilery.language.context import builtin, error
from tilery.language.semantic import convert, to_tensor
from tilery.language.values import Operand, tensor, type_text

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
    """The function of `libdevice` that a table names, by its symbol, for the arguments' types."""
    from tilery.language.extra import libdevice

    values: list[Operand] = [to_tensor(arg) for arg in args]
    types = tuple(value.dtype for value in values)
    if types not in arg_type_symbol_dict:
        raise error("bad-type", f"the table has no function for {type_text(tuple(values))}")
    symbol, result = arg_type_symbol_dict[types]
    bare = symbol.removeprefix(_VENDOR_PREFIX)
    for name in (bare, bare.removesuffix("f")) if bare != symbol else ():
        if name in libdevice.__all__:
            return convert(getattr(libdevice, name)(*values), arguments.element(result))
    message = f"a kernel cannot call `{symbol}`, which is no function of `libdevice`"
    raise error("unsupported", message, "write it as a helper")
