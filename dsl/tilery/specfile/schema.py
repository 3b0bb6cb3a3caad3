"""Checks a spec's structure against the JSON Schema, and words what it finds."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib import resources
from typing import TYPE_CHECKING, Any

from tilery.frontend import habits
from tilery.specfile.document import YamlNode
from tilery_compiler.diagnostics import Diagnostic, did_you_mean, suggestion

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

_KINDS = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
#: By keys that other tools have.
_HABITS = {
    "autotune": "list what to try under `launch`, as `tune: {key: [N], space: {BLOCK: [64, 256]}}`",
    "shapes": "list sizes under `test` by their names in the signature, as `cases: [{M: 3, N: 4}]`",
}


def schema_text() -> str:
    return (resources.files("tilery_specs") / "kernel.schema.json").read_text(encoding="utf-8")


@cache
def _validator() -> Validator:
    from jsonschema import Draft202012Validator

    return Draft202012Validator(json.loads(schema_text()))


def check_structure(root: YamlNode) -> tuple[YamlNode | None, list[Diagnostic]]:
    """Everything that the schema refuses, and the tree mended so that checking can go on.

    The tree is None if a fault lies where other parts of the spec depend on it.
    """
    found: dict[tuple[object, str], Diagnostic] = {}
    errors = list(_validator().iter_errors(root.plain()))
    while True:
        # Unknown keys go first: one that is misspelt also explains the key that is missing.
        unknown = [error for error in errors if error.validator == "additionalProperties"]
        for finding in (f for error in unknown or errors for f in _findings(error, root)):
            found.setdefault((finding.span, finding.message), finding)
        mendable = unknown or list(filter(_is_apart, errors))
        if not mendable:
            break
        for error in sorted(mendable, key=lambda error: -len(error.absolute_path)):
            root = _mended(root, error)
        errors = list(_validator().iter_errors(root.plain()))

    def order(finding: Diagnostic) -> tuple[object, ...]:
        assert finding.span
        return finding.code != "spec-version", finding.span.line, finding.span.column

    return None if errors else root, sorted(found.values(), key=order)


def _is_apart(error: ValidationError) -> bool:
    path = list(error.absolute_path)
    is_type = path[:1] == ["types"] and error.validator == "enum"
    return is_type or path[:1] in (["doc"], ["test"], ["require"])


def _mended(root: YamlNode, error: ValidationError) -> YamlNode:
    path = list(error.absolute_path)
    if error.validator == "additionalProperties":
        schema: Any = error.schema
        return _edited(root, path, partial(_with_known_keys, known=schema["properties"]))
    if path[0] == "types":
        return _edited(root, path, lambda node: replace(node, value="f32"))
    return replace(root, value={key: node for key, node in root.value.items() if key != path[0]})


def _edited(node: YamlNode, path: list[Any], change: Callable[[YamlNode], YamlNode]) -> YamlNode:
    if not path:
        return change(node)
    value = node.value.copy()
    value[path[0]] = _edited(value[path[0]], path[1:], change)
    return replace(node, value=value)


def _with_known_keys(node: YamlNode, known: Collection[str]) -> YamlNode:
    """An unknown key stands for the absent one that it is close to, or is left out."""
    entries = {key: child for key, child in node.value.items() if key in known}
    for key, child in node.value.items():
        if close := difflib.get_close_matches(key.lower(), known, n=1):
            entries.setdefault(close[0], child)
    return replace(node, value=entries)


def _findings(error: ValidationError, root: YamlNode) -> Iterator[Diagnostic]:
    node = root
    for part in error.absolute_path:
        node = node.value[part]
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error.absolute_path)
    where = f"`{path.removeprefix('.')}`" if path else "a spec"
    schema: Any = error.schema
    expected: Any = error.validator_value
    if "propertyNames" in error.schema_path:
        name = str(error.instance)
        message = f"`{name}` cannot be a key of {where}"
        hint = did_you_mean(name, schema.get("enum", ())) or schema.get("description")
        if pair := re.fullmatch(r"(\w+) ?[=:] ?(.+)", name):
            hint = f"YAML needs a colon and a space after a key: write `{pair[1]}: {pair[2]}`"
        yield Diagnostic("spec-unknown-key", message, node.value[name].key, help=hint)
    elif error.validator == "additionalProperties":
        known = schema["properties"]
        for key in (key for key in node.value if key not in known):
            hint = _HABITS.get(key) or _home_of(key, path)
            hint = hint or suggestion(key, known, "its keys are")
            message = f"{where} has no key `{key}`"
            yield Diagnostic("spec-unknown-key", message, node.value[key].key, help=hint)
    elif error.validator == "required":
        for key in (key for key in expected if key not in node.value):
            hint = schema["properties"][key].get("description")
            message = f"{where} needs the key `{key}`"
            yield Diagnostic("spec-missing-key", message, node.key or node.span, help=hint)
    elif error.validator == "not":
        span = node.key or node.span
        yield Diagnostic("spec-conflict", f"{where} has no place here", span, help=schema["title"])
    elif path == ".version":
        message = f"this release reads specs of version 1, not {_shown(node)}"
        is_later = type(node.value) is int and node.value > 1
        hint = "upgrade Tilery, or write `version: 1`" if is_later else "write `version: 1`"
        yield Diagnostic("spec-version", message, node.span, help=hint)
    else:
        message = f"{where} {_requirement(error)}"
        hint = _value_hint(path, node.value) or schema.get("description")
        if error.validator == "enum":
            meant = str(node.value).rpartition(".")[2]
            hint = suggestion(habits.TYPES.get(meant, meant), expected, "choose from")
        yield Diagnostic("spec-value", f"{message}, but it is {_shown(node)}", node.span, help=hint)


def _home_of(key: str, path: str) -> str | None:
    """A hint for a key that belongs at another level."""
    schema = json.loads(schema_text())
    sections = {"launch": schema["$defs"]["launch"], "test": schema["properties"]["test"]}
    for name, section in sections.items():
        if not path and key in section["properties"]:
            return f"indent it under `{name}:`"
    if path in (".launch", ".test") and key in schema["properties"]:
        return "it is a key of the spec itself, so do not indent it"
    if key.isupper() and path in ("", ".launch"):
        return f"a constant goes in `launch`, as `constants: {{{key}: ...}}`"
    return None


def _value_hint(path: str, value: object) -> str | None:
    section, _, name = path.rpartition(".")
    if isinstance(value, list) and section.endswith(".constants"):
        return (
            f"give one value, and those to try beside it, as `tune: {{space: {{{name}: [...]}}}}`"
        )
    if isinstance(value, list) and section.startswith(".test.cases"):
        return "a case gives sizes by their names in the signature, as in `{M: 3, N: 4}`"
    if isinstance(value, list) and name == "tiles":
        return "give them by the names of the kernel's axes, as in `tiles: {m: 4, n: 256}`"
    if isinstance(value, list) and path == ".types":
        return "list them for each type variable, as in `types: {T: [f32, f16]}`"
    if isinstance(value, str) and path in (".test.reference", ".test.inputs") and "." in value:
        module, _, function = value.rpartition(".")
        if function != "py":
            return f"write `{'numpy' if module == 'np' else module}:{function}`"
    return None


def _requirement(error: ValidationError) -> str:
    expected: Any = error.validator_value
    match error.validator:
        case "type":
            names = [expected] if isinstance(expected, str) else expected
            return "must be " + " or ".join(_KINDS[name] for name in names if name != "null")
        case "minItems":
            return f"must list at least {expected}"
        case "maxItems":
            return f"must list at most {expected}"
        case "minimum":
            return f"must be at least {expected}"
    schema: Any = error.schema
    return f"must be {schema.get('title', 'valid')}"


def _shown(node: YamlNode) -> str:
    if isinstance(node.value, dict):
        return "a mapping"
    if isinstance(node.value, list):
        return f"a list of {len(node.value)}"
    if node.value is None:
        return "empty"
    text = json.dumps(node.value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
