"""The real cuda-python calls, on a stand-in sm_90 and sm_80. `test_driver.py` runs this file."""

import gc
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tilery
import tilery.language as tl
from support import pipelined
from support.device_arrays import (
    CudaTensor,
    Interfaced,
    Packed,
    Versioned,
    let_native_code_read_tensors,
    new_stream,
    on_device,
    place_of,
)
from support.specs import refused, write_spec
from support.stand_in import state
from tilery import DeviceArray, ops
from tilery.compat.driver import driver
from tilery.launch import executor
from tilery.specfile.library import library_specs
from tilery.tiling.heuristic import Heuristic
from tilery.tools.spectest.runner import Runner
from tilery.tuning.calls import best_time, op_call
from tilery_compiler.backend import BoundedPointer
from tilery_compiler.ir.types import F32
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.targets.nvidia.ptx.tensor_maps import TensorMap
from tilery_compiler.targets.nvidia.runtime.api import bindings
from tilery_compiler.targets.nvidia.runtime.device import DEFAULT, CudaDevice, CudaStream
from tilery_compiler.targets.nvidia.runtime.executable import GpuExecutable
from tilery_compiler.targets.nvidia.runtime.loaded import LoadedKernel
from tilery_compiler.targets.nvidia.runtime.tensor_maps import encode_map

X = np.arange(600, dtype=np.float32)


@pytest.fixture(autouse=True)
def clean_devices(monkeypatch):
    def current_stream(number):
        return CudaTensor.streams.get(number, 0)

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", current_stream, raising=False)
    CudaTensor.streams.clear()
    state.launches.clear()
    yield
    assert not state.context_stack()
    for context in state.contexts:
        CudaDevice.numbered(context.number).call("cuCtxSynchronize")


@tilery.jit
def shift(source, target, n, by):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + i, tl.load(source + i, i < n) + by, i < n)


@tilery.jit
def talk(x):
    tl.store(x + 1, 5)
    tl.device_print("x is", tl.load(x))
    tl.device_assert(tl.load(x) > 0, "x must be positive")


def load(folder, text, spec):
    return tilery.load(write_spec(folder, text, spec))


def test_host_arrays_are_copied_over_and_back(rng):
    a, b = rng.standard_normal((2, 40, 50), np.float32)
    with tilery.target("cuda"):
        assert_array_equal(ops.add(a[::-1, 1::2], b[:, :25]), a[::-1, 1::2] + b[:, :25])
        assert_allclose(ops.matmul(a, b.T), a @ b.T, atol=1e-5)
    assert {launch[0] for launch in state.launches} == {0}


def test_copies_keep_overlap_and_alignment():
    x = X.copy()
    with tilery.target("cuda"):
        shift[(1,)](x[3:], x[101:], 98, 0.5)
    assert_array_equal(x, np.concatenate([X[:101], X[3:101] + 0.5, X[199:]]))


def test_an_op_copies_an_input_that_it_would_overwrite():
    for source, target, launches in [np.s_[:-1, 1:, 2], np.s_[:, :, 1], np.s_[::2, 1::2, 1]]:
        x, expected = CudaTensor.of(on_device(X)), X.copy()
        state.launches.clear()
        a, z = (x[part].as_subclass(CudaTensor) for part in (source, target))
        ops.add(a, z, z=z)
        np.add(expected[source], expected[target], out=expected[target])
        assert_array_equal(x.finished(), expected)
        assert (len(state.launches), x._version) == (launches, 1)
    with refused("argument-overlap"):
        ops.swiglu_backward(x, x, x, grad_gate=x, grad_up=x)


def test_an_input_in_read_only_memory_is_not_copied_back():
    zeros = np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), np.float32)
    with tilery.target("cuda"):
        assert_array_equal(ops.add(zeros[:600], X), X)


def test_a_bare_address_cannot_be_copied():
    bare = type("Bare", (), {"data_ptr": lambda _: X.ctypes.data, "dtype": torch.float32})()
    with tilery.target("cuda"), refused("argument-kind", "only an address"):
        shift[(1,)](bare, X.copy(), 10, 1.0)


def test_memory_is_freed():
    gc.collect()
    before = len(state.contexts[0].memory)
    with tilery.target("cuda"):
        ops.add(X, X)
    ops.add(DeviceArray.from_numpy(X), DeviceArray.from_numpy(X))
    assert len(state.contexts[0].memory) == before


@pytest.mark.parametrize("place", ["host", "device"])
def test_prints_and_assertions(capsys, place):
    x = np.int32([-4, 0]) if place == "host" else on_device(np.int32([-4, 0]))
    with tilery.target("cuda"), pytest.raises(tilery.KernelError, match="x must be positive"):
        talk[(1,)](x if place == "host" else Interfaced(x), debug=True)
    assert capsys.readouterr().out == "program (0, 0, 0): x is -4\n"
    assert x[1] == 5


@pytest.mark.parametrize("place", ["host", "device"])
def test_bounds_are_checked_on_request(monkeypatch, place):
    """The stray lanes lie inside the allocation, where no driver would notice."""
    x, whole = (values if place == "host" else on_device(values) for values in (X, 0 * X))
    source, target = (a if place == "host" else Interfaced(a) for a in (x, whole[:300]))
    with tilery.target("cuda"):
        shift[(2,)](source, target, 301, 1.0)
        assert whole[300] == 301
        whole[:] = 0
        monkeypatch.setenv("TILERY_CHECK", "1")
        words = "program (1, 0, 0), lane [44]", "element 300 of `target`", "tl.store(target + i"
        with refused("out-of-bounds", *words):
            shift[(2,)](source, target, 301, 1.0)
        assert not whole[256:].any()
        shift[(2,)](source, target, 300, 1.0)
    assert_array_equal(whole, (X + 1) * (X < 300))


def test_checks_take_over_from_a_replay_and_run_on_the_arrays_stream(monkeypatch, repeated):
    x, y = (CudaTensor.of(on_device(X)) for _ in range(2))
    CudaTensor.streams[0], part = new_stream().handle, y[:400:2].as_subclass(CudaTensor)
    repeated(lambda: shift[(1,)](x, part, 100, 1.0))
    monkeypatch.setenv("TILERY_CHECK", "1")
    for _ in range(3):
        with refused("out-of-bounds", "element 1 of `target`, in a gap"):
            shift[(1,)](x, part, 100, 1.0)
    assert {launch[1] for launch in state.launches} == {CudaTensor.streams[0]}


@pytest.mark.parametrize("number", [0, 1])
def test_a_checked_product_is_right(monkeypatch, rng, number):
    monkeypatch.setenv("TILERY_CHECK", "1")
    a = rng.integers(-3, 4, (72, 72)).astype(np.float16)
    x = CudaTensor.of(on_device(a, number))
    assert_array_equal(ops.matmul(x, x).finished(), a @ a)


@pytest.mark.parametrize(("number", "target"), [(0, "cuda:sm_90"), (1, "cuda:sm_80")])
def test_tensors_choose_the_device_and_run_on_its_current_stream(number, target):
    x, stream = CudaTensor.of(on_device(X, number)), new_stream(number)
    y = ops.add(x, x)
    assert type(y) is CudaTensor and y.get_device() == number
    assert (y.numpy() == 99).all(), "the call must not wait"
    assert_array_equal(y.finished(), 2 * X)
    CudaTensor.streams[number], version = stream.handle, y._version
    assert shift[(3,)](x, y, 600, 1.0).metadata.target == target
    assert ops.add(y, x, z=y) is y and y._version > version
    assert_array_equal(y.finished(), 2 * X + 1)
    assert [launch[:2] for launch in state.launches[1:]] == [(number, stream.handle)] * 2


@pytest.fixture
def repeated(monkeypatch):
    """Makes a call until it is replayed, and then gives the result of a replay.

    As under PyTorch, the first device is current. There the replay must launch by itself.
    """
    let_native_code_read_tensors(monkeypatch)

    def repeat(call, *, natively=True):
        call(), call()
        with monkeypatch.context() as patch:
            patch.setattr(executor, "execute", None)
            if natively:
                patch.setattr(LoadedKernel, "enqueue", None)
            return call()

    with CudaDevice.numbered(0).current():
        yield repeat


def test_a_replay_takes_its_own_arrays_numbers_grid_stream_and_device(repeated):
    for number in (0, 1):
        x, *ys = (CudaTensor.of(on_device(X, number)) for _ in range(4))
        calls = zip(ys, (3, 3, 1), (600, 600, 200), (1.0, 2.0, 0.5), strict=True)

        def call(calls=calls, x=x, number=number):
            CudaTensor.streams[number] = new_stream(number).handle
            y, programs, n, by = next(calls)
            shift[(programs, 2, 3)](x, y, n, by)

        repeated(call, natively=number == 0)
        assert_array_equal(ys[-1].finished(), X + 0.5 * (X < 200))
        assert state.launches[-1] == (number, CudaTensor.streams[number], (1, 2, 3), 1)
        with refused("grid-limit"):
            shift[(1, 70000)](x, ys[0], 600, 1.0)
    assert len(state.launches) == 6


@pytest.mark.parametrize("current", [0, 1])
def test_a_replay_makes_outputs_on_the_device_of_its_arrays(repeated, current):
    x = CudaTensor.of(on_device(X, 1))
    with CudaDevice.numbered(current).current():
        y = repeated(lambda: ops.add(x, x), natively=current == 1)
    assert y.get_device() == 1 and state.launches[-1][:2] == (1, DEFAULT)
    assert_array_equal(y.finished(), 2 * X)


def test_a_replay_on_a_thread_without_a_context(repeated):
    x = CudaTensor.of(on_device(X))
    y = ThreadPoolExecutor(1).submit(repeated, lambda: ops.add(x, x), natively=False).result()
    assert_array_equal(y.finished(), 2 * X)


def test_a_replay_that_the_driver_refuses_is_not_tried_again(repeated, monkeypatch):
    x = CudaTensor.of(on_device(X))
    repeated(lambda: ops.add(x, x))
    CudaTensor.streams[0] = new_stream(1).handle
    monkeypatch.setattr(LoadedKernel, "enqueue", None)
    with refused("driver", "`cuLaunchKernel` failed: the stand-in refuses (CUDA_ERROR_INVALID_H"):
        ops.add(x, x)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_cooperative_grid_runs_or_is_refused(repeated, blocks):
    x, y = (CudaTensor.of(on_device(X)) for _ in range(2))

    def call(programs=3):
        shift[(programs,)](x, y, 600, 1.0, num_ctas=blocks, launch_cooperative_grid=True)

    with refused("driver", "COOPERATIVE_LAUNCH_TOO_LARGE"):
        call(5000)
    repeated(call, natively=False)
    assert_array_equal(y.finished(), X + 1)
    with refused("driver", "COOPERATIVE_LAUNCH_TOO_LARGE"):
        call(5000)


def test_a_replay_and_the_disk_cache_follow_the_default_precision(repeated, monkeypatch, rng):
    def square(a, c):
        i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
        tl.store(c + i, tl.dot(tl.load(a + i), tl.load(a + i)))

    def is_precise(kernel, **options):
        repeated(partial(kernel[(1,)], a, c, **options))
        return np.allclose(c.finished(), values.astype("f8") @ values, 0, 1e-4)

    values, kernel = rng.standard_normal((16, 16)).astype("f4"), tilery.jit(square)
    a, c = CudaTensor.of(on_device(values)), CudaTensor.of(on_device(values))
    assert not is_precise(kernel)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    assert is_precise(tilery.jit(square)) and is_precise(kernel)
    monkeypatch.delenv("TRITON_F32_DEFAULT")
    assert not is_precise(kernel)
    assert is_precise(kernel, default_dot_input_precision="IEEE")


def test_persistent_blocks_are_told_the_grid_in_a_replay_too(repeated, rng, monkeypatch):
    monkeypatch.setattr(CudaDevice.numbered(0), "multiprocessors", 2)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in [(384, 64), (64, 128)])
    arrays = [CudaTensor.of(on_device(x)) for x in (a, b, np.zeros((384, 128), np.float16))]
    launch = partial(pipelined.product[3, 1, 2], *arrays, 384, 128, 64, 128, 64, 32)
    repeated(partial(launch, enable_persistent=True, **pipelined.SPECIALIZED), natively=False)
    assert state.launches == [(0, DEFAULT, (4, 1, 1), 1)] * 3
    assert_array_equal(arrays[2].finished(), a @ b)


def test_a_replay_in_clusters(repeated):
    x, y = (CudaTensor.of(on_device(X)) for _ in range(2))
    repeated(lambda: shift[(3,)](x, y, 600, 1.0, num_ctas=2), natively=False)
    assert state.launches == [(0, DEFAULT, (6, 1, 1), 2)] * 3
    assert_array_equal(y.finished(), X + 1)


@pytest.mark.parametrize("current", [0, 1])
def test_a_replay_makes_outputs_and_their_tensor_maps(repeated, current):
    values = np.float16(np.arange(64 * 64).reshape(64, 64) % 5)
    factors = iter([CudaTensor.of(on_device(values + n)) for n in (2, 1, 0)])
    b = CudaTensor.of(on_device(values))
    with CudaDevice.numbered(current).current():
        product = repeated(lambda: ops.matmul(next(factors), b), natively=current == 0)
    assert_array_equal(product.finished(), values @ values)


def test_a_replay_encodes_only_the_tensor_maps_whose_arguments_are_new(repeated):
    @tilery.jit
    def square(a, c, rows, stride, by):
        blocks = tl.make_tensor_descriptor(a, [rows, 128], [stride, 1], [64, 64])
        acc, i = tl.zeros((64, 64), tl.float32), tl.arange(0, 64)
        for k in range(0, 128, 64):
            acc = tl.dot(blocks.load([0, k]), blocks.load([k, 0]), acc)
        tl.store(c + 64 * i[:, None] + i, acc + by)

    values = np.arange(80 * 128).reshape(80, 128) % 5
    a, b = (CudaTensor.of(on_device(np.float16(values * n))) for n in (1, 2))
    c, d = (CudaTensor.of(on_device(np.zeros((64, 64), np.float32))) for _ in range(2))
    assert "bulk.tensor" in repeated(lambda: square[(1,)](a, c, 80, 128, 0.0)).asm["ptx"]
    for source, rows, is_new in ((a, 80, False), (b, 80, True), (a, 48, True), (b, 80, False)):
        state.maps.clear()
        square[(1,)](source, d, rows, 128, 0.5)
        expected = {(source.data_ptr(), rows)} if is_new else set()
        assert {(each.address, each.sizes[1]) for each in state.maps} == expected
        whole = np.pad(np.float32(source.numpy()[:rows]), ((0, 128 - rows), (0, 0)))
        assert_array_equal(d.finished(), (whole @ whole)[:64, :64] + 0.5)


def test_a_replay_fills_outputs(repeated):
    ids, grad = (CudaTensor.of(on_device(each)) for each in (np.array([2, 2]), X[:8].reshape(2, 4)))
    table = repeated(lambda: ops.embedding_backward(ids, grad, V=3))
    assert table.finished().tolist() == [[0] * 4, [0] * 4, [4, 6, 8, 10]]


@pytest.mark.parametrize(("value", "step"), [(0.0, 1), (0.0, 2), (-0.0, 1)])
def test_a_replay_fills_given_outputs_on_its_stream(monkeypatch, tmp_path, value, step):
    let_native_code_read_tensors(monkeypatch)
    text = f"kernel k(out y: f32[N] = {value}) {{ atomic_add(y[1], 10) }}"
    op = load(tmp_path, text, "launch: {grid: [2]}")
    arrays = [on_device(np.full(8, 3, np.float32)) for _ in range(3)]
    tensors = (CudaTensor.of(array[::step]) for array in arrays)

    def call():
        CudaTensor.streams[0] = new_stream().handle
        return op(y=next(tensors))

    call(), call()
    monkeypatch.setattr(op.dispatcher, "prepare", None)
    call().finished()
    expected = np.full(8, 3, np.float32)
    expected[::step], expected[step] = value, 20
    assert arrays[-1].tobytes() == expected.tobytes()


def test_a_replay_on_a_device_does_not_revive_those_of_another_target(repeated, monkeypatch):
    x, y = CudaTensor.of(on_device(X)), np.empty_like(X)
    repeated(lambda: shift[(3,)](X, y, 600, 1.0))
    monkeypatch.setenv("TILERY_TARGET", "interpreter")
    repeated(lambda: shift[(3,)](x, x, 600, 1.0))
    assert shift[(3,)](X, y, 600, 1.0).metadata.target == "interpreter"


WAYS_TO_LAUNCH = {
    "kernel": lambda: shift[(3,)],
    "run": lambda: partial(shift.run, grid=(3,)),
    "compiled": lambda: tilery.compile(tilery.ASTSource(shift, SHIFT_TYPES), "cuda")[(3,)],
    "heuristics": lambda: tilery.heuristics({})(shift)[(3,)],
    "autotune": lambda: tilery.autotune([], [])(shift)[(3,)],
}
SHIFT_TYPES = {"source": "*fp32", "target": "*fp32", "n": "i32", "by": "fp32"}


@pytest.mark.parametrize("way", WAYS_TO_LAUNCH)
def test_a_launch_and_its_replay_go_to_the_given_stream(repeated, way):
    x, y = CudaTensor.of(on_device(X)), CudaTensor.of(on_device(X))
    launch, CudaTensor.streams[0] = WAYS_TO_LAUNCH[way](), new_stream().handle
    for by, stream in enumerate(
        (new_stream(), new_stream(), CudaStream(CudaDevice.numbered(0), 0))
    ):
        state.launches.clear()
        repeated(partial(launch, x, y, 600, float(by), stream=stream.handle))
        assert [each[1] or DEFAULT for each in state.launches] == [stream.handle or DEFAULT] * 3
        assert_array_equal(y.finished(), X + max(by - 1, 0), "the current stream must not wait")
        stream.finish()
        assert_array_equal(y.numpy(), X + by)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(ptr=handle),
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
        lambda handle: bindings().CUstream(handle),
    ],
)
def test_an_op_on_a_given_stream_keeps_its_new_tensors_in_order(wrap):
    x, side = CudaTensor.of(on_device(X)), new_stream()
    shift[(3,)](x, x, 600, 1.0)
    for _ in range(3):
        assert_array_equal(ops.add(x, x, stream=wrap(side.handle)).finished(), 2 * X + 2)
    assert [each[1] for each in state.launches[1:]] == [side.handle] * 3


@pytest.mark.parametrize("wrap", [int, lambda handle: SimpleNamespace(cuda_stream=handle)])
def test_an_op_with_a_gradient_takes_a_stream(wrap):
    x, side = CudaTensor.of(on_device(X)).requires_grad_(), new_stream()
    y = ops.add(x, x, stream=wrap(side.handle))
    assert state.launches[-1][1] == side.handle and y.requires_grad
    assert_array_equal(y.finished(), 2 * X)


def test_a_given_stream_follows_the_one_that_an_array_names():
    own, side = new_stream(), new_stream()
    x = Interfaced(on_device(X), own)
    shift[(3,)](x, x, 600, 1.0)
    shift[(3,)](x, x, 600, 2.0, stream=side.handle)
    side.finish()
    assert_array_equal(x.array, X + 3)


def test_a_parameter_named_stream_is_no_option_and_a_wrong_stream_is_refused():
    @tilery.jit
    def put(x, stream: tl.constexpr):
        tl.store(x, stream)

    x = CudaTensor.of(on_device(X))
    put[(1,)](x, stream=7)
    assert x.finished()[0] == 7
    for wrong in ("side", 1.5, True, -1):
        with refused("bad-option", "`stream`"):
            shift[(3,)](x, x, 600, 1.0, stream=wrong)


def test_heuristics_plan_for_the_multiprocessors_that_the_driver_tells(monkeypatch):
    seen, advice = [], Heuristic.advice
    monkeypatch.setattr(Heuristic, "advice", lambda h, d: seen.append(d) or advice(h, d))
    add = tilery.load(library_specs()["add"])
    for number in (0, 1):
        add(x := CudaTensor.of(on_device(X, number)), x)
        assert seen[-1].multiprocessors == state.contexts[number].multiprocessors
        with tilery.target("cuda"):
            told = driver.active.utils.get_device_properties(number)
        assert told["multiprocessor_count"] == seen[-1].multiprocessors
    assert tilery.DeviceProperties.of("cuda").multiprocessors == 4
    assert tilery.DeviceProperties.of("cuda:sm_90").multiprocessors == 132


def test_a_thread_keeps_the_device_that_it_had():
    x = DeviceArray.from_numpy(X, 1)

    def work():
        with CudaDevice.numbered(0).current():
            y = ops.add(x, x)
            return y.numpy(), [context.number for context in state.context_stack()]

    result, stack = ThreadPoolExecutor(1).submit(work).result()
    assert_array_equal(result, 2 * X)
    assert stack == [0]


def test_streams_of_several_arrays_wait_for_each_other():
    first, second, (x, y, z) = new_stream(), new_stream(), map(on_device, [X, 0 * X, 0 * X])
    second.copy(y.ctypes.data, x.ctypes.data, x.nbytes)
    ops.add(Interfaced(x, first), Interfaced(y, second), z=Interfaced(z, second))
    assert not z.any(), "the call must not wait"
    second.finish()
    assert_array_equal(z, 2 * X)


def test_a_call_finishes_if_an_array_names_no_stream():
    x, y = on_device(X), on_device(X)
    shift[(3,)](Interfaced(x, new_stream()), Interfaced(y), 600, 2.0)
    assert_array_equal(y, X + 2)


def test_dlpack_with_strides_an_offset_and_bf16():
    values = np.arange(60).reshape(6, 10).astype(ml_dtypes.bfloat16)
    tensor = torch.from_numpy(on_device(values.view(np.int16), 1)).view(torch.bfloat16)
    x = Packed(tensor[1:, 2::3])
    result = ops.add(x, x)
    assert repr(result) == "<DeviceArray bf16[5, 3] on cuda:1>"
    assert_array_equal(result.numpy(), values[1:, 2::3] * 2)
    assert set(x.streams) == {1}


def test_outputs_are_of_the_inputs_library(monkeypatch):
    library = SimpleNamespace(asarray=lambda array: ("ours", array.__cuda_array_interface__, array))
    monkeypatch.setitem(sys.modules, "library", library)
    x = type("Array", (Interfaced,), {"__module__": "library.core"})(on_device(X), new_stream())
    mark, interface, array = ops.add(x, x)
    assert (mark, interface["shape"], interface["typestr"]) == ("ours", (600,), "<f4")
    assert_array_equal(array.numpy(), 2 * X)


def test_an_output_outlives_the_stream_that_made_it():
    stream, x = new_stream(), on_device(X)
    y = ops.add(Interfaced(x, stream), Interfaced(x, stream))
    stream.device.call("cuStreamDestroy", stream.handle)
    CudaStream(stream.device, y.__cuda_array_interface__["stream"]).finish()
    assert_array_equal(y.numpy(), 2 * X)


@pytest.mark.parametrize("version", [None, (1, 0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.bool, torch.int64])
def test_pytorch_reads_our_capsules(dtype, version):
    name = str(dtype).removeprefix("torch.")
    values = np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name, name))
    before = set(state.contexts[1].memory)
    capsule = DeviceArray.from_numpy(values, 1).__dlpack__(max_version=version)
    (address,) = set(state.contexts[1].memory) - before
    assert place_of(capsule)[:] == [2, 1]
    place_of(capsule)[:] = 1, 0
    tensor = torch.from_dlpack(capsule)
    assert (tensor.dtype, tensor.data_ptr(), tensor.tolist()) == (dtype, address, values.tolist())
    assert address in state.contexts[1].memory
    del tensor
    assert address not in state.contexts[1].memory


def test_a_library_with_dlpack_alone_gets_outputs_that_are_ready_on_its_stream(monkeypatch):
    stream = new_stream()

    def from_dlpack(array):
        array.__dlpack__(stream=stream.handle)
        return array._view.address, array

    monkeypatch.setitem(sys.modules, "library", SimpleNamespace(from_dlpack=from_dlpack))
    x = type("Array", (Interfaced,), {"__module__": "library"})(on_device(X), new_stream())
    address, _kept = ops.add(x, x)
    assert_array_equal(stream.download(address, X.nbytes).view(X.dtype), 2 * X)


def test_dlpack_tells_that_an_array_is_read_only():
    x = on_device(X)
    x.flags.writeable = False
    assert_array_equal(ops.add(Versioned(x), Versioned(x)).numpy(), 2 * X)
    with pytest.raises(tilery.CallError, match="read-only"):
        ops.add(Versioned(x), Versioned(x), z=Versioned(x))


def test_an_old_interface_gives_way_to_dlpack_which_can_wait():
    x = Packed(torch.from_numpy(values := on_device(X)))
    x.__cuda_array_interface__ = values.__array_interface__ | {"version": 2}
    ops.add(x, x)
    assert x.streams
    x.__cuda_array_interface__["data"] = (values.ctypes.data, True)
    with pytest.raises(tilery.CallError, match="read-only"):
        ops.add(x, x, z=x)


def test_a_tensor_without_memory_is_refused():
    x = torch._efficientzerotensor(600).as_subclass(CudaTensor)
    with refused("argument-kind", "lie in memory"):
        shift[(3,)](x, CudaTensor.of(on_device(X)), 600, 1.0)


@pytest.mark.parametrize("shape", [(0, 5), (3, 4, 5), (2, 3, 2, 2, 3, 4)])
def test_arrays_whose_axes_do_not_merge_are_copied_on_the_device(rng, shape):
    values = rng.standard_normal(shape, np.float32)
    x, z = on_device(values).T[::-1], on_device(np.zeros_like(values)).T
    ops.add(Interfaced(x), Interfaced(x), z=Interfaced(z))
    assert_array_equal(z, 2 * x)


def test_a_copy_may_be_broadcast(tmp_path):
    text = "kernel k(x: *f32, out y: f32[N]) { y[arange(8)] = load(x + arange(8)) }"
    spec = "params: {x: 'f32[A|1, 2]', y: 'out f32[2 * A]'}\nlaunch: {grid: [1]}"
    y = load(tmp_path, text, spec)(Interfaced(on_device(X)[None, 1:4:2]), A=4)
    assert_array_equal(y.numpy(), [1, 3] * 4)


@pytest.mark.parametrize("value", [0, -7])
@pytest.mark.parametrize("step", [1, 2])
def test_outputs_are_filled(tmp_path, value, step):
    text = f"kernel k(out y: i64[N] = {value}) {{ atomic_add(y[1], 10) }}"
    y = on_device(np.full(8, 3))
    load(tmp_path, text, "launch: {grid: [2]}")(y=Interfaced(y[::step]))
    expected = np.full(8, 3)
    expected[::step], expected[step] = value, value + 20
    assert_array_equal(y, expected)


def test_descriptors_of_tensors_use_the_copy_engine_where_there_is_one():
    @tilery.jit
    def square(a, c):
        acc = tl.zeros((64, 64), tl.float32)
        for k in range(0, 128, 64):
            acc = tl.dot(a.load([0, k]), a.load([k, 0]), acc)
        c.store([0, 0], acc)

    values = np.arange(80 * 80).reshape(80, 80) % 5
    for number in (0, 1):
        a = CudaTensor.of(on_device(np.float16(values), number))
        c = CudaTensor.of(on_device(np.zeros((50, 64), np.float32), number))
        described = [tilery.TensorDescriptor.from_tensor(array, [64, 64]) for array in (a, c)]
        assert ("bulk.tensor" in square[(1,)](*described).asm["ptx"]) == (number == 0)
        assert_array_equal(c.finished(), (values @ values)[:50, :64])


def test_gradients_flow_through_tensors_on_a_device():
    x = CudaTensor.of(on_device(X)).requires_grad_()
    (gradient,) = torch.autograd.grad(ops.gelu(x), x, CudaTensor.of(on_device(X)))
    CudaStream(CudaDevice.numbered(0)).finish()
    assert_allclose(gradient.numpy()[10:], X[10:])


def test_a_retyped_array():
    x, y = on_device(X), on_device(np.zeros(600, np.int32))
    shift[(3,)](tilery.reinterpret(Interfaced(x), tl.int32), Interfaced(y), 600, 1)
    assert_array_equal(y, X.view(np.int32) + 1)


def test_autotuning_times_on_the_device_and_restores_arrays():
    configs = [tilery.Config({"BLOCK": block}) for block in (1024, 2048)]

    @tilery.autotune(configs, key=[], reset_to_zero=["total"])
    @tilery.jit
    def double(x, total, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.store(x + i, 2 * tl.load(x + i, i < 600), i < 600)
        tl.atomic_add(total, 1)

    x, total = CudaTensor.of(on_device(X)), CudaTensor.of(on_device(np.int32([9])))
    double[(1,)](x, total)
    assert_array_equal(x.finished(), 2 * X)
    assert total.finished() == 1
    double[(1,)](X.copy(), np.int32([0]))
    assert len(double.cache) == 2


def tuned_count():
    @tilery.autotune([tilery.Config({"STEP": step}) for step in (1, 2)], [], cache_results=False)
    @tilery.jit
    def count(x, STEP: tl.constexpr):
        i = tl.arange(0, 8)
        tl.store(x + i, tl.load(x + i) + 1)

    return count


@pytest.mark.parametrize("has_base", [False, True])
def test_autotuning_saves_an_array_and_not_its_pool(monkeypatch, has_base):
    pool, count = on_device(np.zeros(1 << 18, np.float32)), tuned_count()
    monkeypatch.setattr(state, "MEMORY_BYTES", bytes_in_use() + pool.nbytes // 2)
    x = Interfaced(pool[8:12] if has_base else pool[8:16])
    x.base = Interfaced(pool[8:16]) if has_base else None
    count[(1,)](x)
    assert pool.sum() == pool[8:16].sum() == 8 and len(count.configs_timings) == 2


def bytes_in_use():
    gc.collect()
    return sum(block.size for block in state.contexts[0].memory.values())


def test_autotuning_launches_once_if_there_is_no_room_to_save_an_array(monkeypatch):
    x, count = CudaTensor.of(on_device(X)), tuned_count()
    monkeypatch.setattr(state, "MEMORY_BYTES", bytes_in_use())
    count[(1,)](x)
    assert_array_equal(x.finished()[:8], X[:8] + 1)
    assert len(state.launches) == 1


def test_autotuning_keeps_its_place_on_a_given_stream():
    x, side = CudaTensor.of(on_device(X)), new_stream()
    shift[(3,)](x, x, 600, 5.0, stream=side.handle)
    tuned_count()[(1,)](x, stream=side.handle)
    side.finish()
    assert state.launches[-1][1] == side.handle
    assert_array_equal(x.finished()[:8], X[:8] + 6)


def test_an_array_of_jax_is_not_written():
    values = on_device(X)
    x = type("Array", (Packed,), {"__module__": "jaxlib._jax"})(torch.from_numpy(values))
    for argument in (x, tilery.reinterpret(x, tl.int32)):
        with refused("argument-read-only", "`target`"):
            shift[(3,)](x, argument, 600, 1.0)


def test_events_time_the_work_and_not_its_asking(monkeypatch):
    stream, ticks = CudaStream(CudaDevice.numbered(0)), []
    clock = SimpleNamespace(perf_counter=lambda: sum(ticks))
    monkeypatch.setattr("support.stand_in.driver.time", clock)

    def enqueue():
        ticks.append(5)
        state.contexts[0].default_stream.work.append(lambda: ticks.append(2))

    assert stream.seconds(enqueue) == 2


class Elsewhere(Packed):
    def __init__(self):
        pass

    def __dlpack_device__(self):
        return 10, 0


def test_commands_time_the_kernels_without_their_copies(monkeypatch):
    monkeypatch.setattr(CudaStream, "seconds", lambda _, enqueue: enqueue() or 100.0)
    call = op_call(ops.column_sum.dispatcher.spec, {"x": X.reshape(20, 30)}, {})
    with tilery.target("cuda"):
        outputs, seconds = call()(), best_time(call, 0)
    assert_array_equal(outputs["y"], X.reshape(20, 30).sum(0))
    assert seconds == 200, "it has two steps"


def test_a_specs_large_trials_run_on_the_device():
    runner = Runner(ops.add.dispatcher.spec, "cuda", ["cuda"], seed=0)
    assert runner.run({"N": 1 << 18, "T": F32, "BLOCK": 16384}, everywhere=True) is None
    assert state.launches


def test_an_array_on_another_makers_device():
    with refused("argument-device", "`y` is neither in the host's memory nor on an NVIDIA GPU"):
        ops.add(X, Elsewhere())


@pytest.mark.parametrize(
    ("other", "code", "words"),
    [
        (lambda: X, "argument-device", "`x` is on cuda:0, but `y` is not"),
        (lambda: DeviceArray.from_numpy(X, 1), "argument-device", "but `y` is on cuda:1"),
        (Elsewhere, "argument-device", "but `y` is not"),
        (
            lambda: Interfaced(on_device(X), stream=SimpleNamespace(handle=0)),
            "argument-kind",
            "stream 0",
        ),
        (lambda: Interfaced(on_device(X), mask=X), "argument-kind", "mask"),
        (lambda: Interfaced(on_device(X), strides=(2,)), "argument-layout", "not aligned"),
        (lambda: Interfaced(on_device(X), typestr="<c8"), "argument-dtype", "complex64"),
        (lambda: Interfaced(on_device(X), typestr="<f1"), "argument-dtype", "no type's name"),
        (lambda: Interfaced(X), "driver", "cuPointerGetAttribute"),
    ],
)
def test_wrong_arrays(other, code, words):
    with refused(code, words):
        ops.add(DeviceArray.from_numpy(X), other())


def test_refusals_come_before_any_work():
    x = on_device(X)
    with refused("grid-limit", "65,535"):
        shift[(1, 70000)](Interfaced(x), Interfaced(x), 600, 1.0)
    shift[(0,)](Interfaced(x), Interfaced(x), 600, 1.0)
    huge = Interfaced(np.broadcast_to(x[:1], 1 << 30))
    with refused("out-of-memory", "4,294,967,296 bytes"):
        ops.add(huge, huge)
    compiled = shift[(1,)](X, X.copy(), 200, 1.0)
    with refused("argument-device", "compiled for `cpu`"):
        compiled[(1,)](Interfaced(x), Interfaced(on_device(X)), 200, 1.0)
    assert not state.launches


def executable(body, target="sm_90", extra="", directives="", parameters=("*u32",), **facts):
    manifest = Manifest("k", list(parameters), 32, **facts)
    return GpuExecutable(
        f"{manifest.to_comment()}.version 8.0\n.target {target}\n.address_size 64\n"
        ".extern .shared .align 1024 .b8 smem[];\n"
        f".visible .entry k(.param .u64 out{extra}) .reqntid 32 {directives} {{\n"
        ".reg .b32 %r<9>; .reg .b64 %d<9>; .reg .pred %p<2>; ld.param.u64 %d0, [out];\n"
        f"{body} ret; }}"
    )


def memory(array):
    return BoundedPointer(array.ctypes.data, array.ctypes.data, array.ctypes.data + array.nbytes)


def test_large_shared_memory_is_asked_for_and_limited_by_the_device():
    body = """st.shared.u32 [smem+199996], 7; bar.sync 0;
        ld.shared.u32 %r0, [smem+199996]; st.u32 [%d0], %r0;"""
    kernel, out = executable(body, "sm_80", shared_bytes=200_000), np.uint32([0])
    kernel.launch((1, 1, 1), [memory(out)])
    assert out == 7
    with refused("out-of-resources", "200,000 bytes of shared memory, but the limit is 166,912"):
        kernel.prepare(CudaStream(CudaDevice.numbered(1)), (1, 1, 1), [memory(out)])


def test_the_assemblers_log_is_shown():
    with pytest.raises(tilery.CompileError, match=r"Stand-in sm_80.*sm_90a cannot be compiled"):
        executable("", "sm_90a").prepare(
            CudaStream(CudaDevice.numbered(1)), (1, 1, 1), [BoundedPointer(0, 0, 0)]
        )


@pytest.mark.parametrize("blocks", [2, 16])
def test_a_program_is_a_cluster(blocks):
    body = """mov.u32 %r0, %ctaid.x; mad.wide.u32 %d1, %r0, 4, %d0; mov.u32 %r1, %clusterid.x;
        mov.u32 %r2, %cluster_ctarank; mad.lo.u32 %r3, %r1, 100, %r2; st.u32 [%d1], %r3;"""
    out = np.zeros((3, blocks), np.uint32)
    kernel = executable(body, directives=f".reqnctapercluster {blocks}, 1, 1", cluster=blocks)
    kernel.launch((3, 1, 1), [memory(out)])
    assert_array_equal(out, 100 * np.arange(3)[:, None] + np.arange(blocks))
    assert state.launches == [(0, 1, (3 * blocks, 1, 1), blocks)]


def test_tensor_maps_are_encoded_at_each_launch():
    """Moves a box from row 1 and column 4 to the corner, through a swizzle."""
    body = """mov.u32 %r0, %tid.x; setp.ne.u32 %p0, %r0, 0; @%p0 ret;
        mov.u64 %d1, map; cvta.param.u64 %d1, %d1; mov.u32 %r1, 0; mov.u32 %r2, 4; mov.u32 %r3, 1;
        mbarrier.init.shared.b64 [smem+1024], 1;
        mbarrier.arrive.expect_tx.shared.b64 _, [smem+1024], 256;
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [smem], [%d1, {%r2, %r3}], [smem+1024];
        again: mbarrier.try_wait.parity.shared.b64 %p1, [smem+1024], 0; @!%p1 bra again;
        cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%d1, {%r1, %r1}], [smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    recipe = {"base": 0, "sizes": [8, "1"], "strides": ["2"], "box": [8, 8], "swizzle": 32}
    kernel = executable(
        body,
        extra=", .param .u32 rows, .param .u32 stride, .param .align 64 .b8 map[128]",
        parameters=("*f32", "i32", "i32"),
        tensor_maps=[recipe | {"pads_with_nan": True}],
        shared_bytes=1032,
    )
    for rows, stride in ((5, 8), (7, 12)):
        x = X[: rows * stride].reshape(rows, stride).copy()
        expected = x.copy()
        expected[:, :8] = np.pad(x[1:, 4:8], ((0, 1), (0, 4)), constant_values=np.nan)
        kernel.launch((1, 1, 1), [memory(x), rows, stride])
        assert_array_equal(x, expected)
    with refused("tensor-descriptor", "strides must be multiples of 16 bytes"):
        kernel.launch((1, 1, 1), [memory(x), 5, 9])


@pytest.mark.parametrize(("generation", "rows", "bit"), [(9, 8, 1), (10, 8, 0), (12, 129, 1)])
def test_small_tensor_maps_are_mended_on_blackwell(monkeypatch, generation, rows, bit):
    monkeypatch.setattr(device := CudaDevice.numbered(0), "generation", generation)
    encoded = encode_map.__wrapped__(device, TensorMap(1024, F32, (8, rows), (1024,), (8, 8)))
    assert int.from_bytes(encoded, "little") >> 85 & 1 == bit


def test_dropping_a_kernel_neither_waits_nor_unloads_it():
    """Either would spoil a CUDA graph."""
    out, kernel = on_device(np.uint32([0])), executable("st.u32 [%d0], 7;")
    gc.collect()
    kernel.prepare(stream := new_stream(), (1, 1, 1), [memory(out)])()
    del kernel
    gc.collect()
    assert out == 0
    stream.finish()
    assert out == 7


def test_a_fault_surfaces_later_and_stays():
    x = DeviceArray.from_numpy(X[:4], 1)
    shift[(3,)](x, x, 600, 1.0)
    for _ in range(2):
        with pytest.raises(tilery.KernelError, match=r"(?s)ILLEGAL_ADDRESS.*sim:sm_80"):
            x.numpy()
    state.contexts[1].fault = None
    state.contexts[1].default_stream.work.clear()
