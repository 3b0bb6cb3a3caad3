"""Until its users import `tilery.arrays.tracing`."""

from tilery.arrays.tracing import is_tracing, needs_pytorch

__all__ = ["is_tracing", "needs_pytorch"]
