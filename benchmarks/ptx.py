"""Compiles the same kernels with Triton and with Tilery, and counts their machine instructions.

    python -m benchmarks.ptx [NAME ...] [--save FOLDER]

It needs no GPU. Both compilers' PTX goes through the assembler that comes with Triton.
"""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import time
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import triton
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from triton.backends.compiler import GPUTarget

import tilery
from benchmarks import ptx_kernels

_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


@dataclass(frozen=True)
class Case:
    name: str
    #: Of the run-time parameters. Pointers and integers are promised to be multiples of 16.
    types: str
    constants: dict[str, int]
    options: dict[str, int] = field(default_factory=dict)
    #: The shapes of the f16 arguments with which the library's and a declared kernel do the same.
    shapes: tuple[tuple[int, ...], ...] = ()


_MATMUL = {"BM": 128, "BN": 128, "BK": 32}
CASES = (
    Case("add", "*fp32 *fp32 *fp32 i32", {"BLOCK": 1024}),
    Case("softmax", "*fp32 *fp32 i32", {"BLOCK": 1024}),
    Case("layer_norm", "*fp16 *fp16 *fp16 *fp16 i32 fp32", {"BLOCK": 1024}),
    Case("transpose", "*fp32 *fp32 i32 i32", {"BLOCK": 64}),
    Case("matmul", "*fp16 *fp16 *fp16 i32 i32 i32", _MATMUL, shapes=((256, 256),) * 2),
    Case(
        "attention",
        "*fp16 *fp16 *fp16 *fp16 i32 fp32",
        {"BM": 128, "BN": 64, "D": 64},
        shapes=((2, 256, 64),) * 3,
    ),
    Case(
        "conv2d",
        "*fp16 *fp16 *fp16 i32 i32 i32 i32",
        {"BF": 128, "PIXELS": 128, "BC": 32},
        shapes=((8, 128, 66, 66), (128, 128, 3, 3)),
    ),
)


@dataclass(frozen=True)
class Assembled:
    #: By address.
    instructions: dict[int, str]
    log: str

    @property
    def loop(self) -> list[str]:
        """The first innermost one that has matrix instructions. A later one takes the edges."""
        loops = (
            [text for at, text in self.instructions.items() if int(found[1], 16) <= at <= address]
            for address, jump in self.instructions.items()
            if (found := re.search(r"\bBRA\b.*\b0x([0-9a-f]+)", jump))
        )
        return next(filter(products, loops), [])

    def count(self, pattern: str) -> int:
        found = re.search(pattern, self.log)
        return int(found[1]) if found else 0

    @property
    def accesses(self) -> str:
        """The kinds of access to global memory."""
        found = re.findall(r"\b(LDGSTS|LDG|STG|UTMALDG|UTMASTG)((?:\.\w+)+)", self.text)
        widths = ("128", "64", "U16", "U8", "2D", "3D", "4D")
        kinds = {f"{op}.{next((w for w in widths if f'.{w}' in rest), 32)}" for op, rest in found}
        return " ".join(sorted(kinds))

    @property
    def text(self) -> str:
        return "".join(f"{at:04x}  {text}\n" for at, text in self.instructions.items())


def products(instructions: list[str]) -> int:
    return sum("MMA." in text for text in instructions)


def assemble(ptx: str) -> Assembled:
    def run(tool: str, *arguments: str | Path) -> str:
        done = subprocess.run([_TOOLS / tool, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{tool} failed: {done.stderr}")
        return done.stdout + done.stderr

    (target,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = run("ptxas-blackwell", "-v", f"-arch={target}", source, "-o", cubin)
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", run("cuobjdump", "-sass", cubin))
    return Assembled({int(at, 16): text for at, text in lines if text != "NOP"}, log)


def compile_to_ptx(compiler: Any, case: Case, capability: int) -> str:
    """`compiler` is the module `triton` or `tilery`."""
    plain = getattr(ptx_kernels, case.name)
    function = types.FunctionType(plain.__code__, {**vars(ptx_kernels), "tl": compiler.language})
    function.__annotations__ = dict.fromkeys(case.constants, compiler.language.constexpr)
    kernel, kinds = compiler.jit(function), case.types.split()
    signature = dict(
        zip(kernel.arg_names, [*kinds, *["constexpr"] * len(case.constants)], strict=True)
    )
    promises = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds) if kind != "fp32"}
    make_source = triton.compiler.ASTSource if compiler is triton else tilery.ASTSource
    source = make_source(kernel, signature, case.constants, promises)
    target = GPUTarget("cuda", capability, 32) if compiler is triton else f"cuda:sm_{capability}"
    return str(compiler.compile(source, target=target, options=case.options).asm["ptx"])


def library_ptx(case: Case, capability: int) -> str:
    op = getattr(tilery.ops, case.name)
    known = {*op.dispatcher.spec.keywords} - {*op.dispatcher.spec.signature.sizes}
    settings = case.options | {name: n for name, n in case.constants.items() if name in known}
    return _op_ptx(op, case.shapes, settings, capability)


def declared_ptx(case: Case, capability: int) -> str:
    op: Any = tilery.load(Path(__file__).parent / "kernels" / f"{case.name}.yaml")
    return _op_ptx(op, case.shapes, case.options, capability)


def _op_ptx(
    op: Any, shapes: Sequence[tuple[int, ...]], settings: dict[str, int], capability: int
) -> str:
    arrays = tuple(np.zeros(shape, np.float16) for shape in shapes)
    settings = {"num_warps": 4, "num_stages": 3} | settings
    # Any earlier ones pack its operands.
    *_, launch = op.dispatcher.prepare(arrays, settings, f"cuda:sm_{capability}").plan.launches
    return str(launch.variant().compilation.text("ptx"))


def contenders(case: Case, capability: int) -> Iterator[tuple[str, str, float]]:
    """Each one's name, its PTX, and the seconds that its compile took."""
    for compiler in (triton, tilery):
        start = time.perf_counter()
        yield (
            compiler.__name__,
            compile_to_ptx(compiler, case, capability),
            time.perf_counter() - start,
        )
    for name, make in (("library", library_ptx), ("declared", declared_ptx)) if case.shapes else ():
        start = time.perf_counter()
        yield name, make(case, capability), time.perf_counter() - start


def main(
    only: Annotated[list[str] | None, typer.Argument(help="The names of kernels.")] = None,
    save: Annotated[Path | None, typer.Option(help="A folder for PTX and machine code.")] = None,
) -> None:
    if unknown := set(only or ()) - {case.name for case in CASES}:
        raise typer.BadParameter(f"there is no {', '.join(sorted(unknown))}")
    columns = "Kernel|Chip|From|Compile, s|Registers|Spills|Accesses|Total|Loop (MMA)|Ratio|Notes"
    table = Table(*columns.split("|"), box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = os.environ["TILERY_CACHE_DIR"] = cache
        os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"
        # Each compiler's first run pays for its imports.
        list(contenders(replace(CASES[4], constants=dict.fromkeys(_MATMUL, 16)), 80))
        for case in (case for case in CASES if not only or case.name in only):
            for capability in (80, 90):
                for row in _rows(case, capability, save):
                    table.add_row(case.name, f"sm_{capability}", *map(str, row))
    Console(width=200).print(table)


def _rows(case: Case, capability: int, save: Path | None) -> Iterator[tuple[object, ...]]:
    """The ratio is to Triton's count: of the main loop if there is one, and otherwise of all."""
    yardstick = 0
    for name, ptx, seconds in contenders(case, capability):
        code = assemble(ptx)
        if save:
            save.mkdir(parents=True, exist_ok=True)
            (save / f"{case.name}.sm_{capability}.{name}.ptx").write_text(ptx)
            (save / f"{case.name}.sm_{capability}.{name}.sass").write_text(code.text)
        count = len(code.loop or code.instructions)
        yardstick = yardstick or count
        yield (
            *(name, f"{seconds:.2f}", code.count(r"Used (\d+) registers")),
            *(code.count(r"(\d+) bytes spill stores"), code.accesses, len(code.instructions)),
            *(f"{count} ({products(code.loop)})" if code.loop else "", f"{count / yardstick:.2f}"),
            " ".join(sorted(set(re.findall(r"C75\d\d", code.log)))),
        )


if __name__ == "__main__":
    typer.run(main)
