"""Functions beyond the core language, under the module names that Triton gives them."""

from tilery.language.extra import libdevice

__all__ = ["libdevice"]
