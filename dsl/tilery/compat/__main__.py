"""`python -m tilery.compat`: runs a script, a module or a command with Tilery as `triton`."""

from __future__ import annotations

import linecache
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from tilery.compat import install

_USAGE = "usage: python -m tilery.compat (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]"


def _refuse(problem: str) -> NoReturn:
    print(f"error: {problem}\n{_USAGE}", file=sys.stderr)
    sys.exit(2)


def main(arguments: list[str]) -> None:
    install()
    # Child processes, such as those of `multiprocessing` and pytest-xdist, get Tilery too.
    folders = [str(Path(__file__).with_name("children")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    sys.path.insert(1, str(folders[0]))
    match arguments:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["-m", module, *rest]:
            if not find_spec(module.partition(".")[0]):
                _refuse(f"there is no module `{module}`")
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            # Kernels are compiled from their source, which they find there.
            linecache.cache["<command>"] = (len(code), None, code.splitlines(True), "<command>")
            exec(compile(code, "<command>", "exec"), {"__name__": "__main__"})
        case [script, *rest] if not script.startswith("-"):
            if not os.path.exists(script):
                _refuse(f"there is no file `{script}`")
            sys.argv, sys.path[0] = [script, *rest], str(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
        case _:
            _refuse("nothing to run")


if __name__ == "__main__":
    main(sys.argv[1:])
