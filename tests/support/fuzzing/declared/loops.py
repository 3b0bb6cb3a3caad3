"""Runs a case's Python: a second reference, which owes nothing to the front end or the oracle.

Numbers are Python's own. A value is a function of its axes, and a local array is a dict.
"""

import functools
import math

import numpy as np

from tilery_compiler.ir.types import DTYPES

inf, nan = math.inf, math.nan


def read(array, indices, other=0, border=None, mask=True):
    if border and array.size:
        indices = tuple(_BORDERS[border](i, n) for i, n in zip(indices, array.shape, strict=True))
    return array[indices].item() if mask and _is_inside(array, indices) else other


def _is_inside(array, indices):
    return all(0 <= i < n for i, n in zip(indices, array.shape, strict=True))


def _mirrored(i, n):
    while n > 1 and not 0 <= i < n:
        i = -i if i < 0 else 2 * (n - 1) - i
    return i if n > 1 else 0


_BORDERS = {
    "clamp": lambda i, n: min(max(i, 0), n - 1),
    "wrap": lambda i, n: i % n,
    "mirror": _mirrored,
}


def write(array, terms, adds=False):
    """Takes pairs of an index and a value."""
    new = {}
    for indices, value in terms:
        if _is_inside(array, indices):
            new[indices] = new.get(indices, array[indices].item()) + value if adds else value
    for indices, value in new.items():
        array[indices] = cast(value, array.dtype)


def written(local, terms, adds=False):
    """A local array after a store."""
    new = dict(local)
    for indices, value in terms:
        new[indices] = new.get(indices, 0) + value if adds else value
    return new


def read_local(local, indices, other=0, border=None):
    """Its extent is the least box around what it holds."""
    box = [range(min(each), max(each) + 1) for each in zip(*local, strict=True)]
    if border and local:
        pairs = zip(indices, box, strict=True)
        indices = tuple(side[_BORDERS[border](i - side.start, len(side))] for i, side in pairs)
    is_inside = local and all(i in side for i, side in zip(indices, box, strict=True))
    return local.get(indices, 0) if is_inside else other


def cast(x, dtype):
    dtype = DTYPES[dtype].numpy if isinstance(dtype, str) else dtype
    if dtype.kind in "iu" and isinstance(x, float):
        return 0 if x != x else int(min(max(x, np.iinfo(dtype).min), np.iinfo(dtype).max))
    return np.array(x).astype(dtype).item()


def maximum(*terms):
    return max((x for x in terms if x == x), default=-inf)


def minimum(*terms):
    return min((x for x in terms if x == x), default=inf)


def _first(extreme, terms):
    """Takes pairs of an index and a value."""
    best = extreme(*(x for _, x in terms))
    return next((i for i, x in terms if x == best), terms[0][0] if terms else -1)


def logsumexp(terms):
    total = sum(map(math.exp, terms))
    return math.log(total) if total else -inf


def fold(combine, terms, width=1):
    """Takes tuples, and a function of two of them."""
    return functools.reduce(lambda x, y: combine(*x, *y), terms) if terms else (0,) * width


NAMES = {
    **{each.__name__: each for each in (read, write, written, cast, maximum, minimum, fold)},
    **{name: getattr(math, name) for name in ("exp", "log", "sin", "cos", "tanh", "erf", "sqrt")},
    "read_local": read_local,
    "inf": inf,
    "nan": nan,
    "cache": functools.cache,
    "floor": lambda x: float(math.floor(x)),
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "where": lambda condition, x, y: x if condition else y,
    "clamp": lambda x, low, high: min(max(x, low), high),
    "modulo": lambda x, y: x % y if y else x,
    "quotient": lambda x, y: x // y if y else 0,
    "prod": math.prod,
    "mean": lambda terms: sum(terms) / len(terms) if terms else nan,
    "logsumexp": logsumexp,
    "argmax": functools.partial(_first, maximum),
    "argmin": functools.partial(_first, minimum),
}


def run_loops(case):
    """The outputs, by name. The Python writes to `new_y` what the kernel stores in `y`."""
    contents, outputs = case.contents(), {}
    for name, array in case.arrays.items():
        if array.role in ("out", "given"):
            outputs[name] = np.full(case.shape_of(name), array.fill, DTYPES[array.dtype].numpy)
        elif array.role == "inout":
            outputs[name] = contents[name].copy()
    renamed = {f"new_{name}": x for name, x in outputs.items()}
    with np.errstate(all="ignore"):
        exec(case.loops, {**NAMES, **case.sizes, **case.scalars, **contents, **renamed})
    return outputs
