"""The IR of a small pointer-style kernel, for tests of what the compiler makes of it."""

from tilery.frontend.lowering import lower
from tilery.frontend.specialization import Runtime
from tilery.frontend.tile_file import load_tile_text
from tilery_compiler.driver import Compilation
from tilery_compiler.ir.core import Promise
from tilery_compiler.ir.types import F32, I32, Pointer

_PARAMETERS = {"x": Pointer(F32), "y": Pointer(F32), "ids": Pointer(I32), "n": I32, "pitch": I32}


def lowered(body, helpers="", *, distinct=True):
    """`body` sees the pointers `x`, `y` and `ids`, and the `i32` scalars `n` and `pitch`."""
    listed = ", ".join(f"{name}: {element}" for name, element in _PARAMETERS.items())
    kernel = load_tile_text(f"{helpers}\nkernel k({listed}) {{\n{body}\n}}\n").kernels["k"]
    entries = {
        name: Runtime(element, Promise(distinct=distinct and isinstance(element, Pointer)))
        for name, element in _PARAMETERS.items()
    }
    return lower(kernel, entries)


def stage(name, body, helpers="", target="cpu:x86-64-v3", **options):
    return Compilation(target, {"tile": lowered(body, helpers, **options)}).artifact(name)


def all_of(block, kind):
    return [op for op in block.walk() if op.kind is kind]
