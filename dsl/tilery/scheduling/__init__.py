"""Turns the graph of a declared kernel into launches of explicit kernels.

schedule.py  what it is told, and what it answers
planner.py   the order of work: rewriting/, then choosing/, then emitting/
facts.py     all that is known of the call, and domain.py what follows for the axes
stage.py     one launch's stores and tiles, with sites.py and costs.py to judge them
hazards.py   which elements stores reach, and memory.py the scratch
patterns.py  sums that have a quicker way; slicing.py what a use of a loop needs of it

Where a kernel has                      the scheduler
several axes                            runs vectors along the contiguous one, and blocks the others
short axes, such as 3 channels          unrolls them, and fuses axes that lie end to end
`border`, or tests of an index          peels the ends off, so that the interior has none
an index such as `x // 2`               strip-mines that axis on a CPU, so that nothing is gathered
integers whose values are small         computes and keeps them in fewer bits
a sum of products of two groups         makes it a `dot`, also for convolutions
a convolution, on a GPU                 first copies the image with its channels last
a softmax that feeds a sum              computes both in one pass, and holds no scores
few results of a long reduction         cuts it into pieces, which a later launch combines
a mean and the squares about it         takes both in one pass, if they overflow the cache
a value that is computed many times     keeps it in scratch
a value of only `y + dy` or `at[i]`     computes it once for each such index, and looks that up
stages that hand on large scratch       runs them in one launch on a CPU, a band of rows at a time
`+=`                                    solves the index for a gather, or else scatters
"""

from __future__ import annotations

from tilery.declared.graph import Graph
from tilery.scheduling.facts import Facts
from tilery.scheduling.planner import StagePlanner
from tilery.scheduling.schedule import Schedule, ScheduledCall
from tilery_compiler.diagnostics import CompileError

_SCHEDULES_KEPT = 64


class Scheduler:
    """Calls that are alike get the same `Schedule` object."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._made: list[tuple[Facts, Schedule]] = []

    def __call__(self, call: ScheduledCall) -> Schedule:
        for facts, schedule in self._made:
            if facts.hold_for(call):
                return schedule
        try:
            schedule = StagePlanner(self._graph, facts := Facts(call)).schedule()
        except RecursionError:
            message = "the nesting of this kernel's values is over the limit of Python's stack"
            hint = "a loop over `range` is not unrolled, as one over `static_range` is"
            raise CompileError("limit", message, self._graph.span, help=hint) from None
        self._made = [(facts, schedule), *self._made[: _SCHEDULES_KEPT - 1]]
        return schedule
