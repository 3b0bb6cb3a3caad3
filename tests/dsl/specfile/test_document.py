import math

import pytest

from support.specs import refused
from tilery.specfile.document import parse_document
from tilery_compiler.diagnostics import Source


def read(text):
    return parse_document(Source("s.yaml", text))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-5", 1e-5),
        ("-.5", -0.5),
        ("-.inf", -math.inf),
        ("0x10", 16),
        ("0o10", 8),
        ("+7", 7),
        ("0", 0),
        ("True", True),
        ("~", None),
        ("", None),
        ("on", "on"),
        ("NO", "NO"),
        ("1:30", "1:30"),
        ("2001-01-01", "2001-01-01"),
        ("'12'", "12"),
        ("!!str 12", "12"),
        ("[cdiv(M, BM), cdiv(N, BN)]", ["cdiv(M, BM)", "cdiv(N, BN)"]),
        ("[max(1, min(a,b), 010) + 1, 2]", ["max(1, min(a,b), 010) + 1", 2]),
        ("{B: min(N, 64), C: min(M, 64)}", {"B": "min(N, 64)", "C": "min(M, 64)"}),
        ("{B: max(1, 2, 2), C: }", {"B": "max(1, 2, 2)", "C": None}),
        ("{on: 1, true: 2, null: 3}", {"on": 1, "true": 2, "null": 3}),
        ("\t3\t# größe\t尺寸\u2028 still a comment", 3),
    ],
)
def test_values_are_read_as_meant(text, value):
    found = read(f"a: {text}").plain()["a"]
    assert (found, type(found)) == (value, type(value))


def test_a_call_may_be_split_over_lines():
    (text,) = read("[min(N,  # why\n  64)]").plain()
    assert text.split() == ["min(N,", "64)"]


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}"
    assert read(text).plain()["c"] == {"x": 3, "y": 1, "z": 2}


def test_values_and_keys_have_places():
    node = read("a:\n  bb: [1, 'two']").value["a"].value["bb"]
    assert (str(node.key), node.key.length) == ("s.yaml:2:3", 2)
    assert str(node.value[1].span) == "s.yaml:2:12"


def test_document_marks_are_accepted():
    assert read("%YAML 1.2\n---\na: 1\n...\n---\n").plain() == {"a": 1}


def chain(link, count):
    return "a0: &a0 [1]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [{link.format(n)}]\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("a: 1\nb: 2\na: 3", "yaml-repeated-key", ["s.yaml:3:1", "first given here"]),
        ("a: 010", "yaml-ambiguous", ["0o"]),
        ("p: {x: T[M, N]}", "yaml-syntax", ['{x: "T[M, N]"}']),
        ("a:\n\tb: 1", "yaml-syntax", ["s.yaml:2:1", "not tabs"]),
        ("```yaml\na: 1\n```", "yaml-syntax", ["s.yaml:1:1", "Markdown"]),
        ("doc: this: that", "yaml-syntax", ["quotes"]),
        ("a: 1\nb:2\nc: 3", "yaml-syntax", ["s.yaml:2:1", "space after the colon"]),
        ("a: 1\nb: \x00", "yaml-syntax", ["s.yaml:2:4", "U+0000"]),
        ('a: "\\UFFFFFFFF"', "yaml-syntax", ["escape"]),
        ("x: *T", "yaml-alias", ["quotes"]),
        ("a: &a [*a]", "yaml-alias", []),
        ("a: !!python/name:os.getcwd", "yaml-tag", []),
        ("a: 1\n---\na: 2", "yaml-documents", ["s.yaml:3:1"]),
        ("[1]: 2", "yaml-key", []),
        ("<<: 1", "yaml-merge", []),
        ("[" * 2000, "limit", ["nesting"]),
        (chain("*a{0}", 2000), "limit", ["nesting"]),
        (chain("*a{0}, " * 9, 30), "limit", ["aliases"]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(text, code, words):
    with refused(code, *words):
        read(text)
