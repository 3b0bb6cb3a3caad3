"""Puts the kernels of a schedule into one file."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count, pairwise
from typing import TYPE_CHECKING, Any

from tilery.frontend import parsing
from tilery.frontend.formatting import format_source
from tilery.tools.tiled import MARK
from tilery_compiler.diagnostics import Source

if TYPE_CHECKING:
    from tilery.scheduling.schedule import Schedule


def kernels_text(schedule: Schedule) -> tuple[str, list[str]]:
    """With the name that each launch's kernel has there."""
    definitions: dict[str, str] = {}
    kernels = []
    for launch in schedule.launches:
        own, kernel = dict(_definitions(launch.source)), launch.kernel
        # Each launch stands alone, so two may mean different things by one name.
        if any(definitions.get(name, text) != text for name, text in own.items()):
            taken = {*definitions, *own}
            suffix = next(f"_{n}" for n in count(2) if all(f"{x}_{n}" not in taken for x in own))
            renamed = _renamed(launch.source, {name: name + suffix for name in own})
            own, kernel = dict(_definitions(renamed)), kernel + suffix
        definitions |= own
        kernels.append(kernel)
    text = "\n\n".join([f"{MARK}.", *definitions.values()])
    return format_source(Source("tiled", text)), kernels


def _definitions(text: str) -> Iterator[tuple[str, str]]:
    """The name and the text of each, with the comments before it."""
    tree: Any = parsing.parse(text, "file", parsing.locate_in_file(Source("tiled", text)))
    start = 0
    for item in tree.children:
        yield str(item.children[0].children[0]), text[start : item.meta.end_pos].strip()
        start = item.meta.end_pos


def _renamed(text: str, names: dict[str, str]) -> str:
    """Only where a name is called or defined, since an array may have its kernel's name."""
    words = pairwise([*parsing.tokens(text), ""])
    return "".join(names.get(word, word) if after == "(" else word for word, after in words)
