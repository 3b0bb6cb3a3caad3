"""What needs a real GPU, since the stand-in cannot serve PyTorch itself."""

from functools import partial

import pytest
import torch

import tilery
import tilery.language as tl
from support.specs import refused
from tilery import ops, testing
from tilery.compat.driver import driver
from tilery.launch import executor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


def test_a_call_follows_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 20, device="cuda")
        ops.add(x, x)
        torch.cuda._sleep(10**8)
        x += 1
        total = ops.add(x, x).sum().item()
    assert total == 2 << 20


def test_a_call_can_be_captured_in_a_graph():
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    ops.add(x, x)
    with torch.cuda.graph(graph):
        y = ops.add(x, x)
    x += 1
    graph.replay()
    assert y.tolist() == [4] * 1000


def test_views_on_every_device():
    for device in range(torch.cuda.device_count()):
        x = torch.randn(5, 6, 7, device=device, dtype=torch.bfloat16).permute(2, 0, 1)
        assert torch.equal(ops.add(x, x), x + x)


@tilery.jit
def shift(source, target, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, tl.load(source + i, i < n) + 1, i < n)


def blocks_of(n):
    return lambda constants: (tilery.cdiv(n, constants["BLOCK"]),)


def test_the_autotuner_avoids_a_slow_setting():
    tuned = tilery.autotune([tilery.Config({"BLOCK": size}) for size in (1, 1024)], key=["n"])(
        shift
    )
    x, y = torch.zeros(2, 1 << 22, device="cuda")
    tuned[blocks_of(len(x))](x, y, len(x))
    assert tuned.best_config.kwargs == {"BLOCK": 1024}
    assert torch.equal(y, x + 1)


def test_an_assertion_names_its_line_and_spares_the_device(capsys):
    @tilery.jit(debug=True)
    def insist(x):
        tl.device_print("seen", tl.load(x))
        tl.device_assert(tl.load(x) > 0, "not positive")

    with pytest.raises(tilery.KernelError, match="not positive"):
        insist[(1,)](torch.zeros(1, device="cuda"))
    insist[(1,)](torch.full((1,), 7, device="cuda"))
    assert "7" in capsys.readouterr().out


def test_programs_take_turns_at_a_lock():
    @tilery.jit
    def count(lock, totals, BLOCK: tl.constexpr):
        at = totals + tl.arange(0, BLOCK)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(at, tl.load(at) + 1)
        tl.atomic_xchg(lock, 0)

    lock, totals = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (1, 1024))
    count[(2000,)](lock, totals, 1024)
    assert totals.tolist() == [2000] * 1024


def test_an_output_that_does_not_fit():
    with refused("out-of-memory"):
        ops.matmul(torch.ones(1 << 20, 1, device="cuda"), torch.ones(1, 1 << 20, device="cuda"))


def test_more_elements_than_32_bits_count():
    x = torch.ones((1 << 31) + 5, dtype=torch.float16, device="cuda")
    y = ops.add(x, x)
    assert (y.min().item(), y.max().item()) == (2, 2)


@pytest.mark.parametrize("strides", [(0, 1), (16, 1), (256, 1)], ids=str)
@pytest.mark.parametrize("rows", [3, 256])
def test_a_product_of_rows_that_overlap_or_are_fewer_than_a_tile(strides, rows):
    a, b = torch.randint(-3, 4, (2, 256, 256), device="cuda").half()
    a = a.as_strided((rows, 256), strides)
    assert torch.equal(ops.matmul(a, b, BM=128, BN=128), a @ b)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_and_its_gradient(mode):
    def model(x, softmax, gelu):
        return softmax(gelu(x * 2)).square().sum()

    x = torch.randn(64, 1000, device="cuda", requires_grad=True)
    theirs = model(x, lambda x: x.softmax(-1), torch.nn.functional.gelu)
    compiled = torch.compile(lambda x: model(x, ops.softmax, ops.gelu), fullgraph=True, mode=mode)
    (expected,) = torch.autograd.grad(theirs, x)
    for _ in range(4):
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x)[0], expected)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.arange(1 << 20, dtype=cupy.float32).reshape(1024, 1024).T
        y = ops.add(x, x)
        assert isinstance(y, cupy.ndarray)
        assert (y == 2 * x).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(dtype, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = jax.numpy.arange(200, dtype=dtype)
    y = ops.add(x, x)
    assert isinstance(y, jax.Array)
    assert (y == 2 * x).all()


def test_replays_follow_their_arrays_numbers_and_stream(monkeypatch):
    for n in range(1, 9):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = torch.zeros(2, 256, 256, device="cuda", dtype=torch.float16)
            torch.cuda._sleep(10**6)
            b += n
            shift[(32 * n,)](b, a, 256 * 32 * n, 256)
            assert torch.equal(ops.matmul(a, b), a @ b)
            assert a.float().sum() == 256 * 32 * n * (n + 1)
        if n == 3:
            monkeypatch.setattr(executor, "execute", None)


@pytest.mark.parametrize("timer", [testing.do_bench, testing.do_bench_cudagraph])
def test_timers_run_the_work_and_give_milliseconds(timer):
    counter = torch.zeros((), device="cuda")
    times = timer(partial(counter.add_, 1), rep=1, return_mode="all")
    assert counter.item() > len(times) > 0
    assert min(times) > 0


def test_tritons_driver_describes_the_gpu_unless_another_target_is_asked_for():
    assert driver.active.get_active_torch_device() == torch.device("cuda:0")
    assert driver.active.get_current_target().backend == "cuda"
    with tilery.target("cpu"):
        assert driver.active.get_active_torch_device() == torch.device("cpu")
