"""Producer warps, multicast and persistent blocks change who loads and when, and never a result."""

import re
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
import tilery.language as tl
from support import pipelined
from support.gpu import aligned, capability, whole_numbers
from support.pipelined import SPECIALIZED, has_producer
from tilery_compiler.targets.nvidia.assemble import to_cubin
from tilery_compiler.targets.nvidia.chip import Chip

FORMS = [
    {},
    {"num_stages": 2},
    {"num_warps": 8, "num_stages": 4},
    {"num_ctas": 2},
    {"enable_persistent": True},
    {"enable_persistent": True, "num_ctas": 2, "num_stages": 2},
]


def assert_assembles_well(compiled):
    """`setmaxnreg` counts on a launch with all the registers that `.maxnreg` names."""
    ptx = compiled.asm["ptx"]
    cubin = to_cubin(ptx, Chip(90))
    assert (cubin.spilled_bytes, cubin.notes) == (0, [])
    assert f".maxnreg {cubin.registers}\n" in ptx


@pytest.mark.parametrize("options", [*FORMS, {"num_ctas": 4}, {"maxnreg": 96}], ids=str)
def test_a_product(hopper, rng, options):
    rows = 256 if options.get("num_ctas") == 4 else 128
    for depth in (16, 48, 240):
        compiled = pipelined.multiply(rng, (400, 80, depth), rows, **SPECIALIZED, **options)
    assert has_producer(compiled)
    assert ("multicast" in compiled.asm["ptx"]) == ("num_ctas" in options)
    assert_assembles_well(compiled)


def test_sixteen_warps(hopper, rng):
    compiled = pipelined.multiply(rng, (300, 80, 112), 256, **SPECIALIZED, num_warps=16)
    assert has_producer(compiled)
    assert_assembles_well(compiled)


@pytest.mark.parametrize("options", FORMS, ids=str)
def test_attention_whose_loops_make_no_trip_or_one_or_many(hopper, rng, options):
    compiled = pipelined.attend(rng, 400, **SPECIALIZED, **options)
    assert has_producer(compiled)
    assert "wgmma.wait_group.sync.aligned 1" in compiled.asm["ptx"]
    assert_assembles_well(compiled)


@pytest.mark.parametrize("options", FORMS[::3] + FORMS[-1:], ids=str)
def test_the_library_gives_the_same_bits(hopper, rng, options):
    q, k, v = (aligned(rng.standard_normal((2, 1, 208, 32)).astype(np.float16)) for _ in "qkv")
    attention = {"CAUSAL": True, "BM": 128, "BN": 32, "num_warps": 4}
    assert_array_equal(
        tilery.ops.attention(q, k, v, **attention, **SPECIALIZED, **options),
        tilery.ops.attention(q, k, v, **attention),
    )
    a, b = whole_numbers(rng, np.float16, 300, 112), whole_numbers(rng, np.float16, 112, 80)
    product = tilery.ops.matmul(a, b, BM=128, BN=64, BK=32, **SPECIALIZED, **options)
    assert_array_equal(product, a @ b)


@pytest.mark.parametrize("options", [{}, {"num_stages": 2, "enable_persistent": True}], ids=str)
def test_loops_of_three_and_four_products_give_the_same_bits(hopper, rng, options):
    given = [aligned(rng.standard_normal((1, 2, 208, 32)).astype(np.float16)) for _ in range(5)]
    gradients = partial(tilery.ops.attention_backward, *given, CAUSAL=True, BM=64, BN=64)
    assert_array_equal(gradients(**SPECIALIZED, **options)[:3], gradients()[:3])


@tilery.jit
def tiles(a, b, c, depths, M, K, HOW: tl.constexpr):
    """Each tile of rows is multiplied as deep as `depths` says."""
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [128, 32])
    right = tl.make_tensor_descriptor(b, [32, K], [K, 1], [32, 32])
    out = tl.make_tensor_descriptor(c, [M, 32], [32, 1], [128, 32])
    for tile in tl.range(tl.program_id(0), M // 128, tl.num_programs(0), warp_specialize=True):
        acc, depth = tl.zeros((128, 32), tl.float32), tl.load(depths + tile)
        if HOW == "depth from a tile":
            depth = tl.sum(tl.load(depths + tile + tl.arange(0, 2), tl.arange(0, 2) < 1))
        if HOW == "depth is written":
            tl.store(depths + tile, depth)
        if HOW == "asserts":
            tl.device_assert(depth >= 0)
        for k in range(0, depth, 32):
            x = left.load([tile * 128, k])
            if HOW == "through registers":
                x = -(0 - x)
            if HOW == "threads copy too":
                y = tl.load(b + tl.arange(0, 32)[:, None] % M * K + k + tl.arange(0, 32)[None, :])
            else:
                y = right.load([0, k])
            if HOW == "product in a branch":
                if k != 32:
                    acc = tl.dot(x, y.T, acc)
                else:
                    acc += tl.dot(x, y.T)
            elif HOW == "two sums":
                acc = tl.dot(x, y.T, acc) + tl.dot(x, y.T) - tl.dot(left.load([tile * 128, k]), y.T)
            else:
                acc = tl.dot(x, y.T, acc)
        out.store([tile * 128, 0], acc)


def run_tiles(rng, how, **options):
    a, b = (whole_numbers(rng, np.float16, rows, 160) for rows in (640, 32))
    c, depths = aligned(np.ones((640, 32), np.float32)), np.int32([160, 0, 32, 96, 128])
    compiled = tiles[2,](a, b, c, depths, 640, 160, how, debug=True, **options)
    assert_array_equal(c, (a * (np.arange(160) < depths.repeat(128)[:, None])) @ b.T)
    return compiled


def test_the_hint_of_a_loop_counts_on_sm_90_alone(gpu, rng):
    assert has_producer(run_tiles(rng, "plain")) == (capability(gpu) == 90)


@pytest.mark.parametrize("how", ["through registers", "product in a branch", "two sums"])
@pytest.mark.parametrize("stages", [2, 3])
def test_slots_are_freed_whatever_reads_them(hopper, rng, how, stages):
    assert has_producer(run_tiles(rng, how, num_stages=stages))


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("depth from a tile", {}),
        ("depth is written", {}),
        ("asserts", {}),
        ("threads copy too", {}),
        ("plain", {"num_stages": 1}),
        ("plain", {"num_warps": 2}),
        ("plain", {"num_ctas": 2}),  # Its blocks must meet between stores.
    ],
    ids=str,
)
def test_what_cannot_have_a_producer_runs_as_before(hopper, rng, how, options):
    compiled = run_tiles(rng, how, enable_persistent=True, **options)
    assert not has_producer(compiled)
    assert '"resident": 0' in compiled.asm["ptx"]


def test_pipes_that_do_not_fit_leave_the_stages(hopper, rng):
    """Seven stages leave no room for the result, which otherwise takes their place."""
    for stages, fits in [(6, True), (7, False)]:
        compiled = pipelined.multiply(
            rng, (128, 128, 64), 128, 128, 64, num_stages=stages, **SPECIALIZED
        )
        assert has_producer(compiled) == fits


def test_consumers_meet_without_the_producer(hopper, rng):
    ptx = pipelined.multiply(rng, (128, 64, 64), 128, **SPECIALIZED).asm["ptx"]
    before, _, after = ptx.partition("setmaxnreg")
    assert re.findall(r"bar\.sync\s+(.*);", before) == ["0"]
    assert set(re.findall(r"bar\.sync\s+(.*);", after)) == {"1, 128"}
