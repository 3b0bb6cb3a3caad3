"""Stores, and the outputs that they make up."""

from dataclasses import replace

from support.fuzzing.declared.axes import value_of
from support.fuzzing.declared.expressions import converted
from support.fuzzing.declared.reads import element, index_along, loaded_index
from support.fuzzing.declared.reductions import reduction
from support.fuzzing.declared.values import (
    EXACT,
    Value,
    added,
    formed,
    number,
    rounded,
    steps_of_sum,
    tamed,
)

_NARROW_EPSILONS = {"f16": 2**-10, "bf16": 2**-7, "f32": 2**-23}


def store_axes(k, choices=None):
    """In any order, with the axes of the conditions. Mostly, children have their parents."""
    choices = sorted(k.axes.keys() if choices is None else choices)
    axes = k.some(choices, 0 if k.chance(0.12) else 1, max(1, len(choices) - k.pick(0, 1, 1)))
    if k.chance(0.8):
        axes = k.some(k.with_parents(axes), 5, 5)
    axes = [*k.some(k.masked_axes, 5, 5), *(axis for axis in axes if axis not in k.masked_axes)]
    while not k.fits(axes) and len(axes) > len(k.masked_axes):
        axes.pop()
    return axes


def distinct_places(k, axes, is_simple=False):
    """Indices that differ for all tuples of the axes, and a shape that about holds them."""
    indices, shape, pending = [], [], list(axes)
    while pending:
        axis = k.axes[pending.pop(0)]
        i, length = value_of(k, axis.name), axis.length
        forms = {"plain": 16, "shifted": 3, "strided": 1, "reversed": 1}
        if not is_simple:
            can_join = bool(pending) and k.axes[pending[0]].is_whole
            forms |= {"split": 0.7, "joined": 2 * can_join, "shuffled": 0.7 * axis.is_whole}
        match k.weighted(forms):
            case "plain":
                places = [(i, length)]
            case "shifted":
                places = [
                    (formed(k.pick("{} + 1", "{} + 2", "{} - 1"), i), length + k.pick("", " + 2"))
                ]
            case "strided":
                places = [(formed(k.pick("2 * {}", "2 * {} + 1"), i), f"2 * {length}")]
            case "reversed":
                places = [(formed(f"{length} - 1 - {{}}", i), length)]
            case "split":
                places = [(formed("{} // 3", i), f"{length} // 3 + 1"), (formed("{} % 3", i), "3")]
            case "joined":
                inner = k.axes[pending.pop(0)]
                joined = formed(f"{{}} * {inner.length} + {{}}", i, value_of(k, inner.name))
                places = [(joined, f"{length} * {inner.length}")]
            case "shuffled":
                name = k.array("p", "i32", [length], contents=("shuffled",))
                places = [(element(name, [i], number(1)), length)]
        indices += [index for index, _ in places]
        shape += [size for _, size in places]
    if k.chance(0.4 if k.counters else 0.06) and not is_simple:
        place = k.rng.randint(0, len(shape))
        indices.insert(place, k.pick(*k.counters or [number(0), number(1)]))
        shape.insert(place, "3")
    return indices, shape


def _any_places(k, axes):
    """Indices for `+=`, which may meet."""
    places = [index_along(k, axis, frozenset(axes)) for axis in k.some(axes, 0, 2)]
    if k.chance(0.4) and (along := k.some(axes, 1, 2)) and k.fits(along):
        size = k.size(k.pick(1, 4, 17, 300))
        places = [(loaded_index(k, along, size), size), *places[:1]]
    if not k.fits(set().union(*(index.axes for index, _ in places))):
        places = places[:1]
    return [index for index, _ in places], [size for _, size in places]


def emit(k, name, indices, value, mask=None, adds=False):
    conditions = [*k.conditions, *[mask] * bool(mask)]
    axes = k.with_parents(formed("", value, *indices, *conditions).axes)
    written = ", ".join(
        [x.text for x in indices] + [f"mask={mask.text}" for _ in range(bool(mask))]
    )
    clauses = k.loops_over(axes) or " for _ in [0]"
    clauses += "".join(f" if {each.python}" for each in conditions)
    terms = f"[(({''.join(x.python + ', ' for x in indices)}), {value.typed}){clauses}], {adds}"
    python = (
        f"write(new_{name}, {terms})" if name in k.arrays else f"{name} = written({name}, {terms})"
    )
    k.say(f"{name}[{written}] {'+=' if adds else '='} {value.text}", python)


def stored_value(e, allowed, exact, may_be_infinite=False):
    k, depth = e.k, e.k.pick(1, 1, 2, 2, 3)
    if k.chance(0.4) and (
        value := reduction(e, allowed, depth - 1, exact or k.is_exact, may_be_infinite)
    ):
        return value
    value = e.any(allowed, depth, exact)
    # What the statements before have made should not go to waste.
    unused = [x for x in k.named if x.axes <= allowed and not (exact and x.error)]
    return added(value, tamed(unused[-1]), k.epsilon) if unused and k.chance(0.7) else value


def terms_of(e, axes, exact):
    """For `+=`: a value, and one with the bounds of its sums. Children come with their parents."""
    k, count = e.k, e.k.count(axes) * e.k.trips
    x = tamed(e.covering(tamed(stored_value(e, axes, exact)), axes), max(1, EXACT // 64 // count))
    k.note_sum(x)
    sums = replace(x, size=x.size * count, error=x.error * count)
    return x, rounded(sums, k.epsilon, steps_of_sum(count))


def store(e):
    """To a new output, an earlier one, or an input, which becomes `inout`."""
    k, adds = e.k, e.k.chance(0.2)
    axes = store_axes(k)
    axes = sorted(k.with_parents([*axes, *k.some(k.axes, 0, 2)])) if adds else axes
    indices, shape = _any_places(k, axes) if adds else distinct_places(k, axes)
    allowed = frozenset(axes)
    mask = e.condition(allowed) if indices and k.chance(0.12) else None
    earlier = [name for name in k.stored if len(k.arrays[name].shape) == len(shape)]
    earlier = [name for name in earlier if not adds or _can_add(k, name)]
    name = k.pick(*earlier) if earlier and k.chance(0.5) else None
    is_integer = bool(name) and "f" not in k.arrays[name].dtype
    if adds:
        value, bounds = terms_of(e, allowed, is_integer)
        if is_integer and value.kind == "float":
            value = converted(k, value, "i32")
    else:
        value = bounds = stored_value(e, allowed, is_integer, may_be_infinite=not name)
    name = name or _inout(k, shape, bounds, adds) or _new_output(k, shape, bounds, adds)
    held = k.stored[name]
    held = added(held, bounds, k.epsilon) if adds else formed("", held, bounds)
    if adds and held.error:
        held = rounded(held, k.epsilon, steps_of_sum(k.count(axes) * k.trips))
    k.stored[name] = held
    emit(k, name, indices, value, mask, adds)


def _can_add(k, name):
    """Whether the sums of several stores come out the same, however often they are rounded."""
    is_wide = k.arrays[name].dtype in (k.float, "i32", "i64")
    return is_wide and "unbounded" not in k.stored[name].traits and k.stored[name].size < 2**20


def _inout(k, shape, value, adds):
    for name, like in k.readable.items():
        array = k.arrays[name]
        is_alike = array.role == "in" and len(array.shape) == len(shape) and name not in k.optional
        takes = like.kind == "float" or not (value.error or "unbounded" in value.traits)
        if adds:
            takes = array.dtype == k.float or (array.dtype == "i32" and value.kind != "float")
        if is_alike and takes and k.chance(0.3 if array.shape == tuple(shape) else 0.04):
            k.change(name, role="inout", layout=array.layout.replace("broadcast", "plain"))
            k.stored[name] = like
            return name
    return None


def _new_output(k, shape, value, adds):
    types = [k.float] * 6 + [k.usual] * 2 * (not adds or k.trips == 1)
    if not value.error and "unbounded" not in value.traits:
        if value.kind != "float":
            types += ["i32", "i64"] * 4
        if not adds:
            types += ["i32", "u8", "i16", "bool"]
    dtype, fill = k.pick(*types), k.pick(0, 0, 0, 1)
    fill *= 1 if dtype == "bool" else 7
    name = k.array("y", dtype, shape, role=k.pick("out", "given", "given"), fill=fill)
    k.stored[name] = Value("", "", "float" if "f" in dtype else "int", 7)
    return name


def tolerance(k, name):
    held = k.stored[name]
    last_place = _NARROW_EPSILONS.get(k.arrays[name].dtype, 0)
    return held.error and held.error + last_place * (held.size + 2**-14)
