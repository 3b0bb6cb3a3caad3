"""Compares the oracle with plain loops, and a target with the oracle."""

import json
import math
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np

import tilery
from support.fuzzing.checks import Unfit
from support.fuzzing.declared.case import laid_out
from support.fuzzing.declared.gradients import check_gradient, gradient_case
from support.fuzzing.declared.kernels import random_case
from support.fuzzing.declared.loops import run_loops
from support.fuzzing.declared.smooth import smooth_case

#: The targets among which seeds take turns, and the most tuples that a kernel's axes may have.
FAMILIES = {
    "oracle": (["interpreter"], 2000),
    "cpu": (["cpu", "cpu", "cpu:x86-64-v2"], 3_000_000),
    "cpu-short": (["cpu"], 300_000),
    "sim": (["sim:sm_80", "sim:sm_90"], 30_000),
    "cuda": (["cuda"], 3_000_000),
    "gradient": (["interpreter"], 2000),
    "gradient-cpu": (["cpu"], 30_000),
}
#: Of an array. A scatter's may be far larger than the work, and comparing it would use up memory.
_MOST_ELEMENTS = 2**26


#: With these thresholds, small kernels too are tiled, tabulated, peeled, split, kept and banded.
_EAGER = {
    "choosing.bands._LEAST_ROWS_PER_SHARED": 0,
    "choosing.bands._LEAST_SHARE": 0,
    "choosing.bands._PROGRAMS_PER_CORE": 1,
    "choosing.bands._USUAL_SHARE": 0,
    "choosing.constraints.LONGEST_ROW": 32,
    "choosing.grid.LEAST_WORK": 10,
    "choosing.moments._CACHES": 0,
    "choosing.scratch.LAUNCH": 0,
    "choosing.splitting.LEAST_WORK": 1,
    "choosing.tables._LONG_WINDOW": 6,
    "choosing.tables._ROUND_TRIP": -(10**9),
    "choosing.tiles._LADDER": (16, 32),
    "choosing.tiles._LONG_ROW": 32,
    "choosing.windows._FEWEST_CHANNELS": 2,
    "choosing.windows._LEAST_PRODUCT": 0,
    "choosing.windows._LEAST_REUSE": 0,
    "rewriting.peeling._SHORTEST_PEELED": 4,
    "rewriting.scatters.LEAST_WORK": 1,
    "rewriting.scatters._LONG_FILL": 1,
    "rewriting.specializing._WORTH_SPECIALISING": 1,
}


class Refused(AssertionError):
    """The kernel means something, but it cannot be scheduled, or has no derived gradient."""


def case_of(family, seed):
    """With its target."""
    targets, most_work = FAMILIES[family]
    target = targets[seed % len(targets)]
    if family.startswith("gradient"):
        return smooth_case(seed) if seed % 2 else gradient_case(seed, most_work), target
    return random_case(seed, most_work, is_short=family.endswith("short")), target


def check_alone(case, target):
    """With the case's threads, for a process that has launched nothing with another number."""
    os.environ["TILERY_NUM_THREADS"] = str(case.threads)
    check(case, target)


def check(case, target):
    """Raises something if there is a fault."""
    if any(math.prod(case.shape_of(name)) > _MOST_ELEMENTS for name in case.arrays):
        raise Unfit("an array is too large")
    if case.is_gradient:
        _check_gradient(case, target)
        return
    expected = run(case, tilery.loads(case.source).k, "interpreter")
    if case.loops:
        _compare(case, "the oracle differs from the loops", expected, run_loops(case))
    if target == "interpreter":
        return
    try:
        with ExitStack() as stack:
            for name, value in _EAGER.items() if case.is_eager else ():
                stack.enter_context(patch(f"tilery.scheduling.{name}", value))
            found = run(case, _op(case), target)
    except tilery.OutOfResources as error:
        raise (Unfit if case.tiles else Refused)(str(error)) from error
    except (tilery.CompileError, tilery.SpecError) as error:
        if error.diagnostic.code not in ("unschedulable", "limit"):
            raise
        raise Refused(f"{error.diagnostic.message}\n{error}") from error
    _compare(case, "the target differs from the oracle", found, expected)


def _check_gradient(case, target):
    try:
        check_gradient(case, target)
    except tilery.TileryError as error:
        if error.diagnostic.code not in ("no-gradient", "unschedulable"):
            raise
        raise Refused(f"{error.diagnostic.message}\n{error}") from error


def _op(case):
    if not case.tiles:
        return tilery.loads(case.source).k
    launch = {device: {"tiles": case.tiles} for device in ("cpu", "cuda")}
    spec = {"version": 1, "name": "k", "source": "k.tile", "launch": launch}
    if variables := {x.dtype for name, x in case.arrays.items() if f"{name}: T[" in case.source}:
        spec["types"] = {"T": sorted(variables)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.tile").write_text(case.source)
        Path(folder, "k.yaml").write_text(json.dumps(spec))
        return tilery.load(Path(folder, "k.yaml"))


def run(case, op, target):
    """The outputs, by name. Nothing else in the arrays' memory may change."""
    contents, views, memories = case.contents(), {}, {}
    for name, x in contents.items():
        views[name], memory = laid_out(x, case.arrays[name].layout, case.at_start)
        memories[name] = memory, memory.copy()
    with tilery.target(target):
        returned = op(**views, **case.scalars)
    names = [name for name, array in case.arrays.items() if array.role in ("out", "given")]
    returned = returned if isinstance(returned, tuple) else (returned,)
    outputs = dict(zip(names, map(np.array, returned), strict=False))
    for name, view in views.items():
        if case.arrays[name].role != "in":
            outputs[name], view[...] = view.copy(), contents[name]
        assert np.array_equal(*memories[name]), f"a stray store\nbeside or in `{name}`"
    return outputs


def _compare(case, fault, found, expected):
    for name, wanted in expected.items():
        got = found[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), (
            f"{fault}\nin the form of `{name}`"
        )
        x, y = got.astype(np.float64), wanted.astype(np.float64)
        tolerance = 2 * case.arrays[name].tolerance
        wrong = np.argwhere(~np.isclose(x, y, rtol=0, atol=tolerance, equal_nan=True))
        lines = [f"{name}{at.tolist()} is {x[*at]}, not {y[*at]}" for at in wrong[:8]]
        summary = f"in {len(wrong)} of {x.size} elements, by over {tolerance:.3g}"
        assert not len(wrong), "\n".join([fault, summary, *lines])
