import re
from importlib import resources

import pytest
from pygments.lexers import get_lexer_for_filename
from pygments.token import Token

from tilery.frontend.type_names import DTYPES_BY_NAME
from tilery.specfile.library import library_specs

GRAMMAR = (resources.files("tilery_grammar") / "tilery.lark").read_text(encoding="utf-8")
QUOTED = set(re.findall(r'"([^"\s]+)"', re.sub(r"^(//|[A-Z_]+\b).*", "", GRAMMAR, flags=re.M)))
#: These are keywords only where they declare something.
CONTEXTS = {"kernel": " k(", "fn": " f(", "out": " y:", "inout": " y:", "axis": " i <"}


def tokens(text):
    return [(kind, word) for kind, word in get_lexer_for_filename("a.tile").get_tokens(text)]


def test_every_keyword_and_operator_of_the_grammar_is_highlighted():
    assert {"while", "inout", "**", "..."} <= QUOTED
    for word in QUOTED:
        kind, text = tokens(word + CONTEXTS.get(word, ""))[0]
        assert text == word
        assert kind in Token.Keyword or kind in Token.Operator or kind in Token.Punctuation, word


def test_no_other_word_is_a_keyword():
    text = (resources.files("tilery_grammar") / "tilery.tmLanguage.json").read_text("utf-8")
    words = set(re.findall(r"[a-zA-Z]{2,}", text)) - QUOTED - set(DTYPES_BY_NAME)
    assert all(tokens(word)[0][0] in Token.Name for word in words | set(CONTEXTS))


def test_every_type_is_highlighted():
    assert {tokens(name)[0] for name in DTYPES_BY_NAME} == {
        (Token.Keyword.Type, name) for name in DTYPES_BY_NAME
    }


@pytest.mark.parametrize(
    ("text", "kind"),
    [("1_0.5e-3", Token.Number), ('"a # \\" b"', Token.String), ('# "if', Token.Comment)],
)
def test_literals(text, kind):
    assert tokens(text)[0][1] == text
    assert tokens(text)[0][0] in kind


def test_the_library_has_no_unknown_token():
    for path in library_specs()["add"].parent.glob("*.tile"):
        assert Token.Error not in dict(tokens(path.read_text(encoding="utf-8")))
