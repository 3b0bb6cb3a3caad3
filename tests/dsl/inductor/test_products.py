"""Tilery's products in a graph, and how they are picked."""

import math
import time

import pytest

from tilery import CallError

pytest.importorskip("torch")
import torch
from torch.utils.flop_counter import FlopCounterMode

from tilery.inductor import contests

F, randn = torch.nn.functional, torch.randn
OURS = {"options": {"products": "tilery"}}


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("groups", [1, 8])
def test_convolutions(groups, dtype, compiled, launched):
    def function(x, weight, bias):
        return F.conv2d(x[:, :, 1:], weight, bias, (2, 1), (1, 3), (1, 2), groups).relu()

    # Whole numbers make every sum exact.
    shapes = (2, 8, 12, 9), (8, 8 // groups, 3, 2), (8,)
    arguments = [torch.randint(-2, 3, shape).to(dtype) for shape in shapes]
    assert compiled(function, **OURS)(*arguments).equal(function(*arguments))
    assert ("convolution" if groups == 1 else "depthwise") in launched


def test_convolutions_of_many_tiles(compiled, launched):
    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=(0, 2)), second, stride=2)

    shapes = (3, 70, 13, 14), (66, 70, 2, 5), (130, 66, 3, 3)
    arguments = [torch.randint(-1, 2, shape).float() for shape in shapes]
    assert compiled(function, **OURS)(*arguments).equal(function(*arguments))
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


def unevenly_padded(x, weight):
    return F.conv2d(F.pad(x, (0, 1, 2, 0)), weight, stride=2, padding=(0, 1)).relu()


def padded_and_then_overwritten(x, weight):
    x = x * 2
    padded = F.pad(x, (0, 1, 2, 0))
    x[torch.tensor([0])] = 5
    return F.conv2d(padded, weight), x


def padded_for_two(x, weight):
    padded = F.pad(x, (0, 1, 2, 0))
    return F.conv2d(padded, weight), padded.sum()


@pytest.mark.parametrize("function", [unevenly_padded, padded_and_then_overwritten, padded_for_two])
@pytest.mark.parametrize("dynamic", [False, True])
def test_uneven_padding(function, dynamic, raced, launched):
    compiled, allowed = raced
    x = torch.randint(-2, 3, (2, 4, 6, 7)).float().contiguous(memory_format=torch.channels_last)
    weight = torch.nn.Parameter(torch.randint(-2, 3, (5, 4, 3, 3)).float(), requires_grad=False)
    torch.testing.assert_close(compiled(function, dynamic=dynamic)(x, weight), function(x, weight))
    assert function is not unevenly_padded or {*launched} <= allowed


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


def contest(ours, theirs, **keywords):
    return contests.Contest("rival", lambda x: ours, theirs, True, **{"varies": False} | keywords)


@pytest.fixture
def no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    contests._verdict.cache_clear()


@pytest.mark.parametrize(("ours", "theirs", "winner"), [(0, 0.05, "ours"), (0.05, 1e-3, "theirs")])
@pytest.mark.parametrize("is_steady", [True, False])
def test_the_faster_wins_also_in_a_later_process(
    ours, theirs, winner, is_steady, no_verdicts, monkeypatch
):
    def race(calls):
        return contest(kernel("ours", ours, calls), kernel("theirs", theirs, calls), varies=True)

    monkeypatch.setattr(contests, "_STEADY", math.inf if is_steady else 0)
    assert race([])(randn(20)) == winner
    contests._verdict.cache_clear()
    later = race(calls := [])
    later(randn(31))
    assert (calls == [winner]) == is_steady
    later(randn(32))
    assert {*calls} == {"ours", "theirs"}


def test_a_kernel_that_refuses_loses(no_verdicts):
    def refuses(x):
        raise CallError("argument-kind", "it does not suit")

    assert contest(refuses, kernel("theirs", 1e-3))(randn(3)) == "theirs"


@pytest.mark.parametrize(("ours", "is_needed"), [(0, False), (0.1, True)])
def test_what_follows_pytorch_is_timed_only_if_it_matters(ours, is_needed, no_verdicts):
    calls = []
    after = kernel("after", 0.3, calls)
    race = contest(kernel("ours", ours), kernel("theirs", 0.03), after=lambda y, _: after(y))
    assert race(randn(3)) == "ours"
    assert bool(calls) == is_needed


def test_a_race_is_not_slowed_by_dispatch_modes(no_verdicts):
    def multiplies(x):
        time.sleep(1e-3)
        return x @ x

    with FlopCounterMode(display=False) as counter:
        contest(multiplies, multiplies)(randn(4, 4))
    assert counter.get_total_flops() == 2 * 4**3
