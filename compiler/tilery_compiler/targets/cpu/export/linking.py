"""Makes one object file of a launcher, its kernels and their threads. It exports one symbol."""

from __future__ import annotations

import re
from importlib import resources

import llvmlite.binding as llvm

from tilery_compiler.diagnostics import CallError
from tilery_compiler.llvm import jit
from tilery_compiler.llvm.host import module_of
from tilery_compiler.targets.cpu.export.function import ExportedFunction, Linked
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.manifest import ENTRY_SYMBOL, MANIFEST_SYMBOL, CpuManifest
from tilery_compiler.targets.cpu.runtime import cooperative
from tilery_compiler.terms.launcher import MARK, Launcher, RunKernel


def object_file(launcher: Launcher, machine: Machine) -> bytes:
    launches = [action for action in launcher.actions if isinstance(action, RunKernel)]
    texts = dict.fromkeys(text for launch in launches for text in launch.variants)
    kernels = {text: Linked(f"kernel{n}", _manifest(text)) for n, text in enumerate(texts)}
    if any(kernel.manifest.prints for kernel in kernels.values()):
        message = "a kernel that prints needs Python to show its tiles"
        raise CallError("not-exportable", message, help="take out its `print`")
    with jit.parsing() as parse:
        module = parse(ExportedFunction(launcher, kernels, machine).module() + _marked())
        for name in ("export/threads.ll", "runtime/pool.ll"):
            module.link_in(
                parse(resources.files("tilery_compiler.targets.cpu").joinpath(name).read_text())
            )
        if any(kernel.manifest.may_wait for kernel in kernels.values()):
            monotonic = 6 if "apple" in machine.processor.triple else 1
            module.link_in(parse(module_of(cooperative.writers(), monotonic)))
        for text, (symbol, _) in kernels.items():
            kernel = parse(text)
            _hide_all_but(kernel, ENTRY_SYMBOL)
            kernel.get_function(ENTRY_SYMBOL).name = symbol
            module.link_in(kernel)
        _hide_all_but(module, launcher.symbol)
        # Dropping what is unused also drops the pool's calls of Python.
        with jit.running_passes(module, machine.processor) as passes:
            passes.add_global_dead_code_eliminate_pass()
        return jit.machine_code(str(module), machine.processor)


def _marked() -> str:
    return (
        f'@mark = internal constant [{len(MARK)} x i8] c"{MARK}"\n'
        '@llvm.compiler.used = appending global [1 x ptr] [ptr @mark], section "llvm.metadata"\n'
    )


def _hide_all_but(module: llvm.ModuleRef, symbol: str) -> None:
    for value in (*module.functions, *module.global_variables):
        if not (value.is_declaration or value.name == symbol or value.name.startswith("llvm.")):
            value.linkage = "internal"


def _manifest(text: str) -> CpuManifest:
    found = re.search(rf'^@{MANIFEST_SYMBOL} = .*? c"(.*)\\00"', text, re.MULTILINE)
    assert found
    return CpuManifest.from_json(found[1].replace("\\22", '"').replace("\\5C", "\\").encode())
