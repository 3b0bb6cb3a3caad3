"""Arrays on the host of libraries other than NumPy and PyTorch."""

import numpy as np
import pytest

import tilery
from support.specs import refused

pytestmark = pytest.mark.usefixtures("target")


class Foreign:
    """An array of a library that follows the array API."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    asarray = classmethod(lambda cls, array: cls(array))

    def __array_namespace__(self):
        return Foreign

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


def test_dlpack():
    x = Foreign(np.arange(6, dtype=np.float32)[::2])
    result = tilery.ops.add(x, x)
    assert isinstance(result, Foreign)
    assert result.array.tolist() == [0, 4, 8]
    assert tilery.ops.add(x, result, z=result) is result
    assert result.array.tolist() == [0, 6, 12]
    with refused("argument-device", "`y`"):
        tilery.ops.add(x, Foreign(x.array, device=10))


def test_an_array_of_jax_is_not_written_whatever_its_capsule_says():
    x = type("Array", (Foreign,), {"__module__": "jaxlib._jax"})(np.ones(4, np.float32))
    assert tilery.ops.add(x, x).array.tolist() == [2] * 4
    with refused("argument-read-only", "`z`"):
        tilery.ops.add(x, x, z=x)
    assert x.array.flags.writeable and (x.array == 1).all()


@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [("BatchTracer", AttributeError, "pure_callback"), ("Array", BufferError, "it is sharded")],
)
def test_an_array_without_memory_of_its_own_is_refused(kind, error, words):
    def fail(self):
        raise error("it is sharded")

    x = type(kind, (Foreign,), {"__dlpack_device__": fail})(None)
    with refused("argument-kind", "`y`", words):
        tilery.ops.add(np.ones(4), x)
