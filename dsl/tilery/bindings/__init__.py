"""Generated bindings. `v1` is what they call, and stays as it is; the rest writes them."""

import re
from typing import TYPE_CHECKING

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if re.fullmatch(r"v\d+", name) and name != "v1":
            raise ImportError(
                f"this release reads bindings of version 1, not {name[1:]}: "
                "upgrade Tilery, or run `tilery bindgen` again"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
