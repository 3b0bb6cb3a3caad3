"""Evaluates a graph's meaning directly with NumPy. It shares nothing with the scheduler.

scopes.py       blocks of index tuples, and the values of nodes in them
elementwise.py  operators, casts and built-ins
combining.py    how each kind of reduction combines its terms
reductions.py   reductions and scans
loops.py        run-time loops
arrays.py       reads and stores
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from tilery.declared import graph as g
from tilery.declared.oracle import arrays as memory
from tilery.declared.oracle import elementwise, loops, reductions
from tilery.declared.oracle.scopes import NodeScope
from tilery_compiler.diagnostics import KernelError
from tilery_compiler.ir import numerics
from tilery_compiler.ir.core import Number
from tilery_compiler.ir.types import F64, Array, DType

__all__ = ["evaluate"]


def evaluate(graph: g.Graph, arrays: Mapping[str, Array], numbers: Mapping[str, Number]) -> None:
    """Writes the outputs in place, after all reads. `numbers` has the sizes and the scalars."""
    sizes = {f"{name}.shape[{i}]": n for name, x in arrays.items() for i, n in enumerate(x.shape)}
    root = NodeScope(partial(_compute, arrays, {**sizes, **numbers}))
    with np.errstate(all="ignore"):
        for holds, message, span in graph.assertions:
            if not root.value(holds):
                text = f"assertion failed: {message}" if message else "assertion failed"
                raise KernelError("assertion", text, span)
        drafts = {
            array.name: memory.stored(root, array, stores, arrays[array.name])
            for array, stores in graph.outputs.items()
        }
    for name, draft in drafts.items():
        np.copyto(arrays[name], draft.elements, where=draft.is_written)


def _compute(
    arrays: Mapping[str, Array], numbers: Mapping[str, Number], scope: NodeScope, node: g.Node
) -> Array:
    match node:
        case g.Const(dtype, value):
            return _number(value, dtype)
        case g.Scalar(dtype, name):
            return _number(numbers[name], dtype)
        case g.Apply():
            return elementwise.applied(node, [scope.value(each) for each in node.children])
        case g.Read(array, indices):
            elements = memory.local(scope, array) if array.role == "local" else arrays[array.name]
            return memory.read(elements, [scope.value(index) for index in indices])
        case g.Reduce():
            return reductions.reduced(scope, node)
        case g.Scan():
            return reductions.scanned(scope, node)
        case g.Variable():
            return loops.current(scope, node)
        case g.Final():
            return loops.final(scope, node)
    raise AssertionError(f"nothing binds {node}")


def _number(number: Number, dtype: DType) -> Array:
    if dtype.is_float:
        return numerics.cast(np.array(number, np.float64), F64, dtype)
    return np.array(number, dtype.numpy)
