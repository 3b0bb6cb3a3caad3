"""The text of an explicit kernel while it is written: nested blocks, and names."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tilery.declared.graph import Axis
from tilery_compiler.diagnostics import Span

#: The keywords and the built-ins that the written kernels may need.
_RESERVED = """
    and arange assert associative_scan atomic_add axis break broadcast_to cast cdiv const continue
    cumprod cumsum dot else false floor fmod fn for full gather if import in inf is libdevice max
    maximum min minimum nan none not or permute prefetch program_id range reduce reduce_or reshape
    return sum trans true where while zeros
"""


INFIX = {"+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "<", "<=", "==", "!="}


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*_RESERVED.split(), *taken}
        #: Helpers of several kernels may come to stand in one file.
        self.helper_prefix = ""

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"\W", "_", hint)
        numbered = (f"{stem}{'_' * stem[-1].isdigit()}{number}" for number in count(1))
        name = stem if stem not in self.taken else next(n for n in numbered if n not in self.taken)
        self.taken.add(name)
        return name


@dataclass(eq=False)
class Block:
    """An inner block joins its parent when it closes. Until then, the parent's lines go before."""

    parent: Block | None
    #: A value that varies along this axis is computed in this block, or within it.
    marker: Axis
    lines: list[tuple[str, Span]] = field(default_factory=list)
    #: What has been computed here.
    known: dict[Hashable, Any] = field(default_factory=dict)

    def chain(self) -> Iterator[Block]:
        """From this one outward."""
        block: Block | None = self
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
