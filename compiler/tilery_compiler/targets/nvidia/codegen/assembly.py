"""A user's PTX, run on a thread's lanes a pack at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.ops.assembly import REGISTER_BITS, Register, registers_of, result_types
from tilery_compiler.llvm.elementwise import bitcast
from tilery_compiler.llvm.emitter import Emitter, Reg
from tilery_compiler.llvm.types import register_type
from tilery_compiler.targets.nvidia.chip import USERS_ASSEMBLY


def assembly(e: Emitter, op: Operation, lanes: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
    """Each result's lanes, from each lane's operands. The last lane fills up a short pack."""
    registers, pack = registers_of(op), op.attrs["pack"]
    outputs = [each for each in registers if each.is_result]
    results: list[list[Reg]] = [[] for _ in result_types(op)]
    for first in range(0, len(lanes), pack):
        group = [*lanes[first : first + pack], *[lanes[-1]] * pack]
        inputs = [
            _packed(each, [group[lane][each.place] for lane in each.lanes])
            for each in registers[len(outputs) :]
        ]
        for each, word in zip(outputs, _call(e, op, registers, inputs), strict=True):
            results[each.place] += _unpacked(each, word)
    return [values[: len(lanes)] for values in results]


def _call(
    e: Emitter, op: Operation, registers: Sequence[Register], inputs: Sequence[Reg]
) -> list[Reg]:
    elements, is_pure = [_element(each) for each in registers if each.is_result], op.kind is ops.ASM
    together = f"{{{', '.join(elements)}}}" if elements[1:] else elements[0]
    text = f"{USERS_ASSEMBLY}\n\t{op.attrs['text']}"
    quoted = re.sub(r'[^ -~]|["\\]', lambda found: f"\\{ord(found[0]):02X}", text)
    constraints = ",".join([each.constraint for each in registers] + ["~{memory}"] * (not is_pure))
    called = f'"{quoted}", "{constraints}"({", ".join(map(str, inputs))}) convergent'
    if is_pure:
        call = f"call {together} asm {called} memory(none) nounwind willreturn"
        returned = e.pure(call, together, 0, *inputs)
    else:
        returned = e.effect(f"call {together} asm sideeffect {called}", together)
    if not elements[1:]:
        return [returned]
    return [
        e.pure(f"extractvalue {returned}, {place}", element, 0, returned)
        for place, element in enumerate(elements)
    ]


def _element(register: Register) -> str:
    floats = {"f": "float", "d": "double"}
    return floats.get(register.letter, f"i{REGISTER_BITS[register.letter]}")


def _packed(register: Register, values: Sequence[Reg]) -> Reg:
    """The first lane takes the lowest bits."""
    dtype, word = register.dtype, bitcast(values[0], f"i{register.dtype.bits}")
    if values[1:]:
        word = word.emitter.gather(values).reinterpreted(f"i{len(values) * dtype.bits}")
    is_signed = dtype.kind == "signed" and not values[1:]
    word = word.resized(f"i{REGISTER_BITS[register.letter]}", signed=is_signed)
    return bitcast(word, _element(register))


def _unpacked(register: Register, word: Reg) -> list[Reg]:
    count, element = len(register.lanes), register_type(register.dtype)
    bits = bitcast(word, f"i{word.bits}").to("trunc", f"i{count * register.dtype.bits}")
    if count == 1:
        return [bitcast(bits, element)]
    vector = bits.reinterpreted(element, count)
    return [word.emitter.lane(vector, lane) for lane in range(count)]
