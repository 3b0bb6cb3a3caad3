"""In a graph, kernels and ops see the views, clones and aliases that they see outside one."""

import pytest

import tilery
import tilery.language as tl
from support.specs import write_spec
from tilery import ops

torch = pytest.importorskip("torch")


@tilery.jit
def shift(source, target, step, count):
    for i in range(count):
        tl.store(target + i, tl.load(source + i * step) + 1)


@tilery.jit
def update(first, second):
    i = tl.arange(0, 6)
    tl.store(first + i, tl.load(first + i) + 5)
    tl.store(second + i, tl.load(second + i) * 3)


@tilery.jit
def by_blocks(source, target):
    target.store([0, 0], source.load([0, 0]) + 1)


def strided(view):
    out = torch.zeros(3)
    shift[(1,)](view, out, view.stride(0), 3)
    return out


def beyond_views(x):
    whole, out = x * 2, torch.zeros(12)
    shift[(1,)]((x + 7)[1:3], out[2:4], 1, 9)
    update[(1,)](whole[:1], whole[4:5])
    return whole + out


def strides_of_views(x):
    views = [(x + n)[::4] for n in range(3)]
    views = views[0], views[1].detach(), views[2].view(torch.int32), (x[:1] * 2).expand(3).detach()
    return torch.cat([*map(strided, views), strided((x[:12].view(3, 4).T * 2)[1])])


def part_of_complex_numbers(x):
    return strided(torch.complex(x, x * 2).imag)


def aliases_without_a_base(x):
    y, z = x * 2, x * 3
    update[(1,)](y[2:].detach(), y)
    update[(1,)](z[:6].view(torch.int32), z[6:])
    return y + z


def clones(x):
    y = x * 2
    shift[(1,)](y.clone(), y[1:], 1, 11)
    shift[(1,)](x.clone()[11:], x, -1, 12)
    return x + y


def written_clones(x):
    one, other = x.clone(), x.clone()
    update[(1,)](one, other)
    last = x.clone()
    update[(1,)](last, x)
    return one + 2 * other + 4 * last


def other_types_and_descriptors(x):
    bits, out = torch.zeros(12, dtype=torch.int16), torch.zeros(3, 8)
    x = tilery.reinterpret(x, tl.float32) + 1
    shift[(1,)](x, tilery.reinterpret(bits[2:4], tl.float16), 1, 9)
    source, target = (x * 2)[:12].view(3, 4)[:, 1:], out[:, 2:5]
    by_blocks[(1,)](*[tilery.TensorDescriptor.from_tensor(t, [4, 4]) for t in (source, target)])
    return torch.cat([bits.float(), out.flatten()])


def ops_in_place(x):
    y, square = x * 2, (x * 3)[:9].view(3, 3)
    ops.add(y[:-1], y[:-1], z=y[1:], BLOCK=4)
    ops.transpose(square, y=square, BM=2, BN=2)
    ops.add(x.clone()[:-1], y[1:], z=x[1:], BLOCK=4)
    ops.add(y[::2], square.flatten()[:6], z=y[1::2], BLOCK=4)
    return torch.cat([y, square.flatten()])


FUNCTIONS = [
    *(beyond_views, strides_of_views, aliases_without_a_base, clones, written_clones),
    *(part_of_complex_numbers, other_types_and_descriptors, ops_in_place),
]


def check(function, compiled):
    x, other = (torch.arange(14.0)[2:] ** 2 for _ in range(2))
    assert compiled(x).tolist() == function(other).tolist()
    assert x.tolist() == other.tolist()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_as_in_eager(function, backend, compile_whole):
    check(function, compile_whole(function, backend))


def test_an_exported_graph(compile_whole):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: beyond_views(x)})()
    exported = torch.export.export(module, (torch.ones(12),)).module()
    check(beyond_views, compile_whole(exported, "inductor"))


def test_in_inference_mode(compile_whole):
    with torch.inference_mode():
        check(beyond_views, compile_whole(beyond_views, "inductor"))


def test_an_ops_outputs_may_interleave_but_not_overlap(tmp_path, compile_whole):
    kernel = "kernel k(inout a: f32[N], out b: f32[N]) { b[arange(8)] = a[arange(8)]\n a[0] = 1 }"
    op = tilery.load(write_spec(tmp_path, kernel, "launch: {grid: 1}"))

    def interleaved(x):
        y = x * 2
        op(y[::2], b=y[1::2])
        return y

    def overlapping(x):
        op(x[:4], b=x[1:5])

    check(interleaved, compile_whole(interleaved, "inductor"))
    with pytest.raises(tilery.CallError, match="share memory"):
        compile_whole(overlapping)(torch.ones(8))
