"""Kernels written as IR text, and launches of them on NumPy arrays."""

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilery_compiler.backend import BoundedPointer
from tilery_compiler.diagnostics import Source
from tilery_compiler.ir.parser import parse_function


def kernel(params, body, dialect=None):
    """The first line of `body` is line 3 of `test.ir`."""
    text = f"tilery-ir 2\nkernel k({params}) {{\n{body}\n}}\n"
    return parse_function(Source("test.ir", text), dialect)


def arguments(*values):
    return [
        BoundedPointer(value.ctypes.data, *byte_bounds(value))
        if isinstance(value, np.ndarray)
        else value
        for value in values
    ]
