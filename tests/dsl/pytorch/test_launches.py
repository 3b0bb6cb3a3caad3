"""`kernel[grid](...)` under torch.compile, against the same function without it."""

import os
import subprocess
import sys
from collections import namedtuple
from contextlib import nullcontext
from functools import partial

import pytest

import tilery
import tilery.language as tl
from support.specs import COPY, refused

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402


@tilery.jit
def accumulate(x, y, n, gain, BLOCK: tl.constexpr = 8, TYPE: tl.constexpr = tl.float32):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(y + i, i < n) + gain * tl.load(x + i, i < n).to(TYPE), i < n)


def blocks(n, named):
    return (tilery.cdiv(n, named["BLOCK"]),)


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "interpreter")


def check(function, compiled, sizes=(20, 29)):
    for size in sizes:
        x = torch.randn(size)
        other = x.clone()
        assert_close(compiled(x), function(other))
        assert_close(x, other)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_every_kind_of_grid_and_the_order_of_writes(backend, compile_whole):
    def function(x):
        n, y = x.numel(), x + 1
        accumulate[(tilery.cdiv(n, 8),)](x, y, n, 2.0)
        before = y * 2
        accumulate[lambda named: blocks(named["n"], named)](y, y, n, 1 / n)
        accumulate[lambda named: blocks(n, named)](before, x, n, gain=-1.0)
        accumulate[partial(blocks, n - 3)](x[1:], y[3:], n - 3, 0.5)
        return before + y

    check(function, compile_whole(function, backend))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("winner", [4, 64])
def test_the_grid_is_that_of_the_chosen_config(backend, winner, compile_whole):
    def timer(launch, quantiles):
        return abs(launch.args[0].kwargs["BLOCK"] - winner)

    configs = [tilery.Config({"BLOCK": block}) for block in (64, 4)]
    tuned = tilery.autotune(configs, ["n"], do_bench=timer)(counting)

    def function(x, programs):
        tuned[partial(blocks, x.numel())](programs, x.numel())

    compiled = compile_whole(function, backend)
    for size in (70, 131):
        programs = torch.zeros(2, dtype=torch.int32)
        compiled(torch.ones(size), programs)
        assert programs.tolist() == [tilery.cdiv(size, winner), winner]


@pytest.mark.parametrize("is_function", [False, True])
def test_a_config_that_pruning_invents_never_gets_anothers_grid(is_function, compile_whole):
    configs = [tilery.Config({"BLOCK": 64}, num_warps=count) for count in (2, 4)]
    pruning = {"early_config_prune": lambda *_, **__: [tilery.Config({"BLOCK": 4})]}
    tuned = tilery.autotune(configs, [], pruning)(counting)
    compiled = compile_whole(lambda x: tuned[partial(blocks, 8) if is_function else (2,)](x, 8))
    programs = torch.zeros(2, dtype=torch.int32)
    with refused("bad-grid", "pruning") if is_function else nullcontext():
        compiled(programs)
    assert programs.tolist() == ([0, 0] if is_function else [2, 4])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("declared", [[], ["x"]])
def test_a_hooks_write_reaches_the_graph_or_is_refused(backend, declared, compile_whole):
    def hook(named):
        named["y"].zero_()
        named["x"][1:].fill_(3)

    config = tilery.Config({"BLOCK": 32}, pre_hook=hook)
    tuned = tilery.autotune([config], [], restore_value=declared)(accumulate)

    def function(given):
        x, y = given * 2, given + 1
        tuned[(1,)](x, y, len(x), 1.0)
        return x + y

    with nullcontext() if declared else refused("untraceable", "hook", "restore_value"):
        check(function, compile_whole(function, backend))


@tilery.jit
def counting(programs, n, BLOCK: tl.constexpr):
    tl.atomic_add(programs, 1)
    tl.store(programs + 1, BLOCK)


def test_heuristics_see_the_config_and_reach_the_grid(compile_whole, interpreted):
    chosen = {"BLOCK": lambda a: tilery.next_power_of_2(a["n"]) // a["num_warps"]}
    kernel = tilery.autotune([tilery.Config({"TYPE": tl.float16}, num_warps=2)], [])(
        tilery.heuristics(chosen)(accumulate)
    )

    def function(x):
        y = torch.zeros_like(x)
        kernel[partial(blocks, x.numel())](x, y, x.numel(), 1.0)
        return y

    check(function, compile_whole(function))


def test_a_tile_kernels_grid_sees_its_sizes(tmp_path, compile_whole, interpreted):
    (tmp_path / "k.tile").write_text(COPY.replace("BLOCK)", "BLOCK = 4)", 1))
    file = tilery.load(tmp_path / "k.tile")

    def function(x):
        y = torch.empty_like(x)
        file.k[lambda named: (named["M"], *blocks(named["N"], named))](x, y)
        return y

    check(function, compile_whole(function), [(3, 9), (5, 14)])


Pair = namedtuple("Pair", ["source", "gain"])


@tilery.jit
def halve(v):
    return v / 2


@tilery.jit
def unusual(pair, target, bits, absent, seed, CHANGE: tl.constexpr, TYPE: tl.constexpr):
    v = tl.load(pair.source + tl.arange(0, 4)).to(TYPE)
    target.store([0], CHANGE(v.to(tl.float32)) * pair.gain)
    if absent is None:
        tl.store(bits, (seed >> 60).to(tl.int32))


def test_tuples_descriptors_types_and_helpers(compile_whole, interpreted):
    def function(x):
        y, bits = torch.zeros(4), torch.zeros(1)
        target, raw = (
            tilery.TensorDescriptor(y, [4], [1], [4]),
            tilery.TensorWrapper(bits, tl.int32),
        )
        unusual[(1,)](Pair(x, 3), target, raw, None, 2**63 + 1, halve, tl.constexpr(tl.float16))
        return y, bits.view(torch.int32)

    check(function, compile_whole(function))


@tilery.jit
def either(a, b, FIRST: tl.constexpr):
    tl.store(a if FIRST else b, tl.load(a) + tl.load(b))


@pytest.mark.parametrize("first", [True, False])
def test_the_ir_says_what_is_written(first, compile_whole, interpreted):
    a, b = torch.ones(1), torch.ones(1)
    compile_whole(lambda a, b: either[(1,)](a, b, first))(a, b)
    assert (a.item(), b.item()) == (1 + first, 2 - first)
    assert (a._version > 0, b._version > 0) == (first, not first)


def test_a_size_that_depends_on_data(compile_whole, interpreted):
    def function(x):
        n, y = (x > 0).sum().item(), torch.zeros_like(x)
        accumulate[partial(blocks, n)](x, y, n, 1.0)
        return y

    x = torch.tensor([1.0, -2, 3, -4])
    assert compile_whole(function)(x).tolist() == [1, -2, 0, 0]
    assert x._version == 0


@tilery.jit
def write_then_read(target, source):
    tl.store(target, 5.0)
    tl.store(target + 1, tl.load(source))


def test_a_read_sees_a_write_to_the_same_memory(compile_whole, interpreted):
    def function(x):
        y = x.clone()
        write_then_read[(1,)](y[1:], y[1:2])
        return y

    assert compile_whole(function)(torch.zeros(4)).tolist() == [0, 5, 5, 0]


def tripled(x):
    y = torch.zeros_like(x)
    accumulate[partial(blocks, x.numel())](x.contiguous(), y, x.numel(), 3.0)
    return y


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return tripled(x)

    @staticmethod
    def backward(ctx, x):
        return tripled(x)


def test_within_an_autograd_function(compile_whole, interpreted):
    x = torch.randn(20, requires_grad=True)
    compile_whole(lambda x: Scale.apply(x * x))(x).sum().backward()
    assert_close(x.grad, 6 * x)


def test_a_graph_from_another_process_is_refused(interpreted):
    x = torch.ones(1)
    graph = make_fx(lambda a, b: either[(1,)](a, b, True))(x, x.clone()).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.tilery.launch.default)
    with refused("foreign-graph", "`either`", "spec"):
        torch.ops.tilery.launch([x], [x], [], node.args[3].replace("#", "#other"))


AS_TRITON = """
import tilery.compat
tilery.compat.install()
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 16})], key=["n"])
@triton.jit
def square(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, i < n)
    tl.store(y + i, v * v, i < n)

def function(x):
    y = torch.empty_like(x)
    square[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y + 1

for backend in ("aot_eager", "inductor"):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for x in map(torch.randn, (21, 37, 50)):
        torch.testing.assert_close(compiled(x), x * x + 1)
print(type(square).__module__)
"""


def test_after_compat_install(tmp_path, graph_cache):
    (script := tmp_path / "script.py").write_text(AS_TRITON)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(graph_cache)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout.startswith("tilery."), done.stderr
