"""Calls that native code repeats must do just what Python would have done."""

import contextvars
import gc
import os
import pickle
import sys
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
import tilery.language as tl
from support.specs import refused, write_spec
from support.systems import needs_threads_after_fork
from tilery.launch import executor
from tilery.launch.keys import DIVISORS, open_call
from tilery.launch.native import loader


@pytest.fixture(autouse=True)
def python_runs(monkeypatch):
    """The targets of the calls that Python has run."""
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    runs, run = [], executor.execute

    def counted(plan, *args):
        runs.extend(launch.target for launch in plan.launches[:1])
        return run(plan, *args)

    monkeypatch.setattr(executor, "execute", counted)
    return runs


@pytest.fixture
def settle(python_runs):
    def repeat(call):
        call(), call()
        python_runs.clear()
        result = call()
        assert not python_runs
        return result

    return repeat


@pytest.fixture
def torch():
    if sys.platform == "win32":
        pytest.skip("tensors stay in Python on Windows")
    return pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "torch"])
def array(request):
    make = np.array if request.param == "numpy" else request.getfixturevalue("torch").tensor
    return lambda values, dtype=np.float32: make(np.array(values, dtype))


def scale(x, y, factor, step=1, COUNT: tl.constexpr = 4):
    i = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(y + i, tl.load(x + i * step) * factor)


def put(y, value):
    tl.store(y, value)


def test_a_repeat_sees_new_arrays_scalars_and_grids(settle, python_runs, array):
    kernel = tilery.jit(scale)
    first = kernel[(1,)](array([0] * 8), array([0] * 8), 2.0, step=2, COUNT=2)
    assert (
        settle(lambda: kernel[(1,)](array([0] * 8), array([0] * 8), 2.0, step=2, COUNT=2)) is first
    )
    for grid in ((2,), [np.int64(2), 1], lambda a: (len(a["x"]) // a["COUNT"] // a["step"],)):
        x, y = array(range(8)), array([-1] * 8)
        kernel[grid](x, y, 0.5, step=2, COUNT=2)
        kernel.run(y, x, 0.5, step=2, COUNT=2, grid=(2, 0))
        assert y.tolist() == [0, 1, 2, 3, -1, -1, -1, -1]
    assert not python_runs


def test_each_scalar_arrives_as_python_would_pass_it():
    kernel = tilery.jit(put)
    numbers = [0, 1, -1, 16, 2**31 - 1, 2**31, -(2**31) - 1, 2**63, True, False, np.int8(3)]
    numbers += [np.int32(-7), np.int32(1), np.int64(5), np.int64(2**40)]
    for dtype, values in (
        (np.int64, numbers),
        (
            np.float64,
            [*numbers, 0.1, -0.0, 1e300, -np.inf, np.nan, 1e-45, np.float64(0.3), np.float32(7)],
        ),
    ):
        got, expected = np.zeros((2, len(values), 1), dtype)
        for _ in range(4):
            for value, y in zip(values, got, strict=True):
                kernel[(1,)](y, value)
        with tilery.target("interpreter"):
            for value, y in zip(values, expected, strict=True):
                kernel[(1,)](y, value)
        assert got.tobytes() == expected.tobytes()


def test_numpys_scalars_take_the_shortcut(settle):
    kernel, x, y = tilery.jit(scale), np.arange(8.0), np.zeros(4)
    settle(lambda: kernel[(1,)](x, y, np.float32(0.5), np.int64(2), np.int32(3)))
    assert y.tolist() == [0, 1, 2, 0]


def test_constants_that_are_equal_but_differ():
    @tilery.jit
    def kernel(y, C: tl.constexpr):
        tl.store(y, 1 / (tl.full((), 1, tl.float32) * C) + isinstance(C, bool))

    y = np.zeros(1, np.float32)
    for value, expected in [(0.0, np.inf), (-0.0, -np.inf), (1, 1), (True, 2), (2, 0.5)] * 4:
        kernel[(1,)](y, value)
        assert y[0] == expected


def test_overlap_is_seen_at_every_call(settle, array):
    @tilery.jit
    def count(source, target):
        for i in range(3):
            tl.store(target + i, tl.load(source + 2) + 1)

    apart = settle(lambda: count[(1,)](array([0] * 8)[:1], array([0] * 8)[4:7]))
    for _ in range(3):
        whole = array([0] * 8)
        assert count[(1,)](whole[:1], whole[4:7]) is not apart
        count[(1,)](whole[:1], whole[1:4])
        assert whole.tolist() == [0, 1, 1, 2, 1, 1, 1, 0]


def test_mistakes_are_still_explained(settle):
    @tilery.jit
    def kernel(y, value: tl.int8):
        tl.device_assert(value != 5, "five")
        tl.store(y, value)

    y = np.zeros(1, np.int8)
    settle(lambda: kernel[(1,)](y, 3, debug=True))
    with refused("argument-range", "`value`"):
        kernel[(1,)](y, 131, debug=True)
    with refused("assertion", "five", "(0, 0, 0)"):
        kernel[(1,)](y, 5, debug=True)
    for grid in (None, (), (1,) * 4, (2**31 - 1,) * 3, lambda _: 1):
        with refused("bad-grid"):
            kernel[grid](y, 7, debug=True)
    for grid in ((-1,), (2**31,), (2**70,), (1.0,)):
        with refused("bad-size"):
            kernel[grid](y, 7, debug=True)
    with pytest.raises(ZeroDivisionError):
        kernel[lambda _: 1 / 0](y, 7, debug=True)
    with refused("too-many-arguments"):
        kernel[(1,)](y, 7, 7)
    y.flags.writeable = False
    with refused("argument-read-only"):
        kernel[(1,)](y, 7, debug=True)
    assert y[0] == 3


def test_tensors_that_are_not_plain_memory(settle, torch):
    kernel, x, y = tilery.jit(scale), torch.ones(4), torch.zeros(4)
    settle(lambda: kernel[(1,)](x, y, 2.0))
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for odd in (x._neg_view(), x.to_sparse(), freed):
        with refused("argument-kind", "`x`"):
            kernel[(1,)](odd, y, 3.0)
    assert y.tolist() == [2] * 4


def test_the_target_and_the_checks_are_followed(settle, python_runs, monkeypatch):
    kernel, y = tilery.jit(put), np.zeros(1, np.int32)
    monkeypatch.delenv("TILERY_TARGET")
    monkeypatch.delenv("TILERY_CHECK", raising=False)
    for name, value, target in (
        ("TILERY_TARGET", "interpreter", "interpreter"),
        ("TRITON_INTERPRET", "1", "interpreter"),
        ("TILERY_CHECK", "1", "cpu+check"),
    ):
        settle(lambda: kernel[(1,)](y, 3))
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            for _ in range(3):
                kernel[(1,)](y, 3)
        assert python_runs == [target] * 3
    settle(lambda: kernel[(1,)](y, 3))
    with tilery.target("interpreter"):
        kernel[(1,)](y, 3)
    assert python_runs == ["interpreter"]


def test_hooks_that_come_later_see_every_launch(settle, monkeypatch):
    kernel, y, seen = tilery.jit(put), np.zeros(1, np.int32), []

    def note(*args, **kwargs):
        seen.append(1)

    def run(*args, **kwargs):
        note()
        return original(*args, **kwargs)

    original = tilery.JITFunction.run
    for owner, name, value in (
        (tilery.CompiledKernel, "launch_enter_hook", note),
        (tilery.CompiledKernel, "launch_exit_hook", note),
        (tilery.JITFunction, "run", run),
        (kernel, "pre_run_hooks", [note]),
    ):
        settle(launch := lambda: kernel[(1,)](y, 3))
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            launch(), launch(), launch()
    settle(launch)
    kernel.add_pre_run_hook(note)
    launch(), launch(), launch()
    assert len(seen) == 15


def test_an_op_calls_the_launch_hooks_once_they_are_set(settle, monkeypatch):
    x, seen = np.ones((3, 8), np.float32), []
    settle(lambda: tilery.ops.add(x, x, BLOCK=16))
    monkeypatch.setattr(tilery.CompiledKernel, "launch_enter_hook", lambda f: seen.append(f.get()))
    monkeypatch.setattr(tilery.CompiledKernel, "launch_exit_hook", lambda _: seen.append("exit"))
    for _ in range(3):
        assert (tilery.ops.add(x, x, BLOCK=16) == 2).all()
    assert seen == [{"name": "add", "grid": (2, 1, 1), "stream": None}, "exit"] * 3


def test_each_key_keeps_its_winner(settle, python_runs):
    @tilery.jit
    def kernel(y, n, extra, WAY: tl.constexpr):
        tl.store(y, WAY + extra)

    def result(n):
        tuned[lambda named: (named["WAY"] // named["WAY"],)](y, n=n)
        assert y[0] == sum(tuned.best_config.kwargs.values())
        return y[0]

    times, y = [1, 2, 2, 1, 2, 1], np.zeros(1, np.int32)
    configs = [tilery.Config({"WAY": way, "extra": 10 * way}) for way in (1, 2)]
    tuned = tilery.autotune(configs, ["n"], do_bench=lambda *_, **__: times.pop(0))(kernel)
    assert [settle(partial(result, n)) for n in (5, 7)] == [11, 22]
    assert [result(5), result(7)] == [11, 22]
    assert not python_runs
    tuned.cache.clear()
    assert result(5) == settle(partial(result, 5)) == 22
    tuned.cache = {(5, "int32"): configs[0]}
    assert result(5) == settle(partial(result, 5)) == 11
    configs[0].kwargs["WAY"] = 3
    assert result(5) == settle(partial(result, 5)) == 13
    configs[0].pre_hook = times.append
    result(5), result(5), result(5)
    assert len(times) == 3


GLOBAL, WRAPPED, LISTED, SETTINGS = 1, tl.constexpr(10), [100], SimpleNamespace(value=1000)


def test_whatever_it_was_compiled_from_is_watched(settle, monkeypatch):
    cell = 10_000

    @tilery.jit
    def helper():
        return 100_000

    @tilery.jit
    def kernel(y):
        tl.store(y, GLOBAL + WRAPPED + LISTED[0] + SETTINGS.value + cell + helper() + abs(0))

    def result():
        launch(y)
        return y[0]

    def rebind():
        nonlocal cell
        cell = 20_000

    y, launch = np.zeros(1, np.int32), kernel[(1,)]
    monkeypatch.setitem(globals(), "LISTED", [100])
    for change, expected in (
        (lambda: monkeypatch.setitem(globals(), "GLOBAL", 2), 111_112),
        (lambda: monkeypatch.setattr(WRAPPED, "value", 20), 111_122),
        (lambda: LISTED.insert(0, 200), 111_222),
        (lambda: monkeypatch.setattr(SETTINGS, "value", 2000), 112_222),
        (rebind, 122_222),
        (lambda: setattr(helper, "src", "def helper():\n    return 200_000"), 222_222),
        (lambda: monkeypatch.setitem(globals(), "abs", lambda _: 1), 222_223),
    ):
        settle(result)
        change()
        assert result() == expected


def test_nothing_is_kept_or_lost(settle, array):
    kernel, x, y = tilery.jit(scale), array([1] * 4), array([0] * 4)

    def grid(_):
        return extents

    extents = (int("1"),)
    compiled = settle(lambda: kernel[grid](x, y, 2.0))
    watched = x, y, grid, extents, compiled
    gc.collect()
    before = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    for _ in range(2000):
        kernel[grid](x, y, 2.0)
    assert list(map(sys.getrefcount, watched)) == before[0]
    assert sys.getallocatedblocks() - before[1] < 100
    other = array([1] * 5)
    settle(lambda held=other: kernel[grid](held, y, 2.0))
    reference, other = weakref.ref(other), None
    assert reference() is None


def test_dtypes_and_keywords_that_are_made_anew():
    kernel = tilery.jit(scale)
    for dtype in [np.float32, np.int32, np.float64] * 30:
        x, y = pickle.loads(pickle.dumps(np.arange(4, dtype=dtype))), np.zeros(4, dtype)
        kernel[(1,)](x, y, **{"".join(["fac", "tor"]): 3})
        assert y.tolist() == [0, 3, 6, 9]


def test_threads_that_launch_while_the_table_changes():
    kernel, wrong = tilery.jit(scale), []

    def work(factor):
        for size in range(4, 200):
            x, y = np.ones(size // 4 * 4, np.float32), np.zeros(size // 4 * 4, np.float32)
            kernel[(size // 4,)](x, y, factor)
            wrong.extend(y[y != factor])

    threads = [threading.Thread(target=work, args=(float(n),)) for n in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@needs_threads_after_fork
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own(settle):
    kernel, x, y = tilery.jit(scale), np.ones(64, np.float32), np.zeros(64, np.float32)
    settle(lambda: kernel[(16,)](x, y, 2.0))
    if (child := os.fork()) == 0:
        try:
            kernel[(16,)](x, y, 3.0)
        finally:
            os._exit(0 if (y == 3).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(y, 2)


STEPS = """
kernel bins(x: T[N], out counts: i32[4], weight: i32) {
    i = arange(64)
    atomic_add(counts[i32(x[i]), mask=i < N], weight)
}
kernel spread(counts: i32[4], out y: T[L], out top: i32[], shift: f32) {
    y[arange(8)] = counts[arange(8)] + shift
    top[] = max(counts[arange(4)])
}
"""
SPEC = """
types: {T: [f32]}
params:
  x: T[N]
  weight: i32
  extra: i32
  shift: f32
  y: out T[L = 4 + extra]
  top: out i32[]
steps:
  - {kernel: bins, launch: {grid: [1]}}
  - {kernel: spread, launch: {grid: [1]}}
"""


def test_an_op_with_steps_fills_and_a_scalar_that_gives_a_size(tmp_path, settle, array):
    filled = STEPS.replace("out counts: i32[4],", "out counts: i32[4] = 0,")
    op, x = tilery.load(write_spec(tmp_path, filled, SPEC)), array([0, 1, 1, 3])
    for weight, extra in ((2, 0), (3, 0), (3, 2), (5, 3)):
        y, top = settle(partial(op, x, weight, extra, 0.5))
        assert type(y) is type(top) is type(x)
        assert y.tolist() == [weight * n + 0.5 for n in (1, 2, 0, 1, *[0] * extra)]
        assert top.tolist() == 2 * weight
    reference, y = weakref.ref(y), None
    assert reference() is None


def test_an_op_follows_layouts_and_outputs(settle, array):
    whole, add = array(np.arange(16).reshape(4, 4)), tilery.ops.add
    for x in (whole, whole.T, whole[::2], whole[:2], whole[:0]):
        for _ in range(3):
            assert add(x, x).tolist() == (2 * x).tolist()
    output = array(np.zeros((4, 4)))
    assert settle(lambda: add(whole, whole, z=output)) is output
    assert output.tolist() == (2 * whole).tolist()


def test_an_op_keeps_its_place_in_pytorch(settle, torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, z, add = torch.ones(4), torch.zeros(4), tilery.ops.add
    settle(lambda: add(x, x, z=z))
    assert z._version == 3
    softmax, leaf = tilery.ops.softmax, torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        assert not settle(lambda: softmax(leaf)).requires_grad
    assert softmax(leaf).requires_grad
    settle(lambda: add(x, x))
    assert torch.vmap(add)(*torch.ones(2, 3, 4)).tolist() == [[2] * 4] * 3
    assert add(x.to("meta"), x.to("meta")).is_meta
    assert make_fx(lambda v: add(v, v))(x)(3 * x).tolist() == [6] * 4


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "asked"),
    [
        ("TRITON_DEFAULT_FP_FUSION", "off", None),
        ("TRITON_FORCE_DISABLE_FP_FUSION", "True", True),
    ],
)
def test_a_replay_follows_the_settings_of_fusion(settle, monkeypatch, tuned, name, value, asked):
    @tilery.jit
    def residue(x, y):
        tl.store(y, tl.load(x) * tl.load(x) - tl.load(x + 1))

    kernel = tilery.autotune([], [])(residue) if tuned else residue
    x, y = np.float32([1.1, np.float32(1.1) ** 2]), np.ones(1, np.float32)

    def launch():
        return kernel[(1,)](x, y, enable_fp_fusion=asked).metadata.enable_fp_fusion

    assert settle(launch)
    monkeypatch.setenv(name, value)
    assert not launch() and y[0] == 0
    assert not settle(launch)
    monkeypatch.delenv(name)
    assert launch()


@pytest.mark.parametrize("name", ["TILERY_DEBUG", "TRITON_DEBUG"])
def test_a_replay_follows_the_settings_of_debugging(settle, monkeypatch, name):
    @tilery.jit
    def positive(x):
        assert tl.load(x) > 0

    launch = partial(positive[(1,)], np.zeros(1))
    settle(launch)
    monkeypatch.setenv(name, "yes")
    with pytest.raises(tilery.KernelError, match="assertion"):
        launch()


def test_a_replay_follows_settings_that_come_change_and_go(settle, python_runs, monkeypatch):
    launch = partial(tilery.jit(put)[(1,)], np.zeros(1), 3)
    for change, is_seen in (
        (partial(monkeypatch.setenv, "TILERY_DEBUG", "0"), True),
        (partial(monkeypatch.setenv, "TILERY_DEBUG", "1"), True),
        (partial(monkeypatch.setenv, "TILERS", "1"), False),
        (partial(monkeypatch.delenv, "TILERY_DEBUG"), True),
    ):
        settle(launch)
        change()
        assert launch().metadata.debug == (os.environ.get("TILERY_DEBUG") == "1")
        assert bool(python_runs) == is_seen


def test_calls_with_one_fingerprint_have_one_key(settle, torch):
    kernel = tilery.jit(put)
    settle(lambda: kernel[(1,)](torch.zeros(1), 3))
    table = kernel._indexed.held[0]
    identify = partial(loader.builtin("identify", [table]), (1,))
    edges = [bound + step for bound in (-(2**31), 0, 2**31, 2**63) for step in range(-17, 18)]
    numbers = [n for n in edges if n < 2**63] + [0.5, np.float32(1), np.int32(1), np.int64(2**40)]
    arrays = []
    for whole in (np.zeros((8, 8), "f4"), np.zeros((8, 8), "i4"), torch.zeros(8, 8)):
        arrays += [whole, whole.T, whole[::2], whole[:4], *(whole[0, n : n + 3] for n in range(5))]
    arrays += [np.broadcast_to(arrays[0], (8, 8)), np.zeros((8, 8), ">f4")]
    memory = bytearray(64)
    arrays += [torch.frombuffer(memory, dtype=torch.float32, offset=n, count=3) for n in range(9)]
    keys = {}
    for values in (*((arrays[0], n) for n in numbers), *((each, 3) for each in arrays)):
        key = open_call(("y", "value"), values, table.unread, DIVISORS)[1]
        assert keys.setdefault(identify(*values), key) == key, values
    assert None not in keys and len(keys) < len(numbers)


def test_a_call_that_stays_in_python_says_why(caplog):
    @tilery.jit
    def talk(y):
        tl.device_print("y", tl.load(y))

    y, kernel = np.zeros(4, np.float32), tilery.jit(scale)
    with tilery.target("interpreter"):
        interpreted = partial(contextvars.copy_context().run, kernel[(1,)], y, y, 1.0)
    caplog.set_level("DEBUG", "tilery")
    for call, said in (
        (partial(kernel[(1,)], y, y, 1.0), None),
        (interpreted, "`scale` runs in Python: its target is `interpreter`"),
        (partial(talk[(1,)], y), "`talk` runs in Python: its kernel prints"),
        (partial(kernel[(1,)], y, y, np.float16(1)), "`factor` is of the class `float16`"),
        (partial(tilery.ops.add, y.astype(">f4"), y), "an array must be copied"),
    ):
        caplog.clear()
        call(), call(), call()
        assert said in caplog.messages[-1] if said else not caplog.messages


class Address:
    def __init__(self, tensor):
        self.tensor, self.dtype = tensor, tensor.dtype

    def data_ptr(self):
        return self.tensor.data_ptr()


class Stored(Address):
    def untyped_storage(self):
        return self.tensor.untyped_storage()


@pytest.mark.parametrize("wrap", [Address, Stored])
def test_an_object_is_asked_for_its_address_at_each_repeat(settle, python_runs, torch, wrap):
    kernel, x, y = tilery.jit(scale), wrap(torch.zeros(4)), wrap(torch.zeros(4))
    settle(lambda: kernel[(1,)](x, y, 2.0))
    x.tensor, y.tensor = torch.arange(4.0), torch.zeros(4)
    kernel[(1,)](x, y, 2.0)
    assert (y.tensor.tolist(), python_runs) == ([0, 2, 4, 6], [])
    kernel[(1,)](wrap(torch.arange(4, dtype=torch.int32)), y, 2.0)
    assert (y.tensor.tolist(), python_runs) == ([0, 2, 4, 6], ["cpu"])
    x.device = torch.device("meta")
    with refused("argument-device", "`x`"):
        kernel[(1,)](x, y, 2.0)


def test_objects_that_come_to_share_memory_are_planned_again(settle, python_runs, torch):
    kernel, both = tilery.jit(scale), torch.arange(4.0)
    settle(lambda: kernel[(1,)](Stored(both), Stored(torch.zeros(4)), 2.0))
    kernel[(1,)](Stored(both), Stored(both), 2.0)
    assert (both.tolist(), python_runs) == ([0, 2, 4, 6], ["cpu"])
