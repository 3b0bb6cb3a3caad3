"""The kernels that read weights in panels, at ragged sizes. Whole numbers make every sum exact."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

import tilery

pytest.importorskip("torch")
import torch

from tilery.inductor import convolutions, matrices, panels, tensors
from tilery.inductor.constants import PackedWeights
from tilery.inductor.epilogues import Epilogue

F = torch.nn.functional


def whole(*shape, dtype=torch.float32):
    return torch.randint(-1, 2, shape).to(dtype)


@pytest.fixture(autouse=True)
def winograd_for_small_images(monkeypatch):
    monkeypatch.setattr(convolutions, "_LEAST_SQUARES", 1)
    monkeypatch.setattr(convolutions, "_planned", convolutions._planned.__wrapped__)


@pytest.fixture(params=[(3, 32), (16, 64)], ids=["3 cores", "16 wide cores"])
def device(request, monkeypatch):
    """Tasks are cut for another processor, into small chunks. Work arrays start as NaN."""
    cores, vector_bytes = request.param
    other = replace(panels.DeviceProperties.of("cpu"), cores=cores, vector_bytes=vector_bytes)

    def spoiled(shape, strides, dtype):
        empty = torch.empty_strided(shape, strides, dtype=dtype)
        return empty.fill_(torch.nan if dtype.is_floating_point else 0)

    monkeypatch.setattr(panels, "DeviceProperties", SimpleNamespace(of=lambda _: other))
    monkeypatch.setattr(panels, "_LEAST_WORK", 1)
    monkeypatch.setattr(panels, "MOST_CHUNK", 40)
    monkeypatch.setattr(tensors.guards, "_empty_strided_cpu", spoiled)
    torch.manual_seed(0)
    monkeypatch.setattr(panels, "shared_out", panels.shared_out.__wrapped__)


def multiplied(addend, a, b, packed):
    out = torch.full((len(a), b.shape[1]), torch.nan, dtype=a.dtype)
    matrices.mm(addend, a, b, packed=packed, epilogue=Epilogue())(addend, a, b, out=out)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("turned", ["", "ab"])
def test_products(turned, dtype, device):
    for m, k, n in (97, 129, 577), (415, 3, 101), (48, 70, 128):
        a = whole(k, m, dtype=dtype).T if "a" in turned else whole(m, k + 1, dtype=dtype)[:, 1:]
        b = whole(n, k, dtype=dtype).T if "b" in turned else whole(k, n, dtype=dtype)
        addend = whole(m, 1, dtype=dtype)
        assert multiplied(addend, a, b, None).equal(addend + a @ b)


def test_few_rows_are_packed_in_place_of_the_weights(device, launched):
    for m, k, n in (3, 13, 49), (19, 129, 101), (64, 300, 250):
        addend, a, b = whole(n), whole(k, m).T, whole(n, k + 2)[:, 2:].T
        assert multiplied(addend, a, b, None).equal(addend + a @ b)
    assert launched == ["pack", "product"] * 3


@pytest.mark.parametrize("rows", [1, 3, 8, 31])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_of_constant_weights(rows, dtype, device):
    addend, a, b = (whole(*shape, dtype=dtype) for shape in ((123,), (rows, 37), (37, 123)))
    expected, packed = addend + a @ b, PackedWeights()
    assert multiplied(addend, a, b, packed).equal(expected)
    assert multiplied(addend, a, b.zero_(), packed).equal(expected)


def convolved(x, weight, bias, packed=None, **options):
    options = {"stride": (1, 1), "padding": (1,) * 4, "dilation": (1, 1), "groups": 1} | options
    x = x.contiguous(memory_format=torch.channels_last)
    ours = convolutions.convolution(x, weight, **options, packed=packed, epilogue=Epilogue())
    top, left, bottom, right = options.pop("padding")
    padded = F.pad(x, (left, right, top, bottom)).double()
    return ours(x, weight, bias), F.conv2d(padded, weight.double(), bias.double(), **options)


def random_convolution(chance, kind):
    def some(count, *options):
        return tuple(chance.choice(options) for _ in range(count))

    channels = chance.choice([16, 17, 40] if kind == "winograd" else [2, 3, 17, 40])
    filters = channels if kind == "depthwise" else chance.choice([16, 61, 125])
    taps, options = (3, 3), {"padding": some(4, 0, 1, 3)}
    if kind != "winograd":
        taps = some(2, 1, 2, 4)
        options |= {"stride": some(2, 1, 2, 3), "dilation": some(2, 1, 1, 2)}
    groups = channels if kind == "depthwise" else 1
    x = whole(chance.randint(1, 3), channels, *some(2, *range(9, 14)))
    weight = whole(filters, channels // groups, *taps)
    weight = weight.contiguous(
        memory_format=chance.choice([torch.channels_last, torch.contiguous_format])
    )
    return (x, weight, whole(filters)), options | {"groups": groups}


@pytest.mark.parametrize("kind", ["convolution", "winograd", "depthwise"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_convolutions(kind, is_constant, device, launched):
    chance = random.Random(0)
    for _ in range(12):
        arguments, options = random_convolution(chance, kind)
        found, expected = convolved(*arguments, PackedWeights() if is_constant else None, **options)
        assert found.double().equal(expected), options
    assert {*launched} == {kind}


@pytest.mark.parametrize(("channels", "groups", "step"), [(2, 1, 2), (17, 1, 1), (17, 17, 2)])
def test_unchecked_accesses_stay_inside_their_arrays(channels, groups, step):
    x, weight = whole(2, channels, 3, 5), whole(17, channels // groups, 3, 3)
    with tilery.target("interpreter"):
        found, expected = convolved(x, weight, whole(17), groups=groups, stride=(step, step))
    assert found.double().equal(expected)


@pytest.mark.parametrize("number", [torch.inf, torch.nan, 3e38])
def test_winograd_leaves_what_is_not_finite_to_the_plain_kernel(number, launched):
    x, weight = torch.zeros(1, 16, 8, 8), torch.full((16, 16, 3, 3), 0.25)
    x[0, 3, 4, 4:6] = number
    found, expected = convolved(x, weight, whole(16))
    torch.testing.assert_close(found, expected.float(), equal_nan=True)
    assert launched == ["winograd", "convolution"]


def test_a_masked_filter_does_not_see_what_it_masks():
    x, weight = torch.rand(1, 16, 8, 8), torch.rand(17, 16, 3, 3)
    x[:, :, 5], weight[:, :, 2] = 1e6, 0
    found, expected = convolved(x, weight, whole(17), padding=(1, 1, 1, 1))
    torch.testing.assert_close(found, expected.float())


@pytest.mark.parametrize("cores", [1, 2, 3, 16])
def test_tasks_keep_the_cores_busy(cores, monkeypatch):
    other = replace(panels.DeviceProperties.of("cpu"), cores=cores, vector_bytes=32)
    monkeypatch.setattr(panels.DeviceProperties, "of", lambda name: other)
    for rows, columns in (128, 1024), (394, 384), (5000, 97), (3000, 16):
        programs, chunk, _, width = panels.shared_out.__wrapped__(rows, 1, columns, 64, 408, False)
        tasks = -(-rows // chunk) * -(-columns // width)
        assert programs == cores
        assert -(-tasks // cores) * cores * chunk * width < 1.3 * rows * columns
