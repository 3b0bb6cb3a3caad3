"""Counts the planted bugs that each tool finds, and fails on a finding in a right kernel.

python tests/planted_bugs.py            all of them
python tests/planted_bugs.py softmax    those whose names hold a word
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from support.planted.bugs import BUGS
from support.planted.trying import TOOLS, finding, lay_out


def row(name, cells):
    print(f"{name:<56}" + "".join(f"{cell or '-':<26}" for cell in cells).rstrip(), flush=True)


def findings(spec, bug=None):
    with TemporaryDirectory() as folder:
        path = lay_out(Path(folder), spec, bug)
        found = [finding(tool, path) for tool in TOOLS]
    row(bug.name if bug else f"{spec}, as it should be", found)
    return found


def main(words):
    bugs = [bug for name, bug in BUGS.items() if not words or any(w in name for w in words)]
    specs = dict.fromkeys(bug.spec for bug in bugs)
    row("", TOOLS)
    with ProcessPoolExecutor() as pool:
        found = list(pool.map(findings, [bug.spec for bug in bugs], bugs))
        alarms = sum(map(any, pool.map(findings, specs)))
    print()
    row("", (*TOOLS, "any"))
    for kind in (*dict.fromkeys(bug.kind for bug in bugs), None):
        rows = [
            (*x, any(x)) for bug, x in zip(bugs, found, strict=True) if kind in (None, bug.kind)
        ]
        counts = (sum(map(bool, column)) for column in zip(*rows, strict=True))
        row(kind or "all", (f"{count} of {len(rows)}" for count in counts))
    print(f"{alarms} of {len(specs)} right specs had a finding")
    return bool(alarms)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
