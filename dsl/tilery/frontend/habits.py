"""How `.tile` spells what users know from NumPy, PyTorch and Triton. Errors quote these."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from tilery_compiler.diagnostics import did_you_mean

MODULES = ("F", "jnp", "math", "nn", "np", "numpy", "tl", "torch", "triton")

#: Python's, C's and PyTorch's names for types.
TYPES = {"float": "f32", "double": "f64", "half": "f16", "int": "i32", "long": "i64"}

#: By the names of functions and methods of a value `v`, and perhaps of a second, `u`.
ELEMENTWISE = {
    **{name: f"{dtype}(v)" for name, dtype in TYPES.items()},
    **{f"arc{name}": f"a{name}(v)" for name in ("sin", "cos", "tan")},
    "arctan2": "atan2(v, u)",
    "astype": "f32(v)",
    **dict.fromkeys(("clamp", "clip"), "clamp(v, low, high)"),
    "gelu": "v * normcdf(v)",
    "isfinite": "abs(v) < inf",
    "leaky_relu": "where(v > 0, v, 0.01 * v)",
    "logical_and": "(v != 0) & (u != 0)",
    "logical_not": "not v",
    "logical_or": "(v != 0) | (u != 0)",
    "masked_fill": "where(mask, value, v)",
    "power": "v ** u",
    "reciprocal": "1 / v",
    "relu": "maximum(v, 0)",
    "sign": "where(v > 0, 1, where(v < 0, -1, 0))",
    "silu": "v * sigmoid(v)",
    "softplus": "maximum(v, 0) + log1p(exp(-abs(v)))",
    "square": "v * v",
    "values": "v",
}
_PRODUCTS = ("bmm", "einsum", "matmul", "mm")
#: Along the axis `n`.
DECLARED = {
    **dict.fromkeys(_PRODUCTS, "sum(a[m, k] * b[k, n], k)"),
    "amax": "max(v, n)",
    "amin": "min(v, n)",
    "log_softmax": "v - logsumexp(v, n)",
    "norm": "sqrt(sum(v * v, n))",
    "roll": 'x[m, n - 1, border="wrap"]',
    "std": "sqrt(mean((v - mean(v, n)) ** 2, n))",
    "var": "mean((v - mean(v, n)) ** 2, n)",
}
#: For a tile.
EXPLICIT = {
    **dict.fromkeys(_PRODUCTS, "dot(a, b)"),
    "amax": "max(v)",
    "amin": "min(v)",
    "norm": "sqrt(sum(v * v))",
    "ones": "full([BLOCK], 1, f32)",
}

CONSTANT_HINT = "a compile-time parameter has `const` before it and no type, as in `const BLOCK`"

_REMARKS = {
    "astype": "every type casts like that",
    "float": "infinity is `inf`",
    "values": "`max` and `min` give only values, and `argmax` and `argmin` their indices",
    **dict.fromkeys(("std", "var"), "that is NumPy's, and PyTorch's divides by N - 1"),
}
_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keep_dims", "keepdims": "keep_dims"}
#: Among hundreds of built-ins, one is always a little like any name.
_LEAST_LIKENESS = 0.75


def equivalent(name: str, *, is_declared: bool) -> str | None:
    """A hint, if another library has this name."""
    spelling = (DECLARED if is_declared else EXPLICIT).get(name) or ELEMENTWISE.get(name)
    return spelling and "; ".join(filter(None, [f"write `{spelling}`", _REMARKS.get(name)]))


def misspelt(name: str, own: Collection[str], built_in: Collection[str]) -> str | None:
    """A hint that names one of the user's `own` names, or a built-in that is very close."""

    def is_close(other: str) -> bool:
        if abs(len(other) - len(name)) > 1 + len(other) // 4:
            return False
        likeness = difflib.SequenceMatcher(None, name.lower(), other.lower()).ratio()
        return likeness >= _LEAST_LIKENESS or sorted(name) == sorted(other)

    return did_you_mean(name, [*own, *filter(is_close, built_in)])


def keyword_hint(keyword: str, parameters: Collection[str], *, is_declared: bool) -> str | None:
    ours = _KEYWORDS.get(keyword, keyword)
    if ours == "keep_dims" and is_declared:
        return "leave it out: operands line up by the names of their axes"
    return did_you_mean(ours, parameters)
