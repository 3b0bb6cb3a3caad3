"""Triton's ways into one vendor's code. Where a function can stand in, it runs anywhere."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tilery.language import arguments
from tilery.language.constants import plain
from tilery.language.context import builder, builtin, error
from tilery.language.semantic import convert, joint_shape, of_kind, stretch, to_tensor
from tilery.language.values import tensor, type_text
from tilery_compiler.ir import ops, rules
from tilery_compiler.ir.core import InvalidIR
from tilery_compiler.ir.ops.assembly import registers, touches_memory
from tilery_compiler.ir.types import F32, U64, DType

_VENDOR_PREFIX = "__nv_"
_APPROXIMATION = re.compile(r"\s*\{?\s*(\w+)\.approx(?:\.ftz)?\.f32\s+\$0\s*,\s*\$1\s*;\s*\}?\s*")
#: The function of `libdevice` that each such instruction approximates.
_APPROXIMATED = {name: name for name in ("cos", "rsqrt", "sin", "sqrt", "tanh")}
_APPROXIMATED |= {"ex2": "exp2", "lg2": "log2", "rcp": "rcp_rn"}


@builtin
def inline_asm_elementwise(
    asm: Any, constraints: Any, args: Any, dtype: Any, is_pure: Any, pack: Any
) -> Any:
    """PTX, for NVIDIA targets. One approximate `f32` instruction runs on all, as its function."""
    text, operands = arguments.text(asm, "`asm`"), args if isinstance(args, tuple) else (args,)
    types = [arguments.number_type(t) for t in (dtype if isinstance(dtype, tuple) else (dtype,))]
    found, pack = _APPROXIMATION.fullmatch(text), arguments.integer(pack, "`pack`")
    if found and found[1] in _APPROXIMATED and len(operands) == 1 == pack:
        results = [_approximated(found[1], operands[0], types)]
    else:
        constraints = arguments.text(constraints, "`constraints`")
        is_pure = arguments.flag(is_pure, "`is_pure`")
        results = _assembly(text, constraints, operands, types, is_pure, pack)
    return tuple(results) if isinstance(dtype, tuple) else results[0]


def _approximated(name: str, operand: Any, types: list[DType]) -> Any:
    x = of_kind(operand, rules.DATA, f"`{name}.approx.f32`")
    if x._element is not F32 or types != [F32]:
        message = f"`{name}.approx.f32` takes an f32 and gives one, not {x._element} and "
        raise error("bad-type", message + ", ".join(map(str, types)))
    return _from_libdevice(_APPROXIMATED[name])(x)


def _assembly(
    text: str,
    constraints: str,
    operands: Sequence[Any],
    types: list[DType],
    is_pure: bool,
    pack: int,
) -> list[tensor]:
    b, tiles = builder(), [to_tensor(operand) for operand in operands]
    shape = joint_shape(*tiles) if tiles else ()
    handles = [stretch(tile, shape).handle for tile in tiles]
    handles = [b.bitcast(x, U64) if x.element.kind == "pointer" else x for x in handles]
    try:
        registers(text, constraints, pack, types, [x.dtype for x in handles])
    except InvalidIR as flaw:
        raise error("bad-argument", f"the assembly {flaw}") from None
    names = " ".join(map(str, types))
    parts: dict[str, Any] = {
        "text": text,
        "constraints": constraints,
        "pack": pack,
        "results": names,
    }
    # A pure op may run for lanes and in branches where an address would not be valid.
    if is_pure and handles and not touches_memory(text, constraints):
        return [tensor(b.emit(ops.ASM, *handles, **parts, result=n)) for n in range(len(types))]
    if any(size & (size - 1) for size in shape):
        message = f"assembly with effects needs sides that are powers of two, not {list(shape)}"
        raise error("bad-argument", message, "it would also run for the lanes that pad the tile")
    return list(map(tensor, b.op(ops.ORDERED_ASM, handles, **parts)))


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
