"""One name means one class, so that a search for it finds one thing."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in (*(ROOT / "dsl").rglob("*.py"), *(ROOT / "compiler").rglob("*.py")):
        for name in re.findall(r"^class ([A-Za-z]\w*)", path.read_text("utf-8"), re.MULTILINE):
            homes[name].append(path.relative_to(ROOT).as_posix())
    assert "Operation" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
