"""The functions of Triton's `libdevice`, composed from the IR's ops, so they run on every target.

docs/reference/libdevice.md lists them with their errors.
"""

from tilery.language.extra.libdevice.arithmetic import *  # noqa: F403
from tilery.language.extra.libdevice.bessel import *  # noqa: F403
from tilery.language.extra.libdevice.directed import *  # noqa: F403
from tilery.language.extra.libdevice.exponential import *  # noqa: F403
from tilery.language.extra.libdevice.integers import *  # noqa: F403
from tilery.language.extra.libdevice.special import *  # noqa: F403
from tilery.language.extra.libdevice.trigonometric import *  # noqa: F403

__all__ = sorted(
    name
    for name, value in globals().items()
    if hasattr(value, "is_builtin") and value.__module__.startswith(__name__)
)
