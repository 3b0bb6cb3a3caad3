"""What a row of the benchmark is, and how its results are checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from tilery_compiler.ir.types import Array

try:
    from numba import get_num_threads, prange
except ImportError:  # The tests use the rows where Numba is not installed.
    get_num_threads, prange = torch.get_num_threads, range

__all__ = ["Function", "Row", "f32", "get_num_threads", "prange", "tensors"]

Function: TypeAlias = Callable[..., Any]
#: In Numba a bare literal is 64 bits wide, and would halve the lanes of its loop.
f32 = np.float32


@dataclass(frozen=True)
class Row:
    """Each form of the computation takes the kernel's arguments, and gives its outputs."""

    #: Also the name of its kernel, and of its Halide pipeline if it has one.
    name: str
    sizes: tuple[int, ...]
    small: tuple[int, ...]
    #: From the sizes to the arguments: tensors and numbers.
    inputs: Callable[..., Sequence[Any]]
    pytorch: Function
    numpy: Function | None = None
    #: Plain Python, which Numba compiles when the row is measured.
    numba: Function | None = None
    #: What `torch.compile` gets: the eager form, a form that fuses better, or nothing.
    compiled: Function | bool = True
    #: Run in float64. By default it is the PyTorch form.
    reference: Function | None = None
    #: How many of the first arguments are updated in place. They are then the outputs.
    updated: int = 0
    #: The largest error of floats, as a share of the largest expected value.
    tolerance: float = 2e-5
    #: The share of elements that may be wrong, where a rounding can change a decision.
    outliers: float = 0
    #: False if it has no derived gradient, or none that can be compared with PyTorch's.
    is_derivable: bool = True

    def arguments(self, *, small: bool = False) -> list[Any]:
        """NumPy arrays and numbers, the same at each call."""
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            made = self.inputs(*(self.small if small else self.sizes))
        return [x.numpy() if isinstance(x, torch.Tensor) else x for x in made]

    def private(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, with copies of those that a call changes. PyTorch aligns them."""
        copies = [torch.tensor(x).numpy() for x in arguments[: self.updated]]
        return [*copies, *arguments[self.updated :]]

    def expected(self, arguments: Sequence[Any]) -> list[Array]:
        wide = [
            x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
            for x in tensors(self.private(arguments))
        ]
        return self.results(self.reference or self.pytorch, wide)

    def results(self, function: Function, arguments: Sequence[Any]) -> list[Array]:
        returned = function(*arguments)
        outputs = tuple(arguments[: self.updated]) or returned
        return [np.asarray(x) for x in (outputs if isinstance(outputs, tuple) else [outputs])]

    def fault(self, results: Sequence[Array], expected: Sequence[Array]) -> str | None:
        """What is wrong with the results, if anything is."""
        shapes, wanted = [x.shape for x in results], [x.shape for x in expected]
        if shapes != wanted:
            return f"has the shapes {shapes}, not {wanted}"
        for result, right in zip(results, expected, strict=True):
            error = np.abs(np.subtract(result, right, dtype=np.float64))
            limit = self.tolerance * np.abs(right).max() if right.dtype.kind == "f" else 0
            if right.dtype == np.uint8:
                # A pixel may round the other way, but not as often as if it were truncated.
                limit = int(error.mean() < 0.3)
            wrong = np.count_nonzero(~(error <= limit))
            if wrong > self.outliers * right.size:
                return f"is wrong in {wrong} of {right.size} elements, by up to {error.max():.2g}"
        return None


def tensors(arguments: Sequence[Any]) -> list[Any]:
    return [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in arguments]
