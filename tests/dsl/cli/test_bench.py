import re
from pathlib import Path

import pytest

from support.specs import COPY, write_spec

REST = "types: {T: [f32]}\nlaunch: {grid: [M, cdiv(N, BLOCK)], constants: {BLOCK: 64}}\n"


def sizes(text):
    return [int(size) for size in re.findall(r"^ +(\d+) ", text, re.M)]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--sweep N=8..50", [8, 16, 32, 50]),
        ("--sweep N=9,3", [3, 9]),
        ("M=2", [3, 6, 12, 25, 50, 100]),
    ],
)
def test_the_sizes_that_are_swept(command, tmp_path, words, expected):
    write_spec(tmp_path, COPY, REST + "test: {cases: {M: 2, N: 100}}")
    assert sizes(command(f"bench k.yaml {words}")) == expected


def test_a_wrong_result_is_marked_in_the_table_and_the_plot(command, tmp_path):
    Path("r.py").write_text("def f(x): return x + (x.shape[1] > 4)\n")
    write_spec(tmp_path, COPY, REST + "test: {reference: r.py:f}")
    text = command("bench k.yaml --sweep N=4,5 -o plot.svg", 1)
    assert ["WRONG" in line for line in text.splitlines()[2:4]] == [False, True]
    assert "wrong results" in Path("plot.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sweep n", "did you mean `N`"),
        ("--sweep N=0..8", "positive sizes"),
        ("-o plot.txt", "use .png"),
        ("-t interpreter", "say nothing"),
    ],
)
def test_wrong_usage(command, words, message):
    assert message in command(f"bench add {words}", 2)
