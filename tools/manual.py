"""Rewrites the parts of the manual that are made from the code, and the gallery.

A part stands between the lines `<!--NAME-->` and `<!--end-->`. `<!--NAME:WORD-->` passes a word.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import typer

from tilery.cli import app
from tilery.specfile.schema import schema_text
from tilery_compiler.ir.core import OpDef
from tilery_compiler.ir.ops import arrays, assembly, control, elementwise, memory, tiles

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def _commands() -> dict[str, Any]:
    group: Any = typer.main.get_command(app)
    return dict(group.commands)


def commands() -> str:
    def usage(name: str, command: Any) -> str:
        given = [p for p in command.params if p.param_type_name == "argument"]
        return " ".join([name, *(p.metavar or p.name.upper() for p in given)])

    rows = [(f"`{usage(name, each)}`", each.help) for name, each in _commands().items()]
    return _table(("Command", "Does"), rows)


def keys(section: str = "") -> str:
    schema = json.loads(schema_text())
    found = (schema["$defs"] | {"": schema, "test": schema["properties"]["test"]})[section]
    rows = []
    for key, entry in found["properties"].items():
        rows.append((f"`{key}`", entry["description"]))
        if key == "tune":
            inner = schema["$defs"][key]["properties"]
            rows += [(f"`{key}.{name}`", inner[name]["description"]) for name in inner]
    return _table(("Key", "Holds"), rows)


def ops() -> str:
    seen: dict[str, OpDef] = {}
    rows = []
    for module in (elementwise, tiles, arrays, memory, control, assembly):
        kinds = [x for x in vars(module).values() if isinstance(x, OpDef) and x.name not in seen]
        seen |= {kind.name: kind for kind in kinds}
        file = module.__name__.rpartition(".")[2]
        rows.append((f"`{file}.py`", " ".join(f"`{kind.name}`" for kind in kinds)))
    return _table(("File", "Ops"), rows)


def _measured(name: str) -> dict[str, str]:
    """A kernel's row in the first table of declared kernels that has one."""
    section = (DOCS / "performance.md").read_text("utf-8").partition("## Declared kernels")[2]
    for table in re.findall(r"(?:^\|.*\n)+", section, re.M):
        headings, *rows = (
            [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        for row in rows:
            if (cells := dict(zip(headings, row, strict=True))).get("Kernel") == name:
                return cells
    raise SystemExit(f"docs/performance.md has no row for the declared kernel `{name}`")


def kernel(name: str) -> str:
    """The benchmark's text, with its comment and its helpers, and then its figures."""
    for path in sorted((ROOT / "benchmarks" / "declared").glob("*.tile")):
        pattern = r"^((?:#.*\n)*(?:kernel|fn) (\w+)\((?s:.*?)^})"
        texts = {found: text for text, found in re.findall(pattern, path.read_text("utf-8"), re.M)}
        if name in texts:
            break
    else:
        raise SystemExit(f"benchmarks/declared has no kernel `{name}`")
    helpers = [text for x, text in texts.items() if f"fn {x}(" in text and f"{x}(" in texts[name]]
    code, row = "\n\n".join([*helpers, texts[name]]), _measured(name)
    figures = f"Sizes {row['Sizes']}: **{row['Ratio']}** the speed of {row['Fastest peer']}."
    if gradient := row["With gradient"]:
        figures += f" With its gradient, **{gradient}**."
    return f"```tile\n{code}\n```\n\n{figures}"


PARTS: dict[str, Callable[..., str]] = {
    part.__name__: part for part in (commands, keys, ops, kernel)
}


def refreshed(page: Path) -> str:
    def made(match: re.Match[str]) -> str:
        name, *words = match[1].split(":")
        return f"<!--{match[1]}-->\n{PARTS[name](*words)}\n\n<!--end-->"

    return re.sub(r"(?ms)^<!--([\w:]+)-->$.*?^<!--end-->$", made, page.read_text("utf-8"))


if __name__ == "__main__":
    for page in sorted(DOCS.rglob("*.md")):
        if (text := refreshed(page)) != page.read_text("utf-8"):
            page.write_text(text, encoding="utf-8")
            print(f"wrote {page.relative_to(ROOT)}")
