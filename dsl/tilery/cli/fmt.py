"""`tilery fmt`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilery.cli import arguments
from tilery_compiler.diagnostics import TileryError


def fmt_command(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", exists=True, help=".tile files, and folders.")
    ],
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing; fail if a file would change.")
    ] = False,
) -> None:
    """Format .tile files in place."""
    from tilery.files import files_under

    for path in paths:
        if not path.is_dir() and path.suffix.lower() != ".tile":
            raise arguments.usage_error(f"`{path}` is not a .tile file")
    files, changed, failed = files_under(paths, (".tile",)), 0, 0
    for path in files:
        try:
            if _format_file(path, check):
                print(f"{'would format' if check else 'formatted'} {path}")
                changed += 1
        except TileryError as error:
            print(error, file=sys.stderr)
            failed += 1
    print(f"{arguments.counted(len(files) - changed - failed, 'file')} already formatted")
    if failed or (check and changed):
        raise typer.Exit(1)


def _format_file(path: Path, check: bool) -> bool:
    """Whether the file needed it. Its encoding and its line ends stay as they are."""
    from tilery.files import publish
    from tilery.frontend.formatting import format_source
    from tilery.frontend.sources import read_source

    source = read_source(path)
    text = format_source(source)
    is_changed = text != source.text
    if is_changed and not check:
        data = path.read_bytes()
        encoding: str = json.detect_encoding(data)
        if "\r\n" in data.decode(encoding):
            text = text.replace("\n", "\r\n")
        if not data.startswith("".encode(encoding)):  # Python would write a little-endian mark.
            text, encoding = f"\ufeff{text}", f"{encoding}-be"
        publish(path, text.encode(encoding))
    return is_changed
