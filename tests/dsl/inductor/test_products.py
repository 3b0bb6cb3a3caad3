"""Tilery's products in a graph, and how they are picked."""

import time

import pytest

from tilery import CallError

pytest.importorskip("torch")
import torch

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
    "masked": (attention, lambda: (*heads(), randn(2, 1, 19, 23) > 0), "attention"),
}


@pytest.mark.parametrize("name", CASES)
def test_products(name, compiled, launched):
    function, make, kernel = CASES[name]
    arguments = make()
    torch.testing.assert_close(compiled(function, **OURS)(*arguments), function(*arguments))
    assert kernel in launched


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


@pytest.fixture
def no_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    contests._verdict.cache_clear()


@pytest.mark.parametrize(("ours", "theirs", "winner"), [(0, 0.05, "ours"), (0.05, 1e-3, "theirs")])
def test_the_faster_wins_also_in_a_later_process(ours, theirs, winner, no_verdicts):
    def contest(*calls):
        kernels = kernel("ours", ours, *calls), kernel("theirs", theirs, *calls)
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

    contest = contests.Contest(refuses, kernel("theirs", 1e-3), is_timed=True, varies=False)
    assert contest(randn(3)) == "theirs"
