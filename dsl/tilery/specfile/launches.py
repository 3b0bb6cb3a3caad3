"""Checks what the schema cannot: which keys of `launch` a kernel takes depends on its kind."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tilery.arrays.values import as_tile_size
from tilery.specfile.document import YamlNode
from tilery.specfile.model import DEVICES, Step
from tilery_compiler.diagnostics import CallError, Diagnostic


def launch_of(step: YamlNode) -> YamlNode:
    """The `launch` of a spec or of a step, which may be left out."""
    return YamlNode(step.entries("launch"), (step.get("launch") or step).span)


def launch_findings(step: Step, node: YamlNode) -> Iterator[Diagnostic]:
    launch, name = launch_of(node), step.kernel.name
    sections = [launch, *(YamlNode(launch.entries(device), launch.span) for device in DEVICES)]
    if step.is_declared:
        refused = ["grid", "heuristic"]
        reason = f"`{name}` is a declared kernel, so its grid is chosen for it"
        hint = f"to steer that, give sizes by axis, as in `tiles: {{{next(iter(step.axes))}: 64}}`"
        yield from _bad_tiles(step)
    else:
        refused, reason = ["tiles"], f"`{name}` has no `axis` statement"
        hint = "an explicit kernel takes a `grid`, and its block sizes as `constants`"
    misplaced = [(key, found) for s in sections for key in refused if (found := s.get(key))]
    for key, found in misplaced:
        message = f"`{key}` has no place here: {reason}"
        yield Diagnostic("spec-conflict", message, found.key, help=hint)
    if not (step.is_declared or misplaced):
        yield from _missing(node, sections)
        yield from _tuples_as_grids(step)


def _missing(node: YamlNode, sections: list[YamlNode]) -> Iterator[Diagnostic]:
    """What an explicit kernel cannot do without."""
    if (launch := node.get("launch")) is None:
        message = f"{'a spec' if node.get('source') else 'this step'} needs the key `launch`"
        hint = "`launch` gives the grid and the constants. A kernel with an `axis` needs none."
        yield Diagnostic("spec-missing-key", message, node.span, help=hint)
    elif not (sections[0].get("grid") or sections[0].get("heuristic")):
        hint = "Give a `grid`, or a `heuristic` that chooses one."
        yield Diagnostic("spec-missing-key", "`launch` needs the key `grid`", launch.key, help=hint)
    for tune in filter(None, (section.get("tune") for section in sections)):
        if tune.get("space") is None:
            hint = "give the values to try for each constant, as in `space: {BLOCK: [256, 1024]}`"
            message = "`tune` needs the key `space`"
            yield Diagnostic("spec-missing-key", message, tune.key, help=hint)


def _tuples_as_grids(step: Step) -> Iterator[Diagnostic]:
    sizes = {size.span: size for launch in step.launches.values() for size in launch.grid}
    for span, size in sizes.items():
        if isinstance(size.term, tuple) or getattr(size.term, "operator", None) == "tuple":
            items = re.sub(r"^\((.*?),?\)$", r"\1", size.text)
            hint = f"a grid is a list: write `[{items}]`"
            yield Diagnostic("spec-value", "an axis of the grid cannot be a tuple", span, help=hint)


def _bad_tiles(step: Step) -> Iterator[Diagnostic]:
    """Those that use no name. The others are checked at each call."""
    for launch in step.launches.values():
        space = launch.tune.space if launch.tune else {}
        offered = ((axis, size) for axis in step.axes for size in space.get(axis, ()))
        for axis, size in (*launch.tiles.items(), *offered):
            try:
                if not (size.names or size.functions):
                    as_tile_size(axis, size.evaluate({}), size.span)
            except CallError as error:
                yield error.diagnostic
