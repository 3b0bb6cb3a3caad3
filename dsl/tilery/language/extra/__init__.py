"""Functions beyond the core language, under the module names that Triton gives them."""

from tilery.language.extra import cuda, libdevice

__all__ = ["cuda", "libdevice"]
