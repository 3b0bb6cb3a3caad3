"""In each text, the lines that end with `#!` have the syntax errors."""

import random
from textwrap import dedent

import pytest

from tilery.frontend import parsing, tile_syntax
from tilery.frontend.recovery import recover
from tilery.specfile.library import library_specs
from tilery_compiler.diagnostics import Source

TEXTS = {
    "several statements": """
        kernel k(x: f32[N]) {
            a = 1 + * 2  #!
            b = 2
            c = 3;  #!
            d = 1.5f  #!
            a + b  #!
        }""",
    "several functions": """
        import common  #!
        fn f(a b) {  #!
            return a +  #!
        }
        const C = = 2  #!
        kernel k(x: float[N]) {  #!
            a = $  #!
        }""",
    "a bracket left open": """
        fn f(a) {
            b = g(a, (1
            c = 2  #!
            d = [1,
                 2 3,  #!
            ]
            e = )  #!
        }""",
    "the heads of blocks": """
        fn f(a) {
            if a = 1 {  #!
                b = ?  #!
            } elif a {  #!
                b = 2
            } else {
                b = 3 3  #!
            }
            for i in range(3):  #!
                b = i
            while a
                b = 1
            }
        }""".replace("while a", "while a  #!"),
    "a brace left open": """
        fn f(a) {
            if a {
                return 1  #!

        fn g(a) {
            return a a  #!
        }""",
    "a brace too many": """
        fn f(a) {
            return 1
        }
        }  #!
        fn g(a) {
            return "}" "{"  #!
        }""",
    "a header of several lines": """
        kernel k(
            x: f32[N]
            out y: f32[N],  #!
        ) {
            y[0] = x[0  # Not closed.
        }  #!
        """,
    "Python": """
        def f(a):  #!
            return a

        fn g(a) { return a + }  #!
        """,
    "none": "fn f(a) {\n    return a\n}\n",
}


def parsed(text):
    return tile_syntax.parse(text, "file", parsing.locate_in_file(Source("k.tile", text)))


@pytest.mark.parametrize("name", TEXTS)
def test_each_error_is_found_once(name):
    text = dedent(TEXTS[name])
    found = recover(Source("k.tile", text))
    marked = [n for n, line in enumerate(text.split("\n"), 1) if line.endswith("#!")]
    assert [error.span.line for error in found.errors] == marked
    assert len(parsed(found.text)) == len(found.items) >= 1


def test_what_is_sound_stays_in_its_place():
    found = recover(Source("k.tile", "fn f(a) {\n    b = (a\n    return a  # Kept.\n}\n"))
    assert found.text == "fn f(a) {\n\n    return a  # Kept.\n}\n"


def test_what_is_left_of_a_damaged_file_parses():
    rng, folder = random.Random(0), library_specs()["add"].parent
    for path in sorted(folder.glob("*.tile")) * 3:
        text = path.read_text("utf-8")
        for _ in range(3):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", *'(){}[]"#\n,=']) + text[at + rng.randrange(9) :]
        found = recover(Source("k.tile", text))
        assert len(parsed(found.text)) == len(found.items), text
        assert found.text.count("\n") == text.count("\n")
        assert bool(found.errors) == (found.text != text)
