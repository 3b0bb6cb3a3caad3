import os
import shlex

import pytest

from tilery.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `tilery LINE` in an empty folder. Checks its status, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line.replace(os.sep, "/")))
        text = "".join(capsys.readouterr())
        assert stopped.value.code == status, text
        return text

    return run
