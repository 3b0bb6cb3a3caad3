"""A quick part of `make planted`: one bug of each kind, in small kernels."""

import pytest

from support.planted.bugs import BUGS
from support.planted.trying import TOOLS, finding, lay_out

#: What each of the tools finds.
FOUND = {
    "square: the grid rounds down": ["unwritten-output"] * 3,
    "axpy: a load has no mask": ["out-of-bounds"] * 3,
    "sum_of_squares: adds without an atomic": ["race"] * 3,
    "log_softmax: pads with 0": [None, "tile-dependent", "wrong-result"],
    "segment_sums: the sums keep the last block": [None, "tile-dependent", "wrong-result"],
    "softplus: the plain formula": [None, "overflow", "wrong-result"],
}


def found(path):
    return [finding(tool, path, "interpreter", trials=8) for tool in TOOLS]


@pytest.mark.parametrize("name", FOUND)
def test_the_bug_is_found_and_the_right_kernel_passes(name, tmp_path):
    bug = BUGS[name]
    assert found(lay_out(tmp_path / "wrong", bug.spec, bug)) == FOUND[name]
    assert found(lay_out(tmp_path / "right", bug.spec)) == [None] * 3


def test_every_edit_still_fits_its_file(tmp_path):
    lay_out(tmp_path, "add")
    texts = {bug: (tmp_path / bug.file).read_text("utf-8") for bug in BUGS.values()}
    assert [bug.name for bug, text in texts.items() if text.count(bug.old) != 1] == []
