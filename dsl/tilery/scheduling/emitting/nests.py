"""Writes the loops over a kernel's axes, and the scans that run along them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

from tilery.declared.affine import affine
from tilery.declared.graph import (
    ZERO,
    Apply,
    Axis,
    Node,
    Scan,
    all_of,
    apply,
    axes_of,
    const,
    replace_part,
    substituted,
    walk,
)
from tilery.scheduling.emitting.monoids import Monoid, monoid_of
from tilery.scheduling.emitting.values import Carried, Values
from tilery.scheduling.facts import formula
from tilery.scheduling.nodes import ceiling, masked, minus, plus, times
from tilery.scheduling.stage import exposed
from tilery_compiler.ir.types import I64

_GRID_RANK = 3
#: On a GPU, along each axis of the grid but the first.
_MOST_PROGRAMS = 65535


def bind_grid(code: Values) -> list[str]:
    """Gives the grid's sizes. The slowest axes share the last of them."""
    axes, sizes = code.tiling.grid[::-1], code.tiling.sizes
    counts = {a: ceiling(code.domain.length(a), sizes.get(a, 1)) for a in axes}
    groups = [[axis] for axis in axes[: _GRID_RANK - 1]] + [axes[_GRID_RANK - 1 :]]
    facts = code.domain.facts
    later = (reduce(times, (counts[a] for a in x)) for x in groups[1:] if x)
    if facts.is_gpu and not all(facts.is_at_most(count, _MOST_PROGRAMS) for count in later):
        groups = [axes]
    extents = []
    for place, group in enumerate(filter(None, groups)):
        number = f"program_id({place})"
        for axis in group:
            text = number
            if axis is not group[-1]:
                count = code.operand(counts[axis])
                text, number = f"{number} % {count}", code.define("rest", f"{number} // {count}")
            tile = code.opaque(f"{axis.name}_tile" if axis in sizes else axis.name, text, I64, ())
            start = code.domain.ranges[axis].start
            _bind_tile(code, axis, plus(start, times(tile, sizes.get(axis, 1))))
        extents.append(" * ".join(_extent(code, counts[axis]) for axis in group))
    return extents or ["1"]


def _extent(code: Values, count: Node) -> str:
    text = repr(formula(count))
    return text if text.isalnum() and code.domain.proves(ZERO, count) else f"max({text}, 0)"


def _bind_tile(code: Values, axis: Axis, first: Node, conditions: Iterable[Node] = ()) -> None:
    size, length = code.tiling.sizes.get(axis, 1), affine(code.domain.length(axis)).number
    stop = code.domain.ranges[axis].stop
    is_exact = size == 1 or (length is not None and length % size == 0)
    code.bind(axis, first, dict.fromkeys([*conditions, *[apply("<", axis, stop)] * (not is_exact)]))


def is_looped(code: Values, axis: Axis) -> bool:
    return axis not in code.tiling.whole


@contextmanager
def loops_over(code: Values, axes: Sequence[Axis], roots: Sequence[object]) -> Iterator[None]:
    """Opens a loop for each axis that needs one. A scan in `roots` along one is carried with it."""
    scans = [node for node in exposed(roots, code.tiling.of_states) if isinstance(node, Scan)]
    looped = [axis for axis in axes if is_looped(code, axis)]
    assert len({(x.index, x.is_reversed) for x in scans if x.index in looped}) <= 1
    with ExitStack() as stack:
        for axis in sorted(looped, key=lambda axis: any(x.index is axis for x in scans)):
            stack.enter_context(_loop(code, axis, [x for x in scans if x.index is axis]))
        yield


@contextmanager
def _loop(code: Values, axis: Axis, scans: Sequence[Scan]) -> Iterator[None]:
    _, start, stop = code.domain.ranges[axis]
    conditions = _range_tests(code, axis)
    low, high = _across_lanes(code, start, "min"), _across_lanes(code, stop, "max")
    size = code.tiling.sizes.get(axis, 1)
    bounds = [low, high, const(size)][: 2 + (size > 1)]
    if any(scan.is_reversed for scan in scans):
        last = plus(low, times(plus(ceiling(minus(high, low), size), -1), size))
        bounds = [last, plus(low, -1), const(-size)]
    carries = {}
    for scan in dict.fromkeys(replace_part(scan, item=0) for scan in scans):
        monoid, dims = monoid_of(code, scan), code.tiling.dims(scan.axes - {axis})
        carries[scan] = monoid, [code.carry("before", x, dims) for x in monoid.nothing()]
    name = code.names.fresh(f"{axis.name}_start" if size > 1 else axis.name)
    with _counting(code, name, *bounds) as first:
        _bind_tile(code, axis, first, conditions)
        for scan, (monoid, before) in carries.items():
            write_scan(code, scan, monoid, before)
        yield


def inner_tiles_first(code: Values, axis: Axis) -> Iterator[None]:
    """Opens a loop over the tiles that no lane's range cuts, and then one over the others."""
    (_, start, stop), size = code.domain.ranges[axis], code.tiling.sizes[axis]
    hull = code.domain.hull(axis)

    def across(bound: Node, kind: str) -> Node:
        """The hull shows the compiler how few bits an index needs."""
        found = _across_lanes(code, bound, kind)
        if hull and found is not bound:
            found = code.computed(apply("minimum", apply("maximum", found, hull[0]), hull[1]), ())
        return found

    low, high = across(start, "min"), across(stop, "max")

    def in_tiles(length: Node) -> Node:
        return apply("&", apply("maximum", length, ZERO), const(-size))

    middle = low
    if code.dims(start):
        skipped = in_tiles(plus(minus(across(start, "max"), low), size - 1))
        middle = code.computed(plus(low, skipped), ())
    # Where no lane is live, the least of their stops is beyond all others.
    end = apply("minimum", across(stop, "min"), high) if code.dims(stop) else stop
    length = code.computed(in_tiles(minus(end, middle)), ())
    name = code.names.fresh(f"{axis.name}_start")
    with _counting(code, name, middle, plus(middle, length), const(size)) as first:
        code.bind(axis, first)
        yield
    name = code.names.fresh(f"{axis.name}_edge")
    with _counting(code, name, low, minus(high, length), const(size)) as first:
        beyond = plus(first, length)
        if middle is not low:
            beyond = apply("where", apply("<", first, middle), first, beyond)
        _bind_tile(code, axis, beyond, _range_tests(code, axis))
        yield


@contextmanager
def _counting(code: Values, name: str, *bounds: Node) -> Iterator[Node]:
    with code.nested(f"for {name} in range({', '.join(map(code.text, bounds))})"):
        yield code.now(Carried(name, I64, ()))


def _range_tests(code: Values, axis: Axis) -> list[Node]:
    """Against the bounds that differ between lanes."""
    _, start, stop = code.domain.ranges[axis]
    tests = [apply("<=", start, axis)] if code.dims(start) else []
    return [*tests, apply("<", axis, stop)] if code.dims(start, stop) else tests


def unrolled_steps(code: Values, axis: Axis, count: int) -> Iterator[Iterator[None]]:
    """Gives a loop that takes `count` steps a trip, and one for the rest. Each gives its steps."""

    def steps(first: Node, number: int) -> Iterator[None]:
        for step in range(number):
            code.bind(axis, plus(first, step))
            yield

    _, start, stop = code.domain.ranges[axis]
    length = affine(minus(stop, start)).number
    whole = apply("&", apply("maximum", minus(stop, start), ZERO), const(-count))
    middle = plus(start, whole if length is None else const(max(length, 0) & -count))
    for low, high, number in ((start, middle, count), (middle, stop, 1)):
        if low is not high:
            name = code.names.fresh(axis.name)
            with _counting(code, name, low, high, const(number)) as first:
                yield steps(first, number)


def _across_lanes(code: Values, bound: Node, kind: str) -> Node:
    """A bound for the loop that serves all lanes of the tiles around it."""
    if not (dims := code.dims(bound)):
        return bound
    if code.domain.facts.is_gpu and (found := _from_ends(code, bound, 1 if kind == "max" else -1)):
        return found
    # Far from overflowing, and still beyond every index.
    other = const(2**61 if kind == "min" else -(2**61))
    live = masked(bound, all_of(code.conditions(dims)), other)
    return code.opaque("bound", f"{kind}({code.filled(live, code.dims(live))})", I64, ())


def _from_ends(code: Values, bound: Node, sign: int) -> Node | None:
    """Found from the ends of tiles, a bound takes no exchange between threads."""
    domain, lanes = code.domain, dict[Axis, Node]()
    parts = (x for x in walk([bound]) if code.tiling.dims(x.axes))
    if any(x.is_loaded or (isinstance(x, Apply) and x.function == "%") for x in parts):
        return None  # What is known of these may be far from their values.
    for axis in code.dims(bound):
        if not domain.is_rectangular(axis):
            return None
        first = code.binding(axis).first
        stop = apply("minimum", plus(first, code.tiling.sizes[axis]), domain.ranges[axis].stop)
        lanes[axis] = domain.new(axis.name, first, stop).axis
    return domain.extreme(substituted(bound, lanes), sign, axes_of(lanes.values()))


def write_scan(code: Values, scan: Scan, monoid: Monoid, before: Sequence[Carried] = ()) -> None:
    """One tile of it. `before` has the state of the earlier tiles, and takes in this one."""
    axis, dims = scan.range.axis, code.dims(scan)
    # What lies past the end comes after every index that counts, so it needs no mask.
    is_past_end = not (scan.is_reversed or code.dims(scan.range.start))
    tests = [] if is_past_end else code.conditions([axis])
    state = monoid.lift(scan.operands, all_of([scan.guard, *tests]))
    running = monoid.scan(state, dims, axis, scan.is_reversed) if axis in dims else state
    if before:
        earlier = [code.now(each) for each in before]
        combined = monoid.combine(earlier, running)
        running = [code.opaque("running", code.filled(x, dims), x.dtype, dims) for x in combined]
        last = running
        if axis in dims:
            end = "0" if scan.is_reversed else "-1"
            lane = ", ".join(end if each is axis else ":" for each in dims)
            rest = before[0].dims
            last = [code.opaque("last", f"{code.text(x)}[{lane}]", x.dtype, rest) for x in running]
        code.assign(before, last)
    for item in range(len(scan.operands)):
        code.remember(replace_part(scan, item=item), monoid.result(running, item))
