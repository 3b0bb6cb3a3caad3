"""Runs narrow products with AVX-VNNI and AMX under Bochs, for machines that lack them.

    python tests/emulated_x86.py [BOCHS]

Each kernel is linked with its arrays and a boot sector, and runs with no operating system.
Build a Bochs later than 3.0, whose AMX takes signed bytes for unsigned, with `--with-nogui
--enable-x86-64 --enable-avx --enable-evex --enable-amx --enable-vmx=2`.
"""

import itertools
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent / "compiler" / "cpu"))
from test_narrow_products import (
    BFLOAT_KERNEL,
    KERNEL,
    WITH_AMX,
    WITH_VNNI,
    bfloat_operands,
    operands,
)

from support.tile_kernels import lowered
from tilery_compiler.llvm import jit
from tilery_compiler.passes import optimize
from tilery_compiler.targets.cpu.codegen.kernel import generate
from tilery_compiler.targets.cpu.manifest import ENTRY_SYMBOL, Slot
from tilery_compiler.targets.cpu.passes.prepare import prepare

#: By Bochs's name: the machine, the registers to enable in XCR0, and part of an instruction's name.
CHIPS = {"arrow_lake": (WITH_VNNI, 0x7, "vpdp"), "sapphire_rapids": (WITH_AMX, 0x600E7, "tdpb")}
#: Enters long mode with the first gigabyte mapped as it lies, enables registers, and jumps to 1 MB.
BOOT = """
.code16
    cli; in $0x92, %al; or $2, %al; out %al, $0x92
    movl $0x2003, 0x1000; movl $0x83, 0x2000
    mov $0x1000, %eax; mov %eax, %cr3; mov $0x40620, %eax; mov %eax, %cr4
    mov $0xc0000080, %ecx; rdmsr; or $0x100, %eax; wrmsr
    lgdt table; mov $0x80000003, %eax; mov %eax, %cr0; ljmp $8, $long
.code64
long: xor %ecx, %ecx; xor %edx, %edx; mov ${registers}, %eax; xsetbv
    mov $0x1000000, %esp; mov $0x100000, %eax; jmp *%rax
segments: .quad 0, 0x00209a0000000000
table: .word 15; .long segments
.org 510; .word 0xaa55
"""
#: Runs the programs, prints `c` in hexadecimal through port 0xe9, and switches off.
MAIN = """
    mov $record, %edi; mov $0x1000000, %esi; xor %edx, %edx; mov ${programs}, %ecx; call {entry}
    mov $c, %esi
1:  movzbl (%rsi), %ebx; mov %ebx, %eax; shr $4, %eax; mov digits(%rax), %al; out %al, $0xe9
    and $15, %ebx; mov digits(%rbx), %al; out %al, $0xe9; inc %esi; cmp $end, %esi; jne 1b
    mov $off, %esi; mov $0x8900, %dx; mov $9, %ecx; rep outsb
.data
digits: .ascii "0123456789abcdef"
off: .ascii "Shutdown"
record: .incbin "record"; .quad a, b, c
a: .incbin "a"
b: .incbin "b"
c: .incbin "c"
end:
"""
SETTINGS = """
cpu: model={model}, reset_on_triple_fault=0
memory: guest=64, host=64, block_size=8192
floppya: 1_44=boot.bin, status=inserted
boot: floppy
optramimage1: file=main.bin, address=0x100000
port_e9_hack: enabled=1
panic: action=fatal
"""


def emulated(bochs, model, code, grid, arrays):
    """The bytes of `c` after the launch."""
    files = {name: np.ascontiguousarray(arrays[name]).tobytes() for name in "abc"}
    files |= {"record": struct.pack("3q", *grid, 1).ljust(8 * Slot.ARGUMENTS, b"\0"), "k.o": code}
    main = MAIN.format(programs=grid[0] * grid[1], entry=ENTRY_SYMBOL)
    boot, settings = BOOT.format(registers=CHIPS[model][1]), SETTINGS.format(model=model)
    files |= {"boot.s": boot.encode(), "main.s": main.encode(), "settings": settings.encode()}
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        for command in (
            "as boot.s -o boot.o",
            "ld --oformat binary -e 0 -Ttext 0x7c00 boot.o -o boot.bin",
            "as main.s -o main.o",
            "ld --oformat binary -e 0 -N -Ttext 0x100000 main.o k.o -o main.bin",
        ):
            subprocess.run(command.split(), cwd=folder, check=True)
        done = subprocess.run(
            [bochs, "-q", "-f", "settings"], cwd=folder, capture_output=True, text=True, timeout=300
        )
    printed = max(re.findall("[0-9a-f]*", done.stdout), key=len)
    assert len(printed) == 2 * len(files["c"]), done.stderr[-2000:]
    return bytes.fromhex(printed)


def cases():
    """Arguments for each kernel, with the result."""
    shapes = [
        ((19, 150, 70), (16, 64, 32)),
        ((5, 23, 9), (3, 7, 5)),
        ((1, 40, 300), (1, 8, 64)),
        ((70, 300, 90), (64, 128, 64)),
        ((50, 70, 43), (48, 64, 40)),
        ((33, 64, 5), (32, 64, 4)),
    ]
    for types, (sizes, tiles) in itertools.product(["bb", "BB", "bB", "Bb", "hh", "hB"], shapes):
        yield KERNEL, *operands(types, sizes, tiles, turned=types[1] == "B")
    for scales in (0, 0), (-133, 100), (100, -133), (-70, -70):
        for turned, (sizes, tiles) in zip((False, True), shapes[3:], strict=False):
            given = bfloat_operands(scales, turned, sizes, tiles)
            a, b = (given[name].astype(np.float64) for name in "ab")
            expected = a @ (b.T if turned else b) + np.float32(1e-42)
            yield BFLOAT_KERNEL, given, expected.astype(np.float32)


def main(bochs="bochs"):
    for model, (machine, _, instruction) in CHIPS.items():
        count = used = 0
        for kernel, given, expected in cases():
            text = generate(prepare(optimize(lowered(kernel, **given)[0]), machine), machine)
            grid = -(-given["M"] // given["TILES"][0]), -(-given["N"] // given["TILES"][2])
            result = emulated(bochs, model, jit.machine_code(text, machine.processor), grid, given)
            # Small multiples of one power of two sum exactly. Only the start may be rounded away.
            tolerance = 2e-42 if np.abs(expected).max() > 1e-30 else 0
            actual = np.frombuffer(result, expected.dtype).reshape(expected.shape)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
            count, used = count + 1, used + (instruction in text)
        print(f"{model}: {count} products are exact, and {used} of them use `{instruction}`")
        assert used


if __name__ == "__main__":
    main(*sys.argv[1:])
