"""Holds what the analyses claim about a function against the values that the interpreter sees."""

from collections import defaultdict

import numpy as np

from tilery_compiler.analysis.access import AccessAnalysis
from tilery_compiler.analysis.alignment import AlignmentAnalysis
from tilery_compiler.analysis.linear import Index, LinearAnalysis
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.analysis.simplify import Simplifier
from tilery_compiler.ir import ops
from tilery_compiler.ir.rewrite import clone, rewrite
from tilery_compiler.ir.types import long_axes

_REPEATING = (ops.CONST, ops.BROADCAST)


def fact_checker(function):
    """An observer for the interpreter."""
    ranges = RangeAnalysis(function)
    alignment, linear = AlignmentAnalysis(ranges), LinearAnalysis(ranges, splits_scalars=True)
    params = [*function.params]
    params += (
        p for op in function.body.walk() if op.kind in ops.LOOPS for p in op.regions[0].params
    )
    is_param = set(params).__contains__

    def observe(program, op):
        results = () if op.kind in _REPEATING else op.results
        for value in (*filter(is_param, op.args), *results):
            if value.element.kind == "float":
                continue
            seen = program.values[value]
            seen = seen.view(np.uint8) if seen.dtype == bool else seen
            assert _within(seen, *ranges(value)), f"the range of `{op.kind}` is wrong"
            if value.element.kind != "bool":
                assert _equals_its_form(program.values, linear, value), (
                    f"the form of `{op.kind}` is wrong"
                )
            for axis, size in enumerate(value.shape):
                for width in (width for width in (2, 4, 16) if size % width == 0):
                    group = alignment.group(value, axis, width)
                    holds = group is None or _in_groups(seen.swapaxes(axis, -1), width, *group)
                    assert holds, f"the alignment of `{op.kind}` is wrong"

    return observe


def with_access_claims(function):
    """A copy that also computes the strides and bounds of every access, and an observer of them.

    It asks along every axis, and not only where a back end would use the answer.
    """
    function, claims = clone(function), defaultdict(list)
    b = Simplifier(function)
    analysis = AccessAnalysis(b)

    def visit(op):
        for axis in long_axes(op.args[0].shape) if op.kind in ops.ACCESSES else ():
            claims[op].append((_has_its_strides, analysis.affine(op["pointers"], axis)))
            if "mask" in op.kind.places:
                claims[op].append((_has_its_bounds, analysis.bounds(op["mask"], axis), axis))

    def observe(program, op):
        for holds, *claim in claims.get(op, ()):
            assert holds(program.values, op, *claim), f"an access is not as found: {holds.__name__}"

    rewrite(function, b, visit)
    return function, observe


def _has_its_strides(values, op, form):
    pointers, claimed = op["pointers"], values[form.base]
    for places, stride in zip(np.indices(pointers.shape, np.uint64), form.strides, strict=True):
        claimed = claimed + places * values[stride].astype(np.uint64) * pointers.pointee.size
    return ((values[pointers] == claimed) | ~values[form.guard]).all()


def _has_its_bounds(values, op, bounds, axis):
    places = np.indices(op["mask"].shape)[axis]
    claimed = (values[bounds.low] <= places) & (places < values[bounds.high]) & values[bounds.rest]
    return ((values[op["mask"]] == claimed) | ~values[bounds.guard]).all()


def _equals_its_form(values, linear, value):
    """Modulo 2^64, which is as far as any type goes. True also if a condition fails."""

    def total(value):
        places, form = np.indices(value.shape, sparse=True), linear(value)
        result = np.full(value.shape, form.constant % 2**64, np.uint64)
        for term, number in form.terms.items():
            product = np.array(number % 2**64, np.uint64)
            for factor in term:
                if isinstance(factor, Index):
                    lanes = places[factor.name]
                else:
                    index = [0] * len(factor.value.shape)
                    for axis, own in enumerate(factor.axes):
                        index[own or 0] = index[own or 0] if own is None else places[axis]
                    lanes = values[factor.value][tuple(index)]
                product = product * np.asarray(lanes).astype(np.uint64)
            result = result + product
        return result

    narrow = (condition.value for condition in linear(value).conditions)
    if not all((total(each) == values[each].astype(np.uint64)).all() for each in narrow):
        return True
    return (total(value).astype(value.element.numpy) == values[value]).all()


def _within(seen, low, high, multiple):
    least, greatest = int(seen.min()), int(seen.max())
    if not low <= least <= greatest <= high:
        return False
    if multiple == 0 or multiple > np.iinfo(seen.dtype).max:
        return all(number % (multiple or 2**65) == 0 for number in set(seen.ravel().tolist()))
    return multiple == 1 or not (seen % multiple).any()


def _in_groups(seen, width, step, multiple):
    bits = 8 * seen.itemsize
    groups = seen.astype(f"u{seen.itemsize}").reshape(-1, width)
    is_steady = (groups[:, 1:] - groups[:, :-1] == step % 2**bits).all()
    return is_steady and not (groups[:, 0] & (multiple - 1) % 2**bits).any()
