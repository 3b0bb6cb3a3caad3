"""The passes that every target shares."""

from tilery_compiler.ir.core import Function


def optimize(function: Function) -> Function:
    return function
