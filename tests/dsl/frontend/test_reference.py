import re
from pathlib import Path

import numpy as np

import tilery.language as tl
from support.tile_kernels import run
from tilery.frontend.tile_names import tile_names

PAGE = (Path(__file__).parents[3] / "docs/reference/language.md").read_text()


def test_the_examples_run(rng):
    softmax, search = re.findall(r"```tile\n(.*?)```", PAGE, re.S)
    x, y = np.float32(rng.normal(size=(3, 5))), np.zeros((3, 5), np.float32)
    run(softmax, (3,), x=x, y=y, BLOCK=7)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-6)
    place = np.zeros((), np.int64)
    for limit, expected in ((1.5, 2), (9, -1)):
        run(search, x=np.float32([1, 0, 2, 3]), limit=np.float32(limit), place=place)
        assert place == expected


def test_the_table_lists_exactly_the_built_in_functions():
    table = PAGE.partition("| Group | Functions |")[2].partition("\n\n")[0]
    listed = set(re.findall(r"`(\w+)`", table))
    functions = {name for name in tl.__all__ if hasattr(getattr(tl, name), "is_builtin")}
    assert functions - listed == {"aggregate_replace", "inline_asm_elementwise"}
    assert listed <= tile_names().keys()
