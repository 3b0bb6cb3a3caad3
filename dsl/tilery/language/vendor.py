"""Triton's ways into one vendor's code. A kernel here runs on every target, so few are open."""

from __future__ import annotations

import re
from typing import Any

from tilery.language import arguments
from tilery.language.constants import plain
from tilery.language.context import builder, builtin, error
from tilery.language.semantic import convert, joint_shape, of_kind, stretch
from tilery.language.values import tensor, type_text
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.types import F32

_VENDOR_PREFIX = "__nv_"
_APPROXIMATION = re.compile(r"\s*\{?\s*(\w+)\.approx(?:\.ftz)?\.f32\s+\$0\s*,\s*\$1\s*;\s*\}?\s*")
#: The function of `libdevice` that each such instruction approximates.
_APPROXIMATED = {name: name for name in ("cos", "rsqrt", "sin", "sqrt", "tanh")}
_APPROXIMATED |= {"ex2": "exp2", "lg2": "log2", "rcp": "rcp_rn"}


@builtin
def inline_asm_elementwise(
    asm: Any, constraints: Any, args: Any, dtype: Any, is_pure: Any, pack: Any
) -> Any:
    """Takes one approximate `f32` instruction of PTX, as the function that it approximates."""
    found = _APPROXIMATION.fullmatch(arguments.text(asm, "`asm`"))
    operands = args if isinstance(args, tuple) else (args,)
    if not (found and found[1] in _APPROXIMATED and len(operands) == 1 == pack):
        hint = "use the functions of `libdevice`, or guard it with `target_info.is_cuda()`"
        message = "a kernel cannot hold assembly, since it runs on every target"
        raise error("unsupported", message, hint)
    x = of_kind(operands[0], rules.DATA, f"`{found[1]}.approx.f32`")
    types = [arguments.number_type(t) for t in (dtype if isinstance(dtype, tuple) else (dtype,))]
    if x._element is not F32 or types != [F32]:
        message = f"`{found[1]}.approx.f32` takes an f32 and gives one, not {x._element} and "
        raise error("bad-type", message + ", ".join(map(str, types)))
    result = _from_libdevice(_APPROXIMATED[found[1]])(x)
    return (result,) if isinstance(dtype, tuple) else result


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
