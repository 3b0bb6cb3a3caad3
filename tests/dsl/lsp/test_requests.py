import pytest
from lsprotocol import types as lsp

from support.editor import CURSOR, Editor

LIBRARY = """# Twice as much.
fn twice(v, by = 2) {
    return by * v
}
const EPS = 1e-5
"""
KERNELS = """import "lib.tile"

kernel norm(x: T[M, N], weight: f16[N] = none, out y: T[M, N]) {
    axis m < M, n < N
    average = mean(x[m, n], n)
    centred = x[m, n] - average
    rows[m, n] = i8(centred)
    y[m, n] = twice(rows[m, n - 1]) * rsqrt(sum(centred**2, axis=n) + EPS)
}

fn block(size) {
    return program_id(0) * size + arange(size)
}

kernel product(a: T[M, K], b: T[K, N], out c: T[M, N], const BM, const BN, const LOW = false) {
    rows, cols = block(BM), block(BN)
    acc = zeros((BM, BN), f32)
    for k in range(K) {
        acc += f32(a[rows, k])[:, None] * b[k, cols]
    }
    if LOW {
        low = acc.max(axis=1) < 0
    }
    c[rows, cols] = acc
}
"""
SPEC = """version: 1
name: product
source: k.tile
types: {T: [f16, f32]}
launch:
  grid: [cdiv(M, BM), cdiv(N, HALF * 2)]
  constants: {BM: 4, BN: HALF * 2, HALF: 6}
test:
  cases:
    - {M: 5, N: 6, K: 7}
"""
STEPS = """version: 1
name: both
source: k.tile
params:
  p: T[R, C]
  q: out T[R, C]
steps:
- kernel: norm
  bind: {x: p}
  launch:
    tiles: {m: 1}
- kernel: product
  bind:
    a: p
"""


@pytest.fixture(autouse=True)
def files(editor):
    (editor.folder / "lib.tile").write_text(LIBRARY)
    (editor.folder / "k.tile").write_text(KERNELS)


def at(editor, text, place, typed=None):
    """`place` is a part of `text` with a `|` for the cursor. `typed` takes that part's place."""
    old = place.replace("|", "")
    assert old in text
    name = "k.yaml" if text.startswith("version") else "k.tile"
    return editor.type(name, text.replace(old, (typed or place).replace("|", CURSOR), 1))


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ("|average =", "average: f32 along m\n# in norm, with T = f32\n"),
        ("|centred**2", "centred: f32 along m, n\n"),
        ("x[m, n] |- average", "x[m, n] - average: f32 along m, n\n"),
        ("|rows[m, n] =", "rows: local i8[:, :]\n"),
        ("rows|[m, n - 1]", "rows[m, n - 1]: i8 along m, n\n"),
        ("axis |m <", "axis m < M\nm: i64 along m\n"),
        ("mean(|x", "x: T[M, N]\nx: f32[M, N]\n"),
        ("|weight", "weight: f16[N] = none\n"),
        ("|sum(", "sum(input, axis=none)\nsum(centred**2, axis=n): f32 along m\n"),
        ("|sum(", "\n\nThe sum along an axis, or a list of them."),
        ("|twice(", "# Twice as much.\nfn twice(v, by = 2)\n"),
        ("|EPS", "const EPS = 1e-5\n"),
        ("|acc =", "acc: f32[64, 32]\n# in product, with BM = 64, BN = 32, LOW = false, T = f32\n"),
        ("|arange(size)", "arange(size): i32[64]\narange(size): i32[32]\n"),
        ("fn block(|size)", "size = 64\nsize = 32\n"),
        ("for |k", "k: i64\n"),
        ("acc.|max", "max(axis=none, return_indices=false"),
        ("|f16[N]", "A float of 16 bits."),
    ],
)
def test_hover(editor, place, shown):
    assert shown in at(editor, KERNELS, place).hover()


def test_hover_takes_types_and_constants_from_the_spec(editor):
    (editor.folder / "k.yaml").write_text(SPEC)
    shown = at(editor, KERNELS, "b|[k, cols]").hover()
    assert "b[k, cols]: f16[12]\n# in product, with BM = 4, BN = 12, LOW = false, T = f16" in shown


@pytest.mark.parametrize("mistake", ["i8(centred", "i8(centered)", "sum(average, n)"])
def test_hover_works_above_a_mistake(editor, mistake):
    text = KERNELS.replace("i8(centred)", mistake)
    assert "centred: f32 along m, n" in at(editor, text, "|centred =").hover()


def test_nothing_is_shown_for_comments_strings_and_spaces(editor):
    assert editor.type("k.tile", f"fn f() {{\n    return 1  # {CURSOR}sum\n}}").hover() is None
    assert editor.completions() == {}
    assert editor.type("k.tile", f'fn f() {{\n    print("a {CURSOR}sum")\n}}').hover() is None
    assert at(editor, KERNELS, "\n|    axis m").hover() is None


def test_a_comment_is_never_taken_for_markdown(editor):
    text = f"# ```\n# ![a](b) <i>\nfn f{CURSOR}f() {{\n}}"
    assert editor.type("k.tile", text).hover() == "````tile\n# ```\n# ![a](b) <i>\nfn ff()\n````"


def test_a_plain_editor_gets_plain_answers(tmp_path):
    editor = Editor(tmp_path, is_rich=False)
    assert at(editor, KERNELS, "|average =").hover().startswith("average: f32")
    assert at(editor, KERNELS, "zeros((BM, BN), |").signature() == ("zeros(shape, dtype)", "dtype")
    assert editor.quit() == (0, "")


@pytest.mark.parametrize(
    ("text", "place", "typed", "offered", "withheld"),
    [
        (
            KERNELS,
            "i8(centred)",
            "ce|",
            "centred m x N T twice EPS block mean tanh",
            "dot acc norm",
        ),
        (
            KERNELS,
            "= zeros((BM, BN), f32)",
            "= (|",
            "rows BM dot arange f32",
            "logsumexp centred low",
        ),
        (KERNELS, "acc.max(axis=1) < 0", "acc.|", "max to shape T", "zeros acc"),
        (KERNELS, "i8(centred)", "centred.|", "mean sum to", "reshape"),
        (KERNELS, "i8(centred)", "x.|", "shape dtype", "sum strides"),
        (KERNELS, "i8(centred)", "libdevice.|", "j0 tanh", "sum"),
        (KERNELS, "i8(centred)", "cumsum(centred, n, |", "reverse centred", "mask"),
        (KERNELS, "i8(centred)", "x[m, n, |", "border mask", "reverse"),
        (KERNELS, "out y: T[M, N]) {", "out y: |) {", "f32 bf16 out const", "exp while"),
        (KERNELS, "fn block", "|\nfn block", "kernel fn import", "exp x"),
        (KERNELS, '"lib.tile"', '"|', "lib.tile", "kernel"),
        (SPEC, "test:", "|\ntest:", "doc require backward", "grid M"),
        (SPEC, "  grid:", "  he|\n  grid:", "heuristic cuda num_warps", "test M"),
        (SPEC, "  grid:", "  heuristic: {kind: |\n  grid:", "pointwise template", "M"),
        (SPEC, "  grid:", "  heuristic:\n    blocks: {BM: M, |\n  grid:", "BN", "M kind"),
        (SPEC, "cdiv(M, BM)", "cdiv(|", "M K BM HALF next_power_of_2", "exp stride acc"),
        (SPEC, "BM: 4,", "BM: min(4, |),", "M cdiv", "grid"),
        (SPEC, "{T: [f16, f32]}", "{|}", "T", "M f32"),
        (SPEC, "[f16, f32]", "[f16, |", "bf16", "T M"),
        (SPEC, "name: product", "name: |", "norm product", "block"),
        (SPEC, "source: k.tile", "source: |", "k.tile lib.tile", "M"),
        (SPEC, "K: 7}", "K: 7}\n    - M: 1\n      |", "N T LOW", "cases cdiv"),
        (STEPS, "{m: 1}", "{|}", "m n", "x"),
        (STEPS, "{x: p}", "{x: p, |}", "weight y", "p"),
        (STEPS, "a: p", "a: |", "p q R stride flatten", "kernel"),
        (STEPS, "- kernel: product", "- |", "kernel launch bind", "source"),
        ("version: 1\n", "1\n", "1\n|", "name source", "grid"),
    ],
    ids=lambda value: value[-20:],
)
def test_completion(editor, text, place, typed, offered, withheld):
    names = at(editor, text, place, typed).completions().keys()
    assert set(offered.split()) <= names
    assert not set(withheld.split()) & names


def test_a_completion_replaces_what_was_typed(editor):
    edit = at(editor, SPEC, "test:", "req|\ntest:").completions()["require"].text_edit
    assert edit == lsp.TextEdit(lsp.Range(lsp.Position(7, 0), lsp.Position(7, 3)), "require: ")
    (editor.folder / "more").mkdir()
    (editor.folder / "more/deep.tile").touch()
    edit = editor.type("k.tile", f'import "more/d{CURSOR}"').completions()["deep.tile"].text_edit
    assert edit == lsp.TextEdit(lsp.Range(lsp.Position(0, 13), lsp.Position(0, 14)), "deep.tile")


@pytest.mark.parametrize(
    ("text", "place", "typed", "start", "active"),
    [
        (KERNELS, "i8(centred)", "sum(x[m, n], |", "sum(input, axis=none)", "axis=none"),
        (KERNELS, "i8(centred)", "exp((1, |", "exp(x)", "x"),
        (KERNELS, "i8(centred)", 'where(f(")", 1),\n  2, |', "where(", "y"),
        (KERNELS, "i8(centred)", "centred.cumsum(|", "cumsum(axis=none, ", "axis=none"),
        (KERNELS, "i8(centred)", "twice(by=|", "fn twice(v, by = 2)", "by = 2"),
        (KERNELS, "i8(centred)", "exp(x[m, |", "x: T[M, N]", "N"),
        (KERNELS, "i8(centred)", "exp(1, |", "exp(x)", None),
        (KERNELS, "= acc\n", "= sum(acc, dtype=|\n", "sum(input, axis=none, keep", "dtype=none"),
        (KERNELS, "= acc\n", "= reshape(acc, 1, 2, |\n", "reshape(", "*sizes"),
        (SPEC, "cdiv(M, BM)", "cdiv(M, |", "cdiv(x, divisor)", "divisor"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_signatures(editor, text, place, typed, start, active):
    label, parameter = at(editor, text, place, typed).signature()
    assert label.startswith(start)
    assert parameter == active


@pytest.mark.parametrize(
    ("text", "place", "expected"),
    [
        (KERNELS, "|twice(", ("lib.tile", 2, 4)),
        (KERNELS, "EPS|", ("lib.tile", 5, 7)),
        (KERNELS, '"li|b.tile"', ("lib.tile", 1, 1)),
        (KERNELS, "|block(BM)", ("k.tile", 11, 4)),
        (KERNELS, "|centred**2", ("k.tile", 6, 5)),
        (KERNELS, "axis=|n", ("k.tile", 4, 17)),
        (KERNELS, "twice(|rows", ("k.tile", 7, 5)),
        (KERNELS, "c[|rows", ("k.tile", 16, 5)),
        (KERNELS, "range(|K)", ("k.tile", 15, 24)),
        (KERNELS, "|c[rows", ("k.tile", 15, 44)),
        (KERNELS, "|rsqrt", None),
        (SPEC, "|k.tile", ("k.tile", 1, 1)),
        (SPEC, "name: |product", ("k.tile", 15, 8)),
        (SPEC, "{|T:", ("k.tile", 15, 19)),
        (SPEC, "|HALF * 2)", ("k.yaml", 7, 36)),
        (SPEC, "{|BM: 4", ("k.tile", 15, 62)),
        (STEPS, "a: |p", ("k.yaml", 5, 3)),
        (STEPS, "{|m: 1}", ("k.tile", 4, 10)),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_definitions(editor, text, place, expected):
    assert at(editor, text, place).definition() == expected


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ("|grid", "The number of programs"),
        ("cdiv(|M", "a: T[M, K]"),
        ("|HALF * 2)", "const HALF = 6"),
        ("name: |product", "kernel product(a: T[M, K], "),
    ],
)
def test_hover_in_a_spec(editor, place, shown):
    assert shown in at(editor, SPEC, place).hover()


def test_formatting(editor):
    (edit,) = editor.type("k.tile", "fn f( a ){\r\nreturn a+1  # 😀\r\n}  #😀").formatting()
    assert edit.new_text.startswith("fn f(a) {\r\n    return a + 1  # 😀\r\n}")
    assert edit.range == lsp.Range(lsp.Position(0, 0), lsp.Position(2, 6))
    assert not editor.type("k.tile", edit.new_text).formatting()
    assert editor.type("k.tile", "fn f( a {").formatting() is None
    assert editor.type("k.yaml", SPEC).formatting() is None
