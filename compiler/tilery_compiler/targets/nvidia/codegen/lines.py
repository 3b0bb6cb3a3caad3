"""The metadata from which LLVM writes `.file` and `.loc`, so that faults name a source line."""

from __future__ import annotations

from tilery_compiler.diagnostics import Span
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest

_LAST_COLUMN = 2**16 - 1


class Lines:
    #: Goes in the function's header.
    subprogram = "!dbg !3"

    def __init__(self, manifest: Manifest, first: Span) -> None:
        self._manifest, self._numbers = manifest, dict[str, int]()
        unit = "language: DW_LANG_C, file: !1, emissionKind: DebugDirectivesOnly"
        function = "file: !1, type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition"
        self._node('!{i32 2, !"Debug Info Version", i32 3}')
        self._file(first)
        self._node(f"distinct !DICompileUnit({unit})")
        self._node(f'distinct !DISubprogram(name: "{manifest.entry}", {function}, unit: !2)')

    def _node(self, text: str) -> str:
        return f"!{self._numbers.setdefault(text, len(self._numbers))}"

    def _file(self, span: Span) -> str:
        return self._node(f'!DIFile(filename: "{self._manifest.add_line(span)}", directory: "")')

    def suffix(self, span: Span) -> str:
        """What follows an instruction that comes from `span`."""
        scope = self._node(
            f"!DILexicalBlockFile(scope: !3, file: {self._file(span)}, discriminator: 0)"
        )
        place = f"line: {span.line}, column: {min(span.column, _LAST_COLUMN)}"
        return f", !dbg {self._node(f'!DILocation({place}, scope: {scope})')}"

    def __str__(self) -> str:
        nodes = "".join(f"!{number} = {text}\n" for text, number in self._numbers.items())
        return f"!llvm.module.flags = !{{!0}}\n!llvm.dbg.cu = !{{!2}}\n{nodes}"
