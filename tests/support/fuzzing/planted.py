"""Bugs to plant in the compiler, to show that the random kernels would find their like."""

from pkgutil import resolve_name
from unittest import mock

from tilery_compiler.ir import ops
from tilery_compiler.ir.core import Effect
from tilery_compiler.ir.types import BOOL

#: What each replaces, and with what. A replacement takes the original before its arguments.
BUGS = {
    "hoist-loads": (
        "passes.hoist.is_speculable",
        lambda real, op: real(op) or op.kind.effect is Effect.READ,
    ),
    "merge-any-attributes": (
        "passes.subexpressions._meaning",
        lambda real, op: (op.kind, *op.args, op.result.type) if op.args else real(op),
    ),
    "carry-sums-as-differences": (
        "passes.offsets._unwind",
        lambda real, tile: (real(tile)[0], [(ops.SUB, step) for _, step in real(tile)[1]]),
    ),
    "ranges-never-wrap": (
        "analysis.ranges._wrapped",
        lambda real, exact, element: exact if element.bits < 64 else real(exact, element),
    ),
    "groups-start-anywhere": (
        "analysis.alignment.Group.stays_within",
        lambda real, group, width: group.step == 1,
    ),
    "widening-is-free": (
        "analysis.linear.LinearAnalysis._widened",
        lambda real, linear, value, axis: linear(value, axis),
    ),
    "indices-never-wrap": (
        "analysis.access.AccessAnalysis._between",
        lambda real, analysis, *_: analysis._b.const(True, BOOL),
    ),
    "arguments-never-overlap": (
        "analysis.memory.MemoryAnalysis.may_alias",
        lambda real, memory, x, y: bool(memory.origins(x) & memory.origins(y)),
    ),
    "loads-never-go-stale": ("targets.cpu.codegen.storage.Storage._may_go_stale", lambda *_: False),
    "fuse-any-loops": ("targets.cpu.codegen.fusion.Fuser._disturbs", lambda *_: False),
    "load-gaps-without-masks": (
        "targets.cpu.codegen.vectors._load_with_gaps",
        lambda real, frame, at, mask, other: frame.e.select(
            mask, real(frame, at, frame.e.const(1, "i1"), other), other
        ),
    ),
    "stream-zeros": (
        "targets.cpu.codegen.vectors.stream",
        lambda real, pointer, x: real(pointer, x.emitter.const(0, x.element, x.lanes)),
    ),
    "store-one-lane-early": (
        "llvm.emitter.Emitter.masked_store",
        lambda real, e, pointer, x, mask: [
            real(e, at, x, mask) for at in (e.address(pointer, -1), pointer)
        ],
    ),
    "drifts-never-wrap": (
        "targets.cpu.passes.retiling.merging._Drifts._stays_in_range",
        lambda *_: True,
    ),
    "no-barriers": ("targets.nvidia.passes.barriers._Hazards._conflict", lambda *_: False),
    "padding-takes-part": (
        "targets.nvidia.passes.padding._inside",
        lambda real, b, shape, axes: real(b, shape, axes[:-1] or axes),
    ),
}


def planted(name):
    """A context in which the compiler has the bug."""
    place, wrong = BUGS[name]
    real = resolve_name(f"tilery_compiler.{place}")
    return mock.patch(f"tilery_compiler.{place}", lambda *args: wrong(real, *args))
