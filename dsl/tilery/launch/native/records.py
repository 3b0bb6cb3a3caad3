"""What the native code reads. Being tuples, records keep alive all that they refer to."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

#: Calls with more arguments and new arrays, or more words of launch records, stay in Python.
MOST_SLOTS = 128
MOST_WORDS = 1024

NUMPY_INTEGERS = (np.int64, np.int32)
NUMPY_FLOATS = (np.float64, np.float32)
NUMBERS = (int, float, *NUMPY_INTEGERS, *NUMPY_FLOATS)


class Guard(NamedTuple):
    """Holds while `expected` itself is found. The tuple of `Guards` that it is in tells where."""

    owner: Any
    key: object
    expected: object


class Guards(NamedTuple):
    #: `owner.get(key)` of a dict.
    items: tuple[Guard, ...]
    #: `getattr(owner, key)`.
    attributes: tuple[Guard, ...]
    #: `owner` is a list or a tuple, which must stay empty.
    empty: tuple[Guard, ...]
    #: `owner()`.
    calls: tuple[Guard, ...]


class Torch(NamedTuple):
    """How to read a tensor. The two classes are None until PyTorch is imported."""

    tensor: type | None = None
    parameter: type | None = None
    is_grad_enabled: Any = None
    #: The address of DLPack's `int dltensor_from_py_object_no_sync(object, DLTensor *out)`.
    describe: int = 0
    #: Those of `int get(at::Tensor *, int64_t *out)`, of which the first counts elements.
    storage_offset: int = 0
    storage_bytes: int = 0
    #: Those of `bool is_neg(at::Tensor *)` and `bool requires_grad(TensorImpl *)`.
    is_neg: int = 0
    requires_grad: int = 0
    #: Those of `bool is_inference(at::Tensor *)`, and of `void bump_version(at::Tensor *)`, which
    #: may throw for such a tensor.
    is_inference: int = 0
    bump_version: int = 0


class Table(NamedTuple):
    """The shortcuts of one kernel or op, and how their fingerprints are taken."""

    shortcuts: dict[bytes, Shortcut]
    #: Holds the shortcut that was found last, or None. Comparing with it is cheaper than hashing.
    recent: list[Shortcut | None]
    guards: Guards
    #: 1 for a bare kernel, whose first argument is its grid.
    is_bare: int
    #: 1 if a tensor that needs a gradient is like any other.
    ignores_autograd: int
    #: 1 if pointers reach all of their arrays' allocations.
    is_raw: int
    positional: tuple[str, ...]
    #: The scalars whose values no plan depends on.
    unread: frozenset[str]
    ndarray: type
    #: NumPy's scalars that are read as numbers: `NUMPY_INTEGERS` and `NUMPY_FLOATS`.
    integers: tuple[type, ...]
    floats: tuple[type, ...]
    torch: Torch
    as_grid: Callable[[Any], tuple[int, int, int]]


class Pointer(NamedTuple):
    """The word of the launch records that takes the address of the array in `slot`."""

    word: int
    slot: int


class Conversion(enum.IntEnum):
    INTEGER = 0
    SINGLE = 1
    DOUBLE = 2


class Scalar(NamedTuple):
    word: int
    slot: int
    conversion: int
    #: The range of an integer.
    low: int = 0
    high: int = 0


class Callback(NamedTuple):
    """Python that is called with the array in `slot`."""

    slot: int
    function: Callable[[Any], object]


class Map(NamedTuple):
    """A tensor map in the launch records, which starts at `word`."""

    word: int
    #: The words that it depends on.
    reads: tuple[int, ...]
    #: Gives its bytes from theirs.
    encode: Callable[[bytes], bytes]


class CpuLaunch(NamedTuple):
    #: The addresses of `tilery_launch` and of its first two arguments.
    launch: int
    threads: int
    kernel: int


class GpuLaunch(NamedTuple):
    #: The addresses of `cuCtxGetCurrent` and `cuLaunchKernel`.
    get_context: int
    launch: int
    #: The driver's handles.
    context: int
    function: int
    threads: int
    shared_bytes: int
    #: Where each parameter starts in the launch record, in bytes.
    offsets: tuple[int, ...]
    #: Gives the handle of PyTorch's current stream.
    stream: Callable[[], int]


#: The status of a step that native code has left for its `conclude` to launch.
NOT_LAUNCHED = -1


class Step(NamedTuple):
    before: tuple[Callback, ...]
    #: Where its launch record starts.
    word: int
    #: None for what only `conclude` can launch.
    launch: CpuLaunch | GpuLaunch | None
    is_on_gpu: int
    #: Called with the record's address and the status, unless `launch` simply succeeded.
    conclude: Callable[[int, int], None]


class Assignment(NamedTuple):
    owner: object
    name: str
    value: object


class Choice(NamedTuple):
    """For a call whose constants were chosen in Python: what that rested on, and what it set."""

    guards: Guards = Guards((), (), (), ())
    assignments: tuple[Assignment, ...] = ()


class Shortcut(NamedTuple):
    fingerprint: bytes
    #: Each gives a new array, which takes the next slot after the arguments.
    makers: tuple[Callable[[], object], ...]
    #: The launch records of all steps, which the next three and a bare kernel's grid alter.
    words: bytes
    pointers: tuple[Pointer, ...]
    scalars: tuple[Scalar, ...]
    maps: tuple[Map, ...]
    #: The slots of the tensors whose versions are bumped.
    written: tuple[int, ...]
    steps: tuple[Step, ...]
    after: tuple[Callback, ...]
    #: The slots of what is returned, with -1 for None. If there are none, `result` is returned.
    results: tuple[int, ...]
    result: object
    #: A grid that is a function gets `known`, and the arguments under `names`.
    known: dict[str, Any]
    names: tuple[str, ...]
    #: What the fingerprint knows by address, which no other object may come to have.
    kept: tuple[object, ...]
    choice: Choice = Choice()
