"""LLVM's text to PTX, and PTX to machine code. A launch needs only the first: drivers assemble."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

from tilery_compiler.diagnostics import CallError, CompileError
from tilery_compiler.llvm import jit
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest


def to_ptx(module: str, chip: Chip) -> str:
    """The manifest is the module's first comment, and becomes the PTX's."""
    manifest = Manifest.from_ptx(module.partition("\n")[0].removeprefix("; "))
    code = jit.optimized_assembly(module, chip.processor(module))
    return manifest.to_comment() + re.sub(r"\t// (begin|end) inline asm\n", "", code)


@dataclass(frozen=True)
class Cubin:
    code: bytes
    #: What the assembler said.
    log: str

    def _count(self, pattern: str) -> int:
        found = re.search(pattern, self.log)
        return int(found[1]) if found else 0

    @property
    def registers(self) -> int:
        return self._count(r"[Uu]sed (\d+) registers")

    @property
    def spilled_bytes(self) -> int:
        return self._count(r"(\d+) bytes spill stores")

    @property
    def notes(self) -> list[str]:
        """The codes with which the assembler says that it had to make `wgmma` wait."""
        return sorted(set(re.findall(r"\bC75\d\d\b", self.log)))


@lru_cache(maxsize=8)
def to_cubin(ptx: str, chip: Chip) -> Cubin:
    """nvJitLink assembles a module as one part of several, and for that ignores `setmaxnreg`."""
    own = re.search(rf"^\.target (sm_{chip.capability}a)\b", ptx, re.MULTILINE)
    target = f"-arch={own[1] if own else f'sm_{chip.capability}'}"
    if "setmaxnreg" in ptx and (ptxas := _find_ptxas()):
        return _assembled_whole(ptx, target, ptxas)
    return _linked(ptx, target)


def _find_ptxas() -> str | None:
    """The toolkit's, or else the one that comes with Triton."""
    triton = PathFinder.find_spec("triton")
    folders = triton.submodule_search_locations if triton else None
    bundled = (Path(folder, "backends", "nvidia", "bin") for folder in folders or ())
    return shutil.which("ptxas") or shutil.which("ptxas", path=os.pathsep.join(map(str, bundled)))


def _assembled_whole(ptx: str, target: str, ptxas: str) -> Cubin:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_bytes(ptx.encode())
        done = subprocess.run([ptxas, target, "-v", source, "-o", cubin], capture_output=True)
        log = (done.stdout + done.stderr).decode(errors="replace")
        if done.returncode:
            raise CompileError("assembler", f"ptxas refused the PTX: {log.strip()}")
        return Cubin(cubin.read_bytes(), log)


def _linked(ptx: str, target: str) -> Cubin:
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    except (ImportError, RuntimeError):
        hint = "install it with `pip install 'tilery[nvjitlink]'`; launching does not need it"
        raise CallError("no-assembler", "machine code takes nvJitLink", help=hint) from None
    options = [target, "-verbose", "-no-cache"]
    handle = None
    try:
        handle, text = nvjitlink.create(len(options), options), ptx.encode()
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(handle)
        code = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, code)
        log = bytearray(nvjitlink.get_info_log_size(handle))
        nvjitlink.get_info_log(handle, log)
        return Cubin(bytes(code), log.decode(errors="replace"))
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle) if handle else 0)
        if log:
            nvjitlink.get_error_log(handle, log)
        reason = log.decode(errors="replace").strip("\0\n") or str(error)
        raise CompileError("assembler", f"nvJitLink refused the PTX: {reason}") from None
    finally:
        if handle:
            nvjitlink.destroy(handle)
