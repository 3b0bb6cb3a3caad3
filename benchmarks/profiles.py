"""Does `tilery profile` find the slow line, does its advice help, and what does it cost?

`python -m benchmarks.profiles` profiles each slow kernel below, then makes the edit that the
note asks for, and times both.
"""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from tilery.launch.dispatch import Dispatcher
from tilery.launch.executor import execute
from tilery.plan.plan import PlannedLaunch
from tilery.plan.variants import Variant
from tilery.profiling.measuring import measure
from tilery.profiling.report import Report
from tilery.runtime.timing import repeated, wall_seconds
from tilery.specfile.model import Spec
from tilery.specfile.reader import load_spec
from tilery.tuning.calls import duration
from tilery_compiler.backend import Executable
from tilery_compiler.backend.target import target_named
from tilery_compiler.ir.types import Array


class SlowKernel(NamedTuple):
    name: str
    #: The name and the text of its source, and the keys of its spec after `source`.
    file: str
    source: str
    spec: str
    #: Its inputs, for a size.
    inputs: Callable[[np.random.Generator, int], dict[str, Array]]
    #: The code of the note that it should get, and a part of the line that should get it.
    note: str
    guilty: str
    #: What the note asks for, as replacements in either file.
    edits: dict[str, str]

    def load(self, folder: Path, *, edited: bool) -> Spec:
        spec = f"version: 1\nname: {self.name}\nsource: {self.file}\n{self.spec}\n"
        folder = folder / f"{self.name}_{'edited' if edited else 'slow'}"
        folder.mkdir()
        for name, text in ((self.file, self.source), ("op.yaml", spec)):
            for old, new in self.edits.items() if edited else ():
                text = text.replace(old, new)
            (folder / name).write_text(text)
        return load_spec(folder / "op.yaml")


def _floats(rng: np.random.Generator, *shape: int) -> Array:
    return rng.random(shape, np.float32)


KERNELS = [
    SlowKernel(
        "energy",
        "energy.py",
        """import tilery
import tilery.language as tl


@tilery.jit
def energy(x_ptr, total_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x_ptr + i, mask=i < n, other=0.0)
    e = tl.sqrt(1 + v * v) - 1
    tl.atomic_add(total_ptr + 0 * i, e)
""",
        "params: {x: 'f32[N]', total: 'out f32[1] = 0'}\n"
        "bind: {x_ptr: x, total_ptr: total, n: N}\n"
        "launch: {grid: ['cdiv(N, BLOCK)'], constants: {BLOCK: 1024}}",
        lambda rng, size: {"x": _floats(rng, size * size // 4)},
        "atomic",
        "tl.atomic_add",
        {"(total_ptr + 0 * i, e)": "(total_ptr, tl.sum(e))"},
    ),
    SlowKernel(
        "scale",
        "scale.tile",
        """kernel scale(x: f32[M, N], gain: f32[N], out y: f32[M, N], const BLOCK) {
    rows = program_id(1) * BLOCK + arange(BLOCK)
    cols = program_id(0)
    g = exp(gain[cols])
    v = x[rows, cols]
    y[rows, cols] = g * v / (1 + abs(v))
}
""",
        "launch: {grid: [N, 'cdiv(M, BLOCK)'], constants: {BLOCK: 1024}}",
        lambda rng, size: {"x": _floats(rng, size, size), "gain": _floats(rng, size)},
        "possible-gather",
        "v = x[rows, cols]",
        {
            "rows = program_id(1) * BLOCK + arange(BLOCK)": "rows = program_id(0)",
            "cols = program_id(0)": "cols = program_id(1) * BLOCK + arange(BLOCK)",
            "[N, 'cdiv(M, BLOCK)']": "[M, 'cdiv(N, BLOCK)']",
        },
    ),
    SlowKernel(
        "buckets",
        "buckets.tile",
        """kernel buckets(ids: i32[N], table: f32[B], x: f32[N], out y: f32[N]) {
    axis i < N
    weight = exp(-x[i])
    bucket = ids[i] % B
    y[i] = weight * f32(bucket)
}
""",
        "",
        lambda rng, size: {
            "ids": rng.integers(0, 2**31, size * size // 4, np.int32),
            "table": _floats(rng, 1000),
            "x": _floats(rng, size * size // 4),
        },
        "scalar-loop",
        "bucket =",
        {"ids[i] % B": "ids[i] % i32(B)"},
    ),
    SlowKernel(
        "norms",
        "norms.tile",
        """kernel norms(x: f32[M, N], out y: f32[M]) {
    row = program_id(0)
    total = 0.0
    for col in range(N) {
        total += x[row, col] ** 2
    }
    y[row] = sqrt(total)
}
""",
        "launch: {grid: [M]}",
        lambda rng, size: {"x": _floats(rng, size, size)},
        "scalar-loop",
        "total +=",
        {
            "range(N)": "range(0, N, 1024)",
            "x[row, col] ** 2": "sum(x[row, col + arange(1024)] ** 2)",
        },
    ),
    SlowKernel(
        "product",
        "product.tile",
        """kernel product(a: f32[M, K], b: f32[K, N], out c: f32[M, N], const BLOCK) {
    rows = program_id(0) * BLOCK + arange(BLOCK)
    cols = program_id(1) * BLOCK + arange(BLOCK)
    total = zeros([BLOCK, BLOCK], f32)
    for k in range(0, K, BLOCK) {
        total += dot(a[rows, k + arange(BLOCK)], b[k + arange(BLOCK), cols])
    }
    c[rows, cols] = total
}
""",
        "launch: {grid: ['cdiv(M, BLOCK)', 'cdiv(N, BLOCK)'], constants: {BLOCK: 8}}",
        lambda rng, size: {name: _floats(rng, size // 4, size // 4) for name in "ab"},
        "small-product",
        "total +=",
        {"BLOCK: 8": "BLOCK: 128"},
    ),
]


def slowdown(spec: Spec, arrays: dict[str, Array]) -> tuple[float, float]:
    """A launch's median time, and how many times longer it takes while it is sampled."""
    dispatcher, profiler = Dispatcher(spec), target_named("cpu").profiler()
    ratios, plain = list[float](), list[float]()

    def compare(launch: PlannedLaunch, variant: Variant, arguments: list[Any]) -> None:
        probe = profiler.probe(variant.compilation.artifact, variant.compilation.options)

        def median(code: Executable) -> float:
            run = partial(code.launch, launch.grid, arguments)
            return statistics.median(repeated(partial(wall_seconds, run), 0.05))

        for _ in range(5):
            plain.append(median(variant.executable))
            with profiler.watching():
                ratios.append(median(probe) / plain[-1])

    call = dispatcher.prepare((), arrays, "cpu")
    execute(call.plan, call.frame, None, compare)
    return statistics.median(plain), statistics.median(ratios)


def main() -> None:
    titles = "Kernel", "Hottest line", "Share", "First note", "Before", "After", "Gain", "Sampled"
    table = Table(*titles, box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as folder:
        for kernel in KERNELS:
            slow, edited = (kernel.load(Path(folder), edited=flag) for flag in (False, True))
            arrays = kernel.inputs(np.random.default_rng(0), 2000)
            report = Report(measure(slow, arrays, {}, target_named("cpu").profiler(), 2.0))
            line = max(report.lines.values(), key=lambda line: line.share)
            (before, cost), (after, later_cost) = (slowdown(s, arrays) for s in (slow, edited))
            table.add_row(
                *(kernel.name, line.text.strip().replace("[", r"\["), f"{line.share:.0%}"),
                *(report.notes[0][1].code, duration(before), duration(after)),
                *(f"{before / after:.1f}x", f"{cost:.2f}x, {later_cost:.2f}x"),
            )
    Console(width=200).print(table)


if __name__ == "__main__":
    main()
