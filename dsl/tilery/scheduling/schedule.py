"""What the scheduler is told about a call, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilery_compiler.backend.target import DeviceProperties
from tilery_compiler.diagnostics import Span


@dataclass(frozen=True)
class ScheduledCall:
    device: DeviceProperties
    #: The sizes and the integer scalars. Only those that shape the work are looked up.
    numbers: Mapping[str, int]
    #: In elements, for each array that is present.
    strides: Mapping[str, tuple[int, ...]]
    #: The tile sizes that a spec or a tuning sets, by the names of axes.
    tiles: Mapping[str, int] = field(default_factory=dict)
    #: If set, the schedule must serve all calls: the strides, and the numbers other than these, are
    #: only typical ones.
    fixed: frozenset[str] | None = None
    #: The `out` arrays that have no fill but 0.
    zeros: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ScheduledLaunch:
    """A step of a spec. Its expressions use the names of the declared kernel."""

    kernel: str
    #: The text of the explicit kernel, with any helpers that it needs.
    source: str
    #: For each line of `source`, the place in the declared kernel that it came from.
    spans: tuple[Span, ...]
    grid: tuple[str, ...]
    bind: Mapping[str, str]
    #: `num_warps` and `num_stages`, on a GPU.
    options: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Schedule:
    """Arrays that its kernels have and the declared one lacks are scratch.

    Its launches write every element of scratch before reading it, or ask for a fill.
    """

    launches: tuple[ScheduledLaunch, ...]
    #: The `out` arrays that must hold their fill, or 0, beforehand. The others are written whole.
    filled: frozenset[str]
    #: The conditions on sizes and scalars under which it is right. The call meets them.
    require: tuple[str, ...]
    #: The tile size that each declared axis got, where a spec could give it another.
    tiles: Mapping[str, int]
