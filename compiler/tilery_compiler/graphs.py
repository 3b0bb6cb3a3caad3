"""Searches a graph that is given as a function from a node to its neighbours."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The starts too."""
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found
