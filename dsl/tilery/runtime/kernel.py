"""Kernels without a spec, launched as `kernel[grid](...)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tilery.frontend.tile_file import TileFile, TileKernel
from tilery.runtime.arrays import NUMPY
from tilery.runtime.dispatch import Dispatcher
from tilery.runtime.values import as_grid
from tilery.specfile.model import Spec
from tilery_compiler.diagnostics import CallError, did_you_mean

GridLike: TypeAlias = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]


class Kernel:
    """Takes every parameter, outputs too, by position or by keyword.

    A grid that is a function gets a dict of the arguments, sizes and constants.
    """

    def __init__(self, kernel: TileKernel) -> None:
        self.__name__ = kernel.name
        self._dispatcher = Dispatcher(Spec.of_kernel(kernel))

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}{self._dispatcher.spec.signature}>"

    def __getitem__(self, grid: GridLike) -> Callable[..., None]:
        return partial(self._launch, grid)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        message = f"the kernel `{self.__name__}` was called without a grid"
        raise CallError("bad-grid", message, help=f"write `{self.__name__}[grid](...)`")

    def _launch(self, grid: GridLike, /, *args: Any, **kwargs: Any) -> None:
        names, values, frame, plan = self._dispatcher.prepare(args, kwargs)
        if callable(grid):
            grid = grid(plan.known | dict(zip(names, values, strict=True)))
        plan.run(frame, NUMPY, as_grid(grid))


class UnknownKernel(CallError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class KernelFile:
    """The kernels of a `.tile` file, as attributes."""

    def __init__(self, file: TileFile) -> None:
        self.__file__ = file.source.name
        vars(self).update({name: Kernel(kernel) for name, kernel in file.kernels.items()})

    def __repr__(self) -> str:
        return f"<kernels of {self.__file__}>"

    def __getattr__(self, name: str) -> Kernel:
        known = [key for key, value in vars(self).items() if isinstance(value, Kernel)]
        hint = did_you_mean(name, known) or f"it has {', '.join(known) or 'none'}"
        raise UnknownKernel("unknown-kernel", f"the file has no kernel `{name}`", help=hint)
