"""The files that `tilery tune` writes beside a spec: `matmul.cpu-znver3.tuned.json`.

An entry only names values of the spec's own `tune.space`, by their text. So a tuning file can
choose nothing that the spec's author did not offer, and changing the space retires its entries.
A declared kernel with no space offers any size for the tiles and options that its spec leaves open.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path, PurePath

from tilery.specfile.model import Winner
from tilery.specfile.origins import Origin
from tilery_compiler.diagnostics import Source, Span, SpecError

VERSION = 1
_SUFFIX = ".tuned.json"
_FIELDS = {"step": int, "types": dict, "key": dict, "settings": dict, "sizes": dict}


def tuned_as(path: Path, kernel: str | None) -> Path:
    """A kernel alone is tuned as if it had a spec: `norms.layer_norm.cpu-znver3.tuned.json`."""
    return path if kernel is None else path.with_name(f"{path.stem}.{kernel}.yaml")


def tuning_path(spec_path: Path, model: str) -> Path:
    return spec_path.with_name(f"{spec_path.stem}.{model}{_SUFFIX}")


def tuning_sources(spec_path: PurePath, origin: Origin) -> Iterator[tuple[str, Source]]:
    """Each tuning file of a spec, with the model of device that it is for."""
    pattern = re.compile(rf"{re.escape(spec_path.stem)}\.([\w-]+){re.escape(_SUFFIX)}")
    for name in origin.names_in(spec_path.parent):
        if found := pattern.fullmatch(name):
            yield found[1], origin.read(spec_path.with_name(name), None, SpecError)


def parse_tuning(source: Source) -> tuple[Winner, ...]:
    span, hint = Span(source, 1, 1), "delete it, and run `tilery tune` again"
    try:
        document = json.loads(source.text)
        if (version := document["version"]) != VERSION:
            message = f"this release reads tuning files of version {VERSION}, not {version}"
            raise SpecError("tuning-version", message, span, help=f"upgrade Tilery; or {hint}")
        return tuple(map(_winner, document["entries"]))
    except json.JSONDecodeError as error:
        span = Span(source, error.lineno, error.colno)
    except (KeyError, RecursionError, TypeError, ValueError):
        pass
    raise SpecError("tuning-damaged", "this tuning file is damaged", span, help=hint)


def _winner(entry: dict[str, object]) -> Winner:
    if not all(isinstance(entry[name], kind) for name, kind in _FIELDS.items()):
        raise TypeError
    winner = Winner(**{name: entry[name] for name in _FIELDS})  # type: ignore[arg-type]
    if not all(type(size) is int and size >= 0 for size in winner.sizes.values()):
        raise TypeError
    return winner


def tuning_text(winners: Iterable[Winner]) -> str:
    """One entry a line, in a fixed order, so that changes are easy to review."""
    lines = sorted(f"    {json.dumps(asdict(winner), ensure_ascii=False)}" for winner in winners)
    entries = ",\n".join(lines)
    return f'{{\n  "version": {VERSION},\n  "entries": [\n{entries}\n  ]\n}}\n'
