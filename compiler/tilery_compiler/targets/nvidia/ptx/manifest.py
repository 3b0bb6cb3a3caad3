"""What a launch must know about a kernel. It travels inside the PTX, as a comment of JSON.

    manifest = Manifest.from_ptx(text)
    parameters = manifest.encode(grid, arguments, report_address, encode_map)
    ...  # run `entry` on `blocks(...)`, each with `threads` and `shared_bytes` of dynamic memory
    manifest.deliver(report)

Tensor maps follow the kernel's own parameters, and then, if blocks are persistent, the grid.
A kernel that asserts or prints takes one more parameter, last: the address of its *report*,
`report_bytes` of global memory that is aligned to 16 and whose first `HEADER.size` bytes are zero.
"""

from __future__ import annotations

import json
import math
import re
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from urllib.parse import quote, unquote

import numpy as np

from tilery_compiler.backend import Argument, BoundedPointer, Grid
from tilery_compiler.diagnostics import CompileError, Source, Span
from tilery_compiler.ir.types import DTYPES, numpy_dtype
from tilery_compiler.reports import BadManifest, Print, Reports
from tilery_compiler.targets.nvidia.ptx.limits import check_grid
from tilery_compiler.targets.nvidia.ptx.tensor_maps import Recipe, TensorMap, suits

#: Starts a report: the number of the first assertion that failed or 0, its program's three
#: coordinates, and the bytes of lines that prints have asked for, which may be more than fit.
HEADER = struct.Struct("<I3iQ8x")
FAILURE_OFFSET, ASKED_OFFSET = 0, 16
#: Starts a line: the number of its print and its program's coordinates. The tiles follow.
LINE = struct.Struct("<I3i")
#: The room for the lines of one launch.
PRINT_BYTES = 4 << 20

_MARK = "// tilery-manifest "


@dataclass
class Manifest(Reports):
    entry: str
    #: Element types by name, such as `i32` and `*f16`.
    parameters: list[str]
    threads: int
    shared_bytes: int = 0
    #: The blocks that run each program. They follow one another along the grid's first axis.
    cluster: int = 1
    #: If blocks are persistent, and run many programs each: how many a multiprocessor gets.
    resident: int = 0
    tensor_maps: list[Recipe] = field(default_factory=list)
    #: The length of each print's line.
    line_bytes: list[int] = field(default_factory=list)
    #: The text of the lines that `.loc` names, by file name and then line number.
    sources: dict[str, dict[str, str]] = field(default_factory=dict)

    def to_comment(self) -> str:
        return f"{_MARK}{json.dumps(asdict(self))}\n"

    @classmethod
    def from_ptx(cls, text: str) -> Manifest:
        found = re.search(f"^{_MARK}(.*)$", text, re.MULTILINE)
        try:
            if not found:
                raise BadManifest("the manifest is missing")
            return cls.from_json(found[1])
        except BadManifest as error:
            message = f"this PTX cannot be launched: {error}"
            hint = f"make it with `tilery compile --emit ptx`, and keep its `{_MARK.strip()}` line"
            raise CompileError("ptx-manifest", message, help=hint) from None

    def _makes_sense(self, name: str) -> bool:
        match name:
            case "parameters":
                return all(kind.removeprefix("*") in DTYPES for kind in self.parameters)
            case "threads" | "cluster":
                return bool(getattr(self, name) > 0)
            case "shared_bytes" | "resident":
                return bool(getattr(self, name) >= 0)
            case "tensor_maps":
                return all(suits(recipe, self.parameters) for recipe in self.tensor_maps)
            case "line_bytes":
                is_whole = len(self.line_bytes) == len(self.prints)
                return is_whole and all(map(_fits, self.prints, self.line_bytes))
        return super()._makes_sense(name)

    def add_line(self, span: Span) -> tuple[str, int]:
        """Keeps the text of a line. Gives its file, as `.file` may spell it, and its number."""
        file = quote(span.source.name, safe="/:<>", errors="replace")
        if (text := span.source.line(span.line)) is not None:
            self.sources.setdefault(file, {})[str(span.line)] = text
        return file, span.line

    def span(self, file: str, line: int, column: int) -> Span:
        """The place that a `.loc` names."""
        text = self.sources.get(file, {}).get(str(line))
        return Span(Source.excerpt(unquote(file), line, text), line, column)

    @property
    def report_bytes(self) -> int:
        """0 if the kernel takes no report."""
        if self.prints:
            return HEADER.size + PRINT_BYTES
        return HEADER.size if self.assertions else 0

    def blocks(self, grid: Grid, multiprocessors: int) -> Grid:
        """The grid of blocks that runs a grid of programs."""
        check_grid(grid, self.cluster)
        if self.resident:
            check_grid((count := math.prod(grid), 1, 1), self.cluster)
            grid = min(count, max(1, multiprocessors * self.resident // self.cluster)), 1, 1
        return grid[0] * self.cluster, grid[1], grid[2]

    def encode(
        self,
        grid: Grid,
        arguments: Sequence[Argument],
        report_address: int,
        encode_map: Callable[[TensorMap], bytes],
    ) -> list[bytes]:
        """The bytes of each parameter of the entry."""
        with np.errstate(over="ignore"):
            encoded = [_encode(*pair) for pair in zip(self.parameters, arguments, strict=True)]
        for recipe in self.tensor_maps:
            encoded.append(encode_map(TensorMap.from_recipe(recipe, self.parameters, arguments)))
        encoded += [size.to_bytes(4, "little") for size in grid] if self.resident else []
        return [*encoded, report_address.to_bytes(8, "little")] if self.report_bytes else encoded

    def deliver(self, report: bytes | memoryview) -> None:
        """Shows what a finished launch printed, then raises `KernelError` if an assertion failed.

        The first `used_bytes` of the report are enough.
        """
        failed, x, y, z, asked = HEADER.unpack_from(report)
        lines, start = memoryview(report)[HEADER.size : used_bytes(report)], 0
        # The first line that did not fit leaves its number, if there is room for that.
        while start + LINE.size <= len(lines):
            number, *program = LINE.unpack_from(lines, start)
            if number >= len(self.prints) or start + self.line_bytes[number] > len(lines):
                break
            self.show(number, lines[start:], program)
            start += self.line_bytes[number]
        if asked > start:
            sys.stderr.write(f"a launch prints up to {PRINT_BYTES >> 20} MiB; the rest was lost\n")
        if failed:
            raise self.failure(failed, (x, y, z))


def _fits(line: Print, length: int) -> bool:
    ends = [LINE.size]
    for dtype, shape, offset, strides in line["tiles"]:
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        ends.append(last + numpy_dtype(dtype).itemsize)
    return max(ends) <= length


def used_bytes(header: bytes | memoryview) -> int:
    """How much of a report is worth reading, given its header."""
    asked: int = HEADER.unpack_from(header)[-1]
    return HEADER.size + min(asked, PRINT_BYTES)


def _encode(name: str, argument: Argument) -> bytes:
    if isinstance(argument, BoundedPointer):
        return argument.address.to_bytes(8, "little")
    return bytes(DTYPES[name].numpy.type(argument).tobytes())
