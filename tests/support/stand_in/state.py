"""What the stand-in's devices hold. Work is done as late as the driver's rules allow."""

import ctypes
import itertools
import os
import threading
from collections import deque
from dataclasses import dataclass, field

from tilery_compiler.diagnostics import KernelError
from tilery_compiler.targets.nvidia.simulator.memory import Region, aligned_zeros

#: By capability: the most shared memory that a block may ask for.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
MEMORY_BYTES = 1 << 30

_numbers = itertools.count(0x1000, 16)
#: Contexts, streams, events and code, by their handles.
objects = {}
_thread = threading.local()


class Refusal(Exception):
    """Its argument ends the name of a `CUDA_ERROR_`."""


def require(condition, error="INVALID_VALUE"):
    if not condition:
        raise Refusal(error)


def register(thing):
    objects[handle := next(_numbers)] = thing
    return handle


def context_stack():
    return vars(_thread).setdefault("stack", [])


def current():
    require(context_stack(), "INVALID_CONTEXT")
    context = context_stack()[-1]
    require(not context.fault, "ILLEGAL_ADDRESS")
    return context


def owned(handle, kind):
    """An object of the current context."""
    context = current()
    thing = context.default_stream if kind is Stream and handle in (0, 1) else objects.get(handle)
    require(isinstance(thing, kind) and thing.context is context, "INVALID_HANDLE")
    return thing


class Stream:
    """No stream waits for the default one unasked, as none of PyTorch's does."""

    def __init__(self, context):
        self.context, self.work, self.done = context, deque(), 0
        context.streams.append(self)

    @property
    def given(self):
        return self.done + len(self.work)

    def run(self, until=None):
        until = self.given if until is None else until
        while self.done < until and not self.context.fault:
            self.done += 1
            try:
                self.work.popleft()()
            except KernelError as error:
                self.context.fault = error
        require(not self.context.fault, "ILLEGAL_ADDRESS")


class Context:
    def __init__(self, number, capability):
        self.number, self.capability = number, capability
        self.shared_bytes = SHARED_BYTES.get(capability, 99 << 10)
        self.multiprocessors = 4 << 5 * number
        self.streams, self.memory, self.fault = [], {}, None
        self.default_stream, self.handle = Stream(self), register(self)

    def allocate(self, size):
        require(size > 0)
        used = sum(block.size for block in self.memory.values())
        require(used + size <= MEMORY_BYTES, "OUT_OF_MEMORY")
        block = aligned_zeros(size, 256)
        block[...] = 0xA5
        self.memory[block.ctypes.data] = block
        return block.ctypes.data

    def regions(self):
        return [Region.of(block, "an allocation") for block in list(self.memory.values())]

    def holding(self, address, size=1):
        spans = ((region.start, region.stop) for region in self.regions())
        return next((span for span in spans if span[0] <= address <= span[1] - size), None)

    def copy(self, target, source, size, on_device):
        """The memory may have been freed since the copy was asked for."""
        if not all(self.holding(address, size) for address in on_device):
            raise KernelError("out-of-bounds", "a copy reaches freed memory")
        ctypes.memmove(target, source, size)


@dataclass
class Event:
    context: Context
    is_timed: bool
    stream: Stream | None = None
    position: int = 0
    times: list = field(default_factory=list)


@dataclass
class Module:
    context: Context
    parsed: object


@dataclass
class Library:
    """It belongs to no context, and is assembled for each as it is needed there."""

    text: str
    kernels: dict = field(default_factory=dict)


@dataclass
class Kernel:
    library: Library
    name: str
    functions: dict = field(default_factory=dict)


@dataclass
class Function:
    context: Context
    kernel: object
    shared_bytes: int = 48 << 10
    cluster: int = 8


_listed = filter(None, os.environ.get("STAND_IN_GPUS", "").split(","))
contexts = [Context(number, int(capability)) for number, capability in enumerate(_listed)]
#: Each launch so far: its device, its stream, its grid and its cluster.
launches = []
#: Each tensor map that was encoded.
maps = []
