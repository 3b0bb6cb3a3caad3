"""The C header of an exported function. It describes every argument and every status."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Mapping

from tilery.export.planner import Export
from tilery.frontend.signature import Parameter
from tilery_compiler.ir.types import DType
from tilery_compiler.terms.launcher import MARK
from tilery_compiler.terms.status import ExportStatus

_STATUSES = {
    ExportStatus.OK: "The outputs are complete.",
    ExportStatus.NULL: "An argument, or the data of an array with elements, is NULL.",
    ExportStatus.ALIGNMENT: "An array's data is not aligned to its element.",
    ExportStatus.SHAPE: "A size is negative, or is not what the array's shape must be.",
    ExportStatus.STRIDES: "An output overlaps itself, or an array's strides cannot be used.",
    ExportStatus.ALIAS: "An output overlaps an array that it may not.",
    ExportStatus.REQUIRE: "A condition of the spec's `require` does not hold.",
    ExportStatus.RANGE: "The grid or a scalar cannot be computed, or is out of range.",
    ExportStatus.NOT_COMPILED: "These sizes need constants that were not compiled.",
    ExportStatus.MEMORY: "There is no memory for scratch.",
    ExportStatus.ASSERTION: "An `assert` failed. Outputs may be partly written.",
    ExportStatus.DEADLOCK: "Programs wait for each other for ever. Outputs may be partly written.",
}
_ROLES = {"in": "read", "out": "written", "inout": "read and written"}
#: With no header of CUDA's, this is what both `CUstream` and `cudaStream_t` point to.
_STREAM = "struct CUstream_st"
_LAST_ON_HOST = "int); /* threads: at most this many; 0 for one on each processor */"
_LAST_ON_DEVICE = f"{_STREAM} *); /* stream: a CUstream or cudaStream_t of the current context */"


def c_types(export: Export) -> list[str]:
    """Of the op's parameters."""
    symbol = export.launcher.symbol
    return [
        f"const struct {symbol}_{_ascii(p.name)} *" if p.is_array else _c_type(dtype)
        for p, dtype in export.parameters
    ]


def header_text(export: Export) -> str:
    symbol, spec, is_on_device = export.launcher.symbol, export.spec, bool(export.target.devices)
    arrays = [(p, dtype) for p, dtype in export.parameters if p.is_array]
    # Names stand in comments, since any of them may be a keyword or a macro in C.
    listed = c_types(export)
    notes = [p.name if p.is_array else str(p) for p, _ in export.parameters]
    lines = [f"    {kind}, /* {_inert(note)} */" for kind, note in zip(listed, notes, strict=True)]
    flags = f", {' and '.join(export.target.link_flags)}" if export.target.link_flags else ""
    kind = "source" if export.target.export_suffix == ".c" else "object"
    parts = [
        _comment([f"{MARK} Link with the {kind} file of this name{flags}."]),
        f"#ifndef TILERY_INCLUDED_{symbol}\n#define TILERY_INCLUDED_{symbol}",
        "#include <stdbool.h>\n#include <stdint.h>",
        _statuses(),
        *[f"{_STREAM};"] * is_on_device,
        *(_structure(export, parameter, dtype) for parameter, dtype in arrays),
    ]
    function = [
        _comment([f"{spec.name}{spec.signature}", *spec.doc.split("\n\n"), *_notes(export)]),
        '#ifdef __cplusplus\nextern "C"\n#endif',
        f"int {symbol}(",
        *lines,
        f"    {_LAST_ON_DEVICE if is_on_device else _LAST_ON_HOST}",
    ]
    return "\n\n".join([*parts, "\n".join(function), "#endif"]) + "\n"


def _statuses() -> str:
    """Each has its own guard, so that headers of different releases can be used together."""
    lines = []
    for status, meaning in _STATUSES.items():
        name = status.c_name
        lines += [f"#ifndef {name}", f"#define {name} {status.value} /* {meaning} */", "#endif"]
    return "\n".join(lines)


def _structure(export: Export, parameter: Parameter, dtype: DType) -> str:
    name, rank = parameter.name, len(parameter.shape)
    notes = [f"{name}: {parameter.type_text}, of {dtype}; {_ROLES[parameter.access]}."]
    if parameter.default:
        notes.append(f"It is first filled with {parameter.default}.")
    others = [p for p, _ in export.parameters if p.is_array and p is not parameter]
    reads = parameter.access == "in"
    partners = [
        p.name for p in others if (reads and p.access == "in") or export.may_overlap(name, p.name)
    ]
    notes.append(f"It may overlap {', '.join(partners) or 'no other array'}.")
    if reads and any(p.access != "in" and p.name in partners for p in others):
        notes.append("Where it overlaps an output, it is copied first.")
    if name in export.contiguous:
        notes.append(f"It must be contiguous from axis {export.contiguous[name]} on.")
    if name in export.aligned:
        notes.append("It is fastest if each row starts and ends at a multiple of 16 bytes.")
    bits = f" /* The bits of each {dtype}. */" if dtype.is_narrow_float else ""
    sizes = (str(axis).removeprefix("...").removeprefix("const ") for axis in parameter.shape)
    lines = [
        _comment([" ".join(notes)]),
        f"struct {export.launcher.symbol}_{_ascii(name)} {{",
        f"    {'const ' * reads}{_c_type(dtype)} *data;{bits}",
        "    int64_t offset; /* The first element is data[offset]. */",
    ]
    if rank:
        lines.append(f"    int64_t shape[{rank}]; /* {_inert(', '.join(sizes))} */")
        lines.append(f"    int64_t strides[{rank}]; /* In elements. Fastest if the last is 1. */")
    return "\n".join([*lines, "};"])


def _notes(export: Export) -> Iterator[str]:
    fixed = ", ".join(f"{name} = {value!r}" for name, value in export.fixed.items())
    yield f"Compiled for {export.target}" + (f", with {fixed}." if fixed else ".")
    for kernel, values in export.compiled:
        if listed := "; ".join(f"{name} in {compiled}" for name, compiled in values.items()):
            yield f"The kernel {kernel} is compiled for {listed}."
    if export.winners:
        yield "Tuned for " + "; ".join(_listed(winner.key) for winner in export.winners) + "."
    for condition in export.conditions:
        yield f"Requires {condition}."
    if export.target.devices:
        yield (
            "The arrays' data is on the device. The work is put on the stream, and only a kernel "
            "that asserts is waited for. Returns TILERY_OK, a TILERY_ERROR, or minus the CUresult "
            "with which the driver failed. Any thread may call it."
        )
    else:
        yield "Returns TILERY_OK or a TILERY_ERROR. It keeps no state, so any thread may call it."


def _listed(key: Mapping[str, object]) -> str:
    return ", ".join(f"{text} = {value}" for text, value in key.items()) or "all sizes"


def _c_type(dtype: DType) -> str:
    named = {"bool": "bool", "f32": "float", "f64": "double"}
    return named.get(dtype.name) or f"{'' if dtype.kind == 'signed' else 'u'}int{dtype.bits}_t"


def _ascii(name: str) -> str:
    return "".join(c if c.isascii() else f"u{ord(c):04x}" for c in name)


def _inert(text: str) -> str:
    """Text that can neither end a comment nor start one."""
    printable = "".join(c if c.isprintable() else " " for c in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable)


def _comment(paragraphs: list[str]) -> str:
    wrapped = (textwrap.wrap(_inert(text), 94) for text in paragraphs)
    blocks = ("\n".join(f" * {line}" for line in lines) for lines in wrapped if lines)
    return "/*" + "\n *\n".join(blocks)[2:] + " */"
