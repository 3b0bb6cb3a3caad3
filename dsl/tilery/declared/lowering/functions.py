"""What each built-in means in a declared kernel. An elementwise one stays a name in the graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import MethodType
from typing import Any

from tilery import language
from tilery.declared.graph import Apply, Node
from tilery.declared.lowering import arithmetic, combining
from tilery.declared.lowering.arithmetic import index_of, is_float, like, meet, operate
from tilery.declared.lowering.deferring import defer, lowering
from tilery.frontend.lowering.precision import variable
from tilery.frontend.tile_names import name_of_builtin
from tilery.language import arguments
from tilery.language.context import builder, error
from tilery.language.math import PropagateNan
from tilery.language.ranges import LoopRange, bounds_of
from tilery.language.semantic import convert
from tilery.language.values import Operand, is_number, tensor
from tilery_compiler.diagnostics import CompileError
from tilery_compiler.ir.core import Block, Value
from tilery_compiler.ir.types import BOOL, DType

Function = Callable[..., Any]

_ELEMENTWISE_MODULES = ("tilery.language.math", "tilery.language.random", "tilery.language.extra.")
#: They make no ops but those that the graph has too.
_UNCHANGED = frozenset((
    "assume", "cast", "condition", "device_assert", "expect_zero", "next_power_of_2",
    "static_assert", "static_print", "static_range", "to", "zeros_like",
))  # fmt: skip
_WAYS_OUT = {
    ("program_id", "num_programs", "arange"): "an axis stands for all of its indices: `axis i < N`",
    ("dot", "dot_scaled"): "write the sum, as in `sum(a[m, k] * b[k, n], k)`",
    ("zeros", "full"): "a number needs no shape: write `0.0`, or `f32(0)`",
    ("histogram", "atomic_add"): "`y[index] += value` adds every term, and never races",
    ("load", "store", "gather", "flip"): "index an array, or a local one such as `t[i] = value`",
    ("trans", "permute", "broadcast", "broadcast_to", "expand_dims"): "operands line up by name",
    ("map_elementwise",): "call the helper itself: it may branch and loop on values with axes",
    ("print", "device_print", "breakpoint"): "store the value to an `out` array, and print that",
}


def stand_in(function: Function) -> Function:
    if isinstance(function, MethodType):
        return MethodType(stand_in(function.__func__), function.__self__)
    is_own = function.__module__.startswith("tilery.declared.")
    return function if is_own else _stand_in(function)


@cache
def _stand_in(function: Function) -> Function:
    name, module = function.__name__, function.__module__
    if name in _UNCHANGED:
        return function
    if module == "tilery.language.reductions" and name in combining.FUNCTIONS:
        return combining.FUNCTIONS[name]
    if not module.startswith("tilery.language.extra.") and name in _OWN:
        return _with_signature(function, _OWN[name])
    if module.startswith(_ELEMENTWISE_MODULES):
        return _with_signature(function, lambda *given: _by_name(function, given))

    def refuse(*_: object, **__: object) -> None:
        hint = next((hint for names, hint in _WAYS_OUT.items() if name in names), None)
        message = f"`{name}` belongs to explicit kernels, and this one has axes"
        raise error("explicit-only", message, hint or "use it in a kernel without `axis`")

    return refuse


def _with_signature(original: Function, meaning: Function) -> Function:
    """Takes what `original` takes, and gives it to `meaning` by position."""
    signature = inspect.signature(original)

    @wraps(original)
    def call(*given: Any, **keywords: Any) -> Any:
        bound = signature.bind(*given, **keywords)
        count = max(map(list(signature.parameters).index, bound.arguments), default=-1) + 1
        bound.apply_defaults()
        return meaning(*bound.args[: max(count, len(given))])

    return call


def _by_name(function: Function, given: Sequence[Any]) -> Any:
    if function is language.abs and is_number(given[0]):
        return abs(given[0])
    if function.__name__ == "pow" and is_number(given[1]) and given[1] in (1, 2, 3, 4):
        return operate("**", *meet(given[0], as_float=True), given[1])
    parameters = list(inspect.signature(function).parameters.values())
    parameters += parameters[-1:] * (len(given) - len(parameters))
    # Built-ins annotate their compile-time parameters as `Any`, and call an integer operand `n`.
    places = [n for n in range(len(given)) if parameters[n].annotation != "Any"]
    numeric = [n for n in places if parameters[n].name != "n"]
    values = [
        meet(x)[0] if n in places else arguments.known(x, f"`{parameters[n].name}`")
        for n, x in enumerate(given)
    ]
    types = None
    if not any(is_float(given[n]) for n in numeric):
        try:
            types = _result_types(function, values)
        except CompileError as problem:
            if problem.diagnostic.code != "bad-type":
                raise
    if types is None:
        for n, x in zip(numeric, meet(*(given[n] for n in numeric), as_float=True), strict=True):
            values[n] = x
        types = _result_types(function, values)
    name, is_tuple = name_of_builtin(function), isinstance(types, tuple)
    items = types if isinstance(types, tuple) else (types,)

    def build(_: object, *nodes: Node) -> list[Node]:
        operands = dict(zip(places, nodes, strict=True))
        parts = tuple(operands.get(n, x) for n, x in enumerate(values))
        return [Apply(t, name, parts, n if is_tuple else None) for n, t in enumerate(items)]

    results = defer(build, [values[n] for n in places], items, is_elementwise=True)
    results = [like(values[numeric[0]], result) for result in results]
    return tuple(results) if is_tuple else results[0]


_TYPES: dict[tuple[object, ...], DType | tuple[DType, ...]] = {}


def _result_types(function: Function, values: Sequence[Any]) -> DType | tuple[DType, ...]:
    """Found by running the function itself, in a block that is thrown away."""
    key = (function, *(x.handle.type if isinstance(x, tensor) else repr(x) for x in values))
    if key not in _TYPES:
        blanks = (tensor(Value(x.handle.type)) if isinstance(x, tensor) else x for x in values)
        with builder().inside(Block()):
            made = function(*blanks)
        is_tuple = isinstance(made, tuple)
        _TYPES[key] = tuple(x.handle.dtype for x in made) if is_tuple else made.handle.dtype
    return _TYPES[key]


def _extreme(name: str) -> Function:
    def choose(x: Operand, y: Operand, propagate_nan: Any = PropagateNan.NONE) -> tensor:
        mode = arguments.choice(propagate_nan, tuple(PropagateNan), "`propagate_nan`")
        return arithmetic.extreme(name, x, y, mode is PropagateNan.ALL)

    return choose


def _clamp(x: Operand, low: Operand, high: Operand, *mode: Any) -> Any:
    x, low, high = meet(x, low, high)
    return _OWN["minimum"](_OWN["maximum"](x, low, *mode), high, *mode)


def _fma(*operands: Operand) -> Any:
    x, y, z = meet(*operands)
    return _by_name(language.fma, (x, y, z)) if is_float(x) else x * y + z


def _cdiv(x: Operand, divisor: Operand) -> Any:
    if is_number(x) and is_number(divisor):
        return language.cdiv(x, divisor)
    less = divisor - 1 if is_number(divisor) else operate("-", divisor, 1)
    return operate("//", operate("+", x, less), divisor)


def _range(first: Operand, second: Operand = None, step: Operand = None, *_: object) -> LoopRange:
    """Its index is an i64, as an axis is."""
    start, stop, step = (index_of(x, "`range`") for x in bounds_of(first, second, step))
    return LoopRange(start, stop, step)


def _operator(symbol: str) -> Function:
    return lambda x, y, *_: operate(symbol, x, y)


_OWN: dict[str, Function] = {
    "add": _operator("+"),
    "sub": _operator("-"),
    "mul": _operator("*"),
    "fdiv": _operator("/"),
    "logical_and": lambda x, y: convert(x, BOOL) & convert(y, BOOL),
    "logical_or": lambda x, y: convert(x, BOOL) | convert(y, BOOL),
    "where": arithmetic.where,
    "minimum": _extreme("minimum"),
    "maximum": _extreme("maximum"),
    "clamp": _clamp,
    "fma": _fma,
    "cdiv": _cdiv,
    "range": _range,
    "to_tensor": lambda x: variable(lowering(), x),
    **dict.fromkeys(("multiple_of", "max_contiguous", "max_constancy"), lambda x, _: x),
}
