"""PyTorch's tensors."""

import numpy as np
import pytest
import torch

import tilery
from support.specs import refused

pytestmark = pytest.mark.usefixtures("target")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensors_give_tensors(dtype):
    x = torch.arange(24).reshape(4, 6).to(dtype)
    for view in (x, x.T, x[1:, ::2], x[:0], x[0].expand(3, 6), x[1, 1]):
        torch.testing.assert_close(tilery.ops.add(view, view), view + view, rtol=0, atol=0)


def test_a_copied_tensor_is_written_back_and_autograd_is_told():
    x, z = torch.ones(3, 2, dtype=torch.bfloat16), torch.zeros(2, 3, dtype=torch.bfloat16).T
    version = z._version
    assert tilery.ops.add(x, x, z=z) is z
    assert z.tolist() == [[2, 2]] * 3
    assert z._version > version


def test_a_misaligned_tensor():
    x = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    assert tilery.ops.add(torch.ones(4), torch.ones(4), z=x).tolist() == [2] * 4


def test_the_first_array_decides_the_kind_of_the_result():
    tensor, array = torch.ones(3), np.ones(3, np.float32)
    assert isinstance(tilery.ops.add(y=array, x=tensor), torch.Tensor)
    assert isinstance(tilery.ops.add(array, tensor), np.ndarray)


def test_a_gradient_is_never_dropped():
    x = torch.nn.Parameter(torch.ones(3))
    with torch.no_grad():
        assert tilery.ops.add(x, x).tolist() == [2, 2, 2]
    with refused("no-gradient", "`x`", "no_grad"):
        tilery.ops.rms_norm_backward(x, x)


def test_tensors_that_are_not_plain_host_memory():
    x = torch.ones(3)
    with refused("argument-device", "`y`"):
        tilery.ops.add(x, x.to("meta"))
    for odd in (x.to_sparse(), torch.complex(x, x).conj().imag):
        with refused("argument-kind", "`y`"):
            tilery.ops.add(x, odd)
