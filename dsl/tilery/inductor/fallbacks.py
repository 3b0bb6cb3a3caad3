"""Which ops of a graph are left to PyTorch. Each is named as its overload is: `aten.add.Tensor`."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import torch

from tilery_compiler.diagnostics import CompileError

EVERY_OP = "every op"

_log = logging.getLogger("tilery")


class Refused(Exception):
    """Tilery cannot compile the kernel that was made of these nodes."""

    def __init__(self, reason: CompileError, nodes: Iterable[torch.fx.Node]) -> None:
        super().__init__(str(reason))
        self.ops = frozenset(str(node.target) for node in nodes if node.op == "call_function")


def after(failure: Exception, left: frozenset[str]) -> frozenset[str]:
    """The ops that the next attempt leaves to PyTorch, when one that left these has failed."""
    more = (failure.ops - left if isinstance(failure, Refused) else None) or {EVERY_OP}
    _log.warning("left to PyTorch: %s, because of %s", ", ".join(sorted(more)), failure)
    return left | more


def is_left(node: torch.fx.Node, left: frozenset[str]) -> bool:
    return str(node.target) in left or EVERY_OP in left
