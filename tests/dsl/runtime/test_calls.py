"""What a call refuses, what it tells the compiler, and what it remembers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilery
from support.specs import COPY, refused, write_spec
from tilery.launch import dispatch
from tilery.plan.plan import PlannedLaunch
from tilery.plan.targets import current_target
from tilery_compiler.ir.core import Promise

KERNEL = """
kernel k(a: T[...M, N], b: T[...M, N], n: u8 = 2, s: f16 = 1, out y: T[...M, N] = 5, const BLOCK) {
    y[program_id(0), arange(BLOCK)] = a[program_id(0), arange(BLOCK)] + T(n)
}
"""
REST = """
types: {T: [f32, f16]}
require: N <= BLOCK
launch: {grid: M * WAVES, constants: {BLOCK: 4, WAVES: 1}}
"""
A = np.ones((2, 3, 4), np.float32)


@pytest.fixture(autouse=True)
def interpreter():
    with tilery.target("interpreter"):
        yield


@pytest.fixture
def op(tmp_path):
    return tilery.load(write_spec(tmp_path, KERNEL, REST))


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"b": np.ones((), np.float32)}, "argument-rank", "`b` must have at least 1 axis"),
        ({"b": A.astype("f2")}, "argument-dtype", "`b` must hold f32, as `a` does"),
        ({"a": A.astype("f8")}, "argument-dtype", "`a` holds f64"),
        ({"a": A.astype("c8")}, "argument-dtype", "`a` holds complex64"),
        ({"b": A[..., :3]}, "argument-size", "axis `N` of `b` must be 4, as in `a`, but it is 3"),
        ({"b": A.reshape(3, 2, 4)}, "argument-size", "leading axes of `b` must be [2, 3]"),
        ({"N": 3}, "argument-size", "must be 3"),
        ({"N": 4.0}, "bad-size", "`N`"),
        ({"T": "f16"}, "argument-dtype", "`a` must hold f16"),
        ({"T": "f17"}, "argument-kind", "`T`"),
        ({"b": A.tolist()}, "argument-kind", "`b` must be an array"),
        ({"b": None}, "argument-kind", "`b` must be an array"),
        ({"b": np.ma.array(A)}, "argument-kind", "mask"),
        ({"n": A}, "argument-kind", "`n` must be a single value"),
        ({"n": 1.5}, "argument-kind", "`n` must be an integer"),
        ({"n": "1"}, "argument-kind", "`n` must be an integer"),
        ({"n": 256}, "argument-range", "`n` is 256"),
        ({"n": -(10**5000)}, "argument-range", "`n`"),
        ({"s": 1e6}, "argument-range", "`s`"),
        ({"BLOCK": 2}, "requirement", "requires `N <= BLOCK`, but N = 4, BLOCK = 2"),
        ({"BLOCK": {}}, "argument-kind", "`BLOCK`"),
        ({"BLOCK": "wide"}, "bad-expression", "BLOCK = 'wide'"),
        ({"WAVES": 2**30}, "bad-size", "axis 0 of the grid"),
        ({"WAVES": 0.5}, "bad-size", "`//`"),
        ({"block": 8}, "unknown-argument", "did you mean `BLOCK`?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_is_refused_by_name_before_anything_is_written(op, change, code, words):
    y = np.zeros_like(A)
    good = {"a": A, "b": A, "n": 2, "s": 2, "y": y}
    op(**good)
    y[...] = 0
    with refused(code, words):
        op(**good | change)
    assert not y.any()


def test_wrong_numbers_of_arguments(op):
    with refused("missing-argument", "`b`"):
        op(A)
    with refused("too-many-arguments", "by keyword"):
        op(A, A, 1, 1, A)
    with refused("repeated-argument", "`a`"):
        op(A, A, a=A)


def test_outputs_must_be_writable_and_not_overlap_themselves(op):
    y = np.zeros_like(A)
    op(A, A, y=y)
    y.flags.writeable = False
    with refused("argument-read-only", "`y`"):
        op(A, A, y=y)
    with refused("argument-layout", "`y`"):
        op(A, A, y=as_strided(np.zeros(24, np.float32), A.shape, (12, 4, 4)))


def test_an_output_too_large_to_allocate(tmp_path):
    op = tilery.load(write_spec(tmp_path, "kernel k(out y: f64[N, N]) {}", "launch: {grid: 1}"))
    with refused("out-of-memory", "`y`"):
        op(N=2**40)


def test_new_sizes_and_scalars_compile_nothing_and_plans_are_bounded(op, monkeypatch):
    monkeypatch.setattr(dispatch, "PLANS_KEPT", 3)
    dispatcher = op.dispatcher
    for n in range(2, 9):
        assert (op(A, A, n) == 1 + n).all()
    assert len(dispatcher._plans) == 1
    for rows in range(1, 9):
        x = np.ones((rows, 3), np.float32)
        assert (op(x, x) == 3).all()
    assert len(dispatcher._plans) == 3
    assert [len(variants) for variants in dispatcher.variants.values()] == [1]


def promises(op, *args, **kwargs):
    _, _, frame, plan = op.dispatcher.prepare(args, kwargs)
    (launch,) = (action for action in plan.actions if isinstance(action, PlannedLaunch))
    function = launch.prepare(frame)[0].compilation.artifact("tile")
    return [function.promises.get(param, Promise()) for param in function.params]


def test_promises(tmp_path):
    rest = "types: {T: f32}\nlaunch: {grid: 1, constants: {BLOCK: 4}}"
    op = tilery.load(write_spec(tmp_path, COPY, rest))
    whole = np.zeros((4, 2), np.float32)
    alone, free = Promise(distinct=True), Promise()
    one, size = Promise(low=1, high=1), Promise(low=0, high=2**60)
    found = promises(op, whole[:2], y=whole[2:].T)
    assert found == [alone, free, one, alone, one, free, size, size]
    found = promises(op, whole[:2], y=whole[2:0:-1])
    assert found == [free, free, one, free, free, one, size, size]


def test_threads_share_an_op(op):
    def call(n):
        x = np.ones((1 + n % 5, 3), np.float32)
        with tilery.target("interpreter"):
            return op(x, x, n).tolist() == (x + n).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(60)))
    assert [len(variants) for variants in op.dispatcher.variants.values()] == [1]


def test_choosing_a_target(monkeypatch):
    with tilery.target("cpu"):
        assert current_target() == "cpu"
    assert current_target() == "interpreter"
    with refused("unknown-target", "did you mean `cpu`"), tilery.target("cpuu"):
        pass
    with refused("unknown-target", "did you mean `cuda`"), tilery.target("gpu"):
        pass
    with ThreadPoolExecutor(1) as elsewhere:
        monkeypatch.delenv("TILERY_TARGET", raising=False)
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        assert elsewhere.submit(current_target).result() == "interpreter"
        monkeypatch.setenv("TILERY_TARGET", "cpu")
        assert elsewhere.submit(current_target).result() == "cpu"


def test_importing_tilery_is_light():
    heavy = "{'numpy', 'lark', 'yaml', 'llvmlite', 'torch', 'jsonschema'}"
    code = f"import sys, tilery; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_every_public_name_exists():
    assert all(getattr(tilery, name) for name in tilery.__all__)
    assert (tilery.cdiv(7, 2), tilery.next_power_of_2(1000)) == (4, 1024)
    with pytest.raises(AttributeError, match="did you mean `softmax`"):
        tilery.ops.sofmax  # noqa: B018
