"""The library's gradients against PyTorch's own in float64, on sizes that no tile divides."""

from functools import partial

import pytest

from support.gpu import GPUS
from tilery import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def draw(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


def check(ours, theirs, inputs):
    """Compares the gradients of the inputs that need one."""
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    result = ours(*inputs)
    incoming = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    result.backward(incoming)
    theirs(*exact).backward(incoming.double())
    for x, reference in zip(inputs, exact, strict=True):
        if x.requires_grad:
            tolerance, expected = TOLERANCES[x.dtype], reference.grad
            typical = float(expected.square().mean().sqrt().nan_to_num())
            assert x.grad.dtype == x.dtype
            torch.testing.assert_close(
                x.grad.double(), expected, rtol=tolerance, atol=tolerance * typical
            )


def rope(x, cos, sin, interleaved=False):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    halves = a * cos - b * sin, a * sin + b * cos
    return torch.stack(halves, -1 if interleaved else -2).flatten(-2)


def paged_attention(q, k_pages, v_pages):
    def one(query, pages, length):
        k, v = (x[pages].flatten(0, 1)[:length].transpose(0, 1) for x in (k_pages, v_pages))
        return F.scaled_dot_product_attention(query[:, None], k, v, enable_gqa=True)[:, 0]

    return torch.stack([*map(one, q, PAGES, LENGTHS)])


def linear_int8(x, scales, bias):
    return F.linear(x, INT8.mT.flatten(0, 1)[:131] * scales[:, None], bias)


def linear_int4(x, scales, offsets, bias):
    levels = torch.cat([INT4 & 15, INT4 >> 4], 2).permute(1, 2, 0, 3).flatten(2)[..., :131]
    return x @ (levels * scales[:, None] + offsets[:, None]).flatten(0, 1) + bias


def levels(shape, dtype):
    generator = torch.Generator().manual_seed(2)
    return torch.randint(256, shape, generator=generator).to(dtype)


INT8, INT4 = levels((2, 75, 128), torch.int8), levels((2, 3, 16, 128), torch.uint8)
# The first two sequences share a page, and the last is empty.
PAGES, LENGTHS = torch.tensor([[4, 0, 2], [4, 1, 1], [3, 3, 3]]), torch.tensor([37, 14, 0])
SPACING = {"stride": 2, "padding": 3, "dilation": 2}
IDS = torch.tensor([[3, 0, 3, 10, 3], [7, 7, 1, 0, 3]])
LABELS = torch.tensor([[3, -100, 1030], [0, 7, 7]])
CASES = {
    "add": (ops.add, torch.add, [(3, 37)] * 2),
    "softmax": (ops.softmax, partial(F.softmax, dim=-1), [(2, 3, 1031)]),
    "gelu": (ops.gelu, F.gelu, [(3, 331)]),
    "gelu with tanh": (
        partial(ops.gelu, APPROXIMATE=True),
        partial(F.gelu, approximate="tanh"),
        [(3, 331)],
    ),
    "swiglu": (ops.swiglu, lambda gate, up: F.silu(gate) * up, [(2, 5, 131)] * 2),
    "layer_norm": (
        partial(ops.layer_norm, eps=0.3),
        lambda x, weight, bias: F.layer_norm(x, [1031], weight, bias, 0.3),
        [(2, 19, 1031), 1031, 1031],
    ),
    "rms_norm": (
        ops.rms_norm,
        lambda x, weight: F.rms_norm(x, [1031], weight, 1e-6),
        [(2, 19, 1031), 1031],
    ),
    "cross_entropy": (
        lambda logits: ops.cross_entropy(logits, LABELS),
        lambda logits: F.cross_entropy(logits.mT, LABELS, reduction="none"),
        [(2, 3, 1031)],
    ),
    "embedding": (partial(ops.embedding, IDS), partial(F.embedding, IDS), [(11, 131)]),
    "matmul": (ops.matmul, torch.matmul, [(3, 23, 131), (131, 67)]),
    "linear": (ops.linear, F.linear, [(3, 23, 131), (67, 131), 67]),
    "attention": (
        partial(ops.attention, CAUSAL=True),
        partial(F.scaled_dot_product_attention, is_causal=True),
        [(2, 3, 141, 24)] * 3,
    ),
    "row_sum": (ops.row_sum, lambda x: x.sum(-1), [(2, 19, 131)]),
    "column_sum": (ops.column_sum, lambda x: x.sum((0, 1)), [(2, 19, 131)]),
    "cumsum": (ops.cumsum, lambda x: x.cumsum(-1), [(2, 3, 1031)]),
    "transpose": (ops.transpose, lambda x: x.mT, [(2, 19, 131)]),
    "rope": (ops.rope, rope, [(2, 3, 19, 22), (19, 11), (19, 11)]),
    "rope interleaved": (
        partial(ops.rope, INTERLEAVED=True),
        partial(rope, interleaved=True),
        [(2, 3, 19, 22), (19, 11), (19, 11)],
    ),
    "conv2d": (ops.conv2d, F.conv2d, [(2, 9, 11, 19), (10, 9, 3, 2), 10]),
    "conv2d with steps": (
        partial(ops.conv2d, **SPACING),
        partial(F.conv2d, **SPACING),
        [(2, 3, 17, 22), (5, 3, 2, 3)],
    ),
    "paged_attention": (
        partial(ops.paged_attention, table=PAGES, lengths=LENGTHS),
        paged_attention,
        [(3, 6, 24), (5, 13, 2, 24), (5, 13, 2, 10)],
    ),
    "linear_int8": (
        lambda x, scales, bias: ops.linear_int8(x, INT8, scales.float(), bias),
        linear_int8,
        [(2, 5, 75), 131, 131],
    ),
    "linear_int4": (
        lambda x, *rest: ops.linear_int4(x, INT4, *rest),
        linear_int4,
        [(2, 5, 96), (3, 131), (3, 131), 131],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_float32(name):
    ours, theirs, shapes = CASES[name]
    check(ours, theirs, draw(*shapes))


@pytest.mark.parametrize("name", CASES)
def test_narrow_floats(name, monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "interpreter")
    ours, theirs, shapes = CASES[name]
    check(ours, theirs, draw(*shapes, dtype=torch.float16))
    check(ours, theirs, draw(*shapes, dtype=torch.bfloat16))


@pytest.fixture
def interpreted(monkeypatch):
    """For what the kernels' logic decides, and is not worth a compile of each variant."""
    monkeypatch.setenv("TILERY_TARGET", "interpreter")


@pytest.mark.parametrize("name", ["linear", "layer_norm"])
@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(name, wanted, interpreted):
    ours, theirs, shapes = CASES[name]
    check(ours, theirs, [x.requires_grad_(i == wanted) for i, x in enumerate(draw(*shapes))])


def test_without_optional_arrays(interpreted):
    check(ops.linear, F.linear, draw((5, 7), (3, 7)))
    check(ops.layer_norm, lambda x: F.layer_norm(x, [7]), draw((5, 7)))
    check(ops.rms_norm, lambda x: F.rms_norm(x, [7], eps=1e-6), draw((5, 7)))


def test_the_shortest_rows_keep_the_small_gradient_that_eps_leaves():
    single = torch.tensor([[0.7], [-1.3], [2.9]], requires_grad=True)
    check(ops.rms_norm, lambda x: F.rms_norm(x, [1], eps=1e-6), [single])
    pairs = torch.tensor([[0.7, -1.1], [-1.3, 2.2], [2.9, 0.4]], requires_grad=True)
    check(ops.layer_norm, lambda x: F.layer_norm(x, [2]), [pairs])


def test_an_empty_batch_gives_the_weights_zeros(interpreted):
    check(ops.linear, F.linear, draw((0, 7), (3, 7), 3))
    check(ops.layer_norm, lambda x, *rest: F.layer_norm(x, [7], *rest), draw((0, 7), 7, 7))


def test_gelu_far_from_zero():
    x = torch.tensor([-1e30, -50, 50, 1e30], requires_grad=True)
    ops.gelu(x, APPROXIMATE=True).backward(torch.ones(4))
    torch.testing.assert_close(x.grad, torch.tensor([0.0, 0, 1, 1]))


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "gelu",
        "gelu with tanh",
        "softmax",
        "swiglu",
        "cross_entropy",
        "embedding",
        "rope",
        "conv2d with steps",
        "cumsum",
    ],
)
def test_second_derivatives(name, interpreted):
    def slope(function):
        def of(*inputs):
            loss = function(*inputs).square().sum()
            slopes = torch.autograd.grad(loss, inputs, create_graph=True)
            return torch.cat([each.flatten() for each in slopes])

        return of

    ours, theirs, shapes = CASES[name]
    check(slope(ours), slope(theirs), draw(*shapes))


def test_dropout_passes_gradients_where_it_keeps_values():
    kept = ops.dropout(torch.ones(3, 331), 0.25, 7) != 0
    assert 0.7 < kept.float().mean() < 0.8
    check(lambda x: ops.dropout(x, 0.25, 7), lambda x: x * kept / 0.75, draw((3, 331)))
    check(lambda x: ops.dropout(x, 1, 7), lambda x: x * 0, draw((3, 331)))


def test_the_scales_of_quantised_weights():
    def steps(weight):
        least, most = weight.unflatten(1, (2, 32)).aminmax(dim=2)
        return torch.cat([(most - least).T / 15, least.T])

    check(lambda w: ops.quantize_int8(w)[1], lambda w: w.abs().amax(1) / 127, draw((5, 37)))
    check(lambda w: torch.cat(ops.quantize_int4(w, GROUP=32)[1:]), steps, draw((5, 64)))


def test_ids_outside_the_table_have_no_gradient():
    (table,) = draw((3, 2))
    ops.embedding(torch.tensor([-1, 1, 3, 1]), table).sum().backward()
    assert table.grad.tolist() == [[0, 0], [2, 2], [0, 0]]


@pytest.mark.parametrize("bias_shape", [(2, 4, 43, 59), (2, 1, 1, 59), (4, 43, 59)])
def test_attention_with_grouped_heads_and_a_bias(bias_shape, interpreted):
    inputs = draw((2, 4, 43, 6), (2, 2, 59, 6), (2, 2, 59, 10), bias_shape)
    theirs = partial(F.scaled_dot_product_attention, scale=0.3, enable_gqa=True)
    check(partial(ops.attention, scale=0.3), theirs, inputs)


@pytest.mark.parametrize("offset", [97, -2, 2**63 - 1])
def test_attention_with_an_offset(offset, interpreted):
    """With a negative one, the first queries see no key."""
    hidden = torch.full((43, 140), -torch.inf).triu(1 + min(offset, 140))
    check(
        partial(ops.attention, offset=offset, CAUSAL=True),
        lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias + hidden),
        draw((1, 43, 6), (1, 140, 6), (1, 140, 6), (1, 43, 140)),
    )


def by_operator(*inputs, **settings):
    """As a compiled graph calls it, whose forward pass keeps no residuals."""
    from tilery.pytorch.operators import operators_of

    return operators_of(ops.attention)(*inputs, **settings)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("function", [ops.attention, by_operator])
@pytest.mark.parametrize(("is_causal", "depth"), [(False, 64), (True, 16)])
def test_attention_with_atomics(target, function, is_causal, depth, monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", target)
    inputs = draw((1, 2, 70, depth), (1, 1, 90, depth), (1, 1, 90, depth), dtype=torch.float16)
    theirs = partial(F.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
    check(partial(function, CAUSAL=is_causal, ATOMIC=True), theirs, inputs)


@pytest.mark.parametrize("target", ["cpu", GPUS[-1]])
def test_attention_whose_scores_are_all_far_below_zero(target, monkeypatch):
    """The padding after the last key scores 0, so its weight overflows."""
    monkeypatch.setenv("TILERY_TARGET", target)
    q, k, v = draw((1, 20, 16), (1, 21, 16), (1, 21, 16))
    q.detach()[..., 0], k.detach()[..., 0] = -400, 1
    (grad_q,) = torch.autograd.grad(ops.attention(q, k, v, ATOMIC=True).sum(), q)
    (expected,) = torch.autograd.grad(F.scaled_dot_product_attention(q, k, v).sum(), q)
    torch.testing.assert_close(grad_q, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("function", [ops.attention, by_operator])
def test_attention_with_a_row_of_the_lowest_bias(function, interpreted):
    """Its weights are all equal, since the scores are rounded away."""
    q, k, v = draw((1, 5, 8), (1, 7, 8), (1, 7, 8))
    bias = torch.full((1, 5, 7), torch.finfo(torch.float32).min)
    function(q, k, v, bias).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 5 / 7))


def test_attention_keeps_its_softmax_for_the_gradient():
    result = ops.attention(*draw(*[(2, 5, 8)] * 3))
    assert [x.shape for x in result.grad_fn.saved_tensors].count((2, 5)) == 2
