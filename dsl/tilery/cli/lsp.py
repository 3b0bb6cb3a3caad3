"""`tilery lsp`."""

from __future__ import annotations

import importlib.util
from typing import Annotated

import typer

from tilery.cli import arguments


def lsp_command(
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help="Compile for this target. Repeatable. [default: cpu]"),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Report a claim that cannot be proved.")
    ] = False,
) -> None:
    """Run the language server for .tile files and specs, over standard input and output."""
    if not importlib.util.find_spec("pygls"):
        raise arguments.usage_error("the language server needs pygls", "install `tilery[lsp]`")
    from tilery.lsp.server import serve

    chosen = [arguments.chosen_target(name) for name in targets or ["cpu"]]
    if not serve(chosen, is_strict=strict):
        raise typer.Exit(1)
