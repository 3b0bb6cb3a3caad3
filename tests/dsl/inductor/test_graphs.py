"""Graphs under the back end `tilery` give what eager PyTorch gives."""

import copy
import math

import pytest

import tilery
import tilery.language as tl

torch = pytest.importorskip("torch")
F, randn = torch.nn.functional, torch.randn


def check(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def extremes(x):
    return *x.max(1), x.amin(1), x.argmin(0), x.relu()


def with_nans_and_ties(*shape):
    x = randn(shape).round()
    x[1, 5], x[1, 9], x[2] = math.nan, math.nan, -math.inf
    return (x,)


CASES = {
    "broadcast": (lambda x, b: F.gelu(x + b), lambda: (randn(131, 257), randn(257))),
    "transposed": (lambda x, y: x + y.mT, lambda: (randn(3, 131, 67), randn(3, 67, 131))),
    "whole_rows": (lambda x: F.layer_norm(x.softmax(1), [100]), lambda: (randn(67, 100),)),
    "long_rows": (lambda x: (*torch.var_mean(x, 1), x.argmax(1)), lambda: (randn(3, 40_001) + 9,)),
    "columns": (lambda x: (x.sum(0), x.cumsum(0), (x > 3).any(0)), lambda: (randn(67, 1031),)),
    "long_scan": (lambda x: x.cumsum(0), lambda: (torch.arange(100_003),)),
    "extremes": (extremes, lambda: with_nans_and_ties(20, 50)),
    "scalar_tensors": (lambda x, s, n: x * s + n, lambda: (randn(9), randn(()), torch.tensor(3))),
    "integers": (lambda i: (i % 3, i % -3, i // -4, i**2), lambda: (torch.arange(-9, 9),)),
    "floored": (lambda x, y: x // y, lambda: (randn(50), randn(50))),
    "times_zero": (lambda x: F.softshrink(x) + x * 0, lambda: (torch.tensor([math.nan, 2, 0.1]),)),
    "scattered": (
        lambda x, i, v: x.index_add(0, i, v),
        lambda: (randn(5, 20), torch.randint(5, (900,)), randn(900, 20)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fused_functions(name, compiled, launched):
    function, make = CASES[name]
    arguments = make()
    check(compiled(function)(*arguments), function(*arguments))
    assert "fused" in launched


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_moments_of_nothing_are_nan(compiled):
    x = torch.empty(0, 5)
    assert torch.stack(compiled(torch.std_mean)(x)).isnan().all()


@pytest.mark.parametrize("width", [16, 100, 1100])
def test_reductions_over_a_middle_axis(width, compiled):
    def function(ids, table, x):
        return torch.nn.functional.embedding(ids, table).sum(1), x.amax(1)

    arguments = torch.randint(5, (7, 11)), torch.randn(5, width), torch.randn(3, 20, width)
    check(compiled(function)(*arguments), function(*arguments))


@pytest.mark.parametrize("dynamic", [False, True])
def test_group_norm_with_the_channels_last(dynamic, compiled):
    def function(x):
        return torch.nn.functional.group_norm(x, 4)

    x = torch.randn(2, 12, 5, 7) + torch.arange(12)[:, None, None]
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    results = [f(x) for f in (compiled(function, dynamic=dynamic), function)]
    check(*results)
    check(*(torch.autograd.grad(y.sin().sum(), x) for y in results))


def test_one_graph_serves_all_sizes(compiled):
    def function(x, y):
        return F.layer_norm(x, x.shape[1:]) + y.T, x.sum(), x.cumsum(1)

    dynamic = compiled(function, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(7, 20), (2, 3), (131, 1500)]:
            arguments = randn(shape), randn(shape[::-1])
            check(dynamic(*arguments), function(*arguments), 1e-3)


def test_a_full_reduction_is_shared_out(compiled, monkeypatch):
    grids = []
    monkeypatch.setattr("tilery.inductor.hooks.loops.cores", lambda: 4)
    hook = "launch_enter_hook"
    monkeypatch.setattr(tilery.CompiledKernel, hook, lambda x: grids.append(x.get()["grid"]))
    x = torch.rand(1_000_003)
    check(compiled(torch.sum)(x), x.sum(), 1e-6)
    assert math.prod(grids[0]) >= 4


def test_mutation_views_and_graph_breaks(compiled, launched):
    def function(x, y):
        x[1:, ::2] += y[:-1, ::2]
        torch._dynamo.graph_break()
        y.T[2].mul_(x.sum(1))
        return y[3:]

    ours, theirs = (arguments := (randn(6, 8), randn(6, 8))), copy.deepcopy(arguments)
    view = compiled(function, fullgraph=False)(*ours)
    check((view, ours), (function(*theirs), theirs))
    assert view.data_ptr() == ours[1][3:].data_ptr() and len(launched) >= 2


@pytest.mark.parametrize("autocast", [False, True])
def test_training(autocast, compiled, launched):
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(11, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 11))
    ids = torch.randint(11, (24,))

    def loss(ids):
        with torch.autocast("cpu", enabled=autocast):
            return F.cross_entropy(model(ids), ids)

    got, expected = compiled(loss)(ids), loss(ids)
    launched.clear()
    ours, theirs = (torch.autograd.grad(x, [*model.parameters()]) for x in (got, expected))
    check((got, ours), (expected, theirs), 1e-2 if autocast else 1e-5)
    assert "fused" in launched


def test_random_numbers(compiled):
    function = compiled(lambda x: (F.dropout(x, 0.25), torch.randint(-3, 4, x.shape)))
    (kept, drawn), (again, _) = (function(torch.ones(10_000)) for _ in range(2))
    assert abs((kept == 0).float().mean() - 0.25) < 0.02 and not kept.equal(again)
    assert drawn.unique().tolist() == list(range(-3, 4))


@tilery.jit
def double(x, y, N: tl.constexpr):
    tl.store(y + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))


def test_a_users_kernels_and_ops(compiled, launched):
    def function(x):
        y = torch.empty_like(x)
        double[(1,)](x + 1, y, 16)
        return tilery.ops.softmax(y) * 3

    x = randn(16)
    check(compiled(function)(x), (2 * x + 2).softmax(0) * 3)
    assert launched == ["fused", "double", "softmax", "fused"]


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[i], 5),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.index_add(0, i, x[:3]), -1),
        (lambda x, i: x.gather(0, i[None]), 1 << 40),
        (lambda x, i: x.index_put([i], x[0]), -6),
        (lambda x, i: x.long() // i, 0),
    ],
    ids=["embedding", "index", "index_select", "index_add", "gather", "index_put", "division"],
)
def test_bad_values_raise_what_pytorch_raises(function, bad, compiled):
    x, good, wrong = randn(5, 3), torch.tensor([1, 4, 2]), torch.tensor([1, bad, 2])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, wrong)
    ours = compiled(function)
    check(ours(x, good), function(x, good))
    with pytest.raises(eager.type):
        ours(x, wrong)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"mode": "sum"}, True),
        ({"mode": "mean"}, True),
        ({"mode": "max"}, False),
        ({"mode": "mean", "padding_idx": 1}, False),
        ({"mode": "sum", "per_sample_weights": torch.arange(60.0).view(6, 10)}, False),
    ],
)
def test_equal_bags_of_embeddings(options, is_fused, compiled):
    def function(ids, table):
        return torch.nn.functional.embedding_bag(ids, table, **options)

    ids, table = torch.randint(5, (6, 10)), torch.randn(5, 32)
    found, (code,) = torch._inductor.utils.run_and_get_code(compiled(function), ids, table)
    torch.testing.assert_close(found, function(ids, table))
    assert ("= torch.ops.aten._embedding_bag" not in code) == is_fused
    for bad in -1, 5:
        with pytest.raises(RuntimeError):
            compiled(function)(ids.fill_(bad), table)


def test_a_norm_of_equal_bags(compiled):
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(9, 16), torch.nn.LayerNorm(16))
    ids = torch.randint(9, (5, 3))
    with torch.no_grad():
        torch.testing.assert_close(compiled(model)(ids), model(ids))


@pytest.mark.parametrize(("width", "length"), [(16, 9), (48, 2000), (50, 9), (2048, 9)])
def test_reductions_whose_kept_axes_are_flattened(width, length, compiled):
    def function(x, scales):
        y = x * scales
        return y.sum(2), y.argmax(2), scales.expand_as(x).amax(2)

    x, scales = torch.randint(9, (2, 3, length, width)), torch.randint(9, (2, 1, length, 1))
    torch.testing.assert_close(compiled(function)(x, scales), function(x, scales))


def test_a_scatter_beside_a_reduction_adds_every_element(compiled):
    """A whole block of the reduction's rows adds the same numbers to the same place."""

    def function(x, row, scales):
        totals = x.new_zeros(3, 7, 16).index_add(1, row.expand(2048), scales.expand_as(x))
        return totals, (x * scales).amax(2)

    arguments = torch.randn(3, 2048, 16), torch.tensor([2]), torch.randint(9, (3, 1, 16)).float()
    torch.testing.assert_close(compiled(function)(*arguments), function(*arguments))
