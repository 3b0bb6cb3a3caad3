"""The table of instruction forms. An opcode that fits none, to its last modifier, is an error.

    @form("mul lo|hi sat? s32|u32")
    def _multiply(operands: Operands, part: str, sat: str, type: str) -> Run: ...

Each word of a form takes one modifier, wherever it stands in the opcode. The function gets the
operands, and the choice for every word that offers one, with "" for an absent optional word.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias, TypeVar

from tilery_compiler.ir.types import Array
from tilery_compiler.targets.nvidia.simulator.batch import Batch
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, ThreadFault
from tilery_compiler.targets.nvidia.simulator.operands import Operands

Run: TypeAlias = Callable[[Batch], None]


class Gate(NamedTuple):
    """Holds threads back. `opens` gets the mask of those that wait, and marks who may go on."""

    opens: Callable[[Batch, Array], Array]
    #: The code and message for threads that can never go on.
    failure: tuple[str, str]
    #: Whether it need not be asked when every thread is there.
    opens_for_all: bool = True


class Gated(NamedTuple):
    gate: Gate
    run: Run


class Jump(NamedTuple):
    """To an instruction's position, or out of the kernel."""

    to: int | None


Action: TypeAlias = Run | Gated | Jump
_Define = TypeVar("_Define", bound=Callable[..., Action])

SIGNED = "s16|s32|s64"
INTEGER = f"{SIGNED}|u16|u32|u64"
BITS = "b16|b32|b64"
SCOPE = "cta|cluster|gpu|sys"
SHARED = "shared|shared::cta"


class _Form(NamedTuple):
    words: list[str]
    since: str
    define: Callable[..., Action]

    def choices(self, opcode: str) -> list[str] | None:
        left, choices = opcode.split("."), []
        for word in self.words:
            options = word.removesuffix("?").split("|")
            found = next((modifier for modifier in left if modifier in options), "")
            if found:
                left.remove(found)
            elif not word.endswith("?"):
                return None
            if len(options) > 1 or word.endswith("?"):
                choices.append(found.removesuffix("::cta"))
        return None if left else choices


_FORMS: dict[str, list[_Form]] = defaultdict(list)


def form(pattern: str, *, since: str = "sm_80") -> Callable[[_Define], _Define]:
    """`since` is the first target with the form. One that ends in `a` is also the only one."""

    def enter(define: _Define) -> _Define:
        words = pattern.split()
        for name in words[0].split("|"):
            _FORMS[name].append(_Form(words, since, define))
        return define

    return enter


def decode(operands: Operands, target: str) -> Action:
    """What the instruction with these operands does. A form that takes none allows none."""
    define, choices = _find(operands.instruction.opcode, target)
    action = define(operands, *choices)
    if not operands.are_taken:
        operands.take(0)
    return action


@cache
def _find(opcode: str, target: str) -> tuple[Callable[..., Action], list[str]]:
    for candidate in _FORMS.get(opcode.partition(".")[0], ()):
        if (choices := candidate.choices(opcode)) is None:
            continue
        since = candidate.since
        if target != since and (since[-1] == "a" or int(target[3:].rstrip("af")) < int(since[3:])):
            raise BadPtx(f"`{opcode}` needs {since}, and the target is {target}")
        return candidate.define, choices
    raise BadPtx(f"the simulator does not know the instruction `{opcode}`")


def lanewise(
    operands: Operands,
    function: Callable[..., Array],
    result: str,
    *types: str,
    wider: bool = False,
) -> Run:
    """An instruction whose result is `function` of its other operands, in each thread alone."""
    destination, *sources = operands.take(1 + len(types))
    write = operands.writer(destination, result, wider=wider)
    reads = [operands.reader(s, t, wider=wider) for s, t in zip(sources, types, strict=True)]
    if len(reads) == 2:  # The commonest case, without the cost of a list.
        a, b = reads
        return lambda batch: write(batch, function(a(batch), b(batch)))
    return lambda batch: write(batch, function(*[read(batch) for read in reads]))


def collective(gate: Gate, run: Run) -> Gated:
    """An instruction that the threads which `gate` lets through must run together."""

    def checked(batch: Batch) -> None:
        # A guard may have switched off threads that the gate let through.
        active = batch.active
        if active is not None and (stuck := active & ~gate.opens(batch, active)).any():
            raise ThreadFault(*gate.failure, int(stuck.argmax()))
        run(batch)

    return Gated(gate, checked)
