"""`kernel[grid](...)` in a graph: one operator, `tilery::launch`, serves every kernel.

A grid may close over symbolic sizes, so it is computed while tracing, for each config that an
autotuner might choose. Tuning itself waits until the graph runs, when there is memory to time.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from tilery.arrays.values import as_dtype
from tilery.arrays.wrappers import TensorDescriptor, TensorWrapper
from tilery.launch.dispatch import Dispatcher
from tilery.pytorch.bases import put_together, take_apart
from tilery.pytorch.forms import flattened, object_of, rebuilt, token_of, with_leaves
from tilery.pytorch.gradients import refuse_tangents
from tilery.pytorch.schema import complemented, specialized
from tilery.pytorch.shapes import Example, Shapes
from tilery.runtime.autotuning import Autotuner
from tilery.runtime.decorators import Heuristics
from tilery.runtime.kernel import Kernel
from tilery_compiler.diagnostics import CallError, CompileError

Named = dict[str, Any]


def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    """`torch.compile` traces this, down to `_record`."""
    if not _has_tensors((*args, *kwargs.values())):
        kernel.run(*args, grid=grid, warmup=False, **kwargs)
        return
    named = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
    token, choices = token_of(kernel), _choices(kernel, named)
    # For each grid, the constants that it was computed for.
    constants: list[Named] = [] if callable(grid) else [{}]
    grids = [] if callable(grid) else [grid]
    for config, computed in choices if callable(grid) else ():
        given = {**named, **config, **computed}
        constants.append({name: value for name, value in config.items() if name not in computed})
        grids.append(grid({**_known(token, given), **given}))
    _record(token, *map(flattened, ((args, kwargs), choices, constants, grids)))


def _has_tensors(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(_has_tensors(part) for part in value)
    is_wrapped = isinstance(value, TensorDescriptor | TensorWrapper)
    return _has_tensors(value.base) if is_wrapped else isinstance(value, torch.Tensor)


def _choices(kernel: Any, named: Named) -> list[tuple[Named, Named]]:
    """What the kernel's decorators may add to a call: a config, and what heuristics make of it."""
    if isinstance(kernel, Autotuner):
        return [
            ({**config.kwargs, **inner}, computed)
            for config in kernel.configs
            for inner, computed in _choices(kernel.fn, {**config.all_kwargs(), **named})
        ]
    if isinstance(kernel, Heuristics):
        values: Named = {}
        for name, choose in kernel.values.items():
            values[name] = choose({**named, **values})
        inner = _choices(kernel.fn, {**named, **values})
        return [(config, {**values, **computed}) for config, computed in inner]
    return [({}, {})]


def _known(token: str, given: Named) -> Named:
    """What a grid may read beside the arguments: defaults, and the sizes of a `.tile` kernel."""
    defaults, sizes = _declared(token)
    values = _sizes(token, flattened(given)).shape[1:] if sizes else ()
    return {**dict(defaults), **dict(zip(sizes, values, strict=True))}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _declared(token: str) -> tuple[tuple[tuple[str, Any], ...], tuple[str, ...]]:
    kernel = _innermost(object_of(token))
    signature = kernel.dispatcher.spec.signature
    fixed = (p for p in signature.parameters if p.default and not (p.is_array or p.default.names))
    defaults = {p.name: p.default.evaluate({}) for p in fixed if p.default}
    defaults |= {p.name: p.default for p in getattr(kernel, "params", ()) if p.has_default}
    numbers = tuple(pair for pair in defaults.items() if isinstance(pair[1], int | float))
    return numbers, tuple(signature.sizes)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _sizes(token: str, given: Any) -> torch.Tensor:
    """As the shape of a tensor without elements, which is how symbols can be returned."""
    spec = _innermost(object_of(token)).dispatcher.spec
    scope = Shapes(spec, {n: v for n, v in rebuilt(given).items() if v is not None}).scope
    return torch.empty([0, *(scope[name] for name in spec.signature.sizes)])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _record(token: str, arguments: Any, choices: Any, constants: Any, grids: Any) -> None:
    tensors: list[torch.Tensor] = []
    numbers: list[Any] = []

    def lifted(leaf: Any) -> Any:
        """A tensor or a symbol becomes an input of the operator, and leaves its place here."""
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            return "tensor", len(tensors) - 1
        if isinstance(leaf, torch.SymInt | torch.SymFloat):
            numbers.append(leaf)
            return "number", len(numbers) - 1
        return specialized(leaf)

    call, choices = with_leaves(arguments, lifted), rebuilt(choices)
    written = _written(object_of(token), call, tensors, numbers, choices)
    dispatcher = _innermost(object_of(token)).dispatcher
    if dispatcher.loses_gradients(as_dtype("", tensors[place].dtype, None) for place in written):
        args, kwargs = rebuilt(arguments)
        _refuse_gradients(dispatcher, dispatcher.by_name(args, kwargs))
    reads, writes, bases, views = take_apart(tensors, written)
    memory = flattened(([(*base,) for base in bases], [(*view,) for view in views]))
    constants = with_leaves(constants, specialized)
    form = json.dumps(
        [token, call, constants, with_leaves(grids, lifted), with_leaves(memory, lifted)]
    )
    reads, writes = ([t.detach() if t.requires_grad else t for t in x] for x in (reads, writes))
    _launch(reads, writes, _complemented(numbers), form)


def _refuse_gradients(dispatcher: Dispatcher, named: Named) -> None:
    named = {n: v.base if isinstance(v, TensorWrapper) else v for n, v in named.items()}
    refuse_tangents(named)
    for name, value in named.items():
        if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
            dispatcher.refuse_gradient(name)


def _complemented(numbers: Sequence[Any]) -> list[Any]:
    return [complemented(n) if isinstance(n, int | torch.SymInt) else n for n in numbers]


def _layers(kernel: Any) -> Iterator[Any]:
    yield kernel
    if isinstance(kernel, Autotuner | Heuristics):
        yield from _layers(kernel.fn)


def _tuners(kernel: Any) -> list[Autotuner]:
    return [layer for layer in _layers(kernel) if isinstance(layer, Autotuner)]


def _has_hooks(kernel: Any) -> bool:
    return bool(getattr(_innermost(kernel), "pre_run_hooks", ())) or any(
        tuner.user_defined_pre_hook
        or tuner.user_defined_post_hook
        or any(config.pre_hook for config in tuner.configs)
        for tuner in _tuners(kernel)
    )


def _innermost(kernel: Any) -> Kernel:
    *_, last = _layers(kernel)
    if not isinstance(last, Kernel):
        message = f"PyTorch cannot trace a launch through a `{type(last).__name__}`"
        raise CallError("untraceable", message, help="call it under `torch.compiler.disable`")
    return last


def _written(
    kernel: Any,
    call: Any,
    tensors: Sequence[torch.Tensor],
    numbers: Sequence[Any],
    choices: Sequence[tuple[Named, Named]],
) -> list[int]:
    """The places of the tensors that any choice may write."""
    dispatcher, example = _innermost(kernel).dispatcher, Example()
    examples = [example.of("a tensor", tensor) for tensor in tensors]
    args, kwargs = rebuilt(call, tensor=examples.__getitem__, number=numbers.__getitem__)
    named, declared = dispatcher.by_name(args, kwargs), dispatcher.spec.signature.by_name
    names = [name for t in _tuners(kernel) for name in (*t.reset_to_zero, *t.restore_value)]
    names += (name for name, parameter in declared.items() if parameter.access != "in")
    found = [named.get(name) for name in names]
    try:
        calls = [config | named | computed for config, computed in choices]
        found += _stored_to(dispatcher, calls, example)
    except CallError:
        if not example.is_guessed:
            raise
        found += (named.get(name) for name in declared if declared[name].kind != "array")
    arrays = {id(array.base if isinstance(array, TensorWrapper) else array) for array in found}
    return [place for place, array in enumerate(examples) if id(array) in arrays]


def _stored_to(dispatcher: Any, calls: Sequence[Named], example: Example) -> list[Any]:
    """The arrays that the IR of any of the calls writes. An autotuner skips those that fail."""
    constants = {p.name for p in dispatcher.spec.signature.parameters if p.kind == "const"}
    arrays, errors = [], []
    for named in calls:
        # A constant may decide what is written, so the graph must hold for its value alone.
        settle = {n: specialized if n in constants else partial(example.of, n) for n in named}
        settled = {n: rebuilt(with_leaves(flattened(v), settle[n])) for n, v in named.items()}
        try:
            _, values, _, plan = dispatcher.prepare((), settled)
            arrays += [values[slot] for slot in plan.written if slot < len(values)]
        except CompileError as error:
            errors.append(error)
    if len(errors) == len(calls):
        raise errors[0]
    return arrays


@torch.library.custom_op(
    "tilery::launch",
    mutates_args=["written"],
    schema="(Tensor[] read, Tensor(a!)[] written, Scalar[] numbers, str form) -> ()",
)
def _launch(
    read: Sequence[torch.Tensor], written: Sequence[torch.Tensor], numbers: Sequence[Any], form: str
) -> None:
    token, call, constants, grids, memory = _parsed(form)
    kernel, fill = object_of(token), partial(rebuilt, number=_complemented(numbers).__getitem__)
    with put_together(read, written, *fill(memory), guard=_has_hooks(kernel)) as tensors:
        fill = partial(fill, tensor=tensors.__getitem__)
        args, kwargs = fill(call)
        kernel.run(*args, grid=partial(_grid_for, constants, fill(grids)), warmup=False, **kwargs)


@lru_cache(maxsize=4096)
def _parsed(form: str) -> tuple[Any, ...]:
    token, call, constants, grids, memory = json.loads(form)
    return token, call, rebuilt(constants), grids, memory


def _grid_for(constants: Sequence[Named], grids: Sequence[Any], named: Named) -> Any:
    for wanted, grid in zip(constants, grids, strict=True):
        # The graph holds a list as a tuple, as `flattened` does.
        if all(flattened(named.get(name)) == flattened(value) for name, value in wanted.items()):
            return grid
    message = "pruning made a new config, for which the traced graph holds no grid"
    raise CallError("bad-grid", message, help="list it among the kernel's `configs`")
