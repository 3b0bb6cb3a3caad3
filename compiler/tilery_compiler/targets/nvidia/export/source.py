"""Writes a `Launcher` as C that needs only the CUDA driver. It exports one symbol."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from importlib import resources

from tilery_compiler.ir.types import DTYPES, DType
from tilery_compiler.targets.nvidia.chip import Chip
from tilery_compiler.targets.nvidia.export.calculator import CCalculator
from tilery_compiler.targets.nvidia.export.kernels import braced, definition
from tilery_compiler.targets.nvidia.export.moves import as_launch
from tilery_compiler.targets.nvidia.ptx import tensor_maps
from tilery_compiler.targets.nvidia.ptx.limits import GRID_LIMITS, USUAL_SHARED_BYTES
from tilery_compiler.targets.nvidia.ptx.manifest import FAILURE_OFFSET, HEADER, Manifest
from tilery_compiler.terms import Term, all_of
from tilery_compiler.terms.launcher import (
    MARK,
    WORKSPACE,
    Header,
    Launcher,
    RunKernel,
    refuse_prints,
)
from tilery_compiler.terms.status import ExportStatus

_INCLUDES = ("math", "stdatomic", "stdlib", "string", "cuda")
#: Before the workspace, which stays as aligned as an allocation.
_REPORT_ROOM = 256
_QUIET = """#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-variable"
#endif"""


def source_text(launcher: Launcher, header: Header, chip: Chip) -> str:
    launches = [a if isinstance(a, RunKernel) else as_launch(a, chip) for a in launcher.actions]
    manifests = {text: Manifest.from_ptx(text) for each in launches for text in each.variants}
    refuse_prints(manifests.values())
    names = {text: f"kernel{number}" for number, text in enumerate(manifests)}
    package = resources.files("tilery_compiler.targets.nvidia.export")
    asserts = any(manifest.assertions for manifest in manifests.values())
    parts = [
        f"/* {MARK} It is C11, and needs the headers and the driver of CUDA 12 or later. */",
        "\n".join(f"#include <{name}.h>" for name in _INCLUDES),
        f'#include "{header.file}"',
        _QUIET,
        _constants(len(launches), list(manifests.values())),
        *(
            package.joinpath(name).read_text("utf-8").strip()
            for name in ("numbers.c", "launching.c")
        ),
        *(definition(name, text) for text, name in names.items()),
        _function(launcher, header, launches, names, _REPORT_ROOM * asserts),
    ]
    return "\n\n".join(parts) + "\n"


def _constants(launches: int, manifests: Sequence[Manifest]) -> str:
    """Those that launching.c uses. No array of C's may be empty."""
    counts = [(len(each.parameters), len(each.tensor_maps)) for each in manifests] or [(0, 0)]
    generations = " || ".join(f"(n) == {n}" for n in tensor_maps.BLACKWELL)
    values = {
        "MOST_LAUNCHES": max(launches, 1),
        "MOST_PARAMETERS": max(map(sum, counts)) + 4,  # with a grid and a report
        "MOST_MAPS": max(1, *(maps for _, maps in counts)),
        **{f"GRID_LIMIT_{axis}": limit for axis, limit in enumerate(GRID_LIMITS)},
        "USUAL_SHARED_BYTES": USUAL_SHARED_BYTES,
        "REPORT_BYTES": HEADER.size,
        "FAILURE_OFFSET": FAILURE_OFFSET,
        "SMALL_BYTES": tensor_maps.SMALL_BYTES,
        "WRONG_BIT": tensor_maps.WRONG_BIT,
        "IS_BLACKWELL(n)": f"({generations})",
    }
    return "\n".join(f"#define {name} {value}" for name, value in values.items())


def _function(
    launcher: Launcher,
    header: Header,
    launches: Sequence[RunKernel],
    names: Mapping[str, str],
    report_room: int,
) -> str:
    lines: list[str] = []
    terms = CCalculator(lines)
    for place, (term, kind) in enumerate(launcher.parameters.items()):
        _receive(f"p{place}", term, kind, terms, lines)
    for condition, status in launcher.checks.items():
        lines.append(f"if (!holds({terms[condition]})) return {status.c_name};")
    size = terms[launcher.workspace_bytes + report_room]
    lines += [
        "CUdeviceptr memory = 0;",
        f"int status = allocate(&memory, {size}.whole, stream);",
        "if (status) return status;",
    ]
    terms.provide(WORKSPACE, f"whole((int64_t)memory + {report_room})")
    listed = [_launch(launch, names, terms) for launch in launches]
    table = ",\n        ".join(listed or ["{0}"])
    lines.append(f"const struct launch launches[] = {{\n        {table}}};")
    lines.append(f"return run(launches, {len(launches)}, memory, stream);")
    parameters = [f"{kind} p{place}" for place, kind in enumerate(header.types)]
    head = f"int {launcher.symbol}({', '.join([*parameters, 'CUstream stream'])}) {{"
    return "\n    ".join([head, *lines]) + "\n}"


def _receive(
    name: str, term: Term, kind: DType | Sequence[Term], terms: CCalculator, lines: list[str]
) -> None:
    if isinstance(kind, DType):
        terms.provide(term, f"real({name})" if kind.is_float else f"whole((int64_t){name})")
        return
    lines.append(f"if (!{name}) return {ExportStatus.NULL.c_name};")
    for place, field in enumerate(kind):
        terms.provide(field, f"field({name}, {place})")


def _launch(launch: RunKernel, names: Mapping[str, str], terms: CCalculator) -> str:
    runs = math.prod(launch.grid) > 0
    choices = (
        f"holds({terms[all_of([runs, condition])]}) ? &{names[text]} : "
        for text, condition in launch.variants.items()
    )
    types = Manifest.from_ptx(next(iter(launch.variants))).parameters
    pairs = zip(launch.arguments, types, strict=True)
    arguments = [terms.argument(value, DTYPES.get(name)) for value, name in pairs]
    grid = braced(terms[extent] for extent in launch.grid)
    listed = f"(number[]){braced(arguments)}" if arguments else "NULL"
    return braced([f"{''.join(choices)}NULL", grid, listed])
