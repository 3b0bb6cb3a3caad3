"""Checks a spec's structure against the JSON Schema, and words what it finds."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any

from tilery.specfile.document import Node
from tilery_compiler.diagnostics import Diagnostic, did_you_mean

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


def schema_text() -> str:
    return (resources.files("tilery_specs") / "kernel.schema.json").read_text(encoding="utf-8")


@cache
def _validator() -> Validator:
    from jsonschema import Draft202012Validator

    return Draft202012Validator(json.loads(schema_text()))


def structure_findings(root: Node) -> list[Diagnostic]:
    """Everything that the schema refuses: unknown keys first, since they explain missing ones."""
    found: dict[tuple[object, str], Diagnostic] = {}
    for error in _validator().iter_errors(root.plain()):
        for finding in _findings(error, root):
            found.setdefault((finding.span, finding.message), finding)

    def order(finding: Diagnostic) -> tuple[object, ...]:
        assert finding.span
        causes = ("spec-version", "spec-unknown-key")
        rank = causes.index(finding.code) if finding.code in causes else len(causes)
        return rank, finding.span.line, finding.span.column

    return sorted(found.values(), key=order)


def _findings(error: ValidationError, root: Node) -> Iterator[Diagnostic]:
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
        yield Diagnostic("spec-unknown-key", message, node.value[name].key, help=hint)
    elif error.validator == "additionalProperties":
        known = schema["properties"]
        for key in (key for key in node.value if key not in known):
            hint = did_you_mean(key, known) or f"its keys are {', '.join(known)}"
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
        yield Diagnostic("spec-version", message, node.span, help="write `version: 1`")
    else:
        message = f"{where} {_requirement(error)}"
        hint = schema.get("description")
        if error.validator == "enum":
            hint = did_you_mean(str(node.value), expected) or f"choose from {', '.join(expected)}"
        yield Diagnostic("spec-value", f"{message}, but it is {_shown(node)}", node.span, help=hint)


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


def _shown(node: Node) -> str:
    if isinstance(node.value, dict):
        return "a mapping"
    if isinstance(node.value, list):
        return f"a list of {len(node.value)}"
    if node.value is None:
        return "empty"
    text = json.dumps(node.value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
