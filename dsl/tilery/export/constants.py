"""Finds the values that a constant such as `next_power_of_2(N)` takes, by trying sizes.

An exported function computes the formula at each call, and runs the kernel for the result.
"""

from __future__ import annotations

import itertools
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilery.export.symbols import PIN_HINT, evaluate
from tilery.frontend.python_kernel import AnyKernel
from tilery_compiler.diagnostics import CallError
from tilery_compiler.targets.cpu.export.terms import Term

MOST_VARIANTS = 64
#: A larger constant is only compiled for the sizes of a test case, or of a tuned call.
LARGEST_CONSTANT = 2**16
_SIZES_TRIED = (0, *(2**n for n in range(21)), *(2**n for n in range(22, 41, 2)))
_MOST_TRIES = 4096


def combinations_of(
    kernel: AnyKernel,
    constants: Mapping[str, Term],
    sizes: Mapping[Term, str],
    known_sizes: Sequence[Mapping[str, Any]],
) -> list[dict[str, Any]]:
    """The values that `constants` take together. They depend on nothing but `sizes`."""
    names = list(sizes.values())
    known = [[s[name] for name in names] for s in known_sizes if all(n in s for n in names)]
    found: dict[str, dict[str, Any]] = {}
    pending = deque([*known, *_tries(len(sizes))])
    for place in itertools.count():
        if not pending or len(found) > MOST_VARIANTS:
            break
        numbers = pending.popleft()
        inputs = dict(zip(sizes, numbers, strict=True))
        try:
            values = {name: evaluate(term, inputs) for name, term in constants.items()}
        except (ArithmeticError, TypeError, ValueError):
            continue
        is_small = all(abs(value) <= LARGEST_CONSTANT for value in values.values())
        if repr(values) not in found and (is_small or place < len(known)):
            found[repr(values)] = values
            # Random tries miss the rare combinations, which border on others.
            pending += _neighbours(numbers)
    if len(found) > MOST_VARIANTS:
        message = (
            f"the constants of `{kernel.name}` ({', '.join(constants)}) depend on "
            f"{', '.join(names)} in more than {MOST_VARIANTS} ways"
        )
        raise CallError("too-many-variants", message, kernel.span, help=PIN_HINT)
    return list(found.values())


def _tries(count: int) -> Iterator[Sequence[int]]:
    if len(_SIZES_TRIED) ** count <= _MOST_TRIES:
        return itertools.product(_SIZES_TRIED, repeat=count)
    rng = random.Random(0)
    return (rng.choices(_SIZES_TRIED, k=count) for _ in range(_MOST_TRIES))


def _neighbours(sizes: Sequence[int]) -> Iterator[Sequence[int]]:
    for place, size in itertools.product(range(len(sizes)), _SIZES_TRIED):
        yield [*sizes[:place], size, *sizes[place + 1 :]]
