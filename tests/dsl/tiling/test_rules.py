"""What the heuristics choose, for devices that need not be here."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from tilery.plan.scope import Scope
from tilery.specfile.library import library_specs
from tilery.specfile.reader import load_spec
from tilery.tiling.heuristic import KINDS
from tilery.tiling.problem import LARGEST_TILE, MOST_SPLITS
from tilery_compiler.backend.target import TYPICAL, DeviceProperties
from tilery_compiler.ir.types import F16, F32, I32

CPU, GPU = TYPICAL["cpu"], TYPICAL["cuda"]
DEVICES = [
    replace(CPU, cores=1, vector_bytes=16, l1_bytes=1, l2_bytes=1),
    replace(CPU, cores=6, l1_bytes=48 << 10, l2_bytes=1280 << 10),
    replace(CPU, cores=192, vector_bytes=64, l1_bytes=1 << 20, l2_bytes=1 << 30),
    GPU,
    replace(GPU, capability=90, multiprocessors=132, shared_bytes=227 << 10),
    replace(GPU, multiprocessors=2, threads_per_multiprocessor=1536, shared_bytes=48 << 10),
]


@pytest.fixture(scope="module")
def library():
    return {name: load_spec(path) for name, path in library_specs().items()}


@pytest.fixture(scope="module")
def heuristics(library):
    launches = (step.launches["cpu"] for spec in library.values() for step in spec.steps)
    return [launch.advised.heuristic for launch in launches if launch.advised]


def choose(heuristic, device, **sizes):
    """The settings, and the grid."""
    scope, settings = Scope(), heuristic.advice(device).settings
    for name, size in ({"T": F32, "I": I32} | sizes).items():
        scope.set(name, size)
    scope.define_all(settings)
    return {name: scope[name] for name in settings}, [e.evaluate(scope) for e in heuristic.grid]


def first(spec):
    return spec.steps[0].launches["cpu"].advised.heuristic


def names_of(heuristic):
    return sorted({name for size in heuristic.sizes for name in size.names})


def test_the_library_uses_every_kind(heuristics, library):
    used = {(heuristic.kind, heuristic.hint) for heuristic in heuristics}
    offered = {(name, hint) for name, kind in KINDS.items() for hint in kind.hints}
    assert offered - used <= {("persistent_reduction", "default")}
    assert any(heuristic.one_per_thread for heuristic in heuristics)
    launch = library["paged_attention"].steps[0].launches["cpu"]
    assert launch.advised is None
    assert "BN" in launch.constants.keys() & launch.tune.space.keys()


@pytest.mark.parametrize("device", DEVICES)
def test_choices_stay_within_the_limits(heuristics, device):
    rng = random.Random(0)
    for heuristic, _ in itertools.product(heuristics, range(25)):
        lengths = (0, 1, 3, 17, 64, 1000, 4097, 10**6, 2**33)
        sizes = {name: rng.choice(lengths) for name in names_of(heuristic)}
        settings, _ = choose(heuristic, device, **sizes)
        assert all(
            type(v) is int and v.bit_count() == 1 for n, v in settings.items() if n.isupper()
        )
        blocks = [settings[name] for name in (*heuristic.blocks, *heuristic.reduce)]
        tiles = itertools.combinations(blocks, 2) if heuristic.kind == "template" else [blocks]
        assert max(map(math.prod, tiles)) <= LARGEST_TILE, (heuristic, sizes)
        assert settings.get(heuristic.splits, 1) <= MOST_SPLITS
        assert ("num_warps" in settings) == (device.kind == "cuda")
        assert settings.get("num_warps", 1) in (1, 2, 4, 8, 16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "most"), [("add", 3), ("layer_norm", 8), ("matmul", 48)])
def test_few_choices_serve_all_sizes(library, device, name, most):
    heuristic, rng = first(library[name]), random.Random(0)
    calls = ({n: int(2 ** rng.uniform(0, 28)) for n in names_of(heuristic)} for _ in range(300))
    assert 2 <= len({repr(choose(heuristic, device, **sizes)[0]) for sizes in calls}) <= most


@pytest.mark.parametrize("cores", [2, 16])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("add", {"N": 65536}),
        ("matmul", {"M": 256, "N": 256, "K": 256}),
        ("matmul", {"M": 1, "N": 1024, "K": 1024}),
        ("row_sum", {"M": 16, "N": 100_000}),
        ("column_sum", {"M": 100_000, "N": 8}),
        ("cumsum", {"M": 1, "N": 10**6}),
    ],
)
def test_every_core_gets_a_program(library, cores, name, sizes):
    _, grid = choose(first(library[name]), replace(CPU, cores=cores), **sizes)
    assert math.prod(grid) >= cores


@pytest.mark.parametrize("device", [CPU, GPU])
def test_only_few_long_rows_are_split(library, device):
    scan = first(library["cumsum"])
    assert choose(scan, device, M=1, N=10**7)[0]["CHUNKS"] > 1
    assert choose(scan, device, M=4096, N=10**7)[0]["CHUNKS"] == 1
    assert choose(scan, device, M=1, N=1000)[0]["CHUNKS"] == 1


def test_tiles_follow_the_memory_near_a_core(library):
    product, sizes = first(library["matmul"]), dict.fromkeys("MNK", 8192)
    assert choose(product, CPU, **sizes)[0] == {"BM": 256, "BN": 256, "BK": 128}
    assert choose(product, replace(CPU, l2_bytes=256 << 10), **sizes)[0]["BM"] == 128
    assert choose(product, GPU, **sizes)[0]["num_stages"] == 3
    assert choose(product, replace(GPU, shared_bytes=64 << 10), **sizes)[0]["num_stages"] == 2


def test_a_gpus_products_follow_the_type_the_alignment_and_the_chip(library):
    def tile(target, **sizes):
        sizes = {"M": 8192, "N": 8192, "K": 8192, "T": F16} | sizes
        settings, _ = choose(first(library["matmul"]), DeviceProperties.of(target), **sizes)
        return tuple(settings[name] for name in ("BM", "BN", "BK", "num_stages"))

    assert tile("sim:sm_90") == (128, 256, 64, 4)
    assert tile("sim:sm_80") == tile("sim:sm_90", K=512) == (128, 128, 64, 3)
    assert tile("sim:sm_90", T=F32) == (128, 128, 32, 3)
    assert tile("sim:sm_90", N=8191)[:3] == (128, 128, 32)
    assert tile("sim:sm_90", M=1) == (16, 32, 256, 4)


@pytest.mark.parametrize("target", ["sim:sm_80", "sim:sm_90"])
def test_a_spec_may_fit_a_products_depth_to_its_sides(library, target):
    settings, scope = first(library["matmul"]).advice(DeviceProperties.of(target)).settings, Scope()
    for name, size in (dict.fromkeys("MNK", 8192) | {"T": F16}).items():
        scope.set(name, size)
    scope.define("BK", lambda: 8192 // scope["BN"])
    scope.define_all(settings)
    assert scope["BK"] * scope["BN"] == 8192


def test_one_element_for_each_thread(heuristics):
    heuristic = next(heuristic for heuristic in heuristics if heuristic.one_per_thread)
    settings, _ = choose(heuristic, GPU, **dict.fromkeys(names_of(heuristic), 10**6))
    assert settings["BLOCK"] == settings["num_warps"] * GPU.warp_size


def test_the_properties_of_targets():
    host = DeviceProperties.of("cpu")
    assert min(host.cores, host.vector_bytes, host.l1_bytes, host.l2_bytes) > 0
    assert DeviceProperties.of("interpreter") == host
    assert DeviceProperties.of("cpu:x86-64-v4") == replace(CPU, model="x86-64-v4", vector_bytes=64)
    assert DeviceProperties.of("sim:sm_80") == GPU
    hopper = DeviceProperties.of("sim:sm_90")
    assert (hopper.capability, hopper.multiprocessors, hopper.shared_bytes) == (90, 132, 227 << 10)
