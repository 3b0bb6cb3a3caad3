import copy
import gc
import math
import pickle
import sys
import time
import tracemalloc
import weakref
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilery
import tilery.language as tl
from support.specs import refused
from tilery import Config
from tilery.runtime import autotuning
from tilery_compiler import workers
from tilery_compiler.llvm import jit

CONFIGS = [Config({"BLOCK": 4}), Config({"BLOCK": 16}, num_warps=8)]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(autotuning, "SECONDS_PER_CANDIDATE", 0)
    monkeypatch.setenv("TILERY_TARGET", "cpu")


@tilery.jit
def double(data, total, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 16)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(data + i, mask=i < n)
    tl.store(data + i, 2 * x, mask=i < n)
    if total is not None:
        tl.atomic_add(total, tl.sum(x))


def grid(named):
    return (tilery.cdiv(named["n"], named["BLOCK"]),)


def scripted(*times):
    """A `do_bench` that gives these times in turn, and fails if it is asked for more."""
    left = list(times)

    def do_bench(launch, quantiles):
        launch(), launch()
        return [left.pop(0)] * len(quantiles)

    return do_bench


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_what_the_kernel_writes_is_restored_unasked(target, array):
    kernel = tilery.autotune(CONFIGS, ["n"], cache_results=False)(double)
    for n in (20, 20, 7):
        whole = array(np.arange(n + 1, dtype=np.int32))
        kernel[grid](whole[1:], whole[:1], n)
        assert whole.tolist() == [n * (n + 1) // 2, *range(2, 2 * n + 1, 2)]
    assert len(kernel.cache) == 2


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("has_hook", [False, True])
def test_what_others_write_to_the_rest_of_a_base_stays(target, array, has_hook):
    @tilery.jit
    def add_to_column(column, row, step, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.atomic_add(column + i * step, tl.load(row), mask=i < 3)

    def meanwhile(named):
        whole[:, 2] += 1
        calls.append(1)
        return (1,)

    whole, calls = array(np.ones((3, 3), np.int32)), []
    configs = [Config(c.kwargs, pre_hook=len if has_hook else None) for c in CONFIGS]
    kernel = tilery.autotune(configs, [], cache_results=False)(add_to_column)
    kernel[meanwhile](whole[:, 1], whole[0, :1], 3)
    assert whole.tolist() == [[1, 2, 1 + len(calls)]] * 3 and len(calls) > 2


@pytest.mark.filterwarnings("ignore:`count` gives another")
@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_writes_beyond_a_view_are_restored_too(target, monkeypatch, array):
    @tilery.jit
    def count(x, BLOCK: tl.constexpr):
        tl.atomic_add(x + tl.arange(0, BLOCK), 1)

    monkeypatch.setenv("TILERY_CHECK", "0")
    whole = array(np.zeros(20, np.int32))
    kernel = tilery.autotune(CONFIGS, [], do_bench=scripted(1, 2))(count)
    kernel[(1,)](whole[1:6])
    assert whole.tolist() == [0, 1, 1, 1, 1, *[0] * 15]


@pytest.mark.parametrize("name", ["cpu", "sim:sm_80"])
@pytest.mark.parametrize("view", [np.s_[3:3], np.s_[5:2:-1], np.s_[3:4]])
def test_any_view_can_be_saved(name, view):
    whole = np.ones(8, np.int32)
    with tilery.target(name):
        tilery.autotune(CONFIGS, [], cache_results=False)(double)[(1,)](whole[view], None, 1)
    assert whole.sum() == 9


def test_a_view_of_a_large_base_is_saved_alone(tmp_path):
    (tmp_path / "k.tile").write_text(
        "kernel k(inout y: f32[N], const BLOCK) { y[arange(BLOCK)] += 1 }"
    )
    for fn, more in ((tilery.load(tmp_path / "k.tile").k, ()), (double, (None, 4))):
        kernel, whole = (
            tilery.autotune(CONFIGS, [], cache_results=False)(fn),
            np.ones(1 << 24, "f4"),
        )
        tracemalloc.start()
        try:
            kernel[(1,)](whole[4:8], *more)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < whole.nbytes and whole[3:9].tolist() == [1, 2, 2, 2, 2, 1]


def test_the_fastest_wins_for_each_key_and_type():
    kernel = tilery.autotune(CONFIGS, ["n"], do_bench=scripted(2, 1, 1, 2, 3, 1))(double)
    winners = []
    for n, dtype in ((5, "i4"), (6, "i4"), (5, "i4"), (5, "f4")):
        kernel[grid](np.ones(n, dtype), None, n=n)
        winners.append(kernel.best_config.kwargs["BLOCK"])
    assert winners == [16, 4, 16, 16]
    assert list(kernel.cache) == [(5, "int32"), (6, "int32"), (5, "float32")]
    assert kernel.configs_timings == {CONFIGS[0]: [3] * 3, CONFIGS[1]: [1] * 3}


def test_a_winner_is_kept_on_disk():
    def tuned(*times):
        kernel = tilery.autotune(CONFIGS, ["n"], do_bench=scripted(*times), cache_results=True)
        kernel = kernel(double)
        kernel[grid](np.ones(9, np.int32), None, 9)
        return kernel.best_config

    assert tuned(2, 1) is tuned() is CONFIGS[1]


def test_hooks_and_zeroing():
    events = []
    configs = [Config(c.kwargs, pre_hook=lambda a: events.append(a["BLOCK"])) for c in CONFIGS]
    kernel = tilery.autotune(
        configs,
        ["n"],
        reset_to_zero=["total"],
        pre_hook=lambda named, reset_only=False: events.append("reset" if reset_only else "pre"),
        post_hook=lambda named, exception: events.append(int(named["total"][0])),
        do_bench=scripted(1, 2),
    )(double)
    total = np.array([99], np.int32)
    kernel[grid](np.ones(5, np.int32), total, 5)
    assert events == [4, *[4, "pre", 5] * 2, 16, *[16, "pre", 5] * 2, "reset", 4]
    assert total[0] == 5


def test_pruning():
    configs = [Config({"BLOCK": size}) for size in (2, 4, 8, 16)]
    pruning = {
        "early_config_prune": lambda configs, named, **_: configs[: named["n"]],
        "perf_model": lambda BLOCK, **_: -BLOCK,
        "top_k": 2,
    }
    kernel = tilery.autotune(configs, ["n"], pruning, do_bench=scripted(2, 1))(double)
    kernel[grid](np.ones(3, np.int32), None, 3)
    assert list(kernel.configs_timings) == [configs[2], configs[1]]
    with refused("no-config"):
        kernel[grid](np.ones(3, np.int32), None, 0)


def test_top_k_is_a_share_of_what_early_pruning_leaves():
    configs = [Config({"BLOCK": size}) for size in range(8)]
    pruning = {"early_config_prune": lambda c, _: c[:4], "perf_model": lambda BLOCK, **_: -BLOCK}
    kernel = tilery.autotune(configs, [], pruning | {"top_k": 0.5})(double)
    assert kernel.prune_configs({}) == [configs[3], configs[2]]
    for wrong in (1.5, -1, "2"):
        with refused("bad-option", "top_k"):
            tilery.autotune(configs, [], pruning | {"top_k": wrong})(double)


@tilery.jit
def count_by_address(table, IS_TABLE: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 16)
    tl.atomic_add((tl.load(table) if IS_TABLE else table).to(tl.pointer_type(tl.int32)), 1)


@pytest.mark.parametrize("way", ["table", "integer", "data_ptr"])
def test_writes_that_cannot_be_restored_happen_once(way):
    configs, count = [Config({"BLOCK": 32}), *CONFIGS], np.zeros(1, np.int32)
    address = count.ctypes.data
    bare = type("Address", (), {"dtype": np.int32, "data_ptr": lambda _: address})()
    given = {"table": np.int64([address]), "integer": np.int64(address), "data_ptr": bare}[way]
    kernel = tilery.autotune(configs, [])(count_by_address)
    for launches in (1, 2):
        kernel[(1,)](given, way == "table")
        assert count[0] == launches and kernel.best_config is CONFIGS[0]
    assert kernel._bench(given, way == "table", config=CONFIGS[0], grid=(1,))[0] == math.inf
    assert count[0] == 2


def test_a_hook_takes_over_restoring_such_writes():
    count = np.zeros(1, np.int32)
    hook, timer = lambda *_, **__: count.fill(0), scripted(2, 1)
    kernel = tilery.autotune(CONFIGS, [], pre_hook=hook, do_bench=timer)(count_by_address)
    kernel[(1,)](np.int64([count.ctypes.data]), True)
    assert count[0] == 1 and kernel.best_config is CONFIGS[1]


def test_a_read_only_array_is_not_zeroed():
    total = np.broadcast_to(np.int32(7), 1)
    kernel = tilery.autotune(CONFIGS, [], reset_to_zero=["x"])(idle.fn)
    with refused("argument-read-only", "`x`"):
        kernel[(1,)](total)


@tilery.autotune(CONFIGS, [])
@tilery.jit
def idle(x, BLOCK: tl.constexpr):
    pass


@pytest.mark.parametrize("way", [copy.copy, copy.deepcopy, lambda k: pickle.loads(pickle.dumps(k))])
def test_a_used_tuner_is_copied_with_its_winners(monkeypatch, way):
    monkeypatch.setitem(sys.modules, __name__, SimpleNamespace(double=double))
    kernel, data = tilery.autotune(CONFIGS, ["n"])(double), np.ones(5, np.int32)
    for _ in range(4):
        kernel[grid](data, None, 5)
    twin = way(kernel)
    assert twin.cache == kernel.cache and twin.fn is double
    twin.configs = [Config({"BLOCK": 2})]
    twin[grid](data, None, 5)
    assert (data == 32).all() and twin.best_config is twin.configs[0] != kernel.best_config


def test_a_deep_copy_of_a_tuner_changes_apart():
    kernel = tilery.autotune(CONFIGS, [], do_bench=scripted(1, 2))(double)
    kernel[grid](np.ones(5, np.int32), None, 5)
    twin = copy.deepcopy(kernel)
    twin.configs[0].kwargs["BLOCK"] = 2
    assert [*twin.cache.values()] == twin.configs[:1] != kernel.configs[:1]


@pytest.mark.parametrize("name", ["Autotuner", "Config", "Heuristics"])
def test_stored_pickles_find_their_classes(name):
    assert pickle.loads(f"ctilery.runtime.autotuning\n{name}\n.".encode()).__name__ == name


def test_a_decorated_kernel_is_pickled_by_its_name(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, SimpleNamespace(idle=idle))
    for layer in (idle, idle.fn):
        assert pickle.loads(pickle.dumps(layer)) is layer


@pytest.mark.parametrize("sizes", [(4,), (4, 16), (32, 4, 16), (32, 64)])
@pytest.mark.parametrize("array", [np.ones, torch.ones])
def test_a_launch_keeps_no_argument_alive(target, sizes, array):
    kernel = tilery.autotune([Config({"BLOCK": n}) for n in sizes], [], cache_results=False)(double)
    gc.disable()
    try:
        for _ in range(4):
            watch = weakref.ref(data := array(4))
            with suppress(tilery.CompileError):
                kernel[grid](data, None, 4)
            del data
            assert watch() is None
    finally:
        gc.enable()


def test_configs_that_do_not_fit_are_skipped():
    data, unfit = np.ones(5, np.int32), Config({"BLOCK": 32})
    kernel = tilery.autotune([unfit, CONFIGS[0]], [])(double)
    kernel[grid](data, None, 5)
    assert kernel.best_config is CONFIGS[0]
    assert len(kernel.warmup(np.int32, None, 5)) == 1
    assert kernel._bench(data, None, 5, config=unfit, grid=grid, warmup=False) == [math.inf] * 3
    assert 0 < kernel._bench(data, None, 5, config=CONFIGS[0], grid=grid)[0] < math.inf
    with refused("static-assert"):
        tilery.autotune([unfit, Config({"BLOCK": 64})], [])(double)[grid](data, None, 5)
    assert (data == 2).all()


def test_a_failed_search_leaves_the_arguments_alone():
    def do_bench(launch, quantiles):
        launch()
        raise KeyboardInterrupt

    data = np.ones(5, np.int32)
    with pytest.raises(KeyboardInterrupt):
        tilery.autotune(CONFIGS, [], do_bench=do_bench)(double)[grid](data, None, 5)
    assert (data == 1).all()


def test_mistakes():
    with refused("bad-kernel", "@tilery.jit"):
        tilery.heuristics({})(double.fn)
    with refused("bad-option", "Config"):
        tilery.autotune([{"BLOCK": 4}], [])(double)
    with refused("unknown-argument", "did you mean `total`"):
        tilery.autotune(CONFIGS, [], reset_to_zero=["totl"])(double)
    with refused("unknown-argument", "no parameter `N`"):
        tilery.autotune(CONFIGS, ["N"])(double)
    with refused("repeated-argument", "`BLOCK`"):
        tilery.autotune(CONFIGS, [])(double)[grid](np.ones(5), None, 5, BLOCK=4)


def test_the_interpreter_reports_a_config_that_disagrees(recwarn):
    kernel = tilery.autotune(CONFIGS, ["n"])(double)
    with tilery.target("interpreter"):
        kernel[(1,)](np.ones(4, np.float32), None, 4)
        assert not recwarn
        with pytest.warns(RuntimeWarning, match=r"another `data` with \(.*BLOCK: 16"):
            kernel[(1,)](np.ones(8, np.float32), None, 8)


def test_heuristics_see_the_config_and_one_another():
    @tilery.autotune([Config({"A": 3})], [])
    @tilery.heuristics({"B": lambda a: a["A"] * len(a["y"]), "C": lambda a: a["B"] + 1})
    @tilery.jit
    def kernel(y, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
        tl.store(y, 100 * A + 10 * B + C)

    y = np.zeros(2, np.int32)
    kernel[(1,)](y)
    assert y[0] == 367


def test_do_bench(monkeypatch):
    now, costs = [0.0], iter([9.0, *[0.001, 0.002, 0.006] * 99])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def run(**settings):
        def work():
            now[0] += next(costs)

        return tilery.testing.do_bench(work, warmup=0, **settings)

    assert run(rep=8.5, return_mode="all") == pytest.approx([1, 2, 6])
    assert run(rep=17.5) == pytest.approx(3)
    assert run(rep=17.5, quantiles=[0.5, 0, 1]) == pytest.approx([2, 1, 6])
    with refused("bad-option", "median"):
        run(return_mode="mode")


def test_assert_close():
    x = torch.tensor([1, math.nan], dtype=torch.bfloat16, requires_grad=True)
    tilery.testing.assert_close(x, [1.005, math.nan])
    tilery.testing.assert_close(x, np.array([2, math.nan]), atol=0, rtol=lambda dtype: 0.5)
    for actual, expected in ((x, [1.02, math.nan]), (x, [1, 1]), (np.uint8([0]), np.uint8([255]))):
        with pytest.raises(AssertionError, match="why"):
            tilery.testing.assert_close(actual, expected, err_msg="why")


def test_perf_report(tmp_path, capsys):
    benchmark = tilery.testing.Benchmark(
        ["m", "n"], [1, (2, 3)], "way", [1, 10], ["one", "ten"], "sums", {"extra": 0.5}
    )

    @tilery.testing.perf_report(benchmark)
    def measure(m, n, way, extra):
        return way * (m + n) + extra if way == 1 else (way * m, 0, 99)

    measure.run(print_data=True, save_path=tmp_path / "new")
    assert capsys.readouterr().out == "sums:\nm  n  one  ten\n1  1  2.5   10\n2  3  5.5   20\n"
    assert (tmp_path / "new/sums.csv").read_text() == "m,n,one,ten\n1,1,2.5,10\n2,3,5.5,20\n"
    assert (tmp_path / "new/sums.png").read_bytes().startswith(b"\x89PNG")


def test_each_candidate_s_code_is_made_once(monkeypatch, tmp_path):
    monkeypatch.setattr(workers._Pool, "offer", lambda *_: None)
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    real, texts = jit.machine_code, []

    def machine_code(text, processor):
        if "@tilery_manifest" in text:
            texts.append(text)
        return real(text, processor)

    monkeypatch.setattr(jit, "machine_code", machine_code)

    @tilery.jit
    def count(data, n, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK <= 16)
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(data + i, i, mask=i < n)

    configs = [Config({"BLOCK": size}, num_warps=w) for size in (32, 4, 16) for w in (2, 4)]
    data = np.zeros(20, np.int32)
    tilery.autotune(configs, ["n"])(count)[grid](data, 20)
    assert data.tolist() == list(range(20))
    assert len(texts) == len(set(texts)) == 2
