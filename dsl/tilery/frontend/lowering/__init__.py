"""The one lowering, from the syntax tree of either language to tile IR.

It runs the kernel's source at compile time. Compile-time values are plain Python values; run-time
ones are `tensor`s, and an operation on those appends ops through `tilery.language`, which alone
decides types and shapes. What is here decides scopes and control flow.
"""

from tilery.frontend.lowering.kernel import lower

__all__ = ["lower"]
