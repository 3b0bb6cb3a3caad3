"""A kernel's PTX and manifest, as the `struct kernel` of launching.c."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tilery_compiler.ir.types import DTYPES
from tilery_compiler.targets.nvidia.ptx.manifest import Manifest
from tilery_compiler.targets.nvidia.ptx.tensor_maps import Recipe, driver_names

#: C promises literals of 4,095 characters, once neighbours are joined.
_LONGEST_PIECE = 4000


def definition(name: str, ptx: str) -> str:
    manifest = Manifest.from_ptx(ptx)
    code = ptx.partition("\n")[2].encode()
    parts = [
        f"static _Atomic(CUlibrary) {name}_library;",
        f"static const char *const {name}_ptx[] = {{\n{_pieces(code)}NULL}};",
    ]
    if manifest.tensor_maps:
        recipes = ",\n    ".join(_recipe(r, manifest.parameters) for r in manifest.tensor_maps)
        parts.append(f"static const struct recipe {name}_recipes[] = {{\n    {recipes}}};")
    fields = [
        *(f'"{manifest.entry}"', f"{name}_ptx", manifest.threads, manifest.shared_bytes),
        *(manifest.cluster, manifest.resident, len(manifest.parameters), len(manifest.tensor_maps)),
        f"{name}_recipes" if manifest.tensor_maps else "NULL",
        *("true" if manifest.assertions else "false", f"&{name}_library"),
    ]
    return "\n".join([*parts, f"static const struct kernel {name} = {braced(fields)};"])


def braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _pieces(code: bytes) -> str:
    """Literals of one line each, with a comma before they get too long together."""
    written, length = list[str](), 0
    for line in re.findall(rb"[^\n]{0,%d}(?:\n|.)" % (_LONGEST_PIECE - 1), code):
        if (length := length + len(line)) > _LONGEST_PIECE:
            written[-1], length = f"{written[-1]},", len(line)
        written.append(f'"{_escaped(line)}"')
    return "\n".join(written) + ",\n"


def _escaped(text: bytes) -> str:
    """PTX has the user's file names and assembly. `?` could start a trigraph."""
    short = {b"\n": rb"\n", b"\t": rb"\t"}
    special = rb'[^ -~]|["\\?]'
    return re.sub(special, lambda c: short.get(c[0], b"\\%03o" % c[0][0]), text).decode()


def _recipe(recipe: Recipe, parameters: Sequence[str]) -> str:
    def extents(terms: Sequence[int | str]) -> str:
        return braced(braced((n, 0) if isinstance(n, str) else (-1, n)) for n in terms or [0])

    element = DTYPES[parameters[recipe["base"]].removeprefix("*")]
    kind, *modes = driver_names(
        element, recipe.get("swizzle", 0), recipe.get("pads_with_nan", False)
    )
    axes = extents(recipe["sizes"]), extents(recipe["strides"]), braced(recipe["box"])
    return braced([recipe["base"], kind, element.size, len(recipe["box"]), *axes, *modes])
