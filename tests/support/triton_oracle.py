"""Compiles a kernel with real Triton, and runs Triton's PTX in our simulator."""

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilery_compiler.ir.types import DTYPES
from tilery_compiler.targets.nvidia.ptx.tensor_maps import TensorMap
from tilery_compiler.targets.nvidia.simulator.kernel import DecodedKernel
from tilery_compiler.targets.nvidia.simulator.memory import Region, aligned_zeros
from tilery_compiler.targets.nvidia.simulator.parser import parse
from tilery_compiler.targets.nvidia.simulator.tensor_maps import pack_map

OPTIONS = ("num_warps", "num_stages", "num_ctas")
_OURS = {dtype.numpy: dtype for dtype in DTYPES.values()}
_SPELLINGS = {"f8e4m3": "fp8e4nv", "f8e5m2": "fp8e5", "f16": "fp16", "f32": "fp32", "f64": "fp64"}


class Described(NamedTuple):
    """A tensor descriptor that is made on the host."""

    array: np.ndarray
    block: tuple[int, ...]
    pads_with_nan: bool = False


def aligned(values):
    """A copy that starts as a GPU's allocations do."""
    copy = aligned_zeros(values.nbytes, 256).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@dataclass(frozen=True)
class Compiled:
    ptx: str
    metadata: object

    def edited(self, ptx):
        assert ptx != self.ptx
        return replace(self, ptx=ptx)

    def run(self, grid, *arguments, kernel_type=DecodedKernel):
        kernel, facts = kernel_type(parse(self.ptx)), self.metadata
        layouts = iter(getattr(facts, "tensordesc_meta", None) or ())
        parameters = [part for argument in arguments for part in _encoded(argument, layouts)]
        # Triton appends pointers to scratch memory, which these kernels do not use.
        parameters += [bytes(8)] * (len(kernel.entry.parameters) - len(parameters))
        arrays = [a.array if isinstance(a, Described) else a for a in arguments]
        x, y, z = (*grid, 1, 1)[:3]
        kernel.launch(
            (x * facts.num_ctas, y, z),
            parameters,
            [Region.of(a, f"array {i}") for i, a in enumerate(arrays) if isinstance(a, np.ndarray)],
            threads=32 * facts.num_warps,
            shared_bytes=facts.shared,
            cluster=facts.num_ctas,
        )


def compiled(kernel, capability, *arguments, **settings):
    """Specialised on multiples of 16, as Triton's launcher would."""
    multiples = tuple(i for i, argument in enumerate(arguments) if _is_multiple(argument))
    return _compile(kernel, capability, tuple(map(_type, arguments)), multiples, **settings)


def run(kernel, capability, grid, *arguments, **settings):
    made = compiled(kernel, capability, *arguments, **settings)
    made.run(grid, *arguments)
    return made


@cache
def _compile(kernel, capability, types, multiples, **settings):
    options = {name: settings.pop(name) for name in OPTIONS if name in settings}
    signature = dict(zip(kernel.arg_names, types, strict=False))
    signature |= dict.fromkeys(settings, "constexpr")
    promises = {(place,): [["tt.divisibility", 16]] for place in multiples}
    folder = os.path.join(os.environ["TILERY_CACHE_DIR"], "triton")
    settled = {"TRITON_CACHE_DIR": folder, "TRITON_DEFAULT_FP_FUSION": "1"}
    with mock.patch.dict(os.environ, settled), triton.knobs.runtime.scope():
        triton.knobs.runtime.add_stages_inspection_hook = _without_assembling
        source = ASTSource(kernel, signature, settings, promises)
        made = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    return Compiled(made.asm["ptx"], made.metadata)


def _without_assembling(backend=None, stages=None, *_):
    if stages:
        stages["cubin"] = lambda ptx, metadata: b""
    return "ptx only", "ptx only"


def _type(argument):
    if isinstance(argument, Described):
        return f"tensordesc<{_type(argument.array)[1:]}{list(argument.block)}>"
    if isinstance(argument, np.ndarray):
        name = str(_OURS[argument.dtype])
        return f"*{_SPELLINGS.get(name, name)}"
    return "i32"


def _is_multiple(argument):
    number = argument.ctypes.data if isinstance(argument, np.ndarray) else argument
    return isinstance(number, int) and number % 16 == 0


def _encoded(argument, layouts):
    if isinstance(argument, np.ndarray):
        return [np.uint64(argument.ctypes.data).tobytes()]
    if not isinstance(argument, Described):
        return [np.int32(argument).tobytes()]
    array, layout = argument.array, next(layouts)
    tensor_map = TensorMap(
        array.ctypes.data,
        _OURS[array.dtype],
        array.shape[::-1],
        array.strides[-2::-1],
        tuple(layout["block_size"][::-1]),
        (0, 32, 64, 128)[layout["swizzle"]],
        argument.pads_with_nan,
    )
    assert tensor_map.flaw() is None
    sizes = [np.int32(size).tobytes() for size in array.shape]
    strides = [np.int64(stride // array.itemsize).tobytes() for stride in array.strides]
    return [pack_map(tensor_map), *sizes, *strides]
