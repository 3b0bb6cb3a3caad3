"""Random statements: variables, loops, branches and optional arrays."""

from dataclasses import replace

from support.fuzzing.declared.axes import value_of
from support.fuzzing.declared.expressions import as_number, converted
from support.fuzzing.declared.local import local_array
from support.fuzzing.declared.reads import element, new_input
from support.fuzzing.declared.stores import store, store_axes
from support.fuzzing.declared.values import Value, added, formed, number, rounded, tamed


def statement(e, depth):
    k = e.k
    forms = {_variable: 5, store: 2, _optional: 0.7}
    if not k.conditions:
        forms[local_array] = 2.5
    if depth:
        forms |= {_for: 2, _while: 1, _if: 1}
    form = k.weighted(forms)
    return form(e, depth - 1) if form in (_for, _while, _if) else form(e)


def _variable(e):
    k = e.k
    allowed = k.with_parents(k.some(k.axes, 1, 4))
    k.named.append(k.assign(k.fresh("v"), e.any(allowed, k.pick(1, 2))))


def _optional(e):
    k, axis = e.k, e.k.pick(*e.k.axes)
    name, like = new_input(k, [k.axes[axis].length], "float")
    k.optional.add(name)
    i, variable = value_of(k, axis), k.fresh("v")
    present, absent = (
        element(name, [i], like),
        formed("({} % 2 * 0.5)", i, kind="float", size=1, grain=2),
    )
    k.say(
        f"if {name} is none {{ {variable} = {absent.text} }} else {{ {variable} = {present.text} }}"
    )
    if k.chance(0.5):
        k.change(name, role="absent")
    k.named.append(k.define(variable, absent if k.arrays[name].role == "absent" else present))


class _Carried:
    """A variable that a block updates. It either adds up terms, or is any small whole number."""

    def __init__(self, e, axes):
        self.e, self.k, self.name = e, e.k, e.k.fresh("v")
        k, self.is_sum, self.dtype = e.k, e.k.chance(0.4), e.k.pick(e.k.float, "i32")
        self.outer_trips, self.axes = k.trips, axes
        if self.is_sum and self.dtype != "i32" and k.chance(0.5):
            first = number(0.0)
        else:
            first = self.small(e.covering(e.any(axes, 1, exact=True), () if self.is_sum else axes))
        k.say(f"{self.name} = {first.text}")
        self.value = k.define(self.name, replace(first, axes=axes, size=3))
        # The bounds of a sum are known only after the block.
        if not self.is_sum:
            k.named.append(self.value)

    def small(self, x):
        x = as_number(x)
        x = formed("floor({})", x, size=x.size + 1, grain=1) if x.grain > 1 else x
        return converted(self.k, tamed(x, 3), self.dtype)

    def update(self):
        e, k, old = self.e, self.k, self.value
        x = as_number(e.any(self.axes, k.pick(1, 2), exact=not self.is_sum or self.dtype == "i32"))
        if self.is_sum:
            x, trips = (
                converted(k, e.covering(x, self.axes), self.dtype),
                k.trips // self.outer_trips,
            )
            new = formed("{} + {}", old, x, size=old.size + trips * x.size)
            new = rounded(replace(new, error=old.error + trips * x.error), k.epsilon, 2 * trips)
            k.say(f"{self.name} += {x.text}")
        else:
            new = self.small(added(formed("{} * 2", old, size=6), x, k.epsilon))
            k.say(f"{self.name} = {new.text}")
            # Later trips see what this one has read.
            new = replace(new, size=3)
            k.note_sum(replace(new, traits=new.traits | {"*"}))
        self.value = _updated(k, self.name, new, old)

    def finish(self):
        others = [x for x in self.k.named if x.text != self.name]
        self.k.named = [*others, self.value]


def _updated(k, name, new, old):
    holds = " and ".join(each.python for each in k.conditions) or "True"
    return k.define(name, replace(new, python=f"{new.python} if {holds} else {old.python}"))


def _carried(e, axes=frozenset()):
    k = e.k
    along = [k.with_parents([*store_axes(k), *axes]) for _ in range(k.pick(1, 1, 2))]
    return [_Carried(e, each) for each in along]


def _body(e, carried, depth):
    for each in carried:
        if e.k.chance(0.5):
            statement(e, depth)
        each.update()
    if e.k.chance(0.3):
        store(e)


def _for(e, depth):
    k, carried, index = e.k, _carried(e), e.k.fresh("t")
    outer = [each.text for each in k.counters]
    bounds = k.pick("shift", "3", "1, shift + 1", "shift, 0, -1", "0, 2 * shift, 2", *outer)
    function = "static_range" if bounds == "3" and k.chance(0.5) else "range"
    with k.block(
        f"for {index} in {function}({bounds})", f"for {index} in range({bounds}):", trips=4
    ):
        k.counters.append(Value(index, index, "int", 4))
        _body(e, carried, depth)
    for each in carried:
        each.finish()


def _condition_axes(k, share):
    axes = k.with_parents([*k.some(k.axes, 1, 2), *k.masked_axes])
    return axes if k.chance(share) and k.fits(axes) else k.masked_axes


def _while(e, depth):
    """Each element counts down from a number of its own."""
    k, axes = e.k, _condition_axes(e.k, 0.75)
    carried, name = _carried(e, axes), k.fresh("v")
    first = converted(k, as_number(e.covering(e.any(axes, 1, exact=True), axes)), "i32")
    left = k.assign(name, formed("{} % 4", first, size=3))
    index = k.fresh("t")
    header = k.pick(f"while {name} > 0", f"while {name} > 0", f"for {index} in range({name})")
    with k.block(header, "for _ in range(3):", trips=3):
        k.conditions.append(k.define(k.fresh("r"), formed("{} > 0", left, kind="bool")))
        k.named.append(left)
        _body(e, carried, depth)
        k.say(f"{name} -= 1")
        _updated(k, name, formed("{} - 1", left), left)
    for each in carried:
        each.finish()


def _if(e, depth):
    k, axes = e.k, _condition_axes(e.k, 0.4)
    carried = _carried(e, axes)
    test = formed("{} > 0", as_number(e.covering(e.any(axes, 1, exact=True), axes)), kind="bool")
    holds = k.define(k.fresh("r"), test)
    with k.block(f"if {test.text}", condition=holds):
        _body(e, carried, depth)
    if k.chance(0.5):
        with k.block("else", condition=formed("(not {})", holds)):
            _body(e, carried[:1], depth)
    for each in carried:
        each.finish()
