"""A kernel with all that is needed to run it again, whatever becomes of the generator."""

import zlib
from dataclasses import dataclass, field, fields
from mmap import PAGESIZE

import numpy as np

from support.fuzzing.declared.loops import NAMES
from support.guarded import FILLER, guarded
from tilery_compiler.ir.types import DTYPES

LAYOUTS = ("plain", "transposed", "sliced", "reversed", "padded", "broadcast")


@dataclass(frozen=True)
class Array:
    dtype: str
    #: Formulas of the sizes.
    shape: tuple
    #: "in", "inout", "out", "given" for an `out` array that the caller passes, or "absent".
    role: str = "in"
    #: ("whole", low, high, grain), ("sorted", low, high), ("shuffled",) or ("holes", low, high).
    contents: tuple = ("whole", "-3", "3", 1)
    layout: str = "plain"
    #: Infinities and NaN lie outside a ragged range: the loop over its parent in Python, its
    #: bounds, and the places of the parent, if any, and of the axis in the index.
    poison: tuple = ()
    fill: float = 0
    #: How far an element of an output may be from the oracle's.
    tolerance: float = 0


@dataclass(frozen=True)
class Case:
    #: Its kernel is called `k`.
    source: str
    sizes: dict
    arrays: dict
    scalars: dict
    #: The same as Python, if it is small enough for that.
    loops: str = ""
    tiles: dict = field(default_factory=dict)
    threads: int = 1
    #: Whether arrays start at a guard page. Otherwise they end at one.
    at_start: bool = False
    #: Whether its derived gradient is checked, and not its result.
    is_gradient: bool = False
    #: Whether the scheduler applies the rules that only large arrays repay.
    is_eager: bool = False

    def shape_of(self, name):
        return tuple(eval(size, {}, self.sizes) for size in self.arrays[name].shape)

    def contents(self):
        """Of each array that the caller passes, the same each time."""
        made = {}
        for name, array in self.arrays.items():
            if array.role not in ("out", "absent"):
                made[name] = _contents(name, array, self.shape_of(name), self.sizes)
        for name, x in made.items():
            if self.arrays[name].poison:
                _poison(
                    x, *self.arrays[name].poison, {**NAMES, **self.sizes, **self.scalars, **made}
                )
        return made

    def script(self, target):
        """A program that checks this case. It needs `tests` on Python's path."""
        lines = [f'    source="""\\\n{self.source}""",', "    arrays={"]
        lines += [f"        {name!r}: {_short(array)}," for name, array in self.arrays.items()]
        lines += ["    },", *[f'    loops="""\\\n{self.loops}""",'] * bool(self.loops)]
        others = ("sizes", "scalars", "tiles", "threads", "at_start", "is_gradient", "is_eager")
        lines += [f"    {name}={getattr(self, name)!r}," for name in others]
        return _SCRIPT.format(case="\n".join(lines), target=target)


_SCRIPT = """\
from support.fuzzing.declared.case import Array, Case
from support.fuzzing.declared.checks import check_alone

TARGET = {target!r}
CASE = Case(
{case}
)

if __name__ == "__main__":
    check_alone(CASE, TARGET)
"""


def _short(array):
    given = ((each.name, getattr(array, each.name), each.default) for each in fields(array))
    return f"Array({', '.join(f'{name}={x!r}' for name, x, usual in given if x != usual)})"


def _contents(name, array, shape, sizes):
    rng, (kind, *terms) = np.random.RandomState(zlib.crc32(name.encode())), array.contents
    low, high = (eval(term, {}, sizes) for term in terms[:2]) if terms else (0, 0)
    x = rng.randint(low, max(low, high) + 1, shape)
    if kind == "whole":
        x = x / terms[2]
    elif kind == "sorted":
        x = np.sort(x)
    elif kind == "shuffled":
        x = rng.permutation(x.size) - 1
    elif kind == "holes":
        x = np.where(
            rng.random_sample(shape) < 0.3, rng.choice([np.nan, np.inf, -np.inf], shape), x
        )
    if array.layout == "broadcast" and shape:
        x = np.broadcast_to(x[:1], shape)
    return np.array(x).astype(DTYPES[array.dtype].numpy)


def _poison(x, parents, start, stop, parent_place, place, names):
    name, _, indices = parents.partition(" in ")
    is_inside, along = np.zeros(x.shape, bool), [slice(None)] * x.ndim
    bounds = eval(f"[({name}, {start}, {stop}) for {name} in {indices}]", names)
    for parent, first, last in bounds:
        along[place] = slice(max(first, 0), max(last, 0))
        if parent_place is not None:
            along[parent_place] = slice(max(parent, 0), max(parent + 1, 0))
        is_inside[tuple(along)] = True
    x[~is_inside] = np.resize([np.nan, np.inf, -np.inf], (~is_inside).sum())


def laid_out(x, layout, at_start):
    """A view with the elements of `x`, in guarded memory, and all the bytes between the guards."""
    if not x.ndim or not x.size:
        layout = "plain"
    *rows, last = x.shape or (1,)
    shape, view_of = {
        "plain": (x.shape, lambda whole: whole),
        "transposed": (x.shape[::-1], lambda whole: whole.T),
        "sliced": ((*rows, 2 * last - 1), lambda whole: whole[..., ::2]),
        "reversed": (x.shape, np.flip),
        "padded": ((*rows, last + 3), lambda whole: whole[..., 1:-2]),
        "broadcast": ((1, *x.shape[1:]), lambda whole: whole),
    }[layout]
    filler = np.full(np.prod(shape, dtype=int) * x.itemsize, FILLER, np.uint8)
    whole = guarded(filler, at_start=at_start)
    view = view_of(whole.view(x.dtype).reshape(shape))
    view[...] = x[:1] if layout == "broadcast" else x
    memory = whole.base[PAGESIZE:-PAGESIZE]
    return (np.broadcast_to(view, x.shape) if layout == "broadcast" else view), memory
