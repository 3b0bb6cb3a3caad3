"""Runs the examples of the users' pages, in order, in an empty folder.

A block whose first line is `# NAME.EXT` is saved as that file. Other Python blocks are run. In a
console block each `$` line is run, and must print the lines after it, where `...` is any text.
"""

import re
import shlex
from pathlib import Path

import pytest

from tilery.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def check_session(session, capsys):
    for command, shown in re.findall(r"^\$ tilery (.*)\n((?:[^$].*\n)*)", session, re.M):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(command))
        printed = "".join(capsys.readouterr())
        assert stopped.value.code == ("WRONG" in shown), printed
        for line in shown.splitlines():
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"^{pattern}$", printed, re.M), printed


@pytest.mark.parametrize("page", ["tutorial", "specs", "python", "commands"])
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILERY_TARGET", "cpu")
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)
    assert blocks
    names = {}
    for language, code in blocks:
        if file := re.match(r"# (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, names)
        else:
            assert language == "console"
            check_session(code, capsys)
