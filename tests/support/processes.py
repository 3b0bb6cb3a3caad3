"""Runs a test's function in a process of its own, for what would disturb or end this one."""

import os
import subprocess
import sys
from pathlib import Path


def in_a_new_process(function, *arguments, **settings):
    """`arguments` are literals, and `settings` join the environment. Gives the exit status."""
    path = function.__code__.co_filename
    script = f"import runpy; runpy.run_path({path!r})[{function.__name__!r}](*{arguments!r})"
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | settings
    return subprocess.run([sys.executable, "-c", script], env=environment, timeout=120).returncode
