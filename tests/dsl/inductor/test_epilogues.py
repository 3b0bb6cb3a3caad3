"""The elementwise ops after a product run in its kernel, or in place after PyTorch's."""

import pytest

pytest.importorskip("torch")
import torch

F, randn = torch.nn.functional, torch.randn
OURS = {"options": {"products": "tilery"}}


def swiglu(x, gate, up):
    return F.silu(x @ gate) * (x @ up)


def residual_block(x, weight, mean, variance):
    y = F.conv2d(x, weight, padding="same", groups=x.shape[1] // weight.shape[1])
    return (F.batch_norm(y, mean, variance) + x).relu()


def block(channels, taps):
    images = randn(2, 50, 9, 10), randn(50, channels, taps, taps) / 20
    last = (x.contiguous(memory_format=torch.channels_last) for x in images)
    return *last, randn(50), 1 + torch.rand(50)


CASES = {
    "gelu": (
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        lambda: (randn(3, 11, 40), randn(50, 40), randn(50)),
    ),
    "residual": (
        lambda x, w, skip: (x @ w).tanh() + skip[1:, 2:].T,
        lambda: (randn(33, 40), randn(40, 50), randn(51, 35)),
    ),
    "large": (
        lambda x, w, b, skip: F.linear(x, w, b).relu() * skip,
        lambda: (randn(211, 131) / 8, randn(200, 131), randn(200), randn(211, 1)),
    ),
    "turned": (
        lambda x, w, b, skip, rows: F.linear(x, w, b).relu() * rows + skip,
        lambda: (randn(11, 70) / 8, randn(101, 70), randn(101), randn(11, 101), randn(11, 1)),
    ),
    "swiglu": (swiglu, lambda: (randn(33, 8), randn(8, 50), randn(8, 50))),
    "one_row": (swiglu, lambda: (randn(1, 1, 8), randn(8, 50), randn(8, 50))),
    "broadcasts": (
        lambda a, b, mask, rows, scale: torch.where(mask, a @ b * scale, rows),
        lambda: (randn(3, 9, 8), randn(3, 8, 20), randn(9, 20) > 0, randn(3, 9, 1), randn(())),
    ),
    "transposed": (lambda x, w: (x @ w).T.relu(), lambda: (randn(33, 40), randn(40, 50))),
    "images": (residual_block, lambda: block(50, 3)),
    "depthwise": (residual_block, lambda: block(1, 5)),
    "pixelwise": (residual_block, lambda: block(50, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_epilogues(name, raced, launched):
    (compiled, allowed), (function, make) = raced, CASES[name]
    arguments = make()
    found, expected = compiled(function)(*arguments), function(*arguments)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-5)
    assert launched and {*launched} <= allowed


@pytest.mark.parametrize("side", [3, 5])
def test_volumes_of_one_voxel_and_of_many(side, compiled, launched):
    def function(x, weight):
        return F.conv3d(x, weight).relu()

    arguments = randn(2, 4, side, side, side), randn(40, 4, 3, 3, 3) / 10
    torch.testing.assert_close(compiled(function, **OURS)(*arguments), function(*arguments))
    assert launched == ["fused"]


def test_sizes_that_vary(raced, launched):
    compiled, allowed = raced

    def function(x, w):
        return F.linear(x, w).relu() + x

    for shape in (2, 9, 16), (3, 12, 16):
        arguments = randn(shape), randn(16, 16)
        found = compiled(function, dynamic=True)(*arguments)
        torch.testing.assert_close(found, function(*arguments))
    assert {*launched} <= allowed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_formula_on_edge_values(dtype, compiled, launched):
    unary = torch.abs, torch.cos, torch.erf, torch.exp, torch.expm1, torch.log, torch.log1p
    unary += torch.rsqrt, torch.sigmoid, torch.sin, torch.sqrt, torch.tanh, torch.neg, torch.relu
    unary += torch.square, torch.reciprocal, F.relu6, F.leaky_relu, lambda x: x * 0
    binary = torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum
    tests = torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne
    formulas = [*(lambda x, _, f=f: f(x) for f in unary), *binary]
    formulas += [lambda x, y, f=f: torch.where(f(x, y), x, -torch.inf) for f in tests]
    values = torch.tensor([-torch.inf, -3, -1, 0, 0.5, 7, 200, torch.inf, torch.nan], dtype=dtype)
    halves = torch.full((2, len(values)), 0.5, dtype=dtype)

    def function(columns, halves, rows):
        return [f(x @ halves, y) for f, x, y in zip(formulas, columns, rows, strict=True)]

    columns = [torch.stack([values, values], 1) for _ in formulas]
    arguments = columns, halves, [values.clone() for _ in formulas]
    found = compiled(function, **OURS)(*arguments)
    torch.testing.assert_close(found, function(*arguments), equal_nan=True)
    assert {*launched} == {"product"}


@pytest.mark.parametrize(
    "after",
    [
        lambda y, x: (y, y.relu()),
        lambda y, x: y + y.T,
        lambda y, x: y.T.contiguous().relu(),
        lambda y, x: y[1:].relu(),
        lambda y, x: y + x.flip(0),
        lambda y, x: y + x[0, :4].repeat(4),
        lambda y, x: y + x.roll(3, 1),
        lambda y, x: y.floor(),
        lambda y, x: y > 0,
        lambda y, x: y + torch.arange(16),
        lambda y, x: torch.cat([y.relu(), x]),
        lambda y, x: x.mul_(y),
    ],
)
def test_other_loops_stay_kernels_of_their_own(after, compiled, launched):
    def function(x):
        return after(x @ x, x)

    x = torch.randint(-3, 4, (16, 16)).float()
    torch.testing.assert_close(compiled(function, **OURS)(x.clone()), function(x.clone()))
    assert {*launched} == {"product", "fused"}


def test_operands_that_are_mutated(compiled):
    def function(x, w, skip):
        skip.add_(1)
        first = (x @ w).relu() + skip
        product = x @ w.T
        x.index_fill_(0, torch.tensor([1]), 2)
        skip.mul_(3)
        return first, product * x

    arguments = [randn(16, 16) for _ in range(3)]
    copies = [x.clone() for x in arguments]
    found = compiled(function, **OURS)(*copies)
    torch.testing.assert_close((found, copies), (function(*arguments), arguments))


def test_gradients(raced):
    def loss(x, w):
        return ((x @ w).relu() @ w.T + x).square().sum()

    arguments = [(randn(shape) / 4).requires_grad_() for shape in ((9, 16), (16, 24))]
    results = (f(*arguments) for f in (raced[0](loss), loss))
    torch.testing.assert_close(*(torch.autograd.grad(x, arguments) for x in results))
