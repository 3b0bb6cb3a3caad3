"""Copies the kernels into a folder, plants a bug there, and asks each tool about it."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

from tilery.specfile.reader import load_spec
from tilery.tools.checking.checker import check_paths
from tilery.tools.spectest.session import Budget, try_spec

ROOT = Path(__file__).parents[3]
TOOLS = ("check", "test without a reference", "test with one")
_PAGES = ("tutorial", "reference/specs")
#: For the specs that have none.
_REFERENCES = ("double", "row_max", "row_sums", "square")


def lay_out(folder, name, bug=None):
    """Gives the path of a spec, with no `backward`: that would serve as a reference."""
    for source in (ROOT / "specs", Path(__file__).parent / "kernels"):
        shutil.copytree(source, folder, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])
    for page in _PAGES:
        text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
        for code, file in re.findall(r"^```\w+\n(# ([\w-]+\.\w+)\n.*?)^```", text, re.M | re.S):
            (folder / file).write_text(code, "utf-8")
    path = folder / f"{name}.yaml"
    test = f"test: {{reference: 'plain.py:{name}'}}\n" if name in _REFERENCES else ""
    path.write_text(re.sub(r"(?m)^backward:.*\n", "", path.read_text("utf-8")) + test, "utf-8")
    if bug:
        text = (folder / bug.file).read_text("utf-8")
        assert text.count(bug.old) == 1, f"{bug.name}: the edit does not fit {bug.file}"
        (folder / bug.file).write_text(text.replace(bug.old, bug.new), "utf-8")
    return path


def finding(tool, path, target="cpu", trials=None):
    """The code of the first, or None."""
    if tool == "check":
        return next((found.code for found in check_paths([path], ["cpu"]).findings), None)
    spec = load_spec(path)
    if tool == "test without a reference":
        spec = replace(spec, test=replace(spec.test, reference=None, reference_span=None))
    failure = try_spec(spec, [target], {}, Budget(trials, shrinks=False)).failure
    return failure and failure.diagnostic.code
