"""Launching Python kernels, and what makes them compile again."""

import copy
import pickle
import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilery
import tilery.language as tl
from support.specs import refused


@pytest.fixture
def compiles(monkeypatch):
    keys = []
    monkeypatch.setattr(tilery.JITFunction, "cache_hook", lambda key, **_: keys.append(key))
    return keys


def strided(x, y, step, bias=0, COUNT: tl.constexpr = 4):
    i = tl.arange(0, COUNT)
    tl.store(y + i, tl.load(x + i * step) + bias + step.to(tl.int32) * 0)


def run(kernel, step, start=0, dtype=np.int32, **named):
    x, y = np.arange(80, dtype=dtype)[start:], np.zeros(4, dtype)
    compiled = kernel[(1,)](x, y, step, **named)
    assert y.tolist() == (x[np.arange(4) * step] + named.get("bias", 0)).tolist()
    return compiled


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("cpu", {}, 2),
        ("cpu", {"do_not_specialize": ["step"]}, 1),
        ("sim:sm_80", {}, 5),
        ("sim:sm_80", {"do_not_specialize": [0, 2]}, 1),
        ("sim:sm_80", {"do_not_specialize_on_alignment": ["x", "step"]}, 2),
    ],
)
def test_specialising_changes_no_result(compiles, name, settings, count):
    kernel = tilery.jit(strided, **settings)
    with tilery.target(name):
        for step, start in [(3, 0), (5, 4), (1, 0), (8, 0), (16, 0), (0, 0), (3, 1)]:
            run(kernel, step, start)
    assert len(compiles) == count


def test_each_compile_is_explained(monkeypatch, capsys):
    monkeypatch.setenv("TILERY_EXPLAIN", "1")
    kernel = tilery.jit(strided)
    run(kernel, 2), run(kernel, 3), run(kernel, 1), run(kernel, 2, bias=0.0)
    assert capsys.readouterr().err.splitlines() == [
        "tilery: compiling `strided` again: `step` was i32, and is i32 (equal to 1)",
        "tilery: compiling `strided` again: `bias` was i32, and is f32",
    ]


def test_warmup_compiles_from_types_alone(compiles):
    kernel = tilery.jit(strided)
    compiled = kernel.warmup(torch.float32, tilery.MockTensor(tl.float32), 2, grid=(1,))
    assert "llir" in compiled.asm
    assert run(kernel, 3, dtype=np.float32).hash == compiled.hash
    assert len(compiles) == 1


def test_the_version_joins_the_key():
    one, same, other = (run(tilery.jit(strided, version=v), 2).hash for v in (1, 1, 2))
    assert one == same != other


def test_a_hook_may_refuse_a_compile(monkeypatch):
    monkeypatch.setattr(tilery.JITFunction, "cache_hook", lambda fn, **_: fn.name == "strided")
    kernel, y = tilery.jit(strided), np.zeros(4)
    assert kernel[(1,)](y + 1, y, 1) is None
    assert not y.any()
    monkeypatch.undo()
    assert run(kernel, 1, dtype=np.float64)


def test_a_hook_can_tell_a_warmup_from_a_launch(monkeypatch):
    seen = []

    def refuse(is_manual_warmup, **_):
        seen.append(is_manual_warmup)
        return True

    monkeypatch.setattr(tilery.JITFunction, "cache_hook", refuse)
    kernel, y = tilery.jit(strided), np.zeros(4)
    kernel.warmup(np.float32, np.float32, 2)
    kernel[(1,)](y + 1, y, 1)
    assert seen == [True, False]


def test_launch_hooks(monkeypatch):
    seen = []
    for at in ("enter", "exit"):
        hook = f"launch_{at}_hook"
        monkeypatch.setattr(tilery.CompiledKernel, hook, lambda facts: seen.append(facts.get()))
    kernel = tilery.jit(strided, launch_metadata=lambda grid, _, named: {"step": named["step"]})
    run(kernel, 2, stream=7)
    assert seen == [{"name": "strided", "grid": (1, 1, 1), "stream": 7, "step": 2}] * 2


def test_ways_to_launch(target):
    kernel, x, y = tilery.jit(strided), np.arange(8), np.zeros(4, int)
    kernel[1,](y=y, step=2, x=x, num_warps=8, num_stages=2, waves_per_eu=1)
    assert y.tolist() == [0, 2, 4, 6]
    kernel.run(x, y, 1, 9, grid=[1, 1], warmup=True)
    kernel.run(x, y, 1, grid=lambda named: (named["bias"] + named["COUNT"] // 4,), COUNT=4)
    assert y.tolist() == [0, 1, 2, 3]


def test_tuples_none_and_annotations(target):
    @tilery.jit
    def kernel(y, pair, sizes, absent, narrow: tl.int8, wide: tl.float64):
        tl.store(y, tl.load(pair.array) * pair.factor)
        tl.store(y + 1, sizes[0] * sizes[1] + (absent is None))
        tl.store(y + 2, narrow + narrow)
        tl.store(y + 3, wide)

    y, pair = np.zeros(4), namedtuple("Pair", "array factor")
    for factor in (2, 5, 7):
        kernel[(1,)](y, pair(np.array([3]), factor), torch.Size([factor, 10]), None, 100, 0.1)
        assert y.tolist() == [3 * factor, 10 * factor + 1, -56, 0.1]


def test_arguments_that_are_refused():
    kernel, y = tilery.jit(strided), np.zeros(4)
    with pytest.raises(OverflowError, match="`step`"):
        kernel[(1,)](y, y, 2**64)
    with refused("missing-argument", "`step`", "test_jit.py"):
        kernel[(1,)](y, y)
    with refused("unknown-argument", "did you mean `COUNT`"):
        kernel[(1,)](y, y, 1, count=4)
    with refused("argument-kind", "`bias`"):
        kernel[(1,)](y, y, 1, {})
    with refused("argument-kind", "`COUNT`"):
        kernel[(1,)](y, y, 1, COUNT=y)
    with refused("bad-option", "power of two"):
        kernel[(1,)](y, y, 1, num_warps=3)


def test_a_compiled_kernel_takes_its_constants_or_not(compiles):
    def name(seen):
        return f"by_{seen.signature['x']}_{seen.constants['COUNT']}"

    x, y = np.arange(9, dtype=np.float32), np.zeros(4, np.float32)
    compiled = tilery.jit(strided, repr=name)[(1,)](x, y, 1, 0, COUNT=2)
    assert compiled.name == "by_*fp32_2"
    for bias in range(2, 6):
        compiled[(1, 1, 1)](x, y, 1, bias)
        assert y.tolist() == [bias, bias + 1, 0, 0]
    for bias in range(6, 10):
        compiled[(1,)](x, y, 1, bias, 2, stream=0)
        assert y.tolist() == [bias, bias + 1, 0, 0]
    assert len(compiles) == 1
    # Its code takes the step to be 1, so this needs other code.
    compiled[(1,)](x, y, 3, 0)
    assert y.tolist() == [0, 3, 0, 0]


def test_reinterpret():
    x, y = torch.tensor([1.0] * 4), torch.zeros(4, dtype=torch.int32)
    tilery.jit(strided)[(1,)](tilery.reinterpret(x, tl.int32), y, 1)
    assert y.tolist() == [0x3F800000] * 4


class Address:
    def __init__(self, tensor):
        self.tensor, self.dtype = tensor, tensor.dtype

    def data_ptr(self):
        return self.tensor.data_ptr()


class Reversed(Address):
    shape = (4,)

    def stride(self):
        return (-1,)

    def untyped_storage(self):
        return self.tensor.untyped_storage()


def test_objects_that_give_an_address(target):
    kernel, x, y = tilery.jit(strided), torch.arange(8), torch.zeros(4, dtype=torch.int64)
    kernel[(1,)](Reversed(x[5:]), y, -1)
    assert y.tolist() == [5, 4, 3, 2]
    if target == "cpu":
        kernel[(1,)](Address(x), Address(y), 2)
        assert y.tolist() == [0, 2, 4, 6]
    else:
        with refused("argument-kind", "`x` is only an address"):
            kernel[(1,)](Address(x), y, 2)
    elsewhere = Address(x)
    elsewhere.device = torch.device("meta")
    with refused("argument-device", "`x`"):
        kernel[(1,)](elsewhere, y, 2)


def test_other_shapes_take_the_same_plan_with_their_own_extents(monkeypatch):
    monkeypatch.setenv("TILERY_TARGET", "sim:sm_80")
    kernel, y = tilery.jit(strided), np.zeros(4)
    for size in (7, 30, 9):
        kernel[(1,)](np.arange(float(size)), y, step := (size - 1) // 3)
        assert y.tolist() == [0, step, 2 * step, 3 * step]
    y.flags.writeable = False
    with refused("argument-read-only"):
        kernel[(1,)](np.zeros(5), y, 2)


@tilery.jit
def named(y):
    tl.store(y, 1)


def test_a_kernel_is_copied_and_pickled_as_a_function_is(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, SimpleNamespace(named=named))
    named[(1,)](np.zeros(1))
    assert copy.deepcopy(named) is pickle.loads(pickle.dumps(named)) is named


def test_the_cache_key_follows_helpers():
    @tilery.jit
    def inner(x):
        return x + 1 if x is None else outer(x)

    @tilery.jit
    def outer(x):
        return inner(x)

    @tilery.jit
    def kernel(x):
        tl.store(x, outer(1))

    before = kernel.cache_key
    assert kernel.cache_key == before
    inner.src = inner.src.replace("+ 1", "+ 2")
    assert kernel.cache_key != before
