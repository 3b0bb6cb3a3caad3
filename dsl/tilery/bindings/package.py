"""Compares a folder with the bindings of some specs, and brings it up to date."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tilery.bindings.interface import check_names
from tilery.bindings.writer import MARK, module_text, package_text
from tilery.files import publish, reason, require_replaceable
from tilery.specfile.model import Spec
from tilery.specfile.origins import Origin
from tilery.specfile.reader import load_spec
from tilery_compiler.diagnostics import CallError, SpecError

#: Without it, mypy does not read the annotations of an installed package.
_TYPED = "py.typed"


def package_files(paths: Sequence[tuple[Path, str | None]]) -> dict[str, str]:
    """Texts by file name. `__init__.py` comes last, so it never imports what is not yet written.

    Each path is that of a spec, or of a `.tile` file with the name of a declared kernel.
    """
    files: dict[str, str] = {}
    specs: dict[str, Spec] = {}
    for path, kernel in paths:
        spec = load_spec(path, None, kernel)
        check_names(spec)
        # Some file systems do not tell cases apart.
        if (earlier := specs.setdefault(spec.name.casefold(), spec)) is not spec:
            message = f"two specs would have the module `_{spec.name}.py`"
            labels = {earlier.span: "the first"} if earlier.span else {}
            hint = "rename one, or give it a package of its own"
            raise SpecError("duplicate-name", message, spec.span, labels=labels, help=hint)
        # Again, for names without the folder.
        load_spec(path.name, origin := Origin(path.parent), kernel)
        files[f"_{spec.name}.py"] = module_text(spec, path.name, origin.texts, kernel)
    names = [spec.name for spec in specs.values()]
    return files | {_TYPED: "", "__init__.py": package_text(names)}


def differences(folder: Path, files: dict[str, str]) -> dict[Path, str]:
    """Each file that is `missing`, `stale` or `obsolete`. Raises if one in the way is not ours."""
    found = {}
    for name, text in files.items():
        if name == _TYPED and os.path.lexists(folder / name):
            continue  # What it holds does not matter, so the user's own will do.
        require_replaceable(path := folder / name, MARK, "tilery bindgen")
        if (present := _text_of(path)) != text:
            found[path] = "missing" if present is None else "stale"
    for path in sorted(folder.glob("_*.py")):
        if path.name not in files and (_text_of(path) or "").startswith(MARK):
            found[path] = "obsolete"
    return found


def update(changes: dict[Path, str], files: dict[str, str]) -> None:
    for path, change in changes.items():
        if change != "obsolete":
            publish(path, files[path.name])
            continue
        try:
            path.unlink()
        except OSError as error:
            raise CallError("unwritable-file", f"cannot remove `{path}`: {reason(error)}") from None


def _text_of(path: Path) -> str | None:
    """With any line ends, since version control may change them."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None
