"""The cell magic `%%tile`, which `%load_ext tilery` registers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilery.frontend.recovery import recover
from tilery.runtime.op import load_op
from tilery.runtime.tile_kernels import KernelFile, TileFileKernel
from tilery.specfile.discovery import SPEC_SUFFIXES
from tilery.specfile.origins import Unsaved
from tilery.tools.checking.quick import QuickChecker
from tilery_compiler.diagnostics import CallError, Diagnostic, TileryError


class TileMagic:
    def __init__(self, shell: Any, cls: type[TileFileKernel]) -> None:
        """An explicit kernel becomes a `cls`."""
        self._shell, self._cls = shell, cls
        #: The texts of the cells that were given a name.
        self._named: dict[str, str] = {}

    def run(self, line: str, cell: str) -> None:
        """Defines each kernel of the cell as a variable: an op, if the kernel is declared.

        %%tile              The cell holds `.tile` source.
        %%tile NAME.tile    Later cells can also import it, or name it as a spec's `source`.
        %%tile NAME.yaml    The cell holds a spec, and defines its op.

        No file is written.
        """
        try:
            self._shell.push(self._definitions(line.strip(), cell))
        except TileryError as error:
            # IPython shows these lines in place of a traceback through Tilery.
            shown = "\n".join([str(error), *getattr(error, "__notes__", ())])
            vars(error)["_render_traceback_"] = shown.splitlines
            raise

    def _definitions(self, name: str, cell: str) -> dict[str, object]:
        is_spec = name.lower().endswith(SPEC_SUFFIXES)
        if name and not (is_spec or name.lower().endswith(".tile")):
            message = f"`%%tile` takes the name of a `.tile` file or a spec, not `{name}`"
            hint = "write `%%tile`, `%%tile NAME.tile` or `%%tile NAME.yaml`"
            raise CallError("argument-kind", message, help=hint)
        history = self._shell.history_manager.input_hist_raw
        path = name or f"Cell In[{len(history) - 1}]"
        # Lines count as the notebook shows them, from the top of the cell.
        above, is_found, _ = history[-1].partition("%%tile")
        texts = {**self._named, path: "\n" * (1 + bool(is_found) * above.count("\n")) + cell}
        origin, checker = Unsaved(texts), QuickChecker(Unsaved(texts))
        try:
            if is_spec:
                checker.check_spec(Path(path))
                op = load_op(path, origin)
                defined: dict[str, object] = {op.__name__: op}
            else:
                checker.check_tile_file(Path(path))
                file = KernelFile(path, origin, self._cls)
                defined = {
                    each: getattr(file, each) for each in vars(file)["__tile_file__"].kernels
                }
        except TileryError as error:
            others = [] if is_spec else recover(origin.read(path)).errors
            _add_notes(error, others or checker.findings)
            raise
        if name:
            self._named = texts
        # They may rest on guessed types and constants, so they do not stop the notebook.
        for found in checker.findings:
            print(found.render("warning"), file=sys.stderr)
        return defined


def _add_notes(error: TileryError, findings: Sequence[Diagnostic]) -> None:
    for found in findings:
        if found.span != error.diagnostic.span:
            error.add_note(str(found))
