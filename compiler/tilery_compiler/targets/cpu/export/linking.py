"""Makes one object file of a launcher, its kernels and their threads. It exports one symbol."""

from __future__ import annotations

import re
from importlib import resources

from tilery_compiler.llvm import jit
from tilery_compiler.llvm.host import hide_all_but, linked, module_of
from tilery_compiler.targets.cpu.export.function import ExportedFunction, Linked
from tilery_compiler.targets.cpu.machine import Machine
from tilery_compiler.targets.cpu.manifest import ENTRY_SYMBOL, MANIFEST_SYMBOL, CpuManifest
from tilery_compiler.targets.cpu.runtime import cooperative
from tilery_compiler.terms.launcher import MARK, Launcher, RunKernel, refuse_prints


def object_file(launcher: Launcher, machine: Machine) -> bytes:
    launches = [action for action in launcher.actions if isinstance(action, RunKernel)]
    texts = dict.fromkeys(text for launch in launches for text in launch.variants)
    kernels = {text: Linked(f"kernel{n}", _manifest(text)) for n, text in enumerate(texts)}
    refuse_prints(kernel.manifest for kernel in kernels.values())
    package = resources.files("tilery_compiler.targets.cpu")
    modules = [
        ExportedFunction(launcher, kernels, machine).module() + _marked(),
        *(package.joinpath(n).read_text("utf-8") for n in ("export/threads.ll", "runtime/pool.ll")),
        *(_renamed(text, kernel.symbol) for text, kernel in kernels.items()),
    ]
    if any(kernel.manifest.may_wait for kernel in kernels.values()):
        modules.append(module_of(cooperative.writers()))
    # Dropping what is unused also drops the pool's calls of Python.
    text = linked(modules, [launcher.symbol], machine.processor)
    return jit.machine_code(text, machine.processor)


def _renamed(text: str, symbol: str) -> str:
    with jit.parsing() as parse:
        hide_all_but(kernel := parse(text), [ENTRY_SYMBOL])
        kernel.get_function(ENTRY_SYMBOL).name = symbol
        return str(kernel)


def _marked() -> str:
    return (
        f'@mark = internal constant [{len(MARK)} x i8] c"{MARK}"\n'
        '@llvm.compiler.used = appending global [1 x ptr] [ptr @mark], section "llvm.metadata"\n'
    )


def _manifest(text: str) -> CpuManifest:
    found = re.search(rf'^@{MANIFEST_SYMBOL} = .*? c"(.*)\\00"', text, re.MULTILINE)
    assert found
    return CpuManifest.from_json(found[1].replace("\\22", '"').replace("\\5C", "\\").encode())
