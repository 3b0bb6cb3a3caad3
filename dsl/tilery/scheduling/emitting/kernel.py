"""Writes the explicit kernel of one stage."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from tilery.declared.graph import (
    TRUE,
    Apply,
    Axis,
    Const,
    Final,
    Loop,
    Node,
    Read,
    Reduce,
    Scan,
    Variable,
    all_of,
    conjuncts,
    const,
    replace_part,
    walk,
)
from tilery.frontend.expressions import literal
from tilery.scheduling.domain import Domain
from tilery.scheduling.emitting.accesses import masked_read, place, prefetch, read_text, unimplied
from tilery.scheduling.emitting.loops import Loops
from tilery.scheduling.emitting.monoids import monoid_of
from tilery.scheduling.emitting.nests import bind_grid, loops_over, write_scan
from tilery.scheduling.emitting.parameters import Parameters
from tilery.scheduling.emitting.reductions import Reductions
from tilery.scheduling.emitting.values import BoundAxis, Values
from tilery.scheduling.memory import Memory
from tilery.scheduling.names import Names
from tilery.scheduling.schedule import ScheduledLaunch
from tilery.scheduling.stage import Bands, Stage, Write, stores_of


def write_kernel(
    name: str, stage: Stage | Bands, domain: Domain, memory: Memory, outer: Names
) -> ScheduledLaunch:
    """`outer` has the names that the declared kernel and its scratch have taken."""
    nodes = list(
        walk([stores_of(stage.writes), *(x.indices for x in stage.tiling.upcoming.values())])
    )
    functions = {node.function.partition(".")[0] for node in nodes if isinstance(node, Apply)}
    hidden, names = Names(functions).taken, Names([*outer.taken, *functions])
    names.helper_prefix = name
    read = (node.array for node in nodes if isinstance(node, Read))
    written = [write for write in stage.writes if write.message is None]
    updated = (write.array for write in written if write.store.adds)
    parameters = Parameters(memory, names, [*read, *updated], (w.array for w in written), hidden)
    code = Values(Stage(stage.writes, stage.tiling), domain, parameters, names)
    writer = _KernelWriter(code)
    grid = bind_grid(code)
    if isinstance(stage, Bands):
        _write_bands(code, stage)
    else:
        writer.write(stage.writes)
    span = stage.writes[0].store.span
    lines = [
        *((line, span) for line in code.helpers),
        (f"kernel {name}({', '.join(parameters.declarations())}) {{", span),
        *((f"    {line}", origin) for line, origin in code.block.lines),
        ("}", span),
    ]
    source, spans = "".join(f"{line}\n" for line, _ in lines), tuple(origin for _, origin in lines)
    return ScheduledLaunch(name, source, spans, tuple(grid), parameters.bind, stage.tiling.options)


def _write_bands(code: Values, bands: Bands) -> None:
    """Each stage has tiles of its own, so it shares nothing with the others but the band."""
    with loops_over(code, [bands.band], []):
        for stage in bands.stages:
            part = Values(stage, code.domain, code.parameters, code.names)
            for axis in (bands.program, bands.band):
                part.block.known["axis", axis] = BoundAxis(part.block, code.binding(axis).name)
            _KernelWriter(part).write(stage.writes)
            code.block.lines += part.block.lines
            code.helpers += part.helpers


class _KernelWriter:
    def __init__(self, code: Values) -> None:
        self._code, self._reductions = code, Reductions(code)
        self._loops = Loops(code, self._reductions)
        code.special = self._special

    def _special(self, node: Node) -> str | None:
        code = self._code
        match node:
            case Read():
                return read_text(code, node, [], const(0, node.dtype))
            case Apply(_, "where", (condition, value, Const() as other)):
                return masked_read(code, value, conjuncts(condition), other)
            case Apply():
                return None
            case Reduce():
                self._reductions.write([replace_part(node, item=0)])
            case Scan():
                write_scan(code, node, monoid_of(code, node))
            case Final(loop):
                self._loops.write(loop)
            case Variable():
                self._loops.read(node)
        return str(code.block.find(code.key(node)))

    def write(self, writes: Sequence[Write], bound: Sequence[Axis] = ()) -> None:
        """Neighbouring stores share the loops over the axes that they have in common."""
        code = self._code
        self._reductions.prepare(stores_of(write for write in writes if not write.store.loops))

        def left(write: Write) -> list[Axis]:
            """The axes that can be opened here. The others wait for a loop's index."""
            axes = (a for a in write.axes if a not in bound and a not in code.tiling.grid)
            waiting = {loop.index for loop in write.store.loops} - {*bound}
            return [a for a in axes if waiting.isdisjoint(code.domain.with_parents([a]))]

        for axes, some in groupby(writes, key=left):
            group = list(some)
            if not axes:
                self._write_here(group, bound)
                continue
            with loops_over(code, axes, stores_of(group)):
                self.write(group, [*bound, *axes])

    def _write_here(self, writes: Sequence[Write], bound: Sequence[Axis]) -> None:
        def next_loop(write: Write) -> Loop | None:
            return next((loop for loop in write.store.loops if loop.index not in bound), None)

        for loop, some in groupby(writes, key=next_loop):
            group = list(some)
            if loop:
                self._loops.write(loop, partial(self.write, group, [*bound, loop.index]))
                continue
            # An array may be updated in place, so everything is read before anything is stored.
            lines = [(self._statement(write, len(group) > 1), write.store.span) for write in group]
            self._code.block.lines += lines

    def _statement(self, write: Write, is_one_of_several: bool) -> str:
        code, (array, store, *_) = self._code, write
        code.span = store.span
        if write.message is not None:
            return f"assert {code.text(store.value)}, {literal(write.message)}"
        tests = [*conjuncts(store.guard), *code.conditions(write.axes), *self._loops.running]
        mask = unimplied(tests, store.indices, array.shape)
        dims = code.dims(store.indices, store.value, (*mask,), write.axes * store.adds)
        if is_one_of_several:
            for node in (store.value, *store.indices, *[all_of(mask)] * bool(mask)):
                if node.is_loaded and node is not TRUE:
                    code.remember(node, node)
        prefetch(code, Read(array, store.indices))
        elements = place(code, code.parameters.array(array), store.indices, mask, dims)
        is_own = code.dims(store.value) in ((), dims)
        value = code.text(store.value) if is_own else code.spread(store.value, dims)
        if not store.adds:
            return f"{elements} = {value}"
        scope = "gpu" if write.is_shared else "program"
        return f'atomic_add({elements}, {value}, sem="relaxed", scope="{scope}")'
