"""Measures how soon `tilery lsp` answers: `python tests/time_editor.py [FILE...]`, on Linux.

Times are those of the processor, in the server and in its process for quick checks, so that other
load changes them little. Each file is edited in several ways, and no text is sent twice.
"""

import os
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from support.editor import CURSOR, Editor

ROOT = Path(__file__).resolve().parents[1]


def milliseconds(server):
    children = Path(f"/proc/{server}/task/{server}/children").read_text().split()
    quick = [
        pid for pid in children if b"background" not in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    threads = (task for pid in (server, *quick) for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in threads) / 1e6


def edits(text):
    """At the last name of the last line that has brackets and is no comment."""
    start, stop = list(re.finditer(r"^[^#\n]*[\[({][^#\n]*\b([A-Za-z]\w*)", text, re.M))[-1].span(1)
    yield "findings, sound text", text[:stop] + CURSOR + text[stop:]
    yield "findings, misspelt name", f"{text[:stop]}q{CURSOR}{text[stop:]}"
    yield "findings, syntax error", f"{text[:stop]}({CURSOR}{text[stop:]}"
    yield "hover", text[:start] + CURSOR + text[start:]
    for request in ("completions", "signature", "definition", "formatting"):
        yield request, text[:stop] + CURSOR + text[stop:]


def main(paths):
    editor, times = Editor(ROOT), defaultdict(dict)
    for number, path in enumerate([paths[0], *paths]):  # The first warms the server up.
        for count, (what, text) in enumerate(edits(path.read_text("utf-8"))):
            before = milliseconds(editor.process.pid)
            editor.type(str(path), f"{text}# {number} {count}\n")
            if not what.startswith("findings"):
                getattr(editor, what)()
            editor.wait(str(path))
            times[what][path] = milliseconds(editor.process.pid) - before
            if number == count == 0:
                print(f"from the start to the findings: {milliseconds(editor.process.pid):.0f} ms")
        editor.close()
    editor.quit()
    print(f"{len(paths)} files; ms from an edit until the answer and the quick findings")
    for what, each in times.items():
        slowest, fast = max(each, key=each.get), sum(time <= 200 for time in each.values())
        print(
            f"{what:24} median {statistics.median(each.values()):4.0f}  within 200: {fast:3}  "
            f"slowest {each[slowest]:4.0f} {os.path.relpath(slowest)}"
        )


if __name__ == "__main__":
    folders = [ROOT / name for name in ("specs", "examples", "benchmarks")]
    files = sorted(
        p for folder in folders for p in folder.rglob("*") if p.suffix in (".tile", ".yaml")
    )
    main([Path(name).resolve() for name in sys.argv[1:]] or files)
