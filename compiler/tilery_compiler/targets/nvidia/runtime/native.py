"""Launches from a record, whose parameters and tensor maps the driver reads in place."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64, c_void_p
from functools import cache, lru_cache

import numpy as np

from tilery_compiler.backend import Argument, BoundedPointer, Grid
from tilery_compiler.backend.native import DerivedWords, NativeLaunch, Word
from tilery_compiler.ir.types import DTYPES
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.host import Fields, HostEmitter, cached_library, module_of
from tilery_compiler.targets.nvidia.ptx.limits import GRID_LIMITS
from tilery_compiler.targets.nvidia.ptx.tensor_maps import MAP_BYTES, Recipe, TensorMap
from tilery_compiler.targets.nvidia.runtime.api import address_of, failure
from tilery_compiler.targets.nvidia.runtime.device import DEFAULT
from tilery_compiler.targets.nvidia.runtime.loaded import LoadedKernel
from tilery_compiler.targets.nvidia.runtime.tensor_maps import map_encoder

#: The version of CUDA whose signatures `_launch` follows.
_SINCE = 4000
#: For each tensor map of a launch: the arrays, and the shapes, that it remembers.
_ARRAYS_KEPT, _SHAPES_KEPT = 256, 16
_NOT_LAUNCHED = -1


class _LaunchInfo(ctypes.Structure):
    _fields_ = (
        # `cuCtxGetCurrent` and `cuLaunchKernel`, which is null if it cannot say all that is needed.
        ("get_context", c_void_p),
        ("launch", c_void_p),
        ("function", c_void_p),
        ("threads", c_int64),
        ("shared_bytes", c_int64),
        # Where each parameter starts in the record, in bytes.
        ("offsets", c_void_p),
        ("count", c_int64),
    )


class RecordLauncher:
    def __init__(self, kernel: LoadedKernel) -> None:
        self._kernel, self._manifest = kernel, (manifest := kernel.manifest)
        end = 8 * (Word.ARGUMENTS + len(manifest.parameters))
        self._map_offsets = range(end, end + MAP_BYTES * len(manifest.tensor_maps), MAP_BYTES)
        self._offsets = array("q", (*range(8 * Word.ARGUMENTS, end, 8), *self._map_offsets))
        # A record starts with the grid.
        self._offsets.extend((0, 8, 16) if manifest.resident else ())
        is_plain = not (kernel.has_attributes or manifest.resident)
        self._info = _LaunchInfo(
            address_of("cuCtxGetCurrent", _SINCE),
            address_of("cuLaunchKernel", _SINCE) if is_plain else None,
            *(int(kernel.function), manifest.threads, manifest.shared_bytes),
            *self._offsets.buffer_info(),
        )

    def native(self) -> NativeLaunch:
        return NativeLaunch(
            function=_library()["launch"],
            context=self._kernel.device.context,
            kernel=ctypes.addressof(self._info),
            parameters=[DTYPES.get(name) for name in self._manifest.parameters],
            record=self._record,
            conclude=self._conclude,
            derived=list(self._maps()),
        )

    def _record(self, grid: Grid, arguments: Sequence[Argument]) -> bytes:
        header = array("q", grid).tobytes().ljust(8 * Word.ARGUMENTS, b"\0")
        encoded = self._manifest.encode(grid, arguments, 0, lambda _: bytes(MAP_BYTES))
        return header + b"".join(each.ljust(8, b"\0") for each in encoded)

    def _conclude(self, address: int, status: int) -> None:
        if status != _NOT_LAUNCHED:
            raise failure("cuLaunchKernel", status)
        words = (c_int64 * Word.ARGUMENTS).from_address(address)
        table = array("Q", [address + offset for offset in self._offsets])
        grid, device = (words[0], words[1], words[2]), self._kernel.device
        blocks = self._manifest.blocks(grid, device.multiprocessors)
        self._kernel.enqueue(words[Word.STREAM] or DEFAULT, blocks, table.buffer_info()[0])

    def _maps(self) -> Iterator[DerivedWords]:
        for recipe, offset in zip(self._manifest.tensor_maps, self._map_offsets, strict=True):
            terms = *recipe["sizes"], *recipe["strides"]
            places = [int(term) for term in terms if isinstance(term, str)]
            reads = tuple(Word.ARGUMENTS + place for place in (recipe["base"], *places))
            yield DerivedWords(offset // 8, reads, self._encoder(recipe, places))

    def _encoder(self, recipe: Recipe, places: list[int]) -> Callable[[bytes], bytes]:
        """It takes the words of the array's address, and of the integers at `places`."""
        device, names = self._kernel.device, self._manifest.parameters

        @lru_cache(_SHAPES_KEPT)
        def shaped(words: bytes) -> Callable[[int], bytes]:
            # A record is used only for addresses that are aligned as the first one was.
            arguments: list[Argument] = [BoundedPointer(0, 0, 0)] * len(names)
            for index, place in enumerate(places):
                dtype = DTYPES[names[place]].numpy
                arguments[place] = np.frombuffer(words, dtype, 1, 8 * index).item()
            return map_encoder(device, TensorMap.from_recipe(recipe, names, arguments))

        @lru_cache(_ARRAYS_KEPT)
        def encode(words: bytes) -> bytes:
            return shaped(words[8:])(int.from_bytes(words[:8], "little"))

        return encode


@cache
def _library() -> jit.Library:
    return cached_library([module_of([_launch])], ["launch"])


def _launch(e: HostEmitter) -> str:
    """Leaves the launch to Python if another context is current, or if the grid is too large."""
    info, record = Fields(_LaunchInfo, e.named("%kernel", "ptr")), e.named("%record", "ptr")
    words = [e.load(e.address(record, word, 8), "i64") for word in range(Word.ARGUMENTS)]
    current, null, one = e.allocate("ptr"), e.const(0, "ptr"), e.const(1, "i64")
    e.store(current, null)
    is_usual = e.call(info["get_context"], "i32", current).eq(0) & info["launch"].ne(0)
    is_usual &= e.load(current, "ptr").eq(e.named("%context", "ptr"))
    for extent, limit in zip(words, GRID_LIMITS, strict=False):
        is_usual &= extent <= limit
    with e.when(~is_usual, rarely=True):
        e.leave(f"ret i64 {_NOT_LAUNCHED}")
    table = e.effect(f"alloca ptr, {info['count']}", "ptr")
    with e.loop(0, info["count"]) as index:
        offset = e.load(e.address(info["offsets"], index, 8), "i64")
        e.store(e.address(table, index, 8), e.address(record, offset))
    shape = *words[:3], info["threads"], one, one, info["shared_bytes"]
    stream = e.select(words[Word.STREAM].eq(0), DEFAULT, words[Word.STREAM]).to("inttoptr", "ptr")
    sizes = (size.to("trunc", "i32") for size in shape)
    status = e.call(info["launch"], "i32", info["function"], *sizes, stream, table, null)
    header = "define i64 @launch(ptr %context, ptr %kernel, ptr %record, i64 %programs)"
    return e.finish(header, f"ret {status.to('zext', 'i64')}")
