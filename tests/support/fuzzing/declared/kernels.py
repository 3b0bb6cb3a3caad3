"""Whole random kernels, with their arguments.

axes        one to five, with literal, `const` and run-time sizes; triangles, bands and loaded
            bounds, reduced and stored along either axis
values      every reduction and scan, nested and side by side; products, softmaxes and their
            weighted sums; helpers that combine
reads       shifted, strided, reversed, divided, summed and loaded indices, with `else`, `border`
            and `mask`
statements  partial and repeated stores, `+=`, `inout`, local and optional arrays, `for`, `while`
            and `if`
sizes       0 to 3, primes and the neighbours of powers of two, up to 3 million tuples, or 30,000
            on `sim`
launches    1, 2, 3 or 7 threads; given tiles; transposed, sliced, reversed and broadcast arrays
            beside guard pages
schedules   three kernels in ten get the rules that only large arrays repay, at any size

The data are small whole numbers and quarters, and each value has bounds, so it is known which
outputs involve no rounding. Those must be equal. The others get a tolerance from the same bounds,
and no comparison or cast takes a rounded value. Infinities and NaN lie just outside ragged ranges,
except where a sum of products reads them.
"""

import re

from support.fuzzing.declared.axes import declare_axes
from support.fuzzing.declared.case import Array, Case
from support.fuzzing.declared.draft import Draft
from support.fuzzing.declared.expressions import Expressions
from support.fuzzing.declared.reductions import reduction
from support.fuzzing.declared.statements import statement
from support.fuzzing.declared.stores import store, tolerance

#: A process keeps its number of threads, so this many seeds in a row have the same.
SEEDS_OF_A_PROCESS = 25
_THREADS = (2, 1, 3, 2, 7)
_MOST_FOR_LOOPS = 3000


def random_case(seed, most_work=3_000_000, *, is_short=False):
    """A short one has a single store and no other statement, and so compiles sooner."""
    k = Draft(seed, most_work)
    e = Expressions(k, reduction)
    declare_axes(k)
    for _ in range(0 if is_short else k.pick(0, 0, 0, 1, 1, 1, 2, 3)):
        statement(e, depth=2)
    for _ in range(1 if is_short else k.pick(1, 1, 1, 2, 3)):
        store(e)
    for name in k.stored:
        k.change(name, tolerance=tolerance(k, name))
    body = "\n".join(k.text)
    kernel = f"kernel k({', '.join(_parameters(k, body))}) {{\n{body}\n}}\n"
    tiled = k.some(k.axes, 1, 3) if k.chance(0.3) else []
    has_loops = k.count(k.axes) <= _MOST_FOR_LOOPS and max(k.sizes.values(), default=0) <= 600
    return Case(
        "\n\n".join([*k.helpers.values(), kernel]),
        k.sizes,
        k.arrays,
        k.scalars,
        loops="".join(f"{line}\n" for line in k.python) if has_loops else "",
        tiles={axis: k.pick(1, 2, 3, 4, 8, 16, 16, 24, 32, 64) for axis in tiled},
        threads=_THREADS[seed // SEEDS_OF_A_PROCESS % len(_THREADS)],
        at_start=k.chance(0.5),
        is_eager=k.chance(0.3),
    )


def _parameters(k, body):
    """Arrays that went unused are dropped. A size that no input gives gets an array of its own."""
    for name in [
        name for name in k.arrays if not re.search(rf"\b{name}\b", body + "".join(k.python))
    ]:
        del k.arrays[name]
    used = " ".join([body, *k.python, *(str(array) for array in k.arrays.values())])
    k.sizes = {name: n for name, n in k.sizes.items() if re.search(rf"\b{name}\b", used)}
    inputs = [x for name, x in k.arrays.items() if "in" in x.role and name not in k.optional]
    given = {size for array in inputs for size in array.shape}
    for size in k.sizes:
        if size not in given and (size in k.const_sizes or f"{size} + 1" not in given):
            k.arrays[f"like_{size}"] = Array("u8", (size,), contents=("whole", "0", "0", 1))

    def place(name):
        return k.arrays[name].role in ("out", "given"), name in k.optional

    k.arrays = {name: k.arrays[name] for name in sorted(k.arrays, key=place)}
    unmarked, parameters = set(k.const_sizes), []
    has_variable = any(array.dtype == k.usual for array in inputs)
    for name, array in k.arrays.items():
        shape = list(array.shape)
        for index, size in enumerate(shape):
            if size in unmarked and not any(place(name)):
                unmarked.remove(size)
                shape[index] = f"const {size}"
        role = {"inout": "inout ", "out": "out ", "given": "out "}.get(array.role, "")
        dtype = "T" if has_variable and array.dtype == k.usual else array.dtype
        fill = "true" if array.dtype == "bool" else array.fill
        default = " = none" if name in k.optional else f" = {fill}" if array.fill else ""
        parameters.append(f"{role}{name}: {dtype}[{', '.join(shape)}]{default}")
    return [f"alpha: {k.float}", "shift: i32", *parameters]
