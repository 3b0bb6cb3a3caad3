"""The kernels of a `.tile` file or of IR, which have no spec."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilery.arrays.values import dtype_of
from tilery.arrays.wrappers import MockTensor, Placeholder
from tilery.frontend.ir_kernel import IRKernel
from tilery.frontend.tile_file import TileConstant, TileKernel, load_tile_file
from tilery.launch.dispatch import Dispatcher
from tilery.plan.variants import Variant
from tilery.runtime.kernel import Kernel, placeholder
from tilery.specfile.model import Spec
from tilery.specfile.origins import Origin
from tilery_compiler.backend.target import family_of
from tilery_compiler.diagnostics import CallError, suggestion


class TileFileKernel(Kernel):
    def __init__(self, kernel: TileKernel | IRKernel) -> None:
        self._kernel, self.__name__ = kernel, kernel.name
        self.arg_names = list(kernel.signature.by_name)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}{self._kernel.signature}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._kernel, IRKernel) and self._kernel.has_grid:
            return self[self._kernel.grid](*args, **kwargs)
        message = f"the kernel `{self.__name__}` was called without a grid"
        raise CallError("bad-grid", message, help=f"write `{self.__name__}[grid](...)`")

    def _new_dispatcher(self, pinned: Variant | None) -> Dispatcher:
        return Dispatcher(Spec.of_kernel(self._kernel), self._new_variants(self._kernel, pinned))

    def _mocked(self, named: dict[str, Any], target: str) -> dict[str, Any]:
        """An array that is only a type, or is left out, gets the shape that a sample would."""
        from tilery.plan.samples import Sample

        spec = self.dispatcher.spec
        arrays = {p.name: p for p in spec.signature.arrays}
        unshaped = {}
        for name in (name for name in arrays if name in named):
            value = named[name]
            if isinstance(value, MockTensor) and value.shape is None:
                value = value.dtype
            if dtype := dtype_of(value):
                unshaped[name] = dtype
        named = {n: placeholder(n, v) if n in arrays else v for n, v in named.items()}
        absent = [name for name, p in arrays.items() if name not in named and not p.optional]
        if not (unshaped or absent):
            return named
        values = {name: v for name, v in named.items() if name in spec.keywords}
        values |= {name: named.get(name) is not None for name in arrays}
        for name, dtype in unshaped.items():
            if isinstance(variable := arrays[name].element, str):
                values.setdefault(variable, dtype)
        sample = Sample(spec, family_of(target).kind, values, {})
        layouts = {name: sample.layout(arrays[name]) for name in (*unshaped, *absent)}
        return {
            **sample.values,
            **named,
            **{
                name: Placeholder(replace(layout, dtype=unshaped.get(name, layout.dtype)))
                for name, layout in layouts.items()
            },
        }


class UnknownKernel(CallError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class KernelFile:
    """The kernels of a `.tile` file as attributes, and its helpers, which Python kernels call.

    A declared kernel is an `Op`, and an explicit one a `cls`.
    """

    def __init__(
        self, path: str | os.PathLike[str], origin: Origin, cls: type[TileFileKernel]
    ) -> None:
        file = load_tile_file(path, None, origin.read)
        self.__file__, self.__tile_file__ = file.source.name, file
        vars(self).update({n: f for n, f in file.names.items() if not isinstance(f, TileConstant)})
        vars(self).update(
            {n: _op_of(k, origin) if k.is_declared else cls(k) for n, k in file.kernels.items()}
        )

    def __repr__(self) -> str:
        return f"<kernels of {self.__file__}>"

    def __getattr__(self, name: str) -> Kernel:
        known = [key for key in vars(self) if not key.startswith("__")]
        hint = suggestion(name, known, "it has")
        raise UnknownKernel("unknown-kernel", f"the file has no kernel `{name}`", help=hint)


def _op_of(kernel: TileKernel, origin: Origin) -> object:
    from tilery.runtime.op import Op  # Explicit kernels need not wait for the reader of specs.
    from tilery.specfile.reader import declared_spec

    path = Path(kernel.file.source.name)
    return Op(declared_spec(kernel, origin), path, origin.texts, kernel.name)
