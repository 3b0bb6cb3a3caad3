"""Ops as PyTorch's operators. The kernels are interpreted, since the glue is the same."""

import copy
import importlib
import io
import pickle
import shutil
import weakref

import numpy as np
import pytest

import tilery
from support.specs import refused, write_spec
from tilery import ops
from tilery.launch.dispatch import Dispatcher
from tilery.runtime.compiled import CompiledKernel
from tilery.specfile.library import library_specs

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tilery.pytorch import operator  # noqa: E402

KERNELS = """
kernel k(
    x: T[...M, N],
    shift: T[N] = none,
    gain: f32 = 1 / N,
    out y: T[...M, N],
    out ends: T[...M, 2],
    const MODE = "square",
    const BLOCK,
) {
    row, cols = program_id(0), arange(BLOCK)
    v = x[row, cols] * gain
    if MODE == "square" {
        v *= x[row, cols]
    }
    if shift is not none {
        v += shift[cols]
    }
    y[row, cols] = v
    ends[row, arange(2)] = x[row, arange(2) * (N - 1)]
}

kernel back(
    x: T[...M, N],
    grad_y: T[...M, N],
    grad_ends: T[...M, 2],
    gain: f32,
    out grad_x: T[...M, N],
    const MODE,
    const BLOCK,
) {
    row, cols = program_id(0), arange(BLOCK)
    v = grad_y[row, cols] * gain
    if MODE == "square" {
        v *= 2 * x[row, cols]
    }
    v += where(cols == 0, grad_ends[row, 0], 0.0) + where(cols == N - 1, grad_ends[row, 1], 0.0)
    grad_x[row, cols] = v
}
"""
REST = "types: {T: [f32, f64]}\nlaunch: {grid: M, constants: {BLOCK: next_power_of_2(N)}}\n"
WINDOW = """
kernel k(x: f32[N], inout calls: i64[], width: i64, out y: U[L = N - width + 1]) {
    y[program_id(0)] = x[program_id(0) + width - 1]
    if program_id(0) == 0 {
        calls[] += width
    }
}
"""


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "interpreter")


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "back.yaml").write_text(f"version: 1\nname: back\nsource: k.tile\n{REST}")
    return write_spec(tmp_path, KERNELS, f"backward: back.yaml\n{REST}")


@pytest.fixture
def window(tmp_path_factory):
    folder = tmp_path_factory.mktemp("window")
    return tilery.load(write_spec(folder, WINDOW, "types: {U: [f32, f64]}\nlaunch: {grid: L}"))


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_the_schema_comes_from_the_spec(window):
    assert str(operator(ops.layer_norm, "y")._schema) == (
        "tilery::layer_norm_out_y(Tensor x, Tensor? weight, Tensor? bias, Scalar? eps, "
        'Tensor(a0!) y, Scalar? BLOCK=None, str others="") -> ()'
    )
    assert "(Tensor x, Tensor(a0!) calls, Scalar? width=None" in str(operator(window)._schema)
    with refused("unknown-argument", "no output `x`"):
        operator(ops.layer_norm, "x")


def test_opcheck(spec, window):
    x, op = leaf(2, 3, 5), tilery.load(spec)
    torch.library.opcheck(operator(op), (x,), {"gain": 0.5})
    torch.library.opcheck(operator(op, "y"), (x.detach(), None, None, torch.empty_like(x)))
    others = {"others": '{"U": "f64"}'}
    torch.library.opcheck(operator(window), (torch.randn(9), torch.tensor(0), 3), others)
    torch.library.opcheck(operator(ops.linear), tuple(leaf(*s).float() for s in [(2, 3), (4, 3)]))


@pytest.mark.parametrize("settings", [{}, {"gain": 3.0, "MODE": "plain", "BLOCK": 16}])
def test_backward_gets_the_forward_calls_values(spec, settings):
    op = tilery.load(spec)
    assert torch.autograd.gradcheck(lambda x: op(x, **settings), leaf(2, 4), fast_mode=True)


def test_calls_that_are_nearly_alike_keep_their_own_gradients(spec):
    op, passes = tilery.load(spec), []
    for columns, settings, slope in [
        (4, {}, 1 / 4),
        (8, {}, 1 / 8),
        (4, {"gain": 3.0}, 3.0),
        (4, {"gain": np.float32(0.5), "shift": None, "y": None}, 0.5),
        (4, {"gain": 0.0}, 0.0),
    ] * 2:
        x = leaf(2, columns)
        passes.append((x, op(x, **settings)[0], 2 * slope * x))
        passes.append((x, op(x, **settings, MODE="plain")[0], torch.full_like(x, slope)))
    for x, y, expected in passes:
        assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_training_repeats_natively_until_a_hook_is_set(device, monkeypatch):
    monkeypatch.delenv("TILERY_TARGET")
    inputs = [leaf(*shape).to(device, torch.float32) for shape in [(3, 8), (8,), (8,)]]

    def gradients(norm):
        return torch.autograd.grad(norm(*inputs).square().sum(), inputs)

    expected = gradients(lambda x, *rest: torch.nn.functional.layer_norm(x, [8], *rest))
    gradients(ops.layer_norm), gradients(ops.layer_norm)
    with monkeypatch.context() as patch:
        patch.delattr(Dispatcher, "prepare")
        patch.delattr("tilery.pytorch.shapes.Shapes.__init__")
        assert_close(gradients(ops.layer_norm), expected)
    names = []
    monkeypatch.setattr(
        CompiledKernel, "launch_enter_hook", lambda f: names.append(f.get()["name"])
    )
    gradients(ops.layer_norm)
    assert names == ["layer_norm", "layer_norm_backward"]


def test_saved_tensors_are_autograds_own():
    x, saved = leaf(2, 4).float(), []
    expected = torch.autograd.grad(x.softmax(-1)[0, 0], x)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0].clone()):
        y = ops.softmax(x)
    assert len(saved) == 1
    assert_close(torch.autograd.grad(y[0, 0], x), expected)
    y = checkpoint(ops.softmax, x, use_reentrant=False)
    assert_close(torch.autograd.grad(y[0, 0], x), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ops.softmax(x).mul_(2).sum().backward()
    unsaved = weakref.ref(ops.softmax(x))
    assert unsaved() is None


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "pull",
    [
        lambda grad, v: grad(torch._neg_view(v)),
        lambda grad, v: grad(torch._efficientzerotensor(v.shape)),
        lambda grad, v: grad(torch.stack([v, 2 * v]), is_grads_batched=True),
        lambda grad, v: torch.vmap(grad)(torch.stack([v, 2 * v])),
        lambda grad, v: make_fx(lambda v: grad(v))(v)(2 * v),
        lambda grad, v: torch.compile(grad, backend="eager")(v),
    ],
    ids=["negated", "zero", "batched", "vmap", "traced", "compiled"],
)
def test_a_backward_pass_that_is_not_plain_after_a_plain_call(pull, monkeypatch):
    monkeypatch.delenv("TILERY_TARGET")
    x, incoming = leaf(2, 4).float(), torch.randn(2, 4)
    for _ in range(3):  # Native code has then recorded the plain pass.
        torch.autograd.grad(ops.softmax(x), x, incoming)

    def pulled(y):
        return pull(
            lambda v, **how: torch.autograd.grad(y, x, v, retain_graph=True, **how), incoming
        )

    assert_close(pulled(ops.softmax(x)), pulled(x.softmax(-1)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f(torch._neg_view(x), 0.5),
        lambda f, x: f(x[:1] * 1, 0.5),
        lambda f, x: f(x, 2.0),
        lambda f, x: torch.vmap(lambda v: v * f(x, 0.5))(torch.ones(3)),
        lambda f, x: torch.vmap(lambda v: f(v, 0.5))(torch.stack([x, 2 * x])),
        lambda f, x: torch.func.grad(lambda v: (v * f(x, 0.5)).sum())(torch.ones(4)),
    ],
    ids=["negated", "shorter", "eps", "beside vmap", "vmap", "beside grad"],
)
def test_a_call_that_differs_from_a_known_one(call):
    op, x = tilery.load(library_specs()["rms_norm"]), torch.randn(2, 4, requires_grad=True)
    op(x, None, 0.5).sum().backward()
    ours = call(lambda x, eps: op(x, None, eps), x)
    theirs = call(lambda x, eps: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt(), x)
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in (ours, theirs)))


def test_autocast_changes_no_type():
    x, weight = leaf(2, 4).float(), leaf(3, 4).float()
    with torch.autocast("cpu"):
        y = ops.linear(x, weight)
        (gradient,) = torch.autograd.grad(y.sum(), x)
    assert_close((y, gradient), (x @ weight.T, weight.sum(0).expand(2, 4)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(f, (0, 1)),
        lambda f: torch.func.jacrev(f, 1),
        lambda f: lambda *inputs: torch.func.vjp(f, *inputs)[1](torch.tensor(2.0)),
        lambda f: torch.vmap(torch.func.grad(f, 1), (1, None)),
        lambda f: torch.func.grad(lambda x, w: torch.vmap(f, (0, None))(x, w).sum(), (0, 1)),
    ],
    ids=["grad", "jacrev", "vjp", "vmap of grad", "grad of vmap"],
)
def test_torch_func_gives_first_derivatives(transform):
    def loss(linear, softmax):
        return lambda x, weight: softmax(linear(x, weight)).square().sum()

    inputs = torch.randn(2, 3, 4), torch.randn(5, 4)
    expected = transform(loss(torch.nn.functional.linear, torch.nn.Softmax(-1)))(*inputs)
    assert_close(transform(loss(ops.linear, ops.softmax))(*inputs), expected)


def test_torch_func_refuses_what_it_cannot_give(spec):
    grad, x, back = torch.func.grad, torch.randn(3), tilery.load(spec.with_name("back.yaml"))
    with refused("no-gradient", "`back` has no `backward`"):
        grad(lambda x: back(x, x, x[:2], 1.0, MODE="plain")[0])(x)
    with refused("no-gradient", "no second derivative"):
        grad(lambda x: grad(lambda x: ops.softmax(x)[0])(x)[0])(x)
    with refused("no-gradient", "has a tangent"):
        torch.func.jvp(ops.softmax, (x,), (x,))


def test_a_gradient_is_never_dropped(spec, window):
    op, x = tilery.load(spec), leaf(2, 4)
    with refused("no-gradient", "`x`", "`back` has no `backward`", "no_grad"):
        tilery.load(spec.with_name("back.yaml"))(x, x, x[:, :2], 1.0, MODE="plain")
    with refused("no-gradient", "`shift`", "no output `grad_shift`"):
        op(x, leaf(4))
    with refused("no-gradient", "as it writes to `y`"):
        op(x, y=torch.empty_like(x))
    with refused("no-gradient", "as it writes to `calls`"):
        window(x[0].float(), torch.tensor(0), 2, U="f32")
    with refused("no-gradient", "`back` has no `backward`"):
        torch.autograd.grad(op(x)[0].sum(), x, create_graph=True)
    assert ops.argmax(x.float()).tolist() == x.argmax(-1).tolist()


@pytest.mark.parametrize("compiled", [False, True])
def test_autograd_notices_a_write(compiled, compile_whole):
    def overwrite(y):
        ops.gelu(y, y=y)

    y = torch.randn(4, requires_grad=True).exp()
    (compile_whole(overwrite) if compiled else overwrite)(y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_trains_on_every_size(spec, backend, compile_whole):
    op = tilery.load(spec)

    def function(x, weight):
        y, ends = op(tilery.ops.linear(x, weight), MODE="plain")
        return ops.softmax(y), ends

    compiled = compile_whole(function, backend)
    for rows, depth, columns in [(3, 4, 5), (7, 6, 9)]:
        inputs = leaf(2, rows, depth).float(), leaf(columns, depth).float()
        actual, expected = compiled(*inputs), function(*inputs)
        assert_close(actual, expected)
        incoming = list(map(torch.randn_like, actual))
        assert_close(*(torch.autograd.grad(y, inputs, incoming) for y in (actual, expected)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_writes_keep_their_order_in_a_graph(window, backend, compile_whole):
    def function(x, calls, width):
        y = window(x, calls, width, U=torch.float32)
        ops.add(y, y, z=y)
        return window(y, calls, y.shape[0], U="f64")

    compiled, calls = compile_whole(function, backend), torch.tensor(0)
    for size, width in [(9, 3), (12, 5)]:
        x = torch.randn(size)
        assert_close(compiled(x, calls, width), 2 * x[-1:].double())
    assert calls == (9 + 1) + (12 + 1)


def test_ops_of_one_name_stay_apart(tmp_path, compile_whole):
    def load(factor):
        kernel = f"kernel k(x: f32[N], out y: f32[]) {{ y[] = {factor} * x[0] }}"
        return tilery.load(write_spec(tmp_path, kernel, "launch: {grid: 1}"))

    double, triple = load(2), load(3)
    assert compile_whole(lambda x: (double(x), triple(x)))(torch.ones(2)) == (2, 3)
    assert operator(load(2)) is operator(double)


def test_bindings(spec, command, tmp_path, monkeypatch, compile_whole):
    command(f"bindgen {spec} -o {tmp_path / 'traced_bindings'}")
    monkeypatch.syspath_prepend(tmp_path)
    k, x = importlib.import_module("traced_bindings").k, leaf(3, 4)
    compile_whole(lambda x: k(x, gain=0.5)[0])(x).sum().backward()
    assert_close(x.grad, x)


class Attend(torch.nn.Module):
    def forward(self, q, k):
        offset = k.shape[1] - q.shape[1]
        return ops.attention(ops.layer_norm(q), k, k, offset=offset, CAUSAL=True)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    sizes = {1: torch.export.Dim("queries")}, {1: torch.export.Dim("keys")}
    example = torch.randn(2, 3, 4), torch.randn(2, 5, 4)
    file = io.BytesIO()
    program = torch.export.export(Attend(), example, dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file)
    assert "torch.ops.tilery.attention" in program.graph_module.code
    inputs = torch.randn(2, 6, 4), torch.randn(2, 11, 4)
    assert_close(torch.export.load(file).module()(*inputs), Attend()(*inputs))


def test_a_size_that_depends_on_data(compile_whole):
    x = torch.randn(9)
    assert_close(compile_whole(lambda x: ops.gelu(x[x > 0]))(x), ops.gelu(x[x > 0]))


def test_a_wrong_call_is_refused_while_tracing(compile_whole):
    with pytest.raises(Exception, match=r"axis `K` of `b` must be 3, as in `a`"):
        compile_whole(lambda a: ops.matmul(a, a))(torch.ones(2, 3))
    x = torch.ones(2, 3, device="meta", requires_grad=True)
    with refused("missing-argument", "`b`"):
        ops.matmul(x)
    with refused("argument-kind", "`b` must be an array"):
        ops.matmul(x, 2)
    with refused("argument-rank", "`b`"):
        ops.matmul(x, x[0])


def test_tensors_that_are_not_plain_memory(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    x = torch.randn(2, 3, 5)
    expected = [ops.softmax(x) for _ in range(3)][-1]
    assert ops.row_sum(x.to("meta")).shape == (2, 3)
    assert_close(torch.vmap(ops.softmax)(x), expected)
    assert "tilery.softmax" in make_fx(lambda x: ops.softmax(x))(x).code


def test_numpy_arrays_stay_so_in_a_compiled_function():
    x = np.float32([1, 2])
    result = torch.compile(lambda x: ops.add(x, x), backend="eager")(x)
    np.testing.assert_array_equal(result, 2 * x, strict=True)
    assert isinstance(result, np.ndarray)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_repeated_calls_do_not_hide_from_other_tracers(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    x = torch.randn(4)
    for _ in range(3):
        ops.softmax(x)
    traced = torch.jit.trace(lambda x: x + ops.softmax(x), x, check_trace=False)
    assert_close(traced(2 * x), 2 * x + ops.softmax(2 * x))
    with torch.autograd.forward_ad.dual_level(), refused("no-gradient", "`x` has a tangent"):
        ops.softmax(torch.autograd.forward_ad.make_dual(x, x))


def test_numpy_arrays_beside_a_tensor_that_needs_a_gradient():
    x = torch.ones(3, requires_grad=True)
    ops.add(x, np.ones(3, np.float32)).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]
    with refused("argument-kind", "`y`", "pass a tensor"):
        ops.add(x, np.ones(3, np.float32)[::-1])


def test_a_pickle_holds_the_files(spec):
    op, x = tilery.load(spec), leaf(2, 4)
    data = pickle.dumps(op)
    shutil.rmtree(spec.parent)
    pickle.loads(pickle.dumps(pickle.loads(data)))(x)[0].sum().backward()
    assert_close(x.grad, x / 2)
    assert copy.deepcopy(op) is op
    assert pickle.loads(pickle.dumps(ops.softmax)) is ops.softmax
