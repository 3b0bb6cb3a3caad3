"""Writes docs/reference/triton-names.md: the names of the installed Triton, and their support."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tilery.language as tl
from tilery.language.values import tensor_attributes

PAGE = Path(__file__).parents[1] / "docs/reference/triton-names.md"

_FOREIGN_FLOAT = "It is one vendor's format. The name exists and answers queries; no value has it."
_THREADS = "A program has no threads or multiprocessor that a portable kernel could ask about."
_CUSTOM_FLOAT = "It is assembly for `float8e4b15`."
#: Why a name is not supported. One that is missing here and in Tilery stops this script.
REFUSED = {
    **dict.fromkeys(("float8e4b8", "float8e4b15", "float8e5b16"), _FOREIGN_FLOAT),
    **dict.fromkeys(("num_threads", "num_warps", "smid"), _THREADS),
    **dict.fromkeys(("convert_custom_float8_sm70", "convert_custom_float8_sm80"), _CUSTOM_FLOAT),
    "globaltimer": "Kernels have no clock.",
}
#: For names of which a user of Triton needs to know more.
NOTES = {
    "TRITON_MAX_TENSOR_NUMEL": f"It is {tl.TRITON_MAX_TENSOR_NUMEL:,} here.",
    "atomic_poll": "Waits for a value in memory. `timeout_ns` is counted in polls of 16 ns each.",
    "inline_asm_elementwise": "[On NVIDIA targets](../internals/nvidia.md#inline-assembly). "
    "One `.approx.f32` instruction alone runs on every target, as the function that it "
    "approximates: `cos`, `ex2`, `lg2`, `rcp`, `rsqrt`, `sin`, `sqrt` or `tanh`.",
    "libdevice": "See [libdevice](libdevice.md).",
    "math": "Also has the functions of `libdevice`, as older Tritons did.",
    "target_info": "Every question gets the answer that leads to a kernel's portable path.",
    "void": "The name exists and answers queries; no value has it.",
}
#: Names that older Tritons had, and that kernels still use.
OLDER = ("advance", "make_block_ptr")
MODULES = """## Other modules

Under `tilery.compat`, these can be imported from `triton` too.

| Module | Holds |
|---|---|
| `language.core`, `math`, `standard`, `random`, `target_info` | Those of `tilery.language` |
| `runtime`, with `jit`, `autotuner`, `errors`, `cache` | `JITFunction`, `Autotuner` and the like |
| `runtime.driver` | `driver.active`: the target that was asked for, or else PyTorch's GPU, or \
else the CPU, whose `backend` is `"cpu"` and whose multiprocessors are its cores |
| `compiler`, `backends.compiler` | `ASTSource`, `CompiledKernel`, `GPUTarget`, \
`CompilationError`, and a `BaseBackend` that is only for imports |
| `tools.tensor_descriptor`, `testing` | `TensorDescriptor`, `do_bench` and the like |
| `knobs` | Hooks, and the [settings](runtime.md#settings). Others can be set, and do nothing |
| `tools.mxfp`, `tools.ragged_tma` | Triton's own files, if it is installed |
| `_internal_testing` | What test suites import. It needs PyTorch and pytest, and knows no GPU |
"""


def _section(title: str, names: Iterable[str], ours: Any) -> list[str]:
    noted: dict[str, list[str]] = {}
    for name in sorted(names, key=str.lower):
        if name in REFUSED:
            noted.setdefault(f"**Not supported.** {REFUSED[name]}", []).append(f"`{name}`")
            continue
        assert hasattr(ours, name), f"`{name}` is neither supported nor in REFUSED"
        if name in NOTES:
            noted.setdefault(NOTES[name], []).append(f"`{name}`")
    notes = [f"- {', '.join(some)}: {note}" for note, some in noted.items()]
    return [f"## `{title}`", "", *notes, ""]


def _all_of(what: str, names: Iterable[str], ours: Iterable[str]) -> str:
    public = {name for name in names if not name.startswith("_")}
    missing = ", ".join(f"`{name}`" for name in sorted(public - set(ours)))
    return f"- {what}: " + (
        f"all {len(public)} but {missing}." if missing else f"all {len(public)}."
    )


def page() -> str:
    triton = importlib.import_module("triton")
    theirs, extra = triton.language, importlib.import_module("triton.language.extra.libdevice")
    ours = importlib.import_module("tilery.language.extra")
    functions = [name for name, value in vars(extra).items() if inspect.isfunction(value)]
    methods = set(dir(theirs.tensor)) - set(OLDER)
    lines = [
        "# The names of `triton.language`",
        "",
        f"Tilery has every public name of Triton {triton.__version__}'s language, "
        "and block pointers, except as noted here.",
        "[Triton kernels](../guides/triton.md) says how behaviour differs.",
        "`python tools/triton_names.py` writes this page.",
        "",
        _all_of("Functions of `extra.libdevice`", functions, ours.libdevice.__all__),
        _all_of("Methods and properties of `tensor`", methods, tensor_attributes()),
        "",
        *_section("triton.language", {*theirs.__all__, *OLDER}, tl),
        *_section("triton.language.extra.cuda", theirs.extra.cuda.__all__, ours.cuda),
        MODULES,
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
