"""The Pygments lexer for `.tile` files. It takes its rules from the TextMate grammar."""

from __future__ import annotations

import json
import re
from importlib import resources
from typing import Any

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Token

_TOKENS = {
    "comment.line.number-sign": Token.Comment.Single,
    "constant.language": Token.Keyword.Constant,
    "constant.numeric": Token.Number,
    "entity.name.function": Token.Name.Function,
    "keyword.control": Token.Keyword,
    "keyword.operator": Token.Operator,
    "keyword.operator.word": Token.Operator.Word,
    "punctuation": Token.Punctuation,
    "storage.modifier": Token.Keyword.Declaration,
    "storage.type.function": Token.Keyword.Declaration,
    "string.quoted": Token.String,
    "support.function": Token.Name.Builtin,
    "support.type": Token.Keyword.Type,
    "variable.other": Token.Name,
    "variable.other.constant": Token.Name.Constant,
}


def _token(scope: dict[str, Any] | None) -> Any:
    return _TOKENS[scope["name"].removesuffix(".tile")] if scope else Token.Whitespace


def _rule(pattern: dict[str, Any]) -> tuple[str, Any]:
    if "captures" not in pattern:
        return pattern["match"], _token(pattern)
    groups = range(1, re.compile(pattern["match"]).groups + 1)
    return pattern["match"], bygroups(*(_token(pattern["captures"].get(str(n))) for n in groups))


_GRAMMAR = json.loads((resources.files(__package__) / "tilery.tmLanguage.json").read_bytes())


class TileLexer(RegexLexer):
    name = "Tile"
    aliases = ["tile", "tilery"]  # noqa: RUF012
    filenames = ["*.tile"]  # noqa: RUF012
    tokens = {"root": [(r"\s+", Token.Whitespace), *map(_rule, _GRAMMAR["patterns"])]}  # noqa: RUF012
