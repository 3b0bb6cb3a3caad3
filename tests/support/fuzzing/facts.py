"""Holds what the analyses claim about a function against the values that the interpreter sees."""

import numpy as np

from tilery_compiler.analysis.alignment import AlignmentAnalysis
from tilery_compiler.analysis.linear import Index, LinearAnalysis
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops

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
