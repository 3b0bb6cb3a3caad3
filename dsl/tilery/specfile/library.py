"""The specs that come with Tilery."""

from __future__ import annotations

from importlib import resources
from pathlib import Path


def library_specs() -> dict[str, Path]:
    folder = Path(str(resources.files("tilery_specs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
