import runpy
from pathlib import Path

import pytest


def test_the_page_of_names_is_current():
    pytest.importorskip("triton")
    tool = runpy.run_path(str(Path(__file__).parents[3] / "tools" / "triton_names.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run `python tools/triton_names.py`"
