"""Calls: of helpers, which are lowered in place, of built-ins, and of Python at compile time."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from functools import partial, reduce
from types import MethodType
from typing import Any

from tilery import language
from tilery.frontend import habits
from tilery.frontend.definitions import Definition, definition_of
from tilery.frontend.dependencies import Dependency, same_constant
from tilery.frontend.lowering import debugging, precision
from tilery.frontend.lowering.branches import reach, scope
from tilery.frontend.lowering.names import Closure, attribute
from tilery.frontend.lowering.state import FLAGS, RESULT, UNSET, Frame, Lowering
from tilery.frontend.python_source import PythonFunction
from tilery.language import dtypes, limits
from tilery.language.constants import constexpr, plain
from tilery.language.context import builtin, current
from tilery.language.places import ArrayParameter
from tilery.language.records import Record
from tilery.language.values import Table, describe, is_runtime, leaves, map_tensors, tensor
from tilery_compiler.diagnostics import CompileError, did_you_mean
from tilery_compiler.ir import ops

Keywords = Mapping[str, Any]
#: Compile-time values that hold no others.
_DATA = (int, float, str, type(None), dtypes.dtype)


def _extreme(on_constants: Any, on_tensors: Any) -> Callable[..., Any]:
    def choose(*values: Any, **keywords: Any) -> Any:
        if not is_runtime(values):
            own = {name: keywords[name] for name in keywords.keys() - {"propagate_nan"}}
            return on_constants(*values, **own)
        items = values[0] if len(values) == 1 else values
        return reduce(partial(on_tensors, **keywords), items)

    choose.__name__ = on_constants.__name__
    return builtin(choose)


def _conversion(on_constants: type, dtype: dtypes.dtype) -> Callable[..., Any]:
    def convert(*values: Any) -> Any:
        if not (len(values) == 1 and isinstance(x := values[0], tensor)):
            return on_constants(*values)
        return x if x.dtype.kind() is dtype.kind() else x.to(dtype)

    convert.__name__ = on_constants.__name__
    return builtin(convert)


@builtin
def _getattr(owner: object, name: Any, *default: object) -> Any:
    low = current()
    assert isinstance(low, Lowering)
    if default and not _hasattr(owner, name):
        return default[0]
    return attribute(low, owner, name)


@builtin
def _hasattr(owner: object, name: Any) -> bool:
    return hasattr(owner, name) or (name == "value" and not is_runtime(owner))


@builtin
def _isinstance(value: object, classes: Any) -> bool:
    asked = classes if isinstance(classes, tuple) else (classes,)
    return isinstance(value, classes) or (constexpr in asked and not is_runtime(value))


#: Python's built-ins that mean something else, or more, in a kernel.
_STAND_INS: dict[object, Any] = {
    abs: language.abs,
    bool: _conversion(bool, dtypes.int1),
    breakpoint: debugging.breakpoint,
    dict: builtin(lambda *items, **named: Table(*items, **named)),
    float: _conversion(float, dtypes.float32),
    getattr: _getattr,
    hasattr: _hasattr,
    int: _conversion(int, dtypes.int32),
    isinstance: _isinstance,
    max: _extreme(max, language.maximum),
    min: _extreme(min, language.minimum),
    print: debugging.print,
    range: language.range,
}
#: Python's callables that only hold or inspect their arguments, and so may take run-time values.
_STRUCTURAL = (
    *(constexpr, partial, enumerate, len, list, reversed, slice),
    *(builtins.sum, tuple, type, zip),
)


def call(low: Lowering, function: Any, arguments: Sequence[Any], keywords: Keywords) -> Any:
    low.builder.step()
    if hasattr(function, "is_builtin"):
        return _call_builtin(low, function, arguments, keywords)
    if isinstance(function, partial):
        bound = {name: plain(value) for name, value in function.keywords.items()}
        first = plain(function.args)
        return call(low, plain(function.func), (*first, *arguments), {**bound, **keywords})
    if isinstance(function, MethodType):
        return call(low, function.__func__, (function.__self__, *arguments), keywords)
    if isinstance(helper := definition_of(function), Definition):
        return _call_helper(low, helper, arguments, keywords)
    if isinstance(function, dtypes.dtype):
        if len(arguments) != 1:
            raise low.error("bad-call", f"a cast takes one value, not {len(arguments)}")
        return call(low, language.cast, (*arguments, function), keywords)
    if not callable(function):
        hint = "a variable hides the function of the same name, if there is one"
        raise low.error("bad-call", f"{describe(function)} cannot be called", hint)
    for original, stand_in in _STAND_INS.items():
        if function is original:
            return _call_builtin(low, stand_in, arguments, keywords)
    if hasattr(function, "__triton_builtin__"):
        named = {name: _as_constexpr(value) for name, value in keywords.items()}
        with low.running_python(f"`{_name_of(function)}`", (Exception,)):
            result = plain(function(*map(_as_constexpr, arguments), **named))
    else:
        result = _call_python(low, function, arguments, keywords)
    receiver = getattr(function, "__self__", None)
    return low.traced(_name_of(function), [receiver, *arguments, *keywords.values()], result)


def _as_constexpr(value: object) -> object:
    return constexpr(value) if isinstance(value, int | float | str) else value


def _name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _call_builtin(
    low: Lowering, function: Callable[..., Any], arguments: Sequence[Any], keywords: Keywords
) -> Any:
    function = low.stand_in(function)
    with low.running_python(f"`{_name_of(function)}`"):
        try:
            result = precision.compute(low, function, *arguments, **keywords)
        except TypeError:
            _explain_misfit(low, function, arguments, keywords)
            raise
    return low.traced(_name_of(function), [*arguments, *keywords.values()], result)


def _explain_misfit(
    low: Lowering, function: Callable[..., Any], arguments: Sequence[Any], keywords: Keywords
) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as problem:
        names = list(signature.parameters)
        unknown = next((keyword for keyword in keywords if keyword not in names), None)
        message = f"`{_name_of(function)}` has no parameter `{unknown}`"
        if unknown is None:
            message = f"wrong call of `{_name_of(function)}`: {problem}".replace("'", "`")
        hint = habits.keyword_hint(unknown or "", names, is_declared=low.is_declared)
        hint = hint or f"it takes ({', '.join(names)})"
        raise low.error("bad-call", message, hint) from None


def _call_python(
    low: Lowering, function: Callable[..., Any], arguments: Sequence[Any], keywords: Keywords
) -> Any:
    name = _name_of(function)
    if function is len and arguments and isinstance(array := arguments[0], ArrayParameter):
        message = f"`len` takes a tuple, not the array `{array.name}`"
        raise low.error("bad-type", message, f"its first size is `{array.name}.shape[0]`")
    holder = getattr(function, "__self__", None)
    has_tensors = is_runtime((*arguments, *keywords.values()))
    if has_tensors and not (_takes_tensors(function) or isinstance(holder, Table)):
        if inspect.isfunction(function):
            return _call_helper(low, PythonFunction(function), arguments, keywords)
        hint = "use the function of `tilery.language`; `x.to(dtype)` converts"
        raise low.error("not-constant", f"`{name}` takes only compile-time values", hint)

    def compute() -> object:
        result = function(*arguments, **keywords)
        is_lazy = isinstance(result, Iterator | ItemsView | KeysView | ValuesView)
        return tuple(result) if is_lazy else result

    is_users = inspect.isfunction(function) and not str(function.__module__).startswith("tilery.")
    with low.running_python(f"`{name}`", (Exception,)):
        if (is_users or type(holder) is dict) and not has_tensors:
            # We cannot see what it reads, so its result is what is watched.
            return _watched(low, name, compute)
        return plain(compute())


def _watched(low: Lowering, name: str, compute: Callable[[], object]) -> Any:
    """Unless it made ops or a new object, such as a class, which no later call would equal."""
    steps, result = low.builder.steps, plain(compute())
    is_data = all(isinstance(leaf, _DATA) for leaf in leaves(result))
    if low.builder.steps == steps and (is_data or same_constant(plain(compute()), result)):
        low.dependencies.reads[id(compute), name] = Dependency(f"{name}()", result, compute)
    return result


def _takes_tensors(function: object) -> bool:
    if isinstance(function, type) and issubclass(function, tuple | Record):
        return True
    is_replace = getattr(function, "__name__", None) == "_replace"
    return is_replace or function in _STRUCTURAL or hasattr(function, "is_constexpr_function")


def _call_helper(
    low: Lowering, helper: Definition, arguments: Sequence[Any], keywords: Keywords
) -> Any:
    _check_recursion(low, helper)
    given = _bind(low, helper, arguments, keywords)
    low.frames.append(Frame(helper, low.builder.span))
    with low.region() as body:
        result = run_frame(low, given)
    low.frames.pop()
    if not body.ops:
        return result
    if not all(isinstance(leaf, (tensor, *_DATA)) for leaf in leaves(result)):
        # The result may hold values of the helper's, which could not leave a region unseen.
        low.builder.block.ops += body.ops
        return result
    body.results = [leaf.handle for leaf in leaves(result) if isinstance(leaf, tensor)]
    results = iter(low.builder.op(ops.CALL, regions=[body], name=helper.name))
    return map_tensors(lambda leaf: tensor(next(results), widens=leaf._widens), result)


def _check_recursion(low: Lowering, helper: Definition) -> None:
    low.recursive_calls += any(frame.definition is helper for frame in low.frames)
    if len(low.frames) > limits.CALL_DEPTH:
        what, limit = "the depth of calls", limits.CALL_DEPTH
    elif low.recursive_calls > limits.RECURSIVE_CALLS:
        what, limit = "the number of recursive calls", limits.RECURSIVE_CALLS
    else:
        return
    hint = "helpers are inlined, so a recursion must end soon, on compile-time values"
    raise limits.exceeded(f"{what} at `{helper.name}`", limit, low.builder.span, hint)


def run_frame(low: Lowering, given: Mapping[str, Any]) -> Any:
    """Lowers the body of the innermost frame, whose other parameters take their defaults."""
    frame = low.frame
    definition, node = frame.definition, frame.definition.node
    if not isinstance(definition, Closure):
        low.dependencies.definitions.add(definition)
    frame.variables |= given
    with low.at(node):
        for name, default in default_nodes(node.args).items():
            if name not in given:
                computed = definition.defaults()
                value = plain(computed[name]) if name in computed else low.evaluate(default)
                frame.variables[name] = value
        with scope(low, ()):
            low.execute(node.body)
            if reach(low):
                finish(low, UNSET if definition.language == "python" else None)
    return None if frame.variables[RESULT] is UNSET else frame.variables[RESULT]


def finish(low: Lowering, result: object) -> None:
    low.frame.variables |= {**dict.fromkeys(FLAGS, True), RESULT: result}


def default_nodes(parameters: ast.arguments) -> dict[str, ast.expr]:
    positional = [*parameters.posonlyargs, *parameters.args]
    first_optional = len(positional) - len(parameters.defaults)
    pairs = [
        *zip(positional[first_optional:], parameters.defaults, strict=True),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs if default is not None}


def _bind(
    low: Lowering, helper: Definition, arguments: Sequence[Any], keywords: Keywords
) -> dict[str, Any]:
    parameters = helper.node.args
    positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    names = positional + [parameter.arg for parameter in parameters.kwonlyargs]

    def misfit(message: str, hint: str | None = None) -> CompileError:
        usage = f"it is defined at {helper.span} and takes ({', '.join(names)})"
        return low.error("bad-call", message, hint or usage)

    given = dict(zip(positional, arguments, strict=False))
    if parameters.vararg:
        given[parameters.vararg.arg] = tuple(arguments[len(positional) :])
    elif len(arguments) > len(positional):
        message = f"too many arguments for `{helper.name}`: {len(arguments)}, for {len(positional)}"
        raise misfit(message)
    if parameters.kwarg:
        given[parameters.kwarg.arg] = Table({k: v for k, v in keywords.items() if k not in names})
    for name, value in keywords.items():
        if name in names and name in given:
            raise misfit(f"`{name}` is given twice")
        if name in names:
            given[name] = value
        elif not parameters.kwarg:
            raise misfit(f"`{helper.name}` has no parameter `{name}`", did_you_mean(name, names))
    optional = default_nodes(parameters)
    if missing := [name for name in names if name not in given and name not in optional]:
        raise misfit(f"`{helper.name}` needs a value for `{missing[0]}`")
    return given
