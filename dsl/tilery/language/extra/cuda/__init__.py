"""What is portable of Triton's `extra.cuda`."""

from __future__ import annotations

from tilery.language.context import builtin
from tilery.language.extra import libdevice

__all__ = ["gdc_launch_dependents", "gdc_wait", "libdevice"]


@builtin
def gdc_wait() -> None:
    """Waits for the launch before this one, which has always finished: launches never overlap."""


@builtin
def gdc_launch_dependents() -> None:
    """Lets the next launch start early. It need not, and does not."""
