"""Loads the text of a kernel that Inductor wrote, and launches it with PyTorch's errors."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from tilery import language
from tilery.compat.kernels import JITFunction, jit
from tilery.inductor import helpers
from tilery.language.extra import libdevice
from tilery_compiler.cache import digest
from tilery_compiler.diagnostics import KernelError

#: The function of the text that is launched. One name lets equal kernels share their code.
ENTRY = "fused"

_SCOPE = {
    "libdevice": libdevice,
    "tl": language,
    "tl_math": language.math,
    "triton": SimpleNamespace(jit=jit, language=language),
    "triton_helpers": helpers,
}


class BadIndex(IndexError, RuntimeError):
    """PyTorch raises the first for `embedding` and `x[i]`, and the second for `gather`."""


class FusedKernel:
    def __init__(self, text: str) -> None:
        name, scope = f"<inductor {digest(text)[:16]}>", {**_SCOPE, "__name__": __name__}
        # A kernel reads its source through `inspect` as it is made.
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        exec(compile(text, name, "exec"), scope)
        function: Any = scope[ENTRY]
        # Index checks are assertions, and these need `debug`.
        self._kernel = JITFunction(function, debug=True, do_not_specialize=function.__annotations__)

    def compile(self, arguments: Sequence[object]) -> None:
        """An element type stands for a tensor."""
        self._kernel.warmup(*arguments, enable_fp_fusion=False)

    def __call__(self, grid: tuple[int, ...], *arguments: object) -> None:
        try:
            # With fusion, the `a * b` in `a * b - max(a * b)` would be rounded in one place only.
            self._kernel[grid](*arguments, enable_fp_fusion=False)
        except KernelError as error:
            if error.diagnostic.code != "assertion":
                raise
            message = error.diagnostic.message.partition(": ")[2]
            kind = BadIndex if message.startswith("index out of bounds") else RuntimeError
            raise kind(message) from error


@lru_cache(maxsize=1024)
def load_kernel(text: str) -> FusedKernel:
    return FusedKernel(text)
