"""The text of an explicit kernel while it is written, as nested blocks."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tilery.declared.graph import Axis
from tilery_compiler.diagnostics import Span


@dataclass(eq=False)
class CodeBlock:
    """An inner block joins its parent when it closes. Until then, the parent's lines go before."""

    parent: CodeBlock | None
    #: A value that varies along this axis is computed in this block, or within it.
    marker: Axis
    lines: list[tuple[str, Span]] = field(default_factory=list)
    #: What has been computed here.
    known: dict[Hashable, Any] = field(default_factory=dict)

    def chain(self) -> Iterator[CodeBlock]:
        """From this one outward."""
        block: CodeBlock | None = self
        while block:
            yield block
            block = block.parent

    @property
    def depth(self) -> int:
        return sum(1 for _ in self.chain())

    def find(self, key: Hashable) -> Any:
        return next((block.known[key] for block in self.chain() if key in block.known), None)

    def close(self, head: str, span: Span) -> None:
        assert self.parent
        body = ((f"    {line}", place) for line, place in self.lines)
        self.parent.lines += [(f"{head} {{", span), *body, ("}", span)]
