"""Asynchronous copies between global and shared memory: by each thread, or by TMA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilery_compiler.ir.core import Operation
from tilery_compiler.llvm.emitter import Reg
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.codegen.shared import SharedTile
from tilery_compiler.targets.nvidia.codegen.thread import Thread, computed
from tilery_compiler.targets.nvidia.layout import TileLayout, axis_bits
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.targets.nvidia.ptx.tensor_maps import MAP_ALIGNMENT, MAP_BYTES
from tilery_compiler.targets.nvidia.swizzle import VECTOR_BYTES


def copy_run(
    buffer: SharedTile, side: TileLayout, places: Sequence[int], pointer: Reg, mask: Reg, when: Reg
) -> None:
    """Starts to copy neighbours, or zeros where they are masked off."""
    thread, size = buffer.thread, len(places) * buffer.element.size
    target = buffer.address(side, buffer.layout.offset_of(places[0]))
    text = f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global"
    text, inputs = f"{text} {target.operand(0)}, [$1], {size}", [target.base, pointer]
    if mask.number != 1:
        # LLVM would spread a `select` over the mask's terms, and the assembler would keep them all.
        text += ", $2"
        inputs.append(computed(f"selp.b32 $0, {size}, 0, $1", "i32", mask))
    thread.instruction(text, inputs, when=when & thread.is_owner(side))


class Tma:
    """The tensor memory accelerator. One thread starts its copies, which end at mbarriers."""

    def __init__(self, thread: Thread, manifest: Manifest, chip: Chip) -> None:
        self._thread, self._maps = thread, manifest.tensor_maps
        self._space = "shared::cta" if chip.copies_within_block else "shared::cluster"

    @property
    def parameters(self) -> list[str]:
        """Without `grid_constant`, LLVM would copy a map to local memory."""
        kind = f'ptr byval([{MAP_BYTES} x i8]) align {MAP_ALIGNMENT} "nvvm.grid_constant"'
        return [f"{kind} %map{number}" for number in range(len(self._maps))]

    @contextmanager
    def _as_leader(self, when: Reg) -> Iterator[None]:
        """An election tells the assembler that one thread acts, so its operands are uniform."""
        thread, e = self._thread, self._thread.e
        with e.when(when & thread.warp.eq(thread.role[0] if thread.role else 0)):
            (is_elected,) = thread.instruction("elect.sync _|$0, -1", [], [e.const(0, "i1")])
            with e.when(is_elected):
                yield

    def open_mbarriers(self, mbarriers: SharedTile, slots: int, count: int) -> None:
        self._for_each_mbarrier(f"init.shared::cta.b64 {{}}, {count}", mbarriers, slots)

    def discard_mbarriers(self, mbarriers: SharedTile, slots: int) -> None:
        self._for_each_mbarrier("inval.shared::cta.b64 {}", mbarriers, slots)

    def _for_each_mbarrier(self, text: str, mbarriers: SharedTile, slots: int) -> None:
        thread = self._thread
        for slot in range(slots):
            start = mbarriers.slot(thread.e.const(slot, "i32")).start
            thread.instruction(f"mbarrier.{text.format('[$0]')}", [start], when=thread.number.eq(0))

    def wait(self, mbarrier: SharedTile, phase: Reg) -> None:
        thread, text = self._thread, "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2"
        with thread.e.repeat() as go_on_if:
            (has_ended,) = thread.instruction(
                text, [mbarrier.start, phase], [thread.e.const(0, "i1")]
            )
            go_on_if(~has_ended)

    def load(
        self,
        op: Operation,
        tile: SharedTile,
        mbarrier: SharedTile,
        corner: Sequence[Reg],
        slot: Reg,
        when: Reg,
    ) -> None:
        """Every block expects a tile that is multicast, and the slot decides which copies it."""
        thread, rank, blocks = self._thread, len(corner), op.attrs.get("blocks", 1)
        name = f"cp.async.bulk.tensor.{rank}d.{self._space}.global.mbarrier::complete_tx::bytes"
        expect = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {tile.size}"
        targets, has_turn = "", None
        if blocks > 1:
            name, targets = f"{name}.multicast::cluster", f", {(1 << blocks) - 1}"
            has_turn = (slot & blocks - 1).eq(thread.special("cluster.ctarank"))
        with self._as_leader(when):
            thread.instruction(expect, [mbarrier.start])
            for box, inputs in self._bands(op, tile, corner):
                text = f"{name} [$0], {box}, [${len(inputs)}]{targets}"
                thread.instruction(text, [*inputs, mbarrier.start], when=has_turn)

    def store(self, op: Operation, tile: SharedTile, corner: Sequence[Reg]) -> None:
        """Waits until the tile is read; or written, if the next trip might write there too."""
        thread, until = self._thread, "" if op.attrs["is_repeated"] else ".read"
        name = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
        with self._as_leader(thread.e.const(1, "i1")):
            for box, inputs in self._bands(op, tile, corner):
                thread.instruction(f"{name} {box}, [$0]", inputs)
            thread.instruction("cp.async.bulk.commit_group", [])
            thread.instruction(f"cp.async.bulk.wait_group{until} 0", [])

    def _bands(
        self, op: Operation, tile: SharedTile, corner: Sequence[Reg]
    ) -> Iterator[tuple[str, list[Reg]]]:
        """Each band is a box. Gives its operand's text, and its address, map and coordinates."""
        recipe, layout, axis = op.attrs["map"].recipe, tile.layout, op.attrs["axis"]
        if recipe not in self._maps:
            self._maps.append(recipe)
        tensor_map = self._thread.e.named(f"%map{self._maps.index(recipe)}", "ptr")
        text = f"[$1, {{{', '.join(f'${2 + place}' for place in range(len(corner)))}}}]"
        for first in range(0, layout.shape[axis], recipe["box"][0]):
            offset = layout.offset_of(first * axis_bits(layout.shape, axis)[0]) * tile.element.size
            yield text, [tile.start + offset, tensor_map, corner[0] + first, *corner[1:]]
