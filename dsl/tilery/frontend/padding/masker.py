"""The analyses of one function's padding, and the edits by which lanes are masked."""

from __future__ import annotations

from collections.abc import Sequence

from tilery.frontend.padding.axes import Axes
from tilery.frontend.padding.conditions import Condition, Conditions, every, negated
from tilery.frontend.padding.graph import DataFlow, identity
from tilery.frontend.padding.harmless import Case, Prover
from tilery.frontend.padding.inequalities import Forms
from tilery.frontend.padding.picks import Picks
from tilery.frontend.padding.presence import Direction, Presence, Presences, joined
from tilery.language.context import PaddingNotes
from tilery_compiler.graphs import reachable
from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Function, Number, OpDef, Operation, Value
from tilery_compiler.ir.types import Shape


class Masker:
    def __init__(self, function: Function, notes: PaddingNotes) -> None:
        self.notes, self.graph = notes, DataFlow(function)
        self.conditions = Conditions(self.graph, Axes(self.graph, notes))
        #: For each value that a mask has made, the one that it stands for.
        self.unmasked: dict[Value, Value] = {}
        self.forms = Forms(self.graph)
        self.picks = Picks(self.graph, self.conditions, self.forms)
        analyses = self.graph, self.conditions, self.forms, self.picks, self.unmasked
        self.prover, self.presences = Prover(*analyses), Presences(*analyses)
        self.padded = self.graph.after(op.result for op in notes.unnamed)

    def absent(self, presence: Presence, value: Value) -> Condition:
        return self.prover.simplified(presence.absent, self.forms.lane(value.shape))

    def in_any_direction(
        self, values: Sequence[Value], direction: Direction, *skipped: int
    ) -> list[Presence]:
        """Of the lanes of some tiles of one shape, taken together."""
        axes = [axis for axis in range(len(values[0].shape)) if axis not in skipped]
        directions = [direction._replace(axis=axis) for axis in axes] + [direction] * (not skipped)
        return [joined(*(self.presences.of(x, each) for x in values)) for each in directions]

    def is_impossible(self, condition: Condition, shape: Shape) -> bool:
        return self.prover.shows(lambda _: False, condition, self.forms.lane(shape))

    def is_harmless(self, value: Value, presence: Presence, absent: Condition, kind: OpDef) -> bool:
        """Whether combining the absent lanes of `value` by `kind` changes nothing."""
        lane, harmless = self.forms.lane(value.shape), [identity(kind, value.dtype)]
        if kind is ops.MAX and self.prover.is_natural(value):
            harmless.append(0)

        def goal(case: Case) -> bool:
            return (number := case.known(value, lane).number) is not None and number in harmless

        return self.prover.shows(goal, absent, lane, presence.reads)

    def filled(self, value: Value, absent: Condition, fill: Number | Value) -> Value:
        """A draft of `value` with `fill` in its absent lanes."""
        b, present = self.conditions.draft, self.conditions.value(negated(absent), value.shape)
        other = fill if isinstance(fill, Value) else b.const(fill, value.dtype, value.shape)
        return b.emit(ops.SELECT, present, value, other)

    def set_operand(self, op: Operation, place: int, draft: Value) -> None:
        if draft is not (old := op.args[place]):
            op.args[place] = self.conditions.place(draft, self.graph.blocks[op], op)
            self.unmasked[op.args[place]] = old

    def is_unobserved(self, value: Value, absent: Condition) -> bool:
        """Whether those lanes go, through arithmetic alone, only to stores that drop them."""
        users = self.graph.users

        def results(each: Value) -> list[Value]:
            return [op.result for op in users[each] if op.kind.elementwise]

        def drops(op: Operation) -> bool:
            if op.kind not in (ops.STORE, ops.WRITE) or op["mask"].shape != value.shape:
                return op.kind.elementwise
            return self.is_impossible(every(absent, self.conditions.live(op)), value.shape)

        return all(drops(op) for each in reachable([value], results) for op in users[each])

    def keep(self, old: Number | Value, new: Value, absent: Condition) -> None:
        """Makes `new` the result of a choice between `old` and what it was."""
        graph, op = self.graph, new.op
        assert op is not None
        block, raw = graph.blocks[op], Value(new.type, op)
        op.results = [raw if result is new else result for result in op.results]
        graph.blocks[raw], following = block, block.ops[block.ops.index(op) + 1 :]
        draft = self.filled(raw, absent, old)
        chosen = self.conditions.place(draft, block, following[0] if following else None)
        assert chosen.op is not None
        new.op, chosen.op.results = chosen.op, [new]
        self.unmasked[new] = self.unmasked.get(new, raw)
