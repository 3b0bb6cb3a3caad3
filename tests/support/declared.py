"""Evaluates declared kernels on NumPy arguments, by the oracle and without the runtime."""

import numpy as np

from support.tile_kernels import tile
from tilery.arrays.kinds import NUMPY
from tilery.declared.lowering import graph_of
from tilery.declared.oracle import evaluate
from tilery.frontend.specialization import Runtime, Shaped
from tilery.plan.binding import Binding
from tilery.plan.scope import View
from tilery_compiler.ir.types import I64, Pointer


def lowered(text, **given):
    """The graph of the text's last kernel, with its arrays and numbers. Outputs start as zeros."""
    kernel = tile(text)
    signature = kernel.signature
    arrays = {name: x.copy() for name, x in given.items() if isinstance(x, np.ndarray)}
    views = {name: View(name, 0, NUMPY.layout(name, x)) for name, x in arrays.items()}
    binding = Binding(kernel.name, signature, given | views, {})
    binding.settle()
    numbers = {name: binding.size(name) for name in signature.sizes}
    entries = {n: x if n in signature.const_sizes else Runtime(I64) for n, x in numbers.items()}
    entries |= {name: binding.dtype(name) for name in signature.type_variables}
    for parameter in signature.parameters:
        name = parameter.name
        if parameter.kind == "const":
            entries[name] = binding.scope[name]
        elif parameter.kind == "scalar":
            entries[name] = Runtime(binding.dtype(parameter.element))
            numbers[name] = binding.scope[name]
        elif parameter.optional and name not in arrays:
            entries[name] = None
        else:
            dtype, shape = binding.dtype(parameter.element), binding.shape(parameter)
            arrays.setdefault(name, np.zeros(shape, dtype.numpy))
            entries[name] = Shaped(Runtime(Pointer(dtype)), (), ())
    return graph_of(kernel, entries), arrays, numbers


def meaning(text, **given):
    """The array that the kernel writes, or a list if there are several."""
    graph, arrays, numbers = lowered(text, **given)
    evaluate(graph, arrays, numbers)
    results = [arrays[array.name] for array in graph.outputs]
    return results[0] if len(results) == 1 else results
