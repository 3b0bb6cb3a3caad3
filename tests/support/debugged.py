"""Bare kernels written out for a test of the debugger."""

from textwrap import dedent

import tilery


def bare(folder, text):
    """The kernel `k` of a `.tile` text, which starts at line 1 of `k.tile`."""
    (folder / "k.tile").write_text(dedent(text).lstrip("\n"), encoding="utf-8")
    return tilery.load(folder / "k.tile").k
