"""LLVM itself, through llvmlite: text to machine code, and machine code into this process."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from tilery_compiler.diagnostics import CallError
from tilery_compiler.forks import hold_during_forks
from tilery_compiler.llvm import loading
from tilery_compiler.system import HOST

#: The memory that LLVM is expected to need at most: this much, and some for each byte of text.
_LEAST_ROOM, _ROOM_PER_BYTE = 32 << 20, 256

# llvmlite takes it for every call.
_lock = llvm.ffi.lib._lock
hold_during_forks(_lock)


@dataclass(frozen=True)
class Processor:
    """A machine as LLVM names it. LLVM aborts on a `cpu` that it does not know."""

    triple: str
    cpu: str
    features: str = ""
    #: LLVM's name for the chip itself, where `cpu` is a more modest one.
    design: str = ""


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def host() -> Processor:
    triple, name = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if triple.startswith(("aarch64-", "arm64-")):
        # A chip's name implies extensions, such as SVE, that a system or hypervisor may withhold.
        features = ",".join(f"+{each}" for each in ("neon", *sorted(HOST.arm_features())))
        return Processor(triple, HOST.least_arm, features, name)
    if not triple.startswith("x86_64"):
        message = f"Tilery makes code for x86-64 and 64-bit Arm, but this machine is `{triple}`"
        raise CallError("wrong-machine", message, help="use the target `interpreter`")
    # Every feature is listed as present or absent, so a wrong guess at the name costs only speed.
    return Processor(triple, name, llvm.get_host_cpu_features().flatten())


@cache
def _target_machine(processor: Processor) -> Any:
    _initialize()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.cpu, processor.features, opt=2, reloc="pic", codemodel="small"
    )


@contextmanager
def parsing() -> Iterator[Callable[[str], Any]]:
    """A parser whose modules share a new context, and last as long as the block.

    A traceback may leave them to the collector, which would free the context first, and crash.
    """
    with llvm.create_context() as context:
        modules = []

        def parse(text: str) -> Any:
            modules.append(llvm.parse_assembly(text, context))
            return modules[-1]

        try:
            yield parse
        finally:
            for module in modules:
                module.detach()  # The context frees those that linking has not.


def _require_room(size: int) -> None:
    """LLVM aborts when an allocation fails, so a limit that is near must be noticed before."""
    try:
        HOST.zeros(size).close()
    except OSError:
        message = f"compiling may take {size >> 20} MB, which this process cannot get"
        raise CallError("out-of-memory", message) from None


@contextmanager
def _parsed(text: str, processor: Processor) -> Iterator[Any]:
    _require_room(_LEAST_ROOM + _ROOM_PER_BYTE * len(text))
    layout = str(_target_machine(processor).target_data)
    with parsing() as parse:
        module = parse(text)
        module.triple, module.data_layout = processor.triple, layout
        module.verify()
        yield module


@contextmanager
def running_passes(module: Any, processor: Processor, *, usual: bool = False) -> Iterator[Any]:
    """Runs the passes that the block adds, after the `usual` ones if they are asked for."""
    options = llvm.create_pipeline_tuning_options(2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(_target_machine(processor), options)
    passes = builder.getModulePassManager() if usual else llvm.create_new_module_pass_manager()
    try:
        yield passes
        passes.run(module, builder)
    finally:
        # In llvmlite 0.50, `close` finds another base class's `_dispose`, which frees nothing.
        NewPassManager._dispose(passes)
        passes.detach()


def _prepare(module: Any, processor: Processor) -> Any:
    """The emitter has already folded, merged and hoisted; a full pipeline only doubles the time."""
    with running_passes(module, processor) as passes:
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_aggressive_dce_pass()
    return module


def assembly(text: str, processor: Processor) -> str:
    with _parsed(text, processor) as module:
        return str(_target_machine(processor).emit_assembly(_prepare(module, processor)))


def commented_assembly(text: str, processor: Processor) -> str:
    """With LLVM's remarks, such as which instructions spill a register."""
    machine = _target_machine.__wrapped__(processor)
    machine.set_asm_verbosity(True)
    with _parsed(text, processor) as module:
        return str(machine.emit_assembly(_prepare(module, processor)))


def assemble(text: str, processor: Processor) -> bytes:
    """Machine code from assembly, for this machine's architecture."""
    llvm.initialize_native_asmparser()
    # LLVM defines this in every COFF object, and exits if it is defined twice.
    text = re.sub(r"\t\.def\t@feat\.00;.*?@feat\.00 = \d+\n", "", text, count=1, flags=re.DOTALL)
    escaped = text.replace("\\", "\\5C").replace('"', "\\22")
    return machine_code(f'module asm "{escaped}"', processor)


def optimized_assembly(text: str, processor: Processor) -> str:
    """For code that is written a lane at a time, and so leaves more to be simplified."""
    with _parsed(text, processor) as module:
        with running_passes(module, processor, usual=True):
            pass
        return str(_target_machine(processor).emit_assembly(module))


def machine_code(text: str, processor: Processor) -> bytes:
    with _parsed(text, processor) as module:
        return bytes(_target_machine(processor).emit_object(_prepare(module, processor)))


class Library:
    """Machine code in this process. Its addresses are good for as long as it is kept."""

    def __init__(self, code: bytes, exports: Sequence[str]) -> None:
        self._owner, self._addresses = loading.load(code, exports)

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]
