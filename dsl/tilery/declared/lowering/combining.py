"""The built-ins that run along axes. Each takes an axis, and most also a list of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilery.declared.building.reductions import Binder
from tilery.declared.building.site import Site
from tilery.declared.graph import Kind, Node
from tilery.declared.lowering.arithmetic import addend, common_type, like, meet, operate
from tilery.declared.lowering.deferring import defer
from tilery.language import arguments
from tilery.language.context import builtin, error
from tilery.language.reductions import users_region
from tilery.language.semantic import convert, of_kind
from tilery.language.values import Operand, is_number, tensor
from tilery_compiler.ir import rules
from tilery_compiler.ir.types import BOOL, I64, DType

#: By name.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
_TAKE_ONE_AXIS = ("argmax", "argmin", "cumsum", "cumprod", "associative_scan")


def _along(
    name: str,
    operands: Sequence[tensor],
    axis: object,
    make: Callable[..., list[Node]],
    dtype: DType | None = None,
    helper: object = None,
) -> list[tensor]:
    """`make` takes a `Binder`, and then any helper as a `Combiner`."""
    given = axis if isinstance(axis, tuple) else () if axis is None else (axis,)
    if len(given) > 1 and name in _TAKE_ONE_AXIS:
        raise error("bad-axis", f"`{name}` takes one axis, not {len(given)}")
    axes, count = [x for x in given if isinstance(x, tensor)], len(operands)

    def build(site: Site, *values: Any) -> list[Node]:
        along = [*values[count : count + len(axes)], *[None] * (len(given) - len(axes))]
        return make(Binder(site, name, values[:count], along), *values[count + len(axes) :])

    types = [dtype or x.handle.dtype for x in operands]
    regions = [] if helper is None else [users_region(helper, operands)]
    return [*map(like, operands, defer(build, [*operands, *axes], types, regions))]


def _named(name: str, function: Callable[..., Any]) -> None:
    function.__name__ = name
    FUNCTIONS[name] = builtin(function)


def _reduction(
    name: str, prepare: Callable[[Operand], tensor], make: Callable[[Binder], list[Node]]
) -> None:
    def function(input: Operand, axis: Any = None) -> tensor:
        return _along(name, [prepare(input)], axis, make)[0]

    _named(name, function)


def _plain(kind: Kind, prepare: Callable[[Operand], tensor]) -> None:
    _reduction(kind, prepare, lambda binder: binder.fold(kind))


def _extremes(kind: Kind, indexed: Kind, on_numbers: Callable[..., Any]) -> None:
    def place(input: Operand, axis: Any = None) -> tensor:
        return _along(indexed, meet(input), axis, lambda binder: binder.place(indexed), I64)[0]

    def extreme(input: Operand, axis: Any = None, return_indices: Any = False) -> Any:
        if is_number(input) and is_number(axis):
            return on_numbers(input, axis)
        (best,) = _along(kind, meet(input), axis, lambda binder: binder.fold(kind))
        is_indexed = arguments.flag(return_indices, "`return_indices`")
        return (best, place(input, axis)) if is_indexed else best

    _named(indexed, place)
    _named(kind, extreme)


def _running(name: str, kind: Kind) -> None:
    def function(input: Operand, axis: Any = None, reverse: Any = False) -> tensor:
        backward = arguments.flag(reverse, "`reverse`")
        return _along(name, [addend(input)], axis, lambda binder: binder.scan(kind, backward))[0]

    _named(name, function)


def _bitwise(name: str, symbol: str) -> None:
    def function(input: Operand, axis: Any = None) -> tensor:
        operands = meet(of_kind(input, rules.BITS, f"`{name}`"), keeps_bools=True)
        helper = builtin(lambda x, y: operate(symbol, x, y))
        return _along(name, operands, axis, Binder.fold, helper=helper)[0]

    _named(name, function)


def _mean(input: Operand, axis: Any = None) -> tensor:
    dtype, untyped = common_type([input], as_float=True)
    (mean,) = _along("mean", [addend(input)], axis, lambda binder: binder.mean(dtype), dtype)
    return tensor(mean.handle, widens=untyped)


def _with_helper(name: str, input: Any, axis: Any, helper: Any, make: Callable[..., Any]) -> Any:
    if helper is None:
        raise error("bad-combine", f"`{name}` needs a helper that combines two values")
    given = input if isinstance(input, tuple) and input else (input,)
    operands = [meet(x, keeps_bools=True)[0] for x in given]
    results = _along(name, operands, axis, make, helper=helper)
    return tuple(results) if isinstance(input, tuple) else results[0]


def _reduce(input: Operand, axis: Any, combine_fn: Any) -> Any:
    return _with_helper("reduce", input, axis, combine_fn, Binder.fold)


def _scan(input: Operand, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
    backward = arguments.flag(reverse, "`reverse`")
    return _with_helper(
        "associative_scan", input, axis, combine_fn, lambda binder, how: binder.scan(how, backward)
    )


_plain("sum", addend)
_plain("prod", addend)
_plain("any", lambda x: convert(x, BOOL))
_plain("all", lambda x: convert(x, BOOL))
_reduction("softmax", lambda x: meet(x, as_float=True)[0], Binder.softmax)
_reduction("logsumexp", lambda x: meet(x, as_float=True)[0], Binder.logsumexp)
_extremes("max", "argmax", max)
_extremes("min", "argmin", min)
_running("cumsum", "sum")
_running("cumprod", "prod")
_bitwise("xor_sum", "^")
_bitwise("reduce_or", "|")
_named("mean", _mean)
_named("reduce", _reduce)
_named("associative_scan", _scan)
