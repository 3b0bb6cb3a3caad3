"""Indices, and reads of arrays, most of which are made up for their first read."""

from dataclasses import replace

from support.fuzzing.declared.axes import value_of
from support.fuzzing.declared.values import Value, formed, number


def index_along(k, axis, allowed):
    """An index that uses `axis` and perhaps another, and a size for the array to have there."""
    i, length = value_of(k, axis), k.axes[axis].length
    forms = {"plain": 14, "alone": 4, "pair": 2 * (len(allowed) > 1), "loaded": 1.5}
    match k.weighted({**forms, "counter": 3 * bool(k.counters)}):
        case "plain":
            return i, length
        case "counter":
            return formed("{} + {}", i, k.pick(*k.counters)), length
        case "pair":
            form = k.pick("{} + {}", "{} + {} - 1", "{} - {}", "2 * {} + {}", "{} + 2 * {} - 2")
            index = formed(form, i, value_of(k, k.pick(*sorted(allowed - {axis}))))
        case "loaded":
            size = k.size(k.pick(1, 5, 33, k.measure(length)))
            return loaded_index(k, [axis], size), size
        case "alone" if k.chance(0.15):
            return formed(f"({{}} - 1) % {length}", i, python=f"modulo({{}} - 1, {length})"), length
        case "alone":
            shifted = ("{} + 1", "{} - 1", "{} + 2", "{} - 3", "{} + shift", f"{length} - 1 - {{}}")
            divided = ("({} - 1) // 2", "{} % 3", "{} // 2", "{} // 5", "{} // 8 * 8", "{} % 17")
            index = formed(k.pick(*shifted, *shifted, "2 * {}", "3 * {} + 1", *divided), i)
    stretch = 2 if "*" in index.text else 1
    return index, length if k.chance(0.6) else k.size(stretch * k.measure(length) + k.pick(0, 1, 4))


def loaded_index(k, axes, size):
    """Now and then it is just outside."""
    lengths, contents = [k.axes[axis].length for axis in axes], ("whole", "-1", size, 1)
    name = k.array("p", k.pick("i32", "i32", "i64"), lengths, contents=contents)
    return element(name, [value_of(k, axis) for axis in axes], Value("", "", "int", 1))


def element(name, indices, like, keywords=None):
    """`keywords` may have values for `mask` and `border`, and for `other`, which follows `else`."""
    texts, python = [x.text for x in indices], [f"({''.join(x.python + ', ' for x in indices)})"]
    for keyword, x in (keywords or {}).items():
        texts += [f"{keyword}={x.text}"] * (keyword != "other")
        python.append(f"{keyword}={x.python}")
    text = f"{name}[{', '.join(texts)}]"
    if other := (keywords or {}).get("other"):
        text = f"({text} else {other.text})"
    joint = formed("", like, *indices, *(keywords or {}).values())
    python = f"read({name}, {', '.join(python)})"
    return replace(like, text=text, python=python, axes=joint.axes, traits=joint.traits | {name})


def local_element(k, name, indices):
    _, like, has_edges = k.locals[name]
    found = (
        _with_keywords(k, name, indices, like, None) if has_edges else element(name, indices, like)
    )
    return replace(found, python="read_local" + found.python.removeprefix("read"))


def read(k, axes, allowed, kind=None, mask=None):
    """It uses all of `axes`, if an array over them is not too large."""
    axes = k.some(axes, 5, 5)
    while not k.fits(axes):
        axes.pop()
    indices, shape = [], []
    for axis in axes:
        index, size = index_along(k, axis, allowed)
        indices.append(index)
        shape.append(size)
    if not axes and k.counters:
        indices, shape = [k.pick(*k.counters)], [k.size(3)]
    locals_ = [
        name
        for name, (rank, x, _) in k.locals.items()
        if rank == len(indices) and kind in (None, x.kind)
    ]
    if locals_ and k.chance(0.7):
        return local_element(k, k.pick(*locals_), indices)
    known = [name for name, x in k.readable.items() if kind in (None, x.kind)]
    known = [name for name in known if len(k.arrays[name].shape) == len(shape)]
    alike = [name for name in known if k.arrays[name].shape == tuple(shape)]
    if (alike and k.chance(0.5)) or (known and (len(k.arrays) > 10 or k.chance(0.1))):
        name = k.pick(*alike or known)
        return _with_keywords(k, name, indices, k.readable[name], mask)
    if k.chance(0.08):
        place, at = k.rng.randint(0, len(shape)), k.pick(0, 1, 2, -1)
        shape.insert(place, "2")
        indices.insert(place, Value(str(at), str(at % 2 if at < 0 else at), "int", 2))
    name, like = new_input(k, shape, kind)
    if like.kind == "float" and (poison := _poison(k, indices)) and k.chance(0.7):
        k.change(name, poison=poison, layout=k.arrays[name].layout.replace("broadcast", "plain"))
        return element(name, indices, like)
    k.readable[name] = like
    return _with_keywords(k, name, indices, like, mask)


def new_input(k, shape, kind=None):
    """Its name, and a value like its elements."""
    kind = kind or k.weighted({"float": 8, "int": 3, "bool": 0.5})
    floats = [k.usual] * 8 + ["f32", "f16", "bf16"] * (k.float == "f32")
    integers = ["i32", "i32", "i32", "i64", "i8", "u8", "u8", "i16", "u16"]
    dtype = k.pick(*{"float": floats, "int": integers, "bool": ["bool"]}[kind])
    low, high, grain = -3, 3, k.pick(1, 1, 1, 4) if kind == "float" else 1
    if dtype in ("bool", "u8", "u16"):
        low, high = 0, 1 if dtype == "bool" else k.pick(3, 255)
    elif dtype == "i8" and k.chance(0.5):
        low, high = -127, 127
    name = k.array("x", dtype, shape, contents=("whole", str(low), str(high), grain))
    return name, Value("", "", kind, max(1, high / grain), grain)


def _with_keywords(k, name, indices, like, mask):
    keywords = {"mask": mask} if mask else {}
    is_plain = all(index.text in k.axes for index in indices)
    if indices and not mask and k.chance(0.03 if is_plain else 0.35):
        border = f'"{k.pick("clamp", "wrap", "mirror")}"'
        keywords["border"] = Value(border, border, "int", 1)
        indices = [replace(x, python="-1") if x.text == "-1" else x for x in indices]
    elif indices and like.kind != "bool" and k.chance(0.3 if mask or not is_plain else 0.03):
        keywords["other"] = other = number(k.pick(1, -2, *[0.5] * (like.kind == "float")))
        like = replace(like, size=max(like.size, other.size), grain=max(like.grain, other.grain))
    return element(name, indices, like, keywords)


def _poison(k, indices):
    texts = [index.text for index in indices]
    for axis in k.axes.values():
        if axis.parent and axis.name in texts:
            parent = k.axes[axis.parent]
            place = texts.index(parent.name) if parent.name in texts else None
            return f"{parent.name} in {parent.range}", *axis.bounds, place, texts.index(axis.name)
    return ()
