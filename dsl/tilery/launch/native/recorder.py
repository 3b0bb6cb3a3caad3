"""Turns a call that Python has just run into a `Shortcut`."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from types import FunctionType, NoneType
from typing import Any

from tilery.arrays.kinds import kind_of
from tilery.arrays.values import dtype_of
from tilery.frontend.definitions import Defined, Definition
from tilery.launch.dispatch import Call
from tilery.launch.native.outputs import current_stream, filler, maker
from tilery.launch.native.records import (
    MOST_SLOTS,
    MOST_WORDS,
    NUMBERS,
    Callback,
    Conversion,
    LaunchStep,
    PointerWord,
    ScalarWord,
    Shortcut,
    ShortcutTable,
)
from tilery.plan.evaluation import Evaluation
from tilery.plan.plan import Fill, PlannedLaunch
from tilery_compiler.backend.native import (
    DerivedWords,
    NativeExecutable,
    NativeLaunch,
    NeedsPython,
    Word,
)
from tilery_compiler.ir.types import F32, F64, DType

#: What cannot change, so that its address tells all about it.
_FIXED = (NoneType, bool, str, enum.Enum, FunctionType, Defined, Definition)


def native_launches(call: Call) -> list[tuple[NativeLaunch, list[Any]]]:
    """Each launch of a call, with its arguments. Raises `NeedsPython`, as `record` does."""
    if call.plan.copies:
        raise NeedsPython("an array must be copied")
    if any(isinstance(action, Evaluation) for action in call.plan.actions):
        raise NeedsPython("the interpreter runs it")
    found = []
    for launch in call.plan.launches:
        variant, arguments = launch.prepare(call.frame)
        if not isinstance(variant.executable, NativeExecutable):
            raise NeedsPython(f"its target is `{variant.compilation.target}`")
        found.append((variant.executable.native(call.plan.device), arguments))
    return found


def record(
    key: bytes,
    call: Call,
    launches: Sequence[tuple[NativeLaunch, list[Any]]],
    given: tuple[Any, ...],
    table: ShortcutTable,
    result: object,
) -> Shortcut:
    """`given` is what the caller passed, to which only constants may have been added since.

    `result` is what a bare kernel returned. An op's results are among the slots.
    """
    names, values, (kinds, handles, _), plan = call
    _require_recordable(call, given, table)
    unread, device = table.unread.intersection(names[: len(given)]), plan.device
    stream = None
    if device:
        stream = current_stream(device) if plan.stream is None else plan.stream.__index__
    words, pointers, steps, fills = b"", [], [], []
    scalars: list[ScalarWord] = []
    derived: list[DerivedWords] = []
    remaining = iter(launches)
    for action in plan.actions:
        if isinstance(action, Fill):
            kind, layout = kinds[action.slot], kinds[action.slot].layout("", handles[action.slot])
            fills.append(Callback(action.slot, filler(kind, layout, device, action.value)))
            continue
        assert isinstance(action, PlannedLaunch)
        (launch, arguments), start = next(remaining), len(words) // 8
        words += launch.record(action.grid, arguments)
        pointers += [PointerWord(start + Word.ARGUMENTS + p.place, p.slot) for p in action.pointers]
        scalars += _scalars(call, unread, action, launch.parameters, start + Word.ARGUMENTS)
        for word, reads, encode in launch.derived:
            derived.append(DerivedWords(start + word, tuple(start + r for r in reads), encode))
        entry = launch.function, launch.context, launch.kernel
        steps.append(LaunchStep(tuple(fills), start, stream, *entry, launch.conclude))
        fills = []
    if len(words) > 8 * MOST_WORDS or len(kinds) > MOST_SLOTS:
        raise NeedsPython("it has too many arguments")
    made = zip(kinds[len(values) :], plan.allocations, strict=True)
    return Shortcut(
        fingerprint=key,
        makers=tuple(maker(kind, allocation.layout, device) for kind, allocation in made),
        words=words,
        pointers=tuple(pointers),
        scalars=tuple(scalars),
        derived=tuple(derived),
        written=tuple(
            s for s in plan.written if s < len(values) and _has_version(values[s], table)
        ),
        steps=tuple(steps),
        after=tuple(fills),
        results=() if table.is_bare else tuple(-1 if s is None else s for s in plan.results),
        result=result,
        known=plan.known | dict(zip(names[len(given) :], values[len(given) :], strict=True)),
        names=names,
        kept=tuple(v.dtype if kind_of(v.__class__) else v for v in given),
    )


def _require_recordable(call: Call, given: tuple[Any, ...], table: ShortcutTable) -> None:
    names, values, frame, plan = call
    for name, value in zip(names, given, strict=False):
        if not _is_known(value, table):
            raise NeedsPython(f"`{name}` is of the class `{type(value).__name__}`")
    if any(frame.kinds[len(given) : len(values)]):
        raise NeedsPython("an array comes from a config")
    # A shortcut makes and fills arrays on the current stream.
    if plan.stream is not None and (plan.allocations or len(plan.launches) < len(plan.actions)):
        raise NeedsPython("it makes or fills an array on the given stream")
    if any(p.is_raw != table.is_raw for launch in plan.launches for p in launch.pointers):
        raise NeedsPython("it takes both raw pointers and shaped arrays")


def _has_version(array: object, table: ShortcutTable) -> bool:
    return type(array) in (table.torch.tensor, table.torch.parameter)


def _is_known(value: object, table: ShortcutTable) -> bool:
    """Whether the fingerprint tells enough about it."""
    if type(value) in (*NUMBERS, table.ndarray, table.torch.tensor, table.torch.parameter):
        return True
    return (
        type(value) in table.addresses or isinstance(value, _FIXED) or dtype_of(value) is not None
    )


def _scalars(
    call: Call,
    unread: frozenset[str],
    launch: PlannedLaunch,
    parameters: Sequence[DType | None],
    first: int,
) -> Iterator[ScalarWord]:
    """Those that the fingerprint leaves open. The others are in the launch record already."""
    for place, slot, _ in launch.scalars:
        if call.names[slot] in unread and type(call.values[slot]) in NUMBERS:
            dtype = parameters[place]
            assert isinstance(dtype, DType)
            if dtype in (F32, F64):
                conversion = Conversion.SINGLE if dtype is F32 else Conversion.DOUBLE
                yield ScalarWord(first + place, slot, conversion)
            elif dtype.is_float:
                raise NeedsPython(f"`{call.names[slot]}` must be rounded to {dtype}")
            else:
                low, high = dtype.limits
                yield ScalarWord(first + place, slot, Conversion.INTEGER, low, min(high, 2**63 - 1))
