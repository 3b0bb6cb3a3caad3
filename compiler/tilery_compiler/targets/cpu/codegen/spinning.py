"""Spin loops report a hash of what decides their end, so that the runtime finds deadlocks."""

from __future__ import annotations

from tilery_compiler.analysis.spin_loops import SpinLoop
from tilery_compiler.ir.core import Value
from tilery_compiler.llvm.emitter import Reg, StackVariable
from tilery_compiler.llvm.floats import to_bits
from tilery_compiler.llvm.host import Fields
from tilery_compiler.targets.cpu.codegen.context import CpuContext
from tilery_compiler.targets.cpu.codegen.lanes import Lanes, Position
from tilery_compiler.targets.cpu.codegen.nest import loops_over
from tilery_compiler.targets.cpu.manifest import Slot
from tilery_compiler.targets.cpu.runtime.cooperative import CooperativeGrid, Spin

#: Trips between reports. Most loops end before the first, and until then they hash nothing.
_TRIPS = 32
_ODD_FACTOR = 0x9E3779B97F4A7C15


class Spinner:
    """Writes one run of a loop. `vote` is the address of the program's last, in any loop."""

    def __init__(self, ctx: CpuContext, loop: SpinLoop, record: Reg, vote: Reg) -> None:
        self._ctx, self.loop, e = ctx, loop, ctx.e
        self._grid = Fields(CooperativeGrid, e.load(e.address(record, Slot.WATCH, 8), "ptr"))
        self._spin = spin = Fields.on_stack(e, Spin)
        spin["vote"], spin["began_at"], spin["is_candidate"] = vote, 0, 0
        zero = e.const(0, "i64")
        self._trips, self._polled, self._carried = (StackVariable(e, zero) for _ in range(3))

    def observe(self, value: Value) -> None:
        """Call it where `value` has just been defined."""
        e, is_apart = self._ctx.e, self.loop.only_polls and value in self.loop.carried
        total = self._carried if is_apart else self._polled
        with e.when(self._trips.get() >= _TRIPS, rarely=True), loops_over(e, value.shape) as index:
            lane = Lanes(self._ctx).get(value, Position(index))
            bits = lane.to("ptrtoint", "i64") if lane.element == "ptr" else to_bits(lane)
            mixed = (total.get() ^ bits.resized("i64", signed=False)) * _ODD_FACTOR
            total.set(mixed ^ mixed.lshr(32))

    def count_trip(self) -> Reg:
        """Whether it is time to `report`."""
        self._trips.set(trips := self._trips.get() + 1)
        return (trips & (_TRIPS - 1)).eq(0)

    def report(self) -> Reg:
        """Whether the launch is in a deadlock."""
        arguments = self._grid.base, self._spin.base, self._polled.get(), self._carried.get()
        self._polled.set(0)
        self._carried.set(0)
        call = f"call i1 {self._grid['spin'].text}({', '.join(map(str, arguments))})"
        return self._ctx.e.effect(call, "i1")

    def finish(self) -> None:
        e = self._ctx.e
        with e.when(self._trips.get() >= _TRIPS, rarely=True):
            e.line(f"call void {self._grid['resume'].text}({self._grid.base}, {self._spin.base})")
