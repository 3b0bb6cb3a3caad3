"""What the native code reads. Being tuples, records keep alive all that they refer to."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilery.arrays.values import as_grid
from tilery.launch.native.addresses import address_words
from tilery_compiler.backend import Grid
from tilery_compiler.backend.native import DerivedWords

#: Calls with more arguments and new arrays, or more words of launch records, stay in Python.
MOST_SLOTS = 128
MOST_WORDS = 1024

#: How the names of the settings start. All have the same first letter.
SETTING_PREFIXES = (b"TILERY_", b"TRITON_")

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


class ShortcutTable(NamedTuple):
    """The shortcuts of one kernel or op, and how their fingerprints are taken."""

    shortcuts: dict[bytes, Shortcut]
    #: Holds the shortcut that was found last, or None. Comparing with it is cheaper than hashing.
    recent: list[Shortcut | None]
    guards: Guards
    #: The entries of C's `environ` that are settings, in its order.
    environment: tuple[bytes, ...]
    #: 1 for a bare kernel, whose first argument is its grid.
    is_bare: int
    #: 1 if a tensor that needs a gradient is like any other.
    ignores_autograd: int
    #: 1 if pointers reach all of their arrays' allocations.
    is_raw: int
    positional: tuple[str, ...]
    #: The scalars whose values no plan depends on.
    unread: frozenset[str]
    torch: Torch
    #: The classes of the objects that only give an address, which `address_words` describes.
    addresses: frozenset[type] = frozenset()
    address_words: Callable[[object], bytes] = address_words
    ndarray: type = np.ndarray
    #: NumPy's scalars that are read as numbers.
    integers: tuple[type, ...] = NUMPY_INTEGERS
    floats: tuple[type, ...] = NUMPY_FLOATS
    as_grid: Callable[[Any], Grid] = as_grid


class PointerWord(NamedTuple):
    """The word of the launch records that takes the address of the array in `slot`."""

    word: int
    slot: int


class Conversion(enum.IntEnum):
    INTEGER = 0
    SINGLE = 1
    DOUBLE = 2


class ScalarWord(NamedTuple):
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


class LaunchStep(NamedTuple):
    before: tuple[Callback, ...]
    #: Where its launch record starts.
    word: int
    #: None on the host. On a device, it gives the handle of the stream.
    stream: Callable[[], int] | None
    #: As in `NativeLaunch`.
    function: int
    context: int
    kernel: int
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
    pointers: tuple[PointerWord, ...]
    scalars: tuple[ScalarWord, ...]
    derived: tuple[DerivedWords, ...]
    #: The slots of the tensors whose versions are bumped.
    written: tuple[int, ...]
    steps: tuple[LaunchStep, ...]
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
