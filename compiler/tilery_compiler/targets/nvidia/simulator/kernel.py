"""One entry of a PTX module, decoded once and then launched as a driver would launch it."""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tilery_compiler.backend import Grid
from tilery_compiler.diagnostics import CallError, CompileError, KernelError, Source, Span
from tilery_compiler.ir.types import Array
from tilery_compiler.progress import MOST_RESIDENT, Coroutine, run_in_turns
from tilery_compiler.targets.nvidia.simulator.batch import Batch, LaunchConfig
from tilery_compiler.targets.nvidia.simulator.clocks import WARP
from tilery_compiler.targets.nvidia.simulator.faults import BadPtx, ThreadFault
from tilery_compiler.targets.nvidia.simulator.forms import Action, Gated, Jump
from tilery_compiler.targets.nvidia.simulator.instructions import decode
from tilery_compiler.targets.nvidia.simulator.instructions.in_flight import (
    add_aliases,
    checking_products,
)
from tilery_compiler.targets.nvidia.simulator.memory import GlobalMemory, Region, aligned_zeros
from tilery_compiler.targets.nvidia.simulator.operands import Operands, Reader, RegisterFile
from tilery_compiler.targets.nvidia.simulator.parser import ptx_span
from tilery_compiler.targets.nvidia.simulator.profile import AccessSite, Cost, current_profile
from tilery_compiler.targets.nvidia.simulator.scheduler import Segment, ThreadScheduler
from tilery_compiler.targets.nvidia.simulator.syntax import (
    AddressOperand,
    Declaration,
    Instruction,
    Location,
    Module,
)

#: A batch is wide enough to hide NumPy's cost for each call, unless its registers grow too large.
_BATCH_THREADS = 4096
_BATCH_BYTES = 64 << 20
#: The same for all batches that wait for each other. An H100 holds as many threads.
_RESIDENT_THREADS = 132 * 2048
_RESIDENT_BYTES = 1 << 30


def _lay_out(variables: Iterable[Declaration], symbols: dict[str, int]) -> bytes:
    """Gives variables their addresses, those of open size last. Returns the space's contents."""
    image = bytearray()
    for variable in sorted(variables, key=lambda variable: variable.size == 0):
        image += bytes(-len(image) % variable.alignment)
        symbols[variable.name] = len(image)
        image += variable.initial.ljust(variable.size, b"\0")
    return bytes(image)


class DecodedKernel:
    """`locate` may know the source of a `.loc` better than the file that it names."""

    def __init__(
        self,
        module: Module,
        name: str | None = None,
        locate: Callable[[Location], Span | None] = lambda location: None,
    ) -> None:
        if not module.entries or (name and name not in module.entries):
            wanted = f"entry `{name}`" if name else "entry"
            raise CompileError("ptx-syntax", f"the PTX has no {wanted}")
        self._module, self._locate = module, locate
        self.entry = module.entries[name] if name else next(iter(module.entries.values()))
        symbols: dict[str, int] = {}
        self._parameters = _lay_out(self.entry.parameters, symbols)
        self._constants = _lay_out(self._variables("const"), symbols)
        self._local_bytes = len(_lay_out(self._variables("local"), symbols))
        self.static_shared_bytes = len(_lay_out(self._variables("shared"), symbols))
        #: The module's variables in global memory, by name.
        self.globals: dict[str, Array] = {}
        for variable in self._variables("global"):
            held = aligned_zeros(variable.size, variable.alignment)
            held[: len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
            self.globals[variable.name], symbols[variable.name] = held, held.ctypes.data
        self._file = RegisterFile(symbols)
        self._segments = self._decode()

    def launch(
        self,
        grid: Grid,
        parameters: Sequence[bytes],
        regions: Iterable[Region],
        *,
        threads: int | None = None,
        cluster: int | None = None,
        shared_bytes: int = 0,
        keeps_order: bool = False,
    ) -> None:
        """Runs a grid of blocks, which may reach `regions` alone. Raises `KernelError`."""
        own = [Region.of(held, f"`{name}`") for name, held in self.globals.items()]
        launch = LaunchConfig(
            grid,
            self._block_size(threads),
            self._cluster_size(cluster, grid),
            self.static_shared_bytes + shared_bytes,
            self._local_bytes,
            self.entry.registers,
            self._pack(parameters),
            self._constants,
            GlobalMemory([*regions, *own]),
            current_profile.get(),
            keeps_order,
        )
        thread_bytes = 4 * len(self._file.dtypes) + self._local_bytes + 1
        width = min(_BATCH_THREADS, _BATCH_BYTES // thread_bytes)
        step = max(1, width // (launch.threads * launch.cluster)) * launch.cluster
        blocks = range(math.prod(grid))
        resident = min(_RESIDENT_THREADS, _RESIDENT_BYTES // thread_bytes) // launch.threads
        batches = (self._run(Batch(launch, blocks[n : n + step])) for n in blocks[::step])
        with np.errstate(all="ignore"):
            run_in_turns(batches, max(min(resident, MOST_RESIDENT) // step, 1), patience=0)
        while launch.profile and launch.profile.recent:
            (instruction, *kind), cost = launch.profile.recent.popitem()
            access = AccessSite(self.span(instruction), *kind)  # type: ignore[arg-type]
            launch.profile.costs.setdefault(access, Cost()).add(cost)

    def span(self, instruction: Instruction) -> Span:
        """The source that an instruction came from, or else its line of PTX."""
        location = instruction.location
        if location and (span := self._locate(location)):
            return span
        if location and location.file in self._module.files:
            name = self._module.files[location.file]
            source = Source(name, "".join(linecache.getlines(name)))
            return Span(source, location.line, max(1, location.column))
        return ptx_span(self._module.text, instruction.line)

    def _variables(self, space: str) -> list[Declaration]:
        return [v for v in (*self._module.variables, *self.entry.variables) if v.space == space]

    def _block_size(self, threads: int | None) -> int:
        required = self.entry.required_threads
        count = threads or required or self.entry.most_threads
        if count % WARP or count > self.entry.most_threads or required not in (None, count):
            raise CallError("block-size", f"`{self.entry.name}` cannot run with {count} threads")
        return count

    def _cluster_size(self, blocks: int | None, grid: Grid) -> int:
        required = self.entry.required_cluster
        count = blocks or required or 1
        if grid[0] % count or required not in (None, count):
            message = f"`{self.entry.name}` cannot run {grid[0]} blocks in clusters of {count}"
            raise CallError("cluster-size", message)
        return count

    def _pack(self, values: Sequence[bytes]) -> bytes:
        declared = self.entry.parameters
        sizes = [parameter.size for parameter in declared]
        if [len(value) for value in values] != sizes:
            message = f"`{self.entry.name}` takes parameters of {sizes} bytes"
            raise CallError("argument-count", message)
        image = bytearray(self._parameters)
        for parameter, value in zip(declared, values, strict=True):
            start = self._file.symbols[parameter.name]
            image[start : start + parameter.size] = value
        return bytes(image)

    def _decode(self) -> list[Segment]:
        instructions = self.entry.instructions
        scopes = {outer for scope in {i.scope for i in instructions} for outer in scope.outwards()}
        labelled = {position for scope in scopes for position in scope.labels.values()}
        segments: list[Segment] = []
        starts: dict[int, int] = {}
        # All are bound first, since only then is it known which registers products hold.
        bound = [self._bind(instruction) for instruction in instructions]
        add_aliases([operands for operands, _, _ in bound])
        for position, (operands, guard, action) in enumerate(bound):
            instruction = operands.instruction
            gate = action.gate if isinstance(action, Gated) else None
            if not segments or gate or position in labelled or segments[-1].target is not None:
                starts[position] = len(segments)
                segments.append(Segment(instruction, gate))
            segments[-1].instructions.append(instruction)
            only_computes = not gate and AddressOperand not in map(type, instruction.operands)
            segments[-1].flows.append((operands.read, operands.written if only_computes else set()))
            if isinstance(action, Jump):
                segments[-1].target = len(instructions) if action.to is None else action.to
                segments[-1].condition = guard
            else:
                run = action.run if isinstance(action, Gated) else action
                segments[-1].steps.append((instruction, guard, checking_products(operands, run)))
        starts[len(instructions)] = len(segments)
        for segment in segments:
            segment.target = None if segment.target is None else starts[segment.target]
        return segments

    def _bind(self, instruction: Instruction) -> tuple[Operands, Reader | None, Action]:
        operands = Operands(instruction, self._file)
        try:
            action = decode(operands, self._module.target)
            guard = operands.reader(instruction.guard, "pred") if instruction.guard else None
        except BadPtx as error:
            labels = {(span := self.span(instruction)): _quote(instruction)}
            raise CompileError("ptx-instruction", str(error), span, labels=labels) from None
        return operands, guard, action

    def _run(self, batch: Batch) -> Coroutine:
        self._file.fill(batch)
        try:
            for stuck in ThreadScheduler(self._segments, batch).run():
                yield self._explain(stuck, batch) if stuck else None
        except ThreadFault as fault:
            raise self._explain(fault, batch) from None

    def _explain(self, fault: ThreadFault, batch: Batch) -> KernelError:
        instruction = batch.clocks.instruction
        assert instruction
        thread = int(batch.threads[0] if fault.thread is None else fault.thread)
        who = f"thread {thread % batch.clocks.everyone} of program {batch.program(thread)}"
        span = self.span(instruction)
        labels = {span: _quote(instruction)}
        if fault.earlier:
            other, text = self.span(fault.earlier), f"after {_quote(fault.earlier)}"
            labels[other] = f"{labels[span]}, {text}" if other == span else text
        return KernelError(
            fault.code, f"{who} {fault.message}", span, labels=labels, help=fault.help
        )


def _quote(instruction: Instruction) -> str:
    return f"`{instruction.opcode}` in PTX line {instruction.line}"
