"""Small calls of the library's ops, checked against their references."""

from support.gpu import aligned
from tilery.plan.samples import Sample
from tilery.plan.scope import Scope
from tilery.tools.reference import Reference, compare


def small_call(spec, kind, given=None, unit=1):
    """The last test case, with its long axes cut to multiples of `unit`, and all its outputs."""
    scope, case = Scope(), spec.test.cases[-1]
    scope.define_all(case)
    long = [name for name in spec.signature.sizes if name in case and scope[name] > 64]
    tied = {name for rule in spec.require if "==" in rule.text for name in rule.names}
    long = [name for name in long if name not in tied]
    longest = 4001 if len(long) == 1 else 75
    sizes = {name: min(scope[name], longest + 2 * n) // unit * unit for n, name in enumerate(long)}
    sample = Sample(spec, kind, sizes | (given or {}), case)
    outputs = (each for each in spec.signature.parameters if each.access == "out")
    sample.random += (each for each in outputs if each.optional and each.name not in case)
    return sample


def check_results(op, sample, rng):
    spec = op.dispatcher.spec
    arrays = {key: aligned(array) for key, array in sample.make_arrays(rng).items()}
    expected = Reference(spec).prepare(arrays, sample.scope)()
    results = op(**arrays, **sample.values)
    outputs = [each.name for each in spec.signature.parameters if each.access == "out"]
    arrays |= zip(outputs, results if len(outputs) > 1 else [results], strict=False)
    assert expected
    for key, wanted in expected.items():
        assert compare(spec, sample.scope, arrays[key], wanted).fault is None, key
