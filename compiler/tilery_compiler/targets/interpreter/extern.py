"""The one thing that the interpreter compiles: loops over the functions of users' libraries."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_int64, c_void_p

import numpy as np

from tilery_compiler.ir.core import Operation
from tilery_compiler.ir.types import Array
from tilery_compiler.llvm import extern, jit
from tilery_compiler.llvm.host import HostEmitter
from tilery_compiler.llvm.types import from_memory, memory_type, to_memory


class ExternCall:
    def __init__(self, op: Operation, libraries: Sequence[bytes]) -> None:
        self._dtype, e = op.result.dtype, HostEmitter()
        names = [f"%array{place}" for place in range(len(op.args) + 1)]
        with e.loop(0, e.named("%count", "i64")) as lane:
            *sources, target = (
                e.address(e.named(name, "ptr"), lane, value.dtype.size)
                for name, value in zip(names, (*op.args, op.result), strict=True)
            )
            args = [
                from_memory(e.load(source, memory_type(arg.element)), arg.element)
                for source, arg in zip(sources, op.args, strict=True)
            ]
            e.store(target, to_memory(extern.call(e, op, args)))
        text = e.finish(f"define void @each(i64 %count, ptr {', ptr '.join(names)})", "ret void")
        code = jit.machine_code(extern.link(text, [op], libraries, jit.host().triple), jit.host())
        self._library = jit.Library(code, ["each"])
        self._each = CFUNCTYPE(None, c_int64, *[c_void_p] * len(names))(self._library["each"])

    def __call__(self, args: Sequence[Array]) -> Array:
        arrays = [*map(np.ascontiguousarray, args), np.empty(args[0].shape, self._dtype.numpy)]
        self._each(args[0].size, *(array.ctypes.data for array in arrays))
        return arrays[-1]
