"""Checks a spec's `launch.heuristic`, and lets it fill in what the launch leaves open."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilery.frontend.signature import Signature
from tilery.specfile.document import YamlNode
from tilery.specfile.model import Advised, Launch, Tune
from tilery.tiling.heuristic import COMMON_KEYS, KINDS, Heuristic
from tilery_compiler.backend.target import TYPICAL
from tilery_compiler.diagnostics import Diagnostic, suggestion


def heuristic_findings(node: YamlNode) -> Iterator[Diagnostic]:
    """What the schema leaves to say: whether the keys suit the kind."""
    name = node.value["kind"].value
    kind, owner = KINDS[name], f"a `{name}` heuristic"
    for key in (key for key in node.value if key not in (*COMMON_KEYS, *kind.keys)):
        hint = f"its keys are {', '.join((*COMMON_KEYS, *kind.keys))}"
        yield Diagnostic(
            "spec-heuristic", f"{owner} has no `{key}`", node.value[key].key, help=hint
        )
    if (given := node.get("hint")) and given.value not in kind.hints:
        hint = suggestion(given.value, kind.hints, "choose from")
        message = f"{owner} has no hint `{given.value}`"
        yield Diagnostic("spec-heuristic", message, given.span, help=hint)

    counts = {"blocks": range(2, 4) if given and given.value == "square" else kind.blocks}
    if "reduce" in kind.keys:
        counts["reduce"] = range(1, 2)
    for key, allowed in counts.items():
        if (count := len(node.entries(key))) not in allowed:
            needed = " to ".join(dict.fromkeys(map(str, (allowed[0], allowed[-1]))))
            message = f"`{key}` of {owner} must name {needed} of the constants, not {count}"
            hint = f"give each with the size that it is a block of, as in `{key}: {{BLOCK: N}}`"
            yield Diagnostic("spec-heuristic", message, (node.get(key) or node).span, help=hint)

    names = [(n, size.key) for key in ("blocks", "reduce") for n, size in node.entries(key).items()]
    if splits := node.get("splits"):
        names.append((splits.value, splits.span))
    for place, (constant, span) in enumerate(names):
        if constant in dict(names[:place]):
            yield Diagnostic("spec-heuristic", f"the heuristic names `{constant}` twice", span)


def with_heuristic(launch: Launch, heuristic: Heuristic, device: str, op: Signature) -> Launch:
    """`launch` holds what the spec states, which stands."""
    advice, stated = heuristic.advice(TYPICAL[device]), {*launch.constants, *launch.options}
    settings = {name: value for name, value in advice.settings.items() if name not in stated}
    space = {name: values for name, values in advice.space.items() if name not in stated}
    tunes = launch.tune is None and bool(space)
    return replace(
        launch.with_settings(settings),
        grid=launch.grid or heuristic.grid,
        tune=Tune(heuristic.tuning_key(op.sizes), space, advice.conditions)
        if tunes
        else launch.tune,
        require=heuristic.require,
        advised=Advised(heuristic, device, frozenset(settings), tunes),
    )
