import re
import runpy
from pathlib import Path

import pytest

from support.tile_kernels import python_cell

ROOT = Path(__file__).parents[3]


def test_the_page_of_names_is_current():
    pytest.importorskip("triton")
    tool = runpy.run_path(str(ROOT / "tools" / "triton_names.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run `python tools/triton_names.py`"


def test_the_example_runs_with_its_imports_changed():
    page = (ROOT / "docs/guides/triton.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    example = example.replace("import triton\n", "import tilery as triton\n")
    example = example.replace("import triton.language", "import tilery.language")
    assert python_cell(example)["out"][-1] == 1998
