"""The metadata from which LLVM writes `.file` and `.loc`, which tie instructions to source."""

from __future__ import annotations

from collections.abc import Callable

from tilery_compiler.diagnostics import Span

_LAST_COLUMN = 2**16 - 1


class Lines:
    """`locate` gives the file and the line that stand for a span. The file needs no escapes."""

    #: Goes in the function's header.
    subprogram = "!dbg !3"

    def __init__(self, entry: str, first: Span, locate: Callable[[Span], tuple[str, int]]) -> None:
        self._locate, self._numbers = locate, dict[str, int]()
        unit = "language: DW_LANG_C, file: !1, emissionKind: DebugDirectivesOnly"
        function = "file: !1, type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition"
        self._node('!{i32 2, !"Debug Info Version", i32 3}')
        self._file(locate(first)[0])
        self._node(f"distinct !DICompileUnit({unit})")
        self._node(f'distinct !DISubprogram(name: "{entry}", {function}, unit: !2)')

    def _node(self, text: str) -> str:
        return f"!{self._numbers.setdefault(text, len(self._numbers))}"

    def _file(self, name: str) -> str:
        return self._node(f'!DIFile(filename: "{name}", directory: "")')

    def suffix(self, span: Span) -> str:
        """What follows an instruction that comes from `span`."""
        name, line = self._locate(span)
        file = self._file(name)
        scope = self._node(f"!DILexicalBlockFile(scope: !3, file: {file}, discriminator: 0)")
        place = f"line: {line}, column: {min(span.column, _LAST_COLUMN)}"
        return f", !dbg {self._node(f'!DILocation({place}, scope: {scope})')}"

    def __str__(self) -> str:
        nodes = "".join(f"!{number} = {text}\n" for text, number in self._numbers.items())
        return f"!llvm.module.flags = !{{!0}}\n!llvm.dbg.cu = !{{!2}}\n{nodes}"
