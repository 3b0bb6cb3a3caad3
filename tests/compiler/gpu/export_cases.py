"""Exported C, on a stand-in sm_90, sm_80 and sm_100. `test_driver.py` runs this file."""

import ctypes
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.device_arrays import new_stream, on_device
from support.exported import STRICT, cuda_headers, described, link
from support.specs import write_spec
from support.stand_in import driver, state
from tilery.cli import main
from tilery.plan.tuned import model_of
from tilery.specfile.model import Winner
from tilery.specfile.tuned import tuning_path, tuning_text
from tilery_compiler.targets.nvidia.runtime.device import CudaDevice
from tilery_compiler.targets.nvidia.simulator.profile import profiling

AFFINE = """
kernel k(x: T[M, N], b: T[N|1] = none, a: i8, out y: T[M, N], const B) {
    assert a != 13
    cols = program_id(0) * B + arange(B)
    v = x[program_id(1), cols] * a
    if b is not none { v += b[cols] }
    y[program_id(1), cols] = v
}
"""
REST = """
types: {T: [f32, f16]}
require: M != 7
launch: {grid: ["cdiv(N, B)", M], constants: {B: "where(N > 8, 512, 4)"}}
"""
INVALID_CONTEXT, INVALID_PTX = 201, 218


@pytest.fixture(autouse=True)
def first_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state.launches.clear()
    with CudaDevice.numbered(0).current():
        yield
        finish()


def finish():
    driver.cuCtxSynchronize()


def export(words, status=0, model="sm_90"):
    with pytest.raises(SystemExit) as stopped:
        main(["export", "--target", f"cuda:{model}", *shlex.split(words)])
    assert stopped.value.code == status


def zeros(*shape, dtype=np.float32, device=0):
    return on_device(np.zeros(shape, dtype), device)


def test_any_strides_are_taken_and_each_wrong_call_has_its_status(tmp_path, rng):
    write_spec(tmp_path, AFFINE, REST)
    export("k.yaml -o out")
    k = link("out/k")
    for n in (0, 1, 5, 70):
        x = on_device(rng.standard_normal((6, 2 * n + 4), np.float32))
        for view, b in [(x[:3, :n], x[0, :n]), (x[::-2, : 2 * n : 2], x[0, :1])]:
            for y in zeros(n, 3).T, zeros(3, n):
                assert k(x=view, b=b, a=2, y=y) == "OK"
                assert_array_equal(y, 2 * view + b)

    x, y, tall = on_device(np.ones((2, 3), np.float32)), zeros(2, 3), zeros(2, 65536, 1)
    address, *rest = described(x)
    calls = [
        ("NULL", {"x": None}),
        ("NULL", {"x": [0, *rest]}),
        ("ALIGNMENT", {"x": [address + 1, *rest]}),
        ("SHAPE", {"x": [address, 0, -2, 3, 3, 1]}),
        ("SHAPE", {"b": x[0, :2]}),
        ("STRIDES", {"y": np.broadcast_to(y[0], y.shape)}),
        ("STRIDES", {"x": [address, 0, 2, 3, 2**62, 1]}),
        ("ALIAS", {"b": y[1]}),
        ("REQUIRE", {"x": zeros(7, 3), "y": zeros(7, 3)}),
        ("RANGE", {"x": tall[0], "b": x[0, :1], "y": tall[1]}),
        ("ASSERTION", {"a": 13}),
    ]
    for status, change in calls:
        assert k(**{"x": x, "b": x[0], "a": 1, "y": y, **change}) == status
        finish()
        assert not y.any()


def test_only_arrays_that_allow_it_are_moved_as_vectors(tmp_path, rng):
    """The simulator also refuses a vector that is not aligned."""
    write_spec(tmp_path, AFFINE, REST)
    export("k.yaml b=none a=3 B=512")
    assert "multiple of 16 bytes" in " ".join(Path("k.h").read_text().replace("*", "").split())
    k, wide = link("k"), on_device(rng.standard_normal((3, 24), np.float32))
    odd = on_device(rng.standard_normal((3, 23), np.float32))
    for x, size in [(wide[:, 4:], 16), (wide[:, 1:21], 4), (wide[:, :21], 4), (odd[:, :20], 4)]:
        y = zeros(3, 24)[:, : x.shape[1]]
        with profiling() as profile:
            assert k(x=x, y=y) == "OK"
            finish()
        assert_array_equal(y, 3 * x)
        assert max(access.size for access in profile.costs) == size


def test_steps_scratch_and_fills_wait_on_the_stream(tmp_path):
    kernels = """
        kernel part(x: f32[N], out parts: f32[P = cdiv(N, 32)]) {
            parts[program_id(0)] = sum(x[program_id(0) * 32 + arange(32)])
        }
        kernel finish(parts: f32[P], inout total: f32[], const B) {
            static_assert(B < 100)
            total[] += sum(parts[arange(B)])
        }
    """
    rest = """
        params: {x: "f32[N]", total: "out f32[] = 100"}
        steps:
          - {kernel: part, launch: {grid: P}}
          - {kernel: finish, launch: {grid: 1, constants: {B: where(P > 64, 128, 64)}}}
    """
    write_spec(tmp_path, kernels, rest)
    export("k.yaml")
    k, x, total, stream = link("k"), on_device(np.ones(3000, np.float32)), zeros(), new_stream()
    assert (k(x=x, total=total), state.launches) == ("NOT_COMPILED", [])
    before = set(state.contexts[0].memory)
    assert (k(x=x[:1000], total=total, stream=stream.handle), total) == ("OK", 0)
    assert [launch[1] for launch in state.launches] == [stream.handle] * 3
    stream.finish()
    assert total == 1100 and set(state.contexts[0].memory) <= before
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state, "MEMORY_BYTES", 0)
        assert k(x=x[:1000], total=total) == "MEMORY"


def test_views_are_filled_and_overlapping_inputs_are_copied(tmp_path):
    kernel = """kernel k(x: T[A, B, C], by: T, out y: T[A, B, C], out z: T[A, B, C] = 2.5) {
        i, j = arange(8)[:, None], arange(128)[None, :]
        y[program_id(0), i, j] = x[program_id(0), i, j] + by
    }"""
    write_spec(tmp_path, kernel, "types: {T: [f32, bf16]}\nlaunch: {grid: A}")
    export("k.yaml T=bf16 --alias x=y")
    k, bf16 = link("k"), ml_dtypes.bfloat16
    for source, target, launches in [np.s_[:-1, 1:, 3], np.s_[4:1:-1, :3, 3], np.s_[:2, 3:, 2]]:
        x = on_device((np.arange(3500) % 97).astype(bf16).reshape(5, 7, 100))
        expected, whole = x[source] + bf16(0.3), zeros(5, 100, 14, dtype=bf16)
        z = whole[: len(expected), :, ::2].mT
        state.launches.clear()
        assert k(x=x[source], by=0.3, y=x[target], z=z) == "OK"
        finish()
        assert_array_equal(x[target], expected)
        assert (z == 2.5).all() and np.count_nonzero(whole) == z.size
        assert len(state.launches) == launches


def test_a_product_uses_tensor_maps_and_large_shared_memory(rng):
    export("matmul T=f16 BM=128 BN=128 BK=64 GROUP=0 num_warps=4 num_stages=3")
    matmul = link("matmul")
    for n, maps in [(72, 2), (71, 0)]:
        a, b = (
            on_device(rng.integers(-3, 4, s).astype(np.float16)) for s in [(131, 136), (136, n)]
        )
        c = zeros(131, n, dtype=np.float16)
        state.maps.clear()
        assert matmul(a=a, b=b, c=c) == "OK"
        finish()
        assert_array_equal(c, a @ b)
        assert len(state.maps) == maps
    with CudaDevice.numbered(1).current():
        a, c = zeros(2, 8, 8, dtype=np.float16, device=1)
        assert matmul(a=a, b=a, c=c) == -INVALID_PTX


@pytest.mark.parametrize(("persists", "blocks"), [(0, (4, 2, 1)), (1, (8, 1, 1))])
def test_a_product_in_clusters_with_producer_warps(rng, persists, blocks):
    options = f"num_ctas=2 enable_warp_specialization=1 enable_persistent={persists}"
    export(
        f"matmul T=f16 BM=128 BN=64 BK=32 GROUP=0 num_warps=4 num_stages=3 {options} -o o{persists}"
    )
    assert "multicast" in Path(f"o{persists}/matmul.c").read_text()
    a, b = (on_device(rng.integers(-3, 4, s).astype(np.float16)) for s in [(131, 136), (136, 72)])
    c = zeros(131, 72, dtype=np.float16)
    assert link(f"o{persists}/matmul")(a=a, b=b, c=c) == "OK"
    finish()
    assert_array_equal(c, a @ b)
    assert [launch[2:] for launch in state.launches] == [(blocks, 2)]


def test_a_python_kernel_s_descriptor_is_mended_on_blackwell(tmp_path, monkeypatch):
    Path("k.py").write_text(
        "import tilery, tilery.language as tl\n"
        "@tilery.jit\n"
        "def k(x, y, M, step):\n"
        "    block = tl.make_tensor_descriptor(x, [M, 16], [step, 1], [8, 16]).load([0, 0])\n"
        "    tl.store(y + tl.arange(0, 16), tl.sum(block, 0))\n"
    )
    Path("k.yaml").write_text(
        "version: 1\nname: k\nsource: k.py\nparams: {x: 'f32[M, 16]', y: 'out f32[16]'}\n"
        "bind: {step: 'stride(x, 0)'}\nlaunch: {grid: 1}\n"
    )
    export("k.yaml", model="sm_100")
    k, launch, words = link("k"), driver._launch, []

    def note(function, grid, block, shared_bytes, stream, table, cluster):
        words.append(ctypes.c_uint64.from_address(driver.get(table, "5Q")[4] + 8).value)
        launch(function, grid, block, shared_bytes, stream, table, cluster)

    monkeypatch.setattr(driver, "_launch", note)
    with CudaDevice.numbered(2).current():
        for rows in (5, 3000):
            x, y = on_device(np.ones((rows, 16), np.float32), 2), zeros(16, device=2)
            assert k(x=x, y=y) == "OK"
            finish()
            assert (y == min(rows, 8)).all()
    assert words == [0, 1 << 21]


def test_a_declared_kernel_is_loaded_once_and_runs_in_the_current_context(rng):
    Path('a"??b.tile').write_text(
        "kernel k(x: f32[M, N], out y: f32[N]) {\naxis m < M, n < N\ny[n] = sum(x[m, n], m)\n}"
    )
    export("'a\"??b.tile' M=5000", model="sm_80")
    k, libraries = link("k"), []
    for number in (0, 1):
        x, y = on_device(rng.random((5000, 8), np.float32), number), zeros(8, device=number)
        with CudaDevice.numbered(number).current():
            assert k(x=x, y=y) == "OK"
            finish()
        assert_allclose(y, x.sum(0), rtol=1e-4)
        assert state.launches[-1][0] == number
        libraries.append(sum(isinstance(each, state.Library) for each in state.objects.values()))
    assert libraries[0] == libraries[1]
    with ThreadPoolExecutor() as pool:
        assert pool.submit(k, x=x, y=y).result() == -INVALID_CONTEXT


def test_options_follow_sizes_and_tuning(tmp_path, monkeypatch):
    rest = """launch:
      grid: 1
      cuda: {num_warps: "where(N > 9, 2, 1)", tune: {key: N, space: {num_warps: [1, 8]}}}
    """
    path = write_spec(tmp_path, "kernel k(out y: i32[N]) { y[arange(16)] = N }", rest)
    winner = Winner(0, {}, {"N": 5}, {"num_warps": "8"}, {"N": 5})
    tuning_path(path, model_of("cuda:sm_90")).write_text(tuning_text([winner]))
    export("k.yaml")
    k, threads = link("k"), []
    monkeypatch.setattr(driver, "_launch", lambda _, grid, block, *rest: threads.append(block[0]))
    assert [k(y=zeros(n, dtype=np.int32)) for n in (4, 5, 10)] == ["OK"] * 3
    assert threads == [32, 256, 64]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("k.yaml", "take out its `print`"),
        ("matmul T=f16 M=64 N=64 BM=64 BN=64 BK=128 num_stages=9", "shared memory"),
    ],
)
def test_what_cannot_be_exported(tmp_path, capsys, words, message):
    write_spec(tmp_path, "kernel k(out y: f32[]) { print(1) }", "launch: {grid: 1}")
    export(words, 1)
    assert message in capsys.readouterr().err
    assert not list(Path().glob("*.[ch]"))


def test_the_manual_s_program_compiles():
    manual = (Path(__file__).parents[3] / "docs/guides/export.md").read_text()
    export(re.search(r"tilery export (.* --target cuda:sm_90.*)", manual)[1])
    Path("rows.c").write_text(re.search(r"```c\n(// rows.c.*?)```", manual, re.S)[1])
    options = [*STRICT.split(), "-isystem", cuda_headers(), "-fsyntax-only"]
    subprocess.run(["cc", *options, "rows.c", "gpu/softmax.c"], check=True)
