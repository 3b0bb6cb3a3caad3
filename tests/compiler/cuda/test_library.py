"""Every spec of the library on GPUs: right on small calls, and without spills on large ones."""

import pytest
from benchmarks.ptx_library import compilations, whole_call

import tilery
from support.gpu import GPUS, aligned
from tilery.plan.scope import Scope
from tilery.specfile.library import library_specs
from tilery.tools.reference import Reference, compare
from tilery_compiler.ir.types import F16
from tilery_compiler.targets.nvidia.assemble import to_cubin
from tilery_compiler.targets.nvidia.chip import Chip

every_spec = pytest.mark.parametrize(("number", "name"), list(enumerate(library_specs())))


def turn(spec, number):
    """The first type or the second, so that each spec meets both on one chip or the other."""
    return {"T": spec.types["T"][number % len(spec.types["T"][:2])]} if "T" in spec.types else {}


def small_call(spec, given, unit):
    """The last test case, with its long axes cut to multiples of `unit`."""
    scope, case = Scope(), spec.test.cases[-1]
    scope.define_all(case)
    long = [name for name in spec.signature.sizes if name in case and scope[name] > 64]
    longest = 4001 if len(long) == 1 else 75
    sizes = {name: min(scope[name], longest + 2 * n) // unit * unit for n, name in enumerate(long)}
    return whole_call(spec, given | sizes, case)


@every_spec
def test_results(gpu, rng, number, name):
    op, number = getattr(tilery.ops, name), number + GPUS.index(gpu)
    spec = op.dispatcher.spec
    sample = small_call(spec, turn(spec, number), 16 if number % 2 else 1)
    arrays = {key: aligned(array) for key, array in sample.make_arrays(rng).items()}
    expected = Reference(spec).prepare(arrays, sample.scope)()
    results = op(**arrays, **sample.values)
    outputs = [each.name for each in spec.signature.parameters if each.access == "out"]
    arrays |= zip(outputs, results if len(outputs) > 1 else [results], strict=False)
    assert expected
    for key, wanted in expected.items():
        assert compare(spec, sample.scope, arrays[key], wanted).fault is None, key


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
