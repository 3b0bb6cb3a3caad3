"""Arrays on the stand-in's devices, as other libraries would offer them."""

import ctypes

import numpy as np
import torch

from support.stand_in import state
from tilery.launch.native import loader
from tilery_compiler.backend.devices import DeviceBuffer
from tilery_compiler.targets.nvidia.runtime.device import DEFAULT, CudaDevice, CudaStream


def new_stream(device=0):
    device = CudaDevice.numbered(device)
    return CudaStream(device, int(device.call("cuStreamCreate", 1)))


def on_device(values, device=0):
    """A NumPy array on the stand-in's memory, which shows what has been done so far."""
    buffer = DeviceBuffer(CudaDevice.numbered(device), values.nbytes)
    memory = (ctypes.c_char * values.nbytes).from_address(buffer.address)
    memory.buffer = buffer
    array = np.ndarray(values.shape, values.dtype, memory)
    array[...] = values
    return array


def device_of(address):
    return next((context.number for context in state.contexts if context.holding(address)), 0)


class Interfaced:
    """Has `__cuda_array_interface__`."""

    def __init__(self, array, stream=None, **changes):
        self.array, interface = array, dict(array.__array_interface__)
        interface["data"] = (array.ctypes.data if array.size else 0, not array.flags.writeable)
        self._interface = interface | {"stream": stream and stream.handle} | changes

    @property
    def __cuda_array_interface__(self):
        return self._interface


class Packed:
    """Has DLPack alone. PyTorch makes its capsule, in which the device is then changed."""

    def __init__(self, tensor):
        self._tensor, self.streams = tensor, []

    def __dlpack_device__(self):
        return 2, device_of(self._tensor.data_ptr())

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        capsule = self._tensor.__dlpack__()
        place_of(capsule)[:] = self.__dlpack_device__()
        return capsule


class Versioned:
    """Has DLPack 1, for a NumPy array, or for an array that the host then reads in place."""

    def __init__(self, array, device=(2, 0)):
        self._array, self._device = array, device

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, *, max_version=None, **_):
        capsule = self._array.__dlpack__(max_version=max_version)
        place_of(capsule)[:] = self._device
        return capsule


def place_of(capsule):
    """The two numbers that give a capsule's device, where they lie."""
    is_versioned = "versioned" in repr(capsule)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = b"dltensor_versioned" if is_versioned else b"dltensor"
    start = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return (ctypes.c_int32 * 2).from_address(start + (40 if is_versioned else 8))


class CudaTensor(torch.Tensor):
    """What a build of PyTorch without CUDA can show of a tensor on a GPU."""

    is_cpu, is_cuda = False, True
    __torch_function__ = torch._C._disabled_torch_function_impl
    #: The current stream of each device, by its number.
    streams = {}  # noqa: RUF012
    #: As PyTorch's allocator does, it keeps memory while work on it may be under way.
    _kept = []  # noqa: RUF012

    @classmethod
    def of(cls, array):
        cls._kept.append(array)
        return torch.from_numpy(array).as_subclass(cls)

    def get_device(self):
        return device_of(self.data_ptr())

    def new_empty(self, shape, dtype):
        return self.of(on_device(torch.full(shape, 99, dtype=dtype).numpy(), self.get_device()))

    def finished(self):
        number = self.get_device()
        CudaStream(CudaDevice.numbered(number), self.streams.get(number, DEFAULT)).finish()
        return self.detach().numpy()


_DESCRIBE = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_ACCESS = loader.torch_access(torch)


@_DESCRIBE
def _describe(tensor, described):
    status = _DESCRIBE(_ACCESS.describe)(tensor, described)
    (ctypes.c_int32 * 2).from_address(described + 8)[:] = 2, tensor.get_device()
    return status


def let_native_code_read_tensors(monkeypatch):
    """Shortcuts then take a `CudaTensor` for what it imitates, and make their outputs so."""

    def empty(shape, dtype, device):
        return CudaTensor.of(on_device(torch.full(shape, 99, dtype=dtype).numpy(), device.index))

    def current_device():
        return next((context.number for context in reversed(state.context_stack())), 0)

    def empty_here(shape, strides, dtype):
        made = empty(shape, dtype, torch.device("cuda", current_device()))
        assert made.stride() == strides
        return made

    address = ctypes.cast(_describe, ctypes.c_void_p).value
    access = _ACCESS._replace(tensor=CudaTensor, parameter=None, describe=address)
    monkeypatch.setattr(loader, "torch_access", lambda _: access)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", current_device, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", empty_here)
