import random

import numpy as np
import pytest

from support.tile_kernels import lowered
from tilery.frontend import parsing
from tilery.frontend.tile_names import tile_names
from tilery_compiler.diagnostics import CompileError

KERNEL = """\
fn pair(a, b = 1) { return a, b }
fn forever(a) { return forever(a) }
fn sometimes(a) { if a > 0 { return a } }
kernel k(x: f32[M, N], out y: f32[M], b: f32[M] = none, p: *f32, n: i64, const B) {
i = arange(8)
v = x[0, i]
BODY
}"""
FIRST_LINE = 7


def lower_body(body):
    vector = np.zeros(8, np.float32)
    given = {"x": vector[None], "y": vector, "b": None, "p": vector, "n": np.int64(1), "B": 8}
    return lowered(KERNEL.replace("BODY", body), **given)


def error_in(body):
    with pytest.raises(CompileError) as caught:
        lower_body(body)
    return caught.value


# `§` marks where the error must point.
@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ("a = §arnge(4)", "unknown-name", "did you mean `arange`"),
        ("a = §tl.exp(v)", "unknown-name", "no prefix"),
        ("if n > 0 { a = 1 }\ny[0] = §a", "unknown-name", "only one branch"),
        ("for j in range(n) { a = 1 }\ny[0] = §a", "unknown-name", "first to set it"),
        ("j = 0\nfor j in range(n) { }\ny[0] = §j", "unknown-name", "index of the loop"),
        (
            "for j in static_range(2) { if n > 0 { continue }\na = 1 }\ny[0] = §a",
            "unknown-name",
            "may stop",
        ),
        ("a = §v.shap", "unknown-attribute", "did you mean `shape`"),
        ("a = §exp.__globals__", "unknown-attribute", "no attribute"),
        ("a = §x.base", "unknown-attribute", "no attribute"),
        ("s = 0\n§for j in range(n) { s += 0.5 }", "loop-type", "`s` is i32 before the loop"),
        ("s = 0.0\n§while n > 0 { s += v }", "loop-type", "zeros([8], f32)"),
        ("s = i32(n)\n§for j in range(n) { s += j }", "loop-type", "`s` is i32"),
        ("if §n > 0 { v = f16(v) }", "branch-type", "`v` is f16[8] on one path and f32[8]"),
        ("if §v > 0 { }", "bad-condition", "where"),
        ("if §x { }", "bad-condition", "is not none"),
        ("a = §v + arange(4)", "shape-mismatch", "[8] and [4]"),
        ("§y[0] = v", "shape-mismatch", "too many lanes"),
        ("a = §x[0, i, mask=i[:, None] < 3]", "shape-mismatch", "the mask"),
        ("a = §x[i]", "bad-index", "each of its 2 axes"),
        ("a = §x[i, i[:, None]]", "bad-index", "[:, None]"),
        ("a = §x[0, :]", "bad-index", "a slice"),
        ("a = §x[0, i / 2]", "bad-type", "`//`"),
        ("a = §b[i]", "bad-index", "is not none"),
        ("a = §v[8]", "bad-index", "outside"),
        ("a = §v[:, None][i]", "bad-index", "gather"),
        ("a = §v[:, None][i, i]", "bad-index", "[:, None]"),
        ("§v[i] = 1", "bad-index", "where"),
        ("§v[:2] = v", "shape-mismatch", "broadcast"),
        ("a = §v[0] else 1", "else-without-read", "where"),
        ("§x[0, i] = v", "read-only", "inout x"),
        ("§atomic_add(x[0, i], v)", "read-only", "`x` is an input"),
        ("§y[i] += v", "update-of-output", "atomic_add"),
        ("§y = v", "bad-assignment", "as in `y[i]`"),
        ("§B = 4", "bad-assignment", "is a constant"),
        ("§v[:4][0] = 1", "bad-assignment", "where"),
        ("a = §x + 1", "bad-type", "an array f32["),
        ("a = §v // 2", "bad-type", "floor"),
        ("a = §exp(i)", "bad-type", "needs floats"),
        ("a = §i ** i", "bad-type", "compile-time"),
        ("a = §u32(i) // i", "bad-type", "unsigned"),
        ("a = §i % u32(i)", "bad-type", "because they have different signedness"),
        ("a = §i & v", "bad-type", "invalid operands of type f32"),
        ("§store(p + i, v[:, None] * v)", "shape-mismatch", "too many lanes"),
        ("§store(p, p)", "bad-cast", "*f32 to f32"),
        ("a = §i8(i) < 300", "out-of-range", "out of range for i8"),
        ("a = §arange(n)", "not-constant", "`const`"),
        ("const A = §n", "not-constant", "`A`"),
        ("a = §arange(0)", "bad-shape", "at least one lane"),
        ("a = §sum(v, 1)", "bad-axis", "no axis 1"),
        ("a = §max(v, 0.0)", "bad-axis", "maximum(a, b)"),
        ("a = §sum(v, axes=0)", "bad-call", "did you mean `axis`"),
        ("a = §pair(1, 2, 3)", "bad-call", "takes (a, b)"),
        ("a = §pair(b=1)", "bad-call", "needs a value for `a`"),
        ("sum = 1\na = §sum(v)", "bad-call", "hides"),
        ("§a, c, d = pair(1)", "bad-unpacking", "3 names"),
        ("a = §dot(v[:, None], v[:, None])", "dot-shape", "1 and 8"),
        ("a = §dot(v[:, None], f16(v[None, :]))", "dot-type", "f32 and f16"),
        ("a = §reduce(v, 0, pair)", "bad-combine", "must return f32"),
        ("a = §B // 0", "bad-constant", "by zero"),
        ("a = §9 ** 9 ** 9", "bad-constant", "limit"),
        ("a = §zeros([4096, 4096], f32)", "limit", "4,194,304"),
        ("§y[0] = 2 ** 2000", "out-of-range", "any type"),
        ("a = ()\nfor j in static_range(99) { a = §a, a }", "limit", "tuple"),
        ("§break", "outside-loop", "break"),
        ("§return v", "bad-return", "cannot return"),
        ('§assert B > 8, "small"', "static-assert", "small"),
    ],
)
def test_mistakes_are_placed_and_explained(body, code, words):
    error = error_in(body.replace("§", ""))
    before = body[: body.index("§")].split("\n")
    span = error.diagnostic.span
    assert error.diagnostic.code == code
    assert (span.line, span.column) == (FIRST_LINE + len(before) - 1, len(before[-1]) + 1)
    assert words in str(error)


def test_operands_are_labelled_with_their_types():
    assert str(error_in("a = zeros([4, 8], f16)\nc = dot(a, a)")) == (
        "error[dot-shape]: inner dimensions of `dot` differ: 8 and 4\n"
        " --> test.tile:8:5\n"
        "8 | c = dot(a, a)\n"
        "  |     ^^^^^^^^^\n"
        "  |         ^ f16[4, 8]\n"
        "  |            ^ f16[4, 8]\n"
        "help: the left tile needs as many columns as the right has rows"
    )


def test_an_error_in_a_helper_names_its_callers():
    error = error_in("a = sometimes(n)")
    assert "every path must end in a `return`" in str(error)
    assert [span.line for span in error.diagnostic.span.callers()] == [FIRST_LINE]


def test_endless_recursion_and_unrolling_are_refused(monkeypatch):
    assert "recursion must end" in str(error_in("a = forever(n)"))
    monkeypatch.setattr("tilery.language.limits.LOWERING_STEPS", 1000)
    assert "unrolled code" in str(error_in("for j in static_range(10**12) { }"))


def test_any_arguments_to_a_builtin_give_valid_ir_or_an_error():
    pick = random.Random(0)
    values = "x y b p n i v v[:,None] i>1 p+i y[i] 0 1 -1 2.5 true f16 'a' (2,4) (v,i) () pair"
    compiled = 0
    for name in sorted(tile_names()):
        for _ in range(3):
            given = ", ".join(pick.choices(values.split(), k=pick.randint(1, 3)))
            try:
                lower_body(f"a = {name}({given})")
                compiled += 1
            except CompileError as error:
                assert error.diagnostic.span.line in (1, FIRST_LINE), error
    assert compiled > 20


def test_mutated_source_gives_valid_ir_or_an_error():
    pick = random.Random(0)
    body = """s = 0
        for j in range(0, n, 2) { if j > 3 and B { break } else { s += j }
            a, c = pair(x[j, i, mask=i < n] else -inf)
            y[i] = a * c + load(p + i, i < 3) }
        while s > 0 { s -= i32(sum(v[::2])) }"""
    tokens = list(parsing.tokens(body))
    words = [place for place, token in enumerate(tokens) if token.type in ("NAME", "NUMBER")]
    outcomes = set()
    for _ in range(200):
        mutated, places = list(tokens), pick.choice([words, range(len(tokens))])
        mutated[pick.choice(places)] = tokens[pick.choice(places)]
        try:
            lower_body("".join(mutated))
            outcomes.add("compiled")
        except CompileError as error:
            assert error.diagnostic.span is not None
            outcomes.add(error.diagnostic.code)
    assert {"compiled", "syntax", "bad-type"} <= outcomes
