"""Generated bindings. They call `v1` or `v2`, which stay as they are; the rest writes them."""

import re
from typing import TYPE_CHECKING

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if re.fullmatch(r"v\d+", name) and name not in ("v1", "v2"):
            raise ImportError(
                f"this release reads bindings of versions 1 and 2, not {name[1:]}: "
                "upgrade Tilery, or run `tilery bindgen` again"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
