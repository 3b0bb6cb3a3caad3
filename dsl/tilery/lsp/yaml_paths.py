"""Finds the keys of YAML that is still being typed, on which a parser would give up."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tilery.language import limits

_TOKEN = re.compile(
    r"""(?P<comment>(?<!\S)\#.*)
      | (?P<key>(?P<quote>["']?)(?P<name>\w+)(?P=quote)[ \t]*:(?!\S))
      | "[^"]*"? | '[^']*'? | \w+ | \S""",
    re.VERBOSE,
)

#: The keys that lead to a value. Lists add nothing to it.
KeyPath = tuple[str, ...]


class YamlEntry(NamedTuple):
    path: KeyPath
    #: Of its last key.
    offset: int
    #: Where the text of its value starts.
    value: int


@dataclass
class YamlOutline:
    entries: list[YamlEntry] = field(default_factory=list)
    #: At the end of the text: the keys that it lies under, and whether a further one may start.
    path: KeyPath = ()
    takes_key: bool = True
    is_comment: bool = False


@dataclass
class _Level:
    #: A key's column, or else the bracket that is open.
    opener: int | str
    key: str | None = None


def scan(text: str) -> YamlOutline:
    found, levels, offset = YamlOutline(), list[_Level](), 0
    lines = text.split("\n")
    for number, line in enumerate(lines):
        start = len(line) - len(re.sub(r"^\s*(?:-(?:\s+|$))*", "", line))
        if line[start : start + 1] not in ("", "#") or number == len(lines) - 1:
            _leave(levels, start, is_closer=line[start : start + 1] in ("]", "}"))
        at_key = not levels or isinstance(levels[-1].opener, int) or _wants_key(levels[-1])
        at_value, found.is_comment = True, False
        for token in _TOKEN.finditer(line, start):
            word, top = token[0], levels[-1].opener if levels else 0
            if len(levels) > limits.SPEC_DEPTH:
                return found
            if token["comment"]:
                found.is_comment = True
                break
            if token["key"] and at_key:
                if top == "{":
                    levels[-1].key = token["name"]
                else:
                    levels.append(_Level(token.start(), token["name"]))
                entry = YamlEntry(_path(levels), offset + token.start("name"), offset + token.end())
                found.entries.append(entry)
            elif word == "{" or word in "[(":
                # A bracket within a value, as in `T[M, N]`, is no list.
                levels.append(_Level(word if at_value else "("))
            elif word in "}])" and isinstance(top, str):
                levels.pop()
            elif word == "," and top == "{":
                levels[-1].key = None
            at_key = word in "{," and bool(levels) and _wants_key(levels[-1])
            at_value = bool(token["key"]) or word in "[,"
        found.takes_key = at_key
        offset += len(line) + 1
    found.path = _path(levels)
    return found


def _wants_key(level: _Level) -> bool:
    return level.opener == "{" and level.key is None


def _leave(levels: list[_Level], column: int, *, is_closer: bool) -> None:
    """A line ends the keys that it is not indented under, and any brackets that they left open."""
    for place, level in enumerate(levels):
        if isinstance(level.opener, int) and level.opener >= column + is_closer:
            del levels[place:]
            return


def _path(levels: list[_Level]) -> KeyPath:
    return tuple(level.key for level in levels if level.key)
