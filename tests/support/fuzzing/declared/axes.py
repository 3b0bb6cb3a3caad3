"""Declares a kernel's axes: plain ones of awkward lengths, and ragged ones with one parent."""

from dataclasses import dataclass

from support.fuzzing.declared.values import Value

_PRIMES = (5, 7, 11, 13, 23, 37, 53, 97, 199, 389, 769, 1543, 3079, 12289, 49157, 196613, 786433)
_AWKWARD = sorted({*_PRIMES, *(2**power + step for power in range(1, 22) for step in (-1, 0, 1))})


@dataclass(frozen=True)
class Axis:
    name: str
    #: The size of an array that it runs along.
    length: str
    #: The most indices that it has, for one index of its parent.
    count: int
    start: str = "0"
    stop: str = ""
    parent: str = ""
    #: The bounds in Python, if they read arrays.
    loaded: tuple = ()

    @property
    def bounds(self):
        return self.loaded or (self.start, self.stop or self.length)

    @property
    def range(self):
        return "range({}, {})".format(*self.bounds)

    @property
    def is_whole(self):
        return self.bounds == ("0", self.length)

    @property
    def declaration(self):
        stop = self.stop or self.length
        return f"{self.name} " + (
            f"< {stop}" if self.start == "0" else f"in range({self.start}, {stop})"
        )


def value_of(k, name):
    size = k.measure(k.axes[name].length) + 8
    return Value(name, name, "int", size, axes=frozenset([name]))


def declare_axes(k):
    names, room = "ijcmn"[: k.pick(1, 2, 2, 2, 3, 3, 3, 4, 4, 5)], k.work
    for place, name in enumerate(names):
        left = len(names) - place
        most = max(2, room ** min(1, k.rng.uniform(0.4, 1.7) / left if left > 1 else 1))
        parents = [x for x in k.axes.values() if not x.parent]
        is_ragged = parents and k.chance(0.25)
        axis = (
            _ragged(k, name, k.pick(*parents), most, room)
            if is_ragged
            else _plain(k, name, most, room)
        )
        k.axes[name], room = axis, max(1, room / max(1, axis.count))
    k.say("axis " + ", ".join(axis.declaration for axis in k.axes.values()))


def _awkward(k, most):
    if k.chance(0.1):
        return k.pick(0, 1, 1, 2, 3)
    return k.pick(*[n for n in _AWKWARD if n <= most][-4:])


def _plain(k, name, most, room):
    count = _awkward(k, most)
    shared = [size for size, n in k.sizes.items() if most / 8 <= n <= room]
    form = k.weighted(
        {"size": 10, "short": 3, "literal": 1, "const": 2, "shared": 3 * bool(shared)}
    )
    if form in ("short", "literal"):
        count = k.pick(1, 2, 3, 3, 4, 5) if form == "short" else count
        length = str(count)
    else:
        length = k.pick(*shared) if form == "shared" else k.size(count)
        count = k.sizes[length]
        if form == "const":
            k.const_sizes.add(length)
    if k.chance(0.85):
        return Axis(name, length, count)
    start, stop = k.pick(
        ("1", f"{length} - 1"), ("-1", f"{length} + 1"), ("shift", ""), ("0", f"{length} // 2")
    )
    return Axis(name, length, count + 2 * (start == "-1"), start, stop)


def _ragged(k, name, parent, most, room):
    i, length, width = parent.name, parent.length, k.pick(1, 2, 3)
    triangles = [("0", f"{i} + 1"), ("0", i), (i, length), ("0", f"{length} - {i}")]
    triangles += [(f"{i} // 2", f"{i} + shift"), (f"{i} + 1", length)]
    bands = [(f"{i} - {width}", f"{i} + {width + 1}"), (f"maximum(0, {i} - {width})", f"{i} + 1")]
    bands += [(f"{i} // 4 * 4", f"minimum({length}, {i} // 4 * 4 + 4)"), (i, f"{i} + shift")]
    form = k.weighted({"triangle": 4 * (parent.count <= 2 * room), "band": 2, "loaded": 3})
    if form == "triangle":
        return Axis(name, length, k.measure(length) + 4, *k.pick(*triangles), i)
    if form == "band":
        return Axis(name, length, 2 * width + 1, *k.pick(*bands), i)
    count, dtype = _awkward(k, most), k.pick("i32", "i32", "i64")
    if parent.is_whole and k.chance(0.5):
        own = k.size(count * max(1, parent.count) // 4 + 1)
        starts = k.array("b", dtype, [f"{length} + 1"], contents=("sorted", "0", own))
        places = [(starts, i), (starts, f"{i} + 1")]
        # The longest of so many random gaps is far below this.
        count = min(k.sizes[own], 8 * count + 8)
    else:
        own = k.size(count)
        contents = ("whole", "-1", f"{own} + 1", 1)
        places = [
            (k.array("b", dtype, [length], contents=contents), i) for _ in range(k.pick(1, 2))
        ]
        count += 2
    bounds = ["0", *(f"{array}[{index}]" for array, index in places)][-2:]
    python = ["0", *(f"read({array}, ({index},))" for array, index in places)][-2:]
    return Axis(name, own, count, *bounds, i, tuple(python))
