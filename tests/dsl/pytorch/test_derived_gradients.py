"""Declared kernels under autograd, against PyTorch's own gradients."""

import importlib
from functools import partial

import pytest

import tilery

pytest.importorskip("torch")
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

KERNELS = tilery.loads("""
kernel norm(x: T[...M, N], weight: T[N], bias: T[N] = none, eps: f32 = 1e-5, out y: T[...M, N]) {
    axis m < M, n < N
    centred = x[m, n] - mean(x[m, n], n)
    v = centred * rsqrt(mean(centred**2, n) + eps) * weight[n]
    if bias is not none {
        v += bias[n]
    }
    y[m, n] = v
}

kernel attention(q: T[S, const D], k: T[S, D], v: T[S, E], out o: T[S, E]) {
    axis i < S, j < i + 1, d < D, e < E
    o[i, e] = sum(T(softmax(sum(q[i, d] * k[j, d], d) / sqrt(D), j)) * v[j, e], j)
}

kernel recurrence(a: T[L, D], x: T[L, D], out y: T[L, D], out last: T[D]) {
    axis d < D
    state = 0.0
    for t in range(L) {
        state = tanh(a[t, d] * state + x[t, d])
        y[t, d] = state
    }
    last[d] = state
}

kernel best(x: T[N], out place: i64[], out value: T[], const SCALE = 1) {
    axis i < N
    value[] = SCALE * max(x[i], i)
    place[] = argmax(x[i], i)
}

kernel products(x: T[N], out y: T[N], out whole: T[]) {
    axis i < N
    y[i] = cumprod(x[i], i)
    whole[] = prod(x[i], i)
}

kernel odd(x: T[N], out y: T[N]) {
    axis i < N
    y[i] = lgamma(x[i])
}
""")


def norm(x, weight, bias=None):
    return functional.layer_norm(x, weight.shape, weight, bias)


def attention(q, k, v):
    scores = (q @ k.T / q.shape[1] ** 0.5).masked_fill(
        ~torch.ones(len(q), len(q)).tril().bool(), -torch.inf
    )
    return scores.softmax(-1) @ v


def recurrence(a, x):
    states = [0]
    for factor, term in zip(a, x, strict=True):
        states.append(torch.tanh(factor * states[-1] + term))
    return torch.stack(states[1:]), states[-1]


CASES = {
    norm: [(2, 3, 5), (5,), (5,)],
    attention: [(6, 4), (6, 4), (6, 3)],
    recurrence: [(4, 3), (4, 3)],
}
each_case = pytest.mark.parametrize("reference", CASES, ids=lambda each: each.__name__)


def leaves(shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def loss_of(function):
    def loss(*inputs):
        results = function(*inputs)
        return sum(y.sin().sum() for y in (results if isinstance(results, tuple) else [results]))

    return loss


def gradients(function, inputs, **options):
    return torch.autograd.grad(loss_of(function)(*inputs), inputs, **options)


@pytest.fixture
def oracle():
    with tilery.target("interpreter"):
        yield


@each_case
def test_first_derivatives(reference):
    inputs, op = leaves(CASES[reference]), getattr(KERNELS, reference.__name__)
    for _ in range(3):  # Later calls are replayed.
        assert_close(gradients(op, inputs), gradients(reference, inputs))


@each_case
def test_second_derivatives(reference, oracle):
    def twice(function):
        return gradients(lambda *xs: gradients(function, xs, create_graph=True), inputs)

    inputs = leaves(CASES[reference])
    assert_close(twice(getattr(KERNELS, reference.__name__)), twice(reference))


def test_a_third_derivative(oracle):
    def nested(function, depth):
        inner = nested(function, depth - 1) if depth > 1 else function
        return lambda *xs: gradients(inner, xs, create_graph=True)

    inputs = leaves([(2, 4), (4,)])
    assert_close(
        nested(KERNELS.norm, 3)(*inputs),
        nested(
            lambda x, w: (
                (x - x.mean(-1, True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt() * w
            ),
            3,
        )(*inputs),
    )


def test_second_derivatives_of_products_at_zeros(oracle):
    x = torch.tensor([2.0, 0, 3, 0, 0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(KERNELS.products, [x])


def test_only_needed_arrays_are_saved_and_computed(oracle):
    x, weight, bias = leaves(CASES[norm])
    y = KERNELS.norm(x.detach(), weight.detach(), bias)
    assert not y.grad_fn.saved_tensors
    assert_close(torch.autograd.grad(y.sum(), bias)[0], torch.full_like(bias, 6))


def test_constants_and_integer_results(oracle):
    (x,) = leaves([5])
    for scale in (1, 3):
        place, value = KERNELS.best(x, SCALE=scale)
        assert_close(
            torch.autograd.grad(value, x)[0], scale * functional.one_hot(place, 5).double()
        )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func(oracle):
    x, weight = (each.detach() for each in leaves([(3, 2, 5), (5,)]))
    func = torch.func
    for transform in (
        lambda f: func.grad(loss_of(f), (0, 1))(x, weight),
        lambda f: func.vjp(f, x, weight)[1](x.cos()),
        lambda f: func.vmap(func.grad(loss_of(f), 1), (0, None))(x, weight),
        lambda f: func.grad(lambda w: func.vmap(f, (0, None))(x, w).sin().sum())(weight),
        lambda f: func.jacrev(func.grad(loss_of(f), 1), 1)(x, weight),
    ):
        assert_close(transform(KERNELS.norm), transform(norm))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    inputs = leaves(CASES[attention])
    checkpoint(loss_of(KERNELS.attention), *inputs, use_reentrant=is_reentrant).backward()
    assert_close(tuple(x.grad for x in inputs), gradients(attention, inputs))


def test_autocast_promotes_mixed_types(oracle):
    def layer(function):
        def call(x, matrix, weight):
            with torch.autocast("cpu", torch.bfloat16):
                return function(x @ matrix, weight)

        return call

    inputs = leaves([(3, 4), (4, 5), (5,)], torch.float32)
    expected = layer(lambda x, weight: norm(x.float(), weight))
    compiled = torch.compile(layer(KERNELS.norm), backend="aot_eager", fullgraph=True)
    for ours in (layer(KERNELS.norm), compiled):
        assert_close(gradients(ours, inputs), gradients(expected, inputs), atol=2e-2, rtol=2e-2)
    with torch.no_grad():
        assert_close(layer(KERNELS.norm)(*inputs), expected(*inputs))


def test_narrow_floats():
    inputs = leaves(CASES[attention], torch.bfloat16)
    expected = gradients(attention, [x.detach().double().requires_grad_() for x in inputs])
    found = gradients(KERNELS.attention, inputs)
    assert_close(found, tuple(x.bfloat16() for x in expected), atol=3e-2, rtol=3e-2)


@each_case
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile(reference, backend, compile_whole, oracle):
    op = getattr(KERNELS, reference.__name__)
    compiled = compile_whole(lambda *xs: op(*xs), backend)
    for more in (0, 5):  # Each first axis is a batch or a length.
        inputs = leaves([(s[0] + more, *s[1:]) if s[1:] else s for s in CASES[reference]])
        assert_close(gradients(compiled, inputs), gradients(reference, inputs))


def test_inductor_specialises_a_scalar_that_the_declared_kernel_takes_as_constant(
    compile_whole, oracle
):
    compiled = compile_whole(lambda *xs: tilery.ops.conv2d(*xs[:2], stride=xs[2]), "inductor")
    inputs = leaves([(2, 3, 9, 8), (4, 3, 2, 2)], torch.float32)
    for stride in (2, 3):
        with torch._dynamo.config.patch(error_on_recompile=False):
            found = gradients(lambda *xs, n=stride: compiled(*xs, n), inputs)
        expected = gradients(partial(functional.conv2d, stride=stride), inputs)
        assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_saved_reductions_are_small_and_give_the_same_gradient(oracle):
    inputs = leaves([(40, 4), (40, 4), (40, 3)])
    o = KERNELS.attention(*inputs)
    assert {x.shape for x in o.grad_fn.saved_tensors} == {(40, 4), (40, 3), (40,)}
    quick, recorded = (
        torch.autograd.grad(o.sin().sum(), inputs, retain_graph=True, create_graph=records)
        for records in (False, True)
    )
    assert_close(quick, recorded)


def test_bindings(command, tmp_path, monkeypatch, oracle):
    source = "kernel cube(x: T[N], out y: T[N]) {\naxis i < N\ny[i] = x[i] ** 3\n}\n"
    (tmp_path / "cube.tile").write_text(source)
    command("bindgen cube.tile -o derived_ops")
    monkeypatch.syspath_prepend(tmp_path)
    cube, inputs = importlib.import_module("derived_ops").cube, leaves([4])
    assert_close(gradients(cube, inputs), gradients(lambda x: x**3, inputs))


def test_a_call_without_a_rule_is_refused_only_if_it_needs_one(oracle):
    (x,) = leaves([3])
    with pytest.raises(tilery.CallError, match="`lgamma` has no derived gradient"):
        KERNELS.odd(x)
    assert_close(KERNELS.odd(x.detach()), x.detach().lgamma())
