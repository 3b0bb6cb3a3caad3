"""A kernel's assembly, in which each instruction has its source and, once loaded, its address.

LLVM writes the source positions as `.loc`. Each instruction then gets a label, and the text is
assembled with a table of those. That takes no disassembler and no reader of object files, and
gives the instructions that a launch would run anyway.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilery_compiler.backend.profiles import CodeLine
from tilery_compiler.diagnostics import Span
from tilery_compiler.ir.core import Function
from tilery_compiler.ir.rewrite import builder_position
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.extern import calls_in, link
from tilery_compiler.llvm.lines import Lines
from tilery_compiler.targets.cpu.codegen.kernel import generate
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.manifest import ENTRY_SYMBOL

#: How far each instruction, and then the end, lies from the entry.
OFFSETS_SYMBOL = "tilery_offsets"

_FUNCTION = re.compile(rf"^(_?){ENTRY_SYMBOL}:.*?\n(.*?)^\.?Lfunc_end", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"\s+(?:#+|//|;) .*")


class Listing:
    def __init__(self, function: Function, machine: Machine, libraries: Sequence[bytes]) -> None:
        self._processor = machine.processor
        #: Labels and instructions.
        self.lines: list[CodeLine] = []
        #: The places among `lines` of the instructions, and of those that save or load a register.
        self.instructions: list[int] = []
        self.spills: list[int] = []
        # A `.loc` has no room for a span's length and callers, so its line is the span's number.
        numbers: dict[Span, int] = {}
        first = builder_position(function)[1]
        lines = Lines(ENTRY_SYMBOL, first, lambda s: ("-", numbers.setdefault(s, len(numbers) + 1)))
        module = generate(function, machine, lines)
        module = link(module, calls_in(function), libraries, machine.processor.triple)
        text = jit.commented_assembly(module, machine.processor)
        found = _FUNCTION.search(text)
        assert found
        body, symbol = self._labelled(found[2], list(numbers)), found[1] + OFFSETS_SYMBOL
        table = "".join(
            f".long {n + 1}b - {found[1]}{ENTRY_SYMBOL}\n"
            for n in range(len(self.instructions) + 1)
        )
        self._text = (
            f"{text[: found.start(2)]}{body}{text[found.end(2) :]}\n"
            f".data\n.p2align 2\n.globl {symbol}\n{symbol}:\n{table}"
        )

    def machine_code(self) -> bytes:
        return jit.assemble(self._text, self._processor)

    def predecessor(self, place: int) -> int:
        """The instruction that leads to the one at `place`, or itself if only jumps may."""
        is_inside_block = place > 0 and not self.lines[place - 1].text.endswith(":")
        return place - 1 if is_inside_block else place

    def _labelled(self, body: str, spans: Sequence[Span]) -> str:
        span, labelled = None, []
        for line in body.splitlines():
            words = _COMMENT.sub("", f" {line}").split()
            if words[:1] == [".loc"]:
                # What has no place of its own, such as a spill, serves the code around it.
                span = spans[int(words[2]) - 1] if 0 < int(words[2]) <= len(spans) else span
            elif words and re.fullmatch(r"\.?LBB\w+:", words[0]):
                self.lines.append(CodeLine(words[0]))
            elif words and words[0][0].isalpha() and not words[0].endswith(":"):
                self.instructions.append(len(self.lines))
                if re.search(r"-byte (Folded )?(Spill|Reload)", line):
                    self.spills.append(len(self.lines))
                self.lines.append(
                    CodeLine(f"  {words[0]:<11} {' '.join(words[1:])}".rstrip(), span)
                )
                labelled.append(f"{len(self.instructions)}:")
            labelled.append(line)
        return "\n".join([*labelled, f"{len(self.instructions) + 1}:\n"])
