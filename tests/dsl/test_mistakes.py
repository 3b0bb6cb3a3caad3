"""Mistakes that come from NumPy, PyTorch or Triton.

Each must get an error on its own line that names the cause, with a hint. The text that the hint
leads to must then compute what the user meant.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import tilery
from support.specs import HEAD, refused
from tilery.frontend import habits

X = np.random.default_rng(0).uniform(-0.9, 0.9, (3, 5)).astype(np.float32)
W = np.float32([1, -2, 0, 4, 0.5])

PARAMETERS = "x: f32[M, N], w: f32[N], out y: f32[M, N]"
MAP = f"kernel k({PARAMETERS}) {{\n    axis m < M, n < N\n    y[m, n] = $\n}}"
BODY = MAP.replace("y[m, n] = ", "")
ROWS = MAP.replace("y: f32[M, N]", "y: f32[M]").replace("y[m, n]", "y[m]")
HEADER = "kernel k($) {\n    axis m < M, n < N\n    y[m, n] = x[m, n] * w[n]\n}"
EXPLICIT = f"""kernel k({PARAMETERS}, const BLOCK) {{
    row, cols = program_id(0), arange(BLOCK)
    v = x[row, cols]
    $
}}"""
COPY = EXPLICIT.replace("$", "y[row, cols] = v")
LAUNCH = "launch: {grid: [M], constants: {BLOCK: 8}}"
GRID = "launch:\n  constants: {BLOCK: 8}\n  grid: $"
CONSTANTS = "launch:\n  grid: [M]\n  $"


class Mistake(NamedTuple):
    """`wrong` and `right` stand in turn for the `$` of the kernel or the spec."""

    wrong: str
    cause: str
    hint: str
    right: str
    expected: Any = X
    kernel: str = MAP
    spec: str = ""


def explicit(*parts):
    return Mistake(*parts, kernel=EXPLICIT, spec=LAUNCH)


def in_header(wrong, cause, hint, right=PARAMETERS):
    return Mistake(wrong, cause, hint, right, X * W, HEADER)


def in_spec(spec, *parts, kernel=COPY):
    return Mistake(*parts, kernel=kernel, spec=spec)


RELU, SUMS, CENTRED = np.maximum(X, 0), X.sum(1), X - X.max(1, keepdims=True)
TYPED = COPY.replace("f32", "T")

MISTAKES = [
    # Other libraries' names
    Mistake("np.exp(x[m, n])", "unknown name `np`", "no prefix in a `.tile` file: write `exp`",
            "exp(x[m, n])", np.exp(X)),
    Mistake("torch.nn.functional.relu(x[m, n])", "unknown name `torch`", "write `maximum(v, 0)`",
            "maximum(x[m, n], 0)", RELU),
    Mistake("clip(x[m, n], 0, 1)", "unknown name `clip`", "write `clamp(v, low, high)`",
            "clamp(x[m, n], 0, 1)", RELU),
    Mistake("where(x[m, n] > 0, 1, float('-inf'))", "unknown name `float`", "infinity is `inf`",
            "where(x[m, n] > 0, 1, -inf)", np.where(X > 0, 1, -np.inf)),
    Mistake("maximum(x[m, n], -np.inf)", "found `inf`", "no prefix in a `.tile` file: write `inf`",
            "maximum(x[m, n], -inf)"),
    Mistake("x[m, n].astype(f32)", "no attribute `astype`", "write `f32(v)`", "f32(x[m, n])"),
    Mistake("x[m, n].tanh()", "no attribute `tanh`", "write `tanh(v)`", "tanh(x[m, n])",
            np.tanh(X)),
    Mistake("x[m, n] ^ 2", "`^` needs bools or integers", "a power is written `**`",
            "x[m, n] ** 2", X * X),
    Mistake("max(x[m, n], 0)", "needs the name of the axis", "write `maximum(a, b)`",
            "maximum(x[m, n], 0)", RELU),
    Mistake("epx(x[m, n])", "unknown name `epx`", "did you mean `exp`?", "exp(x[m, n])", np.exp(X)),
    # Whole arrays, slices and broadcasting
    Mistake("x[m, n] * w", "not an array f32[N]", "as in `w[n]`", "x[m, n] * w[n]", X * W),
    Mistake("x[m, n] * w[None, n]", "`w` needs one index", "with no `None`: write `w[n]`",
            "x[m, n] * w[n]", X * W),
    Mistake("x[m][n]", "`x` needs one index for each", "one pair of brackets", "x[m, n]"),
    Mistake("x[m, :]", "a slice cannot index", "write `x[m, n]`", "x[m, n]"),
    Mistake("x[m, ::-1]", "a slice cannot index", "`N - 1 - i`", "x[m, N - 1 - n]", X[:, ::-1]),
    Mistake("x.T[n, m]", "no attribute `T`", "the indices in its own order", "x[m, n]"),
    Mistake("x[m, n] / x.size(1)", "no attribute `size`", "names: `M`, `N`", "x[m, n] / N", X / 5),
    Mistake("x[m, n] / len(w)", "not the array `w`", "`w.shape[0]`", "x[m, n] / w.shape[0]", X / 5),
    Mistake("u[m, n]", "too many indices", "make a local array", "v[m, n]", X,
            BODY.replace("$", "u = x[m, n]\nv[m, n] = u\ny[m, n] = $ + 0 * v[m, n]")),
    Mistake("y = x[m, n]", "`y` is an array", "as in `y[m, n]`", "y[m, n] = x[m, n]", X, BODY),
    Mistake("y[x[m, n] > 0] = x[m, n]", "`y` needs one index", "add `mask=condition`",
            "y[m, n, mask=x[m, n] > 0] = x[m, n]", RELU, BODY),
    Mistake("return x[m, n]", "cannot return a value", "add a parameter such as `out y",
            "y[m, n] = x[m, n]", X, BODY),
    Mistake("y[m, n] = sum(x[m, j], j)", "unknown name `j`", "`axis j < N`",
            "axis j < N\ny[m, n] = sum(x[m, j], j)", SUMS[:, None] + 0 * X, BODY),
    # Reductions
    Mistake("sum(x[m, n], axis=1)", "not a number", "`sum(value, n)`", "sum(x[m, n], n)", SUMS,
            ROWS),
    Mistake("sum(x[m, n])", "needs the name of the axis", "`sum(value, n)`", "sum(x[m, n], n)",
            SUMS, ROWS),
    Mistake("sum(x[m, n], dim=n)", "no parameter `dim`", "did you mean `axis`?",
            "sum(x[m, n], axis=n)", SUMS, ROWS),
    Mistake("x.sum(axis=1)", "no attribute `sum`", "as in `x[m, n]`", "x[m, n].sum(axis=n)", SUMS,
            ROWS),
    Mistake("sum(x[m, n] for n in range(N))", "found `for`", "write `sum(x[i], i)`",
            "sum(x[m, n], n)", SUMS, ROWS),
    Mistake("einsum('mn,n->m', x, w)", "unknown name `einsum`", "`sum(a[m, k] * b[k, n], k)`",
            "sum(x[m, n] * w[n], n)", X @ W, ROWS),
    Mistake("x[m, n] - max(x[m, n], n, keepdims=true)", "no parameter `keepdims`", "leave it out",
            "x[m, n] - max(x[m, n], n)", CENTRED),
    Mistake("x[m, n] - x[m, n].max(n).values", "no attribute `values`", "give only values",
            "x[m, n] - x[m, n].max(n)", CENTRED),
    Mistake("for n in range(N) { y[m, n] = x[m, n] }", "`n` is an axis", "needs no loop",
            "y[m, n] = x[m, n]", X, BODY),
    # Signatures and files
    in_header(PARAMETERS.replace("x: f32", "x: torch.float32"), "found `.`", "has no prefix"),
    in_header(PARAMETERS.replace("f32[N]", "f32(N)"), "found `(`", "square brackets"),
    in_header(PARAMETERS.replace("f32[N]", "f32[:]"), "found `:`", "each size has a name"),
    in_header(PARAMETERS.replace("[M", "[..."), "found `,`", "as in `f32[...M, N]`",
              PARAMETERS.replace("[M", "[...M")),
    in_header("x: f32[M, N], w: f32[N]) -> f32[M, N] (", "found `-`", "such as `out y"),
    Mistake("import numpy as np", "found `numpy`", "delete this", "", X,
            "$\n" + MAP.replace("$", "x[m, n]")),
    Mistake("@triton.jit", "found `@`", "needs no decorator", "", X,
            "$\n" + MAP.replace("$", "x[m, n]")),
    Mistake('"""Copies.', "unexpected character", "with `#`", "# Copies.", X,
            BODY.replace("$", "$\ny[m, n] = x[m, n]")),
    Mistake('"""Copies."""', "found", "with `#`", "# Copies.", X,
            BODY.replace("$", "$\ny[m, n] = x[m, n]")),
    Mistake("v: f32 = x[m, n]", "found `:`", "`v = f32(value)`", "v = f32(x[m, n])", X,
            BODY.replace("$", "$\ny[m, n] = v")),
    # Triton
    Mistake("BLOCK: tl.constexpr", "found `.`", "as in `const BLOCK`", "const BLOCK", X,
            COPY.replace("const BLOCK", "$"), LAUNCH),
    explicit("y[row, cols] = tl.exp(v)", "unknown name `tl`", "write `exp`",
             "y[row, cols] = exp(v)", np.exp(X)),
    explicit("y[row, cols] = load(x + row * N + cols)", "not an array", "no pointer",
             "y[row, cols] = x[row, cols]", X),
    explicit("y[row, cols] = x[row * N + cols]", "`x` needs one index", "with no strides",
             "y[row, cols] = x[row, cols]", X),
    explicit("y[row, cols] = x[row * x.stride(0), cols]", "no attribute `stride`",
             "without strides", "y[row, cols] = x[row, cols]", X),
    explicit("y[row, cols] = v - max(v, keepdim=true)", "no parameter `keepdim`", "`keep_dims`",
             "y[row, cols] = v - max(v, keep_dims=true)", CENTRED),
    # Specs
    in_spec(GRID, "(M, cdiv(N, BLOCK))", "cannot be a tuple", "write `[M, cdiv(N, BLOCK)]`",
            "[M, cdiv(N, BLOCK)]"),
    in_spec(GRID, "'lambda meta: M'", "found `meta`", "write the expression itself", "M"),
    in_spec(GRID, "[M, 'triton.cdiv(N, 8)']", "no meaning", "write `cdiv`", "[M, 'cdiv(N, 8)']"),
    in_spec(GRID, "[M, \"cdiv(N, meta['BLOCK'])\"]", "no meaning", "write `BLOCK`",
            "[M, 'cdiv(N, BLOCK)']"),
    in_spec(GRID, "['x.shape[0]']", "no meaning", "sizes go by their names", "[M]"),
    in_spec(CONSTANTS, "BLOCK: 8", "no key `BLOCK`", "`constants: {BLOCK: ...}`",
            "constants: {BLOCK: 8}"),
    in_spec(CONSTANTS, "constants: {BLOCK=8}", "cannot be a key", "write `BLOCK: 8`",
            "constants: {BLOCK: 8}"),
    in_spec(CONSTANTS, "constants: {BLOCK: [8, 16]}", "it is a list", "`tune: {space: {BLOCK:",
            "constants: {BLOCK: 8}\n  tune: {space: {BLOCK: [8, 16]}}"),
    in_spec(f"{CONSTANTS}\n  constants: {{BLOCK: 8}}", "autotune: [8, 16]", "no key `autotune`",
            "`tune: {key: [N], space:", "tune: {key: [N], space: {BLOCK: [8, 16]}}"),
    in_spec("launch: {tiles: $}", "[4, 8]", "it is a list", "`tiles: {m: 4, n: 256}`",
            "{m: 4, n: 8}", kernel=MAP.replace("$", "x[m, n]")),
    in_spec(f"{LAUNCH}\ntest: $", "{shapes: [[3, 5]]}", "no key `shapes`", "`cases: [{M: 3, N",
            "{cases: [{M: 3, N: 5}]}"),
    in_spec("launch:\n  constants: {BLOCK: 8}\n$", "grid: [M]", "a spec has no key `grid`",
            "indent it under `launch:`", "  grid: [M]"),
    in_spec(f"{LAUNCH}\ntypes: $", "{T: [float]}", "must be an element type", "`f32`",
            "{T: [f32]}", kernel=TYPED),
    in_spec(f"{LAUNCH}\ntypes: $", "[f32]", "must be a mapping", "`types: {T: [f32, f16]}`",
            "{T: [f32]}", kernel=TYPED),
    in_spec(f"{LAUNCH}\ntest: $", "{reference: np.copy}", "`test.reference` must be",
            "write `numpy:copy`", "{reference: 'numpy:copy'}"),
    in_spec(f"{LAUNCH}\ntest: $", "{cases: [{x: [3, 5]}]}", "it is a list", "`{M: 3, N: 4}`",
            "{cases: [{M: 3, N: 5}]}"),
]  # fmt: skip


@pytest.fixture
def run(tmp_path):
    def load_and_call(kernel, spec=""):
        (tmp_path / "k.tile").write_text(kernel)
        (tmp_path / "k.yaml").write_text(HEAD + spec)
        return tilery.load(tmp_path / "k.yaml")(X, W)

    return load_and_call


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.wrong)
def test_a_mistake_gets_its_cause_and_an_edit_that_works(mistake, run):
    def with_text(text):
        return run(mistake.kernel.replace("$", text), mistake.spec.replace("$", text))

    with pytest.raises(tilery.TileryError) as caught:
        with_text(mistake.wrong)
    found = caught.value.diagnostic
    assert mistake.cause in found.message
    assert mistake.hint in found.help
    assert mistake.wrong in found.span.source.line(found.span.line)
    assert_allclose(with_text(mistake.right), mistake.expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "spec", "hint", "edits"),
    [
        (EXPLICIT.replace("$", "s = 0\nfor i in range(2) { s += 0.5 }\ny[row, cols] = s * v"),
         LAUNCH, "such as `0.0`", {"s = 0": "s = 0.0"}),
        (COPY.replace("arange(BLOCK)", "arange(N)"), LAUNCH, "`x: f32[const N]`",
         {"N]": "const N]"}),
        (COPY, "launch: {grid: [M]}", "under `launch.constants`", {"launch: {grid: [M]}": LAUNCH}),
        (f"kernel k({PARAMETERS}) {{\ny = x * 1\n}}", "launch: {grid: [1]}",
         "`x[i, j]` after `axis i < M, j < N`",
         {"y = x": "axis i < M, j < N\ny[i, j] = x[i, j]", "launch: {grid: [1]}": ""}),
    ],
)  # fmt: skip
def test_a_mistake_whose_edit_is_on_another_line(kernel, spec, hint, edits, run):
    with pytest.raises(tilery.TileryError) as caught:
        run(kernel, spec)
    assert hint in caught.value.diagnostic.help
    for old, new in edits.items():
        kernel, spec = kernel.replace(old, new), spec.replace(old, new)
    assert_allclose(run(kernel, spec), X)


def test_tensor_as_a_type_is_a_scalar_of_a_type_variable():
    kernel = HEADER.replace("$", PARAMETERS.replace("f32[N]", "Tensor"))
    with refused("argument-kind", "as in `w: f32[N]`"):
        tilery.loads(kernel).k(X, W)
    with refused("bad-index", "`w` is a scalar", "an array's type has its sizes"):
        tilery.loads(kernel).k(X, 2.0, Tensor="f32")
    assert_allclose(tilery.loads(kernel.replace("Tensor", "f32[N]")).k(X, W), X * W)


@pytest.mark.parametrize("name", ["std2", "lerp", "unique", "cross", "i"])
def test_no_built_in_is_offered_for_a_name_that_is_only_a_little_like_it(name, run):
    with pytest.raises(tilery.CompileError) as caught:
        run(MAP.replace("$", f"{name}(x[m, n])"))
    assert caught.value.diagnostic.help is None


V, U = torch.from_numpy(X), torch.from_numpy(W + 0 * X)
#: What the other library gives, where the name alone does not say how to call it.
THEIRS = {
    **dict.fromkeys(("clamp", "clip"), V.clamp(-0.5, 0.25)),
    **{name: getattr(V, name)() for name in habits.TYPES},
    **{name: getattr(torch, name)(V, U) for name in ("arctan2", "logical_and", "logical_or")},
    **{name: getattr(np, name)(X, 1, keepdims=True) for name in ("amax", "amin", "std", "var")},
    "astype": X,
    "log_softmax": F.log_softmax(V, 1),
    "masked_fill": V.masked_fill(V > 0, 7),
    "norm": V.norm(dim=1, keepdim=True),
    "ones": 1,
    "power": V**U,
    "roll": V.roll(1, 1),
    "values": X,
}
SPELLINGS = [
    *((name, text, True) for name, text in (habits.ELEMENTWISE | habits.DECLARED).items()),
    *((name, text, False) for name, text in (habits.ELEMENTWISE | habits.EXPLICIT).items()),
]


@pytest.mark.parametrize(
    ("name", "spelling", "is_declared"), [x for x in SPELLINGS if not re.search(r"\ba\b", x[1])]
)
def test_each_spelling_computes_what_its_name_does_elsewhere(
    name, spelling, is_declared, run, monkeypatch
):
    monkeypatch.setenv("TILERY_TARGET", "interpreter")
    names = "low, high, mask, value = -0.5, 0.25, v > 0, 7"
    if is_declared:
        result = run(BODY.replace("$", f"v, u = x[m, n], w[n]\n{names}\ny[m, n] = {spelling}"))
    else:
        body = f"u = w[cols]\n{names}\ny[row, cols] = {spelling}"
        result = run(EXPLICIT.replace("$", body), LAUNCH)
    expected = THEIRS[name] if name in THEIRS else (getattr(F, name, 0) or getattr(torch, name))(V)
    assert_allclose(result, np.asarray(expected, np.float32) + 0 * X, rtol=1e-5, atol=1e-6)
