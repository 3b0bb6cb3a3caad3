"""Reads and runs the files in tests/compiler/passes/cases. test_cases.py describes them."""

import re
from dataclasses import replace

from tilery_compiler.diagnostics import CallError, CompileError, Source
from tilery_compiler.ir.parser import parse_function
from tilery_compiler.ir.printer import print_function
from tilery_compiler.passes import PIPELINE
from tilery_compiler.passes.runner import name_of, run_passes
from tilery_compiler.targets.cpu import ops as cpu
from tilery_compiler.targets.cpu.machine import machine_for
from tilery_compiler.targets.cpu.passes.prepare import pipeline
from tilery_compiler.targets.nvidia import ops as gpu
from tilery_compiler.targets.nvidia.chip import chip_for
from tilery_compiler.targets.nvidia.passes.prepare import layout_passes, memory_passes, role_passes

SEPARATOR = "\n# ---- expected ----\n"


def passes_of(target):
    """A target's passes in their order, and its dialect."""
    name, *settings = target.split()
    family, _, model = name.partition(":")
    changes = {key: int(value) for key, value in (each.split("=") for each in settings)}
    if family == "cpu":
        return pipeline(replace(machine_for(model), **changes)), cpu.DIALECT
    if family == "cuda":
        options = {"warps": 1, "stages": 3, "ctas": 1, "fuses": True} | changes
        first = layout_passes(chip_for(model), **options)
        roles = role_passes(options["warps"], options["ctas"], is_persistent=True)
        return [*first, *roles, *memory_passes(options["warps"])], gpu.DIALECT
    assert target == "any", f"there is no target `{target}`"
    return PIPELINE, None


def header(text, key):
    found = re.search(f"^# {key}: (.*)$", text, re.MULTILINE)
    assert found, f"a case needs the line `# {key}: ...`, as test_cases.py shows"
    return found[1]


def listing(function):
    """With the names of values, and without positions."""
    text = re.sub(r" @\d+:\d+:\d+\+\d+", "", print_function(function))
    return text[text.index("\nkernel ") + 1 :]


def outcome(name, text):
    """What the passes that an input names make of it, or the error that they raise."""
    passes, dialect = passes_of(header(text, "target"))
    by_name = {name_of(run): run for run in passes}
    function = parse_function(Source(name, text), dialect)
    try:
        return listing(run_passes(function, [by_name[n] for n in header(text, "passes").split()]))
    except (CallError, CompileError) as error:
        return f"error[{error.diagnostic.code}]: {error.diagnostic.message}\n"
