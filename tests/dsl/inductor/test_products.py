"""Tilery's products in a graph, and how they are picked."""

import time
from types import SimpleNamespace

import pytest

from tilery import CallError

pytest.importorskip("torch")
import torch
from torch.utils.flop_counter import FlopCounterMode

from tilery.inductor import contests, products, shares
from tilery.inductor.epilogues import Epilogue

F, randn = torch.nn.functional, torch.randn
OURS = {"options": {"products": "tilery"}}
CONVOLUTION = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 2, "bias": None}
CONVOLUTION |= {"transposed": False, "output_padding": (0, 0)}


def attention(q, k, v, mask=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def heads():
    return randn(2, 19, 4, 16), randn(2, 23, 2, 16), randn(2, 23, 2, 16)


CASES = {
    "mm": (torch.mm, lambda: (randn(33, 40), randn(40, 50)), "product"),
    "linear": (F.linear, lambda: (randn(33, 40), randn(50, 40), randn(50)), "product"),
    "addend": (torch.addmm, lambda: (randn(33, 1), randn(40, 33).T, randn(40, 50)), "product"),
    "bmm": (torch.bmm, lambda: (randn(3, 33, 40), randn(3, 40, 50)), "batched_product"),
    "causal": (attention, heads, "attention"),
    "ragged": (attention, lambda: [randn(1, 50, 2, 16) for _ in "qkv"], "attention"),
    "masked": (attention, lambda: (*heads(), randn(2, 1, 19, 23) > 0), "attention"),
}


@pytest.mark.parametrize("name", CASES)
def test_products(name, compiled, launched):
    function, make, kernel = CASES[name]
    arguments = make()
    torch.testing.assert_close(compiled(function, **OURS)(*arguments), function(*arguments))
    assert kernel in launched


@pytest.mark.parametrize(
    ("channels_last", "groups", "dtype"),
    [
        (True, 1, torch.float32),
        (False, 1, torch.bfloat16),
        (True, 8, torch.float32),
        (False, 8, torch.bfloat16),
    ],
)
def test_convolutions(channels_last, groups, dtype, compiled, launched):
    def function(x, weight, bias):
        return F.conv2d(x[:, :, 1:], weight, bias, (2, 1), (1, 3), (1, 2), groups).relu()

    # Whole numbers make every sum exact.
    shapes = (2, 8, 12, 9), (8, 8 // groups, 3, 2), (8,)
    arguments = [torch.randint(-2, 3, shape).to(dtype) for shape in shapes]
    options = {"products": "tilery", "layout_optimization": channels_last}
    assert compiled(function, options=options)(*arguments).equal(function(*arguments))
    assert ("convolution" if groups == 1 else "depthwise") in launched


def test_convolutions_of_many_tiles(compiled, launched):
    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=(0, 2)), second, stride=2)

    shapes = (3, 70, 13, 14), (66, 70, 2, 5), (130, 66, 3, 3)
    arguments = [torch.randint(-1, 2, shape).float() for shape in shapes]
    options = {"products": "tilery", "force_layout_optimization": True}
    assert compiled(function, options=options)(*arguments).equal(function(*arguments))
    assert launched.count("convolution") == 2


@pytest.mark.parametrize(
    ("sides", "value", "is_folded"),
    [
        ((2, 2, 1, 1), 0, True),
        ((0, 1, 0, 1), 0, False),
        ((1, 1, 1, 1), 3, False),
        ((-1, -1, 1, 1), 0, False),
    ],
)
def test_padding_becomes_the_convolutions_own(sides, value, is_folded, compiled, launched):
    def function(x, weight):
        return F.conv2d(F.pad(x, sides, value=value), weight, padding=(0, 1))

    arguments = randn(1, 4, 6, 7), randn(5, 4, 3, 3)
    found = compiled(function, options={"products": "pytorch", "layout_optimization": False})
    torch.testing.assert_close(found(*arguments), function(*arguments))
    assert (not launched) == is_folded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "k", "n"), [(97, 129, 577), (415, 96, 101)])
def test_large_products_of_ragged_sizes(m, k, n, dtype):
    a, b, addend = (torch.randint(-1, 2, shape).to(dtype) for shape in ((k, m), (k, n), (m, 1)))
    out = torch.full((m, n), torch.nan, dtype=dtype)
    products.addmm(addend, a.T, b, out=out, epilogue=Epilogue())
    assert out.float().equal(a.T.float() @ b.float() + addend)


@pytest.mark.parametrize("cores", [1, 2, 3, 16])
def test_shares_cover_the_result_and_keep_the_cores_busy(cores, monkeypatch):
    device = SimpleNamespace(cores=cores, vector_bytes=32)
    monkeypatch.setattr(shares.DeviceProperties, "of", lambda name: device)
    for rows, columns in (128, 1024), (394, 384), (5000, 97):
        (down, across), height, width = shares.shared_out.__wrapped__(rows, columns, 204, 192)
        assert 0 <= down * height - rows < height <= 204
        assert 0 <= across * width - columns < width <= 192
        assert -(-down * across // cores) * cores * height * width < 1.4 * rows * columns


@pytest.mark.parametrize(("width", "kernel"), [(12, "product"), (13, "convolution")])
@pytest.mark.parametrize("has_bias", [False, True])
def test_patches_are_the_rows_of_a_product(width, kernel, has_bias, compiled, launched):
    def function(x, weight, bias):
        y = F.conv2d(x, weight, bias if has_bias else None, stride=(2, 4))
        return y, y.view(2, -1).sin()

    arguments = [randn(shape, requires_grad=True) for shape in ((2, 3, 6, width), (5, 3, 2, 4), 5)]
    results = [f(*arguments) for f in (compiled(function, **OURS), function)]
    torch.testing.assert_close(*results, check_stride=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), arguments[:2]) for _, y in results))
    assert kernel in launched


AROUND_REWRITES = {
    "strides": (lambda x, w: F.conv2d(x, w, stride=4).relu().as_strided((5, 7), (9, 1)) * 2, 16),
    "complex": (lambda x, w: torch.view_as_complex(F.conv2d(x, w, stride=4)).abs(), 8),
    "bytes": (lambda x, w: F.conv2d(x, w, stride=4).view(torch.uint8) // 2, 16),
    "twice": (lambda x, w: F.conv2d(F.conv2d(x, w, stride=4), w), 16),
    "no_pixels": (lambda x, w: F.conv2d(F.pad(x, (2, 2, 2, 2)), w), 0),
}


@pytest.mark.parametrize("name", AROUND_REWRITES)
def test_rewritten_convolutions_suit_their_neighbours(name, compiled, caplog):
    function, side = AROUND_REWRITES[name]
    arguments = [torch.randint(1, 4, x).float() for x in ((2, 3, side, side), (3, 3, 4, 4))]
    torch.testing.assert_close(compiled(function, **OURS)(*arguments), function(*arguments))
    assert "PyTorch" not in caplog.text


def test_padding_that_varies(compiled):
    def function(x, weight):
        return F.conv2d(F.pad(x, (1, 1, 1, 1)), weight, padding=len(x))

    arguments = randn(2, 3, 6, 7), randn(5, 3, 4, 4) / 8
    torch.testing.assert_close(compiled(function, dynamic=True)(*arguments), function(*arguments))


def test_other_convolutions_go_to_pytorch(compiled, launched):
    def function(x, w):
        transposed = F.conv_transpose2d(x, w)
        return transposed, F.conv2d(x, w[:, :2], groups=2), F.conv1d(x[:, :, 0], w[:, :, 0])

    arguments = randn(1, 4, 6, 6), randn(4, 4, 3, 3)
    torch.testing.assert_close(compiled(function, **OURS)(*arguments), function(*arguments))
    assert "convolution" not in launched


@pytest.mark.parametrize(("side", "is_transposed"), [(4, False), (32, True)])
def test_weights_are_transposed_only_for_larger_images(side, is_transposed, compiled, launched):
    arguments = randn(1, 16, side, side), randn(16, 16, 3, 3) / 12
    torch.testing.assert_close(compiled(F.conv2d)(*arguments), F.conv2d(*arguments))
    assert bool(launched) == is_transposed


def test_calls_that_do_not_suit_go_to_pytorch(compiled, launched):
    def function(a, b):
        return torch.addmm(a, a, a, alpha=2), b @ b

    arguments = randn(20, 20), torch.randint(1 << 20, (20, 20))
    torch.testing.assert_close(compiled(function, **OURS)(*arguments), function(*arguments))
    assert not launched


def test_attention_keeps_what_its_gradient_needs(compiled):
    arguments = [x.requires_grad_() for x in heads()]
    results = (f(*arguments).square().sum() for f in (compiled(attention, **OURS), attention))
    torch.testing.assert_close(*(torch.autograd.grad(x, arguments) for x in results))


@torch.no_grad()
def test_a_frozen_model(compiled, launched):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(128, 20))
    x = randn(5, 3, 6, 6)
    with torch._inductor.config.patch(freezing=True):
        torch.testing.assert_close(compiled(model.eval(), **OURS)(x), model(x))
    assert "product" in launched


def test_deterministic_mode_times_nothing(compiled, monkeypatch, request):
    monkeypatch.delattr(contests.Contest, "_wins")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    a = randn(20, 20)
    assert compiled(torch.mm, options={})(a, a).equal(a @ a)


def kernel(name, seconds, calls=None):
    def call(x):
        (calls if calls is not None else []).append(name)
        time.sleep(seconds)
        return name

    return call


def rival(run, multiply_adds=0):
    return contests.Rival(run, lambda x: multiply_adds)


@pytest.fixture
def no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    contests._verdict.cache_clear()


@pytest.mark.parametrize(("ours", "theirs", "winner"), [(0, 0.05, "ours"), (0.05, 1e-3, "theirs")])
def test_the_faster_wins_also_in_a_later_process(ours, theirs, winner, no_verdicts):
    def contest(*calls):
        kernels = rival(kernel("ours", ours, *calls)), kernel("theirs", theirs, *calls)
        return contests.Contest(*kernels, is_timed=True, varies=True)

    assert contest()(randn(20)) == winner
    contests._verdict.cache_clear()
    later = contest(calls := [])
    later(randn(31))
    assert calls == [winner]
    later(randn(32))
    assert {*calls} == {"ours", "theirs"}


def test_a_kernel_that_refuses_loses(no_verdicts):
    def refuses(x):
        raise CallError("argument-kind", "it does not suit")

    contest = contests.Contest(rival(refuses), kernel("theirs", 1e-3), is_timed=True, varies=False)
    assert contest(randn(3)) == "theirs"


def test_nothing_is_compiled_to_race_a_kernel_at_the_peak(no_verdicts):
    calls = []
    ours = rival(kernel("ours", 0, calls), multiply_adds=10**18)
    contest = contests.Contest(ours, kernel("theirs", 1e-3), is_timed=True, varies=False)
    assert contest(randn(3)) == "theirs"
    assert not calls


def test_a_race_is_not_slowed_by_dispatch_modes(no_verdicts):
    def multiplies(x):
        time.sleep(1e-3)
        return x @ x

    contest = contests.Contest(rival(multiplies), multiplies, is_timed=True, varies=False)
    with FlopCounterMode(display=False) as counter:
        contest(randn(4, 4))
    assert counter.get_total_flops() == 2 * 4**3


@pytest.mark.parametrize(
    ("name", "arguments", "keywords"),
    [
        ("mm", [(3, 5), (5, 7)], {"out": torch.empty(3, 7)}),
        ("addmm", [(7,), (3, 5), (5, 7)], {"out": torch.empty(3, 7)}),
        ("bmm", [(2, 3, 5), (2, 5, 7)], {"out": torch.empty(2, 3, 7)}),
        ("convolution", [(2, 4, 9, 8), (6, 2, 3, 2)], CONVOLUTION),
    ],
)
def test_multiply_adds_are_those_that_pytorch_counts(name, arguments, keywords):
    arguments = [randn(shape) for shape in arguments]
    with FlopCounterMode(display=False) as counter:
        getattr(torch, name)(*arguments, **keywords)
    found = products.KERNELS[f"extern_kernels.{name}"].multiply_adds(*arguments, **keywords)
    assert 2 * found == counter.get_total_flops()
