"""What no NVIDIA GPU can launch."""

from __future__ import annotations

from tilery_compiler.backend import MAX_GRID, Grid
from tilery_compiler.diagnostics import CallError

GRID_LIMITS = (MAX_GRID, 65535, 65535)
#: What a kernel may use without asking for it.
USUAL_SHARED_BYTES = 48 << 10


def check_grid(grid: Grid, cluster: int = 1) -> None:
    limits = (GRID_LIMITS[0] // cluster, *GRID_LIMITS[1:])
    for axis, (size, limit) in enumerate(zip(grid, limits, strict=True)):
        if size > limit:
            message = f"the grid has {size:,} programs along axis {axis}; a GPU takes {limit:,}"
            raise CallError("grid-limit", message, help="make the longest axis the first")
