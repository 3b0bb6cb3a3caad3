"""What a kernel's variants assume about a launch's arrays. A call runs the first that holds.

A call from Python is specialised on the arrays that it has. An export must choose beforehand.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilery.arrays.layout import Layout
from tilery.export.overlap import Placed
from tilery.plan.specializer import LARGEST_INDEX
from tilery_compiler.ir.core import Promise
from tilery_compiler.terms import Term, all_of, equal

#: The bytes of a GPU's widest access, and what TMA needs addresses and strides to be multiples of.
_VECTOR = 16


@dataclass(frozen=True)
class Form:
    promises: Mapping[Term, Promise] = field(default_factory=dict)
    #: By the name of their array, the addresses that are multiples of `_VECTOR`.
    aligned: Mapping[str, Any] = field(default_factory=dict)

    @property
    def holds(self) -> Any:
        tests = [equal(address % _VECTOR, 0) for address in self.aligned.values()]
        for term, promise in self.promises.items():
            assert promise.low is not None and promise.high is not None
            tests += [term >= promise.low, term <= promise.high]
            tests += [equal(term % promise.multiple_of, 0)] * (promise.multiple_of > 1)
        return all_of(tests)


def forms_of(
    arrays: Mapping[str, Placed],
    arguments: Collection[object],
    typical: Callable[[Any], Any],
    *,
    uses_divisibility: bool,
) -> list[Form]:
    """From the fastest to one that assumes nothing. Only terms among `arguments` are promised."""

    def promised(numbers: Any, promise: Promise) -> dict[Term, Promise]:
        return {n: promise for n in numbers if isinstance(n, Term) and n in arguments}

    layouts = [array.layout for array in arrays.values()]
    ones = promised((n for each in layouts for n in each.strides[-1:]), Promise(low=1, high=1))
    if not uses_divisibility:
        return [Form(ones), Form()] if ones else [Form()]

    numbers = (n for each in layouts for n in (*each.shape, *each.strides))
    indices = promised(numbers, Promise(low=0, high=LARGEST_INDEX))
    in_vectors, multiples = _with_whole_vectors(arrays, typical), dict[Term, Promise]()
    # Narrow elements come last, since a size that arrays share must suit their longer vectors.
    for _, layout in sorted(in_vectors.values(), key=lambda array: -array.layout.dtype.size):
        whole = Promise(_VECTOR // layout.dtype.size, 0, LARGEST_INDEX)
        multiples |= promised((layout.shape[-1], *layout.strides[:-1]), whole)
    addresses = {name: array.address for name, array in in_vectors.items()}
    forms = [Form(indices | multiples | ones, addresses), Form(indices | ones), Form()]
    return [form for place, form in enumerate(forms) if form not in forms[:place]]


def _with_whole_vectors(
    arrays: Mapping[str, Placed], typical: Callable[[Any], Any]
) -> dict[str, Placed]:
    """The arrays whose rows the fastest variant takes to be whole vectors.

    These have the most axes, or rows as long as those have. So an odd number of rows, which is the
    length of a vector of their statistics, does not slow a matrix down.
    """

    def may_be_whole(layout: Layout) -> bool:
        length = layout.shape[-1] * layout.dtype.size
        return typical(length) >= _VECTOR if isinstance(length, Term) else length % _VECTOR == 0

    able = {n: a for n, a in arrays.items() if a.layout.shape and may_be_whole(a.layout)}
    shapes = [array.layout.shape for array in able.values()]
    lengths = {shape[-1] for shape in shapes if len(shape) == max(map(len, shapes))}
    return {name: array for name, array in able.items() if array.layout.shape[-1] in lengths}
