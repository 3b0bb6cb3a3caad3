"""What Tilery has because Triton has it: `jit` and its hooks, `compile`, type strings and settings.

`install` makes `import triton` give Tilery, whether or not Triton is installed.
"""

from __future__ import annotations

import atexit
import sys

__all__ = ["install", "uninstall"]

#: The modules of an installed Triton that had been imported before `install`.
_displaced: dict[str, object] = {}


def install() -> None:
    """From now on `triton` is Tilery. Modules that have already imported Triton keep it."""
    from tilery.compat.finder import FINDER  # It is slow to import, and `jit` does not need it.

    if FINDER not in sys.meta_path:
        _displaced.update(_forget_triton())
        sys.meta_path.insert(0, FINDER)


def uninstall() -> None:
    """Undoes `install`, for modules that are imported from now on."""
    from tilery.compat.finder import FINDER

    if FINDER in sys.meta_path:
        sys.meta_path.remove(FINDER)
        _forget_triton()
        sys.modules.update(_displaced)  # type: ignore[arg-type]
        _displaced.clear()


@atexit.register
def _restore_displaced() -> None:
    """Python must find a displaced Triton to unload it, or its extension reports leaks."""
    if _displaced:
        uninstall()


def _forget_triton() -> dict[str, object]:
    names = [name for name in sys.modules if name.partition(".")[0] == "triton"]
    return {name: sys.modules.pop(name) for name in names}
