"""A `.tile` file alone: its mistakes are found, and a wrong guess at a constant is none."""

from pathlib import Path

import pytest

from tilery.tools.checking.checker import check_paths

KERNEL = """kernel k(x: T[N], out y: T[N], const B{}) {{
    i = program_id(0) * B + arange(B)
    {}
}}
"""


def findings(folder, more, body):
    (path := Path(folder) / "k.tile").write_text(KERNEL.format(more, body))
    return [
        (found.code, found.span.line) for found in check_paths([path], ["interpreter"]).findings
    ]


@pytest.mark.parametrize(
    ("more", "body", "code", "line"),
    [
        ("", "y[i] = x[arange(B), 0]", "bad-index", 3),
        ("", "y[i] = x[i] + zeros([2 * B], T)", "shape-mismatch", 3),
        ("", "y[i] = x[i] + zeros([B])", "bad-call", 3),
        ("", "y[i] = x[i / B]", "bad-type", 3),
        ("", "y[i] = sum(x[arange(B)], axis=1)", "bad-axis", 3),
        ("", "y[i] = x[arange(N + B)]", "not-constant", 3),
        ("", "y[i] = dot(x[arange(B)], x[i])", "dot-shape", 3),
        ("", "x[arange(B)] = 0\n y[i] = 0", "read-only", 3),
        ("", "v = exp(x[i])\n y[i] = v[0, 0]", "bad-index", 4),
        (", at: I[N]", "v = exp(x[at[i]])\n y[i, 0] = v", "bad-index", 4),
        (", const F", "if F { y[i] = x[i] } else { y[i] = x[i, i] }", "bad-index", 3),
        (", const F = false", "if F { y[i] = x[i, i] } else { y[i] = x[i] }", "bad-index", 3),
        (", b: T[N] = none", "y[i] = x[i] + b[i]", "bad-index", 3),
        (", const F", 'y[i] = x[i]\n if F == "relu" { y[i] = relu(x[i]) }', "unknown-name", 4),
        ("", "y[i] = x[i]\n}\nfn unused(a) { return a + b", "unknown-name", 5),
    ],
)
def test_a_mistake_is_found(tmp_path, more, body, code, line):
    assert findings(tmp_path, more, body) == [(code, line)]


@pytest.mark.parametrize(
    ("more", "body"),
    [
        (", at: I[N], of: J[N]", "y[i] = exp(x[at[of[i]]])"),
        (", const SHAPE, const TYPE", "y[i] = x[i] + sum(zeros(SHAPE, TYPE))"),
        ("", "y[i] = x[i] + sum(reshape(arange(B), [8, 32]))"),
        (", const C", "y[i] = x[i] + sum(reshape(arange(B), [3, C]))"),
        ("", "static_assert(B % 48 == 0)\n y[i] = x[i]"),
        ("", "y[i] = x[i].to(u16, bitcast=true)"),
        (", const MODE", 'static_assert(MODE in ("a", "b"))\n y[i] = x[i]'),
        (", b: T[N] = none", "y[i] = x[i]\n if b is not none { y[i] = b[i] }"),
    ],
)
def test_what_some_call_compiles_is_no_mistake(tmp_path, more, body):
    assert findings(tmp_path, more, body) == []
