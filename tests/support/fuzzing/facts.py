"""Holds what the analyses claim about a function against the values that the interpreter sees."""

import numpy as np

from tilery_compiler.analysis.alignment import AlignmentAnalysis
from tilery_compiler.analysis.ranges import RangeAnalysis
from tilery_compiler.ir import ops

_REPEATING = (ops.CONST, ops.BROADCAST)


def fact_checker(function):
    """An observer for the interpreter."""
    ranges = RangeAnalysis(function)
    alignment = AlignmentAnalysis(ranges)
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
            for axis, size in enumerate(value.shape):
                for width in (width for width in (2, 4, 16) if size % width == 0):
                    group = alignment.group(value, axis, width)
                    holds = group is None or _in_groups(seen.swapaxes(axis, -1), width, *group)
                    assert holds, f"the alignment of `{op.kind}` is wrong"

    return observe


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
