"""Specs and kernels written out for a test."""

from contextlib import contextmanager
from textwrap import dedent

import pytest

import tilery

COPY = """
kernel k(x: T[M, N], out y: T[M, N], const BLOCK) {
    cols = program_id(1) * BLOCK + arange(BLOCK)
    y[program_id(0), cols] = x[program_id(0), cols]
}
"""
HEAD = "version: 1\nname: k\nsource: k.tile\n"


def write_spec(folder, kernels, rest):
    """Writes `k.tile`, and `k.yaml` with its first three keys before `rest`."""
    (folder / "k.tile").write_text(dedent(kernels), encoding="utf-8")
    (folder / "k.yaml").write_text(HEAD + dedent(rest).lstrip("\n"), encoding="utf-8")
    return folder / "k.yaml"


@contextmanager
def refused(code, *words):
    with pytest.raises(tilery.TileryError) as caught:
        yield
    assert caught.value.diagnostic.code == code, str(caught.value)
    for word in words:
        assert word in str(caught.value)
