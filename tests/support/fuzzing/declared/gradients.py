"""Compares the derived gradient of a random kernel with finite differences, all in f64.

The differences come from the kernel itself, so they share nothing with the derivative. They are
taken along a random direction, on data with noise added. Odd seeds come from smooth.py.
"""

import re
from dataclasses import replace

import numpy as np

import tilery
from support.fuzzing.checks import Unfit
from support.fuzzing.declared.kernels import random_case
from tilery.plan.derivatives import derivative_of

_NARROWER = re.compile(r"\b(f8e4m3|f8e5m2|f16|bf16|f32)\b")
_STEP = 1e-6


def gradient_case(seed, most_work=2000):
    """A kernel that works in place has no gradient, so its `inout` arrays become two."""
    case = random_case(seed, most_work)
    source, arrays = _NARROWER.sub("f64", case.source), {}
    for name, array in case.arrays.items():
        array = replace(array, dtype=_NARROWER.sub("f64", array.dtype))
        if array.contents[0] == "holes":
            array = replace(array, contents=("whole", "-3", "3", 1))
        if array.role == "inout":
            source = re.sub(rf"(?m)^(\s*){name}\[", rf"\1new_{name}[", source)
            source = re.sub(
                rf"inout {name}(: \w+\[[^\]]*\])", rf"{name}\1, out new_{name}\1", source
            )
            arrays[f"new_{name}"], array = replace(array, role="out"), replace(array, role="in")
        arrays[name] = replace(array, role="out") if array.role == "given" else array
    return replace(case, source=source, arrays=arrays, loops="", is_gradient=True)


def check_gradient(case, target):
    rng, op = np.random.default_rng(0), tilery.loads(case.source).k
    # Noise moves the values off their kinks and ties.
    arrays = {
        name: np.asarray(x + rng.uniform(0.05, 0.2, x.shape)) if x.dtype == np.float64 else x
        for name, x in case.contents().items()
    }
    with tilery.target("interpreter"):
        results, pullback = op.vjp(**arrays, **case.scalars)
    results = _floats(results)
    weights = [np.asarray(rng.standard_normal(y.shape) * np.isfinite(y)) for y in results]
    with tilery.target(target):
        gradients = pullback(*weights)
        _compare_saving(op, {**arrays, **case.scalars}, results, weights, gradients)

    def loss(name, change):
        with tilery.target("interpreter"), np.errstate(all="ignore"):
            ys = op(**{**arrays, name: np.asarray(arrays[name] + change)}, **case.scalars)
            return np.concatenate(
                [np.where(w, w * y, 0).ravel() for w, y in zip(weights, _floats(ys), strict=True)]
            )

    is_finite, compared = all(np.isfinite(y).all() for y in results), 0
    for name, gradient in gradients.items():
        direction = rng.standard_normal(gradient.shape)
        before, now, after = (loss(name, n * _STEP * direction) for n in (-1, 0, 1))
        left, right = (now - before).sum() / _STEP, (after - now).sum() / _STEP
        scale = np.abs(after - before).sum() / _STEP + 1e-3 * np.abs(now).sum() + 1e-3
        found = (gradient * direction).sum()
        if abs(left - right) <= 1e-4 * scale and (is_finite or np.isfinite(found)):
            compared += 1
            assert abs(found - (left + right) / 2) <= 1e-5 * scale, (
                f"the gradient differs from finite differences\n"
                f"along a direction of `{name}` it is {found}, not {(left + right) / 2}"
            )
    if not compared:
        raise Unfit("it has no smooth float result of a float input")


def _compare_saving(op, named, results, weights, gradients):
    """Under autograd, another forward kernel may leave residuals for another gradient."""
    spec = op.dispatcher.spec
    scope = {**op.dispatcher.prepare((), named).plan.known, **named}
    derivative = derivative_of(spec, scope, list(gradients), saves=True)
    if not derivative.forward:
        return
    outputs = [p.name for p in derivative.forward.signature.parameters if p.access == "out"]
    made = dict(zip(outputs, tilery.Op(derivative.forward)(**named), strict=True))
    floats = [name for name, y in made.items() if y is not None and y.dtype == np.float64]
    scope |= made | {derivative.prefix + name: w for name, w in zip(floats, weights, strict=False)}
    taken = {name: scope[name] for name in derivative.spec.signature.names if name in scope}
    found = _floats(tilery.Op(derivative.spec)(**taken))
    ours = [*(made[name] for name in floats[: len(results)]), *found]
    for x, y in zip(ours, [*results, *gradients.values()], strict=True):
        scale = np.abs(y[np.isfinite(y)]).max(initial=1)
        assert np.allclose(x, y, 0, 1e-9 * scale, equal_nan=True), "residuals change a result"


def _floats(results):
    results = results if isinstance(results, tuple) else (results,)
    return [y for y in results if y is not None and y.dtype == np.float64]
