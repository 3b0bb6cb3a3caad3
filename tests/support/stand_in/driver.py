"""The stand-in's functions. Each refuses what NVIDIA's documentation of the driver API forbids.

Numbers of enumerations are written out, so that a wrong name in the product shows.
"""

import ctypes
import gc
import math
import struct
import time
import traceback
from ctypes import c_int, c_uint, c_uint64
from functools import partial

from cuda.bindings.driver import CUresult

from support.stand_in import state
from support.stand_in.state import Event, Function, Module, Stream, current, owned, require
from tilery_compiler.diagnostics import CompileError, TileryError
from tilery_compiler.ir.types import DTYPES
from tilery_compiler.targets.nvidia.ptx.tensor_maps import TensorMap
from tilery_compiler.targets.nvidia.simulator.kernel import DecodedKernel
from tilery_compiler.targets.nvidia.simulator.parser import parse
from tilery_compiler.targets.nvidia.simulator.tensor_maps import pack_map

_KINDS = {"i": c_int, "u": c_uint, "p": c_uint64}
_functions = {}
_is_started = False


def exported(kinds):
    """`kinds` has a letter for each parameter: int, unsigned, or as wide as a pointer."""

    def export(function):
        def entry(*arguments):
            # A finalizer that frees memory would call the driver in the middle of a kernel.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                is_free = function.__name__ in ("cuInit", "cuGetErrorString", "cuDriverGetVersion")
                require(_is_started or is_free, "NOT_INITIALIZED")
                function(*arguments)
                return 0
            except state.Refusal as refusal:
                return int(getattr(CUresult, f"CUDA_ERROR_{refusal}"))
            except BaseException:
                traceback.print_exc()
                return int(CUresult.CUDA_ERROR_UNKNOWN)
            finally:
                if was_collecting:
                    gc.enable()

        prototype = ctypes.CFUNCTYPE(c_int, *(_KINDS[kind] for kind in kinds))
        _functions[function.__name__.encode()] = prototype(entry)
        return function

    return export


def put(address, code, value):
    ctypes.memmove(address, packed := struct.pack(code, value), len(packed))


def get(address, code):
    return struct.unpack(code, ctypes.string_at(address, struct.calcsize(code)))


def device(number):
    require(0 <= number < len(state.contexts), "INVALID_DEVICE")
    return state.contexts[number]


@exported("u")
def cuInit(flags):
    global _is_started
    require(flags == 0)
    require(state.contexts, "NO_DEVICE")
    _is_started = True


@exported("p")
def cuDriverGetVersion(version):
    put(version, "i", 13000)


_TEXT = ctypes.create_string_buffer(b"the stand-in refuses")


@exported("ip")
def cuGetErrorString(error, text):
    put(text, "Q", ctypes.addressof(_TEXT))


@exported("pi")
def cuDeviceGet(handle, number):
    put(handle, "i", device(number).number)


@exported("pii")
def cuDeviceGetName(name, length, number):
    put(name, f"{length}s", f"Stand-in sm_{device(number).capability}".encode())


@exported("pii")
def cuDeviceGetAttribute(value, attribute, number):
    major, minor = divmod(device(number).capability, 10)
    facts = {38: 1 << 12, 75: major, 76: minor, 97: device(number).shared_bytes}
    facts |= {
        16: device(number).multiprocessors,
        39: 2048 if (major, minor) in ((8, 0), (9, 0)) else 1536,
    }
    require(attribute in facts)
    put(value, "i", facts[attribute])


@exported("pi")
def cuDevicePrimaryCtxRetain(handle, number):
    put(handle, "Q", device(number).handle)


@exported("p")
def cuCtxGetCurrent(handle):
    stack = state.context_stack()
    put(handle, "Q", stack[-1].handle if stack else 0)


@exported("p")
def cuCtxPushCurrent(handle):
    require(isinstance(state.objects.get(handle), state.Context), "INVALID_CONTEXT")
    state.context_stack().append(state.objects[handle])


@exported("p")
def cuCtxPopCurrent(handle):
    require(state.context_stack(), "INVALID_CONTEXT")
    put(handle, "Q", state.context_stack().pop().handle)


@exported("p")
def cuCtxGetDevice(number):
    put(number, "i", current().number)


@exported("")
def cuCtxSynchronize():
    for stream in reversed(current().streams):
        stream.run()


@exported("pp")
def cuMemAlloc(address, size):
    put(address, "Q", current().allocate(size))


@exported("p")
def cuMemFree(address):
    require(current().memory.pop(address, None) is not None)


@exported("ppp")
def cuMemAllocAsync(address, size, stream):
    owned(stream, Stream)
    cuMemAlloc(address, size)


@exported("pp")
def cuMemFreeAsync(address, stream):
    require(address in current().memory)
    owned(stream, Stream).work.append(partial(current().memory.pop, address))


@exported("ppp")
def cuMemGetAddressRange(start, size, address):
    require(span := current().holding(address), "NOT_FOUND")
    put(start, "Q", span[0])
    put(size, "Q", span[1] - span[0])


@exported("pip")
def cuPointerGetAttribute(value, attribute, address):
    holders = [context for context in state.contexts if context.holding(address)]
    require(attribute == 9 and holders)
    put(value, "i", holders[0].number)


def _copy(target, source, size, stream, on_device):
    require(all(current().holding(address, size) for address in on_device))
    owned(stream, Stream).work.append(partial(current().copy, target, source, size, on_device))


@exported("pppp")
def cuMemcpyHtoDAsync(target, source, size, stream):
    _copy(target, source, size, stream, [target])


@exported("pppp")
def cuMemcpyDtoHAsync(target, source, size, stream):
    _copy(target, source, size, stream, [source])


@exported("pppp")
def cuMemcpyDtoDAsync(target, source, size, stream):
    _copy(target, source, size, stream, [target, source])


@exported("pupp")
def cuMemsetD8Async(target, byte, size, stream):
    require(current().holding(target, size))
    data = bytes([byte & 255]) * size
    owned(stream, Stream).work.append(partial(current().copy, target, data, size, [target]))


@exported("pu")
def cuStreamCreate(handle, flags):
    put(handle, "Q", state.register(Stream(current())))


@exported("p")
def cuStreamDestroy(stream):
    owned(stream, Stream)
    del state.objects[stream]


@exported("p")
def cuStreamSynchronize(stream):
    owned(stream, Stream).run()


@exported("ppu")
def cuStreamWaitEvent(stream, event, flags):
    event = owned(event, Event)
    if event.stream:
        owned(stream, Stream).work.append(partial(event.stream.run, event.position))


@exported("pu")
def cuEventCreate(handle, flags):
    put(handle, "Q", state.register(Event(current(), is_timed=not flags & 2)))


@exported("pp")
def cuEventRecord(event, stream):
    event, stream, times = owned(event, Event), owned(stream, Stream), []
    stream.work.append(lambda: times.append(time.perf_counter()))
    event.stream, event.position, event.times = stream, stream.given, times


@exported("p")
def cuEventSynchronize(event):
    if (event := owned(event, Event)).stream:
        event.stream.run(event.position)


@exported("ppp")
def cuEventElapsedTime(milliseconds, *events):
    start, stop = (owned(event, Event) for event in events)
    require(start.is_timed and stop.is_timed and start.stream and stop.stream, "INVALID_HANDLE")
    require(start.times and stop.times, "NOT_READY")
    put(milliseconds, "f", 1000 * (stop.times[0] - start.times[0]))


@exported("p")
def cuEventDestroy(event):
    require(isinstance(state.objects.pop(event, None), Event), "INVALID_HANDLE")


def _assembled(text):
    parsed, capability = parse(text), current().capability
    is_exact = parsed.target.endswith("a")
    if parsed.capability > capability or (is_exact and parsed.capability != capability):
        raise CompileError("target", f"{parsed.target} cannot be compiled to sm_{capability}")
    return parsed


@exported("ppupp")
def cuModuleLoadDataEx(handle, text, count, names, values):
    options = dict(zip(get(names, f"{count}i"), get(values, f"{count}Q"), strict=True))
    try:
        parsed = _assembled(ctypes.string_at(text).decode())
    except CompileError as error:
        if log := options.get(5):
            put(log, f"{(options[6] & 0xFFFF_FFFF) - 1}sx", error.diagnostic.message.encode())
        raise state.Refusal("INVALID_PTX") from None
    put(handle, "Q", state.register(Module(current(), parsed)))


@exported("ppp")
def cuModuleGetFunction(handle, module, name):
    parsed, name = owned(module, Module).parsed, ctypes.string_at(name).decode()
    require(name in parsed.entries, "NOT_FOUND")
    put(handle, "Q", state.register(Function(current(), DecodedKernel(parsed, name))))


@exported("ppppuppu")
def cuLibraryLoadData(handle, text, *options):
    require(not any(options))
    put(handle, "Q", state.register(state.Library(ctypes.string_at(text).decode())))


@exported("p")
def cuLibraryUnload(library):
    require(isinstance(state.objects.pop(library, None), state.Library), "INVALID_HANDLE")


@exported("ppp")
def cuLibraryGetKernel(handle, library, name):
    require(isinstance(library := state.objects.get(library), state.Library), "INVALID_HANDLE")
    name = ctypes.string_at(name).decode()
    require(f".entry {name}(" in library.text, "NOT_FOUND")
    if name not in library.kernels:
        library.kernels[name] = state.register(state.Kernel(library, name))
    put(handle, "Q", library.kernels[name])


@exported("pp")
def cuKernelGetFunction(handle, kernel):
    require(isinstance(kernel := state.objects.get(kernel), state.Kernel), "INVALID_HANDLE")
    if (context := current()) not in kernel.functions:
        try:
            decoded = DecodedKernel(_assembled(kernel.library.text), kernel.name)
        except CompileError:
            raise state.Refusal("INVALID_PTX") from None
        kernel.functions[context] = state.register(Function(context, decoded))
    put(handle, "Q", kernel.functions[context])


@exported("pip")
def cuFuncGetAttribute(value, attribute, function):
    require(attribute == 0)
    entry = owned(function, Function).kernel.entry
    put(value, "i", min(1024, entry.required_threads or entry.most_threads))


@exported("pii")
def cuFuncSetAttribute(function, attribute, value):
    function = owned(function, Function)
    require(attribute in (8, 14))
    if attribute == 8:
        require(value + function.kernel.static_shared_bytes <= current().shared_bytes)
        function.shared_bytes = value
    else:
        function.cluster = 16 if value else 8


def _launch(function, grid, block, shared_bytes, stream, table, cluster):
    function, context = owned(function, Function), current()
    kernel, entry = function.kernel, function.kernel.entry
    require(all(1 <= n <= most for n, most in zip(grid, (2**31 - 1, 65535, 65535), strict=True)))
    require(block[0] <= 1024 and block == (entry.required_threads or block[0], 1, 1))
    require(shared_bytes <= function.shared_bytes and (table or not entry.parameters))
    fits = cluster <= (function.cluster if context.capability >= 90 else 1)
    require(fits and entry.required_cluster in (None, cluster), "INVALID_CLUSTER_SIZE")
    require(grid[0] % cluster == 0, "INVALID_CLUSTER_SIZE")
    pointers = get(table, f"{len(entry.parameters)}Q")
    parameters = list(map(ctypes.string_at, pointers, (p.size for p in entry.parameters)))
    shape = {"threads": block[0], "cluster": cluster, "shared_bytes": shared_bytes}

    def run():
        try:
            kernel.launch(grid, parameters, context.regions(), **shape)
        except TileryError as error:
            print(f"stand-in driver: {error}")
            raise

    owned(stream, Stream).work.append(run)
    state.launches.append((context.number, stream, grid, cluster))


@exported("puuuuuuuppp")
def cuLaunchKernel(function, *rest):
    *shape, shared_bytes, stream, table, extra = rest
    require(not extra)
    # As `<<<...>>>` may launch a kernel with `__cluster_dims__`.
    cluster = owned(function, Function).kernel.entry.required_cluster or 1
    _launch(function, tuple(shape[:3]), tuple(shape[3:]), shared_bytes, stream, table, cluster)


@exported("pppp")
def cuLaunchKernelEx(config, function, table, extra):
    *shape, shared_bytes, stream, attributes, count = get(config, "7IQQI")
    given = {
        name: rest for name, *rest in (get(attributes + 72 * n, "i4x3I") for n in range(count))
    }
    require(len(given) == count and given.keys() <= {2, 4} and not extra)
    cluster, *others = given.get(4, (1, 1, 1))
    require(others == [1, 1])
    if given.get(2, [0])[0]:  # Cooperative: 132 multiprocessors hold 2,048 threads each.
        require(math.prod(shape) <= 132 * 2048, "COOPERATIVE_LAUNCH_TOO_LARGE")
    _launch(function, tuple(shape[:3]), tuple(shape[3:]), shared_bytes, stream, table, cluster)


_MAP_TYPES = ("u8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "bf16")


@exported("piupppppiiii")
def cuTensorMapEncodeTiled(target, type, rank, address, sizes, strides, box, steps, *modes):
    interleave, swizzle, promotion, fill = modes
    require(current().capability >= 90, "NOT_SUPPORTED")
    require(target % 128 == 0 and address % 16 == 0 and 1 <= rank <= 5 and strides)
    require(type < len(_MAP_TYPES) and interleave == 0 and swizzle < 4 and promotion < 4)
    element, width = DTYPES[_MAP_TYPES[type]], (0, 32, 64, 128)[swizzle]
    sizes, strides = get(sizes, f"{rank}Q"), get(strides, f"{rank - 1}Q")
    box, steps = get(box, f"{rank}I"), get(steps, f"{rank}I")
    require(all(1 <= size <= 2**32 for size in sizes) and all(1 <= size <= 256 for size in box))
    require(all(stride % 16 == 0 and stride < 2**40 for stride in strides) and set(steps) == {1})
    require(box[0] * element.size % 16 == 0 and box[0] * element.size <= (width or 4096))
    require(fill == 0 or (fill == 1 and element.is_float))
    state.maps.append(made := TensorMap(address, element, sizes, strides, box, width, fill))
    put(target, "128s", pack_map(made))
    put(target + 8, "Q", 1 << 21)  # as some drivers do, whatever the array's size


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _find(name):
    return ctypes.cast(_functions[name], ctypes.c_void_p).value if name in _functions else None


_slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_find")
_slot.value = ctypes.cast(_find, ctypes.c_void_p).value
