"""Declared kernels as a user would first write them, with no spec, beside their peers.

Each field has its kernels in a `.tile` file, and their inputs and peers in the module of that name.

    op, arguments = declared.case("softmax")
    op(*arguments)
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import tilery
from benchmarks.declared import held_out, imaging, learning, simulation, sparse, stats
from benchmarks.declared.row import Function, Row

FIELDS = {
    module.__name__.rpartition(".")[2]: [x for x in vars(module).values() if isinstance(x, Row)]
    for module in (learning, imaging, simulation, stats, sparse, held_out)
}
ROWS = {row.name: row for rows in FIELDS.values() for row in rows}


def source(name: str) -> Path:
    """The file that has a row's kernel."""
    field = next(field for field, rows in FIELDS.items() if ROWS[name] in rows)
    return Path(__file__).with_name(f"{field}.tile")


def op(name: str) -> Function:
    found: Function = getattr(_load(source(name)), name)
    return found


def case(name: str, *, small: bool = False) -> tuple[Function, list[Any]]:
    """A row's op and its arguments."""
    return op(name), ROWS[name].arguments(small=small)


@cache
def _load(path: Path) -> Any:
    return tilery.load(path)
