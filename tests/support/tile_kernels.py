"""Lowers kernels of either language for NumPy arguments and runs them, without the runtime."""

import linecache
import textwrap

import numpy as np

import tilery.language as tl
from support.ir_text import arguments
from tilery.frontend.lowering import lower
from tilery.frontend.python_source import PythonFunction
from tilery.frontend.specialization import Runtime, Shaped
from tilery.frontend.tile_file import TileKernel, load_tile_text
from tilery.plan.options import as_options
from tilery_compiler.driver import Compilation
from tilery_compiler.ir.types import DTYPES, I64, Pointer
from tilery_compiler.ir.verifier import verify

_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}


def tile(text):
    """The last kernel of a `.tile` text."""
    return [*load_tile_text(textwrap.dedent(text), "test.tile").kernels.values()][-1]


def python_cell(text):
    """Runs Python as a notebook does, and gives what it defines."""
    text, name = textwrap.dedent(text), f"<cell {hash(text)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope = {"tl": tl, "jit": PythonFunction}
    exec(compile(text, name, "exec"), scope)
    return scope


def lowered(kernel, *, debug=False, **given):
    """The verified IR and its arguments.

    An array is shaped if the kernel declares it so, and otherwise a pointer. A NumPy scalar is a
    run-time value, and anything else a compile-time one.
    """
    kernel = tile(kernel) if isinstance(kernel, str) else kernel
    declared = kernel.signature.by_name if isinstance(kernel, TileKernel) else {}
    entries, values = {}, []
    for name, value in given.items():
        if isinstance(value, np.generic):
            entries[name] = Runtime(_BY_NUMPY[value.dtype])
            values.append(value.item())
        elif isinstance(value, np.ndarray):
            entries[name] = Runtime(Pointer(_BY_NUMPY[value.dtype]))
            values.append(value)
            if name in declared and declared[name].kind == "array":
                axes = (Runtime(I64),) * value.ndim
                named = [a.name if a.name in given else None for a in declared[name].shape]
                named = named if len(named) == value.ndim else [None] * value.ndim
                entries[name] = Shaped(entries[name], tuple(n or axes[0] for n in named), axes)
                values += [size for size, n in zip(value.shape, named, strict=True) if not n]
                values += [step // value.itemsize for step in value.strides]
        else:
            entries[name] = value
    function = lower(kernel, entries, debug=debug, dot_precision=as_options({}).dot_precision)
    verify(function)
    return function, arguments(*values)


def run(kernel, grid=(1,), *, target="interpreter", debug=False, **given):
    function, values = lowered(kernel, debug=debug, **given)
    Compilation(target, {"tile": function}).executable.launch((*grid, 1, 1)[:3], values)
    return function


def compute(expression, helpers="", **inputs):
    """The value of a `.tile` expression, in its own type. Arrays come in as whole tiles."""
    arrays = {name: np.array(value, order="C") for name, value in inputs.items()}
    lanes = "fn lanes(shape) {\n if len(shape) == 0 { return 0 }\n const n = count(shape)\n"
    lanes += "return reshape(arange(n), shape) }\n"
    lanes += "fn count(s) { if len(s) == 0 { return 1 }\n return s[0] * count(s[1:]) }\n"
    loads = "".join(f"{n} = load({n} + lanes({a.shape}))\n" for n, a in arrays.items())
    pointers = "".join(f"{name}: *T{name}, " for name in arrays)
    kernel = tile(
        f"{lanes}{helpers}\nkernel k({pointers}to: *R) {{\n{loads}result = {expression}\n"
        "if to is none { print('', result) } else { store(to + lanes(result.shape), result) }\n}"
    )
    (found,) = lowered(kernel, **arrays, to=None)[0].body.ops[-1].args
    result = np.zeros(found.shape, found.dtype.numpy)
    run(kernel, **arrays, to=result)
    return result


def assert_same(actual, expected):
    """Equal in shape, type and value."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind not in "biu":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
