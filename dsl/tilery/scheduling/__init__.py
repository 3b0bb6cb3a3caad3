"""Turns the graph of a declared kernel into launches of explicit kernels."""

from __future__ import annotations

from tilery.declared.graph import Graph
from tilery.scheduling.schedule import Call, Schedule


class Scheduler:
    """Calls that are alike get the same `Schedule` object."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __call__(self, call: Call) -> Schedule:
        raise NotImplementedError
