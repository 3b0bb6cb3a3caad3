"""Every spec of the library on GPUs: right on small calls, and without spills on large ones."""

import numpy as np
import pytest
from benchmarks.ptx_library import compilations

import tilery
from support.gpu import GPUS, capability, whole_numbers
from support.library import check_results, small_call
from tilery.specfile.library import library_specs
from tilery_compiler.ir.types import F16
from tilery_compiler.targets.nvidia.assemble import to_cubin
from tilery_compiler.targets.nvidia.chip import Chip

every_spec = pytest.mark.parametrize(("number", "name"), list(enumerate(library_specs())))


def turn(spec, number):
    """The first type or the second, so that each spec meets both on one chip or the other."""
    return {"T": spec.types["T"][number % len(spec.types["T"][:2])]} if "T" in spec.types else {}


@every_spec
def test_results(gpu, rng, number, name):
    op, number = getattr(tilery.ops, name), number + GPUS.index(gpu)
    spec = op.dispatcher.spec
    check_results(op, small_call(spec, "cuda", turn(spec, number), 16 if number % 2 else 1), rng)


@every_spec
def test_the_first_case_assembles_without_spills(number, name):
    """The chips take turns. `benchmarks.ptx_library` tries every case on both."""
    capability = (80, 90)[number // 2 % 2]
    spec, chip = getattr(tilery.ops, name).dispatcher.spec, Chip(capability)
    found = compilations(name, capability, spec.test.cases[0], turn(spec, number))
    assert found
    for compilation in found:
        cubin = to_cubin(compilation.loadable, chip)
        assert (cubin.spilled_bytes, cubin.notes) == (0, [])
        assert cubin.registers > 0
        assert compilation.metadata["shared"] <= chip.shared_bytes


def test_a_loop_that_may_not_run_does_not_make_its_products_wait():
    case = tilery.ops.attention.dispatcher.spec.test.cases[1]
    (compilation,) = compilations("attention", 90, case, {"T": F16})
    assert "in_flight" in compilation.text("cuda")
    assert to_cubin(compilation.loadable, Chip(90)).notes == []


def test_many_short_rows_of_a_softmax_share_programs(rng):
    x = rng.normal(size=(32771, 19)).astype(np.float32)
    x[5, 3:], x[6] = -np.inf, -np.inf
    (launch,) = tilery.ops.softmax.dispatcher.prepare((x,), {}, GPUS[0]).plan.launches
    assert launch.grid[0] == 1025
    with tilery.target(GPUS[0]), np.errstate(invalid="ignore"):
        expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        np.testing.assert_allclose(tilery.ops.softmax(x), expected, rtol=1e-5)


@pytest.mark.parametrize(("is_atomic", "has_residuals", "count"), [(0, 0, 7), (1, 0, 6), (1, 1, 5)])
def test_the_products_of_attentions_gradient(is_atomic, has_residuals, count):
    rows = np.zeros((1, 64), np.float32) if has_residuals else None
    settings = {"ATOMIC": bool(is_atomic), "peaks": rows, "totals": rows}
    arrays = (np.zeros((1, 64, 64), np.float16),) * 5
    plan = tilery.ops.attention_backward.dispatcher.prepare(arrays, settings, "sim:sm_90").plan
    assert (
        sum(x.variant().compilation.text("cuda").count(" = dot ") for x in plan.launches) == count
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_copies_both_operands_ahead(gpu, rng, stride):
    x, weight = (whole_numbers(rng, np.float16, *s) for s in ((2, 70, 9, 13), (72, 70, 3, 2)))
    settings = {"stride": stride, "padding": 2, "dilation": 2}
    with tilery.target("interpreter"):
        expected = tilery.ops.conv2d(x, weight, **settings)
    np.testing.assert_array_equal(tilery.ops.conv2d(x, weight, **settings), expected)
    *_, launch = tilery.ops.conv2d.dispatcher.prepare((x, weight), settings).plan.launches
    ptx = launch.variant().compilation.text("ptx")
    assert "ld.global" not in ptx
    assert ("cp.async.cg" in ptx) == (stride > 1 or capability(gpu) < 90)
