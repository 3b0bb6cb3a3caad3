"""The `tilery` command. Each subcommand has a file, and imports the compiler only when it runs."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from tilery.cli.bench import bench_command
from tilery.cli.bindgen import bindgen_command
from tilery.cli.cache import cache_command
from tilery.cli.check import check_command
from tilery.cli.compile import compile_command
from tilery.cli.derive import derive_command
from tilery.cli.export import export_command
from tilery.cli.fmt import fmt_command
from tilery.cli.lsp import lsp_command
from tilery.cli.profile import profile_command
from tilery.cli.run import run_command
from tilery.cli.schema import schema_command
from tilery.cli.test import testing_command
from tilery.cli.tune import tune_command
from tilery_compiler.diagnostics import Diagnostic, TileryError
from tilery_compiler.system import HOST

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run_command)
app.command("check")(check_command)
app.command("bindgen")(bindgen_command)
app.command("test")(testing_command)
app.command("compile")(compile_command)
app.command("derive")(derive_command)
app.command("tune")(tune_command)
app.command("bench")(bench_command)
app.command("profile")(profile_command)
app.command("export")(export_command)
app.command("fmt")(fmt_command)
app.command("lsp")(lsp_command)
app.command("schema")(schema_command)
app.command("cache")(cache_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tilery {version('tilery')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Runs and compiles tile kernels. Exit status: 0 fine, 1 failure, 2 wrong usage."""


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Findings quote source, which the locale may not be able to spell.
            is_chosen = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            encoding = None if is_chosen else HOST.redirected_encoding
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        app(arguments, prog_name="tilery")
    except TileryError as error:
        print(error, file=sys.stderr)
        sys.exit(1)
    except MemoryError:
        print(Diagnostic("out-of-memory", "there is not enough memory"), file=sys.stderr)
        sys.exit(1)
