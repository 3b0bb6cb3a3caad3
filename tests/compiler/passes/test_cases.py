"""Each file in cases/ holds some IR, the passes to run on it, and what they must leave.

    # What the file shows.
    # target: cuda:sm_90 warps=4
    # passes: fold remove_dead
    tilery-ir 2
    kernel k(...) { ... }

    # ---- expected ----
    kernel k(...) { ... }

The target is `any` for the shared passes. Settings after it change the CPU's `Machine`, or the
arguments of the GPU's `layout_passes`, where a program has one warp unless they say otherwise.
`REFRESH=1 pytest tests/compiler/passes` writes the expected parts anew: read the difference.
"""

import os
from pathlib import Path

import pytest

from support.pass_cases import SEPARATOR, header, outcome, passes_of
from tilery_compiler.passes.runner import name_of

FOLDER = Path(__file__).parent / "cases"
CASES = sorted(FOLDER.rglob("*.ir"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: str(path.relative_to(FOLDER)))
def test_the_passes_leave_what_is_expected(path):
    given, _, expected = path.read_text().partition(SEPARATOR)
    actual = outcome(path.name, given)
    if os.environ.get("REFRESH") == "1":
        path.write_text(given + SEPARATOR + (expected := actual))
    assert actual == expected, "if the change is meant, run again with REFRESH=1"


@pytest.mark.parametrize(
    ("folder", "target"),
    [("shared", "any"), ("cpu", "cpu:x86-64-v3"), ("nvidia", "cuda:sm_90 ctas=2")],
)
def test_every_pass_has_a_case(folder, target):
    paths = [path for path in CASES if path.parent.name in (folder, "shared")]
    named = {name for path in paths for name in header(path.read_text(), "passes").split()}
    assert {name_of(run) for run in passes_of(target)[0]} <= named
