"""Builds the peers of one row. Only this module and `pipelines` need Numba and Halide."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks import halide_pipelines, numba_kernels
from benchmarks.declared import pipelines
from benchmarks.declared.row import Function, Row, tensors


def of(row: Row, arguments: Sequence[Any]) -> dict[str, tuple[Function, list[Any]]]:
    """Each peer's function, and the arguments to give it."""
    found = {"PyTorch": (row.pytorch, tensors(row.private(arguments)))}
    if row.compiled:
        torch.compiler.reset()
        warnings.filterwarnings("ignore", module="torch")
        form = torch.compile(row.compiled if callable(row.compiled) else row.pytorch, dynamic=False)
        found["torch.compile"] = form, tensors(row.private(arguments))
    if row.numpy:
        found["NumPy"] = row.numpy, row.private(arguments)
    # The main benchmark has some of the same workloads, with their peers.
    loops = numba_kernels.kernel(row.numba) if row.numba else getattr(numba_kernels, row.name, None)
    if loops:
        found["Numba"] = loops, row.private(arguments)
    if hasattr(pipelines, row.name):
        found["Halide"] = getattr(pipelines, row.name)(*arguments), []
    elif hasattr(halide_pipelines, row.name):
        found["Halide"] = (
            halide_pipelines.compiled(getattr(halide_pipelines, row.name), arguments),
            [],
        )
    return found
