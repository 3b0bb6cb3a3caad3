"""Pins all that a program can use of Tilery. `surface.txt` has one line for each thing:

    tilery.compile src target=None options=None
    command:cache * --clear=False

Its name is followed by its parameters. Those before `*` keep their places, and `=` gives a default.
One that has only a place is written `#0`.
A set, such as an op's types, is written as parameters that are optional. A line may only gain such
parameters. `REFRESH=1 pytest tests/compatibility` records additions, and never a loss.
"""

import dis
import enum
import importlib
import inspect
import json
import os
import re
from itertools import takewhile
from pathlib import Path

import pytest
import typer

import tilery
from tilery.cli import app
from tilery.cli.check import Format
from tilery.compat.aliases import FACADES, MODULES
from tilery.frontend.expressions import FUNCTIONS
from tilery.frontend.tile_names import tile_names
from tilery.runtime.autotuning import Autotuner, Heuristics
from tilery.specfile.schema import schema_text
from tilery_compiler.backend import FIRST_STAGE
from tilery_compiler.diagnostics import Diagnostic, Span
from tilery_compiler.driver import stages_of
from tilery_compiler.ir.core import OP_DEFS
from tilery_compiler.terms.status import ExportStatus

PINNED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = ["", ".bindings.v1", ".bindings.v2", ".compat", ".pytorch", ".testing"]
PUBLIC_MODULES += [".language"]
PUBLIC_MODULES += [".language.extra", ".language.extra.cuda", ".language.extra.libdevice"]
TARGETS = ["cpu", "cpu:x86-64", "cpu:x86-64-v2", "cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:aarch64"]
TARGETS += ["interpreter", *(f"{k}:sm_{n}" for k in ("cuda", "sim") for n in (80, 86, 89, 90))]
#: Users are given these, and do not make them.
NOT_CONSTRUCTED = {"Op", "CompiledKernel", "DeviceArray", "DeviceProperties", "Diagnostic", "Mark"}
NOT_CONSTRUCTED |= {"Span", "Tensor", "tensor", "tensor_descriptor", "slice", "tuple"}
#: A C macro, and a constant of the language.
NOT_SETTINGS = {"TILERY_OK", "TRITON_MAX_TENSOR_NUMEL"}
#: Members that hold the compiler's own values, or that only Tilery reads.
INTERNAL = {
    "Diagnostic": "labels render",
    "Heuristics": "base_fn",
    "JITFunction": "dispatcher",
    "Op": "dispatcher replay_entry run_directly unique_name",
    "OutOfResources": "args",
    "Span": "caller callers",
    "TensorWrapper": "array_kind",
    "tensor": "handle",
    "tensor_descriptor": "base padding_option",
}


def shown(default):
    if isinstance(default, enum.Enum):
        return default.name
    text = repr(os.fspath(default) if isinstance(default, Path) else default)
    return "..." if " at 0x" in text else text.replace(" ", "")


def parameters(function):
    words = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        name = f"#{len(words)}" if p.kind is p.POSITIONAL_ONLY else stars + p.name
        words.append(name + ("" if p.default is p.empty else f"={shown(p.default)}"))
    return words[1:] if words[:1] == ["self"] else words


def is_function(value):
    return inspect.isfunction(value) or inspect.ismethod(value)


def members(cls):
    names = set()
    for base in (base for base in cls.__mro__ if base.__module__.startswith("tilery")):
        names |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")):
            names |= {i.argval for i in dis.get_instructions(init) if i.opname == "STORE_ATTR"}
    return {n for n in names if n[0] != "_"} - {*INTERNAL.get(cls.__name__, "").split()}


def described(name, value):
    if not inspect.isclass(value) or not value.__module__.startswith("tilery"):
        yield name, parameters(value) if is_function(value) else []
        return
    is_given = value.__name__ in NOT_CONSTRUCTED or issubclass(value, Exception | enum.Enum)
    yield name, [] if is_given else parameters(value)
    # A subclass of `dtype` shows only what it adds.
    inherited = members(value.__base__) if value.__base__ is tilery.language.dtype else set()
    if inherited:
        yield f"{name}:dtype", []
    for member in members(value) - inherited:
        found = getattr(value, member, None)
        yield f"{name}.{member}", parameters(found) if is_function(found) else []


def python_names():
    for module in (importlib.import_module(f"tilery{name}") for name in PUBLIC_MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for cls in (Autotuner, Heuristics):
        yield from described(f"triton.runtime.{cls.__name__}", cls)
    yield from described("tilery.TileryError.diagnostic", Diagnostic)
    yield from described("tilery.TileryError.diagnostic.span", Span)


def library_ops():
    """Without what only shapes the kernels, or follows from the arrays."""
    for name in (name for name in tilery.ops.__all__ if not name.endswith("_backward")):
        spec = getattr(tilery.ops, name).dispatcher.spec
        inputs = [spec.signature.by_name[name] for name in spec.positional]
        defaults = ["=none" if p.optional else f"={p.default}" if p.default else "" for p in inputs]
        words = [p.name + text.replace(" ", "") for p, text in zip(inputs, defaults, strict=True)]
        outputs = [p.name for p in spec.signature.parameters if p.access == "out"]
        own = {*spec.signature.by_name, *spec.signature.sizes} - spec.launch_names
        derived = {a.name for p in spec.signature.parameters for a in p.shape if a.expression}
        given = {*spec.positional, *(axis.name for p in inputs for axis in p.shape)}
        yield f"tilery.ops.{name}", [*words, *any_of(own - derived - given)]
        yield f"tilery.ops.{name}:returns", outputs
        for p in (p for p in inputs if p.kind == "array"):
            yield f"tilery.ops.{name}:{p.name}", any_of(spec.types.get(p.element, [p.element]))


def any_of(names):
    return ["*", *sorted({f"{name}=" for name in names})]


def commands():
    group = typer.main.get_command(app)
    for name, command in {"tilery": group, **group.commands}.items():
        arguments, flags = [], []
        for p in command.params:
            default = "" if p.required else f"={shown(p.default)}"
            if p.opts[0].startswith("-"):
                flags += (flag + default for flag in (*p.opts, *p.secondary_opts))
            else:
                arguments.append(("VALUES" if p.nargs < 0 else "VALUE") + default)
        yield f"command:{name}", [*arguments, "*", *flags]
    yield "command:check:--format", any_of(Format)


def schema_keys(schema, path):
    if isinstance(schema, dict):
        for key in ("properties", "enum"):
            if key in schema:
                yield f"spec:{path}/{key}", any_of(schema[key])
        for key in schema.keys() - {"if", "then", "else"}:
            yield from schema_keys(schema[key], f"{path}/{key}")


def other_names():
    files = [*ROOT.glob("dsl/**/*.py"), *ROOT.glob("compiler/**/*.py")]
    code = "".join(path.read_text("utf-8") for path in files)
    for name in re.findall(r'"((?:TILERY|TRITON)_[A-Z_]+)"', code):
        if name not in NOT_SETTINGS:
            yield f"environment:{name}", []
    raisers = r'(?:[Ee]rror\(|Diagnostic\(|__init__\((?="\w+-)|error_at\(\s*[\w.]+,)'
    for name in re.findall(rf'{raisers}\s*"([\w-]+)",', code):
        yield f"error:{name}", []
    for module, names in {**FACADES, **dict.fromkeys(MODULES, ())}.items():
        yield f"import:{module}", any_of(names)
    for target in TARGETS:
        yield f"target:{target}", any_of([FIRST_STAGE, *stages_of(target)])
    yield from ((f"tile:{name}", []) for name in tile_names())
    yield from ((f"ir:{name}", []) for name in OP_DEFS if "." not in name)
    yield from ((f"export:{status.name}={status.value}", []) for status in ExportStatus)
    yield "spec:functions", any_of(FUNCTIONS)
    yield from schema_keys(json.loads(schema_text()), "#")


def is_kept(old, new):
    """Whether every call that fits the parameters `old` means the same with `new`."""
    old_places, new_places = ([*takewhile(lambda w: w[0] != "*", words)] for words in (old, new))

    def is_same(was, now):
        return now == was or now.startswith(f"{was}=")

    added = [now for now in new if not any(is_same(was, now) for was in old)]
    takes_more = any(re.match(r"\*\w", was) for was in old)
    return (
        (len(new_places) == len(old_places) if takes_more else len(new_places) >= len(old_places))
        and all(map(is_same, old_places, new_places))
        and all(was == "*" or any(is_same(was, now) for now in new) for was in old)
        and all("=" in now or now[0] == "*" for now in added)
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a b=1", "a b=1 c=2 * d=3", True),
        ("a * b=1 c=2", "a=0 c=2 * b=1", True),
        ("a b=1", "a", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a b", "b a", False),
        ("a b=1", "a * b=1", False),
        ("a b=1", "a c=2 b=1", False),
        ("a", "a * b", False),
        ("a *rest", "a b=1 *rest", False),
        ("* --out=None -o=None", "* --out=None", False),
    ],
)
def test_which_changes_keep_programs_working(old, new, expected):
    assert is_kept(old.split(), new.split()) == expected


def test_nothing_public_is_lost_and_all_of_it_is_pinned():
    present = dict([*python_names(), *library_ops(), *commands(), *other_names()])
    pinned = {name: rest for name, *rest in map(str.split, PINNED.read_text("utf-8").splitlines())}
    broken = {
        name: f"was {old}, is {present.get(name, 'gone')}"
        for name, old in pinned.items()
        if name not in present or not is_kept(old, present[name])
    }
    assert not broken, "programs that use these would break"
    if os.environ.get("REFRESH") == "1":
        lines = (" ".join([name, *present[name]]) + "\n" for name in sorted(present))
        PINNED.write_text("".join(lines), "utf-8")
    else:
        added = [name for name in present if present[name] != pinned.get(name)]
        assert not added, "if these are meant to be public for good, run again with REFRESH=1"


def test_the_library_shows_only_ops():
    assert all(name[0] == "_" or name in tilery.ops.__all__ for name in vars(tilery.ops))
