import codecs
import subprocess
import sys

import pytest

from tilery.frontend import expressions, parsing
from tilery.frontend.fragments import parse_expression, parse_parameter
from tilery.frontend.signature import Signature
from tilery.frontend.tile_file import load_tile_file, load_tile_text
from tilery_compiler.diagnostics import CallError, CompileError, Source, Span, SpecError
from tilery_compiler.ir.types import F16, F32
from tilery_compiler.terms import Term


def in_yaml(text):
    return Span(Source("k.yaml", f'key: "{text}"'), 1, 6, len(text) + 2)


def evaluate(text, **values):
    return parse_expression(text, in_yaml(text)).evaluate(values)


def test_every_form_of_parameter_prints_as_it_was_written():
    text = (
        "(x: T[...M, N], loss: f32[], bias: T[B|1, N] = none, out y: T[M, L = N - W + 1], "
        "out bins: i32[B] = 0, inout z: T[N * 2], eps: f32 = 1 / N, const W, "
        "const CAUSAL = false, q: T[S, const D], p: *T, out: i32, w: T[W])"
    )
    signature = load_tile_text(f"kernel k{text} {{}}").kernels["k"].signature
    assert str(signature) == text
    assert list(signature.sizes) == ["M", "N", "B", "L", "S", "D"]
    assert (list(signature.type_variables), signature.const_sizes) == (["T"], {"D"})
    assert signature.by_name["w"].shape[0].expression.evaluate({"W": 5}) == 5


def test_a_spec_declares_parameters_without_their_names():
    texts = {"y": "out T[M, N]", "eps": "float32 = 1e-5", "B": "const = 64"}
    signature = Signature(parse_parameter(n, text, in_yaml(text)) for n, text in texts.items())
    assert str(signature) == "(out y: T[M, N], eps: f32 = 1e-5, const B = 64)"
    assert signature.by_name["eps"].element is F32


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ("x: f32[N], x: f32[N]", "two parameters"),
        ("x: float[N]", "did you mean `f32`"),
        ("x: f32[n]", "starts with a capital"),
        ("out a: f32", "only an array"),
        ("x: f32[N] = 0", "cannot have this default"),
        ("x: f32[N, ...M]", "leading axes"),
        ("out x: f32[B|1]", "cannot broadcast"),
        ("x: N[N]", "both a type variable and a size"),
        ("x: f32[N], out y: f32[NN + 1]", "did you mean `N`"),
        ("a: f32, x: f32[a * 2]", "not an integer"),
        ("out x: f32[A = B + 1, B = A]", "in a circle"),
        ("const B, x: f32[const B]", "is a parameter"),
        ("x: f32[const 3]", "name must stand"),
        ("f16: i32", "cannot be the name"),
    ],
)
def test_bad_signatures(parameters, words):
    with pytest.raises(CompileError, match=words):
        load_tile_text(f"kernel k({parameters}) {{}}")


@pytest.mark.parametrize(
    "text",
    [
        "-7 // 2 + -7 % 2 * 3",
        "-2 ** 2 ** 3 / 5",
        "1 + 2 << 3 | 5 & 6 ^ 1",
        "not 1 < 2 < 2 or 0x10 and 1_000",
        "max(1, 2.5, 2) - min(1e-5, .5) + abs(-3)",
        "3 in (1, 3) and 2 not in [2]",
    ],
)
def test_expressions_mean_what_they_do_in_python(text):
    assert evaluate(text) == eval(text)


def test_functions_and_names_of_expressions():
    text = "cdiv(N, B) + stride(x, 0)"
    expression = parse_expression(text, in_yaml(text))
    assert {name: span.column for name, span in expression.names.items()} == {
        "N": 12,
        "B": 15,
        "x": 27,
    }
    assert evaluate(text, N=10, B=4, x=(7, 1), stride=lambda x, axis: x[axis]) == 10
    assert [evaluate("next_power_of_2(N)", N=n) for n in (0, 1, 8, 9)] == [1, 1, 8, 16]
    assert evaluate("where(N > 0, 8 // N, sqrt(16) + log2(8))", N=0) == 7
    assert evaluate("T == float16", T=F16)


@pytest.mark.parametrize(
    "text",
    [
        "where(N > 2, 12 // N, -N) + cdiv(N, 3)",
        "1 < N < 4 or not N",
        "max(N, 2, 1.5) * (N in (0, 3, 'three'))",
        "~N + (N == 'three')",
    ],
)
def test_what_is_left_of_an_expression_gives_the_same_value_later(text):
    n = Term.input("n")
    left = evaluate(text, N=n)
    for value in range(5):
        assert expressions.evaluate(left, {}, {n: value}) == evaluate(text, N=value)


@pytest.mark.parametrize("text", ["(N, 1) != (2, 1)", "where(N, 'a', 'b')", "N / 2 & 1"])
def test_what_c_cannot_compute_is_refused(text):
    with pytest.raises(CallError, match="fix what it depends on"):
        evaluate(text, N=Term.input("n"))


@pytest.mark.parametrize("text", ["9**9**9", "1 << 10**9", "'a' * 10**9", "N // 0", "sqrt(-N)"])
def test_an_expression_that_cannot_be_computed_is_refused(text):
    with pytest.raises(CallError, match="cannot compute"):
        evaluate(text, N=1)


@pytest.mark.parametrize(("text", "column"), [("N + * 2", 11), ("1 + x.y", 11), ("cdiv(N)", 7)])
def test_mistakes_in_expressions_are_placed_inside_the_yaml(text, column):
    with pytest.raises(SpecError) as caught:
        evaluate(text)
    assert str(caught.value.diagnostic.span) == f"k.yaml:1:{column}"


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("def k():", "1:1", "starts with `kernel`"),
        ("kernel k(x) {}", "1:11", "needs a type"),
        ("kernel k(y: out f32[N]) {}", "1:17", "`out` goes before the name"),
        ("kernel k(B: const) {}", "1:13", "`const` goes before the name"),
        ("kernel k(const B: i32) {}", "1:17", "a constant has no type"),
        ("kernel k() {\n a = (1\n b = 2\n}", "3:2", "still open"),
        ("kernel k() {\n a = 1", "2:7", "still open"),
        ("kernel k() {\n if a:\n}", "2:6", "between `{` and `}`"),
        ("kernel k() {\n if a {} elif b {}\n}", "2:10", "else if"),
        ("kernel k() {\n a = 1 if b else 2\n}", "2:8", "where"),
        ("kernel k() {\n a = 1;\n}", "2:7", "one statement a line"),
        ("kernel k() {\n a = 1.5f\n}", "2:6", "not a number"),
        ("kernel k() {\n a = b\n + c\n}", "3:2", "never used"),
        ("kernel k() {\n a = 1 + x[i] else 0\n}", "2:6", "array read on its left"),
        ("kernel k() {\n a + 1 = 2\n}", "2:2", "can be assigned"),
        ("kernel k() {\n a = x[i, other=0]\n}", "2:11", "after `else`"),
        ("fn f() {}\nfn f() {}", "2:4", "defined twice"),
        (f"const A = {'(' * 5000}1{')' * 5000}", "1:161", "over the limit"),
    ],
    ids=lambda value: value[:40],
)
def test_syntax_errors(text, place, words):
    with pytest.raises(CompileError) as caught:
        load_tile_text(text, "k.tile")
    assert str(caught.value.diagnostic.span) == f"k.tile:{place}"
    assert words in str(caught.value)


TEXT = "# 日本語\nkernel k(\n\tx: f32[N],  # é\n)\n{\n\tif N > 1 {\n\t}\n\n\telse {}\n}"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r").encode(),
    ],
    ids=range(7),
)
def test_files_load_however_they_were_saved(tmp_path, data):
    (tmp_path / "k.tile").write_bytes(data)
    file = load_tile_file(tmp_path / "k.tile")
    assert (file.source.text, file.kernels["k"].parameters[0].span.line) == (TEXT, 3)


def test_unreadable_files(tmp_path):
    (tmp_path / "k.tile").write_bytes("\n# café au lait".encode("latin-1"))
    with pytest.raises(CompileError, match=r"k.tile:2:6"):
        load_tile_file(tmp_path / "k.tile")
    (tmp_path / "k.tile").write_bytes(codecs.BOM_UTF8 + b"# caf\xe9")
    with pytest.raises(CompileError, match=r"(?s)not valid UTF-8 text.*k.tile:1:6"):
        load_tile_file(tmp_path / "k.tile")
    with pytest.raises(CompileError, match="cannot read"):
        load_tile_file(tmp_path / "missing.tile")


def test_imports_are_relative_shared_and_never_circular(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/base.tile").write_text("fn one() { return 1 }")
    (tmp_path / "lib/more.tile").write_text('import "base.tile"\nconst TWO = 2')
    (tmp_path / "k.tile").write_text('import "lib/base.tile"\nimport "lib/more.tile"')
    file = load_tile_file(tmp_path / "k.tile")
    assert (list(file.names), len(file.sources)) == (["one", "TWO"], 3)
    (tmp_path / "lib/base.tile").write_text('import "../k.tile"')
    with pytest.raises(CompileError, match="import each other"):
        load_tile_file(tmp_path / "k.tile")


def test_tools_can_see_comments_and_keywords():
    assert "".join(parsing.tokens(TEXT)) == TEXT
    assert {"kernel", "inout", "assert", "nan"} <= parsing.keywords()


def test_lark_is_imported_only_to_parse():
    script = "import sys, tilery.frontend.lowering; sys.exit('lark' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_parser_is_the_same_when_it_comes_from_the_cache():
    text = "kernel k(x: f32[N]) {\n    y = x[0] else 1 # note\n}\n"
    results = []
    for _ in range(2):
        parsing._parser.cache_clear()
        parsing._recent.clear()
        tree = parsing.parse(text, "file", parsing.locate_in_file(Source("k.tile", text)))
        places = [
            (part.meta.line, part.meta.column)
            for part in tree.iter_subtrees_topdown()
            if not part.meta.empty
        ]
        results.append((tree, places, list(parsing.tokens(text)), parsing.keywords()))
    assert parsing._parser().source_path == "<deserialized>"
    assert results[0] == results[1]
