"""`tilery cache`."""

from __future__ import annotations

from typing import Annotated

import typer

from tilery_compiler.cache import current_cache


def cache_command(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False,
) -> None:
    """Show or clear the cache of compiled kernels."""
    cache = current_cache()
    if clear:
        cache.clear()
    sizes = [entry.size for entry in cache.entries()]
    print(f"folder   {cache.folder}")
    print(f"entries  {len(sizes):,}")
    print(f"size     {sum(sizes) / 2**20:,.1f} of {cache.limit >> 20:,} MB")
