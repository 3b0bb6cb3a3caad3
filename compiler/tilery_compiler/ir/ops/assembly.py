"""Ops that hold a user's PTX, in the notation of LLVM's inline assembly.

One run of the `text` takes `pack` lanes of each operand, and gives as many of each of the types in
`results`. Lanes that are narrower than 32 bits share a register. `$0`, `$1`, ... are the registers
of the results and then those of the operands, and `constraints` has an entry for each.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tilery_compiler.ir.core import Attributes, Effect, OpDef, Operation
from tilery_compiler.ir.rules import in_step, require, types
from tilery_compiler.ir.types import BOOL, DTYPES, DType, Type

__all__ = ["ASM", "ASSEMBLY", "ORDERED_ASM", "writes_by_assembly"]

#: The bits of the register that each constraint names.
REGISTER_BITS = {"b": 1, "c": 16, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64}
_MEMORY = "~{memory}"


class Register(NamedTuple):
    """One of `$0`, `$1`, ..."""

    constraint: str
    #: Its key in `REGISTER_BITS`.
    letter: str
    #: The result or operand that it belongs to, and which lanes of a pack it holds.
    place: int
    dtype: DType
    lanes: range

    @property
    def is_result(self) -> bool:
        return self.constraint.startswith("=")


def registers(
    text: str, constraints: str, pack: int, results: Sequence[DType], operands: Sequence[DType]
) -> list[Register]:
    """Raises `InvalidIR` for all that would make LLVM end the process."""
    require(pack > 0, "needs a positive `pack`")
    require(results, "needs at least one result")
    entries = [entry for entry in "".join(constraints.split()).split(",") if entry != _MEMORY]
    counts = [sum(pack // _shared(each, pack) for each in side) for side in (results, operands)]
    require(
        [entry.startswith("=") for entry in entries] == [n < counts[0] for n in range(len(entries))]
        and len(entries) == sum(counts),
        f"needs {counts[0]} constraints with `=` and then {counts[1]} without, one for each "
        f"register, but it has {constraints!r}",
    )
    found: list[Register] = []
    for side in (results, operands):
        for place, dtype in enumerate(side):
            for first in range(0, pack, count := _shared(dtype, pack)):
                entry = entries[len(found)]
                letter = _letter(entry, found, count * dtype.bits)
                found.append(Register(entry, letter, place, dtype, range(first, first + count)))
    require(re.fullmatch(r"[ -~\t\r\n]*", text), "needs its text in ASCII")
    for use in re.finditer(r"\$(?:(\d{1,9})(?!\d)|\{(\d{1,9})\}|(\$|\{:uid\}))?", text):
        require(use.lastindex, "needs a register's number after each `$`, or else `$$`")
        is_known = use[3] or int(use[1] or use[2]) < len(found)
        require(is_known, f"uses `{use[0]}`, but it has only {len(found)} registers")
    return found


def _shared(dtype: DType, pack: int) -> int:
    """How many lanes are in one register."""
    count = 1 if dtype is BOOL else min(max(32 // dtype.bits, 1), pack)
    require(pack % count == 0 and count != 3, f"cannot fill registers with {pack} lanes of {dtype}")
    return count


def _letter(entry: str, earlier: Sequence[Register], bits: int) -> str:
    """An operand whose constraint is a number starts in the register of that result."""
    letter = re.sub(r"^=&?", "", entry)
    free = {
        str(n): each.letter
        for n, each in enumerate(earlier)
        if each.constraint == f"={each.letter}"
    }
    if entry in free and all(each.constraint != entry for each in earlier):
        letter = free[entry]
    known = ", ".join(REGISTER_BITS)
    require(letter in REGISTER_BITS, f"cannot use the constraint {entry!r}: it takes {known}")
    fits = bits == REGISTER_BITS[letter] or (bits < REGISTER_BITS[letter] and letter not in "fd")
    require(fits, f"cannot hold {bits} bits in a register of the constraint {entry!r}")
    return letter


def result_types(op: Operation) -> list[DType]:
    names = op.attrs["results"].split()
    require(all(name in DTYPES for name in names), "needs element types as its `results`")
    return [DTYPES[name] for name in names]


def registers_of(op: Operation) -> list[Register]:
    text, constraints, pack = (op.attrs[name] for name in ("text", "constraints", "pack"))
    return registers(text, constraints, pack, result_types(op), [arg.dtype for arg in op.args])


def touches_memory(text: str, constraints: str) -> bool:
    return "[" in re.sub(r"//.*", "", text) or _MEMORY in constraints


def writes_by_assembly(op: Operation) -> bool:
    """Whether it has an address in any instruction but a load or a prefetch."""
    text = re.sub(r"//.*", "", op.attrs["text"]) if op.kind is ORDERED_ASM else ""
    return any("[" in s and not re.search(r"\b(ldu?|prefetch)\.", s) for s in text.split(";"))


def _all_results(op: Operation) -> list[Type]:
    given = types(op.args)
    require(all(isinstance(each.element, DType) for each in given), "needs numbers")
    require(len({each.shape for each in given}) <= 1, "needs operands of one shape")
    registers_of(op)
    return [Type(dtype, given[0].shape if given else ()) for dtype in result_types(op)]


def _one_result(op: Operation) -> list[Type]:
    results = _all_results(op)
    require(op.args, "needs an operand")
    require(0 <= op.attrs["result"] < len(results), "has no such `result`")
    return [results[op.attrs["result"]]]


_PARTS: Attributes = {"text": str, "constraints": str, "pack": int, "results": str}

ASM = OpDef(
    "asm", "Number `result` of the results of PTX that only computes. Only NVIDIA targets run it.",
    "*arguments", _one_result,
    attributes={**_PARTS, "result": int}, axes=in_step, elementwise=True, cost=4, singular=True,
)  # fmt: skip
ORDERED_ASM = OpDef(
    "ordered_asm", "All results of PTX that may do anything. Each thread runs it where it stands.",
    "*arguments", _all_results, attributes=_PARTS, effect=Effect.ORDERED,
)  # fmt: skip
ASSEMBLY = (ASM, ORDERED_ASM)
