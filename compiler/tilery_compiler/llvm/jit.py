"""LLVM itself, through llvmlite: text to machine code, and machine code into this process."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

_library_names = itertools.count()


@dataclass(frozen=True)
class Processor:
    """A machine as LLVM names it. LLVM aborts on a `cpu` that it does not know."""

    triple: str
    cpu: str
    features: str = ""


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def host() -> Processor:
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _target_machine(processor: Processor) -> Any:
    _initialize()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.cpu, processor.features, opt=2, reloc="pic", codemodel="small"
    )


def _parse(text: str, processor: Processor) -> Any:
    machine = _target_machine(processor)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    return module


def _prepare(text: str, processor: Processor) -> Any:
    """The emitter has already folded, merged and hoisted; a full pipeline only doubles the time."""
    module = _parse(text, processor)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, pass_builder(processor))
    return module


def pass_builder(processor: Processor) -> Any:
    options = llvm.create_pipeline_tuning_options(2)
    return llvm.create_pass_builder(_target_machine(processor), options)


def assembly(text: str, processor: Processor) -> str:
    return str(_target_machine(processor).emit_assembly(_prepare(text, processor)))


def optimized_assembly(text: str, processor: Processor) -> str:
    """For code that is written a lane at a time, and so leaves more to be simplified."""
    module, machine = _parse(text, processor), _target_machine(processor)
    options = llvm.create_pipeline_tuning_options(2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return str(machine.emit_assembly(module))


def machine_code(text: str, processor: Processor) -> bytes:
    return bytes(_target_machine(processor).emit_object(_prepare(text, processor)))


@cache
def _engine() -> Any:
    _initialize()
    return llvm.create_lljit_compiler()


class Library:
    """Machine code in this process. Its addresses are good for as long as it is kept."""

    def __init__(
        self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._tracker = builder.link(_engine(), f"tilery{next(_library_names)}")

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])
