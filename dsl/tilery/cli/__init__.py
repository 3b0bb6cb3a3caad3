"""The `tilery` command. Each subcommand has a file, and imports the compiler only when it runs."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Sequence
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
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run_command,
    "check": check_command,
    "bindgen": bindgen_command,
    "test": testing_command,
    "compile": compile_command,
    "derive": derive_command,
    "tune": tune_command,
    "bench": bench_command,
    "profile": profile_command,
    "export": export_command,
    "fmt": fmt_command,
    "lsp": lsp_command,
    "schema": schema_command,
    "cache": cache_command,
}
for _name, _command in _COMMANDS.items():
    # Without `short_help`, the list of commands cuts each description off at the line's end.
    app.command(_name, short_help=_command.__doc__)(_command)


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
