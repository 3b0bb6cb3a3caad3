"""A bare launch tells autograd what it writes, and a `.tile` kernel drops no gradient."""

import pytest

import tilery
import tilery.language as tl
from support.specs import refused

torch = pytest.importorskip("torch")

KERNELS = """
kernel twice(x: f32[N], out y: U[N], const B = 4) {
    y[arange(B)] = 2 * x[arange(B)]
    assert x[0] >= 0
}
"""


@tilery.jit
def twice(x, y, B: tl.constexpr = 4):
    tl.store(y + tl.arange(0, 4), 2 * tl.load(x + tl.arange(0, 4)))


@tilery.jit
def by_parts(pair):
    pair[1].store([0], 2 * pair[0].load([0]))


@pytest.fixture
def tile(tmp_path):
    (tmp_path / "k.tile").write_text(KERNELS)
    return tilery.load(tmp_path / "k.tile").twice


def tuned(kernel):
    configs = [tilery.Config({"B": size}) for size in (4, 8)]
    return tilery.autotune(configs, [], do_bench=lambda run, quantiles: run())(kernel)


def test_every_launch_bumps_what_it_writes(tile):
    x, y = torch.ones(4), torch.ones(4)
    compiled, tuner = twice[(1,)](x, y), tuned(twice)
    described = [tilery.TensorDescriptor.from_tensor(tensor, [4]) for tensor in (x, y)]
    for launch in (
        lambda grid: twice[grid](x, y),
        lambda grid: tile[grid](x, y),
        lambda grid: tuner[grid](x, y),
        lambda grid: compiled[grid](x, y),
        lambda grid: twice[grid](x, tilery.reinterpret(y, tl.int32)),
        lambda grid: by_parts[grid](tuple(described)),
    ):
        for programs in (1, 0, 1, 1, 0, 1):
            before = y._version
            launch((programs,))
            assert (x._version, y._version > before) == (0, bool(programs))


def test_a_failed_launch_has_written(tile):
    y = torch.ones(4)
    for count in range(1, 5):
        tile[(1,)](torch.ones(4), y)
        with pytest.raises(tilery.KernelError):
            tile[(1,)](-torch.ones(4), y)
        assert y._version == 2 * count


def test_inference_tensors_have_no_version():
    with torch.inference_mode():
        y = torch.ones(4)
    for _ in range(4):
        twice[(1,)](y, y)
    assert y.tolist() == [16] * 4


def test_a_tile_kernel_refuses_to_drop_a_gradient(tile):
    x, y = torch.ones(4, requires_grad=True), torch.zeros(4)
    compiled = tile.warmup(x, y)
    for kernel in (tile, compiled, tuned(tile)):
        with torch.no_grad():
            for _ in range(4):
                kernel[(1,)](x, y)
        for arguments in [(x, y), (y, x), (tilery.TensorWrapper(x, tl.float32), y)]:
            with refused("no-gradient", "`twice`", "autograd.Function"):
                kernel[(1,)](*arguments)
    assert (x.tolist(), x._version) == ([1] * 4, 0)
    integers = torch.zeros(4, dtype=torch.int32)
    tile[(1,)](x, integers)
    twice[(1,)](x, y.zero_())
    assert integers.tolist() == y.tolist() == [2] * 4


@pytest.mark.parametrize("is_compiled", [False, True])
def test_within_an_autograd_function(tile, is_compiled, compile_whole):
    def doubled(x):
        y = torch.empty_like(x)
        tile[(1,)](x, y)
        return y

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return doubled(x)

        @staticmethod
        def backward(ctx, grad):
            return doubled(grad)

    wrap = compile_whole if is_compiled else lambda function: function
    x = torch.ones(4, requires_grad=True)
    wrap(lambda x: Twice.apply(x))(x).sum().backward()
    assert x.grad.tolist() == [2] * 4
    with pytest.raises(Exception, match="`x` needs a gradient"):
        wrap(doubled)(x)


def test_a_tile_kernel_refuses_to_drop_a_tangent(tile):
    with torch.autograd.forward_ad.dual_level(), refused("no-gradient", "tangent"):
        x = torch.autograd.forward_ad.make_dual(torch.ones(4), torch.ones(4))
        tile[(1,)](x, torch.empty(4))
